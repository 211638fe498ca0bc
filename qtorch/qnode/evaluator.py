"""The path of one call: from tensors, through a simulator, to the measurements' results."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qtorch import torch_private
from qtorch.circuit import origins
from qtorch.circuit.blueprint import Key
from qtorch.circuit.channels import check_probability
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.measurements import Measurement
from qtorch.compiler.translate import SEED_SIZE, Compiled, places_in
from qtorch.devices import get_simulator, hardware, memory
from qtorch.devices.automatic import choose_simulator
from qtorch.devices.simulator import Task
from qtorch.devices.torch_ops import TorchSimulator
from qtorch.devices.torch_ops.angles import AngleMap
from qtorch.interface.call import Call, ShiftRule
from qtorch.interface.function import run
from qtorch.interface.placement import match_gpu_device
from qtorch.interface.shift import is_smooth
from qtorch.interface.shots import get_sampler
from qtorch.qnode import binding
from qtorch.qnode.binding import Extent, Slot
from qtorch.qnode.formulas import FormulaMap
from qtorch.qnode.route import plan_route

_CPU = torch.device("cpu")
_CACHED_SIGNATURES = 64
_signature = attrgetter("shape", "dtype", "device", "layout")


class _Bound(NamedTuple):
    """What follows from the shapes, dtypes and devices of a call's tensors."""

    call: Call
    extent: Extent
    direct: bool
    """Whether the tensors are the program's inputs as they stand, and its outputs the results."""


def _shift_rule(compiled: Compiled) -> ShiftRule | None:
    if compiled.gate_angles is None:
        return None
    program = smooth = compiled.program
    if not all(map(is_smooth, program.readouts)):
        fewer = replace(program, readouts=tuple(filter(is_smooth, program.readouts)))
        smooth = program.derived.setdefault(ShiftRule, fewer)
    return ShiftRule(tuple(group.half_frequency for group in compiled.gate_angles), smooth)


class Evaluator:
    """Takes a list of values: one per Parameter, in the order of `names`, then the live tensors."""

    registry: ClassVar[WeakValueDictionary[str, Evaluator]] = WeakValueDictionary()
    _keys = itertools.count()

    def __init__(
        self,
        circuit: Circuit,
        measurements: Sequence[Measurement],
        several: bool,
        simulator: str,
        diff_method: str,
        shots: int | None,
        generator: torch.Generator | None,
    ) -> None:
        blueprint = circuit._blueprint()
        self.live = list(circuit._tensors)
        self.several, self._shots, self._generator = several, shots, generator
        self._normalize = blueprint.start is not None and blueprint.start.normalize
        self.names = tuple(name for name, _ in blueprint.parameters)
        self._slots: dict[Key, Slot] = {
            name: Slot(f"Parameter {name!r}", shape) for name, shape in blueprint.parameters
        }
        self._slots.update(dict.fromkeys(range(len(self.live)), Slot("a tensor angle", ())))
        places: dict[tuple[int, int], int] = {}

        def hold(tensor: Tensor, dims: int) -> int:
            if (id(tensor), dims) not in places:
                places[id(tensor), dims] = len(self.live)
                label = "a Hermitian's matrix" if dims else "an observable's coefficient"
                self._slots[len(self.live)] = Slot(label, tuple(tensor.shape[:dims]), dims > 0)
                self.live.append(tensor)
            return places[id(tensor), dims]

        route = plan_route(blueprint, measurements, simulator, diff_method, shots, hold)
        self._simulator, self._method, self.outputs, self.compiled = route[:4]
        self._branching, self._outcome_wires = route.branching, route.outcome_wires
        angles = {key for s in self.compiled.sources if s.kind == "parameter" for key in s.keys}
        for kind, (key, *_), _ in self.compiled.sources:
            if kind == "start" and key not in angles:
                label, shape, *_ = self._slots[key]
                if isinstance(key, int):
                    label, shape = "prepare's tensor", tuple(self.live[key].shape[-1:])
                self._slots[key] = Slot(label, shape, True)
            elif kind == "matrix":
                assert isinstance(key, int)
                self._slots[key] = Slot("a gate's matrix", tuple(self.live[key].shape), True)
        for key in circuit._weak:
            self._slots[key] = self._slots[key]._replace(is_weak=True)
        self.slots = list(self._slots.values())
        self._origins = origins.find(self.live)
        self._shift = _shift_rule(self.compiled)
        sizes = [source.size for source in self.compiled.sources]
        self._angle_maps = [AngleMap(g.angles, sizes) for g in self.compiled.gate_angles or ()]
        strengths = list(self.compiled.strengths)
        self._strengths = AngleMap(strengths, sizes) if strengths else None
        self._formulas = None
        for kind, keys, _ in self.compiled.sources:
            if kind == "formulas":
                self._formulas = FormulaMap(cast(Any, keys), places_in(self.compiled.sources))
        self._bound: dict[Any, _Bound] = {}
        self._key = str(next(self._keys))  # torch.compile would make an integer symbolic
        self.registry[self._key] = self

    def fresh_tensors(self) -> list[Tensor]:
        """Return the live tensors, unless one of them has gone stale."""
        origins.require_fresh(self._origins)
        return self.live

    def call(self, values: list[Any]) -> Any:
        if is_dynamo_compiling():
            # Imported here because registering it loads torch's compiler, which takes seconds.
            from qtorch.qnode.traced import call_in_graph

            results = call_in_graph(self._key, values)
        else:
            results = self.evaluate(values)
        return tuple(results) if self.several else results[0]

    def _require_state(self, task: Task) -> None:
        if self._outcome_wires:
            n_qubits = task.program.n_wires - self._outcome_wires
            memory.require(
                memory.state_bytes(task),
                task.device,
                f"the 2^{self._outcome_wires} outcomes of mid-circuit measurements "
                f"on {n_qubits} qubits",
                "with shots, only the outcomes that occur are followed",
            )
        elif task.program.n_wires > 40 and self._simulator != "density":
            memory.require_for(task, memory.state_bytes(task), False)  # its shapes may overflow

    def _check_strengths(self, inputs: list[Tensor], task: Task, device: torch.device) -> None:
        assert self._strengths is not None
        rows = binding.as_rows([t.detach() for t in inputs], self.compiled.sources, task.rows)
        values = self._strengths.apply(rows, 1, task.dtype, device)
        known = torch_private.peek(values, torch.float64)
        if known is None:
            holds = ~((values < 0) | (values > 1))
            torch_private.assert_in_graph(holds, "the probability of noise must be between 0 and 1")
        elif ((known < 0) | (known > 1)).any():
            for name, column in zip(
                self.compiled.strengths.values(), values.unbind(-1), strict=True
            ):
                for value in torch_private.peek(column, torch.float64).ravel():
                    check_probability(value, name)

    def _widen_start(self, inputs: list[Tensor], task: Task) -> list[Tensor]:
        """Put the wires that hold outcomes, at 0, behind the amplitudes of `prepare`."""
        if self._outcome_wires and (start := task.program.start) is not None:
            padding = 0, (2 << self._outcome_wires) - 2
            needed = 2 * (inputs[start].numel() << self._outcome_wires) * task.dtype.itemsize
            if isinstance(needed, int):  # torch.compile may leave it symbolic
                memory.require(needed, task.device, "the outcomes' start states", "use shots")
            inputs = [
                *inputs[:start],
                torch.nn.functional.pad(inputs[start], padding),
                *inputs[start + 1 :],
            ]
        return inputs

    def _bind(self, tensors: Sequence[Tensor], weak: Sequence[int]) -> _Bound:
        extent = binding.find_extent(self.slots, tensors, weak)
        devices = {tensor.device for tensor in tensors}
        device = match_gpu_device(tensors)[0].device if devices - {_CPU} else _CPU
        hardware.require_dtype(device, extent.dtype)
        name = self._simulator
        simulator = get_simulator(
            choose_simulator(device, extent.dtype) if name == "auto" else name
        )
        if self._shots is not None:
            simulator = get_sampler(simulator, self._shots, self._branching)
        rows, shapes = math.prod(extent.batch), tuple(extent.batch + o.shape for o in self.outputs)
        task = Task(self.compiled.program, rows, 1, extent.dtype, simulator.place(device), shapes)
        if task.device.type != "meta" and isinstance(rows, int):
            self._require_state(task)
        direct = (
            self._method == "adjoint"
            and not self.live
            and len(devices) <= 1
            and extent.dtype == extent.result_dtype
            and all(output.finish is None for output in self.outputs)
            and all(source.kind == "parameter" for source in self.compiled.sources)
            and all(
                tensor.dtype == extent.dtype
                and binding.spread(tensor, len(slot.shape), extent.batch) is tensor
                for tensor, slot in zip(tensors, self.slots, strict=True)
            )
        )
        return _Bound(Call(simulator, task, False, self._shift), extent, direct)

    def evaluate(self, values: Sequence[Any], weak: tuple[int, ...] = ()) -> Sequence[Any]:
        """Return a result per measurement. `weak` lists tensors that stand for plain numbers."""
        tensors: Sequence[Tensor] = values
        try:
            key = (weak, *map(_signature, values))
        except AttributeError:  # a number, a list or a NumPy array
            tensors, weak = binding.to_tensors(self.slots, values)
            key = (weak, *map(_signature, tensors))
        try:
            bound = self._bound[key]
        except KeyError:
            if len(self._bound) >= _CACHED_SIGNATURES:
                self._bound.clear()
            bound = self._bound[key] = self._bind(tensors, weak)
        except TypeError:  # a size that torch.compile left symbolic cannot be hashed
            bound = self._bind(tensors, weak)
        return run(bound.call, tensors) if bound.direct else self._run(bound, tensors)

    def _run(self, bound: _Bound, tensors: Sequence[Tensor]) -> list[Any]:
        call, extent, _ = bound
        tensors = match_gpu_device(tensors)
        by_key = dict(zip(self._slots, tensors, strict=True))
        inputs = binding.make_inputs(
            self.compiled.sources, by_key, self._slots, extent, self._normalize, self._formulas
        )
        arrays: Sequence[Tensor]
        device = tensors[0].device if tensors else _CPU
        if self._strengths is not None:
            self._check_strengths(inputs, call.task, device)
        given = inputs if self._shift is None else self._shift_inputs(call, inputs, device)
        given = self._widen_start(given, call.task)
        if self._method == "backprop":
            arrays = cast(TorchSimulator, call.simulator).trace(call.task, given)
        else:
            arrays = [array.to(device) for array in run(call, given)]
        if self._method != "adjoint" and inputs:
            # A sum of no entries, so that an input that no gate uses gets zeros and not None.
            nothing = torch.cat([tensor.flatten()[:0] for tensor in inputs]).sum()
            arrays = [array + nothing for array in arrays]
        live = tensors[len(self.names) :]
        if any(output.finish for output in self.outputs):
            live = [tensor if tensor.is_complex() else tensor.to(extent.dtype) for tensor in live]
        results = []
        for output, array in zip(self.outputs, arrays, strict=True):
            result = array if output.finish is None else output.finish(array, live, call)
            if isinstance(result, Tensor) and result.is_floating_point():
                result = result.to(extent.result_dtype)
            results.append(result)
        return results

    def _shift_inputs(
        self, call: Call, sources: list[Tensor], device: torch.device
    ) -> list[Tensor]:
        dtype, kinds = call.task.dtype, self.compiled.sources
        rows = binding.as_rows(sources, kinds, call.task.rows)
        inputs = [angle_map.apply(rows, 1, dtype, device) for angle_map in self._angle_maps]
        inputs += [t for t, source in zip(sources, kinds, strict=True) if source.kind == "start"]
        if self._shots is None:
            return [*inputs, torch.zeros(SEED_SIZE, dtype=dtype, device=device)]
        # Drawn here, where torch can see it, so that vmap, checkpoint and compile treat it as they
        # treat dropout. Each part is small enough to be exact in float32.
        return [*inputs, self._draw(1 << 23, (SEED_SIZE,)).to(device, dtype)]

    def _draw(self, limit: int, shape: tuple[int, ...]) -> Tensor:
        if (generator := self._generator) is None:
            return torch.randint(limit, shape, device=_CPU)
        return torch.randint(limit, shape, generator=generator, device=generator.device)

    def for_replica(self) -> Evaluator:
        """Replicas in threads would draw from one generator in no fixed order."""
        if (
            self._shots is None
            or torch.compiler.is_compiling()
            or torch_private.is_bound_to_thread()
        ):
            return self
        other = copy.copy(self)
        other._generator = torch.Generator().manual_seed(int(self._draw(1 << 62, ())))
        return other
