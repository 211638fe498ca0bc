"""Conversions between the layouts of a simulator's tensors, and complex algebra on them.

At the boundary (simulator.py), a tensor is real and holds (rows, jets, size) numbers. A row is one
sample of the flattened batch, and a tensor with one row is shared by all. The jets axis holds the
components of a hyper-dual number. "Pairs" are complex numbers stored as (real, imaginary), which
either alternate along the last axis or form a last axis of 2.

Several helpers spell a complex operation in real arithmetic, because torch's own version fails
under vectorized forward mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import torch_private
from qtorch.devices.hardware import matmul
from qtorch.devices.simulator import Task

Rows = TypeVar("Rows", Tensor, np.ndarray)


def constant(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return data as a tensor. It is moved from the host, which also works on fake devices.

    The move does not wait for the work that is queued on a CUDA device.
    """
    tensor = torch.tensor(data, dtype=dtype, device="cpu")
    return tensor.to(device, non_blocking=device.type == "cuda")


def take(values: Tensor, places: Any) -> Tensor:
    """Gather along the last axis by constant indices: (..., size) to (..., len(places))."""
    return values.index_select(-1, constant(places, torch.int64, values.device))


def add_up(values: Tensor, places: Any, size: int) -> Tensor:
    """Scatter-add along the last axis by constant indices: (..., len(places)) to (..., size)."""
    blank = values.new_zeros(*values.shape[:-1], size)
    return blank.index_add(-1, constant(places, torch.int64, values.device), values)


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors of shape (rows or 1, jets, size) on the last axis, expanding shared rows."""
    if len(parts) == 1:
        return parts[0]
    rows = torch.broadcast_shapes(*[part.shape[:1] for part in parts])
    return torch.cat([part.expand(*rows, -1, -1) for part in parts], -1)


def as_rows(task: Task, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    """Return each tensor in the shape (rows, jets, size), or (1, jets, size) if it is shared."""
    return [
        tensor.reshape(1 if tensor.numel() == task.jets * size else task.rows, task.jets, size)
        for tensor, size in zip(tensors, sizes, strict=False)
    ]


def find_shared(task: Task, inputs: Sequence[Tensor]) -> frozenset[int]:
    """Return the indices of the program's inputs that have one row.

    Under `vmap` on single samples, all have. Those with the most hidden rows are then left out, so
    that nothing of the others is computed along with them.
    """
    pairs = enumerate(zip(inputs, task.program.input_sizes, strict=False))
    shared = [i for i, (tensor, size) in pairs if tensor.numel() == task.jets * size]
    if len(shared) == len(inputs) and torch_private.transforms_active():
        counts = [*map(torch_private.count_mapped, inputs)]
        shared = [i for i in shared if counts[i] == 1 or counts[i] < max(counts)]
    return frozenset(shared)


def _as_array(tensor: Tensor) -> np.ndarray:
    """Return a view of a real CPU tensor. `Tensor.numpy` would forbid resizing it for good."""
    if not tensor.data_ptr():  # forward mode's lazy zeros have no memory
        return np.zeros(tensor.shape)
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
        return tensor.clone().numpy(force=True)
    layout = {"shape": (*tensor.shape,), "typestr": f"f{tensor.itemsize}", "version": 3}
    memory = layout | {"data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=memory, owner=tensor))


def from_array(values: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a copy on the CPU, since a tensor on NumPy's memory cannot be resized."""
    return torch.from_numpy(np.ascontiguousarray(values).reshape(shape)).to(dtype, copy=True)


def from_portions(parts: Sequence[np.ndarray], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return `from_array` of the results of a batch's portions, joined along the rows."""
    return from_array(parts[0] if len(parts) == 1 else np.concatenate(parts), shape, dtype)


def as_arrays(task: Task, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[np.ndarray]:
    """Return CPU tensors as NumPy arrays of shape (rows or 1, jets, size), views if possible."""
    return [
        each.reshape(1 if each.size == task.jets * size else task.rows, task.jets, size)
        for each, size in zip(map(_as_array, tensors), sizes, strict=True)
    ]


def times_sparse(matrix: Any, vectors: np.ndarray) -> np.ndarray:
    """Apply a SciPy sparse matrix (m, n) to the last axis of (rows, jets, n)."""
    flat = vectors.reshape(len(vectors) * vectors.shape[1], vectors.shape[2])
    product = matrix @ flat[0] if len(flat) == 1 else (matrix @ flat.T).T
    return product.reshape(*vectors.shape[:2], matrix.shape[0])


def portions(count: int, size: int) -> list[slice]:
    """Split range(count) into slices of max(size, 1) rows. The last may be shorter."""
    size = max(size, 1)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def take_rows(tensors: Sequence[Rows], rows: Any) -> list[Rows]:
    """Select along the first axis. A tensor with one row is shared, and stays whole."""
    return [tensor if len(tensor) == 1 else tensor[rows] for tensor in tensors]


def as_gradient(by_row: Tensor, tensor: Tensor) -> Tensor:
    """Return (rows, ...) gradients in the shape of `tensor`, summed over rows if it is shared."""
    total = by_row if by_row.numel() == tensor.numel() else by_row.sum(0)
    return total.reshape(tensor.shape).detach()


def to_complex(pairs: Tensor) -> Tensor:
    """Convert pairs, (..., 2 n), to complex numbers, (..., n)."""
    return torch.complex(pairs[..., 0::2], pairs[..., 1::2])


def to_pairs(state: Tensor) -> Tensor:
    """Convert complex numbers, (..., n), to pairs, (..., 2 n)."""
    return torch.stack([state.real, state.imag], -1).flatten(-2)


def pair_strides(n_wires: int) -> list[int]:
    """Return each wire's stride in a state of (2 * 2**n_wires,) reals. Wire 0's is the largest."""
    return [1 << n_wires - wire for wire in range(n_wires)]


def as_matrices(pairs: Tensor, size: int) -> Tensor:
    """Return an input's stack of `count` complex matrices, (rows or 1, jets, count, size, size).

    `pairs` has the shape (rows or 1, jets, count * size**2 * 2).
    """
    return to_complex(pairs).reshape(*pairs.shape[:2], pairs.shape[2] // (2 * size**2), size, size)


def adjoint(matrix: Tensor) -> Tensor:
    """Return matrix.mH, avoiding the lazy conjugate that fails under vectorized forward mode."""
    return torch.complex(matrix.real, -matrix.imag).mT


def scale(real: Tensor, state: Tensor) -> Tensor:
    """Return real * state. torch's complex product fails under vectorized forward-over-reverse."""
    return torch.complex(real * state.real, real * state.imag)


def complex_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b in real products.

    The backward pass of torch's complex product fails under vectorized forward mode if both vary.
    """
    real = matmul(a.real, b.real) - matmul(a.imag, b.imag)
    return torch.complex(real, matmul(a.real, b.imag) + matmul(a.imag, b.real))


def as_real(pairs: Tensor) -> Tensor:
    """Convert A + i B, as pairs of shape (..., m, n, 2), to [[A, -B], [B, A]], (..., 2 m, 2 n)."""
    real, imag = pairs.unbind(-1)
    return torch.cat([torch.cat([real, -imag], -1), torch.cat([imag, real], -1)], -2)


def outer(left: Tensor, right: Tensor) -> Tensor:
    """Return the Kronecker product of pairs, (..., m, 2) and (..., n, 2), as (..., m n, 2)."""
    (a, b), (c, d) = left[..., :, None, :].unbind(-1), right[..., None, :, :].unbind(-1)
    return torch.stack([a * c - b * d, a * d + b * c], -1).flatten(-3, -2)


def reduced_density(parts: Tensor) -> Tensor:
    """Return the partial trace parts @ parts^H as pairs, of shape (..., m, m, 2).

    `parts` is a complex state of shape (..., m, n), for m kept and n traced-out basis states.
    """
    # In real numbers, since a complex product's backward fails under vectorized forward mode.
    a, b = parts.real, parts.imag
    mixed = matmul(b, a.mT)
    return torch.stack([matmul(a, a.mT) + matmul(b, b.mT), mixed - mixed.mT], -1)


def real_product(bra: Tensor, ket: Tensor) -> Tensor:
    """Return Re(conj(bra) * ket), which unlike abs has a derivative at zero."""
    return bra.real * ket.real + bra.imag * ket.imag
