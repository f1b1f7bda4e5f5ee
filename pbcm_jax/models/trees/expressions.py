"""A branch's probability as a sum of products, read by a grammar of its own and never run."""

import math
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

MOST_TERMS, MOST_FACTORS = 5000, 64  # In a whole model, and in one product.
NAME, NUMBER = r"[^\W\d][\w.]*", r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(rf"{NAME}|{NUMBER}|\S")
_DEEPEST = 32
ROUNDING = 1e-6  # By which a tree's sum may miss 1.

# A linear factor such as 1 - a, as each name's coefficient. The constant's name is "".
Factor = tuple[tuple[str, float], ...]


class Term(NamedTuple):
    coefficient: float
    factors: tuple[Factor, ...] = ()


def parse(text: str) -> list[Term]:
    """Of names and numbers with + - * ( ), whole powers, and division by a number."""
    parser = _Parser(_TOKEN.findall(text.replace("**", "^"))[::-1])
    terms = parser.sum(0)
    if parser.tokens:
        raise parser.stray()
    return terms


def names_in(terms: Iterable[Term]) -> set[str]:
    return {name for term in terms for factor in term.factors for name, _ in factor} - {""}


def sums_to_one(terms: Iterable[Term]) -> bool:
    """At a generic point, where each name has a value of its own."""

    def value(name: str) -> float:
        return 0.2 + 0.6 * zlib.crc32(name.encode()) / 2**32 if name else 1

    total = sum(
        coefficient * math.prod(sum(w * value(name) for name, w in each) for each in factors)
        for coefficient, factors in terms
    )
    return abs(total - 1) < ROUNDING


class _Parser(NamedTuple):
    tokens: list[str]  # The next is last.

    def take(self, *options: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in options else ""

    def stray(self) -> ValueError:
        if not self.tokens:
            return ValueError("it ends too soon")
        hint = ". Write * between factors" * bool(re.match(r"[\w(]", self.tokens[-1]))
        return ValueError(f"{self.tokens[-1]!r} is out of place{hint}")

    def sum(self, depth: int) -> list[Term]:
        terms = self.product(depth)
        while sign := self.take("+", "-"):
            terms = _bounded(terms + _times([Term(float(sign + "1"))], self.product(depth)))
        return terms

    def product(self, depth: int) -> list[Term]:
        terms = self.power(depth)
        while operator := self.take("*", "/"):
            if operator == "*":
                terms = _times(terms, self.power(depth))
            elif divisor := self.number():
                terms = _times(terms, [Term(1 / divisor)])
            else:
                raise ValueError("it divides by 0")
        return terms

    def power(self, depth: int) -> list[Term]:
        terms = base = self.operand(depth)
        if self.take("^"):
            if (exponent := self.number()) not in range(1, MOST_FACTORS + 1):
                raise ValueError(f"a power must be a whole number from 1 to {MOST_FACTORS}")
            for _ in range(int(exponent) - 1):
                terms = _times(terms, base)
        return terms

    def number(self) -> float:
        if not (self.tokens and re.fullmatch(NUMBER, self.tokens[-1])):
            raise self.stray()
        return float(self.tokens.pop())

    def operand(self, depth: int) -> list[Term]:
        if self.take("("):
            if depth == _DEEPEST:
                raise ValueError(f"its brackets are over {_DEEPEST} deep")
            terms = self.sum(depth + 1)
            if not self.take(")"):
                raise self.stray() if self.tokens else ValueError("a bracket is not closed")
            return _collected(terms)
        if self.tokens and re.fullmatch(NAME, self.tokens[-1]):
            return [Term(1, (((self.tokens.pop(), 1),),))]
        return [Term(self.number())]


def _collected(terms: list[Term]) -> list[Term]:
    """A linear sum as one factor. Multiplied out, it would lose digits near 0."""
    if len(terms) == 1 or any(len(term.factors) > 1 for term in terms):
        return terms
    linear: dict[str, float] = {}
    for coefficient, factors in terms:
        for name, weight in factors[0] if factors else [("", 1)]:
            linear[name] = linear.get(name, 0) + coefficient * weight
    return [Term(1, (tuple(sorted(linear.items())),))]


def _times(left: list[Term], right: list[Term]) -> list[Term]:
    if len(left) * len(right) > MOST_TERMS:
        raise ValueError(f"multiplied out, it has over {MOST_TERMS:,} terms")
    terms = [
        Term(a.coefficient * b.coefficient, a.factors + b.factors) for a in left for b in right
    ]
    if max(len(term.factors) for term in terms) > MOST_FACTORS:
        raise ValueError(f"it has a product of over {MOST_FACTORS} factors")
    return terms


def _bounded(terms: list[Term]) -> list[Term]:
    return _times([Term(1)], terms) if len(terms) > MOST_TERMS else terms
