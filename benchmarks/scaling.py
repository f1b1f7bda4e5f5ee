"""How the cost of a run grows with m, the cells and the parameters, and what each verb costs."""

import argparse

import jax
import peers
import workloads
from speed import in_a_fresh_process

import pbcm_jax as pbcm


def warm_rate(workload, m):
    workloads.whole_run(0, workload, min(m, 20_000) // 10)
    result, seconds = workloads.whole_run(1, workload, m, keep_params=False)
    return (
        f"{seconds:7.2f} s {result.gof.size / seconds:10,.0f} fits/s {result.failed.sum()} failed"
    )


def repeated(workload, times):
    """The same models with every cell measured several times over."""

    def longer(model):
        def fn(params, design):
            once = model.fn(params, design)
            return pbcm.Binomial(design["n"], jax.numpy.tile(once.p, times))

        return pbcm.Model(fn, model.params, name=model.name)

    return workload | {"models": [longer(model) for model in workload["models"]]}


def sizes():
    usual = workloads.integration()
    for m in 10_000, 100_000, 1_000_000:
        print(f"m = {m:<9,} 35 cells, 10 parameters     {warm_rate(usual, m)}")
    for times in 3, 10:
        rate = warm_rate(repeated(usual, times), 20_000)
        print(f"m = 20,000   {35 * times:3} cells, 10 parameters     {rate}")
    for levels, m in (15, 5000), (50, 1000):
        shape = f"{levels * (levels + 2)} cells, {2 * levels} parameters"
        print(f"m = {m:<8,} {shape:28} {warm_rate(workloads.integration(levels), m)}")


def _cold_and_warm(verb):
    jax.config.update("jax_enable_compilation_cache", False)
    models, lags = workloads.retention(), {"t": [1, 3, 6, 9, 12, 18], "n": 100}
    prior = {"a": pbcm.Interval(0.6, 1), "b": pbcm.Interval(0.1, 1)}
    recall, free = [94, 77, 40, 26, 24, 16], {"t": pbcm.Interval(1, 30)}
    calls = {
        "fit": lambda key: pbcm.fit(models[0], lags, recall),
        "informed": lambda key: pbcm.informed(key, models, lags, recall),
        "compare": lambda key: pbcm.compare(key, models, lags, recall),
        "complexity": lambda key: pbcm.complexity(key, models[0], lags),
        "sample_size": lambda key: pbcm.sample_size(
            key, models, lambda n: lags | {"n": n}, prior=prior, target=0.9
        ),
        "optimize_design": lambda key: pbcm.optimize_design(key, models, lags, free, prior=prior),
    }
    return [peers.timed(lambda key=key: str(calls[verb](key)))[1] for key in (0, 1)]


def verbs():
    """Each in a process of its own, on two forgetting curves."""
    for verb in "fit", "informed", "compare", "complexity", "sample_size", "optimize_design":
        cold, warm = in_a_fresh_process(_cold_and_warm, verb)
        print(f"{verb:16}{cold:6.2f} s cold {warm:6.2f} s warm", flush=True)


def ten_million():
    def run():
        return pbcm.uninformed(0, m=10**7, keep_params=False, **workloads.integration())

    result, seconds = peers.timed(run)
    print(f"m = 10,000,000: {seconds:.0f} s with compilation, {result.failed.sum()} failed.")
    print(f"Peak memory: {workloads.peak_gib():.2f} GiB.")
    for name, analysis in {
        "report": lambda: str(result),
        "plot.differences": lambda: pbcm.plot.differences(result).figure.canvas.draw(),
        "plot.landscape": lambda: pbcm.plot.landscape(result).figure.canvas.draw(),
    }.items():
        print(f"{name}: {peers.timed(analysis)[1]:.1f} s, {workloads.peak_gib():.2f} GiB.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sizes, verbs, ten_million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    print(workloads.describe_machine(peers.core_count()))
    part()
