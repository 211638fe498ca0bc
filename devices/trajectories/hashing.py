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


def uniform(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Return those outputs as numbers in [0, 1)."""
    return (split_mix(keys, counters) >> 11) * 2.0**-53
