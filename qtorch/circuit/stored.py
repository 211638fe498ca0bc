"""Instructions as pickles hold them, and the check that a circuit from a file is whole."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from qtorch.circuit.blueprint import Affine, Blueprint, Instruction
from qtorch.circuit.channels import CHANNELS, NOISE, check_probability
from qtorch.circuit.checks import as_kraus, as_matrix, as_number, as_wires
from qtorch.circuit.formula import FUNCTIONS
from qtorch.circuit.gates import GATES
from qtorch.circuit.storage import require

_COUNTS: dict[str, tuple[int, int | None]] = {
    **{name: (len(gate.angles), len(gate.wires)) for name, gate in GATES.items()},
    **dict.fromkeys(CHANNELS, (1, 1)),
    **dict.fromkeys(("unitary", "kraus"), (0, None)),
    **dict.fromkeys(("measure", "reset"), (0, 1)),
    "pauli_rot": (1, None),
    "readout_error": (2, 0),
}
"""Each instruction's number of angles, and of wires if that is fixed."""


def write_instruction(each: Instruction) -> tuple[Any, ...]:
    detail: Any = each.word or each.constant or each.tensor
    return *each[:3], (each.register, each.bit) if each.register else detail, *each[3:6]


def read_instruction(name: str, angles: Any, wires: Any, detail: Any, *rest: Any) -> Instruction:
    each = Instruction(name, angles, wires, *rest)
    if name in ("unitary", "kraus"):
        return each._replace(**{"constant" if isinstance(detail, bytes) else "tensor": detail})
    if name == "measure":
        return each._replace(register=detail[0], bit=detail[1])
    return each._replace(word=detail) if name == "pauli_rot" else each


def check_angle(angle: Affine, shapes: Mapping[Any, tuple[int, ...]]) -> None:
    """Raise unless the angle is made of numbers, known functions and entries of these shapes."""
    for number in (angle[0], *[weight for _, _, weight in angle[1]]):
        require(as_number(number, "an angle") is not None, angle)
    for key, entry, _ in angle[1]:
        if isinstance(key, tuple):
            require(key[0] in FUNCTIONS and entry == 0, angle)
            _, operands, settings = FUNCTIONS[key[0]]
            require(len(key) == 1 + len(operands) + len(settings), angle)
            require(not any(terms for _, terms in key[1 + len(operands) :]), angle)
            for argument in key[1:]:
                check_angle(argument, shapes)
        else:
            size = math.prod(shapes[key]) if isinstance(key, str) else int(shapes[key] == ())
            require(type(entry) is int and 0 <= entry < size, angle)


def check(blueprint: Blueprint) -> None:
    """Raise unless everything that the instructions refer to is there."""
    hash(blueprint)
    shapes: dict[Any, tuple[int, ...]] = dict((*blueprint.parameters, *blueprint.tensor_shapes))
    registers = dict(blueprint.registers)
    require(blueprint.weak <= shapes.keys(), blueprint.weak)
    if blueprint.start is not None:
        (size,) = shapes[blueprint.start.key]
        require((size - 1).bit_length() <= blueprint.n_wires, blueprint.start)
    for each in blueprint.instructions:
        (n_angles, n_wires), size = _COUNTS[each.name], 1 << len(each.wires)
        require(len(each.angles) == n_angles and n_wires in (None, len(each.wires)), each)
        if n_wires != 0:
            as_wires(each.wires, each.name)
            as_wires([*each.wires, *[w for w, _ in each.controls]], each.name, blueprint.n_wires)
        require(all(bit in (0, 1) for _, bit in each.controls), each)
        for angle in each.angles:
            check_angle(angle, shapes)
            if each.name in NOISE and not angle[1]:
                check_probability(angle[0], each.name)
        for register, index, value, _ in each.condition:
            require((index or 0) in range(registers[register]), each)
            require(value >= 0 and not value >> (registers[register] if index is None else 1), each)
        if each.name == "measure":
            require(each.bit in range(registers[each.register]), each)
        elif each.name == "pauli_rot":
            require(len(each.word) == len(each.wires) and set(each.word) <= set("IXYZ"), each)
        elif each.tensor is not None:
            require(shapes[each.tensor][each.name == "kraus" :] == (size, size), each)
        elif each.name == "kraus":
            as_kraus(each.matrices, len(each.wires))
        elif each.name == "unitary":
            (matrix,) = each.matrices
            as_matrix(matrix, len(each.wires), "unitary", "unitary")
