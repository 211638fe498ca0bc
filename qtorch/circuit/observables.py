"""Observables: weighted sums of products of Pauli and Hermitian matrices on distinct wires."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from qtorch.circuit import origins, storage
from qtorch.circuit.checks import as_matrix, as_number, as_wires
from qtorch.devices.program import Word

_SHOWN_TERMS = 6


class Term(NamedTuple):
    weight: float
    word: Word = ()
    coefficients: tuple[Tensor, ...] = ()
    matrices: tuple[tuple[np.ndarray | Tensor, tuple[int, ...]], ...] = ()

    @property
    def wires(self) -> list[int]:
        return [wire for wire, _ in self.word] + [w for _, wires in self.matrices for w in wires]

    def times(self, other: Term) -> Term:
        if shared := set(self.wires).intersection(other.wires):
            raise ValueError(
                f"@: wire {min(shared)} is repeated; the factors of an observable must act on "
                "different wires"
            )
        return Term(
            self.weight * other.weight,
            tuple(sorted(self.word + other.word)),
            self.coefficients + other.coefficients,
            self.matrices + other.matrices,
        )

    def __repr__(self) -> str:
        factors = [f"{letter}({wire})" for wire, letter in self.word]
        factors += [f"Hermitian(..., {list(wires)})" for _, wires in self.matrices]
        scales = [f"{self.weight:g}"] * (self.weight != 1 or not factors)
        scales += ["tensor"] * len(self.coefficients)
        return " * ".join(scales + [" @ ".join(factors)] * bool(factors))


class Observable:
    """Built from X, Y, Z and Hermitian with `@`, `+`, `-`, and `*` by a number or a tensor.

    A number or a tensor on its own stands for that multiple of the identity. A tensor's shape is a
    batch shape.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave the arithmetic to these methods

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self._terms = terms

    @staticmethod
    def _scalar(value: Any) -> Observable:
        if isinstance(value, Tensor):
            if value.is_complex():
                raise TypeError(f"an observable's coefficient must be real; got {value.dtype}")
            return Observable((Term(1.0, coefficients=(origins.note(value),)),))
        if isinstance(value, Observable):
            raise TypeError("multiply observables with @, as in Z(0) @ Z(1)")
        number = as_number(value, "an observable's coefficient")
        if number is None:
            raise TypeError(
                "an observable's coefficient must be a real number or a tensor; "
                f"got {type(value).__name__}"
            )
        return Observable((Term(number),))

    def __matmul__(self, other: Observable) -> Observable:
        if not isinstance(other, Observable):
            raise TypeError(f"@ joins two observables; got {type(other).__name__}")
        return Observable(tuple(a.times(b) for a in self._terms for b in other._terms))

    def __mul__(self, other: float | Tensor) -> Observable:
        return self @ self._scalar(other)

    def __truediv__(self, other: float) -> Observable:
        if isinstance(other, Tensor):  # 1 / other would keep the value that it has now
            raise TypeError("an observable is divided by numbers only; multiply it by a tensor")
        return self * (1 / other)

    def __add__(self, other: Observable | float | Tensor) -> Observable:
        if type(other) is int and other == 0:  # what sum() starts with
            return self
        other = other if isinstance(other, Observable) else self._scalar(other)
        return Observable(self._terms + other._terms)

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> Observable:
        return self * -1

    def __sub__(self, other: Observable | float | Tensor) -> Observable:
        return self + -(other if isinstance(other, Observable) else self._scalar(other))

    def __rsub__(self, other: float | Tensor) -> Observable:
        return -self + other

    def __getstate__(self) -> dict[str, Any]:
        def plain(matrix: np.ndarray | Tensor) -> Any:
            return matrix if isinstance(matrix, Tensor) else matrix.astype("<c16").tobytes()

        terms = [(*term[:3], [(plain(m), w) for m, w in term.matrices]) for term in self._terms]
        return storage.stamped(terms=terms)

    def __setstate__(self, data: dict[str, Any]) -> None:
        def matrix(stored: Any, wires: tuple[int, ...]) -> Any:
            if isinstance(stored, bytes):
                return np.frombuffer(stored, "<c16").reshape(1 << len(wires), -1)
            return stored

        self._terms = tuple(
            Term(weight, word, coefficients, tuple((matrix(m, w), w) for m, w in matrices))
            for weight, word, coefficients, matrices in storage.opened(data, "observable")["terms"]
        )

    def __repr__(self) -> str:
        shown = [repr(term) for term in self._terms[:_SHOWN_TERMS]]
        hidden = len(self._terms) - len(shown)
        return " + ".join(shown + [f"... ({hidden} more terms)"] * bool(hidden))


def _pauli(letter: str, wire: int) -> Observable:
    (wire,) = as_wires((wire,), letter)
    return Observable((Term(1.0, ((wire, letter),)),))


def X(wire: int) -> Observable:
    """Return the Pauli X matrix on a wire."""
    return _pauli("X", wire)


def Y(wire: int) -> Observable:
    """Return the Pauli Y matrix on a wire."""
    return _pauli("Y", wire)


def Z(wire: int) -> Observable:
    """Return the Pauli Z matrix on a wire.

    >>> 0.5 * Z(0) @ Z(1) - X(2)
    0.5 * Z(0) @ Z(1) + -1 * X(2)
    """
    return _pauli("Z", wire)


def Hermitian(matrix: Any, wires: int | Sequence[int]) -> Observable:
    """Return a Hermitian matrix, for which the first of `wires` is the most significant bit.

    A matrix that requires grad is differentiated, except by parameter shift.
    """
    wires = as_wires(wires, "Hermitian")
    matrix = as_matrix(matrix, len(wires), "Hermitian", "Hermitian")
    return Observable((Term(1.0, matrices=((matrix, wires),)),))
