"""A model: one pure function, and the spaces of its parameters."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree, as_array, as_float, is_traced
from pbcm_jax.core.distributions.foreign import adapted
from pbcm_jax.core.model.spaces import Interval, Space
from pbcm_jax.core.model.varying import Factor, Varying
from pbcm_jax.core.tree import Node, Static

Params = dict[str, Any]
Start = Mapping[str, Any] | Callable[[PyTree, PyTree], Mapping[str, Any]]
RealData = Mapping[str, tuple[PyTree, PyTree]]

_REMEDIES = {
    jax.errors.TracerBoolConversionError: (
        "It has a Python `if`, `min` or `max` on a parameter or design value. Write "
        "jnp.where(condition, x, y), jnp.minimum or jnp.maximum instead."
    ),
    jax.errors.TracerArrayConversionError: (
        "It hands a parameter or design value to NumPy or SciPy. Write jax.numpy instead, as in "
        "jnp.exp for np.exp, and wrap an array in jnp.asarray before indexing it."
    ),
    jax.errors.TracerIntegerConversionError: (
        "It uses a design value as a size or a list index. Take sizes from shapes instead, as in "
        "len(design['t']), and index jax.numpy arrays."
    ),
    jax.errors.ConcretizationTypeError: (
        "It needs a parameter or design value as a plain number, as `math.exp` and `float` do. "
        "Write jax.numpy instead, and take sizes from shapes, as in len(design['t'])."
    ),
}


class Model(Node):
    """`fn(params, design)` returns the distribution of one whole data set.

    Args:
        fn: A pure JAX function. It returns a built-in distribution, or any object with
            `sample(key)` and `log_prob(data)`.
        params: A space for each parameter's name. May be empty.
        name: The name in reports and plots. Defaults to the function's.
        start: Where the search begins, as a dict or a function `(design, data) -> dict`.
            Only parameters with an infinite bound need one.
        fitter: A traceable function `(design, data) -> dict` that gives the maximum-likelihood
            estimates, such as a closed form. It replaces the search wherever its answer lies in
            the spaces. Under another GOF, and after `fix`, it is only the first start.
        check: A function `(model, design)` that raises if the model cannot take this design.
            Unlike `fn`, it sees plain NumPy values. It is skipped for a traced design.
        check_data: A function `(model, given)` that raises if users' data show a slip. `given`
            maps a label for messages to `(design, data)`, for each participant. Data have a
            leading axis of data sets. It sees neither traced data nor a run's simulations.
    """

    _leaves = ("_spaces", "_start_values", "_fn", "_start_fn")
    _static = ("_names", "name", "has_fitter", "check", "check_data")

    def __init__(
        self,
        fn: Callable[[Params, PyTree], Any],
        params: Mapping[str, Space],
        *,
        name: str | None = None,
        start: Start | None = None,
        fitter: Callable[[PyTree, PyTree], Mapping[str, Any]] | None = None,
        check: Callable[["Model", PyTree], None] | None = None,
        check_data: Callable[["Model", RealData], None] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function (params, design) -> distribution, not {fn!r}.")
        self.name = _as_name(getattr(fn, "__name__", type(fn).__name__) if name is None else name)
        if not isinstance(params, Mapping):
            raise TypeError(
                f"params of model {self.name!r} must be a dict such as {{'a': Interval(0, 1)}}."
            )
        for key, space in params.items():
            if not isinstance(key, str) or not isinstance(space, Space):
                raise TypeError(
                    f"params of model {self.name!r} must map names to spaces, but has "
                    f"{key!r}: {space!r}. Write Interval(lower, upper), Ordered or Simplex."
                )
        if fitter is not None and (start is not None or not callable(fitter)):
            raise TypeError(
                f"fitter of model {self.name!r} must be a function (design, data) -> dict, and "
                "takes the place of start. Give one of the two."
            )
        self.has_fitter, start = fitter is not None, fitter or start
        if check is not None and not callable(check):
            raise TypeError(f"check must be a function (model, design), not {check!r}.")
        if check_data is not None and not callable(check_data):
            raise TypeError(f"check_data must be a function (model, given), not {check_data!r}.")
        self._fn: Static | Node = Static(fn)
        self.check, self.check_data = check, check_data
        self._names, self._spaces = tuple(params), tuple(params.values())
        self._start_fn: Static | Node = Static(start if callable(start) else None)
        self._start_values = (
            {} if start is None or callable(start) else self.checked(start, "start", partial=True)
        )

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.params})"

    @property
    def fn(self) -> Callable[[Params, PyTree], Any]:
        return _unwrapped(self._fn)

    @property
    def params(self) -> dict[str, Space]:
        return dict(zip(self._names, self._spaces, strict=True))

    @property
    def start(self) -> Start:
        return _unwrapped(self._start_fn) or self._start_values

    @property
    def n_params(self) -> int:
        """The number of free parameters."""
        return sum(space.n_free for space in self._spaces)

    def named(self, name: str) -> "Model":
        """The same model under another name."""
        model = copy.copy(self)
        model.name = _as_name(name)
        return model

    def fix(self, /, **values: Any) -> "Model":
        """The nested model in which these parameters are fixed, named like `power(b=0.5)`."""
        values = self.checked(values, "fix", partial=True)
        fixed = {name: _point(value) for name, value in values.items()}
        shown = ", ".join(f"{name}={_short(value)}" for name, value in values.items())
        nested = self._like(self.fn, self.params | fixed, name=f"{self.name}({shown})")
        return nested.starting_at(self.start)

    def vary(self, name: str, by: str, levels: int) -> "Model":
        """The model in which a parameter has one value for each code, from 0, in `design[by]`.

        The function sees `values[design[by]]`. The parameter gains an axis of levels, after any
        from earlier factors. An `Ordered` or a `Simplex` becomes `name_0`, `name_1` and so on.
        The model is named like `diffusion(drift by stimulus)`.
        """
        self.require_known([name], f"vary for model {self.name!r}")
        factor, old = Factor.checked(by, levels, "vary"), self.params[name]
        inner = self.fn if isinstance(self.fn, Varying) else Varying(self.fn)
        fn, spaces = inner.with_factor(self.params, name, factor)
        given = self.start

        def start(design: PyTree, data: PyTree) -> Params:
            return fn.widened(self.start_for(design, data), name, old)

        def check(model: Model, design: PyTree) -> None:
            factor.check(design, f"model {model.name!r}")
            if self.check:
                self.check(self.named(model.name), design)

        return self._like(
            fn,
            spaces,
            name=f"{self.name}({name} by {by})",
            start=start if callable(given) else fn.widened(given, name, old),
            check=check,
        )

    def starting_at(self, start: Start) -> "Model":
        """This model with another start, whose values for fixed parameters are ignored."""
        if isinstance(start, Mapping):
            fixed = {name for name, space in self.params.items() if not space.n_free}
            start = {name: value for name, value in start.items() if name not in fixed}
        return self._like(self.fn, self.params, start=start)

    def _like(
        self, fn: Callable[[Params, PyTree], Any], params: Mapping[str, Space], **changes: Any
    ) -> "Model":
        changes = {"name": self.name, "check": self.check, "check_data": self.check_data} | changes
        return Model(fn, params, **changes)

    def with_code(self, fn: Static | Node, start: Static | Node | None = None) -> "Model":
        """This model with other functions in place of its own, and no checks."""
        model = copy.copy(self)
        model._fn, model._start_fn = fn, start or self._start_fn
        model.check = model.check_data = None
        return model

    def start_for(self, design: PyTree, data: PyTree) -> Params:
        """The start values that the model gives for this data set, which may be none."""
        start = self.start(design, data) if callable(self.start) else self.start
        label = "The fitter's answer" if self.has_fitter else "start"
        values = self.checked(start, label, partial=not self.has_fitter, inside=False)
        for name, space in self.params.items():
            if not space.bounded and name not in values:
                raise ValueError(
                    f"Parameter {name!r} of model {self.name!r} has an infinite bound and no "
                    f"start. Give finite bounds, or Model(..., start={{{name!r}: value}})."
                )
        return values

    def checked(
        self, values: Any, label: str, *, partial: bool = False, inside: bool = True
    ) -> Params:
        """Parameter values as arrays of the right shapes, with the fixed ones filled in."""
        label = f"{label} for model {self.name!r}"
        if not isinstance(values, Mapping):
            raise TypeError(f"{label} must be a dict of parameter values, not {values!r}.")
        self.require_known(values, label)
        checked = {}
        for name, space in self.params.items():
            if name in values:
                checked[name] = _checked_value(values[name], space, f"{label}: {name!r}", inside)
            elif not partial:
                if space.n_free:
                    raise ValueError(f"{label} has no value for {name!r}. Add one.")
                checked[name] = space.project(0.0)
        return checked

    def require_known(self, names: Any, label: str) -> None:
        for name in names:
            if name not in self._names:
                raise ValueError(
                    f"{label} names {name!r}, which is not one of its parameters. "
                    f"Choose from {list(self._names)}."
                )

    def distribution(self, params: Params, design: PyTree) -> Any:
        """`fn(params, design)`, with the usual mistakes in a model function explained."""
        params = {name: as_float(params[name]) for name in self._names}
        if not isinstance(self._fn, Static):
            return self.fn(params, design)
        with self.explaining(design):
            result = self.fn(params, design)
        if not (hasattr(result, "sample") and hasattr(result, "log_prob")):
            raise TypeError(
                f"Model {self.name!r} returned {type(result).__name__}, not a distribution. "
                "Wrap its predictions, as in `return pbcm.Binomial(n, p)`."
            )
        return adapted(result)

    @contextlib.contextmanager
    def explaining(self, design: PyTree) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            keys = list(design) if isinstance(design, Mapping) else []
            raise ValueError(
                f"Model {self.name!r} asks for {error}, which is not among its parameters "
                f"{list(self._names)} or the design's keys {keys}. Correct the name, or add it."
            ) from error
        except tuple(_REMEDIES) as error:
            remedy = next(text for kind, text in _REMEDIES.items() if isinstance(error, kind))
            raise TypeError(f"JAX cannot trace model {self.name!r}. {remedy}") from error


def _as_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"name must be some text, not {name!r}.")
    return name


def _unwrapped(code: Static | Node) -> Any:
    return code.value if isinstance(code, Static) else code


def _checked_value(value: Any, space: Space, label: str, inside: bool) -> Any:
    value = as_array(value, label) * 1.0
    if np.shape(value) not in ((), space.shape):
        raise ValueError(f"{label} has shape {np.shape(value)}. Give shape {space.shape}.")
    if is_traced(value):
        return jax.numpy.broadcast_to(value, space.shape)
    if inside and not is_traced(space):
        # A value that came out of a float32 fit can miss a bound by that rounding.
        rounded = jax.tree.map(np.float32, (space, value))
        if not (space.contains(value) or rounded[0].contains(rounded[1])):
            raise ValueError(f"{label} is {value}, outside {space}. Change it, or widen the space.")
    return np.array(np.broadcast_to(value, space.shape))


def _point(value: Any) -> Interval:
    """A fixed value, which may be traced, although equal traced bounds cannot be recognised."""
    return jax.tree.map(lambda _: value, Interval(0, 0, np.shape(value)))


def _short(value: Any) -> str:
    if is_traced(value):
        return "fixed"
    text = ", ".join(f"{entry:.10g}" for entry in np.ravel(value))
    return f"[{text}]" if np.ndim(value) else text
