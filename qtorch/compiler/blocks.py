"""Fuses neighbouring gates into one matrix on up to four wires, where that saves arithmetic."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.paulis import PAULIS, matrix_of, phase_of
from qtorch.devices.embedding import diagonals, embedding, word_masks

MATRIX_COSTS = {1: 12, 2: 17, 3: 38, 4: 70}
"""By the number of wires, in vector instructions per amplitude, with a share for the memory."""
BLOCK_COST, PHASE_COST = 9, 1.5

CONSTANT_GAIN, VARYING_GAIN = 1.1, 1.5
"""How much dearer its gates must be than a block. One that varies has a gradient to gather too."""

FEWEST_WIRES = 10
"""On fewer, only a circuit that has matrices already is worth the time to look."""

WORTH_BUILDING = 1 << 24
"""The cost, summed over a state's amplitudes, of building matrices in torch at each call."""

SMALL_EVOLUTION = 4
"""On more wires a series is cheaper than the matrix, unless it has half of all words."""

WIDEST_CONSTANT_EVOLUTION = 8

_VARYING = ir.InputMatrix, ir.Product
_MATRICES = {ir.Dense, *_VARYING}

_cost_of = attrgetter("cost")


class _Group(NamedTuple):
    wires: frozenset[int]
    operations: list[ir.Operation]
    cost: float
    """Infinite for what joins no other."""
    varies: bool
    saving: float = 0


def _is_constant(operation: ir.Operation) -> bool:
    if type(operation) is ir.Block:  # the commonest, and quick to tell by its first turn
        return not (operation.turns[0].angle.terms or any(t.angle.terms for t in operation.turns))
    if isinstance(operation, _VARYING):
        return False
    return type(operation) is ir.Flip or not any(angle.terms for angle in ir.angles_of(operation))


def _alone(operation: ir.Operation, may_vary: bool) -> _Group:
    wires, varies, cost = frozenset(operation.wires), not _is_constant(operation), math.inf
    if len(wires) not in MATRIX_COSTS or (varies and not may_vary):
        pass
    elif type(operation) is ir.Block:
        cost = BLOCK_COST / 2 ** len(operation.controls)
    elif type(operation) is ir.Flip or type(operation) is ir.Phase:
        cost = PHASE_COST if type(operation) is ir.Phase else 0
    elif isinstance(operation, ir.Dense | ir.InputMatrix | ir.Product):
        cost = MATRIX_COSTS[len(operation.targets)] / 2 ** len(operation.controls)
    return _Group(wires, [operation], cost, varies)


def _gather(groups: Iterable[_Group], width: int) -> list[list[_Group]]:
    """Put each group with the last one on its wires, and with others that nothing has followed."""
    runs: list[list[_Group]] = []
    spans: list[frozenset[int] | None] = []
    """A run's wires, or None if it takes no more."""
    latest = defaultdict[int, int](lambda: -1)
    for group in groups:
        own, joins = group.wires, group.cost < math.inf
        before = sorted(set(map(latest.__getitem__, own)), reverse=True)
        span = spans[before[0]] if before and before[0] >= 0 else None
        if joins and span is not None and len(span := span | own) <= width:
            position = before.pop(0)
        else:
            position, span = len(runs), own
            runs.append([])
            spans.append(None)
        if joins and len(span) <= width:
            for other in before:
                wires = spans[other] if other >= 0 else None
                if wires and len(span | wires) <= width and all(latest[w] == other for w in wires):
                    span |= wires
                    moved, runs[other] = runs[other], []
                    if len(moved) > len(runs[position]):  # they commute, and this takes linear time
                        moved, runs[position] = runs[position], moved
                    runs[position] += moved
                    latest.update(dict.fromkeys(wires, position))
            spans[position] = span
        runs[position].append(group)
        for wire in own:
            latest[wire] = position
    return runs


def _merge(run: list[_Group]) -> list[_Group]:
    if len(run) < 2 or (apart := sum(map(_cost_of, run))) < MATRIX_COSTS[1]:
        return run
    wires, varies = frozenset().union(*[g.wires for g in run]), any(g.varies for g in run)
    cost = MATRIX_COSTS[len(wires)]
    if apart < cost * (VARYING_GAIN if varies else CONSTANT_GAIN):
        return run
    saving = apart - cost + sum(group.saving for group in run)
    return [_Group(wires, [each for g in run for each in g.operations], cost, varies, saving)]


def _groups(operations: Sequence[ir.Operation], may_vary: bool) -> list[_Group]:
    """Narrow blocks come first, so that they remain where a wider one does not pay."""
    result = []
    # Nothing crosses a Postselection, whose scaling undoes what earlier matrices do to the norm.
    for _, stretch in groupby(operations, lambda each: isinstance(each, ir.Postselection)):
        groups = [_alone(operation, may_vary) for operation in stretch]
        for width in MATRIX_COSTS:
            groups = [merged for run in _gather(groups, width) for merged in _merge(run)]
        result += groups
    return result


def _factors(operation: ir.Operation) -> list[ir.Factor]:
    if rotations := ir.rotations_of(operation):
        return [ir.Evolution((*dict(word),), (word,), (t,), on) for word, t, on in rotations]
    if isinstance(operation, ir.Flip):
        controls = () if operation.control is None else ((operation.control, 1),)
        return [ir.Dense(operation.targets, PAULIS[1], controls)]
    if isinstance(operation, ir.Product):
        return [f._replace(controls=operation.controls + f.controls) for f in operation.factors]
    assert isinstance(operation, ir.Factor)
    return [operation]


def constant_matrix(factor: ir.Factor) -> np.ndarray:
    """Return a constant factor's matrix on its targets."""
    if isinstance(factor, ir.Dense):
        return factor.matrix
    assert isinstance(factor, ir.Evolution)
    if len(factor.words) == 1:
        pauli = matrix_of("".join(dict(factor.words[0]).get(w, "I") for w in factor.targets))
        half = factor.angles[0].offset / 2
        return math.cos(half) * np.eye(len(pauli)) - 1j * math.sin(half) * pauli
    size = 1 << len(factor.targets)
    weights, (walsh, entries) = np.zeros((size, size), complex), diagonals(size)
    for (flips, signs), angle in zip(word_masks(factor), factor.angles, strict=True):
        weights[flips, signs] += phase_of(flips, signs).conjugate() * angle.offset / 2
    values, vectors = np.linalg.eigh((weights @ walsh).ravel()[entries].reshape(size, size))
    return vectors * np.exp(-1j * values) @ vectors.conj().T


def _block(group: _Group) -> ir.Operation:
    if len(group.operations) == 1:
        return group.operations[0]
    wires, factors = tuple(sorted(group.wires)), list[ir.Factor]()
    for factor in (factor for each in group.operations for factor in _factors(each)):
        if _is_constant(factor):
            matrix = np.append(constant_matrix(factor), [0, 1])[embedding(factor, wires)]
            if factors and isinstance(factors[-1], ir.Dense):
                matrix = matrix @ constant_matrix(factors.pop())
            factor = ir.Dense(wires, matrix)
        factors.append(factor)
    return ir.Product(wires, tuple(factors)) if group.varies else factors[0]


def fuse_matrices(program: ir.Program) -> tuple[ir.Operation, ...]:
    n_wires, operations = program.n_wires, program.operations
    if n_wires < FEWEST_WIRES and ir.Dense not in program.kinds:
        return operations
    size, groups = 2 ** min(n_wires, 64), None
    dearest = max(MATRIX_COSTS.values()) if program.kinds & _MATRICES else BLOCK_COST
    if dearest * len(operations) * size >= WORTH_BUILDING:
        groups = _groups(operations, may_vary=True)
        savings = [group.saving for group in groups if group.varies]
    if groups is None or (savings and sum(savings) * size < WORTH_BUILDING):
        if not any(type(each) is not ir.Flip and _is_constant(each) for each in operations):
            return operations
        groups = _groups(operations, may_vary=False)
    if len(groups) == len(operations):
        return operations  # in their own order
    return tuple(map(_block, groups))


def _is_wide(evolution: ir.Evolution) -> bool:
    return bool(4 ** len(evolution.targets) > max(4**SMALL_EVOLUTION, 2 * len({*evolution.words})))


def exponentiate(operations: Iterable[ir.Operation], has_series: bool) -> Iterator[ir.Operation]:
    """Turn Evolutions into matrices, but for the wide ones if the simulator `has_series`."""
    for each in operations:
        if isinstance(each, ir.Conditional):
            yield each._replace(operations=tuple(exponentiate(each.operations, has_series)))
        elif not isinstance(each, ir.Evolution) or (has_series and _is_wide(each)):
            yield each
        elif len(each.targets) <= WIDEST_CONSTANT_EVOLUTION and _is_constant(each):
            yield ir.Dense(each.targets, constant_matrix(each), each.controls)
        else:
            yield ir.Product(each.targets, (each._replace(controls=()),), each.controls)
