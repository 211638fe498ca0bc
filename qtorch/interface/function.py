"""The autograd Function over a simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtorch import torch_private
from qtorch.interface import adjoint, shift
from qtorch.interface.batching import run_mapped
from qtorch.interface.call import Call, evaluate


class TorchInterface(torch.autograd.Function):
    """The autograd Function through which every QNode calls its simulator.

    It is applied either to a circuit or to a circuit's gradient. The backward pass of the first is
    the vector-Jacobian path, and that of the second is the Hessian path. Both apply this Function
    again, so derivatives are exact at every order. Their results land on the upstream gradient's
    device, whichever device simulated them.

    QNode applies it for you. The arguments of `apply` are not a public interface.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, memo = evaluate(call, tensors, keep=call.shift is None)
        _remember(ctx, call, tensors, memo)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors = ctx.call, ctx.saved_tensors
        memo = ctx.memos.pop() if ctx.memos else None

        def run_with_memo(call: Call, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            return run(call, tensors, memo)

        gradients: Sequence[Tensor | None]
        if all(gradient is None for gradient in upstream):
            gradients = [None] * len(tensors)
        elif call.shift is not None:
            gradients = shift.pull(run, call, tensors, upstream, ctx.needs_input_grad[1:])
        elif call.gradient:
            gradients = adjoint.hessian_vector(
                run, call, tensors, upstream, ctx.needs_input_grad[1:]
            )
        else:
            gradients = adjoint.vector_jacobian(run_with_memo, call, tensors, upstream)
        return None, *gradients


def _remember(ctx: Any, call: Call, tensors: Sequence[Tensor], memo: object) -> None:
    ctx.call, ctx.memos = call, [] if memo is None else [memo]
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


class TransformedTorchInterface(TorchInterface):
    """The same for forward mode and `torch.func`, whose protocol doubles the cost of a call."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(evaluate(call, tensors)[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:], None)
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        push = adjoint.push if ctx.call.shift is None else shift.push
        with torch_private.forward_mode_enabled():
            primals = [torch_private.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            return tuple(push(run, ctx.call, primals, tangents))

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], call: Call, *tensors: Tensor) -> tuple[Any, Any]:
        mapped = [dim is not None for dim in dims[1:]]
        fronted = [
            t if d is None else t.movedim(d, 0) for t, d in zip(tensors, dims[1:], strict=True)
        ]
        results = run_mapped(run, call, fronted, mapped, info.batch_size)
        return tuple(results), (0,) * len(results)


def _run_vectorized(call: Call, tensors: Sequence[Tensor], level: int) -> list[Tensor]:
    """`vectorize=True` hides requires_grad from a Function, so its batch is taken off first."""
    exposed = [torch_private.remove_legacy_batch(tensor, level) for tensor in tensors]
    count = next(tensor.shape[0] for tensor in exposed if tensor is not None)
    fronted = [old if new is None else new for old, new in zip(tensors, exposed, strict=True)]
    results = run_mapped(run, call, fronted, [new is not None for new in exposed], count)
    return [torch_private.add_legacy_batch(result, level) for result in results]


def run(call: Call, tensors: Sequence[Tensor], memo: object = None) -> Sequence[Tensor]:
    """Answer a call differentiably, by the cheapest route that is exact for these tensors."""
    needs_grad = False
    for tensor in tensors:
        if torch_private.is_legacy_batched(tensor):
            return _run_vectorized(call, tensors, torch_private.legacy_level(tensor))
        needs_grad = needs_grad or tensor.requires_grad
    results: Sequence[Tensor]
    if torch_private.is_transformed(tensors):
        results = TransformedTorchInterface.apply(call, *tensors)
    elif needs_grad and torch.is_grad_enabled():
        results = TorchInterface.apply(call, *tensors)
    else:
        results, _ = evaluate(call, tensors, False, memo)
    return results
