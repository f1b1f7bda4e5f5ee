"""Every workload beside its peer, with the accuracy of both, in one table.

Settings are the defaults unless a row says otherwise. A fit is off if it failed, or is over 0.001
nats above the best that any method here found for its data set.
"""

import argparse
import gc
import inspect
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import bandits_scipy
import diffusion_hddm
import lca_scipy
import numpy as np
import peers
import roc_scipy
from peers import timed

NATS = 1e-3


class Row(NamedTuple):
    workload: str
    ours: str
    peer: str
    ratio: float
    accuracy: str


def rates(workload, ours, peer, our_gofs, peer_gofs, *judges):
    """From fits per second, and the GOFs for some of the data sets."""
    best = np.fmin.reduce([our_gofs, peer_gofs, *judges])
    off = [np.sum(~(gofs <= best + NATS)) for gofs in (our_gofs, peer_gofs)]
    accuracy = f"{off[0]} and {off[1]} of {best.size:,} off"
    speeds = (f"{rate:,.{0 if rate > 20 else 1}f}/s" for rate in (ours, peer))
    return Row(workload, *speeds, ours / peer, accuracy)


def in_a_fresh_process(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def answers(fit):
    return np.where(fit.ok, fit.gof, np.nan)


def scipy_landscape(datasets, strict, names=("flmp", "lim")):
    jobs = [(name, counts, strict) for counts in datasets for name in names]
    return peers.on_all_cores(peers.fit_integration, jobs)


def landscape(scale):
    import workloads  # SciPy's worker processes import this file, and should not load JAX.

    m, workload = int(1_000_000 * scale), workloads.integration()
    rows = np.arange(5000) * (m // 5000)
    _, peer_seconds = peers.on_all_cores(peers.integration_replicate, [(i,) for i in rows])
    workloads.whole_run(0, workload, m // 8)
    result, seconds = workloads.whole_run(1, workload, m)
    datasets = np.concatenate(workloads.datasets_of(workload, result, rows))
    ours = np.where(result.failed, np.nan, result.gof)[:, rows].ravel()
    peer, strict = (scipy_landscape(datasets, strict)[0] for strict in (False, True))
    speeds = 4 * m / seconds, 4 * len(rows) / peer_seconds
    row = rates(f"The landscape, warm, m = {m:,}", *speeds, ours, np.array(peer), strict)
    yield row._replace(accuracy=f"{row.accuracy}; {result.failed.sum()} failed in all")


def _first_results():
    import jax
    import psutil
    import workloads

    jax.config.update("jax_enable_compilation_cache", False)
    result, first = workloads.whole_run(0, workloads.integration(), 1000)
    compiled, sizes, times = [], [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))
    )
    for _ in range(50):
        # As a notebook does when a cell is run again.
        exec(compile(inspect.getsource(workloads), "cell", "exec"), cell := {})
        again, seconds = workloads.whole_run(0, cell["integration"](), 1000)
        assert np.array_equal(again.gof, result.gof)
        times.append(seconds)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    growth, count = np.polyfit(range(40), sizes[10:], 1)[0], sum(compiled)
    datasets = workloads.datasets_of(workloads.integration(), result, range(1000))
    return first, np.median(times), count, growth, result.gof, np.concatenate(datasets)


def first_result(scale):
    first, again, compilations, growth, gof, datasets = in_a_fresh_process(_first_results)
    _, peer = timed(lambda: [peers.integration_replicate(i) for i in range(1000)])
    usual, strict = (np.array(scipy_landscape(datasets, strict)[0]) for strict in (False, True))
    accuracy, one_core = (
        rates("", 1, 1, gof.ravel(), usual, strict).accuracy,
        f"{peer:.1f} s, 1 core",
    )
    yield Row("Its first result, m = 1,000", f"{first:.1f} s", one_core, peer / first, accuracy)
    leak = f"{compilations} compilations, {growth:+.2f} MiB a run"
    yield Row("The same, redefined 50 times", f"{again:.2f} s", one_core, peer / again, leak)


def vmapped(scale):
    import jax
    import workloads

    import pbcm_jax as pbcm

    workload = workloads.integration()
    result, _ = workloads.whole_run(0, workload, 256)
    datasets = np.concatenate(workloads.datasets_of(workload, result, range(256)))
    peer, peer_seconds = scipy_landscape(np.tile(datasets, (8, 1)), False, ["flmp"])
    strict, _ = scipy_landscape(datasets, True, ["flmp"])
    model, design = workload["models"][0], workload["design"]
    for starts in None, 1:
        solver = pbcm.ProjectedNewton(starts=starts)
        fit = jax.jit(jax.vmap(lambda y, solver=solver: pbcm.fit(model, design, y, solver=solver)))
        calls = [timed(lambda fit=fit: jax.device_get(fit(datasets))) for _ in range(10)]
        speeds = 512 / np.median([seconds for _, seconds in calls[1:]]), len(peer) / peer_seconds
        name = "jit(vmap(fit)), 512 data sets" + ", starts=1" * bool(starts)
        yield rates(name, *speeds, answers(calls[0][0]), np.array(peer[:512]), strict)


def _fit_many(name, count, checked, peer, our_starts):
    """`peer(model, design, datasets)` gives its GOFs and the seconds that they took."""
    import jax
    import trials

    import pbcm_jax as pbcm

    model, design, datasets = trials.simulated(name, count)
    some, one = (jax.tree.map(lambda a, n=n: a[:n], datasets) for n in (checked, 1))
    (theirs, peer_seconds), found = peer(model, design, some), []
    for starts in our_starts:
        options = {"solver": pbcm.ProjectedNewton(starts=starts), "progress": False}
        pbcm.fit_many(model, design, one, **options)
        fits, seconds = timed(pbcm.fit_many, model, design, datasets, **options)
        found.append(answers(fits)[:checked])
        label = f"fit_many, {name}, {count:,}" + f", starts={starts}" * bool(starts)
        row = rates(label, count / seconds, checked / peer_seconds, found[-1], theirs, *found)
        gaps = [np.nanmean(gofs - np.fmin.reduce([theirs, *found])) for gofs in (found[-1], theirs)]
        means = f"mean excess {gaps[0]:.2g} and {gaps[1]:.2g}; {np.sum(~fits.ok)} failed in all"
        yield row._replace(accuracy=f"{row.accuracy}; {means}")


def _against_scipy(name, count, peer_starts, our_starts):
    import jax
    import trials

    def peer(model, design, datasets):
        some = (jax.tree.map(lambda a, i=i: a[i], datasets) for i in range(1000))
        jobs = [(name, data, peer_starts, seed) for seed, data in enumerate(some)]
        gofs, seconds = peers.on_all_cores(trials.scipy_fit, jobs)
        return np.array(gofs), seconds

    return _fit_many(name, count, 1000, peer, our_starts)


def learner(scale):
    return _against_scipy("learner", int(10_000 * scale), 10, [None, 10])


def ex_gaussian(scale):
    return _against_scipy("ex-Gaussian", int(10_000 * scale), 2, [None])


def _against_hddm(name, count, checked):
    import jax
    import trials

    def peer(model, design, datasets):
        """Its own likelihood is approximate, so its estimates are scored by the exact one."""
        ranges = trials.CASES[name][3]
        jobs = [(ranges, *data) for data in zip(datasets["choice"], datasets["rt"], strict=True)]
        points, seconds = peers.on_all_cores(diffusion_hddm.fit, jobs)
        score = jax.jit(jax.vmap(lambda p, data: -model.fn(p, design).log_prob(data)))
        params = dict(zip(ranges, np.transpose(points), strict=True))
        return np.array(score(params, datasets)), seconds

    return _fit_many(name, count, checked, peer, [None])


def wiener(scale):
    return _against_hddm("Wiener", int(10_000 * scale), 1000)


def full_diffusion(scale):
    return _against_hddm("full diffusion", int(64 * scale), 40)


def leaky_accumulator(scale):
    """The whole cold run against the peer's LCA fits alone. Fresh trials score both's estimates."""
    import workloads

    import pbcm_jax as pbcm

    models, design, data = workloads.accumulators(lca_scipy.EDGES)
    m, checked = int(1000 * scale), 2 * peers.core_count()
    result, seconds = timed(pbcm.informed, 0, models, design, data, m=m, progress=False)
    rows, error = np.arange(m)[-checked:], result.audit.approximation["LCA"]["LCA"]
    datasets = pbcm.resimulate(result, models[0], rows)
    # With so many trials, the noise in the peer's likelihood is as large as our error.
    trials = int(design["n"] * result.record.deviance[0].mean() / error**2)
    jobs = [(counts, trials) for counts in datasets]
    theirs, peer_seconds = peers.on_all_cores(lca_scipy.fit, jobs, warm_up=False)
    ours = np.column_stack([result.fitted["LCA"]["LCA"][name][rows] for name in models[0].params])
    pairs = zip([*ours, *theirs], [*datasets] * 2, strict=True)
    scores, _ = peers.on_all_cores(
        lca_scipy.nll, [(*p, 2_000_000, 1) for p in pairs], warm_up=False
    )
    gap = np.subtract(*np.reshape(scores, (2, -1)).mean(axis=1))
    speeds = 2 * m / seconds, checked / peer_seconds
    note = f"error {error:.2g} nats, as with {trials:,} trials; ours less the peer's NLL, {gap:.2g}"
    name = f"LCA against diffusion, m = {m:,}"
    yield Row(name, *(f"{rate:.3g}/s" for rate in speeds), speeds[0] / speeds[1], note)


def in_numpy(scale):
    import workloads

    import pbcm_jax as pbcm

    model = pbcm.ExternalModel(peers.forget, workloads.retention()[0].params, log_prob=peers.recall)
    rng, count, options = np.random.default_rng(0), int(4000 * scale), {"progress": False}
    truths = [{"a": a, "b": b} for a, b in rng.uniform([0.5, 0.1], [1, 1], (count, 2))]
    datasets = np.array([peers.forget(rng, truth, peers.LAGS) for truth in truths])
    pbcm.fit_many(model, peers.LAGS, datasets[:1], **options)
    fits, seconds = timed(pbcm.fit_many, model, peers.LAGS, datasets, **options)
    peer, peer_seconds = peers.on_all_cores(peers.fit_recall, [(y,) for y in datasets])
    speeds = count / seconds, count / peer_seconds
    yield rates(f"fit_many, ExternalModel, {count:,}", *speeds, answers(fits), np.array(peer))


def bandits(scale):
    import workloads

    import pbcm_jax as pbcm

    workload = workloads.bandits(bandits_scipy.BOUNDS, bandits_scipy.PRIOR)
    m, checked = int(1000 * scale), 20
    design, names = workload["design"], [model.name for model in workload["models"]]
    jobs = [([g, i], name, design, 10) for g, name in enumerate(names) for i in range(checked)]
    _, peer_seconds = peers.on_all_cores(bandits_scipy.replicate, jobs)
    workloads.whole_run(0, workload, 20)
    result, seconds = workloads.whole_run(1, workload, m)
    # The first replicates get the audit's extra effort, so the last ones are checked.
    rows, jobs = np.arange(m)[-checked:], []
    for model in workload["models"]:
        data = pbcm.resimulate(result, model, rows)
        for choices, rewards in zip(
            data["response"].tolist(), data["feedback"].tolist(), strict=True
        ):
            jobs.append((len(jobs), list(zip(choices, rewards, strict=True)), design, 10))
    peer, _ = peers.on_all_cores(bandits_scipy.fit_all, jobs)
    ours = np.where(result.failed, np.nan, result.gof)[:, rows].ravel()
    speeds = result.gof.size / seconds, ours.size / peer_seconds
    row = rates(f"Five bandit models, m = {m:,}", *speeds, ours, np.ravel(peer))
    yield row._replace(accuracy=f"{row.accuracy}; {result.failed.sum()} failed in all")


def group(scale):
    import workloads

    import pbcm_jax as pbcm

    models, rng, people = workloads.integration()["models"], np.random.default_rng(0), {}
    for name in range(82):
        p = peers.predict("flmp", np.sort(rng.random((2, peers.LEVELS))).ravel())[0]
        people[name] = {"n": 24}, rng.binomial(24, p)
    for key in 0, 1:
        found, together = timed(pbcm.informed_group, key, models, people, m=1000, progress=False)
        each = [
            timed(pbcm.informed, key, models, *people[i], m=82_000, progress=False)
            for i in range(4)
        ]
    alone, failed = (
        np.mean([seconds for _, seconds in each]),
        sum(r.failed.sum() for r in found.values()),
    )
    note = f"14 fits a replicate against 6; {failed} failed"
    yield Row(
        "82 participants, m = 1,000",
        f"{together:.1f} s",
        f"{alone:.1f} s, 1 run",
        alone / together,
        note,
    )


def fit_group(scale):
    import jax
    import workloads

    import pbcm_jax as pbcm

    workload, rng = (
        workloads.bandits(bandits_scipy.BOUNDS, bandits_scipy.PRIOR),
        np.random.default_rng(0),
    )
    models, design, people = workload["models"][:3], workload["design"], {}
    for name in range(44):
        own = design | {"mu1": np.repeat(rng.normal(size=20), 10)}
        params = pbcm.sample_prior(name, models[2], own, workload["prior"][2])
        people[name] = own, pbcm.simulate(name, models[2], params, own)
    datasets = jax.tree.map(lambda *a: np.stack(a), *(data for _, data in people.values()))
    for _ in range(2):
        table, ours = timed(pbcm.fit_group, models, people, progress=False)
        _, peer = timed(
            lambda: [pbcm.fit_many(m, design, datasets, progress=False) for m in models]
        )
    note = f"{np.sum(table['status'] != 'converged')} failed"
    yield Row(
        "fit_group, 44 designs, 3 models",
        f"{ours:.2f} s",
        f"{peer:.2f} s, 1 design",
        peer / ours,
        note,
    )


def recognition(scale):
    """A group's whole run. Each replicate takes 14 fits, which the peer would need too."""
    import pbcm_jax as pbcm

    models = [pbcm.models.unequal_variance(6), pbcm.models.dual_process(6)]
    people, m = {i: ({"n": [70, 70]}, roc_scipy.person(i)) for i in range(33)}, int(1000 * scale)
    pbcm.informed_group(0, models, dict(list(people.items())[:4]), m=20, progress=False)
    found, seconds = timed(pbcm.informed_group, 1, models, people, m=m, progress=False)
    rows, jobs = np.arange(m)[-8:], []
    for result, model in itertools.product(found.values(), models):
        jobs += itertools.product(pbcm.resimulate(result, model, rows), [False, True])
    ours = np.ravel([np.where(r.failed, np.nan, r.gof)[:, rows] for r in found.values()])
    tried = {
        k: peers.on_all_cores(roc_scipy.fit, [(*job, k) for job in jobs]) for k in (1, 2, 4, 8)
    }
    best = np.fmin.reduce([ours, *(gofs for gofs, _ in tried.values())])
    off = {k: np.sum(~(np.array(gofs) <= best + NATS)) for k, (gofs, _) in tried.items()}
    starts = next((k for k in tried if off[k] <= np.sum(~(ours <= best + NATS))), 8)
    speeds = 14 * m * len(people) / seconds, len(jobs) / tried[starts][1]
    row = rates(
        f"Two ROC models, 33 people, m = {m:,}", *speeds, ours, np.array(tried[starts][0]), best
    )
    failed = sum(result.failed.sum() for result in found.values())
    singly = f"with one, {len(jobs) / tried[1][1]:.0f}/s and {off[1]} off"
    yield row._replace(
        accuracy=f"{row.accuracy} at {starts} starts ({singly}); {failed} failed in all"
    )


def main():
    import workloads

    parts = landscape, first_result, vmapped, learner, ex_gaussian, bandits, group
    parts += wiener, full_diffusion, leaky_accumulator, in_numpy, fit_group, recognition
    parts = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"some of {', '.join(parts)}")
    parser.add_argument(
        "--scale", type=float, default=1, help="times our usual sizes, as for a GPU"
    )
    options = parser.parse_args()
    print(workloads.describe_machine(peers.core_count()))
    line = "{:42}{:>11}{:>19}{:>8}   {}".format
    print(line("", "pbcm_jax", "peer", "ratio", "accuracy: ours and the peer's"))
    for name in options.parts:
        for row in parts[name](options.scale):
            print(line(*row._replace(ratio=f"{row.ratio:.3g}")), flush=True)


if __name__ == "__main__":
    main()
