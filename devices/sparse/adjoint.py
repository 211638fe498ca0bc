"""The forward pass and the adjoint method on a sparse statevector.

The state x is real, with one slot per reachable real or imaginary part (support.py). Those slots
are the support. A step is a run of rotations exp(t K / 2), which the compiled kernel applies, or a
small dense matrix on sets of slots, which torch applies. Here t is an angle, and K takes each
listed pair of slots (u, v) to (v, -u), so these are Givens rotations. For the loss L, the backward
pass starts from the costate lambda = dL/dx, and undoes the steps from last to first (Jones and
Gacon, arXiv:2009.02823):

    rotation: dL/dt = lambda^T K x / 2; then x and lambda are rotated back
    matrix M: x <- M^-1 x; dL/dM = lambda x^T; lambda <- M^T lambda

A matrix M is real, of shape (d, d), and its step has a table (sets, d) of the slots that it mixes.
dL/dM is summed over the sets. A run of rotations has a table (pairs, 2) of slots, and each angle is
a weighted sum of the parameters. A matrix is undone by its inverse rather than its transpose, since
one that is given at run time (an InputMatrix) is no longer unitary once its entries are perturbed.

The state and the costate have the shape (rows, jets, slots), and the parameter vector, which is 1
followed by the program's run-time inputs other than a start state, (rows, jets, parameters). A row
is one sample of the batch, and a jet is a hyper-dual number whose 2**k components hold a value and
all its mixed derivatives along k directions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, count, pairwise

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir
from qtorch.devices.algebra.jets import jet_inverse, jet_product
from qtorch.devices.hardware import matmul
from qtorch.devices.simulator import Task
from qtorch.devices.sparse import job, launcher
from qtorch.devices.sparse.sums import PauliSumMatrices
from qtorch.devices.sparse.support import GivensRotations, SlotMatrix, SlotSnapshot, Support
from qtorch.devices.tensors import as_real


class SparsePlan:
    """A program's support, with its rotations' kernel jobs and its Pauli sums' matrices.

    Those matrices are made here, unless they are given.
    """

    def __init__(
        self, program: ir.Program, support: Support, sums: Sequence[PauliSumMatrices] = ()
    ) -> None:
        self.support, self.size = support, len(support.labels)
        sizes = [0 if i == program.start else size for i, size in enumerate(program.input_sizes)]
        self.offsets = [*accumulate(sizes, initial=1)]
        """Where each input begins in the parameter vector. A start state takes no room there."""
        self._tables: list[np.ndarray] = []
        """Keeps alive the arrays whose addresses the jobs hold."""
        self.steps = [
            self._as_job(s) if isinstance(s, GivensRotations) else s for s in support.steps
        ]
        self.run_visits = max(
            (
                len(s.pairs) + 16 * len(s.angles)
                for s in support.steps
                if isinstance(s, GivensRotations)
            ),
            default=0,
        )
        """The work of the longest run of rotations, where an angle counts as 16 pairs."""
        self.n_pairs = sum(
            len(step.pairs) for step in support.steps if isinstance(step, GivensRotations)
        )
        self.matrices = [step for step in support.steps if isinstance(step, SlotMatrix)]
        self.labels = [s.labels for s in support.steps if isinstance(s, SlotSnapshot)]
        self.labels.append(support.labels)
        """The labels at each of the program's `moments`."""
        self.sums = dict(enumerate(sums))
        """The matrices of each Expectations, by its index among the readouts."""
        known: dict[tuple[int, int], PauliSumMatrices] = {}
        for labels, indices in zip(self.labels, program.moments, strict=True) if not sums else ():
            for index in indices:
                if isinstance(readout := program.readouts[index], ir.Expectations):
                    if (key := (id(labels), id(readout))) not in known:
                        known[key] = PauliSumMatrices(readout.sums, labels, program.n_wires)
                    self.sums[index] = known[key]

    def _as_job(self, rotations: GivensRotations) -> job.SparseKernelJob:
        """Return the job of a run of rotations, with its angles as a CSR map of the parameters."""
        terms = [
            [(0, offset), *[(self.offsets[source] + entry, w) for source, entry, w in angle_terms]]
            for offset, angle_terms in rotations.angles
        ]
        places, weights = zip(*[term for each in terms for term in each], strict=True)
        tables = {
            "pair_indptr": rotations.indptr,
            "pairs": rotations.pairs,
            "angle_weights": np.array(weights, float),
            "angle_indptr": np.cumsum([0, *map(len, terms)]),
            "angle_indices": np.array(places, np.int64),
        }
        self._tables += tables.values()
        addresses = {name: table.ctypes.data for name, table in tables.items()}
        return job.SparseKernelJob(
            0,
            job.FORWARD,
            0,
            self.size,
            n_rotations=len(terms),
            n_parameters=self.offsets[-1],
            **addresses,
        )


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Multiply `vectors`, of shape (rows, jets, sets, d), by a matrix along their last axis.

    Each set has d slots. The matrix is a constant (d, d), or jets of shape (rows, jets, d, d).
    """
    if matrix.ndim == 2:
        return matmul(vectors, matrix.mT.to(vectors.dtype))
    return jet_product(matmul, vectors, matrix.mT.to(vectors.dtype))


class SparseEvolution:
    """Runs a plan on inputs of shape (rows or 1, jets, size), and holds the final `state`.

    `size` counts an input's real numbers, and complex ones are (real, imaginary) pairs. `read` is
    called with the number of each snapshot, and the state there in the order of its labels.
    """

    def __init__(
        self,
        plan: SparsePlan,
        task: Task,
        inputs: Sequence[np.ndarray],
        read: Callable[[int, Tensor], None] | None = None,
    ) -> None:
        self._plan, self._task, start = plan, task, task.program.start
        self._parameters = parameters = np.zeros((task.rows, task.jets, plan.offsets[-1]))
        parameters[:, 0, 0] = 1
        state = np.zeros((task.rows, task.jets, plan.size), f"f{task.dtype.itemsize}")
        if start is None:
            state[:, 0, plan.support.initial_slots[0]] = 1
        for index, given in enumerate(inputs):
            if index == start:
                state[..., plan.support.initial_slots] = given
            else:
                parameters[..., plan.offsets[index] : plan.offsets[index + 1]] = given
        self.state = torch.from_numpy(state)
        self._threads = launcher.count_threads(task.rows * task.jets * plan.n_pairs)
        moments = count()
        for step in plan.steps:
            if isinstance(step, SlotSnapshot):
                if read is not None:
                    read(next(moments), self.state[..., torch.from_numpy(step.slots)])
            elif isinstance(step, SlotMatrix):
                slots = torch.from_numpy(step.slots)
                self.state[..., slots] = _times(self._matrix(step), self.state[..., slots])
            else:
                self._givens(step)

    def _givens(self, step: job.SparseKernelJob, **fields: int) -> None:
        """Launch a run of rotations on the state. `fields` override those of the job."""
        task, state, parameters = self._task, self.state.data_ptr(), self._parameters.ctypes.data
        step = step._replace(
            items=task.rows, jets=task.jets, state=state, parameters=parameters, **fields
        )
        launcher.run(step, task.dtype, self._threads, task.jets**2 * self._plan.run_visits)

    def _entries(self, parameters: np.ndarray, gate: ir.InputMatrix) -> Tensor:
        """Return a view of a gate's matrix in `parameters`: (rows, jets, out, in, real or imag)."""
        size = 1 << len(gate.targets)
        first = self._plan.offsets[gate.source] + 2 * size**2 * gate.place
        pairs = torch.from_numpy(parameters[..., first : first + 2 * size**2])
        return pairs.unflatten(2, (size, size, 2))

    def _matrix(self, step: SlotMatrix) -> Tensor:
        if isinstance(step.matrix, np.ndarray):
            return torch.from_numpy(step.matrix)
        return as_real(self._entries(self._parameters, step.matrix))

    def _undo_matrix(self, step: SlotMatrix, costate: Tensor, gradients: np.ndarray) -> None:
        slots, matrix = torch.from_numpy(step.slots), self._matrix(step)
        inverse = torch.linalg.inv_ex(matrix).inverse if matrix.ndim == 2 else jet_inverse(matrix)
        before, after = _times(inverse, self.state[..., slots]), costate[..., slots]
        self.state[..., slots], costate[..., slots] = before, _times(matrix.mT, after)
        if isinstance(step.matrix, ir.InputMatrix):
            # The gate A + i B acts as M = [[A, -B], [B, A]]. So dL/dM = [[a, b], [c, d]] gives
            # dL/dA = a + d and dL/dB = c - b.
            top, bottom = jet_product(matmul, after.mT, before).chunk(2, -2)
            (a, b), (c, d) = top.chunk(2, -1), bottom.chunk(2, -1)
            self._entries(gradients, step.matrix).add_(torch.stack([a + d, c - b], -1))

    def backward(
        self, costate: Tensor, costate_at: Callable[[int, Tensor], Tensor]
    ) -> list[np.ndarray]:
        """Return each input's gradient, of shape (rows, jets, size).

        This uses up the state and the costate. `costate_at` returns what a snapshot adds to the
        costate, given its number and the state there.
        """
        plan, gradients = self._plan, np.zeros_like(self._parameters)
        moments = count(len(plan.labels) - 2, -1)
        for step in reversed(plan.steps):
            if isinstance(step, SlotSnapshot):
                slots = torch.from_numpy(step.slots)
                costate.index_add_(2, slots, costate_at(next(moments), self.state[..., slots]))
            elif isinstance(step, SlotMatrix):
                self._undo_matrix(step, costate, gradients)
            else:
                self._givens(
                    step,
                    kind=job.BACKWARD,
                    costate=costate.data_ptr(),
                    gradients=gradients.ctypes.data,
                )
        by_input = [gradients[..., first:last] for first, last in pairwise(plan.offsets)]
        if (start := self._task.program.start) is not None:
            by_input[start] = costate.numpy()[..., plan.support.initial_slots]
        return by_input
