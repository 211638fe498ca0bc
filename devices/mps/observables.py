"""An observable of a Moments readout as one operator, whose weights are further numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, memory, moments
from qtorch.devices.algebra.paulis import Matrix, Term
from qtorch.devices.mps.network import Terms, TooLarge
from qtorch.devices.mps.operators import (
    CODES,
    MOST_TERMS,
    Operator,
    from_terms,
    pair_weights,
    unit_codes,
)
from qtorch.devices.simulator import CPU
from qtorch.devices.tensors import outer, to_pairs

_CELL_BYTES = 32
"""What building an operator takes for each pair of a term and a site."""


def _arrays(term: Term) -> list[Matrix]:
    return [matrix for matrix in term.matrices if not matrix.bits]


def count_numbers(terms: Sequence[Term]) -> int:
    """Return how many weights there are: a number per term, then its matrices' product as pairs."""
    widths = [sum(len(matrix.wires) for matrix in _arrays(term)) for term in terms]
    return len(terms) + sum(2 << 2 * width for width in widths if width)


def to_operator(terms: Sequence[Term], sites: Sequence[int], first: int) -> Operator:
    if (count := count_numbers(terms)) > 2 * MOST_TERMS:
        raise TooLarge(count**2)
    own = sorted({sites[wire] for term in terms for wire in term.wires}) or [0]
    needed = _CELL_BYTES * len(terms) * len(own)
    if needed > memory.ALWAYS_FITS and needed > memory.free_bytes(CPU):
        raise TooLarge(needed // 8)
    columns = {site: column for column, site in enumerate(own)}
    codes, pivots = np.zeros((len(terms), len(own)), np.uint8), np.zeros(len(terms), np.int64)
    for index, term in enumerate(terms):
        bits = [(m.wires[i], str(bit)) for m in term.matrices for i, bit in enumerate(m.bits)]
        for wire, letter in (*term.word, *bits):
            codes[index, column := columns[sites[wire]]] = CODES[letter]
            pivots[index] = max(pivots[index], column)
    plain = np.array([index for index, term in enumerate(terms) if not _arrays(term)], np.int64)
    weights = np.array([term.weight for term in terms], complex)
    parts = [(codes[plain], pivots[plain], *Terms(np.arange(len(plain)), plain, weights[plain]))]
    n_terms, slot = len(plain), len(terms)
    for index, term in enumerate(terms):
        if not (matrices := _arrays(term)):
            continue
        places = [columns[sites[wire]] for matrix in matrices for wire in matrix.wires]
        shape = [1 << len(matrix.wires) for matrix in matrices for _ in range(2)]
        indices = np.indices(shape).reshape(len(matrices), 2, -1)
        units = [
            unit_codes(i, j, len(m.wires)) for m, (i, j) in zip(matrices, indices, strict=True)
        ]
        expanded = np.tile(codes[index], (count := 4 ** len(places), 1))
        expanded[:, places] = np.concatenate(units, 1)
        entries, slots, factors = pair_weights(count, n_terms, slot)
        middle = np.full(count, sorted(places)[len(places) // 2])
        parts.append((expanded, middle, entries, slots, term.weight * factors))
        n_terms, slot = n_terms + count, slot + 2 * count
    codes, pivots, *arrays = map(np.concatenate, zip(*parts, strict=True))
    return Operator(tuple(own), from_terms(codes, pivots, Terms(*arrays)), first, True)


def numbers_of(
    terms: Sequence[Term], readout: ir.Moments, inputs: Sequence[Tensor], one: Tensor
) -> list[Tensor]:
    """Return the weights in parts of shape (rows or 1, 1, count). `one` is (1, 1, 1)."""
    given = one if readout.coefficients is None else inputs[readout.coefficients]
    table = moments.product_table([term.coefficients for term in terms])
    parts, like = [moments.multiply_entries(given, table)], torch.complex(one, one)
    for index, term in enumerate(terms):
        if matrices := [moments.hermitian_part(each, inputs, like) for each in _arrays(term)]:
            product = functools.reduce(outer, [to_pairs(each).reshape(-1, 2) for each in matrices])
            parts.append(parts[0][..., index, None] * product.flatten())
    return parts
