"""A Monte Carlo figure with its standard error."""

import math
from dataclasses import dataclass, field
from typing import SupportsFloat

Z95 = 1.959964


@dataclass(frozen=True, repr=False)
class Estimate:
    """A number and its standard error. `float()` and comparisons use the value.

    Attributes:
        value: The estimate.
        se: Its Monte Carlo standard error; 0 if the value is exact.
        caveat: Why the value may mislead, if it may. It is printed with the value.

    >>> Estimate(0.87342, 0.0104)
    0.873 ± 0.010
    """

    value: float
    se: float
    caveat: str = field(default="", kw_only=True)

    def interval(self) -> tuple[float, float]:
        """The 95% interval for Monte Carlo error."""
        return self.value - Z95 * self.se, self.value + Z95 * self.se

    def __float__(self) -> float:
        return float(self.value)

    def __lt__(self, other: SupportsFloat) -> bool:
        return float(self) < float(other)

    def __le__(self, other: SupportsFloat) -> bool:
        return float(self) <= float(other)

    def __gt__(self, other: SupportsFloat) -> bool:
        return float(self) > float(other)

    def __ge__(self, other: SupportsFloat) -> bool:
        return float(self) >= float(other)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.se:{spec}}" if spec else repr(self)

    def __repr__(self) -> str:
        text = with_error(self.value, self.se)
        return f"{text} ({self.caveat})" if self.caveat else text


def with_error(value: float, se: float) -> str:
    """`value ± se`, to the second digit of the error."""
    if math.isinf(value):
        return f"{value:g}"
    if not (math.isfinite(value) and math.isfinite(se) and se > 0):
        return f"{value:.6g} ± {se:g}"
    decimals = 1 - math.floor(math.log10(se))
    if not -6 <= decimals <= 8:
        return f"{value:.6g} ± {se:.2g}"
    shown = max(decimals, 0)
    return f"{round(value, decimals):z.{shown}f} ± {round(se, decimals):.{shown}f}"


def least_error(n: float) -> float:
    """The floor on the error of a rate out of n.

    An event that was never seen may still have probability 3/n, so no rate has error 0.
    """
    return min(1.5 / n, 0.5)


def proportion(count: float, n: float) -> Estimate:
    """count / n with its binomial error."""
    if n == 0:
        return Estimate(math.nan, math.nan)
    share = float(count / n)
    return Estimate(share, max(math.sqrt(share * (1 - share) / n), least_error(n)))
