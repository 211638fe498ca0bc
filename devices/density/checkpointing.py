"""Gradient checkpointing between the stages of a density-matrix simulation, and its memory cost.

Autograd would save a density matrix or more for each of the m stages of plan.py. A stage is one
step (a gate or channel) that torch applies, or several that one call of the compiled kernel
applies. If the saved states exceed a limit, the stages run in segments of sqrt(m) under
`torch.utils.checkpoint`, which saves only the state between segments and recomputes the others:
Chen et al., arXiv:1604.06174. Within a stage that is one kernel call, schedule.py does the same for
the steps.

A row is one sample of the batch. Sizes count the real numbers in one row, such as 4**n for the
Pauli coefficients of n qubits, whose state has the shape (rows or 1, 4, ..., 4). A task's `jets`
counts the derivative components of each number, and is 1 for plain values.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from qtorch.devices import checkpointing, ir
from qtorch.devices.checkpointing import may_checkpoint, segments_of
from qtorch.devices.density.launcher import count_arenas
from qtorch.devices.density.plan import DensityPlan
from qtorch.devices.density.schedule import checkpoint_stride, count_kept
from qtorch.devices.simulator import Task

_WORKING_COPIES = 4


def arena_bytes(task: Task, sizes: list[int], gradient: bool) -> int:
    """Return the bytes of the kernel's scratch memory, given the state's size after each step."""
    number_bytes = task.jets * task.dtype.itemsize
    numbers = (
        count_kept(sizes, checkpoint_stride(sizes, number_bytes)) if gradient else 2 * max(sizes)
    )
    return count_arenas(task.rows, max(sizes) * number_bytes) * numbers * number_bytes


class CheckpointPlan:
    """A plan's stages, their division into checkpointed segments, and the memory that they take."""

    def __init__(self, plan: DensityPlan, has_kernel: bool) -> None:
        self.stages = stages = plan.stages(has_kernel)
        runs = [plan.fused_in(stage) for stage in stages if stage.is_one_kernel_call]
        in_runs = {step for run in runs for step in run}
        self.step_groups = runs + [[step] for step in plan.fused if step not in in_runs]
        """The FusedChannels of each kernel call, and each other one in a group of its own."""
        self.kernel_sizes = [
            [plan.sizes[index] for index in stage.steps if plan.steps[index] in in_runs]
            for stage in stages
            if stage.is_one_kernel_call
        ]
        """For each kernel call, the size of the state after each of its steps."""
        ends = [plan.sizes[stage.steps[-1]] for stage in stages]
        kept = [
            size * (1 if stage.is_one_kernel_call else plan.saved_copies[stage.steps[0]])
            for stage, size in zip(stages, ends, strict=True)
        ]
        self.segments = segments_of(stages)
        self.working = _WORKING_COPIES * max([*kept, *plan.end_numbers])
        """The size of the temporaries of the largest stage."""
        self.total = sum(kept) + sum(plan.end_numbers)
        """The size of all that autograd saves without checkpointing."""
        largest = max(map(sum, segments_of(kept)), default=0)
        self._least = sum(each[-1] for each in segments_of(ends)) + largest + sum(plan.end_numbers)

    def kept(self, task: Task) -> int:
        """Return the size of all that autograd saves, with checkpointing if the task needs it."""
        is_small = task.rows * task.dtype.itemsize * self.total <= checkpointing.KEPT_BYTES
        return self.total if is_small or task.jets > 1 else min(self._least, self.total)

    def should_checkpoint(self, task: Task, inputs: Sequence[Tensor]) -> bool:
        """Return whether to checkpoint, which is done only for a gradient, if it saves memory."""
        size = (self.total + self.working) * task.dtype.itemsize
        subject = f"the density matrices of {task.program.n_wires} qubits"
        return may_checkpoint(task, inputs, size, subject) and self.kept(task) < self.total


def checkpoint_plan_of(program: ir.Program, plan: DensityPlan, has_kernel: bool) -> CheckpointPlan:
    return program.derive((CheckpointPlan, has_kernel), lambda: CheckpointPlan(plan, has_kernel))
