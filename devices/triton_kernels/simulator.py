"""The Simulator contract on the Triton kernels: devices, memory, and batches in portions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from qtorch.devices import hardware, memory
from qtorch.devices.simulator import Task, as_gradient, take_rows
from qtorch.devices.torch_ops import TorchSimulator
from qtorch.devices.triton_kernels.launches import Evolution
from qtorch.devices.triton_kernels.plan import Plan

TILE_BITS = 11
"""A thread holds four amplitudes, and the backward kernel has registers for 16 warps of them."""

WORKING_BYTES = 1 << 30
"""A batch runs in portions of about this size. One that fits is kept for the backward pass."""

_READOUT_COPIES = 4
"""The states' worth of temporaries that probabilities and amplitudes take, in torch operations."""

_INTERPRETED = triton.knobs.runtime.interpret


def _as_rows(task: Task, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    """Return tensors of shape (rows or 1, size) whose memory holds their numbers in order."""
    result = []
    for tensor, size in zip(tensors, sizes, strict=True):
        if tensor.dtype != task.dtype or tensor.device != task.device:
            raise TypeError(
                f"expected {task.dtype} on {task.device}; got {tensor.dtype} on {tensor.device}"
            )
        tensor = task.as_rows(tensor.detach(), size).flatten(1)
        # The address is 0 for the lazy zeros that forward mode makes.
        if not tensor.data_ptr() or not tensor.is_contiguous() or tensor.is_neg():
            tensor = torch.empty(tensor.shape, dtype=task.dtype, device=task.device).copy_(tensor)
        result.append(tensor)
    return result


def _on(device: torch.device) -> Any:
    """Triton launches on the current device, and on that device's current stream."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class _Job:
    """A task's plan, with its tables on the task's device."""

    def __init__(self, task: Task, bits: int, inputs: Sequence[Tensor]) -> None:
        derived, device = task.program.derived, task.device
        shared = tuple(len(tensor) == 1 for tensor in inputs)
        if (key := (Plan, bits, shared, device)) not in derived:
            plan = Plan(task.program, bits, shared)
            tables = [torch.from_numpy(table).to(device) for table in (plan.integers, plan.reals)]
            derived[key] = plan, tuple(tables)
        self._task, self._inputs = task, inputs
        self._plan, self._tables = derived[key]
        if device.type == "cuda":  # so that they outlive this work if the program is dropped
            for table in self._tables:
                table.record_stream(torch.cuda.current_stream(device))

    def portions(self, gradient: bool) -> list[slice]:
        """Split the rows, and raise unless one portion and all results fit."""
        task, plan, program = self._task, self._plan, self._task.program
        state, chunks = memory.state_bytes(task), 1 << program.n_wires - plan.bits
        sums = max(
            (r.size for r, s in zip(program.readouts, plan.sums, strict=True) if s), default=0
        )
        per_row = state * (1 + gradient + _READOUT_COPIES * (None in plan.sums))
        per_row += 8 * (10 * plan.n_slots + 3 * plan.n_turns + chunks * sums)
        count = min(max(WORKING_BYTES // per_row, 1), task.rows)
        results = 2 * memory.output_bytes(task)
        if gradient:
            per_row += state // 4  # the tiles' moments
            results += 2 * task.rows * sum(program.input_sizes) * task.dtype.itemsize
        memory.require_for(task, count * per_row + results, gradient)
        return [slice(i, min(i + count, task.rows)) for i in range(0, task.rows, count)]

    def evolve(self, rows: slice) -> Evolution:
        task = self._task._replace(rows=rows.stop - rows.start)
        return Evolution(task, self._plan, self._tables, take_rows(self._inputs, rows))


def _join(portions: Sequence[Sequence[Tensor]]) -> Iterator[Tensor]:
    for parts in zip(*portions, strict=True):
        yield torch.cat(parts) if len(parts) > 1 else parts[0]


class TritonSimulator:
    """Leaves higher orders, and an operation wider than a tile, to the `torch` simulator."""

    def __init__(self, tile_bits: int = TILE_BITS) -> None:
        self._tile_bits, self._general = tile_bits, TorchSimulator()

    def place(self, device: torch.device) -> torch.device:
        if device.type in ("cuda", "meta") or (_INTERPRETED and device.type == "cpu"):
            return device
        if not torch.cuda.is_available():
            raise ValueError(
                f'simulator="triton" needs a CUDA device, and the devices here are '
                f'{hardware.describe()}; use "auto", "simd" or "torch"'
            )
        return hardware.as_device("cuda")

    def _bits(self, task: Task, gradient: bool) -> int | None:
        bits = min(self._tile_bits, task.program.n_wires)
        if task.jets > 1 or task.program.widest > bits:
            return None
        # This comes first because a plan's masks have room only for a state that can exist.
        memory.require_for(task, memory.state_bytes(task) * (1 + gradient), gradient)
        return bits

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        if (bits := self._bits(task, keep)) is None:
            return self._general.forward(task, inputs, keep)
        with _on(task.device):
            job = _Job(task, bits, _as_rows(task, inputs, task.program.input_sizes))
            portions, memo = job.portions(keep), None
            if keep and len(portions) == 1 and memory.state_bytes(task) <= WORKING_BYTES:
                memo = job.evolve(portions[0])
            outputs = _join([(memo or job.evolve(rows)).outputs() for rows in portions])
            return [o.reshape(s).detach() for o, s in zip(outputs, task.shapes, strict=True)], memo

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        if (bits := self._bits(task, True)) is None:
            return self._general.backward(task, inputs, cotangents)
        with _on(task.device):
            weights = _as_rows(task, cotangents, task.program.output_sizes)
            if memo is not None:
                portions = [memo.gradients(weights)]
            else:
                job = _Job(task, bits, _as_rows(task, inputs, task.program.input_sizes))
                portions = [
                    job.evolve(r).gradients(take_rows(weights, r)) for r in job.portions(True)
                ]
            return [as_gradient(*pair) for pair in zip(_join(portions), inputs, strict=True)]
