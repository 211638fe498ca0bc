"""Compiles a noisy program into noiseless segments, which all quantum trajectories share.

A noise location is a channel or a mid-circuit measurement. What a trajectory sampled there enters
as further inputs, the arrays that a program is given at run time. Pauli errors become frame bits,
of shape (trajectories, 1, bits), which switch rotations on (see frames.py). Any other location is a
quantum jump, and becomes an InputMatrix, a gate that reads the sampled operator from an input. A
stack of those operators on k wires has the shape (trajectories, 1, locations * 2 * 4**k), in
(real, imaginary) pairs. So a segment maps the statevector psi to M psi, where M is the product of
its gates and its sampled operators. Between segments, the states of n qubits have the shape
(trajectories, 1, 2 * 2**n), also in pairs. In all these shapes, the axis of length 1 is that of
jets (derivative components).

Deciding a jump that depends on the state means running its segment again, up to that jump. So the
program is cut where such jumps are frequent, after the last jump, and also around classical
conditions and evolutions, and at snapshots. A location's column is its index in program order.
simulator.py describes the whole method.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qtorch.devices import ir
from qtorch.devices.trajectories.frames import PauliError, propagate_errors
from qtorch.devices.trajectories.jumps import LocationGroup, kind_of
from qtorch.devices.trajectories.lindblad import LindbladPlan
from qtorch.devices.trajectories.locations import NoiseLocation, location_of

NORM = ir.Expectations((((1.0, ()),),))
"""The readout, or requested output, that gives |psi|**2, of shape (trajectories, 1, 1)."""

SEGMENT_RATE = 0.25
"""A segment ends once this many of its outcomes depend on the state, on average."""

_ALONE = ir.Evolution | LindbladPlan
"""Each of these is a segment of its own."""

Cases = tuple[ir.Controls, ...]
Item = ir.Operation | LindbladPlan | int
"""A gate, an open evolution, or the column of a noise location."""


class TrajectorySegment(NamedTuple):
    """A noiseless part of the circuit.

    Its inputs are those of the whole program, with the state at `TrajectoryPlan.state`, then its
    frame bits, and then the matrices of each of its `stacks`.
    """

    program: ir.Program
    """Gives the state and, if it has jumps, the NORM. One that has `readouts` has no jumps, and
    gives those first. The last segment gives no state."""
    probe: ir.Program
    """The same operations, with NORM as the only readout."""
    cases: Cases | None
    """The condition on classical bits under which the segment runs, or None if it always runs."""
    columns: list[int]
    """The columns of its quantum jumps."""
    frame_bits: slice
    """Its part of the whole program's frame bits."""
    stacks: list[tuple[int, np.ndarray]]
    """For each input of matrices, a LocationGroup's index, and the indices of jumps within it.

    A group holds the locations of one kind. The indices have the shape (the stack's locations,).
    """
    readouts: tuple[int, ...]
    """The indices of the whole program's readouts that are evaluated at its end."""
    lindblad: LindbladPlan | None
    """If set, the segment is this operation alone, and its programs have no operations."""


class SegmentedProgram(NamedTuple):
    segments: list[TrajectorySegment]
    parities: sparse.csr_array
    """Of shape (PauliErrors, frame bits), with a 1 where the error flips the bit.

    A PauliError is a possible X or Z on one wire of one location. If `errors`, of shape
    (trajectories, PauliErrors), marks those that occur, the frame bits are errors @ parities mod 2.
    """


def _inner_readout(readout: ir.Readout, n_wires: int) -> ir.Readout:
    """Return what the statevector simulator must compute of each trajectory for a readout."""
    if isinstance(readout, ir.ReducedDensityMatrix):
        return ir.Amplitudes(n_wires)
    if isinstance(readout, ir.Probabilities):
        qubits = tuple(wire for wire in readout.wires if wire < n_wires)
        return ir.Probabilities(qubits) if qubits else NORM
    return readout


class TrajectoryPlan:
    """A program's noise locations, and its segments for any rates of state-dependent jumps.

    A Probabilities readout must list its classical bits before its qubits.
    """

    def __init__(self, program: ir.Program) -> None:
        self.program, self.locations = program, list[NoiseLocation]()
        self.state = len(program.input_sizes) if program.start is None else program.start
        """The index of the input that carries the statevector from one segment to the next."""
        self.lindblads: list[LindbladPlan] = []
        self._n_snapshots, self.next_moments = 0, list[int]()
        """For each location, the first of the program's `moments` that comes after it."""
        self._stretches: list[tuple[Cases | None, list[Item]]] = [(None, [])]
        for operation in program.operations:
            if isinstance(operation, ir.Conditional):
                self._stretches.append((operation.cases, [*map(self._item, operation.operations)]))
            elif self._stretches[-1][0] is None:
                self._stretches[-1][1].append(self._item(operation))
            else:
                self._stretches.append((None, [self._item(operation)]))
        kinds = defaultdict(list)
        for column, location in enumerate(self.locations):
            kinds[kind_of(location)].append(column)
        self.groups = [
            LocationGroup([self.locations[c] for c in each], each) for each in kinds.values()
        ]
        self.group_and_place = np.zeros((2, len(self.locations)), int)
        """Of shape (2, locations): each location's group, and its index in that group."""
        for index, group in enumerate(self.groups):
            self.group_and_place[0, group.columns] = index
            self.group_and_place[1, group.columns] = range(len(group.columns))
        self.first_errors = np.cumsum(
            [0, *[2 * len(location.wires) for location in self.locations]]
        )
        """The number of each location's first PauliError, and then their count, (locations + 1,).

        X and Z alternate, wire by wire.
        """
        self.jump_columns = [
            column for column, location in enumerate(self.locations) if location.pauli_masks is None
        ]
        self._schedule = lru_cache(maxsize=4)(self._make_schedule)

    def _item(self, operation: ir.Operation) -> Item:
        self._n_snapshots += isinstance(operation, ir.Snapshot)
        if isinstance(operation, ir.Lindblad):
            self.lindblads.append(
                LindbladPlan(operation, self.program.n_wires, len(self.lindblads))
            )
            return self.lindblads[-1]
        if not isinstance(operation, ir.Channel | ir.MeasureOrReset):
            return operation
        self.next_moments.append(self._n_snapshots)
        self.locations.append(location_of(operation, self.program.input_sizes))
        return len(self.locations) - 1

    def schedule(self, rates: np.ndarray) -> SegmentedProgram:
        """Return the segments, given how often each location's outcome depends on the state.

        `rates` has the shape (locations,). They are rounded to powers of two, so that similar calls
        share their segments.
        """
        ends, total = set(self.jump_columns[-1:]), 0.0
        rounded = np.exp2(np.log2(rates[self.jump_columns].clip(1e-9)).round())
        for column, rate in zip(self.jump_columns, rounded.tolist(), strict=True):
            if (total := total + rate) >= SEGMENT_RATE:
                ends.add(column)
                total = 0
        return self._schedule(frozenset(ends))

    def _pieces(self, ends: frozenset[int]) -> Iterator[tuple[Cases | None, list[Item]]]:
        """Yield each segment's condition and items, cutting after each of the columns in `ends`."""
        for cases, items in self._stretches:
            piece: list[Item] = []
            for item in items:
                if isinstance(item, _ALONE) or (
                    isinstance(item, ir.Snapshot) and self._jumps(piece)
                ):
                    yield cases, piece
                    piece = []
                piece.append(item)
                if isinstance(item, _ALONE | ir.Snapshot) or (
                    isinstance(item, int) and item in ends
                ):
                    yield cases, piece
                    piece = []
            yield cases, piece

    def _make_schedule(self, ends: frozenset[int]) -> SegmentedProgram:
        first, *others = self._pieces(ends)
        pieces = [first, *[piece for piece in others if piece[1]]]
        cases, last = pieces[-1]
        if (
            cases is not None
            or (last and isinstance(last[-1], _ALONE | ir.Snapshot))
            or self._jumps(last)
        ):
            pieces.append((None, []))
        frame_bits: list[set[int]] = []
        segments = [
            self._segment(*piece, frame_bits, index == 0, index == len(pieces) - 1)
            for index, piece in enumerate(pieces)
        ]
        errors = np.array([error for each in frame_bits for error in each], int)
        owners = np.repeat(np.arange(len(frame_bits)), np.array([*map(len, frame_bits)], int))
        shape = self.first_errors[-1], len(frame_bits)
        return SegmentedProgram(
            segments, sparse.csr_array((np.ones_like(errors), (errors, owners)), shape)
        )

    def _jumps(self, items: Sequence[Item]) -> list[int]:
        return [
            each
            for each in items
            if isinstance(each, int) and self.locations[each].pauli_masks is None
        ]

    def _segment(
        self,
        cases: Cases | None,
        items: Sequence[Item],
        frame_bits: list[set[int]],
        is_first: bool,
        is_last: bool,
    ) -> TrajectorySegment:
        """Return a segment, and append the errors of each of its frame bits to `frame_bits`."""
        whole, n_wires = self.program, self.program.n_wires
        start, sizes = whole.start if is_first else self.state, list(whole.input_sizes)
        sizes[self.state : self.state + 1] = [1 if start is None else 2 << n_wires]
        stacks: dict[int, tuple[int, list[int]]] = {}
        listed: list[ir.Operation | PauliError] = []
        read, lindblad = whole.final_readouts if is_last else (), None
        for item in items:
            if isinstance(item, ir.Snapshot):
                read = item.readouts
            elif isinstance(item, LindbladPlan):
                lindblad = item
            elif not isinstance(item, int):
                listed.append(item)
            elif (location := self.locations[item]).pauli_masks is None:
                group, place = self.group_and_place[:, item].tolist()
                source, places = stacks.setdefault(group, (len(sizes) + 1 + len(stacks), []))
                listed.append(ir.InputMatrix(location.wires, source, len(places)))
                places.append(place)
            else:
                masks = np.bitwise_or.reduce(location.pauli_masks).tolist()
                listed += [
                    PauliError(wire, "XZ"[axis], int(self.first_errors[item]) + 2 * bit + axis)
                    for bit, wire in enumerate(location.wires)
                    for axis in range(2)
                    if masks[axis] >> bit & 1
                ]
        operations, own = propagate_errors(listed, len(sizes))
        frame_bits += own
        sizes.append(max(len(own), 1))
        sizes += [2 * len(each) * self.groups[g].size ** 2 for g, (_, each) in stacks.items()]
        readouts: tuple[ir.Readout, ...] = (ir.Amplitudes(n_wires), NORM)[: 1 + bool(stacks)]
        inner = tuple([_inner_readout(whole.readouts[index], n_wires) for index in read])
        readouts = inner or (NORM,) if is_last else inner + readouts
        program = ir.Program(n_wires, tuple(sizes), tuple(operations), readouts, start)
        return TrajectorySegment(
            program,
            replace(program, readouts=(NORM,)),
            cases,
            self._jumps(items),
            slice(len(frame_bits) - len(own), len(frame_bits)),
            [(group, np.array(places)) for group, (_, places) in stacks.items()],
            read,
            lindblad,
        )
