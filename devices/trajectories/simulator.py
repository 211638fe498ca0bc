"""Noisy circuits by quantum trajectories, also called the Monte Carlo wave-function method.

Each channel or mid-circuit measurement is a noise location, rho -> sum_i w[i] A[i] rho A[i]^H, with
weights w and operators A, each (2**k, 2**k) on k wires. A trajectory is a statevector psi of n
qubits. At each location it samples one outcome i, with the probability w[i] |A[i] psi|**2, and
becomes A[i] psi / |A[i] psi|. Then, for the density matrix rho and an observable O,

    trace(O rho) = the mean of <psi|O|psi> over the trajectories,

with a standard error that falls as 1 / sqrt(count) for `count` trajectories. Daley,
arXiv:1405.6694, reviews the method.

The gradient is an unbiased estimate in two parts. Let f = <psi|O|psi>, and let w_l be the weight of
the outcome that was sampled at location l. Then

    d trace(O rho) = the mean of df + f sum_l d log(w_l).

In the pathwise part df, the adjoint method differentiates the gates and the operators A, with the
outcomes and the normalising factors held fixed (run.py). The second part is a score-function
estimator (scores.py). Outcomes of small or zero weight are sampled more often for a gradient, and
importance weights correct for that. Higher orders need parameter shift.

A row is one element of the caller's batch. The middle axis of every shape below is that of jets
(derivative components), and has length 1 here. The program's inputs have the shape
(rows or 1, 1, size), and the last one is a seed. Each row has `count` trajectories, or one per shot
if it has fewer shots. A dense (statevector) simulator runs them as rows of its own:
(trajectories, 1, 2 * 2**n) in (real, imaginary) pairs. Outputs and their cotangents (the gradients
with respect to them) hold (rows, 1, size) real numbers, where `size` flattens these shapes:

    Expectations    (Pauli sums,)           Probabilities           (2**k,) on k wires
    Moments         (observables, powers)   ReducedDensityMatrix    (2**k, 2**k, 2), in pairs

With shots, the result for each measurement basis is an OutcomeCounts, a sparse histogram with the
arrays `rows` (entries,), `bits` (entries, measured wires) and `counts` (entries,).

plan.py cuts the program into segments, whose noise enters as further inputs, sampling.py samples
the outcomes, and readouts.py and counts.py handle the readouts (the requested outputs) without
shots and with them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import hardware, ir, kernels, products, shots
from qtorch.devices.angles import AngleMap
from qtorch.devices.checks import refuse_where
from qtorch.devices.dense.simulator import GATES
from qtorch.devices.lindblad import faber
from qtorch.devices.simulator import (
    ADJOINT,
    SHIFT,
    AdjointSimulator,
    Capabilities,
    Cost,
    KernelCall,
    OutcomeCounts,
    Task,
)
from qtorch.devices.tensors import as_rows, constant, portions, take_rows
from qtorch.devices.trajectories import mixtures, readouts
from qtorch.devices.trajectories.counts import (
    BasisMeasurement,
    apply_readout_error,
    merge_counts,
    plan_measurements,
)
from qtorch.devices.trajectories.plan import TrajectoryPlan
from qtorch.devices.trajectories.run import TrajectoryBatch
from qtorch.devices.trajectories.sampling import TrajectorySamples, batch_size, batches, keys_of
from qtorch.devices.trajectories.scores import ImportanceWeights

WORKING_BYTES = {"cpu": 64 << 20}
"""The memory for the trajectories that run at once. An accelerator gets 16 times as much."""

KEPT_BYTES = 256 << 20
"""If a trajectory's states before all m segments exceed this, a gradient keeps every sqrt(m)-th."""

_KERNEL_OPERATIONS = GATES | {
    *get_args(ir.Channel),
    ir.MeasureOrReset,
    ir.Conditional,
    ir.Lindblad,
    ir.Snapshot,
}
_OPERATIONS = _KERNEL_OPERATIONS | {
    ir.FusedMatrix,
    ir.Evolution,
    ir.MixedPreparation,
    ir.ReadoutError,
}
_AVERAGED = frozenset({ir.Expectations, ir.Probabilities, ir.ReducedDensityMatrix})


def _plan(program: ir.Program) -> TrajectoryPlan:
    return program.derive(TrajectoryPlan, lambda: TrajectoryPlan(program))


def _reduced(program: ir.Program) -> tuple[ir.Program, list[readouts.Postprocess]]:
    return program.derive(readouts.reduce, lambda: readouts.reduce(program))


def _basis_measurements(program: ir.Program) -> list[BasisMeasurement]:
    return program.derive(BasisMeasurement, lambda: plan_measurements(program))


def _stride(task: Task, segments: int) -> int:
    return 1 if segments * task.state_bytes <= KEPT_BYTES else math.ceil(math.sqrt(segments))


def _trajectory_bytes(task: Task, program: ir.Program, segments: int, gradient: bool) -> int:
    """Return the memory that one trajectory takes. `program` is that of the last segment."""
    stride, states = _stride(task, segments), 1 if segments == 1 else 4
    if gradient and segments > 1:
        states += 2 + -(-segments // stride) + stride - 1
    if ir.Lindblad in task.program.kinds:
        states += 3 + faber.count_vectors(task.state_bytes, 1, False) + (50 if gradient else 0)
    early = sum(task.program.output_sizes) if ir.Snapshot in task.program.kinds else 0
    numbers = 4 * (early + sum(program.output_sizes)) + 3 * sum(task.program.input_sizes)
    numbers += sum(
        3 * each.size for each in task.program.readouts if isinstance(each, ir.ReducedDensityMatrix)
    )
    numbers += shots.SAMPLE_BYTES // 4 * sum(program.output_sizes) if task.program.shots else 0
    return states * task.state_bytes + numbers * task.dtype.itemsize


def _trajectories_at_once(task: Task, trajectory_bytes: int) -> int:
    return max(
        1, WORKING_BYTES.get(task.device.type, 16 * WORKING_BYTES["cpu"]) // trajectory_bytes
    )


def _evolved_batches(
    task: Task, samples: TrajectorySamples, gradient: bool
) -> Iterator[tuple[slice, TrajectoryBatch]]:
    """Yield slices of `samples.distinct`, with those trajectories evolved to the last segment."""
    count = len(samples.segments)
    most = _trajectories_at_once(
        task, _trajectory_bytes(task, samples.segments[-1].program, count, gradient)
    )
    size = -(-len(samples.distinct) // -(-len(samples.distinct) // most))
    for part in portions(len(samples.distinct), size):
        batch = TrajectoryBatch(task, samples, samples.distinct[part])
        batch.evolve(_stride(task, count) if gradient else None)
        yield part, batch


class TrajectorySimulator(AdjointSimulator):
    """Averages over `count` quantum trajectories for each row of the batch."""

    capabilities = Capabilities(
        {ADJOINT: _OPERATIONS, SHIFT: _OPERATIONS},
        _AVERAGED | {ir.Moments, ir.Samples, ir.Counts},
        devices=None,
        operation_seconds=0,
        adjoint_ops=_KERNEL_OPERATIONS | _AVERAGED,
        is_exact=False,
        samples_noise=True,
        has_shots=True,
        max_order=1,
        has_forward_mode=False,
    )
    order_advice = 'by angles, diff_method="parameter-shift" gives those of every order'

    def __init__(self, count: int) -> None:
        self._count = count

    def describe_memory(self, program: ir.Program) -> str:
        return f"the trajectories of {program.n_wires} qubits"

    def kernel_covers(self, task: Task) -> bool:
        return False

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        building, task = products.estimate(task, gradient), products.with_inputs(task)
        task = mixtures.with_channels(task)
        program, count = task.program, min(self._count, task.program.shots or self._count)
        if program.shots is None:
            kernel_part, further = [_reduced(program)[0]], 4 * task.output_bytes
            further += 8 * task.resized(task.rows, 1, kernel_part[0]).output_bytes
        else:
            kernel_part = [each.program for each in _basis_measurements(program)]
            further = shots.result_bytes(task)
        plan = _plan(max(kernel_part, key=lambda each: sum(each.output_sizes)))
        rates, variable = np.zeros(len(plan.locations)), 0
        for group in (each for each in plan.groups if not each.is_pauli):
            if group.varies:  # the rates are unknown, so each location may end a segment
                variable += len(group.locations)
            else:
                rates[group.columns] = group.probs((), 0).rates
        parts = [segment.program for segment in plan.schedule(rates).segments]
        task = task._replace(program=plan.program, jets=1)
        trajectory_bytes = _trajectory_bytes(task, parts[-1], len(parts) + variable, bool(gradient))
        at_once = min(_trajectories_at_once(task, trajectory_bytes), task.rows * count) or 1
        dense = kernels.dense_for(task)
        costs = [dense.estimate(task.resized(at_once, 1, part), gradient) for part in parts]
        seconds = sum(cost.seconds + 2e-4 for cost in costs) * (2 if plan.jump_columns else 1)
        n_terms = sum(len(each.operation.angles) for each in plan.lindblads)
        seconds += 1e-10 * faber.USUAL_TERMS * n_terms * min(at_once * task.state_bytes, 1 << 200)
        seconds = len(kernel_part) * (
            1e-3 + task.rows * count * (seconds / at_once + 3e-8 * len(rates))
        )
        needed = max(cost.bytes for cost in costs)
        sampled = min(batch_size(plan), task.rows * count) * (
            8 + sum(g.numbers for g in plan.groups)
        )
        needed += at_once * trajectory_bytes + 96 * sampled + further + building.bytes
        return Cost(seconds + building.seconds, needed)

    def _samples(
        self, task: Task, inputs: Sequence[Tensor], gradient: bool
    ) -> Iterator[tuple[slice, TrajectorySamples]]:
        """Yield slices of the rows, each with the samples of some of those rows' trajectories."""
        plan = _plan(task.program)
        given = [each.detach() for each in as_rows(task, inputs, task.program.input_sizes)]
        keys = keys_of(given[-1], task.rows)
        for rows, numbers in batches(plan, task.rows, self._count):
            yield (
                rows,
                TrajectorySamples(plan, take_rows(given, rows), keys[rows], numbers, gradient),
            )

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        """Return each readout's mean, and the sampled noise if `backward` can reuse it, or None."""
        program, wide = task.program, hardware.widest_dtype(task.device)
        totals = [
            torch.zeros(task.rows, size, dtype=wide, device=task.device)
            for size in program.output_sizes
        ]
        for index, (rows, samples) in enumerate(self._samples(task, inputs, False)):
            memo = [(rows, samples)] if keep and samples.serves_gradient and not index else None
            shares = np.bincount(samples.distinct_index) / self._count
            shares[samples.nan_mask[samples.rows[samples.distinct]]] = np.nan
            for part, batch in _evolved_batches(task, samples, False):
                scales = constant(shares[part, None], wide, task.device)
                results = batch.read()
                for place, (total, values) in enumerate(zip(totals, results, strict=True)):
                    by_outcome = total[rows].view(-1, values.shape[1])
                    by_outcome.index_add_(0, batch.places[place], values * scales)
        pairs = zip(totals, task.shapes, strict=True)
        return [total.reshape(shape).to(task.dtype, copy=True) for total, shape in pairs], memo

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        """Estimate, without bias, the gradient of sum(cotangents * outputs) for each input."""
        program = task.program
        gradients = [
            torch.zeros(each.shape, dtype=task.dtype, device=task.device)
            for each in as_rows(task, inputs, program.input_sizes)
        ]
        scaled = [
            each.detach().expand(task.rows, 1, -1) / self._count
            for each in as_rows(task, cotangents, program.output_sizes)
        ]
        for rows, samples in memo or self._samples(task, inputs, True):
            _add_gradients(
                task, samples, [each[rows] for each in scaled], take_rows(gradients, rows)
            )
        return [each.reshape(t.shape) for each, t in zip(gradients, inputs, strict=True)]

    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        assert run_kernel is not None
        seed, (task, inputs) = inputs[-1], mixtures.as_channels(*products.as_inputs(task, inputs))
        program, postprocessors = _reduced(task.program)
        given = [each.to(task.device) for each in as_rows(task, inputs, program.input_sizes)]
        _require_finite_derivative(task, program, given)
        _require_jumps(task, program, given)
        kernel_part = program
        if inputs[-1] is not seed:  # matrices were appended, and the seed must be the last input
            sizes, inputs = (*program.input_sizes, seed.shape[-1]), [*inputs, seed]
            kernel_part = program.derive(self.name, lambda: replace(program, input_sizes=sizes))
        means = run_kernel(task.resized(task.rows, 1, kernel_part), inputs, False)
        triples = zip(postprocessors, means, task.shapes, strict=True)
        return [postprocess(mean, given).reshape(shape) for postprocess, mean, shape in triples]

    def sample(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[OutcomeCounts]:
        task, inputs = mixtures.as_channels(*products.as_inputs(task, inputs))
        for measurement in _basis_measurements(task.program):
            yield self._sample_basis(
                task._replace(program=measurement.program), inputs, measurement, random
            )

    def _sample_basis(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        measurement: BasisMeasurement,
        random: np.random.Generator,
    ) -> OutcomeCounts:
        """Return the counts in one basis. The shots are divided evenly among the trajectories."""
        plan, total = _plan(task.program), task.program.shots or 1
        count, order = min(self._count, total), ir.read_wires(task.program.readouts[0])
        faulty = [wire for wire in measurement.wires if wire in measurement.readout_errors]
        flip_probs = readouts.flip_probabilities(measurement.readout_errors, faulty)(
            inputs, inputs[0]
        )
        flips = np.broadcast_to(flip_probs.numpy(force=True), (task.rows, len(faulty), 2))
        keys = random.integers(1 << 64, size=task.rows, dtype=np.uint64)
        found: list[OutcomeCounts] = []
        for rows, numbers in batches(plan, task.rows, count):
            samples = TrajectorySamples(plan, take_rows(inputs, rows), keys[rows], numbers, False)
            is_valid = ~samples.nan_mask & np.isfinite(flips[rows]).all((1, 2))
            each = np.outer(is_valid, total // count + (numbers < total % count))
            shares = np.zeros(len(samples.distinct), np.int64)
            np.add.at(shares, samples.distinct_index, each.ravel())
            for part, batch in _evolved_batches(task, samples, False):
                # A trajectory whose state has been rounded to 0 must still take its shots.
                probabilities = batch.read()[0].numpy(force=True).astype(float) + 1e-300
                which, bits, counts = shots.sample(probabilities, shares[part], random)
                bits = np.concatenate([batch.bits(order)[which], bits], 1)
                columns = [order.index(wire) for wire in measurement.wires]
                outcomes = OutcomeCounts(rows.start + batch.rows[which], bits[:, columns], counts)
                for place, wire in enumerate(faulty):
                    column = measurement.wires.index(wire)
                    outcomes = apply_readout_error(outcomes, column, flips[:, place], random)
                found.append(outcomes)
                if sum(len(each.rows) for each in found) > 2 * len(found[0].rows) + (1 << 16):
                    found = [merge_counts(found)]
        return merge_counts(found)


def _require_finite_derivative(task: Task, program: ir.Program, inputs: Sequence[Tensor]) -> None:
    """Raise for a trained damping of strength p = 1, where sqrt(1 - p) has an infinite slope."""

    def find() -> AngleMap:
        locations = _plan(program).locations
        return AngleMap([s.angles[0] for s in locations if s.angles[0].terms and s.has_root])

    strengths = program.derive(_require_finite_derivative, find)
    if torch.is_grad_enabled() and any(inputs[each].requires_grad for each in strengths.sources):
        values = strengths.apply([each.detach() for each in inputs], 1, task.dtype, task.device)
        refuse_where(
            values >= 1,
            values,
            "qt.Trajectories can differentiate the strength of a damping only below 1; got {}. A "
            "thermal_relaxation rounds to that when its time is some 20 times t1 or t2",
        )


def _require_jumps(task: Task, program: ir.Program, inputs: Sequence[Tensor]) -> None:
    """Raise for a trained jump of strength 0, whose derivative no trajectory would sample."""

    def find() -> AngleMap:
        plans = _plan(program).lindblads
        strengths = [each.operation.angles[place] for each in plans for place in each.strengths]
        return AngleMap([angle for angle in strengths if angle.terms])

    strengths = program.derive(_require_jumps, find)
    if torch.is_grad_enabled() and any(inputs[each].requires_grad for each in strengths.sources):
        values = strengths.apply([each.detach() for each in inputs], 1, task.dtype, task.device)
        refuse_where(
            values == 0,
            values,
            "qt.Trajectories can differentiate a jump's rate times its time only above 0, where "
            'jumps occur; got {}. Start it above 0, or use simulator="density"',
        )


def _add_gradients(
    task: Task,
    samples: TrajectorySamples,
    cotangents: Sequence[Tensor],
    gradients: Sequence[Tensor],
) -> None:
    """Add the pathwise and the score-function terms of some trajectories to their rows' gradients.

    Args:
        cotangents: for each readout, (rows, 1, size), already divided by the count of trajectories.
        gradients: for each input, (rows or 1, 1, size).
    """
    program, jumps = task.program, samples.plan.jump_columns
    varying = {i: probs for i, probs in enumerate(samples.probs) if probs.group.varies}
    operator_gradient = {
        i: np.zeros(probs.operators.shape, complex)
        for i, probs in varying.items()
        if not probs.group.is_pauli
    }
    values, order = (
        np.zeros((len(samples.distinct), len(program.moments))),
        np.argsort(samples.distinct_index, kind="stable"),
    )
    bounds = np.append(0, np.bincount(samples.distinct_index).cumsum())
    for part, batch in _evolved_batches(task, samples, True):
        members = order[bounds[part.start] : bounds[part.stop]]
        owners = samples.distinct_index[members]
        samples.outcome_min[members[:, None], jumps] = samples.outcome_min[
            samples.distinct[owners, None], jumps
        ]
        importance = ImportanceWeights(
            samples, samples.outcome_min[members], samples.rows[members]
        ).importance
        shares = np.bincount(owners - part.start, importance)
        shares[samples.nan_mask[batch.rows]] = np.nan
        own = []
        for index, (cotangent, readout) in enumerate(
            zip(cotangents, program.readouts, strict=True)
        ):
            n_bits = sum(wire >= program.n_wires for wire in getattr(readout, "wires", ()))
            own.append(cotangent.reshape(-1, readout.size >> n_bits)[batch.places[index]])
        if varying or ir.ReducedDensityMatrix in program.readout_kinds:
            dots = [(a * b).sum(1) for a, b in zip(own, batch.read(True), strict=True)]
            for moment, indices in enumerate(program.moments):
                values[part, moment] = sum(dots[index].numpy(force=True) for index in indices)
        batch.backward(
            [each * batch.tensor(shares)[:, 0] for each in own], gradients, operator_gradient
        )
    if varying:
        weight_gradient = ImportanceWeights(samples, samples.outcome_min, samples.rows).backward(
            values[:, ::-1].cumsum(1)[samples.distinct_index, ::-1]
        )
        for index, probs in varying.items():
            probs.backward(weight_gradient.get(index), operator_gradient.get(index), gradients)
