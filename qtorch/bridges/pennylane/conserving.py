"""Decompositions of PennyLane's particle-conserving gates into gates that each conserve particles.

The parts of PennyLane's own decompositions conserve particles only together, at equal or special
angles. The device gives every angle an entry of its own, so no simulator could see that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pennylane as qml


def _orbital_rotation(operation: Any) -> list[Any]:
    (angle,), wires = operation.data, [*operation.wires]
    if operation.batch_size is None:
        return [qml.FermionicSingleExcitation(-angle, own) for own in (wires[:3], wires[1:])]
    # FermionicSingleExcitation refuses a batch, so CZ gates supply the Jordan-Wigner signs.
    hops = [qml.SingleExcitation(angle, own) for own in (wires[::2], wires[1::2])]
    return [qml.CZ(wires[1:3]), *hops, qml.CZ(wires[1:3])]


def _hop(angle: Any, wires: Any) -> list[Any]:
    """Return exp(i angle (XX + YY) / 4), as a real rotation between S gates."""
    phase = qml.S([wires[0]])
    return [phase, qml.SingleExcitation(-angle, wires), qml.ops.Adjoint(phase)]


def _fermionic_swap(operation: Any) -> list[Any]:
    (angle,), wires = operation.data, operation.wires
    return [*_hop(-angle, wires), *[qml.PhaseShift(angle / 2, [wire]) for wire in wires]]


def _phased_excitation(operation: Any) -> list[Any]:
    """Return a Plus or Minus excitation as a plain one, and a phase on all other basis states."""
    (angle,), wires, half = operation.data, operation.wires, len(operation.wires) // 2
    phase = angle * (0.5 if operation.name.endswith("Plus") else -0.5)
    gate = qml.SingleExcitation if half == 1 else qml.DoubleExcitation
    patterns = [[bit] * half + [1 - bit] * half for bit in (0, 1)]
    mixed = [qml.ops.Controlled(qml.GlobalPhase(phase), wires, bits) for bits in patterns]
    return [gate(angle, wires), qml.GlobalPhase(-phase), *mixed]


def _exchange_layers(operation: Any) -> list[Any]:
    """Return ParticleConservingU1, whose gates are reflections between phases."""
    (weights,), wires = operation.data, operation.wires
    pairs = [wires[i : i + 2] for start in (0, 1) for i in range(start, len(wires) - 1, 2)]
    gates = [qml.BasisState(operation.hyperparameters["init_state"], wires)]
    for layer in range(qml.math.shape(weights)[0]):
        for index, pair in enumerate(pairs):
            phi, theta, first = weights[layer, index, 0], weights[layer, index, 1], [pair[0]]
            gates += [qml.PhaseShift(-phi, first), qml.Z(first), qml.CZ(pair)]
            gates += [qml.SingleExcitation(2 * theta, pair), qml.PhaseShift(phi, first)]
    return gates


CONSERVING_RULES: dict[type, Callable[[Any], list[Any]]] = {
    qml.OrbitalRotation: _orbital_rotation,
    qml.FermionicSWAP: _fermionic_swap,
    qml.IsingXY: lambda operation: _hop(operation.data[0], operation.wires),
    qml.SISWAP: lambda operation: _hop(np.pi / 2, operation.wires),
    qml.SingleExcitationPlus: _phased_excitation,
    qml.SingleExcitationMinus: _phased_excitation,
    qml.DoubleExcitationPlus: _phased_excitation,
    qml.DoubleExcitationMinus: _phased_excitation,
    qml.ParticleConservingU1: _exchange_layers,
}
