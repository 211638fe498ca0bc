"""Symbolic substitution of Parameters, for `Circuit.append(other, name=value)`.

A value is numbers or expressions in the Parameter's shape, or a tensor of shape `(*batch, *shape)`,
which is captured. Each angle is rebuilt from its affine form with all the replacements at once, and
constants are folded. `arrays.replaced` handles the Parameters that hold a gate's array.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from qtorch.circuit.checks import as_number, require_shallow
from qtorch.circuit.limits import check_constants
from qtorch.circuit.parameter import (
    Expression,
    Parameter,
    as_entries,
    as_expression,
    entry_of,
    from_data,
)
from qtorch.circuit.spec import Affine, Composite, Instruction, Recorded, keys_in
from qtorch.circuit.transforms import T, expanded


def _shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of an array or, going by their first items, of nested lists."""
    if isinstance(value, (list, tuple)):
        return (len(value), *_shape_of(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))


def _shape_error(name: str, shape: tuple[int, ...], value: Any) -> ValueError:
    rule = f"end in {shape}" if isinstance(value, Tensor) else "have that shape"
    got = "rows of different lengths" if _shape_of(value) == shape else _shape_of(value)
    return ValueError(
        f"append: Parameter {name!r} has shape {shape}, so its value must {rule}; got {got}"
    )


def _entries(name: str, shape: tuple[int, ...], whole: Any) -> list[Expression]:
    """Return the expression that replaces each of a Parameter's entries, in flat order."""

    def flat(value: Any, own: tuple[int, ...]) -> list[Expression]:
        if isinstance(value, (list, tuple)):
            if own[:1] != (len(value),):
                raise _shape_error(name, shape, whole)
            return [entry for item in value for entry in flat(item, own[1:])]
        entries = as_entries(value, len(own))
        if entries.shape != own:
            raise _shape_error(name, shape, whole)
        return list(entries.flat)

    try:
        return flat(whole, shape)
    except TypeError as error:
        raise TypeError(f"append: the value of Parameter {name!r}: {error}") from None


class Substitution:
    """The checked replacements for one circuit, which `apply` puts into each instruction.

    Attributes:
        captured_keys: The keys of the captured tensors that the old circuit's angles use.
        declared: (name, shape) for each Parameter of the new circuit.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        recorded: Sequence[Recorded],
        tensors: Sequence[Tensor],
        values: Mapping[str, Any],
        tensor_key: Callable[[Tensor], int],
    ) -> None:
        """`tensor_key` gives the key of a captured tensor in the new circuit."""
        parts = [*expanded(recorded)]
        array_keys = {each.tensor for each in parts}
        if unknown := [name for name in values if name not in shapes]:
            known = f"only {', '.join(map(repr, shapes))}" if shapes else "nor any other"
            raise ValueError(f"append: that circuit has no Parameter {unknown[0]!r}, {known}")
        composites = [each for each in recorded if isinstance(each, Composite)]
        used = set(keys_in(angle for own in (parts, composites) for i in own for angle in i.angles))
        self.captured_keys = sorted(key for key in used if isinstance(key, int))
        self.declared: list[tuple[str, tuple[int, ...]]] = []
        self._tensor_key, self._tensors = tensor_key, tensors
        self._kept = {name: Parameter(name, shapes[name]) for name in shapes if name not in values}
        self._entries: dict[str, list[Expression]] = {}
        for name, shape in shapes.items():
            value = values[name] if name in values else self._kept[name]
            require_shallow(value, f"append: the value of Parameter {name!r}")
            if name in array_keys:
                given = _shape_of(value)
                if (given[-len(shape) :] if isinstance(value, Tensor) else given) != shape:
                    raise _shape_error(name, shape, value)
            if name in values and (name in used or name not in array_keys):
                self._entries[name] = _entries(name, shape, value)
            entries = [value] if isinstance(value, Expression) else self._entries.get(name, [])
            self.declared += [each for entry in entries for each in entry._declared()]

    def _value_of(self, key: Any, entry: int) -> Expression:
        if key in self._entries:
            return self._entries[key][entry]
        if key in self._kept:
            return entry_of(self._kept[key], entry)
        return as_expression(self._tensors[key])

    def _angle(self, angle: Affine) -> Affine:
        if angle[1]:
            angle = from_data(angle, self._value_of)._as_data(self._tensor_key)
            as_number(angle[0], "it")
        return angle

    def apply(self, instruction: T) -> T:
        """Return the instruction with its angles substituted, and their ranges checked again."""
        if isinstance(instruction, Composite):
            instruction = instruction._replace(body=tuple(map(self.apply, instruction.body)))
        if self._entries.keys().isdisjoint(keys_in(instruction.angles)):
            return instruction
        name = instruction.name
        try:
            angles = tuple(map(self._angle, instruction.angles))
        except (ArithmeticError, ValueError) as error:
            message = f"append: with these values, an angle of {name} cannot be computed: {error}"
            raise ValueError(message) from None
        if isinstance(instruction, Instruction):
            check_constants(name, angles, len(instruction.jumps))
        return instruction._replace(angles=angles)
