"""Keeps Dynamo, the tracer of `torch.compile`, out of code that builds or plans a circuit.

Dynamo replaces NumPy's arrays with tensors, which SciPy and conversions to bytes cannot take.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Make a compiled caller break its graph, and run the function as plain Python.

    Unlike `torch.compiler.disable`, this does not import Dynamo, which takes seconds.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
