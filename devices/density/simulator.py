"""Runs a noisy program as torch operations, which autograd differentiates at every order.

Nothing is ever undone: autograd keeps the state before each fused step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import hardware, memory
from qtorch.devices import program as ir
from qtorch.devices.density import transfer
from qtorch.devices.density.mixture import Mixture
from qtorch.devices.density.plan import (
    Branch,
    Fused,
    Misread,
    Plan,
    Step,
    constant_operators,
    read_wires,
)
from qtorch.devices.simulator import Task
from qtorch.devices.torch_ops import states
from qtorch.devices.torch_ops.angles import AngleMap

_WORKING_COPIES = 4


def _features(kind: str, t: Tensor) -> Tensor:
    if kind == "turn":
        features = [(t / 2).cos(), (t / 2).sin(), t.cos(), t.sin()]
    elif kind == "root":
        # A hair short of 1, or the root's infinite slope would make NaN of finite derivatives.
        features = [t, (1 - t + (t == 1).to(t.dtype) * torch.finfo(t.dtype).eps ** 1.25).sqrt()]
    else:
        features = [t]
    return torch.stack([torch.ones_like(t), *features], -1)


class _Run:
    """Inputs have the shape (rows or 1, 1, size)."""

    def __init__(self, task: Task, plan: Plan, inputs: Sequence[Tensor]) -> None:
        self._task, self._plan, self._inputs = task, plan, inputs
        self._matrices = {}
        for group, (angle_map, parts) in plan.groups.items():
            kind, size, _ = group
            angles = angle_map.apply(inputs, 1, task.dtype, task.device)[:, 0].T
            matrices = _features(kind, angles) @ self._constant(parts)
            self._matrices[group] = matrices.reshape(*angles.shape, size, size).unbind()

    def _constant(self, data: np.ndarray | Sequence[float]) -> Tensor:
        dtype = self._task.dtype
        if np.iscomplexobj(data):
            dtype = dtype.to_complex()
        return states.constant(data, dtype, self._task.device)

    def _angles(self, angles: Sequence[ir.Angle]) -> Tensor:
        return AngleMap(angles, ()).apply(self._inputs, 1, self._task.dtype, self._task.device)[
            :, 0
        ]

    def _misread(self, mixture: Mixture, wire: int) -> Mixture:
        assert self._task.program.misread is not None
        weights = self._angles([ir.Angle(1.0), *self._task.program.misread])[..., None, None]
        parts = self._constant(transfer.MISREAD[self._plan.size(wire)])
        return mixture.transformed((weights * parts).sum(1), (wire,))

    def _operators(self, step: ir.Gate | ir.Kraus) -> Tensor:
        """Return complex operators of shape (rows or 1, count, size, size)."""
        if isinstance(step, (ir.Block, ir.Phase)):
            product = None
            for word, bits, angle in transfer.rotations(step):
                weights = _features("turn", self._angles([angle]))[..., :3, None, None]
                parts = self._constant(transfer.rotation_parts(word, bits))
                matrix = states.scale(weights, parts).sum(2)
                product = matrix if product is None else matrix @ product
            assert product is not None
            return product
        assert not isinstance(step, ir.Flip)
        if not isinstance(step[1], int):
            return self._constant(constant_operators(step).astype(complex)[None])
        size = 1 << len(step.targets)
        matrices = states.to_complex(self._inputs[step[1]]).reshape(1, -1, size, size)
        if isinstance(step, ir.Kraus):
            return matrices
        bits = tuple(bit for _, bit in step.controls)
        active = self._constant(transfer.controlled(np.eye(1), bits, 0))
        idle = self._constant(transfer.controlled(np.zeros((size, size)), bits))
        matrices = states.adjoint(matrices) if step.adjoint else matrices
        spread = states.scale(active[:, None], matrices[..., :, None, :, None])
        return spread.reshape(1, 1, *idle.shape) + idle

    def _branch(self, mixture: Mixture, branch: Branch) -> Mixture:
        tested = sorted({wire for case in branch.cases for wire, _ in case})
        mixture, mask = mixture.fronted(tested), np.zeros([2] * len(tested))
        for case in map(dict, branch.cases):
            mask[tuple(case.get(wire, slice(None)) for wire in tested)] = 1
        met = self._constant(mask.reshape(*mask.shape, *[1] * (len(mixture.wires) - len(tested))))
        taken = Mixture(mixture.tensor * met, mixture.wires)
        for step in branch.steps:
            taken = self._step(taken, step)
        total = taken.fronted(mixture.wires).tensor + mixture.tensor * (1 - met)
        return Mixture(total, mixture.wires)

    def _step(self, mixture: Mixture, step: Step) -> Mixture:
        if isinstance(step, Branch):
            return self._branch(mixture, step)
        if isinstance(step, Misread):
            return self._misread(mixture, *step.wires)
        if not isinstance(step, Fused):
            return mixture.conjugated(self._operators(step), step.wires)
        factors = [self._matrices[group][place] for group, place in step.factors]
        matrix = factors[0] if factors else self._constant(step.constant[None])
        for factor in factors[1:]:
            matrix = factor @ matrix
        return mixture.transformed(matrix, step.wires)

    def _expectations(self, mixture: Mixture, readout: ir.Expectations) -> Tensor:
        sizes = mixture.tensor.shape[1:]
        strides = {wire: math.prod(sizes[axis + 1 :]) for axis, wire in enumerate(mixture.wires)}
        terms = [
            (owner, sum(strides[wire] * "IXYZ".index(letter) for wire, letter in word), weight)
            for owner, each in enumerate(readout.sums)
            for weight, word in each
        ]
        owners, places = states.constant([t[:2] for t in terms], torch.int64, self._task.device).T
        flat = mixture.tensor.reshape(mixture.tensor.shape[0], math.prod(sizes))
        values = flat.index_select(1, places) * self._constant([term[2] for term in terms])
        return values.new_zeros(values.shape[0], readout.size).index_add(1, owners, values)

    def _read(self, mixture: Mixture, readout: ir.Readout) -> Tensor:
        if isinstance(readout, ir.Density):
            return states.to_pairs(mixture.density_matrix(readout.wires).flatten(1))
        mixture = mixture.only(sorted(read_wires(readout)))
        qubits = [wire for wire in mixture.wires if self._plan.size(wire) == 4]
        for wire in qubits if self._task.program.misread else ():
            mixture = self._misread(mixture, wire)
        if isinstance(readout, ir.Expectations):
            return self._expectations(mixture, readout)
        assert isinstance(readout, ir.Probabilities)
        for wire in qubits:
            mixture = mixture.transformed(self._constant(transfer.OUTCOMES), (wire,))
        probabilities = mixture.fronted(readout.wires).tensor.flatten(1)
        return probabilities - probabilities.detach().clamp(max=0)  # rounding can leave -1e-17

    def outputs(self) -> list[Tensor]:
        program, plan = self._task.program, self._plan
        if program.start is None:
            mixture = Mixture(self._constant([1.0]))
        else:
            mixture = Mixture.of_state(
                states.to_complex(self._inputs[program.start]), program.n_wires
            )
        for step, ending in zip(plan.steps, plan.ending, strict=True):
            mixture = self._step(mixture.including(step.wires, plan.size), step).without(ending)
        mixture = mixture.including(plan.read, plan.size)
        return [self._read(mixture, readout) for readout in program.readouts]


class DensitySimulator:
    def place(self, device: torch.device) -> torch.device:
        return device

    def trace(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Compute the outputs in view of autograd."""
        program = task.program
        shared = tuple(
            bool(t.numel() == n) for t, n in zip(inputs, program.input_sizes, strict=True)
        )
        derived, key = program.derived, (Plan, shared)
        plan = derived.get(key) or derived.setdefault(key, Plan(program, shared))
        dtype = hardware.dtype_for_products(task.device, task.dtype)
        if isinstance(task.rows, int):  # torch.compile may leave it symbolic
            recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
            numbers = _WORKING_COPIES * plan.peak_numbers + recorded * plan.total_numbers
            numbers += 3 * sum(
                len(p) * n * n for (_, n, alike), (_, p) in plan.groups.items() if not alike
            )
            memory.require(
                task.rows * numbers * dtype.itemsize + 4 * memory.output_bytes(task),
                task.device,
                f"the density matrices of {program.n_wires} qubits in a batch of {task.rows}"
                + ", with a gradient," * recorded,
                "use fewer qubits, a smaller batch or float32",
            )
        rows = [
            task.as_rows(tensor, size).to(task.device, dtype)
            for tensor, size in zip(inputs, program.input_sizes, strict=True)
        ]
        outputs = _Run(task._replace(dtype=dtype), plan, rows).outputs()
        return [
            output.to(task.dtype).expand(task.rows, -1).contiguous().reshape(shape)
            for output, shape in zip(outputs, task.shapes, strict=True)
        ]

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        with torch.no_grad():
            return [output.detach() for output in self.trace(task, inputs)], None

    def backward(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        memo: object = None,
    ) -> list[Tensor]:
        raise ValueError("a channel cannot be undone, so the adjoint method cannot cross it")
