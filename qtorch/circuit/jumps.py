"""Checks the jump operators of `evolve`, and writes the constant ones as Pauli sums.

The jump operator sqrt(rate) J acts for a time t with the strength rate * t. On k wires,
J = sum(a[P] P) over the Pauli strings P, with the complex weights a[P] = trace(P J) / 2**k. An open
evolution is one "lindblad" instruction, whose angles are, in order:

- t times the weight of each of the Hamiltonian's strings, as for a closed evolution.
- For each jump, its strength, and then the real and the imaginary part of each a[P].
- t, and then each rate. These only have their signs checked.

A matrix that is read at each call has no strings there. Such matrices come directly before the
"lindblad", in order, each as a "jump" instruction.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from qtorch.circuit import arrays
from qtorch.circuit.checks import as_wires, shown
from qtorch.circuit.spec import WIDEST_TRAINED_JUMP
from qtorch.devices.algebra.paulis import PauliString, decompose

MOST_STRINGS = 256
"""The limit on a constant jump's Pauli strings, since the generator has a term for each pair."""

_ROUNDING = 1e-15


class Jump(NamedTuple):
    """A checked jump operator."""

    rate: Any
    given: Any
    """The matrix, as the user gave it."""
    matrix: arrays.Array
    wires: tuple[int, ...]
    words: tuple[PauliString, ...]
    weights: list[float]
    """The real and the imaginary part of each string's weight, in turn."""


def _pauli_sum(matrix: arrays.Array, wires: tuple[int, ...]) -> list[tuple[complex, PauliString]]:
    if not isinstance(matrix, np.ndarray):
        if len(wires) > WIDEST_TRAINED_JUMP:
            raise ValueError(
                f"evolve: a trainable or batched jump matrix may have {WIDEST_TRAINED_JUMP} wires; "
                f"got {len(wires)}. Detach it, and train the rate"
            )
        return []
    terms = decompose(matrix, wires, _ROUNDING * abs(matrix).max())
    if len(terms) > MOST_STRINGS:
        raise ValueError(
            f"evolve: a jump matrix may be a sum of {MOST_STRINGS} Pauli strings, as any on 4 "
            f"wires is; this one needs {len(terms):,}"
        )
    return terms or [(0j, ())]


def read_jumps(jumps: Any, n_wires: int) -> Iterator[Jump]:
    """Check a list of `(rate, matrix, wires)` triples, except for the rates."""
    for each in jumps if isinstance(jumps, Iterable) else [jumps]:
        if not isinstance(each, (tuple, list)) or len(each) != 3:
            raise TypeError(
                "evolve: jumps must be a list of triples, as in [(rate, matrix, wires)]; found "
                f"{shown(each)}"
            )
        rate, given, wires = each[0], each[1], as_wires(each[2], "evolve: a jump", n_wires)
        terms = _pauli_sum(matrix := arrays.as_jump_matrix(given, len(wires)), wires)
        words = tuple([tuple(sorted(word)) for _, word in terms])
        weights = [part for weight, _ in terms for part in (weight.real, weight.imag)]
        yield Jump(rate, given, matrix, wires, words, weights)
