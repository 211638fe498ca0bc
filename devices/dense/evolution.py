"""Runs an Evolution on a statevector simulator's kernels, as a Chebyshev series (../chebyshev.py).

The evolution is exp(-i A), for the sum A = sum(angle[j] P[j]) / 2 of Pauli strings P[j]. If its
angles are a time times weights, and only the time differs between the rows, they share one series.

An evolution may have controls, which are (wire, bit) pairs. The whole state is then evolved, and
the amplitudes in which some control wire does not hold its bit are put back as they were.

States are real tensors of shape (rows, jets, 2 * 2**n_wires), with real and imaginary parts
interleaved. A row is one sample of the batch, and the axis jets holds the components of a
hyper-dual number. The angles are affine functions of the program's inputs, which hold
(rows or 1, jets, reals of that input) numbers, as do their gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.devices import chebyshev, ir, states
from qtorch.devices.algebra.paulis import PauliSum
from qtorch.devices.angles import AngleMap
from qtorch.devices.caches import cached
from qtorch.devices.simulator import ADJOINT, AdjointSimulator, Cost, Task
from qtorch.devices.tensors import as_gradient, as_rows, find_shared


@cached(32 << 20, 32)
def sums_program(sums: tuple[PauliSum, ...], n_wires: int) -> ir.Program:
    """Return a program without gates that computes <psi|H[j]|psi> for its start state psi.

    The H[j] are the Pauli sums `sums`. With cotangents w[j] for those outputs, the gradient with
    respect to psi is 2 sum(w[j] H[j]) psi. So the adjoint kernel, which computes the gradient,
    applies Pauli sums to a state. The outputs and w have the shape (rows, jets, len(sums)).
    """
    return ir.Program(n_wires, (2 << n_wires,), (), (ir.Expectations(sums),), start=0)


class _EvolutionPlan(NamedTuple):
    evolution: ir.Evolution
    angles: AngleMap
    time: AngleMap
    weights: AngleMap
    """With `time`, the evolution's `scaling`. Both are empty if it has none."""
    paulis: ir.Program
    """The `sums_program` of the strings P[j], whose adjoint kernel applies A."""
    overlaps: ir.Program
    """Gives 2 Re <a|P[j]|b> for two states, as the mean of kron(X, P[j]) in |0>|a> + |1>|b>.

    That state is not normalised. It is a and b concatenated, of shape (rows, jets, 4 * 2**n_wires).
    """

    def shares_series(self, task: Task, shared: frozenset[int]) -> bool:
        is_shared = self.weights.sources <= shared and task.program.start in shared
        return bool(self.evolution.scaling) and task.rows > 1 and is_shared


def _plan(program: ir.Program) -> _EvolutionPlan:
    def plan() -> _EvolutionPlan:
        (evolution,), n_wires = program.operations, program.n_wires
        assert isinstance(evolution, ir.Evolution)
        overlaps = [((0, "X"), *[(wire + 1, p) for wire, p in word]) for word in evolution.words]
        return _EvolutionPlan(
            evolution,
            AngleMap(evolution.angles),
            AngleMap(evolution.scaling[:1]),
            AngleMap(evolution.scaling[1:]),
            sums_program(tuple(((1.0, word),) for word in evolution.words), n_wires),
            sums_program(tuple(((1.0, word),) for word in overlaps), n_wires + 1),
        )

    return program.derive(_plan, plan)


def estimate(simulator: AdjointSimulator, task: Task, gradient: str | None) -> Cost:
    plan, batch = _plan(task.program), 0
    if plan.shares_series(task, task.shared):
        task, batch = task._replace(rows=1), 5 * task.rows
    program = plan.overlaps if gradient else plan.paulis
    step = simulator.estimate(task._replace(program=program), ADJOINT)
    copies = (12 if gradient else 7) * task.rows + batch
    seconds = chebyshev.USUAL_TERMS * (step.seconds + 1e-11 * batch * task.state_bytes)
    return Cost(seconds, step.bytes + copies * task.state_bytes)


class _PauliSum:
    """The strings P[j] as a chebyshev.Hamiltonian, on `rows` states."""

    def __init__(self, simulator: AdjointSimulator, task: Task, rows: int) -> None:
        self._simulator, plan = simulator, _plan(task.program)
        self._pauli_task = task.resized(rows, task.jets, plan.paulis)
        self._overlap_task = task.resized(rows, task.jets, plan.overlaps)

    def norms(self, weights: Tensor) -> Tensor:
        return weights.abs().sum(-1)

    def twice(self, weights: Tensor, state: Tensor) -> Tensor:
        return self._simulator.backward(self._pauli_task, [state], [weights])[0]

    def overlaps(self, bra: Tensor, ket: Tensor) -> Tensor:
        return self._simulator.forward(self._overlap_task, [torch.cat([bra, ket], -1)])[0][0]

    def times_i(self, state: Tensor) -> Tensor:
        return torch.stack([-state[..., 1::2], state[..., 0::2]], -1).flatten(-2)


class DenseEvolution:
    """The forward and adjoint kernels of a program whose only operation is an Evolution.

    The program takes a start state as an input, and its one readout is the amplitudes.
    """

    def __init__(self, simulator: AdjointSimulator, task: Task, inputs: Sequence[Tensor]) -> None:
        program, plan = task.program, _plan(task.program)
        self._task, self._plan, self._inputs = task, plan, inputs
        given = as_rows(task, [tensor.detach() for tensor in inputs], program.input_sizes)
        assert program.start is not None
        start, self._source = given[program.start], program.start
        self._start = start.expand(task.rows, -1, -1)

        def values(angles: AngleMap) -> Tensor:
            return angles.apply(given, task.jets, task.dtype, task.device)

        self._series: chebyshev.ChebyshevPropagator
        if plan.shares_series(task, find_shared(task, inputs)):
            self._angles, times = plan.weights, values(plan.time)[..., 0].expand(task.rows, -1)
            paulis = _PauliSum(simulator, task, 1)
            self._series = chebyshev.SharedSeries(paulis, start, values(plan.weights) / 2, times)
        else:
            self._angles, paulis = plan.angles, _PauliSum(simulator, task, task.rows)
            halves = values(plan.angles) / 2
            self._series = chebyshev.ChebyshevPropagator(paulis, self._start, halves)

    def _where_controlled(self, changed: Tensor, unchanged: Tensor) -> Tensor:
        return states.where_controlled(self._plan.evolution.controls, changed, unchanged)

    def forward(self) -> list[Tensor]:
        """Return the evolved state, reshaped to the task's output shape, `task.shapes[0]`."""
        result = self._where_controlled(self._series.forward(), self._start)
        return [result.reshape(self._task.shapes[0]).detach()]

    def backward(self, cotangent: Tensor) -> list[Tensor]:
        """Return each input's gradient, in its shape, given that of the evolved state."""
        task, program = self._task, self._task.program
        whole = as_rows(task, [cotangent.detach()], program.output_sizes)[0].expand_as(self._start)
        seed = self._where_controlled(whole, whole.new_zeros(()).expand_as(whole))
        by_start, by_weight, by_time = self._series.backward(seed, bool(self._angles.sources))
        sizes = [0 if i == self._source else size for i, size in enumerate(program.input_sizes)]
        gradients = self._angles.transpose(by_weight / 2, sizes)
        if by_time is not None:
            further = self._plan.time.transpose(by_time[..., None], sizes)
            for total, part in zip(further, gradients, strict=True):
                total[:1] += part
            gradients = further
            if self._plan.evolution.controls:
                whole = whole.sum(0, keepdim=True)
        gradients[self._source] = self._where_controlled(by_start, whole)
        return [as_gradient(*pair) for pair in zip(gradients, self._inputs, strict=True)]
