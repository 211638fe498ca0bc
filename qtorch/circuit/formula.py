"""Angles that are not affine in the Parameters, for templates and for circuits from elsewhere.

torch computes them before the simulator runs, so they cost a few operations per call.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from qtorch.circuit.checks import as_number
from qtorch.circuit.parameter import Expression

FUNCTIONS: dict[str, Callable[..., float]] = {
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    "abs": abs,
    **{
        name: getattr(math, name)
        for name in ("sin", "cos", "tan", "asin", "acos", "atan", "tanh", "exp", "log", "sqrt")
    },
}
"""By their names in torch."""

LARGEST_FORMULA, DEEPEST_FORMULA = 2000, 50


class _Derived:
    """A function of expressions. It stands in an expression's terms as a Parameter does."""

    shape = ()

    def __init__(self, function: str, operands: list[Symbol]) -> None:
        inner = [source for each in operands for source, _, _ in each._terms]
        self.size: int = 1 + sum(getattr(source, "size", 1) for source in inner)
        self.depth: int = 1 + max(getattr(source, "depth", 0) for source in inner)
        if self.size > LARGEST_FORMULA or self.depth > DEEPEST_FORMULA:
            raise ValueError(
                f"an angle that is not affine may have {LARGEST_FORMULA} terms, nested "
                f"{DEEPEST_FORMULA} deep"
            )
        self.name = (function, *[each._as_data() for each in operands])
        self._leaves = [leaf for source in inner for leaf in source._leaves]
        self._operands = operands

    @property
    def _label(self) -> str:
        return f"{self.name[0]}({', '.join(map(repr, self._operands))})"


class _Held(NamedTuple):
    """A circuit's live tensor, which stands in an expression's terms in the same way."""

    name: int
    shape: tuple[()] = ()

    @property
    def _label(self) -> str:
        return "tensor"

    @property
    def _leaves(self) -> list[Any]:
        return []


class Symbol(Expression):
    """An expression that takes any arithmetic."""

    @staticmethod
    def of(value: Any) -> Symbol:
        if isinstance(value, Expression):
            return Symbol(*value._affine())
        number = as_number(value, "a number in an angle")
        if number is None:
            raise TypeError(f"cannot combine a Parameter with {type(value).__name__} in an angle")
        return Symbol(number, ())

    @staticmethod
    def of_tensor(key: int) -> Symbol:
        """It means something only in the circuit that holds the tensor under this key."""
        held: Any = _Held(key)
        return Symbol(0.0, ((held, 0, 1.0),))

    def __add__(self, other: Any) -> Symbol:
        other = Symbol.of(other)
        weights: dict[Any, float] = defaultdict(float)
        sources = {}
        for source, entry, weight in self._terms + other._terms:
            sources[source.name] = source
            weights[source.name, entry] += weight
        terms = tuple((sources[name], entry, weight) for (name, entry), weight in weights.items())
        return Symbol(self._offset + other._offset, terms)

    def __mul__(self, other: Any) -> Symbol:
        other = Symbol.of(other)
        if self._terms and other._terms:
            return apply("mul", self, other)
        varying, scale = (self, other._offset) if self._terms else (other, self._offset)
        return Symbol.of(Expression.__mul__(varying, scale))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Symbol:
        other = Symbol.of(other)
        return apply("div", self, other) if other._terms else self * (1 / other._offset)

    def __rtruediv__(self, other: Any) -> Symbol:
        return apply("div", other, self)

    def __pow__(self, other: Any) -> Symbol:
        return apply("pow", self, other)

    def __rpow__(self, other: Any) -> Symbol:
        return apply("pow", other, self)


def apply(function: str, *operands: Any) -> Any:
    """Return one of FUNCTIONS of numbers as a number, and of anything else as a Symbol."""
    symbols = [Symbol.of(operand) for operand in operands]
    if not any(symbol._terms for symbol in symbols):
        return FUNCTIONS[function](*[symbol._offset for symbol in symbols])
    derived: Any = _Derived(function, symbols)
    return Symbol(0.0, ((derived, 0, 1.0),))
