"""Gate decomposition: the default lowering of each kind of gate that a simulator may lack.

To lower a gate is to rewrite it as simpler ones. Each rule keeps the unitary exactly, global phase
included:

    Clifford, NamedGate    the rotations and NOTs that the gate table, gates.py, lists for it
    PauliRotation          exp(-i angle P / 2), as a MultiRZ, a FusedOneQubitGate or a PauliGadget
    Excitation             exp(angle (T - T^H) / 2), as a controlled rotation about Y Z...Z, between
                           CNOTs
    OrbitalRotation        matrices on neighbouring modes (orbital_blocks.py), between CZs for the
                           Jordan-Wigner strings
    PauliGadget            exp(-i angle P / 2), as a CNOT ladder around a one-qubit rotation
                           (rotations.py)

P is a Pauli string. A MultiRZ has only Zs, a FusedOneQubitGate has one target, and a PauliGadget
has any P. T is |10><01| or |1100><0011| on the targets, times Z on each `signing` wire. The module
also splits and joins Conditionals, the operations under classical control, for the compiler passes
that work on single operations.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from qtorch.devices.algebra.orbitals import block_modes
from qtorch.devices.ir.gates import GATES, Not
from qtorch.devices.ir.modifiers import combine, control, controlled_not, invert
from qtorch.devices.ir.operations import (
    WIDEST_MULTI_RZ,
    Angle,
    AxisRotation,
    Clifford,
    Conditional,
    Controls,
    Excitation,
    FusedOneQubitGate,
    InputMatrix,
    MeasureOrReset,
    MultiRZ,
    NamedGate,
    Operation,
    OrbitalRotation,
    PauliGadget,
    PauliRotation,
    Unitary,
    XGate,
)
from qtorch.devices.ir.rotations import cnot_ladder

_LONGEST_CONDITIONAL = 256
"""A Conditional of this length is not extended, so that joining takes linear time."""


def _rotation(letters: dict[int, str], angle: Angle, controls: Controls, width: int) -> Unitary:
    """Return the simplest operation for a rotation within a gate of `width` wires."""
    diagonal = not controls and len(letters) <= WIDEST_MULTI_RZ and {*letters.values()} <= {"Z"}
    # As a MultiRZ, an RZ inside a larger gate joins that gate's other phases at no cost. As a
    # FusedOneQubitGate, it would fuse with a neighbouring real matrix and make that complex.
    if diagonal and (width > 1 or not letters):
        return MultiRZ(tuple(sorted(letters)), angle)
    if len(letters) == 1:
        ((target, axis),) = letters.items()
        return FusedOneQubitGate(target, (AxisRotation(axis, angle),), controls)
    return PauliGadget(tuple(sorted(letters.items())), angle, controls)


def _pauli_rotation(rotation: PauliRotation) -> Iterable[Unitary]:
    targets, word, angle, controls = rotation
    letters = {wire: letter for wire, letter in zip(targets, word, strict=True) if letter != "I"}
    gates = [_rotation(letters, angle, (), len(targets))]
    return control(gates, controls) if controls else gates


def _excitation(excitation: Excitation) -> Iterable[Unitary]:
    """Lower a Givens rotation to a controlled rotation about Y, times Z on the `signing` wires.

    After CNOTs from the first target, the two basis states that it mixes differ only on that wire.
    """
    (pivot, *others), signing, angle, controls = excitation
    ladder = [XGate(wire, pivot) for wire in others]
    controls += tuple(zip(others, (1,) if len(others) == 1 else (0, 1, 1), strict=True))
    rotation = _rotation({pivot: "Y", **dict.fromkeys(signing, "Z")}, angle, controls, 1)
    return *ladder, rotation, *ladder


@lru_cache(maxsize=1024)
def _parse(pattern: str) -> tuple[Controls, tuple[tuple[int, str], ...]]:
    """Split a pattern of gates.py, such as "1X", into (position, bit) and (position, letter)."""
    controls = tuple((place, int(mark)) for place, mark in enumerate(pattern) if mark in "01")
    return controls, tuple((place, mark) for place, mark in enumerate(pattern) if mark in "XYZ")


def _steps(gate: Clifford | NamedGate) -> Iterable[Unitary]:
    wires, gates = gate.targets, list[Unitary]()
    for step in GATES[gate.name].steps:
        controlling, acting = _parse(step.pattern)
        controls = tuple([(wires[place], bit) for place, bit in controlling])
        letters = {wires[place]: letter for place, letter in acting}
        if isinstance(step, Not):
            (target,) = letters
            gates += controlled_not(target, controls)
        else:
            angle = combine(step.offset, step.weights, getattr(gate, "angles", ()))
            gates.append(_rotation(letters, angle, controls, len(wires)))
    if gate.inverse:
        gates = list(invert(gates))
    return tuple(control(gates, gate.controls) if gate.controls else gates)


_fixed_steps = lru_cache(maxsize=1024)(_steps)


def _orbital_rotation(rotation: OrbitalRotation) -> Iterator[Unitary]:
    targets, strings, _, place, blocks, controls = rotation
    modes = block_modes(len(targets))
    for index, mode in enumerate(modes, place * len(modes)):
        between = strings[mode] if strings else ()
        signs = [g for wire in between for g in _fixed_steps(Clifford((targets[mode], wire), "cz"))]
        yield from (*signs, InputMatrix(targets[mode : mode + 2], blocks, index, controls), *signs)


LOWERINGS: dict[type, Callable[[Any], Iterable[Unitary]]] = {
    Clifford: _fixed_steps,
    NamedGate: lambda gate: _steps(gate) if gate.angles else _fixed_steps(gate),
    PauliRotation: _pauli_rotation,
    Excitation: _excitation,
    OrbitalRotation: _orbital_rotation,
    PauliGadget: cnot_ladder,
}


def lower_operations(
    operations: Iterable[Operation], kinds: Container[type] = LOWERINGS
) -> list[Operation]:
    """Return equivalent operations, none of which is of these kinds, even under a condition."""
    result: list[Operation] = []
    for each in operations:
        if (kind := type(each)) in kinds:
            parts = LOWERINGS[kind](each)
            result += lower_operations(parts, kinds) if PauliGadget in kinds else parts
        elif type(each) is Conditional:
            result.append(Conditional(each.cases, (*lower_operations(each.operations, kinds),)))
        else:
            result.append(each)
    return result


def split_conditionals(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Give each conditioned operation a Conditional of its own."""
    for each in operations:
        if isinstance(each, Conditional):
            yield from (Conditional(each.cases, (inner,)) for inner in each.operations)
        else:
            yield each


def join_conditionals(operations: Iterable[Operation]) -> Sequence[Operation]:
    """Join neighbouring Conditionals with equal cases, unless one holds a measurement or reset.

    Global phases under a condition are dropped, because classical branches do not interfere.
    """
    result: list[Operation] = []
    for each in operations:
        if not isinstance(each, Conditional):
            result.append(each)
        elif each.cases and (added := tuple([inner for inner in each.operations if inner.wires])):
            if (
                result
                and isinstance(last := result[-1], Conditional)
                and last.cases == each.cases
                and len(last.operations) < _LONGEST_CONDITIONAL
                and not any(isinstance(run[0], MeasureOrReset) for run in (last.operations, added))
            ):
                result.pop()
                added = last.operations + added
            result.append(Conditional(each.cases, added))
    return result
