"""The matrices of a plan's fused steps, as products of factors that are built in groups."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtorch.devices import program as ir
from qtorch.devices.angles import AngleMap
from qtorch.devices.density import transfer
from qtorch.devices.density.plan import Fused, Plan

Group = tuple[str, int, bool]
"""Factors that are built together: their kind, their size, and whether all rows share them."""


class _Factor(NamedTuple):
    """The matrix features(angle) . parts, where the kind says what the features are."""

    wires: tuple[int, ...]
    parts: np.ndarray
    kind: str = "constant"
    angle: ir.Angle = ir.Angle(0.0)


def _channel(wires: tuple[int, ...], parts: np.ndarray, strength: ir.Angle) -> _Factor:
    """Return the factor (1, p, sqrt(1 - p)) . parts, of which there may be two."""
    p, terms = strength
    if not terms:
        return _Factor(wires, np.tensordot([[1, p, math.sqrt(1 - p)][: len(parts)]], parts, 1))
    if parts[2:].any():
        return _Factor(wires, parts, "root", strength)
    return _Factor(wires, parts[:2], "line", strength)  # the root's derivative is infinite at 1


def _factors(operation: ir.Operation) -> Iterator[_Factor]:
    wires = operation.wires
    if isinstance(operation, (ir.Block, ir.Phase)):
        for word, bits, angle in transfer.rotations(operation):
            parts = transfer.of_rotation(word, bits)
            if angle.terms:
                yield _Factor(wires, parts, "turn", angle)
            else:
                yield _Factor(wires, np.tensordot([transfer.turn_features(angle.offset)], parts, 1))
    elif isinstance(operation, ir.Noise):
        yield _channel(wires, operation.transfer, operation.strength)
    elif isinstance(operation, ir.Depolarizing):
        slope = np.diag(transfer.depolarizing_slopes(len(wires)))
        yield _channel(wires, np.array([np.eye(len(slope)), slope]), operation.strength)
    elif isinstance(operation, ir.Flip):
        yield _Factor(wires, transfer.of_flip(operation.control is not None)[None])
    elif isinstance(operation, ir.Collapse) and operation.bit is None:
        yield _Factor(wires, transfer.RESET[None])
    elif isinstance(operation, ir.Collapse):
        yield _Factor(wires, np.array([transfer.MEASURE]))
        for parts, angle in zip(transfer.MISREAD_MEASURE, operation.angles, strict=False):
            yield _channel(wires, parts, angle)
    else:
        assert isinstance(operation, (ir.Dense, ir.Kraus))
        yield _Factor(wires, transfer.of_kraus(constant_operators(operation))[None])


def constant_operators(operation: ir.Dense | ir.Kraus) -> np.ndarray:
    if isinstance(operation, ir.Kraus):
        return operation.matrices
    return transfer.controlled(operation.matrix, [bit for _, bit in operation.controls])[None]


class Factors:
    def __init__(self, plan: Plan, shared: frozenset[int]) -> None:
        self.products: dict[Fused, np.ndarray | list[tuple[Group, int]]] = {}
        """For each step, a constant matrix, or the group of each factor and its place there."""
        members: dict[Group, list[tuple[ir.Angle, np.ndarray]]] = defaultdict(list)
        for step in plan.fused:
            constant, varying = self._fold(step, {wire: plan.size(wire) for wire in step.wires})
            places = []
            for _, parts, kind, angle in varying:
                group = kind, len(constant), all(term[0] in shared for term in angle.terms)
                places.append((group, len(members[group])))
                members[group].append((angle, parts.reshape(len(parts), -1)))
            self.products[step] = places or constant
        self.groups = {
            group: (AngleMap([angle for angle, _ in each]), np.array([parts for _, parts in each]))
            for group, each in members.items()
        }

    def _fold(self, step: Fused, sizes: dict[int, int]) -> tuple[np.ndarray, list[_Factor]]:
        """Return the leading constants' product, and the other factors with all folded in."""
        constant = np.eye(math.prod(sizes.values()))
        varying: list[_Factor] = []
        for factor in (each for operation in step.operations for each in _factors(operation)):
            parts = transfer.embed(factor.parts, factor.wires, sizes)
            if factor.kind != "constant":
                varying.append(factor._replace(parts=parts if varying else parts @ constant))
            elif varying:
                varying[-1] = varying[-1]._replace(parts=parts[0] @ varying[-1].parts)
            else:
                constant = parts[0] @ constant
        return constant, varying
