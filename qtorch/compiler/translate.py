"""Turns a blueprint into a program, instruction by instruction, and finds the program's inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from qtorch.circuit.blueprint import Affine, Blueprint, Clause, Instruction, Key, keys_in
from qtorch.circuit.channels import CHANNELS, NOISE
from qtorch.circuit.gates import GATES, pauli_rot_gate
from qtorch.compiler.lower import lower
from qtorch.compiler.modify import control, invert
from qtorch.devices import program as ir
from qtorch.devices.program import Angle

SEED_SIZE = 3

MOST_CASES = 1 << 16


class Source(NamedTuple):
    """How to make one input array from a call's tensors."""

    kind: Literal["parameter", "angles", "formulas", "start", "matrix"]
    keys: tuple[Key, ...]
    """One key, but for "angles" and "formulas": those to stack."""
    size: int


class GateAngles(NamedTuple):
    """An input that holds angles of single gates, which parameter shift can move one by one."""

    angles: tuple[Angle, ...]
    """In terms of the sources."""
    half_frequency: tuple[bool | None, ...]
    """None for the strength of noise, which has no shift rule."""


class Compiled(NamedTuple):
    """The program's inputs are the sources, unless there are `gate_angles`.

    Then they are those, the start state if there is one, and a seed for drawing shots.
    """

    program: ir.Program
    sources: tuple[Source, ...]
    gate_angles: tuple[GateAngles, ...] | None
    strengths: Mapping[Angle, str]
    """The probabilities that depend on the sources, and a channel that has each."""


def _find_sources(blueprint: Blueprint) -> list[Source]:
    used = dict.fromkeys(keys_in(angle for each in blueprint.instructions for angle in each.angles))
    start = blueprint.start
    sources = [
        Source("parameter", (name,), math.prod(shape))
        for name, shape in blueprint.parameters
        if name in used or start is None or name != start.key
    ]
    # Apart, because matrices that no batched angle enters are built once for the whole batch.
    live = [key for key in used if isinstance(key, int)]
    for batched in (False, True):
        if keys := tuple(key for key in live if (key in blueprint.batched_angles) == batched):
            sources.append(Source("angles", keys, len(keys)))
    if formulas := tuple(key for key in used if isinstance(key, tuple)):
        sources.append(Source("formulas", formulas, len(formulas)))
    if start is not None:
        sources.append(Source("start", (start.key,), 2 << blueprint.n_wires))
    return sources + [Source("matrix", (key,), size) for key, size in blueprint.matrix_sizes]


def places_in(sources: Sequence[Source]) -> dict[Key, tuple[int, int]]:
    """Return the input that holds each key, and where in it the key's numbers begin."""
    return {
        key: (index, offset)
        for index, source in enumerate(sources)
        if source.kind != "start"
        for offset, key in enumerate(source.keys)
    }


def _cases(condition: Sequence[Clause], registers: Mapping[str, range]) -> tuple[ir.Controls, ...]:
    """A register differs from a value if there is a first bit at which it does."""
    options = []
    for name, index, value, equal in condition:
        wires = registers[name] if index is None else [registers[name][index]]
        match = [(wire, value >> bit & 1) for bit, wire in enumerate(wires)]
        options.append(
            [match] if equal else [[*match[:i], (w, 1 - bit)] for i, (w, bit) in enumerate(match)]
        )
    if math.prod(map(len, options)) > MOST_CASES:
        raise ValueError(f"when: these nested conditions have more than {MOST_CASES} cases")
    merged = ({pair for part in parts for pair in part} for parts in product(*options))
    return tuple(tuple(sorted(case)) for case in merged if len(dict(case)) == len(case))


def lower_gate(
    instruction: Instruction, angles: Sequence[Angle], source: int = -1
) -> list[ir.Gate]:
    """`source` is the input that holds a unitary's matrix, if that is a live tensor."""
    name, _, wires, detail, controls, inverse, _ = instruction
    gates: list[ir.Gate]
    if isinstance(detail, bytes):
        gates = [ir.Dense(wires, np.frombuffer(detail, "<c16").reshape(-1, 1 << len(wires)))]
    elif isinstance(detail, int):
        gates = [ir.Dense(wires, source)]
    else:
        gates = list(
            lower(pauli_rot_gate(detail) if type(detail) is str else GATES[name], angles, wires)
        )
    if inverse:
        gates = list(invert(gates))
    return list(control(gates, controls)) if controls else gates


class _Translation:
    def __init__(self, blueprint: Blueprint, shift: bool) -> None:
        self._shift, self._registers = shift, blueprint.register_wires()
        self.sources = _find_sources(blueprint)
        self._places = places_in(self.sources)
        self.exposed: dict[object, tuple[int, list[Angle], list[bool | None]]] = {}
        """Grouped by what they depend on, so that no shift is spent where no gradient is needed."""
        self.strengths: dict[Angle, str] = {}
        self.misread: tuple[Angle, Angle] | None = None
        self.operations: list[ir.Operation] = []
        for instruction in blueprint.instructions:
            operations = self._lower(instruction)
            if instruction.condition:
                self._add_conditional(_cases(instruction.condition, self._registers), operations)
            else:
                self.operations += operations

    def _resolve(self, affine: Affine, name: str, half_frequency: bool | None) -> Angle:
        places = self._places
        terms = tuple([(places[key][0], places[key][1] + entry, w) for key, entry, w in affine[1]])
        angle = Angle(affine[0], terms)
        if terms and half_frequency is None:
            self.strengths[angle] = name
        if not (self._shift and terms):
            return angle
        group = frozenset(source for source, _, _ in terms), half_frequency is None
        index, angles, flags = self.exposed.setdefault(group, (len(self.exposed), [], []))
        angles.append(angle)
        flags.append(half_frequency)
        return Angle(0.0, ((index, len(angles) - 1, 1.0),))

    def _lower(self, instruction: Instruction) -> Sequence[ir.Operation]:
        name, affines, wires, detail, controls, _, _ = instruction
        halved = bool(controls) or (name in GATES and GATES[name].half_frequency)
        angles = [self._resolve(a, name, None if name in NOISE else halved) for a in affines]
        source = self._places[detail][0] if isinstance(detail, int) else -1
        if name in CHANNELS:
            return [ir.Noise((wires[0],), CHANNELS[name].transfer, angles[0])]
        if name == "kraus" and isinstance(detail, bytes):
            size = 1 << len(wires)
            return [ir.Kraus(wires, np.frombuffer(detail, "<c16").reshape(-1, size, size))]
        if name == "kraus":
            return [ir.Kraus(wires, source)]
        if name == "readout_error":
            self.misread = angles[0], angles[1]
            return []
        if isinstance(detail, tuple):
            return [ir.Collapse(wires[0], self._registers[detail[0]][detail[1]])]
        return (
            [ir.Collapse(wires[0])] if name == "reset" else lower_gate(instruction, angles, source)
        )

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


def lower_circuit(blueprint: Blueprint, readouts: tuple[ir.Readout, ...], shift: bool) -> Compiled:
    """Compile without fusion."""
    translation = _Translation(blueprint, shift)
    sources, gate_angles = translation.sources, None
    sizes = [source.size for source in sources]
    start = next((index for index, source in enumerate(sources) if source.kind == "start"), None)
    if shift:
        groups = translation.exposed.values()
        gate_angles = tuple(GateAngles(tuple(angles), tuple(flags)) for _, angles, flags in groups)
        starts = [] if start is None else [sizes[start]]
        sizes = [len(group.angles) for group in gate_angles] + starts + [SEED_SIZE]
        start = None if start is None else len(gate_angles)
    n_bits, operations = sum(size for _, size in blueprint.registers), tuple(translation.operations)
    program = ir.Program(
        blueprint.n_wires, tuple(sizes), operations, readouts, start, n_bits, translation.misread
    )
    return Compiled(program, tuple(sources), gate_angles, translation.strengths)
