"""A case as a user's model, in either set of units and with natural or generous bounds."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from cases import Binomial, Density, Learner, Normal, Poisson, Rmsd, namespace

import pbcm_jax as pbcm

JAX = namespace(
    jnp,
    jax.scipy.special,
    cholesky=jnp.linalg.cholesky,
    eigh=jnp.linalg.eigh,
    whiten=functools.partial(jax.scipy.linalg.solve_triangular, lower=True),
)
# Generous bounds are the same numbers in any units. Each model takes one of these styles.
GENEROUS = [(0, 1e15), (1e-18, 1e18), (0, np.inf)]


class Formula:
    """A user's own distribution."""

    def __init__(self, log_prob, like):
        self.log_prob, self.like = log_prob, like

    def sample(self, key):
        """Fitting needs only its shape. The data come from NumPy."""
        return self.like


@functools.cache
def function_of(formula, data):
    def learner(params, rewards):
        def respond(state, _):
            odds = formula(JAX, *state, **params)[0]
            return pbcm.Categorical(jax.nn.sigmoid(jnp.stack([-odds, odds])))

        def update(state, rewards, choice, _):
            learn = formula(JAX, *state, **params)[1]
            return learn(state[0], rewards, jnp.arange(2) == choice), 2.0 * choice - 1

        return pbcm.Sequential(respond, update, (jnp.zeros(2), 0.0), rewards)

    def fn(params, x):
        match data:
            case Density():
                return Formula(lambda y: formula(JAX, x, y, **params), x)
            case Learner():
                return learner(params, x)
            case Binomial(n):
                return pbcm.Binomial(n, formula(JAX, x, **params))
            case Poisson():
                return pbcm.Poisson(formula(JAX, x, **params))
            case Normal():
                return pbcm.Normal(*formula(JAX, x, **params))
            case Rmsd():
                return pbcm.Normal(formula(JAX, x, **params), 1)

    return fn


class Variant(NamedTuple):
    model: pbcm.Model
    design: np.ndarray
    datasets: object
    gof: str
    scale: float  # A GOF in the first units is `(gof - shift) / scale`.
    shift: np.ndarray
    units: np.ndarray  # Of the parameters.


def variant(case, datasets, generous, converted):
    x_unit, y_unit = case.units if converted else (1, 1)
    spaces, start, truth = {}, {}, []
    for name, parameter in case.parameters.items():
        unit = float(x_unit) ** parameter.x * float(y_unit) ** parameter.y
        lower, upper = np.multiply(parameter.natural, unit)
        if generous and parameter.kind != "share":
            least, upper = GENEROUS[case.seed % len(GENEROUS)]
            lower = {"positive": least, "real": -upper, "floored": lower}[parameter.kind]
        if upper == np.inf:
            start[name] = max(1, lower)  # As from a user who has no idea.
        spaces[name] = pbcm.Interval(lower, upper)
        # Every data set is possible with some lapses, and with the least shift.
        truth.append((parameter.truth[parameter.kind == "share"], unit))
    model = pbcm.Model(function_of(case.formula, case.data), spaces, name=case.name, start=start)

    point, units = np.transpose(truth)
    scale, shift = y_unit, np.zeros(len(datasets))
    if not isinstance(case.data, Rmsd):
        # A change of units adds a constant to an NLL, so any parameters measure it.
        other, scale = dataclasses.replace(case, x=case.x * x_unit), 1
        for row, y in enumerate(datasets):
            before = oracle.gof(case, y, point[None])
            (shift[row],) = oracle.gof(other, y * y_unit, (point * units)[None]) - before
    data = {"response": datasets} if isinstance(case.data, Learner) else datasets * y_unit
    gof = "rmsd" if isinstance(case.data, Rmsd) else "nll"
    return Variant(model, case.x * x_unit, data, gof, scale, shift, units)
