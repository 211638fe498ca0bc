"""Solve a damped oscillator's equation with a circuit, as a physics-informed network.

The equation is u'' + 2 d u' + k**2 u = 0, with u(0) = 1 and u'(0) = 0. The loss holds the second
derivative of the circuit by its input, so training takes third derivatives. Saves a plot of the
solution beside the closed form.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import qtorch as qt

DAMPING, FREQUENCY = 1.0, 8.0
WIRES, DEPTH, POINTS = 3, 3, 32


def closed_form(x: Tensor) -> Tensor:
    damped = math.sqrt(FREQUENCY**2 - DAMPING**2)
    return (-DAMPING * x).exp() * ((damped * x).cos() + DAMPING / damped * (damped * x).sin())


def build_model() -> nn.Module:
    x, w = qt.Parameter("x"), qt.Parameter("w", (DEPTH, WIRES, 2))
    circuit = qt.Circuit(WIRES)
    for layer in w:
        for wire, (turn, twist) in enumerate(layer):
            circuit.ry(2 * x + turn, wire).rz(twist, wire)
        for wire in range(WIRES - 1):
            circuit.cx(wire, wire + 1)
    readout = qt.expval([qt.Z(wire) for wire in range(WIRES)])
    layer = qt.QuantumLayer(circuit, readout, inputs="x")
    return nn.Sequential(layer, nn.Linear(WIRES, 1), nn.Flatten(0)).double()


def physics_loss(model: nn.Module) -> Tensor:
    x = torch.linspace(0, 1, POINTS, dtype=torch.float64, requires_grad=True)
    u = model(x)
    (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    residual = (u_xx + 2 * DAMPING * u_x) / FREQUENCY**2 + u
    return 10 * residual.square().mean() + (u[0] - 1) ** 2 + (u_x[0] / FREQUENCY) ** 2


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of L-BFGS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    torch.manual_seed(arguments.seed)
    model, losses = build_model(), []
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=arguments.steps, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = physics_loss(model)
        loss.backward()
        losses.append(loss.item())
        return loss

    optimizer.step(closure)
    x = torch.linspace(0, 1, 200, dtype=torch.float64)
    with torch.no_grad():
        u = model(x)
    figure = Figure((10, 4), layout="constrained")
    solution, progress = figure.subplots(1, 2)
    solution.plot(x, closed_form(x), linewidth=5, alpha=0.4, label="closed form")
    solution.plot(x, u, "k--", label="circuit")
    solution.set(title="Damped oscillator", xlabel="x", ylabel="u")
    solution.legend()
    progress.semilogy(losses)
    progress.set(title="Training", xlabel="evaluation", ylabel="loss")
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output / "pinn.png")
    print(f"saved {arguments.output / 'pinn.png'}")
    print(f"largest error against the closed form {(u - closed_form(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
