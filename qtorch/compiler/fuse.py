"""Passes that merge operations. Each keeps the program's unitary, and takes linear time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from qtorch.compiler.lower import combine
from qtorch.devices.angles import with_small_offset
from qtorch.devices.ir import (
    WIDEST_PHASE,
    Angle,
    Block,
    Conditional,
    Flip,
    Operation,
    Phase,
    Rotation,
    Turn,
)


def _total(angles: Sequence[Angle]) -> Angle:
    if len(angles) == 1:
        return angles[0]
    weights: dict[tuple[int, int], float] = defaultdict(float)
    for angle in angles:
        for source, entry, weight in angle.terms:
            weights[source, entry] += weight
    offset = math.fsum(angle.offset for angle in angles)
    return Angle(offset, tuple((*place, weight) for place, weight in weights.items()))


def _before_not(turn: Turn) -> Turn:
    return turn if turn.axis == "X" else Turn(turn.axis, combine(0.0, (-1,), (turn.angle,)))


def fuse_blocks(operations: Iterable[Operation]) -> list[Operation]:
    """Join the Blocks that follow each other on a wire, across any NOTs between them."""
    result: list[Operation] = []
    turns: dict[int, list[Turn]] = {}
    latest: dict[int, int] = {}
    """For each wire, the position of the last operation on it but for NOTs."""
    negated: set[int] = set()
    for operation in operations:
        wires = operation.wires
        if isinstance(operation, Flip) and operation.control is None:
            negated ^= {operation.target}
            result.append(operation)
            continue
        if isinstance(operation, Block):
            position = latest.get(operation.target, -1)
            if (
                position in turns
                and result[position][::2] == operation[::2]  # the same target and controls
                and all(latest[wire] == position and wire not in negated for wire in wires[1:])
            ):
                moved = operation.target in negated
                turns[position] += map(_before_not, operation.turns) if moved else operation.turns
                continue
            turns[len(result)] = list(operation.turns)
        for wire in wires:
            latest[wire] = len(result)
        negated.difference_update(wires)
        result.append(operation)
    for position, run in turns.items():
        block = result[position]
        assert isinstance(block, Block)
        by_axis = groupby(run, key=lambda turn: turn.axis)
        merged = tuple([Turn(axis, _total([t.angle for t in same])) for axis, same in by_axis])
        result[position] = Block(block.target, merged, block.controls)
    return result


def expose_phases(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Turn each Block that only turns about Z into Phases, which commute and pack together."""
    for operation in operations:
        if (
            isinstance(operation, Block)
            and not operation.controls
            and all(turn.axis == "Z" for turn in operation.turns)
        ):
            yield from (Phase(operation.wires, turn.angle) for turn in operation.turns)
        else:
            yield operation


def fold_cnot_pairs(operations: Iterable[Operation]) -> list[Operation]:
    """Replace CNOT, Phase, the same CNOT by one wider Phase, as in cx, rz, cx = rzz."""
    result: list[Operation | None] = []
    stacks: dict[int, list[int]] = defaultdict(list)
    for operation in operations:
        if isinstance(operation, Flip) and (control := operation.control) is not None:
            on_target, on_control = stacks[operation.target], stacks[control]
            if len(on_target) > 1 and on_control and on_control[-1] == on_target[-2]:
                first, phase = result[on_target[-2]], result[on_target[-1]]
                if (
                    isinstance(first, Flip)
                    and first == operation
                    and isinstance(phase, Phase)
                    and len(phase.wires) < WIDEST_PHASE
                ):
                    result[on_target.pop(-2)] = None
                    result[on_target[-1]] = Phase(
                        tuple(sorted((*phase.wires, control))), phase.angle
                    )
                    on_control[-1] = on_target[-1]
                    continue
        for wire in operation.wires:
            stacks[wire].append(len(result))
        result.append(operation)
    return [operation for operation in result if operation is not None]


def merge_phases(operations: Iterable[Operation]) -> list[Operation]:
    """Add up Phases on the same wires, where all that lies between them commutes with Z there."""
    result: list[Operation] = []
    angles: dict[int, list[Angle]] = {}
    latest: dict[tuple[int, ...], int] = {}
    barrier: dict[int, int] = {}
    for operation in operations:
        if isinstance(operation, Phase):
            position = latest.get(operation.wires)
            if position is not None and all(barrier.get(w, -1) < position for w in operation.wires):
                angles[position].append(operation.angle)
                continue
            latest[operation.wires], angles[len(result)] = len(result), [operation.angle]
        for wire in operation.targets:
            barrier[wire] = len(result)
        result.append(operation)
    for position, same in angles.items():
        result[position] = Phase(result[position].wires, _total(same))
    return result


def reduce_offsets(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Bring the constant part of each rotation within one period, where float32 holds it well."""
    for each in operations:
        if isinstance(each, Block) and any(abs(t.angle.offset) > 4 * math.pi for t in each.turns):
            yield each._replace(turns=tuple([Turn(p, with_small_offset(t)) for p, t in each.turns]))
        elif isinstance(each, Phase | Rotation) and abs(each.angle.offset) > 4 * math.pi:
            yield each._replace(angle=with_small_offset(each.angle))
        elif isinstance(each, Conditional):
            yield each._replace(operations=tuple(reduce_offsets(each.operations)))
        else:
            yield each


PASSES = fuse_blocks, expose_phases, fold_cnot_pairs, merge_phases, reduce_offsets


def fuse(operations: Iterable[Operation]) -> tuple[Operation, ...]:
    for run_pass in PASSES:
        operations = run_pass(operations)
    return tuple(operations)
