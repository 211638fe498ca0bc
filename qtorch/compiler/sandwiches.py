"""Finds Pauli rotations that are written as rotations between Clifford gates and their inverses.

That is how decompositions write an excitation: changes of basis and a CNOT ladder around an rz.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from qtorch.circuit.blueprint import Instruction, scaled

_WORDS = {f"r{word.lower()}": word for word in ("X", "Y", "Z", "XX", "YY", "ZZ")}

_Turns = tuple[tuple[int, str], ...]
"""A Clifford gate, but for its phase, as rotations by sign * pi / 2 about (sign, word) pairs."""

_SELF_INVERSE: dict[str, _Turns] = {
    "h": ((1, "Z"), (1, "X"), (1, "Z")),
    **{f"c{p.lower()}": ((1, "ZI"), (1, f"I{p}"), (-1, f"Z{p}")) for p in "XYZ"},
}
_ONE_TURN = {"s": (1, "Z"), "sdg": (-1, "Z"), "sx": (1, "X"), "sxdg": (-1, "X")}

_THICKEST = 8


def word_of(instruction: Instruction) -> str | None:
    """Return a Pauli rotation's letters, and None for any other instruction."""
    return instruction.word if instruction.name == "pauli_rot" else _WORDS.get(instruction.name)


def _as_turns(instruction: Instruction) -> _Turns | None:
    name, angles = instruction.name, instruction.angles
    if instruction.controls or instruction.condition or instruction.inverse:
        return None
    if name in _ONE_TURN:
        return (_ONE_TURN[name],)
    if name in _WORDS and not angles[0][1] and abs(angles[0][0]) == math.pi / 2:
        return ((1 if angles[0][0] > 0 else -1, _WORDS[name]),)
    return _SELF_INVERSE.get(name)


def _conjugated(rotation: Instruction, turns: _Turns, wires: Sequence[int]) -> Instruction:
    """A quarter turn about Q takes a word P that anticommutes with it to -i Q P."""
    letters = dict.fromkeys(wires, "I") | dict(
        zip(rotation.wires, word_of(rotation) or "", strict=True)
    )
    sign = 1
    for direction, word in turns:
        pairs = [(wire, q, letters[wire]) for wire, q in zip(wires, word, strict=True) if q != "I"]
        clashes = [q + p in "XYZX" for _, q, p in pairs if p not in ("I", q)]
        if len(clashes) % 2:  # of at most two wires, so that there is one
            sign *= direction if clashes[0] else -direction
            for wire, q, p in pairs:
                letters[wire] = "IXYZ"["IXYZ".index(q) ^ "IXYZ".index(p)]
    angle = scaled(rotation.angles[0], sign)
    return Instruction("pauli_rot", (angle,), (*letters,), word="".join(letters.values()))


def unwrap(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Return an equal list, in which each gate has cancelled an inverse across rotations."""
    result: list[Instruction | None] = []
    stacks: dict[int, list[int]] = defaultdict(list)
    rotations: dict[int, Instruction] = {}
    cliffords: dict[int, tuple[_Turns, tuple[int, ...], bool]] = {}
    for each in instructions:
        wires, position = each.wires, len(result)
        if (turns := _as_turns(each)) is not None:
            inverse = turns if len(turns) > 1 else ((-turns[0][0], turns[0][1]),)
            is_phased = each.name in _ONE_TURN  # sx is rx(pi / 2) with another global phase
            tops = [reversed(stacks[wire][-_THICKEST:]) for wire in wires]
            first, *others = [next((i for i in top if i not in rotations), -1) for top in tops]
            if cliffords.get(first) == (inverse, wires, is_phased) and all(
                i == first for i in others
            ):
                inside = sorted({i for w in wires for i in stacks[w][-_THICKEST:] if i > first})
                for index in inside:
                    result[index] = rotations[index] = _conjugated(rotations[index], turns, wires)
                for wire in wires:
                    while stacks[wire].pop() != first:
                        pass
                    stacks[wire] += inside
                result[first] = None
                continue
            cliffords[position] = turns, wires, is_phased
        elif word_of(each) and not (each.controls or each.condition):
            rotations[position] = each
        result.append(each)
        for wire in (*wires, *dict(each.controls)):
            stacks[wire].append(position)
    return [each for each in result if each is not None]
