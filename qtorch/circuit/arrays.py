"""Checks and slices the array argument of a gate, for `circuit.py` and `recorder.py`.

On k wires, one sample of the array has the shape

- `(2**k, 2**k)` for `unitary`, `prepare_mixed` and a jump of `evolve`,
- `(k, k)` for `orbital_rotation`,
- `(count, 2**k, 2**k)` for `kraus`, which `checks.py` checks,
- `(2**k,)` for `prepare`, and
- `(4**k - 1,)` for `special_unitary`.

A Parameter has exactly that shape. A captured tensor, which the circuit holds by reference, may
have batch dimensions in front, except for `kraus`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.checks import MATRIX_TOLERANCE, as_matrix, as_tensor, wrong_shape
from qtorch.circuit.parameter import Entries, Expression, Parameter, as_entries
from qtorch.circuit.spec import SQUARE, UNITARIES, Instruction
from qtorch.devices import torch_private

Array = Entries | Tensor | np.ndarray
"""Entries of a Parameter, a captured tensor, or constant matrices."""

WIDEST_SPECIAL_UNITARY = 8


def _as_array(value: Any, what: str) -> Entries | Tensor:
    if isinstance(value, Entries):
        return value
    if isinstance(value, Expression):
        raise TypeError(
            f"{what} must be a Parameter, a part of one or a tensor; compute any other expression "
            "in torch, as a Parameter's value"
        )
    return as_tensor(value, what)


def as_unitary(value: Any, n_wires: int, owner: str = "unitary") -> Array:
    """Return the checked matrix of one of UNITARIES. A tensor may have a batch in front."""
    size = 1 << n_wires if owner == "unitary" else n_wires
    return _as_square(value, n_wires, owner, "unitary", size)


def as_jump_matrix(value: Any, n_wires: int) -> Array:
    return _as_square(value, n_wires, "evolve: a jump", "finite", 1 << n_wires)


def _as_square(value: Any, n_wires: int, owner: str, rule: str, size: int) -> Array:
    if not isinstance(value, Expression):
        return as_matrix(value, n_wires, owner, rule, size)
    entries = _as_array(value, f"{owner}: the matrix")
    if entries.shape != (size, size):
        got = f"{entries.shape}. A batch comes with the Parameter's value"
        raise wrong_shape(f"{owner}: a matrix", n_wires, (size, size), got)
    return entries


def as_amplitudes(value: Any, n_wires: int) -> Entries | Tensor:
    """Return the checked amplitudes of `prepare`: Entries (2**k,), or a tensor (*batch, 2**k)."""
    amplitudes = _as_array(value, "prepare: the amplitudes")
    shape = tuple(amplitudes.shape)
    if (shape if isinstance(amplitudes, Entries) else shape[-1:]) != (1 << n_wires,):
        size = 1 << n_wires if n_wires < 64 else f"2**{n_wires}"
        raise ValueError(
            f"prepare: {n_wires} wires take amplitudes of shape ({size},); got {shape}"
        )
    if isinstance(amplitudes, Tensor):
        refuse_density_matrix(amplitudes)
    return amplitudes


def as_density_matrix(value: Any, n_wires: int) -> Entries | Tensor:
    """Return the matrix of `prepare_mixed`: Entries (2**k, 2**k), or a tensor with any batch."""
    matrix = _as_array(value, "prepare_mixed: the matrix")
    shape, wanted = tuple(matrix.shape), (1 << n_wires,) * 2
    if (shape if isinstance(matrix, Entries) else shape[-2:]) != wanted:
        advice = ". prepare takes amplitudes" if shape == wanted[:1] else ""
        shown = wanted if n_wires < 64 else f"(2**{n_wires}, 2**{n_wires})"
        raise wrong_shape("prepare_mixed: a density matrix", n_wires, shown, f"{shape}{advice}")
    return matrix


def has_unit_trace(rho: Any) -> bool:
    """Return whether density matrices are plain numbers, whose traces are 1 to rounding."""
    if isinstance(rho, Tensor | Expression):
        return False
    return bool((abs(np.trace(np.array(rho, complex), 0, -2, -1) - 1) < 1e-14).all())


def refuse_density_matrix(amplitudes: Tensor) -> None:
    """Raise if amplitudes of shape (..., d, d) are Hermitian with trace 1.

    That is a density matrix given by mistake: the rows of a batch of states have norm 1.
    """
    if amplitudes.ndim < 2 or amplitudes.shape[-2] != amplitudes.shape[-1]:
        return
    traces = torch_private.peek(amplitudes.diagonal(0, -2, -1).sum(-1), torch.complex128)
    if traces is None or not traces.size or not abs(traces - 1).max() <= MATRIX_TOLERANCE:
        return
    matrices = torch_private.peek(amplitudes, torch.complex128)
    if matrices.ndim != amplitudes.ndim:  # under vmap
        return
    if abs(matrices - matrices.conj().swapaxes(-1, -2)).max() <= MATRIX_TOLERANCE:
        raise ValueError(
            "prepare: got a density matrix, whose rows would run as a batch of states, and prepare "
            "takes amplitudes. Use prepare_mixed or, if the rows are meant as states, give them "
            "norm 1"
        ) from None


def as_generator_weights(value: Any, n_wires: int) -> tuple[list[Any], Tensor | None]:
    """Return special_unitary's theta as (4**k - 1 angles, None), or ([], a captured tensor)."""
    if n_wires > WIDEST_SPECIAL_UNITARY:
        raise ValueError(
            f"special_unitary: takes up to {WIDEST_SPECIAL_UNITARY} wires; got {n_wires}. For "
            "more, give unitary a matrix such as torch.matrix_exp(a - a.mH)"
        )
    angles: list[Any] = []
    tensor = None
    if isinstance(value, Expression):
        angles, shape = list(as_entries(value, 1).flat), value.shape
    elif isinstance(value, Sequence) and not any(isinstance(each, Sequence) for each in value):
        angles, shape = list(value), (len(value),)
    else:
        tensor = as_tensor(value, "special_unitary: theta")
        shape = tuple(tensor.shape[-1:])
        if tensor.is_complex():
            raise TypeError(f"special_unitary: theta must be real; got {tensor.dtype}")
        if isinstance(value, np.ndarray) and value.ndim == 1:
            angles, tensor = value.tolist(), None
    if shape != (4**n_wires - 1,):
        got = shape if tensor is None else tuple(tensor.shape)
        raise wrong_shape("special_unitary: theta", n_wires, (4**n_wires - 1,), got)
    return angles, tensor


def n_unbatched_dims(instruction: Instruction) -> int:
    """Return how many trailing dimensions of the instruction's array make up one sample."""
    return {**dict.fromkeys(SQUARE, 2), "kraus": 3}.get(instruction.name, 1)


def part_of(whole: Entries, instruction: Instruction) -> Entries:
    """Return the entries that an instruction reads of `whole`: its Parameter or a replacement."""
    if not instruction.entries:
        return whole
    positions = whole._positions.ravel()[list(instruction.entries)]
    shape = (instruction.dimension,) * 2 if instruction.name in SQUARE else (-1,)
    return Entries(whole._parameter, positions.reshape(shape))


def _as_slices(positions: np.ndarray, whole: Parameter) -> tuple[int | slice, ...] | None:
    """Return integers and forward slices that pick these flat positions of `whole`, or None.

    Such an index gives a view of a tensor, which follows the tensor's later updates.
    """
    index: list[int | slice] = []
    for places in np.unravel_index(positions, whole.shape):
        first, *others = np.unique(places).tolist()
        index.append(slice(first, others[-1] + 1, others[0] - first) if others else first)
    return tuple(index) if np.array_equal(whole._positions[tuple(index)], positions) else None


def replaced(instruction: Instruction, old: Parameter, value: Any) -> Array:
    """Return an instruction's array once `value`, which has the right shape, replaces `old`."""
    array = _as_array(
        value, f"append: the value of Parameter {old.name!r}, for {instruction.name},"
    )
    if isinstance(array, Entries):
        return part_of(array, instruction)
    if instruction.entries:
        positions = part_of(old, instruction)._positions
        index = _as_slices(positions, old)
        if index is None and isinstance(value, Tensor):
            raise ValueError(
                f"append: {instruction.name} reads entries of {old.name!r} that no view of a "
                "tensor can follow; index the Parameter by plain slices, or pass another Parameter"
            )
        array = array[(..., *(index or map(torch.tensor, np.unravel_index(positions, old.shape))))]
    if instruction.name not in UNITARIES:
        return array
    return as_unitary(array, len(instruction.modes or instruction.wires), instruction.name)
