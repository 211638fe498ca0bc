"""Serialises a Program as JSON text, which the graphs of torch.compile and torch.export carry.

A Program is a circuit's operations and requested outputs (readouts). It and its parts are records,
that is, NamedTuples or dataclasses. A record is stored as {stored name: [its fields in order]}, a
tuple is a list, and a NumPy array is {"array": [dtype, shape, base64 of its bytes]}.
The bytes are little-endian float64 or complex128, in row-major order. On k wires, the arrays are a
ConstantMatrix's unitary (2**k, 2**k), Kraus operators (operators, 2**k, 2**k), and the three parts
of a OneQubitChannel's Pauli transfer matrix (3, 4, 4). docs/storage.md has the format.

Compiled kernels follow a program's indices unchecked, so `loads` checks them all.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.clifford import CLIFFORDS
from qtorch.devices.caches import ByteCache
from qtorch.devices.ir.gates import GATES

FORMAT_VERSION = 3

T = TypeVar("T", bound=type)

RECORDS: dict[str, Any] = {
    "Program": ir.Program,
    "Angle": ir.Angle,
    "Turn": ir.AxisRotation,
    "Block": ir.FusedOneQubitGate,
    "Flip": ir.XGate,
    "Phase": ir.MultiRZ,
    "Dense": ir.ConstantMatrix,
    "Rotation": ir.PauliGadget,
    "InputMatrix": ir.InputMatrix,
    "PauliRotation": ir.PauliRotation,
    "Excitation": ir.Excitation,
    "OrbitalRotation": ir.OrbitalRotation,
    "Clifford": ir.Clifford,
    "NamedGate": ir.NamedGate,
    "Evolution": ir.Evolution,
    "Product": ir.FusedMatrix,
    "Preparation": ir.StatePreparation,
    "Postselection": ir.Postselection,
    "Noise": ir.OneQubitChannel,
    "Depolarizing": ir.Depolarizing,
    "Kraus": ir.Kraus,
    "InputKraus": ir.InputKraus,
    "MixedPreparation": ir.MixedPreparation,
    "Lindblad": ir.Lindblad,
    "Snapshot": ir.Snapshot,
    "Misreading": ir.ReadoutError,
    "Collapse": ir.MeasureOrReset,
    "Conditional": ir.Conditional,
    "Expectations": ir.Expectations,
    "Probabilities": ir.Probabilities,
    "Amplitudes": ir.Amplitudes,
    "Slots": ir.StateBuffer,
    "Density": ir.ReducedDensityMatrix,
    "Samples": ir.Samples,
}
"""Each class by its stored name. Files hold the keys, so a class may be renamed but a key may not.
"""

_NAMES = {record: name for name, record in RECORDS.items()}


class Exported(NamedTuple):
    """What a text holds: a program, and the name of the simulator that it was compiled for."""

    simulator: str
    program: ir.Program
    settings: Mapping[str, Any] | None
    """The settings of a simulator that has any, such as the max_bond of MPS, or None."""


_written = WeakValueDictionary[str, ir.Program]()
"""The live program from which each text was written. That program caches the parsed text."""

_read = ByteCache[Exported](1 << 30, 256)
"""The programs of loaded graphs, which have no other owner while those graphs are in use."""


def record(name: str) -> Callable[[T], T]:
    """Return a decorator that gives a simulator's own operation or readout its stored name.

    The class is a NamedTuple or a dataclass. Its method `check(program)` must raise ValueError
    unless every index that the simulator would follow is in bounds.
    """

    def add(cls: T) -> T:
        if RECORDS.setdefault(name, cls) is not cls:
            raise ValueError(f"the stored name {name!r} already belongs to {RECORDS[name]}")
        _NAMES[cls] = name
        return cls

    return add


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        array = value.astype("<c16" if value.dtype.kind == "c" else "<f8")
        return {"array": [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}
    # The text of a class without a stored name may be hashed, but is never read back.
    name = _NAMES.get(type(value), type(value).__name__)
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if not isinstance(value, tuple):
        return value
    items = [*map(_encode, value)]
    return items if name == "tuple" else {name: items}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    ((name, items),) = value.items()
    if name == "array":
        dtype = {"<c16": "<c16", "<f8": "<f8"}[items[0]]
        return np.frombuffer(base64.b64decode(items[2]), dtype).reshape(items[1])
    return RECORDS[name](*map(_decode, items))


def _from_format_1(encoded: Any) -> ir.Program:
    """Decode format 1, whose seventh Program field was one readout error for all wires, or None."""
    fields = _decode(encoded["Program"])
    program, angles = ir.Program(*fields[:6], *fields[7:]), fields[6]

    def with_readout_error(each: ir.Operation) -> ir.Operation:
        if isinstance(each, ir.Conditional):
            return each._replace(operations=tuple(map(with_readout_error, each.operations)))
        if isinstance(each, ir.MeasureOrReset) and each.bit is not None:
            return each._replace(angles=angles)
        return each

    if angles is None:
        return program
    read = {wire for each in program.readouts for wire in ir.read_wires(each)}
    final = [ir.ReadoutError(wire, angles) for wire in sorted(read) if wire < program.n_wires]
    return dataclasses.replace(
        program, operations=(*map(with_readout_error, program.operations), *final)
    )


def _split_old_name(name: str) -> tuple[str, dict[str, Any] | None]:
    """Before format 3, a simulator's setting was part of its name, as in "MPS(max_bond=8)"."""
    if match := re.fullmatch(r"(MPS|Trajectories)\((max_bond|count)=([0-9]+)\)", name):
        return match[1], {match[2]: int(match[3])}
    if match := re.fullmatch(r"Sharded\((?:group='(.*)')?\)", name):
        return "Sharded", {"group": match[1]}
    return name, None


def require(holds: bool, what: str, value: Any) -> None:
    """Raise ValueError about a part of a loaded program, unless a condition on that part holds."""
    if not holds:
        raise ValueError(f"{what} {str(value)[:80]} does not fit the rest")


def check_wires(wires: tuple[int, ...], count: int) -> None:
    """Raise ValueError unless the wires are distinct integers in range(count)."""
    inside = all(type(wire) is int and 0 <= wire < count for wire in wires)
    require(inside and len(set(wires)) == len(wires), "the tuple of wires", wires)


def check_pauli_string(word: ir.PauliString, n_wires: int) -> None:
    check_wires(tuple(wire for wire, _ in word), n_wires)
    require({letter for _, letter in word} <= set("XYZ"), "the Pauli string", word)


def _check_operation(operation: ir.Operation, program: ir.Program) -> None:
    def expect(holds: bool, what: str = "the") -> None:
        require(holds, what, operation)

    if check := getattr(operation, "check", None):  # a simulator's own operation checks itself
        check(program)
        return
    expect(isinstance(operation, ir.Operation), "the operation")
    is_classical = isinstance(operation, ir.MeasureOrReset | ir.Conditional | ir.Snapshot)
    check_wires(operation.wires, program.n_wires + (program.n_bits if is_classical else 0))
    expect(all(bit in (0, 1) for _, bit in getattr(operation, "controls", ())), "a")
    size = 1 << len(operation.targets)
    if isinstance(operation, ir.Conditional):
        expect(all(wire >= program.n_wires for wire in operation.tested))
        for inner in operation.operations:
            _check_operation(inner, program)
    elif isinstance(operation, ir.MeasureOrReset):
        check_wires((operation.wire,), program.n_wires)
        expect(len(operation.angles) in (0, 2))
    elif isinstance(operation, ir.ReadoutError):
        expect(len(operation.angles) == 2)
    elif isinstance(operation, ir.Depolarizing):
        expect(size > 1, "the empty")
    elif isinstance(operation, ir.FusedOneQubitGate):
        expect(bool(operation.rotations), "the empty")
        for axis, _ in operation.rotations:
            check_pauli_string(((operation.target, axis),), program.n_wires)
    elif isinstance(operation, ir.MultiRZ):
        expect(len(operation.wires) <= ir.WIDEST_MULTI_RZ, "the wide")
    elif isinstance(operation, ir.PauliGadget):
        check_pauli_string(operation.word, program.n_wires)
    elif isinstance(operation, ir.PauliRotation):
        letters = operation.letters
        fits = len(letters) == len(operation.targets) and not letters.strip("IXYZ")
        require(fits, "the", letters)
    elif isinstance(operation, ir.Excitation):
        expect(len(operation.targets) in (2, 4))
    elif isinstance(operation, ir.OrbitalRotation):
        n_modes = len(operation.targets)
        count, rest = divmod(program.input_sizes[operation.source], 2 * n_modes**2 or 1)
        fits = operation.source >= 0 and not rest and operation.place in range(count)
        expect(fits and type(operation.place) is int and len(operation.strings) == n_modes - 1)
    elif isinstance(operation, ir.Clifford | ir.NamedGate):
        gate, counts = GATES[operation.name], (operation.targets, ir.angles_of(operation))
        fits = [*map(len, counts)] == [len(gate.wires), len(gate.angles)]
        expect(fits and (gate.name in CLIFFORDS) == (type(operation) is ir.Clifford))
    elif isinstance(operation, ir.ConstantMatrix):
        expect(size > 1 and operation.matrix.shape == (size, size), "the matrix of")
    elif isinstance(operation, ir.InputMatrix | ir.InputKraus):
        count, rest = divmod(program.input_sizes[operation.source], 2 * size**2)
        fits = operation.source >= 0 and operation.source != program.start and size > 1 and not rest
        expect(fits and getattr(operation, "place", 0) in range(count))
        if isinstance(operation, ir.InputMatrix):
            expect(program.matrix_sizes.get(operation.source, size) == size)
    elif isinstance(operation, ir.Evolution | ir.Lindblad):
        jumps, count = getattr(operation, "jumps", ()), len(operation.words)
        expect(len(operation.angles) == count + sum(1 + 2 * len(words) for words in jumps))
        expect(size > 1 and count > 0 and len(getattr(operation, "scaling", ())) in (0, count + 1))
        for word in chain(operation.words, *jumps):
            check_pauli_string(word, program.n_wires)
            require({wire for wire, _ in word} <= set(operation.targets), "the Pauli string", word)
    elif isinstance(operation, ir.MixedPreparation):
        expect(operation.source >= 0 and program.input_sizes[operation.source] == 2 * size**2 > 2)
    elif isinstance(operation, ir.FusedMatrix):
        expect(size > 1 and bool(operation.factors), "the empty")
        for factor in operation.factors:
            fits = isinstance(factor, ir.Factor) and set(factor.wires) <= set(operation.targets)
            require(fits, "the factor", factor)
            _check_operation(factor, program)
    elif isinstance(operation, ir.StatePreparation):
        fits = operation.source >= 0 and program.input_sizes[operation.source] == 2 * size
        expect(fits and size > 1)
    elif isinstance(operation, ir.Postselection):
        expect(operation.bit in (0, 1))
    elif isinstance(operation, ir.Kraus):
        expect(size > 1 and operation.matrices.shape[1:] == (size, size))
    elif isinstance(operation, ir.OneQubitChannel):
        expect(size == 2 and operation.transfer.shape == (3, 4, 4))


def check_readout(readout: ir.Readout, program: ir.Program) -> None:
    """Raise ValueError unless a readout fits the program."""
    if check := getattr(readout, "check", None):
        check(program)
    elif isinstance(readout, ir.Expectations):
        require(bool(readout.sums) and all(readout.sums), "the empty", readout)
        for weight, word in (term for terms in readout.sums for term in terms):
            require(math.isfinite(weight), "a number in", (weight, word))
            check_pauli_string(word, program.n_wires)
    elif isinstance(readout, ir.Amplitudes):
        require(readout.n_wires == program.n_wires, "the readout", readout)
    else:
        check_wires(ir.read_wires(readout), program.n_wires + program.n_bits)
        require(getattr(readout, "shots", program.shots) == program.shots, "the", readout)


def _check(program: ir.Program) -> None:
    """Raise unless every index that a kernel would follow is in bounds."""
    n_wires, sizes = program.n_wires, program.input_sizes
    counts = (n_wires - 1, program.n_bits, *sizes, (program.shots or 1) - 1)
    require(all(type(count) is int and count >= 0 for count in counts), "a size in", counts)
    if (start := program.start) is not None:
        fits = start in range(len(sizes)) and sizes[start].bit_length() == n_wires + 2
        require(fits and sizes[start] == 2 << n_wires, "the start state", start)
    angles: list[ir.Angle] = []
    for operation in program.operations:
        _check_operation(operation, program)
        angles += ir.angles_of(operation)
    if program.shifts is not None:
        fit = [len(counts) in (0, sizes[index]) for index, counts in enumerate(program.shifts)]
        require(all(fit), "the", sizes)
    numbers = [angle.offset for angle in angles]
    for source, entry, weight in (term for angle in angles for term in angle.terms):
        numbers.append(weight)
        fits = source != start and source in range(len(sizes)) and entry in range(sizes[source])
        require(fits, "the input and entry", (source, entry))
    for readout in program.readouts:
        check_readout(readout, program)
    early = [i for each in program.operations for i in getattr(each, "readouts", ())]
    check_wires(tuple(early), len(program.readouts))
    require(all(type(size) is int for size in program.output_sizes), "a size in", program.readouts)
    require(bool(program.readouts) and all(map(math.isfinite, numbers)), "a number in", numbers)


def dumps(simulator: str, program: ir.Program, settings: Mapping[str, Any] | None = None) -> str:
    """Return the text of a program, with its simulator's name and that simulator's settings."""

    def write() -> str:
        fields = {"version": FORMAT_VERSION, "simulator": simulator, "settings": settings}
        fields["program"] = _encode(program)
        text = json.dumps(fields, separators=(",", ":"), default=operator.index)
        _written.setdefault(text, program)
        return text

    return program.derive((dumps, simulator, repr(settings)), write)


def loads(text: str) -> Exported:
    """Return what a text holds, with a program that is safe to run, or raise ValueError."""
    if (source := _written.get(text)) is not None:
        return source.derive((loads, text), lambda: _parse(text))
    return _read.get(text, lambda: _parse(text))


def _parse(text: str) -> Exported:
    try:
        fields = json.loads(text)
        if (version := fields["version"]) in range(1, FORMAT_VERSION + 1):
            _check(program := (_from_format_1 if version == 1 else _decode)(fields["program"]))
            name = str(fields["simulator"])
            name, settings = _split_old_name(name) if version < 3 else (name, fields["settings"])
            return Exported(name, program, settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"this exported circuit is damaged: {error}") from error
    raise ValueError(
        f"this circuit was exported in format {version}, and this release of qtorch reads "
        f"formats up to {FORMAT_VERSION}; upgrade qtorch to run it"
    )
