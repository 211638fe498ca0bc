"""Reorders a program's operations into passes over memory, and those into sweeps over a tile.

This is the part of compilation that depends on the machine: how many wires fit in a tile follows
from the cache, the precision and the order of the derivative. It takes time linear in the program.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qtorch.devices.ir import Block, Gate, Phase, Program

DIAGONAL_WIRES = 6
"""Phases on up to this many wires in all are applied as one table of 2**DIAGONAL_WIRES factors."""

SWEEPS_PER_PASS = 512
"""Bounds a pass's matrices, so that scratch memory does not grow with depth."""

Sweep = tuple[Gate, ...]
"""Commuting operations to apply together: uncontrolled Blocks, or Phases, or any one operation."""


class Pass(NamedTuple):
    """Sweeps that involve only `wires`, so that all of them can run on one tile of the state."""

    wires: frozenset[int]
    sweeps: list[Sweep]


class _Frontier:
    """Tracks which operations may run next. Those that are diagonal on a wire commute there."""

    def __init__(self, operations: Sequence[Gate]) -> None:
        self.wires = [frozenset(operation.wires) for operation in operations]
        self._runs: dict[int, deque[list[int]]] = defaultdict(deque)
        self._waiting = [0] * len(operations)
        diagonal: dict[int, bool] = {}
        for index, operation in enumerate(operations):
            targets = operation.targets
            for wire in self.wires[index]:
                runs = self._runs[wire]
                if diagonal.get(wire) and wire not in targets:
                    runs[-1].append(index)
                else:
                    runs.append([index])
                diagonal[wire] = wire not in targets
                self._waiting[index] += len(runs) > 1
        self._left = {wire: len(runs[0]) for wire, runs in self._runs.items()}
        self.first = [index for index, count in enumerate(self._waiting) if count == 0]

    def finish(self, index: int) -> list[int]:
        """Mark an operation as done, and return those that this makes ready."""
        ready = []
        for wire in self.wires[index]:
            self._left[wire] -= 1
            runs = self._runs[wire]
            if self._left[wire] == 0 and len(runs) > 1:
                runs.popleft()
                self._left[wire] = len(runs[0])
                for follower in runs[0]:
                    self._waiting[follower] -= 1
                    if self._waiting[follower] == 0:
                        ready.append(follower)
        return ready


def partition(
    operations: Sequence[Gate], needs: Sequence[frozenset[int]], width: int, overlap: int = 0
) -> Iterator[tuple[frozenset[int], list[Gate]]]:
    """Split into groups that need `width` wires at most, growing each along the light cone.

    Yield the wires and the operations. A group leaves room for `overlap` wires of the one before.
    """
    frontier = _Frontier(operations)
    blocked = frontier.first
    previous = frozenset[int]().union(*needs)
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
                index = ready.pop()
                if needs[index] <= wires:
                    chosen.append(index)
                    ready += frontier.finish(index)
                else:
                    blocked.append(index)
        previous = wires
        yield wires, [operations[index] for index in sorted(chosen)]


def _pack_phases(phases: Sequence[Gate]) -> list[Sweep]:
    packs: list[tuple[set[int], list[Gate]]] = []
    for phase in phases:
        roomy = [pack for pack in packs[-32:] if len(pack[0].union(phase.wires)) <= DIAGONAL_WIRES]
        if not roomy:
            packs.append((set(), []))
        wires, members = max(roomy or packs[-1:], key=lambda p: len(p[0].intersection(phase.wires)))
        wires.update(phase.wires)
        members.append(phase)
    return [tuple(members) for _, members in packs]


def _is_plain_block(operation: Gate) -> bool:
    return isinstance(operation, Block) and not operation.controls


def _order(operations: Sequence[Gate], awake: set[int], blocks_per_sweep: int) -> list[Sweep]:
    """Group operations into sweeps, and wake wires as late as possible.

    A wire that nothing has touched is asleep: it still holds |0>, so each one halves the number of
    amplitudes that a sweep visits. Phases wait for the Blocks, so that more are packed together.
    """
    frontier = _Frontier(operations)
    sweeps: list[Sweep] = []
    blocks: list[int] = []
    phases: list[int] = []
    others: list[int] = []
    sleeping: list[int] = []
    ready = frontier.first
    while ready or blocks or phases or others or sleeping:
        for index in ready:
            if not frontier.wires[index] <= awake:
                sleeping.append(index)
            elif _is_plain_block(operations[index]):
                heapq.heappush(blocks, index)
            else:
                (phases if isinstance(operations[index], Phase) else others).append(index)
        if others:
            done, others = others, []
            sweeps += [(operations[index],) for index in done]
        elif blocks:
            done = [heapq.heappop(blocks) for _ in range(min(blocks_per_sweep, len(blocks)))]
            sweeps.append(tuple(operations[index] for index in done))
        elif phases:
            done, phases = sorted(phases), []
            sweeps += _pack_phases([operations[index] for index in done])
        else:
            for index in heapq.nsmallest(blocks_per_sweep, sleeping):
                awake |= frontier.wires[index]
            ready, sleeping = sleeping, []
            continue
        ready = [follower for index in done for follower in frontier.finish(index)]
    return sweeps


def schedule(program: Program, width: int, overlap: int, blocks_per_sweep: int) -> list[list[Pass]]:
    """Return each segment's passes, on at most `width` wires, which must cover any operation."""
    assert width >= program.widest
    awake = set() if program.start is None else set(range(program.n_wires))
    segments: list[list[Pass]] = []
    for gates, *_ in program.segments:
        needs = [frozenset(gate.wires) for gate in gates]
        whole = [(frozenset[int]().union(*needs), list(gates))]
        segments.append(passes := [])
        for wires, group in (
            whole if program.n_wires <= width else partition(gates, needs, width, overlap)
        ):
            sweeps = _order(group, awake, blocks_per_sweep)
            for first in range(0, len(sweeps), SWEEPS_PER_PASS):
                passes.append(Pass(wires, sweeps[first : first + SWEEPS_PER_PASS]))
        awake = set(range(program.n_wires))
    return segments
