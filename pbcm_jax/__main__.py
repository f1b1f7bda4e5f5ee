"""A tour: real recall data, then a landscape. It prints both reports and saves a figure."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from matplotlib.figure import Figure

import pbcm_jax as pbcm

# Murdock's (1961) proportions recalled, as counts out of 100 (Myung, 2003).
_DESIGN, _RECALLED = {"t": [1, 3, 6, 9, 12, 18], "n": 100}, [94, 77, 40, 26, 24, 16]


def power(p: Any, design: Any) -> pbcm.Binomial:
    return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -p["b"])


def exponential(p: Any, design: Any) -> pbcm.Binomial:
    return pbcm.Binomial(design["n"], p["a"] * jnp.exp(-p["b"] * (design["t"] - 1)))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m pbcm_jax", description=__doc__)
    parser.add_argument("--m", type=int, default=10_000, help="data sets per model (10000)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (0)")
    parser.add_argument(
        "--output", type=Path, default=Path("pbcm_tour.png"), help="the figure (pbcm_tour.png)"
    )
    options = parser.parse_args()
    if options.m < 10 or options.seed < 0:
        parser.error("--m must be at least 10, and --seed at least 0")
    if options.output.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--output must end in .png, .pdf or .svg")
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    return options


def main() -> None:
    options = _options()

    print("1. Does forgetting follow a power or an exponential curve? (Murdock, 1961)\n")
    space = {"a": pbcm.Interval(0, 1), "b": pbcm.Interval(0, 5)}
    curves = [pbcm.Model(power, space), pbcm.Model(exponential, space)]
    recall = pbcm.informed(options.seed, curves, _DESIGN, _RECALLED, m=options.m)
    print(recall)

    print("\n\n2. Can a 5 x 5 audiovisual experiment tell FLMP from LIM?\n")
    models = [pbcm.models.flmp(5, 5), pbcm.models.lim(5, 5)]
    design = pbcm.models.factorial_design(5, 5, 24)
    prior = {"a": pbcm.Ordered(0, 1, 5), "b": pbcm.Ordered(0, 1, 5)}
    seconds = []
    for _ in range(2):  # The second run compiles nothing.
        began = time.perf_counter()
        landscape = pbcm.uninformed(options.seed, models, design, prior=prior, m=options.m)
        seconds.append(time.perf_counter() - began)
    print(landscape)

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    pbcm.plot.differences(recall, ax=left).set_title("Murdock's (1961) recall data")
    pbcm.plot.landscape(landscape, ax=right).set_title("A 5 x 5 audiovisual design")
    figure.savefig(options.output, dpi=130)

    fits = landscape.gof.size
    print(
        f"\nDevice: {landscape.settings['device']}. The landscape's {fits:,} fits took "
        f"{seconds[0]:.1f} s with compilation, and then {seconds[1]:.2f} s: "
        f"{fits / seconds[1]:,.0f} fits per second.\nFigure: {options.output}"
    )


if __name__ == "__main__":
    main()
