"""The report that a result prints."""

from typing import TYPE_CHECKING

import numpy as np

from pbcm_jax.analysis.adequacy import adequacy, missing_in_words
from pbcm_jax.analysis.decisions.pairwise import comparisons
from pbcm_jax.analysis.decisions.rules import bic_of
from pbcm_jax.analysis.decisions.tails import probability
from pbcm_jax.analysis.display.document import Block, Heading, Table, or_reason
from pbcm_jax.analysis.display.frames import unidentified
from pbcm_jax.analysis.records.record import Params, Record
from pbcm_jax.analysis.totals import is_biased
from pbcm_jax.outcome import Status

if TYPE_CHECKING:
    from pbcm_jax.analysis.result import Result

_TITLES = {"informed": "Data-informed PBCM", "uninformed": "Data-uninformed PBCM"}
_SOURCES = {
    "nonparametric": "its fits to resamples of the real data",
    "parametric": "its refits to data simulated from its own fit",
    "none": "its fit to the real data",
}


def measure_name(record: Record) -> str:
    """What the GOF is, in words."""
    measure = record.settings.get("gof", "GOF")
    return {"nll": "negative log-likelihood", "rmsd": "RMSD"}.get(
        measure, measure.removeprefix("custom: ")
    )


def free_parameters(record: Record, name: str) -> int:
    """With those that the design cannot identify, which `Record.n_params` leaves out."""
    assert record.n_params is not None
    if (count := record.settings.get("n_free", {}).get(name)) is None:
        return record.n_params[record.names.index(name)]
    return count * record.settings.get("participants", 1)


def ranks_in_words(record: Record) -> list[str]:
    whose = " over all participants" * bool(record.settings.get("participants"))
    return [
        f"Of the {free:,} free parameters of {name}{whose}, the design can identify {rank:,} or "
        f"as many combinations, so AIC and BIC count {rank:,}."
        for name, rank in zip(record.names, record.n_params or (), strict=False)
        if rank < (free := free_parameters(record, name))
    ]


def report(result: "Result") -> list[Block]:
    record, k = result.record, len(result.names)
    blocks = _opening(record)
    if record.observation is not None:
        blocks += _observed_fits(record)
    if k > 1:
        blocks += _section("Model recovery", or_reason(lambda: result.confusion()._blocks()))
        if rule := _rule_for_size(record):
            blocks += _section(
                "Model recovery", or_reason(lambda: result.confusion(rule)._blocks())
            )
    else:
        blocks += or_reason(lambda: result.parameter_recovery()._blocks())
    if k == 2 and not is_biased(record):
        blocks += _section("Optimal criterion", or_reason(lambda: _criterion(result)))
    if record.observation is not None and k == 2:
        blocks += _section("Verdict", or_reason(lambda: result.verdict()._blocks()))
    if record.observation is not None and k > 2:
        blocks += _section("Verdicts", or_reason(lambda: _pairwise_verdicts(result)))
    if record.observation is not None and record.settings.get("kind") == "informed" and k > 1:
        blocks.append(
            "This holds for the models as fitted to these data. It does not reward simplicity: "
            "the data-informed method tends to favour the more complex model."
        )
    return blocks + result.audit._blocks()


def _rule_for_size(record: Record) -> str | None:
    """Where models differ in size, a rule that can choose the smaller, as the best fit may not."""
    if len(set(record.n_params or ())) < 2:
        return None
    if record.settings.get("gof", "nll") != "nll":
        return "knn" if len(record.names) > 2 else None  # Two models get the optimal criterion.
    bic = bic_of(record)
    return "bic" if bic is not None and np.ptp(bic) > 0 else "aic"


def _section(title: str, blocks: list[Block]) -> list[Block]:
    return blocks if isinstance(blocks[0], Heading) else [Heading(title), *blocks]


def _opening(record: Record) -> list[Block]:
    settings, replicates = record.settings, record.replicates
    title = _TITLES.get(settings.get("kind", ""), "PBCM")
    text = f"Simulated data sets per model: {len(replicates):,}"
    if replicates[-1] >= len(replicates):
        text += f" (part of a run: numbers {replicates[0]:,} to {replicates[-1]:,}"
        text += ", with gaps)" if replicates[-1] - replicates[0] >= len(replicates) else ")"
    text += "."
    if wanted := settings.get("interrupted"):
        text += f" The run was interrupted before it reached {wanted:,}."
    text = " ".join([text, *source_in_words(record), *priors_in_words(record)])
    if count := settings.get("participants"):
        text += f" Fits are summed over {count:,} participants."
    text += f" Fit is by {measure_name(record)}; lower is better. ± is one Monte Carlo error."
    if count:
        title += ", summed"
    notes = [*ranks_in_words(record), *_jeffreys(record)]
    return [Heading(f"{title}: {' vs '.join(record.names)}"), text, *notes]


def source_in_words(record: Record) -> list[str]:
    if not (uncertainty := record.settings.get("uncertainty")):
        return []
    return [f"Each model generated from {_SOURCES.get(uncertainty, _SOURCES['nonparametric'])}."]


def priors_in_words(record: Record) -> list[str]:
    """One sentence per model, since priors with the same description need not be the same."""
    priors = record.settings.get("priors", {})
    return [f"Prior of {name}: {priors[name]}." for name in record.names if name in priors]


def _jeffreys(record: Record) -> list[str]:
    lines = []
    for name, chains in record.settings.get("jeffreys", {}).items():
        text = (
            f"Jeffreys' prior of {name}: each draw ends its own chain of {chains['steps']} steps, "
            f"and correlates {chains['memory']:.2f} with that chain's start."
        )
        if chains["infeasible"]:
            text += f" {chains['infeasible']:.1%} of the space is infeasible."
        lines += [f"{text} {chains['caveat']}".strip()] * (name in record.names)
    return lines


def _parameters(params: Params) -> str:
    def shown(given: np.ndarray) -> str:
        values = [f"{value:.3g}" for value in np.ravel(given)[:9]]
        if np.ndim(given) == 0:
            return values[0]
        return f"[{' '.join(values if len(values) < 9 else [*values[:6], '...'])}]"

    return ", ".join(f"{name} = {shown(values)}" for name, values in params.items())


def _observed_fits(record: Record) -> list[Block]:
    seen = record.observation
    assert seen is not None
    fits = seen.fits
    header = ["model", measure_name(record)]
    rows = [[name, f"{float(fits[name].gof):.6g}"] for name in record.names]
    if record.n_params is not None:
        header.append("free parameters")
        rows = [[*row, str(free_parameters(record, row[0]))] for row in rows]
    if record.settings.get("gof") == "nll" and seen.deviance:
        header += ["G²", "df"]
        for row, name in zip(rows, record.names, strict=True):
            known = name in seen.deviance
            row += [f"{seen.deviance[name]:z.2f}", f"{seen.df[name]}"] if known else ["-", "-"]
    estimates = []
    for name in record.names:
        if fits[name].status == Status.IMPOSSIBLE:
            estimates.append(f"{name}: the data are impossible under it.")
            if record.settings.get("kind") == "informed" and fits[name].params:
                estimates[-1] += " It generates from its closest fit by RMSD."
        elif fits[name].params:
            estimates.append(f"{name}: {_parameters(fits[name].params)}")
        if labels := unidentified(record, name):
            estimates.append(
                f"Not identified in {name}, as distant values fit equally well: "
                f"{', '.join(labels)}."
            )
    return [Heading("Fits to the real data"), Table(header, rows), *estimates]


def _criterion(result: "Result") -> list[Block]:
    if result.m < 2:
        return ["One data set per model is too few to learn a criterion from. Raise m."]
    (first, second), criterion = result.names, result.criterion()
    if criterion.gap[0] == criterion.gap[1]:
        return ["Every data set gives the same difference in fit, so no criterion can help."]
    advice = (
        f"Choose {first} when its fit minus that of {second} is below {criterion}, and "
        f"{second} otherwise. This criterion makes the fewest errors."
    )
    # The table belongs under this heading, so it loses its own.
    rates = or_reason(lambda: result.confusion("optimal")._blocks()[1:])
    return [Heading("Model recovery: the optimal criterion, cross-validated"), advice, *rates]


def _pairwise_verdicts(result: "Result") -> list[Block]:
    rows, refusals = [], []
    for a, b, verdict, refusal in comparisons(result):
        if verdict is None:
            rows.append([a, b, "refused", "-", "-", "-"])
            refusals.append(f"{a} vs {b}. {refusal}")
            continue
        tails = (probability(verdict.p_values[n], verdict.p_errors[n]) for n in (a, b))
        rows.append([a, b, verdict.decision, f"{verdict.delta:.4g}", *tails])
        if verdict.winner in verdict.misfits:
            rows[-1][2] += " (misfits)"
    fits = adequacy(result._reference.record)
    return [
        Heading("Verdicts, pair by pair"),
        Table(["first", "second", "verdict", "difference", "p of first", "p of second"], rows, 3),
        "p: how often a model's own data favour its rival as much as the real data do. A model is "
        "rejected if p < 0.05, with no correction for the number of pairs, unless in an informed "
        "run it contains its rival.",
        *["No p can fall below 0.05 with so few data sets. Raise m."] * (result.m < 20),
        *refusals,
        Table(["model", "adequacy"], [[n, probability(t.p, t.se)] for n, t in fits.items()]),
        "Adequacy: how often a model fits its own data as badly as it fits the real data.",
        *missing_in_words(fits),
    ]
