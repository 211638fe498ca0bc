"""Lets circuits that differ only in their constant angles share one plan.

The constants become the entries of a hidden Parameter, whose value each circuit supplies. Multiples
of pi / 2 stay in the plan, since it may rely on their gates being Clifford gates.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.blueprint import Affine, Blueprint
from qtorch.devices.ir.gates import GATES
from qtorch.devices.simulator import CPU
from qtorch.devices.tensors import constant
from qtorch.qnode.evaluator import Bound, Evaluator
from qtorch.qnode.explanation import Explanation
from qtorch.qnode.inputs import CONSTANTS

_ROTATIONS = frozenset({*GATES, "pauli_rot", "fermionic_excitation"})
_LARGEST = 64.0
"""A larger angle would lose digits as an entry of a float32 input."""

_keys = (f"constants {number}" for number in itertools.count())


def extract(blueprint: Blueprint) -> tuple[Blueprint, list[float]]:
    """Return the blueprint with a hidden first Parameter for its constants, and their values.

    Constants of equal size share an entry, so that their rotations can still merge or cancel.
    """
    entries: dict[float, int] = {}

    def extracted(angle: Affine) -> Affine:
        offset, terms = angle
        if abs(offset) > _LARGEST or abs(math.remainder(offset, math.pi / 2)) < 1e-12:
            return angle
        entry = entries.setdefault(abs(offset), len(entries))
        return 0.0, (*terms, (CONSTANTS, entry, math.copysign(1.0, offset)))

    instructions = list(blueprint.instructions)
    for place, each in enumerate(instructions):
        for offset, _ in each.angles:
            if offset and each.name in _ROTATIONS:
                instructions[place] = each._replace(angles=tuple(map(extracted, each.angles)))
                break
    if not entries:
        return blueprint, []
    parameters = (CONSTANTS, (len(entries),)), *blueprint.parameters
    return blueprint._replace(parameters=parameters, instructions=tuple(instructions)), [*entries]


class WithConstants(Evaluator):
    """An Evaluator that supplies the hidden Parameter of a shared one."""

    def __init__(self, shared: Evaluator, constants: Sequence[float] | np.ndarray) -> None:
        vars(self).update(vars(shared))
        self._shared, self._constants, self.key = shared, np.asarray(constants), next(_keys)
        self.names, self.slots = shared.names[1:], shared.slots[1:]
        self.shapes = {name: shared.shapes[name] for name in self.names}

    def _all(self, values: Sequence[Any]) -> list[Any]:
        return [constant(self._constants, torch.float64, CPU), *values]

    def bind(self, tensors: Sequence[Tensor], weak: Sequence[int], thorough: bool = False) -> Bound:
        return self._shared.bind(self._all(tensors), [place + 1 for place in weak], thorough)

    def evaluate(self, values: Sequence[Any], weak: tuple[int, ...] = ()) -> Sequence[Any]:
        return self._shared.evaluate(self._all(values), tuple([place + 1 for place in weak]))

    def explain(self, values: Sequence[Any]) -> Explanation:
        return self._shared.explain(self._all(values))

    def for_replica(self) -> Evaluator:
        replica = self._shared.for_replica()
        return self if replica is self._shared else WithConstants(replica, self._constants)
