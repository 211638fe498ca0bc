"""Other libraries' operators as observables. Only the library that made one is imported."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from qtorch.circuit import products
from qtorch.circuit.observables import IMAGINARY_TOLERANCE, Observable
from qtorch.devices.paulis import Term, words_of


def _from_qiskit(op: Any) -> Observable:
    from qiskit.quantum_info import Pauli, SparsePauliOp

    if not isinstance(op, (Pauli, SparsePauliOp)):
        raise TypeError(f"observable: expected a SparsePauliOp or a Pauli; got {type(op).__name__}")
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
    terms = [*map(Term, weights.tolist(), words_of(op.paulis.x, op.paulis.z))]
    if not products.is_hermitian(terms, IMAGINARY_TOLERANCE * abs(weights).max(initial=1)):
        worst = abs(weights.imag).argmax()
        raise ValueError(
            f"an observable must be Hermitian, but term {worst} has the coefficient "
            f"{weights[worst]}"
        )
    return Observable(products.hermitian_part(terms))


def observable(op: Any, *, wire_order: Sequence[Hashable] | None = None) -> Observable:
    """Return a PennyLane operator, or a Qiskit SparsePauliOp or Pauli, as an observable.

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
