"""Instructions as pickles hold them, and the check that a circuit from a file is whole."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

from qtorch.circuit.blueprint import Affine, Blueprint, Instruction
from qtorch.circuit.channels import CHANNELS
from qtorch.circuit.checks import as_kraus, as_matrix, as_number, as_wires
from qtorch.circuit.formula import FUNCTIONS
from qtorch.circuit.gates import GATES
from qtorch.circuit.limits import check_constants
from qtorch.circuit.storage import require
from qtorch.circuit.transforms import require_unused

_COUNTS: dict[str, tuple[int | None, int | None]] = {
    **{name: (len(gate.angles), len(gate.wires)) for name, gate in GATES.items()},
    **dict.fromkeys(CHANNELS, (1, 1)),
    **dict.fromkeys(("unitary", "kraus", "prepare"), (0, None)),
    **dict.fromkeys(("measure", "reset", "postselect"), (0, 1)),
    **dict.fromkeys(("evolve", "special_unitary"), (None, None)),
    **dict.fromkeys(("pauli_rot", "fermionic_excitation"), (1, None)),
    "depolarizing": (1, None),
    "thermal_relaxation": (3, 1),
    "readout_error": (None, None),
}
"""Each instruction's numbers of angles and of wires, where those are fixed."""

_DETAILS = {
    "pauli_rot": ("word",),
    "fermionic_excitation": ("word", "bit"),
    "evolve": ("words",),
    "special_unitary": ("tensor",),
    "postselect": ("bit",),
    "measure": ("register", "bit"),
    "prepare": ("tensor", "entries", "normalize"),
}
"""The further fields that an instruction has. One alone is stored as it is, and not in a tuple."""


def write_instruction(each: Instruction) -> tuple[Any, ...]:
    detail: Any = each.constant or each.tensor
    if each.name in _DETAILS:
        detail = operator.attrgetter(*_DETAILS[each.name])(each)
    elif isinstance(each.tensor, str):
        detail = each.tensor, each.entries
    return *each[:3], detail, *each[3:6]


def read_instruction(name: str, angles: Any, wires: Any, detail: Any, *rest: Any) -> Instruction:
    fields = _DETAILS.get(name, ())
    if name in ("unitary", "kraus"):
        fields = ("constant",) if isinstance(detail, bytes) else ("tensor",)
        fields += ("entries",) if isinstance(detail, tuple) else ()
    values = (detail,)[: len(fields)] if len(fields) < 2 else detail
    return Instruction(name, angles, wires, *rest)._replace(
        **dict(zip(fields, values, strict=True))
    )


def _check_array(each: Instruction, shape: tuple[int, ...]) -> None:
    size, is_parameter = 1 << len(each.wires), isinstance(each.tensor, str)
    if each.entries:
        require(is_parameter and all(type(entry) is int for entry in each.entries), each)
        require(min(each.entries) >= 0 and max(each.entries) < math.prod(shape), each)
        count = len(each.entries)
        shape = (size, size) if each.name == "unitary" and count == size**2 else (count,)
    if each.name == "prepare":
        require(len(shape) == 1 and 0 < shape[0] <= size, each)
    elif each.name == "special_unitary":
        require(shape == (size**2 - 1,) and not (is_parameter or each.angles), each)
    elif each.name == "kraus":
        require(shape[1:] == (size, size) and not is_parameter, each)
    else:
        require(shape == (size, size), each)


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
    for index, each in enumerate(blueprint.instructions):
        n_angles, n_wires = _COUNTS[each.name]
        require(n_angles in (None, len(each.angles)) and n_wires in (None, len(each.wires)), each)
        if each.name == "readout_error":
            require(len(each.angles) in (2, 4) and not (each.controls or each.condition), each)
        if each.wires or each.name != "readout_error":
            as_wires(each.wires, each.name)
            as_wires([*each.wires, *[w for w, _ in each.controls]], each.name, blueprint.n_wires)
        require(all(bit in (0, 1) for _, bit in each.controls), each)
        for angle in each.angles:
            check_angle(angle, shapes)
        check_constants(each.name, each.angles)
        for register, bit, value, _ in each.condition:
            require((bit or 0) in range(registers[register]), each)
            require(value >= 0 and not value >> (registers[register] if bit is None else 1), each)
        if each.name in ("prepare", "postselect"):
            require(each.bit in (0, 1) and not (each.controls or each.condition), each)
        if each.name == "prepare":
            require(each.tensor is not None, each)
            require_unused(blueprint.instructions[:index], each.wires, "prepare")
        if each.name == "measure":
            require(each.bit in range(registers[each.register]), each)
        elif each.name == "pauli_rot":
            require(len(each.word) == len(each.wires) and set(each.word) <= set("IXYZ"), each)
        elif each.name == "fermionic_excitation":
            require(each.word.rstrip("Z") in ("-+", "--++") and each.bit in (0, 1), each)
            require(len(each.word) == len(each.wires), each)
        elif each.tensor is not None:
            _check_array(each, shapes[each.tensor])
        elif each.name == "special_unitary":
            require(len(each.angles) == 4 ** len(each.wires) - 1, each)
        elif each.name == "evolve":
            require(len(each.words) == len(each.angles) > 0, each)
            for word in each.words:
                places = [place for place, letter in word if letter in ("X", "Y", "Z")]
                require(len(places) == len(word) and places == sorted(set(places)), word)
                require(all(place in range(len(each.wires)) for place in places), word)
        elif each.name == "kraus":
            as_kraus(each.matrices, len(each.wires))
        elif each.name == "unitary":
            (matrix,) = each.matrices
            as_matrix(matrix, len(each.wires), "unitary", "unitary")
