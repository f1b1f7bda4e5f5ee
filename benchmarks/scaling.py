"""How the cost of a run grows with m, the cells and the parameters, and that of a group."""

import argparse

import jax
import numpy as np
import peers
import workloads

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


def group():
    models, rng = workloads.integration()["models"], np.random.default_rng(0)
    people = {}
    for name in range(82):
        p = peers.predict("flmp", np.sort(rng.random((2, peers.LEVELS))).ravel())[0]
        people[name] = {"n": 24}, rng.binomial(24, p)

    def everyone(key):
        return pbcm.informed_group(key, models, people, m=1000, progress=False)

    def one_by_one(key):
        return [pbcm.informed(key, models, *people[i], m=82_000, progress=False) for i in range(4)]

    everyone(0), one_by_one(0)
    together, alone = (
        workloads.timed(lambda: everyone(1))[1],
        workloads.timed(lambda: one_by_one(1))[1] / 4,
    )
    print(f"82 participants at m = 1,000: {together:.1f} s. One at m = 82,000: {alone:.1f} s.")


def ten_million():
    def run():
        return pbcm.uninformed(0, m=10**7, keep_params=False, **workloads.integration())

    result, seconds = workloads.timed(run)
    print(f"m = 10,000,000: {seconds:.0f} s with compilation, {result.failed.sum()} failed.")
    print(f"Peak memory: {workloads.peak_gib():.2f} GiB.")
    for name, analysis in {
        "report": lambda: str(result),
        "plot.differences": lambda: pbcm.plot.differences(result).figure.canvas.draw(),
        "plot.landscape": lambda: pbcm.plot.landscape(result).figure.canvas.draw(),
    }.items():
        print(f"{name}: {workloads.timed(analysis)[1]:.1f} s, {workloads.peak_gib():.2f} GiB.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sizes, group, ten_million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    print(workloads.describe_machine(peers.core_count()))
    part()
