"""The loop that kernels multiply jets with. algebra/jets.py defines jets and their layout."""

from __future__ import annotations

from collections.abc import Iterator

from qtorch.devices.jit.formula import kernel


@kernel
def subsets(mask: int) -> Iterator[int]:
    """Yield each bitmask within `mask`, from 0 upwards.

    (a b)[S] has the term a[L] b[S ^ L] for each L in `subsets(S)`. Equally, a[L] b[R] adds to
    (a b)[L | R] for each R in `subsets((jets - 1) ^ L)`.
    """
    subset = 0
    while subset >= 0:
        yield subset
        subset = -1 if subset == mask else (subset - mask) & mask
