"""A QNode's call as one node of the graph that `torch.compile` captures."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from qtorch.qnode.evaluator import Evaluator


@torch.compiler.allow_in_graph
def _evaluate(key: str, *values: Any) -> tuple[Any, ...]:
    return tuple(Evaluator.registry[key].evaluate(values))


def call_in_graph(key: str, values: list[Any]) -> Any:
    return _evaluate(key, *[torch.from_numpy(v) if isinstance(v, np.ndarray) else v for v in values])
