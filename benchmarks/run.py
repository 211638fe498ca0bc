"""Time qtorch beside its peers, and print the ratios. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import limits
import matrices
import numpy as np
import wide
from contestants import CONTESTANTS, NETWORK, OWN_RIVALS
from measure import Timing, contestants_for, measure
from workloads import (
    HOSTED,
    MAIN,
    MATRICES,
    NOISY,
    OTHER_CIRCUITS,
    SCALING,
    WIDE,
    WORKLOADS,
    Sampled,
)

HEADLINE = {
    **dict.fromkeys(("small", "medium", "large", "scrambled", "hessian"), "float64"),
    **dict.fromkeys(("su4", "h8", "cone", "density", "jax-vmap"), "float64"),
    "trajectories": "float32",
}
"""The README's table: a job of each kind, in a precision that its best peer has."""
SUITES: dict[str, Collection[str]] = {
    "headline": HEADLINE,
    "main": MAIN,
    "circuits": OTHER_CIRCUITS,
    "scaling": SCALING,
    "matrices": MATRICES,
    "hundreds": WIDE,
    "noise": NOISY,
    "interfaces": HOSTED,
}
PEERS = [
    name
    for name in CONTESTANTS | matrices.CONTESTANTS
    if not name.startswith("qtorch") and name != NETWORK
]
"""The simulators of a statevector or a density matrix."""
WIDE_PEERS = [wide.LIGHT_CONE, wide.BY_HAND]
NETWORK_COMPILE_SECONDS = 600
PLUGIN, PENNYLANES = "qtorch.qubit", ("default.qubit", "Lightning", "default.mixed")
TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
SAMPLED_TOLERANCE = 4

INSTRUCTIONS_PER_PAIR = 16 + 2 * 16 + 12
"""Multiply-adds for one 2x2 matrix on two amplitudes: forwards, undone twice, and the overlaps."""
CACHED_BYTES = 16 << 20

Results = dict[tuple[str, str], dict[str, Timing]]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f} ms" if seconds >= 0.1 else f"{1e3 * seconds:.3g} ms"


def disagreement(ours: Timing, theirs: Timing) -> float:
    pairs = list(zip(ours.derivatives, theirs.derivatives, strict=True))
    return float(np.max([abs(a - b).max() for a, b in pairs]) / max(abs(a).max() for a, _ in pairs))


def race(
    name: str, dtype: str, peers: Sequence[str], timeout: float, device: str = "cpu"
) -> dict[str, Timing]:
    timings: dict[str, Timing] = {}
    rivals = [*(() if device == "cpu" else OWN_RIVALS), *peers]
    for contestant in ("qtorch", *[c for c in rivals if c in contestants_for(WORKLOADS[name])]):
        allowed = timeout + NETWORK_COMPILE_SECONDS if contestant == NETWORK else timeout
        timing = measure(contestant, replace(WORKLOADS[name], device=device), dtype, allowed)
        label = f"{name}, {dtype}, {contestant}"
        if isinstance(timing, str):
            if contestant == "qtorch":
                sys.exit(f"{label}: {timing}")
            print(f"{label}: {timing}", file=sys.stderr)
            continue
        timings[contestant] = timing
        tolerance = TOLERANCES[dtype]
        if isinstance(job := WORKLOADS[name], Sampled):  # whose results are random
            tolerance = SAMPLED_TOLERANCE / job.count**0.5
        if not (error := disagreement(timings["qtorch"], timing)) <= tolerance:
            sys.exit(f"{label}: its derivatives differ from qtorch's by {error:.1e}")
        print(f"{label}: {milliseconds(timing.seconds)}, differs by {error:.0e}", file=sys.stderr)
    return timings


def print_ratios(results: Results, rivals: Sequence[str], title: str) -> None:
    """Compare qtorch with the fastest of `rivals` on each workload."""
    rows = []
    for (name, dtype), timings in results.items():
        ours = timings["qtorch"]
        row = [name, dtype, milliseconds(ours.seconds)]
        if peers := {peer: t.seconds for peer, t in timings.items() if peer in rivals}:
            fastest = min(peers, key=peers.__getitem__)
            best = timings[fastest]
            label = f"{fastest}, " if len(rivals) > 1 else ""
            row += [label + milliseconds(best.seconds), f"{best.seconds / ours.seconds:.1f}x"]
            shown = [ours, best]
        else:
            row, shown = [*row, "none", ""], [ours]
        row.append(" / ".join(f"{timing.first_seconds:.1f}" for timing in shown))
        row.append(" / ".join(f"{timing.peak_bytes >> 20:,}" for timing in shown))
        rows.append(row)
    header = ["Workload", "Precision", "qtorch", title, "Speed-up"]
    print_table([*header, "First call, s (ours / peer's)", "Peak MiB (ours / peer's)"], rows)


def print_precision_gains(results: Results) -> None:
    gains = [
        f"{name} {results[name, 'float64']['qtorch'].seconds / timings['qtorch'].seconds:.2f}x"
        for (name, dtype), timings in results.items()
        if dtype == "float32" and (name, "float64") in results
    ]
    if gains:
        print(f"\nfloat32 over float64: {', '.join(gains)}")


def print_plugin_ratios(results: Results) -> None:
    """The same PennyLane program, with only the device changed."""
    rows = []
    for (name, dtype), timings in results.items():
        rivals = {peer: timings[peer].seconds for peer in PENNYLANES if peer in timings}
        if PLUGIN in timings and rivals:
            ours, fastest = timings[PLUGIN].seconds, min(rivals, key=rivals.__getitem__)
            theirs = f"{fastest}, {milliseconds(rivals[fastest])}"
            rows.append([name, dtype, milliseconds(ours), theirs, f"{rivals[fastest] / ours:.1f}x"])
    if rows:
        print_table(["Workload", "Precision", PLUGIN, "PennyLane's fastest", "Speed-up"], rows)


def print_share_of_limit(names: Sequence[str], timeout: float) -> None:
    """Time the layers that doubling a ring's depth adds, since no shortcut applies to those."""
    fma, bandwidth = limits.fma_per_second(), limits.bytes_per_second()
    print(f"\n{limits.count_cores()} cores: {fma / 1e9:.0f} G FMA/s, {bandwidth / 1e9:.1f} GB/s")
    rows = []
    for name in names:
        ring = replace(MAIN[name], ansatz="ring")
        short, long = (
            measure("qtorch-simd", replace(ring, depth=k * ring.depth), "float64", timeout)
            for k in (1, 2)
        )
        assert isinstance(short, Timing) and isinstance(long, Timing)
        seconds, amplitudes = (long.seconds - short.seconds) / ring.depth, ring.batch << ring.qubits
        arithmetic = ring.qubits * amplitudes / 2 * INSTRUCTIONS_PER_PAIR / fma
        # At the least, a layer reads and writes the state going forwards and two going back.
        traffic = 6 * 16 * amplitudes / bandwidth
        memory = f"{traffic / seconds:.0%}" if 16 << ring.qubits > CACHED_BYTES else "in cache"
        rows.append([name, milliseconds(seconds), f"{arithmetic / seconds:.0%}", memory])
    print_table(["Size", "One more ring layer", "Share of FMA peak", "Share of bandwidth"], rows)


def print_start_up(timeout: float) -> None:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        cold, warm = (measure("qtorch", MAIN["tiny"], "float64", timeout) for _ in range(2))
    assert isinstance(cold, Timing) and isinstance(warm, Timing)
    print(f"\nFirst gradient: {cold.first_seconds:.1f} s when new, then {warm.first_seconds:.1f} s")


def plot_scaling(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for contestant in CONTESTANTS:
        points = [
            (SCALING[name].qubits, timings[contestant].seconds)
            for (name, dtype), timings in results.items()
            if name in SCALING and dtype == "float64" and contestant in timings
        ]
        if points:
            axes.semilogy(*zip(*points, strict=True), "o-", label=contestant)
    axes.set_xticks([workload.qubits for workload in SCALING.values()])
    axes.set(
        xlabel="qubits", ylabel="seconds", title="A training step: ring, depth 4, batch 1, float64"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"\nsaved {path}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "workloads", nargs="*", default=["main"], help=f"any of: {', '.join([*SUITES, *WORKLOADS])}"
    )
    add("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    add("--peers", nargs="*", choices=(every := [*PEERS, *WIDE_PEERS, PLUGIN]), default=every)
    add("--network", action="store_true", help=f"add {NETWORK}, which compiles for minutes")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the tensors are")
    add("--timeout", type=float, default=150, help="seconds for one simulator on one workload")
    add("--plot", type=Path, default=Path("results/scaling.png"), help="for the scaling suite")
    arguments = parser.parse_args(argv)
    names = [name for given in arguments.workloads for name in SUITES.get(given, [given])]
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}")
    if arguments.device == "cuda":
        import torch  # not above, where each peer's process would load it too

        if not torch.cuda.is_available():
            parser.error("--device cuda: torch sees no CUDA device; only cpu is available")

    for dtype in arguments.dtypes:  # so that no workload's first call pays for the kernels
        for job in (MAIN[name] for name in ("tiny", "wide", "large")):
            measure("qtorch", replace(job, device=arguments.device), dtype, arguments.timeout)
    peers = [*arguments.peers, NETWORK] if arguments.network else arguments.peers
    results = {
        (name, dtype): race(name, dtype, peers, arguments.timeout, arguments.device)
        for dtype in arguments.dtypes
        for name in names
        if arguments.workloads != ["headline"] or dtype == HEADLINE[name]
    }
    print_ratios(results, [*PEERS, *WIDE_PEERS, NETWORK], "Fastest peer")
    print_precision_gains(results)
    if arguments.network:
        print_ratios(results, PEERS, "Fastest statevector peer")
    print_plugin_ratios(results)
    if "main" in arguments.workloads and arguments.device == "cpu":
        print_share_of_limit(["medium", "wide", "large"], arguments.timeout)
        print_start_up(arguments.timeout)
    if "scaling" in arguments.workloads:
        plot_scaling(results, arguments.plot)


if __name__ == "__main__":
    main()
