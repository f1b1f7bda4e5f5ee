"""Results for many participants, and for their summed fits."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pbcm_jax.analysis.decisions.pairwise import PairVerdict, comparisons
from pbcm_jax.analysis.decisions.rules import Rule
from pbcm_jax.analysis.decisions.tails import probability
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table, or_reason
from pbcm_jax.analysis.display.methods import methods
from pbcm_jax.analysis.failures import TooManyFailures
from pbcm_jax.analysis.populations.evidence import of_records
from pbcm_jax.analysis.populations.random_effects import RandomEffects, random_effects
from pbcm_jax.analysis.records import storage
from pbcm_jax.analysis.result import Result
from pbcm_jax.analysis.totals import summed

if TYPE_CHECKING:
    import pandas as pd


class GroupResult(Printable, Mapping[Any, Result]):
    """A mapping from participant to `Result`. Print it for a report.

    Attributes:
        names: The models, which are the same for everyone.
    """

    def __init__(self, results: Mapping[Any, Result]) -> None:
        self._results = dict(results)
        self.names = shared_names(self._results)
        owners: dict[str, Any] = {}
        for who, result in self._results.items():
            if (stream := result.settings.get("identity", {}).get("key")) in owners:
                raise ValueError(
                    f"results: participants {owners[stream]!r} and {who!r} were run with the same "
                    "key, so their simulations are not independent. Give each run its own key, or "
                    "use informed_group()."
                )
            if stream is not None:
                owners[stream] = who

    def __getitem__(self, participant: Hashable) -> Result:
        return self._results[participant]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @cached_property
    def total(self) -> Result:
        """The result of the fits summed over participants, who all follow one model.

        A sum fails if any of its fits did. Parameter counts, BIC penalties and tie tolerances add.
        Its verdict and adequacy are corrected for the bias of simulating from estimates, which
        takes the extra replicates of `informed_group`. Without those they are refused.
        """
        return Result(summed([result.record for result in self.values()]))

    def random_effects(
        self, evidence: Rule = "bic", *, prior_count: float = 1, method: str = "exact"
    ) -> RandomEffects:
        """`pbcm_jax.random_effects`, from the fits to the real data and the run's own key.

        Args:
            evidence: "bic", "aic", "nominal", or a penalty in nats for each model, such as FIA's.
        """
        records = {who: result.record for who, result in self.items()}
        seed = next(iter(self.values())).settings.get("key", [0])
        return random_effects(seed, of_records(records, evidence), prior_count, method)

    @cached_property
    def _population(self) -> list[Block]:
        first = next(iter(self.values()))
        if first.observed is None or len(self.names) < 2:
            return []
        return or_reason(
            lambda: [
                *self.random_effects()._blocks(),
                "The evidence is each participant's BIC. This asks which model most people follow. "
                "The sums below ask which one model everyone follows, and one extreme participant "
                "can decide them.",
            ]
        )

    def methods(self) -> str:
        """A paragraph for a paper's methods section, with settings, versions and references."""
        # A refusal stands in the report as one line of text, with no table.
        shown = any(isinstance(block, Table) for block in self._population)
        return methods(self.total.record, random_effects=shown)

    def save(self, path: storage.PathLike) -> None:
        """Write one file, atomically and to exactly this path. `load` opens it."""
        storage.write({who: result.record for who, result in self.items()}, path)

    def to_frame(self, alpha: float = 0.05) -> "pd.DataFrame":
        """One row per participant: each model's GOF, the decision, and nominal accuracy.

        With two models it also holds delta and the p-values. With more, the decision is the model
        that wins all its pairwise verdicts, or "unresolved". A refused figure is NaN, and `note`
        says why.
        """
        import pandas as pd

        rows = [self._row(result, alpha) for result in self.values()]
        frame = pd.DataFrame(rows, pd.Index(list(self), name="participant", tupleize_cols=False))
        frame["note"] = frame.pop("note")
        return frame

    def _row(self, result: Result, alpha: float) -> dict[str, Any]:
        row: dict[str, Any] = {}
        notes = []
        if result.observed is not None:
            row |= {f"gof_{name}": float(result.observed[name].gof) for name in self.names}
            pairs = comparisons(result, alpha)
            row["decision"], misfits = _decision(pairs, self.names)
            notes += [pair.refusal for pair in pairs if pair.refusal] + ["misfits"] * misfits
            if len(pairs) == 1 and (verdict := pairs[0].verdict):
                row["delta"] = verdict.delta
                row |= {f"p_{name}": p for name, p in verdict.p_values.items()}
                row |= {f"p_{name}_se": se for name, se in verdict.p_errors.items()}
        try:
            accuracy = result.confusion().accuracy
            row |= {"accuracy": accuracy.value, "accuracy_se": accuracy.se}
        except TooManyFailures as refusal:
            row |= {"accuracy": math.nan, "accuracy_se": math.nan}
            notes.append(str(refusal))
        return row | {"failed": int(result.failed.sum()), "note": " ".join(notes)}

    def _blocks(self) -> list[Block]:
        rows = [self._row(result, 0.05) for result in self.values()]
        tails = self.names if len(self.names) == 2 else ()
        lines = [
            [
                str(who),
                row.get("decision", "-")
                + (" (misfits)" if row["note"].startswith("misfits") else ""),
                *(f"{row[f'gof_{n}']:.5g}" if "decision" in row else "-" for n in self.names),
                *(
                    probability(row[f"p_{n}"], row[f"p_{n}_se"]) if "delta" in row else "-"
                    for n in tails
                ),
                "refused"
                if math.isnan(row["accuracy"])
                else f"{row['accuracy']:.3f} ± {row['accuracy_se']:.3f}",
                f"{row['failed']:,}",
            ]
            for who, row in zip(self, rows, strict=True)
        ]
        header = ["participant", "verdict", *(f"fit of {name}" for name in self.names)]
        header += [*(f"p of {name}" for name in tails), "recovery", "failed"]
        planned = max(result.settings.get("interrupted_group", 0) for result in self.values())
        cut_short = (
            f"The run was interrupted. This holds {len(self):,} of its {planned:,} participants, "
            f"with as few as {min(result.m for result in self.values()):,} data sets per model."
        )
        counts = Counter(row.get("decision", "no real data") for row in rows).most_common()
        return [
            Heading(f"Participant by participant: {' vs '.join(self.names)}"),
            *[cut_short] * bool(planned),
            Table(header, lines, labels=2),
            f"Verdicts: {', '.join(f'{decision} for {n}' for decision, n in counts)}. "
            + ("" if tails else "A model is named if it wins each of its pairwise verdicts. ")
            + "Recovery: how often the best fit picks the generating model. Misfits: the winner "
            "fits the real data worse than it fits 95% of its own.",
            *self._population,
            *or_reason(lambda: self.total._blocks()),
        ]


def shared_names(results: Mapping[Any, Result]) -> tuple[str, ...]:
    """The models' names, once everyone is known to have the same models and GOF."""
    if not results or not all(isinstance(result, Result) for result in results.values()):
        raise ValueError("results must map one or more participants to a Result each.")
    first = next(iter(results.values()))
    for who, result in results.items():
        if (result.names, result.settings.get("gof")) != (first.names, first.settings.get("gof")):
            raise ValueError(
                f"results: participant {who!r} differs from the first in the models, their "
                "order or the GOF. Run everyone with the same ones."
            )
    return first.names


def _decision(pairs: list[PairVerdict], names: tuple[str, ...]) -> tuple[str, bool]:
    """One word for a participant, and whether the model that it names misfits."""
    verdicts = [pair.verdict for pair in pairs if pair.verdict]
    for name in names:
        won = [verdict for verdict in verdicts if verdict.winner == name]
        if won and len(won) == len(names) - 1:
            return name, name in won[0].misfits
    if len(verdicts) < len(pairs):
        return "refused", False
    return verdicts[0].decision if len(pairs) == 1 else "unresolved", False
