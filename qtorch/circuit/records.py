"""Builds `Circuit.instructions`, the public read-only view of a circuit.

The internal `spec.Instruction` refers to Parameters and captured tensors by keys, and holds
matrices as bytes. A `Record` has the objects themselves: angles as numbers, expressions or tensors
of the batch shape, and arrays in the shapes that `arrays.py` lists.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qtorch.circuit import arrays, formula
from qtorch.circuit.parameter import Expression, Parameter, as_expression, entry_of, from_data
from qtorch.circuit.spec import Affine, Clause, Composite, Instruction, Recorded, keys_in
from qtorch.circuit.transforms import moved
from qtorch.devices.algebra.paulis import PauliString


class Record(NamedTuple):
    """One instruction of a circuit. `Circuit.instructions` describes the fields."""

    name: str
    angles: tuple[Any, ...]
    wires: tuple[int, ...]
    controls: tuple[tuple[int, int], ...] = ()
    inverse: bool = False
    condition: tuple[Clause, ...] = ()
    word: str | tuple[str | int, ...] | None = None
    array: Any = None
    bit: Any = None
    normalize: bool = False
    label: str | None = None
    body: tuple[Record, ...] | None = None


def _spelled(words: Sequence[PauliString], n_wires: int) -> tuple[str, ...]:
    return tuple("".join(own.get(i, "I") for i in range(n_wires)) for own in map(dict, words))


def describe(
    recorded: Sequence[Recorded], shapes: Mapping[str, tuple[int, ...]], tensors: Sequence[Tensor]
) -> Iterator[Record]:
    """Yield a Record for each instruction, given the circuit's Parameter shapes and tensors."""
    parameters = {name: Parameter(name, shape) for name, shape in shapes.items()}

    def entry(key: Any, index: int) -> Expression:
        return (
            entry_of(parameters[key], index) if key in parameters else as_expression(tensors[key])
        )

    def computed(affine: Affine) -> Any:
        """Evaluate an angle that has no Parameters, to a number or a tensor."""
        parts = []
        for key, _, weight in affine[1]:
            if isinstance(key, tuple):
                part = formula.of_tensors(key[0], [*map(computed, key[1:])])
            else:
                part = tensors[int(key)]
            parts.append(part if weight == 1 else part * weight)
        if affine[0] or not parts:
            return sum(parts, affine[0])
        return sum(parts[1:], parts[0])

    def angle(affine: Affine) -> Any:
        is_symbolic = any(isinstance(key, str) for key in keys_in([affine]))
        return from_data(affine, entry) if is_symbolic else computed(affine)

    def record(each: Recorded) -> Record:
        angles, label = [*map(angle, each.angles)], each.label or None
        modifiers = each.controls, each.inverse, each.condition
        if isinstance(each, Composite):
            body = tuple(record(moved(part, each.wires, 0)) for part in each.body)
            return Record(each.name, tuple(angles), each.wires, *modifiers, label=label, body=body)
        array: Any = None
        if isinstance(each.tensor, str):
            array = arrays.part_of(parameters[each.tensor], each)
        elif each.tensor is not None:
            array = tensors[each.tensor]
        elif each.constant:
            array = each.matrices if each.name == "kraus" else each.matrices[0]
        if each.name == "special_unitary" and array is not None:
            angles, array = list(array.unbind(-1)), None
        bit = {"measure": (each.register, each.bit), "postselect": each.bit}.get(each.name)
        word: Any = each.word or _spelled(each.words, len(each.wires)) or None
        if each.jumps:
            jumps = tuple(
                Record("jump", (*angles[part],), each.wires, word=_spelled(words, len(each.wires)))
                if words
                else matrices.pop(0)._replace(angles=(*angles[part],))
                for part, words in zip(each.jump_slices(), each.jumps, strict=True)
            )
            return Record(
                "evolve", (*angles[: len(word)],), each.wires, *modifiers, word, body=jumps
            )
        if each.modes:
            word, each = each.wires, each._replace(wires=(*[each.wires[i] for i in each.modes],))
        if each.name == "fermionic_excitation":
            count = len(each.word.rstrip("Z"))
            word, array, bit = None, each.wires[count:], each.bit
            each = each._replace(wires=each.wires[:count])
        return Record(
            each.name,
            tuple(angles),
            each.wires,
            *modifiers,
            word,
            array,
            bit,
            each.normalize and each.name == "prepare",
            label,
        )

    matrices: list[Record] = []
    for each in recorded:
        if isinstance(each, Instruction) and each.name == "jump":
            matrices.append(record(each))
        else:
            yield record(each)
