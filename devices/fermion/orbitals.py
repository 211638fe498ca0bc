"""An orbital rotation whose matrix u is an input, with derivatives of every order by that matrix.

U(u) takes a^H_i to sum_j u[j, i] a^H_j (algebra/orbitals.py). Let q be the unitary factor in the QR
decomposition of u's value. Then

    U(u) = U(q) exp(K),    K = sum of k[p, r] a^H_p a_r,    k = log(q^H u).

U(q) is a network of Givens rotations and phases, whose angles need no derivative. For a unitary u
without nilpotent parts, k is 0. Otherwise both series end after a few terms.

The gradient is by the matrix, and so exists at the identity too. For the state psi and the costate
lambda before the rotation, U(u + du) = U(u) (1 + the one-body operator of u^-1 du), so

    dL/du = u^-H conj(gamma),    gamma[p, r] = <lambda| a^H_p a_r |psi>,

with the one-particle transition density gamma. States have the shape (rows, jets, 2, determinants),
and matrices are complex tensors (rows or 1, jets, n, n).
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, product
from operator import or_

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir
from qtorch.devices.algebra.jets import jet_inverse, jet_product
from qtorch.devices.algebra.orbitals import givens_decomposition, givens_modes
from qtorch.devices.algebra.paulis import mask_of
from qtorch.devices.fermion import job, launcher
from qtorch.devices.fermion.launcher import Tiling
from qtorch.devices.fermion.sector import Sector
from qtorch.devices.fermion.tables import PassTables
from qtorch.devices.fermion.transitions import Transitions

_ROUNDING = 64
"""A matrix counts as unitary if no entry of q^H u - I exceeds so many units in the last place."""


def _transitions(rotation: ir.OrbitalRotation, rows: list[tuple[int, int, int]]) -> Transitions:
    """Return the transitions (from mode, to mode, is_imaginary), under the rotation's controls."""
    modes = [1 << wire for wire in rotation.targets]
    steps = [
        mask_of(between) | mode for between, mode in zip(rotation.strings, modes, strict=False)
    ]
    before = [*accumulate(steps, or_, initial=0)]
    tested = mask_of([wire for wire, _ in rotation.controls])
    pattern = mask_of([wire for wire, bit in rotation.controls if bit])
    return Transitions.of(
        [
            (modes[p] ^ modes[r], tested | modes[p] | modes[r], pattern | modes[p], signing, kind)
            for p, r, kind in rows
            for signing in [(before[p] ^ before[r]) & ~modes[min(p, r)]]
        ]
    )


def network_of(rotation: ir.OrbitalRotation) -> Transitions:
    """Return the gates of U(q): a phase for each mode, and then a rotation and a phase in turn."""
    rows = [(mode, mode, 0) for mode in range(len(rotation.targets))]
    for mode in reversed(givens_modes(len(rows))):
        rows += [(mode, mode + 1, 1), (mode + 1, mode + 1, 0)]
    return _transitions(rotation, rows)


def one_body_terms(rotation: ir.OrbitalRotation) -> Transitions:
    """Return a^H_p a_r and i times it, in the order of the (real, imaginary) pairs of k[p, r]."""
    modes = range(len(rotation.targets))
    return _transitions(rotation, [(r, p, kind) for p, r, kind in product(modes, modes, (0, 1))])


def factorize(matrices: Tensor) -> tuple[np.ndarray, Tensor]:
    """Split matrices (rows, jets, count, n, n) into U(q) and the rest.

    Returns:
        The half angles of `network_of`, (rows, jets, count, gates), and q^H u - I in u's shape.
    """
    angles, phases, triangle = givens_decomposition(matrices[:, :1])
    diagonal = triangle.diagonal(0, -2, -1)
    pairs = torch.stack([angles, -phases], -1).flip(-2).flatten(-2)
    half_angles = torch.cat([-diagonal.angle(), pairs], -1)
    rest = triangle * diagonal.sgn().conj()[..., None]
    tangents = rest @ torch.linalg.inv_ex(matrices[:, :1]).inverse @ matrices[:, 1:]
    padded = torch.nn.functional.pad(half_angles, (0, 0, 0, 0, 0, matrices.shape[1] - 1))
    return padded.numpy(), torch.cat([rest - torch.eye(rest.shape[-1], device="cpu"), tangents], 1)


class OrbitalStep:
    """The passes of one orbital rotation."""

    def __init__(self, rotation: ir.OrbitalRotation, sector: Sector, tiling: Tiling) -> None:
        self._rotation, self._sector, self._tiling = rotation, sector, tiling
        gates = network_of(rotation)
        are_signs = np.zeros(len(gates.flipped), bool)
        self._network = PassTables.of_gates(gates, are_signs, sector, tiling.tile, 2)

    @cached_property
    def _terms(self) -> PassTables:
        terms = one_body_terms(self._rotation)
        return PassTables.of_terms(terms, self._sector, self._tiling.tile, 2, is_hermitian=False)

    def _apply_one_body(self, matrix: Tensor, state: np.ndarray) -> np.ndarray:
        """Return K state."""
        image, weights = np.zeros_like(state), torch.view_as_real(matrix.resolve_conj()).flatten(2)
        launcher.run(job.APPLY, self._terms, self._tiling.lanes, state, image, weights.numpy())
        return image

    def _conjugate_density(self, state: np.ndarray, costate: np.ndarray) -> Tensor:
        """Return conj(gamma), the gradient of Re <costate|K state> by k."""
        sums = launcher.run(job.OBSERVE, self._terms, self._tiling.lanes, state, costate)
        return torch.from_numpy(sums.view(complex)).unflatten(2, (len(self._rotation.targets), -1))

    def _exponentiate(self, generator: Tensor, order: int, state: np.ndarray) -> None:
        """Multiply the state by the Taylor series of exp(K), in place."""
        term = state
        for power in range(1, order + 1):
            term = self._apply_one_body(generator / power, term)
            state += term

    def _logarithm(self, excess: Tensor, state: np.ndarray) -> tuple[Tensor, int]:
        """Return k = log(I + excess), and the order to which the series of exp(K) is needed."""
        order, eps = excess.shape[1].bit_length() - 1, float(np.finfo(state.dtype).eps)
        if (size := float(excess[:, 0].abs().nan_to_num(0, 0).max())) > _ROUNDING * eps:
            bound = min(size * excess.shape[-1] ** 2, 0.5)
            order += int(np.log(eps) / np.log(bound))
        terms: Iterator[Tensor] = accumulate(
            [-excess] * order, lambda a, b: jet_product(torch.matmul, a, b)
        )
        return sum((-term / power for power, term in enumerate(terms, 1)), 0 * excess), order

    def forward(self, half_angles: np.ndarray, excess: Tensor, state: np.ndarray) -> None:
        """Apply the rotation in place, given its part of the results of `factorize`."""
        self._exponentiate(*self._logarithm(excess, state), state)
        launcher.run(job.ROTATE, self._network, self._tiling.lanes, state, state, half_angles)

    def backward(
        self,
        matrix: Tensor,
        half_angles: np.ndarray,
        excess: Tensor,
        state: np.ndarray,
        costate: np.ndarray,
    ) -> Tensor:
        """Take the state and the costate back past the rotation, and return dL/du for each row."""
        launcher.run(job.UNROTATE, self._network, self._tiling.lanes, state, costate, half_angles)
        generator, order = self._logarithm(excess, state)
        self._exponentiate(-generator, order, state)
        self._exponentiate(generator.mH, order, costate)
        density = self._conjugate_density(state, costate)
        return jet_product(torch.matmul, jet_inverse(matrix).mH, density)
