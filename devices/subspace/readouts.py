"""Readouts of a sparse statevector other than Pauli sums, by differentiable torch operations.

The state has a real slot for each reachable real or imaginary part. A slot's label is its basis
state, plus one more bit for an imaginary part (labels.py). The slots are first gathered into
complex vectors psi, of shape (rows, 1, basis states), over the sorted array `basis` of reachable
basis states, of shape (basis states, words). A row is one sample of the batch. The axis of size 1
is where the kernels keep derivatives, which here come from autograd. The readouts gather and
scatter-add by index tables that are built once:

    probabilities: p[k] = sum of |psi[b]|**2 over the states b in which the measured wires spell k
    reduced density matrix: rho = V V^H, with psi as a matrix V[measured wires, other wires]
    moments of an observable O: <O> = Re <psi|O psi> and <O**2> = <O psi|O psi>
    amplitudes: psi, scattered into 2**n_wires entries

The image O psi can leave the reachable states, or support, so it has a larger basis of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, moments
from qtorch.devices.algebra import bitstrings
from qtorch.devices.algebra.paulis import Matrix, PauliSum, Term, masks_of, phase_of
from qtorch.devices.subspace.labels import IMAGINARY_WIRE, is_imaginary, label_bits, sample_of
from qtorch.devices.tensors import (
    add_up,
    complex_matmul,
    constant,
    real_product,
    reduced_density,
    scale,
    take,
    to_complex,
    to_pairs,
)

_SAMPLED_STATES = 64
"""An estimate counts an observable's matrix elements on this many basis states."""

WireMasks = dict[int, int]
"""Each wire's bit in a basis state."""


def _mask(wires: Iterable[int], masks: WireMasks, basis: np.ndarray) -> np.ndarray:
    """Return the mask of some wires, of shape (1, words), with as many words as `basis` has."""
    return bitstrings.pack([sum(masks[wire] for wire in wires)], basis.shape[1])


def _codes(basis: np.ndarray, wires: Sequence[int], masks: WireMasks) -> np.ndarray:
    """Return the bits of `wires` in each basis state as one integer, the first wire highest."""
    codes = np.zeros(len(basis), np.int64)
    for wire in wires:
        codes = 2 * codes + bitstrings.parity(basis, masks[wire])
    return codes


def _pauli_entries(
    sums: Sequence[PauliSum], basis: np.ndarray, masks: WireMasks
) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """Yield (sum's index, X mask, columns, values) for the strings of a sum that share an X mask.

    The columns are the indices of the basis states on which those strings do not cancel.
    """
    groups: dict[tuple[int, int], list[tuple[int, complex]]] = defaultdict(list)
    for owner, terms in enumerate(sums):
        for weight, string in terms:
            x_mask, z_mask = masks_of(string, masks)
            groups[owner, x_mask].append((z_mask, weight * phase_of(x_mask, z_mask)))
    basis = np.asfortranarray(basis)  # a parity reads a word or two of each basis state
    for (owner, x_mask), strings in groups.items():
        values: Any = sum(np.where(bitstrings.parity(basis, z), -c, c) for z, c in strings)
        (kept,) = np.nonzero(abs(values) > 1e-14 * sum(abs(c) for _, c in strings))
        yield owner, x_mask, kept, values[kept]


class _Bipartition(NamedTuple):
    """Reshapes a sparse vector into a matrix: some wires index its rows, and the others columns."""

    rests: np.ndarray
    """Of shape (columns, words): the other wires' bits. Only those that occur get a column."""
    places: np.ndarray
    """Of shape (basis states,): each one's flat index in the matrix."""
    rows: int

    @staticmethod
    def of(basis: np.ndarray, wires: Sequence[int], masks: WireMasks) -> _Bipartition:
        rests, columns = bitstrings.distinct(basis & ~_mask(wires, masks, basis))
        return _Bipartition(
            rests, _codes(basis, wires, masks) * len(rests) + columns, 1 << len(wires)
        )

    def apply(self, vectors: Tensor) -> Tensor:
        """Take (..., basis states) to (..., rows of the matrix, columns)."""
        flat = add_up(vectors, self.places, self.rows * len(self.rests))
        return flat.reshape(*flat.shape[:-1], self.rows, len(self.rests))


class _PauliSumEntries:
    """Pauli sums as one complex sparse matrix (COO), from a given basis to `self.basis`.

    Each entry has a row, a column, a value and an owner, its sum: four arrays of shape (entries,).
    """

    def __init__(self, sums: Sequence[PauliSum], basis: np.ndarray, masks: WireMasks) -> None:
        parts = []
        for owner, x_mask, kept, values in _pauli_entries(sums, basis, masks):
            images = basis.take(kept, 0) ^ bitstrings.pack([x_mask], basis.shape[1])
            parts.append((kept, images, values, np.full(len(kept), owner)))
        self._columns, images, self._values, self._owners = map(
            np.concatenate, zip(*parts, strict=True)
        )
        self.basis, self._rows = bitstrings.distinct(images)

    def apply(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """Return sum_k weights[..., k] H_k psi for the Pauli sums H_k: (..., len(self.basis))."""
        values = constant(self._values, vectors.dtype, vectors.device)
        terms = scale(take(weights, self._owners), take(vectors, self._columns) * values)
        return add_up(terms, self._rows, len(self.basis))


class _OperatorProduct:
    """Weighted Pauli sums, followed by projectors and dense matrices on other wires.

    `basis` lists the basis state of each entry of the result.
    """

    def __init__(
        self,
        matrices: Sequence[Matrix],
        sums: Sequence[PauliSum],
        basis: np.ndarray,
        masks: WireMasks,
    ) -> None:
        self._table = _PauliSumEntries(sums, basis, masks)
        self.basis = self._table.basis
        self._steps = list[tuple[Matrix, _Bipartition | np.ndarray]]()
        for matrix in matrices:
            if matrix.bits:
                ones = [wire for wire, bit in zip(matrix.wires, matrix.bits, strict=True) if bit]
                held = self.basis & _mask(matrix.wires, masks, basis)
                (kept,) = np.nonzero((held == _mask(ones, masks, basis)).all(1))
                self.basis = self.basis[kept]
                self._steps.append((matrix, kept))
                continue
            split = _Bipartition.of(self.basis, matrix.wires, masks)
            offsets = _mask((), masks, basis)
            for wire in reversed(matrix.wires):
                offsets = np.concatenate([offsets, offsets | _mask([wire], masks, basis)])
            self.basis = (offsets[:, None] | split.rests).reshape(-1, basis.shape[1])
            self._steps.append((matrix, split))

    def apply(self, vectors: Tensor, weights: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        image = self._table.apply(vectors, weights)
        for matrix, step in self._steps:
            if isinstance(step, _Bipartition):
                dense = moments.hermitian_part(matrix, inputs, image)
                image = complex_matmul(dense, step.apply(image)).flatten(-2)
            else:
                image = take(image, step)
        return image


class _SparseObservable:
    """An observable as a sum of operator products, whose images are added on a common basis."""

    def __init__(self, terms: tuple[Term, ...], basis: np.ndarray, masks: WireMasks) -> None:
        self._products = [
            (_OperatorProduct(matrices, sums, basis, masks), table)
            for matrices, sums, table in moments.group_terms(terms)
        ]
        bases = [basis, *[product.basis for product, _ in self._products]]
        whole, places = bitstrings.distinct(np.concatenate(bases))
        self._size = len(whole)
        self._support_places, self._image_places = np.split(places, [len(basis)])

    def moments(self, vectors: Tensor, factors: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return <O> and <O**2>, each (rows, 1).

        `factors` has the terms' run-time coefficients, (rows or 1, 1, coefficients), or is empty.
        """
        parts = [
            product.apply(vectors, moments.multiply_entries(factors, table), inputs)
            for product, table in self._products
        ]
        image = add_up(torch.cat(parts, -1), self._image_places, self._size)
        pairs = (vectors, take(image, self._support_places)), (image, image)
        return [real_product(*pair).sum(-1) for pair in pairs]


class SubspaceReadouts:
    """Computes readouts from slots with these `labels`, (slots, words), and caches their tables.

    Imaginary parts come last. Labels of several words must be ascending.
    """

    def __init__(self, labels: np.ndarray, n_wires: int) -> None:
        self._n_wires, self._tables = n_wires, dict[ir.Readout, Any]()
        self._numbers, self.masks = dict[ir.Readout, int](), label_bits(n_wires)
        self.basis, places, keys = labels, np.arange(len(labels)), labels[:, 0]
        if is_imaginary(labels[-1]) or (keys[1:] < keys[:-1]).any():
            wires = ~_mask([IMAGINARY_WIRE], self.masks, labels)
            self.basis, places = bitstrings.distinct(labels & wires)
        self._places = 2 * places + is_imaginary(labels)

    def vectors(self, slots: Tensor) -> Tensor:
        """Take real slots, (..., slots), to complex vectors, (..., basis states)."""
        return to_complex(add_up(slots, self._places, 2 * len(self.basis)))

    def _table(self, readout: ir.Readout) -> Any:
        basis, masks = self.basis, self.masks
        if isinstance(readout, ir.Moments):
            return [_SparseObservable(terms, basis, masks) for terms in readout.observables]
        if isinstance(readout, ir.ReducedDensityMatrix):
            return _Bipartition.of(basis, readout.wires, masks)
        return _codes(basis, ir.read_wires(readout), masks)

    def read(self, vectors: Tensor, readout: ir.Readout, inputs: Sequence[Tensor]) -> Tensor:
        """Return a readout's real output, from vectors of shape (rows, 1, basis states).

        `inputs` are the run-time arrays, each (rows or 1, 1, size). For m measured wires,
        and complex numbers as (real, imaginary) pairs, the output's shape is

            probabilities: (rows, 1, 2**m)
            reduced density matrix: (rows, 1, 2**m, 2**m, 2)
            moments: (rows, 1, observables * count), where `count` is 2 if <O**2> is wanted, or 1
            amplitudes: (rows, 1, 2 * 2**n_wires)
        """
        if readout not in self._tables:
            self._tables[readout] = self._table(readout)
        table = self._tables[readout]
        if isinstance(readout, ir.Moments):
            factors = moments.coefficients_of(readout, inputs, vectors)
            pairs = (each.moments(vectors, factors, inputs)[: readout.count] for each in table)
            return torch.stack([value for pair in pairs for value in pair], -1)
        if isinstance(readout, ir.ReducedDensityMatrix):
            return reduced_density(table.apply(vectors))
        if isinstance(readout, ir.Probabilities):
            return add_up(real_product(vectors, vectors), table, readout.size)
        return to_pairs(add_up(vectors, table, 1 << self._n_wires))

    def count_numbers(self, readout: ir.Readout) -> int:
        """Estimate the real numbers that one row holds while a readout is computed."""
        size = len(self.basis)
        if isinstance(readout, ir.ReducedDensityMatrix):
            return 6 * size << len(readout.wires)
        if not isinstance(readout, ir.Moments):
            return 4 * size
        if readout not in self._numbers:
            sample, entries = sample_of(self.basis, _SAMPLED_STATES), 0
            for terms in readout.observables:
                entries += len(sample)
                for matrices, sums, _ in moments.group_terms(terms):
                    width = sum(len(matrix.wires) for matrix in matrices if not matrix.bits)
                    found = _pauli_entries(sums, sample, self.masks)
                    entries += sum(len(columns) for _, _, columns, _ in found) << width
            self._numbers[readout] = 16 * size * entries // len(sample)
        return self._numbers[readout]

    def count_table_bytes(self, readout: ir.Readout) -> int:
        """Estimate the bytes of the labels that are sorted for a table that is not yet made."""
        if readout in self._tables or not isinstance(readout, ir.Moments | ir.ReducedDensityMatrix):
            return 0
        count = (
            self.count_numbers(readout) // 16
            if isinstance(readout, ir.Moments)
            else len(self.basis)
        )
        return 32 * count * self.basis.shape[1]
