"""The labels of a state that is stored on some of the basis states only.

The state is a real vector, whose entries are called slots. A slot's label is its basis state, plus
an imaginary bit if it holds an imaginary part. So a real state needs only one slot per basis state.
A label is a string of n_wires // 64 + 1 words (algebra/bitstrings.py). Its highest bit is the
imaginary one, and its lowest bits are the wires', with the last wire lowest.
"""

from __future__ import annotations

import numpy as np

from qtorch.devices.algebra.bitstrings import WORD_BITS
from qtorch.devices.algebra.paulis import index_masks

IMAGINARY_WIRE = -1
"""The pseudo-wire whose bit in a label is the imaginary one."""


def count_words(n_wires: int) -> int:
    """Return the number of words in a label."""
    return n_wires // WORD_BITS + 1


def is_imaginary(labels: np.ndarray) -> np.ndarray:
    """Return whether each label, of shape (..., words), is that of an imaginary part."""
    return labels[..., 0] >> WORD_BITS - 1 == 1


def sample_of(labels: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` labels, one from each of as many equal ranges, the same at each call."""
    if len(labels) <= count:
        return labels
    offsets = np.arange(count) + np.random.default_rng(0).random(count)
    return labels[(offsets * (len(labels) / count)).astype(np.int64)]


def label_bits(n_wires: int) -> dict[int, int]:
    """Return the mask of each wire's bit in a label."""
    imaginary = 1 << WORD_BITS * count_words(n_wires) - 1
    return {IMAGINARY_WIRE: imaginary, **index_masks(range(n_wires))}
