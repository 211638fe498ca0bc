"""Counter-based random numbers, so that a trajectory's noise depends on nothing but its seed."""

from __future__ import annotations

import numpy as np


def split_mix(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Return output number `counters`, counted from 0, of SplitMix64 with the seeds `keys`."""
    mixed = keys + (np.array(counters, np.uint64, ndmin=1) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> shift
        mixed *= np.uint64(factor)
    return mixed ^ mixed >> 31


def to_uniform(hashes: np.ndarray) -> np.ndarray:
    """Return outputs of `split_mix` as uniform numbers in [0, 1)."""
    return (hashes >> 11) * 2.0**-53
