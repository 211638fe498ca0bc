"""The forward pass and the adjoint method on a matrix of spin strings.

The backward pass starts from the costate lambda = dL/dpsi, and undoes the steps from last to first
(Jones and Gacon, arXiv:2009.02823). A gate exp(h K) has dL/dh = lambda^T K psi, and orbitals.py
gives an orbital rotation's gradient. So two states suffice, however many gates there are.

States have the shape (rows, jets, planes, determinants) of job.py. The parameter vector is 1
followed by the program's inputs, in float64, of shape (rows or 1, jets, parameters).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count, pairwise

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir
from qtorch.devices.fermion import job, launcher
from qtorch.devices.fermion.evolution import EvolutionStep
from qtorch.devices.fermion.launcher import Tiling
from qtorch.devices.fermion.orbitals import OrbitalStep, factorize
from qtorch.devices.fermion.plan import FermionPlan
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import times_sparse

Read = Callable[["FermionRun", int], None]


class FermionRun:
    """Runs a plan on inputs of shape (rows or 1, jets, size), and holds the final `state`.

    `read` is called at each Snapshot, with the run and the snapshot's number.
    """

    def __init__(
        self, plan: FermionPlan, task: Task, inputs: Sequence[np.ndarray], read: Read | None = None
    ) -> None:
        size, itemsize, inputs = (
            plan.sector.size,
            task.dtype.itemsize,
            inputs[: len(plan.offsets) - 1],
        )
        self._plan, self.tiling = plan, Tiling.of(size, task.rows, itemsize)
        self._n_snapshots = len(task.program.moments) - 1
        rows = max(map(len, inputs), default=1)
        self._parameters = parameters = np.zeros((rows, task.jets, plan.offsets[-1]))
        parameters[:, 0, 0] = 1
        for given, (first, last) in zip(inputs, pairwise(plan.offsets), strict=True):
            parameters[..., first:last] = given
        self.state = state = np.zeros((task.rows, task.jets, plan.planes, size), f"f{itemsize}")
        state[:, 0, 0, plan.start] = 1
        stacks = {each.source: each for each in plan.rotations}
        self._factors = {
            source: factorize(self._matrices(parameters[: len(inputs[source])], rotation))
            for source, rotation in stacks.items()
        }
        self._half_angles, rotations = list[np.ndarray](), iter(plan.rotations)
        shared = plan.find_shared_series([i for i, each in enumerate(inputs) if len(each) == 1])
        moments = count()
        self._starts: list[Tensor | None] = []
        for index, step in enumerate(plan.steps(self.tiling)):
            if isinstance(step, ir.Snapshot):
                if read is not None:
                    read(self, next(moments))
            elif isinstance(step, EvolutionStep):
                self._starts.append(step.forward(parameters, state, index == shared))
            elif isinstance(step, OrbitalStep):
                step.forward(*self._factors_of(next(rotations)), state)
            else:
                self._half_angles.append(values := times_sparse(step.half_angles, parameters))
                launcher.run(job.ROTATE, step.tables, self.tiling.lanes, state, state, values)

    def _matrices(self, parameters: np.ndarray, rotation: ir.OrbitalRotation) -> Tensor:
        """Return a copy of the stack that a rotation reads, (rows, jets, count, n, n)."""
        first, last = self._plan.offsets[rotation.source : rotation.source + 2]
        pairs, n = torch.from_numpy(parameters[..., first:last]), len(rotation.targets)
        return torch.complex(*pairs.unflatten(2, (-1, n, n, 2)).unbind(-1))

    def _factors_of(self, rotation: ir.OrbitalRotation) -> tuple[np.ndarray, Tensor]:
        half_angles, excess = self._factors[rotation.source]
        return half_angles[:, :, rotation.place], excess[:, :, rotation.place]

    def backward(self, costate: np.ndarray, add_costate: Read) -> list[np.ndarray]:
        """Return each input's gradient, of shape (rows, jets, size).

        This uses up the state and the costate. At each Snapshot, `add_costate` must add the
        gradient of its readouts to the costate.
        """
        plan, state, rotations = self._plan, self.state, list(self._plan.rotations)
        gradients = np.zeros((*state.shape[:2], plan.offsets[-1]))
        moments = count(self._n_snapshots - 1, -1)
        for step in reversed(plan.steps(self.tiling)):
            if isinstance(step, ir.Snapshot):
                add_costate(self, next(moments))
            elif isinstance(step, EvolutionStep):
                gradients += step.backward(self._parameters, state, costate, self._starts.pop())
            elif isinstance(step, OrbitalStep):
                rotation = rotations.pop()
                matrix = self._matrices(self._parameters, rotation)[:, :, rotation.place]
                by_matrix = step.backward(matrix, *self._factors_of(rotation), state, costate)
                pairs = torch.view_as_real(by_matrix).flatten(2).numpy()
                first = plan.offsets[rotation.source] + rotation.place * pairs.shape[2]
                gradients[..., first : first + pairs.shape[2]] += pairs
            else:
                arguments = self.tiling.lanes, state, costate, self._half_angles.pop()
                slopes = launcher.run(job.UNROTATE, step.tables, *arguments)
                gradients += times_sparse(step.transposed, slopes)
        return [gradients[..., first:last] for first, last in pairwise(plan.offsets)]
