"""Differentiable decompositions of PennyLane's state preparations with variable amplitudes.

In comes a preparation of n wires, with amplitudes of shape ([batch,] 2**n). On wires that nothing
has acted on, it stays a `StatePrep`: a part of the initial state, which is smooth in the amplitudes
everywhere.

On used wires, or under a control or an adjoint, the whole unitary matters. Out then come the
uniformly controlled rotations of Mottonen et al., arXiv:quant-ph/0407010. For each pair of
amplitudes (a, b) that differ in one wire, RY(2 atan2(|b|, |a|)) sets the magnitudes, and RZ(arg b -
arg a) the phases. That unitary is discontinuous where an amplitude is zero, so a derivative there
raises.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any

import pennylane as qml
from pennylane import math

from qtorch.bridges.pennylane.tracing import is_variable, refuse_derivative

PREPARATIONS = (qml.StatePrep, qml.MottonenStatePreparation, qml.MultiplexerStatePreparation)
MARKERS = {"Identity", "Barrier", "WireCut", "Snapshot"}


class MixedPreparation(qml.operation.Operation):
    """A QubitDensityMatrix on unused wires, which stands for `Circuit.prepare_mixed`."""

    num_params, ndim_params = 1, (2,)


INITIAL = qml.StatePrep, MixedPreparation
"""The operations of a decomposed tape that make up its initial state."""


def uniformly_controlled(gate: Any, angles: Any, controls: Sequence[Any], target: Any) -> list[Any]:
    """Return rotations of `target` by angles[..., j] where the k controls hold j, for j < 2**k."""
    if not len(controls):
        return [gate(angles[..., 0], [target])]
    return [
        qml.ops.Controlled(gate(angles[..., index], [target]), controls, bits)
        for index, bits in enumerate(product((0, 1), repeat=len(controls)))
    ]


def magnitude_rotations(sizes: Any, wires: Sequence[Any]) -> list[Any]:
    """Return the RYs that prepare `sizes`, normalised: non-negative, of shape (..., 2**n).

    Derivatives are right as long as the amplitudes that are zero stay so.
    """
    gates: list[Any] = []
    for place in reversed(range(len(wires))):
        low, high = sizes[..., ::2], sizes[..., 1::2]
        is_empty = low + high == 0
        low = low + is_empty
        gates[:0] = uniformly_controlled(
            qml.RY, 2 * math.arctan2(high, low), wires[:place], wires[place]
        )
        sizes = math.sqrt(low**2 + high**2) * ~is_empty
    return gates


def mottonen(operation: Any) -> list[Any]:
    """Return gates with the unitary of PennyLane's decomposition, but keep those of angle 0."""
    (amplitudes,), wires = operation.data, list(operation.wires)
    gates = refuse_derivative(
        amplitudes,
        amplitudes == 0,
        f"{operation.name} has no derivative at an amplitude of 0 when it is inverted, controlled "
        "or applied to wires already in use, since its unitary jumps there. Prepare the state on "
        "unused wires, or measure an overlap with qml.Projector(state, wires)",
    )
    gates += magnitude_rotations(math.abs(amplitudes), wires)
    phases = math.angle(amplitudes + (amplitudes == 0))
    for place in reversed(range(len(wires))):
        low, high = phases[..., ::2], phases[..., 1::2]
        gates += uniformly_controlled(qml.RZ, high - low, wires[:place], wires[place])
        phases = (low + high) / 2
    return [*gates, qml.GlobalPhase(-phases[..., 0])]


def is_variable_preparation(operation: Any) -> bool:
    return isinstance(operation, PREPARATIONS) and is_variable(operation.data[0])


def resolve_preparations(operations: Sequence[Any]) -> list[Any]:
    """Return the operations with each preparation as a StatePrep on unused wires, or as gates."""
    resolved: list[Any] = []
    used: set[Hashable] = set()
    for index, operation in enumerate(operations):
        is_opening = index == 0 and isinstance(operation, qml.StatePrep)
        if is_opening or not isinstance(operation, PREPARATIONS):
            resolved.append(operation)
        elif used.isdisjoint(operation.wires):
            resolved.append(qml.StatePrep(*operation.data, operation.wires))
            # The constructor would normalise by reading the values, which torch.func hides.
            resolved[-1].hyperparameters["normalize"] = True
        else:
            resolved += [qml.Identity(operation.wires), *mottonen(operation)]
        if operation.name not in MARKERS:
            used.update(operation.wires)
    return resolved


def split_preparations(operations: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return a decomposed tape's preparations, and its other operations."""
    preparations = [each for each in operations if isinstance(each, INITIAL)]
    return preparations, [each for each in operations if not isinstance(each, INITIAL)]


def normalizes(preparation: Any) -> bool:
    """Return whether a StatePrep asks to divide its amplitudes by their norm.

    qtorch must do so itself, since at norm 1 PennyLane skips the division and its derivative.
    """
    options = preparation.hyperparameters
    return bool(options["normalize"]) or options["pad_with"] is not None
