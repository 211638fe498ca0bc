"""Learn a spin chain's couplings and fields from its measured dynamics."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import qtorch as qt

PAULIS = {"I": np.eye(2), "X": [[0, 1], [1, 0]], "Y": [[0, -1j], [1j, 0]], "Z": [[1, 0], [0, -1]]}
N_STARTS = 4
HORIZONS = 0.25, 1.0, 2.0
"""Short times come first: the loss has few local minima there, and long times then sharpen it."""


def chain_terms(n_spins: int) -> list[tuple[str, list[int]]]:
    """An XYZ chain in a field along Z."""
    bonds = [(2 * axis, [i, i + 1]) for axis in "XYZ" for i in range(n_spins - 1)]
    return bonds + [("Z", [i]) for i in range(n_spins)]


def word_matrix(letters: str, wires: Sequence[int], n_spins: int) -> np.ndarray:
    spelled = dict(zip(wires, letters, strict=True))
    return functools.reduce(np.kron, [PAULIS[spelled.get(i, "I")] for i in range(n_spins)])


def run_experiment(
    couplings: np.ndarray, starts: np.ndarray, times: np.ndarray, shots: int, seed: int
) -> np.ndarray:
    """Return each spin's measured X, Y and Z, by time and start. It diagonalises, without qtorch.

    A start has a polar and an azimuthal angle for each spin.
    """
    n_spins, (polar, azimuth) = starts.shape[1], np.moveaxis(starts, -1, 0)
    words = [word_matrix(*term, n_spins) for term in chain_terms(n_spins)]
    energies, vectors = np.linalg.eigh(np.tensordot(couplings, words, 1))
    spins = np.stack([np.cos(polar / 2), np.exp(1j * azimuth) * np.sin(polar / 2)], -1)
    states = np.array([functools.reduce(np.kron, each) for each in spins]) @ vectors.conj()
    states = (np.exp(-1j * times[:, None, None] * energies) * states) @ vectors.T
    measured = [word_matrix(axis, [i], n_spins) for axis in "XYZ" for i in range(n_spins)]
    means = np.stack([(states.conj() * (states @ each.T)).sum(-1).real for each in measured], -1)
    return 2 * np.random.default_rng(seed).binomial(shots, (1 + means) / 2) / shots - 1


def build_model(starts: np.ndarray) -> qt.QuantumLayer:
    """From a column of times to each spin's X, Y and Z, for each start."""
    spins, terms = range(starts.shape[1]), chain_terms(starts.shape[1])
    couplings, circuit = qt.Parameter("couplings", len(terms)), qt.Circuit(len(spins))
    for spin in spins:
        circuit.ry(starts[:, spin, 0], spin).rz(starts[:, spin, 1], spin)
    hamiltonian = qt.pauli_sum((c, *term) for c, term in zip(couplings, terms, strict=True))
    circuit.evolve(hamiltonian, qt.Parameter("time"))
    readout = qt.expval([axis(spin) for axis in (qt.X, qt.Y, qt.Z) for spin in spins])
    return qt.QuantumLayer(circuit, readout, "time", init="zeros", dtype=torch.float64)


def fit(model: qt.QuantumLayer, times: torch.Tensor, data: torch.Tensor) -> None:
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=100, tolerance_change=1e-11, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        (value := (model(times[:, None]) - data).square().sum()).backward()
        return value

    optimizer.step(loss)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", type=int, default=6, choices=range(2, 11), metavar="2..10")
    parser.add_argument("--shots", type=int, default=10**7, help="for each measured value")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    if arguments.shots < 1:
        parser.error("--shots must be at least 1")
    n_spins, random = arguments.spins, np.random.default_rng(arguments.seed)
    true = random.uniform(-1, 1, len(chain_terms(n_spins)))
    starts = random.uniform([0, 0], [np.pi, 2 * np.pi], (N_STARTS, n_spins, 2))
    times = torch.arange(1, 17).double() / 8
    data = torch.tensor(
        run_experiment(true, starts, times.numpy(), arguments.shots, arguments.seed)
    )

    model = build_model(starts)
    for horizon in HORIZONS:
        fit(model, times[times <= horizon], data[times <= horizon])
        errors = np.abs(model.couplings.detach().numpy() - true)
        print(f"times up to {horizon}: largest error of a coupling {errors.max():.1e}")

    figure = Figure((10, 4.2), layout="constrained")
    dynamics, found = figure.subplots(1, 2)
    dense = torch.linspace(0, HORIZONS[-1], 200, dtype=torch.float64)
    dynamics.plot(dense, model(dense[:, None]).detach()[:, 0, -n_spins:])
    dynamics.set_prop_cycle(None)
    dynamics.plot(times, data[:, 0, -n_spins:], ".")
    dynamics.set(title="Measured (dots) and learned (lines)", xlabel="time", ylabel="each spin's Z")
    names = [f"{letters} {wires[0]}" for letters, wires in chain_terms(n_spins)]
    found.bar(names, errors)
    found.ticklabel_format(axis="y", scilimits=(0, 0))
    found.tick_params("x", rotation=90)
    found.set(title="Error of each coupling", xlabel="term and its first spin")
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "couplings.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
