"""Which values torch, Autograd or JAX is following, and how to refuse them a derivative."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import numpy as np
import pennylane as qml
import torch
from autograd.extend import defjvp, defvjp, primitive
from autograd.tracer import isbox
from torch import Tensor

from qtorch.devices import torch_private


def is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and not torch_private.is_constant(value)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def is_jax(value: Any) -> bool:
    return type(value).__module__.startswith("jax")


def is_traced(value: Any) -> bool:
    """Whether it must reach torch through Autograd or JAX. Under `jit`, so must JAX's constants."""
    return isbox(value) or is_jax(value)


def is_variable(value: Any) -> bool:
    """Whether a derivative by the value may be asked for."""
    if is_live(value) or isbox(value) or is_symbolic(value):
        return True
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


def _in_torch(value: Tensor, refuse: Any) -> Tensor:
    class Refusal(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda value: value.real.new_zeros(()))
        backward = jvp = staticmethod(refuse)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            pass

    return Refusal.apply(value)


def _in_autograd(value: Any, refuse: Any) -> Any:
    zero = primitive(lambda _: 0.0)
    defvjp(zero, lambda *_: refuse)
    defjvp(zero, refuse)
    return zero(value)


def _in_jax(value: Any, is_singular: Any, refuse: Any) -> Any:
    import jax

    def check(flag: Any) -> Any:
        return refuse() if flag else np.zeros((), np.float32)

    def push(primals: Any, tangents: Any) -> Any:
        if not qml.math.is_abstract(flag := primals[1]):
            check(flag)
        result = jax.ShapeDtypeStruct((), np.float32)
        checked = jax.pure_callback(check, result, flag, vmap_method="sequential")
        return zero(*primals), checked.astype(float) * tangents[0].real.sum().astype(float)

    zero = jax.custom_jvp(lambda *_: jax.numpy.zeros(()))
    zero.defjvp(push)
    return zero(value, is_singular)


def refuse_derivative(value: Any, is_singular: Any, message: str) -> list[Any]:
    """Return gates without effect whose derivative by `value` raises, if any of `is_singular`.

    The circuit's value, and its derivatives by everything else, stay available.
    """

    def refuse(*_: Any) -> NoReturn:
        raise ValueError(message)

    if not is_variable(value) or is_symbolic(value):
        return []
    if isinstance(is_singular, Tensor):
        is_singular = torch_private.peek(is_singular, torch.bool)
    if qml.math.is_abstract(is_singular):
        return [qml.GlobalPhase(_in_jax(value, is_singular.any(), refuse))]
    if not np.any(is_singular):
        return []
    if isinstance(value, Tensor):
        return [qml.GlobalPhase(_in_torch(value, refuse))]
    zero = _in_autograd(value, refuse) if isbox(value) else _in_jax(value, True, refuse)
    return [qml.GlobalPhase(zero)]
