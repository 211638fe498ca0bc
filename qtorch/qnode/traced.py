"""A QNode's call as one node of the graph that `torch.compile` captures."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import torch_private
from qtorch.qnode.cache import BY_KEY


@torch.compiler.allow_in_graph
def _evaluate(key: str, weak: tuple[int, ...], *tensors: Tensor) -> tuple[Any, ...]:
    with torch_private.dual_level_noticed(tensors):
        return tuple(BY_KEY[key].evaluate(tensors, weak))


def call_in_graph(key: str, values: list[Any]) -> Any:
    """Return the results. The compiler traces this, and so converts numbers as it knows best."""
    weak = tuple(i for i, value in enumerate(values) if not isinstance(value, (Tensor, np.ndarray)))
    tensors = [
        torch.tensor(value, dtype=torch.float64) if index in weak else torch.as_tensor(value)
        for index, value in enumerate(values)
    ]
    return _evaluate(key, weak, *tensors)
