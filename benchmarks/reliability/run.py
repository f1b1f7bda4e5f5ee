"""How often a fit is wrong and says that it converged, whatever the units and bounds."""

import argparse
import collections
import functools
import itertools
import multiprocessing

import development
import held_out
import jax
import new_kinds
import numpy as np
import oracle
from cases import Rmsd
from variants import variant

import pbcm_jax as pbcm

GROUPS = {
    "development": development.CASES,
    "held out": held_out.CASES,
    "new kinds": new_kinds.CASES,
}
CASES = new_kinds.CASES | held_out.CASES | development.CASES
NATS, SHARE_OF_RMSD = 1e-3, 1e-4  # How far above the judge a fit is wrong.
ROUTES = "fit", "fit_many", "fit_many, by agreement"


def fits_of(case, datasets, judged, generous, converted):
    """By route: each fit's GOF in the first units, whether it converged, and NumPy's GOF there."""
    model, design, data, gof, scale, shift, units = variant(case, datasets, generous, converted)
    rows = [jax.tree.map(lambda leaf, i=i: leaf[i], data) for i in range(judged)]
    singles = [pbcm.fit(model, design, row, gof=gof) for row in rows]
    for fit in (
        jax.tree.map(lambda *leaves: np.stack(leaves), *singles),
        pbcm.fit_many(model, design, data, gof=gof, progress=False),
    ):
        points = np.column_stack([fit.params[name] for name in case.parameters]) / units
        with np.errstate(all="ignore"):
            again = [
                oracle.gof(case, y, x[None])[0] for y, x in zip(datasets, points, strict=False)
            ]
        yield (fit.gof - shift[: len(points)]) / scale, fit.ok, np.array(again)


def measure(judged, total, name):
    """By route, the numbers of fits, of wrong ones that converged, and of failures."""
    case, counts = CASES[name], collections.defaultdict(lambda: np.zeros(3, int))
    datasets = np.array([oracle.simulate(case, number)[0] for number in range(total)])
    judge = np.array([oracle.best_fits(case, number) for number in range(judged)]).T
    variants = list(itertools.product((False, True), repeat=2))
    fits = {v: list(fits_of(case, datasets, judged, *v)) for v in variants}

    def count(route, fit, best):
        gof, ok, again = (column[: len(best)] for column in fit)
        tolerance = SHARE_OF_RMSD * best if isinstance(case.data, Rmsd) else NATS
        # A GOF below what its own parameters give is as wrong as one above the best.
        wrong = ~(gof <= best + tolerance) | (np.isfinite(again) & (gof < again - tolerance))
        counts[route] += len(best), np.sum(wrong & ok), np.sum(~ok)

    for (generous, _), (single, many) in fits.items():
        count("fit", single, judge[int(generous)])
        count("fit_many", many, judge[int(generous)])
        # SciPy is too slow to judge them all, but no other units or narrower bounds may do better.
        rivals = [
            np.where(fits[v][1][1], fits[v][1][0], np.inf) for v in variants if v[0] <= generous
        ]
        count("fit_many, by agreement", many, np.min(rivals, axis=0))
    return np.array([counts[route] for route in ROUTES])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=CASES, help="by default, all")
    parser.add_argument("--judged", type=int, default=40, help="data sets that SciPy fits")
    parser.add_argument("--many", type=int, default=400, help="data sets given to fit_many")
    options = parser.parse_args()

    print(f"{'Wrong/failed':26}", *ROUTES, sep="   ")
    found, job = {}, functools.partial(measure, options.judged, options.many)
    # A process for each model frees its compiled code.
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        for name, counts in zip(options.models, pool.imap(job, options.models), strict=True):
            found[name] = counts
            cells = (f"{wrong}/{failed}" for _, wrong, failed in counts)
            print(f"{name:26}", *map(str.rjust, cells, map(len, ROUTES)), sep="   ", flush=True)

    print(f"\n{'':38}{'fits':>9}{'wrong':>8}{'failed':>8}")
    for group, cases in GROUPS.items():
        totals = sum((found[name] for name in cases if name in found), np.zeros((3, 3), int))
        for route, (fits, wrong, failed) in zip(ROUTES, totals, strict=True):
            print(f"{group:14}{route:24}{fits:9,}{wrong:8,}{failed:8,}")


if __name__ == "__main__":
    main()
