"""The fidelity quantum kernel of a circuit that is used as a feature map.

    K[i, j] = |<psi(a[i])|psi(b[j])>|**2, or trace(rho(a[i]) rho(b[j])) for mixed states.

The samples a and b have the shapes `(m, *shape)` and `(n, *shape)`, and K has `(m, n)`. This module
checks a call, chooses its method by estimates of time and memory, and draws its shots. The methods
are a Gram matrix of m + n states on any simulator (gram.py), and m n compute-uncompute circuits
(compute_uncompute.py).

A device estimates K[i, j] as the share of a compute-uncompute circuit's shots that read all zeros.
Their number is Binomial(shots, p) if p is the probability of that outcome, so it is drawn from p.

Havlicek et al., arXiv:1804.11326, train a support vector machine on a quantum kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtorch.analysis import recent
from qtorch.analysis.compute_uncompute import ComputeUncompute, FeatureMapTraits
from qtorch.analysis.gram import GramPlan, KernelJob
from qtorch.analysis.options import take_options
from qtorch.circuit.checks import as_sample_count
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.devices import ir, memory, torch_private
from qtorch.devices.registry import SIMULATORS
from qtorch.devices.simulator import CPU, Cost
from qtorch.qnode import binding, route
from qtorch.qnode.evaluator import BoundCall
from qtorch.qnode.options import Choice, Trajectories

_WEIGHING_SECONDS, _PLANNING_SECONDS = 2e-3, 0.1
"""About how long it takes to estimate the simulators that the route passed over, and to plan a
compute-uncompute circuit. Neither is done unless it could save more than that."""

_NETWORK_SECONDS = 2.0
"""For a job that takes this long, planning the pairs is a small loss even if they lose."""


@untraced
def fidelity_kernel(
    circuit: Circuit,
    wrt: str,
    a: Any,
    b: Any = None,
    /,
    *,
    simulator: Choice = "auto",
    shots: int | None = None,
    generator: torch.Generator | None = None,
    **values: Any,
) -> Tensor:
    """Return the fidelity kernel, `K[i, j] = |<psi(a[i])|psi(b[j])>|**2`.

    K has the shape `(len(a), len(b))`, and is differentiable by the samples and by `values`. For a
    noisy circuit, it is `trace(rho(a[i]) rho(b[j]))`. A readout error needs `shots`. See
    docs/templates.md#quantum-kernels, and Havlicek et al., arXiv:1804.11326.

    Args:
        wrt: The name of the Parameter that takes the samples.
        a: A batch of samples, of shape `(samples, *shape)`.
        b: A second batch. If it is None or `a` itself, K is symmetric, with shots too.
        simulator: As for a QNode. `"auto"` is the exact one that is fastest for the states and
            their overlaps together.
        shots: Estimate each entry from this many shots of a compute-uncompute circuit. An entry of
            mean p has the variance `p (1 - p) / shots`, and the exact derivatives of p.
        generator: Where shots and trajectories get their randomness, if not from torch's own.
        values: The other Parameters' values, without a batch. If a Parameter has the name of one
            of the options above, that keyword is its value.

    >>> circuit = qt.Circuit(1).ry(qt.Parameter("x"), 0)
    >>> qt.fidelity_kernel(circuit, "x", torch.tensor([0, torch.pi / 2]))
    tensor([[1.0000, 0.5000],
            [0.5000, 1.0000]])
    """
    traits = recent.for_circuit(circuit, FeatureMapTraits, lambda: FeatureMapTraits.of(circuit))
    if not isinstance(wrt, str):
        raise TypeError(f"name the Parameter that takes the samples; got {type(wrt).__name__}")
    if wrt in values:
        raise ValueError(f"Parameter {wrt!r} takes the samples, so it cannot have a value too")
    values[wrt] = a
    simulator, shots, generator = take_options(
        circuit, values, simulator=simulator, shots=shots, generator=generator
    )
    shots = None if shots is None else as_sample_count(shots, "shots")
    route.check_options(simulator, "auto", shots)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator; got {type(generator).__name__}")
    if isinstance(simulator, Trajectories) and traits.is_pure:  # all trajectories are equal
        simulator = "auto"
    needs_pairs = _needs_pairs(traits, simulator, shots)
    call = _KernelCall(
        circuit, wrt, values, None if b is a else b, "auto" if needs_pairs else simulator
    )
    if not needs_pairs:
        result = call.fidelities(simulator, traits.measures_fidelity and not traits.irreversible)
    else:
        pairs = call.pairs(simulator, shots, generator)
        result, shots = call.run_pairs(pairs), None if pairs.draws_shots else shots
    if shots is not None:
        has_unit_diagonal = traits.is_pure and not traits.has_readout_error
        result = _sampled(result, shots, generator, call.job.is_square, has_unit_diagonal)
    return result.to(call.result_dtype)


def _needs_pairs(traits: FeatureMapTraits, simulator: Choice, shots: int | None) -> bool:
    """Return whether only compute-uncompute circuits can serve. Raise if they cannot either."""
    if shots is not None and not traits.measures_fidelity:
        reason = "shots are those of a compute-uncompute circuit"
    elif traits.has_readout_error:
        raise ValueError(
            "without shots, fidelity_kernel compares states and measures nothing, so it cannot "
            "apply a readout error; leave that out, or pass shots to measure a compute-uncompute "
            "circuit"
        )
    else:
        named = SIMULATORS.get(simulator) if isinstance(simulator, str) else simulator.build()
        if named is None or ir.NativeState in named.capabilities.readouts:
            return False
        reason = f"simulator={simulator!r} gives no overlaps, and runs a compute-uncompute circuit"
        if shots is None and traits.asymmetric:
            raise ValueError(
                f"fidelity_kernel: {reason}, which with {traits.asymmetric} does not measure the "
                'fidelity; use simulator="auto", or pass shots to measure that circuit'
            )
    if traits.irreversible:
        raise ValueError(
            f"fidelity_kernel: {reason}, which cannot undo {traits.irreversible}; the exact kernel "
            'takes shots=None and simulator="auto"'
        )
    return True


def _sampled(
    mean: Tensor,
    shots: int,
    generator: torch.Generator | None,
    is_square: bool,
    has_unit_diagonal: bool,
) -> Tensor:
    """Return Binomial(shots, mean) / shots for each entry, with the derivatives of `mean`."""
    if mean.is_meta:
        return mean
    # The move comes before the cast, since the device may lack float64.
    exact = mean.detach()
    odds = exact.to(CPU if generator is None else generator.device).double()
    odds = odds.nan_to_num().clamp(0, 1)  # a NaN comes back with `mean`, below
    if is_square and has_unit_diagonal:  # rounding must not make a state differ from itself
        odds = odds.masked_fill(torch.eye(len(odds), dtype=torch.bool, device=odds.device), 1)
    counts = torch.binomial(torch.full_like(odds, shots), odds, generator)
    if is_square:
        counts = counts.triu() + counts.triu(1).T
    return (counts / shots).to(mean.dtype).to(mean.device) + (mean - exact)


class _KernelCall:
    """The checked tensors of one call, in one precision and on one device."""

    def __init__(
        self, circuit: Circuit, wrt: str, values: dict[str, Any], b: Any, simulator: Choice
    ) -> None:
        self._circuit, self._wrt = circuit, wrt
        node = recent.node_of(circuit, "own_state", simulator)
        given, evaluator = node._values(values), node._evaluator
        self._place = place = evaluator.names.index(wrt)
        specs = [*evaluator.argument_specs, evaluator.argument_specs[place]]
        tensors, weak = binding.to_tensors(specs, [*given, values[wrt] if b is None else b])
        _, dtype, self.result_dtype, _ = recent.for_call(
            ("extent", evaluator.key, place, weak),
            tensors,
            lambda: _find_extent(specs, tensors, weak, place),
        )
        *self._tensors, self._b = binding.on_one_device(tensors, dtype)
        self._a, self._names, self._key = self._tensors[place], evaluator.names, evaluator.key
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        m, n, device = self._a.shape[0], self._b.shape[0], self._a.device
        self.job = KernelJob(m, n, b is None, has_gradient, device)
        self._result_bytes = 8 * m * n * dtype.itemsize
        memory.require(self._result_bytes, device, f"{m} by {n} overlaps", "use fewer samples")

    def _with_samples(self, samples: Tensor) -> list[Tensor]:
        return [*self._tensors[: self._place], samples, *self._tensors[self._place + 1 :]]

    def _bind(self, simulator: Choice, rows: int, thorough: bool = False) -> BoundCall:
        """Plan the states of this many samples, without allocating or simulating them."""
        samples = self._a.new_empty(()).expand(rows, *self._a.shape[1:])
        evaluator = recent.node_of(self._circuit, "own_state", simulator)._evaluator
        return evaluator.bind(self._with_samples(samples), (), thorough)

    def _plan_grams(self, simulator: Choice) -> list[GramPlan]:
        """Return a plan for each simulator that may be the best."""
        m, n = map(torch_private.size_hint, self.job[:2])
        job = self.job._replace(m=m, n=n)
        plan = GramPlan.of(job, self._bind(simulator, max(m, n)).candidates[0])
        is_settled = plan.overlap_seconds < _WEIGHING_SECONDS or math.isinf(plan.state_seconds)
        if simulator != "auto" or (is_settled and plan.total_bytes <= memory.ALWAYS_FITS):
            return [plan]
        # The route passes over a simulator whose states are slower, though its overlaps may not be.
        candidates = self._bind(simulator, max(m, n), thorough=True).candidates
        return [
            GramPlan.of(job, each)
            for each in candidates
            if each.task and not (each.rejection or each.simulator.find_fault(each.task))
        ]

    def fidelities(self, simulator: Choice, may_use_pairs: bool) -> Tensor:
        """Return the exact kernel, by the method and the simulator with the least estimate."""
        job, key = self.job, ("gram", self._key, self._place, self.job)
        plans = recent.for_call(key, self._tensors, lambda: self._plan_grams(simulator))
        free = memory.ALWAYS_FITS
        if any(each.total_bytes > free for each in plans):
            free = memory.free_bytes(job.device) - self._result_bytes
        if plans[0].simulator.collective:  # all processes must cut the job alike, so none does
            free = plans[0].total_bytes
        plan = min(plans, key=lambda each: (each.seconds(free), each.state_bytes))
        seconds = plan.seconds(free)
        # Only as a tensor network, which holds no state, is a pair faster than the fastest state.
        least = job.n_pairs * min(each.state_seconds for each in plans) / max(job.n_states, 1)
        may_gain = _PLANNING_SECONDS + min(least, _NETWORK_SECONDS) < seconds
        if may_use_pairs and simulator == "auto" and may_gain:
            pairs = self.pairs(simulator, None, None)
            if (cost := self._estimate_pairs(pairs)).seconds < seconds and cost.bytes <= free:
                return self.run_pairs(pairs)
        if math.isinf(seconds):  # this error says what each simulator would need
            node = recent.node_of(self._circuit, "own_state", simulator)
            node._evaluator.require(self._bind(simulator, 1), ())
        # All blocks must use one simulator, since each simulator has its own form of a state.
        chosen = plan.simulator.option or plan.simulator.name
        evaluator = recent.node_of(self._circuit, "own_state", chosen)._evaluator

        def simulate(samples: Tensor) -> Tensor:
            return evaluator.evaluate(self._with_samples(samples))[0]

        return plan.run(simulate, self._a, self._b, free)

    def pairs(
        self, simulator: Choice, shots: int | None, generator: torch.Generator | None
    ) -> ComputeUncompute:
        """Return the compute-uncompute circuit. Only an Option needs the shots and generator."""
        options = (
            (simulator, None, None) if isinstance(simulator, str) else (simulator, shots, generator)
        )
        return recent.for_circuit(
            self._circuit,
            (ComputeUncompute, self._wrt, *options),
            lambda: ComputeUncompute(self._circuit, self._wrt, *options),
        )

    def _estimate_pairs(self, pairs: ComputeUncompute) -> Cost:
        fixed = dict(zip(self._names, self._tensors, strict=False))
        return recent.for_call(
            ("pairs", pairs.key, self.job),
            self._tensors,
            lambda: pairs.estimate(self.job, self._a, fixed),
        )

    def run_pairs(self, pairs: ComputeUncompute) -> Tensor:
        fixed = dict(zip(self._names, self._tensors, strict=False))
        return pairs.run(self.job, self._a, self._b, fixed, self._estimate_pairs(pairs).bytes)


def _find_extent(
    specs: Sequence[binding.ArgumentSpec],
    tensors: Sequence[Tensor],
    weak: Sequence[int],
    place: int,
) -> binding.CallExtent:
    """Check that only the samples have a batch. They are at `place`, and at the end."""
    batched = place, len(tensors) - 1
    for index, (spec, tensor) in enumerate(zip(specs, tensors, strict=True)):
        is_batch = index in batched
        if tensor.ndim != len(spec.shape) + is_batch or tensor.shape[is_batch:] != spec.shape:
            shape = ", ".join(["samples"] * is_batch + [*map(str, spec.shape)])
            raise ValueError(
                f"fidelity_kernel: {spec.label} must have shape ({shape}); "
                f"got {tuple(tensor.shape)}"
            )
    unbatched = [each[:0] if index in batched else each for index, each in enumerate(tensors)]
    return binding.find_extent(specs, unbatched, weak)
