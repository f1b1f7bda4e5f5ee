"""The posterior of models' frequencies in a population, under a symmetric Dirichlet prior.

`likelihoods` are (participants, models): evidences, each row scaled to a greatest value of 1. A
participant's likelihood is their mean, weighted by the frequencies (Stephan et al., 2009).
"""

from typing import NamedTuple

import numpy as np

_BATCHES = 16  # Of chains. Their spread gives every Monte Carlo error.
_LEAST_CHAINS, _MOST_CHAINS, _NUMBERS = 32, 2048, 2**20  # The last is over all chains and models.
_FIRST_BLOCK, _LAST_BLOCK, _LEAST_KEPT = 4, 64, 32  # In sweeps.
_FORGOTTEN = 0.15  # The correlation across a block, beyond its own noise, that ends the warm-up.
_BRIDGE_STEPS, _MOST_BRIDGED = 50, 1024  # The second is draws from each batch.
_SETTLED, _MOST_ITERATIONS = 1e-10, 100_000
_TINY = 1e-300


class Posterior(NamedTuple):
    """Each figure has a first axis of independent estimates, of which the variational has one."""

    frequency: np.ndarray
    exceedance: np.ndarray
    membership: np.ndarray  # (estimates, participants, models).
    log_evidence: np.ndarray  # Of the whole table.
    draws: np.ndarray  # (draws, models).
    mixed: bool = True


def dirichlet_counts(likelihoods: np.ndarray, prior: float) -> tuple[np.ndarray, np.ndarray]:
    """The variational posterior's counts, and the weights that go with them."""
    from scipy.special import digamma

    counts = np.full(likelihoods.shape[1], prior + len(likelihoods) / likelihoods.shape[1])
    for _ in range(_MOST_ITERATIONS):
        weights = np.exp(digamma(counts) - digamma(counts.sum()))
        before, counts = counts, prior + weights * (1 / (likelihoods @ weights) @ likelihoods)
        if np.abs(counts - before).max() < _SETTLED * len(likelihoods):
            break
    return counts, weights


def variational(likelihoods: np.ndarray, prior: float, rng: np.random.Generator) -> Posterior:
    """Stephan et al.'s approximation. Exceedance is by quadrature (Soch and Allefeld, 2016)."""
    from scipy.integrate import quad_vec
    from scipy.special import digamma, gammainc, gammaincinv, gammaln

    counts, weights = dirichlet_counts(likelihoods, prior)
    k, mixture = len(counts), likelihoods @ weights

    def all_below(quantile: float) -> np.ndarray:
        below = gammainc(counts, gammaincinv(counts, quantile)[:, None])
        return np.where(np.eye(k, dtype=bool), 1, below).prod(axis=1)

    exceedance = quad_vec(all_below, 0, 1, epsabs=1e-9, limit=200)[0]
    divergence = gammaln(counts.sum()) - gammaln(counts).sum() + _log_beta(prior, k)
    divergence += (counts - prior) @ (digamma(counts) - digamma(counts.sum()))
    frequency, members = counts / counts.sum(), likelihoods * weights / mixture[:, None]
    energy = np.log(mixture).sum() - divergence
    draws = rng.dirichlet(counts, _MOST_CHAINS * _LEAST_KEPT)
    return Posterior(frequency[None], exceedance[None], members[None], energy[None], draws)


def exact(likelihoods: np.ndarray, prior: float, rng: np.random.Generator) -> Posterior:
    """By many chains, which warm up until they have forgotten where they were."""
    n, k = likelihoods.shape
    count = _BATCHES * (np.clip(_NUMBERS // (n * k), _LEAST_CHAINS, _MOST_CHAINS) // _BATCHES)
    counts = dirichlet_counts(likelihoods, prior)[0]
    # A gamma draw of a small shape can underflow, and its logarithm cannot.
    logs = (
        np.log(rng.gamma(counts + 1, size=(count, k))) - rng.exponential(size=(count, k)) / counts
    )
    logs -= np.logaddexp.reduce(logs, axis=1, keepdims=True)

    block, mixed = _FIRST_BLOCK // 2, False
    while not mixed and block < _LAST_BLOCK:
        block, before, sizes = 2 * block, np.exp(logs), np.exp(logs).mean(axis=0)
        for _ in range(block):
            logs = _sweep(likelihoods, prior, logs, sizes, rng)
        one, other = (r - r.mean(axis=0) for r in (before, np.exp(logs)))
        scale = np.sqrt(np.sum(one**2, axis=0) * np.sum(other**2, axis=0)) + _TINY
        memory = np.sum(one * other, axis=0) / scale
        mixed = block > _FIRST_BLOCK and memory.max() < _FORGOTTEN + 2.5 / np.sqrt(count)
    kept = []
    for _ in range(max(_LEAST_KEPT, 2 * block)):
        kept.append(logs := _sweep(likelihoods, prior, logs, sizes, rng))
    batches = np.stack(kept, axis=1).reshape(_BATCHES, -1, k)

    draws = np.exp(batches)
    wins = batches.argmax(axis=-1)[..., None] == np.arange(k)
    membership = [likelihoods * (1 / (likelihoods @ r.T + _TINY) @ r) / len(r) for r in draws]
    evidence = _log_evidence(likelihoods, prior, batches, rng)
    figures = draws.mean(axis=1), wins.mean(axis=1), np.array(membership), evidence
    return Posterior(*figures, draws.reshape(-1, k), bool(mixed))


def _sweep(
    likelihoods: np.ndarray,
    prior: float,
    logs: np.ndarray,
    sizes: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each model shares out anew its frequency and a rival's, which is mostly one of great `sizes`.

    Drawing each participant's model in turn, as is usual, would crawl where evidence is weak.
    """
    logs, k = logs.copy(), len(sizes)
    for model in range(k):
        odds = (sizes + 0.2 / k) * (np.arange(k) != model)
        pair = [model, rng.choice(k, p=odds / odds.sum())]
        others = np.where(np.isin(np.arange(k), pair), 0, np.exp(logs)) @ likelihoods.T
        logs[:, pair] = _reshared(likelihoods[:, pair], others, prior, logs[:, pair], rng)
    return logs


def _reshared(
    likelihoods: np.ndarray,
    others: np.ndarray,
    prior: float,
    logs: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Slice sampling (Neal, 2003) of the first's share, on a scale that bounds the prior."""
    from scipy.special import expit, log_expit, logit

    total, power = np.logaddexp(*logs.T)[:, None], min(prior, 1)

    def density(rows: np.ndarray, odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        both = np.stack([odds, -odds], axis=1)
        shares = log_expit(both)
        mixture = np.exp(total[rows] + shares) @ likelihoods.T
        mixture += others[rows]
        value = np.log(mixture, out=mixture).sum(axis=1)
        return value + (prior * shares - log_expit(power * both)).sum(axis=1), total[rows] + shares

    rows, odds, result = np.arange(len(logs)), logs[:, 0] - logs[:, 1], logs.copy()
    here, (lower, upper) = expit(power * odds), np.outer([0, 1], np.ones(len(logs)))
    with np.errstate(divide="ignore", invalid="ignore"):
        level = density(rows, odds)[0] - rng.exponential(size=len(rows))
        while rows.size:
            tried = rng.uniform(lower[rows], upper[rows])
            value, moved = density(rows, logit(tried) / power)
            taken, below = value > level[rows], tried < here[rows]
            result[rows[taken]] = moved[taken]
            lower[rows[below]], upper[rows[~below]] = tried[below], tried[~below]
            rows = rows[~taken & (upper[rows] - lower[rows] > 1e-14)]
    return result


def _log_beta(prior: float, k: int) -> float:
    from scipy.special import gammaln

    return float(k * gammaln(prior) - gammaln(k * prior))


def _log_evidence(
    likelihoods: np.ndarray, prior: float, batches: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each batch's bridge (Meng and Wong, 1996) to a normal fitted to the other batches.

    The coordinates are the log odds of each frequency against all later ones, which a Dirichlet
    leaves independent. The smallest come first.
    """
    from scipy.special import log_expit, logsumexp

    order, k = np.argsort(np.exp(batches).mean(axis=(0, 1))), batches.shape[-1]
    logs, likelihoods = (
        batches[:, :: -(-batches.shape[1] // _MOST_BRIDGED), order],
        likelihoods[:, order],
    )
    odds = logs[..., :-1] - np.logaddexp.accumulate(logs[..., :0:-1], axis=-1)[..., ::-1]

    def log_ratio(z: np.ndarray, mean: np.ndarray, root: np.ndarray) -> np.ndarray:
        left = np.pad(np.cumsum(log_expit(-z), axis=1), ((0, 0), (1, 0)))
        logs = left + np.pad(log_expit(z), ((0, 0), (0, 1)))
        target = np.log(np.exp(logs) @ likelihoods.T + _TINY).sum(axis=1) + prior * logs.sum(axis=1)
        squares = np.sum(np.linalg.solve(root, (z - mean).T) ** 2, axis=0)
        return target + squares / 2 + np.log(np.sqrt(2 * np.pi) * root.diagonal()).sum()

    found = []
    for batch, own in enumerate(odds):
        rest = np.delete(odds, batch, axis=0).reshape(-1, k - 1)
        mean, root = rest.mean(axis=0), np.linalg.cholesky(np.atleast_2d(np.cov(rest.T)))
        proposed = mean + rng.standard_normal(own.shape) @ root.T
        inner, outer = (log_ratio(z, mean, root) for z in (own, proposed))
        value = np.median(inner)
        for _ in range(_BRIDGE_STEPS):
            value += logsumexp(log_expit(outer - value)) - logsumexp(log_expit(value - inner))
        found.append(value - _log_beta(prior, k))
    return np.array(found)
