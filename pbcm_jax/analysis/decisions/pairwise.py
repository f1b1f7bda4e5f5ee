"""Verdicts for every pair among K models."""

import math
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from pbcm_jax.analysis.checks import check_alpha, observed_gof
from pbcm_jax.analysis.decisions.verdict import Verdict
from pbcm_jax.analysis.failures import TooManyFailures

if TYPE_CHECKING:
    import pandas as pd

    from pbcm_jax.analysis.result import Result

_COLUMNS = (
    "first", "second", "decision", "delta", "p_first", "p_first_se", "p_second", "p_second_se",
    "evidence_ratio", "evidence_ratio_se", "evidence_bound", "note",
)  # fmt: skip


class PairVerdict(NamedTuple):
    """One pair's verdict, or the reason why it is refused."""

    first: str
    second: str
    verdict: Verdict | None
    refusal: str = ""


def comparisons(result: "Result", alpha: float = 0.05) -> list[PairVerdict]:
    check_alpha(alpha)
    observed_gof(result.record, "A verdict")
    found = []
    for a, b in combinations(result.names, 2):
        try:
            found.append(PairVerdict(a, b, result.pair(a, b).verdict(alpha)))
        except TooManyFailures as refusal:
            found.append(PairVerdict(a, b, None, str(refusal)))
    return found


def verdicts_frame(result: "Result", alpha: float) -> "pd.DataFrame":
    """See `Result.verdicts`."""
    import pandas as pd

    rows = []
    for a, b, verdict, refusal in comparisons(result, alpha):
        if verdict is None:
            rows.append([a, b, "refused", *[math.nan] * 7, "", refusal])
            continue
        tails = [x for n in (a, b) for x in (verdict.p_values[n], verdict.p_errors[n])]
        ratio = verdict.evidence_ratio
        evidence = [ratio.value, ratio.se, ratio.bound or ""] if ratio else [math.nan, math.nan, ""]
        note = "; ".join(f"{name} misfits" for name in verdict.misfits)
        rows.append([a, b, verdict.decision, verdict.delta, *tails, *evidence, note])
    return pd.DataFrame(rows, columns=list(_COLUMNS))
