"""`qt.observable`: converts a PennyLane or Qiskit operator to a qtorch `Observable`.

The result is a sum of terms, each a real weight times a Pauli string and, perhaps, projectors or
small Hermitian matrices. Qiskit's operators are converted here, and PennyLane's in
pennylane/observables.py. Only the library that made the operator is imported.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from qtorch.circuit import products
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.observables import (
    IMAGINARY_TOLERANCE,
    Hermitian,
    Observable,
    Projector,
    pauli_sum,
)
from qtorch.devices.algebra.paulis import Term, strings_from_bits

_EIGENVECTORS: dict[str, list[complex]] = {"+": [1, 1], "-": [1, -1], "r": [1, 1j], "l": [1, -1j]}
"""The states onto which a SparseObservable's X and Y projectors project, times sqrt(2)."""


def _sparse_term(letters: str, wires: Sequence[int], weight: float) -> Observable:
    """Return one term of a SparseObservable.

    Its projectors are kept as projectors, since k of them would expand to 2**k Pauli strings.
    """
    pairs = [*zip(letters, wires, strict=True)]
    word = {wire: letter for letter, wire in pairs if letter in "XYZ"} or {0: "I"}
    term = pauli_sum([(weight, "".join(word.values()), [*word])])
    if bits := {wire: letter for letter, wire in pairs if letter in "01"}:
        term @= Projector("".join(bits.values()), [*bits])
    for letter, wire in pairs:
        if vector := _EIGENVECTORS.get(letter):
            term @= Hermitian(np.outer(vector, np.conj(vector)) / 2, wire)
    return term


def _from_qiskit(op: Any) -> Observable:
    from qiskit.quantum_info import Pauli, SparseObservable, SparsePauliOp

    if isinstance(op, SparseObservable):
        weights = np.asarray((op := op.simplify(0)).coeffs)
        is_real = (abs(weights.imag) <= IMAGINARY_TOLERANCE * abs(weights).max(initial=1)).all()
        if is_real and np.isfinite(weights).all():
            parts = [_sparse_term(text, wires, w.real) for text, wires, w in op.to_sparse_list()]
            return sum(parts, pauli_sum([]))
        op = SparsePauliOp.from_sparse_observable(op)  # imaginary parts may cancel in this basis
    if not isinstance(op, (Pauli, SparsePauliOp)):
        raise TypeError(
            "observable: expected a SparsePauliOp, a SparseObservable or a Pauli; "
            f"got {type(op).__name__}"
        )
    op = SparsePauliOp(op) if isinstance(op, Pauli) else op
    try:
        weights = op.coeffs.astype(complex) * np.array([1, -1j, -1, 1j])[op.paulis.phase]
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            "observable: a coefficient has no value; call assign_parameters, or give "
            "qt.pauli_sum the entries of a qt.Parameter"
        ) from error
    if not np.isfinite(weights).all():
        raise ValueError("observable: a coefficient is not finite")
    terms = [*map(Term, weights.tolist(), strings_from_bits(op.paulis.x, op.paulis.z))]
    if not products.is_hermitian(terms, IMAGINARY_TOLERANCE * abs(weights).max(initial=1)):
        worst = abs(weights.imag).argmax()
        raise ValueError(
            f"an observable must be Hermitian, but term {worst} has the coefficient "
            f"{weights[worst]}"
        )
    return Observable(products.hermitian_part(terms))


@untraced
def observable(op: Any, *, wire_order: Sequence[Hashable] | None = None) -> Observable:
    """Convert a PennyLane operator, or a Qiskit SparsePauliOp, SparseObservable or Pauli.

    Qiskit's qubit i is wire i. Trainable torch tensors in a PennyLane operator stay trainable.
    See docs/observables.md#from-other-libraries.

    Args:
        wire_order: The PennyLane label of each wire. Without it, labels must be wires' numbers.

    >>> import pennylane as qml
    >>> qt.observable(0.5 * qml.X("a") @ qml.Z("b"), wire_order=["b", "a"])
    0.5 * Z(0) @ X(1)
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(op).__mro__}
    if "pennylane" in libraries:
        from qtorch.bridges.pennylane.observables import convert

        return convert(op, wire_order)
    if "qiskit" not in libraries and not isinstance(op, Observable):
        raise TypeError(
            "observable: expected a PennyLane operator or a Qiskit SparsePauliOp; "
            f"got {type(op).__name__}"
        )
    if wire_order is not None:
        raise ValueError("observable: wire_order is for the wire labels of a PennyLane operator")
    return op if isinstance(op, Observable) else _from_qiskit(op)
