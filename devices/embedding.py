"""Where the entries of a factor, or of a Pauli word, lie in a matrix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.paulis import index_masks, masks_of
from qtorch.devices.caches import cached

ZERO, ONE = -2, -1

_HADAMARD = np.array([[1, 1], [1, -1]])


@cached(16 << 20, 256)
def _embedding(targets: tuple[int, ...], controls: ir.Controls, n_wires: int) -> np.ndarray:
    basis = np.arange(1 << n_wires)
    own, rest, is_active = np.zeros_like(basis), basis.copy(), np.ones(len(basis), bool)
    for wire in targets:
        own = 2 * own + (basis >> n_wires - 1 - wire & 1)
        rest &= ~(1 << n_wires - 1 - wire)
    for wire, bit in controls:
        is_active &= basis >> n_wires - 1 - wire & 1 == bit
    entries = np.where(rest[:, None] == rest, (own[:, None] << len(targets)) + own, ZERO)
    return np.where(is_active[:, None], entries, np.where(basis[:, None] == basis, ONE, ZERO))


def embedding(factor: ir.Factor, wires: Sequence[int]) -> np.ndarray:
    """Return for each entry of the matrix on `wires` the factor's flat entry, or ZERO or ONE."""
    controls = tuple((wires.index(wire), bit) for wire, bit in factor.controls)
    return _embedding(tuple(map(wires.index, factor.targets)), controls, len(wires))


def word_masks(evolution: ir.Evolution) -> Iterator[tuple[int, int]]:
    """Return each word's flips and signs, as bits of an index into the matrix on the targets."""
    masks = index_masks(evolution.targets)
    return (masks_of(word, masks) for word in evolution.words)


def diagonals(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return W and `entries`, such that (weights @ W).ravel()[entries] is a Pauli sum's matrix.

    A word's weight times the conjugate of its `phase_of` goes into weights[flips, signs]. W is the
    Walsh-Hadamard transform.
    """
    basis, walsh = np.arange(size), reduce(np.kron, [_HADAMARD] * (size.bit_length() - 1))
    return walsh, ((basis[:, None] ^ basis) * size + basis[:, None]).ravel()
