"""The path of one call: from tensors, through a simulator, to the measurements' results."""

from __future__ import annotations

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

from qtorch.circuit.blueprint import Key
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.measurements import Measurement
from qtorch.compiler.compile import SEED_SIZE, Compiled, compile_circuit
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
from qtorch.qnode import binding, method
from qtorch.qnode.binding import Extent, Slot
from qtorch.qnode.outputs import plan_output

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
        blueprint, n_wires = circuit._blueprint(), circuit.n_wires
        self.live = list(circuit._tensors)
        trains_matrix = bool(self.live) and any(
            type(i.detail) is int for i in blueprint.instructions
        )
        self._simulator, self._method = method.resolve(simulator, diff_method, shots, trains_matrix)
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

        shift = self._method == "parameter-shift"
        normed = blueprint.start is None or self._normalize
        self.outputs = [plan_output(m, n_wires, shift, shots, normed, hold) for m in measurements]
        self.compiled = compile_circuit(blueprint, tuple(o.readout for o in self.outputs), shift)
        angles = {key for s in self.compiled.sources if s.kind == "parameter" for key in s.keys}
        for kind, (key, *_), _ in self.compiled.sources:
            if kind == "start" and key not in angles:
                label = self._slots[key].label if isinstance(key, str) else "prepare's tensor"
                self._slots[key] = Slot(label, (1 << n_wires,), True)
            elif kind == "matrix":
                assert isinstance(key, int)
                self._slots[key] = Slot("a unitary's matrix", tuple(self.live[key].shape), True)
        for key in circuit._weak:
            self._slots[key] = self._slots[key]._replace(is_weak=True)
        self.slots = list(self._slots.values())
        self._shift = _shift_rule(self.compiled)
        sizes = [source.size for source in self.compiled.sources]
        self._angle_maps = [AngleMap(g.angles, sizes) for g in self.compiled.gate_angles or ()]
        self._bound: dict[Any, _Bound] = {}
        self._key = str(next(self._keys))  # torch.compile would make an integer symbolic
        self.registry[self._key] = self

    def call(self, values: list[Any]) -> Any:
        if is_dynamo_compiling():
            # Imported here because registering it loads torch's compiler, which takes seconds.
            from qtorch.qnode.traced import call_in_graph

            results = call_in_graph(self._key, values)
        else:
            results = self.evaluate(values)
        return tuple(results) if self.several else results[0]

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
            simulator = get_sampler(simulator, self._shots)
        rows, shapes = math.prod(extent.batch), tuple(extent.batch + o.shape for o in self.outputs)
        task = Task(self.compiled.program, rows, 1, extent.dtype, simulator.place(device), shapes)
        if task.device.type != "meta" and isinstance(rows, int) and task.program.n_wires > 40:
            memory.require_for(task, memory.state_bytes(task), False)  # its shapes may overflow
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
            self.compiled.sources, by_key, self._slots, extent, self._normalize
        )
        arrays: Sequence[Tensor]
        device = tensors[0].device if tensors else _CPU
        if self._method == "backprop":
            arrays = cast(TorchSimulator, call.simulator).trace(call.task, inputs)
        else:
            given = inputs if self._shift is None else self._shift_inputs(call, inputs, device)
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
        rows = [call.as_rows(t, source.size) for t, source in zip(sources, kinds, strict=True)]
        inputs = [angle_map.apply(rows, 1, dtype, device) for angle_map in self._angle_maps]
        inputs += [t for t, source in zip(sources, kinds, strict=True) if source.kind == "start"]
        if self._shots is None:
            return [*inputs, torch.zeros(SEED_SIZE, dtype=dtype, device=device)]
        # Drawn here, where torch can see it, so that vmap, checkpoint and compile treat it as they
        # treat dropout. Each part is small enough to be exact in float32.
        if self._generator is None:
            seed = torch.randint(1 << 23, (SEED_SIZE,), device=_CPU)
        else:
            generator = self._generator
            seed = torch.randint(
                1 << 23, (SEED_SIZE,), generator=generator, device=generator.device
            )
        return [*inputs, seed.to(device, dtype)]
