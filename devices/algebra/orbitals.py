"""Factorisations of an orbital rotation into gates on neighbouring modes.

A matrix u of shape (n, n) acts on fermions by U(u): a^H_i -> sum_j u[j, i] a^H_j, and
U(u v) = U(u) U(v). That holds for any invertible u, and U(u) is a polynomial in its entries. So the
derivatives by a matrix that is perturbed off the unitaries are well defined.

`givens_decomposition` is the QR decomposition of Kivlichan et al., arXiv:1711.04789. Its angles
have no derivative where entries vanish, as they do at the identity. `smooth_blocks` has one
everywhere. It takes the Givens rotations of the detached matrix as constants, chosen so that the
rest lies near the matrix that reverses the modes. There, Gaussian elimination has no small pivot.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices.hardware import matmul
from qtorch.devices.tensors import constant, take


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
    """Return the lower mode of each of `smooth_blocks`, in the order in which they act."""
    eliminations = [mode for first in range(n - 1) for mode in range(n - 2, first - 1, -1)]
    return (*givens_modes(n), *eliminations)[::-1] or (0,)


def _interleaved(real: Tensor, imag: Tensor) -> Tensor:
    """Write each entry of matrices (..., n, n) as [[a, -b], [b, a]], to give (..., 2 n, 2 n)."""
    halves = torch.stack([real, -imag], -1), torch.stack([imag, real], -1)
    return torch.stack(halves, -3).flatten(-2).flatten(-3, -2)


def _eliminate(rest: Tensor) -> list[Tensor]:
    """Return blocks (..., 4, 4) whose product is an interleaved matrix near an antidiagonal one.

    For the first column x, and the inverse's first row y, the block [[x_0, -y_1], [x_1, y_0]] on
    two neighbouring modes clears x_1 and y_1 together. Its determinant is near 1.
    """
    blocks = []
    while rest.shape[-1] > 4:
        rows, ys = (
            [*rest.split(2, -2)],
            [*torch.linalg.inv_ex(rest).inverse[..., :2, :].split(2, -1)],
        )
        lower, y = rows.pop(), ys.pop()
        cleared = []
        while rows:
            pair, y_upper = torch.cat([rows.pop(), lower], -2), ys.pop()
            blocks.append(torch.cat([pair[..., :2], torch.cat([-y, y_upper], -2)], -1))
            lower, done = matmul(torch.linalg.inv_ex(blocks[-1]).inverse, pair).split(2, -2)
            y = matmul(torch.cat([y_upper, y], -1), pair[..., :2])
            cleared.append(done[..., 2:])
        rest = torch.cat(cleared[::-1], -2)
    return [*blocks, rest]


def _two_mode_gates(blocks: Tensor) -> Tensor:
    """Return U(block) as pairs (..., 4, 4, 2), for interleaved blocks (..., 4, 4)."""
    (a, b), (c, d) = (half.split(2, -1) for half in blocks.split(2, -2))
    determinant = matmul(a, d) - matmul(b, c)
    one = constant([1, 0], blocks.dtype, blocks.device).expand(a.shape[:-1])
    entries = torch.stack([0 * one, one, *[z[..., 0] for z in (a, b, c, d, determinant)]], -1)
    places = np.array([[1, 0, 0, 0], [0, 5, 4, 0], [0, 3, 2, 0], [0, 0, 0, 6]])
    return take(entries, places.ravel()).mT.unflatten(-2, (4, 4))


def smooth_blocks(pairs: Tensor) -> Tensor:
    """Return gates whose product is U(u), with exact derivatives of every order by u.

    Args:
        pairs: u, nearly unitary, of shape (..., n, n, 2), where 2 is (real, imaginary).

    Returns:
        A matrix for each of `block_modes(n)`, as pairs (..., blocks, 4, 4, 2), with the lower mode
            as the most significant bit. For n = 1, it is one gate (..., 1, 2, 2, 2).
    """
    if (n := pairs.shape[-2]) == 1:
        corner = constant([[[1, 0], [0, 0]], [[0, 0], [0, 0]]], pairs.dtype, pairs.device)
        return (corner + torch.nn.functional.pad(pairs, (0, 0, 1, 0, 1, 0))).unsqueeze(-4)
    whole = _interleaved(*pairs.unbind(-1))
    angles, phases, triangle = givens_decomposition(
        torch.complex(*pairs.detach().unbind(-1)).flip(-1)
    )
    rest = _interleaved(triangle.real.flip(-1), triangle.imag.flip(-1))
    rest = matmul(matmul(rest, torch.linalg.inv_ex(whole.detach()).inverse), whole)
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    real = torch.stack([cos, -sin, phases.cos() * sin, phases.cos() * cos], -1)
    imag = torch.stack([zero, zero, phases.sin() * sin, phases.sin() * cos], -1)
    givens = _interleaved(real.unflatten(-1, (2, 2)), imag.unflatten(-1, (2, 2)))
    blocks = torch.cat([givens, torch.stack(_eliminate(rest), -3)], -3)
    assert blocks.shape[-3] == len(block_modes(n))
    return _two_mode_gates(blocks.flip(-3))
