"""Implements `to_pennylane`: in comes a Circuit, and out comes a PennyLane quantum function.

The function takes each Parameter by name, as an array of any interface, of the Parameter's shape
with at most one batch axis in front. It computes the angles in that interface (bridges/angles.py),
so they stay differentiable, and queues PennyLane's operations for each instruction. Measurements,
resets and postselections become `qml.measure`, and conditions become `qml.cond`.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import groupby, product
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane import math
from torch import Tensor

from qtorch.bridges import angles
from qtorch.bridges.pennylane.lazy import TraceableChannel
from qtorch.circuit import arrays, formula, origins
from qtorch.circuit.channels import CHANNELS, name_as_written
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.spec import Clause, Instruction, Key
from qtorch.compiler import relaxation
from qtorch.compiler.evolutions import split
from qtorch.compiler.translate import orbital_operation
from qtorch.devices.algebra.orbitals import block_modes
from qtorch.devices.algebra.paulis import matrix_of
from qtorch.devices.ir.gates import GATES
from qtorch.devices.orbital_blocks import smooth_blocks
from qtorch.qnode.arrays import gate_matrices
from qtorch.qnode.binding import gather_values


def _in_any_library(name: str, *arguments: Any) -> Any:
    return getattr(math, name)(*arguments, like=math.get_interface(*arguments))


def _in_torch(name: str, *arguments: Any) -> Any:
    if any(isinstance(each, Tensor) for each in arguments):
        return formula.of_tensors(name, arguments)
    return formula.of_numbers(name, arguments)


_SAME = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt abs sign floor ceil"
_ARCS = "sin cos tan sinh cosh tanh tan2"
_FUNCTIONS: angles.Functions = {
    **{name: partial(_in_any_library, name) for name in f"{_SAME} minimum maximum".split()},
    **{f"a{name}": partial(_in_any_library, f"arc{name}") for name in _ARCS.split()},
    "relu": lambda value: value * (value > 0),
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}
_TORCH_FUNCTIONS: angles.Functions = {name: partial(_in_torch, name) for name in formula.FUNCTIONS}


def _parts(instruction: Instruction) -> Iterator[Instruction]:
    """Yield an instruction as one or more that each have a PennyLane operation."""
    if instruction.name == "thermal_relaxation":
        strengths = relaxation.with_strengths(instruction).angles[3:]
        for name, strength in zip(relaxation.PARTS, strengths, strict=True):
            yield instruction._replace(name=name, angles=(strength,))
    elif instruction.name == "special_unitary":
        yield instruction
    else:
        yield from split(instruction)


def _as_inexact(value: Any) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value))
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()


def _of_one_kind(given: list[Any]) -> list[Any]:
    """Return all angles as tensors if any is one, since some of PennyLane's gates take no mix."""
    like = next((each for each in given if isinstance(each, Tensor)), None)
    if like is None:
        return given
    return [each if isinstance(each, Tensor) else like.new_tensor(each) for each in given]


def _depolarizing(p: Any, wires: Any) -> Any:
    """Return the channel that applies a random non-identity Pauli string with probability p."""
    identity, *others = ("".join(word) for word in product("IXYZ", repeat=len(wires)))
    weights = {identity: math.sqrt(1 - p), **dict.fromkeys(others, math.sqrt(p / len(others)))}
    kraus = [w * math.convert_like(matrix_of(word), w) for word, w in weights.items()]
    return TraceableChannel(*kraus, wires=wires)


def _orbital_rotation(instruction: Instruction, matrix: Any) -> Any:
    """Return the product of the gates of qtorch's lowering, which torch can differentiate."""
    if math.get_interface(matrix) not in ("torch", "numpy"):
        raise ValueError("its matrix must be a torch tensor or a NumPy array")
    plain = instruction._replace(inverse=False, controls=())
    pairs = gate_matrices(_as_inexact(matrix), plain, torch.float64)
    blocks: Any = torch.view_as_complex(smooth_blocks(pairs).contiguous())
    blocks = blocks if isinstance(matrix, Tensor) else blocks.numpy()
    rotation, gates = orbital_operation(plain, 0, 0), []
    with qml.QueuingManager.stop_recording():
        for index, mode in enumerate(block_modes(len(rotation.targets))):
            wires = rotation.targets[mode : mode + 2]
            signs = [qml.CZ([wires[0], w]) for w in (rotation.strings[mode] if wires[1:] else ())]
            gates += [*signs, qml.QubitUnitary(blocks[..., index, :, :], wires), *signs]
    return qml.ops.Prod(*reversed(gates), qml.Identity(instruction.wires))


class _QuantumFunctionCall:
    """One call of the quantum function, with its Parameters' values."""

    def __init__(self, circuit: Circuit, values: Mapping[str, Any]) -> None:
        origins.require_fresh(origins.find(circuit._tensors, circuit._copies.values()))
        self._shapes = circuit._shapes
        self._values: dict[Key | None, Any] = dict(enumerate(circuit._tensors))
        for name, value in zip(self._shapes, gather_values([*self._shapes], values), strict=True):
            shape, given = self._shapes[name], tuple(math.shape(value))
            if shape not in (given, given[1:]):
                raise ValueError(
                    f"Parameter {name!r} has shape {shape}, and PennyLane takes one batch "
                    f"dimension in front of that at most; got {given}"
                )
            self._values[name] = math.stack(value) if isinstance(value, list | tuple) else value
        is_torch = any(isinstance(value, Tensor) for value in self._values.values())
        if is_torch:
            self._values = {key: _as_inexact(value) for key, value in self._values.items()}
        self._functions = _TORCH_FUNCTIONS if is_torch else _FUNCTIONS
        self.bits: dict[str, list[Any]] = {n: [0] * size for n, size in circuit._registers.items()}
        """Each register's bits: 0 until measured, and then a MeasurementValue."""

    def _entry(self, key: Key, index: int) -> Any:
        shape = self._shapes[key] if isinstance(key, str) else ()
        value = self._values[key]
        return value[(..., *map(int, np.unravel_index(index, shape)))] if shape else value

    def _array(self, instruction: Instruction) -> Any:
        """Return the instruction's matrix, Kraus operators, amplitudes or vector of angles."""
        if instruction.tensor is None:
            matrices = instruction.matrices.copy()
            return matrices if instruction.name == "kraus" else matrices[0]
        value, size = self._values[instruction.tensor], instruction.dimension
        if not instruction.entries:
            return value
        batch = tuple(math.shape(value))[: -len(self._shapes[str(instruction.tensor)])]
        picked = math.reshape(value, (*batch, -1))[..., np.array(instruction.entries)]
        is_matrix = arrays.n_unbatched_dims(instruction) == 2
        return math.reshape(picked, (*batch, size, size)) if is_matrix else picked

    def _operation(self, instruction: Instruction) -> Any:
        name, wires = instruction.name, list(instruction.wires)
        given = [angles.compute(each, self._entry, self._functions) for each in instruction.angles]
        given = _of_one_kind(given)
        if name in GATES:
            theirs = GATES[name].pennylane
            gate = getattr(qml, theirs.removeprefix("Adjoint(").rstrip(")"))(*given, wires=wires)
            return qml.adjoint(gate) if theirs.startswith("Adjoint") else gate
        if name == "depolarizing" and len(wires) > 1:
            return _depolarizing(given[0], wires)
        if name in CHANNELS:
            return getattr(qml, CHANNELS[name].pennylane)(*given, wires=wires)
        if name == "pauli_rot":
            if set(instruction.word) == {"I"}:
                return qml.GlobalPhase(given[0] / 2)
            return qml.PauliRot(*given, instruction.word, wires)
        if name == "evolve":
            with qml.QueuingManager.stop_recording():
                words = [{wires[place]: p for place, p in word} for word in instruction.words]
                factors = [qml.pauli.PauliWord(word).operation() for word in words]
                total = qml.sum(*map(qml.s_prod, given, factors))
            return qml.exp(total, -0.5j)
        if name == "special_unitary":
            theta = self._array(instruction) if not given else math.stack(given, -1)
            return qml.SpecialUnitary(theta, wires)
        array = self._array(instruction)
        if name == "prepare":
            padding = 0 if math.shape(array)[-1] < 1 << len(wires) else None
            return qml.StatePrep(array, wires, padding, instruction.normalize)
        if name == "prepare_mixed":
            if math.ndim(array) > 2:
                raise ValueError("PennyLane's QubitDensityMatrix takes no batch")
            # default.mixed ignores the order of the wires if they are all that it has.
            ordered = sorted(wires)
            return qml.QubitDensityMatrix(math.expand_matrix(array, wires, ordered), ordered)
        if name == "kraus":
            return qml.QubitChannel(list(array), wires)
        if name == "orbital_rotation":
            return _orbital_rotation(instruction, array)
        return qml.QubitUnitary(array, wires)

    def _apply(self, instruction: Instruction) -> None:
        operation = self._operation(instruction)
        if instruction.inverse:
            operation = qml.adjoint(operation)
        if instruction.controls:
            qml.ctrl(operation, *map(list, zip(*instruction.controls, strict=True)))

    def _evaluate_clause(self, clause: Clause) -> Any:
        """Return the clause's truth: a bool, or a MeasurementValue if it reads measured bits."""
        name, index, value, equal = clause
        bits = self.bits[name] if index is None else [self.bits[name][index]]
        held = sum(bit * (1 << place) for place, bit in enumerate(bits))
        return held == value if equal else held != value

    def add(self, instruction: Instruction) -> None:
        name, wires = instruction.name, instruction.wires
        if name == "snapshot":
            qml.Snapshot(instruction.word)
        elif name == "measure":
            self.bits[instruction.register][instruction.bit] = qml.measure(wires[0])
        elif name == "reset":
            qml.measure(wires[0], reset=True)
        elif name == "postselect":
            qml.measure(wires[0], postselect=instruction.bit)
        else:
            tests = [*map(self._evaluate_clause, instruction.condition)]
            measured = [test for test in tests if not isinstance(test, bool)]
            if any(test is False for test in tests):
                return
            apply = self._apply
            if measured:
                apply = qml.cond(sum(measured) == len(measured), apply)
            apply(instruction)


def export(circuit: Circuit) -> Callable[..., Any]:
    circuit, parts = copy.copy(circuit), []
    for index, each in enumerate(i for i in circuit._simulated() if i.name != "delay"):
        place = f"to_pennylane: instruction {index} ({each.name})"
        if each.name == "readout_error":
            raise ValueError(f"{place}: PennyLane has no errors of measurement in a circuit")
        if each.name in ("lindblad", "jump"):
            raise ValueError(f"{place}: PennyLane has no {name_as_written(each.name)}")
        if each.condition and each.name in ("measure", "reset"):
            raise ValueError(f"{place}: PennyLane has no measurement under a condition")
        parts += [(place, part) for part in _parts(each)]
    # A preparation moves ahead of the gates, but not of a snapshot.
    groups = groupby(parts, lambda pair: pair[1].name == "snapshot")
    parts = [p for _, group in groups for p in sorted(group, key=lambda p: p[1].name != "prepare")]
    acting = [part for _, part in parts if set(part.word) != {"I"}]
    used = {wire for part in acting for wire in (*part.wires, *dict(part.controls))}
    idle = [wire for wire in range(circuit.n_wires) if wire not in used]

    def quantum_function(**values: Any) -> dict[str, list[Any]] | None:
        call = _QuantumFunctionCall(circuit, values)
        for place, part in parts:
            try:
                call.add(part)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
        if idle:  # a device without fixed wires would otherwise omit these from its state
            qml.Identity(idle)
        return call.bits or None

    return quantum_function
