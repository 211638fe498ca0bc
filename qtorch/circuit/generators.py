"""Pauli decomposition of a Hamiltonian, `H = sum(weight[j] P[j])`, for `evolve` and `trotter`.

A Hermitian factor M on k wires contributes the weights `trace(P M) / 2**k`. A constant M gives
numbers. A captured tensor, of shape `(*batch, 2**k, 2**k)`, gives expressions that are affine in
views of its entries, so the weights follow the tensor and carry its gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qtorch.circuit import origins
from qtorch.circuit.integrals import IntegralCoefficient
from qtorch.circuit.observables import Observable
from qtorch.circuit.parameter import Expression, as_expression
from qtorch.devices.algebra import paulis
from qtorch.devices.algebra.paulis import Matrix, PauliString, Term, all_pauli_strings

_WIDEST_CAPTURED_MATRIX = 4
_MOST_PAULI_STRINGS = 4**8


def _decompose_captured(matrix: Matrix, owner: str) -> Iterator[tuple[Expression, PauliString]]:
    """Yield (Re trace(P @ matrix) / 2**k, P) for each Pauli string P on the matrix's k wires."""
    if (width := len(matrix.wires)) > _WIDEST_CAPTURED_MATRIX:
        raise ValueError(
            f"{owner}: a trainable or batched Hermitian may have {_WIDEST_CAPTURED_MATRIX} wires; "
            f"got {width}. Write it as a pauli_sum with trainable weights"
        )
    captured, places = matrix.captured, [*np.ndindex(matrix.captured.shape[-2:])]
    with origins.recording():
        parts = [captured.real, captured.imag] if captured.is_complex() else [captured]
        entries = [{at: as_expression(p[(..., *at)]) for at in places} for p in parts]
    for word, pauli in zip(all_pauli_strings(width), paulis.all_pauli_matrices(width), strict=True):
        terms = [
            own[tuple(at)] * (factors[tuple(at)] / len(pauli))
            for own, factors in zip(entries, (pauli.real, pauli.imag), strict=False)
            for at in np.argwhere(factors)
        ]
        if terms:
            yield sum(terms[1:], terms[0]), tuple((matrix.wires[i], p) for i, p in word)


def _require_few_pauli_strings(matrix: Matrix, owner: str) -> None:
    """Raise if a constant matrix may decompose into too many Pauli strings.

    Each distinct X mask, `row ^ column`, of a nonzero entry gives up to 2**k strings.
    """
    rows, columns = matrix.array.nonzero()
    if (count := len(np.unique(rows ^ columns)) << len(matrix.wires)) > _MOST_PAULI_STRINGS:
        raise ValueError(
            f"{owner}: a Hermitian may be a sum of {_MOST_PAULI_STRINGS:,} Pauli strings, as any "
            f"on 8 wires is; this one may need {count:,}. Use a pauli_sum, or give unitary its "
            "exponential"
        )


def split_projector_controls(
    observable: Observable,
) -> tuple[Observable, tuple[tuple[int, int], ...]]:
    """Turn the projector of a one-term Hamiltonian into controls on its evolution.

    `exp(-i t |b><b| (x) A)` is `exp(-i t A)` controlled on the bits b, which avoids expanding the
    projector into exponentially many Pauli strings. One of its wires stays in the term.

    Returns:
        The remaining observable and the (wire, bit) controls. Any other observable comes back
            unchanged, with no controls.
    """
    if isinstance(observable, Observable) and len(observable._terms) == 1:
        (term,) = observable._terms
        for projector in (matrix for matrix in term.matrices if matrix.bits):
            *controls, (wire, bit) = zip(projector.wires, projector.bits, strict=True)
            kept = [Matrix((wire,), bits=(bit,)) if m.bits else m for m in term.matrices]
            terms = (term._replace(matrices=tuple(kept)),)
            return Observable(terms, (), observable._copies), tuple(controls)
    return observable, ()


def weighted_pauli_strings(
    observable: Observable, owner: str, as_factor: Callable[[Any, str], Expression]
) -> list[tuple[Any, PauliString]]:
    """Return the observable as (weight, Pauli string) pairs, in the order of its terms.

    A weight is a number or an expression. `as_factor` converts a coefficient to an expression, and
    captures its tensor in the circuit that is being built.
    """
    if not isinstance(observable, Observable):
        raise TypeError(f"{owner}: expected a sum of Paulis; got {type(observable).__name__}")
    result = []
    for weight, word, coefficients, matrices in observable._terms:
        given = [c.expression if isinstance(c, IntegralCoefficient) else c for c in coefficients]
        factors = [as_factor(each, f"{owner}: a coefficient") for each in given]
        for matrix in matrices:
            if matrix.constant:
                _require_few_pauli_strings(matrix, owner)
        for term in paulis.expand([Term(weight, word, (), matrices)]):
            pairs: list[Any] = [(math.prod(factors, start=float(term.weight)), term.word)]
            for matrix in term.matrices:
                parts = list(_decompose_captured(matrix, owner))
                pairs = [(a * b, tuple(sorted(p + q))) for a, p in pairs for b, q in parts]
            result += pairs
    return result
