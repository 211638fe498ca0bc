"""Rewrites PennyLane's mid-circuit measurements and `qml.cond` as operations on classical wires.

In comes a tape with `MidMeasure` and `Conditional` operations. Out comes a tape in which:

- each measurement is a `MidCircuitOp` that writes its outcome to a new `ClassicalWire`;
- each conditional operation is `Controlled` on classical wires, once for each disjoint case in
  which its condition holds, so that it decomposes like any other controlled operation;
- statistics of measurement values, such as `qml.probs(op=m)`, read the classical wires.

operations.py makes each classical wire a one-bit register, and turns a control on it into
`Circuit.when`.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pennylane as qml

from qtorch.circuit.conditions import tabulate


@dataclass(frozen=True)
class ClassicalWire:
    """The wire label for one outcome. Its index is -1, -2 and so on, so that no qubit has it."""

    index: int


def register_name(index: int) -> str:
    """Return the name of the one-bit register for the classical wire of this index."""
    return f"m{-1 - index}"


class MidCircuitOp(qml.operation.Operation):
    """A non-unitary operation on one qubit, of one of three kinds.

    - "measure" has the wires [qubit, ClassicalWire], and writes the outcome to the second.
    - "reset" returns the qubit to |0>.
    - "postselect" projects the qubit onto |bit>.
    """

    num_params = 0

    def __init__(self, wires: Any, kind: str, bit: int = 0) -> None:
        super().__init__(wires=wires)
        self.hyperparameters.update(kind=kind, bit=bit)


def kind_of(operation: Any) -> str | None:
    return operation.hyperparameters["kind"] if isinstance(operation, MidCircuitOp) else None


def _bit(measurement: Any, bits: Mapping[str, ClassicalWire]) -> ClassicalWire:
    if measurement.meas_uid not in bits:
        raise ValueError(f"{measurement} is read before the circuit makes that measurement")
    return bits[measurement.meas_uid]


def _rewritten(operation: Any, bits: dict[str, ClassicalWire]) -> list[Any]:
    """Return an operation's replacements. `bits` collects each measurement's wire, by id."""
    if isinstance(operation, qml.ops.Conditional):
        value, parts = operation.meas_val, _rewritten(operation.base, bits)
        given = [_bit(each, bits) for each in value.measurements]
        # PennyLane sorts the measurements by random ids. They are put in a fixed order here, since
        # the number of cases depends on the order in which the bits are tested.
        read = {register_name(b.index): b for b in sorted(given, key=lambda b: b.index)}
        order = [[*read].index(register_name(b.index)) for b in given]
        holds = tabulate(
            lambda *held: bool(value.processing_fn(*[held[i] for i in order])),
            [(register, None) for register in read],
        )
        cases = [([read[c[0]] for c in case], [c[2] for c in case]) for case in holds.cases(True)]
        return [qml.ops.Controlled(p, *case) if case[0] else p for case in cases for p in parts]
    if isinstance(operation, qml.Snapshot):
        options = operation.hyperparameters
        return [qml.Snapshot(**options | {"measurement": _reading(options["measurement"], bits)})]
    if not isinstance(operation, qml.ops.MidMeasure):
        return [operation]
    (wire,), bit = (
        operation.wires,
        bits.setdefault(operation.meas_uid, ClassicalWire(-1 - len(bits))),
    )
    parts = [MidCircuitOp([wire, bit], "measure")]
    if operation.postselect is not None:
        parts.insert(0, MidCircuitOp([wire], "postselect", int(operation.postselect)))
    if operation.reset:
        parts.append(MidCircuitOp([wire], "reset"))
    return parts


def _on_classical_wires(value: Any, bits: Mapping[str, ClassicalWire]) -> Any:
    if isinstance(value, list | tuple):
        return [_on_classical_wires(each, bits) for each in value]
    moved = [each.map_wires({each.wires[0]: _bit(each, bits)}) for each in value.measurements]
    return qml.ops.MeasurementValue(moved, value.processing_fn if value.has_processing else None)


def _reading(process: Any, bits: Mapping[str, ClassicalWire]) -> Any:
    """Return a copy of the measurement process, which reads any outcomes from classical wires."""
    process = copy.copy(process)
    if process.mv is not None:
        process.mv = _on_classical_wires(process.mv, bits)
    return process


def has_mid_measurements(tape: Any) -> bool:
    kinds = qml.ops.MidMeasure, qml.ops.Conditional
    return any(isinstance(operation, kinds) for operation in tape.operations)


def postselects(operation: Any) -> bool:
    while hasattr(operation, "base"):
        operation = operation.base
    if isinstance(operation, qml.ops.MidMeasure):
        return operation.postselect is not None
    return isinstance(operation, qml.Projector)


def with_classical_wires(tape: Any) -> Any:
    """Return the tape with MidCircuitOps, and with conditions and statistics on classical wires."""
    bits: dict[str, ClassicalWire] = {}
    with qml.QueuingManager.stop_recording():
        operations = [part for each in tape.operations for part in _rewritten(each, bits)]
        processes = [_reading(process, bits) for process in tape.measurements]
    return tape.copy(operations=operations, measurements=processes)
