"""Notices when a live tensor has gone stale.

A tensor such as `2 * h` keeps its value when an optimiser moves `h`. So a circuit notes the
trainable tensors, the leaves, that each of its live tensors comes from, and compares them later.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.devices import torch_private

_COMPARED_ENTRIES = 1 << 12
_KEY = "qtorch.origins"
_STALE = (
    "a tensor in this circuit or its observables was computed from a trainable tensor that has "
    "changed since, so it is out of date; build them again at each step, or use the trainable "
    "tensor itself, as in ry(h, 0) and -(h * X(0)), or a qt.Parameter"
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _digest(leaf: Tensor, rows: Tensor | None) -> Tensor:
    """Return the bits of a small tensor or of its rows, and a sample and a sum of a large one's."""
    values = leaf.detach() if leaf.layout == torch.strided else leaf.detach().to_dense()
    values = values if rows is None else values[rows]
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    bits = values.flatten().view(_INTEGERS[values.itemsize])
    if len(bits) <= _COMPARED_ENTRIES:
        return bits
    sample = bits[:: len(bits) // _COMPARED_ENTRIES]
    return torch.cat([sample, bits.sum(0, keepdim=True, dtype=bits.dtype)])


def _is_readable(leaf: Tensor) -> bool:
    """Return whether a leaf has memory. FSDP frees that of its weights between their uses."""
    is_dense = leaf.layout == torch.strided
    return torch_private.is_ordinary(leaf) and not (is_dense and _address(leaf) == 0)


class _Computed(NamedTuple):
    """A leaf as it was. Its version would miss fused optimisers, and updates through `.data`."""

    leaf: Tensor
    rows: Tensor | None
    """Those that an embedding read. With `max_norm`, it changes others as it reads them."""
    digest: Tensor

    def check(self) -> None:
        if torch.compiler.is_compiling():
            torch_private.assert_in_graph(_digest(self.leaf, self.rows) == self.digest, _STALE)
        elif self.leaf.device != self.digest.device or (
            _is_readable(self.leaf) and not torch.equal(_digest(self.leaf, self.rows), self.digest)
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


def _parents(node: Any) -> tuple[list[Any], list[Tensor]]:
    """Return the steps of autograd's graph that a step read, and the leaves."""
    parents = [parent for parent, _ in node.next_functions if parent is not None]
    leaves = [parent.variable for parent in parents if hasattr(parent, "variable")]
    return [parent for parent in parents if not hasattr(parent, "variable")], leaves


def _noted(root: Any) -> dict[Any, Origin]:
    """Return the leaves behind a step. Each step keeps its own, so none is visited twice."""
    waiting = [root]
    while waiting:
        steps, leaves = _parents(node := waiting[-1])
        if unvisited := [step for step in steps if _KEY not in step.metadata]:
            waiting += unvisited
        elif _KEY not in waiting.pop().metadata:
            found = node.metadata[_KEY] = {}
            for leaf in filter(_is_readable, leaves):
                rows = torch_private.embedded_rows(node) if leaf.ndim == 2 else None
                digest = _digest(leaf, rows).clone()
                found[id(leaf), hash(digest.cpu().numpy().tobytes())] = _Computed(
                    leaf, rows, digest
                )
            for step in steps:
                found.update(step.metadata[_KEY])
    return root.metadata[_KEY]


def find(tensors: Iterable[Tensor]) -> list[Origin]:
    """Return what must stay as it was first seen, for the tensors to be up to date."""
    found: dict[Any, Origin] = {}
    for tensor in tensors:
        if not tensor.requires_grad or not torch_private.is_ordinary(tensor) or tensor.is_leaf:
            continue
        if (root := torch_private.base_of(tensor).grad_fn) is not None:
            found.update(_noted(root))
            continue
        steps, leaves = _parents(tensor.grad_fn)
        while steps:
            steps, leaves = _parents(steps[0])
        found.update(
            {(id(leaf), _address(tensor)): _Viewed(leaf, _address(tensor)) for leaf in leaves}
        )
    return list(found.values())


def note(tensor: Tensor) -> Tensor:
    """Remember the present values of the leaves that a tensor was computed from. Return it."""
    is_followed = tensor.requires_grad and torch_private.is_ordinary(tensor)
    if is_followed and (root := torch_private.base_of(tensor).grad_fn) is not None:
        _noted(root)
    return tensor


def require_fresh(origins: Sequence[Origin]) -> None:
    for origin in origins:
        origin.check()
