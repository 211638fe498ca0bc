"""The outcomes that shots gave, and the estimates that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtorch.devices import program as ir


class Basis(NamedTuple):
    """One set of shots, and all that is estimated from it."""

    letters: dict[int, str]
    terms: list[tuple[int, int, float, ir.Word]]
    """(readout, output, weight, word)."""
    distributions: list[int]
    """The readouts of probabilities and of samples."""


class Tally(NamedTuple):
    """One entry for each outcome that came up. A row whose state is not finite has none."""

    rows: np.ndarray
    bits: np.ndarray
    """Of shape (entries, measured wires)."""
    counts: np.ndarray


def draw(probabilities: np.ndarray, shots: int | np.ndarray, random: np.random.Generator) -> Tally:
    """Draw from each row of probabilities, which need sum to 1 only roughly."""
    probabilities, size = probabilities.astype(np.float64), probabilities.shape[1]
    total = probabilities.sum(1, keepdims=True)
    valid = np.isfinite(total) & (total > 0)
    probabilities = np.where(valid, probabilities / np.where(valid, total, 1), 1 / size)
    counts = random.multinomial(shots, probabilities) * valid
    rows, outcomes = np.nonzero(counts)
    bits = outcomes[:, None] >> np.arange(size.bit_length() - 1)[::-1] & 1
    return Tally(rows, bits.astype(np.uint8), counts[rows, outcomes])


def estimate(
    readouts: Sequence[ir.Readout],
    basis: Basis,
    tally: Tally,
    shots: int,
    outputs: Sequence[np.ndarray],
    random: np.random.Generator,
) -> None:
    """Add what the basis measures to `outputs`, of shape (rows, size) each."""
    n_rows, (rows, bits, counts) = len(outputs[0]), tally
    column = {wire: index for index, wire in enumerate(basis.letters)}
    scale = np.where(np.bincount(rows, counts, n_rows) == shots, shots, np.nan)
    for index, output, weight, word in basis.terms:
        odd = bits[:, [column[wire] for wire, _ in word]].sum(1) & 1
        totals = np.bincount(rows, np.where(odd, -counts, counts), n_rows)
        outputs[index][:, output] += weight * totals / scale
    sequence = None
    for index in basis.distributions:
        readout = readouts[index]
        assert isinstance(readout, (ir.Probabilities, ir.Samples))
        own = bits[:, [column[wire] for wire in readout.wires]]
        if isinstance(readout, ir.Probabilities):
            places = rows * readout.size + own @ (1 << np.arange(own.shape[1])[::-1])
            totals = np.bincount(places, counts, n_rows * readout.size).reshape(n_rows, -1)
            outputs[index][:] = totals / scale[:, None]
            continue
        if np.isnan(scale).any():
            raise ValueError("cannot draw samples: an angle or an amplitude is not finite")
        if sequence is None:
            order = np.argsort(rows, kind="stable")
            sequence = random.permuted(np.repeat(order, counts[order]).reshape(n_rows, -1), axis=1)
        outputs[index][:] = own[sequence].reshape(n_rows, -1)
