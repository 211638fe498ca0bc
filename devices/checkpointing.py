"""Decides when autograd should recompute a simulator's states, rather than save them all.

With a checkpoint at every sqrt(m)-th of m steps, a gradient takes O(sqrt(m)) states and one more
forward pass: Chen et al., arXiv:1604.06174.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from qtorch.devices import memory, torch_private
from qtorch.devices.simulator import Task

KEPT_BYTES = 64 << 20
"""Checkpointing starts when autograd would save more than this."""

T = TypeVar("T")


def segments_of(steps: Sequence[T]) -> list[Sequence[T]]:
    """Divide m steps into about sqrt(m) segments."""
    stride = math.ceil(math.sqrt(len(steps))) or 1
    return [steps[first : first + stride] for first in range(0, len(steps), stride)]


def may_checkpoint(task: Task, inputs: Sequence[Tensor], row_bytes: int, subject: str) -> bool:
    """Return whether autograd is recording, in a way that allows checkpoints.

    A `torch.func` transform does not. There, this raises MemoryError unless all the states fit.

    Args:
        row_bytes: the memory of one row's states, without checkpoints.
        subject: what those states are, for the error message.
    """
    if not (torch.is_grad_enabled() and torch_private.have_memory(inputs)):
        return False
    if torch_private.are_plain(inputs, task.device):
        return any(each.requires_grad for each in inputs)
    if (under := torch_private.transforms_of(inputs)).is_recorded:
        rows = task.rows * math.prod(size for _, size in under.batches) << under.tangents
        advice = "torch.func keeps more of them than torch.autograd does"
        memory.require(rows * row_bytes, task.device, subject, advice)
    return False
