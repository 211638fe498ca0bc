"""Named arrays whose values come later, and affine expressions of their entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from qtorch.circuit.blueprint import Affine
from qtorch.circuit.checks import as_integer, as_number
from qtorch.circuit.storage import loadable


class ParameterIndexError(IndexError, ValueError):
    """An index that does not fit a Parameter's shape."""


@loadable
class Expression:
    """offset + a weighted sum of Parameter entries."""

    __array_ufunc__ = None  # so that NumPy's scalars leave the arithmetic to these methods

    def __init__(self, offset: float, terms: tuple[tuple[Parameter, int, float], ...]) -> None:
        self._offset, self._terms = offset, terms

    def _affine(self) -> tuple[float, tuple[tuple[Parameter, int, float], ...]]:
        return self._offset, self._terms

    def _declared(self) -> list[tuple[str, tuple[int, ...]]]:
        """Return the name and the shape of each Parameter in it."""
        return [(p.name, p.shape) for source, _, _ in self._affine()[1] for p in source._leaves]

    def _as_data(self, place: Callable[[Tensor], int] | None = None) -> Affine:
        """`place` gives the key of each live tensor in it."""
        offset, terms = self._affine()
        for source, entry, _ in terms:
            if not 0 <= entry < math.prod(source.shape):  # as a damaged file can have it
                raise ParameterIndexError(f"{source!r} has no entry {entry}")
        return offset, tuple([(source.name, entry, weight) for source, entry, weight in terms])

    @staticmethod
    def _constant(other: Any) -> float:
        number = as_number(other, "a number in an angle")
        if number is not None:
            return number
        if isinstance(other, (Expression, Tensor)):
            raise TypeError(
                "an angle must be affine in Parameter entries, with plain numbers as coefficients; "
                "compute anything else in torch, and pass the result as a Parameter's value"
            )
        raise TypeError(f"cannot combine a Parameter with {type(other).__name__} in an angle")

    def __add__(self, other: Expression | float) -> Expression:
        offset, terms = self._affine()
        if isinstance(other, Expression):
            other_offset, other_terms = other._affine()
            return Expression(offset + other_offset, terms + other_terms)
        return Expression(offset + self._constant(other), terms)

    def __mul__(self, other: float) -> Expression:
        (offset, terms), scale = self._affine(), self._constant(other)
        return Expression(offset * scale, tuple((p, entry, w * scale) for p, entry, w in terms))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expression:
        return self * -1

    def __pos__(self) -> Expression:
        return self

    def __sub__(self, other: Expression | float) -> Expression:
        return -(-self + other)

    def __rsub__(self, other: float) -> Expression:
        return -self + other

    def __truediv__(self, other: float) -> Expression:
        return self * (1 / self._constant(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self._offset, self._terms)

    def __repr__(self) -> str:
        offset, terms = self._affine()
        parts = []
        for parameter, entry, weight in terms:
            index = ", ".join(map(str, np.unravel_index(entry, parameter.shape)))
            name = f"{parameter.name}[{index}]" if index else parameter._label
            parts.append(name if weight == 1 else f"{weight:g} * {name}")
        return " + ".join([*parts, f"{offset:g}"] if offset or not parts else parts)


class Entries(Expression):
    """Some entries of a Parameter. It is indexed like an array, and a single entry is an angle."""

    def __init__(self, parameter: Parameter, positions: np.ndarray) -> None:
        self._parameter, self._positions = parameter, positions

    @property
    def shape(self) -> tuple[int, ...]:
        return self._positions.shape

    def _affine(self) -> tuple[float, tuple[tuple[Parameter, int, float], ...]]:
        if self.shape:
            raise ValueError(
                f"an angle is one entry, but this part of Parameter {self._parameter.name!r} has "
                f"shape {self.shape}; index it further"
            )
        return 0.0, ((self._parameter, int(self._positions), 1.0),)

    def __getitem__(self, index: Any) -> Entries:
        try:
            return Entries(self._parameter, self._positions[index])
        except IndexError as error:
            name, shape = self._parameter.name, self._parameter.shape
            raise ParameterIndexError(f"Parameter {name!r} has shape {shape}: {error}") from None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"a single entry of Parameter {self._parameter.name!r} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Entries]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Entries, (self._parameter, self._positions)

    def __repr__(self) -> str:
        if self.shape:
            return f"<entries of {self._parameter.name!r}, shape {self.shape}>"
        return super().__repr__()


@loadable
class Parameter(Entries):
    """A named array of angles or amplitudes, whose value is given when the circuit runs.

    Entries combine with numbers into affine expressions. A value's dimensions in front of `shape`
    are batch dimensions.

    >>> w = Parameter("w", (6, 4))
    >>> 2 * w[0, 1] + 0.5
    2 * w[0, 1] + 0.5
    """

    def __init__(self, name: str, shape: int | Sequence[int] = ()) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a Parameter's name must be a string; got {name!r}")
        if not name.isidentifier():
            raise ValueError(f"a Parameter's name must be a Python identifier; got {name!r}")
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        self._name = self._label = name
        self._shape = tuple(as_integer(size, f"Parameter {name!r}: a size") for size in sizes)
        if any(size < 0 for size in self._shape):
            raise ValueError(f"Parameter {name!r}: sizes cannot be negative; got {self._shape}")

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def _leaves(self) -> list[Parameter]:
        return [self]

    @property
    def _parameter(self) -> Parameter:  # type: ignore[override]
        return self

    @cached_property
    def _positions(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(math.prod(self._shape)).reshape(self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self._name, self._shape)

    def __repr__(self) -> str:
        return f"Parameter({self._name!r}, {self._shape})"
