"""What the plan of a measurement depends on, and what it consists of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qtorch.devices import program as ir
from qtorch.interface.call import Call

Finish = Callable[[Tensor, Sequence[Tensor], Call], Any]
"""From a readout's output, the QNode's live tensors and the call, to a measurement's result."""

Hold = Callable[[Tensor, int], int]
"""Registers a live tensor with so many dimensions of its own, and returns its place."""


class Setting(NamedTuple):
    """What a measurement's plan depends on."""

    n_wires: int
    registers: Mapping[str, range]
    blank_bits: frozenset[int]
    """The classical wires that nothing is measured into."""
    shift: bool
    shots: int | None
    normed: bool
    """Whether the state's norm is 1 whatever the inputs, and so has no derivative."""
    mixed_by: str | None
    """An instruction after which the circuit has no statevector."""
    is_density: bool
    misreads: bool
    width: int
    """The wires of the simulated state, which include those that hold outcomes."""


class Output(NamedTuple):
    readout: ir.Readout
    shape: tuple[int, ...]
    """Of the readout's output, after the batch shape."""
    finish: Finish | None = None
