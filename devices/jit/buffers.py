"""Memory for the kernel, aligned to cache lines."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_CPU = torch.device("cpu")
ALIGNMENT = 64
POOLED_BYTES = 2 << 20

Buffer = tuple[int, object]
"""An address, and the array that keeps it valid."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(size: int) -> Buffer:
    if size <= POOLED_BYTES:
        tensor = torch.empty(size, dtype=torch.uint8, device=_CPU)
        return tensor.data_ptr(), tensor
    # NumPy is slower to ask, but it gets huge pages for a large array, and torch does not.
    array = np.empty(size + ALIGNMENT, np.uint8)
    return aligned(array.ctypes.data), array


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return torch.zeros. Huge pages make a large one several times quicker to fill."""
    if math.prod(shape) * dtype.itemsize <= POOLED_BYTES:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, f"f{dtype.itemsize}"))


def numbers_at(address: int, size: int, itemsize: int) -> Tensor:
    """Return `size` bytes of a buffer as a tensor, which does not keep them valid."""
    raw = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
    return torch.from_numpy(raw.view(f"f{itemsize}"))


_pool: list[Buffer] = []


def borrow(size: int) -> Buffer:
    """Return scratch memory that is this call's alone until `give_back`."""
    if size > POOLED_BYTES:
        return allocate(size)
    try:
        return _pool.pop()
    except IndexError:
        return allocate(POOLED_BYTES)


def give_back(buffer: Buffer, size: int) -> None:
    if size <= POOLED_BYTES:
        _pool.append(buffer)
