"""Checks and converts users' arguments, for gates, observables and measurements.

Each `as_*` function returns a canonical form or raises a TypeError or a ValueError. Its `what` or
`owner` argument names the argument or the method, and begins the message. Matrices on k wires end
in the shape `(2**k, 2**k)`.
"""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit import origins
from qtorch.devices import torch_private

MATRIX_TOLERANCE = 1e-5
"""The error allowed in U^H U = I and the like: enough for a matrix computed in float32."""

MOST_WIRES = 10**7
"""The most wires that one gate or measurement may list."""

MOST_SAMPLES = 10**15
"""Shots are counted in float64, which is exact up to 2**53."""

MOST_DIMENSIONS = 64
"""NumPy's limit on an array's dimensions, which also limits how deep lists may be nested."""

_REPR = reprlib.Repr()
_REPR.maxlist = _REPR.maxtuple = 32
_REPR.maxstring = _REPR.maxother = 200
_REPR.maxlevel = 3
shown = _REPR.repr
"""A repr for error messages, which stays short however long or deep a list is."""


def as_integer(value: Any, what: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer; got {shown(value)}")


def as_sample_count(value: Any, what: str) -> int:
    """Return a number of shots or of trajectories."""
    if (count := as_integer(value, what)) > MOST_SAMPLES:
        raise ValueError(f"{what} may be at most 10**15; use fewer, or ask for exact results")
    return count


def as_number(value: Any, what: str) -> float | None:
    """Return a finite real number as a float, and None for anything that is no real number."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (float, int, numbers.Real)):
        return None
    try:
        if not math.isfinite(value):
            raise ValueError(f"{what} must be finite; got {value}")
    except OverflowError:
        raise ValueError(f"{what} is too large for float64") from None
    return float(value)


def as_wires(
    wires: Any, owner: str, n_wires: int | None = None, may_be_empty: bool = False
) -> tuple[int, ...]:
    """Return one wire or several as a tuple of distinct integers, below `n_wires` if given."""
    # A fast path for one or two valid wires, which most gates have.
    if type(wires) is tuple and n_wires is not None and 0 < len(wires) <= 2:
        first, last = wires[0], wires[-1]
        are_distinct = type(first) is type(last) is int and (first != last or len(wires) == 1)
        if are_distinct and 0 <= first < n_wires and 0 <= last < n_wires:
            return wires
    if isinstance(wires, (set, frozenset)):
        raise TypeError(f"{owner}: the order of wires matters, so give a list and not a set")
    if not isinstance(wires, Iterable) or isinstance(wires, str) or getattr(wires, "ndim", 1) == 0:
        wires = (wires,)
    elif type(wires) is range and wires[MOST_WIRES:]:
        raise ValueError(f"{owner}: takes at most {MOST_WIRES} wires; name fewer")
    result = tuple([w if type(w) is int else as_integer(w, f"{owner}: a wire") for w in wires])
    if not (result or may_be_empty):
        raise ValueError(f"{owner}: needs at least one wire")
    for wire in result:
        if n_wires is not None and not 0 <= wire < n_wires:
            raise ValueError(
                f"{owner}: wire {wire} is outside this circuit's wires 0..{n_wires - 1}"
            )
        if wire < 0:
            raise ValueError(f"{owner}: wire {wire} is negative; wires are numbered from 0")
    if len(set(result)) < len(result):
        repeated = next(wire for wire, count in Counter(result).items() if count > 1)
        raise ValueError(
            f"{owner}: wire {repeated} is repeated in {shown(result)}; wires must differ"
        )
    return result


def require_shallow(value: Any, what: str, depth: int = 1) -> None:
    """Raise for lists that are nested deeper than an array can be."""
    if isinstance(value, (list, tuple)):
        if depth > MOST_DIMENSIONS:
            raise ValueError(f"{what}: lists may be nested at most {MOST_DIMENSIONS} deep")
        if any(issubclass(kind, (list, tuple)) for kind in set(map(type, value))):
            for item in value:
                require_shallow(item, what, depth + 1)


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


def as_tensor(value: Any, what: str) -> Tensor:
    """Return a tensor as it is, and copy an array, a number or nested lists into one."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            raise TypeError(f"{what} must be a dense tensor; got one with layout {value.layout}")
        return value
    require_shallow(value, what)
    if _holds_tensor(value):
        raise TypeError(
            f"{what} is a list of tensors; join them with torch.stack to keep gradients"
        )
    try:
        array = np.array(value, order="C")
    except ValueError:
        raise ValueError(f"{what} has rows of different lengths") from None
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{what} must be a tensor, an array or numbers; got {type(value).__name__}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def as_label(label: Any, owner: str) -> str:
    """Return the label of a snapshot."""
    if not isinstance(label, str):
        raise TypeError(f"{owner}: a snapshot's label must be a string; got {shown(label)}")
    if not label:
        raise ValueError(f"{owner}: a snapshot's label cannot be empty")
    return str(label)


def wrong_shape(what: str, n_wires: int, wanted: object, got: object) -> ValueError:
    wires = f"{n_wires} wire{'s' * (n_wires > 1)}"
    return ValueError(f"{what} on {wires} must have shape {wanted}; got {got}")


def _numbers(value: Any) -> Any:
    """Return the values as a complex array, or None for a tensor whose values cannot be read."""
    if isinstance(value, Tensor):
        return torch_private.peek(value, torch.complex128)
    # Converting through a tensor would lose the values under torch's fake tensor mode.
    return np.array(value, complex)


def as_kraus(value: Any, n_wires: int) -> np.ndarray | Tensor:
    """Check that Kraus operators, of shape (count, 2**k, 2**k), satisfy sum(K^H K) = I.

    Returns:
        A tensor to capture if the operators are not constant, and otherwise a copy as an array.
    """
    if isinstance(value, (list, tuple)) and any(isinstance(each, Tensor) for each in value):
        parts = [as_tensor(each, "kraus: a matrix") for each in value]
        if len({part.shape for part in parts}) > 1:
            raise ValueError("kraus: the matrices have different shapes")
        with origins.recording():
            value = torch.stack(parts)
    matrices, size = as_tensor(value, "kraus: the matrices"), 1 << n_wires
    if matrices.shape[1:] != (size, size):
        wanted = f"(count, {size}, {size})"
        raise wrong_shape("kraus: operators", n_wires, wanted, tuple(matrices.shape))
    array = _numbers(value)
    if array is not None and array.ndim == 3:
        total = np.einsum("kji,kjl->il", array.conj(), array)
        if not (error := np.abs(total - np.eye(size)).max()) <= MATRIX_TOLERANCE:
            raise ValueError(
                "kraus: the operators do not preserve the trace: sum(K^H K) - I has an entry of "
                f"size {error:.2g}"
            )
    if isinstance(value, Tensor) and not torch_private.is_constant(matrices):
        return matrices
    return np.array(array)


def as_matrix(
    value: Any, n_wires: int, owner: str, rule: str, size: int = 0
) -> np.ndarray | Tensor:
    """Check a matrix of shape (*batch, size, size), where the default size is 2**n_wires.

    `rule` is "unitary", "Hermitian" or "finite". Values that cannot be read, as under a transform,
    pass.

    Returns:
        A tensor to capture if the matrix is a batch, or if torch tracks it or may do so later.
            Otherwise a copy as an array.
    """
    matrix, size = as_tensor(value, f"{owner}: the matrix"), size or 1 << n_wires
    if matrix.shape[-2:] != (size, size):
        raise wrong_shape(f"{owner}: a matrix", n_wires, (size, size), tuple(matrix.shape))
    array = _numbers(value)
    if array is not None and array.ndim == matrix.ndim and array.size:
        if not np.isfinite(array).all():
            raise ValueError(f"{owner}: the matrix is not {rule}: it holds NaN or infinity")
        adjoint = array.conj().swapaxes(-1, -2)
        if rule == "unitary":
            symbol, error = "U^H U - I", np.abs(adjoint @ array - np.eye(size)).max()
            allowed = MATRIX_TOLERANCE
        else:
            symbol, error = "M - M^H", np.abs(array - adjoint).max()
            allowed = MATRIX_TOLERANCE * np.abs(array).max()
        if error > allowed and rule != "finite":
            raise ValueError(
                f"{owner}: the matrix is not {rule}: {symbol} has an entry of size {error:.2g}"
            )
    if matrix.ndim > 2 or (isinstance(value, Tensor) and not torch_private.is_constant(matrix)):
        return origins.note(matrix)
    return np.array(array)
