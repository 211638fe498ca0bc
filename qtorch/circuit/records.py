"""A circuit's instructions as users see them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.circuit import formula
from qtorch.circuit.blueprint import Affine, Blueprint, Clause, Key, keys_in
from qtorch.circuit.parameter import Expression, Parameter


class Record(NamedTuple):
    """One call of a Circuit's method `name`. docs/reference.md describes the fields."""

    name: str
    angles: tuple[Any, ...]
    wires: tuple[int, ...]
    controls: tuple[tuple[int, int], ...] = ()
    inverse: bool = False
    condition: tuple[Clause, ...] = ()
    word: str | None = None
    array: Any = None
    bit: tuple[str, int] | None = None
    normalize: bool = False


def describe(blueprint: Blueprint, tensors: Sequence[Tensor]) -> Iterator[Record]:
    parameters = {name: Parameter(name, shape) for name, shape in blueprint.parameters}

    def value(key: Key, entry: int, is_symbolic: bool) -> Any:
        if isinstance(key, str):
            return Expression(0.0, ((parameters[key], entry, 1.0),))
        if isinstance(key, int):
            return formula.Symbol.of_tensor(key) if is_symbolic else tensors[key]
        operands = [angle(operand, is_symbolic) for operand in key[1:]]
        if is_symbolic:
            return formula.apply(key[0], *operands)
        return getattr(torch, key[0])(*operands)

    def angle(affine: Affine, is_symbolic: bool) -> Any:
        parts = [(value(key, entry, is_symbolic), weight) for key, entry, weight in affine[1]]
        scaled = [part if weight == 1 else part * weight for part, weight in parts]
        if affine[0] or not scaled:
            scaled.append(affine[0])
        return sum(scaled[1:], scaled[0])

    if (start := blueprint.start) is not None:
        given: Any = (
            tensors[start.key] if isinstance(start.key, int) else parameters[str(start.key)]
        )
        yield Record(
            "prepare", (), tuple(range(blueprint.n_wires)), array=given, normalize=start.normalize
        )
    for each in blueprint.instructions:
        angles = [angle(a, any(key in parameters for key in keys_in([a]))) for a in each.angles]
        array: Any = None if each.tensor is None else tensors[each.tensor]
        if each.constant:
            array = each.matrices if each.name == "kraus" else each.matrices[0]
        bit = (each.register, each.bit) if each.name == "measure" else None
        yield Record(each.name, tuple(angles), *each[2:6], each.word or None, array, bit)
