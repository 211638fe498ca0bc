"""The arena that all kernels take their memory from, aligned to cache lines.

Fresh pages take longer to get than a small simulation takes, so buffers are used again. Spare ones
hold 96 MiB at the most: eight for each power of two up to 2 MiB, and two of up to 32 MiB.
"""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64
HUGE_PAGE_BYTES = 2 << 20
LARGEST_SPARE_BYTES = 32 << 20


class Buffer(NamedTuple):
    address: int
    size: int
    owner: np.ndarray
    """Keeps the address valid. NumPy gets huge pages for a large array, and torch does not."""

    def doubles(self, shape: Sequence[int]) -> np.ndarray:
        return np.ndarray(shape, np.float64, self.owner.data, self.address - self.owner.ctypes.data)


# By the bits of the size. Large buffers share one stack, so that a larger request frees one.
_spare = [deque[Buffer](maxlen=8) for _ in range(22)] + [deque[Buffer](maxlen=2)] * 43


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def borrow(size: int) -> Buffer:
    """Return at least `size` bytes of any content, which are the caller's until `give_back`."""
    try:
        if (buffer := _spare[(size - 1).bit_length()].pop()).size >= size:
            return buffer
    except IndexError:
        pass
    owner = np.empty(size + ALIGNMENT, np.uint8)
    return Buffer(aligned(owner.ctypes.data), size, owner)


def give_back(buffer: Buffer) -> None:
    """Offer a buffer to later calls, once at most. One that is never given back is freed."""
    if buffer.size <= LARGEST_SPARE_BYTES:
        _spare[(buffer.size - 1).bit_length()].append(buffer)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return torch.zeros. Huge pages make a large one several times quicker to fill."""
    if math.prod(shape) * dtype.itemsize <= HUGE_PAGE_BYTES:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, f"f{dtype.itemsize}"))


def numbers_at(address: int, size: int, itemsize: int) -> Tensor:
    """Return `size` bytes of a buffer as a tensor, which does not keep them valid."""
    raw = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
    return torch.from_numpy(raw.view(f"f{itemsize}"))
