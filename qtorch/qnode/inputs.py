"""Builds a Program's inputs from a call's tensors, and checks the values that have a valid range.

A Program is a compiled circuit, and its inputs are flat real arrays of angles, matrices or
amplitudes. `compiler/translate.py` describes each array to build (a source) by an InputSource,
which gives its `size`, and lists the kinds with their shapes. Building takes two steps, both of
differentiable torch operations:

1. `make_sources` casts, stacks and broadcasts the tensors. Each source is real, and holds
   (rows, size) numbers, or (size,) if all rows share it. A row is one sample of the flat batch.
2. `make_inputs` checks ranges, such as that of a noise strength. Under parameter shift it also
   evaluates each gate's angle, offset + sum of weight * source[entry], as (rows or 1, 1, angles).
   The middle axis is the one on which simulators carry derivatives. Under any other method of
   differentiation, the sources are the inputs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.spec import CircuitSpec, Key, keys_in
from qtorch.compiler.translate import (
    InputSource,
    TranslatedCircuit,
    angle_sources,
    operands_of,
    places_in,
    to_angle,
)
from qtorch.devices import ir, torch_private
from qtorch.devices.angles import AngleMap
from qtorch.devices.checks import refuse_where
from qtorch.devices.orbital_blocks import smooth_blocks
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import as_rows, concatenate, constant, take
from qtorch.measure.requests import Coefficients, MeasurementPlan, MeasurementRequest
from qtorch.qnode import arrays
from qtorch.qnode.binding import ArgumentSpec, CallExtent
from qtorch.qnode.formulas import FormulaMap

CONSTANTS = "constant angles"
"""The name of the hidden Parameter of constants.py. It is not an identifier, so it cannot clash
with the name of a user's Parameter."""

_ARRAY_LABELS = {
    "prepare": "prepare's tensor",
    "prepare_mixed": "prepare_mixed's matrix",
    "jump": "a jump's matrix",
}

_INFINITE_SLOPE = (
    "the derivative by a damping's strength can be infinite at {}; keep the strength below that, "
    "as with clamp(max=1 - 1e-6), or detach it"
)


def _with_batch(tensor: Tensor, own_dims: int, batch: tuple[int, ...]) -> Tensor:
    """Expand a tensor to the whole batch shape, unless it has one row, which all rows share."""
    own = tensor.shape[: tensor.ndim - own_dims]
    if math.prod(own) == 1 or own == batch:
        return tensor
    return tensor.expand(*batch, *tensor.shape[len(own) :])


def _stack(tensors: Sequence[Tensor], axis: int, dtype: torch.dtype) -> Tensor:
    """Stack tensors. If they differ in shape or dtype, they are broadcast and cast to `dtype`."""
    shape, given = tensors[0].shape, tensors[0].dtype
    if any(each.shape != shape or each.dtype != given for each in tensors):
        dtype = dtype.to_complex() if any(each.is_complex() for each in tensors) else dtype
        tensors = torch.broadcast_tensors(*[each.to(dtype) for each in tensors])
    return torch.stack(list(tensors), axis)


def _find_argument_specs(
    translated: TranslatedCircuit,
    spec: CircuitSpec,
    requests: Sequence[MeasurementRequest],
    coefficients: Coefficients,
) -> dict[Key, ArgumentSpec]:
    """Return what each value of a call must be like, by key, in the order of the values."""
    parameters = spec.parameters + coefficients.parameters
    argument_specs: dict[Key, ArgumentSpec] = {
        name: ArgumentSpec(f"Parameter {name!r}", shape, is_weak=name == CONSTANTS)
        for name, shape in parameters
    }
    used = set(keys_in(coefficients.affines))
    for key, shape in spec.tensor_shapes:
        argument_specs[key] = ArgumentSpec("a tensor angle", shape, is_weak=key in spec.weak)
    angles = {source.keys[0] for source in translated.sources if source.kind == "parameter"}
    real = angles | used
    for kind, keys, _, readers in translated.sources:
        for held in set(keys) - real if kind in ("start", "matrix") else ():
            label = _ARRAY_LABELS.get(readers[0].name, "a gate's matrix")
            label = argument_specs[held].label if isinstance(held, str) else label
            argument_specs[held] = argument_specs[held]._replace(label=label, may_be_complex=True)
    own = {
        key: ArgumentSpec("an observable's coefficient", ()) for key in used if isinstance(key, int)
    }
    for held, layout, _ in coefficients.integrals:
        if isinstance(held, int):
            own[held] = ArgumentSpec(
                f"the integrals {layout.name}", layout.shape, layout.is_complex
            )
        elif held not in real:
            argument_specs[held] = argument_specs[held]._replace(may_be_complex=True)
    for term in (term for each in requests for terms in each.observables for term in terms):
        for matrix in term.matrices:
            if matrix.captured is not None:
                shape = (1 << len(matrix.wires),) * 2
                own[matrix.captured] = ArgumentSpec("a Hermitian's matrix", shape, True)
    return argument_specs | {key: own[key] for key in sorted(own)}


def _map_formulas(sources: Sequence[InputSource]) -> dict[int, FormulaMap]:
    formulas: Any = {i: each.keys for i, each in enumerate(sources) if each.kind == "formulas"}
    return {index: FormulaMap(keys, places_in(sources)) for index, keys in formulas.items()}


class InputBuilder:
    """Builds one Program's inputs.

    Its methods take a call's tensors in this order: the Parameters' values, and then the tensors
    that the circuit and the observables hold themselves.
    """

    def __init__(
        self,
        translated: TranslatedCircuit,
        spec: CircuitSpec,
        requests: Sequence[MeasurementRequest],
        coefficients: Coefficients,
    ) -> None:
        _, self._sources, gate_angles, limits, _ = translated
        self._specs_by_key = _find_argument_specs(translated, spec, requests, coefficients)
        self.argument_specs = list(self._specs_by_key.values())
        self._sizes = [source.size for source in self._sources]
        self._stacks = [i for i, source in enumerate(self._sources) if source.is_stack]
        self._picks = {i: self._find_picks(s) for i, s in enumerate(self._sources) if s.readers}
        are_periodic = map(all, (translated.program.shifts or ())[len(self._stacks) :])
        self._gate_angles = (
            None if gate_angles is None else [*map(AngleMap, gate_angles, are_periodic)]
        )
        self._limits = [limit for _, limit in limits]
        if limits:
            self._limited = AngleMap([angle for angle, _ in limits])
            self._ranges = np.array([(limit.lowest, limit.highest) for limit in self._limits]).T
        self._singular: dict[int, list[int]] = defaultdict(list)
        """For each source, the indices of its limited values whose derivative is infinite at 1."""
        for place, (angle, limit) in enumerate(limits):
            for source, _, _ in angle.terms if limit.is_singular else ():
                self._singular[source].append(place)
        self._formulas = _map_formulas(self._sources)
        self._formula_operands = {
            index: set[Key]().union(*map(operands_of, self._sources[index].keys))
            for index in self._formulas
        }
        used = dict.fromkeys(keys_in(coefficients.affines))
        parameters = [(key, self._specs_by_key[key].shape) for key in used if isinstance(key, str)]
        self._operands = angle_sources(parameters, used)
        """The sources from which the observables' coefficients are computed."""
        self._operand_formulas, places = _map_formulas(self._operands), places_in(self._operands)
        angles = [to_angle(affine, places) for affine in coefficients.affines]
        self._coefficient_map = AngleMap(angles) if coefficients.size else None
        self._integrals = coefficients.integrals

    def _find_picks(self, source: InputSource) -> list[tuple[Key, np.ndarray | None]]:
        """Return the keys that a source reads, each with its flat entries, or None for all."""
        sizes = {key: math.prod(self._specs_by_key[key].shape) for key in source.keys}
        pairs = zip(source.keys, source.readers, strict=True)
        picks = [(key, np.array(each.entries or np.arange(sizes[key]))) for key, each in pairs]
        if source.kind == "matrix" and isinstance(source.keys[0], str):  # one gather per Parameter
            picks = [(source.keys[0], np.concatenate([entries for _, entries in picks]))]
        return [(k, None if np.array_equal(at, np.arange(sizes[k])) else at) for k, at in picks]

    def are_ready(self, tensors: Sequence[Tensor], extent: CallExtent) -> bool:
        """Return whether the tensors are the sources as they stand, with no range to check."""
        return (
            len(tensors) == len(self._sources)
            and not self._limits
            and all(source.kind == "parameter" for source in self._sources)
            and all(
                each.dtype == extent.dtype
                and _with_batch(each, len(argument.shape), extent.batch) is each
                for each, argument in zip(tensors, self.argument_specs, strict=True)
            )
        )

    def _shared_sources(self, tensors: Sequence[Tensor]) -> frozenset[int]:
        pairs = zip(self._specs_by_key.items(), tensors, strict=True)
        batched = {key for (key, argument), tensor in pairs if tensor.ndim > len(argument.shape)}
        return frozenset(
            index
            for index, (kind, keys, *_) in enumerate(self._sources)
            if batched.isdisjoint(self._formula_operands.get(index, keys))
            and not (batched and kind == "coefficients")
        )

    def find_shared(self, tensors: Sequence[Tensor]) -> frozenset[int]:
        """Return the program's inputs that are known to have no batch."""
        shared = self._shared_sources(tensors)
        if self._gate_angles is None:
            return shared
        origins = [{index} for index in self._stacks] + [each.sources for each in self._gate_angles]
        return frozenset(index for index, each in enumerate(origins) if each <= shared)

    def count_bytes(
        self, task: Task, tensors: Sequence[Tensor], plans: Sequence[MeasurementPlan]
    ) -> tuple[int, int]:
        """Return the memory of inputs, their gradients and temporaries: (shared, per row)."""
        shared, totals = self._shared_sources(tensors), [0, sum(p.n_temporaries for p in plans)]
        for key, layout, _ in self._integrals:
            given = tensors[[*self._specs_by_key].index(key)]
            totals[given.ndim > len(self._specs_by_key[key].shape)] += layout.n_temporaries
        for index, (kind, _, size, readers) in enumerate(self._sources):
            # normalising keeps copies for the gradient
            if kind == "start" and readers[0].normalize:
                size *= 2
            totals[index not in shared] += (6 if kind in ("matrix", "blocks") else 2) * size
        for index, counts in enumerate(task.program.shifts or ()):
            totals[index not in task.shared] += 4 * len(counts)
        return totals[0] * task.dtype.itemsize, totals[1] * task.dtype.itemsize

    def make_coefficients(
        self, tensors: Sequence[Tensor], task: Task, extent: CallExtent, device: torch.device
    ) -> Tensor | None:
        """Return the observables' coefficients, if there are any: (count,) or (*batch, count)."""
        if self._coefficient_map is None:
            return None
        made = self._make(self._operands, self._operand_formulas, tensors, task, extent, device)
        rows = as_rows(task, made, [source.size for source in self._operands])
        if len(self._coefficient_map.offsets):
            values = self._coefficient_map.apply(rows, 1, extent.dtype, device)
        else:  # torch.export.save fails on an empty constant
            values = torch.zeros(1, 1, 0, dtype=extent.dtype, device=device)
        if self._integrals:
            by_key = dict(zip(self._specs_by_key, tensors, strict=True))
            parts, done = list[Tensor](), 0
            for key, layout, n_affines in self._integrals:
                flat = arrays.pick(by_key[key], len(self._specs_by_key[key].shape), None)
                own = layout.coefficients(arrays.to_pairs(flat, extent.dtype))
                own = _with_batch(own, 1, extent.batch).reshape(-1, 1, layout.n_strings)
                parts, done = [*parts, values[..., done:n_affines], own], n_affines
            values = concatenate([*parts, values[..., done:]])
        return values.reshape(*(extent.batch if values.shape[0] != 1 else ()), values.shape[-1])

    def make_sources(
        self,
        tensors: Sequence[Tensor],
        task: Task,
        extent: CallExtent,
        device: torch.device,
        coefficients: Tensor | None,
    ) -> list[Tensor]:
        """Return a real tensor per InputSource, with (rows or 1) * size numbers."""
        return self._make(
            self._sources, self._formulas, tensors, task, extent, device, coefficients
        )

    def _make(
        self,
        wanted: Sequence[InputSource],
        formulas: Mapping[int, FormulaMap],
        tensors: Sequence[Tensor],
        task: Task,
        extent: CallExtent,
        device: torch.device,
        coefficients: Any = None,
    ) -> list[Tensor]:
        by_key, dtype = dict(zip(self._specs_by_key, tensors, strict=True)), extent.dtype
        sources: list[Tensor] = []
        for index, (kind, keys, _, readers) in enumerate(wanted):
            if kind == "coefficients":
                sources.append(coefficients)
                continue
            if kind == "blocks":  # a simulator that runs the rotations whole reads no blocks
                is_read = ir.OrbitalRotation not in task.program.kinds
                unread = torch.zeros(wanted[index].size, dtype=dtype, device=device)
                sources.append(smooth_blocks(sources[-1]) if is_read else unread)
                continue
            if kind == "formulas":
                earlier = as_rows(task, sources, [source.size for source in wanted])
                sources.append(formulas[index].apply(earlier, dtype, device))
                continue
            tensor = by_key[keys[0]]
            if kind == "parameter":
                tensor, own_dims = tensor.to(dtype), len(self._specs_by_key[keys[0]].shape)
            elif kind == "angles":
                own_dims = len(self._specs_by_key[keys[0]].shape) + 1
                tensor = _stack([by_key[key] for key in keys], -own_dims, dtype).to(dtype)
            elif kind == "observable":
                tensor, own_dims = arrays.to_pairs(tensor, dtype), 3
            elif kind == "start":
                (given,) = self._picked(index, by_key)
                tensor, own_dims = arrays.amplitudes(given, readers[0], dtype), 2
            else:
                if len(keys) > 1 and isinstance(keys[0], int):
                    stack = _stack([by_key[key] for key in keys], -3, dtype)
                else:
                    (flat,), size = self._picked(index, by_key), readers[0].dimension
                    stack = flat.unflatten(-1, (flat.shape[-1] // size**2, size, size))
                tensor, own_dims = arrays.gate_matrices(stack, readers[0], dtype), 4
            sources.append(_with_batch(tensor, own_dims, extent.batch))
        return sources

    def _picked(self, source: int, by_key: Mapping[Key, Tensor]) -> list[Tensor]:
        picks = self._picks[source]
        return [
            arrays.pick(by_key[key], len(self._specs_by_key[key].shape), at) for key, at in picks
        ]

    def _check_limits(self, sources: Sequence[Tensor], task: Task, device: torch.device) -> None:
        """Raise if a value is out of range, or is differentiated where its slope is infinite."""
        rows = as_rows(task, [tensor.detach() for tensor in sources], self._sizes)
        values = self._limited.apply(rows, 1, task.dtype, device)
        lowest, highest = constant(self._ranges, task.dtype, device)
        is_wrong = (values < lowest) | (values > highest)
        if (known := torch_private.peek(is_wrong, torch.bool)) is None:
            rules = "; ".join(dict.fromkeys(limit.rule for limit in self._limits))
            torch_private.assert_in_graph(~is_wrong, rules)
        elif known.any():
            for limit, column in zip(self._limits, values.unbind(-1), strict=True):
                for value in torch_private.peek(column, torch.float64).ravel():
                    limit.check(value)
        for source, places in self._singular.items():
            is_ignored = sources[source].requires_grad and not torch.is_grad_enabled()
            if torch_private.is_differentiated(sources[source]) and not is_ignored:
                strengths = take(values, places)
                refuse_where(strengths == 1, strengths, _INFINITE_SLOPE)

    def make_inputs(self, sources: list[Tensor], task: Task, device: torch.device) -> list[Tensor]:
        """Check the sources' ranges, and return the program's inputs, except for the seed."""
        if self._limits:
            self._check_limits(sources, task, device)
        if self._gate_angles is None:
            return sources
        rows, pairs = as_rows(task, sources, self._sizes), zip(sources, self._sources, strict=True)
        return [
            *[sources[index] for index in self._stacks],
            *[each.apply(rows, 1, task.dtype, device) for each in self._gate_angles],
            *[tensor for tensor, source in pairs if source.kind == "start"],
        ]
