"""Density matrices in the Pauli basis, and the torch operations that act on them.

The state is the real tensor of coefficients c[P] = trace(P rho) of the Pauli strings P on n qubits,
so rho = sum_P c[P] P / 2**n. Its shape is (rows or 1, 4, ..., 4), with an axis (I, X, Y, Z) for
each active qubit, and an axis of 2 probabilities for each active classical bit. A row is one sample
of the batch. A wire (a qubit or a bit) is active from its first use until it is traced out. In a
shape, `rest` is the flattened axes of the wires that a function leaves alone. simulator.py
describes the whole method.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.devices.algebra.paulis import PAULIS
from qtorch.devices.tensors import adjoint, complex_matmul, constant

_TO_ENTRIES = PAULIS.reshape(4, 4).T / 2
"""The (4, 4) matrix from one qubit's c[I], c[X], c[Y] and c[Z] to its flattened 2 x 2 rho."""
_TO_COEFFICIENTS = PAULIS.conj().reshape(4, 4)
"""The inverse of _TO_ENTRIES."""


def _change_basis(tensor: Tensor, change: Any, n_wires: int) -> Tensor:
    """Apply a 4x4 matrix to each wire of a complex tensor (rows, 4**n_wires, rest)."""
    matrix, shape = constant(change, tensor.dtype, tensor.device), tensor.shape
    for wire in range(n_wires):
        rest = shape[1] * shape[2] // 4 ** (wire + 1)
        tensor = matrix @ tensor.reshape(shape[0] * 4**wire, 4, rest)
    return tensor.reshape(shape)


def _to_matrices(coefficients: Tensor, n_wires: int) -> Tensor:
    """From real (rows, 4**n_wires, rest) to complex (rows, rest, 2**n_wires, 2**n_wires)."""
    rows, _, rest = coefficients.shape
    tensor = torch.complex(coefficients, torch.zeros_like(coefficients))
    tensor = _change_basis(tensor, _TO_ENTRIES, n_wires).reshape(rows, *[2] * 2 * n_wires, rest)
    axes = [*range(1, 2 * n_wires, 2), *range(2, 2 * n_wires + 1, 2)]
    return tensor.permute(0, -1, *axes).reshape(rows, rest, 1 << n_wires, 1 << n_wires)


def _to_coefficients(matrices: Tensor, n_wires: int) -> Tensor:
    """From complex (rows, rest, 2**n_wires, 2**n_wires) to real (rows, 4**n_wires, rest)."""
    rows, rest = matrices.shape[:2]
    axes = [2 + wire + half for wire in range(n_wires) for half in (0, n_wires)]
    tensor = matrices.reshape(rows, rest, *[2] * 2 * n_wires).permute(0, *axes, 1)
    return _change_basis(tensor.reshape(rows, 4**n_wires, rest), _TO_COEFFICIENTS, n_wires).real


class PauliVector(NamedTuple):
    """A batch of density matrices as their Pauli coefficients. No method works in place."""

    tensor: Tensor
    """Of shape (rows, *axes), or (1, *axes) while all rows are equal."""
    wires: tuple[int, ...] = ()
    """The wire of each of the axes."""

    @staticmethod
    def from_statevector(state: Tensor, n_wires: int) -> PauliVector:
        """Return |psi><psi| for complex statevectors psi, of shape (rows or 1, 1, 2**n_wires)."""
        column = state.reshape(state.shape[0], 1, 1 << n_wires, 1)
        coefficients = _to_coefficients(column @ adjoint(column), n_wires)
        return PauliVector(
            coefficients.reshape(state.shape[0], *[4] * n_wires), tuple(range(n_wires))
        )

    def with_density_matrix(self, rho: Tensor, wires: Sequence[int]) -> PauliVector:
        """Put qubits that hold |0> in the complex density matrices rho, (rows or 1, 1, d, d)."""
        rest = self.trace_out([wire for wire in wires if wire in self.wires])
        product = _to_coefficients(rho, len(wires)) * rest._folded(0)
        shape = product.shape[0], *[4] * len(wires), *rest.tensor.shape[1:]
        return PauliVector(product.reshape(shape), (*wires, *rest.wires))

    def with_wires(self, wires: Iterable[int], size: Callable[[int], int]) -> PauliVector:
        """Activate those of the wires that have no axis yet, in the state 0.

        For a qubit, |0><0| has the coefficients (1, 0, 0, 1). `size` gives a wire's axis length.
        """
        tensor, held = self
        for wire in wires:
            if wire not in held:
                zero = torch.zeros_like(tensor)
                parts = [tensor, zero] if size(wire) == 2 else [tensor, zero, zero, tensor]
                tensor, held = torch.stack(parts, 1), (wire, *held)
        return PauliVector(tensor, held)

    def trace_out(self, wires: Iterable[int]) -> PauliVector:
        """Return the partial trace, which takes a qubit's entry I and sums over a bit's values."""
        tensor, held = self.tensor, list(self.wires)
        for wire in wires:
            axis = 1 + held.index(wire)
            tensor = tensor.sum(axis) if tensor.shape[axis] == 2 else tensor.select(axis, 0)
            held.remove(wire)
        return PauliVector(tensor, tuple(held))

    def moved_to_front(self, wires: Sequence[int]) -> PauliVector:
        """Return the same state with the axes of `wires` first, in that order."""
        order = (*wires, *[wire for wire in self.wires if wire not in wires])
        return PauliVector(self.tensor.permute(0, *[1 + self.wires.index(w) for w in order]), order)

    def reduced_to(self, wires: Sequence[int]) -> PauliVector:
        """Return the reduced state of `wires`, with its axes in that order."""
        return self.trace_out([wire for wire in self.wires if wire not in wires]).moved_to_front(
            wires
        )

    def _folded(self, count: int) -> Tensor:
        """Return the tensor as (rows or 1, entries of the first `count` axes, other entries)."""
        rows, *sizes = self.tensor.shape
        return self.tensor.reshape(rows, math.prod(sizes[:count]), math.prod(sizes[count:]))

    def apply_transfer(self, matrix: Tensor, wires: Sequence[int]) -> PauliVector:
        """Apply c -> R c, for Pauli transfer matrices R of shape (rows or 1, d, d) or (d, d).

        d is the product of the axis lengths of `wires`. On one wire, R need not be square.
        """
        front = self.moved_to_front(wires)
        if matrix.ndim == 2 or matrix.shape[0] == 1:  # or torch would transpose the whole state
            matrix = matrix.expand(self.tensor.shape[0], -1, -1)
        result, sizes = matrix @ front._folded(len(wires)), list(front.tensor.shape[1:])
        if len(wires) == 1:
            sizes[0] = matrix.shape[-2]
        return PauliVector(result.reshape(result.shape[0], *sizes), front.wires)

    def apply_diagonal(self, factors: Tensor, wires: Sequence[int]) -> PauliVector:
        """Apply diagonal transfer matrices, given as (rows or 1, d) with d as above."""
        front = self.moved_to_front(wires)
        result = factors[..., None] * front._folded(len(wires))
        return PauliVector(result.reshape(result.shape[0], *front.tensor.shape[1:]), front.wires)

    def apply_kraus(self, operators: Tensor, wires: Sequence[int]) -> PauliVector:
        """Apply rho -> sum(K rho K^H) on k qubits, for complex Kraus operators K.

        `operators` has the shape (rows or 1, operators, 2**k, 2**k).
        """
        front, operators = self.moved_to_front(wires), operators[:, :, None]
        matrices = _to_matrices(front._folded(len(wires)), len(wires))[:, None]
        multiply = complex_matmul if operators.requires_grad else torch.matmul
        images = multiply(multiply(operators, matrices), adjoint(operators))
        result = _to_coefficients(images.sum(1), len(wires))
        return PauliVector(result.reshape(result.shape[0], *front.tensor.shape[1:]), front.wires)

    def density_matrix(self, wires: Sequence[int]) -> Tensor:
        """Return the complex reduced density matrices (rows or 1, 2**k, 2**k) of k qubits."""
        return _to_matrices(self.reduced_to(wires)._folded(len(wires)), len(wires))[:, 0]
