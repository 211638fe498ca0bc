"""The Jordan-Wigner transformation, which writes fermion operators as sums of Pauli strings.

The annihilation operator of mode p is a_p = Z_0 ... Z_(p-1) (X_p + i Y_p) / 2. Its adjoint, a^H_p,
is the creation operator. Mode p is wire p, and |1> is an occupied mode. Of n spatial orbitals,
orbital i is the modes i and i + n, one for each spin. Strings are multiplied in the symplectic
representation X**x Z**z, which has X on the wires of the mask x, and Z on those of z. In a mask,
wire w is bit w.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy

from qtorch.devices.algebra import bitstrings
from qtorch.devices.algebra.paulis import PauliString, Term, phase_of, strings_from_bits

LONGEST_PRODUCT = 16
"""A product of k ladder operators is up to 2**k Pauli strings."""

MOST_ORBITALS = 64
"""The Pauli strings of n spatial orbitals number about 1.5 n**4, which is 25 million here."""

ROUNDING = 1e-14
"""A string is dropped if |coefficient| is at most this fraction of the largest integral."""


def excitation_layout(modes: Sequence[int]) -> tuple[tuple[int, ...], str, int]:
    """Return the Jordan-Wigner form of T = a^H_q a_p, or of T = a^H_r a^H_s a_p a_q.

    Args:
        modes: (p, q) or (p, q, r, s). T empties the first half of them, and fills the second half.

    Returns:
        T's wires; a letter for each, which is "-" for |0><1|, "+" for |1><0|, or "Z"; and 1 if T
        is minus the product of those, or else 0.
    """
    half, ordered = len(modes) // 2, sorted(modes)
    spans = zip(ordered[::2], ordered[1::2], strict=True)
    between = [wire for first, last in spans for wire in range(first + 1, last)]
    occupied, passed = set(modes[:half]), 0
    for mode in (*reversed(modes[:half]), *reversed(modes[half:])):
        passed += sum(other < mode for other in occupied)
        occupied ^= {mode}
    return (*modes, *between), "-" * half + "+" * half + "Z" * len(between), passed % 2


@lru_cache(maxsize=4096)
def _on_neighbours(letters: str, modes: tuple[int, ...]) -> tuple[list[tuple[int, int]], list[Any]]:
    """Return the masks (x, z) and the weights of a product of ladder operators on modes 0, 1, ...

    Each mode m is bit 2 m + 1, and bit 2 m stands for all the wires between it and the mode before.
    """
    x, weights = 0, {0: 1.0}
    for letter, mode in zip(letters, modes, strict=True):
        # a^H and a are X Z...Z (1 + Z) / 2 and X Z...Z (1 - Z) / 2.
        own, product = 2 << 2 * mode, defaultdict[int, float](float)
        for z, weight in weights.items():
            weight *= -0.5 if z & own else 0.5
            product[z ^ own - 1] += weight
            product[z ^ 2 * own - 1] += weight if letter == "+" else -weight
        x, weights = x ^ own, {z: weight for z, weight in product.items() if weight}
    return [(x, z) for z in weights], [w * phase_of(x, z).conjugate() for z, w in weights.items()]


def ladder_strings(
    products: Iterable[tuple[str, tuple[int, ...]]],
) -> tuple[list[PauliString], Any]:
    """Expand products of ladder operators into Pauli strings.

    Args:
        products: each as a letter for each operator, "+" for a^H or "-" for a, and their modes.

    Returns:
        The distinct strings, and their complex weights as a sparse array (strings, products).
    """
    numbers, pairs = dict[PauliString, int](), dict[tuple[int, str], tuple[int, str]]()
    known: dict[tuple[int, ...], dict[tuple[int, int], int]] = defaultdict(dict)
    indptr, indices, weights = [0], list[int](), list[complex]()

    def number(modes: tuple[int, ...], x: int, z: int) -> int:
        word = list[tuple[int, str]]()
        for index, mode in enumerate(modes):
            if z >> 2 * index & 1:
                word += [(wire, "Z") for wire in range(modes[index - 1] + 1 if index else 0, mode)]
            if code := (x >> 2 * index + 1 & 1) + (z >> 2 * index & 2):
                word.append((mode, "IXZY"[code]))
        return numbers.setdefault(tuple(map(pairs.setdefault, word, word)), len(numbers))

    for letters, modes in products:
        distinct = tuple(sorted(set(modes)))
        masks, own = _on_neighbours(letters, tuple(map(distinct.index, modes)))
        found = known[distinct]
        for each in masks:
            if each not in found:
                found[each] = number(distinct, *each)
        indices += map(found.__getitem__, masks)
        weights += own
        indptr.append(len(indices))
    arrays = np.array(weights, complex), np.array(indices, np.int64), indptr
    return [*numbers], scipy.sparse.csc_array(arrays, (len(numbers), len(indptr) - 1))


class _HoppingTerms(NamedTuple):
    """The terms weights * X**xs Z**zs, each from hopping between the spatial orbitals p and q.

    The masks have the shape (terms, words), and the other arrays (terms,).
    """

    xs: np.ndarray
    zs: np.ndarray
    weights: np.ndarray
    p: np.ndarray
    q: np.ndarray


def _hopping_strings(n: int) -> _HoppingTerms:
    """Return the terms of a^H_p a_q + a^H_q a_p for p < q, and of a^H_p a_p, over both spins.

    Here p and q run over the n spatial orbitals.
    """
    terms = []
    for first in (0, n):
        for p in range(n):
            terms += [(0, 0, 0.5, p, p), (0, 1 << first + p, -0.5, p, p)]
        for p, q in combinations(range(n), 2):
            ends, between = (1 << p | 1 << q) << first, (1 << q) - (2 << p) << first
            terms += [(ends, between, 0.5, p, q), (ends, between | ends, -0.5, p, q)]
    xs, zs, *others = zip(*terms, strict=True)
    n_words = -(-2 * n // bitstrings.WORD_BITS)
    masks = bitstrings.pack(xs, n_words), bitstrings.pack(zs, n_words)
    return _HoppingTerms(*masks, *map(np.array, others))


def jordan_wigner(core: float, one: np.ndarray, two: np.ndarray) -> tuple[Term, ...]:
    """Return a molecular Hamiltonian as a Pauli sum on 2 n wires.

        H = core + sum(one[p, q] a^H_p a_q) + sum(two[p, q, r, s] a^H_p a^H_r a_s a_q) / 2

    This is several times faster than `ladder_strings`, since it relies on the symmetry of real
    orbitals. Here p, q, r and s run over the n spatial orbitals. The sums also run over both spins,
    where p and q share one spin, and r and s share one.

    Args:
        core: the constant energy.
        one: the one-electron integrals, real and symmetric, of shape (n, n).
        two: the two-electron integrals (pq|rs) in chemists' notation, real and with its eightfold
            symmetry, of shape (n, n, n, n).
    """
    # With E[p, q] = a^H_p a_q over both spins, the last sum is that of two[p, q, r, s] times
    # E[p, q] E[r, s], less E[p, s] where q = r. Products of anticommuting strings cancel.
    xs, zs, weights, p, q = _hopping_strings(n := len(one))
    a, b = np.nonzero((two != 0)[p, q][:, p, q])
    ab, ba = (np.bitwise_count(zs[i] & xs[j]).sum(1, np.uint8) & 1 for i, j in ((a, b), (b, a)))
    a, b, is_negated = (each[ab == ba] for each in (a, b, ab))  # from Z X = -X Z
    pairs = (1 - 2.0 * is_negated) * weights[a] * weights[b] * two[p[a], q[a], p[b], q[b]] / 2
    singles = weights * (one - np.einsum("prrq->pq", two) / 2)[p, q]
    masks = np.hstack([xs, zs])
    masks, places = bitstrings.distinct(np.concatenate([masks, masks[a] ^ masks[b]]))
    totals = np.bincount(places, np.concatenate([singles, pairs]))
    totals[0] += core  # the identity sorts first
    is_kept = abs(totals) > ROUNDING * max(abs(one).max(), abs(two).max())
    halves = np.hsplit(masks[is_kept], 2)
    x, z = (bitstrings.unpack(each)[:, : -2 * n - 1 : -1] == 1 for each in halves)
    totals = totals[is_kept] * (1 - (x & z).sum(1) % 4)  # the Ys come in pairs, and XZ XZ is -YY
    return tuple(map(Term, totals.tolist(), strings_from_bits(x, z)))
