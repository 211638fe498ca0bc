"""Checks a call's tensors, and turns them into a program's inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch import torch_private
from qtorch.circuit.blueprint import Key
from qtorch.circuit.checks import as_tensor
from qtorch.compiler.translate import Source
from qtorch.devices import hardware, memory
from qtorch.devices.torch_ops import states
from qtorch.qnode.formulas import FormulaMap

NORM_TOLERANCE = 1e-4


class Slot(NamedTuple):
    """One tensor of a call: a Parameter's value, or a live tensor."""

    label: str
    shape: tuple[int, ...]
    """What follows the batch dimensions."""
    may_be_complex: bool = False
    is_weak: bool = False
    """Whether it stands for plain numbers, which have no precision."""


class Extent(NamedTuple):
    """What a call's tensors have in common."""

    batch: tuple[int, ...]
    dtype: torch.dtype
    """The precision to simulate in."""
    result_dtype: torch.dtype


def gather_values(names: Sequence[str], values: Mapping[str, Any]) -> list[Any]:
    """Return the values in the order of `names`, of which they must be all and only."""
    try:
        if len(values) == len(names):
            return [values[name] for name in names]
    except KeyError:
        pass
    known = f"this circuit's Parameters are {', '.join(map(repr, names))}"
    problems = [f"there is no Parameter {name!r}" for name in values if name not in names]
    problems += [f"Parameter {name!r} has no value" for name in names if name not in values]
    raise ValueError("; ".join([*problems, known if names else "this circuit has none"]))


def to_tensors(
    slots: Sequence[Slot], values: Sequence[Any]
) -> tuple[list[Tensor], tuple[int, ...]]:
    """Return tensors, and the places of those that were plain numbers and so have no precision."""
    tensors = [as_tensor(v, f"the value of {s.label}") for s, v in zip(slots, values, strict=True)]
    weak = tuple(i for i, value in enumerate(values) if not isinstance(value, (Tensor, np.ndarray)))
    return tensors, weak


def find_extent(slots: Sequence[Slot], tensors: Sequence[Tensor], weak: Sequence[int]) -> Extent:
    batch: tuple[int, ...] = ()
    batched: list[tuple[str, tuple[int, ...]]] = []
    dtypes = set()
    for index, (slot, tensor) in enumerate(zip(slots, tensors, strict=True)):
        shape, split = tuple(tensor.shape), tensor.ndim - len(slot.shape)
        if split < 0 or shape[split:] != slot.shape:
            raise ValueError(
                f"{slot.label} has shape {slot.shape}, so its value must end in {slot.shape}; "
                f"got {shape}"
            )
        if tensor.is_complex() and not slot.may_be_complex:
            raise TypeError(f"the value of {slot.label} must be real; got {tensor.dtype}")
        if tensor.layout != torch.strided:
            as_tensor(tensor, f"the value of {slot.label}")
        if index not in weak and not slot.is_weak:
            hardware.require_dtype(tensor.device, tensor.dtype)
            dtypes.add(tensor.dtype)
        if split and shape[:split] != batch:
            batched.append((slot.label, shape[:split]))
            # By hand, because torch.broadcast_shapes takes half a second to import SymPy.
            sizes = list(zip_longest(reversed(batch), reversed(shape[:split]), fillvalue=1))
            if any(a != b and a != 1 and b != 1 for a, b in sizes):
                listed = ", ".join(f"{label} has batch shape {dims}" for label, dims in batched)
                raise ValueError(f"the batches do not broadcast: {listed}")
            batch = tuple(b if a == 1 else a for a, b in reversed(sizes))
    result = functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float64
    if not (result.is_floating_point or result.is_complex):
        result = torch.get_default_dtype()
    result = result.to_real()
    return Extent(batch, torch.promote_types(result, torch.float32), result)


def _to_pairs(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.to(dtype.to_complex()).resolve_conj())
    tensor = tensor.to(dtype)
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)


def _tolerance(given: torch.dtype) -> float:
    return max(NORM_TOLERANCE, torch.finfo(given).eps if given.is_floating_point else 0)


def refuse_where(is_wrong: Tensor, values: Tensor, message: str) -> None:
    """Raise `message`, with the first wrong value for its {}. A compiled graph checks it too."""
    wrong = torch_private.peek(is_wrong, torch.bool)
    if wrong is None:
        torch_private.assert_in_graph(~is_wrong, message.format("another value"))
    elif wrong.any():
        value = torch_private.peek(values, torch.float64)[wrong][0]
        raise ValueError(message.format(f"{value:.6g}"))


def _start_state(amplitudes: Tensor, dtype: torch.dtype, normalize: bool) -> Tensor:
    pairs = _to_pairs(amplitudes, dtype)
    if normalize:  # scaled first, so that squares neither overflow nor vanish
        largest = pairs.detach().abs().amax((-2, -1), keepdim=True)
        message = "prepare: cannot normalize amplitudes that are all zero"
        refuse_where(largest == 0, largest, message)
        pairs = pairs / largest
        return pairs / (pairs * pairs).sum((-2, -1), keepdim=True).sqrt()
    norms = pairs.detach().square().sum((-2, -1)).sqrt()
    refuse_where(
        (norms - 1).abs() > _tolerance(amplitudes.dtype),
        norms,
        "prepare: the amplitudes must have norm 1; got {}. Pass normalize=True to have them scaled",
    )
    return pairs


def _gate_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a unitary or Kraus operators as pairs, unless training has spoiled them."""
    pairs = _to_pairs(matrices, dtype)
    stacked = torch.complex(*pairs.detach().unbind(-1)).flatten(0, -2)
    identity = torch.eye(stacked.shape[-1], dtype=dtype, device=stacked.device)
    error = (hardware.matmul(states.adjoint(stacked), stacked) - identity).abs().amax()
    if matrices.ndim == 2:
        rule = "unitary: the matrix is not unitary: U^H U - I must be 0"
    else:
        rule = "kraus: the operators do not preserve the trace: sum(K^H K) - I must be 0"
    refuse_where(
        ~(error <= _tolerance(matrices.dtype)),
        error,
        rule + "; got {} in an entry. To train it, use a parametrization such as "
        "torch.nn.utils.parametrizations.orthogonal",
    )
    return pairs


def spread(tensor: Tensor, own_dims: int, batch: tuple[int, ...]) -> Tensor:
    """Give a tensor the whole batch shape, unless it has one row, which all rows then share."""
    split = tensor.ndim - own_dims
    if tensor.shape[:split].numel() == 1 or tensor.shape[:split] == batch:
        return tensor
    return tensor.expand(*batch, *tensor.shape[split:])


def as_rows(inputs: Sequence[Tensor], sources: Sequence[Source], rows: int) -> list[Tensor]:
    """Return the first sources' inputs in the shape (rows or 1, 1, size)."""
    return [
        tensor.reshape(1 if tensor.numel() == source.size else rows, 1, source.size)
        for tensor, source in zip(inputs, sources, strict=False)
    ]


def make_inputs(
    sources: Sequence[Source],
    tensors: Mapping[Key, Tensor],
    slots: Mapping[Key, Slot],
    extent: Extent,
    normalize: bool,
    formulas: FormulaMap | None,
) -> list[Tensor]:
    inputs: list[Tensor] = []
    for source in sources:
        if source.kind == "formulas":
            assert formulas is not None
            earlier = as_rows(inputs, sources, math.prod(extent.batch))
            inputs.append(formulas.apply(earlier, extent.dtype, inputs[0].device))
            continue
        tensor = tensors[source.keys[0]]
        if source.kind == "parameter":
            tensor, own_dims = tensor.to(extent.dtype), len(slots[source.keys[0]].shape)
        elif source.kind == "angles":
            angles = [tensors[key] for key in source.keys]
            if any(angle.shape != tensor.shape or angle.dtype != tensor.dtype for angle in angles):
                angles = list(
                    torch.broadcast_tensors(*[angle.to(extent.dtype) for angle in angles])
                )
            tensor, own_dims = torch.stack(angles, -1).to(extent.dtype), 1
        elif source.kind == "start":
            if isinstance(count := tensor.numel(), int):  # torch.compile may leave it symbolic
                needed = 8 * count * extent.dtype.itemsize
                memory.require(needed, tensor.device, "prepare's amplitudes", "use fewer of them")
            tensor, own_dims = _start_state(tensor, extent.dtype, normalize), 2
            if missing := source.size // 2 - tensor.shape[-2]:
                memory.require(
                    2 * source.size * tensor.itemsize * max(1, tensor.shape[:-2].numel()),
                    tensor.device,
                    "the padded amplitudes",
                    "use fewer wires",
                )
                tensor = torch.nn.functional.pad(tensor, (0, 0, 0, missing))
        else:
            tensor, own_dims = _gate_matrices(tensor, extent.dtype), tensor.ndim + 1
        inputs.append(spread(tensor, own_dims, extent.batch))
    return inputs
