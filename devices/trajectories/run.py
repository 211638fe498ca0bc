"""Evolves a batch of quantum trajectories on a dense simulator, and differentiates them.

A trajectory is a statevector psi of n qubits, and belongs to a row, one element of the caller's
batch. plan.py cuts the circuit into segments. For each, the quantum jumps (the outcomes of
measurements and non-Pauli channels) that sampling.py left undecided are decided first, by bisection
on their cumulative probabilities in the current state. Then

    psi -> s M psi,    s = 1 / |M psi|, or 0 if that norm is only rounding error,

where M is the product of the segment's gates and its sampled jump operators.

The backward pass is the adjoint method, segment by segment, from checkpointed states. With psi
before a segment, the gradient l with respect to the state after it, and a parameter t of M,

    gradient[t] += s Re <l| dM/dt |psi>,    l -> s M^H l.

It treats s as a constant, because s**2 cancels the factor |M psi|**2 in the probability of sampling
those jumps. This gives the pathwise term. With the score-function term of scores.py, the mean
gradient is then unbiased.

States and their gradients, the costates, have the shape (trajectories, 1, 2 * 2**n), in (real,
imaginary) pairs. In this and the other shapes, the middle axis of length 1 is that of jets
(derivative components). None stands for the program's start state. In the methods of
TrajectoryBatch, `chosen` is a vector of increasing indices into its trajectories, and in a shape it
stands for their number.

A location is a channel or measurement, its column is its index in program order, and a group holds
locations of one kind. simulator.py describes the whole method.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, kernels, shots, states
from qtorch.devices.hardware import matmul
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import adjoint, reduced_density, take_rows, to_complex, to_pairs
from qtorch.devices.trajectories.hashing import split_mix
from qtorch.devices.trajectories.lindblad import LindbladPlan, Unravelling
from qtorch.devices.trajectories.plan import TrajectorySegment
from qtorch.devices.trajectories.sampling import SKIPPED, TrajectorySamples


def _select(states: Tensor | None, chosen: np.ndarray) -> Tensor | None:
    """Return states[chosen], without a copy if all are chosen."""
    if states is None or len(chosen) == len(states):
        return states
    return states[torch.from_numpy(chosen)]


def _scatter(states: Tensor | None, chosen: np.ndarray, changed: Tensor) -> Tensor:
    """Return the states with states[chosen] replaced by `changed`."""
    if states is None or len(chosen) == len(states):
        return changed
    return states.index_copy(0, torch.from_numpy(chosen).to(states.device), changed)


class TrajectoryBatch:
    """Trajectories that are simulated together.

    Call `evolve` and then `read`, or `evolve` with a stride and then `backward`. `results` and
    `places` collect each readout's values and positions, by its index.

    `picked` holds their indices in `samples`, where their undecided outcomes are filled in, and
    `rows` holds their rows. Both have the shape (trajectories,). In `samples`, `outcome_min` and
    `outcome_max` bound each outcome, and `uniform` is its random number u in [0, 1). Each of those
    has the shape (all sampled trajectories, locations).
    """

    def __init__(self, task: Task, samples: TrajectorySamples, picked: np.ndarray) -> None:
        self._task, self._plan, self._samples = task, samples.plan, samples
        self._dense, self._picked, self.rows = kernels.dense_for(task), picked, samples.rows[picked]
        self._all = np.arange(len(picked))
        self._bits = np.zeros((len(picked), samples.plan.program.n_bits), np.uint8)
        """The values of the classical bits, (trajectories, bits)."""
        self._chosen: list[np.ndarray] = []
        """For each segment that has run, the trajectories that met its condition."""
        self._scales: dict[int, Tensor] = {}
        """For each segment with jumps, the normalising factors s, of shape (chosen, 1, 1)."""
        self._kept: list[Tensor | None] = []
        self._unravellings: dict[int, Unravelling] = {}
        self.results: dict[int, Tensor] = {}
        """Each readout of the qubits, as (trajectories, size).

        `size` is the number of Pauli sums for Expectations, 2**k for the Probabilities of k qubits,
        and (2**k, 2**k, 2) flattened for a ReducedDensityMatrix, in (real, imaginary) pairs.
        """
        self.places: dict[int, Tensor] = {}
        """Each trajectory's index in an output that is reshaped to (rows * 2**bits, size).

        `bits` counts the classical wires of a Probabilities readout, and is 0 for any other.
        """
        self._outputs: list[Tensor] = []
        self._memo: object = None

    def tensor(self, values: np.ndarray) -> Tensor:
        """Return real or complex values (count, ...) as a real input of shape (count, 1, size)."""
        if np.iscomplexobj(values):
            values = np.ascontiguousarray(values).view(float)
        task = self._task
        return torch.from_numpy(values.reshape(len(values), 1, -1)).to(task.dtype).to(task.device)

    def _places(
        self, group: int, locations: np.ndarray, chosen: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return the rows, locations and outcomes that index a group's JumpProbabilities."""
        columns = self._plan.groups[group].columns[locations]
        outcomes = self._samples.outcome_min[self._picked[chosen, None], columns]
        return self.rows[chosen, None], locations, outcomes

    def _matrices(self, segment: TrajectorySegment, chosen: np.ndarray) -> list[np.ndarray]:
        """Return a segment's sampled operators, one array for each group of its locations.

        For locations on k wires, the shape is (chosen, locations, 2**k, 2**k).
        """
        stacks = [(self._samples.probs[g], self._places(g, at, chosen)) for g, at in segment.stacks]
        return [probs.pick(probs.operators, *places) for probs, places in stacks]

    def _call(
        self,
        program: ir.Program,
        segment: TrajectorySegment,
        chosen: np.ndarray,
        state: Tensor | None,
        matrices: Sequence[np.ndarray] = (),
    ) -> tuple[Task, list[Tensor]]:
        """Return the task and the inputs of one of a segment's programs."""
        place, blank = self._plan.state, np.zeros((1, 1))
        rows = torch.from_numpy(self.rows[chosen])
        inputs = list(self._samples.inputs)
        if program.start is None or state is not None:
            inputs[place : place + 1] = [self.tensor(blank)]
        inputs = take_rows(inputs, rows)
        if state is not None:
            inputs[place] = state
        frame_bits = self._samples.frame_bits[self._picked[chosen], segment.frame_bits]
        inputs += map(self.tensor, (frame_bits if frame_bits.size else blank, *matrices))
        shared = frozenset(index for index, each in enumerate(inputs) if len(each) == 1)
        return self._task.resized(len(chosen), 1, program)._replace(shared=shared), inputs

    def _probe(
        self,
        segment: TrajectorySegment,
        chosen: np.ndarray,
        columns: np.ndarray,
        state: Tensor | None,
    ) -> None:
        """Halve the range of one undecided outcome of each chosen trajectory, at its column.

        The segment runs twice, with a square root of one half's summed POVM elements at that
        location, and identities at later jumps. The two squared norms are proportional to the
        probabilities of the lower and the upper half, and the upper half is taken if
        u (lower + upper) >= lower. `columns` has the shape (chosen,).
        """
        samples, places = self._samples, (self._picked[chosen], columns)
        middle = (samples.outcome_min[places] + samples.outcome_max[places]) // 2
        matrices, norms = self._matrices(segment, chosen), []
        for side in range(2):
            for stack, (group, locations) in zip(matrices, segment.stacks, strict=True):
                probs = samples.probs[group]
                own = probs.group.columns[locations]
                stack[own > columns[:, None]] = np.eye(probs.group.size)
                which, at = np.nonzero(own == columns[:, None])
                probes = probs.probes(self.rows[chosen[which]], locations[at], middle[which])
                stack[which, at] = probes[side]
            call = self._call(segment.probe, segment, chosen, state, matrices)
            norms.append(self._dense.forward(*call)[0][0].numpy(force=True).ravel().astype(float))
        is_later = samples.uniform[places] * (norms[0] + norms[1]) >= norms[0]
        samples.outcome_min[places] = np.where(is_later, middle + 1, samples.outcome_min[places])
        samples.outcome_max[places] = np.where(is_later, samples.outcome_max[places], middle)

    def _decide(self, segment: TrajectorySegment, state: Tensor | None) -> np.ndarray:
        """Decide a segment's jumps and measured bits. Return the trajectories that run it."""
        samples, n_wires = self._samples, self._plan.program.n_wires
        met = np.full(len(self._picked), segment.cases is None)
        for case in segment.cases or ():
            tested = self._bits[:, [wire - n_wires for wire, _ in case]]
            met |= (tested == [value for _, value in case]).all(1)
        columns = np.array(segment.columns, int)
        skipped, places = (self._picked[~met, None], columns), (self._picked[:, None], columns)
        samples.outcome_min[skipped] = samples.outcome_max[skipped] = SKIPPED
        while (is_undecided := samples.outcome_min[places] != samples.outcome_max[places]).any():
            (chosen,) = np.nonzero(is_undecided.any(1))
            self._probe(
                segment, chosen, columns[is_undecided[chosen].argmax(1)], _select(state, chosen)
            )
        for column in segment.columns:
            if (bit := self._plan.locations[column].bit) is not None:
                self._bits[met, bit - n_wires] = samples.outcome_min[self._picked[met], column] & 1
        return np.nonzero(met)[0]

    def _unravelling(self, index: int) -> Unravelling:
        """Return the jumps of a segment that is a Lindblad operation."""
        if index not in self._unravellings:
            plan, chosen = self._samples.segments[index].lindblad, self._chosen[index]
            assert plan is not None
            inputs = take_rows(self._samples.inputs, torch.from_numpy(self.rows[chosen]))
            counter = len(self._plan.locations) + plan.number
            keys = split_mix(self._samples.keys[self._picked[chosen]], counter)
            self._unravellings[index] = Unravelling(plan, inputs, keys)
        return self._unravellings[index]

    def _record(self, segment: TrajectorySegment, outputs: Sequence[Tensor]) -> None:
        """Enter a segment's `results` and `places`, unless it has run before."""
        for index, result in zip(segment.readouts, outputs, strict=False):
            if index not in self.results:
                readout = self._plan.program.readouts[index]
                if isinstance(readout, ir.ReducedDensityMatrix):
                    result = reduced_density(states.split(to_complex(result), readout.wires))
                self.results[index] = result.flatten(1)
                self._place(index)

    def _place(self, index: int) -> None:
        readout = self._plan.program.readouts[index]
        bits = self.bits(readout.wires if isinstance(readout, ir.Probabilities) else ())
        places = (self.rows << bits.shape[1]) + shots.from_bits(bits)
        self.places[index] = torch.from_numpy(places).to(self._task.device)

    def _advance(self, index: int, state: Tensor | None) -> Tensor | None:
        """Return the normalised states after a segment whose outcomes are decided."""
        segment, chosen = self._samples.segments[index], self._chosen[index]
        if not len(chosen):
            return state
        if segment.lindblad:
            assert state is not None
            result = self._unravelling(index).forward(cast(Tensor, _select(state, chosen)))
            return _scatter(state, chosen, result)
        matrices = self._matrices(segment, chosen)
        call = self._call(segment.program, segment, chosen, _select(state, chosen), matrices)
        outputs, _ = self._dense.forward(*call)
        self._record(segment, outputs)
        result, *norms = outputs[len(segment.readouts) :]
        for norm in norms:
            noise = (states.ROUNDING_STEPS * torch.finfo(norm.dtype).eps) ** 2
            self._scales[index] = torch.where(norm < noise, 0, norm.rsqrt())
            result *= self._scales[index]
        return _scatter(state, chosen, result)

    def evolve(self, stride: int | None = None) -> None:
        """Run all segments but the last. With a `stride`, keep a checkpoint every so many."""
        state = None
        for index, segment in enumerate(self._samples.segments[:-1]):
            if stride and index % stride == 0:
                self._kept.append(state)
            self._chosen.append(self._decide(segment, state))
            state = self._advance(index, state)
        last = self._samples.segments[-1]
        self._last = self._call(last.program, last, self._all, state)
        self._stride = stride or 1
        for index in last.readouts:
            self._place(index)

    def bits(self, wires: Sequence[int]) -> np.ndarray:
        """Return the values of the classical ones among `wires`, of shape (trajectories, bits)."""
        n_wires = self._plan.program.n_wires
        return self._bits[:, [wire - n_wires for wire in wires if wire >= n_wires]]

    def read(self, keep: bool = False) -> list[Tensor]:
        """Run the last segment, and return all `results` in order."""
        if (last := self._samples.segments[-1]).readouts:
            self._outputs, self._memo = self._dense.forward(*self._last, keep)
            self._record(last, self._outputs)
        return [self.results[index] for index in range(len(self.results))]

    def _dense_cotangents(
        self, segment: TrajectorySegment, cotangents: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return the cotangents of a segment's readouts, for the dense simulator's `outputs`."""
        found = [cotangents[index][:, None] for index in segment.readouts]
        for place, index in enumerate(segment.readouts):
            if isinstance(readout := self._plan.program.readouts[index], ir.ReducedDensityMatrix):
                parts = states.split(to_complex(outputs[place]), readout.wires)
                weights = to_complex(found[place]).unflatten(-1, readout.shape[:2])
                image = matmul(weights + adjoint(weights), parts)
                found[place] = to_pairs(states.join(image, readout.wires))
        return found

    def _add(
        self,
        gradients: Sequence[Tensor],
        parts: Sequence[Tensor],
        chosen: np.ndarray,
        has_state: bool,
    ) -> None:
        """Add trajectories' gradients to their rows' totals, but not an intermediate state's."""
        rows = torch.from_numpy(self.rows[chosen]).to(self._task.device)
        for index, (total, part) in enumerate(zip(gradients, parts, strict=False)):
            if has_state and index == self._plan.state:
                continue
            if len(total) == 1:
                total += part
            else:
                total.index_add_(0, rows, part)

    def _rewind(self) -> Iterator[tuple[int, Tensor | None]]:
        """Yield each segment but the last, backwards, with the state before it.

        States between checkpoints are recomputed.
        """
        while self._kept:
            held = [self._kept.pop()]
            first = len(self._kept) * self._stride
            for index in range(first, min(first + self._stride, len(self._chosen)) - 1):
                held.append(self._advance(index, held[-1]))
            while held:
                yield first + len(held) - 1, held.pop()

    def backward(
        self,
        cotangents: Sequence[Tensor],
        gradients: Sequence[Tensor],
        operator_gradient: dict[int, Any],
    ) -> None:
        """Add these trajectories' pathwise gradients to the totals.

        If a readout is a ReducedDensityMatrix, `read` must have been called first.

        Args:
            cotangents: shaped like the results of `read`.
            gradients: for each input, (rows or 1, 1, size).
            operator_gradient: maps the index of each non-Pauli group that depends on the inputs to
                a complex array (rows or 1, locations, outcomes, 2**k, 2**k). Its real and imaginary
                parts are the gradients with respect to those of the jump operators.
        """
        last, (task, inputs) = self._samples.segments[-1], self._last
        own = self._dense_cotangents(last, cotangents, self._outputs)
        unread = [inputs[0].new_zeros(task.rows, 1, 1)]
        found = self._dense.backward(task, inputs, own or unread, self._memo)
        self._add(gradients, found, self._all, bool(self._chosen))
        costate = found[self._plan.state]
        del self._last, self._outputs, found, own, inputs
        for index, state in self._rewind():
            if not len(chosen := self._chosen[index]):
                continue
            before, after = _select(state, chosen), cast(Tensor, _select(costate, chosen))
            if (segment := self._samples.segments[index]).lindblad:
                earlier = self._lindblad_backward(index, cast(Tensor, before), after, gradients)
            elif segment.readouts:
                earlier = self._snapshot_backward(segment, state, costate, cotangents, gradients)
            else:
                earlier = self._segment_backward(index, before, after, gradients, operator_gradient)
            costate = costate if earlier is None else _scatter(costate, chosen, earlier)

    def _lindblad_backward(
        self, index: int, state: Tensor, costate: Tensor, gradients: Sequence[Tensor]
    ) -> Tensor | None:
        plan = cast(LindbladPlan, self._samples.segments[index].lindblad)
        earlier, by_angle = self._unravelling(index).backward(state, costate)
        rows = torch.from_numpy(self.rows[self._chosen[index]]).to(state.device)
        sizes = [each.shape[2] * (i in plan.angles.sources) for i, each in enumerate(gradients)]
        parts = plan.angles.transpose(by_angle, sizes)
        for source in plan.angles.sources:
            gradients[source].index_add_(0, rows * (len(gradients[source]) > 1), parts[source])
        return earlier

    def _snapshot_backward(
        self,
        segment: TrajectorySegment,
        state: Tensor | None,
        costate: Tensor,
        cotangents: Sequence[Tensor],
        gradients: Sequence[Tensor],
    ) -> Tensor | None:
        """Return the costate before a segment that ends in a snapshot, or None for the first."""
        call = self._call(segment.program, segment, self._all, state)
        outputs, memo = self._dense.forward(*call, True)
        own = self._dense_cotangents(segment, cotangents, outputs)
        found = self._dense.backward(*call, [*own, costate], memo)
        self._add(gradients, found, self._all, state is not None)
        return None if state is None else found[self._plan.state]

    def _segment_backward(
        self,
        index: int,
        state: Tensor | None,
        costate: Any,
        gradients: Sequence[Tensor],
        operator_gradient: dict[int, Any],
    ) -> Tensor | None:
        """Return the costate before a segment, or None for the first segment.

        The adjoint method uncomputes each matrix, but a jump operator K may be singular. Then K is
        replaced by K + t z I, with a complex z of modulus 1, and t twice the Frobenius norm of K.
        That is invertible. With j such jumps, the state is a polynomial of degree j in z. So its
        mean over the (j + 1)-th roots of unity is its true value, at z = 0, and the same holds for
        its derivatives.
        """
        segment, chosen, samples = self._samples.segments[index], self._chosen[index], self._samples
        matrices = self._matrices(segment, chosen)
        places = [self._places(group, locations, chosen) for group, locations in segment.stacks]
        shifts, n_roots = [], np.ones(len(chosen), int)
        for stack, (group, _), at in zip(matrices, segment.stacks, places, strict=True):
            is_jump = samples.probs[group].pick(samples.probs[group].is_singular, *at)
            sizes = 2 * is_jump * np.linalg.norm(stack, axis=(-2, -1)).clip(1e-10)
            shifts.append(sizes[..., None, None] * np.eye(stack.shape[-1]))
            n_roots += is_jump.sum(1)
        if matrices:
            costate *= self._scales[index] / self.tensor(n_roots)
        earlier: Any = None
        for power in range(n_roots.max()):
            (some,) = np.nonzero(n_roots > power)
            roots = np.exp(2j * math.pi * power / n_roots[some])[:, None, None, None]
            shifted = [m[some] + roots * s[some] for m, s in zip(matrices, shifts, strict=True)]
            task, inputs = self._call(
                segment.program, segment, chosen[some], _select(state, some), shifted
            )
            dense_cotangents: list[Any] = [
                _select(costate, some),
                costate.new_zeros(len(some), 1, 1),
            ]
            found = self._dense.backward(task, inputs, dense_cotangents[: len(task.shapes)])
            self._add(gradients, found, chosen[some], state is not None)
            parts = found[len(found) - len(shifted) :]
            for part, (group, _), (rows, locations, outcomes) in zip(
                parts, segment.stacks, places, strict=True
            ):
                if (total := operator_gradient.get(group)) is not None:
                    shape = len(some), -1, *total.shape[-2:]
                    values = to_complex(part).numpy(force=True).reshape(shape)
                    np.add.at(
                        total, (rows[some] * (len(total) > 1), locations, outcomes[some]), values
                    )
            if state is not None and power:
                indices = torch.from_numpy(some).to(earlier.device)
                earlier.index_add_(0, indices, found[self._plan.state])
            elif state is not None:
                earlier = found[self._plan.state]
        return earlier
