"""Runs a C function on several threads at once.

torch's OpenMP threads spin for a while after each of its operations, so a second pool would fight
them for the cores. Where it can, this borrows them, which also takes microseconds where waking a
Python thread takes a tenth of a millisecond. Each calling thread gets a team of its own. OpenMP
hangs in a forked process, so there, and where it cannot be found, Python's threads do the work.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


class Routine:
    """A C function of one address, which runs without the GIL."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


@cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    if sys.platform != "linux":
        return None
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return None if flags & _FORKED_WITHOUT_EXEC else parallel


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="qtorch")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_openmp.cache_clear)
    os.register_at_fork(after_in_child=_pool.cache_clear)


def launch(routine: Routine, argument: int, tasks: int) -> None:
    """Call `routine` on up to `tasks` threads. It must finish the job however few of them come."""
    if tasks == 1:
        routine.call(argument)
    elif parallel := _openmp():
        # A team of another size than torch's would make OpenMP end threads and start them again.
        parallel(routine.address, argument, max(tasks, torch.get_num_threads()), 0)
    else:
        helpers = [_pool().submit(routine.call, argument) for _ in range(tasks - 1)]
        try:
            routine.call(argument)
        finally:  # the caller frees the memory that they work on
            running = [helper for helper in helpers if not helper.cancel()]
            interruption = None
            while not all(helper.done() for helper in running):
                try:
                    wait(running)
                except BaseException as error:
                    interruption = error
            if interruption:
                raise interruption
