"""Decomposes what qtorch lacks, by PennyLane's rules wherever those keep the derivatives."""

from __future__ import annotations

from typing import Any

import pennylane as qml
from pennylane.devices import preprocess

from qtorch.plugin import operations

NAME = "qtorch.qubit"


def _exponential(operation: Any) -> Any:
    """PennyLane's rule drops terms whose coefficient is 0 just now, and their gradient too."""
    if len(sentence := operation.base.pauli_rep or {}) != 1:
        return qml.QubitUnitary(operation.matrix(), operation.wires)
    ((word, weight),) = sentence.items()
    angle = operation.coeff * 2j * weight
    if not word:
        return qml.GlobalPhase(angle / 2)
    return qml.PauliRot(angle, "".join(word.values()), list(word))


def _parts(operation: Any) -> list[Any]:
    if isinstance(operation, qml.ops.Exp):
        parts = [_exponential(operation)]
    elif isinstance(operation, qml.ops.Controlled):
        # PennyLane would take a controlled gate apart by its matrix, which is not smooth.
        controls = operation.control_wires, operation.control_values
        parts = [qml.ops.Controlled(each, *controls) for each in _parts(operation.base)]
    elif isinstance(operation, qml.ops.Adjoint):
        parts = [qml.ops.Adjoint(each) for each in reversed(_parts(operation.base))]
    else:
        parts = operation.decomposition()
    # default.qubit keeps these whole, so their wires count, in their order, even if left idle.
    is_whole = operation.has_matrix or isinstance(operation, qml.BasisState)
    return [qml.Identity(operation.wires), *parts] if is_whole else parts


def decompose(tape: Any, wires: Any = None) -> Any:
    """Return the tape with supported operations alone, but for an opening StatePrep."""
    with qml.decomposition.toggle_graph_ctx(False), qml.QueuingManager.stop_recording():
        (tape,), _ = preprocess.decompose(
            tape,
            operations.is_supported,
            skip_initial_state_prep=bool(tape.operations) and isinstance(tape[0], qml.StatePrep),
            decomposer=_parts,
            device_wires=wires,
            name=NAME,
        )
    return tape
