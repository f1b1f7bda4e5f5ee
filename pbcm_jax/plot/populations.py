"""The models' frequencies in a population, and who follows which."""

from typing import Any

import numpy as np

from pbcm_jax.analysis.populations.random_effects import RandomEffects
from pbcm_jax.plot import style

_MOST_LABELS, _MOST_BARS = 50, 500


def frequencies(result: RandomEffects, *, ax: Any = None) -> Any:
    """Each frequency with its 50% and 95% intervals, and each participant's posterior.

    Participants are sorted by their likeliest model. Returns the array of two axes.
    """
    if not isinstance(result, RandomEffects):
        raise TypeError(f"result must come from random_effects, not be a {type(result).__name__}.")
    names, chances = list(result.frequency), result.posterior.to_numpy()
    if ax is None:
        import matplotlib.pyplot as plt

        size = 10.5, max(3.4, 1.2 + 0.3 * len(names))
        ax = plt.subplots(1, 2, figsize=size, width_ratios=[1, 2], layout="constrained")[1]
    left, right = map(style.one_axes, style.many_axes(ax, 2, (0, 0))[1])
    colours = style.colours(len(names))

    wide, narrow = result.interval(), result.interval(0.5)
    for row, (name, colour) in enumerate(zip(names, colours, strict=True)):
        left.plot(wide[name], [row] * 2, c=colour, lw=1.4)
        left.plot(narrow[name], [row] * 2, c=colour, lw=6, solid_capstyle="butt")
        left.plot(result.frequency[name].value, row, "o", c="black", mfc="white", ms=5)
    left.axvline(1 / len(names), c="0.6", lw=0.8, zorder=0)
    labels = (f"{name} ({result.protected_exceedance[name].value:.2f})" for name in names)
    left.set_yticks(range(len(names)), map(style.plain, labels))
    left.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel="Frequency in the population")
    left.set_ylabel("Model (protected exceedance)")

    order = np.lexsort((-chances.max(axis=1), chances.argmax(axis=1)))
    tops, edges = np.cumsum(chances[order], axis=1).T, np.arange(len(order) + 1) - 0.5
    areas = [
        right.stairs(
            top,
            edges,
            baseline=top - own,
            fill=True,
            color=colour,
            rasterized=len(order) > _MOST_BARS,
        )
        for top, own, colour in zip(tops, chances[order].T, colours, strict=True)
    ]
    if len(order) <= _MOST_LABELS:
        people = [style.plain(who) for who in result.posterior.index[order]]
        upright = sum(map(len, people)) + len(people) > 70
        right.set_xticks(range(len(order)), people, fontsize="x-small", rotation=90 * upright)
        right.vlines(edges[1:-1], 0, 1, color="white", lw=0.8)
    right.set(
        xlim=edges[[0, -1]],
        ylim=(0, 1),
        xlabel="Participants, sorted",
        ylabel="Posterior probability",
    )
    entries = list(zip(areas, names, strict=True))
    style.legend(right, entries, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax
