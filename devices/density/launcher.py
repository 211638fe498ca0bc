"""Runs a program of Transfers on the kernel."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from qtorch.devices.density.job import LANES, Job
from qtorch.devices.density.schedule import Layout, Schedule
from qtorch.devices.simd import buffers
from qtorch.devices.simd.threads import Routine, launch
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import as_arrays

SOLO_BYTES = 1 << 20
"""Up to this size of state, each thread may take rows of its own."""

_NUMBERS_PER_THREAD = 1 << 12
_NUMBERS_PER_LAUNCH = 1 << 26
"""Ctrl-C is heard between launches."""

_SPARE_BYTES = 32 << 20
_spare: list[np.ndarray] = []
"""An earlier call's arena, since fresh pages take as long to get as to fill."""


@cache
def _routine(bits: int) -> Routine:
    from qtorch.devices.density.kernel import run_job  # Numba is slow to load
    from qtorch.devices.simd.build import get_function
    from qtorch.devices.simd.formula import Precision

    what = f"float{bits} density kernels for this processor, which takes a few seconds"
    return Routine(get_function(run_job, Job, Precision(bits, LANES), what).address)


def count_arenas(rows: int, state_bytes: int) -> int:
    """Return how many rows run at once. If it is one, the threads share each step."""
    return min(rows, torch.get_num_threads()) if state_bytes <= SOLO_BYTES else 1


def _strides(values: np.ndarray, task_bytes: int = 0) -> tuple[int, ...]:
    """Return the Array for values of shape (rows or 1, jets, size)."""
    return values.ctypes.data, values.strides[0] * (len(values) > 1), task_bytes, values.strides[1]


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.reshape(-1, LANES, LANES).swapaxes(1, 2).reshape(matrices.shape)


class Launcher:
    def __init__(self, task: Task, tensors: Sequence[Tensor], is_backward: bool) -> None:
        self._task, program, itemsize = task, task.program, task.dtype.itemsize
        self._layout = layout = program.derive(Layout, lambda: Layout(program))
        key = itemsize, task.jets, is_backward
        self._schedule = program.derive((Schedule, key), lambda: Schedule(layout, *key))
        self._arenas = count_arenas(task.rows, max(layout.sizes) * task.jets * itemsize)
        self._threads = self._arenas if self._arenas > 1 else torch.get_num_threads()
        sizes = (program.input_sizes + program.output_sizes)[: len(tensors)]
        self._given = [
            np.ascontiguousarray(each, f"f{itemsize}") for each in as_arrays(task, tensors, sizes)
        ]
        self._matrices = self._given[1 : len(program.input_sizes)]

    def _launch(self, arrays: np.ndarray) -> None:
        task, schedule = self._task, self._schedule
        routine, steps = _routine(8 * task.dtype.itemsize), schedule.steps

        def run(tasks: int, splits: bool, row: int, rows: int, first: int, count: int) -> None:
            tables = steps.ctypes.data + first * steps.itemsize, *addresses
            fields = array("q", Job(0, tasks, splits, row, rows, task.jets, count, *tables))
            launch(routine, fields.buffer_info()[0], tasks)

        addresses = arrays.ctypes.data, self._layout.indices.ctypes.data
        shares = [min(self._threads, size // _NUMBERS_PER_THREAD) or 1 for size in schedule.sizes]
        if self._arenas > 1 or max(shares) == 1:
            together = self._arenas * (
                1 + _NUMBERS_PER_LAUNCH // (sum(schedule.sizes) * task.jets**2)
            )
            for row in range(0, task.rows, together):
                rows = min(together, task.rows - row)
                run(min(self._arenas, rows), False, row, rows, 0, len(steps))
            return
        for row in range(task.rows):
            for index, tasks in enumerate(shares):
                run(tasks, True, row, 1, index, 1)

    def _run(self, end: np.ndarray, by_start: np.ndarray, by_matrix: Sequence[np.ndarray]) -> None:
        plane = self._schedule.numbers * self._task.dtype.itemsize
        arena = self._task.jets * plane
        try:
            memory = _spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if len(memory) < (size := self._arenas * arena + buffers.ALIGNMENT):
            memory = np.empty(size, np.uint8)
        arrays = [*map(_strides, (self._given[0], end, by_start))]
        arrays.append((buffers.aligned(memory.ctypes.data), 0, arena * (self._arenas > 1), plane))
        transposes = [*map(_transposed, self._matrices)]
        for matrices, transposed, sums in zip(self._matrices, transposes, by_matrix, strict=True):
            own = _strides(sums[0], sums.strides[0] * (len(sums) > 1))
            arrays += [_strides(matrices), _strides(transposed), own]
        self._launch(np.array(arrays, np.int64))
        if len(memory) <= _SPARE_BYTES and not _spare:
            _spare.append(memory)

    def _empty(self, size: int) -> np.ndarray:
        return np.empty((self._task.rows, self._task.jets, size), self._given[0].dtype)

    def forward(self) -> Tensor:
        output = self._empty(self._layout.sizes[-1])
        self._run(output, output, [each[None] for each in self._matrices])
        return torch.from_numpy(output.reshape(self._task.shapes[0]))

    def backward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        start, by_start = self._given[0], self._empty(self._given[0].shape[2])
        # Each task has sums of its own, unless the rows already keep the tasks apart.
        by_matrix = [
            np.zeros((1 if self._arenas > 1 and len(each) > 1 else self._threads, *each.shape))
            for each in self._matrices
        ]
        self._run(self._given[-1], by_start, by_matrix)
        gradients = [by_start if len(start) == len(by_start) else by_start.sum(0)]
        gradients += [_transposed(each.sum(0)) for each in by_matrix]
        return [
            torch.from_numpy(each.reshape(tensor.shape)).to(self._task.dtype)
            for each, tensor in zip(gradients, inputs, strict=True)
        ]
