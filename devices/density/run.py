"""Density-matrix evolution by Pauli transfer matrices: runs a noisy program, and reads its outputs.

The state is the tensor of Pauli coefficients c[P] = trace(P rho), of shape (rows or 1, *axes). A
row is one sample of the batch. A wire has an axis only from its first operation until it is traced
out: (I, X, Y, Z) for a qubit, and 2 probabilities for a classical bit (see state.py). Readouts are
the requested outputs. The steps of plan.py act on their k wires as follows:

    FusedChannel       c -> R c, by torch or the compiled kernel
    KrausOperation     rho -> sum(K rho K^H), for Kraus operators K in the computational basis
    Depolarizing       c[P] -> (1 - p / (1 - 4**-k)) c[P] unless P is the identity, for a strength p
    Postselection      rho -> M rho M / trace(M rho), for the projector M
    LindbladStep       c -> exp(L) c for each slice's generator L, as a series (lindblad.py)
    MixedPreparation   c -> c (x) the coefficients of a given density matrix
    Snapshot           gathers the coefficients that its readouts need (readouts.py)
    ConditionalStep    the steps act on the part of c whose classical bits meet the condition

R[P, Q] = trace(P E(Q)) / 2**k is the Pauli transfer matrix of the channel E. factors.py builds
those in stacks of shape (rows or 1, matrices, d, d), where d is the product of the wires' axes.
Each step is differentiable at every order. No step is ever inverted: a gradient saves states, or
recomputes them from checkpoints (checkpointing.py). simulator.py describes the whole method.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qtorch.devices import ir, torch_private
from qtorch.devices.angles import AngleMap
from qtorch.devices.density import transfer
from qtorch.devices.density.checkpointing import checkpoint_plan_of
from qtorch.devices.density.factors import TransferMatrixBuilder, constant_operators
from qtorch.devices.density.lindblad import LindbladStep
from qtorch.devices.density.operation import PauliTransferMatrices
from qtorch.devices.density.plan import (
    ConditionalStep,
    DensityPlan,
    DensityStage,
    DensityStep,
    FusedChannel,
    KrausOperation,
)
from qtorch.devices.density.readouts import DensityReader, NeededCoefficients, read_series
from qtorch.devices.density.schedule import CoefficientLayout
from qtorch.devices.density.state import PauliVector
from qtorch.devices.simulator import KernelCall, Task
from qtorch.devices.states import ROUNDING_STEPS, require_possible
from qtorch.devices.tensors import (
    as_matrices,
    constant,
    find_shared,
    scale,
    to_complex,
)


class _KernelCall(NamedTuple):
    """A stage as a program for the kernel."""

    program: ir.Program
    axes: dict[int, int]
    """The length of each wire's axis in the state that it returns."""
    readouts: list[int]
    """The readouts whose coefficients follow that state in the output."""
    parts: list[int]
    """The sizes of the state and of those coefficients."""


class DensityRun:
    """Evolves a task's density matrices when it is made, and then gives their readouts.

    Args:
        inputs: the program's inputs, each of shape (rows or 1, jets, size). The axis of jets
            (derivative components) has length 1 here. Complex ones, such as a start state or Kraus
            operators, are flattened in (real, imaginary) pairs.
        run_kernel: the differentiable call of the kernel. It is None under backpropagation.
    """

    def __init__(
        self, task: Task, plan: DensityPlan, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> None:
        self._task, self._plan, self._inputs, self._run_kernel = task, plan, inputs, run_kernel
        program = task.program
        # A recorded graph gets torch's own operations, as far as there are any.
        is_recorded = torch_private.is_jit_tracing() or torch.compiler.is_exporting()
        has_kernel = run_kernel is not None and task.device.type == "cpu" and not is_recorded
        self._checkpoint_plan = checkpoint_plan = checkpoint_plan_of(program, plan, has_kernel)
        shared = find_shared(task, inputs)
        self._key = TransferMatrixBuilder, shared, has_kernel
        self._builder = program.derive(
            self._key, lambda: TransferMatrixBuilder(plan, checkpoint_plan.step_groups, shared)
        )
        self._matrices = self._builder.build(inputs, task.dtype, task.device)
        if program.start is None:
            state = PauliVector(self._constant([1.0]))
        else:
            state = PauliVector.from_statevector(to_complex(inputs[program.start]), program.n_wires)
        self._gathered: dict[int, Tensor] = {}
        """The coefficients that each snapshot's readouts need, by the readout's index."""
        if checkpoint_plan.should_checkpoint(task, inputs):
            for part in checkpoint_plan.segments:
                state, found = checkpoint(self._advance, state, part, use_reentrant=False)
                self._gathered |= found
        else:
            state, self._gathered = self._advance(state, checkpoint_plan.stages)
        self.reader = DensityReader(task, state.with_wires(plan.read_wires, plan.axis_size), inputs)
        """Reads the final state."""

    def _advance(
        self, state: PauliVector, stages: Sequence[DensityStage]
    ) -> tuple[PauliVector, dict[int, Tensor]]:
        plan, gathered = self._plan, dict[int, Tensor]()
        for stage in stages:
            step = plan.steps[stage.steps[0]]
            if stage.is_one_kernel_call:
                state = self._apply_in_kernel(state, stage, gathered)
            elif isinstance(step, ir.MixedPreparation):
                rho = as_matrices(self._inputs[step.source], 1 << len(step.targets))[:, 0]
                state = state.with_density_matrix(rho, step.targets)
            elif isinstance(step, ir.Snapshot):
                state = state.with_wires(step.wires, plan.axis_size)
                gathered |= {index: plan.needed[index].gather(state) for index in step.readouts}
            else:
                state = self._step(state.with_wires(step.wires, plan.axis_size), step)
            state = state.trace_out(plan.traced_after[stage.steps[-1]])
        return state, gathered

    def _kernel_call(
        self, stage: DensityStage, held: tuple[int, ...], sizes: tuple[int, ...]
    ) -> _KernelCall:
        plan, whole, steps = self._plan, self._task.program, list[Any]()
        letters = plan.only_letters if stage == self._checkpoint_plan.stages[-1] else {}
        moments: list[tuple[int, int]] = []
        for index in stage.steps:
            if not isinstance(step := plan.steps[index], FusedChannel):
                moments += [(len(steps) - 1, each) for each in cast(ir.Snapshot, step).readouts]
                continue
            ended = [(wire, 0) for wire in plan.traced_after[index]]
            ended += [
                (w, letters[w]) for w in step.wires if w in letters and plan.last_step[w] == index
            ]
            stack, place = self._builder.places[step]
            steps.append((step.wires, tuple(ended), 1 + stack, place))
        transfers: Any = PauliTransferMatrices(
            held, tuple(steps), len(self._checkpoint_plan.kernel_sizes) == 1
        )
        layout = CoefficientLayout(transfers, whole.n_wires)
        gathers = [
            (at, (*plan.needed[i].places(layout.strides[at]).tolist(),)) for at, i in moments
        ]
        parts = [layout.output_size, *[len(places) for _, places in gathers]]
        operations = (transfers._replace(gathers=(*gathers,)),)
        readouts = (ir.StateBuffer(sum(parts)),)
        program = ir.Program(whole.n_wires, sizes, operations, readouts, n_bits=whole.n_bits)
        return _KernelCall(program, layout.axes, [index for _, index in moments], parts)

    def _apply_in_kernel(
        self, state: PauliVector, stage: DensityStage, gathered: dict[int, Tensor]
    ) -> PauliVector:
        """Return the state after a stage, and add its snapshots' coefficients to `gathered`."""
        stacks = self._matrices[cast(FusedChannel, self._plan.steps[stage.steps[0]])]
        inputs = [each.flatten(1)[:, None] for each in (state.tensor[..., None], *stacks)]
        sizes = tuple(int(each.shape[2]) for each in inputs)
        program, axes, readouts, parts = self._task.program.derive(
            (self._key, stage), lambda: self._kernel_call(stage, state.wires, sizes)
        )
        (rows,) = torch.broadcast_shapes(*[each.shape[:1] for each in inputs])
        assert self._run_kernel is not None
        (result,) = self._run_kernel(self._task.resized(rows, 1, program), inputs, False)
        if readouts:
            result, *coefficients = result[:, 0].split(parts, 1)
            gathered.update(zip(readouts, coefficients, strict=True))
        return PauliVector(result.reshape(rows, *axes.values()), tuple(axes))

    def _constant(self, data: np.ndarray | Sequence[float]) -> Tensor:
        dtype = self._task.dtype
        if np.iscomplexobj(data):
            dtype = dtype.to_complex()
        return constant(data, dtype, self._task.device)

    def _angles(self, angles: Sequence[ir.Angle]) -> Tensor:
        """Return the values of rotation angles or noise strengths, (rows or 1, angles)."""
        task = self._task
        return AngleMap(angles).apply(self._inputs, 1, task.dtype, task.device)[:, 0]

    def _operators(self, step: KrausOperation) -> Tensor:
        """Return the complex Kraus operators (rows or 1, operators, 2**k, 2**k) on k wires."""
        if isinstance(step, (ir.FusedOneQubitGate, ir.MultiRZ)):
            product = None
            for word, bits, angle in transfer.rotations(step):
                half = self._angles([angle]) / 2
                weights = torch.stack([torch.ones_like(half), half.cos(), half.sin()], -1)
                parts = self._constant(transfer.rotation_parts(word, bits))
                matrix = scale(weights[..., None, None], parts).sum(2)
                product = matrix if product is None else matrix @ product
            assert product is not None
            return product
        if isinstance(step, ir.ConstantMatrix | ir.Kraus):
            return self._constant(constant_operators(step).astype(complex)[None])
        size = 1 << len(step.targets)
        matrices = as_matrices(self._inputs[step.source], size)[:, 0]
        if isinstance(step, ir.InputKraus):
            return matrices
        matrices = matrices[:, step.place, None]
        if not step.controls:
            return matrices
        bits = tuple(bit for _, bit in step.controls)
        active = self._constant(transfer.controlled(np.eye(1), bits, 0))
        idle = self._constant(transfer.controlled(np.zeros((size, size)), bits))
        spread = scale(active[:, None], matrices[..., :, None, :, None])
        return spread.reshape(matrices.shape[0], 1, *idle.shape) + idle

    def _apply_conditional(self, state: PauliVector, branch: ConditionalStep) -> PauliVector:
        tested = sorted({wire for case in branch.cases for wire, _ in case})
        state, mask = state.moved_to_front(tested), np.zeros([2] * len(tested))
        for case in map(dict, branch.cases):
            mask[tuple(case.get(wire, slice(None)) for wire in tested)] = 1
        met = self._constant(mask.reshape(*mask.shape, *[1] * (len(state.wires) - len(tested))))
        taken = PauliVector(state.tensor * met, state.wires)
        for step in branch.steps:
            taken = self._step(taken, step)
        total = taken.moved_to_front(state.wires).tensor + state.tensor * (1 - met)
        return PauliVector(total, state.wires)

    def _postselect(self, state: PauliVector, step: ir.Postselection) -> PauliVector:
        outcome = transfer.OUTCOMES["Z"][step.bit]
        kept = state.apply_transfer(self._constant(2 * np.outer(outcome, outcome)), step.wires)
        probability = kept.reduced_to(()).tensor
        noise = ROUNDING_STEPS * torch.finfo(probability.dtype).eps
        require_possible(step, probability, state.reduced_to(()).tensor, noise)
        return PauliVector(kept.tensor / probability[(..., *[None] * len(kept.wires))], kept.wires)

    def _step(self, state: PauliVector, step: DensityStep) -> PauliVector:
        if isinstance(step, ConditionalStep):
            return self._apply_conditional(state, step)
        if isinstance(step, ir.Depolarizing):
            slopes = self._constant(transfer.depolarizing_slopes(len(step.targets)))
            return state.apply_diagonal(1 + self._angles([step.strength]) * slopes, step.targets)
        if isinstance(step, ir.Postselection):
            return self._postselect(state, step)
        if isinstance(step, LindbladStep):
            assert self._run_kernel is not None
            return step.apply(state, self._task, self._inputs, self._run_kernel)
        if isinstance(step, KrausOperation):
            return state.apply_kraus(self._operators(step), step.wires)
        assert isinstance(step, FusedChannel)
        return state.apply_transfer(self._matrices[step][0][:, 0], step.wires)

    def outputs(self) -> list[Tensor]:
        """Return each readout's output, in its shape from `task.shapes`."""
        task, plan, readouts = self._task, self._plan, self._task.program.readouts
        outputs: dict[int, Tensor] = {}
        for index in task.program.final_readouts:
            output = self.reader.read(readouts[index], bool(plan.only_letters))
            output = output.expand(task.rows, -1).contiguous()
            is_native = isinstance(readouts[index], ir.NativeState)
            outputs[index] = output if is_native else output.reshape(task.shapes[index])
        series: dict[tuple[NeededCoefficients, int], list[int]] = defaultdict(list)
        for index, needed in plan.needed.items():
            series[needed, len(task.shapes[index])].append(index)
        for (needed, _), indices in series.items():
            gathered = [self._gathered[index] for index in indices]
            values = read_series(task, readouts[indices[0]], needed, gathered, self._inputs)
            parts = values.reshape(len(indices), *task.shapes[indices[0]]).unbind()
            outputs.update(zip(indices, parts, strict=True))
        return [outputs[index] for index in range(len(outputs))]
