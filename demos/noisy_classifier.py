"""Train a 16-wire classifier of digits under a device's noise, beside one trained without it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import qtorch as qt

N_WIRES = 16


def load(digits: Sequence[int], n_test: int, seed: int) -> list[Tensor]:
    """Return training and test angles, one for each 2 x 2 pixels, then their labels, -1 or 1."""
    data = load_digits()
    chosen = np.isin(data.target, digits)
    angles = (
        data.images[chosen].reshape(-1, 4, 2, 4, 2).mean((2, 4)).reshape(-1, N_WIRES) * np.pi / 16
    )
    labels = np.where(data.target[chosen] == digits[0], 1, -1)
    parts = train_test_split(angles, labels, test_size=n_test, stratify=labels, random_state=seed)
    return [torch.tensor(part, dtype=torch.float32) for part in parts]


def pairs_of_a_network() -> list[tuple[int, int]]:
    """Each level mixes neighbours on a ring, and then pools every other wire into the next."""
    pairs, wires = [], list(range(N_WIRES))
    while len(wires) > 1:
        if len(wires) > 2:
            pairs += zip(wires[1::2], wires[2::2] + wires[:1], strict=True)
        pairs += zip(wires[::2], wires[1::2], strict=True)
        wires = wires[1::2]
    return pairs


def build_circuit() -> qt.Circuit:
    pairs = pairs_of_a_network()
    x, w = qt.Parameter("x", N_WIRES), qt.Parameter("w", (len(pairs), 3))
    circuit = qt.Circuit(N_WIRES)
    for wire in range(N_WIRES):
        circuit.ry(x[wire], wire)
    for index, (control, target) in enumerate(pairs):
        circuit.ry(w[index, 0], control).cry(w[index, 1], control, target).ry(w[index, 2], target)
    return circuit


def device_noise(seed: int) -> qt.NoiseModel:
    """Return a made-up calibration, in microseconds, in which each wire and each pair differs."""
    random, model = np.random.default_rng(seed), qt.NoiseModel()
    for pair in pairs_of_a_network():
        model.add("depolarizing", random.uniform(0.005, 0.03), "cry", on=pair, joint=True)
    for wire in range(N_WIRES):
        t1 = random.uniform(15, 40)
        model.add("thermal_relaxation", (t1, t1 * random.uniform(0.6, 1.6), 0.6), "cry", wire)
        model.add("readout_error", (random.uniform(0, 0.03), random.uniform(0.04, 0.1)), wires=wire)
    return model


class Classifier(nn.Module):
    def __init__(self, circuit: qt.Circuit) -> None:
        super().__init__()
        readout = qt.expval(qt.Z(N_WIRES - 1))
        self.quantum = qt.QuantumLayer(circuit, readout, "x", init=lambda w: w.normal_(0, 0.5))
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.quantum(x)


def train(model: Classifier, x: Tensor, y: Tensor, steps: int, batch: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = torch.randperm(len(x))[:batch]
        # Two calls draw other trajectories. The square of one would also count its variance.
        loss = ((model(x[rows]) - y[rows]) * (model(x[rows]) - y[rows])).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=24)
    parser.add_argument("--trajectories", type=int, default=2, help="for a training sample")
    parser.add_argument("--test-trajectories", type=int, default=64)
    parser.add_argument("--test-samples", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    counts = arguments.steps, arguments.batch, arguments.trajectories, arguments.test_trajectories
    if min(counts) < 1 or not 2 <= arguments.test_samples <= 300:
        parser.error("each count must be positive, and --test-samples from 2 to 300")
    torch.manual_seed(arguments.seed)
    x, test_x, y, test_y = load((3, 6), arguments.test_samples, arguments.seed)
    circuit = build_circuit()
    ideal, noisy = Classifier(circuit), Classifier(device_noise(arguments.seed).apply(circuit))
    figure = Figure((12, 3.6), layout="constrained")
    panels = iter(figure.subplots(1, 3, sharex=True, sharey=True))

    def test(model: Classifier, title: str) -> None:
        model.quantum.simulator = qt.Trajectories(arguments.test_trajectories)
        with torch.no_grad():
            scores = model(test_x)
        accuracy, error = (scores * test_y > 0).double().mean(), (scores - test_y).square().mean()
        result = f"accuracy {accuracy:.3f}, squared error {error:.3f}"
        print(f"{title}: {result}")
        panel = next(panels)
        for label, digit in ((1, "3"), (-1, "6")):
            panel.hist(scores[test_y == label], np.linspace(-2, 2, 33), alpha=0.6, label=digit)
        panel.axvline(0, color="gray", linestyle=":")
        panel.set(title=f"{title}\n{result}", xlabel="score")
        panel.legend(title="digit")

    # Both start from the same noise-free training, and then take the same number of steps.
    train(ideal, x, y, arguments.steps, arguments.batch, 0.1)
    start = {name: value.clone() for name, value in ideal.state_dict().items()}
    train(ideal, x, y, arguments.steps, arguments.batch, 0.04)
    test(ideal, "trained and tested without noise")
    noisy.load_state_dict(ideal.state_dict())
    test(noisy, "trained without noise, tested under it")
    noisy.load_state_dict(start)
    noisy.quantum.simulator = qt.Trajectories(arguments.trajectories)
    train(noisy, x, y, arguments.steps, arguments.batch, 0.04)
    test(noisy, "trained and tested under noise")
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "noisy_classifier.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
