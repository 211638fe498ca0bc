"""Samples the noise of quantum trajectories before they run, and finds the equal trajectories.

A row is one element of the batch, and has many trajectories. A noise location is a channel or a
mid-circuit measurement, and its column is its index in program order. Each trajectory has one
uniform number u for each location, from a counter-based generator:

    u = h(h(the row's seed, the trajectory's number), the location's column) / 2**64, to 53 bits,

where h(seed, i) is output number i of SplitMix64. So the backward pass gets the same u as the
forward pass, however either of them is cut into portions. The outcome is the number of j with
cdf[j] <= u, where cdf is the cumulative distribution of the location's outcomes. The cdf may depend
on the state, but jumps.py bounds it by cdf_lower and cdf_upper, each (rows or 1, locations,
outcomes). Counting with the upper bound gives the least possible outcome, and with the lower bound
the greatest. Those are equal for every Pauli channel and, under weak noise, mostly also for the
other locations, the quantum jumps.

TrajectorySamples lists the arrays. simulator.py describes the whole method.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from qtorch.devices.tensors import portions
from qtorch.devices.trajectories.hashing import split_mix, to_uniform
from qtorch.devices.trajectories.jumps import JumpProbabilities
from qtorch.devices.trajectories.locations import ANY_PAULI
from qtorch.devices.trajectories.plan import TrajectoryPlan

NUMBERS_AT_ONCE = 1 << 20

PROPOSAL_FLOOR = 0.2
"""The sum of the least weights in the proposal, the importance sampling that a gradient uses.

It is divided evenly among the outcomes of all locations whose strengths depend on the inputs.
"""

SKIPPED = -1
"""The outcome of a location whose condition is not met."""


def keys_of(seeds: Tensor, rows: int) -> np.ndarray:
    """Hash the seed input, (rows or 1, jets = 1, size), to uint64 keys of shape (rows,)."""
    keys = np.zeros(rows, np.uint64)
    for part in seeds.numpy(force=True)[:, 0].T:
        keys = split_mix(keys, part.astype(np.uint64))
    return keys


def unique_rows(*parts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Find the equal lines of some arrays of shape (lines, any width), taken side by side.

    Returns:
        The index of the first line of each set of equal lines, (sets,), and the set of each line,
        (lines,).
    """
    keys = np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], 1)
    return np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], True, True)[1:]


def batch_size(plan: TrajectoryPlan) -> int:
    """Return how many trajectories to sample at once."""
    return max(1, NUMBERS_AT_ONCE // (8 + sum(group.numbers for group in plan.groups)))


def batches(plan: TrajectoryPlan, rows: int, count: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of the rows, each with the numbers of the trajectories to sample together."""
    size = batch_size(plan)
    for some in portions(rows, size // count):
        for numbers in portions(count, size):
            yield some, np.arange(numbers.start, numbers.stop)


class TrajectorySamples:
    """The sampled noise of some trajectories of some rows, ordered by row.

    Args:
        inputs: the program's inputs, each of shape (rows or 1, jets, size). The axis of jets
            (derivative components) has length 1 here.
        keys: each row's seed, (rows,).
        numbers: which of each row's trajectories to sample, (trajectories per row,).
        for_gradient: whether to sample by the proposal, which also reaches outcomes of weight 0.

    Attributes:
        rows: each trajectory's row, (trajectories,).
        keys: each trajectory's seed, (trajectories,).
        probs: the JumpProbabilities of each of the plan's groups.
        uniform: the random numbers u, (trajectories, locations).
        outcome_min, outcome_max: the inclusive range of each outcome, of the same shape. run.py
            narrows them in place until they are equal.
        frame_bits: the bits that switch X and Z errors on (see frames.py), (trajectories, bits).
            Each is the XOR of some of the sampled errors.
        distinct: the trajectories to simulate, one for each set of equal ones, (sets,).
        distinct_index: for each trajectory, the index in `distinct` of the one that it equals,
            (trajectories,).
        nan_mask: (rows,), True where a strength or an operator is not finite.
    """

    def __init__(
        self,
        plan: TrajectoryPlan,
        inputs: Sequence[Tensor],
        keys: np.ndarray,
        numbers: np.ndarray,
        for_gradient: bool,
    ) -> None:
        self.plan, self.inputs = plan, inputs
        self.rows = np.repeat(np.arange(len(keys)), len(numbers))
        self.probs = self._find_probs(for_gradient)
        self.keys = split_mix(keys[:, None], numbers).ravel()
        hashes = split_mix(self.keys[:, None], np.arange(len(plan.locations)))
        self.uniform = to_uniform(hashes)
        self.outcome_min, self.outcome_max = np.zeros((2, *hashes.shape), np.int32)
        rates, errors = np.zeros(len(plan.locations)), [np.zeros((2, 0), int)]
        for probs in self.probs:
            columns = probs.group.columns
            lowest = probs.cdf_lower[..., 0]
            bounds = lowest[self.rows] if len(lowest) > 1 else lowest
            found, locations = np.nonzero(self.uniform[:, columns] >= bounds)
            places, rows = (found, columns[locations]), self.rows[found]
            uniform = self.uniform[places][:, None]
            self.outcome_min[places] = (
                probs.pick(probs.cdf_upper, rows, locations) <= uniform
            ).sum(1)
            self.outcome_max[places] = (
                probs.pick(probs.cdf_lower, rows, locations) <= uniform
            ).sum(1)
            if not probs.group.is_pauli:
                rates[columns] = probs.rates
                continue
            if probs.group.pauli_masks[:, 0].any():  # the first outcome is an error too
                found, locations = np.indices((len(hashes), len(columns))).reshape(2, -1)
                places = found, columns[locations]
            masks = probs.group.pauli_masks[locations, self.outcome_min[places]]
            errors.append(self._errors(masks, places, hashes[places], probs.group.size))
        self.segments, parities = plan.schedule(rates)
        found, numbered = np.concatenate(errors, 1)
        shape = len(hashes), parities.shape[0]
        events = sparse.csr_array((np.ones_like(found), (found, numbered)), shape)
        self.frame_bits = ((events @ parities).toarray() & 1).astype(np.uint8)
        self.distinct, self.distinct_index = self._find_distinct()
        self.nan_mask = np.zeros(len(keys), bool)
        for probs in self.probs:
            self.nan_mask |= probs.nan_mask

    def _find_probs(self, for_gradient: bool) -> list[JumpProbabilities]:
        groups = self.plan.groups
        outcomes = sum(group.weights[..., 0].size for group in groups if group.angles.sources)
        floor = PROPOSAL_FLOOR / outcomes if outcomes else 0.0
        read = {source for group in groups for source in (*group.angles.sources, *group.sources)}
        given = [t.cpu().to(torch.float64) if i in read else t for i, t in enumerate(self.inputs)]
        probs = [group.probs(given, floor * for_gradient) for group in groups]
        self.serves_gradient = all(
            o.weights.min() >= floor for o in probs if o.group.angles.sources
        )
        """Whether no weight is below the floor, so that a gradient would sample the same noise."""
        return probs

    def _errors(
        self, masks: np.ndarray, places: tuple[np.ndarray, ...], hashes: np.ndarray, size: int
    ) -> np.ndarray:
        """Split sampled Pauli strings into PauliErrors, and return their trajectories and numbers.

        A PauliError is an X or a Z on one wire. `masks` has the shape (strings, 2), for each
        string's X mask and Z mask, and `size` is 2**k on k wires. `places` is the strings'
        trajectories and columns, and `hashes` their values of h, each (strings,). The result has
        the shape (2, errors). ANY_PAULI is first replaced by random masks, which are sampled again
        while they give the identity.
        """
        (pending,), attempt = np.nonzero(masks[:, 0] == ANY_PAULI), 0
        while len(pending):
            masks[pending] = split_mix(hashes[pending, None], np.arange(2) + 2 * attempt) & size - 1
            pending, attempt = pending[~masks[pending].any(1)], attempt + 1
        words, bits, axes = np.nonzero(masks[:, None] >> np.arange(size.bit_length())[:, None] & 1)
        firsts = self.plan.first_errors[places[1][words]]
        return np.array([places[0][words], firsts + 2 * bits + axes])

    def _find_distinct(self) -> tuple[np.ndarray, ...]:
        """A trajectory with an undecided outcome gets a label of its own, so it equals no other."""
        is_undecided = (self.outcome_min != self.outcome_max).any(1) | bool(self.plan.lindblads)
        labels = np.where(is_undecided, -1 - np.arange(len(is_undecided)), self.rows)
        jumps = self.outcome_min[:, self.plan.jump_columns]
        return unique_rows(labels[:, None], np.packbits(self.frame_bits, 1), jumps)
