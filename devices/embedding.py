"""Where a factor's entries lie in a matrix on more wires."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from qtorch.devices import program as ir

ZERO, ONE = -2, -1


@lru_cache(maxsize=256)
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
