"""Time what happens once: compiling the kernels, planning a circuit, and building an expression.

Each timed process imports this file again, and must not have imported qtorch by then.
"""

from __future__ import annotations

import os
import tempfile
import time
from unittest import mock

import torch
from contestants import qtorch_node
from measure import Timing, measure
from report import print_machine, print_table
from workloads import MAIN, Workload

WIRES, TERMS = 18, 60_000

REPEATS = 3
"""Each has another size, so that no cache has its plan. The best time counts."""


def first_gradients() -> list[list[str]]:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        timings = [measure("qtorch", MAIN["tiny"], f"float{bits}", 300) for bits in (64, 32, 64)]
    whats = "after installing", "in the other precision", "of any later process"
    assert all(isinstance(each, Timing) for each in timings), timings
    pairs = zip(whats, timings, strict=True)
    return [[f"The first gradient {what}", f"{each.first_seconds:.1f} s"] for what, each in pairs]


def planning(gates: int) -> list[list[str]]:
    """Time the way from a finished Circuit to a plan that is ready to run, and then freeing it."""
    import qtorch as qt

    readout, times = qt.expval([*map(qt.Z, range(WIRES))]), []
    for repeat in range(REPEATS):
        ring = Workload(WIRES, gates // (3 * WIRES) + repeat, 1, "ring")
        circuit = qtorch_node(ring).circuit.ry(qt.Parameter("t"), 0)
        values = [torch.zeros(each.shape).double() for each in circuit.parameters.values()]
        start = time.perf_counter()
        f = qt.QNode(circuit, readout)
        f._evaluator.bind(values, ())
        planned = time.perf_counter()
        del f
        times.append((planned - start, time.perf_counter() - planned))
    whats = (
        f"Planning a ring of {gates:,} gates on {WIRES} wires",
        "Dropping that QNode, which measures its plan's size for the cache",
    )
    pairs = zip(whats, map(min, zip(*times, strict=True)), strict=True)
    return [[what, f"{s:.2f} s, or {1e6 * s / gates:.1f} microseconds a gate"] for what, s in pairs]


def long_sum() -> list[str]:
    import qtorch as qt

    times = []
    for repeat in range(REPEATS):
        w, start = qt.Parameter("w", TERMS + repeat), time.perf_counter()
        qt.QNode(qt.Circuit(1).ry(sum(w).tanh(), 0), qt.probs())
        times.append(time.perf_counter() - start)
    return [f"A QNode whose angle is a sum of {TERMS:,} entries", f"{min(times):.2f} s"]


if __name__ == "__main__":
    print_machine()
    rows = [*first_gradients(), planning(10_000)[0], *planning(100_000), long_sum()]
    print_table("start-up", ["What", "Time"], rows)
