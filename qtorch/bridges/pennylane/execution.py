"""Runs one preprocessed tape. Its numbers are inputs, so tapes of one structure share a QNode."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.devices import qubit, qubit_mixed
from torch import Tensor

from qtorch.autograd.placement import match_gpu_device
from qtorch.bridges.pennylane import observables, operations
from qtorch.bridges.pennylane.deferred import DeferredChannel, expand
from qtorch.bridges.pennylane.measurements import Readings
from qtorch.bridges.pennylane.operations import Step, to_array
from qtorch.bridges.pennylane.preparations import split_preparations, start_state
from qtorch.circuit.channels import NOISE
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.parameter import Parameter
from qtorch.devices import memory, torch_private
from qtorch.qnode.options import Choice
from qtorch.qnode.qnode import QNode

CACHED_NODES = 32
_CPU = torch.device("cpu")


def wire_order(tape: Any) -> list[Hashable]:
    """Return the wires that the tape uses, in the order that `default.qubit` gives them."""
    for process in tape.measurements:
        if type(process) is qml.measurements.StateMP and process.wires:
            return list(dict.fromkeys([*process.wires, *tape.wires]))
    acted_on = list(tape.op_wires)
    wires = list(dict.fromkeys([*acted_on, *tape.wires]))
    is_standard = all(set(some) == set(range(len(some))) for some in (acted_on, wires))
    return (list(range(len(wires))) if is_standard else wires) or [0]


class Executor:
    def __init__(self, simulator: Choice, dtype: torch.dtype) -> None:
        self._simulator, self._dtype = simulator, dtype
        self._nodes: dict[Hashable, QNode] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (self._simulator, self._dtype)

    def _node(
        self,
        n_wires: int,
        steps: Sequence[tuple[Step, tuple[str, ...]]],
        values: dict[str, Tensor],
        normalize: bool,
        readings: Readings,
    ) -> QNode:
        parameters = {name: Parameter(name, value.shape[-1]) for name, value in values.items()}
        circuit, entries = Circuit(n_wires), {name: iter(p) for name, p in parameters.items()}
        if "start" in parameters:
            circuit.prepare(parameters["start"], normalize=normalize)
        for step, groups in steps:
            operations.add_step(circuit, step, [next(entries[group]) for group in groups])
        circuit.declare(*parameters.values())
        return QNode(circuit, readings.measurements(), self._simulator)

    def _stack(self, angles: Sequence[Any]) -> Tensor:
        if not any(isinstance(angle, Tensor) for angle in angles):
            return real_angles(torch.from_numpy(np.stack(angles, -1))).to(self._dtype)
        try:
            stacked = torch.stack(list(angles), -1)
        except (TypeError, RuntimeError):  # arrays among them, or several devices
            tensors = [a if isinstance(a, Tensor) else torch.from_numpy(a) for a in angles]
            stacked = torch.stack(match_gpu_device(tensors), -1)
        return real_angles(stacked).to(self._dtype)

    def exact(self, tape: Any, processes: Sequence[Any], order: Sequence[Hashable]) -> list[Any]:
        """Return each measurement's result as a tensor."""
        places = {wire: place for place, wire in enumerate(order)}
        preparations, listed = split_preparations(tape.operations)
        values, normalize = {}, False
        if preparations:
            start, normalize = start_state(preparations, order)
            values["start"] = start.to(self._dtype.to_complex())
        steps = []
        angles: dict[str, list[Any]] = {"numbers": [], "shared": [], "batched": []}
        for operation in expand(listed):
            step, given = operations.translate(operation, places)
            groups = []
            for angle in given:
                is_tensor = isinstance(angle, Tensor)
                angle = angle if is_tensor else np.array(angle)
                groups.append("batched" if angle.ndim else "shared" if is_tensor else "numbers")
                angles[groups[-1]].append(angle)
            if step is not None:
                steps.append((step, tuple(groups)))
        values |= {name: self._stack(group) for name, group in angles.items() if group}
        readings = Readings(processes, places, any(step.name in NOISE for step, _ in steps))
        key = len(order), "start" in values, normalize, tuple(steps), readings.key
        if key[-1] is None or any(isinstance(step.matrices, Tensor) for step, _ in steps):
            node = self._node(len(order), steps, values, normalize, readings)
        elif (cached := self._nodes.get(key)) is not None:
            node = cached
        else:
            if len(self._nodes) >= CACHED_NODES:
                self._nodes.clear()
            node = self._nodes[key] = self._node(len(order), steps, values, normalize, readings)
        return readings.answers(node(**values))

    def sampled(self, tape: Any, random: np.random.Generator) -> Any:
        """Simulate the state here, and let PennyLane draw from it in all of its formats."""
        tape = tape.map_to_standard_wires()
        order, is_batched = list(range(max(tape.num_wires, 1))), tape.batch_size is not None
        module, dims = (qubit_mixed, 2) if is_noisy(tape) else (qubit, 1)
        # PennyLane's draw holds several copies of the state, and of its probabilities.
        needed = 96 * (tape.batch_size or 1) << len(order) * dims
        memory.require(needed, _CPU, f"shots on {len(order)} qubits", "use fewer qubits")
        with qml.QueuingManager.stop_recording():
            (state,) = self.exact(tape, [qml.state()], order)
            groups = [observables.sampled_as(process) for process in tape.measurements]
        state = to_array(state, complex)
        if is_batched:  # a batch of idle gates leaves no trace
            state = np.broadcast_to(state, (tape.batch_size, *state.shape[-dims:]))
        if dims == 1:
            state = state / np.linalg.norm(state, axis=-1, keepdims=True)
        grid = state.reshape(*state.shape[:-dims], *[2] * dims * len(order))
        processes = [process for group in groups for process in group]
        results = module.measure_with_samples(processes, grid, tape.shots, is_batched, random)
        if tape.shots.has_partitioned_shots:
            return tuple(_combined(groups, each) for each in results)
        return _combined(groups, results)


def _combined(groups: Sequence[Sequence[Any]], drawn: Sequence[Any]) -> Any:
    """Return a tape's results from what was drawn for each of its measurements."""
    results, left = [], iter(drawn)
    for group in groups:
        first = next(left)
        results.append(first if len(group) == 1 else next(left) - first**2)
    return results[0] if len(results) == 1 else tuple(results)


def is_noisy(tape: Any) -> bool:
    channels = qml.operation.Channel, DeferredChannel
    return any(isinstance(operation, channels) for operation in tape.operations)


def real_angles(angles: Tensor) -> Tensor:
    """Return the real parts, since decompositions hand on some angles as complex numbers."""
    if not angles.is_complex():
        return angles
    imaginary = torch_private.peek(angles.imag, torch.float64)
    if imaginary is not None and np.abs(imaginary).max(initial=0) > 1e-6:
        raise ValueError("an angle must be real, but one has an imaginary part")
    return angles.real
