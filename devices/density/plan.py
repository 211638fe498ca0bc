"""Fuses a noisy program into few steps, each of which is one matrix on one or two wires."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qtorch.devices import program as ir
from qtorch.devices.density import transfer
from qtorch.devices.torch_ops.angles import AngleMap

Group = tuple[str, int, bool]
"""Factors that are built together: their kind, their size, and whether all rows share them."""


class _Factor(NamedTuple):
    """The matrix features(angle) . parts, where the kind says what the features are."""

    wires: tuple[int, ...]
    parts: np.ndarray
    kind: str = "constant"
    angle: ir.Angle = ir.Angle(0.0)


class Fused:
    """The product of `factors`, each a group and a place in it, or else `constant`."""

    constant: np.ndarray

    def __init__(self, wires: tuple[int, ...]) -> None:
        self.wires = wires
        self.factors: list[tuple[Group, int]] = []


class Misread(NamedTuple):
    wires: tuple[int]


class Branch(NamedTuple):
    wires: tuple[int, ...]
    cases: tuple[ir.Controls, ...]
    steps: list[Step]


Step = Fused | Misread | Branch | ir.Gate | ir.Kraus
"""An operation stays as it is if it has three wires or more, or if its matrix is an input."""


def _factors(operation: ir.Operation) -> Iterator[_Factor]:
    wires = operation.wires
    if isinstance(operation, (ir.Block, ir.Phase)):
        for word, bits, angle in transfer.rotations(operation):
            parts = transfer.of_rotation(word, bits)
            if angle.terms:
                yield _Factor(wires, parts, "turn", angle)
            else:
                yield _Factor(wires, np.tensordot([transfer.turn_features(angle.offset)], parts, 1))
    elif isinstance(operation, ir.Noise):
        _, parts, (p, terms) = operation
        if not terms:
            yield _Factor(wires, np.tensordot([[1, p, math.sqrt(1 - p)]], parts, 1))
        elif parts[2].any():
            yield _Factor(wires, parts, "root", operation.strength)
        else:  # apart, since the root's derivative is infinite at 1
            yield _Factor(wires, parts[:2], "line", operation.strength)
    elif isinstance(operation, ir.Flip):
        yield _Factor(wires, transfer.of_flip(operation.control is not None)[None])
    elif isinstance(operation, ir.Collapse):
        yield _Factor(
            wires, np.array([transfer.RESET if operation.bit is None else transfer.MEASURE])
        )
    else:
        assert isinstance(operation, (ir.Dense, ir.Kraus))
        yield _Factor(wires, transfer.of_kraus(constant_operators(operation))[None])


def constant_operators(operation: ir.Dense | ir.Kraus) -> np.ndarray:
    matrices = operation[1]
    assert isinstance(matrices, np.ndarray)
    if isinstance(operation, ir.Kraus):
        return matrices
    return transfer.controlled(matrices, [bit for _, bit in operation.controls])[None]


def read_wires(readout: ir.Readout) -> set[int]:
    if isinstance(readout, ir.Expectations):
        return {wire for terms in readout.sums for _, word in terms for wire, _ in word}
    assert isinstance(readout, (ir.Probabilities, ir.Density))
    return set(readout.wires)


class Plan:
    """A wire joins the state at its first step, and is traced out after its last one."""

    def __init__(self, program: ir.Program, shared: Sequence[bool]) -> None:
        self._program, self._shared = program, shared
        self._members: dict[Group, list[tuple[ir.Angle, np.ndarray]]] = defaultdict(list)
        self.steps = self._fuse(program.operations)
        self.groups = {
            group: (AngleMap([a for a, _ in members], ()), np.array([p for _, p in members]))
            for group, members in self._members.items()
        }
        del self._members
        self.read = set[int]().union(*map(read_wires, program.readouts))
        last = {wire: index for index, step in enumerate(self.steps) for wire in step.wires}
        self.ending: list[list[int]] = [[] for _ in self.steps]
        for wire in last.keys() - self.read:
            self.ending[last[wire]].append(wire)
        live = set() if program.start is None else set(range(program.n_wires))
        sizes = [4 * self._numbers(live)]
        for step, ending in zip(self.steps, self.ending, strict=True):
            live.update(step.wires)
            sizes.append(self._numbers(live) * self._weight(step))
            live.difference_update(ending)
        sizes.append(self._numbers(live | self.read) * 2)
        self.peak_numbers, self.total_numbers = max(sizes), sum(sizes)
        """How many numbers a row holds at once, and how many autograd keeps for it."""

    def size(self, wire: int) -> int:
        return 4 if wire < self._program.n_wires else 2

    def _numbers(self, wires: set[int]) -> int:
        return math.prod(map(self.size, wires))

    def _weight(self, step: Step) -> int:
        if isinstance(step, Branch):
            return 2 + sum(map(self._weight, step.steps))
        if isinstance(step, (ir.Dense, ir.Kraus)) and isinstance(step[1], int):
            return 4 + 4 * self._program.input_sizes[step[1]] // (2 << 2 * len(step.targets))
        if isinstance(step, ir.Kraus):
            return 4 + 4 * len(constant_operators(step))
        return 1 if isinstance(step, (Fused, Misread)) else 8

    def _fuse(self, operations: Sequence[ir.Operation]) -> list[Step]:
        steps: list[Step] = []
        runs: dict[Fused, list[_Factor]] = {}
        latest: dict[int, Fused] = {}
        """The step that is last on each wire, if more can be added to it."""
        waiting: dict[int, list[_Factor]] = defaultdict(list)

        def begin(wires: tuple[int, ...]) -> None:
            steps.append(step := Fused(wires))
            runs[step] = [factor for wire in wires for factor in waiting.pop(wire, ())]
            latest.update(dict.fromkeys(wires, step))

        def add_alone(step: Step) -> None:
            for wire in step.wires:
                if wire in waiting:
                    begin((wire,))
                latest.pop(wire, None)
            steps.append(step)

        for operation in operations:
            wires = operation.wires
            if isinstance(operation, ir.Conditional):
                add_alone(Branch(wires, operation.cases, self._fuse(operation.operations)))
            elif isinstance(operation, ir.Gate | ir.Kraus) and (
                len(wires) > 2
                or (isinstance(operation, ir.Dense | ir.Kraus) and type(operation[1]) is int)
            ):
                add_alone(operation)
            elif len(wires) == 1 and wires[0] not in latest:
                waiting[wires[0]] += _factors(operation)
            else:
                if wires[0] not in latest or latest[wires[0]] is not latest.get(wires[-1]):
                    begin(wires)
                runs[latest[wires[0]]] += _factors(operation)
                if isinstance(operation, ir.Collapse) and len(wires) > 1 and self._program.misread:
                    add_alone(Misread((wires[1],)))
        for wire in list(waiting):
            begin((wire,))
        for step, factors in runs.items():
            self._finish(step, factors)
        return steps

    def _finish(self, step: Fused, factors: Sequence[_Factor]) -> None:
        """Fold the constants into their neighbours, and file the other factors in their groups."""
        sizes = {wire: self.size(wire) for wire in step.wires}
        step.constant = np.eye(math.prod(sizes.values()))
        varying: list[_Factor] = []
        for factor in factors:
            parts = transfer.embed(factor.parts, factor.wires, sizes)
            if factor.kind != "constant":
                varying.append(factor._replace(parts=parts if varying else parts @ step.constant))
            elif varying:
                varying[-1] = varying[-1]._replace(parts=parts[0] @ varying[-1].parts)
            else:
                step.constant = parts[0] @ step.constant
        for _, parts, kind, angle in varying:
            group = kind, len(step.constant), all(self._shared[term[0]] for term in angle.terms)
            step.factors.append((group, len(self._members[group])))
            self._members[group].append((angle, parts.reshape(len(parts), -1)))
