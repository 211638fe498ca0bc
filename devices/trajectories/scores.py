"""The score-function (likelihood-ratio) estimator of gradients with respect to noise strengths.

A noise location is a channel or measurement, rho -> sum_i w_i A_i rho A_i^H. Let w[l] be the weight
w_i of the outcome that a quantum trajectory took at location l. It was sampled with a proposal g[l]
in place of that weight (see jumps.py). The proposal is treated as a constant, and usually has the
value of w. Let f be the trajectory's result: its outputs, weighted by their upstream gradients.
Then

    importance weight    W = prod_l w[l] / g[l]
    gradient             d(W f) / dw[l] = W f / w[l] = W f d log(w[l]) / dw[l]

If exactly one w[l] is 0, W is 0, but its derivative with respect to that weight is the product of
the other ratios over g[l]. That is how a strength of 0 gets its gradient. Mohamed et al.,
arXiv:1906.10652, survey such estimators, and simulator.py describes the whole method.
"""

from __future__ import annotations

import numpy as np

from qtorch.devices.trajectories.sampling import SKIPPED, TrajectorySamples


class ImportanceWeights:
    """The importance weights of trajectories whose outcomes are all decided.

    Args:
        samples: its `probs` hold, for each group of locations of one kind, the `weights` w and the
            `proposal` g of all outcomes, each (rows or 1, the group's locations, outcomes).
        outcomes: the index of each sampled outcome, (trajectories, all locations). It is SKIPPED,
            and w / g is 1, where a location's classical condition was not met.
        rows: each trajectory's row, its element of the caller's batch, (trajectories,).
    """

    def __init__(self, samples: TrajectorySamples, outcomes: np.ndarray, rows: np.ndarray) -> None:
        self._rows, self._moments = rows, np.array(samples.plan.next_moments, int)
        self._groups = [
            (i, probs) for i, probs in enumerate(samples.probs) if probs.group.angles.sources
        ]
        self._parts = []
        self._zeros, self._product = np.zeros(len(rows), int), np.ones(len(rows))
        """For each trajectory, how many ratios w / g are 0, and the product of the other ratios."""
        for _, probs in self._groups:
            own, locations = outcomes[:, probs.group.columns], np.arange(len(probs.group.columns))
            weights, proposal = (
                np.where(own == SKIPPED, 1, probs.pick(each, rows[:, None], locations, own))
                for each in (probs.weights, probs.proposal)
            )
            self._parts.append((own, weights, proposal))
            self._zeros += (weights == 0).sum(1)
            ratios = np.divide(weights, proposal, np.ones_like(weights), where=weights > 0)
            self._product *= ratios.prod(1)
        self.importance = np.where(self._zeros, 0, self._product)
        """W, of shape (trajectories,)."""

    def backward(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """Return the gradient of sum(importance * values) with respect to the weights.

        A Pauli channel's weights add up to 1, so a baseline can be subtracted from a value without
        bias. The baseline is the mean of W f over the row's other trajectories, which lowers the
        variance.

        Args:
            values: each trajectory's result f from each moment on, (trajectories, moments). A
                location counts only what is read after it.

        Returns:
            For the index of each group of locations whose strengths depend on the program's inputs,
            an array of shape (rows or 1, locations, outcomes).
        """
        rows, weighed = self._rows, self.importance[:, None] * values
        others, totals = (np.bincount(rows)[rows, None] - 1).clip(1), np.zeros_like(weighed)
        np.add.at(totals, rows, weighed)
        baselines = (totals[rows] - weighed) / others
        result = {}
        for (index, probs), (own, weights, proposal) in zip(self._groups, self._parts, strict=True):
            counts = (own != SKIPPED) & (self._zeros[:, None] == (weights == 0))
            scaled = values - baselines if probs.group.is_pauli else values
            scaled = self._product[:, None] * scaled[:, self._moments[probs.group.columns]]
            divisors = np.where(weights > 0, weights, proposal).clip(1e-300)
            slopes = counts * scaled / divisors
            shape = probs.weights.shape
            places = rows[:, None] * (shape[0] > 1), np.arange(shape[1]), own.clip(0)
            flat = np.ravel_multi_index(places, shape).ravel()
            result[index] = np.bincount(flat, slopes.ravel(), probs.weights.size).reshape(shape)
        return result
