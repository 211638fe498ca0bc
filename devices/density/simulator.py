"""Exact simulation of noisy circuits on density matrices, by Pauli transfer matrices.

A state of n qubits is its 4**n real coefficients in the basis of the Pauli strings P, and a gate or
channel E acts on those by its real Pauli transfer matrix R:

    rho = sum_P c[P] P / 2**n,    c[P] = trace(P rho)
    c -> R c,                     R[P, Q] = trace(P E(Q)) / 2**n

So <P> is one entry of c, and a partial trace keeps the entries that have I on the traced qubit. See
"Pauli Transfer Matrices", arXiv:2411.00526, for the representation.

The coefficients are one tensor (rows or 1, 4, ..., 4), where a row is one sample of the batch, and
1 means that all rows are equal. Each active qubit has an axis (I, X, Y, Z), and each classical bit
an axis of its 2 probabilities. A wire, which is a qubit or a bit, is active from its first
operation to its last one, or to the end if a readout (a requested output) reads it. A given start
state makes all qubits active at once.

The program's inputs are real tensors (rows or 1, jets, size), and its outputs hold
(rows, jets, size) numbers, with complex numbers as (real, imaginary) pairs. `jets` counts
derivative components, and is 1 outside the kernel. The kernel's inputs are the flattened
coefficients, and then flattened stacks (matrices, 16, 16) of R. Its output is the new coefficients.
With shots, it gives each measurement basis's probabilities, (rows, 2**measured wires), to shots.py.

plan.py fuses the operations on one or two wires into channels, factors.py builds their matrices,
and run.py applies them. lindblad.py applies open and wide evolutions, and readouts.py reads the
state. On the CPU, consecutive two-qubit channels go to the compiled kernel.py. A
channel may have no inverse, so gradients use checkpointing instead of uncomputing the state.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numpy as np
from torch import Tensor

from qtorch.devices import gpu_costs, hardware, ir, moments, products, shots
from qtorch.devices.density import lindblad
from qtorch.devices.density.checkpointing import arena_bytes, checkpoint_plan_of
from qtorch.devices.density.launcher import DensityLauncher
from qtorch.devices.density.operation import PauliTransferMatrices
from qtorch.devices.density.plan import DensityPlan
from qtorch.devices.density.run import DensityRun
from qtorch.devices.density.schedule import layout_of
from qtorch.devices.overlaps import gram_seconds
from qtorch.devices.simulator import (
    ADJOINT,
    BACKPROP,
    SHIFT,
    AdjointSimulator,
    Capabilities,
    Cost,
    KernelCall,
    OutcomeProbabilities,
    Task,
)
from qtorch.devices.tensors import as_rows

_LOWERED = ir.STRUCTURED | {ir.PauliGadget, ir.StatePreparation}
_OPERATIONS = frozenset(get_args(ir.Operation)) - _LOWERED


def _plan(program: ir.Program) -> DensityPlan:
    return program.derive(DensityPlan, lambda: DensityPlan(program))


def _run(task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None) -> DensityRun:
    task, inputs = products.as_inputs(task, inputs)
    dtype = hardware.matmul_dtype(task.device, task.dtype)
    rows = [each.to(task.device, dtype) for each in as_rows(task, inputs, task.program.input_sizes)]
    return DensityRun(task._replace(dtype=dtype), _plan(task.program), rows, run_kernel)


def _kernel_seconds(task: Task, sizes: list[int]) -> float:
    return 1e-4 + 1e-10 * min(task.rows * task.jets**2 * task.dtype.itemsize * sum(sizes), 1 << 200)


def _estimate_kernel(task: Task, gradient: str | None) -> Cost:
    """Return the cost of a program that is one PauliTransferMatrices operation."""
    program, itemsize = task.program, task.dtype.itemsize
    sizes = layout_of(program).sizes
    needed = arena_bytes(task, sizes, bool(gradient)) + task.output_bytes
    if gradient:
        needed += task.rows * task.jets * program.input_sizes[0] * itemsize
    return Cost(_kernel_seconds(task, sizes) * (4 if gradient else 1), needed)


def _light_cone(operations: Sequence[ir.Operation]) -> set[int]:
    """Return the wires in the light cone of the first operation that has several wires."""
    reached: set[int] = set()
    for each in operations:
        if len(wires := each.wires) > 1 and not (reached and reached.isdisjoint(wires)):
            reached.update(wires)
    return reached


class DensitySimulator(AdjointSimulator):
    """`evaluate` runs a whole circuit. `forward` and `backward` run only its kernel calls."""

    name = "density"
    capabilities = Capabilities(
        {
            ADJOINT: _OPERATIONS,
            BACKPROP: _OPERATIONS - {ir.Evolution, ir.Lindblad},
            SHIFT: _OPERATIONS,
        },
        frozenset(get_args(ir.Readout)) - {ir.Amplitudes},
        devices=None,
        operation_seconds=5e-5,
        adjoint_ops=frozenset({PauliTransferMatrices, lindblad.LindbladSlices, ir.StateBuffer}),
        has_shots=True,
    )

    def describe_memory(self, program: ir.Program) -> str:
        return f"the density matrices of {program.n_wires} qubits"

    def least_seconds(self, job: Task) -> float:
        """Bound the time from below by the size of the state at the middle gate.

        A wire that lies in both the past and the future light cone of that gate is active there.
        """
        operations, middle = job.program.operations, len(job.program.operations) // 2
        # On 10 wires or fewer the state is too small to be worth the search.
        most = 8 * job.program.n_wires**2 if job.program.n_wires > 10 else 0
        before, after = operations[middle::-1][:most], operations[middle:][:most]
        numbers = 4.0 ** min(len(_light_cone(before) & _light_cone(after)), 100)
        rate = gpu_costs.traffic_seconds(job.device, on_cpu=1e-10, n_bytes=10)
        return super().least_seconds(job) + rate * job.rows * job.dtype.itemsize * numbers

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        if PauliTransferMatrices in task.program.kinds:
            return _estimate_kernel(task, gradient)
        if lindblad.LindbladSlices in task.program.kinds:
            return lindblad.estimate_kernel(task, bool(gradient))
        building, task = products.estimate(task, gradient), products.with_inputs(task)
        program, plan, rows = task.program, _plan(task.program), task.rows
        checkpoint_plan = checkpoint_plan_of(
            program, plan, task.device.type == "cpu" and gradient != BACKPROP
        )
        numbers = checkpoint_plan.working + (checkpoint_plan.kept(task) if gradient else 0)
        numbers += 6 * sum(n for used, n in plan.factor_numbers.items() if not used <= task.shared)
        for readout in program.readouts:
            if isinstance(readout, ir.Moments):
                images = moments.count_images(readout) if gradient else 1
                numbers += 8 * readout.count * images << 2 * len(ir.read_wires(readout))
        numbers += 8 * sum(each.size for each in plan.needed.values())
        further = 4 * task.output_bytes
        if program.shots is not None:
            rows = min(rows, self.rows_at_once(program))
            further = shots.result_bytes(task) + (rows * shots.SAMPLE_BYTES << len(plan.read_wires))
        itemsize = task.jets * hardware.matmul_dtype(task.device, task.dtype).itemsize
        visited = min(task.rows * itemsize * checkpoint_plan.total, 1 << 200)
        launches = 2 * len(program.operations) + 20 * (len(checkpoint_plan.stages) + 10)
        seconds = gpu_costs.launch_seconds(task.device, launches)
        seconds += visited * gpu_costs.traffic_seconds(task.device, on_cpu=1e-9, n_bytes=10)
        seconds += sum(_kernel_seconds(task, sizes) for sizes in checkpoint_plan.kernel_sizes)
        arenas = (arena_bytes(task, each, bool(gradient)) for each in checkpoint_plan.kernel_sizes)
        series = [
            step.estimate(task._replace(rows=rows), size, bool(gradient))
            for step, size in plan.lindblad_steps
        ]
        further += max([*arenas, *[each.bytes for each in series]], default=0)
        shared = sum(n for used, n in plan.factor_numbers.items() if used <= task.shared)
        further += 2 * shared * itemsize
        seconds = seconds * (4 if gradient else 1) + building.seconds
        seconds += sum(each.seconds for each in series)
        return Cost(seconds, rows * numbers * itemsize + further + building.bytes)

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        if lindblad.LindbladSlices in task.program.kinds:
            run = lindblad.LindbladRun(task, inputs)
            return [run.forward(keep)], run if keep else None
        launcher = DensityLauncher(task, inputs, keep, False)
        return [launcher.forward()], launcher if launcher.keeps else None

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        if lindblad.LindbladSlices in task.program.kinds:
            memo = memo or lindblad.LindbladRun(task, inputs)
        return (memo or DensityLauncher(task, inputs, False, True)).backward(inputs, cotangents)

    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        outputs = _run(task, inputs, run_kernel).outputs()
        return [each if each.dtype == task.dtype else each.to(task.dtype) for each in outputs]

    def sample(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[OutcomeProbabilities]:
        run = _run(task, inputs, self.run_kernel)
        for basis in shots.bases_of(task.program):
            probabilities = run.reader.probabilities(basis.letters).expand(task.rows, -1)
            yield OutcomeProbabilities(probabilities, tuple(reversed(range(len(basis.letters)))))

    def fidelities(self, left: Tensor, right: Tensor) -> Tensor:
        """Return trace(rho_i sigma_j), of shape (a, b), for all pairs from two lists of states.

        `left` (a, 4**n) and `right` (b, 4**n) are NativeState outputs, which hold c / 2**(n / 2).
        """
        return hardware.matmul(left, right.mT)

    def fidelity_seconds(self, task: Task, m: int, n: int) -> float:
        return gram_seconds(m, n, 4**task.program.n_wires, 1, task.dtype, task.device)


SIMULATOR = DensitySimulator()
