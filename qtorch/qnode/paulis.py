"""Algebra on an observable's terms: expands Hermitian matrices and squares into Pauli words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qtorch.devices.program import Word


class Term(NamedTuple):
    """An observable's term, with each tensor replaced by its place among the QNode's tensors."""

    weight: float
    word: Word
    coefficients: tuple[int, ...]
    matrices: tuple[tuple[np.ndarray | int, tuple[int, ...]], ...] = ()


_BASIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


def _decompose(matrix: np.ndarray, wires: Sequence[int]) -> list[tuple[float, Word]]:
    """Return the weight, trace(P @ matrix) / size, of each word P that has one."""
    weights = matrix.reshape([2] * 2 * len(wires))
    for left in range(len(wires), 0, -1):
        weights = np.tensordot(weights, _BASIS / 2, ([0, left], [2, 1]))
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
        for matrix, wires in term.matrices:
            assert isinstance(matrix, np.ndarray)
            parts = _decompose(matrix, wires)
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
