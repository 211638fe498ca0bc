"""Applies an observable to vectors of amplitudes, differentiably and without its matrix."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from torch import Tensor

from qtorch.devices import program as ir
from qtorch.devices import states
from qtorch.devices.paulis import Matrix, Sum, Term
from qtorch.devices.tensors import adjoint, constant, scale, stack_products, to_complex

ApplySums = Callable[[Tensor, tuple[Sum, ...], Tensor], Tensor]
"""From vectors, Pauli sums and their weights, to the vectors' images under the weighted total."""


def apply_sums(vectors: Tensor, sums: tuple[Sum, ...], weights: Tensor) -> Tensor:
    images = (
        scale(weights[..., i, None], states.apply_sum(vectors, s)) for i, s in enumerate(sums)
    )
    return sum(images, next(images))


@lru_cache(maxsize=32)
def grouped(terms: tuple[Term, ...]) -> dict[tuple[Matrix, ...], dict[tuple[int, ...], Sum]]:
    """Return the Pauli sum beside each product of matrices and, within that, of coefficients."""
    groups: dict[tuple[Matrix, ...], dict[tuple[int, ...], list[Term]]] = defaultdict(dict)
    for term in terms:
        groups[term.matrices].setdefault(term.coefficients, []).append(term)
    return {
        matrices: {key: tuple(term[:2] for term in same) for key, same in group.items()}
        for matrices, group in groups.items()
    }


def apply_observable(
    vectors: Tensor,
    terms: tuple[Term, ...],
    readout: ir.Moments,
    inputs: Sequence[Tensor],
    apply: ApplySums = apply_sums,
) -> Tensor:
    """Return the images of vectors of shape (rows, any, size). Inputs are (rows or 1, 1, size)."""
    factors = () if readout.coefficients is None else inputs[readout.coefficients].unbind(-1)
    images = []
    for matrices, sums in grouped(terms).items():
        image = apply(vectors, (*sums.values(),), stack_products([*sums], factors, vectors.real))
        for matrix in matrices:
            if matrix.live is None:
                dense = constant(matrix.array, vectors.dtype, vectors.device)
            else:
                dense = to_complex(inputs[matrix.live]).reshape(-1, 1 << len(matrix.wires))
            image = states.apply_matrix(image, (dense + adjoint(dense)) / 2, matrix.wires)
        images.append(image)
    return sum(images[1:], images[0])


def count_images(readout: ir.Moments) -> int:
    """Return how many images autograd keeps, about."""
    return sum(1 + len(matrices) for each in readout.observables for matrices in grouped(each))
