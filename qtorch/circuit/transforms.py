"""Circuit transformations on single instructions: relabelling, inversion, control, inlining.

These are pure functions of the records in `spec.py`. They implement `Circuit.append`, `inverse`,
`control` and `decompose`, together with the checks of where those are allowed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from qtorch.circuit.channels import MEASURE_OR_RESET, NOISE, OPEN_SYSTEM, name_as_written
from qtorch.circuit.conditions import reads
from qtorch.circuit.spec import Clause, Composite, Instruction, Key, Recorded, rekeyed
from qtorch.devices.ir.gates import SELF_INVERSE

T = TypeVar("T", Instruction, Composite, Recorded)

IRREVERSIBLE = NOISE | OPEN_SYSTEM | MEASURE_OR_RESET | {"prepare", "postselect"}
"""The instructions that are not unitary, and so cannot be inverted or controlled."""

IDLE = "delay", "snapshot"
"""The instructions that leave the state as it is."""


def moved(instruction: T, wires: Sequence[int], first_tensor: int) -> T:
    """Map wire i to wires[i], and captured tensor k to first_tensor + k."""

    def renumbered(key: Key) -> Key:
        return key + first_tensor if isinstance(key, int) else key

    fields: dict[str, Any] = {}
    if first_tensor:
        fields["angles"] = tuple(rekeyed(angle, renumbered) for angle in instruction.angles)
        if isinstance(instruction, Composite):
            places = range(len(instruction.wires))
            fields["body"] = tuple(moved(part, places, first_tensor) for part in instruction.body)
        elif isinstance(instruction.tensor, int):
            fields["tensor"] = instruction.tensor + first_tensor
    return instruction._replace(
        wires=tuple([wires[wire] for wire in instruction.wires]),
        controls=tuple([(wires[wire], bit) for wire, bit in instruction.controls]),
        **fields,
    )


def is_snapshot(instruction: Recorded) -> bool:
    return instruction.name == "snapshot" and isinstance(instruction, Instruction)


def is_delay(instruction: Recorded) -> bool:
    return instruction.name == "delay" and isinstance(instruction, Instruction)


def is_global_phase(instruction: Recorded) -> bool:
    """Return whether this is a rotation about the identity. It may still have controls."""
    return (
        isinstance(instruction, Instruction)
        and instruction.name == "pauli_rot"
        and not instruction.word.strip("I")
    )


def inverted(instruction: T) -> T:
    """Return the inverse of a unitary instruction."""
    if isinstance(instruction, Instruction):
        if instruction.name in SELF_INVERSE or instruction.name in IDLE:
            return instruction
        if len(instruction.angles) == 1:  # exp(-i angle G) is inverted by negating the angle
            ((offset, terms),) = instruction.angles
            opposite = 0.0 - offset, tuple((key, entry, -weight) for key, entry, weight in terms)
            return instruction._replace(angles=(opposite,))
    return instruction._replace(inverse=not instruction.inverse)


def controlled(instruction: T, controls: tuple[tuple[int, int], ...]) -> T:
    """Add (wire, bit) controls. A delay or a snapshot gets none, since it happens in any case."""
    if not controls or is_delay(instruction) or is_snapshot(instruction):
        return instruction
    return instruction._replace(controls=controls + instruction.controls)


def expanded(recorded: Iterable[Recorded]) -> Iterator[Instruction]:
    """Yield the instructions, with each Composite replaced by its definition."""
    for each in recorded:
        if isinstance(each, Instruction):
            yield each
            continue
        for part in map(inverted, reversed(each.body)) if each.inverse else each.body:
            part = controlled(moved(part, each.wires, 0), each.controls)
            yield part._replace(condition=each.condition) if each.condition else part


def simulated(recorded: list[Recorded]) -> list[Instruction]:
    """Return the instructions with Composites expanded, and without resets of inactive wires.

    An inactive wire still holds |0>, so dropping its reset lets the circuit keep a statevector.
    """
    if Composite not in map(type, recorded) and "reset" not in map(itemgetter(0), recorded):
        return recorded  # type: ignore[return-value]
    kept, used = [], set[int]()
    for each in expanded(recorded):
        if each.name == "reset" and each.wires[0] not in used:
            continue
        if not (each.name == "delay" or is_global_phase(each)):
            used.update(each.wires)
        kept.append(each)
    return kept


def changes_condition(instruction: Recorded, condition: Sequence[Clause]) -> bool:
    """Return whether this is a measurement into a bit that the condition reads."""
    if instruction.name != "measure" or isinstance(instruction, Composite):
        return False
    return reads(condition, instruction.register, instruction.bit)


def require_unitary(recorded: Sequence[Recorded], owner: str) -> None:
    found = [i.name for i in expanded(recorded) if i.name in IRREVERSIBLE]
    found += ["when"] * any(i.condition for i in recorded)
    if found:
        name = name_as_written(found[0])
        raise ValueError(f"{owner}: needs a circuit of gates alone; this one has {name}")


def require_unused(instructions: Sequence[Recorded], wires: Sequence[int], owner: str) -> None:
    """Raise if an instruction already touches any of the wires that are to be prepared."""
    prepared = set(wires)
    for each in instructions:
        if used := prepared.intersection([*each.wires, *dict(each.controls)]):
            raise ValueError(
                f"{owner}: wire {min(used)} is in use, by {each.name}; prepare must come once, "
                "before any gate on its wires"
            )
