"""What Python hands to the kernel, and the call itself."""

from array import array
from functools import cache
from typing import NamedTuple

import torch

from qtorch.devices.simd.threads import Routine, launch

APPLY, UNDO, READ, SEED, COUNT, FILL = range(6)

VISITS_PER_THREAD = 40_000
"""A thread is worth waking for this many pairs or entries."""


class Job(NamedTuple):
    """Threads claim its `items` one by one. The fields from `state` on are addresses.

    APPLY and UNDO run Turns, and an item is a row. READ and SEED run a Sums, and an item is one of
    a row's `parts`. COUNT and FILL build one sum's lines, and an item is a part of the slots.
    """

    claimed: int
    kind: int
    items: int
    size: int
    """The number of slots."""
    length: int
    """That of the rotations, of the sums, or of the groups of words."""
    jets: int = 1
    parts: int = 1
    width: int = 0
    """How many `numbers` a row has in each component."""
    state: int = 0
    costate: int = 0
    numbers: int = 0
    """In float64: the inputs, the sums' cotangents, or the words' weights."""
    totals: int = 0
    """In float64, for each item: the inputs' gradients, or the sums' values."""
    ends: int = 0
    """Where each rotation's pairs begin, or each line's entries."""
    slots: int = 0
    """The pairs, or the entries' columns."""
    values: int = 0
    """The angles' weights in float64, or the entries in the state's precision."""
    term_ends: int = 0
    """Where each angle's terms begin, each part's lines, or each group's words."""
    terms: int = 0
    """Each term's place in `numbers`, each line's slot and sum, or each word's signs."""
    masks: int = 0
    """Each group's flips."""
    labels: int = 0


def count_threads(visits: int) -> int:
    return max(1, min(torch.get_num_threads(), visits // VISITS_PER_THREAD))


@cache
def _routine(bits: int) -> Routine:
    from qtorch.devices.simd.build import get_function  # Numba is slow to load
    from qtorch.devices.simd.formula import Precision
    from qtorch.devices.sparse.kernels import run_job

    what = f"sparse float{bits} kernels for this processor, which takes a few seconds"
    return Routine(get_function(run_job, Job, Precision(bits, 1), what).address)


def run(job: Job, dtype: torch.dtype, threads: int) -> None:
    fields = array("q", job)
    launch(_routine(8 * dtype.itemsize), fields.buffer_info()[0], min(threads, job.items))
