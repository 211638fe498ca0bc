"""The Fubini-Study metric of a circuit's pure state: the real part of the quantum geometric tensor.

    g[i, j] = Re(<d_i psi|d_j psi> - <d_i psi|psi><psi|d_j psi>)

With the n-wire state as a real vector of shape `(*batch, 2 * 2**n)` and J its Jacobian, g is
`J^T Q J`, where Q projects out psi and i psi. For p parameters, g has the shape `(*batch, p, p)`.
Each column of J is one Jacobian-vector product. The method with the least estimate is used:

- The Gram matrix of the p columns, if they fit in memory.
- One vector-Jacobian product for each row of g, so that J is never stored.
- Derivatives of a fidelity, which need no statevector (overlap_metric.py).

Stokes et al., arXiv:1909.02108, use this metric for the quantum natural gradient (see optim.py).
They compute a block-diagonal approximation, whereas this is the full matrix.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, func
from torch.autograd import forward_ad

from qtorch.analysis import recent
from qtorch.analysis.compute_uncompute import FeatureMapTraits
from qtorch.analysis.options import take_options
from qtorch.analysis.overlap_metric import (
    NativeStateFunction,
    estimate_seconds,
    metric_of_mirrored,
    mirrored,
)
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.compiler.compile import lower
from qtorch.devices import hardware, ir, memory, torch_private
from qtorch.devices.light_cones import walker_of
from qtorch.devices.overlaps import matmul_seconds, times_i
from qtorch.devices.registry import find_simulator
from qtorch.devices.simulator import Simulator
from qtorch.qnode import binding, route
from qtorch.qnode.derivatives import ParameterFunction, restrict
from qtorch.qnode.evaluator import BoundCall, Evaluator
from qtorch.qnode.options import Choice
from qtorch.qnode.qnode import QNode

_VMAP_SECONDS = 4e-3
"""The overhead of `vmap` over `jvp`, on the scale of the estimates. It saves simulating the state
itself once for each direction."""

_ESTIMATED_DIRECTIONS = 16
"""The route weighs this many directions at once. More could be run in chunks."""

_STATEVECTOR, _NATIVE_STATES, _MIRRORED = "state", "own_state", "compute-uncompute"
"""The sources of a metric. The first two are kinds of Measurement."""

_WEIGHING_SECONDS = {_NATIVE_STATES: 0.05, _MIRRORED: 2.0}
"""A source is not planned if an earlier one takes less time than this."""

_WIDEST_STATEVECTOR = 48
"""No machine holds a statevector of more wires."""

_JACOBIAN_COPIES = 4
"""A bound on how many times the Jacobian is held at once, with its gradient."""


def metric_tensor(
    circuit: Circuit, wrt: str, /, *, simulator: Choice = "auto", **values: Any
) -> Tensor:
    """Return the Fubini-Study metric, `Re(<d_i psi|d_j psi> - <d_i psi|psi><psi|d_j psi>)`.

    The derivatives are by the entries of the Parameter `wrt`, at `values`. The result has the shape
    `(*batch, *shape, *shape)`, where `shape` is that of the Parameter. It is the full metric, with
    no block-diagonal approximation, and the state must be pure. See Stokes et al.,
    arXiv:1909.02108.

    `simulator` is as for a QNode, and must be exact. One that holds no statevector, such as
    `"mps"` or `"network"`, gives the metric from overlaps, also on hundreds of wires. If a
    Parameter is called "simulator", that keyword is its value.

    >>> qt.metric_tensor(qt.Circuit(1).ry(qt.Parameter("t"), 0), "t", t=torch.tensor(0.3))
    tensor(0.2500)
    """
    (simulator,) = take_options(circuit, values, simulator=simulator)
    return joint_metric(circuit, [wrt], values, simulator)


def require_pure(circuit: Circuit) -> None:
    """Raise if the circuit's state is mixed."""
    if cause := recent.for_circuit(circuit, "mixed_by", lambda: circuit._spec().mixed_by):
        raise ValueError(f"the metric is that of a pure state, and this circuit has {cause}")


class _MetricPlan(NamedTuple):
    """The route's simulator for the directions of a metric, and what its estimates imply."""

    simulator: Choice | None
    """None on an accelerator, where the route itself counts the directions of a `vmap`."""
    extent: binding.CallExtent
    is_small: bool = False
    """Whether the directions are faster as one plain batch than under `vmap`."""
    gram_bytes: float = math.inf
    """The memory for the Gram matrix of the Jacobian, or infinity if that is the slower method."""
    source: str = _STATEVECTOR
    overlaps: Simulator | None = None
    """The simulator whose fidelities give the metric, or None if a statevector does."""
    may_change_norm: bool = False


def _route_directions(
    evaluator: Evaluator, wrt: Sequence[str], given: Sequence[Any]
) -> tuple[binding.CallExtent, BoundCall, int, int]:
    """Return the call's extent, the route for some directions, their number, and that of all."""
    with restrict(evaluator, wrt, given) as f:  # which checks the arguments
        size, directions = f.size, max(1, min(f.size, _ESTIMATED_DIRECTIONS))
    tensors, weak = binding.to_tensors(evaluator.argument_specs, given)
    extent = binding.find_extent(evaluator.argument_specs, tensors, weak)
    for name in wrt:
        place = evaluator.names.index(name)
        shape = directions, *extent.batch, *evaluator.shapes[name]
        tensors[place] = tensors[place].new_empty(()).expand(shape)
    return extent, evaluator.bind(tensors, weak), directions, size


def _plan_statevector(
    evaluator: Evaluator, wrt: Sequence[str], given: Sequence[Any]
) -> tuple[_MetricPlan, Simulator, float]:
    """Return the plan on a statevector, its simulator, and its seconds or infinity."""
    extent, bound, directions, size = _route_directions(evaluator, wrt, given)
    chosen = bound.candidates[0]
    simulator, task, scale = chosen.simulator, chosen.task, size / directions
    assert task is not None
    choice = (simulator.option or simulator.name) if bound.context is None else None
    forward, step = chosen.costs
    if math.isinf(step.seconds) or not simulator.capabilities.has_forward_mode:
        return _MetricPlan(choice, extent), simulator, math.inf
    jacobian_bytes = size * (task.rows // directions) * task.state_bytes
    multiplications = size * jacobian_bytes // task.dtype.itemsize
    gram_seconds = matmul_seconds(multiplications, task.dtype, task.device)
    # The processes of a distributed simulator must not choose by their own estimates or memory.
    may_store = gram_seconds < scale * step.seconds and not simulator.collective
    gram_bytes = _JACOBIAN_COPIES * jacobian_bytes if may_store else math.inf
    is_small = scale * forward.seconds < _VMAP_SECONDS and gram_bytes <= memory.ALWAYS_FITS
    seconds = 2 * scale * forward.seconds + min(gram_seconds, scale * step.seconds)
    needed = step.bytes // directions
    if needed > memory.ALWAYS_FITS and needed > memory.free_bytes(task.device):
        seconds = math.inf
    return _MetricPlan(choice, extent, is_small, gram_bytes), simulator, seconds


def _sources(circuit: Circuit, simulator: Choice) -> list[str]:
    """Return the sources of the metric to weigh, in order."""
    named = find_simulator(simulator)
    if named is None or named.capabilities.samples_noise:  # which a pure state has none of
        sources = [_STATEVECTOR, _NATIVE_STATES, _MIRRORED]
    else:
        kinds = {_STATEVECTOR: ir.Amplitudes, _NATIVE_STATES: ir.NativeState}
        own = [source for source, kind in kinds.items() if kind in named.capabilities.readouts]
        sources = [_STATEVECTOR] if named.collective else own or [_MIRRORED]
    if circuit.n_wires > _WIDEST_STATEVECTOR and sources[1:] and _STATEVECTOR in sources:
        sources.remove(_STATEVECTOR)
    return sources


def _state_node(circuit: Circuit, source: str, simulator: Choice) -> QNode:
    """Return the QNode of the state. For _MIRRORED, it only checks the arguments."""
    if source == _MIRRORED:
        return recent.node_of(circuit, _NATIVE_STATES, "auto")
    return recent.node_of(circuit, source, simulator)


def _mirrored_call(
    circuit: Circuit, wrt: Sequence[str], values: Mapping[str, Any], simulator: Choice
) -> tuple[Evaluator, list[str], list[Any]]:
    """Return the compute-uncompute circuit, the Parameters of its two halves, and its values."""
    node, copies = recent.for_circuit(
        circuit, (_MIRRORED, *wrt, simulator), lambda: mirrored(circuit, wrt, simulator)
    )
    given = node._values({**values, **{other: values[name] for name, other in copies.items()}})
    return node._evaluator, [*wrt, *copies.values()], given


def _plan(
    circuit: Circuit, choice: Choice, wrt: Sequence[str], values: Mapping[str, Any]
) -> _MetricPlan:
    sources = _sources(circuit, choice)
    node = _state_node(circuit, sources[0], choice)
    given, plan, seconds = node._values(values), None, math.inf
    if sources[0] == _STATEVECTOR:
        plan, simulator, seconds = _plan_statevector(node._evaluator, wrt, given)
    elif sources[0] == _MIRRORED:
        _route_directions(node._evaluator, wrt, given)  # which checks the arguments
    for source in sources[plan is not None :]:
        if seconds < _WEIGHING_SECONDS[source]:
            break
        may_change_norm = bool(walker_of(lower(node._evaluator.program)).norm_changing)
        # Overlaps refuse a state that is not normalised, so they are then the last resort.
        if may_change_norm and seconds < math.inf:
            break
        if source == _NATIVE_STATES:
            evaluator = _state_node(circuit, source, choice)._evaluator
            extent, bound, directions, size = _route_directions(evaluator, wrt, given)
        elif (cause := FeatureMapTraits.of(circuit).irreversible) is None:
            extent, bound, directions, both = _route_directions(
                *_mirrored_call(circuit, wrt, values, choice)
            )
            size = both // 2
        elif plan is None:
            raise ValueError(
                f"on simulator={choice!r} the metric comes from a compute-uncompute circuit, which "
                f'cannot undo {cause}; use simulator="auto"'
            )
        else:
            break
        chosen = bound.candidates[0]
        own = estimate_seconds(chosen, size / directions)
        if plan is None or own < seconds or (math.isinf(seconds) and source == _NATIVE_STATES):
            simulator, seconds = chosen.simulator, own
            # Native states must all come from one simulator. If none can hold them, the user's own
            # choice gives an error that lists the alternatives.
            is_fixed = source == _NATIVE_STATES and chosen.step_cost.seconds < math.inf
            named = (simulator.option or simulator.name) if is_fixed else choice
            plan = _MetricPlan(
                named, extent, source=source, overlaps=simulator, may_change_norm=may_change_norm
            )
    assert plan is not None
    if not simulator.capabilities.has_forward_mode:
        raise ValueError(
            f"the metric needs the derivatives of the state, which simulator={simulator.name} "
            f"lacks for this circuit; {simulator.order_advice}"
        )
    return plan


@untraced
def joint_metric(
    circuit: Circuit, wrt: Sequence[str], values: Mapping[str, Any], simulator: Choice = "auto"
) -> Tensor:
    """Return the metric of the Parameters `wrt` together.

    Returns:
        For one Parameter, the shape (*batch, *shape, *shape). Several are flattened and joined in
            order, which gives (*batch, p, p) for p entries in all.
    """
    if torch.compiler.is_exporting():
        raise ValueError("the metric uses forward mode, which torch.export cannot trace")
    route.check_options(simulator)
    require_pure(circuit)
    try:
        return _compute(circuit, wrt, values, simulator)
    except memory.InsufficientMemoryError as error:  # an approximate simulator has no metric
        raise type(error)(str(error).removesuffix(error.approximations)) from None


def _compute(
    circuit: Circuit, wrt: Sequence[str], values: Mapping[str, Any], simulator: Choice
) -> Tensor:
    node = _state_node(circuit, _sources(circuit, simulator)[0], simulator)
    evaluator, given = node._evaluator, node._values(values)
    tensors, weak = binding.to_tensors(evaluator.argument_specs, given)
    key = "metric", evaluator.key, tuple(wrt), weak, simulator
    plan = recent.for_call(key, tensors, lambda: _plan(circuit, simulator, wrt, values))
    if plan.is_small and not torch.is_inference_mode_enabled():
        tensors = binding.on_one_device(tensors, plan.extent.dtype)
        is_plain = torch_private.are_plain(tensors, tensors[0].device)
        if is_plain and not any(each.is_inference() for each in tensors):
            return _by_one_batch(evaluator, wrt, tensors, plan.extent)
    if plan.source == _MIRRORED:
        with restrict(*_mirrored_call(circuit, wrt, values, simulator)) as f:
            shape = evaluator.shapes[wrt[0]] if len(wrt) == 1 else (f.size // 2,)
            return f.shaped(metric_of_mirrored(f, plan.may_change_norm), shape * 2)
    evaluator = _state_node(circuit, plan.source, plan.simulator or simulator)._evaluator
    with restrict(evaluator, wrt, given) as f:
        if plan.overlaps is not None:
            states = NativeStateFunction(evaluator, wrt, given, plan.overlaps)
            return f.shaped(states.metric(plan.may_change_norm), f.shape * 2)
        needed = plan.gram_bytes
        fits = needed <= memory.ALWAYS_FITS or needed <= memory.free_bytes(f.point.device)
        return f.shaped(_by_jacobian(f) if fits else _by_products(f), f.shape * 2)


def _gram(psi: Tensor, columns: Tensor) -> Tensor:
    """Return `J^T Q J`, for the real state (*batch, size) and J's columns (*batch, p, size)."""
    along = hardware.matmul(columns, torch.stack([psi, times_i(psi)], -1))
    return hardware.matmul(columns, columns.mT) - hardware.matmul(along, along.mT)


def _by_one_batch(
    evaluator: Evaluator, wrt: Sequence[str], tensors: list[Tensor], extent: binding.CallExtent
) -> Tensor:
    """Take J from one call in forward mode, whose batch has a first axis for the directions."""
    shapes = [evaluator.shapes[name] for name in wrt]
    sizes = [*map(math.prod, shapes)]
    units = torch.eye(size := sum(sizes), dtype=extent.dtype, device=tensors[0].device)
    with torch_private.forward_mode_enabled(), forward_ad.dual_level():
        for name, shape, part in zip(wrt, shapes, units.split(sizes, 1), strict=True):
            place, whole = evaluator.names.index(name), (size, *extent.batch, *shape)
            tangent = part.reshape(size, *[1] * len(extent.batch), *shape).expand(whole)
            point = tensors[place].expand(whole).contiguous()
            tensors[place] = forward_ad.make_dual(point, tangent.contiguous())
        states = torch.view_as_real(evaluator.evaluate(tensors)[0]).flatten(-2)
        states, columns = forward_ad.unpack_dual(states)
    columns = 0 * states if columns is None else columns
    shape = shapes[0] if len(wrt) == 1 else (size,)
    metric = _gram(states[0], columns.movedim(0, -2))
    return metric.reshape((*extent.batch, *shape, *shape)).to(extent.result_dtype)


def _by_jacobian(f: ParameterFunction) -> Tensor:
    function = f.output(0)
    psi = function(f.point)

    def column(direction: Tensor) -> Any:
        return func.jvp(function, (f.point,), (direction,))[1]

    return _gram(psi, f.map_unit_vectors(column, f.size, psi.shape[-1]))


def _by_products(f: ParameterFunction) -> Tensor:
    function = f.output(0)
    psi, vjp, *_ = func.vjp(function, f.point)
    i_psi = times_i(psi)

    def row(direction: Tensor) -> Any:
        # Row i is the vector-Jacobian product with the part of d_i psi that is orthogonal to psi.
        tangent = func.jvp(function, (f.point,), (direction,))[1]
        for along in (psi, i_psi):
            tangent = tangent - along * (along * tangent).sum(-1, keepdim=True)
        return vjp(tangent)[0]

    return f.map_unit_vectors(row, f.size, f.size)
