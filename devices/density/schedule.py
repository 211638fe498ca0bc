"""Lists the density kernel's steps for a chain of transfer matrices, with gradient checkpointing.

A channel may have no inverse, so the backward pass cannot uncompute the state before each step. If
the states of all m steps fit in KEPT_BYTES, they are all kept. Otherwise every sqrt(m)-th one is a
checkpoint, from which the states up to the next one are recomputed. That takes O(sqrt(m)) states
and one more forward pass: Chen et al., arXiv:1604.06174.

A state is a flat array of the Pauli coefficients c[P] = trace(P rho), and a step multiplies it by a
16 x 16 matrix on two qubits. After a step it has the shape (positions, 16): the 16 are the Pauli
strings on those qubits, and a position indexes all other wires. A costate l is the gradient with
respect to a state. With the matrix R, the position x, and a prime for "after the step":

    forwards     c'[x, p] = sum_q R[p, q] c[x, q]
    backwards    l[x, q]  = sum_p R[p, q] l'[x, p],    R's gradient += sum_x l'[x, p] c[x, q]

kernel.py has the arithmetic, and job.py the record of a step. All sizes count the real numbers in
one row, which is one sample of the batch, and in one component of a jet, the hyper-dual number that
carries higher derivatives.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import accumulate, product
from operator import xor
from typing import NamedTuple, cast

import numpy as np

from qtorch.devices import ir
from qtorch.devices.density.job import (
    APPLY,
    GATHER,
    LANES,
    SCATTER,
    TILE,
    TRANSPOSE,
    DensityKernelStep,
)
from qtorch.devices.density.operation import PauliTransferMatrices

KEPT_BYTES = 16 << 20

START, END, START_GRADIENT, ARENA, MATRICES = range(5)
"""Indices into `DensityKernelJob.arrays`. END is the output or, backwards, its costate.

From MATRICES on, each input of matrices has three arrays: itself, its transposes and its gradients.
"""

Place = tuple[int, int]
"""An index into the arrays, and an offset in bytes."""


def checkpoint_stride(sizes: list[int], number_bytes: int) -> int:
    """Return the number of steps between checkpoints, given the size of every state."""
    return 1 if sum(sizes) * number_bytes <= KEPT_BYTES else math.ceil(math.sqrt(len(sizes)))


def count_kept(sizes: list[int], stride: int) -> int:
    """Return the total size of the checkpoints, of the states between two, and of two costates."""
    return sum(sizes[stride - 1 : -1 : stride]) + (stride + 1) * max(sizes)


class StepIndexing(NamedTuple):
    """The fields of a DensityKernelStep that follow from the wires alone. job.py defines them."""

    walk: int
    starts: int
    length: int
    terms: int
    n_terms: int
    cleared: int
    n_cleared: int


class CoefficientLayout:
    """Finds where each step's coefficients lie in the state that the previous step wrote.

    It follows each wire's `masks`, the strides of the bits of the index along the wire's axis. A
    qubit has two, and a classical bit has one. A qubit that has ended, in that no later step acts
    on it, has one if it keeps I and one more Pauli letter, and none if it is traced out.
    """

    def __init__(self, transfers: PauliTransferMatrices, n_wires: int) -> None:
        self._indices: list[int] = []
        self.indexing: list[StepIndexing] = []
        self.sizes: list[int] = []
        """The size of the state after each step."""
        self.may_keep = transfers.may_keep
        self.matrices = [(source, place) for *_, source, place in transfers.steps]
        masks, ending, self.start_size = dict[int, list[int]](), tuple[tuple[int, int], ...](), 1
        for wire in reversed(transfers.held):
            masks[wire] = [self.start_size, 2 * self.start_size][: 1 + (wire < n_wires)]
            self.start_size = 2 * masks[wire][-1]
        self.strides: list[dict[int, int]] = []
        """For the state after each step, the stride of each wire's axis."""
        for (first, second), ended, *_ in transfers.steps:
            traced = []
            for wire, entry in ending:
                low, high = masks[wire]
                masks[wire] = [low * entry] if entry else []
                traced += [[low, high], [high], [low], [low]][entry]
            own = [masks.pop(wire, None) for wire in (first, second)]
            others = [mask for each in masks.values() for mask in each]
            self._add_step(own, traced, others)
            shifted = iter(LANES << bit for bit in range(len(others)))
            masks = {second: [1, 2], first: [4, 8]} | {
                wire: [next(shifted) for _ in each] for wire, each in masks.items()
            }
            self.sizes.append(LANES << len(others))
            self.strides.append({wire: each[0] for wire, each in masks.items() if each})
            ending = ended
        self.gathers: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        """For a step, where its places lie in `indices`, their count, and their output's offset."""
        self.output_size = self.sizes[-1]
        for step, places in transfers.gathers:
            if step not in range(len(self.sizes) - 1) or not all(
                type(place) is int and 0 <= place < self.sizes[step] for place in places
            ):
                raise ValueError("this exported circuit is damaged: a snapshot is out of bounds")
            self.gathers[step].append((self._add([*places]), len(places), self.output_size))
            self.output_size += len(places)
        self.axes = {wire: 1 << len(each) for wire, each in reversed(masks.items()) if each}
        """The wires of the output's axes, in order, with the length of each axis."""
        self.indices = np.array(self._indices, np.int64)
        """The index tables of all steps, as one flat array into which `indexing` points."""

    def _add(self, values: list[int]) -> int:
        """Append to the table of indices, and return where the values begin."""
        self._indices += values
        return len(self._indices) - len(values)

    def _add_step(self, own: list[list[int] | None], traced: list[int], others: list[int]) -> None:
        """Add the index tables of one step.

        Args:
            own: the masks of each of the step's two qubits, or None if it has no axis yet.
            traced: the masks of the entries that the step skips, on qubits that have just ended.
            others: the masks of all other wires, which span the positions.
        """
        # A qubit with no axis holds |0><0| = (I + Z) / 2, so columns I and Z read the same number.
        axes = [
            [*zip(_subset_sums(each), range(4), strict=True)] if each else [(0, 0), (0, 3)]
            for each in own
        ]
        terms = [(a + b, 4 * row + column) for (a, row), (b, column) in product(*axes)]
        offsets = _subset_sums([mask for each in own for mask in each or ()] + traced)
        cleared = offsets if traced or None in own else []
        inner, outer = others[: TILE.bit_length() - 1], others[TILE.bit_length() - 1 :]
        walk = self._add([1 << len(outer), 0, *accumulate(outer, xor), 0])
        starts, pairs = (
            self._add(_subset_sums(inner)),
            self._add([n for term in terms for n in term]),
        )
        self.indexing.append(
            StepIndexing(
                walk, starts, 1 << len(inner), pairs, len(terms), self._add(cleared), len(cleared)
            )
        )


def _subset_sums(masks: list[int]) -> list[int]:
    """Return the sum of each subset of the masks, in counting order."""
    sums = [0]
    for mask in masks:
        sums += [each + mask for each in sums]
    return sums


def layout_of(program: ir.Program) -> CoefficientLayout:
    def make() -> CoefficientLayout:
        layout = CoefficientLayout(
            cast(PauliTransferMatrices, program.operations[0]), program.n_wires
        )
        if (layout.start_size, layout.output_size) != (
            program.input_sizes[0],
            *program.output_sizes,
        ):
            raise ValueError("this exported circuit is damaged: its sizes do not fit its steps")
        return layout

    return program.derive(CoefficientLayout, make)


class DensityKernelSchedule:
    """The DensityKernelSteps of one kernel call, and the size of its arena, or scratch memory.

    The first `n_forward` steps are the forward pass, of which the last writes the final state. With
    `keeps`, they store checkpoints, and the steps of the backward pass follow.
    """

    def __init__(self, layout: CoefficientLayout, itemsize: int, jets: int, keeps: bool) -> None:
        self._layout, self._itemsize, self._steps = layout, itemsize, list[DensityKernelStep]()
        self.numbers, self.sizes = 0, list[int]()
        """The size of the arena, and for each kernel step, that of the state after its matrix."""
        count, largest = len(layout.sizes), max(layout.sizes)
        pair = [self._allocate(largest) for _ in range(min(count - 1, 2))]
        if keeps:
            self._add_backward(pair, checkpoint_stride(layout.sizes, itemsize * jets))
        else:
            places = [(START, 0), *[pair[index % 2] for index in range(count - 1)], (END, 0)]
            for index in range(count):
                self._forward(index, places[index], places[index + 1])
                self._gather(index, GATHER, places[index + 1])
        self.n_forward = count + sum(map(len, layout.gathers.values()))
        self.steps = np.array(self._steps, np.int64).reshape(-1, len(DensityKernelStep._fields))
        """Of shape (kernel steps, fields of a DensityKernelStep)."""

    def _allocate(self, size: int) -> Place:
        self.numbers += size
        return ARENA, (self.numbers - size) * self._itemsize

    def _matrix(self, index: int, kind: int, itemsize: int) -> Place:
        """Return where a step's matrix is (`kind` 0), or its transpose (1), or its gradient (2)."""
        source, place = self._layout.matrices[index]
        return MATRICES + 3 * (source - 1) + kind, place * LANES**2 * itemsize

    def _add(self, index: int, kind: int, *places: Place) -> None:
        fields = [number for place in places for number in place]
        self._steps.append(DensityKernelStep(kind, *self._layout.indexing[index], *fields))
        self.sizes.append(self._layout.sizes[index])

    def _forward(self, index: int, source: Place, target: Place) -> None:
        self._add(index, APPLY, source, target, self._matrix(index, 1, self._itemsize))

    def _gather(self, index: int, kind: int, state: Place) -> None:
        """Add the steps of the snapshots after a matrix, given the state or the costate there."""
        for first, count, offset in self._layout.gathers.get(index, ()):
            output = END, offset * self._itemsize
            places = (*state, *output) if kind == GATHER else (*output, *state)
            indexing = StepIndexing(0, 0, 0, first, count, 0, 0)
            self._steps.append(DensityKernelStep(kind, *indexing, *places, 0, 0))
            self.sizes.append(1)  # so that one thread runs it

    def _add_backward(self, pair: list[Place], stride: int) -> None:
        sizes, count = self._layout.sizes, len(self._layout.sizes)
        between = [self._allocate(max(sizes)) for _ in range(stride - 1)]
        states = [(START, 0)]
        for index in range(1, count):
            is_kept = index % stride == 0
            states.append(
                self._allocate(sizes[index - 1]) if is_kept else between[index % stride - 1]
            )
            self._forward(index - 1, states[-2], states[-1])
            self._gather(index - 1, GATHER, states[-1])
        self._forward(count - 1, states[-1], (END, 0))
        costates = [(START_GRADIENT, 0), *[pair[index % 2] for index in range(count - 1)], (END, 0)]
        for index in reversed(range(count)):
            if index % stride == stride - 1 and index < count - 1:
                for earlier in range(index + 1 - stride, index):
                    self._forward(earlier, states[earlier], states[earlier + 1])
            matrices = self._matrix(index, 0, self._itemsize), self._matrix(index, 2, 8)
            places = costates[index + 1], costates[index], matrices[0], states[index], matrices[1]
            self._gather(index, SCATTER, costates[index + 1])
            self._add(index, TRANSPOSE, *places)
