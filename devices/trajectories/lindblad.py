"""Unravels a Lindblad evolution into quantum jumps at random times, exactly.

Between its jumps, a statevector follows d psi / du = G psi and is normalised, for the fraction u of
the evolution's time. G = -i A - sum(s J^H J) / 2 has the Hamiltonian A, and the jump operators J
with their strengths s. J acts at the rate s |J psi|**2, which is at most s |J|**2 in any state. So
the times are sampled by thinning (Lewis and Shedler, Naval Res. Logist. Q. 26, 403): candidates
come at those constant rates, and each is accepted with the probability |J psi|**2 / |J|**2. No time
is discretised. Each round takes every trajectory to its next candidate, by a series (../lindblad).

The gradient holds the jumps' times and the normalising factors fixed, as run.py does. A jump also
carries the factor sqrt(s), which gives its strength a gradient.

States have the shape (trajectories, 1, 2 * 2**n), in (real, imaginary) pairs, and the operation's
angles the shape (trajectories, angles + 1), with the constant 1 last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir
from qtorch.devices.algebra.paulis import matrix_of
from qtorch.devices.angles import AngleMap
from qtorch.devices.checkpointing import segments_of
from qtorch.devices.checks import LARGEST_NORM
from qtorch.devices.lindblad import generator as generators
from qtorch.devices.lindblad.faber import FaberPropagator
from qtorch.devices.lindblad.job import DIFFERENTIATE, LANES, MULTIPLY, XorStep
from qtorch.devices.lindblad.matrix import XorMatrix
from qtorch.devices.lindblad.products import Steps, XorProducts
from qtorch.devices.simulator import CPU
from qtorch.devices.tensors import constant
from qtorch.devices.trajectories.hashing import split_mix, to_uniform

_WIDEST_EXACT_NORM = 3
"""A wider jump's norm is bounded by the sum of its weights' sizes."""

_NO_JUMP, _NO_OWNER = -1, -2


class LindbladPlan:
    """The tables of one Lindblad operation on a statevector of `n_wires`.

    `number` counts the program's Lindblad operations before this one.
    """

    def __init__(self, operation: ir.Lindblad, n_wires: int, number: int) -> None:
        self.operation, self.number = operation, number
        self.angles = AngleMap([*operation.angles, ir.Angle(1.0)])
        self.strengths = np.array(operation.strength_places, int)
        self.generator = generators.Generator.of(operation, range(n_wires))
        self.factors = generators.expand(self.generator)[0]
        self.owners = np.full(len(operation.angles) + 1, _NO_OWNER)
        """For each angle that is part of a jump's weight, the jump's index. The constant 1 weights
        the identity, so it belongs to _NO_JUMP. All other angles have _NO_OWNER."""
        for index, (first, words) in enumerate(zip(self.strengths, operation.jumps, strict=True)):
            self.owners[first + 1 : first + 1 + 2 * len(words)] = index
        self.owners[-1] = _NO_JUMP

    @cached_property
    def drift(self) -> XorMatrix:
        """G, whose parameters are products of the angles."""
        varies = generators.find_varying([self.operation], self.factors)
        return generators.effective_hamiltonian(self.generator, varies)

    @cached_property
    def jumps(self) -> XorMatrix:
        """The sum of all jump operators and the identity, whose parameters are the angles."""
        varies = tuple([bool(angle.terms) for angle in self.operation.angles])
        return generators.jump_operators(self.generator, (*varies, False))

    def squared_norms(self, angles: np.ndarray) -> np.ndarray:
        """Return a bound on each |J|**2, of shape (trajectories, jumps)."""
        of_jumps = np.nan_to_num(np.where(self.owners >= 0, angles, 0))
        distinct, rows = np.unique(of_jumps, return_inverse=True, axis=0)
        norms = []
        for index, words in enumerate(self.operation.jumps):
            weights = np.ascontiguousarray(distinct[:, self.owners == index]).view(complex)
            wires = sorted({wire for word in words for wire, _ in word}) or [0]
            if len(wires) > _WIDEST_EXACT_NORM:
                norms.append(abs(weights).sum(1))
                continue
            paulis = [matrix_of("".join(dict(word).get(w, "I") for w in wires)) for word in words]
            norms.append(np.linalg.norm(np.tensordot(weights, np.array(paulis), 1), 2, (1, 2)))
        return np.transpose(norms)[rows] ** 2


class _Round(NamedTuple):
    """Takes some trajectories to their next candidate for a jump, or to the end."""

    chosen: np.ndarray
    lengths: np.ndarray
    """The fractions of the whole time."""
    jumps: np.ndarray
    """The jump that each trajectory then makes, or _NO_JUMP. Until decided, its candidate."""
    thresholds: np.ndarray
    """A candidate is accepted if |J psi|**2 exceeds this."""


def _norms(state: Tensor) -> Tensor:
    return (state * state).sum(-1, keepdim=True)


class Unravelling:
    """One Lindblad operation on a batch of trajectories. Running it again repeats its jumps.

    Args:
        inputs: the program's inputs, each of shape (trajectories or 1, 1, size).
        keys: each trajectory's seed for this operation, (trajectories,).
    """

    def __init__(self, plan: LindbladPlan, inputs: Sequence[Tensor], keys: np.ndarray) -> None:
        given = [t.cpu().double() if i in plan.angles.sources else t for i, t in enumerate(inputs)]
        angles = plan.angles.apply(given, 1, torch.float64, CPU)[:, 0].numpy()
        self._plan, self._angles = plan, np.broadcast_to(angles, (len(keys), angles.shape[1]))
        self._rounds, self._decided = [*self._sample(keys)], 0

    def _sample(self, keys: np.ndarray) -> Iterator[_Round]:
        plan, chosen, left = self._plan, np.arange(len(keys)), np.ones(len(keys))
        norms = plan.squared_norms(self._angles)
        rates = (np.nan_to_num(self._angles[:, plan.strengths], posinf=0).clip(0) * norms).cumsum(1)
        if rates.max() > LARGEST_NORM:
            raise ValueError(f"evolve: the time and the rates may multiply to {LARGEST_NORM:g}")
        counter = 0
        while len(chosen):
            wait, pick, accept = to_uniform(split_mix(keys[chosen, None], np.arange(3) + counter)).T
            with np.errstate(divide="ignore"):
                lengths = np.minimum(-np.log1p(-wait) / rates[chosen, -1], left)
            goes_on = lengths < left
            jumps = (rates[chosen] < (pick * rates[chosen, -1])[:, None]).sum(1)
            thresholds = accept * norms[chosen, jumps]
            yield _Round(chosen, lengths, np.where(goes_on, jumps, _NO_JUMP), thresholds)
            chosen, left, counter = chosen[goes_on], (left - lengths)[goes_on], counter + 3

    def _propagator(self, each: _Round, state: Tensor) -> FaberPropagator:
        parameters = (
            self._angles[each.chosen][:, self._plan.factors].prod(1) * each.lengths[:, None]
        )
        return FaberPropagator(self._plan.drift, state, parameters[:, None, None])

    def _jump_parameters(self, each: _Round) -> np.ndarray:
        return (self._angles[each.chosen] * (self._plan.owners == each.jumps[:, None]))[:, None]

    def _jumped(self, each: _Round, state: Tensor) -> Tensor:
        if (each.jumps == _NO_JUMP).all():
            return state
        terms, result = self._plan.jumps.plain, torch.empty_like(state)
        steps = Steps([XorStep(MULTIPLY, terms.start, terms.stop, 1, 0)])
        XorProducts(self._plan.jumps, state).run(
            steps, [state, result], self._jump_parameters(each)
        )
        return result

    def _advance(self, index: int, whole: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run a round in place. Return its first states, those before the jumps, and the scales."""
        each = self._rounds[index]
        places = constant(each.chosen, torch.int64, whole.device)
        start = whole[places]
        drifted = self._propagator(each, start).forward()
        result = self._jumped(each, drifted)
        if index == self._decided:
            ratios = (_norms(result) / _norms(drifted)).flatten().numpy(force=True)
            is_kept = (ratios > each.thresholds) & (each.jumps != _NO_JUMP)
            each.jumps[~is_kept], self._decided = _NO_JUMP, index + 1
            result = torch.where(
                constant(is_kept, torch.bool, whole.device)[:, None, None], result, drifted
            )
        scales = _norms(result).rsqrt().nan_to_num(torch.nan, 0)
        whole[places] = result * scales
        return start, drifted, scales

    def _padded(self, state: Tensor) -> Tensor:
        return torch.nn.functional.pad(state, (0, max(0, LANES - state.shape[2]))).clone()

    def forward(self, state: Tensor) -> Tensor:
        """Return the normalised states after the operation."""
        whole = self._padded(state)
        for index in range(len(self._rounds)):
            self._advance(index, whole)
        return whole[..., : state.shape[2]].contiguous()

    def _rewind(self, whole: Tensor) -> Iterator[tuple[_Round, Tensor, Tensor, Tensor]]:
        """Yield each round and its results from `_advance`, backwards, from checkpoints."""
        segments, kept = segments_of(range(len(self._rounds))), [whole]
        for segment in segments[:-1]:
            kept.append(kept[-1].clone())
            for index in segment:
                self._advance(index, kept[-1])
        for segment in reversed(segments):
            whole = kept.pop()
            held = [(self._rounds[index], *self._advance(index, whole)) for index in segment]
            while held:
                yield held.pop()

    def backward(self, state: Tensor, costate: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the states before the operation, and of the angles.

        The second has the shape (trajectories, 1, angles + 1).
        """
        plan, costates, by_angle = self._plan, self._padded(costate), np.zeros(self._angles.shape)
        matrix = plan.jumps
        steps = [XorStep(MULTIPLY, matrix.transposed.start, matrix.transposed.stop, 2, 1)]
        steps.append(XorStep(DIFFERENTIATE, matrix.varying.start, matrix.varying.stop, 1, 0))
        for each, start, drifted, scales in self._rewind(self._padded(state)):
            places = constant(each.chosen, torch.int64, start.device)
            angles = self._angles[each.chosen]
            after, found = costates[places] * scales, np.zeros(angles.shape)
            if len(jumped := np.flatnonzero(each.jumps != _NO_JUMP)):
                vectors = [drifted, after, after := torch.empty_like(after)]
                parameters = self._jump_parameters(each)
                found = XorProducts(matrix, drifted).run(Steps(steps), vectors, parameters)[:, 0]
                found = found * (plan.owners == each.jumps[:, None])
                at = jumped, plan.strengths[each.jumps[jumped]]
                found[at] = (after * drifted).sum((1, 2)).numpy(force=True)[jumped] / (
                    2 * angles[at]
                )
            costates[places], by_parameter = self._propagator(each, start).backward(after)
            by_parameter = by_parameter[:, 0, 0] * each.lengths[:, None]
            for place, factor in enumerate(plan.factors):
                others = angles[:, np.delete(plan.factors, place, 0)].prod(1)
                np.add.at(found.T, factor, (by_parameter * others).T)
            by_angle[each.chosen] += found
        by_angles = torch.from_numpy(by_angle[:, None]).to(state.dtype).to(state.device)
        return costates[..., : state.shape[2]].contiguous(), by_angles
