"""The measurements that are functions of a reduced density matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qtorch.devices import hardware, memory
from qtorch.devices.torch_ops import states
from qtorch.interface.entropy import von_neumann
from qtorch.qnode.paulis import Term


def reduce_state(pairs: Tensor, wires: Sequence[int], only_spectrum: bool) -> Tensor:
    """Return the reduced density matrix or, for its spectrum, that of the smaller side."""
    n_wires = int(pairs.shape[-2]).bit_length() - 1
    smaller = only_spectrum and 2 * len(wires) > n_wires
    if isinstance(pairs.numel(), int):  # torch.compile may leave it symbolic
        size = 2 << 2 * (n_wires - len(wires) if smaller else len(wires))
        numbers = 4 * pairs.numel() + (pairs.numel() >> n_wires + 1) * size * (
            3 + 29 * only_spectrum
        )
        memory.require(
            numbers * pairs.itemsize, pairs.device, "density matrices", "use fewer wires"
        )
    # In real numbers, since a complex product's backward fails under vectorized forward mode.
    exact = pairs.to(hardware.dtype_for_products(pairs.device, pairs.dtype))
    a, b = (states.split(part, wires) for part in exact.unbind(-1))
    a, b = (a.mT, b.mT) if smaller else (a, b)
    mixed = b @ a.mT
    return torch.complex(a @ a.mT + b @ b.mT, mixed - mixed.mT).to(pairs.dtype.to_complex())


def finish(kind: str, rho: Tensor, base: float | None) -> Tensor:
    if kind == "purity":
        return states.real_product(rho, rho).sum((-2, -1))
    if kind == "entropy":
        return von_neumann(rho.real, rho.imag) / (1 if base is None else math.log(base))
    return rho


def moments(
    rho: Tensor, wires: Sequence[int], terms: Sequence[Term], tensors: Sequence[Tensor], count: int
) -> list[Tensor]:
    """Return trace(O**k rho) for k = 1..count, where rho is that of `wires`."""
    columns, results = rho.mT, []
    for _ in range(count):
        images = []
        for weight, word, coefficients, matrices in terms:
            image = states.apply_word(columns, tuple((wires.index(w), p) for w, p in word)) * weight
            for place in coefficients:
                image = states.scale(tensors[place][..., None, None], image)
            for matrix, own in matrices:
                dense = tensors[matrix] if isinstance(matrix, int) else torch.tensor(matrix)
                dense = dense.to(rho.device, rho.dtype)
                image = states.apply_matrix(
                    image, (dense + states.adjoint(dense)) / 2, [*map(wires.index, own)]
                )
            images.append(image)
        columns = sum(images[1:], images[0])
        results.append(columns.real.diagonal(0, -2, -1).sum(-1))
    return results
