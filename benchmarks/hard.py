"""The speed-accuracy curves of Wagenmakers et al.'s Table 3, beside multi-start SciPy."""

import argparse

import numpy as np
import peers

NAMES = "exponential", "diffusion"
MISS = 1e-4


def main():
    # SciPy's worker processes import this file, and should not load JAX.
    import workloads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", type=int, default=10_000, help="replicates per model")
    parser.add_argument("--checked", type=int, default=100, help="replicates that SciPy fits")
    parser.add_argument("--starts", type=int, default=64, help="the most that SciPy gets")
    options = parser.parse_args()
    print(workloads.describe_machine(peers.core_count()))

    workload = workloads.speed_accuracy(peers.TIMES, peers.SAT_BOUNDS)
    workloads.whole_run(0, workload, 100)
    result, seconds = workloads.whole_run(1, workload, options.m)
    rate = result.gof.size / seconds
    # The first replicates get the audit's extra effort, so the last ones are checked.
    rows = np.arange(options.m)[-options.checked :]
    datasets, ours = workloads.datasets_of(workload, result, rows), result.gof[:, rows].ravel()

    pairs = [(name, data) for data in np.concatenate(datasets) for name in NAMES]
    found = {}
    for method in "L-BFGS-B", "least_squares":
        jobs = [(*pair, options.starts, seed, method) for seed, pair in enumerate(pairs)]
        found[method] = peers.on_all_cores(peers.fit_curve, jobs)
    best = np.min([ours, *(np.min(ends, axis=1) for ends, _ in found.values())], axis=0)
    our_misses = np.sum(ours > best + MISS)

    print(f"\npbcm_jax: {rate:,.0f} fits/s, with starts {result.settings['starts']}.")
    print(f"  {our_misses} of {len(best)} missed; {result.failed.sum()} failed in the whole run.")
    for method, (ends, seconds) in found.items():
        misses = np.sum(np.minimum.accumulate(ends, axis=1) > best[:, None] + MISS, axis=0)
        needed = min(np.flatnonzero(misses <= our_misses) + 1, default=options.starts)
        peer_rate = len(best) / (seconds * needed / options.starts)
        print(f"SciPy {method}: {peer_rate:,.0f} fits/s with {needed} starts.")
        print(
            f"  {misses[needed - 1]} missed ({misses[0]} with one). Ratio {rate / peer_rate:.1f}."
        )
    print(f"\nA miss is an RMSD over {MISS} above the best that any method found.")


if __name__ == "__main__":
    main()
