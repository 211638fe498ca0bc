"""A real sparse matrix whose entries lie on XOR diagonals, and are linear in some parameters.

    (M x)[i] = sum over terms t of d_t[i] x[i ^ flip_t]

Sums of Pauli strings have this form, whether they act on a statevector or on the Pauli coefficients
of a density matrix. Each d_t depends on only a few bits of the index i, so nothing that is stored
grows with the vector.

The lowest four bits of an index are its lane, and the others its position. For each setting of the
position's bits on which it depends, a term has a value: a vector of 16 lanes. Equal values are
stored once, and those that are always 0 are skipped.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.lindblad.job import LANE_BITS, LANES, XorTerm

_SHORT = 4
"""Entries with one flip join one term, as long as it depends on at most this many position bits."""

_CANCELLED = 1e-14
"""An entry counts as 0 if it is below this share of the sizes of what was added up to give it."""


class Entries(NamedTuple):
    """Adds parameters[column] * diagonal(i) to each entry (i, i ^ flip) of a matrix."""

    column: int
    flip: int
    bits: int
    """The mask of the bits of i that `diagonal` reads."""
    diagonal: Callable[[np.ndarray], np.ndarray]


def _settings(mask: int) -> np.ndarray:
    """Return the subsets of a mask, in ascending order."""
    subsets = np.zeros(1, np.int64)
    for bit in sorted(set_bits(mask)):
        subsets = np.concatenate([subsets, subsets | 1 << bit])
    return subsets


def _as_terms(entries: Iterable[Entries]) -> Iterator[tuple[int, int, list[Entries]]]:
    """Yield each term's flip, its mask of position bits, and its entries."""
    by_flip: dict[int, dict[int, list[Entries]]] = defaultdict(lambda: defaultdict(list))
    for each in entries:
        by_flip[each.flip][each.bits >> LANE_BITS].append(each)
    for flip, by_mask in by_flip.items():
        masks, members = list[int](), list[list[Entries]]()
        for mask in sorted(by_mask, key=int.bit_count, reverse=True):
            fits = (m | mask == m or (m | mask).bit_count() <= _SHORT for m in masks)
            if (index := next((i for i, holds in enumerate(fits) if holds), None)) is None:
                masks.append(mask)
                members.append(by_mask[mask])
            else:
                masks[index] |= mask
                members[index] += by_mask[mask]
        yield from ((flip, *pair) for pair in zip(masks, members, strict=True))


class XorMatrix:
    """The tables of a matrix and of its transpose.

    Args:
        varies: for each parameter, whether its gradient is needed.

    Attributes:
        terms: XorTerm records, of shape (terms, fields).
        plain, transposed, varying: the ranges in `terms` of M, of M^T, and of the terms of M that
            have a gradient.
        numbers: for each term and each setting of its bits, the number of its value, or -1 for 0.
        to_values: a SciPy array that maps the parameters to all values, (values * 16, parameters).
        density: the number of terms, each weighted by its share of nonzero values.
    """

    def __init__(self, entries: Iterable[Entries], varies: Sequence[bool]) -> None:
        self._bounds = np.zeros((3, len(varies)))
        """For a parameter of 1: the numerical range's least and greatest real part, and height."""
        self._tables, self._triples = list[np.ndarray](), list[tuple[np.ndarray, ...]]()
        self._n_numbers = self._n_values = 0
        plain, transposed, varying, self.density = [], [], [], 0.0
        for flip, mask, members in _as_terms(entries):
            settings, columns = _settings(mask), sorted({each.column for each in members})
            indices = settings[:, None] << LANE_BITS | np.arange(LANES)
            table, sizes = np.zeros((len(columns), *indices.shape)), np.zeros(len(columns))
            for each in members:
                diagonal, column = each.diagonal(indices), columns.index(each.column)
                table[column] += diagonal
                sizes[column] += abs(diagonal).max()
            table *= abs(table) > _CANCELLED * sizes[:, None, None]
            if not table.any():
                continue
            partners = table[:, settings.searchsorted(settings ^ flip >> LANE_BITS & mask)]
            partners = partners[..., np.arange(LANES) ^ flip & LANES - 1]
            self._add_bounds(columns, table, partners, flip)
            plain.append(self._add_term(flip, mask, columns, table))
            transposed.append(self._add_term(flip, mask, columns, partners))
            varying += plain[-1:] * any(varies[column] for column in columns)
            self.density += table.any((0, 2)).mean()
        self.terms = np.array(plain + transposed + varying, np.int64).reshape(-1, 4)
        self.plain, self.transposed = range(len(plain)), range(len(plain), 2 * len(plain))
        self.varying = range(2 * len(plain), len(self.terms))
        self.numbers = np.concatenate([np.zeros(0, np.int64), *self._tables])
        empty = np.zeros(0, np.int64)
        weights, *places = map(np.concatenate, zip((empty,) * 3, *self._triples, strict=True))
        shape = max(self._n_values, 1) * LANES, len(varies)
        self.to_values = scipy.sparse.csr_array((weights.astype(float), tuple(places)), shape)
        self.to_parameters = self.to_values.T.tocsr()
        del self._tables, self._triples

    def _add_bounds(
        self, columns: list[int], table: np.ndarray, partners: np.ndarray, flip: int
    ) -> None:
        """A term's symmetric and antisymmetric parts have one entry in each row, or none."""
        even, odd = (abs(table + sign * partners).max((1, 2)) / 2 for sign in (1, -1))
        real = (-even, even) if flip else (table.min((1, 2)), table.max((1, 2)))
        self._bounds[:, columns] += [*real, odd]

    def _add_term(self, flip: int, mask: int, columns: list[int], table: np.ndarray) -> XorTerm:
        rows = np.ascontiguousarray(table.transpose(1, 2, 0)).reshape(table.shape[1], -1) + 0.0
        keys = rows.view(f"V{rows.strides[0]}")[:, 0]
        (used,), numbers = np.nonzero(rows.any(1)), np.full(len(rows), -1)
        _, firsts, owners = np.unique(keys[used], return_index=True, return_inverse=True)
        numbers[used] = self._n_values + owners
        values = rows[used[firsts]].reshape(-1, len(columns))
        at, places = np.nonzero(values)
        triple = values[at, places], self._n_values * LANES + at, np.array(columns)[places]
        self._triples.append(triple)
        self._tables.append(numbers)
        self._n_values, self._n_numbers = self._n_values + len(firsts), self._n_numbers + len(rows)
        return XorTerm(flip >> LANE_BITS, flip & LANES - 1, mask, self._n_numbers - len(rows))

    def bounds(self, parameters: np.ndarray) -> np.ndarray:
        """Return a rectangle that holds the numerical range, for parameters of shape (..., count).

        The result has the shape (3, ...): its least and its greatest real part, and its height
        above the real axis.
        """
        low, high, height = self._bounds
        up, down = parameters.clip(0), parameters.clip(None, 0)
        return np.array([up @ low + down @ high, up @ high + down @ low, (up - down) @ height])
