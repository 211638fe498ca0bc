"""Runs steps of a recurrence in an XOR matrix (job.py), by the compiled kernel or in torch.

Vectors are contiguous real tensors of shape (rows, jets, size), where size is a power of two, and
at least 16. A row is one sample of the batch, and the axis jets holds the components of a
hyper-dual number. The matrix's parameters are a float64 array of shape (rows or 1, jets, count).
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.algebra.jets import jet_product
from qtorch.devices.jit.loader import load_kernel
from qtorch.devices.jit.records import address_of, pack
from qtorch.devices.jit.threads import Routine, launch
from qtorch.devices.lindblad.job import LANES, MULTIPLY, XorJob, XorStep
from qtorch.devices.lindblad.matrix import XorMatrix
from qtorch.devices.tensors import constant, times_sparse

ROW_PARALLEL_BYTES = 1 << 20
"""Threads take different rows up to this many bytes of a vector. Above it, they split each step."""

_WORK_PER_THREAD, _WORK_PER_LAUNCH = 1 << 16, 1 << 28
"""How many products make a thread worth starting, and how many it computes between signals."""

_STEP_BYTES = 8 * len(XorStep._fields)


class Steps:
    """A list of XorSteps, and the same as a table for the kernel."""

    def __init__(self, steps: Sequence[XorStep]) -> None:
        self.listed, self.table = steps, pack(XorStep, steps)
        self.has_gradient = any(step.kind != MULTIPLY for step in steps)


class XorProducts:
    """Runs steps on vectors with the shape, the precision and the device of `like`."""

    def __init__(self, matrix: XorMatrix, like: Tensor) -> None:
        self._matrix, self._shape = matrix, like.shape
        self._dtype, self._device = like.dtype, like.device
        rows, jets, size = like.shape
        self._work = rows * jets**2 * int(size * (3 + matrix.density))
        self._splits = rows == 1 or jets * size * like.itemsize > ROW_PARALLEL_BYTES

    def run(self, steps: Steps, vectors: Sequence[Tensor], parameters: np.ndarray) -> np.ndarray:
        """Run the steps in order, and return the parameters' gradient, if any step adds to it."""
        values = times_sparse(self._matrix.to_values, parameters)
        run = self._run_compiled if self._device.type == "cpu" else self._run_in_torch
        sums = run(steps, vectors, np.ascontiguousarray(values, f"f{self._dtype.itemsize}"))
        return times_sparse(self._matrix.to_parameters, sums) if steps.has_gradient else sums

    def _run_compiled(
        self, steps: Steps, vectors: Sequence[Tensor], values: np.ndarray
    ) -> np.ndarray:
        (rows, jets, size), count = self._shape, len(steps.listed)
        at_once = max(1, min(count, _WORK_PER_LAUNCH // self._work))
        shares = self._work * (1 if self._splits else at_once) // _WORK_PER_THREAD
        tasks = max(1, min(torch.get_num_threads(), shares // 2, size if self._splits else rows))
        splits, n_values = self._splits and tasks > 1, values.shape[2] // LANES
        sums = np.zeros((tasks * steps.has_gradient, *values.shape))
        addresses = array("q", [vector.data_ptr() for vector in vectors])
        fields = (
            *(address_of(addresses), values.ctypes.data, jets * n_values * (len(values) > 1)),
            *(sums.ctypes.data, rows, jets, size // LANES, n_values, *self._tables),
        )
        at_once = 1 if splits else at_once
        for first in range(0, count, at_once):
            own = min(at_once, count - first), address_of(steps.table) + first * _STEP_BYTES
            job = array("q", (0, tasks, splits, *own, *fields))
            launch(self._routine, address_of(job), tasks)
        return sums.sum(0) if len(sums) > 1 else sums[0] if len(sums) else sums

    @cached_property
    def _tables(self) -> tuple[int, int]:
        return self._matrix.terms.ctypes.data, self._matrix.numbers.ctypes.data

    @cached_property
    def _routine(self) -> Routine:
        bits = 8 * self._dtype.itemsize
        what = f"float{bits} kernel for open systems"
        return load_kernel(f"{__package__}.kernel", XorJob, bits, LANES, what=what)

    @cached_property
    def _indices(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each term: its values' numbers and its sources by position, and its source lanes."""
        positions, found = torch.arange(self._shape[2] // LANES, device=self._device), []
        numbers = constant(self._matrix.numbers + 1, torch.int64, self._device)
        for flip, lane_flip, mask, first in self._matrix.terms.tolist():
            ranks = torch.full_like(positions, first)
            for place, bit in enumerate(sorted(set_bits(mask))):
                ranks += (positions >> bit & 1) << place
            lanes = torch.arange(LANES, device=self._device) ^ lane_flip
            found.append((numbers[ranks], positions ^ flip, lanes))
        return found

    def _run_in_torch(
        self, steps: Steps, vectors: Sequence[Tensor], values: np.ndarray
    ) -> np.ndarray:
        shaped = [vector.unflatten(2, (-1, LANES)) for vector in vectors]
        table = torch.from_numpy(values).to(self._device).unflatten(2, (-1, LANES))
        table = torch.nn.functional.pad(table, (0, 0, 1, 0))  # the value 0 comes first
        sums = torch.zeros_like(table)
        for step in steps.listed:
            target, source = shaped[step.target], shaped[step.source]
            if step.kind == MULTIPLY:
                torch.mul(shaped[step.second], step.of_second, out=target)
                target.add_(source, alpha=step.of_source)
                target.add_(shaped[step.third], alpha=step.of_third)
            for numbers, positions, lanes in self._indices[step.first_term : step.last_term]:
                moved = source[:, :, positions[:, None], lanes]
                if step.kind == MULTIPLY:
                    target += jet_product(torch.mul, table[:, :, numbers], moved)
                else:
                    products = jet_product(torch.mul, target, moved)
                    sums.index_add_(2, numbers, products.sum_to_size(len(sums), *moved.shape[1:]))
        return sums[:, :, 1:].flatten(2).cpu().double().numpy() if steps.has_gradient else values
