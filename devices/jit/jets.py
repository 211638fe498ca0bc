"""The loops that kernels multiply jets with. algebra/jets.py defines jets and their layout."""

from __future__ import annotations

from collections.abc import Iterator

from qtorch.devices.jit.formula import kernel


@kernel
def subsets(mask: int) -> Iterator[int]:
    """Yield each bitmask within `mask`, from 0 upwards."""
    subset = 0
    while subset >= 0:
        yield subset
        subset = -1 if subset == mask else (subset - mask) & mask


@kernel
def product_terms(jets: int) -> Iterator[tuple[int, int, int]]:
    """Yield each (whole, left, right) for which (a b)[whole] has the term a[left] b[right].

    `whole` descends and each one starts with left = 0, so b can be overwritten with the product.
    """
    whole, left = jets - 1, 0
    while whole >= 0:  # Numba keeps an inner iterator on the stack, which a yield would lose
        yield whole, left, whole ^ left
        whole, left = whole - (left == whole), (left - whole) & whole
