"""Hadamard tests of matrices that are not unitary, which `qml.metric_tensor` makes of generators."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np
import pennylane as qml

from qtorch.circuit.checks import MATRIX_TOLERANCE
from qtorch.plugin.operations import to_array
from qtorch.plugin.tracing import is_variable


def _control_of_test(tape: Any) -> Any:
    """Return the wire, if the tape is H on it, gates that it at most controls, and its X."""
    if len(tape.measurements) != 1 or not tape.operations or tape[0].name != "Hadamard":
        return None
    (process,), (wire,) = tape.measurements, tape[0].wires
    if not isinstance(process, qml.measurements.ExpectationMP) or process.wires != tape[0].wires:
        return None
    if not isinstance(process.obs, qml.X):
        return None
    acting = [each for each in tape.operations[1:] if wire in each.wires]
    if all(isinstance(each, qml.ops.Controlled) and wire in each.control_wires for each in acting):
        return wire
    return None


def _as_unitaries(operation: Any, control: Any) -> list[tuple[float, Any]]:
    """Return weights and gates, by M = W cos(a) V = (W exp(ia) V + W exp(-ia) V) / 2."""
    whole = [(1.0, operation)]
    if not isinstance(operation, qml.ControlledQubitUnitary):
        return whole
    if list(operation.control_wires) != [control] or operation.batch_size is not None:
        return whole
    if is_variable(operation.data[0]) or not operation.base.has_matrix:
        return whole
    left, values, right = np.linalg.svd(to_array(operation.data[0], complex))
    if np.abs(values**2 - 1).max() <= MATRIX_TOLERANCE / 2:
        return whole
    scale = float(values[0])
    phases = np.exp(1j * np.arccos(values / (scale or 1)))
    gates = [
        qml.ControlledQubitUnitary(
            left * each @ right, operation.wires, control_values=operation.control_values
        )
        for each in (phases, phases.conj())
    ]
    return [(scale / 2, gate) for gate in gates]


def split_hadamard_test(tape: Any) -> tuple[list[Any], Any] | None:
    """Return tapes of unitaries and what sums their results, or None for any other tape.

    A Hadamard test is linear in each controlled matrix.
    """
    if (control := _control_of_test(tape)) is None:
        return None
    with qml.QueuingManager.stop_recording():
        choices = [_as_unitaries(operation, control) for operation in tape.operations]
    if sum(len(choice) > 1 for choice in choices) not in (1, 2):  # a metric has two generators
        return None
    weight = np.prod([choice[0][0] for choice in choices]).item()
    tapes = [tape.copy(operations=[gate for _, gate in terms]) for terms in product(*choices)]

    def total(results: Any) -> Any:
        if tape.shots.has_partitioned_shots:
            return tuple(weight * sum(each) for each in zip(*results, strict=True))
        return weight * sum(results)

    return tapes, total
