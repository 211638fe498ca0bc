"""The factorisation of an orbital rotation into gates on neighbouring modes.

A matrix u of shape (n, n) acts on fermions by U(u): a^H_i -> sum_j u[j, i] a^H_j, and
U(u v) = U(u) U(v). That holds for any invertible u, and U(u) is a polynomial in its entries. So the
derivatives by a matrix that is perturbed off the unitaries are well defined.

`givens_decomposition` is the QR decomposition of Kivlichan et al., arXiv:1711.04789. Its angles
have no derivative where entries vanish, as they do at the identity. ../orbital_blocks.py has a
factorisation with derivatives everywhere.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


def _layers(n: int) -> list[tuple[int, int, int]]:
    """Return each layer of disjoint rotations as (first column, first mode, count).

    Its k-th rotation is on the modes first + 2 k and the next, and clears column + k in the latter.
    """
    layers = []
    for step in range(2 * n - 3):
        column = max(0, step - n + 2)
        layers.append((column, n - 2 - step + 2 * column, step // 2 + 1 - column))
    return layers


@cache
def givens_modes(n: int) -> tuple[int, ...]:
    """Return the lower of the two neighbouring modes of each rotation in a decomposition."""
    return tuple([mode + 2 * k for _, mode, count in _layers(n) for k in range(count)])


class GivensDecomposition(NamedTuple):
    """u = G_1 ... G_m triangle, with m = n (n - 1) / 2.

    On its two modes, G_k = diag(1, exp(i phases[k])) [[c, -s], [s, c]], where c and s are the
    cosine and the sine of angles[k]. A real u has no phases.
    """

    angles: Tensor
    phases: Tensor
    """Both of shape (..., m)."""
    triangle: Tensor
    """Upper triangular, (..., n, n), and so diagonal if u is unitary."""


def givens_decomposition(u: Tensor) -> GivensDecomposition:
    """Decompose complex matrices (..., n, n). The result must not be differentiated."""
    angles, phases = [u.real[..., 0, :0]], [u.real[..., 0, :0]]
    for column, mode, count in _layers(u.shape[-1]):
        upper, lower = u[..., mode : mode + 2 * count, :].unflatten(-2, (count, 2)).unbind(-2)
        a, b = upper.diagonal(column, -2, -1), lower.diagonal(column, -2, -1)
        phase = (b * a.conj()).angle()
        turns = (phase / math.pi).round()
        phases.append(phase - math.pi * turns)
        angles.append(torch.atan2((1 - 2 * turns.abs()) * b.abs(), a.abs()))
        cos, sin = angles[-1].cos()[..., None], angles[-1].sin()[..., None]
        lower = lower * torch.complex(phases[-1].cos(), -phases[-1].sin())[..., None]
        rows = torch.stack([cos * upper + sin * lower, cos * lower - sin * upper], -2)
        u = torch.cat([u[..., :mode, :], rows.flatten(-3, -2), u[..., mode + 2 * count :, :]], -2)
    return GivensDecomposition(torch.cat(angles, -1), torch.cat(phases, -1), u)


@cache
def block_modes(n: int) -> tuple[int, ...]:
    """Return the lower mode of each gate of ../orbital_blocks.py, in the order of the circuit."""
    eliminations = [mode for first in range(n - 1) for mode in range(n - 2, first - 1, -1)]
    return (*givens_modes(n), *eliminations)[::-1] or (0,)
