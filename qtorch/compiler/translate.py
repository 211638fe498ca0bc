"""Turns a blueprint into a program, instruction by instruction, and finds the program's inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from qtorch.circuit.blueprint import Affine, Blueprint, Instruction, Key, keys_in
from qtorch.circuit.channels import CHANNELS, NOISE
from qtorch.circuit.conditions import as_controls
from qtorch.circuit.gates import GATES, pauli_rot_gate
from qtorch.circuit.limits import Limit, limits_of
from qtorch.compiler import relaxation
from qtorch.compiler.evolutions import split
from qtorch.compiler.lower import lower
from qtorch.compiler.merge import merge_rotations
from qtorch.compiler.modify import control, invert
from qtorch.devices import ir
from qtorch.devices.algebra.paulis import Matrix, Term
from qtorch.devices.ir import Angle

SEED_SIZE = 3


class Source(NamedTuple):
    """How to make one input array from a call's tensors."""

    kind: Literal[
        "parameter", "angles", "formulas", "start", "matrix", "observable", "coefficients"
    ]
    keys: tuple[Key, ...]
    """What it is made of. "parameter" and "observable" have one key, and "coefficients" none."""
    size: int
    readers: tuple[Instruction, ...] = ()
    """Of "start" and "matrix": for each key, an instruction that says how it is read."""


class Translated(NamedTuple):
    """The program's inputs are the sources, unless there are `gate_angles`.

    Then they are the matrices, those, and any prepared amplitudes. A seed may follow.
    """

    program: ir.Program
    sources: tuple[Source, ...]
    gate_angles: tuple[tuple[Angle, ...], ...] | None
    """The inputs that hold single gates' angles, for parameter shift, in terms of the sources."""
    limits: tuple[tuple[Angle, Limit], ...]
    """What depends on the sources, and must stay in a range."""


def angle_sources(
    parameters: Iterable[tuple[str, tuple[int, ...]]],
    used: Collection[Key],
    batched: Container[int] = (),
    shapes: Mapping[int, tuple[int, ...]] = {},
) -> list[Source]:
    """Return a source per Parameter, and those of the live tensors and Formulas that are `used`."""
    sources = [Source("parameter", (name,), math.prod(shape)) for name, shape in parameters]
    # Apart, because matrices that no batched angle enters are built once for the whole batch.
    stacks: dict[tuple[bool, int], list[Key]] = defaultdict(list)
    for key in used:
        if isinstance(key, int):
            stacks[key in batched, math.prod(shapes.get(key, ()))].append(key)
    for (_, size), keys in sorted(stacks.items()):
        sources.append(Source("angles", tuple(keys), size * len(keys)))
    if formulas := tuple(key for key in used if isinstance(key, tuple)):
        sources.append(Source("formulas", formulas, len(formulas)))
    return sources


def _reading(instruction: Instruction) -> tuple[Any, ...]:
    return instruction.tensor, instruction.entries, instruction.inverse


def _read(kind: Literal["start", "matrix"], size: int, readers: Iterable[Instruction]) -> Source:
    listed = tuple(readers)
    return Source(kind, tuple([i.tensor for i in listed if i.tensor is not None]), size, listed)


def _matrix_sources(blueprint: Blueprint) -> Iterator[Source]:
    """Yield a stack for each Parameter's matrices of a size, and for like live tensors."""
    stacks: dict[Any, dict[Any, Instruction]] = defaultdict(dict)
    shapes: dict[Any, tuple[int, ...]] = dict(blueprint.tensor_shapes)
    for each in blueprint.instructions:
        if (key := each.tensor) is not None and each.name == "kraus":
            yield _read("matrix", 2 * math.prod(shapes[key]), [each])
        elif key is not None and each.name == "unitary":
            origin = key if isinstance(key, str) else key in blueprint.batched
            stacks[len(each.wires), each.inverse, origin].setdefault(_reading(each), each)
    for (width, _, _), stack in stacks.items():
        yield _read("matrix", 2 * 4**width * len(stack), stack.values())


def _find_sources(blueprint: Blueprint) -> list[Source]:
    instructions = blueprint.instructions
    used = dict.fromkeys(keys_in(angle for each in instructions for angle in each.angles))
    arrays = {each.tensor for each in instructions}
    parameters = [pair for pair in blueprint.parameters if pair[0] in used or pair[0] not in arrays]
    sources = angle_sources(parameters, used, blueprint.batched, dict(blueprint.tensor_shapes))
    sources += [_read("start", 2 << len(i.wires), [i]) for i in instructions if i.name == "prepare"]
    return [*sources, *_matrix_sources(blueprint)]


def _with_inputs(readout: ir.Readout, sources: list[Source], n_coefficients: int) -> ir.Readout:
    """Return the readout with inputs, added to `sources`, for coefficients and live matrices."""
    if not isinstance(readout, ir.Moments):
        return readout

    def placed(matrix: Matrix) -> Matrix:
        if matrix.live is None:
            return matrix
        sources.append(Source("observable", (matrix.live,), 2 << 2 * len(matrix.wires)))
        return matrix._replace(live=len(sources) - 1)

    def renumbered(term: Term) -> Term:
        return term._replace(matrices=tuple(map(place, term.matrices))) if term.matrices else term

    place = cache(placed)
    observables = tuple(tuple(map(renumbered, terms)) for terms in readout.observables)
    if not any(term.coefficients for terms in observables for term in terms):
        return ir.Moments(observables, readout.count)
    sources.append(Source("coefficients", (), n_coefficients))
    return ir.Moments(observables, readout.count, len(sources) - 1)


def places_in(sources: Sequence[Source]) -> dict[Key, tuple[int, int]]:
    """Return the input that holds each key, and where in it the key's numbers begin."""
    return {
        key: (index, offset * source.size // len(source.keys))
        for index, source in enumerate(sources)
        if not source.readers
        for offset, key in enumerate(source.keys)
    }


def to_angle(affine: Affine, places: Mapping[Key, tuple[int, int]]) -> Angle:
    terms = [(places[key][0], places[key][1] + entry, weight) for key, entry, weight in affine[1]]
    return Angle(affine[0], tuple(terms))


def lower_gate(instruction: Instruction, angles: Sequence[Angle]) -> list[ir.Unitary]:
    """Return the operations of a gate without a `tensor`. An evolve must be one from `split`."""
    name, wires = instruction.name, instruction.wires
    gates: list[ir.Unitary]
    if name == "evolve":
        words = (tuple(sorted((wires[i], p) for i, p in word)) for word in instruction.words)
        gates = [ir.Evolution(wires, tuple(words), tuple(angles))]
    elif name == "unitary":
        gates = [ir.Dense(wires, instruction.matrices[0])]
    else:
        record = pauli_rot_gate(instruction.word) if name == "pauli_rot" else GATES[name]
        gates = list(lower(record, angles, wires))
    if instruction.inverse:
        gates = list(invert(gates))
    return list(control(gates, instruction.controls)) if instruction.controls else gates


class _Translation:
    def __init__(self, blueprint: Blueprint, shift: bool) -> None:
        self._shift, self._registers = shift, blueprint.register_wires()
        self.sources = _find_sources(blueprint)
        self._places = places_in(self.sources)
        stacks = [pair for pair in enumerate(self.sources) if pair[1].kind == "matrix"]
        self.stack_sizes = [source.size for _, source in stacks]
        self._matrices = {
            _reading(each): (rank if shift else index, place)
            for rank, (index, source) in enumerate(stacks)
            for place, each in enumerate(source.readers)
        }
        self.exposed: dict[object, tuple[int, list[Angle], list[int]]] = {}
        """Grouped by what they depend on, so that no shift is spent where no gradient is needed."""
        self.limits: dict[tuple[Angle, Limit], None] = {}
        self.operations: list[ir.Operation] = []
        self._misread: dict[int | None, tuple[Affine, ...]] = {
            wire: each.angles
            for each in blueprint.instructions
            if each.name == "readout_error"
            for wire in each.wires or [None]
        }
        for instruction in blueprint.instructions:
            for affine, limit in limits_of(instruction.name, instruction.angles):
                if affine[1]:
                    self.limits[to_angle(affine, self._places), limit] = None
            operations = self._lower(instruction)
            if instruction.condition:
                cases = as_controls(instruction.condition, self._registers)
                self._add_conditional(cases, operations)
            else:
                self.operations += operations

    def misread(self, wire: int, pair: slice) -> tuple[Angle, ...]:
        affines = self._misread.get(wire, self._misread.get(None, ()))
        return tuple([self._resolve(affine, 0) for affine in affines[pair]])

    def _resolve(self, affine: Affine, frequencies: int) -> Angle:
        angle = to_angle(affine, self._places)
        terms = angle.terms
        if not (self._shift and terms):
            return angle
        group = frozenset(source for source, _, _ in terms), frequencies == 0
        new = len(self.stack_sizes) + len(self.exposed)
        index, angles, counts = self.exposed.setdefault(group, (new, [], []))
        # A large offset stays in the program, where float32 does not round it.
        offset = angle.offset if abs(angle.offset) > 4 * math.pi else 0.0
        angles.append(Angle(angle.offset - offset, terms))
        counts.append(frequencies)
        return Angle(offset, ((index, len(angles) - 1, 1.0),))

    def _lower(self, instruction: Instruction) -> Sequence[ir.Operation]:
        name, wires, tensor = instruction.name, instruction.wires, instruction.tensor
        if name in ("prepare", "readout_error", "delay"):
            return []
        if name == "thermal_relaxation":
            strengths = zip(relaxation.PARTS, instruction.angles[3:], strict=True)
            parts = (Instruction(part, (strength,), wires) for part, strength in strengths)
            return [operation for part in parts for operation in self._lower(part)]
        halved = instruction.controls or (name in GATES and GATES[name].half_frequency)
        frequencies = 0 if name in NOISE or name == "evolve" else 2 if halved else 1
        angles = [self._resolve(affine, frequencies) for affine in instruction.angles]
        if name == "postselect":
            return [ir.Postselection(wires[0], instruction.bit)]
        if name == "depolarizing" and len(wires) > 1:
            return [ir.Depolarizing(wires, angles[0])]
        if name in CHANNELS:
            return [ir.Noise((wires[0],), CHANNELS[name].transfer, angles[0])]
        if name == "kraus" and tensor is None:
            return [ir.Kraus(wires, instruction.matrices)]
        if name == "kraus":
            return [ir.InputKraus(wires, self._matrices[_reading(instruction)][0])]
        if tensor is not None:
            source, place = self._matrices[_reading(instruction)]
            return [ir.InputMatrix(wires, source, place, instruction.controls)]
        if name == "measure":
            bit = self._registers[instruction.register][instruction.bit]
            return [ir.Collapse(wires[0], bit, self.misread(wires[0], slice(2)))]
        if name == "reset":
            return [ir.Collapse(wires[0])]
        return lower_gate(instruction, angles)

    def _add_conditional(
        self, cases: tuple[ir.Controls, ...], added: Sequence[ir.Operation]
    ) -> None:
        """A global phase means nothing once the outcome is known."""
        operations = tuple(operation for operation in added if operation.wires)
        last = self.operations[-1] if self.operations else None
        if not (operations and cases):
            return
        if (
            isinstance(last, ir.Conditional)
            and last.cases == cases
            and len(last.operations) < 256  # so that joining takes linear time
            and not any(isinstance(each[0], ir.Collapse) for each in (last.operations, operations))
        ):
            self.operations[-1] = ir.Conditional(cases, last.operations + operations)
        else:
            self.operations.append(ir.Conditional(cases, operations))


def translate(
    blueprint: Blueprint,
    readouts: Sequence[ir.Readout],
    shift: bool,
    shots: int | None = None,
    n_coefficients: int = 0,
    is_random: bool = False,
) -> Translated:
    """Return an unfused program. With `shift`, it is one that parameter shift can differentiate."""
    # A delay matters only if its length is an input, which must be checked and get a gradient.
    acting = (each for each in blueprint.instructions if each.name != "delay" or each.angles[0][1])
    instructions = map(relaxation.with_strengths, acting)
    parts = tuple(merge_rotations([part for each in instructions for part in split(each)]))
    translation = _Translation(blueprint._replace(instructions=parts), shift)
    if any(each.name == "readout_error" for each in parts):
        measured = (each for each in readouts if not isinstance(each, ir.Density | ir.OwnState))
        for wire in sorted({wire for each in measured for wire in ir.read_wires(each)}):
            if wire < blueprint.n_wires and (angles := translation.misread(wire, slice(-2, None))):
                translation.operations.append(ir.Misreading(wire, angles))
    sources, gate_angles, shifts = translation.sources, None, None
    readouts = tuple(_with_inputs(readout, sources, n_coefficients) for readout in readouts)
    sizes = [source.size for source in sources]
    starts = [index for index, source in enumerate(sources) if source.kind == "start"]
    prepared = [sources[index].readers[0] for index in starts]
    if shift:
        groups = translation.exposed.values()
        gate_angles = tuple(tuple(angles) for _, angles, _ in groups)
        shifts = (*[() for _ in translation.stack_sizes], *[tuple(counts) for *_, counts in groups])
        last = [sizes[index] for index in starts]
        sizes = [*translation.stack_sizes, *map(len, gate_angles), *last]
        starts = [len(shifts) + rank for rank in range(len(starts))]
    if shift or is_random:
        sizes.append(SEED_SIZE)
    preparations = [
        ir.Preparation(each.wires, index, each.normalize)
        for index, each in zip(starts, prepared, strict=True)
    ]
    program = ir.Program(
        blueprint.n_wires,
        tuple(sizes),
        (*preparations, *translation.operations),
        readouts,
        n_bits=sum(size for _, size in blueprint.registers),
        shifts=shifts,
        shots=shots,
        is_random=is_random,
    )
    return Translated(program, tuple(sources), gate_angles, tuple(translation.limits))
