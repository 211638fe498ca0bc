"""The storage behind `Circuit`: its instructions, and the values that they refer to.

An instruction (see `spec.py`) is plain hashable data. It refers to a Parameter or a register by
name, and to a captured tensor by its key, which is its position in `_tensors`. A captured tensor is
held by reference and read at each call. As an angle, its whole shape is a batch shape. As a gate's
array, it ends in the shape that `arrays.py` lists.

`_spec` gives the tensor-free CircuitSpec that the compiler translates.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from qtorch.circuit import arrays, broadcasting, origins, transforms
from qtorch.circuit.checks import as_integer, as_number, as_tensor, as_wires
from qtorch.circuit.limits import check_constants
from qtorch.circuit.parameter import Entries, Expression, Parameter, as_expression
from qtorch.circuit.spec import (
    PREPARATIONS,
    Affine,
    CircuitSpec,
    Clause,
    Composite,
    Instruction,
    Recorded,
)
from qtorch.circuit.substitution import Substitution

CHANGED_CONDITION = "when: a measurement into a bit that the condition reads must end the block"


def _is_infinite(value: Any) -> bool:
    return isinstance(value, (float, np.floating)) and value == math.inf


class Recorder:
    """The base class of Circuit, with its state and the private methods that extend it."""

    def __init__(self, n_wires: int) -> None:
        self._n_wires = as_integer(n_wires, "Circuit: the number of wires")
        if self._n_wires < 1:
            raise ValueError(f"Circuit: needs at least one wire; got {n_wires}")
        self._shapes: dict[str, tuple[int, ...]] = {}
        """The shape of each Parameter, by name, in the order of first use."""
        self._recorded: list[Recorded] = []
        self._expansion: tuple[list[Recorded], int, list[Instruction]] = [], 0, []
        """The cache of `_simulated`: the list `_recorded`, its length then, and the result."""
        self._tensors: list[Tensor] = []
        self._weak: set[int] = set()
        """The keys of weakly typed tensors: lists of numbers, which do not set the precision."""
        self._tensor_keys: dict[int, int] = {}
        """The latest key of each tensor that is an angle or part of one, by the tensor's id."""
        self._copies: origins.Copies = {}
        """The tensors that constant matrices and weights were copied from."""
        self._registers: dict[str, int] = {}
        self._condition: tuple[Clause, ...] = ()
        """A clause for each open `when` block, outermost first."""
        self._stale_depth = 0
        """The depth of the outermost open `when` whose bits have been measured again, or 0."""

    @property
    def _instructions(self) -> list[Instruction]:
        """The instructions that act on the state: `_simulated` without delays and snapshots."""
        return [each for each in self._simulated() if each.name not in transforms.IDLE]

    @property
    def _n_gates(self) -> int:
        others = *PREPARATIONS, "snapshot", "jump"
        return sum(type(each) is Composite or each.name not in others for each in self._recorded)

    def _simulated(self) -> list[Instruction]:
        """Return `_recorded` with Composites expanded. Noise rules see `_recorded` itself."""
        recorded, length, _ = self._expansion
        if recorded is not self._recorded or length != len(recorded):
            recorded = self._recorded
            self._expansion = recorded, len(recorded), transforms.simulated(recorded)
        return self._expansion[2]

    def _check_registers(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            if (known := self._registers.get(name, size)) != size:
                raise ValueError(f"register {name!r} has size {known} here, and not {size}")

    def _refuse_second_readout_error(self, wires: tuple[int, ...]) -> None:
        """Raise if any of these wires has a readout error. `()` stands for the default error."""
        for each in self._recorded:
            if each.name != "readout_error" or isinstance(each, Composite):
                continue
            if each.wires == wires or {*each.wires} & {*wires}:
                where = f" on wire {min({*each.wires} & {*wires})}" if wires else ""
                raise ValueError(f"readout_error: this circuit has one already{where}")

    def _refuse_condition(self, name: str) -> None:
        if self._condition:
            whole = "all outcomes" if name == "snapshot" else "the whole circuit"
            raise ValueError(f"{name}: holds for {whole}, so it cannot be in when")

    def _require_open_condition(self) -> None:
        """Raise if a measurement has overwritten a bit that an open `when` block reads."""
        if self._stale_depth:
            raise ValueError(CHANGED_CONDITION)

    def _substituted(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which these values stand for the Parameters of their names."""
        other = copy.copy(self)
        substitution = Substitution(
            self._shapes, self._recorded, self._tensors, values, other._tensor_key
        )
        other._tensor_keys = {id(self._tensors[key]): key for key in substitution.captured_keys}
        other._shapes = {}
        other._declare(substitution.declared)
        other._recorded = []
        for each in map(substitution.apply, self._recorded):
            name = each.tensor if isinstance(each, Instruction) else None
            if isinstance(each, Instruction) and isinstance(name, str) and name in values:
                array = arrays.replaced(each, Parameter(name, self._shapes[name]), values[name])
                if isinstance(array, np.ndarray):
                    other._track_copies(values[name], array)
                fields = other._array_fields(array, isinstance(values[name], Sequence))
                each = each._replace(**{"tensor": None, "entries": (), **fields})
            other._recorded.append(each)
        return other

    def _adopt_references(self, other: Recorder) -> int:
        """Add the Parameters, registers and captured tensors of `other` to this circuit.

        Return the offset that `transforms.moved` must add to the tensor keys of its instructions.
        """
        self._check_registers(other._registers)
        self._declare(list(other._shapes.items()))
        self._registers.update(other._registers)
        self._copies |= other._copies
        first = len(self._tensors)
        self._weak |= {first + key for key in other._weak}
        self._tensors += list(other._tensors)
        return first

    def _push(self, instruction: Recorded) -> None:
        """Record an instruction under the conditions of the open `when` blocks."""
        if self._condition:
            for depth in range(len(self._condition), 0, -1):
                if transforms.changes_condition(instruction, self._condition[:depth]):
                    self._stale_depth = depth
            instruction = instruction._replace(condition=self._condition + instruction.condition)
        self._recorded.append(instruction)

    def _add_tensor(self, tensor: Tensor, is_weak: bool = False) -> int:
        """Capture a tensor, and return its key."""
        if is_weak:
            self._weak.add(len(self._tensors))
        self._tensors.append(origins.note(tensor))
        return len(self._tensors) - 1

    def _drop_tensors(self, first: int) -> None:
        """Forget the captured tensors from the key `first` on."""
        del self._tensors[first:]
        self._weak = {key for key in self._weak if key < first}

    def _tensor_key(self, tensor: Tensor) -> int:
        """Return the key of a tensor in an angle, capturing the tensor if it is new."""
        key = self._tensor_keys.get(id(tensor), len(self._tensors))
        if key >= len(self._tensors) or self._tensors[key] is not tensor:
            key = self._tensor_keys[id(tensor)] = self._add_tensor(tensor)
        return key

    def _as_factor(self, value: Any, what: str) -> Expression:
        """Return a number, an array or a tensor as an expression, capturing any tensor."""
        if isinstance(value, Expression):
            return value
        if (number := as_number(value, what)) is not None:
            return as_expression(number)
        if (tensor := as_tensor(value, what)).is_complex():
            raise TypeError(f"{what} must be real; got {tensor.dtype}")
        is_weak = isinstance(value, Sequence) or not tensor.is_floating_point()
        if is_weak:
            self._tensor_keys[id(tensor)] = self._add_tensor(tensor, True)
        else:
            self._tensor_key(tensor)
        return as_expression(tensor)

    def _track_copies(self, given: Any, kept: Any) -> Self:
        """Watch the tensors in `given` for changes, if `kept` is a copy of their values."""
        if kept is not given:
            parts = given if isinstance(given, (list, tuple)) else [given]
            self._copies |= origins.copies_of(*parts)
        return self

    def _array_fields(self, array: arrays.Array, is_weak: bool) -> dict[str, Any]:
        """Return the fields by which an Instruction refers to its array."""
        if isinstance(array, np.ndarray):
            return {"constant": array.astype("<c16").tobytes()}
        if not isinstance(array, Entries):
            return {"tensor": self._add_tensor(array, is_weak)}
        entries = () if isinstance(array, Parameter) else array._positions.ravel().tolist()
        return {"tensor": array._parameter.name, "entries": tuple(entries)}

    def _declare(self, parameters: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        """Add (name, shape) Parameters, or none of them if a name already has another shape."""
        new: dict[str, tuple[int, ...]] = {}
        for name, shape in parameters:
            known = self._shapes[name] if name in self._shapes else new.setdefault(name, shape)
            if known != shape:
                raise ValueError(
                    f"Parameter {name!r} has shape {known} in this circuit, so another of that "
                    f"name cannot have shape {shape}"
                )
        self._shapes.update(new)

    def _append(
        self,
        name: str,
        angles: Sequence[Any],
        wires: tuple[int, ...],
        array: arrays.Array | None = None,
        controls: tuple[tuple[int, int], ...] = (),
        inverse: bool = False,
        word: str = "",
        is_weak: bool = False,
        **fields: Any,
    ) -> Self:
        """Add an Instruction with further `fields`. An error leaves the circuit unchanged."""
        self._require_open_condition()
        parameters = array._declared() if isinstance(array, Entries) else []
        affines: list[Affine] = []
        n_tensors = len(self._tensors)
        try:
            for angle in angles:
                if isinstance(angle, Expression):
                    parameters += angle._declared()
                    affines.append(angle._as_data(self._tensor_key))
                elif name == "thermal_relaxation" and len(affines) < 2 and _is_infinite(angle):
                    affines.append((math.inf, ()))
                elif type(angle) is not Tensor and (
                    (number := as_number(angle, f"{name}: an angle")) is not None
                ):
                    affines.append((number, ()))
                else:
                    tensor = as_tensor(angle, f"{name}: an angle")
                    if tensor.is_complex():
                        raise TypeError(f"{name}: an angle must be real; got {tensor.dtype}")
                    is_list = isinstance(angle, Sequence)
                    key = self._add_tensor(tensor, True) if is_list else self._tensor_key(tensor)
                    affines.append((0.0, ((key, 0, 1.0),)))
            check_constants(name, affines, len(fields.get("jumps", ())))
            self._declare(parameters)
        except Exception:
            self._drop_tensors(n_tensors)
            raise
        if array is not None:
            fields.update(self._array_fields(array, is_weak))
        instruction = Instruction(name, tuple(affines), wires, controls, word=word, **fields)
        self._push(transforms.inverted(instruction) if inverse else instruction)
        return self

    def _append_to_each(
        self, method: Callable[..., Any], angles: Sequence[Any], wires: Any
    ) -> Self:
        """Call a one-wire gate's method for each wire. An error leaves the circuit unchanged."""
        name = method.__name__
        if isinstance(wires, Tensor):  # its entries would pass for integers even if they were bools
            wires = wires.tolist()
        wires = as_wires(wires, name, self._n_wires, may_be_empty=True)
        columns = [broadcasting.one_for_each(angle, len(wires), name) for angle in angles]
        n_recorded, n_tensors, n_shapes = len(self._recorded), len(self._tensors), len(self._shapes)
        try:
            for arguments in zip(*columns, wires, strict=True):
                method(self, *arguments)
        except Exception:
            del self._recorded[n_recorded:]
            self._drop_tensors(n_tensors)
            self._shapes = dict([*self._shapes.items()][:n_shapes])
            raise
        return self

    def _append_composite(
        self, name: str, angles: Sequence[Any], wires: Sequence[int], body: Recorder, **fields: Any
    ) -> None:
        """Add a Composite with further `fields`. The angles are numbers or expressions."""
        self._require_open_condition()
        expressions = [*map(as_expression, angles)]
        self._declare([each for angle in expressions for each in angle._declared()])
        parts = tuple(transforms.expanded(body._recorded))
        whole = Composite(name, (), tuple(range(len(wires))), body=parts)
        whole = transforms.moved(whole, wires, self._adopt_references(body))
        affines = tuple([angle._as_data(self._tensor_key) for angle in expressions])
        self._push(whole._replace(angles=affines, **fields))

    def _spec(self) -> CircuitSpec:
        """Return the circuit's structure without its tensors, as the compiler takes it."""
        instructions = self._simulated()
        shapes: dict[int, tuple[int, ...]] = dict.fromkeys(range(len(self._tensors)), ())
        for each in instructions if shapes else ():
            if isinstance(key := each.tensor, int):
                shapes[key] = tuple(self._tensors[key].shape[-arrays.n_unbatched_dims(each) :])
        return CircuitSpec(
            self._n_wires,
            tuple(self._shapes.items()),
            tuple(instructions),
            frozenset(key for key in shapes if self._tensors[key].ndim > len(shapes[key])),
            tuple(self._registers.items()),
            tuple(shapes.items()),
            frozenset(self._weak),
        )
