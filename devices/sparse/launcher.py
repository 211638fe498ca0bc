"""Runs a Job on the kernel."""

from __future__ import annotations

from array import array
from functools import cache

import torch

from qtorch.devices.jit.threads import Routine, launch
from qtorch.devices.sparse.job import Job

VISITS_PER_THREAD = 40_000
"""A thread is worth waking for this many pairs or entries."""

VISITS_PER_LAUNCH = 1 << 26
"""Ctrl-C is heard between launches, so each thread gets about this many in one."""


def count_threads(visits: int) -> int:
    return max(1, min(torch.get_num_threads(), visits // VISITS_PER_THREAD))


@cache
def _routine(bits: int) -> Routine:
    from qtorch.devices.jit.build import get_function  # Numba is slow to load
    from qtorch.devices.jit.formula import Precision
    from qtorch.devices.sparse.kernels import run_job

    what = f"sparse float{bits} kernels for this processor, which takes a few seconds"
    return Routine(get_function(run_job, Job, Precision(bits, 1), what).address)


def run(job: Job, dtype: torch.dtype, threads: int, visits: int) -> None:
    """Run all of a job's items, each of which makes about so many `visits`."""
    routine = _routine(8 * dtype.itemsize)
    together = threads * (1 + VISITS_PER_LAUNCH // (visits + 1))
    for first in range(0, job.items, together):
        last = min(first + together, job.items)
        fields = array("q", (first, job.kind, last, *job[3:]))
        launch(routine, fields.buffer_info()[0], min(threads, last - first))
