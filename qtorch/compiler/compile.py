"""Compiles a blueprint and its readouts, through a bounded cache."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from qtorch.circuit.blueprint import Blueprint
from qtorch.compiler.absorb import absorb_final_flips
from qtorch.compiler.defer import defer
from qtorch.compiler.fuse import fuse
from qtorch.compiler.translate import Compiled, lower_circuit
from qtorch.devices.program import Amplitudes, Gate, Readout

CACHED_PROGRAMS, CACHED_WEIGHT = 128, 250_000
"""The cache's limits. A gate, a Pauli term and a kilobyte of matrix each weigh 1."""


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


def _compile(
    blueprint: Blueprint, readouts: tuple[Readout, ...], shift: bool, unitary: bool
) -> Compiled:
    compiled = lower_circuit(blueprint, readouts, shift)
    program = compiled.program
    is_dynamic = program.n_bits > 0 or not all(isinstance(op, Gate) for op in program.operations)
    if unitary and is_dynamic:
        program = defer(program)
    operations = program.operations
    if not any(isinstance(readout, Amplitudes) for readout in readouts):
        operations = tuple(
            operation for operation in operations if operation.wires
        )  # global phases
    program = replace(program, operations=fuse(operations))
    # With shots, the words as written decide which of them share their shots.
    return compiled._replace(
        program=absorb_final_flips(program) if unitary and not shift else program
    )


def compile_circuit(
    blueprint: Blueprint, readouts: tuple[Readout, ...], shift: bool, unitary: bool
) -> Compiled:
    """Return a fused program. With `shift`, it is one that parameter shift can differentiate.

    With `unitary`, it is one of gates alone, in which further wires hold measurements' outcomes.
    """
    key = blueprint, readouts, shift, unitary
    compiled = _cache.get(key)
    if compiled is None:
        compiled = _compile(*key)
        details = (instruction.detail for instruction in blueprint.instructions)
        weight = sum(1 + (len(d) >> 10 if isinstance(d, bytes) else 0) for d in details)
        weight += sum(len(terms) for r in readouts for terms in getattr(r, "sums", ()))
        _cache.put(key, compiled, weight)
    return compiled
