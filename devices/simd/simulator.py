"""The Simulator contract on the SIMD kernel: checks the tensors, and hands over their addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qtorch.devices import memory
from qtorch.devices.program import Expectations, Program
from qtorch.devices.simd.plan import Plan
from qtorch.devices.simd.run import Buffer, Run, choose_layout
from qtorch.devices.simd.tables import source_bit
from qtorch.devices.simulator import Task

_CPU = torch.device("cpu")
_CACHED_RUNS = 64


class _Arrays:
    """Collects the kernel's Array records, and keeps the tensors that they point into alive."""

    __slots__ = ("batched_sources", "fields", "run", "task", "tensors")

    def __init__(self, task: Task, run: Run) -> None:
        self.task, self.run = task, run
        self.fields: list[int] = []
        self.tensors: list[Tensor] = []
        self.batched_sources = 0

    def add_given(self, tensor: Tensor, size: int, totals: bool = False) -> Tensor | None:
        """Add a tensor for the kernel to read. With `totals`, return room for its gradient."""
        task = self.task
        row_size, count = task.jets * size, tensor.numel()
        if tensor.dtype != task.dtype or not tensor.is_cpu:
            raise TypeError(
                f"expected {task.dtype} on the CPU; got {tensor.dtype} on {tensor.device}"
            )
        if count != row_size and count != task.rows * row_size:
            raise ValueError(f"expected {task.rows} rows of {row_size} numbers; got {count} in all")
        if tensor.is_neg() or not tensor.is_contiguous():
            tensor = tensor.resolve_neg().contiguous()
        address = tensor.data_ptr()
        if address == 0 and count:  # torch's lazy zero tensors, which forward mode makes
            tensor = torch.zeros(count, dtype=task.dtype, device=_CPU).view(tensor.shape)
            address = tensor.data_ptr()
        self.tensors.append(tensor)
        row_stride = 0 if count == row_size else row_size
        if row_stride:
            self.batched_sources |= source_bit(len(self.tensors) - 1)
        if totals:
            return self.add_totals(tensor.shape, size, row_stride, address)
        self.fields += address, 0, size, row_stride, 0
        return None

    def add_totals(self, shape: Sequence[int], size: int, row_stride: int, data: int = 0) -> Tensor:
        """Add float64 sums, with a copy per task if tasks would add to the same ones."""
        tasks = self.run.tasks
        if tasks > 1 and (self.run.team or row_stride == 0):
            totals = torch.zeros((tasks, *shape), dtype=torch.float64, device=_CPU)
            self.fields += data, totals.data_ptr(), size, row_stride, totals.numel() // tasks
        else:
            totals = torch.zeros(shape, dtype=torch.float64, device=_CPU)
            self.fields += data, totals.data_ptr(), size, row_stride, 0
        return totals

    def add_result(self, shape: Sequence[int], size: int) -> Tensor:
        """Add an array whose every entry belongs to one task."""
        result = torch.zeros(shape, dtype=self.task.dtype, device=_CPU)
        self.fields += result.data_ptr(), 0, size, self.task.jets * size, 0
        return result


def _finish(totals: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if totals.ndim > len(shape):
        totals = totals.sum(0)
    return totals if totals.dtype == dtype else totals.float()


class SimdSimulator:
    name = "simd"

    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[Program, tuple[dict[Any, Plan], dict[Any, Run]]]
        self._caches = WeakKeyDictionary()

    def place(self, device: torch.device) -> torch.device:
        return _CPU

    def _get_run(self, task: Task, gradient: bool) -> Run:
        program, threads = task.program, torch.get_num_threads()
        plans, runs = self._caches.get(program) or self._caches.setdefault(program, ({}, {}))
        key = task.rows, task.jets, task.dtype, threads
        run = runs.get(key)
        if run is None:
            # This comes first because a plan's masks have room only for a state that can exist.
            memory.require_for(task, memory.state_bytes(task) * (1 + gradient), gradient)
            layout = choose_layout(task, threads)
            plan = plans.get(layout) or plans.setdefault(layout, Plan(program, layout))
            if len(runs) >= _CACHED_RUNS:
                runs.clear()
            run = runs[key] = Run(plan, task.rows, threads)
        return run

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        program, run = task.program, self._get_run(task, keep)
        needed = run.scratch_bytes + run.working_bytes * (1 + keep) + memory.output_bytes(task)
        memory.require_for(task, needed, keep)
        arrays = _Arrays(task, run)
        for tensor, size in zip(inputs, program.input_sizes, strict=True):
            arrays.add_given(tensor, size)
        outputs = []
        for readout, size, shape in zip(
            program.readouts, program.output_sizes, task.shapes, strict=True
        ):
            if math.prod(shape) != task.rows * task.jets * size:
                raise ValueError(f"shape {shape} does not hold {task.rows} rows of {size} outputs")
            if type(readout) is Expectations:
                outputs.append(arrays.add_totals(shape, size, task.jets * size))
            else:
                outputs.append(arrays.add_result(shape, size))
        kept = Buffer(run.kept_bytes) if keep and run.may_keep else None
        run.launch(run.plan.forward, arrays.fields, arrays.batched_sources, kept, False)
        results = [_finish(*pair, task.dtype) for pair in zip(outputs, task.shapes, strict=True)]
        return results, (run, kept) if kept else None

    def backward(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        memo: Any = None,
    ) -> list[Tensor]:
        program = task.program
        run, kept = memo or (self._get_run(task, True), None)
        needed = run.scratch_bytes + run.working_bytes * (1 if kept else 2)
        if program.start is not None:
            needed += task.rows * memory.state_bytes(task)
        memory.require_for(task, needed, True)
        arrays = _Arrays(task, run)
        totals = [
            arrays.add_given(tensor, size, totals=source != program.start)
            for source, (tensor, size) in enumerate(zip(inputs, program.input_sizes, strict=True))
        ]
        batched_sources = arrays.batched_sources
        for tensor, size in zip(cotangents, program.output_sizes, strict=True):
            arrays.add_given(tensor, size)
        if program.start is not None:
            start, size = inputs[program.start], program.input_sizes[program.start]
            is_shared = start.numel() != task.rows * task.jets * size
            shape = (task.rows, *start.shape) if is_shared else start.shape
            totals[program.start] = arrays.add_result(shape, size)
        stages = run.plan.backward_from_final_state if kept else run.plan.backward
        run.launch(stages, arrays.fields, batched_sources, kept, True)
        return [
            _finish(total, tensor.shape, task.dtype)
            for total, tensor in zip(totals, inputs, strict=True)
            if total is not None
        ]
