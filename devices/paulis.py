"""The algebra of Pauli words, and of the terms that observables are sums of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Word = tuple[tuple[int, str], ...]
"""A product of Pauli matrices, as (wire, letter) pairs in the order of the wires."""

Sum = tuple[tuple[float, Word], ...]
"""(weight, word) pairs."""

PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
"""I, X, Y and Z."""


class Matrix(NamedTuple):
    """A Hermitian matrix: a constant, as little-endian complex128, unless it is `live`."""

    wires: tuple[int, ...]
    constant: bytes = b""
    live: Any = None

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.constant, "<c16").reshape(1 << len(self.wires), -1)


class Term(NamedTuple):
    """weight * coefficients * word * matrices, whose factors act on distinct wires.

    In an Observable, coefficients and live matrices are tensors. Below that, they are positions.
    """

    weight: float
    word: Word = ()
    coefficients: tuple[Any, ...] = ()
    matrices: tuple[Matrix, ...] = ()

    @property
    def wires(self) -> list[int]:
        return [wire for wire, _ in self.word] + [w for each in self.matrices for w in each.wires]

    def on(self, move: Callable[[int], int]) -> Term:
        """Return the term on other wires."""
        word = tuple(sorted((move(wire), letter) for wire, letter in self.word))
        matrices = tuple(m._replace(wires=tuple(map(move, m.wires))) for m in self.matrices)
        return Term(self.weight, word, self.coefficients, matrices)


def _decompose(matrix: np.ndarray, wires: Sequence[int]) -> list[tuple[float, Word]]:
    """Return the weight, trace(P @ matrix) / size, of each word P that has one."""
    weights = matrix.reshape([2] * 2 * len(wires))
    for left in range(len(wires), 0, -1):
        weights = np.tensordot(weights, PAULIS / 2, ([0, left], [2, 1]))
    return [
        (
            float(weights[tuple(letters)].real),
            tuple((wire, "IXYZ"[i]) for wire, i in zip(wires, letters, strict=True) if i),
        )
        for letters in np.argwhere(weights.real)
    ]


def expand(terms: Iterable[Term]) -> Iterator[Term]:
    """Replace constant Hermitian matrices by Pauli words."""
    for term in terms:
        products = [(term.weight, term.word)]
        for matrix in term.matrices:
            parts = _decompose(matrix.array, matrix.wires)
            products = [(a * b, tuple(sorted(p + q))) for a, p in products for b, q in parts]
        yield from (Term(weight, word, term.coefficients) for weight, word in products)


def _multiply(first: Word, second: Word) -> tuple[int, Word]:
    """Return n and P such that first @ second = i**n P."""
    letters, power = dict(first), 0
    for wire, letter in second:
        other = letters.pop(wire, None)
        if other is None:
            letters[wire] = letter
        elif other != letter:
            letters[wire] = "XYZ".replace(other, "").replace(letter, "")
            power += 1 if other + letter in "XYZX" else 3
    return power % 4, tuple(sorted(letters.items()))


def square(terms: Sequence[Term]) -> list[Term]:
    """Return the terms of a Pauli sum's square, in which words that anticommute cancel."""
    weights: dict[tuple[Word, tuple[int, ...]], float] = defaultdict(float)
    for index, first in enumerate(terms):
        for offset, second in enumerate(terms[index:]):
            power, word = _multiply(first.word, second.word)
            if power % 2 == 0:
                key = word, tuple(sorted(first.coefficients + second.coefficients))
                weights[key] += (2 if offset else 1) * (1 - power) * first.weight * second.weight
    return [Term(weight, *key) for key, weight in weights.items()]
