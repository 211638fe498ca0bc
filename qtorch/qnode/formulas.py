"""Computes the angles that are not affine, with a few torch operations per kind of function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qtorch.circuit.blueprint import Affine, Formula, Key
from qtorch.devices.angles import AngleMap
from qtorch.devices.program import Angle
from qtorch.devices.tensors import constant


class FormulaMap:
    """Maps inputs of shape (rows or 1, 1, size) to the formulas' values, in that shape."""

    def __init__(self, formulas: Sequence[Formula], sources: Mapping[Key, tuple[int, int]]) -> None:
        """`sources` gives the input that holds each key, and where in it the key begins."""
        alike: dict[tuple[str, float | None], list[int]] = defaultdict(list)
        for index, (function, *operands) in enumerate(formulas):
            # A power's derivatives are right at 0 only if its exponent is a number.
            is_fixed_power = function == "pow" and not operands[1][1]
            alike[function, operands[1][0] if is_fixed_power else None].append(index)
        inner: dict[Formula, int] = {}

        def resolve(affine: Affine) -> Angle:
            terms = []
            for key, entry, weight in affine[1]:
                if isinstance(key, tuple):
                    terms.append((-1, inner.setdefault(key, len(inner)), weight))
                else:
                    terms.append((sources[key][0], sources[key][1] + entry, weight))
            return Angle(affine[0], tuple(terms))

        self._groups = []
        for (function, exponent), indices in alike.items():
            columns = zip(*[formulas[index][1:] for index in indices], strict=True)
            maps = [AngleMap([*map(resolve, column)]) for column in columns]
            self._groups.append((function, exponent, maps))
        order = [index for indices in alike.values() for index in indices]
        self._places = sorted(range(len(order)), key=order.__getitem__)
        self._inner = FormulaMap(list(inner), sources) if inner else None

    def apply(self, inputs: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._inner is not None:
            inputs = [*inputs, self._inner.apply(inputs, dtype, device)]
        parts = []
        for function, exponent, maps in self._groups:
            operands = [each.apply(inputs, 1, dtype, device) for each in maps]
            is_plain = exponent is None
            parts.append(
                getattr(torch, function)(*operands if is_plain else (operands[0], exponent))
            )
        if len(parts) == 1:
            return parts[0]
        rows = torch.broadcast_tensors(*[part[..., :1] for part in parts])[0].shape[0]
        joined = torch.cat([part.expand(rows, 1, -1) for part in parts], -1)
        return joined.index_select(-1, constant(self._places, torch.int64, device))
