"""Arithmetic on jets, which are also called multidual or hyper-dual numbers.

A jet is the sum of a[S] e_S over the subsets S of k units, where e_S is the product of the units in
S and each unit's square is zero. So (a b)[S] is the sum of a[L] b[S - L] over the subsets L of S.
A tensor holds the 2**k components along axis 1, indexed by the subset's bitmask. Compiled kernels
find the same loops in jit/jets.py.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add

import torch
from torch import Tensor

from qtorch.devices.hardware import matmul


def jet_product(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Extend a bilinear function to jets, whose components lie along axis 1."""
    planes = []
    for whole in range(a.shape[1]):
        lefts = [left for left in range(whole + 1) if left & whole == left]
        planes.append(reduce(add, (multiply(a[:, left], b[:, whole ^ left]) for left in lefts)))
    return torch.stack(planes, 1)


def jet_inverse(matrices: Tensor) -> Tensor:
    """Invert matrices over jets. A tangent leaves the unitaries, so the adjoint would not do."""
    result = torch.linalg.inv_ex(matrices[:, :1]).inverse
    while (known := result.shape[1]) < matrices.shape[1]:
        # 1 / (a + e b) = 1 / a - e (1 / a) b (1 / a), for each further unit e.
        tangent = jet_product(matmul, result, matrices[:, known : 2 * known])
        result = torch.cat([result, -jet_product(matmul, tangent, result)], 1)
    return result


def jet_phase(angles: Tensor) -> Tensor:
    """Return exp(i angles) for real jets."""
    result = torch.complex(angles[:, :1].cos(), angles[:, :1].sin())
    while (known := result.shape[1]) < angles.shape[1]:
        # exp(i (a + e b)) = exp(i a) + e i b exp(i a), for each further unit e.
        tangent = jet_product(torch.mul, angles[:, known : 2 * known] * 1j, result)
        result = torch.cat([result, tangent], 1)
    return result
