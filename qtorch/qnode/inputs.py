"""Turns a call's tensors into a program's inputs, and checks the values that must obey a rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtorch import torch_private
from qtorch.circuit.blueprint import Blueprint, Key, keys_in
from qtorch.circuit.channels import check_probability
from qtorch.compiler.translate import Source, Translated, angle_sources, places_in, to_angle
from qtorch.devices import hardware
from qtorch.devices.angles import AngleMap
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import adjoint, as_rows
from qtorch.measure.setting import Coefficients, Request
from qtorch.qnode.binding import Extent, Slot
from qtorch.qnode.formulas import FormulaMap

NORM_TOLERANCE = 1e-4


def _to_pairs(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.to(dtype.to_complex()).resolve_conj())
    tensor = tensor.to(dtype)
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)


def _tolerance(given: torch.dtype) -> float:
    return max(NORM_TOLERANCE, torch.finfo(given).eps if given.is_floating_point else 0)


def _refuse_where(is_wrong: Tensor, values: Tensor, message: str) -> None:
    """Raise `message`, with the first wrong value for its {}. A compiled graph checks it too."""
    wrong = torch_private.peek(is_wrong, torch.bool)
    if wrong is None:
        torch_private.assert_in_graph(~is_wrong, message.format("another value"))
    elif wrong.any():
        value = torch_private.peek(values, torch.float64)[wrong][0]
        raise ValueError(message.format(f"{value:.6g}"))


def _start_state(amplitudes: Tensor, dtype: torch.dtype, normalize: bool) -> Tensor:
    pairs = _to_pairs(amplitudes, dtype)
    if normalize:  # scaled first, so that squares neither overflow nor vanish
        largest = pairs.detach().abs().amax((-2, -1), keepdim=True)
        message = "prepare: cannot normalize amplitudes that are all zero"
        _refuse_where(largest == 0, largest, message)
        pairs = pairs / largest
        return pairs / (pairs * pairs).sum((-2, -1), keepdim=True).sqrt()
    norms = pairs.detach().square().sum((-2, -1)).sqrt()
    _refuse_where(
        (norms - 1).abs() > _tolerance(amplitudes.dtype),
        norms,
        "prepare: the amplitudes must have norm 1; got {}. Pass normalize=True to have them scaled",
    )
    return pairs


def _gate_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a unitary or Kraus operators as pairs, unless training has spoiled them."""
    pairs = _to_pairs(matrices, dtype)
    stacked = torch.complex(*pairs.detach().unbind(-1)).flatten(0, -2)
    identity = torch.eye(stacked.shape[-1], dtype=dtype, device=stacked.device)
    error = (hardware.matmul(adjoint(stacked), stacked) - identity).abs().amax()
    if matrices.ndim == 2:
        rule = "unitary: the matrix is not unitary: U^H U - I must be 0"
    else:
        rule = "kraus: the operators do not preserve the trace: sum(K^H K) - I must be 0"
    _refuse_where(
        ~(error <= _tolerance(matrices.dtype)),
        error,
        rule + "; got {} in an entry. To train it, use a parametrization such as "
        "torch.nn.utils.parametrizations.orthogonal",
    )
    return pairs


def _with_batch(tensor: Tensor, own_dims: int, batch: tuple[int, ...]) -> Tensor:
    """Return a tensor with the whole batch shape, unless it has one row, which all rows share."""
    own = tensor.shape[: tensor.ndim - own_dims]
    if math.prod(own) == 1 or own == batch:
        return tensor
    return tensor.expand(*batch, *tensor.shape[len(own) :])


def _find_slots(
    translated: Translated,
    blueprint: Blueprint,
    requests: Sequence[Request],
    coefficients: Coefficients,
) -> dict[Key, Slot]:
    parameters = blueprint.parameters + coefficients.parameters
    slots: dict[Key, Slot] = {
        name: Slot(f"Parameter {name!r}", shape) for name, shape in parameters
    }
    used = set(keys_in(coefficients.affines))
    for key, shape in blueprint.tensor_shapes:
        slots[key] = Slot("a tensor angle", shape, is_weak=key in blueprint.weak)
    angles = {source.keys[0] for source in translated.sources if source.kind == "parameter"}
    real = angles | used
    for kind, keys, _ in translated.sources:
        if kind in ("start", "matrix") and (held := keys[0]) not in real:
            label = "prepare's tensor" if kind == "start" else "a gate's matrix"
            label = slots[held].label if isinstance(held, str) else label
            slots[held] = slots[held]._replace(label=label, may_be_complex=True)
    own = {key: Slot("an observable's coefficient", ()) for key in used if isinstance(key, int)}
    for term in (term for each in requests for terms in each.observables for term in terms):
        for matrix in term.matrices:
            if matrix.live is not None:
                shape = (1 << len(matrix.wires),) * 2
                own[matrix.live] = Slot("a Hermitian's matrix", shape, True)
    return slots | {key: own[key] for key in sorted(own)}


def _map_formulas(sources: Sequence[Source]) -> list[FormulaMap]:
    formulas: Any = [source.keys for source in sources if source.kind == "formulas"]
    return [FormulaMap(keys, places_in(sources)) for keys in formulas]


class Inputs:
    """Tensors become sources, which are the inputs too unless parameter shift is the method."""

    def __init__(
        self,
        translated: Translated,
        blueprint: Blueprint,
        requests: Sequence[Request],
        coefficients: Coefficients,
    ) -> None:
        _, self._sources, gate_angles, self._strengths = translated
        self._slots = _find_slots(translated, blueprint, requests, coefficients)
        self.slots = list(self._slots.values())
        self._sizes = [source.size for source in self._sources]
        self._normalize = blueprint.start is not None and blueprint.start.normalize
        self._gate_angles = None if gate_angles is None else [*map(AngleMap, gate_angles)]
        self._strength_map = AngleMap([*self._strengths])
        self._formulas = _map_formulas(self._sources)
        used = dict.fromkeys(keys_in(coefficients.affines))
        parameters = [(key, self._slots[key].shape) for key in used if isinstance(key, str)]
        self._operands = angle_sources(parameters, used, ())
        """The sources from which the observables' coefficients are computed."""
        self._operand_formulas, places = _map_formulas(self._operands), places_in(self._operands)
        angles = [to_angle(affine, places) for affine in coefficients.affines]
        self._coefficient_map = AngleMap(angles) if angles else None

    def are_ready(self, tensors: Sequence[Tensor], extent: Extent) -> bool:
        """Return whether the tensors are the sources as they stand."""
        return (
            len(tensors) == len(self._sources)
            and all(source.kind == "parameter" for source in self._sources)
            and all(
                each.dtype == extent.dtype
                and _with_batch(each, len(slot.shape), extent.batch) is each
                for each, slot in zip(tensors, self.slots, strict=True)
            )
        )

    def _shared_sources(self, tensors: Sequence[Tensor]) -> frozenset[int]:
        pairs = zip(self._slots.items(), tensors, strict=True)
        batched = {key for (key, slot), tensor in pairs if tensor.ndim > len(slot.shape)}
        return frozenset(
            index
            for index, (kind, keys, _) in enumerate(self._sources)
            if batched.isdisjoint(keys) and not (batched and kind in ("formulas", "coefficients"))
        )

    def find_shared(self, tensors: Sequence[Tensor]) -> frozenset[int]:
        """Return the program's inputs that are known to have no batch."""
        shared = self._shared_sources(tensors)
        if self._gate_angles is None:
            return shared
        return frozenset(i for i, each in enumerate(self._gate_angles) if each.sources <= shared)

    def count_bytes(self, task: Task, tensors: Sequence[Tensor]) -> tuple[int, int]:
        """Return what the inputs and their gradients take: for all rows, and for each one."""
        shared, totals = self._shared_sources(tensors), [0, 0]
        for index, (kind, _, size) in enumerate(self._sources):
            if kind == "start":  # with the copies that normalizing keeps
                size = (size << task.program.outcome_wires) * (2 if self._normalize else 1)
            totals[index not in shared] += 2 * size
        for index, size in enumerate(task.program.input_sizes[: len(self._gate_angles or ())]):
            totals[index not in task.shared] += 4 * size
        return totals[0] * task.dtype.itemsize, totals[1] * task.dtype.itemsize

    def make_coefficients(
        self, tensors: Sequence[Tensor], task: Task, extent: Extent, device: torch.device
    ) -> Tensor | None:
        """Return the observables' coefficients, if there are any: (count,) or (*batch, count)."""
        if self._coefficient_map is None:
            return None
        made = self._make(self._operands, self._operand_formulas, tensors, task, extent, device)
        rows = as_rows(task, made, [source.size for source in self._operands])
        values = self._coefficient_map.apply(rows, 1, extent.dtype, device)
        return values.reshape(*(extent.batch if values.shape[0] != 1 else ()), values.shape[-1])

    def make_sources(
        self,
        tensors: Sequence[Tensor],
        task: Task,
        extent: Extent,
        device: torch.device,
        coefficients: Tensor | None,
    ) -> list[Tensor]:
        return self._make(
            self._sources, self._formulas, tensors, task, extent, device, coefficients
        )

    def _make(
        self,
        wanted: Sequence[Source],
        formulas: Sequence[FormulaMap],
        tensors: Sequence[Tensor],
        task: Task,
        extent: Extent,
        device: torch.device,
        coefficients: Any = None,
    ) -> list[Tensor]:
        by_key, dtype = dict(zip(self._slots, tensors, strict=True)), extent.dtype
        sources: list[Tensor] = []
        for kind, keys, size in wanted:
            if kind == "coefficients":
                sources.append(coefficients)
                continue
            if kind == "formulas":
                earlier = as_rows(task, sources, [source.size for source in wanted])
                sources.append(formulas[0].apply(earlier, dtype, device))
                continue
            tensor = by_key[keys[0]]
            if kind == "parameter":
                tensor, own_dims = tensor.to(dtype), len(self._slots[keys[0]].shape)
            elif kind == "angles":
                angles = [by_key[key] for key in keys]
                if any(each.shape != tensor.shape or each.dtype != tensor.dtype for each in angles):
                    angles = list(torch.broadcast_tensors(*[each.to(dtype) for each in angles]))
                tensor, own_dims = torch.stack(angles, -1).to(dtype), 1
            elif kind == "start":
                tensor, own_dims = _start_state(tensor, dtype, self._normalize), 2
                if missing := size // 2 - tensor.shape[-2]:
                    tensor = torch.nn.functional.pad(tensor, (0, 0, 0, missing))
            else:
                convert = _gate_matrices if kind == "matrix" else _to_pairs
                tensor, own_dims = convert(tensor, dtype), tensor.ndim + 1
            sources.append(_with_batch(tensor, own_dims, extent.batch))
        return sources

    def _check_strengths(self, sources: Sequence[Tensor], task: Task, device: torch.device) -> None:
        rows = as_rows(task, [tensor.detach() for tensor in sources], self._sizes)
        values = self._strength_map.apply(rows, 1, task.dtype, device)
        known = torch_private.peek(values, torch.float64)
        if known is None:
            holds = ~((values < 0) | (values > 1))
            torch_private.assert_in_graph(holds, "the probability of noise must be between 0 and 1")
        elif ((known < 0) | (known > 1)).any():
            for name, column in zip(self._strengths.values(), values.unbind(-1), strict=True):
                for value in torch_private.peek(column, torch.float64).ravel():
                    check_probability(value, name)

    def make_inputs(self, sources: list[Tensor], task: Task, device: torch.device) -> list[Tensor]:
        """Return the program's inputs, but for a seed."""
        if self._strengths:
            self._check_strengths(sources, task, device)
        inputs, program = list(sources), task.program
        if self._gate_angles is not None:
            rows = as_rows(task, sources, self._sizes)
            inputs = [each.apply(rows, 1, task.dtype, device) for each in self._gate_angles]
            inputs += [t for t, s in zip(sources, self._sources, strict=True) if s.kind == "start"]
        if program.outcome_wires and program.start is not None:  # they come last, at 0
            padding = 0, (2 << program.outcome_wires) - 2
            inputs[program.start] = torch.nn.functional.pad(inputs[program.start], padding)
        return inputs
