"""Pauli sums on a sector: their expectations, and their products with the state.

The sums of a readout share one list of transitions (transitions.py), and a sparse matrix gives each
sum's weights on those. A molecule's Hamiltonian is then its distinct excitations, whether it came
from integrals or as Pauli strings. Transitions that leave the sector have no expectation in it, and
are dropped. The tables depend on no circuit, so circuits that share an observable share them.

States have the shape (rows, jets, planes, determinants) of job.py.
"""

from __future__ import annotations

import numpy as np
import scipy

from qtorch.devices import ir
from qtorch.devices.caches import cached
from qtorch.devices.fermion import job, launcher
from qtorch.devices.fermion.launcher import Tiling
from qtorch.devices.fermion.sector import Sector
from qtorch.devices.fermion.tables import PassTables
from qtorch.devices.fermion.transitions import Transitions, from_pauli_strings
from qtorch.devices.tensors import times_sparse

_LEAK = 1e-12
"""A sum conserves the sector if the weights that leave it are within this share of the largest."""


@cached(32 << 20, 8)
def as_transitions(readout: ir.Expectations) -> tuple[Transitions, scipy.sparse.csr_array]:
    """Return the transitions of some Pauli sums, and each sum's weights, (transitions, sums)."""
    weights = np.array([weight for terms in readout.sums for weight, _ in terms], float)
    owners = np.repeat(np.arange(len(readout.sums)), [*map(len, readout.sums)])
    by_string = scipy.sparse.csr_array(
        (weights, owners, np.arange(len(owners) + 1)), (len(owners), len(readout.sums))
    )
    xs, zs = readout.table.masks()
    return from_pauli_strings(xs, zs, np.zeros_like(xs), by_string)[::2]


class SectorSums:
    """The Pauli sums of one readout, on one sector.

    Attributes:
        is_conserving: whether no sum leaves the sector.
        is_real: whether all the sums' matrices on the sector are real.
    """

    def __init__(self, readout: ir.Expectations, sector: Sector) -> None:
        terms, matrix = as_transitions(readout)
        stays = terms.conserve(sector.alpha.wires) & terms.conserve(sector.beta.wires)
        leak = abs(matrix[~stays].data).max(initial=0)
        self.is_conserving = bool(leak <= _LEAK * abs(matrix.data).max(initial=0))
        is_kept = (pairs := sector.count_pairs(terms)) > 0
        self._terms, self._pairs, self._sector = terms.take(is_kept), pairs[is_kept], sector
        self._weights = matrix[is_kept]
        self._transposed = self._weights.T.tocsr()
        self.n_terms, self.is_real = len(self._pairs), not self._terms.is_imaginary.any()
        self._tables: dict[tuple[int, int], PassTables] = {}

    def count_pairs(self, planes: int) -> float:
        """Return how many pairs of real numbers one product with the state visits."""
        return planes * float(self._pairs[self._terms.is_imaginary < planes].sum())

    def _run(
        self,
        kind: int,
        tiling: Tiling,
        state: np.ndarray,
        other: np.ndarray,
        values: np.ndarray | None = None,
    ) -> np.ndarray:
        if (tables := self._tables.get(key := (tiling.tile, state.shape[2]))) is None:
            tables = self._tables[key] = PassTables.of_terms(self._terms, self._sector, *key)
        return launcher.run(kind, tables, tiling.lanes, state, other, values)

    def observe(self, tiling: Tiling, bra: np.ndarray, ket: np.ndarray) -> np.ndarray:
        """Return Re <bra|H_k|ket> for each sum, of shape (rows, jets, sums)."""
        return times_sparse(self._transposed, self._run(job.OBSERVE, tiling, ket, bra))

    def apply(
        self, tiling: Tiling, weights: np.ndarray, state: np.ndarray, into: np.ndarray
    ) -> None:
        """Add sum_k weights[..., k] H_k state to `into`, for weights (rows or 1, jets, sums)."""
        self._run(job.APPLY, tiling, state, into, times_sparse(self._weights, weights))


@cached(128 << 20, 16)
def sums_on(readout: ir.Expectations, sector: Sector) -> SectorSums:
    return SectorSums(readout, sector)
