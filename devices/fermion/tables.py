"""Builds the kernel's tables (job.py) for the passes over a list of transitions.

The tables of a pass cover only the strings of its active wires. So their size is bounded by the
number of transitions times a constant, however large the state is.

On the real and the imaginary plane, a transition T becomes one or two real Couplings:

    H                     as a gate's generator, -i H           as an observable's term
    i (T - T^H)           real to real, imaginary to imaginary  real to imaginary, and minus back
    T + T^H               minus real to imaginary, and back     each plane to itself
    T, which is diagonal  minus real to imaginary               each plane to itself, halved

A diagonal gate by a constant multiple of pi only changes signs. It couples each plane to itself,
where its sine is 0, so that a real state stays real.
"""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np

from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.fermion.job import LONGEST_RUN, Pass, SpinStrings, TileClass
from qtorch.devices.fermion.schedule import ScheduledPass, schedule_gates, schedule_terms
from qtorch.devices.fermion.sector import Sector, Spin, rank_tables, strings_on
from qtorch.devices.fermion.transitions import Transitions, count_bits, distinct_rows
from qtorch.devices.jit.records import address_of, pack

_TRANSFER_WORK, _COUPLING_WORK = 6, 12
"""In units of one pair: the time to gather and scatter a determinant, and to set up a Coupling."""

_ENTRIES_AT_ONCE = 1 << 22
"""How many (list, string) combinations are tested at once."""

# For each kind of transition, two Couplings as (source plane, target plane, sign). Sign 0 is none.
_IMAGINARY, _REAL, _DIAGONAL, _SIGN = range(4)
_OF_GATES = np.array(
    [
        [[0, 0, 1], [1, 1, 1]],
        [[0, 1, -1], [1, 0, 1]],
        [[0, 1, -1], [0, 0, 0]],
        [[0, 0, 1], [1, 1, 1]],
    ],
    float,
)
_OF_TERMS = np.array([[[0, 1, 1], [1, 0, -1]], [[0, 0, 1], [1, 1, 1]], [[0, 0, 0.5], [1, 1, 0.5]]])


def _kinds(transitions: Transitions) -> np.ndarray:
    return np.where(transitions.flipped == 0, _DIAGONAL, _REAL - transitions.is_imaginary)


def keep_real(gates: Transitions, are_signs: np.ndarray) -> np.ndarray:
    """Return whether each gate is a real matrix, if `are_signs` marks the constant signs."""
    return (gates.is_imaginary == 1) | are_signs


def gate_couplings(gates: Transitions, are_signs: np.ndarray) -> np.ndarray:
    """Return each gate's two Couplings, (gates, 2, 3), as in _OF_GATES."""
    return _OF_GATES[np.where(are_signs, _SIGN, _kinds(gates))]


class _SpinMoves(NamedTuple):
    """One spin's tables in a pass."""

    lists: np.ndarray
    """Each transition's list of moves, of shape (transitions,)."""
    lengths: np.ndarray
    """The length of each list for each number of particles, (lists, counts)."""
    records: list[SpinStrings]
    """One for each number of particles."""


class PassTables:
    """The passes over some transitions, as a table of Pass records and all that those point to.

    Attributes:
        passes: the table.
        has_transposes: as in FermionJob.
        tile: the most determinants in any tile.
        work: for each pass, about how many pairs it visits in one sample.
    """

    def __init__(self, transitions: Transitions, sector: Sector) -> None:
        self.n_values, self.tile, self.work = len(transitions.flipped), 1, list[int]()
        self.n_bytes = -(-(sector.alpha.wires | sector.beta.wires).bit_length() // 8)
        self._transitions, self._sector = transitions, sector
        self._kept: list[np.ndarray | array[int]] = []
        self.passes, self.has_transposes = array("q"), True

    @staticmethod
    def of_gates(
        gates: Transitions, are_signs: np.ndarray, sector: Sector, tile: int, planes: int
    ) -> PassTables:
        """Return the passes of gates, on a state that has filled `planes` planes before them."""
        tables, is_real = PassTables(gates, sector), keep_real(gates, are_signs)
        couplings = gate_couplings(gates, are_signs)
        for each in schedule_gates(gates, sector, tile):
            planes = planes if is_real[each.members].all() else 2
            tables._add(each, couplings[each.members], planes, False)
        return tables

    @staticmethod
    def of_terms(
        terms: Transitions, sector: Sector, tile: int, planes: int, is_hermitian: bool = True
    ) -> PassTables:
        """Return the passes of an operator's terms, on a state with `planes` planes.

        Unless it `is_hermitian`, a term is just T, or i T if it is imaginary.
        """
        tables = PassTables(terms, sector)
        tables.has_transposes = is_hermitian
        couplings = _OF_TERMS[_kinds(terms) if is_hermitian else _REAL - terms.is_imaginary]
        for each in schedule_terms(terms, sector, tile):
            tables._add(each, couplings[each.members], planes, True)
        return tables

    def _keep(self, table: np.ndarray | array[int]) -> int:
        """Keep a table alive, and return its address."""
        self._kept.append(table)
        return table.ctypes.data if isinstance(table, np.ndarray) else address_of(table)

    def _moves(self, own: Transitions, spin: Spin, wires: int, stride: int) -> _SpinMoves:
        active, counts = spin.wires & wires, spin.counts_on((spin.wires & wires).bit_count())
        by_count = [strings_on(active, count) for count in counts]
        strings, sizes = np.concatenate(by_count), [*map(len, by_count)]
        classes = np.repeat(np.arange(len(sizes)), sizes)
        places = np.concatenate([*map(np.arange, sizes)])
        masks = [each & active for each in own[:4]]
        firsts, lists = distinct_rows(*masks)
        flipped, tested, pattern, signing = (each[firsts] for each in masks)
        found, step = [], max(_ENTRIES_AT_ONCE // len(strings), 1)
        for first in range(0, len(firsts), step):
            part = slice(first, first + step)
            hits = np.flatnonzero(strings & tested[part, None] == pattern[part, None])
            found.append(hits + first * len(strings))
        owners, sources = np.divmod(np.concatenate(found), len(strings))
        images = strings[sources] ^ flipped[owners]
        if (flipped & ~tested).any():
            is_inside = count_bits(images) == count_bits(strings[sources])
            owners, sources, images = owners[is_inside], sources[is_inside], images[is_inside]
        order = np.argsort(strings)
        targets = order[strings[order].searchsorted(images)]
        lengths = np.bincount(
            owners * len(sizes) + classes[sources], None, len(firsts) * len(sizes)
        )
        indptr = self._keep(np.concatenate([[0], lengths.cumsum()]))
        is_negated = count_bits(strings[sources] & signing[owners]) << 63
        moves = self._keep(places[sources] | places[targets] << 32 | is_negated)
        ranks, records = self._keep(rank_tables(spin, self.n_bytes, stride)), []
        for index, (count, inside) in enumerate(zip(counts, by_count, strict=True)):
            outside = strings_on(spin.wires ^ active, spin.particles - count)
            listed = len(inside), self._keep(inside), len(outside), self._keep(outside)
            records.append(SpinStrings(*listed, ranks, indptr + 8 * index, len(sizes), moves))
        return _SpinMoves(lists, lengths.reshape(len(firsts), -1), records)

    def _add(self, each: ScheduledPass, couplings: np.ndarray, planes: int, may_sort: bool) -> None:
        """Add a pass. `couplings` has the shape (members, 2, 3), as in _OF_GATES."""
        (alpha, beta), own = self._sector, self._transitions.take(each.members)
        outer = self._moves(own, alpha, each.active, beta.size)
        inner = self._moves(own, beta, each.active, 1)
        # The inner loops are faster the longer they are.
        if len(set_bits(each.active & alpha.wires)) > len(set_bits(each.active & beta.wires)) + 1:
            outer, inner = inner, outer
        is_used = (couplings[..., 2] != 0) & (couplings[..., :2].max(-1) < planes)
        members, (sources, targets, signs) = np.nonzero(is_used)[0], couplings[is_used].T
        inactive = [field[members] & ~each.active for field in own[1:4]]
        columns = (
            outer.lists[members],
            inner.lists[members],
            sources,
            targets,
            each.members[members],
        )
        table = np.stack(
            [*[c.astype(np.int64) for c in columns], *inactive, signs.view(np.int64)], 1
        )
        if may_sort:
            table = table[np.lexsort(table[:, 3::-1].T)]
        places = np.arange(len(table))
        starts = np.maximum.accumulate(places * (np.diff(table[:, 0], prepend=-1) != 0))
        run_indptr = np.append(np.flatnonzero((places - starts) % LONGEST_RUN == 0), len(table))
        work = outer.lengths[table[:, 0]].T.astype(float) @ inner.lengths[table[:, 1]]
        strings = self._keep(pack(SpinStrings, outer.records + inner.records))
        size, classes, total = 8 * len(SpinStrings._fields), [], 0
        for (i, j), pairs in np.ndenumerate(work):
            rows, columns_ = outer.records[i], inner.records[j]
            if pairs:
                self.tile = max(self.tile, tile := rows.n_active * columns_.n_active)
                cost = int(pairs) + _TRANSFER_WORK * planes * tile + _COUPLING_WORK * len(table)
                classes.append((strings + size * i, strings + size * (len(work) + j), cost))
                total += cost * rows.n_inactive * columns_.n_inactive
        tables = self._keep(pack(TileClass, classes)), self._keep(np.ascontiguousarray(table))
        fields = len(classes), *tables, len(run_indptr) - 1, self._keep(run_indptr), planes
        self.passes += pack(Pass, [fields])
        self.work.append(total)
