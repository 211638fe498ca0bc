"""Gate modifiers on the intermediate representation: the inverse, and added controls.

For a list of gates with the product U, `invert` gives the conjugate transpose U^H, and `control`
gives M U + (1 - M), where M projects on the states in which the controls hold their bits. Both keep
the global phase, which a control turns into a relative one. The module also has the arithmetic of
Angles, which are affine functions of a program's inputs:
offset + sum(weight * inputs[source][entry]).

A rotation exp(-i angle P / 2) about a Pauli string P is inverted by negating its angle. A MultiRZ
is one with only Zs, a PauliGadget has any P, and a FusedOneQubitGate is a product of them on one
wire. An XGate is X or a CNOT, and a ConstantMatrix holds a unitary (2**k, 2**k) on k targets.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from qtorch.devices.algebra.paulis import PAULIS
from qtorch.devices.ir.operations import (
    Angle,
    AxisRotation,
    ConstantMatrix,
    Controls,
    Evolution,
    FusedOneQubitGate,
    Gate,
    MultiRZ,
    PauliGadget,
    Unitary,
    XGate,
)


def combine(offset: float, weights: Sequence[float], angles: Sequence[Angle]) -> Angle:
    """Return offset + sum(weights[i] * angles[i])."""
    terms: list[tuple[int, int, float]] = []
    for weight, angle in zip(weights, angles, strict=False):
        if weight:
            offset += weight * angle.offset
            terms += [(source, entry, weight * scale) for source, entry, scale in angle.terms]
    return Angle(offset, tuple(terms))


def controlled_not(target: int, controls: Controls) -> list[Gate]:
    """Return X on `target` under any controls, as XGates unless there are several controls."""
    if len(controls) > 1:
        return [ConstantMatrix((target,), PAULIS[1], controls)]
    if not controls:
        return [XGate(target)]
    ((wire, bit),) = controls
    return [XGate(target, wire), *[XGate(target)] * (bit == 0)]


def scaled(angle: Angle, factor: float) -> Angle:
    return combine(0.0, (factor,), (angle,))


def invert(gates: Sequence[Unitary]) -> Iterator[Unitary]:
    """Yield the inverse of a list of gates.

    Each must be a FusedOneQubitGate, MultiRZ, PauliGadget, XGate or ConstantMatrix.
    """
    for gate in reversed(gates):
        if isinstance(gate, FusedOneQubitGate):
            rotations = (
                AxisRotation(axis, scaled(angle, -1)) for axis, angle in reversed(gate.rotations)
            )
            yield gate._replace(rotations=tuple(rotations))
        elif isinstance(gate, MultiRZ | PauliGadget):
            yield gate._replace(angle=scaled(gate.angle, -1))
        elif isinstance(gate, XGate):
            yield gate
        else:
            assert isinstance(gate, ConstantMatrix)
            yield gate._replace(matrix=gate.matrix.conj().T.copy())


def _control_phase(phase: MultiRZ, controls: Controls) -> Iterator[Gate]:
    """Yield a controlled MultiRZ, as a controlled RZ on a wire that holds the parity."""
    angle = phase.angle
    if phase.wires:
        *others, last = phase.wires
        ladder = [XGate(last, wire) for wire in others]
        yield from ladder
        yield FusedOneQubitGate(last, (AxisRotation("Z", angle),), controls)
        yield from ladder
        return
    # |bit><bit| = (I +- Z) / 2, so a controlled phase is an RZ and a phase, each of half the angle.
    while controls:
        (wire, bit), controls, angle = controls[-1], controls[:-1], scaled(angle, 0.5)
        yield FusedOneQubitGate(wire, (AxisRotation("Z", scaled(angle, 1 - 2 * bit)),), controls)
    yield MultiRZ((), angle)


def control(gates: Sequence[Unitary], controls: Controls) -> Iterator[Unitary]:
    """Yield the gates with the controls added.

    If the list is C, V, C^H for some XGates C, only V needs the controls.
    """
    outer = 0
    while controls and 2 * outer + 1 < len(gates):
        first, last = gates[outer], gates[-1 - outer]
        if not (isinstance(first, XGate) and isinstance(last, XGate) and first == last):
            break
        outer += 1
    for index, gate in enumerate(gates):
        if not controls or min(index, len(gates) - 1 - index) < outer:
            yield gate
        elif isinstance(gate, XGate):
            own = () if gate.control is None else ((gate.control, 1),)
            yield from controlled_not(gate.target, controls + own)
        elif isinstance(gate, MultiRZ):
            yield from _control_phase(gate, controls)
        else:
            yield gate._replace(controls=controls + gate.controls)


def factored(angle: Angle) -> tuple[float, Hashable]:
    """Return the angle's leading coefficient, and a key that all its multiples share."""
    offset, terms = angle.offset, [term for term in angle.terms if term[2]]
    factor = (terms[0][2] if terms else offset) or 1.0
    numbers = [(source, entry, f"{w / factor:.14g}") for source, entry, w in terms]
    return factor, (f"{offset / factor + 0:.14g}", *numbers)


def without_controls(gadget: PauliGadget) -> list[PauliGadget]:
    """Return commuting rotations whose product is the gadget, by |bit><bit| = (I +- Z) / 2.

    Their strings are not sorted, and an empty one is a global phase.
    """
    terms = [(gadget.word, 1.0)]
    for wire, bit in gadget.controls:
        terms += [((*word, (wire, "Z")), -sign if bit else sign) for word, sign in terms]
    return [PauliGadget(word, scaled(gadget.angle, sign / len(terms))) for word, sign in terms]


def evolution_without_controls(evolution: Evolution) -> Evolution:
    """Return an equal evolution, in which the controls have become strings of Zs."""
    if not evolution.controls:
        return evolution
    pairs = zip(evolution.words, evolution.angles, strict=True)
    parts = [g for pair in pairs for g in without_controls(PauliGadget(*pair, evolution.controls))]
    words = tuple([tuple(sorted(each.word)) for each in parts])
    return Evolution(tuple(sorted(evolution.wires)), words, tuple([each.angle for each in parts]))
