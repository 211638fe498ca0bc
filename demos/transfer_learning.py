"""Train a hybrid classifier on a frozen pretrained network's features.

After Mari et al., "Transfer learning in hybrid classical-quantum neural networks" (2019), whose
recipe two classes get; more classes get a wider circuit. A classical head is trained beside it in
the same way: this shows that the hybrid trains, and not that it has an advantage.

Under torchrun, the processes share each batch through DistributedDataParallel.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path

import pictures
import torch
from matplotlib.figure import Figure
from torch import Tensor, distributed, nn
from tqdm import trange

import qtorch as qt

DEPTH = 6
MAX_WIRES = 10
"""Each wire doubles the simulation's cost, so classes beyond this many share the wires."""
SHOWN = 8
FEATURES_TIMEOUT = timedelta(hours=12)
"""How long the other processes wait for the first one to compute the features."""

Split = tuple[Tensor, Tensor]
"""Features and labels."""


@dataclass(frozen=True)
class Recipe:
    """The head's shape, and how both heads are trained. The defaults are the paper's."""

    wires: int = 4
    entangler: str = "cx"
    standardise: bool = False
    batch: int = 4
    rate: float = 4e-4
    cosine_schedule: bool = False
    weight_decay: float = 0.0
    label_smoothing: float = 0.0


PAPER = Recipe()


def choose_recipe(n_classes: int, n_pictures: int) -> Recipe:
    """Return the recipe for this many classes and training pictures."""
    if n_classes == 2:
        return PAPER
    return Recipe(
        wires=min(max(n_classes, PAPER.wires), MAX_WIRES),
        # cz commutes with the readout, so each output starts as a function of its own input.
        # Layers of cx make it a product over many inputs, which trains worse on many wires.
        entangler="cz",
        standardise=True,
        batch=min(max(n_pictures // 16, PAPER.batch), 64),  # few pictures still need enough steps
        rate=1e-2,
        cosine_schedule=True,
        weight_decay=0.1,
        label_smoothing=0.1,
    )


def quantum_layer(simulator: str, recipe: Recipe = PAPER) -> qt.QuantumLayer:
    wires = recipe.wires
    x, w = qt.Parameter("x", wires), qt.Parameter("w", (DEPTH, wires))
    circuit = qt.Circuit(wires)
    entangle = {"cx": circuit.cx, "cz": circuit.cz}[recipe.entangler]
    for wire in range(wires):
        circuit.h(wire).ry(x[wire], wire)
    for layer in range(DEPTH):
        for wire in [*range(0, wires - 1, 2), *range(1, wires - 1, 2)]:
            entangle(wire, wire + 1)
        for wire in range(wires):
            circuit.ry(w[layer, wire], wire)
    readout = qt.expval([qt.Z(wire) for wire in range(wires)])
    return qt.QuantumLayer(circuit, readout, inputs="x", init="normal", simulator=simulator)


class Head(nn.Module):
    """Linear to an angle per wire, `middle`, and Linear to the classes."""

    def __init__(
        self, n_features: int, middle: nn.Module, n_classes: int, wires: int = PAPER.wires
    ) -> None:
        super().__init__()
        self.before = nn.Linear(n_features, wires)
        self.middle = middle
        self.after = nn.Linear(wires, n_classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.after(self.middle(self.before(features).tanh() * (math.pi / 2)))

    @torch.no_grad()
    def fold_in(self, mean: Tensor, scale: Tensor) -> None:
        """Make a head that was trained on `(features - mean) / scale` take `features`."""
        self.before.weight /= scale
        self.before.bias -= self.before.weight @ mean


def load_head(checkpoint: Path | str, simulator: str = "auto") -> Head:
    """Return a saved hybrid head, which takes the backbone's features as they are."""
    saved = torch.load(checkpoint)
    recipe = Recipe(**saved.get("recipe", {}))  # 0.2.0 saved none, and always used the paper's
    n_features = saved["state_dict"]["before.weight"].shape[1]
    head = Head(n_features, quantum_layer(simulator, recipe), len(saved["classes"]), recipe.wires)
    head.load_state_dict(saved["state_dict"])
    return head


def mean_and_scale(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's mean, and a divisor that leaves rows with a mean square length of 1.

    The divisor grows with the feature's deviation plus the average one. Its own alone would blow
    up the many features that are zero on nearly every picture.
    """
    deviation, mean = torch.std_mean(features, 0)
    if not deviation.any():
        return mean, torch.ones_like(mean)
    scale = deviation + deviation.mean()
    return mean, scale * (deviation / scale).norm()


@torch.no_grad()
def accuracy(model: nn.Module, split: Split) -> float:
    features, labels = split
    return (model(features).argmax(1) == labels).float().mean().item()


def place_in_team() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def batch_loss(model: nn.Module, split: Split, rows: Tensor, label_smoothing: float) -> Tensor:
    """Return this process's part, scaled so that the mean of all parts is the batch's mean loss."""
    (features, labels), (rank, size) = split, place_in_team()
    own = rows[rank::size]
    loss = nn.functional.cross_entropy(
        model(features[own]), labels[own], reduction="sum", label_smoothing=label_smoothing
    )
    return loss * (size / len(rows))


def train(
    name: str,
    model: nn.Module,
    splits: dict[str, Split],
    recipe: Recipe,
    epochs: int,
    data_parallel: bool = False,
) -> dict[str, list[float]]:
    """Return the accuracy on each split after each epoch."""
    (rank, size), labels = place_in_team(), splits["train"][1]
    shared = model
    if size > 1:
        shared = nn.parallel.DistributedDataParallel(model)
    elif data_parallel:
        shared = qt.DataParallel(model, ["cpu", "cpu"] if labels.is_cpu else None)
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.rate, weight_decay=recipe.weight_decay, foreach=True
    )
    scheduler: torch.optim.lr_scheduler.LRScheduler
    if recipe.cosine_schedule:
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    else:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.1)
    history: dict[str, list[float]] = {split: [] for split in splits}
    for _ in (bar := trange(epochs, desc=name, unit="epoch", disable=rank > 0)):
        for rows in torch.randperm(len(labels)).to(labels.device).split(recipe.batch):
            optimizer.zero_grad()
            batch_loss(shared, splits["train"], rows, recipe.label_smoothing).backward()
            optimizer.step()
        scheduler.step()
        for split, data in splits.items():
            history[split].append(accuracy(model, data))
        bar.set_postfix({split: f"{values[-1]:.3f}" for split, values in history.items()})
    return history


def plot(
    histories: dict[str, dict[str, list[float]]], dataset: pictures.Dataset, predicted: list[int]
) -> Figure:
    figure = Figure((12, 4.6), layout="constrained")
    left, right = figure.subfigures(1, 2)
    axes = left.subplots()
    for colour, (name, history) in enumerate(histories.items()):
        for (split, values), style in zip(history.items(), (":", "-"), strict=True):
            epochs = range(1, len(values) + 1)
            axes.plot(epochs, values, f"C{colour}.{style}", label=f"{name}, {split}")
    axes.set(xlabel="epoch", ylabel="accuracy", title="Learning curve")
    axes.legend()
    right.suptitle("The hybrid's predictions on validation pictures")
    shown = torch.randperm(len(predicted))[:SHOWN].tolist()
    panels = right.subplots(2, SHOWN // 2).ravel()
    for panel in panels:
        panel.axis("off")
    for panel, index in zip(panels, shown, strict=False):
        guess, truth = (dataset.classes[k[index]] for k in (predicted, dataset.labels["val"]))
        panel.imshow(pictures.open_picture(dataset.pictures["val"][index], dataset.whites))
        title, colour = (guess, "black") if guess == truth else (f"{guess} (is {truth})", "red")
        panel.set_title(title, color=colour, parse_math=False)
    return figure


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="holds train/CLASS/ and val/CLASS/ (default: bundled digits)")
    add("--backbone", default="microsoft/resnet-50", help="a Hugging Face model, or its folder")
    add("--device", default="cpu", help="such as cpu or cuda (default: cpu)")
    add("--simulator", default="auto", choices=("auto", "simd", "torch", "triton"))
    add("--data-parallel", action="store_true", help="split batches over all GPUs, or 2 threads")
    add("--epochs", type=int, default=30)
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path("results"), help="for results and cached features")
    arguments = parser.parse_args(argv)
    if arguments.epochs < 1:
        parser.error(f"--epochs must be at least 1; got {arguments.epochs}")
    if "LOCAL_RANK" in os.environ:  # started by torchrun
        if arguments.data_parallel:
            parser.error("--data-parallel is for one process; torchrun already splits the batches")
        if arguments.device == "cuda":
            arguments.device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        arguments.device = torch.zeros(1, device=arguments.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"cannot use --device {arguments.device}: {str(error).splitlines()[0]}")
    try:
        quantum_layer(arguments.simulator).to(arguments.device)(
            torch.zeros(0, PAPER.wires, device=arguments.device)
        )
    except ValueError as error:
        parser.error(str(error))
    return arguments


def load(arguments: argparse.Namespace) -> tuple[pictures.Dataset, dict[str, Split]]:
    device, output = arguments.device, arguments.output
    try:
        dataset = pictures.load_folder(arguments.data) if arguments.data else pictures.load_digits()
        sizes = [len(dataset.labels[split]) for split in pictures.SPLITS]
        print(
            f"{len(dataset.classes)} classes, {sizes[0]} training, {sizes[1]} validation pictures"
        )
        if skipped := dataset.skipped:
            count = f"{len(skipped)} stray file{'s' * (len(skipped) > 1)}"
            print(f"skipped {count}: {pictures.summarise(skipped)}")
        if dataset.dark:
            print(f"read as nearly black: {pictures.summarise(dataset.dark)}")
        output.mkdir(parents=True, exist_ok=True)
        features = pictures.get_features(dataset, arguments.backbone, device, output)
    except (pictures.InputError, OSError) as error:
        sys.exit(f"error: {error}")
    labels = {split: torch.tensor(dataset.labels[split], device=device) for split in features}
    return dataset, {split: (features[split], labels[split]) for split in features}


def run(arguments: argparse.Namespace) -> None:
    device, output, (rank, size) = arguments.device, arguments.output, place_in_team()
    if rank == 0:
        dataset, splits = load(arguments)
    if size > 1:
        distributed.barrier()  # so that the others find the features in the cache
    if rank > 0:
        with contextlib.redirect_stdout(None):
            dataset, splits = load(arguments)
    features = {split: data[0] for split, data in splits.items()}

    n_pictures, n_features = features["train"].shape
    n_classes = len(dataset.classes)
    recipe = choose_recipe(n_classes, n_pictures)
    if recipe.standardise:
        mean, scale = mean_and_scale(features["train"])
        splits = {split: ((x - mean) / scale, labels) for split, (x, labels) in splits.items()}

    models, histories = {}, {}
    for name in ("hybrid", "classical"):
        torch.manual_seed(arguments.seed)
        middle = quantum_layer(arguments.simulator, recipe) if name == "hybrid" else nn.Identity()
        models[name] = Head(n_features, middle, n_classes, recipe.wires).to(device)
        histories[name] = train(
            name, models[name], splits, recipe, arguments.epochs, arguments.data_parallel
        )
    if rank > 0:
        return

    if recipe.standardise:
        models["hybrid"].fold_in(mean, scale)
    checkpoint, picture = output / "transfer_learning.pt", output / "transfer_learning.png"
    weights = {name: tensor.cpu() for name, tensor in models["hybrid"].state_dict().items()}
    about = {"classes": dataset.classes, "backbone": arguments.backbone, "history": histories}
    torch.save({"state_dict": weights, "recipe": asdict(recipe), **about}, checkpoint)
    predicted = models["hybrid"](features["val"]).argmax(1).tolist()
    plot(histories, dataset, predicted).savefig(picture)
    print(f"saved {checkpoint} and {picture}")
    classical, hybrid = (histories[name]["val"][-1] for name in ("classical", "hybrid"))
    print(f"classical head (the same without the circuit) {classical:.3f}, hybrid {hybrid:.3f}")
    print(f"validation accuracy {hybrid:.3f}")


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's other processes, and end the group's threads before Python exits.

    Those threads run for as long as anything refers to the group. One that frees its last
    collective's tensors while the interpreter is shutting down aborts the process.
    """
    # DistributedDataParallel and the optimisers import this module, whose default arguments would
    # hold the group for good if there were one by then.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=FEATURES_TIMEOUT)
    try:
        yield
    finally:
        gc.collect()  # a DistributedDataParallel in a reference cycle holds it too
        distributed.destroy_process_group()


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    is_one_of_many = "LOCAL_RANK" in os.environ
    with process_group(arguments.device) if is_one_of_many else contextlib.nullcontext():
        run(arguments)


if __name__ == "__main__":
    main()
