"""Time evolution under a Hamiltonian that conserves particles, within the sector.

The Pauli strings whose angles are multiples of one another are added up, into sums H[j] with the
weights w[j]. Each H[j] must conserve particles, or a derivative by w[j] would leave the sector.
exp(-i sum(w[j] H[j])) is then a Chebyshev series (../chebyshev.py) of products with those sums
(observables.py). The adjoint method undoes it by the series of the opposite weights.

States have the shape (rows, jets, 2, determinants) of job.py, and the parameter vector, which is 1
followed by the program's inputs, the shape (rows or 1, jets, parameters).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from qtorch.devices import ir
from qtorch.devices.chebyshev import ChebyshevPropagator, SharedSeries
from qtorch.devices.fermion.launcher import Tiling
from qtorch.devices.fermion.observables import SectorSums, as_transitions, sums_on
from qtorch.devices.fermion.sector import Sector
from qtorch.devices.fermion.transitions import Transitions
from qtorch.devices.ir.modifiers import factored
from qtorch.devices.ir.relabel import relabel_readout
from qtorch.devices.tensors import times_sparse


class ConservingEvolution(NamedTuple):
    """An Evolution as sums H[j]. The last three fields are CSR arrays on the parameter vector."""

    sums: ir.Expectations
    half_angles: Any
    """Gives each w[j]."""
    half_time: Any
    half_weights: Any
    """These give half of t, and each w[j] / t, if the evolution has a `scaling`."""

    @staticmethod
    def of(
        evolution: ir.Evolution, half_angles: Callable[[Sequence[ir.Angle]], Any]
    ) -> ConservingEvolution:
        time, weights = evolution.scaling[:1], evolution.scaling[1:]
        members: dict[Hashable, list[tuple[float, int]]] = defaultdict(list)
        for index, angle in enumerate(weights or evolution.angles):
            factor, key = factored(angle)
            members[key].append((factor, index))
        groups, zero = [*members.values()], members.get(factored(ir.Angle(0.0))[1])
        sums = (
            [(1.0, ())] if each is zero else [(w / each[0][0], evolution.words[i]) for w, i in each]
            for each in groups
        )
        firsts = [each[0][1] for each in groups]
        return ConservingEvolution(
            ir.Expectations(tuple(map(tuple, sums))),
            half_angles([evolution.angles[i] for i in firsts]),
            half_angles(time),
            half_angles([weights[i] for i in firsts] if weights else []),
        )

    @property
    def transitions(self) -> Transitions:
        return as_transitions(self.sums)[0]

    def relabelled(self, wires: Sequence[int]) -> ConservingEvolution:
        sums: Any = relabel_readout(self.sums, dict(enumerate(wires)))
        return self._replace(sums=sums)


class _SectorHamiltonian:
    """The sums H[j] as a chebyshev.Hamiltonian, on states of shape (rows, jets, 2 * size)."""

    def __init__(self, sums: SectorSums, norms: Tensor, tiling: Tiling) -> None:
        self._sums, self._norms, self._tiling = sums, norms, tiling

    def _planes(self, state: Tensor) -> np.ndarray:
        return state.contiguous().unflatten(2, (2, -1)).numpy()

    def norms(self, weights: Tensor) -> Tensor:
        return weights.abs() @ self._norms

    def twice(self, weights: Tensor, state: Tensor) -> Tensor:
        image = state.new_zeros(state.shape)
        self._sums.apply(self._tiling, 2 * weights.numpy(), *map(self._planes, (state, image)))
        return image

    def overlaps(self, bra: Tensor, ket: Tensor) -> Tensor:
        return torch.from_numpy(
            2 * self._sums.observe(self._tiling, *map(self._planes, (bra, ket)))
        )

    def times_i(self, state: Tensor) -> Tensor:
        real, imaginary = state.chunk(2, -1)
        return torch.cat([-imaginary, real], -1)


class EvolutionStep:
    """Applies a ConservingEvolution to the states of one sector, in place."""

    def __init__(self, evolution: ConservingEvolution, sector: Sector) -> None:
        self._evolution, self._sector = evolution, sector
        self._norms = [sum(abs(weight) for weight, _ in terms) for terms in evolution.sums.sums]

    def _series(
        self, parameters: np.ndarray, start: Tensor, is_shared: bool, sign: int = 1
    ) -> ChebyshevPropagator:
        evolution, sector = self._evolution, self._sector

        def values(matrix: scipy.sparse.sparray, rows: np.ndarray) -> Tensor:
            return torch.from_numpy(sign * times_sparse(matrix, rows))

        norms = torch.tensor(self._norms, dtype=torch.float64, device="cpu")
        tiling = Tiling.of(sector.size, len(start), start.itemsize)
        hamiltonian = _SectorHamiltonian(sums_on(evolution.sums, sector), norms, tiling)
        if not is_shared:
            return ChebyshevPropagator(
                hamiltonian, start, values(evolution.half_angles, parameters)
            )
        times = 2 * values(evolution.half_time, parameters)[..., 0]
        return SharedSeries(
            hamiltonian, start, values(evolution.half_weights, parameters[:1]), times
        )

    def forward(self, parameters: np.ndarray, state: np.ndarray, is_shared: bool) -> Tensor | None:
        """Evolve the state. If the rows differ only in their times, return their common start."""
        flat = torch.from_numpy(state).flatten(2)
        start = flat[:1].clone() if is_shared else flat
        flat.copy_(self._series(parameters, start, is_shared).forward())
        return start if is_shared else None

    def backward(
        self, parameters: np.ndarray, state: np.ndarray, costate: np.ndarray, start: Tensor | None
    ) -> np.ndarray:
        """Undo the step on the state and the costate, and return the parameters' gradient.

        With a common `start`, the first row takes all rows' costate, and the weights' gradient.
        """
        evolution, is_shared = self._evolution, start is not None
        flat, flat_costate = (torch.from_numpy(each).flatten(2) for each in (state, costate))
        if start is None:
            start = self._series(parameters, flat, False, -1).forward()
        weights = evolution.half_weights if is_shared else evolution.half_angles
        series = self._series(parameters, start, is_shared)
        by_start, by_weight, by_time = series.backward(flat_costate, bool(weights.indices.any()))
        flat.copy_(start)
        flat_costate.zero_()[: len(by_start)] = by_start
        gradients = np.zeros((*state.shape[:2], parameters.shape[2]))
        gradients[: len(by_weight)] = times_sparse(weights.T, by_weight.numpy())
        if by_time is not None:
            gradients += 2 * times_sparse(evolution.half_time.T, by_time[..., None].numpy())
        return gradients
