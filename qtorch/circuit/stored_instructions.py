"""Serialisation of instructions for pickles, and validation of a circuit that was loaded.

An instruction is stored as the plain tuple

    (name, angles, wires, detail, controls, inverse, condition, label),

where `detail` holds the fields that only some instructions have. The simulators' kernels trust a
circuit's indices and shapes, so `check` applies the builder's rules again to what a file holds.
`storage.py` has the versions, and docs/storage.md the format.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from qtorch.circuit.channels import CHANNELS
from qtorch.circuit.checks import as_kraus, as_label, as_matrix, as_number, as_wires
from qtorch.circuit.formula import FUNCTIONS
from qtorch.circuit.limits import check_constants
from qtorch.circuit.spec import (
    PREPARATIONS,
    SQUARE,
    UNITARIES,
    WIDEST_TRAINED_JUMP,
    Affine,
    CircuitSpec,
    Composite,
    Instruction,
    Recorded,
)
from qtorch.circuit.storage import require
from qtorch.circuit.transforms import IRREVERSIBLE, expanded, is_global_phase, require_unused
from qtorch.devices.ir.gates import GATES

_COUNTS: dict[str, tuple[int | None, int | None]] = {
    **{name: (len(gate.angles), len(gate.wires)) for name, gate in GATES.items()},
    **dict.fromkeys(CHANNELS, (1, 1)),
    **dict.fromkeys((*UNITARIES, "kraus", "jump", *PREPARATIONS), (0, None)),
    **dict.fromkeys(("measure", "reset", "postselect"), (0, 1)),
    **dict.fromkeys(("evolve", "lindblad", "special_unitary"), (None, None)),
    **dict.fromkeys(("pauli_rot", "fermionic_excitation"), (1, None)),
    "depolarizing": (1, None),
    "thermal_relaxation": (3, 1),
    "delay": (1, 1),
    "snapshot": (0, 0),
    "readout_error": (None, None),
}
"""Each instruction's (number of angles, number of wires). None means that it varies."""

_DETAILS = {
    "pauli_rot": ("word",),
    "delay": ("word",),
    "fermionic_excitation": ("word", "bit"),
    "orbital_rotation": ("modes", "constant", "tensor", "entries"),
    "evolve": ("words",),
    "lindblad": ("words", "jumps"),
    "snapshot": ("word",),
    "jump": ("tensor", "entries"),
    "special_unitary": ("tensor",),
    "postselect": ("bit",),
    "measure": ("register", "bit"),
    **dict.fromkeys(PREPARATIONS, ("tensor", "entries", "normalize")),
}
"""The fields in each instruction's `detail`. A single field is stored bare, not in a tuple."""


def write_instruction(each: Recorded) -> tuple[Any, ...]:
    modifiers = each.controls, each.inverse, each.condition, each.label
    if isinstance(each, Composite):
        body = tuple(map(write_instruction, each.body))
        return "composite", each.angles, each.wires, (each.name, body, each.is_standard), *modifiers
    detail: Any = each.constant or each.tensor
    if each.name in _DETAILS:
        detail = operator.attrgetter(*_DETAILS[each.name])(each)
    elif isinstance(each.tensor, str):
        detail = each.tensor, each.entries
    return each.name, each.angles, each.wires, detail, *modifiers


def read_instruction(name: str, angles: Any, wires: Any, detail: Any, *modifiers: Any) -> Recorded:
    controls, inverse, condition, label = modifiers
    require(isinstance(label, str), label)
    if name == "composite":
        name, stored, is_standard = detail
        require(isinstance(name, str) and all(part[0] != "composite" for part in stored), name)
        body: Any = tuple(read_instruction(*part) for part in stored)
        return Composite(
            name, angles, wires, controls, inverse, condition, label, body, is_standard
        )
    fields = _DETAILS.get(name, ())
    if name in ("unitary", "kraus"):
        fields = ("constant",) if isinstance(detail, bytes) else ("tensor",)
        fields += ("entries",) if isinstance(detail, tuple) else ()
    values = (detail,)[: len(fields)] if len(fields) < 2 else detail
    return Instruction(name, angles, wires, controls, inverse, condition, label=label)._replace(
        **dict(zip(fields, values, strict=True))
    )


def _check_array(each: Instruction, shape: tuple[int, ...]) -> None:
    """Raise unless a Parameter or tensor with this shape per sample fits the instruction."""
    size, is_parameter = each.dimension, isinstance(each.tensor, str)
    if each.entries:
        require(is_parameter and all(type(entry) is int for entry in each.entries), each)
        require(min(each.entries) >= 0 and max(each.entries) < math.prod(shape), each)
        count = len(each.entries)
        shape = (size, size) if each.name in SQUARE and count == size**2 else (count,)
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


def _check_wires(each: Recorded, n_wires: int) -> None:
    as_wires(each.wires, each.name, n_wires)
    # OpenQASM's gphase is recorded on wire 0, which may also be one of its controls.
    if each.controls:
        own = () if is_global_phase(each) else each.wires
        as_wires([*own, *[wire for wire, _ in each.controls]], each.name, n_wires)


def _check_composite(each: Composite) -> None:
    for part in each.body:
        _check_wires(part, len(each.wires))
        require(
            part.name not in ("measure", "readout_error", "snapshot") and not part.condition, part
        )
        require(part.name not in IRREVERSIBLE or not (each.controls or each.inverse), each)
        require(not isinstance(part.tensor, str), part)


def check(spec: CircuitSpec, recorded: Sequence[Recorded]) -> None:
    """Raise unless every instruction is well formed, and all that it refers to exists."""
    hash((spec, *recorded))  # raises if a list stands in for a tuple
    shapes: dict[Any, tuple[int, ...]] = dict((*spec.parameters, *spec.tensor_shapes))
    registers = dict(spec.registers)
    require(spec.weak <= shapes.keys(), spec.weak)
    parts = [*expanded(recorded)]
    composites = [each for each in recorded if isinstance(each, Composite)]
    for index, each in enumerate[Recorded]([*parts, *composites]):
        if each.wires or each.name not in ("readout_error", "snapshot"):
            _check_wires(each, spec.n_wires)
        require(all(bit in (0, 1) for _, bit in each.controls), each)
        for place, angle in enumerate(each.angles):
            if (each.name, place < 2, angle) != ("thermal_relaxation", True, (math.inf, ())):
                check_angle(angle, shapes)
        for register, bit, value, _ in each.condition:
            require((bit or 0) in range(registers[register]), each)
            require(value >= 0 and not value >> (registers[register] if bit is None else 1), each)
        if isinstance(each, Composite):
            _check_composite(each)
            continue
        n_angles, n_wires = _COUNTS[each.name]
        require(n_angles in (None, len(each.angles)) and n_wires in (None, len(each.wires)), each)
        check_constants(each.name, each.angles, len(each.jumps))
        if each.name == "readout_error":
            require(len(each.angles) in (2, 4) and not (each.controls or each.condition), each)
        if each.name in (*PREPARATIONS, "postselect", "snapshot"):
            require(each.bit in (0, 1) and not (each.controls or each.condition), each)
        if each.name in PREPARATIONS:
            require(each.tensor is not None, each)
            require_unused(parts[:index], each.wires, each.name)
        if each.name == "jump":
            require(each.tensor is not None and len(each.wires) <= WIDEST_TRAINED_JUMP, each)
        if each.name == "orbital_rotation":
            as_wires(each.modes, each.name, len(each.wires))
            require(bool(each.constant) == (each.tensor is None), each)
        if each.name == "measure":
            require(each.bit in range(registers[each.register]), each)
        elif each.name == "delay":
            require(each.word in ("s", "dt", "") and not each.controls, each)
        elif each.name == "pauli_rot":
            require(len(each.word) == len(each.wires) and set(each.word) <= set("IXYZ"), each)
        elif each.name == "fermionic_excitation":
            require(each.word.rstrip("Z") in ("-+", "--++") and each.bit in (0, 1), each)
            require(len(each.word) == len(each.wires), each)
        elif each.tensor is not None:
            _check_array(each, shapes[each.tensor])
        elif each.name == "special_unitary":
            require(len(each.angles) == 4 ** len(each.wires) - 1, each)
        elif each.name == "snapshot":
            as_label(each.word, each.name)
        elif each.name in ("evolve", "lindblad"):
            count = len(each.words) + sum(2 + 2 * len(words) for words in each.jumps)
            require(count + bool(each.jumps) == len(each.angles) and bool(each.words), each)
            if each.name == "lindblad":
                given = parts[max(index - each.jumps.count(()), 0) : index]
                require(bool(each.jumps) and not (each.controls or each.inverse), each)
                fits = [i.name == "jump" and {*i.wires} <= {*each.wires} for i in given]
                require(fits == [True] * each.jumps.count(()), each)
            for word in chain(each.words, *each.jumps):
                places = [place for place, letter in word if letter in ("X", "Y", "Z")]
                require(len(places) == len(word) and places == sorted(set(places)), word)
                require(all(place in range(len(each.wires)) for place in places), word)
        elif each.name == "kraus":
            as_kraus(each.matrices, len(each.wires))
        elif each.name in UNITARIES:
            (matrix,) = each.matrices
            as_matrix(matrix, len(each.wires), each.name, "unitary", each.dimension)
