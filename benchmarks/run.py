"""Time qtorch beside its peers, and print the ratios. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import dynamics
import everyday
import fermions
import gpu_race
import lattices
import limits
import matrices
import networks
import wide
from comparison import (
    EARLIER,
    TOLERANCES,
    Results,
    compare,
    fastest_of,
    print_release_ratios,
    speed_up,
)
from contestants import CONTESTANTS, NETWORK
from measure import CUSTATEVEC, Timing, contestants_for, measure
from report import ROOT, milliseconds, print_machine, print_table
from workloads import (
    DYNAMICS,
    EVERYDAY,
    HOSTED,
    LATTICES,
    MAIN,
    MATRICES,
    NETWORKS,
    NOISY,
    OTHER_CIRCUITS,
    SCALING,
    WIDE,
    WORKLOADS,
    Sampled,
)

HEADLINE = {
    "small": "4 wires, a batch of 256",
    "medium": "10 wires, a batch of 64",
    "scrambled": "20 wires, with long-range gates",
    "hessian": "8 wires, with the whole Hessian",
    "cone": "100 wires, read on two",
    "density": "8 wires with exact noise",
    "trajectories": "16 wires with 200 noise trajectories, forwards only",
}
"""The README's table. It has only jobs whose peer is designed for that kind of job."""
IN_FLOAT32 = {"volume", *[name for name, job in NOISY.items() if isinstance(job, Sampled)]}
"""These jobs run in float32 by default, because their peer qsim has no float64."""
SUITES: dict[str, Collection[str]] = {
    "main": MAIN,
    "matrices": MATRICES,
    "molecules": ("h8", "h10", "h12", "h14", "lucj", "hubbard"),
    "hundreds": WIDE,
    "networks": NETWORKS,
    "lattices": LATTICES,
    "noise": NOISY,
    "dynamics": DYNAMICS,
    "interfaces": HOSTED,
    "everyday": EVERYDAY,
    "changing": ("changing",),
    "headline": HEADLINE,
    "circuits": OTHER_CIRCUITS,
    "scaling": SCALING,
    # The cheapest come first, so that a contestant that runs out of time loses few rows.
    "gpu": (
        "medium-ring",
        "wide-qaoa",
        "batch-reupload",
        "su4",
        "hessian",
        "scrambled",
        "huge",
    ),
}
PEERS = [
    name
    for name in CONTESTANTS | matrices.CONTESTANTS
    if not name.startswith("qtorch") and name != NETWORK
]
"""The simulators of a statevector or a density matrix."""
BASELINES = [wide.LIGHT_CONE, wide.BY_HAND, everyday.EXACT, everyday.LOOP, everyday.MATMUL]
BASELINES += [
    networks.QUIMB,
    networks.QUIMB_MPS,
    networks.CONES,
    networks.LEVELS,
    lattices.MONOPROP,
    fermions.FFSIM,
    dynamics.AER,
    dynamics.DYNAMIQS,
    dynamics.SCIPY,
]
COMPILE_SECONDS = {NETWORK: 600, networks.QUIMB_JAX: 1200}
"""The peers that `--network` adds, and how long each may compile for."""
ALL_PEERS = {*PEERS, *BASELINES, *COMPILE_SECONDS}
PLUGIN, PENNYLANES = "qtorch.qubit", ("default.qubit", "Lightning", "default.mixed")


def race(
    name: str, dtype: str, peers: Collection[str], timeout: float, against: Path | None = None
) -> dict[str, Timing]:
    job, timings = WORKLOADS[name], dict[str, Timing]()
    rivals = [each for each in peers if each in contestants_for(job)]
    for contestant in ("qtorch", *([EARLIER] if against else []), *rivals):
        allowed = timeout + COMPILE_SECONDS.get(contestant, 0)
        builder, checkout = ("qtorch", against) if contestant == EARLIER else (contestant, ROOT)
        timing = measure(builder, job, dtype, allowed, checkout)
        label = f"{name}, {dtype}, {contestant}"
        if not isinstance(timing, Timing):
            if contestant == "qtorch":
                sys.exit(f"{label}: {timing}")
            print(f"{label}: {timing}", file=sys.stderr)
            continue
        timings[contestant] = timing
        agrees, error = compare(job, dtype, timings["qtorch"], timing)
        if not agrees:
            sys.exit(f"{label}: its derivatives differ from qtorch's by {error:.1e}")
        print(f"{label}: {milliseconds(timing.seconds)}, differs by {error:.0e}", file=sys.stderr)
    return timings


def print_ratios(table: str, results: Results) -> None:
    """Compare qtorch with the fastest peer on each workload."""
    rows = []
    for (name, dtype), timings in results.items():
        shown, versus = [ours := timings["qtorch"]], ["none", ""]
        if peer := fastest_of(timings, ALL_PEERS):
            shown.append(best := timings[peer])
            versus = [f"{peer}, {milliseconds(best.seconds)}", speed_up(ours, best)]
        first = " / ".join(f"{timing.first_seconds:.1f}" for timing in shown)
        peak = " / ".join(f"{timing.peak_bytes >> 20:,}" for timing in shown)
        rows.append([name, dtype, milliseconds(ours.seconds), *versus, first, peak])
    header = ["Workload", "Precision", "qtorch", "Fastest peer", "Speed-up"]
    print_table(table, [*header, "First call, s (ours / peer's)", "Peak MiB (ours / peer's)"], rows)


def print_headline(results: Results) -> None:
    rows = []
    for (name, _), timings in results.items():
        if peer := fastest_of(timings, ALL_PEERS):
            ours, product = timings["qtorch"], re.split(" as | with ", peer)[0]
            ratio = speed_up(ours, timings[peer])
            rows.append([HEADLINE[name], milliseconds(ours.seconds), product, ratio])
    print_table("headline", ["A training step of", "qtorch", "Fastest peer", "Speed-up"], rows)


def print_precision_gains(results: Results) -> None:
    gains = [
        f"{name} {results[name, 'float64']['qtorch'].seconds / timings['qtorch'].seconds:.2f}x"
        for (name, dtype), timings in results.items()
        if dtype == "float32" and (name, "float64") in results
    ]
    if gains:
        print(f"\nfloat32 over float64: {', '.join(gains)}")


def print_plugin_ratios(table: str, results: Results) -> None:
    """The same PennyLane program, with only the device changed."""
    rows = []
    for (name, dtype), timings in results.items():
        if PLUGIN in timings and (peer := fastest_of(timings, PENNYLANES)):
            ours, best = timings[PLUGIN], timings[peer]
            theirs = f"{peer}, {milliseconds(best.seconds)}"
            rows.append([name, dtype, milliseconds(ours.seconds), theirs, speed_up(ours, best)])
    if rows:
        header = ["Workload", "Precision", PLUGIN, "PennyLane's fastest", "Speed-up"]
        print_table(f"{table}-pennylane", header, rows)


def print_share_of_limit(names: Sequence[str], timeout: float) -> None:
    """Time the layers that doubling a ring's depth adds, since no shortcut applies to those."""
    fma, bandwidth = limits.fma_per_second(), limits.bytes_per_second()
    rows = []
    for name in names:
        ring = replace(MAIN[name], ansatz="ring")
        short, long = (
            measure("qtorch-simd", replace(ring, depth=k * ring.depth), "float64", timeout)
            for k in (1, 2)
        )
        assert isinstance(short, Timing) and isinstance(long, Timing)
        seconds = (long.seconds - short.seconds) / ring.depth
        reached = limits.shares_of_limits(ring, "float64", seconds, fma, bandwidth)
        rows.append([name, milliseconds(seconds), *reached])
    shares = f"Share of {fma / 1e9:.0f} G FMA/s", f"Share of {bandwidth / 1e9:.0f} GB/s"
    print_table("limits", ["Size", "One more ring layer", *shares], rows)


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


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, Collection[str]]]:
    """Return the options, and the workloads of each table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of: {', '.join([*SUITES, *WORKLOADS])}")
    add("--dtypes", nargs="+", choices=TOLERANCES, help="by default, each job has its own")
    add("--peers", nargs="*", choices=[*PEERS, *BASELINES, PLUGIN, CUSTATEVEC])
    add("--network", action="store_true", help="add the peers that compile for minutes")
    add("--against", type=Path, metavar="PATH", help="also race the qtorch in this checkout")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the tensors are")
    add("--timeout", type=float, default=150, help="seconds for a simulator on a job, on the CPU")
    add("--budget", type=float, default=gpu_race.BUDGET_SECONDS, help="seconds in all, on a GPU")
    add("--plot", type=Path, default=Path("results/scaling.png"), help="for the scaling suite")
    arguments = parser.parse_args(argv)
    is_cpu = arguments.device == "cpu"
    chosen = arguments.workloads or ["main" if is_cpu else "gpu"]
    suites = {given: SUITES[given] for given in chosen if given in SUITES}
    if names := [given for given in chosen if given not in SUITES]:
        suites["chosen"] = names
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}")
    if arguments.peers is None:
        arguments.peers = [*PEERS, *BASELINES, PLUGIN] if is_cpu else [*gpu_race.PEERS]
    if arguments.network:
        arguments.peers.extend(COMPILE_SECONDS)
    arguments.against = against = arguments.against and arguments.against.resolve()
    if against and not (against / "qtorch" / "__init__.py").is_file():
        parser.error(f"--against: {against} is no checkout of qtorch; it lacks qtorch/__init__.py")
    if not is_cpu:
        import torch  # not above, where each peer's process would load it too

        if not torch.cuda.is_available():
            parser.error("--device cuda: torch sees no CUDA device; only cpu is available")
    return arguments, suites


def main(argv: Sequence[str] | None = None) -> None:
    began = time.monotonic()
    arguments, suites = parse(argv)
    peers, against = arguments.peers, arguments.against
    print_machine()

    def keys_of(names: Iterable[str]) -> list[tuple[str, str]]:
        return [
            (name, dtype)
            for name in names
            for dtype in arguments.dtypes or ["float32" if name in IN_FLOAT32 else "float64"]
        ]

    if arguments.device == "cuda":
        keys = keys_of(name for members in suites.values() for name in members)
        jobs = {key: replace(WORKLOADS[key[0]], device="cuda") for key in keys}
        if not gpu_race.race(jobs, peers, began + arguments.budget - time.monotonic(), against):
            sys.exit("qtorch failed, or a contestant disagreed; see the notes above the tables")
        return

    @cache
    def compile_kernels(dtype: str) -> None:
        """Compile before any timing, so that no workload's first call includes that."""
        for checkout in filter(None, (ROOT, against)):
            for name in ("tiny", "wide", "large"):
                measure("qtorch", MAIN[name], dtype, arguments.timeout, checkout)

    @cache
    def race_once(name: str, dtype: str) -> dict[str, Timing]:
        compile_kernels(dtype)
        return race(name, dtype, peers, arguments.timeout, against)

    for suite, members in suites.items():
        results = {key: race_once(*key) for key in keys_of(members)}
        if against:
            print_release_ratios(suite, results)
        if suite == "headline":
            print_headline(results)
            continue
        print_ratios(suite, results)
        print_precision_gains(results)
        print_plugin_ratios(suite, results)
        if suite == "main":
            print_share_of_limit(["medium", "wide", "large"], arguments.timeout)
        if suite == "scaling":
            plot_scaling(results, arguments.plot)


if __name__ == "__main__":
    main()
