"""How far the fits behind a result can be trusted."""

from dataclasses import dataclass

import numpy as np

from pbcm_jax.analysis.approximation import REAL_DATA, caution, doubts
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.estimate import Estimate, proportion
from pbcm_jax.analysis.failures import causes, failed_fits, unlike_likelihoods, unnormalised
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.outcome import Flag, Status

_FLAGS = (Flag.ON_BOUND, Flag.RETRIED, Flag.TRAILED, Flag.AUDITED, Flag.MISSED)


@dataclass(frozen=True, repr=False)
class Audit(Printable):
    """What happened to the fits. Each dict is by fitted model, except `rejected`.

    Attributes:
        fits: The number of fits of each model.
        failed: How many still failed after their retries.
        causes: Those failures by cause, for the models that have any.
        impossible: How many data sets it gives probability 0. Those are losses, not failures.
        retried: How many needed a second, wider search.
        on_bound: The share of successful fits with a free parameter on a bound or a tie.
        trailed: How many first ended worse than the generating parameters, and were redone.
        audited: How many were refitted with far more effort.
        missed: How many of those refits found a better optimum, which replaced the first.
        miss_rate: missed / audited, which estimates the rate among the fits that were not
            audited. NaN if none was.
        miss_bound: The exact upper 95% bound on that rate.
        starts: The starts per fit.
        raised: For each model whose audit found misses and so made the run repeat with more
            starts, how many it had at first.
        rejected: By generating model, the share of prior draws that were infeasible.
        external: Whether another program made the fits, so that only failures are known.
        errors: For each `ExternalModel` whose code failed, some of the messages.
        approximation: For each `Simulated` model, the root mean square error of its GOF against
            fresh simulation at the fitted parameters: by generating model, and under "" for the
            real data.
        rare: How many of its fits were to an outcome too rare to learn, which those errors leave
            out. Their GOFs may be far too low.
        doubts: What those errors could change, in words.
        unnormalised: Pairs of an external model and a rival, of which the second fits the first's
            own data far better than any normalised likelihood could.
    """

    fits: int
    failed: dict[str, int]
    causes: dict[str, dict[str, int]]
    impossible: dict[str, int]
    retried: dict[str, int]
    on_bound: dict[str, Estimate]
    trailed: dict[str, int]
    audited: dict[str, int]
    missed: dict[str, int]
    miss_rate: dict[str, Estimate]
    miss_bound: dict[str, float]
    starts: dict[str, int]
    raised: dict[str, int]
    rejected: dict[str, Estimate]
    external: bool
    errors: dict[str, list[str]]
    approximation: dict[str, dict[str, float]]
    rare: dict[str, int]
    doubts: list[str]
    unnormalised: list[tuple[str, str]]

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [Heading("Fit audit")]
        if self.external:
            blocks.append(
                f"Another program made these fits, so only failures are known: "
                f"{sum(self.failed.values()):,} of {self.fits * len(self.failed):,}."
            )
        else:
            header = ["model", "starts", "failed", "on a bound", "redone", "missed", "miss rate"]
            blocks += [
                Table(header, [self._row(name) for name in self.failed]),
                f"Of {self.fits:,} fits per model. Redone: at first worse than the generating "
                "parameters. Missed: a far wider search of a subsample found a better fit; the "
                "rate is an upper 95% bound.",
            ]
        blocks += [
            f"Failed fits of {name}: {count:,}, {cause}."
            for name, counts in self.causes.items()
            for cause, count in counts.items()
        ]
        blocks += [f"From {name}: {text}" for name, texts in self.errors.items() for text in texts]
        blocks += [f"Caution: {unlike_likelihoods(*pair)}" for pair in self.unnormalised]
        blocks += self._approximations()
        blocks += [
            f"Data sets that are impossible under {name}, and so losses for it: {count:,}."
            for name, count in self.impossible.items()
            if count
        ]
        blocks += [
            f"A first audit found that fits of {name} had missed the optimum, so the run was "
            f"repeated, with {self.starts[name]} starts in place of {first}."
            for name, first in self.raised.items()
        ]
        blocks += [
            f"Caution: about {rate.value:.1%} of the fits of {name} that were not audited may be "
            "local optima. Give the solver more starts, or leave their number to the run."
            for name, rate in self.miss_rate.items()
            if rate.value > 0.01
        ]
        blocks += [
            f"Of the draws from the prior of {name}, a share of {share} were infeasible and "
            "were drawn again."
            for name, share in self.rejected.items()
            if share.value > 0
        ]
        return blocks

    def _approximations(self) -> list[Block]:
        blocks: list[Block] = []
        for name, errors in self.approximation.items():
            parts = [
                f"{error:.2g} on {f'data from {source}' if source else 'the real data'}"
                for source, error in errors.items()
            ]
            blocks.append(
                f"Fits of {name} use probabilities that were learnt from its simulator. Against "
                "fresh simulation at the fitted parameters, the GOF is off by about "
                f"{', '.join(parts)}."
            )
        blocks += [
            f"That leaves out {count:,} fits of {name} to outcomes that it gives less than once in "
            "100,000 trials. Their GOFs may be far too low."
            for name, count in self.rare.items()
            if count
        ]
        if self.doubts:
            return [*blocks, caution(self.doubts)]
        harmless = "That moves no recovery rate by over 0.01, or twice its error if that is more."
        return blocks + [harmless] * bool(blocks and len(self.failed) > 1)

    def _row(self, name: str) -> list[str]:
        audited, on_bound = self.audited[name], self.on_bound[name]
        return [
            name,
            str(self.starts.get(name, "-")),
            f"{self.failed[name]:,}",
            "-" if np.isnan(on_bound.value) else f"{on_bound:.1%}",
            f"{self.trailed[name]:,}",
            f"{self.missed[name]:,} of {audited:,}",
            f"< {100 * self.miss_bound[name]:.3g}%" if audited else "unknown",
        ]


def tally(record: Record) -> np.ndarray:
    """Counts of all fits, failed fits and each flag, as (generating, fitted, 7).

    A sum over participants carries the counts of its parts, since flags do not add.
    """
    names = record.names
    if pooled := record.settings.get("pooled_counts"):
        return np.array([[pooled[g][f] for f in names] for g in names])
    counts = np.zeros((len(names), len(names), 2 + len(_FLAGS)), int)
    failed = failed_fits(record)
    for g, f in np.ndindex(counts.shape[:2]):
        flags, lost = record.flags[g, :, f].copy(), failed[g, :, f]
        flags[lost] &= ~np.uint8(Flag.ON_BOUND)
        counts[g, f] = len(flags), lost.sum(), *(np.count_nonzero(flags & bit) for bit in _FLAGS)
    if (first := record.settings.get("first_audit")) and not counts[..., -2].any():
        counts[..., -2:] = [[first[g][f] for f in names] for g in names]
    return counts


def audit_counts(record: Record) -> dict[str, dict[str, list[int]]]:
    """Audited and missed fits by generating and fitted model, for a shard that has none."""
    rows = zip(record.names, tally(record)[..., -2:].tolist(), strict=True)
    return {name: dict(zip(record.names, row, strict=True)) for name, row in rows}


def audit(record: Record) -> Audit:
    """See `Result.audit`."""
    from scipy.special import betaincinv

    names = record.names
    fits, failed, on_bound, retried, trailed, audited, missed = (
        dict(zip(names, column.tolist(), strict=True)) for column in tally(record).sum(axis=0).T
    )
    rejected = {}
    if record.rejected is not None:
        for name, draws in zip(names, record.rejected, strict=True):
            count = int(draws.sum(dtype=np.int64))
            rejected[name] = proportion(count, count + len(draws))
    starts, first = (record.settings.get(key) or {} for key in ("starts", "pilot_starts"))
    external, errors = (record.settings.get(key, {}) for key in ("external", "errors"))
    impossible = np.count_nonzero(record.status == Status.IMPOSSIBLE, axis=(0, 1))
    return Audit(
        fits=fits[names[0]],
        failed=failed,
        causes=causes(record),
        impossible=dict(zip(names, impossible.tolist(), strict=True)),
        retried=retried,
        on_bound={n: proportion(on_bound[n], fits[n] - failed[n]) for n in names},
        trailed=trailed,
        audited=audited,
        missed=missed,
        miss_rate={n: proportion(missed[n], audited[n]) for n in names},
        miss_bound={
            n: float(betaincinv(missed[n] + 1, audited[n] - missed[n], 0.95))
            if missed[n] < audited[n]
            else 1.0
            for n in names
        },
        starts={n: starts[n] for n in names if n in starts and external.get(n) != "fit"},
        raised={n: first[n] for n in names if n in first and first[n] < starts.get(n, 0)},
        rejected=rejected,
        external=record.settings.get("kind") == "external",
        # A checkpoint's parts keep the messages of failures that a later call has mended.
        errors={n: errors[n] for n in names if errors.get(n) and any(failed.values())},
        approximation={
            name: {s: each["errors"][s] for s in (*names, REAL_DATA) if s in each["errors"]}
            for name, each in record.settings.get("approximation", {}).items()
            if name in names and each["errors"]
        },
        rare={
            n: int(np.count_nonzero(record.flags[..., f] & Flag.RARE)) for f, n in enumerate(names)
        },
        doubts=doubts(record),
        unnormalised=unnormalised(record),
    )
