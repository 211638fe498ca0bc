"""Runs a PauliTransferMatrices program on the compiled density kernel (see kernel.py).

The program is c -> R_m ... R_1 c, on the real coefficients c[P] = trace(P rho) of the Pauli strings
P. Each transfer matrix R is a channel on two qubits, and one step applies one of them.

This module borrows the memory, divides the work among threads and launches the steps that
schedule.py lists. A row is one sample of the batch. `jets` counts the 2**k components of a
hyper-dual number, which carries k nested derivatives, and is 1 for plain values. The arrays are:

    Pauli coefficients, input 0     (rows or 1, jets, size of the first state)
    stacks of transfer matrices     (rows or 1, jets, matrices * 16 * 16), on two qubits' 16 strings
    output, and its cotangent       (rows, jets, size of the last state)
    arenas                          (rows that run at once, jets, schedule.numbers)
    sums of the matrices' gradients (threads or 1, rows or 1, jets, matrices * 16 * 16), in float64

An arena is the scratch memory for one row's intermediate states and costates. A costate is the
gradient with respect to a state, and the cotangent is the costate of the output.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from qtorch.devices.density.job import APPLY, LANES, DensityKernelJob
from qtorch.devices.density.schedule import DensityKernelSchedule, layout_of
from qtorch.devices.jit import buffers
from qtorch.devices.jit.loader import load_kernel
from qtorch.devices.jit.threads import launch
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import as_arrays, portions

ROW_PARALLEL_BYTES = 1 << 20
"""Threads take different rows up to this many bytes of state. Above it, they divide each step."""

_NUMBERS_PER_THREAD = 1 << 12
_NUMBERS_PER_LAUNCH = 1 << 26
"""Bounds the length of a launch, because Python handles Ctrl-C only between launches."""

_KERNEL = "qtorch.devices.density.kernel"
_TASKS, _STEPS = map(DensityKernelJob._fields.index, ("tasks", "steps"))


def count_arenas(rows: int, state_bytes: int) -> int:
    """Return how many rows run at once. If that is one, the threads divide each step."""
    return min(rows, torch.get_num_threads()) if state_bytes <= ROW_PARALLEL_BYTES else 1


def _strides(values: np.ndarray, task_bytes: int = 0) -> tuple[int, ...]:
    """Return the fields of the StridedArray for values of shape (rows or 1, jets, size)."""
    return values.ctypes.data, values.strides[0] * (len(values) > 1), task_bytes, values.strides[1]


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.reshape(-1, LANES, LANES).swapaxes(1, 2).reshape(matrices.shape)


class DensityLauncher:
    """The inputs and the memory of one kernel call.

    Args:
        keeps: asks `forward` to keep its checkpoints for `backward`. The attribute says whether
            it does, which needs the layout's `may_keep`, and an arena for every row.
        is_backward: whether the launcher is made for `backward` alone, which then recomputes
            the states.
    """

    def __init__(
        self, task: Task, inputs: Sequence[Tensor], keeps: bool, is_backward: bool
    ) -> None:
        self._task, program, itemsize = task, task.program, task.dtype.itemsize
        self._layout = layout = layout_of(program)
        self._arenas = count_arenas(task.rows, max(layout.sizes) * task.jets * itemsize)
        self._threads = self._arenas if self._arenas > 1 else torch.get_num_threads()
        self.keeps = keeps and layout.may_keep and task.rows == self._arenas
        key = itemsize, task.jets, self.keeps or is_backward
        self._schedule = program.derive(
            (DensityKernelSchedule, key), lambda: DensityKernelSchedule(layout, *key)
        )
        self._start, *self._matrices = self._read(inputs, program.input_sizes)
        self._transposes = [*map(_transposed, self._matrices)]
        self._buffer = buffers.borrow(self._arenas * task.jets * self._schedule.numbers * itemsize)

    def _read(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[np.ndarray]:
        dtype = f"f{self._task.dtype.itemsize}"
        return [np.ascontiguousarray(each, dtype) for each in as_arrays(self._task, tensors, sizes)]

    def _jobs(
        self, chosen: np.ndarray, steps: np.ndarray, arrays: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield arrays (jobs, fields) of DensityKernelJobs, to be launched in order.

        `chosen` is a vector of indices into the schedule's steps. `steps`, (chosen, fields), holds
        their DensityKernelSteps, and `arrays`, (arrays, 4), holds StridedArrays. Both are int64.
        """
        task, sizes = self._task, np.array(self._schedule.sizes)[chosen]
        tables = steps.ctypes.data, arrays.ctypes.data, self._layout.indices.ctypes.data
        shares = (sizes // _NUMBERS_PER_THREAD).clip(1, self._threads)
        if self._arenas > 1 or shares.max() == 1:
            together = self._arenas * (1 + _NUMBERS_PER_LAUNCH // (int(sizes.sum()) * task.jets**2))
            # A row that takes several launches stays in its arena between them.
            launches = (sizes.cumsum() * task.jets**2 - 1) // _NUMBERS_PER_LAUNCH
            bounds = [0, len(steps)]
            if launches[-1]:
                bounds[1:1] = (1 + np.flatnonzero(np.diff(launches))).tolist()
            for part in portions(task.rows, together):
                rows = part.stop - part.start
                fields = min(self._arenas, rows), False, part.start, rows, task.jets
                for first, last in pairwise(bounds):
                    own = tables[0] + steps.strides[0] * first, *tables[1:]
                    yield np.array([DensityKernelJob(0, *fields, last - first, *own)], np.int64)
            return
        for row in range(task.rows):
            jobs = np.array(
                [DensityKernelJob(0, 0, True, row, 1, task.jets, 1, *tables)] * len(steps), np.int64
            )
            jobs[:, _TASKS] = shares
            jobs[:, _STEPS] += steps.strides[0] * np.arange(len(steps))
            yield jobs

    def _run(
        self,
        chosen: np.ndarray,
        end: np.ndarray,
        start_gradient: np.ndarray,
        matrix_gradients: Sequence[np.ndarray],
    ) -> None:
        """Run the `chosen` steps. `end` is the output or, backwards, its cotangent."""
        plane = self._schedule.numbers * self._task.dtype.itemsize
        arena = self._task.jets * plane * (self._arenas > 1)
        arrays = [*map(_strides, (self._start, end, start_gradient))]
        arrays.append((self._buffer.address, 0, arena, plane))
        for *given, sums in zip(self._matrices, self._transposes, matrix_gradients, strict=True):
            arrays += [*map(_strides, given), _strides(sums[0], sums.strides[0] * (len(sums) > 1))]
        routine = load_kernel(_KERNEL, DensityKernelJob, 8 * self._task.dtype.itemsize, LANES)
        steps, table = self._schedule.steps[chosen], np.array(arrays, np.int64)
        for jobs in self._jobs(chosen, steps, table):
            first = jobs.ctypes.data
            for index, tasks in enumerate(jobs[:, _TASKS].tolist()):
                launch(routine, first + 8 * len(DensityKernelJob._fields) * index, tasks)

    def _empty(self, size: int) -> np.ndarray:
        return np.empty((self._task.rows, self._task.jets, size), self._start.dtype)

    def forward(self) -> Tensor:
        """Return the final Pauli coefficients, in the task's output shape."""
        output, count = self._empty(self._layout.output_size), self._schedule.n_forward
        self._run(np.arange(count), output, output, [each[None] for each in self._matrices])
        if not self.keeps:
            buffers.give_back(self._buffer)
        return torch.from_numpy(output.reshape(self._task.shapes[0]))

    def backward(self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of sum(cotangent * output), one for each input and in its shape."""
        count, start_gradient = self._schedule.n_forward, self._empty(self._start.shape[2])
        chosen = np.arange(count, len(self._schedule.steps))
        if not self.keeps:
            chosen = np.append(
                np.flatnonzero(self._schedule.steps[: count - 1, 0] == APPLY), chosen
            )
        # Each thread sums into its own copy, unless threads take different rows of the gradient.
        matrix_gradients = [
            np.zeros((1 if self._arenas > 1 and len(each) > 1 else self._threads, *each.shape))
            for each in self._matrices
        ]
        (end,) = self._read(cotangents, self._task.program.output_sizes)
        self._run(chosen, end, start_gradient, matrix_gradients)
        buffers.give_back(self._buffer)
        gradients = [
            start_gradient if len(self._start) == len(start_gradient) else start_gradient.sum(0)
        ]
        gradients += [_transposed(each.sum(0)) for each in matrix_gradients]
        return [
            torch.from_numpy(each.reshape(tensor.shape)).to(self._task.dtype)
            for each, tensor in zip(gradients, inputs, strict=True)
        ]
