"""Mid-circuit measurements as plain operations, with each outcome on a classical wire.

A condition is then a control, so it is decomposed like any other. It runs as `Circuit.when`.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pennylane as qml

from qtorch.circuit.conditions import tabulate


@dataclass(frozen=True)
class Bit:
    """The label of a classical wire. Its place is negative, and never a qubit's."""

    place: int


def register_at(place: int) -> str:
    return f"m{-1 - place}"


class Collapse(qml.operation.Operation):
    """A "measure" of one wire into a Bit, a "reset" of one, or a "postselect" of one on `bit`."""

    num_params = 0

    def __init__(self, wires: Any, kind: str, bit: int = 0) -> None:
        super().__init__(wires=wires)
        self.hyperparameters.update(kind=kind, bit=bit)


def kind_of(operation: Any) -> str | None:
    return operation.hyperparameters["kind"] if isinstance(operation, Collapse) else None


def _bit(measurement: Any, bits: Mapping[str, Bit]) -> Bit:
    if measurement.meas_uid not in bits:
        raise ValueError(f"{measurement} is read before the circuit makes that measurement")
    return bits[measurement.meas_uid]


def _rewritten(operation: Any, bits: dict[str, Bit]) -> list[Any]:
    if isinstance(operation, qml.ops.Conditional):
        value, parts = operation.meas_val, _rewritten(operation.base, bits)
        given = [_bit(each, bits) for each in value.measurements]
        # PennyLane sorts them by random ids, and the number of cases depends on the order of tests.
        read = {register_at(b.place): b for b in sorted(given, key=lambda b: b.place)}
        order = [[*read].index(register_at(b.place)) for b in given]
        holds = tabulate(
            lambda *held: bool(value.processing_fn(*[held[i] for i in order])),
            [(register, None) for register in read],
        )
        cases = [([read[c[0]] for c in case], [c[2] for c in case]) for case in holds.cases(True)]
        return [qml.ops.Controlled(p, *case) if case[0] else p for case in cases for p in parts]
    if not isinstance(operation, qml.ops.MidMeasure):
        return [operation]
    (wire,), bit = operation.wires, bits.setdefault(operation.meas_uid, Bit(-1 - len(bits)))
    parts = [Collapse([wire, bit], "measure")]
    if operation.postselect is not None:
        parts.insert(0, Collapse([wire], "postselect", int(operation.postselect)))
    if operation.reset:
        parts.append(Collapse([wire], "reset"))
    return parts


def _on_bits(value: Any, bits: Mapping[str, Bit]) -> Any:
    if isinstance(value, list | tuple):
        return [_on_bits(each, bits) for each in value]
    moved = [each.map_wires({each.wires[0]: _bit(each, bits)}) for each in value.measurements]
    return qml.ops.MeasurementValue(moved, value.processing_fn if value.has_processing else None)


def has_outcomes(tape: Any) -> bool:
    kinds = qml.ops.MidMeasure, qml.ops.Conditional
    return any(isinstance(operation, kinds) for operation in tape.operations)


def postselects(operation: Any) -> bool:
    while hasattr(operation, "base"):
        operation = operation.base
    if isinstance(operation, qml.ops.MidMeasure):
        return operation.postselect is not None
    return isinstance(operation, qml.Projector)


def with_bits(tape: Any) -> Any:
    """Return the tape with Collapses, and with conditions and statistics on their Bits."""
    bits: dict[str, Bit] = {}
    processes = [copy.copy(process) for process in tape.measurements]
    with qml.QueuingManager.stop_recording():
        operations = [part for each in tape.operations for part in _rewritten(each, bits)]
        for process in processes:
            if process.mv is not None:
                process.mv = _on_bits(process.mv, bits)
    return tape.copy(operations=operations, measurements=processes)
