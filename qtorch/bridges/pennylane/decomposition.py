"""Decomposes a PennyLane tape into the operations that qtorch supports.

In comes any tape whose mid-circuit measurements mid_circuit.py has rewritten. Out comes a tape that
holds only gates and channels that operations.py can translate, `LazyOperation`s, and preparations
on unused wires. PennyLane's `preprocess.decompose` drives the recursion. Each step uses the
operation's own decomposition, unless that would lose a derivative and rules.py has a replacement.
For the device, conserving.py has further replacements.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pennylane as qml
from pennylane.devices import preprocess
from pennylane.exceptions import DeviceError

from qtorch.bridges.pennylane import operations
from qtorch.bridges.pennylane.conserving import CONSERVING_RULES
from qtorch.bridges.pennylane.lazy import LazyOperation, modified
from qtorch.bridges.pennylane.preparations import (
    MARKERS,
    MixedPreparation,
    is_variable_preparation,
    resolve_preparations,
)
from qtorch.bridges.pennylane.rules import find_rule, is_singular
from qtorch.bridges.pennylane.tracing import is_symbolic, is_variable
from qtorch.qnode.options import Choice

NAME = "qtorch.qubit"

_MOST_DENSITY_WIRES = 12

_BY_MATRIX = {"QubitUnitary", "DiagonalQubitUnitary", "BlockEncode"}
"""Operations that run as matrices, since their decompositions lose first or higher derivatives."""


def _find_rule(operation: Any, for_device: bool) -> Callable[[Any], list[Any]] | None:
    if (rule := CONSERVING_RULES.get(type(operation))) is None:
        return find_rule(operation)
    is_needed = not operation.has_decomposition and any(map(is_symbolic, operation.data))
    return rule if for_device or is_needed else None


def _stopping_condition(operation: Any, split: Container[str], for_device: bool) -> bool:
    """Return whether the operation stays on the tape as it is."""
    if split and operations.base_of(operation).name in split:
        return False
    if not operations.takes_matrix(operation):
        return True
    if isinstance(operation, qml.QubitDensityMatrix | MixedPreparation):
        return True
    base = operations.base_of(operation)
    if isinstance(base, LazyOperation) or is_variable_preparation(operation):
        return True
    if _find_rule(base, for_device) is not None:
        return False
    if isinstance(base, qml.operation.Channel):
        return True
    has_matrix = base.has_matrix or base.has_sparse_matrix
    return has_matrix and (base.name in _BY_MATRIX or not base.has_decomposition)


def _pennylane_decomposition(operation: Any) -> list[Any]:
    try:
        return operation.decomposition()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        if not any(is_variable(value) and not is_symbolic(value) for value in operation.data):
            raise
        raise ValueError(
            f"PennyLane cannot decompose this trainable {operation.name} ({error}); give it "
            "NumPy constants, or write out its gates"
        ) from error


def decompose_once(operation: Any, for_device: bool = False) -> list[Any]:
    """Return the operation's decomposition, one level deep."""
    if (rule := _find_rule(operation, for_device)) is not None:
        parts = rule(operation)
    elif isinstance(operation, operations.MODIFIERS):
        # PennyLane would decompose a controlled gate from its matrix, which is not differentiable.
        parts = modified(operation, decompose_once(operation.base, for_device))
    else:
        parts = _pennylane_decomposition(operation)
    # default.qubit does not decompose these, so it counts all their wires, in their order. The
    # Identity keeps that order, and any wire that the decomposition leaves idle.
    if operation.has_matrix or isinstance(operation, (qml.BasisState, qml.operation.Channel)):
        return [qml.Identity(operation.wires), *parts]
    return parts


def _resolve_density_matrices(ops: Sequence[Any], simulator: Choice) -> list[Any]:
    """Return each QubitDensityMatrix as a MixedPreparation where that runs, or else as channels.

    "auto" runs `prepare_mixed` only on "density". So a wide circuit keeps the choice of the other
    simulators, unless only `prepare_mixed` has the derivative.
    """
    resolved, used = [], set[Any]()
    is_wide = len({wire for each in ops for wire in each.wires}) > _MOST_DENSITY_WIRES
    for operation in ops:
        parts = [operation]
        if isinstance(operation, qml.QubitDensityMatrix):
            fits = simulator == "density" or (
                simulator == "auto" and (not is_wide or _is_singular_variable(*operation.data))
            )
            if fits and used.isdisjoint(operation.wires):
                parts = [MixedPreparation(*operation.data, wires=operation.wires)]
            else:
                parts = decompose_once(operation)
        resolved += parts
        used.update(() if operation.name in MARKERS else operation.wires)
    return resolved


def _is_singular_variable(rho: Any) -> bool:
    return is_variable(rho) and not qml.math.is_abstract(found := is_singular(rho)) and found.any()


def decompose(
    tape: Any,
    wires: Any = None,
    split: Container[str] = (),
    for_device: bool = False,
    simulator: Choice = "density",
) -> Any:
    """Return the tape with only supported operations, LazyOperations and initial preparations.

    Args:
        wires: The device's wires, if it has any.
        split: The names of operations to decompose even though they are supported.
        for_device: Whether the tape is to be run, rather than converted to a Circuit.
        simulator: The one that is to run the tape, if it has a QubitDensityMatrix.
    """
    with qml.decomposition.toggle_graph_ctx(False), qml.QueuingManager.stop_recording():
        (tape,), _ = preprocess.decompose(
            tape,
            partial(_stopping_condition, split=split, for_device=for_device),
            skip_initial_state_prep=bool(tape.operations) and isinstance(tape[0], qml.StatePrep),
            decomposer=partial(decompose_once, for_device=for_device),
            device_wires=wires,
            name=NAME,
        )
        if any(isinstance(each, qml.QubitDensityMatrix) for each in tape.operations):
            tape = tape.copy(operations=_resolve_density_matrices(tape.operations, simulator))
        if any(map(is_variable_preparation, tape.operations)):
            return tape.copy(operations=resolve_preparations(tape.operations))
    return tape


@contextmanager
def naming_position(tape: Any) -> Iterator[None]:
    """Prefix a DeviceError with the index of the first operation that cannot be decomposed."""
    try:
        yield
    except DeviceError as error:
        for index, each in enumerate(tape.operations):
            operation = each.base if isinstance(each, qml.ops.Conditional) else each
            if isinstance(operation, qml.ops.MidMeasure):
                continue
            try:
                decompose(qml.tape.QuantumScript([operation]))
            except DeviceError:
                raise DeviceError(f"operation {index}: {error}") from None
        raise
