"""A fidelity kernel as a device measures it, by one compute-uncompute circuit for each pair.

    K[i, j] = the probability of reading 0 on every wire, after U(a[i]) and then U(b[j])^H

U is the feature map. Its inverse has the instructions in reverse order, with each gate inverted and
each channel as it is. A readout error applies once, at the end. If every channel is its own adjoint
and nothing is misread, the second half is the adjoint of the first, so K[i, j] is the fidelity
trace(rho(a[i]) rho(b[j])). Otherwise it is not, and it need not be symmetric.

The samples a and b have the shapes `(m, *shape)` and `(n, *shape)`, and K has `(m, n)`. Each pair
is one row of a batch. For one set of samples, only the pairs i <= j are run.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qtorch.analysis.gram import KernelJob
from qtorch.circuit import transforms
from qtorch.circuit.channels import NOISE, OPEN_SYSTEM
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.measurements import expval, probs
from qtorch.circuit.observables import Projector, Z
from qtorch.circuit.parameter import Parameter
from qtorch.circuit.spec import Recorded, keys_in
from qtorch.devices import memory
from qtorch.devices.simulator import Cost
from qtorch.qnode import binding
from qtorch.qnode.options import Choice, Trajectories
from qtorch.qnode.qnode import QNode

_SELF_ADJOINT = frozenset({"depolarizing", "bit_flip", "phase_flip", "phase_damping"})

_BLOCK_BYTES = 256 << 20
"""Larger batches of pairs are no faster."""


class FeatureMapTraits(NamedTuple):
    """What a feature map holds, as far as its compute-uncompute circuit depends on it."""

    irreversible: str | None
    """An instruction with no counterpart in the inverse, or None. "prepare" only if no other is."""
    asymmetric: str | None
    """The first channel that need not be its own adjoint, or None."""
    has_readout_error: bool
    is_pure: bool
    """Whether the state is pure. A readout error does not change the state."""

    @classmethod
    def of(cls, circuit: Circuit) -> FeatureMapTraits:
        instructions = circuit._simulated()
        names = ["when" if each.condition else each.name for each in instructions]
        irreversible = transforms.IRREVERSIBLE - NOISE | {"when"}
        found = [name for name in names if name in irreversible]
        channels = NOISE - {"readout_error"} | OPEN_SYSTEM
        return cls(
            min(found, key=lambda name: name == "prepare", default=None),
            next((name for name in names if name in channels - _SELF_ADJOINT), None),
            any(
                each.name == "readout_error" and any(p != (0, ()) for p in each.angles[-2:])
                for each in instructions
            ),
            (channels | {"measure", "reset", "when"}).isdisjoint(names),
        )

    @property
    def measures_fidelity(self) -> bool:
        """Whether a compute-uncompute circuit reads all zeros with the fidelity as probability."""
        has_inverse = self.irreversible in (None, "prepare")  # a unitary can prepare any state
        return has_inverse and not (self.asymmetric or self.has_readout_error)


def _with_instructions(circuit: Circuit, instructions: list[Recorded]) -> Circuit:
    other = copy.copy(circuit)
    other._recorded = instructions
    return other


class ComputeUncompute:
    """The compute-uncompute circuit of a feature map, which must have no irreversible instruction.

    Attributes:
        draws_shots: Whether `run` returns frequencies rather than probabilities. Trajectories only
            estimate a probability, so shots cannot be drawn from it afterwards.
    """

    def __init__(
        self,
        circuit: Circuit,
        wrt: str,
        simulator: Choice,
        shots: int | None,
        generator: torch.Generator | None,
    ) -> None:
        traits, wires, other = FeatureMapTraits.of(circuit), range(circuit.n_wires), wrt
        while other in circuit._shapes:
            other += "_"
        self._names = wrt, other
        readout: list[Recorded] = [i for i in circuit._simulated() if i.name == "readout_error"]
        pair = _with_instructions(
            circuit, [each for each in circuit._simulated() if each.name != "readout_error"]
        )
        mirror = pair._substituted({wrt: Parameter(other, circuit._shapes[wrt])})
        mirror._recorded = [
            each if each.name in NOISE else transforms.inverted(each)
            for each in reversed(mirror._recorded)
        ]
        pair.append(mirror)
        is_random = isinstance(simulator, Trajectories) and not traits.is_pure
        self.draws_shots = is_random and shots is not None
        self._readers: list[QNode] = []
        """Each wire's <Z> as it is read, if the wires hold 0 and if they hold 1."""
        self._misreads_by_sample = wrt in keys_in(p for each in readout for p in each.angles)
        if traits.is_pure and traits.has_readout_error:
            # Applying the error to the probabilities here spares a density matrix.
            zeros, ones = (_with_instructions(pair, list(readout)) for _ in range(2))
            for wire in wires:
                ones.x(wire)
            self._readers = [QNode(each, expval([*map(Z, wires)])) for each in (zeros, ones)]
            measurement = probs()
        else:
            pair._recorded += readout if traits.has_readout_error else []
            measurement = expval(Projector([0] * len(wires), wires))
        own = {"shots": shots, "generator": generator} if is_random else {}
        self._node = QNode(pair, measurement, simulator, **own)  # type: ignore[arg-type]
        self.key = self._node._evaluator.key

    def _values(self, left: Tensor, right: Tensor, fixed: Mapping[str, Any]) -> dict[str, Any]:
        return {**fixed, self._names[0]: left, self._names[1]: right}

    def estimate(self, job: KernelJob, a: Tensor, fixed: Mapping[str, Any]) -> Cost:
        """Return the time of all pairs, and the memory of one."""
        rows, evaluator = max(2, job.n_pairs), self._node._evaluator
        samples = a.new_empty(()).expand(rows, *a.shape[1:])
        given = self._node._values(self._values(samples, samples, fixed))
        bound = evaluator.bind(*binding.to_tensors(evaluator.argument_specs, given))
        seconds, needed = bound.candidates[0].costs[job.has_gradient]
        return Cost(seconds, (needed + bound.runner.input_bytes) // rows + 1)

    def _probabilities(self, left: Tensor, right: Tensor, fixed: Mapping[str, Any]) -> Tensor:
        result: Tensor = self._node(**self._values(left, right, fixed))
        if not self._readers:
            return result
        values = self._values(left if self._misreads_by_sample else left[:1], right[:1], fixed)
        read_as_zero = (1 + torch.stack([each(**values) for each in self._readers], -1)) / 2
        for weights in read_as_zero.unbind(1):  # (pairs or 1, the bit that the wire holds)
            result = (result.unflatten(1, (2, -1)) * weights[:, :, None]).sum(1)
        return result[:, 0]

    def run(
        self, job: KernelJob, a: Tensor, b: Tensor, fixed: Mapping[str, Any], pair_bytes: int
    ) -> Tensor:
        """Return K. `fixed` has the other Parameters' values, and `pair_bytes` is the estimate."""
        if job.is_square:
            rows, columns = torch.triu_indices(job.m, job.n, device="cpu").to(a.device)
        else:
            places = torch.arange(job.n_pairs, device=a.device)
            rows, columns = places // max(job.n, 1), places % max(job.n, 1)
        needed = 2 * job.n_pairs * pair_bytes
        free = needed if needed <= memory.ALWAYS_FITS else memory.free_bytes(a.device)
        # The allocator may still hold one block's memory when the next is checked.
        size = max(1, min(max(free // 2, memory.ALWAYS_FITS), _BLOCK_BYTES) // (2 * pair_bytes))

        def block(i: Tensor, j: Tensor) -> Tensor:
            left, right = a.index_select(0, i), b.index_select(0, j)
            if job.has_gradient and needed > free:
                return checkpoint(self._probabilities, left, right, fixed, use_reentrant=False)
            return self._probabilities(left, right, fixed)

        values = torch.cat([*map(block, rows.split(size), columns.split(size))])
        return _from_upper_triangle(values, job.m) if job.is_square else values.view(job.m, job.n)


def _from_upper_triangle(values: Tensor, size: int) -> Tensor:
    """Return the symmetric matrix whose entries i <= j are `values`, row by row."""
    indices = torch.arange(size, device=values.device)
    row, column = torch.minimum(indices[:, None], indices), torch.maximum(indices[:, None], indices)
    places = row * (2 * size - row - 1) // 2 + column
    return values.index_select(0, places.flatten()).view(size, size)
