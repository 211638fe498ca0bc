"""Wrappers for the private parts of torch that qtorch uses.

Most of them tell which transforms (`torch.func`, forward mode, vectorized gradients, tracing) act
on a tensor, since a kernel may read only plain memory. A "legacy batch" is the hidden batch axis of
`vectorize=True` and `is_grads_batched=True`. tests/devices/test_torch_private.py pins what each
wrapper does, so that a change in torch shows there first.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_functorch = torch._C._functorch
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_LEGACY_LEVELS = 64
_BUILTINS = [(builtins, "min", min), (builtins, "max", max), (math, "pow", math.pow)]
_META = torch.device("meta")
transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack

is_legacy_batched = _functorch.is_legacy_batchedtensor
"""Whether a tensor is batched by `vectorize=True` or `is_grads_batched=True`."""

is_jit_tracing = torch._C._is_tracing
"""`torch.jit.is_tracing`, at a quarter of its cost."""

below_autograd = torch._C._AutoDispatchBelowAutograd
"""A context in which operators skip their kernels for autograd."""

_is_wrapped = _functorch.is_functorch_wrapped_tensor


def have_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors, and nothing is tracing or faking torch's operations."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta:
            return False
    return _count_dispatch_modes() == 0


def are_plain(tensors: Sequence[Any], device: torch.device) -> bool:
    """Whether these are tensors with memory on `device`, under no transform of any kind."""
    if transforms_active() or forward_ad._current_level >= 0 or _count_dispatch_modes():
        return False
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN_TYPES
            or _is_wrapped(tensor)
            or is_legacy_batched(tensor)
            or tensor.device != device
        ):
            return False
    return device != _META


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """Return a Function's `apply` without the wrapper that looks for `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_differentiated(tensor: Tensor) -> bool:
    """Whether reverse or forward mode follows this tensor, at any level of `torch.func`."""
    while _is_wrapped(tensor):
        if _functorch.is_gradtrackingtensor(tensor) and _has_derivative(tensor):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    return _has_derivative(tensor)


def _has_derivative(tensor: Tensor) -> bool:
    return tensor.requires_grad or has_tangent(tensor)


def has_tangent(tensor: Tensor) -> bool:
    return not _functorch.is_batchedtensor(tensor) and unpack_dual(tensor).tangent is not None


def unpack_dual(tensor: Tensor) -> Any:
    """Return a tensor's primal and tangent at level 0, the only level of forward mode.

    The level is explicit because a compiled graph enters it without updating Python's record.
    """
    return forward_ad.unpack_dual(tensor, level=0)


@contextmanager
def dual_level_noticed(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Tell Python of a level of forward mode that a compiled graph has entered."""
    hidden = forward_ad._current_level < 0 and any(map(has_tangent, tensors))
    forward_ad._current_level += hidden
    try:
        yield
    finally:
        forward_ad._current_level -= hidden


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor has memory, and belongs to no transform and no compiler."""
    return not torch.compiler.is_compiling() and have_memory([tensor]) and not _is_wrapped(tensor)


def is_constant(tensor: Tensor) -> bool:
    """Whether a copy of the tensor's numbers loses nothing that torch knows about it."""
    return (
        type(tensor) is Tensor
        and have_memory([tensor])
        and not _is_wrapped(tensor)
        and not _has_derivative(tensor)
    )


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor of which this one is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def embedded_rows(node: Any) -> Tensor | None:
    """Return the indices that an embedding's autograd node looked up.

    The result is None for any other node, and once a backward pass has freed the indices.
    """
    with suppress(RuntimeError):  # a backward pass has freed them
        return node._saved_indices.flatten().clone() if "Embedding" in node.name() else None
    return None


def assert_in_graph(holds: Tensor, message: str) -> None:
    """Make a graph that is being traced raise a RuntimeError on any run where `holds` is False."""
    is_tracing = torch.compiler.is_compiling() or (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )
    if not is_tracing:
        return
    if not transforms_active():
        torch._assert_async(holds.all(), message)
    elif not torch.compiler.is_dynamo_compiling():  # Dynamo cannot look under the wrappers
        *_, holds = _layers(holds)
        with torch._C._DisableFuncTorch():
            torch._assert_async(holds.all(), message)


def peek(tensor: Tensor, dtype: torch.dtype) -> Any:
    """Return the numbers under any `torch.func` wrappers as a NumPy array, or None if it has none.

    This is for checks. `vmap` adds axes of its own to the array, wherever it likes.
    """
    *_, tensor = _layers(tensor)
    if not have_memory([tensor]):
        return None
    with torch._C._DisableFuncTorch():
        # Its device may lack the dtype, and `numpy` would make the caller's storage unresizable.
        return tensor.detach().cpu().to(dtype, copy=True).numpy(force=True)


def plain_tensors() -> ExitStack:
    """Compute on ordinary tensors, even inside a transform or a trace."""
    stack = ExitStack()
    stack.enter_context(torch._C._DisableFuncTorch())
    stack.enter_context(_disable_current_modes())
    return stack


def forward_mode_enabled() -> AbstractContextManager[None]:
    """Turn forward mode back on inside a `jvp` rule, or jacfwd(jacfwd(f)) is silently wrong."""
    return forward_ad._set_fwd_grad_enabled(True)


@contextmanager
def original_builtins() -> Iterator[None]:
    """Put back the functions that `torch.export` replaces, since Numba fails on the others."""
    replaced = [(module, name, getattr(module, name)) for module, name, _ in _BUILTINS]
    try:
        for each in _BUILTINS:
            setattr(*each)
        yield
    finally:
        for each in replaced:
            setattr(*each)


def legacy_level(tensor: Tensor) -> int:
    """Return one of the levels at which a legacy-batched tensor is batched."""
    for level in range(1, _LEGACY_LEVELS):
        if remove_legacy_batch(tensor, level) is not None:
            return level
    raise NotImplementedError("qtorch cannot differentiate an empty batch of vectorized gradients")


def remove_legacy_batch(tensor: Tensor, level: int) -> Tensor | None:
    """Return the tensor with that level's batch as its first axis, or None if it has none."""
    if not is_legacy_batched(tensor):
        return None
    exposed: Tensor = torch._remove_batch_dim(tensor, level, 0, 0)  # empty if no such level
    return exposed if exposed.shape[0] else None


def add_legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def hooks_saved_tensors() -> bool:
    """Whether autograd's saved tensors go through hooks, as in a checkpoint and its second run."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_bound_to_thread() -> bool:
    """Whether a transform, a mode or a checkpoint is active, none of which another thread sees."""
    return (
        transforms_active()
        or _count_dispatch_modes() > 0
        or torch._C._len_torch_function_stack() > 0
        or hooks_saved_tensors()
    )


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dictionaries of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def bare_replica(module: torch.nn.Module, made: dict[torch.nn.Module, Any]) -> torch.nn.Module:
    """Copy a tree of modules as torch's `replicate` does, but without parameters.

    `made` maps each module that has been copied to its replica, and is filled in here.
    """
    if module not in made:
        replica = made[module] = module._replicate_for_data_parallel()
        replica.__dict__.pop("_compiled_call_impl", None)  # it would call the original
        for name, child in module._modules.items():
            replica._modules[name] = None if child is None else bare_replica(child, made)
    return made[module]


def restore_parameters(replica: torch.nn.Module) -> None:
    """Register a replica's weights as parameters. `replicate` leaves them as plain attributes."""
    for module in replica.modules():
        module._parameters.update(module.__dict__["_former_parameters"])


def size_hint(size: Any) -> int:
    """Return a size, or the example's if torch.compile has left it symbolic. It adds no guard."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)


class Transforms(NamedTuple):
    """The transforms on some tensors, which make operations larger than their shapes say."""

    batches: frozenset[tuple[int, int]]
    """The level and the size of each `vmap`."""
    tangents: int
    """How many levels of forward mode there are."""
    is_recorded: bool
    """Whether autograd records the operations for a backward pass."""


def _layers(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor and each tensor under its `torch.func` wrappers, from the outside in."""
    yield tensor
    while _is_wrapped(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


def count_mapped(tensor: Tensor) -> int:
    """Return the product of the sizes of the `vmap` calls that map over this tensor."""
    *_, whole = _layers(tensor)
    return size_hint(whole.numel()) // max(size_hint(tensor.numel()), 1) or 1


def nodes_of(tensor: Tensor) -> list[Any]:
    """Return the tensor's node in autograd's graph, at each level of `torch.func` that has one."""
    return [layer.grad_fn for layer in _layers(tensor) if layer.grad_fn is not None]


def transforms_of(tensors: Sequence[Tensor]) -> Transforms:
    layers = [layer for tensor in tensors for layer in _layers(tensor)]
    stack, kinds = _functorch.get_interpreter_stack() or [], _functorch.TransformType
    levels = {_functorch.maybe_get_level(layer) for layer in layers}
    forward = [each.level() for each in stack if each.key() == kinds.Jvp and each.level() in levels]
    # A vmap around forward mode, as in jacfwd, batches the tangents and not the tensors.
    batches = {
        (each.level(), _functorch.CVmapInterpreterPtr(each).batchSize())
        for each in stack
        if each.key() == kinds.Vmap
        and (each.level() in levels or each.level() < max(forward, default=0))
    }
    tangents = []
    if not stack and forward_ad._current_level >= 0:
        tangents = [t for tensor in tensors if (t := unpack_dual(tensor).tangent) is not None]
    for tensor in (*tensors, *tangents):
        while is_legacy_batched(tensor):
            level = legacy_level(tensor)
            tensor = torch._remove_batch_dim(tensor, level, 0, 0)
            batches.add((-level, tensor.shape[0]))
    is_recorded = torch.is_grad_enabled() and any(layer.requires_grad for layer in layers)
    return Transforms(frozenset(batches), 1 if tangents else len(forward), is_recorded)


tree_flatten = torch.utils._pytree.tree_flatten


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` has wrapped this module, its call or its `forward`."""
    is_wrapped = hasattr(module.forward, "_torchdynamo_orig_callable")
    return is_wrapped or module._compiled_call_impl is not None
