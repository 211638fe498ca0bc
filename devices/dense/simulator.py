"""The base class of statevector simulators that differentiate by the adjoint method.

A subclass supplies two kernels for a program of plain gates. The forward kernel computes the state
psi = U[m] ... U[1] start for a circuit of m gates, and three kinds of readout, or output:
expectations of Pauli sums, probabilities and amplitudes. The adjoint kernel returns their
vector-Jacobian product with given cotangents, by uncomputing psi alongside a costate, the gradient
with respect to psi (Jones and Gacon, arXiv:2009.02823). For the loss L, the costate starts as
lambda = dL/dRe(psi) + i dL/dIm(psi). Then, from the last gate U = exp(-i t P / 2) to the first,

    dL/dt = Im <lambda|P|psi> / 2,    psi <- U^H psi,    lambda <- U^H lambda,

where P is a Pauli string and ^H the conjugate transpose. This module builds the other features on
those two kernels:

- Reduced density matrices, and the moments <psi|O**k|psi> of an observable O for k = 1 and 2, are
  computed from the amplitudes, in torch. A Pauli sum H in O is applied by the adjoint kernel, since
  H psi is half the gradient of <psi|H|psi>.
- Postselections, time evolutions and snapshots split a program into stages (stages.py).
- Gates that all rows of a large batch share are multiplied out first (precomputation.py).
- Shots and mid-circuit measurements are sampled by shot branching (branches.py).
- Shifted circuits compute the state before the shifted gate once (prefixes.py), and the final
  state at a shift down from that at the shift up (mirrors.py).

Inputs hold (rows or 1, jets, size) reals in that order, whatever their shape, and outputs
(rows, jets, size). A row is one sample of the batch, and jets counts the components of a hyper-dual
number, of which the first is the value and the others carry derivatives. Expectations have one real
<psi|H|psi> for each Pauli sum H, and probabilities one for each outcome of the wires read: the sum
of |psi|**2 over the other wires. A state has size = 2 * 2**n_wires, with real and imaginary parts
interleaved and wire 0 as the most significant bit.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, moments, products, shots, states
from qtorch.devices.algebra.paulis import PauliSum
from qtorch.devices.dense import evolution, mirrors, precomputation, prefixes, stages
from qtorch.devices.dense.branches import ShotBranchingTree
from qtorch.devices.dense.precomputation import PrecomputedRun
from qtorch.devices.dense.schedule import MOST_WIRES
from qtorch.devices.dense.sharing import Steps
from qtorch.devices.overlaps import gram_seconds, pure_fidelities
from qtorch.devices.simulator import (
    ADJOINT,
    BACKPROP,
    SHIFT,
    AdjointSimulator,
    BatchPart,
    Capabilities,
    Cost,
    KernelCall,
    OutcomeCounts,
    OutcomeProbabilities,
    Task,
)
from qtorch.devices.tensors import (
    as_rows,
    find_shared,
    real_product,
    reduced_density,
    to_complex,
    to_pairs,
)

GATES = frozenset(get_args(ir.Gate))
OPERATIONS = GATES | {ir.FusedMatrix, ir.Evolution, ir.Postselection, ir.Snapshot}
KERNEL_READOUTS = stages.KERNEL_READOUTS
CAPABILITIES = Capabilities(
    {ADJOINT: OPERATIONS, SHIFT: OPERATIONS},
    frozenset(get_args(ir.Readout)),
    devices=None,
    operation_seconds=0,
    ops_with_shots=frozenset({ir.MeasureOrReset, ir.Conditional}),
    adjoint_ops=GATES | KERNEL_READOUTS,
    fuses_matrices=True,
    has_shots=True,
)
"""What every statevector simulator can do."""

_TO_Z_BASIS = {
    "X": ir.AxisRotation("Y", ir.Angle(-math.pi / 2)),
    "Y": ir.AxisRotation("X", ir.Angle(math.pi / 2)),
}


def rotations_to_z_basis(letters: Mapping[int, str]) -> list[ir.FusedOneQubitGate]:
    """Return the gates after which measuring Z measures each wire's letter: "X", "Y" or "Z"."""
    return [
        ir.FusedOneQubitGate(wire, (_TO_Z_BASIS[p],)) for wire, p in letters.items() if p != "Z"
    ]


def plan_trees(program: ir.Program, resumed: ir.Program | None = None) -> list[ShotBranchingTree]:
    """Return one shot-branching tree for each measurement basis of the program.

    A tree runs the program's operations, or those of `resumed` if it is given, and then rotates its
    basis to Z.
    """
    trees, first = [], resumed or program
    for basis in shots.bases_of(program):
        rotated = replace(
            first, operations=(*first.operations, *rotations_to_z_basis(basis.letters))
        )
        trees.append(ShotBranchingTree(rotated, tuple(basis.letters)))
    return trees


def _plan_sampling(program: ir.Program) -> tuple[ir.Program | None, list[ShotBranchingTree]]:
    """Return a program to run once for all the bases, or None, and the trees that follow it."""
    is_worth_sharing = len(shots.bases_of(program)) > 1 or ir.Postselection in program.kinds
    is_given = program.start is not None and not program.operations
    if program.is_dynamic or is_given or not is_worth_sharing:
        return None, plan_trees(program)
    n_wires = program.n_wires
    trees = plan_trees(program, ir.Program(n_wires, (2 << n_wires,), (), (), start=0))
    return replace(program, readouts=(ir.Amplitudes(n_wires),)), trees


def evaluate_readouts(
    task: Task, inputs: Sequence[Tensor], evolve: stages.Evolve, apply_sums: moments.ApplySums
) -> Sequence[Tensor]:
    """Evaluate all of a program's readouts, deriving from the final state those that kernels lack.

    Args:
        task: the program, with its rows, precision and device, and jets = 1.
        inputs: one real tensor per input of the program, of (rows or 1) * size numbers.
        evolve: runs one stage's kernel, differentiably.
        apply_sums: applies weighted Pauli sums to a state, for the moments.

    Returns:
        One tensor per readout, with its shape in `task.shapes`. A NativeState is (rows, 2 *
        2**n_wires) reals. The reduced density matrix of w wires, |psi><psi| traced over the rest,
        holds (rows, 2**w, 2**w, 2) reals, where the 2 is the real and the imaginary part. Moments
        hold (rows, observables, 1 or 2) reals: <psi|O|psi>, and then |O psi|**2 if it is asked for.
    """
    task, inputs = products.as_inputs(task, inputs)
    program = task.program

    def read(index: int, pairs: Tensor) -> Tensor:
        if isinstance(readout := program.readouts[index], ir.NativeState):
            return pairs.flatten(1)
        state, shape = to_complex(pairs), task.shapes[index]
        if isinstance(readout, ir.ReducedDensityMatrix):
            return reduced_density(states.split(state, readout.wires)).reshape(shape)
        assert isinstance(readout, ir.Moments)
        rows, values = as_rows(task, inputs, program.input_sizes), []
        for terms in readout.observables:
            image = moments.apply_observable(state, terms, readout, rows, apply_sums)
            values += [real_product(v, image).sum(-1) for v in (state, image)[: readout.count]]
        return torch.stack(values, -1).reshape(shape)

    return stages.run(task, inputs, evolve, read)


def _reading_bytes(task: Task, stage: stages.Stage, gradient: str | None) -> int:
    """Return the memory of torch's temporaries, for the readouts that a stage's kernel lacks."""
    readouts = [task.program.readouts[index] for index in stage.derived]
    # A NativeState is the kernel's own output, uncopied.
    copies = 4 * any(gradient or not isinstance(each, ir.NativeState) for each in readouts)
    for readout in readouts:
        if isinstance(readout, ir.Moments):
            copies += 4 + (8 * moments.count_images(readout) if gradient else 0)
    return copies * task.rows * task.state_bytes


class DenseSimulator(AdjointSimulator):
    """A statevector simulator, given its forward and adjoint kernels and their cost."""

    @abstractmethod
    def estimate_kernel(self, task: Task, gradient: str | None) -> Cost:
        """Return the cost of a program of GATES and KERNEL_READOUTS, on one row or more."""

    @abstractmethod
    def forward_gates(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        """Run the forward kernel on a program of GATES and KERNEL_READOUTS.

        Args:
            task: the program, with its rows, jets, precision and device.
            inputs: one real tensor per input, of (rows or 1) * jets * size numbers.
            keep: whether `backward_gates` will follow with the same inputs.

        Returns:
            One tensor per readout, with its shape in `task.shapes`, and a memo, such as the final
            state, that saves `backward_gates` some work. The memo may be None.
        """

    @abstractmethod
    def backward_gates(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        """Run the adjoint kernel on a program of GATES and KERNEL_READOUTS.

        Args:
            task, inputs: as for `forward_gates`.
            cotangents: one tensor per readout, in the shape of its output.
            memo: from `forward_gates`, or None. It can be used only once.

        Returns:
            The gradient of sum(cotangents * outputs) with respect to each input, in its shape.
        """

    def _shared_steps(self, task: Task, inputs: Sequence[Tensor] | None = None) -> Steps | None:
        """Return the steps that precompute a task's shared gates, if those save time.

        The inputs show which of them are shared. Without any, `task.shared` does.
        """
        if not precomputation.may_pay(task) or self.collective:
            return None
        if inputs is not None:
            task = task._replace(shared=find_shared(task, inputs))
        return precomputation.choose_steps(self, task)

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        if ir.Evolution in task.program.kinds:  # stages.py makes it the only operation
            return evolution.DenseEvolution(self, task, inputs).forward(), None
        if steps := self._shared_steps(task, inputs):
            run = PrecomputedRun(self, steps, task, inputs, keep)
            return run.forward(), run if keep else None
        return self.forward_gates(task, inputs, keep)

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        if ir.Evolution in task.program.kinds:
            return evolution.DenseEvolution(self, task, inputs).backward(*cotangents)
        if memo is None and (steps := self._shared_steps(task, inputs)):
            memo = PrecomputedRun(self, steps, task, inputs, True)
        if type(memo) is PrecomputedRun:
            return memo.backward(task, inputs, cotangents)
        return self.backward_gates(task, inputs, cotangents, memo)

    def describe_memory(self, program: ir.Program) -> str:
        if added := program.outcome_wires:
            qubits = program.n_wires - added
            noun = "qubit" if qubits == 1 else "qubits"
            return f"the 2^{added} outcomes of mid-circuit measurements on {qubits} {noun}"
        return super().describe_memory(program)

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        program = task.program
        if program.n_wires > MOST_WIRES:
            return Cost(math.inf, task.state_bytes * (2 if gradient else 1) + task.output_bytes)
        if program.shots is not None:
            return self._estimate_sampling(task)
        return self._estimate_stages(task, gradient)

    def split_batch(self, task: Task, inputs: Sequence[Tensor]) -> Iterator[BatchPart] | None:
        # Comparing the rows would make a GPU wait, and a sharded state is too large to keep.
        if task.device.type != "cpu" or self.collective or ir.Snapshot in task.program.kinds:
            return None
        parts = mirrors.mirror_shifts(self, task, inputs)
        return parts or prefixes.share_prefixes(self, task, inputs)

    def _estimate_stages(self, task: Task, gradient: str | None) -> Cost:
        building = products.estimate(task, gradient)
        task, seconds, most = products.with_inputs(task), building.seconds, 0
        costs: dict[tuple[object, ...], Cost] = {}
        for stage, own in stages.subtasks(task):
            if (key := (stage.program, own.shared)) not in costs:
                costs[key] = self._estimate_stage(stage, own, gradient)
            reading = _reading_bytes(task, stage, gradient)
            seconds += costs[key].seconds + 1e-9 * reading
            needed = costs[key].bytes + reading
            most = most + needed if gradient == BACKPROP else max(most, needed)
        count = len(stages.split(task.program))
        between = stages.count_saved(task) if gradient else min(count - 1, 2)
        most += between * task.rows * task.state_bytes
        if count > 1 or not task.program.readout_kinds <= KERNEL_READOUTS:
            most += 3 * task.output_bytes
        return Cost(seconds, building.bytes + most)

    def _estimate_stage(self, stage: stages.Stage, task: Task, gradient: str | None) -> Cost:
        if isinstance(stage.program, ir.Postselection):
            size = task.rows * task.state_bytes
            return Cost(1e-4 + 2e-9 * size, 2 * size)
        if not task.program.readouts:
            return Cost(0, 0)
        if ir.Evolution in task.program.kinds:
            return evolution.estimate(self, task, gradient)
        if gradient != BACKPROP and (steps := self._shared_steps(task)):
            return precomputation.estimate(self, steps, task, gradient)
        return self.estimate_kernel(task, gradient)

    def _estimate_sampling(self, task: Task) -> Cost:
        program, rows = task.program, min(task.rows, self.rows_at_once(task.program))
        shared, trees = program.derive(_plan_sampling, lambda: _plan_sampling(program))
        tree = max(trees, key=lambda each: len(each.read))
        seconds, needed = self._estimate_stages(task.resized(rows, 1, shared or tree.first), None)
        seconds += 1e-4 * tree.n_steps * len(trees)
        needed += tree.count_bytes(task._replace(rows=rows)) + shots.result_bytes(task)
        if shared is not None:
            needed += self.estimate_kernel(task.resized(rows, 1, tree.first), None).bytes
        return Cost(seconds * task.rows / rows * tree.count_branches(program.shots or 1), needed)

    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        assert run_kernel is not None

        def apply_sums(state: Tensor, sums: tuple[PauliSum, ...], weights: Tensor) -> Tensor:
            # For Pauli sums H[j], the gradient of sum(c[j] <psi|H[j]|psi>) with respect to psi is
            # 2 sum(c[j] H[j]) psi. So the adjoint kernel of an empty circuit that starts from psi
            # applies the weighted sums, given the cotangents c = weights / 2. The state and the
            # result are complex, of shape (rows, 1, 2**n_wires), and the weights broadcast to
            # (rows, 1, len(sums)).
            empty = task.resized(task.rows, 1, evolution.sums_program(sums, task.program.n_wires))
            cotangents = (weights / 2).expand(empty.shapes[0])
            return to_complex(run_kernel(empty, [to_pairs(state), cotangents], True)[0])

        def evolve(own: Task, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            return run_kernel(own, tensors, False)

        return evaluate_readouts(task, inputs, evolve, apply_sums)

    def sample(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[OutcomeCounts | OutcomeProbabilities]:
        program = task.program
        shared, trees = program.derive(_plan_sampling, lambda: _plan_sampling(program))
        if shared is not None:
            inputs = self.compute(task.resized(task.rows, 1, shared), inputs)
        return (
            tree.probabilities(self, task, inputs)
            if tree.has_one_distribution
            else tree.sample(self, task, inputs, random)
            for tree in trees
        )

    def fidelities(self, left: Tensor, right: Tensor) -> Tensor:
        """Return |<left[i]|right[j]>|**2 at [i, j], for (states, 2 * 2**n_wires) arrays."""
        return pure_fidelities(left, right)

    def fidelity_seconds(self, task: Task, m: int, n: int) -> float:
        return gram_seconds(m, n, 2 << task.program.n_wires, 2, task.dtype, task.device)
