"""Notices when a live tensor has gone stale.

A tensor such as `2 * h` keeps its value when an optimiser moves `h`. So a circuit notes the
trainable tensors, the leaves, that each of its live tensors comes from, and compares them later.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch import torch_private

_COMPARED_ENTRIES = 1 << 12
_KEY = "qtorch.origins"
_STALE = (
    "a tensor in this circuit or its observables was computed from a trainable tensor that has "
    "changed since, so it is out of date; build them again at each step, or use the trainable "
    "tensor itself, as in ry(h, 0) and -(h * X(0)), or a qt.Parameter"
)


def _sample(leaf: Tensor) -> Tensor:
    """Return a small tensor whole, and evenly spaced entries of a large one."""
    entries = leaf.detach() if leaf.layout == torch.strided else leaf.detach().to_dense()
    return entries.flatten()[:: 1 + (entries.numel() - 1) // _COMPARED_ENTRIES or 1]


class _Computed(NamedTuple):
    """A leaf as it was. Versions alone would miss updates through `.data`."""

    leaf: Tensor
    entries: Tensor
    version: int

    def check(self) -> None:
        now, then = _sample(self.leaf), self.entries
        if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
            raise ValueError(_STALE)
        same = ((now == then) | (now.isnan() & then.isnan())).all()
        if torch.compiler.is_compiling():
            torch_private.assert_in_graph(same, _STALE)
        elif not same or (
            self.leaf.numel() > _COMPARED_ENTRIES
            and torch_private.version(self.leaf) != self.version
        ):
            raise ValueError(_STALE)


class _Viewed(NamedTuple):
    """A view such as `w[0]` follows its leaf, until that gets other memory, as from `.double()`."""

    leaf: Tensor
    address: int

    def check(self) -> None:
        if not torch.compiler.is_compiling() and _address(self.leaf) != self.address:
            raise ValueError(_STALE)


Origin = _Computed | _Viewed


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_followed(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch_private.is_ordinary(tensor)


def _note_leaves(node: Any) -> list[Any]:
    """Keep the leaves that a step of autograd's graph read on that step. Return its other steps."""
    parents = [parent for parent, _ in node.next_functions if parent is not None]
    if _KEY not in node.metadata:
        leaves = [parent.variable for parent in parents if hasattr(parent, "variable")]
        node.metadata[_KEY] = [
            _Computed(leaf, _sample(leaf).clone(), torch_private.version(leaf))
            for leaf in filter(torch_private.is_ordinary, leaves)
        ]
    return [parent for parent in parents if not hasattr(parent, "variable")]


def note(tensor: Tensor) -> Tensor:
    """Remember the present values of the leaves that a tensor was computed from. Return it."""
    if _is_followed(tensor):
        waiting: list[Any] = [torch_private.base_of(tensor).grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and _KEY not in node.metadata:
                waiting += _note_leaves(node)
    return tensor


def find(tensors: Iterable[Tensor]) -> list[Origin]:
    """Return what must stay as it is for these tensors to be up to date."""
    found: dict[tuple[int, ...], Origin] = {}
    waiting: list[Any] = []
    seen = set()
    for tensor in filter(_is_followed, tensors):
        base = torch_private.base_of(tensor)
        if base.grad_fn is not None:
            waiting.append(base.grad_fn)
        elif base is not tensor:
            found[id(base), _address(tensor)] = _Viewed(base, _address(tensor))
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += _note_leaves(node)
            found.update({(id(origin),): origin for origin in node.metadata[_KEY]})
    return list(found.values())


def require_fresh(origins: Sequence[Origin]) -> None:
    for origin in origins:
        origin.check()
