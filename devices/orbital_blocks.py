"""An orbital rotation as matrices on neighbouring modes, with exact derivatives at every matrix u.

This is its lowering, for the simulators that lack it. A Givens decomposition (algebra/orbitals.py)
has no derivative at the identity. So u is split as q (q^H u), where q is a constant: the Givens
rotations of the detached u with its columns reversed. The rest then lies near an antidiagonal
matrix, where Gaussian elimination has no small pivot, and so is smooth.

The arithmetic is real, since some of torch's transforms fail on complex products. An interleaved
matrix has each complex entry a + i b as the block [[a, -b], [b, a]].
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from qtorch.devices.algebra.orbitals import givens_decomposition
from qtorch.devices.hardware import matmul
from qtorch.devices.tensors import constant, take


def _interleaved(real: Tensor, imag: Tensor) -> Tensor:
    """Take the two parts of matrices, each (..., n, n), to (..., 2 n, 2 n)."""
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
    if pairs.shape[-2] == 1:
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
    return _two_mode_gates(blocks.flip(-3))
