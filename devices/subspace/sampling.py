"""Samples measurement outcomes from a sparse statevector, by the chain rule.

    p(b_0, ..., b_m) = p(b_0) p(b_1 | b_0) ... p(b_m | b_0, ..., b_m-1)

Here b_0 holds the bits of all wires that are measured in the Z basis, and b_k is the bit of the
k-th of the m others. Each of those is rotated into its measurement basis, sampled and projected
before the next one is. Rotating all wires first could multiply the number of nonzero amplitudes by
2**m.

Shots with the same bits so far share a branch, which holds their projected state. A
multinomial splits a row's shots over b_0, and a binomial splits a branch's count at each further
wire. Projecting a wire only rescales an amplitude, unless its basis state has a 1 there or meets
one that has. Until that happens, the branches of one b_0 share the amplitude. So for two particles
on n wires, a branch holds about n amplitudes of its own, and not n**2 / 2.

The input is complex, of shape (rows, basis states), with a row per sample of the batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtorch.devices import memory
from qtorch.devices.algebra import bitstrings
from qtorch.devices.simulator import CPU, OutcomeCounts


class _SparseBranches(NamedTuple):
    """All branches' amplitudes in coordinate (COO) form: three arrays of shape (entries,)."""

    branches: np.ndarray
    places: np.ndarray
    """Each amplitude's basis state, as an index into `basis`."""
    amplitudes: np.ndarray
    basis: np.ndarray
    """Basis states, of shape (states, words)."""

    def weights(self, n_branches: int) -> np.ndarray:
        """Return each branch's squared norm."""
        squares = self.amplitudes.real**2 + self.amplitudes.imag**2
        return np.bincount(self.branches, squares, n_branches)

    def take(self, index: np.ndarray) -> _SparseBranches:
        branches, places, amplitudes, basis = self
        return _SparseBranches(branches[index], places[index], amplitudes[index], basis)

    def of_branches(self, is_alive: np.ndarray) -> _SparseBranches:
        """Drop the other branches, and renumber those that are alive."""
        is_kept = is_alive[self.branches]
        branches = (np.cumsum(is_alive) - 1)[self.branches[is_kept]]
        return _SparseBranches(branches, self.places[is_kept], self.amplitudes[is_kept], self.basis)


def _with_shared(
    own: _SparseBranches, shared: _SparseBranches, roots: np.ndarray, scales: np.ndarray, mask: int
) -> tuple[_SparseBranches, _SparseBranches]:
    """Copy into each branch the shared amplitudes that the wire with the bit `mask` will change.

    Args:
        shared: amplitudes by root, which is a row's outcome b_0, in ascending order of the roots.
        roots, scales: each branch's root, and the factor on that root's shared amplitudes.

    Returns:
        The branches' own amplitudes, and those that are still shared.
    """
    basis, bit = shared.basis, bitstrings.pack([mask], shared.basis.shape[1])
    is_met = bitstrings.parity(basis, mask)
    rests = np.concatenate([own.basis, basis[is_met]]) & ~bit
    keys = bitstrings.sort_keys(basis)
    found = keys.searchsorted(bitstrings.sort_keys(rests)).clip(max=len(keys) - 1)
    is_met[found[(basis[found] == rests).all(1)]] = True
    is_taken = is_met[shared.places]
    (taken,) = np.nonzero(is_taken)
    starts, stops = (shared.branches[taken].searchsorted(roots, side) for side in ("left", "right"))
    sizes = stops - starts
    memory.require(256 * (len(own.places) + int(sizes.sum())), CPU, "these shots", "use fewer")
    branches = np.repeat(np.arange(len(roots)), sizes)
    copied = taken[np.arange(len(branches)) + (stops - np.cumsum(sizes))[branches]]
    places = len(own.basis) + (np.cumsum(is_met) - 1)[shared.places[copied]]
    added = branches, places, shared.amplitudes[copied] * scales[branches], basis[is_met]
    return (
        _SparseBranches(*map(np.concatenate, zip(own, added, strict=True))),
        shared.take(~is_taken),
    )


def _split_at(entries: _SparseBranches, mask: int, letter: str) -> _SparseBranches:
    """Project the wire with the bit `mask` on the "X" or "Y" basis, times sqrt(2), and clear it.

    That is a Hadamard gate, after diag(1, -i) for "Y". Branch j becomes 2 j + the outcome.
    """
    branches, places, amplitudes, basis = entries
    is_used = np.bincount(places, minlength=len(basis)) > 0
    basis, places = basis.compress(is_used, 0), (np.cumsum(is_used) - 1)[places]
    is_high = bitstrings.parity(basis, mask)[places]
    rests, merged = bitstrings.distinct(basis & ~bitstrings.pack([mask], basis.shape[1]))
    keys = branches * len(rests) + merged[places]
    order = np.argsort(keys, stable=True)
    (firsts,) = np.nonzero(np.diff(keys[order], prepend=-1))
    low, high = (np.add.reduceat((amplitudes * (is_high == bit))[order], firsts) for bit in (0, 1))
    high = high * (-1j if letter == "Y" else 1)
    branches, places = np.divmod(keys[order[firsts]], len(rests))
    return _SparseBranches(
        np.concatenate([2 * branches, 2 * branches + 1]),
        np.tile(places, 2),
        np.concatenate([low + high, low - high]),
        rests,
    )


def sample(
    vectors: np.ndarray,
    basis: np.ndarray,
    letters: Mapping[int, str],
    masks: Mapping[int, int],
    shots: int,
    random: np.random.Generator,
) -> OutcomeCounts:
    """Return the outcomes of `shots` shots for each row. A row that is not finite gets none.

    Args:
        vectors: complex amplitudes, of shape (rows, basis states).
        basis: each column's basis state, ascending, of shape (basis states, words).
        letters: each measured wire's Pauli operator, "X", "Y" or "Z".
        masks: each wire's bit in a basis state.

    Returns:
        A histogram of the outcomes that occurred: their rows and counts, of shape (outcomes,), and
            their bits, (outcomes, measured wires), in the order of `letters`. Bit 0 stands for the
            eigenvalue +1.
    """
    n_words, vectors = basis.shape[1], vectors.astype(complex)
    (rows,) = np.nonzero(np.isfinite(vectors).all(1) & vectors.any(1))
    z_mask = bitstrings.pack([sum(masks[w] for w in letters if letters[w] == "Z")], n_words)
    patterns, kinds = bitstrings.distinct(basis & z_mask)
    branches, places = np.nonzero(vectors[rows])
    amplitudes = vectors[rows[branches], places]
    entries = _SparseBranches(branches * len(patterns) + kinds[places], places, amplitudes, basis)
    weights = entries.weights(len(rows) * len(patterns)).reshape(-1, len(patterns))
    # NumPy gives the last outcome whatever rounding leaves, so that must be a possible one.
    order, table = np.argsort(weights, 1), np.empty(weights.shape, np.int64)
    chances = np.take_along_axis(weights, order, 1) / weights.sum(1, keepdims=True)
    np.put_along_axis(table, order, random.multinomial(shots, chances), 1)
    alive, kinds = np.nonzero(table)
    shared = entries.of_branches(table.ravel() > 0)
    shared = shared.take(np.argsort(shared.branches, stable=True))
    entries = _SparseBranches(*[each[:0] for each in shared])
    roots, scales = np.arange(n_roots := len(alive)), np.ones(len(alive))
    rows, counts, outcomes = rows[alive], table[alive, kinds], patterns[kinds]
    for wire in [wire for wire in letters if letters[wire] != "Z"] if len(rows) else ():
        entries, shared = _with_shared(entries, shared, roots, scales, masks[wire])
        entries = _split_at(entries, masks[wire], letters[wire])
        weights = entries.weights(2 * len(roots)).reshape(-1, 2)
        weights = weights + (scales**2 * shared.weights(n_roots)[roots])[:, None]
        ones = random.binomial(counts, weights[:, 1] / weights.sum(1))
        counts = np.stack([counts - ones, ones], 1).ravel()
        # Normalising keeps a branch's weight from overflowing or underflowing on many wires.
        norms = np.sqrt(np.where(weights > 0, weights, 1).ravel())
        entries = entries._replace(amplitudes=entries.amplitudes / norms[entries.branches])
        (alive,), entries = np.nonzero(counts), entries.of_branches(counts > 0)
        outcomes = outcomes[alive // 2]
        outcomes[alive % 2 == 1] |= bitstrings.pack([masks[wire]], n_words)
        rows, counts = rows[alive // 2], counts[alive]
        roots, scales = roots[alive // 2], scales[alive // 2] / norms[alive]
    # Allow three 8-byte copies of each bit, since the readouts' tables work in int64.
    memory.require(24 * len(letters) * len(rows), CPU, f"{len(rows)} outcomes", "use fewer shots")
    columns = [-masks[wire].bit_length() for wire in letters]
    return OutcomeCounts(rows, bitstrings.unpack(outcomes)[:, columns], counts)
