"""Scatters arguments and gathers results.

torch's own functions for this refuse the CPU and have no rules for forward mode or `torch.func`.
These are made of slices, moves and concatenations, which differentiate in every way.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _rebuild(like: Any, children: dict[Any, Any]) -> Any:
    if isinstance(like, (list, tuple)):
        return getattr(like, "_make", type(like))(list(children.values()))
    result = copy.copy(like)
    for key, child in children.items():
        if isinstance(like, dict):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # it may be frozen
    return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for child in (_children(value) or {}).values():
        yield from _tensors(child)


def _arrays_as_tensors(value: Any) -> Any:
    """An array that each replica got whole would have its rows repeated in the result."""
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc":
        return torch.from_numpy(value.copy())
    children = _children(value)
    if not children:
        return value
    return _rebuild(value, {key: _arrays_as_tensors(child) for key, child in children.items()})


def scatter(arguments: Any, devices: Sequence[torch.device]) -> tuple[list[Any], list[int]]:
    """Return each replica's arguments and its number of rows. No replica is left without rows."""
    arguments = _arrays_as_tensors(arguments)
    lengths = {len(tensor) for tensor in _tensors(arguments) if tensor.ndim} - {1}
    if len(lengths) > 1:
        raise ValueError(
            "DataParallel splits each tensor along its first dimension, so these must be equal, or "
            f"1 for a tensor that all rows share; got {sorted(lengths)}"
        )
    rows = lengths.pop() if lengths else 1
    count = max(min(rows, len(devices)), 1)
    sizes = [rows // count + (index < rows % count) for index in range(count)]

    def split(value: Any) -> list[Any]:
        if isinstance(value, Tensor):
            if count > 1 and value.ndim and len(value) == rows:
                parts = list(value.split(sizes))
            else:
                parts = [value] * count
            # Copies, since slices share a version counter and a replica may work in place.
            return [part.to(d, copy=count > 1) for part, d in zip(parts, devices, strict=False)]
        if not (children := _children(value)):
            return [value] * count
        columns = zip(*map(split, children.values()), strict=True)
        return [_rebuild(value, dict(zip(children, column, strict=True))) for column in columns]

    return split(arguments), sizes


def gather(results: Sequence[Any], sizes: Sequence[int], device: torch.device) -> Any:
    """Join the replicas' results, of `sizes` rows each, on `device`."""
    first = results[0]
    if all(isinstance(result, Tensor) for result in results):
        moved = [result.to(device) for result in results]
        if any(result.ndim for result in results):
            return torch.cat(moved)
        warnings.warn(
            "DataParallel: the replicas returned scalars, which are gathered into a vector with "
            "one entry per replica",
            stacklevel=2,
        )
        return torch.stack(moved)
    if not any(True for _ in _tensors(results)):
        pairs = zip(results, sizes, strict=True)
        if all(isinstance(result, list) and len(result) == size for result, size in pairs):
            return [row for result in results for row in result]  # such as counts
        if all(isinstance(result, np.ndarray) and result.ndim for result in results):
            return np.concatenate(results)
    children = [_children(result) or {} for result in results]
    if children[0] and all(each.keys() == children[0].keys() for each in children):
        joined = {key: gather([c[key] for c in children], sizes, device) for key in children[0]}
        return _rebuild(first, joined)
    if any(True for _ in _tensors(results)) or any(result != first for result in results):
        kinds = ", ".join(type(result).__name__ for result in results)
        raise ValueError(
            f"DataParallel cannot join results that differ between replicas and are not tensors in "
            f"the same arrangement; got {kinds}"
        )
    return first
