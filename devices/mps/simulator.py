"""Exact matrix product state (MPS) simulation: the "mps" simulator.

    psi(s_0, ..., s_n-1) = A_0[s_0] A_1[s_1] ... A_n-1[s_n-1]

The n wires are placed on a chain of sites, not always in their own order (`sites_of`). Here s_k is
the bit of the wire at site k, and psi is the amplitude. Site k has a complex tensor A_k of shape
(left bond, 2, right bond), for each row (a sample of the flattened batch). A gate is applied as a
matrix product operator (MPO), and readouts such as expectation values contract the state with its
conjugate. Schollwoeck, arXiv:1008.3477, reviews MPS and MPOs.

Nothing is truncated or decomposed, so the bond dimensions follow from the circuit's structure, and
the whole run is one fixed network of contractions (plan.py) with derivatives of every order. This
module estimates that network's cost and picks what runs it. The compiled kernel (launcher.py) needs
the CPU, only GATES and KERNEL_READOUTS, no shots, and a gradient method other than BACKPROP. It
then runs if its estimated time for one row is under 1.5 times that of torch (eager.py), which runs
everything else. truncated.py is the approximate counterpart.

The kernel computes on jets, hyper-dual numbers whose 2**k components hold a value and all its mixed
derivatives along k directions. A program's inputs are real, of shape (rows or 1, jets, size), and a
readout's output holds (rows, jets, size) real numbers. In both, a complex number is a
(real, imaginary) pair.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import gpu_costs, hardware, ir, memory, products, shots
from qtorch.devices.contraction.launcher import TapeRunner
from qtorch.devices.contraction.network import NetworkTooLarge
from qtorch.devices.lanes import LaneGrouping
from qtorch.devices.mps import eager, overlaps, sampling
from qtorch.devices.mps.bipartitions import (
    BondEnvironments,
    bipartitions,
    find_cuts,
    with_bond_shapes,
)
from qtorch.devices.mps.order import bond_bits, find_sites, outgrows
from qtorch.devices.mps.plan import ContractionPlan
from qtorch.devices.mps.readouts import count_crossings
from qtorch.devices.simulator import (
    ADJOINT,
    BACKPROP,
    CPU,
    SHIFT,
    AdjointSimulator,
    Capabilities,
    Cost,
    KernelCall,
    OutcomeCounts,
    Task,
)

FEWEST_WIRES = 10
"""The automatic choice, `simulator="auto"`, does not try this simulator on fewer wires."""

_TOO_WIDE_FOR_DENSE = 40
"""From this many wires on, no dense statevector competes."""

_NO_SMALLER = "it would be no smaller than a dense state"

GATES = frozenset(get_args(ir.Gate)) | {ir.PauliGadget, ir.StatePreparation}
OPERATIONS = GATES | {ir.FusedMatrix}
KERNEL_READOUTS = frozenset(
    {ir.Expectations, ir.Probabilities, ir.Amplitudes, ir.ReducedDensityMatrix}
)
_TAPE_READOUTS = KERNEL_READOUTS | {BondEnvironments}

TABLE_BYTES = 200
"""The bytes of index tables for each output number."""

EAGER_CROSSINGS, CROSSING_BYTES = 1 << 14, 1500
"""A crossing extends a readout's partial contraction, or environment, over one site. Readouts with
more crossings than EAGER_CROSSINGS, plus 8 per wire, are slow to plan. Their cost is estimated from
that count, and they are planned only if they run. Planning takes CROSSING_BYTES per crossing."""


def sites_of(program: ir.Program) -> list[int]:
    """Return each wire's site, that is its position in the MPS."""
    return program.derive(find_sites, lambda: find_sites(program))


def _cuts_of(program: ir.Program) -> dict[int, int]:
    """Return the cut of each readout that a bond serves, by the readout's index."""
    return program.derive(
        find_cuts, lambda: find_cuts(program, sites_of(program)) if bipartitions(program) else {}
    )


def _other_readouts(program: ir.Program) -> list[ir.Readout]:
    """Return the readouts that no bond serves."""
    return [each for index, each in enumerate(program.readouts) if index not in _cuts_of(program)]


def _many_crossings(program: ir.Program) -> int:
    """Return how many sites the readouts' environments cross, or 0 if they are quick to plan.

    It is also 0 with shots, and on fewer than _TOO_WIDE_FOR_DENSE wires.
    """

    def count() -> int:
        if program.shots is not None or program.n_wires < _TOO_WIDE_FOR_DENSE:
            return 0
        total = count_crossings(_other_readouts(program), sites_of(program))
        return total if total > EAGER_CROSSINGS + 8 * program.n_wires else 0

    return program.derive(_many_crossings, count)


def find_plan(program: ir.Program, max_multiplications: float = math.inf) -> ContractionPlan | int:
    """Return the contraction plan or, if it is too large to build, about its number of entries.

    It is too large if one tensor is, or if a row takes over `max_multiplications` complex products.
    """

    def build() -> ContractionPlan | int:
        needed, subject = CROSSING_BYTES * _many_crossings(program), "the tables of these readouts"
        memory.require(needed, CPU, subject, "measure fewer far-apart wires at once")
        try:
            plan = program.derive(
                ContractionPlan,
                lambda: ContractionPlan.of(program, sites_of(program), max_multiplications),
            )
            # The kernel is called with the plan's own program, which must not be planned again.
            return plan.program.derive(ContractionPlan, lambda: plan)
        except NetworkTooLarge as error:
            bits = [0, *bond_bits(program, sites_of(program)).tolist(), 0]
            return max(error.entries, sum(2 << a + b for a, b in pairwise(bits)))

    return program.derive((find_plan, max_multiplications), build)


def _plan(program: ir.Program) -> ContractionPlan:
    if isinstance(plan := find_plan(program), int):
        raise memory.InsufficientMemoryError(f"its bonds need {memory.format_bytes(16 * plan)}")
    return plan


def _counted_cost(task: Task, gradient: str | None) -> Cost | None:
    """Estimate a task from its count of crossings if it is slow to plan, or else return None."""
    program = task.program
    if program.has_derived((find_plan, math.inf)) or not (count := _many_crossings(program)):
        return None
    state = find_plan(
        program.derive(_counted_cost, lambda: program.with_moments([()] * len(program.moments)))
    )
    if isinstance(state, int):
        return None
    passes = 3 if gradient else 1
    entries = sum(state.network.sizes) + 3 * count * state.bond_dimension**2
    multiplications = state.network.multiplications + 4 * count * state.bond_dimension**3
    seconds = 6e-8 * count + 1e-9 * task.rows * multiplications
    lanes, _, portion = LaneGrouping.of(task, 3 * entries)
    rows = lanes * portion if task.device.type == "cpu" and gradient != BACKPROP else 4 * task.rows
    outputs = sum(each.size for each in _other_readouts(program))
    outputs += 4 * len(_cuts_of(program)) * state.bond_dimension**2
    needed = CROSSING_BYTES * count + 24 * rows * task.jets * entries
    needed += (TABLE_BYTES + 4 * task.rows * task.jets * task.dtype.itemsize) * outputs
    return Cost(passes * task.jets * seconds, needed)


def _kernel_seconds(plan: ContractionPlan, task: Task) -> float:
    """Estimate a forward pass on the compiled kernel."""
    lanes, groups, _ = LaneGrouping.of(task, 0)
    each = 3e-8 * len(plan.steps) + (9e-10 + 1e-10 * lanes) * plan.multiplications
    each += 1e-9 * lanes * plan.size
    return 4e-5 + each * task.jets**1.6 * -(-groups // torch.get_num_threads())


def torch_seconds(plan: ContractionPlan, task: Task) -> float:
    """Estimate a forward pass by torch operations."""
    per_product = gpu_costs.multiply_add_seconds(task.device, on_cpu=2e-10, efficiency=0.05)
    per_entry = gpu_costs.traffic_seconds(task.device, on_cpu=2e-8, n_bytes=200)
    work = (per_product * plan.multiplications + per_entry * plan.size) * task.rows * task.jets
    launching = gpu_costs.launch_seconds(task.device, 10 * (len(plan.batches) + 3))
    return launching + 2e-6 * len(plan.steps) + work


def torch_bytes(plan: ContractionPlan, task: Task, gradient: str | None) -> int:
    itemsize = hardware.matmul_dtype(task.device, task.dtype).itemsize
    return (16 if gradient else 8) * task.rows * task.jets * plan.size * itemsize


def sampling_cost(task: Task, bond: int, rows: int) -> Cost:
    """Estimate the sampling of the shots from a finished MPS, with `rows` rows at a time."""
    program = task.program
    vectors = sampling.count_vectors(program, bond)
    steps = program.n_wires * len(shots.bases_of(program))
    seconds = steps * (1e-4 + task.rows * vectors * (2e-7 + 2e-8 * bond + 1e-9 * bond**2))
    held = vectors * (200 * bond + 16 * program.n_wires) + 80 * program.n_wires * bond**2
    return Cost(seconds, rows * held + shots.result_bytes(task))


class MpsSimulator(AdjointSimulator):
    """An untruncated matrix product state, with exact derivatives of every order."""

    name = "mps"
    capabilities = Capabilities(
        dict.fromkeys((ADJOINT, BACKPROP, SHIFT), OPERATIONS | {ir.Snapshot}),
        frozenset(get_args(ir.Readout)) - {ir.StateBuffer},
        devices=None,
        operation_seconds=1e-7,
        adjoint_ops=GATES | _TAPE_READOUTS | {ir.Snapshot},
        has_shots=True,
    )

    def describe_memory(self, program: ir.Program) -> str:
        return f"the matrix-product states of {program.n_wires} qubits"

    def skip_reason(
        self, job: Task, compiled: Callable[[], ir.Program], seconds_to_beat: float = math.inf
    ) -> str | None:
        program, n_wires = job.program, job.program.n_wires
        if n_wires < FEWEST_WIRES:
            return f"it is tried on {FEWEST_WIRES} wires or more"
        prepared = [program.input_sizes[each.source] for each in program.preparations]
        spectra = bipartitions(program)
        sizes = [size for index, size in enumerate(program.output_sizes) if index not in spectra]
        if max([*prepared, *sizes, 0]) >> n_wires - 1:
            return _NO_SMALLER
        lowered = products.with_inputs(job._replace(program=compiled())).program
        if spectra and any(each.size >> n_wires - 1 for each in _other_readouts(lowered)):
            return _NO_SMALLER
        # A dense statevector takes under one multiplication per amplitude and gate.
        max_multiplications = (len(lowered.operations) + 16) << lowered.n_wires
        # An expectation value takes at least 3 D**3 multiplications at a bond of dimension D.
        max_cubes = (
            max_multiplications // 3 if lowered.readout_kinds == {ir.Expectations} else math.inf
        )
        if lowered.n_wires < _TOO_WIDE_FOR_DENSE and (
            (not lowered.shots and outgrows(lowered, sites_of(lowered), max_cubes))
            or isinstance(find_plan(lowered, max_multiplications), int)
        ):
            return "its bonds grow too large to gain, unless it is named"
        return None

    def _uses_kernel(self, task: Task) -> bool:
        """Return whether the compiled kernel runs the task, rather than torch.

        The choice ignores the rows and the jets, so that `vmap` and higher orders cannot change it.
        """
        program = task.program
        if (
            task.device.type != "cpu"
            or program.shots
            or not program.readout_kinds <= _TAPE_READOUTS
        ):
            return False
        plan, alone = find_plan(program), task._replace(rows=1, jets=1)
        return not isinstance(plan, int) and program.derive(
            _kernel_seconds, lambda: _kernel_seconds(plan, alone) < 1.5 * torch_seconds(plan, alone)
        )

    def kernel_covers(self, task: Task) -> bool:
        return (
            super().kernel_covers(task)
            and self._uses_kernel(task)
            and _plan(task.program).program is task.program
        )

    def rows_at_once(self, program: ir.Program) -> int:
        plan = _plan(products.with_inputs(Task(program, 1, 1, torch.double, CPU)).program)
        return sampling.rows_at_once(program, plan.size, plan.bond_dimension)

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        building, whole, task = products.estimate(task, gradient), task, products.with_inputs(task)
        if (counted := _counted_cost(task, gradient)) is not None:
            return Cost(counted.seconds + building.seconds, counted.bytes + building.bytes)
        if isinstance(plan := find_plan(task.program), int):
            return Cost(math.inf, 2 * task.rows * task.jets * plan * task.dtype.itemsize)
        program, task = plan.program, task.with_program(plan.program)
        if program.shots is not None:
            rows = min(task.rows, self.rows_at_once(whole.program))
            seconds, needed = sampling_cost(task, plan.bond_dimension, rows)
            needed += torch_bytes(plan, task._replace(rows=rows), None)
            return Cost(seconds + torch_seconds(plan, task), needed + building.bytes)
        if gradient != BACKPROP and self._uses_kernel(task):
            places = (3 if gradient else 2) * plan.size + 2 * sum(program.output_sizes)
            lanes, _, portion = LaneGrouping.of(task, places)
            seconds, needed = _kernel_seconds(plan, task), 8 * lanes * portion * task.jets * places
        else:
            seconds, needed = torch_seconds(plan, task), torch_bytes(plan, task, gradient)
        if ir.NativeState in program.readout_kinds:
            padded = task.rows * program.n_wires * 4 * plan.bond_dimension**2
            seconds += 1e-5 * program.n_wires + 1e-8 * padded
            needed += 8 * padded * task.dtype.itemsize
        needed += 4 * task.output_bytes + TABLE_BYTES * sum(program.output_sizes)
        return Cost(seconds * (3 if gradient else 1) + building.seconds, needed + building.bytes)

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        runner = TapeRunner(_plan(task.program), task, keep)
        outputs = runner.forward(inputs)
        if keep and runner.is_whole:
            return outputs, runner
        runner.release()
        return outputs, None

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        runner = memo or TapeRunner(_plan(task.program), task, True)
        gradients = runner.backward(inputs, cotangents, runner is memo)
        runner.release()
        return gradients

    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        task, inputs = products.as_inputs(task, inputs)
        plan = _plan(task.program)
        task = with_bond_shapes(task, plan.program)
        if run_kernel is not None and self.kernel_covers(task):
            return run_kernel(task, inputs, False)
        if ir.NativeState in task.program.readout_kinds:
            return [eager.native_state(plan, task, inputs)] * len(task.shapes)
        outputs = eager.read(plan, task, inputs)
        return [output.reshape(shape) for output, shape in zip(outputs, task.shapes, strict=True)]

    def sample(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[OutcomeCounts]:
        task, inputs = products.as_inputs(task, inputs)
        plan = _plan(task.program)
        pairs = (site.numpy(force=True) for site in eager.final_sites(plan, task, inputs))
        tensors = [each.astype(float, order="C").view(complex)[..., 0] for each in pairs]
        return sampling.sample(task.program, tensors, plan.sites, random)

    def fidelities(self, left: Tensor, right: Tensor) -> Tensor:
        """Return |<left_i|right_j>|**2 for each row i and j, of shape (left rows, right rows).

        Both arguments are MPS whose bonds are padded with zeros to one dimension, of shape
        (rows, sites, left bond, bit, right bond, real or imaginary).
        """
        return overlaps.fidelities(left, right)

    def fidelity_seconds(self, task: Task, m: int, n: int) -> float:
        bond = _plan(products.with_inputs(task).program).bond_dimension
        return overlaps.estimate_seconds(task, bond, m, n)


SIMULATOR = MpsSimulator()
