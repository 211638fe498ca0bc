"""Constant lifting: lets circuits that differ only in their constant angles share one plan.

A plan is a compiled circuit with its choice of simulator, and an Evaluator holds it.

The constants become the entries of a hidden Parameter, of shape (distinct magnitudes,), whose value
each circuit supplies. An angle c + terms, where c is the constant and the terms depend on tensors,
thus becomes sign(c) * hidden[entry] + terms, with hidden[entry] = |c|. Multiples of pi / 2 stay in
the plan, which may rely on their gates being Clifford gates, and so do constants that are large or
often used (see _LARGEST). `cache.py` decides when a circuit's constants are lifted.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.spec import Affine, CircuitSpec
from qtorch.compiler.translate import PLAIN_GATES
from qtorch.devices import ir
from qtorch.devices.simulator import CPU
from qtorch.devices.tensors import constant
from qtorch.qnode.evaluator import BoundCall, Evaluator
from qtorch.qnode.explanation import Explanation
from qtorch.qnode.inputs import CONSTANTS

_LARGEST = 4 * math.pi
"""A constant is lifted only if magnitude * uses is at most this. The hidden Parameter may be
rounded to float32, and that error adds up over the uses."""

_ALWAYS_SHARED_WIRES, _MOST_WIRES = 9, 20


def may_be_shared(evaluator: Evaluator) -> bool:
    """Return whether a circuit's own plans gained nothing from knowing its constants.

    From 10 wires on, known angles can let gates fuse into matrices, keep a state sparse, or make
    light cones identical, so that they run as one batch.
    """
    n_wires = evaluator.program.n_wires
    chosen = [bound.candidates[0] for bound in evaluator._bound.values()]
    if any(each.simulator.capabilities.conserves_particles for each in chosen):
        return False  # known angles can cancel each other's changes of the number of particles
    if n_wires <= _ALWAYS_SHARED_WIRES:
        return ir.ConstantMatrix not in evaluator.program.kinds
    return bool(chosen) and all(
        n_wires <= _MOST_WIRES
        and each.simulator.capabilities.fuses_matrices
        and each.factorization is None
        and each.task is not None
        and ir.ConstantMatrix not in each.task.program.kinds
        for each in chosen
    )


def extract(spec: CircuitSpec) -> tuple[CircuitSpec, list[float]]:
    """Return the circuit with a hidden first Parameter for its constants, and their values.

    Constants of equal magnitude share an entry, so that their rotations can still merge or cancel.
    """
    entries: dict[float, int] = {}
    instructions, uses, places = list(spec.instructions), Counter[float](), set()
    for place, each in enumerate(instructions):
        for offset, _ in each.angles:
            if offset and each.name in PLAIN_GATES:
                uses[abs(offset)] += 1
                places.add(place)
    for size, count in uses.items():
        if size * count <= _LARGEST and abs(math.remainder(size, math.pi / 2)) > 1e-12:
            entries[size] = len(entries)
    if not entries:
        return spec, []

    def extracted(angle: Affine) -> Affine:
        offset, terms = angle
        if (entry := entries.get(abs(offset))) is None:
            return angle
        return 0.0, (*terms, (CONSTANTS, entry, math.copysign(1.0, offset)))

    for place in places:
        angles = tuple(map(extracted, instructions[place].angles))
        instructions[place] = instructions[place]._replace(angles=angles)
    parameters = (CONSTANTS, (len(entries),)), *spec.parameters
    return spec._replace(parameters=parameters, instructions=tuple(instructions)), [*entries]


class WithConstants(Evaluator):
    """Wraps a shared Evaluator, and supplies one circuit's value of the hidden Parameter."""

    def __init__(self, shared: Evaluator, constants: Sequence[float] | np.ndarray) -> None:
        vars(self).update(vars(shared))
        self._shared, self._constants = shared, np.asarray(constants)
        self.key = f"{shared.key} {self._constants.tobytes().hex()}"
        self.names, self.argument_specs = shared.names[1:], shared.argument_specs[1:]
        self.shapes = {name: shared.shapes[name] for name in self.names}

    def _all(self, values: Sequence[Any]) -> list[Any]:
        return [constant(self._constants, torch.float64, CPU), *values]

    def bind(
        self, tensors: Sequence[Tensor], weak: Sequence[int], thorough: bool = False
    ) -> BoundCall:
        return self._shared.bind(self._all(tensors), [place + 1 for place in weak], thorough)

    def evaluate(self, values: Sequence[Any], weak: tuple[int, ...] = ()) -> Sequence[Any]:
        return self._shared.evaluate(self._all(values), tuple([place + 1 for place in weak]))

    def explain(self, values: Sequence[Any], method: str = "") -> Explanation:
        return self._shared.explain(self._all(values), method)

    def for_replica(self) -> Evaluator:
        replica = self._shared.for_replica()
        return self if replica is self._shared else WithConstants(replica, self._constants)
