"""Find the hydrogen molecule's ground state by VQE, with natural gradient beside Adam."""

from __future__ import annotations

import argparse
import functools
import operator
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import qtorch as qt

# H2 at 0.7414 angstrom in the STO-3G basis, after the Jordan-Wigner map; in hartree.
HAMILTONIAN = {
    "IIII": -0.098863978102,
    **dict.fromkeys(("ZIII", "IZII"), 0.171197749303),
    **dict.fromkeys(("IIZI", "IIIZ"), -0.222785925957),
    "ZZII": 0.168622191936,
    "IIZZ": 0.174348441060,
    **dict.fromkeys(("ZIZI", "IZIZ"), 0.120544821944),
    **dict.fromkeys(("ZIIZ", "IZZI"), 0.165867023853),
    **dict.fromkeys(("XYYX", "YXXY"), 0.045322201909),
    **dict.fromkeys(("XXYY", "YYXX"), -0.045322201909),
}
PAULIS = {"I": np.eye(2), "X": [[0, 1], [1, 0]], "Y": [[0, -1j], [1j, 0]], "Z": [[1, 0], [0, -1]]}
TARGET = 1e-6


def exact_energy() -> float:
    matrix = sum(
        weight * functools.reduce(np.kron, [PAULIS[letter] for letter in word])
        for word, weight in HAMILTONIAN.items()
    )
    return float(np.linalg.eigvalsh(matrix)[0])


def build_energy(start: torch.Tensor) -> qt.QuantumLayer:
    """The Hartree-Fock state, and every excitation that keeps the spin."""
    hamiltonian = 0
    for word, weight in HAMILTONIAN.items():
        factors = [getattr(qt, letter)(wire) for wire, letter in enumerate(word) if letter != "I"]
        hamiltonian += weight * functools.reduce(operator.matmul, factors) if factors else weight
    w, circuit = qt.Parameter("w", 3), qt.templates.basis_embedding(qt.Circuit(4), [1, 1, 0, 0])
    circuit.double_excitation(w[0], 0, 1, 2, 3)
    circuit.single_excitation(w[1], 0, 2).single_excitation(w[2], 1, 3)
    return qt.QuantumLayer(circuit, qt.expval(hamiltonian), init=start, dtype=torch.float64)


def descend(energy: qt.QuantumLayer, optimizer: torch.optim.Optimizer, steps: int) -> list[float]:
    energies = []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := energy()).backward()
        optimizer.step()
        energies.append(value.item())
    return [*energies, energy().item()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    torch.manual_seed(arguments.seed)
    start, exact = 0.5 * torch.randn(3, dtype=torch.float64), exact_energy()
    print(f"exact diagonalisation: {exact:.9f} hartree")

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, make_optimizer in (
        ("natural gradient", lambda energy: qt.NaturalGradient(energy, lr=0.3)),
        ("Adam", lambda energy: torch.optim.Adam(energy.parameters(), 0.1)),
    ):
        energy = build_energy(start)
        errors = np.abs(np.array(descend(energy, make_optimizer(energy), arguments.steps)) - exact)
        settled = 1 + max(np.nonzero(errors > TARGET)[0], default=-1)
        when = f"within {TARGET:g} from step {settled}" if settled < len(errors) else "not settled"
        print(f"{name}: error {errors[-1]:.1e} hartree after {arguments.steps} steps, {when}")
        axes.semilogy(errors.clip(min=1e-15), label=name)
    axes.axhline(TARGET, color="grey", linestyle=":", label=f"{TARGET:g} hartree")
    axes.set(title="VQE for the hydrogen molecule", xlabel="step", ylabel="energy - exact, hartree")
    axes.legend()
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "vqe.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
