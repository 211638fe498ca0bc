"""PennyLane's observables as qtorch's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import pennylane as qml

from qtorch.bridges.pennylane.operations import is_live, to_array
from qtorch.circuit.observables import Hermitian, Observable
from qtorch.devices.paulis import Term

_IMAGINARY_TOLERANCE = 1e-8


def _term(coefficient: Any, word: Any = ()) -> Term:
    if is_live(coefficient):
        return Term(1.0, word, (coefficient.real,))
    number = coefficient if type(coefficient) is float else complex(to_array(coefficient))
    if abs(number.imag) > _IMAGINARY_TOLERANCE * max(1, abs(number)):
        raise ValueError(f"an observable must be Hermitian, but it has the coefficient {number}")
    return Term(number.real, word)


def translate(observable: Any, places: Mapping[Hashable, int]) -> Observable:
    if (sentence := observable.pauli_rep) is not None:
        terms = [_term(c, word.items()).on(places.__getitem__) for word, c in sentence.items()]
        return Observable(tuple(terms) or (Term(0.0),))
    if isinstance(observable, qml.ops.SProd):
        return translate(observable.base, places) @ Observable((_term(observable.scalar),))
    is_sum = isinstance(observable, qml.ops.Sum)
    if is_sum or (isinstance(observable, qml.ops.Prod) and not observable.has_overlapping_wires):
        parts = [translate(operand, places) for operand in observable.operands]
        return functools.reduce(operator.add if is_sum else operator.matmul, parts)
    matrix = qml.matrix(observable)
    matrix = matrix if is_live(matrix) else to_array(matrix)
    return Hermitian(matrix, [places[wire] for wire in observable.wires])


def fingerprint(observable: Observable) -> Hashable | None:
    """Return what tells this observable from others, or None if it holds a live tensor."""
    for term in observable._terms:
        if term.coefficients or any(matrix.live is not None for matrix in term.matrices):
            return None
    return observable._terms
