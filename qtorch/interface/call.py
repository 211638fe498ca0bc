"""One request to a simulator, and how it is answered when autograd is not looking."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from qtorch import torch_private
from qtorch.devices.program import Program
from qtorch.devices.simulator import Simulator, Task
from qtorch.interface.placement import match_gpu_device


class ShiftRule(NamedTuple):
    """What parameter shift needs to know about a program; see `Compiled` for its inputs."""

    half_frequency: tuple[tuple[bool | None, ...], ...]
    """For each input of angles, and each angle in it. It is None for the strength of noise."""
    smooth: Program
    """The program without the readouts that no shift rule differentiates."""


class Call(NamedTuple):
    """A function of tensors that are laid out as the Simulator contract says."""

    simulator: Simulator
    task: Task
    gradient: bool = False
    """If set, it maps the inputs and then the cotangents to the inputs' gradients."""
    shift: ShiftRule | None = None
    """If set, it is differentiated by parameter shift and not by the adjoint method."""

    @property
    def sizes(self) -> tuple[int, ...]:
        program = self.task.program
        return program.input_sizes + program.output_sizes if self.gradient else program.input_sizes

    def resized(self, rows: int, jets: int) -> Call:
        """Return the call for another extent, with outputs of shape (rows, jets, size)."""
        shapes = tuple((rows, jets, size) for size in self.task.program.output_sizes)
        return self._replace(task=self.task._replace(rows=rows, jets=jets, shapes=shapes))

    def as_rows(self, tensor: Tensor, size: int) -> Tensor:
        return self.task.as_rows(tensor, size)


def _drop_idle_unit(call: Call, tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """If no tensor has a component along some unit, answer the call without that unit.

    `functional.hvp` asks for a third-order sweep of this kind.
    """
    task = call.task
    rows = [call.as_rows(*pair) for pair in zip(tensors, call.sizes, strict=True)]
    for unit in (1 << bit for bit in range(task.jets.bit_length() - 1)):
        split = [tensor.unflatten(1, (-1, 2, unit)) for tensor in rows]
        if not any(tensor[:, :, 1].any() for tensor in split):
            smaller = call.resized(task.rows, task.jets // 2)
            halves, _ = simulate(smaller, [tensor[:, :, 0].flatten(1, 2) for tensor in split])
            shapes = [tensor.shape for tensor in tensors] if call.gradient else task.shapes
            results = []
            for half, shape in zip(halves, shapes, strict=False):
                half = half.unflatten(1, (-1, unit))
                results.append(torch.stack([half, half - half], 2).reshape(shape).detach())
            return results
    return None


def simulate(
    call: Call, tensors: Sequence[Tensor], keep: bool = False
) -> tuple[list[Tensor], object]:
    """Return the results and a memo, for plain tensors on the simulator's device."""
    task, n_inputs = call.task, len(call.task.program.input_sizes)
    if task.rows == 0:
        shapes = [tensor.shape for tensor in tensors[:n_inputs]] if call.gradient else task.shapes
        return [torch.zeros(s, dtype=task.dtype, device=task.device) for s in shapes], None
    if task.jets > 2 and (results := _drop_idle_unit(call, tensors)) is not None:
        return results, None
    if call.gradient:
        return call.simulator.backward(task, tensors[:n_inputs], tensors[n_inputs:]), None
    return call.simulator.forward(task, tensors, keep)


class _Handle:
    """Stands for a simulator and a program in an operator's arguments, which must be plain."""

    live: ClassVar[WeakValueDictionary[str, _Handle]] = WeakValueDictionary()
    compiled: ClassVar[dict[tuple[Simulator, Program], _Handle]] = {}
    """A compiled graph may run at any later time, so the handles that it names are never freed."""

    def __init__(self, simulator: Simulator, program: Program) -> None:
        self.simulator, self.program, self.key = simulator, program, uuid.uuid4().hex
        self.live[self.key] = self

    @classmethod
    def of(cls, call: Call, lasting: bool) -> _Handle:
        pair = call.simulator, call.task.program
        handle = cls.compiled.get(pair) or cls(*pair)
        return cls.compiled.setdefault(pair, handle) if lasting else handle

    @classmethod
    def call(cls, key: str, like: Tensor, rows: int, jets: int, gradient: bool) -> Call:
        if (handle := cls.live.get(key)) is None:
            raise RuntimeError("a traced qtorch circuit runs only in the process that traced it")
        task = Task(handle.program, rows, jets, like.dtype, like.device, ())
        return Call(handle.simulator, task, gradient).resized(rows, jets)


@torch.library.custom_op("qtorch::simulate", mutates_args=())
def _operator(
    tensors: Sequence[Tensor], like: Tensor, key: str, rows: int, jets: int, gradient: bool
) -> list[Tensor]:
    call = _Handle.call(key, like, rows, jets, gradient)
    # An operator's results may not alias anything, and must have the strides of the fake ones.
    results, _ = simulate(call, tensors)
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


@_operator.register_fake
def _allocate(
    tensors: Sequence[Tensor], like: Tensor, key: str, rows: int, jets: int, gradient: bool
) -> list[Tensor]:
    for tensor in tensors:
        if tensor.device != like.device:
            raise RuntimeError(
                f"a simulator on {like.device} was given a tensor on {tensor.device}"
            )
    task = _Handle.call(key, like, rows, jets, gradient).task
    inputs = tensors[: len(task.program.input_sizes)]
    return [like.new_empty(s) for s in ([t.shape for t in inputs] if gradient else task.shapes)]


def evaluate(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run the simulator on its device, and return its results on the tensors' device.

    The last tensor of a gradient's call is an upstream gradient. So this is where both the
    vector-Jacobian path and the Hessian path bring a simulator's result to that gradient's device.
    """
    task = call.task
    moved = [tensor.to(task.device) for tensor in tensors]
    if torch_private.have_memory(tensors):
        results, _ = simulate(call, moved)
    else:
        like = torch.empty(0, dtype=task.dtype, device=task.device)
        handle = _Handle.of(call, lasting=torch_private.is_tracing())
        results = _operator(moved, like, handle.key, task.rows, task.jets, call.gradient)
        if not call.gradient:
            results = [r.reshape(s).clone() for r, s in zip(results, task.shapes, strict=True)]
    return match_gpu_device([*tensors[-1:], *results])[-len(results) :]
