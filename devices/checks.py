"""Checks of values, which also hold under transforms and in compiled graphs."""

from __future__ import annotations

import torch
from torch import Tensor

from qtorch.devices import torch_private

LARGEST_NORM = 1e6


def refuse_where(is_wrong: Tensor, values: Tensor, message: str) -> None:
    """Raise `message`, with the first wrong value for its {}."""
    wrong = torch_private.peek(is_wrong, torch.bool)
    if wrong is None:
        torch_private.assert_in_graph(~is_wrong, message.format("another value"))
    elif wrong.any():
        value = torch_private.peek(values, torch.float64)[wrong][0]
        raise ValueError(message.format(f"{value:.6g}"))


def require_small_norm(norms: Tensor) -> None:
    """Raise for an exponent so large that rounding, which grows with it, would show."""
    refuse_where(
        (norms > LARGEST_NORM) & norms.isfinite(),
        norms,
        "evolve: the time and the sum of the coefficients' sizes may multiply to "
        f"{LARGEST_NORM:g}; got {{}}",
    )
