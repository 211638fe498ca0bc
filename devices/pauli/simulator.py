"""Pauli propagation: the exact "pauli" simulator, which truncated.py extends.

    <O> = <0| U^H O U |0>

The observable O, a real sum of Pauli strings, goes backwards through the circuit, in the Heisenberg
picture. A Clifford gate relabels the strings, a rotation mixes them in pairs, and Pauli noise
scales them. Unlike a state, the sum stays small for Clifford circuits with a few rotations and for
matchgates, on any number of wires. Rudolph et al., arXiv:2505.21606, review the method.

    steps.py        writes the gates as steps, in the Clifford frame of frame.py
    transfers.py    gives the Pauli transfer matrices of channels and matrices
    features.py     computes their variable entries in torch, and factors.py adds sines and cosines
    readouts.py     writes the readouts as Pauli sums, and moments.py the variances
    programs.py     makes the kernel's programs of those, and states the limits
    pauli_sum.py    propagates a sum, on the compiled kernel of propagation.py
    plan.py         records that once, and replays it at each call on the kernel of replay.py
    thresholded.py  propagates anew at each call, and drops small coefficients

Inputs and outputs have the layout of devices/simulator.py. The kernels compute in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, memory, products
from qtorch.devices.lanes import LaneGrouping
from qtorch.devices.pauli import advice, programs, readouts
from qtorch.devices.pauli.features import features_of
from qtorch.devices.pauli.pauli_sum import Limits, TooLarge
from qtorch.devices.pauli.plan import PlannedRun, PropagationPlan
from qtorch.devices.pauli.sparsity import FusedTransfer
from qtorch.devices.pauli.steps import FeatureInput, StepTable, steps_of
from qtorch.devices.simulator import (
    ADJOINT,
    CPU,
    SHIFT,
    AdjointSimulator,
    Capabilities,
    Cost,
    KernelCall,
    Task,
)
from qtorch.devices.tensors import as_arrays, as_rows, find_shared, from_array

FEWEST_WIRES = 10
"""The automatic choice, `simulator="auto"`, does not try this simulator on fewer wires."""

_SEARCH_SHARE = 0.1
"""Finding out whether this simulator wins may take this share of another's training step."""

_FIRST_SEARCH, _LONGEST_SEARCH = 0.02, 0.5
"""The seconds for which a short circuit's sum may grow under "auto": before the other simulators
have searched for a plan, and after they have found none."""

_GATE_SECONDS, _STRING_SECONDS, _ENTRY_SECONDS = 1e-5, 1.5e-7, 5e-9
"""The time to translate an operation or a term, to make a string, and to record a step on one."""

_FEATURE_BYTES = 200
"""What torch holds for a gradient of one feature."""

_OPERATIONS = frozenset(
    {*get_args(ir.Gate), *ir.STRUCTURED, *get_args(ir.Channel), ir.ReadoutError}
    | {ir.PauliGadget, ir.FusedMatrix, ir.StatePreparation}
) - {ir.OrbitalRotation}


class Run(Protocol):
    """One call of the kernel. plan.PlannedRun describes the methods."""

    factors: np.ndarray
    is_whole: bool

    def forward(self) -> np.ndarray: ...
    def backward(self, cotangents: np.ndarray) -> np.ndarray: ...
    def release(self) -> None: ...


class _Refusal(NamedTuple):
    """Why there is no plan, and the memory that the next attempt needs."""

    reason: str
    bytes: int


def _translating_seconds(program: ir.Program) -> float:
    return _GATE_SECONDS * min(len(program.operations) + programs.count_terms(program), 1 << 60)


class PauliSimulator(AdjointSimulator):
    """Takes the observables backwards as sums of Pauli strings, with derivatives of every order."""

    name = "pauli"
    capabilities = Capabilities(
        {ADJOINT: _OPERATIONS, SHIFT: _OPERATIONS},
        programs.KERNEL_READOUTS | {ir.Moments},
        devices=("cpu",),
        operation_seconds=0,
        adjoint_ops=_OPERATIONS | programs.KERNEL_READOUTS | {FeatureInput, FusedTransfer},
        follows_cones=True,
    )
    _limits = Limits()

    @staticmethod
    def exceeded_limit(program: ir.Program) -> str | None:
        return programs.exceeded_limit(program)

    def describe_memory(self, program: ir.Program) -> str:
        return f"the Pauli strings of {program.n_wires} qubits"

    def kernel_covers(self, task: Task) -> bool:
        return programs.is_for_kernel(task.program)

    def _parts(self, program: ir.Program) -> list[programs.Part]:
        if limit := programs.exceeded_limit(program):
            raise ValueError(f"{self._title} cannot run this circuit: {limit}")
        return programs.parts_of(program)

    @property
    def _title(self) -> str:
        return f"qt.{self.name}" if self.option else f'simulator="{self.name}"'

    def _steps(self, program: ir.Program) -> StepTable:
        return steps_of(program, self._limits.max_weight is not None)

    def _plans(self, program: ir.Program) -> dict[Limits, PropagationPlan | _Refusal]:
        return program.derive(PropagationPlan, dict)

    def _make_plan(self, program: ir.Program) -> PropagationPlan | _Refusal:
        try:
            return PropagationPlan(self._steps(program), self._limits)
        except TooLarge as error:
            size, count, needed = error.size, error.count, error.needed or 1 << 62
        # This is outside the handler, whose traceback holds the sum.
        advised = advice.weight_that_fits(program, self._limits, count)
        return _Refusal(f"{size}, and may need far more; {advised}", needed)

    def _find_plan(self, program: ir.Program) -> PropagationPlan | _Refusal:
        """Plan a kernel's program. A refusal holds until the memory that it lacked is free."""
        found = self._plans(program).get(self._limits)
        if found is None or (isinstance(found, _Refusal) and found.bytes <= memory.free_bytes(CPU)):
            found = self._plans(program)[self._limits] = self._make_plan(program)
        return found

    def _plan(self, program: ir.Program) -> PropagationPlan:
        if isinstance(plan := self._find_plan(program), _Refusal):
            raise memory.InsufficientMemoryError(f"{self._title} ran out of memory: {plan.reason}")
        return plan

    def explain_note(self, task: Task) -> str:
        made = kept = 0
        for part in self._parts(task.program):
            if isinstance(plan := self._find_plan(part.program), _Refusal):
                return plan.reason
            made, kept = made + plan.n_made, kept + plan.recording.first_column
        return f"Pauli strings: {made:,}, of which {kept:,} reach the start state"

    def first_search_bound(self, job: Task) -> float:
        """Allow the sum to grow for about as long as translating the circuit takes."""
        return (_FIRST_SEARCH + 2 * _translating_seconds(job.program)) / _SEARCH_SHARE

    def skip_reason(
        self, job: Task, compiled: Callable[[], ir.Program], seconds_to_beat: float = math.inf
    ) -> str | None:
        if job.program.n_wires < FEWEST_WIRES:
            return f"it is tried on {FEWEST_WIRES} wires or more"
        translating = _translating_seconds(job.program)
        if (allowance := _SEARCH_SHARE * seconds_to_beat - translating) <= 0:
            return "it would gain too little to plan, unless it is named"
        if limit := programs.exceeded_limit(program := compiled()):
            return limit
        allowance = min(allowance, _LONGEST_SEARCH + translating)
        string_seconds = _STRING_SECONDS * (1 + program.n_wires / 256)
        if programs.count_entries(program) * _ENTRY_SECONDS > allowance:
            return "its transfer matrices are too large to gain, unless it is named"
        for part in programs.parts_of(program):
            if not isinstance((plans := self._plans(part.program)).get(Limits()), PropagationPlan):
                budgets = allowance / string_seconds, allowance / _ENTRY_SECONDS
                try:
                    plans[Limits()] = PropagationPlan(self._steps(part.program), Limits(), *budgets)
                except TooLarge as error:
                    return f"{error}, and grows further only if it is named"
        return None

    def _kernel_cost(self, task: Task, gradient: str | None) -> Cost:
        if isinstance(plan := self._find_plan(task.program), _Refusal):
            return Cost(math.inf, plan.bytes)
        span = plan.span(gradient is not None)
        lanes, groups, portion = LaneGrouping.of(task, span)
        each = (1e-9 + 2e-10 * lanes) * len(plan.recording.entries) + 1e-9 * lanes * span
        seconds = 1.5e-4 + each * task.jets**1.6 * -(-groups // torch.get_num_threads())
        return Cost(seconds * (3 if gradient else 1), 8 * lanes * portion * task.jets * span)

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        parts = self._parts(task.program)
        seconds, needed = products.estimate(task, gradient)
        rows = 1 if len(task.shared) == len(task.program.input_sizes) else task.rows
        for part in parts:
            cost = self._kernel_cost(task.with_program(part.program), gradient)
            if cost.seconds == math.inf:
                return cost
            features = features_of(part.program).n_computed
            factors = rows * task.jets * len(self._steps(part.program).factors)
            built = rows * task.jets * features * (FeatureInput not in task.program.kinds)
            outputs = task.rows * task.jets * sum(part.program.output_sizes)
            seconds += cost.seconds + 5e-4 * bool(features) + 5e-8 * built + 1e-8 * outputs
            needed += cost.bytes + 40 * (factors + outputs) + _FEATURE_BYTES * built
        return Cost(seconds, needed)

    def _start(self, task: Task, factors: np.ndarray, keeps: bool) -> Run:
        return PlannedRun(self._plan(task.program), task, factors, keeps)

    def _report(self, task: Task, run: Run) -> None:
        """Warn of what a forward pass has dropped."""

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        program = task.program
        run = self._start(task, self._steps(program).factors.values(task, inputs), keep)
        columns = run.forward()
        self._report(task, run)
        outputs = [*readouts.outputs_of(program.readouts, columns)]
        for readout, output in zip(program.readouts, outputs, strict=True):
            if isinstance(readout, ir.Probabilities):  # rounding can make a probability negative
                output[:, 0][(output[:, 0] < 0) & (output[:, 0] > -1e-12)] = 0
        results = [from_array(*pair, task.dtype) for pair in zip(outputs, task.shapes, strict=True)]
        if keep and run.is_whole:
            return results, run
        run.release()
        return results, None

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        program, factors = task.program, self._steps(task.program).factors
        run = memo or self._start(task, factors.values(task, inputs), True)
        given = [each.astype(float) for each in as_arrays(task, cotangents, program.output_sizes)]
        by_factor = run.backward(readouts.column_cotangents(program.readouts, given))
        run.release()
        return factors.gradients(task, inputs, run.factors, by_factor)

    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        assert run_kernel is not None
        rows, outputs = as_rows(task, inputs, task.program.input_sizes), dict[int, Tensor]()
        for part in self._parts(task.program):
            given, own = rows, task.resized(task.rows, task.jets, part.program)
            if (features := features_of(part.program)).size:
                source = task.with_program(part.source)._replace(shared=find_shared(task, inputs))
                given = [*rows, features.build(source, inputs)]
            own = own._replace(shared=find_shared(own, given))
            for index, output in zip(part.indices, run_kernel(own, given, False), strict=True):
                if isinstance(task.program.readouts[index], ir.Moments):
                    output = programs.expanded(task.program, index).finish(output, rows)
                outputs[index] = output.reshape(task.shapes[index])
        return [outputs[index] for index in range(len(outputs))]


SIMULATOR = PauliSimulator()
