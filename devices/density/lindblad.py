"""Runs the slices of a Lindblad evolution on Pauli coefficients, as one call of the kernel.

Consecutive slices that differ only in their angles share one generator L, a sparse real matrix on
the coefficients c[P] = trace(P rho). ../lindblad applies each exp(L) to c as a series, on any
device, so no propagator is ever built. simulator.py describes the whole method.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import gpu_costs, ir
from qtorch.devices.angles import AngleMap
from qtorch.devices.caches import cached
from qtorch.devices.density.state import PauliVector
from qtorch.devices.ir import serial
from qtorch.devices.lindblad import faber
from qtorch.devices.lindblad.generator import Generator, expand, find_varying, superoperator
from qtorch.devices.lindblad.job import LANES
from qtorch.devices.simulator import Cost, KernelCall, Task
from qtorch.devices.tensors import as_gradient, as_rows, portions, take, take_rows

WORKING_BYTES = {"cpu": 2 << 20}
"""The size of the states that run at once, with one for each thread. An accelerator takes more."""


@serial.record("Lindbladian")
class LindbladSlices(NamedTuple):
    """Applies exp(L) for each slice in turn. It is its program's only operation.

    Input 0 holds the coefficients, whose last axes are those of the generator's qubits, and input 1
    the parameters, of shape (slices, count). The output is the new coefficients.
    """

    generator: tuple[object, ...]
    """The fields of a Generator."""
    varies: tuple[bool, ...]
    """For each parameter, whether it needs a gradient."""

    @property
    def wires(self) -> tuple[int, ...]:
        return ()

    @property
    def targets(self) -> tuple[int, ...]:
        return ()

    def check(self, program: ir.Program) -> None:
        """Raise ValueError unless every index that the kernel would follow is in bounds."""
        generator, (size, numbers) = Generator._make(self.generator), program.input_sizes
        fits = len(program.operations) == 1 and program.output_sizes == (size,)
        fits = fits and size.bit_count() == 1 and size >= LANES and generator.n_qubits > 0
        serial.require(fits and size.bit_length() > 2 * generator.n_qubits, "the size", size)
        for word in chain(generator.words, *generator.jumps):
            serial.check_pauli_string(word, generator.n_qubits)
        count = expand(generator)[0].shape[1]
        serial.require(
            len(self.varies) == count and numbers % count == 0 < numbers, "the size", numbers
        )


@cached(16 << 20, 64)
def _kernel_program(slices: LindbladSlices, size: int, count: int) -> ir.Program:
    sizes = size, count * len(slices.varies)
    return ir.Program(1, sizes, (cast(ir.Operation, slices),), (ir.StateBuffer(size),))


class LindbladStep:
    """Consecutive Lindblad operations on the same `wires`, with one `generator`."""

    def __init__(self, operation: ir.Lindblad) -> None:
        self.wires, self.operations = operation.targets, [operation]
        self.generator = Generator.of(operation, self.wires)

    def takes(self, other: LindbladStep) -> bool:
        return (self.wires, self.generator) == (other.wires, other.generator)

    @cached_property
    def _tables(self) -> tuple[AngleMap, np.ndarray, LindbladSlices]:
        factors = expand(self.generator)[0]
        angles = [a for each in self.operations for a in (*each.angles, ir.Angle(1.0))]
        slices = LindbladSlices(tuple(self.generator), find_varying(self.operations, factors))
        factors = factors[: 3 if (factors[1] >= 0).any() else 1]
        width = len(angles) // len(self.operations)
        places = factors[:, None] % width + width * np.arange(len(self.operations))[:, None]
        places = places.reshape(len(factors), -1)
        if len(factors) == 1:
            angles, places = [angles[place] for place in places[0].tolist()], places[:0]
        return AngleMap(angles), places, slices

    def apply(
        self, state: PauliVector, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall
    ) -> PauliVector:
        """Return the evolved state, differentiably."""
        angles, places, slices = self._tables
        parameters = angles.apply(inputs, 1, task.dtype, task.device)
        if len(places):
            first, second, third = (take(parameters, each) for each in places)
            parameters = first * second * third
        others = [wire for wire in state.wires if wire not in self.wires]
        state = state.moved_to_front([*others, *self.wires])
        flat = state.tensor.flatten(1)[:, None]
        if (size := int(flat.shape[2])) < LANES:
            flat = torch.nn.functional.pad(flat, (0, LANES - size))
        program = _kernel_program(slices, max(size, LANES), len(self.operations))
        (rows,) = torch.broadcast_shapes(flat.shape[:1], parameters.shape[:1])
        (result,) = run_kernel(task.resized(rows, 1, program), [flat, parameters], False)
        result = result[..., :size] if size < LANES else result
        return PauliVector(result.reshape(rows, *state.tensor.shape[1:]), state.wires)

    def estimate(self, task: Task, size: int, gradient: bool) -> Cost:
        """Return the cost on a state of `size` coefficients, without making any table."""
        return _estimate(task, self.generator, size, len(self.operations), gradient)


def _rows_at_once(task: Task, size: int) -> int:
    working = WORKING_BYTES.get(task.device.type, 16 * WORKING_BYTES["cpu"])
    return max(1, working // (task.jets * size * task.dtype.itemsize))


def _estimate(task: Task, generator: Generator, size: int, n_slices: int, gradient: bool) -> Cost:
    n_terms = len(generator.words) + sum(len(words) for words in generator.jumps)
    vector_bytes, rows = task.jets * size * task.dtype.itemsize, _rows_at_once(task, size)
    products = n_slices * faber.USUAL_TERMS * n_terms * (4 if gradient else 1)
    rate = gpu_costs.traffic_seconds(task.device, on_cpu=2e-11, n_bytes=8)
    seconds = (
        products * rate * min(task.rows * task.jets * vector_bytes, 1 << 200) + 3e-5 * n_slices
    )
    needed = min(rows, task.rows) * faber.count_vectors(vector_bytes, n_slices, gradient)
    needed = (needed + task.rows * (3 if gradient else 2)) * vector_bytes
    if task.device.type != "cpu":  # two indices for each position of each term's three forms
        seconds += gpu_costs.launch_seconds(task.device, 4 * products)
        needed += 3 * n_terms * size + 4 * min(rows, task.rows) * vector_bytes
    return Cost(seconds, needed)


def estimate_kernel(task: Task, gradient: bool) -> Cost:
    """Return the cost of a program that is one LindbladSlices operation."""
    slices = cast(LindbladSlices, task.program.operations[0])
    size, numbers = task.program.input_sizes
    generator = Generator._make(slices.generator)
    return _estimate(task, generator, size, numbers // len(slices.varies), gradient)


class LindbladRun:
    """One call of the kernel for a program of LindbladSlices, in portions of the rows."""

    def __init__(self, task: Task, inputs: Sequence[Tensor]) -> None:
        program, self._task = task.program, task
        slices = cast(LindbladSlices, program.operations[0])
        self._matrix = program.derive(
            superoperator, lambda: superoperator(Generator._make(slices.generator), slices.varies)
        )
        start, parameters = as_rows(task, [each.detach() for each in inputs], program.input_sizes)
        self._start = start.expand(task.rows, -1, -1)
        self._parameters = parameters.cpu().double().unflatten(2, (-1, len(slices.varies))).clone()
        self._portions = portions(task.rows, _rows_at_once(task, program.input_sizes[0]))
        self._kept: faber.FaberPropagator | None = None

    def _propagators(self) -> Iterator[tuple[slice, faber.FaberPropagator]]:
        for rows in self._portions:
            (own,) = take_rows([self._parameters.numpy()], rows)
            yield rows, self._kept or faber.FaberPropagator(self._matrix, self._start[rows], own)

    def forward(self, keep: bool) -> Tensor:
        """Return the final coefficients. With `keep`, a single portion keeps its checkpoints."""
        parts, keep = [], keep and len(self._portions) == 1
        for _, propagator in self._propagators():
            parts.append(propagator.forward(keep))
        self._kept = propagator if keep else None
        return (torch.cat(parts) if parts[1:] else parts[0]).reshape(self._task.shapes[0]).detach()

    def backward(self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of sum(cotangent * output), one for each input and in its shape."""
        task = self._task
        (costates,) = as_rows(task, [cotangents[0].detach()], task.program.output_sizes)
        costates = costates.expand_as(self._start)
        found = [propagator.backward(costates[rows]) for rows, propagator in self._propagators()]
        by_start = torch.cat([each for each, _ in found]) if found[1:] else found[0][0]
        by_parameter = torch.from_numpy(np.concatenate([each for _, each in found]))
        by_parameter = as_gradient(by_parameter, inputs[1]).to(task.dtype).to(task.device)
        return [as_gradient(by_start, inputs[0]), by_parameter]
