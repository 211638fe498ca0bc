"""Moves and inverts instructions, and checks where they may stand."""

from __future__ import annotations

from collections.abc import Sequence

from qtorch.circuit.blueprint import Clause, Instruction, Key, rekeyed
from qtorch.circuit.channels import COLLAPSES, NOISE
from qtorch.circuit.gates import SELF_INVERSE

_IRREVERSIBLE = NOISE | COLLAPSES | {"prepare", "postselect"}


def moved(instruction: Instruction, wires: Sequence[int], first_tensor: int) -> Instruction:
    """Send wire i to wires[i], and live tensor k to first_tensor + k."""

    def renumbered(key: Key) -> Key:
        return key + first_tensor if isinstance(key, int) else key

    angles, tensor = instruction.angles, instruction.tensor
    if first_tensor:
        angles = tuple(rekeyed(angle, renumbered) for angle in angles)
    return instruction._replace(
        angles=angles,
        wires=tuple(wires[wire] for wire in instruction.wires),
        tensor=tensor + first_tensor if isinstance(tensor, int) else tensor,
        controls=tuple((wires[wire], bit) for wire, bit in instruction.controls),
    )


def inverted(instruction: Instruction) -> Instruction:
    if instruction.name in SELF_INVERSE:
        return instruction
    if len(instruction.angles) == 1:  # exp(-i angle G)
        ((offset, terms),) = instruction.angles
        opposite = 0.0 - offset, tuple((key, entry, -weight) for key, entry, weight in terms)
        return instruction._replace(angles=(opposite,))
    return instruction._replace(inverse=not instruction.inverse)


def changes_condition(instruction: Instruction, condition: Sequence[Clause]) -> bool:
    """Whether this is a measurement into a bit that the condition reads."""
    return instruction.name == "measure" and any(
        register == instruction.register and index in (None, instruction.bit)
        for register, index, _, _ in condition
    )


def require_unitary(instructions: Sequence[Instruction], owner: str) -> None:
    found = [i.name for i in instructions if i.name in _IRREVERSIBLE]
    found += ["when"] * any(i.condition for i in instructions)
    if found:
        raise ValueError(f"{owner}: needs a circuit of gates alone; this one has {found[0]}")


def require_unused(instructions: Sequence[Instruction], wires: Sequence[int], owner: str) -> None:
    prepared = set(wires)
    for each in instructions:
        if used := prepared.intersection([*each.wires, *dict(each.controls)]):
            raise ValueError(
                f"{owner}: wire {min(used)} is in use, by {each.name}; prepare must come once, "
                "before any gate on its wires"
            )
