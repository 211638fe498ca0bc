"""The Simulator contract on density matrices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
from torch import Tensor

from qtorch.devices import hardware, moments, products, shots
from qtorch.devices import program as ir
from qtorch.devices.density.plan import Plan
from qtorch.devices.density.run import Run
from qtorch.devices.simulator import BACKPROP, SHIFT, Abilities, Cost, Simulator, Sweep, Tally, Task
from qtorch.devices.tensors import as_rows

_WORKING_COPIES = 4
_OPERATIONS = frozenset(get_args(ir.Operation)) - {ir.Rotation, ir.Evolution, ir.Preparation}


def _plan(program: ir.Program) -> Plan:
    return program.derive(Plan, lambda: Plan(program))


def _run(task: Task, inputs: Sequence[Tensor]) -> Run:
    task, inputs = products.as_inputs(task, inputs)
    dtype = hardware.dtype_for_products(task.device, task.dtype)
    rows = [each.to(task.device, dtype) for each in as_rows(task, inputs, task.program.input_sizes)]
    return Run(task._replace(dtype=dtype), _plan(task.program), rows)


class DensitySimulator(Simulator):
    name = "density"
    abilities = Abilities(
        {BACKPROP: _OPERATIONS, SHIFT: _OPERATIONS},
        frozenset(get_args(ir.Readout)) - {ir.Amplitudes},
        devices=None,
        operation_seconds=5e-5,
    )

    def subject(self, program: ir.Program) -> str:
        return f"the density matrices of {program.n_wires} qubits"

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        building, task = products.estimate(task, gradient), products.with_inputs(task)
        program, plan, rows = task.program, _plan(task.program), task.rows
        numbers = _WORKING_COPIES * plan.peak_numbers + (plan.total_numbers if gradient else 0)
        numbers += 3 * sum(n for used, n in plan.factor_numbers.items() if not used <= task.shared)
        for readout in program.readouts:
            if isinstance(readout, ir.Moments):
                images = moments.count_images(readout) if gradient else 1
                numbers += 8 * readout.count * images << 2 * len(ir.read_wires(readout))
        further = 4 * task.output_bytes
        if program.shots is not None:
            rows = min(rows, self.rows_at_once(program))
            further = shots.result_bytes(task) + (rows * shots.DRAW_BYTES << len(plan.read))
        itemsize = task.jets * hardware.dtype_for_products(task.device, task.dtype).itemsize
        visited = min(task.rows * itemsize * plan.total_numbers, 1 << 200)
        seconds = 2e-4 * (len(program.operations) + 10)
        seconds += visited * (1e-9 if task.device.type == "cpu" else 1e-11)
        seconds = seconds * (4 if gradient else 1) + building.seconds
        return Cost(seconds, rows * numbers * itemsize + further + building.bytes)

    def answer(self, task: Task, inputs: Sequence[Tensor], sweep: Sweep | None) -> Sequence[Tensor]:
        run, outputs = _run(task, inputs), []
        for readout, shape in zip(task.program.readouts, task.shapes, strict=True):
            output = run.read(readout).to(task.dtype).expand(task.rows, -1).contiguous()
            outputs.append(output if isinstance(readout, ir.OwnState) else output.reshape(shape))
        return outputs

    def draw(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[Tally]:
        run = _run(task, [tensor.detach() for tensor in inputs])
        for basis in shots.bases_of(task.program):
            probabilities = run.probabilities(basis.letters).expand(task.rows, -1)
            yield shots.draw(probabilities.numpy(force=True), task.program.shots or 1, random)

    def fidelities(self, left: Tensor, right: Tensor) -> Tensor:
        return hardware.matmul(left, right.mT)


SIMULATOR = DensitySimulator()
