"""Excitations and molecular Hamiltonians, under the Jordan-Wigner map. A 1 is an occupied mode."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch

from qtorch.circuit import origins
from qtorch.circuit.checks import as_tensor
from qtorch.circuit.observables import Observable
from qtorch.devices import torch_private
from qtorch.devices.algebra.paulis import Term, words_of

MOST_ORBITALS = 32

_SYMMETRY_TOLERANCE = 1e-7
_ROUNDING = 1e-14
"""A word is dropped if its weight is this much smaller than the largest integral."""


def excitation_layout(modes: Sequence[int]) -> tuple[tuple[int, ...], str, int]:
    """Return an excitation's wires, a letter for each, and 1 if its T has a minus sign.

    T empties the wires with "-" and fills those with "+". It is signed by each with "Z".
    """
    half, ordered = len(modes) // 2, sorted(modes)
    spans = zip(ordered[::2], ordered[1::2], strict=True)
    between = [wire for first, last in spans for wire in range(first + 1, last)]
    occupied, passed = set(modes[:half]), 0
    for mode in (*reversed(modes[:half]), *reversed(modes[half:])):
        passed += sum(other < mode for other in occupied)
        occupied ^= {mode}
    return (*modes, *between), "-" * half + "+" * half + "Z" * len(between), passed % 2


def _integrals(value: Any, name: str) -> np.ndarray:
    tensor = as_tensor(value, f"molecular_hamiltonian: {name}")
    if not torch_private.is_constant(tensor):
        raise ValueError(f"molecular_hamiltonian: {name} must be constant; detach it")
    array = torch_private.peek(tensor, torch.complex128)
    if not np.isfinite(array).all() or abs(array.imag).max(initial=0) > _SYMMETRY_TOLERANCE:
        raise ValueError(f"molecular_hamiltonian: {name} must be real and finite")
    return np.array(array.real)


def _pair_places(n: int) -> np.ndarray:
    """Return where (p, q) is in a lower triangle that is packed row by row."""
    high, low = np.maximum(*np.indices((n, n))), np.minimum(*np.indices((n, n)))
    return high * (high + 1) // 2 + low


def _unpacked(two: np.ndarray, n: int) -> np.ndarray:
    pairs = n * (n + 1) // 2
    if two.shape == (pairs * (pairs + 1) // 2,):
        two = two[_pair_places(pairs)]
    if two.shape == (pairs, pairs):
        return two[_pair_places(n)][..., _pair_places(n)]
    if two.shape not in ((n, n, n, n), (n * n, n * n)):
        raise ValueError(
            f"molecular_hamiltonian: for {n} orbitals, two must have shape {(n,) * 4}, or be "
            f"packed as {(pairs, pairs)} or ({pairs * (pairs + 1) // 2},); got {two.shape}"
        )
    return two.reshape(n, n, n, n)


def _is_symmetric(array: np.ndarray, *orders: Sequence[int]) -> bool:
    allowed = _SYMMETRY_TOLERANCE * max(1, abs(array).max())
    return all(abs(array - array.transpose(order)).max() <= allowed for order in orders)


def _require_chemists_order(two: np.ndarray) -> None:
    swaps = (1, 0, 2, 3), (2, 3, 0, 1)
    if _is_symmetric(two, *swaps):
        return
    advice = ""
    for order, name in (
        ((0, 2, 1, 3), "physicists'"),
        ((0, 3, 1, 2), "PennyLane's and OpenFermion's"),
    ):
        if not advice and _is_symmetric(two.transpose(order), *swaps):
            advice = f"; from {name} order, as it seems to be, pass two.transpose{order}"
    raise ValueError(
        "molecular_hamiltonian: two must have the chemists' symmetry, "
        f"(pq|rs) = (qp|rs) = (rs|pq){advice}"
    )


def _hopping_words(n: int) -> tuple[np.ndarray, ...]:
    """Return the words of a^H_p a_q + a^H_q a_p for p < q, and of a^H_p a_p, over both spins.

    A word is its mask of X and Y, its mask of Y and Z, its weight, and its p and q.
    """
    words = []
    for first in (0, n):
        for p in range(n):
            words += [(0, 0, 0.5, p, p), (0, 1 << first + p, -0.5, p, p)]
        for p, q in combinations(range(n), 2):
            ends, between = (1 << p | 1 << q) << first, (1 << q) - (2 << p) << first
            words += [(ends, between, 0.5, p, q), (ends, between | ends, 0.5, p, q)]
    types = np.uint64, np.uint64, float, int, int
    return tuple(map(np.array, zip(*words, strict=True), types))


def molecular_hamiltonian(core: Any, one: Any, two: Any) -> Observable:
    """Return a molecule's Hamiltonian on `2 n` wires, from its integrals over n spatial orbitals.

    It is `core + sum(one[p, q] a^H_p a_q) + sum(two[p, q, r, s] a^H_p a^H_r a_s a_q) / 2`, over
    both spins. Orbital i is the wires i and i + n, one for each spin.

    The integrals are real constants in chemists' order, and n is at most 32. `one` has the shape
    `(n, n)`. `two` has `(n, n, n, n)` or `(n * n, n * n)`, or is packed by its fourfold or
    eightfold symmetry. So the results of PySCF's `ao2mo`, `get_h2eff` and `fcidump.read` go in as
    they come. Integrals in another order are refused, with the transposition that fixes them. A
    word is left out if its weight is under 1e-14 of the largest integral.

    >>> qt.molecular_hamiltonian(0.5, [[-1.0]], [1.0])
    -0.25 + 0.25 * Z(0) + 0.25 * Z(1) + 0.25 * Z(0) @ Z(1)
    """
    given = core, one, two
    core, one, two = map(_integrals, given, ("core", "one", "two"))
    if core.size != 1:
        raise ValueError(f"molecular_hamiltonian: core must be one number; got shape {core.shape}")
    n = len(one) if one.ndim else 0
    if one.shape != (n, n) or not 0 < n <= MOST_ORBITALS:
        raise ValueError(
            f"molecular_hamiltonian: one must have shape (n, n), for 1 to {MOST_ORBITALS} spatial "
            f"orbitals; got {one.shape}"
        )
    if not _is_symmetric(one, (1, 0)):
        raise ValueError("molecular_hamiltonian: one must be symmetric")
    _require_chemists_order(two := _unpacked(two, n))
    # With E[p, q] = a^H_p a_q over both spins, the last sum is that of two[p, q, r, s] times
    # E[p, q] E[r, s], less E[p, s] where q = r. Words that anticommute cancel in it.
    xs, zs, weights, p, q = _hopping_words(n)
    a, b = np.nonzero(np.bitwise_count(xs[:, None] & zs ^ zs[:, None] & xs) % 2 == 0)
    x, z, n_ys = xs[a] ^ xs[b], zs[a] ^ zs[b], np.bitwise_count(xs & zs).astype(int)
    power = n_ys[a] + n_ys[b] - np.bitwise_count(x & z) + 2 * np.bitwise_count(zs[a] & xs[b])
    pairs = (1 - power % 4) * weights[a] * weights[b] * two[p[a], q[a], p[b], q[b]] / 2
    singles = weights * (one - np.einsum("prrq->pq", two) / 2)[p, q]
    masks = np.stack([np.concatenate([xs, x]), np.concatenate([zs, z])], 1)
    masks, places = np.unique(masks.view("V16"), return_inverse=True)
    totals = np.bincount(places.ravel(), np.concatenate([singles, pairs]))
    totals[0] += core.item()  # the identity's
    is_kept = abs(totals) > _ROUNDING * max(abs(one).max(), abs(two).max())
    bits = masks[is_kept].view(np.uint64).reshape(-1, 2, 1) >> np.arange(2 * n, dtype=np.uint64) & 1
    words = words_of(bits[:, 0] == 1, bits[:, 1] == 1)
    terms = tuple(map(Term, totals[is_kept].tolist(), words)) or (Term(0.0),)
    return Observable(terms, (), origins.copies_of(*given))
