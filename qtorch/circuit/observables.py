"""Observables: weighted sums of products of Pauli and Hermitian matrices on distinct wires."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from qtorch.circuit import origins, storage
from qtorch.circuit.checks import as_matrix, as_number, as_wires
from qtorch.devices.paulis import Matrix, Term

_SHOWN_TERMS = 6


def _times(a: Term, b: Term) -> Term:
    if shared := set(a.wires).intersection(b.wires):
        raise ValueError(
            f"@: wire {min(shared)} is repeated; the factors of an observable must act on "
            "different wires"
        )
    word = tuple(sorted(a.word + b.word))
    return Term(a.weight * b.weight, word, a.coefficients + b.coefficients, a.matrices + b.matrices)


def _describe(term: Term) -> str:
    factors = [f"{letter}({wire})" for wire, letter in term.word]
    factors += [f"Hermitian(..., {list(matrix.wires)})" for matrix in term.matrices]
    parts = [] if term.weight == 1 and factors else [f"{term.weight:g}"]
    parts += ["tensor"] * len(term.coefficients)
    return " * ".join([*parts, " @ ".join(factors)] if factors else parts)


def _read_term(weight: Any, word: Any, coefficients: Any, matrices: Any) -> Term:
    found = [
        Matrix(wires, live=given) if isinstance(given, Tensor) else Matrix(wires, given)
        for given, wires in matrices
    ]
    term = Term(float(weight), tuple(sorted(word)), tuple(coefficients), tuple(found))
    if term.wires:
        as_wires(term.wires, "an observable")
    storage.require({letter for _, letter in word} <= set("XYZ"), word)
    storage.require(all(isinstance(each, Tensor) for each in coefficients), coefficients)
    for matrix in found:
        shape = (matrix.array if matrix.live is None else matrix.live).shape
        storage.require(shape == (1 << len(matrix.wires),) * 2, f"a matrix of shape {shape}")
    return term


@storage.loadable
class Observable:
    """Built from X, Y, Z and Hermitian with `@`, `+`, `-`, and `*` by a number or a tensor.

    A number or a tensor on its own stands for that multiple of the identity. A tensor's shape is a
    batch shape.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave the arithmetic to these methods

    def __init__(self, terms: tuple[Term, ...], parts: tuple[Observable, ...] = ()) -> None:
        self._content = terms, parts

    @property
    def _terms(self) -> tuple[Term, ...]:
        """A sum keeps its parts until this is asked for, so that n additions take linear time."""
        if self._content[1]:
            terms, waiting = list[Term](), [self]
            while waiting:
                own, parts = waiting.pop()._content
                terms += own
                waiting += reversed(parts)
            self._content = tuple(terms), ()
        return self._content[0]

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
        return Observable(tuple(_times(a, b) for a in self._terms for b in other._terms))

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
        return Observable((), (self, other))

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> Observable:
        return self * -1

    def __sub__(self, other: Observable | float | Tensor) -> Observable:
        return self + -(other if isinstance(other, Observable) else self._scalar(other))

    def __rsub__(self, other: float | Tensor) -> Observable:
        return -self + other

    def __getstate__(self) -> dict[str, Any]:
        def stored(matrix: Matrix) -> tuple[Any, ...]:
            return matrix.constant or matrix.live, matrix.wires

        terms = [(*term[:3], [*map(stored, term.matrices)]) for term in self._terms]
        return storage.stamped(terms=terms)

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "observable") as data:
            self._content = tuple(_read_term(*term) for term in data["terms"]), ()

    def __repr__(self) -> str:
        shown = [*map(_describe, self._terms[:_SHOWN_TERMS])]
        if hidden := len(self._terms) - len(shown):
            shown.append(f"... ({hidden} more terms)")
        return " + ".join(shown)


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
    checked = as_matrix(matrix, len(wires), "Hermitian", "Hermitian")
    if isinstance(checked, Tensor):
        return Observable((Term(1.0, matrices=(Matrix(wires, live=checked),)),))
    return Observable((Term(1.0, matrices=(Matrix(wires, checked.astype("<c16").tobytes()),)),))
