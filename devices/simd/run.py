"""Decides how a task is laid out in lanes, tiles and threads, and launches the kernel on it."""

from __future__ import annotations

from array import array
from itertools import accumulate

import numpy as np

from qtorch.devices.simd import host, tables
from qtorch.devices.simd.build import get_kernel
from qtorch.devices.simd.plan import Layout, Plan
from qtorch.devices.simd.threads import Routine, launch
from qtorch.devices.simulator import Task

ROWS_PER_THREAD = 4096
"""A thread is worth waking for this many visits to a row."""

SOLO_BYTES = 2 << 20
"""Up to this size of state, each thread may work on a state of its own."""

KEPT_BATCH_BYTES, KEPT_STATE_BYTES = 32 << 20, 1 << 30
"""A batch's final states, or a single one, are kept for the backward pass up to these sizes."""

_ALIGNMENT = 128


def choose_layout(task: Task, threads: int) -> Layout:
    program, itemsize = task.program, task.dtype.itemsize
    vector_bytes = host.vector_bits() // 8
    lanes = vector_bytes // itemsize
    row_bits = program.n_wires - (lanes.bit_length() - 1)
    # A tile of the state and one of the costate fill half of the cache.
    tile_bits = (host.cache_bytes() // (8 * vector_bytes * task.jets)).bit_length() - 1
    padded_rows = -(-task.rows // lanes) * lanes
    # Wires in the lanes cost exchanges and further copies, but they leave no lane empty.
    spread = row_bits >= max(program.widest, tables.CHUNK_BITS) and (
        program.n_wires > tile_bits or 3 * task.rows < 2 * padded_rows
    )
    if spread and task.rows < threads:  # a tile for each thread, while tiles stay worth a launch
        tile_bits = min(tile_bits, max(row_bits - (threads - 1).bit_length(), 9))
    return Layout(lanes, spread, tile_bits, task.jets, itemsize)


class Buffer:
    """Uninitialised, aligned memory. NumPy asks for huge pages for a large array; torch does not."""

    __slots__ = ("_array", "address")

    def __init__(self, size: int) -> None:
        self._array = np.empty(size + _ALIGNMENT, np.uint8)
        self.address: int = -(-self._array.ctypes.data // _ALIGNMENT) * _ALIGNMENT


class Run:
    """All that is the same for each call with one task and one number of threads."""

    def __init__(self, plan: Plan, rows: int, threads: int) -> None:
        lanes, spread, _, jets, itemsize = plan.layout
        self.plan, self.rows = plan, rows
        self.groups = rows if spread else -(-rows // lanes)
        row_bytes = 2 * lanes * itemsize
        self.state_bytes = jets * plan.state_rows * row_bytes
        tiles = plan.state_rows // plan.tile_rows
        self.team = tiles > 1 and (self.state_bytes > SOLO_BYTES or self.groups < threads)
        worthwhile = self.groups * plan.cost * jets // ROWS_PER_THREAD
        self.tasks = max(1, min(threads, tiles if self.team else self.groups, worthwhile))
        self.working_bytes = self.state_bytes * (1 if self.team else self.tasks)
        self.kept_bytes = self.groups * self.state_bytes
        self.may_keep = self.kept_bytes <= (KEPT_STATE_BYTES if rows == 1 else KEPT_BATCH_BYTES)

        double_bytes = 8 * lanes
        sizes = tables.Worker(
            tile=jets * plan.tile_stride * row_bytes,
            cotile=jets * plan.tile_stride * row_bytes,
            coefficients=jets * plan.slots * row_bytes,
            spare=plan.spare_rows * row_bytes,
            spectrum=tables.CHUNK * lanes * itemsize,
            overlaps=jets * plan.slots * double_bytes,
            sums=jets * plan.n_sums * double_bytes,
            angle=jets * double_bytes,
            quaternion=jets * max(4, 2 * plan.table_rows) * double_bytes,
            lane_rows=8 * lanes,
        )
        aligned = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes * self.tasks)
        *offsets, self.scratch_bytes = accumulate(aligned, initial=0)
        self._worker_offsets = np.array(offsets, np.int64)
        self._routine: Routine | None = None

    def launch(
        self,
        stages: tuple[int, int],
        arrays: list[int],
        batched_sources: int,
        kept: Buffer | None,
        backward: bool,
    ) -> None:
        """Run some stages. `arrays` holds the fields of the Arrays, one after another."""
        if self._routine is None:
            layout = self.plan.layout
            self._routine = Routine(get_kernel(8 * layout.itemsize, layout.lanes).address)
        scratch = Buffer(self.scratch_bytes + self.working_bytes * (backward + (kept is None)))
        costates = scratch.address + self.scratch_bytes
        states = kept.address if kept else costates + self.working_bytes * backward
        workers = self._worker_offsets + scratch.address
        shared = array("q", [0, *arrays])
        next_task = shared.buffer_info()[0]
        rest = (
            next_task,
            self.tasks,
            self.team,
            self.rows,
            batched_sources,
            self.plan.address,
            workers.ctypes.data,
            next_task + 8,
            states,
            costates,
            kept is not None,
        )
        if self.team and self.tasks > 1:
            ranges = [
                (stage, stage + 1, group, group + 1)
                for group in range(self.groups)
                for stage in range(*stages)
            ]
        else:
            ranges = [(*stages, 0, self.groups)]
        for fields in ranges:
            job = array("q", fields + rest)
            shared[0] = 0
            launch(self._routine, job.buffer_info()[0], self.tasks)
