"""Operations on complex tensors whose last axis is the basis. None works in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qtorch.devices.hardware import matmul
from qtorch.devices.program import Controls, Word
from qtorch.devices.simulator import jet_products


def constant(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made on the host and then moved, which unlike making it in place works on fake devices."""
    return torch.tensor(data, dtype=dtype, device="cpu").to(device)


def to_complex(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[..., 0::2], pairs[..., 1::2])


def to_pairs(state: Tensor) -> Tensor:
    return torch.stack([state.real, state.imag], -1).flatten(-2)


def _n_wires(state: Tensor) -> int:
    return int(state.shape[-1]).bit_length() - 1


def _halves(state: Tensor, wire: int) -> Tensor:
    """View the state with a wire's bit on the second axis from the end."""
    return state.reshape(*state.shape[:-1], 1 << wire, 2, state.shape[-1] >> wire + 1)


def apply_word(state: Tensor, word: Word) -> Tensor:
    for wire, letter in word:
        low, high = _halves(state, wire).unbind(-2)
        if letter == "X":
            low, high = high, low
        elif letter == "Y":
            low, high = high * -1j, low * 1j
        else:
            high = -high
        state = torch.stack([low, high], -2).reshape(state.shape)
    return state


def where_controlled(controls: Controls, changed: Tensor, unchanged: Tensor) -> Tensor:
    for wire, bit in controls:
        halves = [
            _halves(changed, wire).select(-2, bit),
            _halves(unchanged, wire).select(-2, 1 - bit),
        ]
        changed = torch.stack(halves[::-1] if bit else halves, -2).reshape(changed.shape)
    return changed


def _positions(n_wires: int, wires: Sequence[int], device: torch.device) -> Tensor:
    """Return the basis indices in the order in which `wires` are the most significant bits."""
    positions = torch.zeros(1, dtype=torch.int64, device=device)
    for wire in (*wires, *[wire for wire in range(n_wires) if wire not in wires]):
        positions = torch.stack([positions, positions + (1 << n_wires - 1 - wire)], -1).flatten()
    return positions


def split(state: Tensor, wires: Sequence[int]) -> Tensor:
    """Return the state with one axis for `wires`, followed by one for the other wires."""
    n_wires = _n_wires(state)
    if list(wires) != list(range(len(wires))):
        state = state.index_select(-1, _positions(n_wires, wires, state.device))
    return state.reshape(*state.shape[:-1], 1 << len(wires), 1 << n_wires - len(wires))


def join(parts: Tensor, wires: Sequence[int]) -> Tensor:
    """Undo `split`."""
    state = parts.flatten(-2)
    n_wires = _n_wires(state)
    order = [*wires, *[wire for wire in range(n_wires) if wire not in wires]]
    return split(state, [order.index(wire) for wire in range(n_wires)]).flatten(-2)


def apply_matrix(state: Tensor, matrix: Tensor, wires: Sequence[int]) -> Tensor:
    return join(matmul(matrix, split(state, wires)), wires)


def adjoint(matrix: Tensor) -> Tensor:
    """Return matrix.mH, whose lazy conjugate fails under vectorized forward mode."""
    return torch.complex(matrix.real, -matrix.imag).mT


def scale(real: Tensor, state: Tensor) -> Tensor:
    """Return real * state. torch's complex product fails under vectorized forward-over-reverse."""
    return torch.complex(real * state.real, real * state.imag)


def real_product(bra: Tensor, ket: Tensor) -> Tensor:
    """Return Re(conj(bra) * ket), which unlike abs has a derivative at zero."""
    return bra.real * ket.real + bra.imag * ket.imag


def jet_product(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Extend a bilinear function to jets, whose components lie along axis 1."""
    planes: dict[int, Tensor] = {}
    for whole, left, right in jet_products(a.shape[1]):
        term = multiply(a[:, left], b[:, right])
        planes[whole] = planes[whole] + term if left else term
    return torch.stack([planes[whole] for whole in range(len(planes))], 1)
