"""Serves `qml.snapshots` on the device: in comes a preprocessed tape, and out come those to run.

The first is the tape itself. Without shots, each Snapshot whose measurement qtorch can take with
`at=` becomes a `Moment` on that tape, and the measurement joins the tape's own. So one sweep serves
them all. Any other Snapshot gets a tape of the operations before it.

The results go to the device's `_debugger`, under the keys that `default.qubit` uses.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any

import pennylane as qml
from pennylane import measurements as mp

from qtorch.bridges.pennylane.execution import is_noisy, wire_order
from qtorch.bridges.pennylane.mid_circuit import kind_of
from qtorch.bridges.pennylane.operations import Moment, base_of
from qtorch.bridges.pennylane.preparations import INITIAL

_OF_OBSERVABLES = mp.ExpectationMP, mp.VarianceMP
_OF_WIRES = mp.ProbabilityMP, mp.DensityMatrixMP, mp.PurityMP, mp.VnEntropyMP, mp.MutualInfoMP


def as_snapshot(operation: Any) -> Any:
    """Return the Snapshot that the operation is, perhaps inverted, or else None."""
    while isinstance(operation, qml.ops.Adjoint):
        operation = operation.base
    return operation if isinstance(operation, qml.Snapshot) else None


def without_snapshots(operations: Sequence[Any]) -> list[Any]:
    return [each for each in operations if as_snapshot(each) is None]


def _suits_sweep(process: Any) -> bool:
    if process.obs is None:
        return type(process) in _OF_WIRES and process.mv is None
    return type(process) in _OF_OBSERVABLES and process.obs.name != "SparseHamiltonian"


def _measurement(snapshot: Any, order: Sequence[Hashable], is_mixed: bool) -> Any:
    """Return a copy of the snapshot's measurement. Without wires, it reads the whole tape's."""
    process = copy.copy(snapshot.hyperparameters["measurement"])
    if process.obs is None and not process.wires:
        process._wires = qml.wires.Wires(order)
    if is_mixed and type(process) is mp.StateMP:
        return qml.density_matrix(process.wires)
    return process


def _record(found: dict[Any, Any], tag: Any, value: Any) -> None:
    """Store a result. As on `default.qubit`, those of a repeated tag make a list."""
    if tag is None:
        found[len(found)] = value
    elif tag not in found:
        found[tag] = value
    elif isinstance(found[tag], list):
        found[tag].append(value)
    else:
        found[tag] = [found[tag], value]


def split_snapshots(
    tape: Any, found: dict[Any, Any], preprocess: Callable[[Any], tuple[Any, Any]]
) -> tuple[Any, Any]:
    """Return tapes, and a postprocessing that gives the tape's results and fills in `found`.

    Args:
        preprocess: The transform that makes one tape ready for execution.
    """
    ops, processes, prefixes = list(tape.operations), list(tape.measurements), []
    order, is_mixed, is_batched = wire_order(tape), is_noisy(tape), False
    # The device applies its preparations first, so a sweep would show one too early.
    start = max((i for i, each in enumerate(ops) if isinstance(each, INITIAL)), default=-1)
    places: list[tuple[Any, int | None, bool]] = []
    """For each snapshot: its tag, its index in `processes` if any, and whether it has a batch."""
    for index, operation in enumerate(tape.operations):
        is_mixed |= kind_of(base_of(operation)) == "measure"
        is_batched |= operation.batch_size is not None
        if (snapshot := as_snapshot(operation)) is None:
            continue
        process, shots = _measurement(snapshot, order, is_mixed), snapshot.hyperparameters["shots"]
        shots = tape.shots if shots == "workflow" else shots
        if not (shots or tape.shots) and index > start and _suits_sweep(process):
            places.append((snapshot.tag, len(processes), is_batched))
            process.at = str(index)
            ops[index] = Moment(operation.wires, process.at)
            processes.append(process)
        else:
            places.append((snapshot.tag, None, is_batched))
            before = without_snapshots(tape.operations[:index])
            prefixes.append(qml.tape.QuantumScript(before, [process], shots))
    steps = [*map(preprocess, [tape.copy(operations=ops, measurements=processes), *prefixes])]

    def finish(results: Any) -> Any:
        ends = accumulate(len(tapes) for tapes, _ in steps)
        pairs = zip(steps, ends, strict=True)
        whole, *others = [then(results[end - len(tapes) : end]) for (tapes, then), end in pairs]
        left, listed = iter(others), (whole,) if len(processes) == 1 else whole
        for tag, index, has_batch in places:
            value = next(left) if index is None else listed[index]
            if index is not None and not has_batch:  # the sweep has the batch of later gates
                value = value[0] if value.ndim > len(processes[index].shape()) else value
            _record(found, tag, value)
        if (count := len(tape.measurements)) == len(processes):
            return whole
        return listed[0] if count == 1 else listed[:count]

    return [each for tapes, _ in steps for each in tapes], finish
