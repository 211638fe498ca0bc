"""The base class of the simulators that store a state on a list of basis states.

A subclass's kernel computes the final state as real slots (labels.py), and the expectations of
Pauli sums. This class turns the slots into all other readouts (readouts.py), shots (sampling.py)
and overlaps, and estimates what those cost.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from qtorch.devices import ir, products, shots
from qtorch.devices.overlaps import pure_fidelities
from qtorch.devices.simulator import (
    OUTCOMES_AT_ONCE,
    AdjointSimulator,
    Cost,
    OutcomeCounts,
    Task,
)
from qtorch.devices.subspace import sampling
from qtorch.devices.subspace.readouts import SubspaceReadouts
from qtorch.devices.tensors import as_rows, to_pairs


def _count_rotated(basis: shots.MeasurementBasis) -> int:
    return sum(letter != "Z" for letter in basis.letters.values())


def _count_branch_entries(program: ir.Program, size: int, n_rotated: int) -> int:
    """Bound the amplitudes in all branches of one row's shots, if so many wires are rotated."""
    return min(size * min(1 << n_rotated, program.shots or 1), 2 << program.n_wires)


class SubspaceSimulator(AdjointSimulator):
    """A simulator whose kernel gives the final state's slots, for torch to read."""

    @abstractmethod
    def count_slots(self, program: ir.Program) -> int:
        """Return the number of real numbers in one state."""

    @abstractmethod
    def labels(self, program: ir.Program, moment: int) -> np.ndarray:
        """Return each slot's label at one of the program's `moments`, of shape (slots, words).

        Moments with equal labels should return the same array.
        """

    @abstractmethod
    def final_slots(self, task: Task, inputs: Sequence[Tensor]) -> Tensor:
        """Return the final state, of shape (rows, slots), outside autograd."""

    def _readouts(self, program: ir.Program, moment: int = -1) -> SubspaceReadouts:
        labels = self.labels(program, moment)
        return program.derive(
            (SubspaceReadouts, id(labels)), lambda: SubspaceReadouts(labels, program.n_wires)
        )

    def rows_at_once(self, program: ir.Program) -> int:
        # Wires that are measured in the X or Y basis can give each shot a state of its own.
        n_rotated = max(map(_count_rotated, shots.bases_of(program)), default=0)
        entries = _count_branch_entries(program, self.count_slots(program), n_rotated)
        return max(1, OUTCOMES_AT_ONCE // entries)

    def estimate_readouts(self, task: Task, readouts: Sequence[ir.Readout], rows: int) -> Cost:
        """Estimate, without a gradient, the shots or some readouts that `finish` computes.

        Args:
            rows: how many of the task's rows are held at once.
        """
        program, size = task.program, self.count_slots(task.program)
        distinct = Counter(readouts)  # the last labels stand for those of all moments
        numbers = sum(n * self._readouts(program).count_numbers(r) for r, n in distinct.items())
        visits, seconds = 4 * min(numbers, 1 << 200), 1e-4 * len(readouts)
        needed = 2 * rows * task.jets * numbers * task.dtype.itemsize
        if program.shots is None:
            needed += 3 * task.output_bytes
            needed += sum(self._readouts(program).count_table_bytes(each) for each in distinct)
        else:
            for n_rotated in map(_count_rotated, shots.bases_of(program)):
                seconds += 1e-4 * (2 + n_rotated)
                visits += 100 * (size + n_rotated * _count_branch_entries(program, size, n_rotated))
            needed += shots.result_bytes(task) + 300 * rows * size
        return Cost(seconds + 1e-9 * min(task.rows * task.jets**2 * visits, 1e300), needed)

    def finish(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        moment: int,
        slots: Tensor,
        indices: Iterable[int],
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the index and the output of some of one moment's readouts, differentiably.

        Args:
            slots: the state at that moment, of shape (rows, 1, slots).
        """
        program, readouts = task.program, self._readouts(task.program, moment)
        vectors, rows = readouts.vectors(slots), as_rows(task, inputs, program.input_sizes)
        for index in indices:
            if isinstance(readout := program.readouts[index], ir.NativeState):
                yield index, to_pairs(vectors[:, 0])
            else:
                yield index, readouts.read(vectors, readout, rows).reshape(task.shapes[index])

    def sample(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[OutcomeCounts]:
        task, inputs = products.as_inputs(task, inputs)
        program, readouts = task.program, self._readouts(task.program)
        vectors = readouts.vectors(self.final_slots(task, inputs)).numpy()
        for basis in shots.bases_of(program):
            options = readouts.masks, program.shots or 1, random
            yield sampling.sample(vectors, readouts.basis, basis.letters, *options)

    def fidelities(self, left: Tensor, right: Tensor) -> Tensor:
        """Return |<left_i|right_j>|**2 for each row i and j, of shape (left rows, right rows).

        Both arguments are pairs, of shape (rows, 2 * stored basis states).
        """
        return pure_fidelities(left, right)
