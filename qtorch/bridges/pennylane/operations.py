"""PennyLane's operations as qtorch's instructions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
import torch
from torch import Tensor

from qtorch import torch_private
from qtorch.circuit.channels import CHANNELS, NOISE
from qtorch.circuit.checks import as_kraus, as_matrix
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.gates import GATES

_NAMES = {gate.pennylane: name for name, gate in GATES.items()} | {"U1": "p"}
_NAMES |= {channel.pennylane: name for name, channel in CHANNELS.items()}
_ROTATIONS = {"PauliRot", "MultiRZ", "GlobalPhase", "U2"}
_IDLE = {"Identity", "Barrier", "WireCut", "Snapshot", "Allocate", "Deallocate"}
"""The last two are resolved after decomposition."""

MODIFIERS = (qml.ops.Adjoint, qml.ops.Controlled)
_BY_MATRIX = {"QubitUnitary", "SpecialUnitary", "DiagonalQubitUnitary", "BlockEncode"}
"""Their decompositions cut the graph, or are right for first derivatives alone."""


class Step(NamedTuple):
    """An instruction without its angles. It is hashable unless its matrix is a live tensor."""

    name: str
    wires: tuple[int, ...]
    matrices: bytes | Tensor | None = None
    controls: tuple[tuple[int, int], ...] = ()
    inverse: bool = False
    word: str = ""


def base_of(operation: Any) -> Any:
    while operation.name not in _NAMES and isinstance(operation, MODIFIERS):
        operation = operation.base
    return operation


def takes_matrix(operation: Any) -> bool:
    base = base_of(operation)
    return base.name not in _NAMES and base.name not in _ROTATIONS and base.name not in _IDLE


def is_supported(operation: Any) -> bool:
    """Whether `translate` takes it. PennyLane decomposes the rest."""
    if not takes_matrix(operation):
        return True
    base = base_of(operation)
    if isinstance(base, qml.operation.Channel):
        return True
    if base.name == "Projector":
        raise ValueError("a Projector cannot be a gate here, so postselection is not supported")
    has_matrix = base.has_matrix or base.has_sparse_matrix
    return has_matrix and (base.name in _BY_MATRIX or not base.has_decomposition)


def is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and not torch_private.is_constant(value)


def to_array(value: Any, dtype: Any = None) -> np.ndarray:
    return np.array(value.numpy(force=True) if isinstance(value, Tensor) else value, dtype)


def to_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.from_numpy(to_array(value.toarray() if hasattr(value, "toarray") else value))


def _matrices(operation: Any) -> Any:
    if isinstance(operation, qml.operation.Channel):
        matrices = qml.math.stack([qml.math.cast(m, complex) for m in operation.kraus_matrices()])
    elif operation.has_matrix:
        matrices = operation.matrix()
    else:
        matrices = operation.sparse_matrix().toarray()
    if is_live(matrices):
        return matrices
    if any(map(is_live, operation.data)):
        raise ValueError(
            f"{operation.name}: PennyLane's matrix for it has no derivative; build the matrix "
            "with qml.math, or give the operation a decomposition"
        )
    return to_array(matrices, "<c16").tobytes()


def translate(operation: Any, places: Mapping[Hashable, int]) -> tuple[Step | None, Sequence[Any]]:
    """Return a supported operation's step, if it has any effect, and its angles."""
    name, wires = operation.name, tuple([places[wire] for wire in operation.wires])
    if name in _NAMES:
        return Step(_NAMES[name], wires), operation.data
    if name in _IDLE:
        return None, ()
    if name == "U2":  # its decomposition wraps angles round
        return Step("u", wires), [np.pi / 2, *operation.data]
    if name == "GlobalPhase":
        return Step("pauli_rot", wires[:1] or (0,), word="I"), [2 * operation.data[0]]
    if name in _ROTATIONS:
        word = operation.hyperparameters.get("pauli_word", "Z" * len(wires))
        return Step("pauli_rot", wires, word=word), operation.data
    if not isinstance(operation, MODIFIERS):
        kind = "kraus" if isinstance(operation, qml.operation.Channel) else "unitary"
        return Step(kind, wires, _matrices(operation)), ()
    step, angles = translate(operation.base, places)
    if step is None:
        return None, ()
    if step.name in NOISE:
        raise ValueError(f"{name}: a channel cannot be inverted or controlled")
    if isinstance(operation, qml.ops.Adjoint):
        return step._replace(inverse=not step.inverse), angles
    pairs = zip(operation.control_wires, operation.control_values, strict=True)
    added = tuple((places[wire], int(bit)) for wire, bit in pairs)
    return step._replace(controls=added + step.controls), angles


def add_step(circuit: Circuit, step: Step, angles: Sequence[Any]) -> None:
    matrices: Any = step.matrices
    size = 1 << len(step.wires)
    if isinstance(matrices, bytes):
        matrices = np.frombuffer(matrices, "<c16").reshape(-1, size, size)
        matrices = matrices if step.name == "kraus" else matrices[0]
    if step.name == "kraus":
        matrices = as_kraus(matrices, len(step.wires))
    elif step.name == "unitary":
        matrices = as_matrix(matrices, len(step.wires), "unitary", "unitary")
    circuit._append(step.name, angles, step.wires, matrices, step.controls, step.inverse, step.word)
