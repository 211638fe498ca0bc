"""Reorders a program's operations into passes over memory, and those into sweeps over a tile.

This is the part of compilation that depends on the machine: how many wires fit in a tile follows
from the cache, the precision and the order of the derivative. It takes time linear in the program.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from qtorch.devices.dense.segments import segments_of
from qtorch.devices.ir import Block, Gate, Phase, Program

DIAGONAL_WIRES = 6
"""Phases on up to this many wires in all are applied as one table of 2**DIAGONAL_WIRES factors."""

SWEEPS_PER_PASS = 512
"""Bounds a pass's matrices, so that scratch memory does not grow with depth."""

_NO_RUN = -1, False, list[int](), False

Sweep = tuple[Gate, ...]
"""Commuting operations to apply together: uncontrolled Blocks, or Phases, or any one operation."""


class Pass(NamedTuple):
    """Sweeps that involve only `wires`, so that all of them can run on one tile of the state."""

    wires: frozenset[int]
    sweeps: list[Sweep]


class _Dependencies:
    """The order that gates must keep. Those that are diagonal on a wire commute there.

    Each wire's gates form runs: one gate that flips the wire, or consecutive ones that do not. A
    gate is ready once the run before its own has finished on each of its wires.
    """

    def __init__(self, operations: Sequence[Gate]) -> None:
        self.wires: list[frozenset[int]] = []
        self.runs: list[list[int]] = []
        """For each gate, its run on each wire."""
        self.followers: list[list[int]] = []
        """For each run, the gates of the next one."""
        self.lengths: list[int] = []
        self.waits: list[int] = []
        """For each gate, how many runs must finish before it."""
        latest: dict[int, tuple[int, bool, list[int], bool]] = {}
        followers, lengths = self.followers, self.lengths
        for index, operation in enumerate(operations):
            wires, targets, own, waits = operation.wires, operation.targets, [], 0
            for wire in wires:
                run, is_diagonal, members, has_earlier = latest.get(wire, _NO_RUN)
                if wire in targets or not is_diagonal:
                    members, has_earlier = followers[run] if run >= 0 else [], run >= 0
                    latest[wire] = (run := len(lengths)), wire not in targets, members, has_earlier
                    followers.append([])
                    lengths.append(0)
                members.append(index)
                lengths[run] += 1
                waits += has_earlier
                own.append(run)
            self.wires.append(frozenset(wires))
            self.runs.append(own)
            self.waits.append(waits)


class _Frontier:
    """Tracks which gates may run next."""

    def __init__(self, dependencies: _Dependencies) -> None:
        self._runs, self._followers = dependencies.runs, dependencies.followers
        self._left, self.waits = list(dependencies.lengths), list(dependencies.waits)

    def finish(self, done: Iterable[int]) -> list[int]:
        """Mark gates as done, and return those that this makes ready."""
        ready, left, waits = [], self._left, self.waits
        for index in done:
            for run in self._runs[index]:
                left[run] -= 1
                if not left[run]:
                    for follower in self._followers[run]:
                        waits[follower] -= 1
                        if not waits[follower]:
                            ready.append(follower)
        return ready


def _partition(
    dependencies: _Dependencies, needs: Sequence[frozenset[int]], width: int, overlap: int
) -> Iterator[tuple[frozenset[int], list[int]]]:
    frontier, previous = _Frontier(dependencies), frozenset[int]().union(*needs)
    blocked = [index for index, count in enumerate(frontier.waits) if not count]
    while blocked:
        wires: frozenset[int] = frozenset()
        chosen: list[int] = []
        while candidates := [
            (wires.isdisjoint(needs[index]), index, grown)
            for index in blocked
            if len(grown := wires | needs[index]) <= width
            and (not wires or len(grown - previous) <= width - overlap)
        ]:
            wires = min(candidates)[2]
            ready, blocked = blocked, []
            while ready:
                first = len(chosen)
                for index in ready:
                    (chosen if needs[index] <= wires else blocked).append(index)
                ready = frontier.finish(chosen[first:])
        previous = wires
        yield wires, sorted(chosen)


def partition(
    operations: Sequence[Gate], needs: Sequence[frozenset[int]], width: int, overlap: int = 0
) -> Iterator[tuple[frozenset[int], list[Gate]]]:
    """Split into groups that need `width` wires at most, growing each along the light cone.

    Yield the wires and the operations. A group leaves room for `overlap` wires of the one before.
    """
    for wires, group in _partition(_Dependencies(operations), needs, width, overlap):
        yield wires, [operations[index] for index in group]


def _pack_phases(phases: Sequence[Gate]) -> list[Sweep]:
    if len(phases) == 1:
        return [tuple(phases)]
    packs: list[tuple[set[int], list[Gate]]] = []
    for phase in phases:
        roomy = [pack for pack in packs[-32:] if len(pack[0].union(phase.wires)) <= DIAGONAL_WIRES]
        if not roomy:
            packs.append((set(), []))
        wires, members = max(roomy or packs[-1:], key=lambda p: len(p[0].intersection(phase.wires)))
        wires.update(phase.wires)
        members.append(phase)
    return [tuple(members) for _, members in packs]


def _order(
    operations: Sequence[Gate],
    wires: Sequence[frozenset[int]],
    frontier: _Frontier,
    group: Sequence[int],
    awake: set[int],
    blocks_per_sweep: int,
) -> list[Sweep]:
    """Arrange a group of the operations into sweeps, and wake wires as late as possible.

    A wire that nothing has touched is asleep: it still holds |0>, so each one halves the number of
    amplitudes that a sweep visits. Phases wait for the Blocks, so that more are packed together.
    """
    sweeps: list[Sweep] = []
    blocks: list[int] = []
    phases: list[int] = []
    others: list[int] = []
    sleeping: list[int] = []
    members, ready = set(group), [index for index in group if not frontier.waits[index]]
    while True:
        for index in ready:
            if index not in members:
                continue
            operation = operations[index]
            if not wires[index] <= awake:
                sleeping.append(index)
            elif type(operation) is Block and not operation.controls:
                heapq.heappush(blocks, index)
            else:
                (phases if type(operation) is Phase else others).append(index)
        if others:
            done, others = others, []
            for index in done:
                sweeps.append((operations[index],))
        elif blocks:
            done = [heapq.heappop(blocks)]
            while blocks and len(done) < blocks_per_sweep:
                done.append(heapq.heappop(blocks))
            sweeps.append(tuple(map(operations.__getitem__, done)))
        elif phases:
            done, phases = sorted(phases), []
            sweeps += _pack_phases([operations[index] for index in done])
        elif sleeping:
            for index in sorted(sleeping)[:blocks_per_sweep]:
                awake |= wires[index]
            ready, sleeping = sleeping, []
            continue
        else:
            return sweeps
        ready = frontier.finish(done)


def schedule(program: Program, width: int, overlap: int, blocks_per_sweep: int) -> list[list[Pass]]:
    """Return each segment's passes, on at most `width` wires, which must cover any operation."""
    assert width >= program.widest
    awake = set() if program.start is None else set(range(program.n_wires))
    segments: list[list[Pass]] = []
    for gates, *_ in segments_of(program):
        dependencies = _Dependencies(gates)
        needs, frontier = dependencies.wires, _Frontier(dependencies)
        groups: Iterable[tuple[frozenset[int], Sequence[int]]]
        if program.n_wires <= width:
            groups = [(frozenset[int]().union(*needs), range(len(gates)))]
        else:
            groups = _partition(dependencies, needs, width, overlap)
        segments.append(passes := [])
        for wires, group in groups:
            sweeps = _order(gates, needs, frontier, group, awake, blocks_per_sweep)
            for first in range(0, len(sweeps), SWEEPS_PER_PASS):
                passes.append(Pass(wires, sweeps[first : first + SWEEPS_PER_PASS]))
        awake = set(range(program.n_wires))
    return segments
