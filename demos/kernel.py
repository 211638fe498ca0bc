"""Classify tumours with a quantum kernel, beside a classical one.

The data are the Breast Cancer Wisconsin (Diagnostic) set that scikit-learn bundles. Both kernels
get the same features, and the same cross-validation on the training part picks their width and C.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import qtorch as qt

WIRES = 8
SCALES, PENALTIES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5), (1, 10, 100)
CIRCUIT = qt.templates.iqp_embedding(qt.Circuit(WIRES), qt.Parameter("x", WIRES), repeats=2)

Kernel = Callable[[np.ndarray, np.ndarray], np.ndarray]
KERNELS: dict[str, Kernel] = {
    "quantum (IQP)": lambda a, b: qt.fidelity_kernel(CIRCUIT, "x", a, b).numpy(),
    "classical (RBF)": lambda a, b: rbf_kernel(a, b, gamma=1.0),
}


def fit(kernel: Kernel, x: np.ndarray, y: np.ndarray) -> dict[float, GridSearchCV]:
    """Return the best classifier for each scale of the features."""
    return {
        scale: GridSearchCV(SVC(kernel="precomputed"), {"C": PENALTIES}).fit(
            kernel(scale * x, scale * x), y
        )
        for scale in SCALES
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    features, labels = load_breast_cancer(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(
        features, labels, test_size=0.3, stratify=labels, random_state=arguments.seed
    )
    reduce = make_pipeline(StandardScaler(), PCA(WIRES)).fit(train)
    train, test = reduce.transform(train), reduce.transform(test)
    print(f"{len(train)} training and {len(test)} test samples, {WIRES} principal components")

    figure = Figure((13, 4), layout="constrained")
    curves, *panels = figure.subplots(1, 3)
    by_class = train[np.argsort(train_labels, kind="stable")]
    for (name, kernel), panel in zip(KERNELS.items(), panels, strict=True):
        models = fit(kernel, train, train_labels)
        scores = [model.best_score_ for model in models.values()]
        scale = SCALES[int(np.argmax(scores))]
        accuracy = models[scale].score(kernel(scale * test, scale * train), test_labels)
        print(f"{name}: scale {scale:g}, test accuracy {accuracy:.3f}")
        curves.semilogx(SCALES, scores, "o-", label=name)
        gram = kernel(scale * by_class, scale * by_class)
        figure.colorbar(panel.imshow(gram, vmin=np.quantile(gram, 0.02), vmax=1), extend="min")
        panel.set(title=f"{name}: test accuracy {accuracy:.3f}", xlabel="malignant, then benign")
    curves.set(title="Cross-validation", xlabel="scale of the features", ylabel="accuracy")
    curves.legend()
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "kernel.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
