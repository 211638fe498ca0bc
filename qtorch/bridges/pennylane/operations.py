"""Translates PennyLane's operations to qtorch's instructions, one at a time.

In comes an operation of a decomposed tape. `translate` splits it into an `InstructionTemplate`, its
structure, and a list of angles, each of shape () or (batch,). `add_instruction` appends a template
with given angles to a Circuit. Between the two calls, the device replaces the angles by entries of
Parameters (execution.py), so that tapes of one structure share a circuit.

Adjoint and Controlled wrappers become a template's `inverse` and `controls`. A negative wire is a
classical wire, which holds a mid-circuit measurement's outcome (mid_circuit.py). A control on one
becomes a classical condition.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
import torch
from torch import Tensor

from qtorch.bridges.pennylane.mid_circuit import register_name
from qtorch.bridges.pennylane.tracing import is_symbolic, is_torch_tracked
from qtorch.circuit.arrays import as_unitary
from qtorch.circuit.channels import CHANNELS, NOISE
from qtorch.circuit.checks import as_kraus
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.parameter import Entries, Parameter, as_expression
from qtorch.devices.algebra.paulis import PauliString
from qtorch.devices.ir.gates import GATES

_NAMES = {gate.pennylane: name for name, gate in GATES.items() if gate.steps} | {"U1": "p"}
_NAMES |= {channel.pennylane: name for name, channel in CHANNELS.items()}
"""qtorch's name for each of PennyLane's gates and channels that it has."""
_ROTATIONS = {"PauliRot", "MultiRZ", "GlobalPhase", "U2", "SpecialUnitary", "PauliEvolution"}
EXCITATIONS = {"FermionicSingleExcitation", "FermionicDoubleExcitation"}
_ROTATIONS |= EXCITATIONS
_IDLE = {"Identity", "Barrier", "WireCut", "Snapshot", "Allocate", "Deallocate"}
"""Operations without effect here. Allocate and Deallocate are resolved after decomposition."""

_WITHOUT_MATRIX = {*_NAMES, *_ROTATIONS, *_IDLE, "MidCircuitOp", "Moment"}
NON_UNITARY = {*NOISE, "prepare_mixed", "measure", "reset"}
"""The instructions after which the state is mixed."""

MODIFIERS = (qml.ops.Adjoint, qml.ops.Controlled)


class PauliEvolution(qml.operation.Operation):
    """exp(-i sum_k angles[k] P_k). The Pauli strings P_k in `words` index into `wires`."""

    def __init__(self, *angles: Any, wires: Any, words: tuple[PauliString, ...]) -> None:
        super().__init__(*angles, wires=wires)
        self.hyperparameters["words"] = words

    @property
    def ndim_params(self) -> tuple[int, ...]:
        return (0,) * len(self.data)


class Moment(qml.operation.Operation):
    """Stands for `Circuit.snapshot(label)`. Its wires only count towards the tape's wire order."""

    num_params = 0

    def __init__(self, wires: Any, label: str) -> None:
        super().__init__(wires=wires)
        self.hyperparameters["label"] = label


class InstructionTemplate(NamedTuple):
    """An instruction without its angles. It is hashable by value unless it holds a tensor."""

    name: str
    wires: tuple[int, ...]
    matrices: bytes | Tensor | Entries | None = None
    """A unitary of shape (2**k, 2**k), or a stack of Kraus operators. Constants are bytes."""
    controls: tuple[tuple[int, int], ...] = ()
    """(wire, bit) pairs."""
    inverse: bool = False
    word: str = ""
    """The Pauli string of "pauli_rot", an excitation's ladder operators and Zs, or a label."""
    words: tuple[PauliString, ...] = ()
    """The Pauli strings of "evolve"."""
    bit: int = 0
    """The outcome that "postselect" keeps."""
    normalize: bool = False
    """Whether "prepare" divides the amplitudes by their norm."""


def base_of(operation: Any) -> Any:
    """Strip Adjoint and Controlled wrappers, but stop at a gate that qtorch has, such as CNOT."""
    while operation.name not in _NAMES and isinstance(operation, MODIFIERS):
        operation = operation.base
    return operation


def takes_matrix(operation: Any) -> bool:
    """Return whether qtorch has no instruction for the operation but a matrix."""
    return base_of(operation).name not in _WITHOUT_MATRIX


def to_array(value: Any, dtype: Any = None) -> np.ndarray:
    return np.array(value.numpy(force=True) if isinstance(value, Tensor) else value, dtype)


def to_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.from_numpy(to_array(value.toarray() if hasattr(value, "toarray") else value))


def to_entries(array: Any, what: str) -> Entries:
    """Return a symbolic array as a Parameter or a selection of one's entries, or else raise."""
    affines = [as_expression(entry)._affine() for entry in np.asarray(array).ravel().tolist()]
    terms = [t[0] for offset, t in affines if not offset and len(t) == 1 and t[0][2] == 1]
    source = terms[0][0] if len(terms) == len(affines) else None
    if not isinstance(source, Parameter) or any(each._key != source.name for each, *_ in terms):
        raise ValueError(f"from_pennylane: {what} must be one Parameter, or a part of one")
    positions = np.array([entry for _, entry, _ in terms]).reshape(array.shape)
    return source if np.array_equal(positions, source._positions) else Entries(source, positions)


def require_values(operation: Any) -> None:
    """Raise if the operation's data are symbolic."""
    if any(map(is_symbolic, operation.data)):
        raise ValueError(
            f"from_pennylane: {operation.name} needs a constant matrix; pass a tensor, or use the "
            "device qtorch.qubit"
        )


def _matrices(operation: Any) -> Any:
    """Return the operation's matrix or Kraus operators, for `InstructionTemplate.matrices`."""
    if operation.name == "QubitUnitary" and is_symbolic(operation.data[0]):
        return to_entries(operation.data[0], "a matrix")
    require_values(operation)
    if isinstance(operation, qml.operation.Channel):
        matrices = qml.math.stack([qml.math.cast(m, complex) for m in operation.kraus_matrices()])
    elif operation.has_matrix:
        matrices = operation.matrix()
    else:
        matrices = operation.sparse_matrix().toarray()
    if is_torch_tracked(matrices):
        return matrices
    if operation.batch_size is not None:
        return to_tensor(matrices)
    if any(map(is_torch_tracked, operation.data)):
        raise ValueError(
            f"{operation.name}: PennyLane's matrix for it has no derivative; build the matrix "
            "with qml.math, or give the operation a decomposition"
        )
    return to_array(matrices, "<c16").tobytes()


def _excitation(operation: Any, wire_map: Mapping[Hashable, int]) -> InstructionTemplate:
    """Return the template of a FermionicSingleExcitation or a FermionicDoubleExcitation.

    The modes are the ends of one span of wires, or of two, and the wires between them carry the
    Jordan-Wigner Zs. PennyLane's double excitation has the opposite sign of angle from qtorch's.
    """
    options = operation.hyperparameters
    spans = [options["wires1"], options["wires2"]] if "wires1" in options else [operation.wires]
    ends = [wire_map[wire] for span in spans for wire in (span[0], span[-1])]
    between = [wire_map[wire] for span in spans for wire in span[1:-1]]
    word = "-" * len(spans) + "+" * len(spans) + "Z" * len(between)
    return InstructionTemplate(
        "fermionic_excitation", (*ends, *between), inverse=len(spans) == 2, word=word
    )


def translate(
    operation: Any, wire_map: Mapping[Hashable, int]
) -> tuple[InstructionTemplate | None, Sequence[Any]]:
    """Return a supported operation's template, or None if it has no effect, and its angles."""
    name, wires = operation.name, tuple([wire_map[wire] for wire in operation.wires])
    if name in _NAMES:
        return InstructionTemplate(_NAMES[name], wires), operation.data
    if name in _IDLE:
        return None, ()
    if name == "MidCircuitOp":
        options = operation.hyperparameters
        return InstructionTemplate(options["kind"], wires, bit=options["bit"]), ()
    if name == "Moment":
        return InstructionTemplate("snapshot", (), word=operation.hyperparameters["label"]), ()
    if name == "U2":  # PennyLane's decomposition takes the angles modulo 2 pi
        return InstructionTemplate("u", wires), [np.pi / 2, *operation.data]
    if name == "GlobalPhase":
        return InstructionTemplate("pauli_rot", wires[:1] or (0,), word="I"), [
            2 * operation.data[0]
        ]
    if name in EXCITATIONS:
        return _excitation(operation, wire_map), operation.data
    if name == "PauliEvolution":
        return InstructionTemplate(
            "evolve", wires, words=operation.hyperparameters["words"]
        ), operation.data
    if name == "SpecialUnitary":
        (theta,) = operation.data
        theta = theta if hasattr(theta, "ndim") else qml.math.stack(theta)
        return InstructionTemplate("special_unitary", wires), [
            theta[..., i] for i in range(theta.shape[-1])
        ]
    if name in _ROTATIONS:
        word = operation.hyperparameters.get("pauli_word", "Z" * len(wires))
        return InstructionTemplate("pauli_rot", wires, word=word), operation.data
    if not isinstance(operation, MODIFIERS):
        kind = "kraus" if isinstance(operation, qml.operation.Channel) else "unitary"
        return InstructionTemplate(kind, wires, _matrices(operation)), ()
    template, angles = translate(operation.base, wire_map)
    if template is None:
        return None, ()
    if isinstance(operation, qml.ops.Adjoint):
        template = template._replace(inverse=not template.inverse)
    else:
        pairs = zip(operation.control_wires, operation.control_values, strict=True)
        added = tuple((wire_map[wire], int(bit)) for wire, bit in pairs)
        template = template._replace(controls=added + template.controls)
    is_modified = template.inverse or any(wire >= 0 for wire, _ in template.controls)
    if is_modified and (template.name in NON_UNITARY or template.name == "postselect"):
        what = "a channel" if template.name in NOISE else "a measurement"
        raise ValueError(f"{name}: {what} cannot be inverted or controlled")
    return template, angles


def add_instruction(circuit: Circuit, template: InstructionTemplate, angles: Sequence[Any]) -> None:
    """Append the instruction to the circuit, under a condition for each classical control."""
    if any(wire < 0 for wire, _ in template.controls):
        controls = tuple(pair for pair in template.controls if pair[0] >= 0)
        with ExitStack() as conditions:
            for wire, bit in template.controls:
                if wire < 0:
                    conditions.enter_context(circuit.when(register_name(wire), bit))
            add_instruction(circuit, template._replace(controls=controls), angles)
    elif template.name == "measure":
        circuit.measure(template.wires[0], register_name(template.wires[1]))
    elif template.name == "postselect":
        circuit.postselect(template.wires[0], template.bit)
    else:
        circuit._append(
            template.name,
            angles,
            template.wires,
            _array(template),
            template.controls,
            template.inverse,
            template.word,
            words=template.words,
        )


def _array(template: InstructionTemplate) -> Any:
    matrices: Any = template.matrices
    if matrices is None:
        return None
    if isinstance(matrices, bytes):
        size = 1 << len(template.wires)
        matrices = np.frombuffer(matrices, "<c16").reshape(-1, size, size)
        matrices = matrices if template.name == "kraus" else matrices[0]
    return (as_kraus if template.name == "kraus" else as_unitary)(matrices, len(template.wires))
