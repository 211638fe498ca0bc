"""Executes one preprocessed PennyLane tape as a qtorch QNode.

In comes a tape of supported operations. `TapeTranslation` separates its structure from its numbers,
which become the values of Parameters. `Executor` caches QNodes by structure, so a training loop,
which makes a new tape at each step, plans its circuit once. Out comes a torch tensor for each
measurement, in PennyLane's shape.

The angles are stacked into up to six groups, each one Parameter. A group is named by its values'
kind: "number", "tensor" (torch) or "traced" (Autograd or JAX). It has shape (count,), or, with the
suffix "_rows" for broadcast angles, (batch, count).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pennylane as qml
import torch
from torch import Tensor

from qtorch.autograd.placement import match_gpu_device
from qtorch.bridges.pennylane import operations
from qtorch.bridges.pennylane.lazy import LazyChannel, expand
from qtorch.bridges.pennylane.measurements import MeasurementTranslation
from qtorch.bridges.pennylane.mid_circuit import ClassicalWire
from qtorch.bridges.pennylane.operations import InstructionTemplate
from qtorch.bridges.pennylane.preparations import MixedPreparation, normalizes, split_preparations
from qtorch.bridges.pennylane.tracing import is_traced
from qtorch.circuit.arrays import as_density_matrix
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.parameter import Parameter
from qtorch.devices import torch_private
from qtorch.devices.caches import ByteCache
from qtorch.qnode.options import Choice, Trajectories
from qtorch.qnode.qnode import QNode

CACHED_BYTES, CACHED_NODES = 256 << 20, 32


def wire_order(tape: Any) -> list[Hashable]:
    """Return the labels of the qubits that the tape uses, in the order of `default.qubit`."""
    for process in tape.measurements:
        if type(process) is qml.measurements.StateMP and process.wires:
            return list(dict.fromkeys([*process.wires, *tape.wires]))
    acted_on = [wire for wire in tape.op_wires if type(wire) is not ClassicalWire]
    wires = [
        wire for wire in dict.fromkeys([*acted_on, *tape.wires]) if type(wire) is not ClassicalWire
    ]
    is_standard = all(set(some) == set(range(len(some))) for some in (acted_on, wires))
    return (list(range(len(wires))) if is_standard else wires) or [0]


def is_noisy(tape: Any) -> bool:
    channels = qml.operation.Channel, LazyChannel, MixedPreparation
    return any(isinstance(operations.base_of(each), channels) for each in tape.operations)


def real_angles(angles: Tensor) -> Tensor:
    """Return the angles' real parts, since some decompositions give angles a complex dtype."""
    if not angles.is_complex():
        return angles
    imaginary = torch_private.peek(angles.imag, torch.float64)
    if imaginary is not None and np.abs(imaginary).max(initial=0) > 1e-6:
        raise ValueError("an angle must be real, but one has an imaginary part")
    return angles.real


class TapeTranslation:
    """A tape as instruction templates, and its numbers in groups that each become a Parameter.

    Args:
        order: The label of each of qtorch's wires.

    Attributes:
        wire_map: qtorch's wire for each label. A ClassicalWire has a negative one.
        templates: Each instruction without its angles, and the name of each angle's group. An angle
            is its group's next entry. For a preparation, the one name is that of its array.
    """

    def __init__(self, tape: Any, order: Sequence[Hashable]) -> None:
        self.n_wires = len(order)
        self.wire_map = {wire: index for index, wire in enumerate(order)}
        self.wire_map |= {wire: wire.index for wire in tape.wires if type(wire) is ClassicalWire}
        self.templates: list[tuple[InstructionTemplate, tuple[str, ...]]] = []
        self.values: dict[str, Tensor] = {}
        """The preparations' amplitudes or density matrices, and the groups not in `traced`."""
        preparations, ops = split_preparations(tape.operations)
        for operation in preparations:
            self._prepare(operation)
        groups = defaultdict(list)
        for operation in expand(ops):
            template, angles = operations.translate(operation, self.wire_map)
            names = []
            for angle in angles:
                if isinstance(angle, Tensor):
                    kind = "tensor"
                elif is_traced(angle):
                    kind = "traced"
                else:
                    kind, angle = "number", np.asarray(angle)
                names.append(f"{kind}_rows" if getattr(angle, "ndim", 0) else kind)
                groups[names[-1]].append(angle)
            if template is not None:
                self.templates.append((template, tuple(names)))
        self.traced = {name: group for name, group in groups.items() if name.startswith("traced")}
        """The groups of Autograd's or JAX's angles, as lists that the caller is to stack."""
        for name, group in groups.items():
            if name.startswith("tensor"):
                self.values[name] = real_angles(torch.stack(match_gpu_device(group), -1))
            elif name.startswith("number"):
                self.values[name] = real_angles(torch.from_numpy(np.stack(group, -1)))

    def _prepare(self, operation: Any) -> None:
        name, array = f"start{len(self.values)}", operations.to_tensor(operation.data[0])
        wires = tuple(self.wire_map[wire] for wire in operation.wires)
        if isinstance(operation, MixedPreparation):
            template = InstructionTemplate("prepare_mixed", wires)
            as_density_matrix(array, len(wires))  # a cached QNode would blame its own Parameter
        else:
            template = InstructionTemplate("prepare", wires, normalize=normalizes(operation))
            array = array.reshape(-1) if operation.batch_size is None else array
        self.values[name] = array.to(torch.complex128)
        self.templates.append((template, (name,)))

    @property
    def is_mixed(self) -> bool:
        return any(template.name in operations.NON_UNITARY for template, _ in self.templates)

    def circuit(self) -> Circuit:
        squares = {names[0] for each, names in self.templates if each.name == "prepare_mixed"}
        shapes = {n: (*v.shape[-2 if n in squares else -1 :],) for n, v in self.values.items()}
        shapes |= {name: (len(group),) for name, group in self.traced.items()}
        parameters = {name: Parameter(name, shape) for name, shape in shapes.items()}
        circuit, entries = Circuit(self.n_wires), {name: iter(p) for name, p in parameters.items()}
        for template, names in self.templates:
            if template.name == "prepare":
                circuit.prepare(parameters[names[0]], template.normalize, template.wires)
            elif template.name == "prepare_mixed":
                circuit.prepare_mixed(parameters[names[0]], template.wires)
            else:
                operations.add_instruction(
                    circuit, template, [next(entries[name]) for name in names]
                )
        return circuit.declare(*parameters.values())


class Executor:
    """A device's simulator, precision, random generator and cache of QNodes."""

    def __init__(self, simulator: Choice, dtype: torch.dtype) -> None:
        self.simulator, self._dtype = simulator, dtype
        self.generator = torch.Generator()
        """Samples trajectories, and the shots that qtorch samples itself."""
        self._nodes = ByteCache[QNode](CACHED_BYTES, CACHED_NODES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (self.simulator, self._dtype)

    @property
    def is_random(self) -> bool:
        return isinstance(self.simulator, Trajectories)

    def _cast(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        real, wide = self._dtype, self._dtype.to_complex()
        return {name: each.to(wide if each.is_complex() else real) for name, each in values.items()}

    def bind(
        self, translation: TapeTranslation, processes: Sequence[Any], shots: int | None = None
    ) -> Callable[..., list[Any]]:
        """Return a function that runs the tape, and gives a tensor for each measurement process.

        The function takes one tensor for each group of `translation.traced`, of shape ([batch,]
        count). The QNode is cached unless a matrix or an observable holds a tensor.
        """
        measured = MeasurementTranslation(processes, translation.wire_map, translation.is_mixed)
        templates = tuple(translation.templates)
        measured_key = measured.key
        key = translation.n_wires, templates, measured_key, shots
        is_cacheable = measured_key is not None and not any(
            isinstance(t.matrices, Tensor) for t, _ in templates
        )

        def build() -> QNode:
            generator = self.generator if shots or self.is_random else None
            arguments = translation.circuit(), measured.measurements(), self.simulator
            return QNode(*arguments, shots=shots, generator=generator)

        node = self._nodes.get(key, build) if is_cacheable else build()
        names, values = list(translation.traced), self._cast(translation.values)

        def run(*groups: Tensor) -> list[Any]:
            traced = self._cast(dict(zip(names, map(real_angles, groups), strict=True)))
            return measured.postprocess(node(**values, **traced))

        return run

    def run_analytic(
        self, tape: Any, processes: Sequence[Any], order: Sequence[Hashable]
    ) -> list[Any]:
        """Return each measurement's result as a tensor, for a tape that has no traced angles."""
        return self.bind(TapeTranslation(tape, order), processes)()
