"""Checks that two contestants agree, and compares their times."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from measure import Timing
from report import milliseconds, print_table
from workloads import Everyday, Job, Lattice, Pulse, Sampled, Xxz

EARLIER = "earlier qtorch"
"""The contestant that `--against` adds. It is no peer."""
TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
SAMPLED_TOLERANCE = 4
TRUNCATED_TOLERANCE = 1e-6
"""Two programs truncate in different orders, so they differ by about the truncation error."""
INTEGRATOR_TOLERANCE = 1e-4
"""An adaptive integrator errs by 1e-7 in each step, and does not control its gradient's error."""
THRESHOLD_TOLERANCE = 1000
"""Likewise for a `min_coefficient`, of which `quench`'s truncation error is about this multiple."""

Results = dict[tuple[str, str], dict[str, Timing]]
"""Each contestant's timing, by workload and precision."""


def disagreement(ours: Timing, theirs: Timing, scale: float | None = None) -> float:
    """Return the largest difference, over `scale` or else over our largest number."""
    pairs = list(zip(ours.derivatives, theirs.derivatives, strict=True))
    scale = scale or max(abs(a).max() for a, _ in pairs)
    return float(np.max([abs(a - b).max() for a, b in pairs]) / scale)


def compare(job: Job, dtype: str, ours: Timing, theirs: Timing) -> tuple[bool, float]:
    """Return whether the results agree as well as the job allows, and by how much they differ."""
    tolerance, scale = TOLERANCES[dtype], None
    if isinstance(job, Sampled):  # whose results are random
        tolerance = SAMPLED_TOLERANCE / job.count**0.5
    elif isinstance(job, Everyday) and job.shots:  # either side may have drawn shots
        tolerance, scale = SAMPLED_TOLERANCE * (2 / job.shots) ** 0.5, 1.0
    elif isinstance(job, Pulse):
        tolerance = max(tolerance, INTEGRATOR_TOLERANCE)
    elif isinstance(job, Xxz):
        tolerance = max(tolerance, TRUNCATED_TOLERANCE)
    elif isinstance(job, Lattice) and job.min_coefficient:
        tolerance = max(tolerance, THRESHOLD_TOLERANCE * job.min_coefficient)
    error = disagreement(ours, theirs, scale)
    return error <= tolerance, error


def fastest_of(timings: dict[str, Timing], rivals: Collection[str]) -> str | None:
    return min(timings.keys() & rivals, key=lambda peer: timings[peer].seconds, default=None)


def speed_up(ours: Timing, theirs: Timing) -> str:
    ratio = theirs.seconds / ours.seconds
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2g}x"


def print_release_ratios(table: str, results: Results) -> None:
    """Compare qtorch with the release that `--against` names."""
    rows = []
    for (name, dtype), timings in results.items():
        ours, theirs = pair = timings.get("qtorch"), timings.get(EARLIER)
        times = [milliseconds(each.seconds) if each else "none" for each in pair]
        ratio = f"{theirs.seconds / ours.seconds:.2f}x" if ours and theirs else ""
        rows.append([name, dtype, *times, ratio])
    header = ["Workload", "Precision", "qtorch", "Earlier release", "Speed-up"]
    print_table(f"{table}-against", header, rows)
