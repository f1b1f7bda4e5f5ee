"""FLMP against LIM, end to end, beside SciPy on all cores and vmapped Adam."""

import argparse

import numpy as np
import peers

NAMES = "flmp", "lim"


def adam_fits(models, design, datasets):
    """A function that gives the NLLs after 500 projected steps of Adam."""
    import jax
    import jax.numpy as jnp
    import optax

    optimizer = optax.adam(0.02)

    def fit(model, counts):
        def loss(params):
            p = model.fn(params, design).p
            return -jnp.sum(counts * jnp.log(p) + (design["n"] - counts) * jnp.log1p(-p))

        def step(_, carry):
            params, state = carry
            change, state = optimizer.update(jax.grad(loss)(params), state)
            params = optax.apply_updates(params, change)
            return jax.tree.map(lambda x: jnp.clip(x, 1e-6, 1 - 1e-6), params), state

        start = {name: jnp.full(space.shape, 0.5) for name, space in model.params.items()}
        params, _ = jax.lax.fori_loop(0, 500, step, (start, optimizer.init(start)))
        return -model.fn(params, design).log_prob(counts)

    fit_all = jax.jit(jax.vmap(lambda counts: jnp.stack([fit(m, counts) for m in models])))
    return lambda: np.asarray(fit_all(datasets.reshape(-1, datasets.shape[-1])))


def scipy_fits(datasets, strict):
    jobs = [(name, counts, strict) for rows in datasets for counts in rows for name in NAMES]
    return np.reshape(peers.on_all_cores(peers.fit_integration, jobs)[0], (2, -1, 2))


def main():
    # SciPy's worker processes import this file, and should not load JAX.
    import jax
    import workloads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", type=int, default=1_000_000, help="replicates per model")
    parser.add_argument("--checked", type=int, default=5000, help="replicates that peers fit")
    options = parser.parse_args()
    m, checked = options.m, min(options.checked, options.m)
    print(workloads.describe_machine(peers.core_count()))
    workload, rows = workloads.integration(), np.arange(checked) * (m // checked)

    _, seconds = peers.on_all_cores(peers.integration_replicate, [(i,) for i in range(checked)])
    peer_rate = 4 * checked / seconds
    _, one_core = workloads.timed(lambda: [peers.integration_replicate(i) for i in range(1000)])

    lines, notes = [], []
    for precision in "float64", "float32":
        with jax.enable_x64(precision == "float64"):
            _, first = workloads.whole_run(0, workload, 1000)
            _, second = workloads.whole_run(0, workload, 1000)
            workloads.whole_run(1, workload, m // 8)  # Rare hard fits compile the full solver.
            result, seconds = workloads.whole_run(2, workload, m)
            datasets = workloads.datasets_of(2, workload, result, rows)
        ours, optimum = result.gof[:, rows], scipy_fits(datasets, strict=True)
        lines.append((f"pbcm_jax, {precision}", 4 * m / seconds, ours - optimum))
        notes.append(
            f"{precision}: {result.failed.sum()} of {4 * m:,} fits failed. The first result at "
            f"m = 1,000 took {first:.1f} s, of which {first - second:.1f} s was compilation: "
            f"{first / one_core:.1f} times the {one_core:.1f} s of one SciPy core. "
            f"Peak memory so far: {workloads.peak_gib():.2f} GiB."
        )
        del result
    # The peers are scored on the last data sets.
    lines.append(("SciPy L-BFGS-B, all cores", peer_rate, scipy_fits(datasets, False) - optimum))
    adam = adam_fits(workload["models"], workload["design"], datasets)
    adam()
    fits, seconds = workloads.timed(adam)
    lines.append(("optax Adam, fits only", fits.size / seconds, fits.reshape(2, -1, 2) - optimum))

    print(f"\n{'':27}{'fits/s':>10}{'x SciPy':>9}{'off':>9}{'worst':>10}")
    for name, rate, excess in lines:
        off = np.mean(~(excess <= 0.001))
        print(f"{name:27}{rate:10,.0f}{rate / peer_rate:9.1f}{off:9.2%}{excess.max():10.1e}")
    print(f"\nOff: over 0.001 nats above a strict L-BFGS-B, among {4 * checked:,} fits.")
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
