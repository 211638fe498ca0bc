"""Builds and checks a simulator's complex inputs: the start state, and stacks of gate matrices.

Simulators take real tensors, so complex numbers become pairs: a last axis of size 2, with the real
and the imaginary part. A state has shape (..., 2**wires, 2), with the first wire as the most
significant bit, and must have norm 1 unless `prepare` is asked to normalise it. A stack of `count`
matrices of dimension d = 2**wires has shape (..., count, d, d, 2). Each unitary U must satisfy
U^H U = I, and a channel's Kraus operators K must satisfy sum K^H K = I, where ^H is the conjugate
transpose. The leading axes (...) are those of a batch. `inputs.py` calls these functions, which are
all differentiable.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.arrays import refuse_density_matrix
from qtorch.circuit.channels import OPEN_SYSTEM
from qtorch.circuit.spec import Instruction
from qtorch.compiler.translate import mode_order
from qtorch.devices import hardware, torch_private
from qtorch.devices.checks import refuse_where
from qtorch.devices.tensors import adjoint, constant, outer, take

NORM_TOLERANCE = 1e-4

_RULES = {
    "unitary": "unitary: the matrix is not unitary: U^H U - I must be 0",
    "orbital_rotation": "orbital_rotation: the matrix is not unitary: U^H U - I must be 0",
    "kraus": "kraus: the operators do not preserve the trace: sum(K^H K) - I must be 0",
}


def to_pairs(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a real or complex tensor as pairs of the real `dtype`, of shape (*tensor.shape, 2)."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.to(dtype.to_complex()).resolve_conj())
    return torch.nn.functional.pad(tensor.to(dtype)[..., None], (0, 1))


def _tolerance(given: torch.dtype) -> float:
    return max(NORM_TOLERANCE, torch.finfo(given).eps if given.is_floating_point else 0)


def pick(tensor: Tensor, own_dims: int, entries: np.ndarray | None) -> Tensor:
    """Flatten the last `own_dims` axes, and select `entries` from them, or all if that is None."""
    flat = tensor.flatten(tensor.ndim - own_dims)
    return flat if entries is None else take(flat, entries)


def amplitudes(given: Tensor, prepare: Instruction, dtype: torch.dtype) -> Tensor:
    """Return the amplitudes of a `prepare`, checked or normalised, and padded with zeros.

    Args:
        given: Real or complex, of shape (..., at most 2**wires).

    Returns:
        Pairs of shape (..., 2**wires, 2).
    """
    pairs = _normed(given, dtype, prepare.normalize)
    padding = 0, 2 - pairs.shape[-1], 0, (1 << len(prepare.wires)) - pairs.shape[-2]
    return torch.nn.functional.pad(pairs, padding) if any(padding) else pairs


def _normed(amplitudes: Tensor, dtype: torch.dtype, normalize: bool) -> Tensor:
    """Return the amplitudes as pairs or, if they are real, with a last axis of 1."""
    is_complex = amplitudes.is_complex()
    pairs = to_pairs(amplitudes, dtype) if is_complex else amplitudes.to(dtype)[..., None]
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    if normalize:
        largest = pairs.detach().abs().amax((-2, -1), keepdim=True)
        message = "prepare: cannot normalize amplitudes that are all zero"
        refuse_where(largest == 0, largest, message)
        pairs = pairs / largest
        return pairs / (pairs * pairs).sum((-2, -1), keepdim=True).sqrt()
    norms = torch.linalg.vector_norm(pairs.detach(), dim=(-2, -1))
    rule = (
        "prepare: the amplitudes must have norm 1; got {}. Pass normalize=True to have them scaled"
    )
    try:
        refuse_where((norms - 1).abs() > _tolerance(amplitudes.dtype), norms, rule)
    except ValueError:
        refuse_density_matrix(amplitudes)
        raise
    return pairs


def start_state(factors: Sequence[Tensor], wires: Sequence[int], n_wires: int) -> Tensor:
    """Return the tensor product of prepared states, with |0> on all other wires.

    Args:
        factors: Each of shape (..., 2**k, 2), for its k wires.
        wires: The wires of all factors, in order.

    Returns:
        Pairs of shape (..., 2**n_wires, 2).
    """
    state = functools.reduce(outer, factors)
    if list(wires) == list(range(n_wires)):
        return state
    places = np.zeros(1, np.int64)
    for wire in reversed(wires):
        places = np.concatenate([places, places + (1 << n_wires - 1 - wire)])
    blank = state.new_zeros(*state.shape[:-2], 1 << n_wires, 2)
    return blank.index_add(-2, constant(places, torch.int64, state.device), state)


def _require_density_matrix(rho: Tensor, tolerance: float) -> None:
    """Raise unless each complex (d, d) matrix is Hermitian, positive semidefinite, of trace 1."""
    rule = "prepare_mixed: the matrix is not a density matrix:"
    errors = (rho - adjoint(rho)).abs()
    message = f"{rule} it is not Hermitian, since rho - rho^H has an entry of size {{}}"
    refuse_where(~(errors <= tolerance), errors, message)
    traces = rho.diagonal(0, -2, -1).real.sum(-1)
    refuse_where((traces - 1).abs() > tolerance, traces, f"{rule} its trace is {{}}, and not 1")
    # Cholesky's factorisation exists only for positive eigenvalues, and is quicker to find.
    shift = tolerance * torch.eye(rho.shape[-1], dtype=traces.dtype, device=rho.device)
    fails = torch.linalg.cholesky_ex(rho + shift).info != 0
    known = torch_private.peek(fails, torch.bool)
    least = torch.linalg.eigvalsh(rho)[..., 0] if known is not None and known.any() else traces
    refuse_where(fails, least, f"{rule} an eigenvalue is negative; got {{}}")


def gate_matrices(matrices: Tensor, first: Instruction, dtype: torch.dtype) -> Tensor:
    """Return checked unitaries, Kraus operators, jump matrices or density matrices as pairs.

    Args:
        matrices: Real or complex, of shape (..., count, d, d).
        first: An instruction that reads the stack. It gives the kind, and whether to invert,
            and for an orbital rotation the order of its modes.

    Returns:
        Pairs of shape (..., count, d, d, 2).
    """
    pairs = to_pairs(matrices, dtype)
    values = torch.complex(*pairs.detach().unbind(-1))
    if first.name == "prepare_mixed":
        _require_density_matrix(values, _tolerance(matrices.dtype))
    if first.name in OPEN_SYSTEM:
        return pairs
    values = values.flatten(-3, -2) if first.name == "kraus" else values
    identity = torch.eye(values.shape[-1], dtype=dtype, device=values.device)
    errors = (hardware.matmul(adjoint(values), values) - identity).abs()
    refuse_where(
        ~(errors <= _tolerance(matrices.dtype)),
        errors,
        f"{_RULES[first.name]}; got {{}} in an entry. To train it, use "
        + ("torch.matrix_exp(k - k.mH)" if first.modes else "special_unitary")
        + " or a parametrization such as torch.nn.utils.parametrizations.orthogonal",
    )
    if (order := mode_order(first)) != tuple(range(len(order))):
        rows = constant(order, torch.int64, pairs.device)
        pairs = pairs.index_select(-3, rows).index_select(-2, rows)
    if first.inverse:
        real, imag = pairs.transpose(-3, -2).unbind(-1)
        return torch.stack([real, -imag], -1)
    return pairs
