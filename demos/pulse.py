"""Optimise a pulse that entangles a chain of decaying spins, beside one that ignores the decay."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import qtorch as qt
from qtorch.circuit.measurements import Measurement

LOWER = [[0, 1], [0, 0]]
DURATION, STRONGEST = 4.0, 4.0
"""The pulse's length, and the bound on each drive, in units of the Ising coupling."""


def build_circuit(n_spins: int, n_slices: int, rate: float) -> qt.Circuit:
    """An Ising chain with drives along X and Y on each spin, and a snapshot after each slice."""
    spins, drives = range(n_spins), qt.Parameter("drives", (n_slices, 2, n_spins))
    chain = sum(qt.Z(spin) @ qt.Z(spin + 1) for spin in spins[:-1])
    jumps = [(rate, LOWER, spin) for spin in spins] if rate else []
    circuit = qt.Circuit(n_spins).snapshot("time")
    for along_x, along_y in drives:
        fields = sum(along_x[spin] * qt.X(spin) + along_y[spin] * qt.Y(spin) for spin in spins)
        circuit.evolve(chain + fields, DURATION / n_slices, jumps).snapshot("time")
    return circuit


def ghz_fidelity(n_spins: int, at: str | None = None) -> Measurement:
    target = np.zeros(2**n_spins)
    target[[0, -1]] = 0.5**0.5
    return qt.expval(qt.Hermitian(np.outer(target, target), range(n_spins)), at=at)


def optimise(circuit: qt.Circuit, start: Tensor, steps: int) -> Tensor:
    """Return the drives that give the highest final fidelity, by L-BFGS on their exact gradient."""
    fidelity, raw = qt.QNode(circuit, ghz_fidelity(circuit.n_wires)), start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([raw], max_iter=steps, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        (value := 1 - fidelity(drives=STRONGEST * raw.tanh())).backward()
        return value

    optimizer.step(loss)
    return STRONGEST * raw.detach().tanh()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", type=int, default=4, choices=range(2, 9), metavar="2..8")
    parser.add_argument("--slices", type=int, default=40)
    parser.add_argument("--rate", type=float, default=0.05, help="each spin's rate of decay")
    parser.add_argument("--steps", type=int, default=300, help="of the optimiser")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    if arguments.slices < 1 or not arguments.rate > 0:
        parser.error("--slices and --rate must be positive")
    n_spins, n_slices = arguments.spins, arguments.slices
    torch.manual_seed(arguments.seed)
    start = 0.1 * torch.randn(n_slices, 2, n_spins, dtype=torch.float64)
    closed, decaying = (build_circuit(n_spins, n_slices, rate) for rate in (0, arguments.rate))
    excited = qt.expval(sum((1 - qt.Z(spin)) / 2 for spin in range(n_spins)), at="time")
    watch = qt.QNode(decaying, (ghz_fidelity(n_spins, "time"), excited))

    figure = Figure((12, 3.8), layout="constrained")
    fidelities, excitations, shape = figure.subplots(1, 3)
    times = np.linspace(0, DURATION, n_slices + 1)
    for name, circuit in (("without decay", closed), ("under decay", decaying)):
        drives = optimise(circuit, start, arguments.steps)
        fidelity, count = watch(drives=drives)
        print(f"optimised {name}: the fidelity under decay is {fidelity[-1]:.4f}")
        fidelities.plot(times, fidelity, label=f"optimised {name}")
        excitations.plot(times, count)
    for spin in range(n_spins):
        shape.stairs(drives[:, :, spin].norm(dim=1), times, label=f"spin {spin}")
    fidelities.set(title="Fidelity with the GHZ state, under decay", xlabel="time")
    excitations.set(title="Excited spins, which can decay", xlabel="time")
    shape.set(title="The pulse optimised under decay", xlabel="time")
    fidelities.legend()
    shape.legend()
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "pulse.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
