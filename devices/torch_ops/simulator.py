"""Runs a program one turn at a time, on states of shape (rows, jets, 2**n_wires)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import memory
from qtorch.devices import program as ir
from qtorch.devices.simulator import Task, as_gradient
from qtorch.devices.torch_ops import readouts, states
from qtorch.devices.torch_ops.angles import AngleMap

_FORWARD_COPIES, _BACKWARD_COPIES = 6, 8
"""How many states' worth of memory an operation and its temporaries hold at once."""


class _Rotation(NamedTuple):
    word: ir.Word
    controls: ir.Controls
    angle: int


_Step = _Rotation | ir.Flip | ir.Dense


def _unfuse(program: ir.Program) -> tuple[list[_Step], AngleMap]:
    steps: list[_Step] = []
    angles: list[ir.Angle] = []
    for operation in program.gates:
        if isinstance(operation, ir.Block):
            for axis, angle in operation.turns:
                steps.append(
                    _Rotation(((operation.target, axis),), operation.controls, len(angles))
                )
                angles.append(angle)
        elif isinstance(operation, ir.Phase):
            steps.append(_Rotation(tuple((wire, "Z") for wire in operation.wires), (), len(angles)))
            angles.append(operation.angle)
        else:
            steps.append(operation)
    return steps, AngleMap(angles, program.input_sizes)


def _exp_jet(angles: Tensor) -> Tensor:
    """Return exp(i angles) for jets along axis 1."""
    result = torch.complex(angles[:, :1].cos(), angles[:, :1].sin())
    while (known := result.shape[1]) < angles.shape[1]:
        # exp(i (a + e b)) = exp(i a) + e i b exp(i a), for each further unit e.
        tangent = states.jet_product(torch.mul, angles[:, known : 2 * known] * 1j, result)
        result = torch.cat([result, tangent], 1)
    return result


def _rotate(state: Tensor, step: _Rotation, phase: Tensor) -> Tensor:
    """Apply exp(-i t P / 2), given phase = exp(i t / 2)."""
    flipped = states.apply_word(state, step.word)
    changed = states.jet_product(states.scale, phase.real, state)
    changed = changed + states.jet_product(states.scale, phase.imag, flipped) * -1j
    return states.where_controlled(step.controls, changed, state)


def _flip(state: Tensor, step: ir.Flip) -> Tensor:
    controls = () if step.control is None else ((step.control, 1),)
    return states.where_controlled(controls, states.apply_word(state, ((step.target, "X"),)), state)


def _apply_dense(state: Tensor, step: ir.Dense, matrix: np.ndarray | Tensor) -> Tensor:
    if isinstance(matrix, np.ndarray):
        matrix = states.constant(matrix, state.dtype, state.device)
    changed = states.apply_matrix(state, matrix, step.targets)
    return states.where_controlled(step.controls, changed, state)


def _as_rows(task: Task, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    return [task.as_rows(*pair) for pair in zip(tensors, sizes, strict=True)]


class TorchSimulator:
    def place(self, device: torch.device) -> torch.device:
        return device

    def _steps(self, program: ir.Program) -> tuple[list[_Step], AngleMap]:
        return program.derived.get(self) or program.derived.setdefault(self, _unfuse(program))

    def _evolve(self, task: Task, inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the final state, and exp(i t / 2) for each angle t."""
        program = task.program
        steps, angle_map = self._steps(program)
        inputs = _as_rows(task, inputs, program.input_sizes)
        angles = angle_map.apply(inputs, task.jets, task.dtype, task.device)
        phases = _exp_jet(angles / 2).unsqueeze(-1).unbind(-2)
        if program.start is None:
            one = torch.ones(1, 1, 1, dtype=task.dtype, device=task.device)
            real = torch.nn.functional.pad(one, (0, (1 << program.n_wires) - 1, 0, task.jets - 1))
            state = torch.complex(real, torch.zeros_like(real))
        else:
            state = states.to_complex(inputs[program.start])
        state = state.expand(task.rows, -1, -1)
        for step in steps:
            if isinstance(step, _Rotation):
                state = _rotate(state, step, phases[step.angle])
            elif isinstance(step, ir.Flip):
                state = _flip(state, step)
            elif isinstance(step.matrix, int):
                size = 1 << len(step.targets)
                matrix = states.to_complex(inputs[step.matrix]).reshape(size, size)
                state = _apply_dense(
                    state, step, states.adjoint(matrix) if step.adjoint else matrix
                )
            else:
                state = _apply_dense(state, step, step.matrix)
        return state, phases

    def _require(self, task: Task, copies: int, gradient: bool) -> None:
        needed = copies * task.rows * memory.state_bytes(task) + memory.output_bytes(task)
        memory.require_for(task, needed, gradient)

    def _outputs(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor]:
        state, _ = self._evolve(task, inputs)
        pairs = zip(task.program.readouts, task.shapes, strict=True)
        return [readouts.read(state, readout).reshape(shape) for readout, shape in pairs]

    def trace(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Compute the outputs in view of autograd, which keeps a few states per turn."""
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        saved = 2 * len(self._steps(task.program)[0]) if recorded else 0
        if isinstance(task.rows, int):  # torch.compile may leave it symbolic
            self._require(task, _FORWARD_COPIES + saved, recorded)
        return self._outputs(task, inputs)

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        self._require(task, _BACKWARD_COPIES if keep else _FORWARD_COPIES, keep)
        return [output.detach() for output in self._outputs(task, inputs)], None

    def backward(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        memo: object = None,
    ) -> list[Tensor]:
        program = task.program
        self._require(task, _BACKWARD_COPIES, True)
        steps, angle_map = self._steps(program)
        state, phases = self._evolve(task, inputs)
        weights = _as_rows(task, cotangents, program.output_sizes)
        seeds = (
            readouts.seed(state, *pair) for pair in zip(program.readouts, weights, strict=True)
        )
        costate = sum(seeds, torch.zeros_like(state))
        by_angle = torch.zeros(
            task.rows, task.jets, len(phases), dtype=task.dtype, device=task.device
        )
        for step in reversed(steps):
            if isinstance(step, _Rotation):
                velocity = states.apply_word(state, step.word) * -0.5j
                if step.controls:
                    velocity = states.where_controlled(
                        step.controls, velocity, torch.zeros_like(state)
                    )
                by_angle[..., step.angle] = readouts.overlap(costate, velocity)
                del velocity
                # torch ignores a lazy conjugate inside an operator that runs under a dispatch mode.
                inverse = phases[step.angle].conj_physical()
                state = _rotate(state, step, inverse)
                costate = _rotate(costate, step, inverse)
            elif isinstance(step, ir.Flip):
                state, costate = _flip(state, step), _flip(costate, step)
            else:
                assert isinstance(step.matrix, np.ndarray)
                state = _apply_dense(state, step, np.linalg.inv(step.matrix))
                costate = _apply_dense(costate, step, step.matrix.conj().T)
        gradients = angle_map.transpose(by_angle)
        if program.start is not None:
            gradients[program.start] = states.to_pairs(costate)
        return [as_gradient(*pair) for pair in zip(gradients, inputs, strict=True)]
