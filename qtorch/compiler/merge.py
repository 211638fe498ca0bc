"""Merges commuting Pauli rotations that flip the same wires by one angle, up to a factor.

Their sum turns each pair of amplitudes at a rate that depends on a few parities. For an excitation
or an XY mixer most rates are 0. CNOTs put those parities on single wires, and the other rates
become controlled rotations. They touch fewer amplitudes, and show what the circuit conserves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from qtorch.circuit.blueprint import Affine, Instruction, scaled
from qtorch.compiler.sandwiches import unwrap, word_of
from qtorch.devices.algebra.paulis import masks_of

_FARTHEST, _MOST_PARITIES = 256, 6


class _Rotation(NamedTuple):
    """exp(-i t weight X**flips Z**signs / 2), for the angle t that its group shares."""

    flips: int
    signs: int
    weight: complex


class _Group(NamedTuple):
    instructions: list[Instruction]
    rotations: list[_Rotation]
    """Empty for an instruction that is no Pauli rotation."""
    angle: Affine = 0.0, ()


def _wires_of(mask: int) -> list[int]:
    return [wire for wire in range(mask.bit_length()) if mask >> wire & 1]


def _as_group(instruction: Instruction) -> _Group:
    if (word := word_of(instruction)) is None:
        return _Group([instruction], [])
    flips, signs = masks_of(zip(instruction.wires, word, strict=True))
    ((offset, terms),) = instruction.angles
    scale = (terms[0][2] if terms else offset) or 1.0
    angle = offset / scale, tuple([(key, entry, weight / scale) for key, entry, weight in terms])
    rotation = _Rotation(flips, signs, scale * 1j ** ((flips & signs).bit_count() % 4))
    return _Group([instruction], [rotation], angle)


def _key(group: _Group) -> Hashable:
    (instruction,), ((flips, signs, _),), (offset, terms) = group
    numbers = [f"{offset + 0:.14g}", *[(key, entry, f"{w:.14g}") for key, entry, w in terms]]
    return (
        flips,
        (flips & signs).bit_count() % 2,
        instruction.controls,
        instruction.condition,
        *numbers,
    )


def _commutes(new: _Group, other: _Group) -> bool:
    (ours,), ((flips, signs, _),), theirs = new.instructions, new.rotations, other.instructions[0]
    if theirs.name in ("measure", "postselect"):
        return False
    if not other.rotations or ours.controls or theirs.controls:
        used = {wire for each in other.instructions for wire in each.wires}.union(
            dict(theirs.controls)
        )
        return used.isdisjoint([*ours.wires, *dict(ours.controls)])
    return not any((flips & z ^ signs & x).bit_count() % 2 for x, z, _ in other.rotations)


def _merged(group: _Group) -> list[Instruction]:
    """Return the group as CNOTs and controlled rotations, or as it is if that would not help."""
    pivot, *others = _wires_of(group.rotations[0].flips)
    signs, ladder, leads = [each.signs for each in group.rotations], [], list[int]()

    def add_cnot(control: int, target: int) -> None:
        ladder.append(Instruction("cx", (), (control, target)))
        signs[:] = [mask ^ (mask >> target & 1) << control for mask in signs]

    for wire in others:
        add_cnot(pivot, wire)
    for index in range(1, len(signs)):
        differing = _wires_of(signs[index] ^ signs[0])
        if new := [wire for wire in differing if wire not in leads]:
            leads.append(new[0])
            for wire in new[1:]:
                add_cnot(wire, new[0])
    if len(leads) > _MOST_PARITIES:
        return group.instructions
    letters = {wire: "Z" for wire in _wires_of(signs[0]) if wire not in leads}
    letters[pivot] = "Y" if pivot in letters else "X"
    weights = [
        (each.weight * (-1j if letters[pivot] == "Y" else 1)).real for each in group.rotations
    ]
    first, middle = group.instructions[0], []
    for pattern in range(1 << len(leads)):
        controls = tuple((wire, pattern >> bit & 1) for bit, wire in enumerate(leads))
        ones = sum(bit << wire for wire, bit in controls)
        rate = sum(
            -w if (z & ones).bit_count() % 2 else w for z, w in zip(signs, weights, strict=True)
        )
        if abs(rate) > 1e-14 * sum(map(abs, weights)):
            angle = scaled(group.angle, rate)
            own = Instruction("pauli_rot", (angle,), (*letters,), first.controls + controls)
            middle.append(own._replace(word="".join(letters.values())))
    if not 0 < len(middle) < min(1 << len(leads), len(weights) + 1):
        return group.instructions
    return [each._replace(condition=first.condition) for each in (*ladder, *middle, *ladder[::-1])]


def _merge(instructions: Sequence[Instruction]) -> list[Instruction] | None:
    """Return the merged list, or None if nothing merges."""
    groups: list[_Group] = []
    latest: dict[Hashable, int] = {}
    for group in map(_as_group, instructions):
        if group.rotations and group.rotations[0].flips and len(group.instructions[0].wires) > 1:
            position = latest.get(key := _key(group), -_FARTHEST - 1)
            if len(groups) - position <= _FARTHEST and all(
                _commutes(group, groups[index]) for index in range(position + 1, len(groups))
            ):
                groups[position].instructions.extend(group.instructions)
                groups[position].rotations.extend(group.rotations)
                continue
            latest[key] = len(groups)
        groups.append(group)
    parts = [_merged(each) if len(each.rotations) > 1 else each.instructions for each in groups]
    if all(part is each.instructions for part, each in zip(parts, groups, strict=True)):
        return None
    return [instruction for part in parts for instruction in part]


def merge_rotations(instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    """Return an equal list. It is the same one unless some rotations merge."""
    counts = Counter(each.name for each in instructions)
    # A ladder has an h before it and after it, so one wire has two, and layers of h alone do not.
    if counts["h"] > len({each.wires for each in instructions if each.name == "h"}):
        unwrapped = unwrap(instructions)
        if len(unwrapped) < len(instructions) and (merged := _merge(unwrapped)) is not None:
            return merged
    if counts["pauli_rot"] + counts["rxx"] + counts["ryy"] < 2:
        return instructions
    return _merge(instructions) or instructions
