"""Launches the fermion simulator's kernel (kernel.py) on CPU threads, and chooses its tiles.

States have the shape (rows, jets, planes, determinants) of job.py. Small jobs run all their passes
in one launch, on one thread. Otherwise threads share each pass, in launches that are short enough
for Python to handle Ctrl-C.
"""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np
import torch

from qtorch.devices.fermion import job
from qtorch.devices.fermion.tables import PassTables
from qtorch.devices.jit import buffers, host
from qtorch.devices.jit.loader import load_kernel
from qtorch.devices.jit.records import address_of
from qtorch.devices.jit.threads import launch

WORK_PER_THREAD, WORK_PER_LAUNCH = 60_000, 1 << 28
"""How many pairs make a thread worth starting, and how many it visits between signals."""

LARGEST_TILE = 5000
"""The most determinants in a tile: those of 8 half-filled wires of each spin, or of 14 of one."""

SMALLEST_TILE = 400
"""If SIMD lanes could only be filled with smaller tiles, scalar loops are faster."""

_LINE_BYTES = 64


class Tiling(NamedTuple):
    """The SIMD lanes, and the most determinants in a tile."""

    lanes: int
    tile: int

    @staticmethod
    def of(size: int, rows: int, itemsize: int) -> Tiling:
        """Return the tiling for `rows` states of `size` determinants."""
        # A vector fills a cache line, since moves jump about in a tile.
        lanes = _LINE_BYTES // itemsize if host.vector_bits() >= 256 else 32 // itemsize
        if rows >= lanes // 2 and size <= LARGEST_TILE:
            return Tiling(lanes, LARGEST_TILE)
        tile = size * rows // (4 * lanes)
        if tile < SMALLEST_TILE:
            return Tiling(1, LARGEST_TILE)
        return Tiling(lanes, min(3 << tile.bit_length() - 2, LARGEST_TILE))


def count_threads(work: int) -> int:
    return max(1, min(torch.get_num_threads(), work // WORK_PER_THREAD))


def run(
    kind: int,
    tables: PassTables,
    lanes: int,
    state: np.ndarray,
    other: np.ndarray,
    values: np.ndarray | None = None,
) -> np.ndarray:
    """Run all passes of one kind of job, as job.FermionJob describes it.

    Args:
        other: the costate, or `state` itself if the job has only one.
        values: the half angles or the weights, in float64, (rows or 1, jets, transitions).

    Returns:
        For UNROTATE and OBSERVE, the sums, of shape (rows, jets, transitions).
    """
    (rows, jets, planes, size), count = state.shape, tables.n_values
    cosines = values = np.zeros((1, 0)) if values is None else np.ascontiguousarray(values)
    if kind in (job.ROTATE, job.UNROTATE):
        with np.errstate(invalid="ignore"):
            cosines, values = (
                np.cos(values),
                np.concatenate([np.sin(values[:, :1]), values[:, 1:]], 1),
            )
    scale = rows * jets**2
    threads = count_threads(scale * max(tables.work, default=0) // (1 if lanes == 1 else 2))
    sums = np.zeros((threads, rows, jets, count * (kind in (job.UNROTATE, job.OBSERVE))))
    stride = buffers.aligned(job.scratch_bytes(tables.tile, jets, planes, lanes, state.itemsize))
    scratch = buffers.borrow(threads * stride)
    routine = load_kernel(f"{__package__}.kernel", job.FermionJob, 8 * state.itemsize, lanes)
    fields = (
        *(kind, tables.has_transposes, rows, jets, planes, size, tables.n_bytes),
        *(state.ctypes.data, other.ctypes.data),
        *(count, values.ctypes.data, cosines.ctypes.data, jets * count * (len(values) > 1)),
        *(sums.ctypes.data, scratch.address, stride),
    )

    def run_parts(first_part: int, n_parts: int, first_pass: int, n_passes: int) -> None:
        passes = address_of(tables.passes) + 8 * len(job.Pass._fields) * first_pass
        record = array("q", (0, threads, first_part, n_parts, n_passes, passes, *fields))
        launch(routine, address_of(record), threads)

    if threads == 1 and scale * sum(tables.work) <= WORK_PER_LAUNCH:
        run_parts(0, 1, 0, len(tables.work))
    else:
        for number in range(len(tables.work))[:: -1 if kind == job.UNROTATE else 1]:
            n_parts = threads * (1 + scale * tables.work[number] // (threads * WORK_PER_LAUNCH))
            for first in range(0, n_parts, threads):
                run_parts(first, n_parts, number, 1)
    buffers.give_back(scratch)
    return sums[0] if threads == 1 else sums.sum(0)
