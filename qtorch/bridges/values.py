"""Substitutes numbers into a circuit's instructions, for `to_qasm` and `to_qiskit`.

In come a Circuit and values for some of its Parameters, without batch dimensions. Out come
Instructions whose matrices are constants, and whose angles depend only on the Parameters that were
given no value. Every value is copied to NumPy in double precision, so no gradient flows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from qtorch.circuit import origins
from qtorch.circuit.arrays import n_unbatched_dims
from qtorch.circuit.checks import as_matrix, as_tensor
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.parameter import Expression, as_expression, entry_of, from_data
from qtorch.circuit.spec import Affine, Instruction, Key
from qtorch.devices import torch_private
from qtorch.qnode.arrays import NORM_TOLERANCE


def _as_array(value: Any, what: str) -> np.ndarray:
    tensor = as_tensor(value, what)
    array = torch_private.peek(tensor, torch.complex128 if tensor.is_complex() else torch.float64)
    if array is None:
        raise ValueError(f"{what} has no numbers")
    return array


class BoundValues:
    """The values of a circuit's captured tensors, and of the Parameters that `given` names."""

    def __init__(self, circuit: Circuit, given: Mapping[str, Any]) -> None:
        origins.require_fresh(origins.find(circuit._tensors, circuit._copies.values()))
        self._parameters = circuit.parameters
        self._arrays: dict[Key | None, np.ndarray] = {
            key: _as_array(tensor, "a captured tensor")
            for key, tensor in enumerate(circuit._tensors)
        }
        for name, value in given.items():
            if name not in self._parameters:
                raise ValueError(f"there is no Parameter {name!r}, only {[*self._parameters]}")
            array = self._arrays[name] = _as_array(value, f"the value of Parameter {name!r}")
            if array.shape != (shape := self._parameters[name].shape):
                raise ValueError(f"Parameter {name!r} has shape {shape}; got {array.shape}")

    def _entry(self, key: Any, index: int) -> Expression:
        if (value := self._arrays.get(key)) is None:
            return entry_of(self._parameters[key], index)
        if value.dtype.kind == "c":
            raise ValueError("an angle must be one real number; got a complex one")
        if isinstance(key, int) and value.size != 1:
            raise ValueError(f"an angle must be one real number; got shape {value.shape}")
        if not np.isfinite(number := float(value.flat[index])):
            raise ValueError(f"an angle must be finite; got {number}")
        return as_expression(number)

    def angle(self, affine: Affine) -> Affine:
        """Return the angle in terms of the Parameters that have no value."""
        return from_data(affine, self._entry)._as_data() if affine[1] else affine

    def _flat(self, instruction: Instruction, what: str) -> np.ndarray:
        """Return the entries of the instruction's array, flattened. `what` names them in errors."""
        values, is_captured = (
            self._arrays.get(instruction.tensor),
            isinstance(instruction.tensor, int),
        )
        if values is None or (is_captured and values.ndim != n_unbatched_dims(instruction)):
            raise ValueError(f"{what} of {instruction.name} need a value, without a batch")
        return values.ravel()[list(instruction.entries) or slice(None)]

    def amplitudes(self, instruction: Instruction) -> np.ndarray:
        """Return the state of a `prepare`, normalised and padded with zeros to (2**len(wires),)."""
        norm = np.linalg.norm(amplitudes := self._flat(instruction, "the amplitudes"))
        if not (0 < norm < np.inf if instruction.normalize else abs(norm - 1) <= NORM_TOLERANCE):
            raise ValueError(f"the amplitudes of prepare have norm {norm:.6g}")
        return np.pad(amplitudes / norm, (0, (1 << len(instruction.wires)) - len(amplitudes)))

    def bound(self, instruction: Instruction) -> Instruction:
        """Return the gate with the values substituted in its angles, and with a constant matrix.

        The array of a `special_unitary` becomes constant angles.
        """
        if instruction.tensor is None:
            return instruction._replace(angles=tuple(map(self.angle, instruction.angles)))
        if instruction.name == "special_unitary":
            angles = tuple((float(each), ()) for each in self._flat(instruction, "the angles"))
            return instruction._replace(angles=angles, tensor=None)
        width, size = len(instruction.wires), instruction.dimension
        entries = self._flat(instruction, "the entries").reshape(size, -1)
        matrix = np.array(as_matrix(entries, width, instruction.name, "unitary", size), "<c16")
        return instruction._replace(constant=matrix.tobytes(), tensor=None)
