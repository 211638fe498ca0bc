"""Find the ground state of an Ising chain by Newton's method, with the energy's exact Hessian.

Saves a plot of the Hessian's spectrum, and of Newton steps beside gradient descent.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.autograd import functional

import qtorch as qt

WIRES, FIELD = 6, 1.0
Energy = Callable[[Tensor], Tensor]


def build_energy() -> Energy:
    """H = -sum(Z Z) - FIELD sum(X) on a ring, and an ansatz that alternates its two parts."""
    bonds = [(wire, (wire + 1) % WIRES) for wire in range(WIRES)]
    hamiltonian = sum(-qt.Z(a) @ qt.Z(b) - FIELD * qt.X(a) for a, b in bonds)
    circuit = qt.Circuit(WIRES)
    for wire in range(WIRES):
        circuit.h(wire)
    for coupling, field in qt.Parameter("w", (WIRES // 2, 2)):
        for bond in bonds:
            circuit.rzz(coupling, *bond)
        for wire in range(WIRES):
            circuit.rx(field, wire)
    f = qt.QNode(circuit, qt.expval(hamiltonian))
    return lambda w: f(w=w.unflatten(-1, (-1, 2)))


def ground_energy() -> float:
    """The closed form, from the chain's free fermions."""
    momenta = (2 * torch.arange(WIRES, dtype=torch.float64) + 1) * torch.pi / WIRES
    return -(1 + FIELD**2 - 2 * FIELD * momenta.cos()).sqrt().sum().item()


def newton_direction(energy: Energy, w: Tensor) -> Tensor:
    """Curvatures are taken by their size, so that the step leads away from a saddle."""
    curvatures, axes = torch.linalg.eigh(functional.hessian(energy, w))
    return axes @ (axes.T @ functional.jacobian(energy, w) / curvatures.abs().clamp(min=1e-6))


def descend(
    energy: Energy, direction: Callable[[Energy, Tensor], Tensor], w: Tensor, steps: int
) -> tuple[Tensor, list[float]]:
    """Both methods get the same line search, over step lengths that run as one batch."""
    lengths = 0.5 ** torch.arange(16, dtype=w.dtype)[:, None]
    energies = [energy(w).item()]
    for _ in range(steps):
        candidates = w - lengths * direction(energy, w)
        lowest, best = energy(candidates).min(0)
        w = candidates[best]
        energies.append(lowest.item())
    return w, energies


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    torch.manual_seed(arguments.seed)
    energy, exact = build_energy(), ground_energy()
    start = -0.5 * torch.rand(WIRES, dtype=torch.float64)

    figure = Figure((10, 4), layout="constrained")
    spectrum, progress = figure.subplots(1, 2)
    print(f"exact ground energy {exact:.10f}")
    ends = {}
    for name, direction in (
        ("gradient descent", functional.jacobian),
        ("Newton", newton_direction),
    ):
        ends[name], energies = descend(energy, direction, start, arguments.steps)
        progress.semilogy([max(abs(value - exact), 1e-15) for value in energies], ".-", label=name)
        print(f"{name}: error {abs(energies[-1] - exact):.1e} after {arguments.steps} steps")
    for name, w in (("at the start", start), ("after Newton's method", ends["Newton"])):
        spectrum.plot(torch.linalg.eigvalsh(functional.hessian(energy, w)), "o-", label=name)
    spectrum.axhline(0, color="grey", linewidth=0.5)
    spectrum.set(title="Spectrum of the Hessian", xlabel="index", ylabel="eigenvalue")
    progress.set(title=f"Ising ring of {WIRES} spins", xlabel="step", ylabel="|energy - exact|")
    spectrum.legend()
    progress.legend()
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output / "hessian.png")
    print(f"saved {arguments.output / 'hessian.png'}")


if __name__ == "__main__":
    main()
