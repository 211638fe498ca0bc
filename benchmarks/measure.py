"""Times one simulator on one workload, in a process of its own."""

from __future__ import annotations

import itertools
import math
import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import changing
import dynamics
import everyday
import fermions
import interfaces
import lattices
import matrices
import molecules
import networks
import numpy as np
import sampled
import wide
from contestants import CONTESTANTS, Step
from custatevec import custatevec
from isolation import Missing, run_isolated
from report import ROOT
from workloads import Changing, Everyday, Hosted, Job, Lattice, Matrices, Molecule, Sampled, Wide

DENSE_WIRES = 32
SECONDS_OF_RUNS, FEWEST_RUNS = 2.0, 3
SLOW_FACTOR = 5
"""Fewer runs suffice once they have taken this many times the seconds that were asked for."""
CUSTATEVEC = "cuStateVec"


@dataclass
class Timing:
    seconds: float
    first_seconds: float
    """The first step, with whatever it compiles or loads."""
    peak_bytes: int
    """The process's peak resident memory, libraries included."""
    derivatives: list[np.ndarray]


def contestants_for(workload: Job) -> Mapping[str, Callable[[Any, str], Step]]:
    for by_kind in (networks.CONTESTANTS, fermions.CONTESTANTS, dynamics.CONTESTANTS):
        if type(workload) in by_kind:
            return by_kind[type(workload)]
    if isinstance(workload, Lattice):
        return lattices.CONTESTANTS
    if isinstance(workload, Changing):
        return changing.CONTESTANTS
    if isinstance(workload, Everyday):
        return everyday.contestants(workload)
    if isinstance(workload, Matrices):
        return matrices.CONTESTANTS
    if isinstance(workload, Sampled):
        return sampled.CONTESTANTS
    if isinstance(workload, Hosted):
        return interfaces.CONTESTANTS
    if isinstance(workload, Wide):
        return wide.CONTESTANTS
    if isinstance(workload, Molecule):
        return molecules.CONTESTANTS
    if workload.qubits > DENSE_WIRES:
        return {"qtorch": CONTESTANTS["qtorch"]}
    return CONTESTANTS if workload.device == "cpu" else CONTESTANTS | {CUSTATEVEC: custatevec}


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss would start from the peak of the parent process.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def _gpu_wait() -> Callable[[], None]:
    """Return a function that waits for the work that torch has queued. A JAX step waits itself."""
    torch = sys.modules.get("torch")
    return torch.cuda.synchronize if torch and torch.cuda.is_initialized() else lambda: None


def time_steps(step: Step, count: int | None = None, seconds: float = SECONDS_OF_RUNS) -> Timing:
    """Time a first step and `count` more, or by default as many as take `seconds`."""
    wait = _gpu_wait()

    def timed_step() -> tuple[float, Sequence[Any]]:
        wait()
        start = time.perf_counter()
        derivatives = step()
        wait()
        return time.perf_counter() - start, derivatives

    first, best, total = timed_step()[0], math.inf, 0.0
    for done in itertools.count(1):
        taken, derivatives = timed_step()
        best, total = min(best, taken), total + taken
        is_steady = total >= seconds * (1 if done >= FEWEST_RUNS else SLOW_FACTOR)
        if is_steady if count is None else done == count:
            break
    peak = peak_bytes()
    return Timing(best, first, peak, [np.array(each.tolist()) for each in derivatives])


def time_contestant(name: str, job: Job, dtype: str, seconds: float = SECONDS_OF_RUNS) -> Timing:
    return time_steps(contestants_for(job)[name](job, dtype), seconds=seconds)


def measure(
    name: str, workload: Job, dtype: str, timeout: float, checkout: Path = ROOT
) -> Timing | Missing:
    """Return the timing, or the reason why there is none. qtorch is imported from `checkout`."""
    return run_isolated([partial(time_contestant, name, workload, dtype)], timeout, checkout)[0]
