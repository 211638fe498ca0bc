"""Compiles a blueprint and its readouts, through a bounded cache."""

from __future__ import annotations

import math
import os
import threading
from collections import OrderedDict
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from qtorch.circuit.blueprint import Affine, Blueprint, Key
from qtorch.circuit.gates import GATES, pauli_rot_gate
from qtorch.compiler.absorb import absorb_final_flips
from qtorch.compiler.fuse import fuse
from qtorch.compiler.lower import lower
from qtorch.devices.program import Amplitudes, Angle, Dense, Operation, Program, Readout

CACHED_PROGRAMS, CACHED_WEIGHT = 128, 250_000
"""The cache's limits. A gate, a Pauli term and a kilobyte of matrix each weigh 1."""

SEED_SIZE = 3


class Source(NamedTuple):
    """How to make one input array from a call's tensors."""

    kind: Literal["parameter", "angles", "start", "matrix"]
    keys: tuple[Key, ...]
    """One key, but for "angles": the live tensors to stack."""
    size: int


class GateAngles(NamedTuple):
    """An input that holds angles of single gates, which parameter shift can move one by one."""

    angles: tuple[Angle, ...]
    """In terms of the sources."""
    half_frequency: tuple[bool, ...]


class Compiled(NamedTuple):
    """The program's inputs are the sources, unless there are `gate_angles`.

    Then they are those, the start state if there is one, and a seed for drawing shots.
    """

    program: Program
    sources: tuple[Source, ...]
    gate_angles: tuple[GateAngles, ...] | None


def _find_sources(blueprint: Blueprint) -> list[Source]:
    used: dict[Key, None] = {}
    matrices = []
    for _, angles, wires, detail in blueprint.instructions:
        for _, terms in angles:
            for key, _, _ in terms:
                used[key] = None
        if isinstance(detail, int):
            matrices.append(Source("matrix", (detail,), 2 << 2 * len(wires)))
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
    if start is not None:
        sources.append(Source("start", (start.key,), 2 << blueprint.n_wires))
    return sources + matrices


def lower_circuit(blueprint: Blueprint, readouts: tuple[Readout, ...], shift: bool) -> Compiled:
    """Compile without fusion."""
    sources = _find_sources(blueprint)
    places = {
        key: (index, offset)
        for index, source in enumerate(sources)
        if source.kind != "start"
        for offset, key in enumerate(source.keys)
    }
    # Grouped by what they depend on, so that no shift is spent on angles that need no gradient.
    exposed: dict[frozenset[int], tuple[int, list[Angle], list[bool]]] = {}

    def resolve(affine: Affine, half_frequency: bool) -> Angle:
        terms = tuple([(places[key][0], places[key][1] + entry, w) for key, entry, w in affine[1]])
        if not (shift and terms):
            return Angle(affine[0], terms)
        inputs = frozenset(source for source, _, _ in terms)
        index, angles, flags = exposed.setdefault(inputs, (len(exposed), [], []))
        angles.append(Angle(affine[0], terms))
        flags.append(half_frequency)
        return Angle(0.0, ((index, len(angles) - 1, 1.0),))

    operations: list[Operation] = []
    for name, angles, wires, detail in blueprint.instructions:
        if isinstance(detail, bytes):
            operations.append(
                Dense(wires, np.frombuffer(detail, "<c16").reshape(-1, 1 << len(wires)))
            )
        elif isinstance(detail, int):
            operations.append(Dense(wires, places[detail][0]))
        else:
            gate = GATES[name] if detail is None else pauli_rot_gate(detail)
            operations += lower(gate, [resolve(a, gate.half_frequency) for a in angles], wires)
    if not any(isinstance(readout, Amplitudes) for readout in readouts):
        operations = [operation for operation in operations if operation.wires]  # global phases

    gate_angles = None
    sizes = [source.size for source in sources]
    start = next((index for index, source in enumerate(sources) if source.kind == "start"), None)
    if shift:
        gate_angles = tuple(GateAngles(tuple(a), tuple(flags)) for _, a, flags in exposed.values())
        starts = [] if start is None else [sizes[start]]
        sizes = [len(group.angles) for group in gate_angles] + starts + [SEED_SIZE]
        start = None if start is None else len(gate_angles)
    program = Program(blueprint.n_wires, tuple(sizes), tuple(operations), readouts, start)
    return Compiled(program, tuple(sources), gate_angles)


class _Cache:
    """Drops the programs that were used longest ago. The newest stays, whatever its weight."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Any, tuple[Any, Compiled, int]] = OrderedDict()
        self.new_lock()

    def new_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, key: Any) -> Compiled | None:
        digest = hash(key)  # once, since it visits every gate
        with self._lock:
            if digest not in self.entries or self.entries[digest][0] != key:
                return None
            self.entries.move_to_end(digest)
            return self.entries[digest][1]

    def put(self, key: Any, compiled: Compiled, weight: int) -> None:
        with self._lock:
            self.entries[hash(key)] = key, compiled, weight
            while len(self.entries) > CACHED_PROGRAMS or (
                len(self.entries) > 1 and sum(e[2] for e in self.entries.values()) > CACHED_WEIGHT
            ):
                self.entries.popitem(last=False)


_cache = _Cache()
if hasattr(os, "register_at_fork"):  # another thread may have held the lock
    os.register_at_fork(after_in_child=_cache.new_lock)


def compile_circuit(blueprint: Blueprint, readouts: tuple[Readout, ...], shift: bool) -> Compiled:
    """Return a fused program. With `shift`, it is one that parameter shift can differentiate."""
    key = blueprint, readouts, shift
    compiled = _cache.get(key)
    if compiled is None:
        compiled = lower_circuit(*key)
        program = replace(compiled.program, operations=fuse(compiled.program.operations))
        # With shots, the words as written decide which of them share their shots.
        compiled = compiled._replace(program=program if shift else absorb_final_flips(program))
        details = (instruction.detail for instruction in blueprint.instructions)
        weight = sum(1 + (len(d) >> 10 if isinstance(d, bytes) else 0) for d in details)
        weight += sum(len(terms) for r in readouts for terms in getattr(r, "sums", ()))
        _cache.put(key, compiled, weight)
    return compiled
