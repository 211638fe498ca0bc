"""Dense statevector simulation with the adjoint method, in fused Triton kernels for CUDA.

The state psi is a real tensor of shape (rows, 2 * 2**n_wires), in (real, imaginary) pairs, where a
row is one sample of the batch. The circuit is cut into passes. In a pass, each thread block loads a
tile of up to 2**TILE_BITS amplitudes into registers, applies many gates, and stores the tile.

For a real loss L, the costate is lambda = dL/dRe(psi) + i dL/dIm(psi), which is 2 H psi for
L = <psi|H|psi>. The adjoint method undoes the gates on psi and lambda, from last to first. A
rotation exp(-i t P / 2) about a Pauli string P has the gradient dL/dt = Im <lambda|P|psi> / 2, with
both vectors taken just after it and restricted to where its controls hold. No earlier state is
stored, so at any depth memory holds two states per row, and the temporaries of the readouts
(Jones and Gacon, arXiv:2009.02823).

A thread holds up to 16 amplitudes of the tile, and applies the gates of up to four wires to them.
Then the threads exchange amplitudes through shared memory, to bring other wires into registers.

For second derivatives and forward mode, each number is a dual number, with jets = 2 components. A
task with more, for higher derivatives, falls back to the `torch` simulator. Each input and its
gradient hold (rows or 1, jets, input size) reals, where one row is shared by the batch. Each output
and its cotangent dL/d(output) hold (rows, jets, output size) reals.

This module handles devices, estimates, and the splitting of a batch into portions of rows.

    plan.py           encodes a program as tables
    layout.py         plans which thread holds which amplitudes
    launches.py       launches the kernels in order
    angles.py         kernels from inputs to gate matrices, and back to gradients
    tiles.py          kernels that apply and undo gates, by the functions of registers.py
    paulis.py         kernels for expectation values and their costate
    probabilities.py  kernels for probabilities and their costate
    jets.py           the kernels' dual numbers
    trial.py          the self-test before first use
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from qtorch.devices import gpu_costs, hardware, ir, products
from qtorch.devices.dense import stages
from qtorch.devices.dense.simulator import CAPABILITIES, DenseSimulator
from qtorch.devices.ir import Program
from qtorch.devices.simulator import Cost, Simulator, Task
from qtorch.devices.tensors import as_gradient, as_rows, portions, take_rows
from qtorch.devices.torch_ops.simulator import SIMULATOR as GENERAL
from qtorch.devices.triton_kernels import trial
from qtorch.devices.triton_kernels.layout import MOST_LANE_BITS
from qtorch.devices.triton_kernels.plan import Marginal, TileShape, TritonPlan, inner_wires

TILE_BITS = 11
"""A tile has at most 2**11 amplitudes of a row."""

THREAD_BYTES = 128
"""A thread holds so much of the state, which is 16 amplitudes in float32.

It holds more if that would be under four amplitudes, or if the tile would need too many threads.
"""

MOST_JETS = 2
"""The kernels carry one tangent, which gives second derivatives."""

WORKING_BYTES = 1 << 30
"""A batch runs in portions of about this size, and of at least one row.

The final states are kept for `backward` if there is one portion and a row's state is no larger than
this. Otherwise `backward` computes them again.
"""


def is_installed() -> bool:
    return find_spec("triton") is not None


def _is_interpreted() -> bool:
    import triton  # imported late, like the kernels, since it may not be installed

    return bool(triton.knobs.runtime.interpret)


def _readable(task: Task, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    """Return contiguous tensors of shape (rows or 1, jets, size), which a kernel can read."""
    result = []
    for tensor in as_rows(task, [each.detach() for each in tensors], sizes):
        if tensor.dtype != task.dtype or tensor.device != task.device:
            raise TypeError(
                f"expected {task.dtype} on {task.device}; got {tensor.dtype} on {tensor.device}"
            )
        # The address is 0 for the lazy zeros that forward mode makes.
        if not tensor.data_ptr() or not tensor.is_contiguous() or tensor.is_neg():
            tensor = torch.empty(tensor.shape, dtype=task.dtype, device=task.device).copy_(tensor)
        result.append(tensor)
    return result


def _on(device: torch.device) -> Any:
    """Make `device` current, since Triton launches on the current device's current stream."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _plan(task: Task, shape: TileShape, shared: frozenset[int]) -> TritonPlan:
    arguments = shape, shared, task.jets
    return task.program.derive(
        (TritonPlan, *arguments), lambda: TritonPlan(task.program, *arguments)
    )


def _widths(program: Program) -> tuple[int, int, int]:
    """Return the most wires that a gate needs in its tile, a matrix's most, and the gates' work."""
    matrices = ir.ConstantMatrix, ir.InputMatrix
    widths = [len(each.targets) for each in program.operations if isinstance(each, matrices)]
    inner = max(map(len, map(inner_wires, program.operations)), default=0)
    work = len(program.operations) + sum(2 << width for width in widths)
    return inner, max(widths, default=0), work


def _portion(task: Task, plan: TritonPlan, gradient: bool) -> tuple[int, int]:
    """Return how many rows run at once, and the bytes that each of them takes."""
    program, chunks = task.program, 1 << task.program.n_wires - plan.shape.bits
    parts = [
        1 << program.n_wires - record.summed_bits
        if isinstance(record, Marginal)
        else readout.size * (1 if record is None else chunks)
        for readout, record in zip(program.readouts, plan.readouts, strict=True)
    ]
    # A slot (a fused gate) has a quaternion, and the other matrices are copied.
    entries = sum(program.input_sizes[source] for source in plan.matrix_sources)
    numbers = 4 * plan.n_slots + entries + max(parts, default=0)
    if gradient:  # each tile's overlaps, two copies of their sums, and the inverses' temporaries
        passes = [each for segment in plan.passes for each in segment]
        numbers += 2 * max(each.n_overlaps << each.outer_bits for each in passes)
        numbers += 2 * plan.n_overlaps + 5 * entries
    # A rotation has a cosine, a sine, a tangent and a gradient, in float64.
    per_row = task.jets * numbers * task.dtype.itemsize + 8 * (3 + task.jets) * plan.n_rotations
    per_row += (2 if gradient else 1) * task.state_bytes
    return min(max(WORKING_BYTES // per_row, 1), task.rows), per_row


class _DevicePlan:
    """A task's plan and inputs, with the plan's tables copied to the task's device."""

    def __init__(self, task: Task, shape: TileShape, inputs: Sequence[Tensor]) -> None:
        from qtorch.devices.triton_kernels.launches import DeviceTables

        def copy_tables() -> DeviceTables:
            exact = [torch.from_numpy(each) for each in (plan.integers, plan.reals)]
            rounded = [torch.from_numpy(t).to(task.dtype) for t in (plan.constants, plan.inverses)]
            return DeviceTables(*[each.to(task.device) for each in exact + rounded])

        self._task, self._inputs = task, _readable(task, inputs, task.program.input_sizes)
        shared = frozenset(index for index, each in enumerate(self._inputs) if len(each) == 1)
        self._plan = plan = _plan(task, shape, shared)
        self._tables = task.program.derive((plan, task.device, task.dtype), copy_tables)
        # The tables must outlive the queued kernels, even if the program is dropped.
        if task.device.type == "cuda":
            for table in self._tables:
                table.record_stream(torch.cuda.current_stream(task.device))

    def portions(self, gradient: bool) -> list[slice]:
        return portions(self._task.rows, _portion(self._task, self._plan, gradient)[0])

    def evolve(self, rows: slice) -> Any:
        """Run the gates on a slice of the rows, and return their DeviceStates."""
        from qtorch.devices.triton_kernels.launches import DeviceStates

        task = self._task._replace(rows=rows.stop - rows.start)
        return DeviceStates(task, self._plan, self._tables, take_rows(self._inputs, rows))


def _join(portions: Sequence[Sequence[Any]]) -> Iterator[Tensor]:
    """Concatenate the portions' results along the rows, for each output or gradient."""
    for parts in zip(*portions, strict=True):
        yield torch.cat(parts) if len(parts) > 1 and parts[0] is not None else parts[0]


class TritonSimulator(DenseSimulator):
    """Runs the kernels, or falls back to the `torch` simulator, GENERAL.

    It falls back for jets > 2, and for matrices on more wires than a tile spans. A `job` is a Task
    whose program is not yet compiled for this simulator.
    """

    name = "triton"
    capabilities = CAPABILITIES._replace(devices=("cuda",), fuses_matrices=False)

    def __init__(self, tile_bits: int = TILE_BITS) -> None:
        self._tile_bits = tile_bits

    def find_fault(self, task: Task) -> str | None:
        return None if task.device.type == "meta" else trial.run(self, task.device, task.dtype)

    def skip_reason(
        self, job: Task, compiled: Callable[[], Program], seconds_to_beat: float = math.inf
    ) -> str | None:
        if not is_installed():
            return "the package triton is not installed"
        if trial.has_failed(job.device, job.dtype):
            return "it failed its check"
        if self.delegate(job._replace(program=compiled())) is not self:
            return f"it has no kernel for a matrix on over {TILE_BITS} wires"
        return None

    def least_seconds(self, job: Task) -> float:
        return gpu_costs.TRITON_STEP_SECONDS

    def delegate(self, task: Task) -> Simulator:
        """Return the `torch` simulator if every part of the program would fall back to it."""
        parts = [stage.program for stage in stages.split(products.with_inputs(task).program)]
        subtasks = [task._replace(program=part) for part in parts if isinstance(part, Program)]
        is_fused = (ir.Evolution in each.program.kinds or self._shape(each) for each in subtasks)
        return self if task.program.is_dynamic or any(is_fused) else GENERAL

    def explain_note(self, task: Task) -> str:
        if task.program.shifts is not None:
            return ""
        return 'third and higher derivatives run on "torch"'

    def place(self, device: torch.device) -> torch.device:
        if not is_installed():
            raise ValueError(
                'simulator="triton" needs the package triton, which is not installed; use "auto", '
                '"simd" or "torch"'
            )
        if device.type in ("cuda", "meta") or (device.type == "cpu" and _is_interpreted()):
            return device
        if not torch.cuda.is_available():
            raise ValueError(
                f'simulator="triton" needs a CUDA device, and the devices here are '
                f'{hardware.describe()}; use "auto", "simd" or "torch"'
            )
        return hardware.as_device("cuda")

    def _shape(self, task: Task) -> TileShape | None:
        """Return the shape of the tiles, or None if the kernels cannot run the task."""
        program, bits = task.program, min(self._tile_bits, task.program.n_wires)
        inner, matrix_bits, _ = program.derive(_widths, lambda: _widths(program))
        if task.jets > MOST_JETS or inner > bits:
            return None
        amplitude_bytes = 2 * task.jets * task.dtype.itemsize * (2 if matrix_bits else 1)
        fitting = (THREAD_BYTES // amplitude_bytes).bit_length() - 1  # a matrix's sums are a copy
        return TileShape(bits, min(max(fitting, 2, bits - MOST_LANE_BITS), bits), matrix_bits)

    def estimate_kernel(self, task: Task, gradient: str | None) -> Cost:
        if (shape := self._shape(task)) is None:
            return GENERAL.estimate_kernel(task, gradient)
        program = task.program
        count, per_row = _portion(task, _plan(task, shape, task.shared), bool(gradient))
        # Outputs and gradients exist twice while the portions' results are concatenated.
        needed = count * per_row + 2 * task.output_bytes
        if gradient:
            needed += 2 * task.rows * task.jets * sum(program.input_sizes) * task.dtype.itemsize
        *_, work = program.derive(_widths, lambda: _widths(program))
        seconds = gpu_costs.TRITON_GATE_SECONDS_PER_BYTE * work * task.rows * task.state_bytes
        seconds += gpu_costs.TRITON_STEP_SECONDS
        return Cost(seconds * (1 if gradient else gpu_costs.TRITON_FORWARD_SHARE), needed)

    def forward_gates(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        if (shape := self._shape(task)) is None:
            return GENERAL.forward(task, inputs, keep)
        with _on(task.device):
            plan = _DevicePlan(task, shape, inputs)
            portions, memo = plan.portions(keep), None
            if keep and len(portions) == 1 and task.state_bytes <= WORKING_BYTES:
                memo = plan.evolve(portions[0])
            outputs = _join([(memo or plan.evolve(rows)).outputs() for rows in portions])
            return [o.reshape(s).detach() for o, s in zip(outputs, task.shapes, strict=True)], memo

    def backward_gates(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        if (shape := self._shape(task)) is None:
            return GENERAL.backward(task, inputs, cotangents)
        with _on(task.device):
            weights = _readable(task, cotangents, task.program.output_sizes)
            if memo is not None:
                portions = [memo.gradients(weights)]
            else:
                plan = _DevicePlan(task, shape, inputs)
                portions = [
                    plan.evolve(r).gradients(take_rows(weights, r)) for r in plan.portions(True)
                ]
            return [
                torch.zeros_like(tensor) if gradient is None else as_gradient(gradient, tensor)
                for gradient, tensor in zip(_join(portions), inputs, strict=True)
            ]


SIMULATOR = TritonSimulator()
