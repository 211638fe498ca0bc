"""Transitions between determinants, in which the fermion simulator writes gates and observables.

A determinant s is a basis state, stored as a mask in which wire w is bit w. A transition is

    T = sum of (-1)**parity(s & signing) |s ^ flipped><s|, over the s with s & tested == pattern.

It stands for a Hermitian operator H: T itself if nothing is flipped, and otherwise T + T^H or, if
it `is_imaginary`, i (T - T^H). A gate is exp(-i h H) for a half angle h, and an observable is a
real combination of such H. A fermionic excitation is one transition, where it is up to eight Pauli
strings.

A Pauli string with the masks x and z and with y Ys is i**y X**x Z**z. So it is a sum of one
transition for each pattern on the wires of x in which the lowest of them is occupied. Adding up the
strings of a generator cancels the patterns that would change the number of particles, if the
generator conserves it. On up to two wires, a string of Zs becomes occupation numbers, by
Z = 1 - 2 n, so that a controlled phase visits only the determinants that it changes. So does a
single Z beside a hop, of which a molecule has one for each further wire.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

MOST_WIRES = 63
"""A determinant is one non-negative 64-bit integer."""

WIDEST_EXPANDED = 8
"""A string that flips more wires is one transition, which tests only the lowest of them."""

_CANCELLED = 1e-13
"""A sum counts as 0 if it is at most this fraction of the sum of its terms' magnitudes."""


def count_bits(masks: np.ndarray) -> np.ndarray:
    return np.bitwise_count(masks).astype(np.int64)


def signs_of(masks: np.ndarray) -> np.ndarray:
    """Return -1.0 for each mask with an odd number of bits, and otherwise 1.0."""
    return 1.0 - 2.0 * (np.bitwise_count(masks) & 1)


def moved_bits(masks: np.ndarray, wires: Sequence[int]) -> np.ndarray:
    """Return the masks with bit i moved to bit wires[i]."""
    result = np.zeros_like(masks)
    for old, new in enumerate(wires):
        result |= (masks >> old & 1) << new
    return result


def distinct_rows(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort rows by these columns. Return one row of each distinct value, and each row's number."""
    order = np.lexsort(columns[::-1])
    is_first = np.zeros(len(order), bool)
    is_first[:1] = True
    for column in columns:
        ordered = column[order]
        is_first[1:] |= ordered[1:] != ordered[:-1]
    numbers = np.empty_like(order)
    numbers[order] = is_first.cumsum() - 1
    return order[is_first], numbers


class Transitions(NamedTuple):
    """A list of transitions, as five int64 arrays of shape (transitions,)."""

    flipped: np.ndarray
    tested: np.ndarray
    pattern: np.ndarray
    signing: np.ndarray
    is_imaginary: np.ndarray

    @staticmethod
    def of(rows: Sequence[Sequence[int]]) -> Transitions:
        return Transitions(*np.array(rows, np.int64).reshape(-1, 5).T)

    def take(self, index: Any) -> Transitions:
        return Transitions(*[each[index] for each in self])

    def relabelled(self, wires: Sequence[int]) -> Transitions:
        """Return the transitions with wire w moved to wires[w]."""
        masks = [moved_bits(each, wires) for each in self[:4]]
        return Transitions._make([*masks, self.is_imaginary])

    def conserve(self, wires: int = -1) -> np.ndarray:
        """Return whether each transition keeps the number of particles on some wires, or on all.

        One that does not test all the wires that it flips counts as changing it.
        """
        flipped = self.flipped & wires
        is_balanced = 2 * count_bits(self.pattern & flipped) == count_bits(flipped)
        return is_balanced & (flipped & ~self.tested == 0)


def _single_bits(masks: np.ndarray, count: int) -> np.ndarray:
    """Split masks of `count` bits each into those bits, (masks, count), the lowest first."""
    bits = np.empty((len(masks), count), np.int64)
    for place in range(count):
        bits[:, place] = masks & -masks
        masks = masks ^ bits[:, place]
    return bits


def _subsets(count: int) -> np.ndarray:
    """Return each subset of `count` items as a column of 0s and 1s, (count, 2**count)."""
    return np.arange(1 << count) >> np.arange(count)[:, None] & 1


def _with_occupation(factors: np.ndarray, *fields: np.ndarray) -> tuple[np.ndarray, ...]:
    """Write a hop that has one Z more or less than its Jordan-Wigner string, with Z = 1 - 2 n.

    The arrays have the shape (strings, 1 or 2), and the results have four columns.
    """
    flipped, tested, pattern, signing, is_imaginary = fields
    lowest = flipped & -flipped
    extra = signing ^ (flipped - lowest) - 2 * lowest
    extra = extra * (count_bits(extra) == 1)
    halves = (factors, -2.0 * factors * (extra != 0)), (pattern, pattern | extra)
    tested = np.hstack([tested, tested, tested | extra, tested | extra])
    return (
        np.hstack(halves[0]),
        flipped,
        tested,
        np.hstack(halves[1]),
        signing ^ extra,
        is_imaginary,
    )


def _expand(xs: np.ndarray, zs: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield, for each class of strings, arrays (string, factor, *the fields of Transitions)."""
    widths, lengths = count_bits(xs), count_bits(zs)
    # Short diagonal strings get negative classes, and wide strings share the last one.
    classes = np.where(
        (xs == 0) & (lengths <= 2), -1 - lengths, widths.clip(0, WIDEST_EXPANDED + 1)
    )
    for width in np.unique(classes).tolist():
        (strings,) = np.nonzero(classes == width)
        x, z = xs[strings, None], zs[strings, None]
        if width < 0:
            occupied = _single_bits(z[:, 0], -1 - width) @ _subsets(-1 - width)
            fields: Any = (-2.0) ** count_bits(occupied), 0, occupied, occupied, 0, 0
        else:
            tested = pattern = x & -x
            if 0 < width <= WIDEST_EXPANDED:
                tested, pattern = x, _single_bits(x[:, 0], width) @ _subsets(width)[:, 1::2]
            ys = count_bits(x & z)
            factors = (1 - (ys & 2)) * signs_of(z & pattern)
            fields = factors, x, tested, pattern, z & ~tested, ys & 1
        if width == 2:
            fields = _with_occupation(*fields)
        yield tuple([each.ravel() for each in np.broadcast_arrays(strings[:, None], *fields)])


def from_pauli_strings(
    xs: np.ndarray, zs: np.ndarray, groups: np.ndarray, weights: Any
) -> tuple[Transitions, np.ndarray, Any]:
    """Rewrite real combinations of Pauli strings as combinations of transitions.

    Args:
        xs, zs: each string's symplectic masks, of shape (strings,).
        groups: a number for each string. Only the strings of one group are added up.
        weights: a SciPy sparse array (strings, columns), with a combination in each column.

    Returns:
        The transitions that do not cancel, in the order of their groups; each one's group; and
            their weights, as a CSR array (transitions, columns).
    """
    if not len(xs):
        return Transitions.of([]), groups, weights
    strings, factors, *fields = map(np.concatenate, zip(*_expand(xs, zs), strict=True))
    firsts, numbers = distinct_rows(groups[strings], *fields)
    table = scipy.sparse.csr_array((factors, (numbers, strings)), (len(firsts), len(xs)))
    totals = table @ weights
    totals = totals.multiply(abs(totals) > _CANCELLED * (abs(table) @ abs(weights))).tocsr()
    totals.eliminate_zeros()
    (kept,) = np.nonzero(np.diff(totals.indptr))
    return Transitions(*fields).take(firsts[kept]), groups[strings[firsts[kept]]], totals[kept]
