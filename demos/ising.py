"""Find the ground state of a transverse-field Ising chain of 100 spins by VQE."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import qtorch as qt


def ground_state(n_spins: int, field: float) -> tuple[float, np.ndarray]:
    """Return the energy and each spin's X. Under Jordan-Wigner, the spins are free fermions."""
    left, energies, right = np.linalg.svd(field * np.eye(n_spins) + np.eye(n_spins, k=1))
    return -energies.sum(), np.diag(left @ right)


def build_circuit(n_spins: int, depth: int) -> qt.Circuit:
    """Alternate the Hamiltonian's two parts, from the field's ground state. No angle is shared."""
    bonds, spins = (
        qt.Parameter("bonds", (depth, n_spins - 1)),
        qt.Parameter("spins", (depth, n_spins)),
    )
    circuit = qt.Circuit(n_spins)
    for spin in range(n_spins):
        circuit.h(spin)
    for layer in range(depth):
        for spin in range(n_spins - 1):
            circuit.rzz(bonds[layer, spin], spin, spin + 1)
        for spin in range(n_spins):
            circuit.rx(spins[layer, spin], spin)
    return circuit


def minimise(energy: qt.QuantumLayer, steps: int) -> list[float]:
    """Return the energy at each evaluation."""
    optimizer = torch.optim.LBFGS(
        energy.parameters(), max_iter=steps, line_search_fn="strong_wolfe"
    )
    history = []

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        (value := energy()).backward()
        history.append(value.item())
        return value

    optimizer.step(loss)
    return history


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", type=int, default=100)
    parser.add_argument("--field", type=float, default=1.0, help="the critical one is 1")
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    n_spins, field = arguments.spins, arguments.field
    if n_spins < 2 or not 0 < field < np.inf or min(arguments.depth, arguments.steps) < 1:
        parser.error("--spins must be at least 2, and --field, --depth and --steps positive")
    terms = [(-1.0, "ZZ", [spin, spin + 1]) for spin in range(n_spins - 1)]
    terms += [(-field, "X", [spin]) for spin in range(n_spins)]
    circuit, readout = build_circuit(n_spins, arguments.depth), qt.expval(qt.pauli_sum(terms))
    energy = qt.QuantumLayer(circuit, readout, init=0.3, dtype=torch.float64)
    print(energy.explain())

    history = minimise(energy, arguments.steps)
    exact, exact_x = ground_state(n_spins, field)
    found = energy().item()
    print(f"energy {found:.4f}, closed form {exact:.4f}: relative error {1 - found / exact:.2e}")

    figure = Figure((10, 4.2), layout="constrained")
    descent, profile = figure.subplots(1, 2)
    descent.semilogy(1 - np.minimum.accumulate(history) / exact, label="best so far")
    descent.axhline(0.01, color="gray", linestyle=":", label="1%")
    descent.legend()
    descent.set(title="Relative error of the energy", xlabel="evaluation")
    with torch.no_grad():
        x = qt.QNode(circuit, qt.expval([*map(qt.X, range(n_spins))]))(**energy.state_dict())
    profile.plot(exact_x, label="closed form")
    profile.plot(x, ".", label="VQE")
    profile.set(title="Each spin's X", xlabel="spin")
    profile.legend()
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "ising.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
