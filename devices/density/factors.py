"""Builds the Pauli transfer matrices of fused channels by a few batched torch operations.

A FusedChannel, also called a step, is consecutive operations on one or two wires. As a channel E on
n qubits, it has the real matrix R[P, Q] = trace(P E(Q)) / 2**n, for Pauli strings P and Q. R acts
on the coefficients trace(P rho), and is a product of factors, R = F_m ... F_1. Each factor is
linear in a few features f of one noise strength p, or of the angle t of one rotation
exp(-i t P / 2):

    F = sum_k f[k] parts[k],    f among 1, cos t, sin t, cos(t / 2), sin(t / 2), p, sqrt(1 - p)

The constant parts come from transfer.py. Products of equal size and padded length are stacked and
multiplied pairwise, in log2(m) calls of matmul, and autograd differentiates them.

The program's inputs, from which t and p are read, have the shape (rows or 1, jets, size). A row is
one sample of the batch, and the axis of jets (derivative components) has length 1 here. Results
have the shape (rows or 1, steps, d, d), where d is 4 for one qubit, 16 for two, and 8 for a qubit
and a bit. simulator.py describes the whole method.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir
from qtorch.devices.angles import AngleMap, damping_root
from qtorch.devices.density import transfer
from qtorch.devices.density.plan import DensityPlan, FusedChannel
from qtorch.devices.tensors import constant, take

_FEATURES = {"constant": (0,), "rotation": (0, 1, 2), "controlled rotation": (0, 1, 2, 3, 4)}
_FEATURES |= {"linear": (0, 5), "root": (0, 5, 6)}
"""Each kind's features, as indices into 1, cos t, sin t, cos(t / 2), sin(t / 2), p, sqrt(1 - p)."""


class _Factor(NamedTuple):
    """The matrix sum_k f[k] parts[k], with parts of shape (features, d, d).

    `kind` is a key of _FEATURES, and says which features f of `angle` are meant. `angle` is t or p.
    """

    wires: tuple[int, ...]
    parts: np.ndarray
    kind: str = "constant"
    angle: ir.Angle = ir.Angle(0.0)


def _channel(wires: tuple[int, ...], parts: np.ndarray, strength: ir.Angle) -> _Factor:
    """Return the factor parts[0] + p parts[1] + sqrt(1 - p) parts[2]. parts[2] may be missing."""
    p, terms = strength
    if not terms:
        return _Factor(wires, np.tensordot([[1, p, math.sqrt(1 - p)][: len(parts)]], parts, 1))
    if parts[2:].any():
        return _Factor(wires, parts, "root", strength)
    # Leave the unused root out, because its derivative is infinite at p = 1.
    return _Factor(wires, parts[:2], "linear", strength)


def _factors(operation: ir.Operation) -> Iterator[_Factor]:
    wires = operation.wires
    if isinstance(operation, (ir.FusedOneQubitGate, ir.MultiRZ)):
        for word, bits, angle in transfer.rotations(operation):
            parts = transfer.of_rotation(word, bits)
            if angle.terms:
                kind = "controlled rotation" if bits else "rotation"
                yield _Factor(wires, parts[: len(_FEATURES[kind])], kind, angle)
            else:
                yield _Factor(
                    wires, np.tensordot([transfer.rotation_features(angle.offset)], parts, 1)
                )
    elif isinstance(operation, ir.OneQubitChannel):
        yield _channel(wires, operation.transfer, operation.strength)
    elif isinstance(operation, ir.Depolarizing):
        slope = np.diag(transfer.depolarizing_slopes(len(wires)))
        yield _channel(wires, np.array([np.eye(len(slope)), slope]), operation.strength)
    elif isinstance(operation, ir.XGate):
        yield _Factor(wires, transfer.of_x_gate(operation.control is not None)[None])
    elif isinstance(operation, ir.MeasureOrReset) and operation.bit is None:
        yield _Factor(wires, transfer.RESET[None])
    elif isinstance(operation, ir.MeasureOrReset):
        yield _Factor(wires, np.array([transfer.MEASURE]))
        for parts, angle in zip(transfer.MEASURE_ERROR, operation.angles, strict=False):
            yield _channel(wires, parts, angle)
    else:
        assert isinstance(operation, (ir.ConstantMatrix, ir.Kraus))
        yield _Factor(wires, transfer.of_kraus(constant_operators(operation))[None])


def constant_operators(operation: ir.ConstantMatrix | ir.Kraus) -> np.ndarray:
    """Return the Kraus operators (operators, 2**k, 2**k) on the operation's k wires."""
    if isinstance(operation, ir.Kraus):
        return operation.matrices
    return transfer.controlled(operation.matrix, [bit for _, bit in operation.controls])[None]


def _fold(step: FusedChannel, sizes: dict[int, int]) -> list[_Factor]:
    """Return a step's variable factors with the constant ones multiplied in, or one constant."""
    leading = np.eye(math.prod(sizes.values()))
    varying: list[_Factor] = []
    for factor in (each for operation in step.operations for each in _factors(operation)):
        parts = transfer.embed(factor.parts, factor.wires, sizes)
        if factor.kind != "constant":
            varying.append(factor._replace(parts=parts if varying else parts @ leading))
        elif varying:
            varying[-1] = varying[-1]._replace(parts=parts[0] @ varying[-1].parts)
        else:
            leading = parts[0] @ leading
    return varying or [_Factor(step.wires, leading[None])]


class _FeatureTable:
    """The distinct features of some factors, as the columns of one tensor. Column 0 holds 1."""

    def __init__(self, factors: Sequence[_Factor]) -> None:
        self._angles: dict[int, AngleMap] = {}
        self._places: dict[tuple[int, ir.Angle], int] = {}
        size = 1
        for feature in range(1, 7):
            own = [each.angle for each in factors if feature in _FEATURES[each.kind]]
            if angles := list(dict.fromkeys(own)):
                self._angles[feature] = AngleMap(angles, are_periodic=feature < 5)
                self._places |= {(feature, each): size + i for i, each in enumerate(angles)}
                size += len(angles)

    def places(self, factor: _Factor) -> list[int]:
        """Return the column of each of a factor's features."""
        return [0, *[self._places[each, factor.angle] for each in _FEATURES[factor.kind][1:]]]

    def build(self, inputs: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the table's values, of shape (rows or 1, columns)."""
        parts = [torch.ones(1, 1, dtype=dtype, device=device)]
        for feature, angles in self._angles.items():
            if feature in (1, 3, 5, 6):  # a sine is computed along with its cosine
                t = angles.apply(inputs, 1, dtype, device)[:, 0]
            if feature in (1, 3):
                t = t if feature == 1 else t / 2
                parts += [t.cos(), t.sin()]
            elif feature == 5:
                parts.append(t)
            elif feature == 6:
                parts.append(damping_root(t))
        rows = torch.broadcast_shapes(*[part.shape[:1] for part in parts])
        return torch.cat([part.expand(*rows, -1) for part in parts], 1)


class _ProductBatch:
    """Products of matrices of one size, padded with identities to one length, a power of two.

    Each product is one step, and `width` is the most features that a factor has. `_parts` is
    (steps * length, width, d * d), and `_places`, (steps, length, width), has the column of the
    _FeatureTable that weights each part.
    """

    def __init__(
        self, products: Sequence[list[_Factor]], length: int, table: _FeatureTable
    ) -> None:
        width = max(len(factor.parts) for factors in products for factor in factors)
        size = products[0][0].parts.shape[-1]
        self._shape = len(products), length, size, size
        parts = np.zeros((len(products), length, width, size, size))
        parts[:, :, 0] = np.eye(size)
        self._places = np.zeros(parts.shape[:3], np.int64)
        for step, factors in enumerate(products):
            for index, factor in enumerate(factors):
                parts[step, index, : len(factor.parts)] = factor.parts
                self._places[step, index, : len(factor.parts)] = table.places(factor)
        self._parts = parts.reshape(-1, width, size * size)

    def build(self, features: Tensor) -> Tensor:
        """Map a table's values, (rows or 1, columns), to the matrices, (rows or 1, steps, d, d)."""
        rows, (count, width, _) = features.shape[0], self._parts.shape
        weights = take(features, self._places.ravel()).reshape(rows, count, width).transpose(0, 1)
        factors = weights @ constant(self._parts, features.dtype, features.device)
        factors = factors.reshape(*self._shape[:2], rows, *self._shape[2:])
        while factors.shape[1] > 1:
            earlier, later = factors.unflatten(1, (-1, 2)).unbind(2)
            factors = later @ earlier
        return factors[:, 0].transpose(0, 1)


_BatchKey = tuple[bool, int, int]
"""Whether all rows share a _ProductBatch, the size of its matrices, and its padded length."""


class TransferMatrixBuilder:
    """Builds the transfer matrices of all of a plan's FusedChannels.

    Args:
        step_groups: the steps of each kernel call, and each other step in a group of its own. A
            group is known by its first step.
        shared: the inputs that are the same for all rows.
    """

    def __init__(
        self,
        plan: DensityPlan,
        step_groups: Sequence[Sequence[FusedChannel]],
        shared: frozenset[int],
    ) -> None:
        members: dict[_BatchKey, list[list[_Factor]]] = defaultdict(list)
        self._counts: dict[_BatchKey, Counter[FusedChannel]] = defaultdict(Counter)
        """For each _ProductBatch, how many of its steps belong to each group."""
        self.places: dict[FusedChannel, tuple[int, int]] = {}
        """For each step, which of its group's stacks holds its matrix, and at which index."""
        self._keys: dict[FusedChannel, list[_BatchKey]] = {}
        for group in step_groups:
            keys: dict[_BatchKey, int] = {}
            firsts: dict[Hashable, FusedChannel] = {}
            for step in group:
                # The repeated steps of a time series share one matrix.
                if (first := firsts.setdefault(step.key(), step)) is not step:
                    self.places[step] = self.places[first]
                    continue
                factors = _fold(step, {wire: plan.axis_size(wire) for wire in step.wires})
                is_shared = all(term[0] in shared for each in factors for term in each.angle.terms)
                key = is_shared, factors[0].parts.shape[-1], 1 << (len(factors) - 1).bit_length()
                members[key].append(factors)
                self.places[step] = keys.setdefault(key, len(keys)), self._counts[key][group[0]]
                self._counts[key][group[0]] += 1
            self._keys[group[0]] = list(keys)
        self._tables = {
            is_shared: _FeatureTable(
                [f for key, own in members.items() if key[0] == is_shared for fs in own for f in fs]
            )
            for is_shared in {key[0] for key in members}
        }
        self._batches = {
            key: _ProductBatch(products, key[2], self._tables[key[0]])
            for key, products in members.items()
        }

    def build(
        self, inputs: Sequence[Tensor], dtype: torch.dtype, device: torch.device
    ) -> dict[FusedChannel, list[Tensor]]:
        """Return each group's stacks of matrices, each of shape (rows or 1, steps, d, d)."""
        features = {key: table.build(inputs, dtype, device) for key, table in self._tables.items()}
        stacks = {}
        for key, batch in self._batches.items():
            matrices, counts = batch.build(features[key[0]]), self._counts[key]
            parts = matrices.split([*counts.values()], 1) if len(counts) > 1 else [matrices]
            stacks[key] = dict(zip(counts, parts, strict=True))
        return {group: [stacks[key][group] for key in keys] for group, keys in self._keys.items()}
