"""The path of one call: from a QNode's tensors, through a simulator, to the measurements' results.

    once per structure   plan the measurements (measure/), and translate the circuit to a Program
    once per signature   `bind`: find the batch and the precision, and choose a simulator (route.py)
    at each call         build the inputs (inputs.py), run the Program, and finish the results

A structure is a QNode without its tensors, and a signature is the shapes, dtypes and devices of a
call's tensors. A Program is the circuit as a simulator takes it: flat input arrays, operations and
readouts (its outputs).

Values have the shape (*batch, *shape), and results (*batch, *output), where `shape` is a
Parameter's and `output` is a measurement's. The simulator sees prod(batch) rows, one for each
sample. An Evaluator holds no tensors, so equal QNodes share one (cache.py).
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.autograd.batching import COPY_SECONDS_PER_BYTE
from qtorch.autograd.call import SimulatorCall
from qtorch.autograd.function import run
from qtorch.autograd.placement import find_gpu, move
from qtorch.circuit.checks import shown
from qtorch.circuit.spec import CircuitSpec, Instruction
from qtorch.circuit.transforms import inverted
from qtorch.compiler.translate import SEED_SIZE, translate
from qtorch.devices import caches, hardware, ir, memory, torch_private
from qtorch.devices.registry import find_simulator
from qtorch.devices.simulator import Task
from qtorch.measure.planning import plan_measurement, refuse_derivative_of_counts
from qtorch.measure.requests import (
    Coefficients,
    MeasurementContext,
    MeasurementPlan,
    MeasurementRequest,
)
from qtorch.qnode import binding, broadcasting, route
from qtorch.qnode.binding import CallExtent
from qtorch.qnode.explanation import Explanation, explain
from qtorch.qnode.inputs import InputBuilder
from qtorch.qnode.options import Choice, DiffMethod
from qtorch.qnode.program_runner import ProgramRunner
from qtorch.qnode.time_series import Runner, TimeSeriesRoute, make_runner

_CPU = torch.device("cpu")
_CACHED_SIGNATURES = 64
_TO_Z_BASIS = {"X": ("ry", -math.pi / 2), "Y": ("rx", math.pi / 2)}
_signature = attrgetter("shape", "dtype", "device", "layout")
_names = map(str, itertools.count())  # torch.compile would make an integer symbolic

MeasurementBasis = tuple[ir.PauliString, str | None]
"""A Pauli basis of some wires, and the label of the snapshots at which it is read, or None."""


class QNodeStructure(NamedTuple):
    """A QNode without its tensors. Those of equal structure share an Evaluator."""

    spec: CircuitSpec
    requests: tuple[MeasurementRequest, ...]
    coefficients: Coefficients
    returns_tuple: bool
    """Whether the measurements were given as a sequence, so that the results are a tuple."""
    simulator: Choice
    diff_method: DiffMethod
    shots: int | None
    generator: torch.Generator | None


class BoundCall(NamedTuple):
    """The plan for all calls whose tensors have the same shapes, dtypes and devices."""

    runner: Runner
    direct: SimulatorCall | None
    """The fast path. It is set if the simulator's kernel, which differentiates by the adjoint
    method, takes the tensors as they stand, and its outputs are the results."""
    extent: CallExtent
    candidates: list[route.RouteCandidate]
    """The ways to run the call that the route considered, the chosen one first."""
    context: route.CallContext | None
    """The context for which the device was chosen, if the inputs are on an accelerator."""
    mapped: broadcasting.MappedAxes | None = None
    """If set, the call runs as a `vmap` over these axes, rather than with its values expanded."""


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _home(tensors: Sequence[Tensor]) -> torch.device:
    """Return the device that a call's results land on."""
    return find_gpu(tensors) or _CPU


def _context_of(tensors: Sequence[Tensor]) -> route.CallContext:
    if not (torch_private.transforms_active() and torch_private.have_memory(tensors)):
        return route.CallContext(_needs_gradient(tensors))
    transforms = torch_private.transforms_of(tensors)
    return route.CallContext(
        transforms.is_recorded, math.prod(size for _, size in transforms.batches)
    )


def _stacked(outputs: Sequence[Tensor], moments: range) -> Tensor | list[Tensor]:
    """Return a time series as (moments, *batch, *output), or as a list if its shapes differ.

    Those differ for a bond of a matrix product state, whose dimension grows.
    """
    own = [outputs[index] for index in moments]
    return torch.stack(own) if all(each.shape == own[0].shape for each in own) else own


def _plus(array: Any, zero: Tensor) -> Any:
    if isinstance(array, list):
        return [each + zero for each in array]
    return array if array.dtype == torch.int64 else array + zero


def _measuring_in(structure: QNodeStructure, basis: MeasurementBasis) -> QNodeStructure:
    """Return the structure that measures `probs` of some wires, each in its Pauli basis."""
    (word, label), spec = basis, structure.spec
    rotations = [(wire, *_TO_Z_BASIS[letter]) for wire, letter in word if letter != "Z"]
    added = [Instruction(gate, ((angle, ()),), (wire,)) for wire, gate, angle in rotations]
    instructions: list[Instruction] = []
    for each in spec.instructions:
        is_read = each.name == "snapshot" and each.word == label
        instructions += [*added, each, *map(inverted, added)] if is_read else [each]
    wires = tuple(wire for wire, _ in word)
    return structure._replace(
        spec=spec._replace(instructions=(*instructions, *(() if label else added))),
        requests=(MeasurementRequest("probs", (), False, wires, None, None, label),),
        coefficients=Coefficients(),
    )


def _require_labels(spec: CircuitSpec, requests: Sequence[MeasurementRequest]) -> None:
    labelled = [each for each in requests if each.at]
    labels = spec.count_snapshots() if labelled else ()
    for request in labelled:
        if request.at not in labels:
            known = f"only {shown([*labels])}" if labels else "or any other"
            raise ValueError(
                f"{request.kind}: the circuit has no snapshot {request.at!r}, {known}; add one "
                f"with circuit.snapshot({request.at!r})"
            )


class Evaluator:
    """Evaluates the QNodes of one structure.

    Its methods take a list of values: one per Parameter, in the order of `names`, and then the
    captured tensors, which the circuit and the observables hold by reference.
    """

    def __init__(self, structure: QNodeStructure) -> None:
        spec, requests, coefficients, self.returns_tuple, *_ = structure
        *_, simulator, diff_method, shots, generator = structure
        shift = route.check_options(simulator, diff_method, shots)
        named = find_simulator(simulator)
        is_random = named is not None and named.capabilities.samples_noise
        if is_random and spec.mixed_by is None:  # without noise, all trajectories are equal
            named, is_random = None, False
        self.has_forward_mode = shift or named is None or named.capabilities.has_forward_mode
        self._collective = named.collective if named else None
        measurement_context = MeasurementContext.of(
            spec, shift, shots, is_random, self._collective is not None
        )
        self.plans = [plan_measurement(request, measurement_context) for request in requests]
        _require_labels(spec, requests)
        readouts, self._labels = [plan.readout for plan in self.plans], [r.at for r in requests]
        """For each readout, the label of its snapshots, or None."""
        self._z_basis_readouts: dict[MeasurementBasis, int] = {}
        """A plan may also need the distribution in further Pauli bases. For each of those that has
        only Zs, this is the index of its readout."""
        self._rotated_evaluators: dict[MeasurementBasis, Evaluator] = {}
        """A Program has no readout for any other basis, so each gets a rotated circuit."""
        pairs = zip(self.plans, requests, strict=True)
        for basis in dict.fromkeys((word, each.at) for plan, each in pairs for word in plan.bases):
            if all(letter == "Z" for _, letter in basis[0]):
                self._z_basis_readouts[basis] = len(readouts)
                readouts.append(ir.Probabilities(tuple(wire for wire, _ in basis[0])))
                self._labels.append(basis[1])
            else:
                self._rotated_evaluators[basis] = Evaluator(_measuring_in(structure, basis))
        translated = translate(
            spec, readouts, shift, shots, coefficients.size, is_random, self._labels
        )
        self._runs_twice = is_random and not shots and any(o.is_quadratic for o in self.plans)
        self.program, self._moments = translated.program, translated.moments
        self._draws_random_numbers = bool(shots) or is_random
        self._has_only_counts = all(request.kind == "counts" for request in requests)
        self._inputs = InputBuilder(translated, spec, requests, coefficients)
        self._route: route.Route | TimeSeriesRoute = (
            TimeSeriesRoute if any(self._labels) else route.Route
        )(self.program, named, str(diff_method))
        self.shapes = dict(spec.parameters + coefficients.parameters)
        self.names = tuple(self.shapes)
        self.argument_specs, self._generator, self.key = (
            self._inputs.argument_specs,
            generator,
            next(_names),
        )
        self._bound: dict[Any, BoundCall] = {}

    @caches.collector_paused()
    def bind(
        self, tensors: Sequence[Tensor], weak: Sequence[int], thorough: bool = False
    ) -> BoundCall:
        """Choose how to run calls with tensors like these.

        Args:
            tensors: The values, each of shape (*batch, *shape).
            weak: The indices of the tensors that stand for plain numbers, and so set no precision.
            thorough: Whether to estimate even the simulators that cannot win, for `explain`.
        """
        extent = binding.find_extent(self.argument_specs, tensors, weak)
        devices, device = {tensor.device for tensor in tensors}, _home(tensors)
        hardware.require_dtype(device, extent.dtype)
        if any(plan.wants_float64 for plan in self.plans) and hardware.has_float64(device):
            extent = extent._replace(dtype=torch.float64)
        rows, shared = math.prod(extent.batch), self._inputs.find_shared(tensors)
        job = Task(
            self.program, torch_private.size_hint(rows) or 1, 1, extent.dtype, device, (), shared
        )
        if (context := None if device == _CPU else _context_of(tensors)) is None:
            candidates = self._route.compare_costs(job, thorough)
        else:
            candidates = self._route.compare_costs_for(job, context, thorough)
        pairs = zip(self.plans, self._moments, strict=False)
        chosen, scalars = candidates[0], [plan.is_scalar for plan, own in pairs for _ in own]
        assert chosen.task is not None
        shapes = tuple(
            extent.batch + (() if is_scalar else readout.shape)
            for readout, is_scalar in itertools.zip_longest(chosen.task.program.readouts, scalars)
        )
        input_bytes = self._inputs.count_bytes(chosen.task, tensors, self.plans)
        mapped = None
        if len(extent.batch) > 1 and not (
            self._collective or ir.Counts in self.program.readout_kinds
        ):
            seconds = chosen.step_cost.seconds + COPY_SECONDS_PER_BYTE * job.rows * input_bytes[1]
            if seconds > broadcasting.WORTH_MAPPING_SECONDS:
                mapped = broadcasting.find_mapped_axes(self.argument_specs, tensors, extent.batch)
        runner = make_runner(chosen, rows, shapes, *input_bytes)
        if not isinstance(runner, ProgramRunner) or any(self._labels):
            return BoundCall(runner, None, extent, candidates, context, mapped)
        is_direct = (
            runner.is_one_kernel_call
            and devices | {chosen.task.device} == {device}
            and extent.dtype == extent.result_dtype
            and all(plan.finish is None for plan in self.plans)
            and self._inputs.are_ready(tensors, extent)
        )
        direct = runner.call if is_direct else None
        return BoundCall(runner, direct, extent, candidates, context, mapped)

    def evaluate(self, values: Sequence[Any], weak: tuple[int, ...] = ()) -> Sequence[Any]:
        """Return a result per measurement, of shape (*batch, *output).

        Args:
            values: Tensors, arrays, numbers or lists, each of shape (*batch, *shape).
            weak: The indices of the tensors that stand for plain numbers.
        """
        try:
            return self._evaluate(values, weak)
        except Exception as error:
            self.abort_collective(error)
            raise

    def abort_collective(self, error: Exception) -> None:
        """Make the other processes of a sharded call raise this error too, rather than wait."""
        if self._collective and not torch.compiler.is_compiling():
            self._collective.report_error(error)

    def _evaluate(self, values: Sequence[Any], weak: tuple[int, ...]) -> Sequence[Any]:
        # Outside torch.func, a layer's weights require grad even if nobody asks for a gradient.
        is_asked = self._has_only_counts and torch_private.transforms_active()
        if is_asked and any(map(binding.needs_derivative, values)):
            refuse_derivative_of_counts()
        tensors: Sequence[Tensor] = values
        try:
            key = (weak, *map(_signature, values))
        except AttributeError:  # a number, a list or a NumPy array
            tensors, weak = binding.to_tensors(self.argument_specs, values)
            key = (weak, *map(_signature, tensors))
        try:
            bound = self._bound[key]
            if bound.context is not None and bound.context != (context := _context_of(tensors)):
                bound = self._bound[key := (key, context)]
        except KeyError:
            if len(self._bound) >= _CACHED_SIGNATURES:
                self._bound.clear()
            bound = self.bind(tensors, weak)
            if not bound.extent.is_default:  # the default dtype can change between calls
                self._bound[key] = bound
        except TypeError:  # a size that torch.compile left symbolic cannot be hashed
            bound = self.bind(tensors, weak)
        if bound.mapped and not torch.compiler.is_exporting():
            return bound.mapped.apply(partial(Evaluator._evaluate, self, weak=weak), tensors)
        if not bound.runner.is_small and bound.runner.task.device.type != "meta":
            self.require(bound, tensors)
        return self._run(bound, tensors) if bound.direct is None else run(bound.direct, tensors)

    def require(self, bound: BoundCall, tensors: Sequence[Tensor]) -> None:
        """Raise InsufficientMemoryError if the call will not fit, before its inputs are built."""
        gradient = _needs_gradient(tensors)
        try:
            bound.runner.memory_check.require(torch_private.Transforms(frozenset(), 0, gradient))
        except memory.InsufficientMemoryError as error:
            self._bound.clear()  # the next call chooses again, by the memory that is free then
            others, approximations = route.alternatives(bound.candidates, gradient)
            refusal = type(error)(f"{error}{others}{approximations}")
            refusal.approximations = approximations
            raise refusal from None
        if (task := bound.runner.task).device != (home := _home(tensors)):
            memory.require(task.output_bytes, home, f"the results on {home}", "use a smaller batch")

    def _run(self, bound: BoundCall, tensors: Sequence[Tensor]) -> list[Any]:
        (runner, _, extent, *_), device = bound, _home(tensors)
        task, transforms = runner.task, None
        if any(each.device != device for each in tensors):
            tensors = binding.on_one_device(tensors, extent.dtype)
        if runner.uses_plain_autograd and torch_private.have_memory(tensors):
            transforms = torch_private.transforms_of(tensors)
            if transforms.batches or transforms.tangents or not runner.is_small:
                runner.memory_check.require(transforms)
        coefficients = self._inputs.make_coefficients(tensors, task, extent, device)
        sources = self._inputs.make_sources(tensors, task, extent, device, coefficients)
        inputs = [move(t, task.device) for t in self._inputs.make_inputs(sources, task, device)]

        def measure() -> list[Any]:
            outputs = runner.run(inputs, task.device, transforms, self._seed)
            arrays: list[Any] = [move(each, device) for each in outputs]
            if any(self._labels):
                pairs = zip(self._moments, self._labels, strict=True)
                arrays = [_stacked(arrays, own) if at else arrays[own[0]] for own, at in pairs]
            if not runner.reaches_every_input and sources:
                # Adding an empty sum gives an input that no gate uses a zero gradient, not None.
                nothing = torch.cat([tensor.flatten()[:0] for tensor in sources]).sum()
                arrays = [_plus(each, nothing) for each in arrays]
            joined = []
            for plan, at, array in zip(self.plans, self._labels, arrays, strict=False):
                parts = [self._distribution((b, at), arrays, tensors, extent) for b in plan.bases]
                joined.append(torch.cat([array, *parts], -1) if parts else array)
            return joined

        def finish(plan: MeasurementPlan, at: str | None, array: Any) -> Any:
            if isinstance(array, list):
                return torch.stack([finish(plan, None, each) for each in array], len(extent.batch))
            if plan.finish:
                batch = (array.shape[0], *extent.batch) if at else extent.batch
                array = plan.finish(array, coefficients, batch)
            return array.movedim(0, len(extent.batch)).contiguous() if at else array

        if self._runs_twice:
            # The square of a sampled mean is biased by its variance. For independent estimates a
            # and b, 2 ((a + b) / 2)**2 - (a**2 + b**2) / 2 = a b, which is unbiased.
            results = [
                2 * finish(plan, at, (a + b) / 2) - (finish(plan, at, a) + finish(plan, at, b)) / 2
                if plan.is_quadratic
                else finish(plan, at, (a + b) / 2)
                for plan, at, a, b in zip(
                    self.plans, self._labels, measure(), measure(), strict=False
                )
            ]
        else:
            results = [*map(finish, self.plans, self._labels, measure())]
        return [
            each.to(extent.result_dtype)
            if isinstance(each, Tensor) and each.is_floating_point()
            else each
            for each in results
        ]

    def _distribution(
        self,
        basis: MeasurementBasis,
        arrays: Sequence[Tensor],
        tensors: Sequence[Tensor],
        extent: CallExtent,
    ) -> Tensor:
        """Return the probabilities in a Pauli basis, (*batch, 2**k), after any axis of moments."""
        if basis in self._z_basis_readouts:
            return arrays[self._z_basis_readouts[basis]]
        rotated, dtype = self._rotated_evaluators[basis], extent.dtype
        # The circuit's Parameters and tensors come before those of the observables.
        own = [*tensors[: len(rotated.names)], *tensors[len(self.names) :]][
            : len(rotated.argument_specs)
        ]
        (values,) = rotated.evaluate(binding.on_one_device(own, dtype))
        values = values.to(_home(tensors), dtype)
        if basis[1] is None:
            return values.expand(*extent.batch, -1)
        return values.expand(*extent.batch, -1, -1).movedim(-2, 0)

    def _seed(self, rows: int) -> Tensor:
        """Return the seed input, of shape (SEED_SIZE,) or, for noise alone, (rows, SEED_SIZE).

        Its entries are below 2**23, and so exact in float32. torch generates them, so vmap,
        checkpoint and compile treat the randomness as they treat dropout's.
        """
        if self.program.shots is not None:
            return self._random_integers(1 << 23, (SEED_SIZE,))
        if self.program.is_random:
            return self._random_integers(1 << 23, (rows, SEED_SIZE))
        return torch.zeros(SEED_SIZE, device=_CPU)

    def _random_integers(self, limit: int, shape: tuple[int, ...]) -> Tensor:
        if (generator := self._generator) is None:
            return torch.randint(limit, shape, device=_CPU)
        return torch.randint(limit, shape, generator=generator, device=generator.device)

    def explain(self, values: Sequence[Any], method: str = "") -> Explanation:
        """Return how a call would run. `method` is shown in place of the route's, if given."""
        tensors, weak = binding.to_tensors(self.argument_specs, values)
        runner, _, _, candidates, *_ = self.bind(tensors, weak, thorough=True)
        gradient, home = _needs_gradient(tensors), _home(tensors)
        return explain(candidates, gradient, runner.input_bytes, self.program.n_wires, home, method)

    def for_replica(self) -> Evaluator:
        """Return an Evaluator for one thread of DataParallel.

        If a call draws random numbers, it gets its own generator, since threads run in no order.
        """
        if (
            not self._draws_random_numbers
            or torch.compiler.is_compiling()
            or torch_private.is_bound_to_thread()
        ):
            return self
        other = copy.copy(self)
        other._generator = torch.Generator().manual_seed(int(self._random_integers(1 << 62, ())))
        other._rotated_evaluators = {
            basis: each.for_replica() for basis, each in self._rotated_evaluators.items()
        }
        return other
