"""Unequal-variance and dual-process fits by L-BFGS-B, with analytic gradients. No JAX here."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import gammaln, ndtr, ndtri

SUMS = np.tril(np.ones((5, 5)))  # From the first criterion and four gaps.


def masses(z):
    return np.diff(ndtr(z), prepend=0, append=1)


def person(seed):
    """70 old and 70 new items on six points."""
    rng = np.random.default_rng(seed)
    mu, sigma = rng.uniform(0.3, 2.5), rng.uniform(1, 1.8)
    criteria = mu / 2.5 + rng.normal(0, 0.2) + rng.uniform(0.25, 0.7) * np.arange(-2, 3)
    return rng.multinomial(70, [masses((criteria - mu) / sigma), masses(criteria)])


def _loss(x, counts, dual):
    free, mu, extra, farthest = SUMS @ x[:5], x[5], x[6], 5 if dual else 20
    criteria = np.minimum(free, farthest)
    sigma, kept = (1, 1 - extra) if dual else (extra, 1)
    z = np.array([(criteria - mu) / sigma, criteria])
    plain = masses(z)
    p = plain * [[kept], [1]]
    p[0, -1] += 1 - kept
    p = np.maximum(p, 1e-12)
    ratios = counts / p
    slopes = np.diff(ratios) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    old = slopes[0] * kept / sigma
    last = ratios[0] @ plain[0] - ratios[0, -1] if dual else -old @ z[0]
    return -np.sum(counts * np.log(p)), np.array(
        [*(((old + slopes[1]) * (free < farthest)) @ SUMS), -old.sum(), last]
    )


def fit(counts, dual, starts):
    """The first start is from the data's own rates, and the others are around it."""
    old, new = ndtri(
        np.cumsum(counts + 0.5, axis=1)[:, :-1] / (counts.sum(axis=1, keepdims=True) + 3)
    )
    first = np.array([*np.diff(new, prepend=0), max(np.mean(new - old), 0.1), 0.2 if dual else 1.2])
    spread = np.exp(
        np.random.default_rng(0).normal(0, 0.5, (starts, 7)) * (np.arange(starts) > 0)[:, None]
    )
    bounds = [(-5, 5), *[(0, 20)] * 5, (0, 1) if dual else (0.01, 20)]
    options = {"method": "L-BFGS-B", "jac": True, "bounds": bounds}
    best = min(minimize(_loss, first * each, (counts, dual), **options).fun for each in spread)
    return best + gammaln(counts + 1).sum() - gammaln(counts.sum(axis=1) + 1).sum()
