"""What a simulator answers.

A simulator evaluates a Program over numbers with k extra units e_i, where e_i**2 = 0. Such a number
(a jet) has 2**k components, one per subset of the units, indexed by the subset's bitmask. k = 0 is
ordinary arithmetic, and each unit carries one more directional derivative.

Every tensor here is real and holds (rows, jets, size) numbers in that order, whatever its shape. An
input that holds only (jets, size) numbers is shared by all rows, and its gradient is their sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qtorch.devices.program import Program


class Task(NamedTuple):
    """A program and the extent of one run of it."""

    program: Program
    rows: int
    jets: int
    dtype: torch.dtype
    device: torch.device
    shapes: tuple[tuple[int, ...], ...]
    """The shape to give each readout's output."""

    def as_rows(self, tensor: Tensor, size: int) -> Tensor:
        """Return a tensor in the shape (rows, jets, size), or (1, jets, size) if it is shared."""
        rows, jets = self.rows, self.jets
        return tensor.reshape(1 if tensor.numel() == jets * size else rows, jets, size)


def take_rows(tensors: Sequence[Tensor], rows: slice | Tensor) -> list[Tensor]:
    """Select along the first axis. A tensor with one row is shared, and stays whole."""
    return [tensor if len(tensor) == 1 else tensor[rows] for tensor in tensors]


def as_gradient(by_row: Tensor, tensor: Tensor) -> Tensor:
    """Return an input's gradient from that of each row."""
    total = by_row if by_row.numel() == tensor.numel() else by_row.sum(0)
    return total.reshape(tensor.shape).detach()


class Simulator(Protocol):
    """Holds no state between calls but caches, so that threads can share it."""

    def __hash__(self) -> int: ...

    def place(self, device: torch.device) -> torch.device:
        """Return the device on which to simulate when the caller's tensors are on `device`."""

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        """Return one fresh tensor per readout, and a memo.

        `keep` announces a `backward` with the same inputs. The memo, which may be None, spares one
        such call some work and is used up by it.
        """

    def backward(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        memo: object = None,
    ) -> list[Tensor]:
        """Return the gradient of sum(cotangents * outputs) by each input, in that input's shape.

        Products are products of jets. Memory must not grow with the program's depth.
        """


def jet_products(jets: int) -> Iterator[tuple[int, int, int]]:
    """Yield each (whole, left, right) for which (a * b)[whole] has the term a[left] * b[right].

    `whole` descends and each one starts with left = 0, so b can be overwritten with the product.
    """
    for whole in reversed(range(jets)):
        right = whole
        while True:
            yield whole, whole ^ right, right
            if right == 0:
                break
            right = (right - 1) & whole
