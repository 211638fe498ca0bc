"""Pauli strings, their binary symplectic representation, and the terms of observables.

A Pauli string P is stored sparsely, as (wire, letter) pairs. Its symplectic representation is a
pair of bit masks: x has the wires with X or Y, and z the wires with Z or Y. X**x is X on each wire
of x, and Z**z likewise. Since Y = i X Z, for a basis state |r>,

    P = i**popcount(x & z) X**x Z**z,    P |r> = i**popcount(x & z) (-1)**popcount(r & z) |r ^ x>.

A Hermitian matrix M on k wires has the Pauli decomposition M = sum_P trace(P M) P / 2**k. Matrices
have the shape (2**k, 2**k), with the first wire as the most significant bit of an index.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from qtorch.devices.caches import cached

PauliString = tuple[tuple[int, str], ...]
"""A product of Pauli matrices, as (wire, "X", "Y" or "Z") pairs sorted by wire. () is I."""

PauliSum = tuple[tuple[float, PauliString], ...]
"""sum(weight * P), as (weight, Pauli string) pairs."""

PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
"""I, X, Y and Z, of shape (4, 2, 2)."""

EXPANDED_WIRES = 3
"""Up to this many wires, a matrix or a projector is cheapest as a Pauli sum."""

WIDEST_EXPANDED_PROJECTOR = 16


class Matrix(NamedTuple):
    """A Hermitian factor of a Term, on `wires`. One of the other three fields defines it."""

    wires: tuple[int, ...]
    constant: bytes = b""
    """The entries of a constant matrix, as little-endian complex128, which keeps it hashable."""
    captured: Any = None
    """The user's tensor, read at each call. In a Program, the index of the input that holds it.

    The tensor is (2**k, 2**k), and the input holds it flattened, in (real, imaginary) pairs.
    """
    bits: tuple[int, ...] = ()
    """If given, the matrix is the projector on the basis state in which `wires` hold these bits."""

    @property
    def array(self) -> np.ndarray:
        """The constant matrix, of shape (2**k, 2**k)."""
        return np.frombuffer(self.constant, "<c16").reshape(1 << len(self.wires), -1)


class Term(NamedTuple):
    """One term of an observable: weight * prod(coefficients) * word * prod(matrices).

    The Pauli string `word` and the matrices act on distinct wires. At most one matrix is a
    projector.
    """

    weight: Any
    """A float. It is complex only while a product is worked out."""
    word: PauliString = ()
    coefficients: tuple[Any, ...] = ()
    """Variable scalar factors.

    In a user's Observable, they are tensors or symbolic Expressions of the circuit's parameters. In
    a Program, they are indices into the input that holds their values.
    """
    matrices: tuple[Matrix, ...] = ()

    @property
    def wires(self) -> list[int]:
        return [wire for wire, _ in self.word] + [w for each in self.matrices for w in each.wires]

    def on(self, move: Callable[[int], int]) -> Term:
        """Return the term with each wire w moved to move(w)."""
        word = tuple(sorted((move(wire), letter) for wire, letter in self.word))
        matrices = tuple(m._replace(wires=tuple(map(move, m.wires))) for m in self.matrices)
        return Term(self.weight, word, self.coefficients, matrices)


@cached(8 << 20, 64)
def matrix_of(letters: str) -> np.ndarray:
    """Return the Kronecker product (2**k, 2**k) of k Pauli letters, such as "XIZ"."""
    return functools.reduce(np.kron, [PAULIS["IXYZ".index(letter)] for letter in letters])


@functools.cache
def all_pauli_matrices(n_wires: int) -> np.ndarray:
    """Return the matrices of `all_pauli_strings`, of shape (4**n, 2**n, 2**n), for a small n."""
    return functools.reduce(np.kron, [PAULIS] * n_wires)


def all_pauli_strings(n_wires: int) -> tuple[PauliString, ...]:
    """Return the 4**n Pauli strings on wires 0..n - 1, ordered II, IX, IY, IZ, XI and so on."""
    spelled = product("IXYZ", repeat=n_wires)
    return tuple(tuple((i, p) for i, p in enumerate(letters) if p != "I") for letters in spelled)


def mask_of(wires: Iterable[int]) -> int:
    """Return the bit mask in which bit w is set for each wire w."""
    mask = 0
    for wire in wires:
        mask |= 1 << wire
    return mask


def index_masks(wires: Sequence[int]) -> dict[int, int]:
    """Return each wire's bit in the index of a basis state. The first is the most significant."""
    return {wire: 1 << bit for bit, wire in enumerate(reversed(wires))}


def masks_of(
    word: Iterable[tuple[int, str]], masks: Mapping[int, int] | None = None
) -> tuple[int, int]:
    """Return the symplectic masks x and z, for which the string is phase_of(x, z) X**x Z**z.

    `masks` gives each wire's bit. Without it, wire w is bit w.
    """
    x = z = 0
    for wire, letter in word:
        mask = 1 << wire if masks is None else masks[wire]
        if letter in "XY":
            x |= mask
        if letter in "YZ":
            z |= mask
    return x, z


def phase_of(x: int, z: int) -> complex:
    """Return i**(number of Ys), since Y = i X Z.

    The Pauli string's matrix has conj(phase) (-1)**parity(r & z) at (r, r ^ x), and zeros
    elsewhere.
    """
    return (1, 1j, -1, -1j)[(x & z).bit_count() & 3]


def string_from_masks(x: int, z: int) -> PauliString:
    """Return the Pauli string with the symplectic masks x and z, in which wire w is bit w."""
    letters, left = [], x | z
    while left:
        wire = (left & -left).bit_length() - 1
        letters.append((wire, "IXZY"[(x >> wire & 1) + 2 * (z >> wire & 1)]))
        left &= left - 1
    return tuple(letters)


def decompose(
    matrix: np.ndarray, wires: Sequence[int], least: float = 0
) -> list[tuple[complex, PauliString]]:
    """Return (trace(P matrix) / 2**k, P) for each Pauli string P whose weight exceeds `least`."""
    weights = matrix.reshape([2] * 2 * len(wires))
    for left in range(len(wires), 0, -1):
        weights = np.tensordot(weights, PAULIS / 2, ([0, left], [2, 1]))
    return [
        (
            complex(weights[tuple(letters)]),
            tuple((wire, "IXYZ"[i]) for wire, i in zip(wires, letters, strict=True) if i),
        )
        for letters in np.argwhere(abs(weights) > least)
    ]


def _decompose_projector(matrix: Matrix) -> list[tuple[float, PauliString]]:
    """Expand the product of (I + Z) / 2 for each bit 0, and (I - Z) / 2 for each bit 1."""
    if (width := len(matrix.wires)) > WIDEST_EXPANDED_PROJECTOR:
        raise ValueError(f"a projector on {width} wires is too wide to write as Pauli strings")
    words: list[tuple[float, PauliString]] = [(0.5**width, ())]
    for wire, bit in zip(matrix.wires, matrix.bits, strict=True):
        words += [(-weight if bit else weight, (*word, (wire, "Z"))) for weight, word in words]
    return words


def expand(terms: Iterable[Term], widest: float = math.inf) -> Iterator[Term]:
    """Replace constant matrices, and projectors on up to `widest` wires, by their Pauli sums."""
    for term in terms:
        if not term.matrices:
            yield term
            continue
        products, kept = [(term.weight, term.word)], []
        for matrix in term.matrices:
            if matrix.constant:
                parts = [(a.real, p) for a, p in decompose(matrix.array, matrix.wires) if a.real]
            elif matrix.bits and len(matrix.wires) <= widest:
                parts = _decompose_projector(matrix)
            else:
                kept.append(matrix)
                continue
            products = [(a * b, tuple(sorted(p + q))) for a, p in products for b, q in parts]
        yield from (Term(weight, word, term.coefficients, tuple(kept)) for weight, word in products)


def strings_from_bits(xs: np.ndarray, zs: np.ndarray) -> list[PauliString]:
    """Return the Pauli strings whose symplectic bits are two boolean arrays (strings, wires)."""
    codes = xs + 2 * zs.astype(np.uint8)
    rows, wires = np.nonzero(codes)
    pairs = [(wire, letter) for wire in range(codes.shape[1]) for letter in "IXZY"]
    letters = tuple([pairs[index] for index in (4 * wires + codes[rows, wires]).tolist()])
    bounds = np.searchsorted(rows, np.arange(len(codes) + 1)).tolist()
    return [letters[first:last] for first, last in pairwise(bounds)]
