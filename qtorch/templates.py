"""Common circuits, with PennyLane's definitions. Each function adds to a circuit and returns it.

Features and weights are Parameters, parts of them, tensors (with any batch dimensions in front),
arrays or lists. `wires` are all of the circuit's by default.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch import torch_private
from qtorch.circuit.checks import as_integer, as_tensor, as_wires
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.formula import Symbol
from qtorch.circuit.observables import Observable, X
from qtorch.circuit.parameter import Entries, Expression, Parameter
from qtorch.devices import paulis

__all__ = [
    "amplitude_embedding",
    "angle_embedding",
    "basic_entangling_layers",
    "basis_embedding",
    "data_reuploading",
    "iqp_embedding",
    "qaoa",
    "qft",
    "strongly_entangling_layers",
    "trotter",
]

Wires = int | Sequence[int] | None


def _blank(circuit: Circuit, wires: Wires, owner: str) -> tuple[Circuit, tuple[int, ...]]:
    """A template is built apart and then appended, so that one which fails adds nothing."""
    if not isinstance(circuit, Circuit):
        raise TypeError(f"{owner}: expected a Circuit first; got {type(circuit).__name__}")
    wires = as_wires(range(circuit.n_wires) if wires is None else wires, owner, circuit.n_wires)
    return Circuit(len(wires)), wires


def _holds_expression(values: Any) -> bool:
    return isinstance(values, (list, tuple)) and any(
        isinstance(value, Expression) or _holds_expression(value) for value in values
    )


def _as_lists(values: Any) -> Any:
    if isinstance(values, (list, tuple)) or len(getattr(values, "shape", ())):
        return [_as_lists(value) for value in values]
    return Symbol.of(values)


def _array(values: Any, shape: Sequence[int | str], what: str) -> Any:
    """Return something to index with [..., i], that ends in `shape`. A name matches any size."""
    array: Any
    if _holds_expression(values):
        array = np.array(_as_lists(values), object)
    elif isinstance(values, (Entries, Tensor)):
        array = values
    else:
        array = as_tensor(values, what)
        if isinstance(values, (list, tuple)) and array.ndim == len(shape):
            array = np.array(values, float)  # plain numbers, which have no precision
    own = tuple(array.shape[-len(shape) :] if isinstance(array, Tensor) else array.shape)
    if len(own) != len(shape) or any(
        isinstance(n, int) and n != m for n, m in zip(shape, own, strict=True)
    ):
        raise ValueError(
            f"{what} must have shape ({', '.join(map(str, shape))}); got {tuple(array.shape)}"
        )
    return array


def _at(array: Any, *index: int) -> Any:
    return array[(...,) * isinstance(array, Tensor) + index]


def _symbol(block: Circuit, value: Any, what: str) -> Symbol:
    """Arithmetic on the result reads a tensor at each call, and so follows its updates."""
    if isinstance(value, Expression) or (not isinstance(value, Tensor) and np.ndim(value) == 0):
        return Symbol.of(value)
    if (tensor := as_tensor(value, what)).is_complex():
        raise TypeError(f"{what} must be real; got {tensor.dtype}")
    is_weak = isinstance(value, Sequence) or not tensor.is_floating_point()
    return Symbol.of_tensor(block._add_tensor(tensor, is_weak))


def _rotation(block: Circuit, axis: str, owner: str) -> Any:
    if axis not in ("X", "Y", "Z"):
        raise ValueError(f"{owner}: the axis must be 'X', 'Y' or 'Z'; got {axis!r}")
    return getattr(block, f"r{axis.lower()}")


def _positive(count: Any, what: str) -> int:
    if (count := as_integer(count, what)) < 1:
        raise ValueError(f"{what} must be at least 1; got {count}")
    return int(count)


def angle_embedding(circuit: Circuit, x: Any, wires: Wires = None, axis: str = "X") -> Circuit:
    """Rotate wire i about `axis` by x[i]. There may be fewer features than wires.

    >>> angle_embedding(Circuit(3), Parameter("x", 3), axis="Y")
    Circuit(n_wires=3, gates=3, parameters={'x': (3,)})
    """
    block, wires = _blank(circuit, wires, "angle_embedding")
    x = _array(x, ["features"], "angle_embedding: x")
    rotate = _rotation(block, axis, "angle_embedding")
    if x.shape[-1] > len(wires):
        raise ValueError(
            f"angle_embedding: {x.shape[-1]} features do not fit on {len(wires)} wires"
        )
    for wire in range(x.shape[-1]):
        rotate(_at(x, wire), wire)
    return circuit.append(block, wires)


def amplitude_embedding(circuit: Circuit, x: Any, normalize: bool = True) -> Circuit:
    """Start from x as the first amplitudes, and zeros for the rest. It must come first."""
    block, _ = _blank(circuit, None, "amplitude_embedding")
    if isinstance(x, Parameter) and len(x.shape) == 1 and 0 < len(x) <= 1 << block.n_wires:
        return circuit.append(block._start_from(x, normalize))
    if not isinstance(x, Expression):
        tensor = as_tensor(x, "amplitude_embedding: x")
        if tensor.ndim and 0 < tensor.shape[-1] <= 1 << block.n_wires:
            return circuit.append(block._start_from(tensor, normalize, isinstance(x, Sequence)))
    raise ValueError(
        f"amplitude_embedding: {block.n_wires} wires take a whole Parameter or a tensor of 1 to "
        f"{1 << block.n_wires} features; got shape {tuple(np.shape(x))}"
    )


def basis_embedding(circuit: Circuit, bits: Any, wires: Wires = None) -> Circuit:
    """Flip wire i if bits[i] is 1. An integer stands for its binary digits, highest first."""
    block, wires = _blank(circuit, wires, "basis_embedding")
    if isinstance(bits, (int, np.integer)):
        if not 0 <= bits < 1 << len(wires):
            raise ValueError(f"basis_embedding: {bits} does not fit on {len(wires)} wires")
        bits = [int(digit) for digit in f"{bits:0{len(wires)}b}"]
    bits = _array(bits, [len(wires)], "basis_embedding: the bits")
    known = torch_private.peek(bits, torch.float64) if isinstance(bits, Tensor) else bits
    if isinstance(known, np.ndarray) and known.dtype != object and not np.isin(known, (0, 1)).all():
        raise ValueError("basis_embedding: each bit must be 0 or 1")
    for wire in range(len(wires)):
        if not isinstance(bit := _at(bits, wire), float):
            angle = math.pi * _symbol(block, bit, "basis_embedding: the bits")
            block.rx(angle, wire).pauli_rot(-angle, "I", wire)
        elif bit:
            block.x(wire)
    return circuit.append(block, wires)


def iqp_embedding(
    circuit: Circuit,
    x: Any,
    wires: Wires = None,
    repeats: int = 1,
    pairs: Sequence[Sequence[int]] | None = None,
) -> Circuit:
    """`repeats` times: h and rz(x[i]) on each wire, then rzz(x[i] * x[j]) on `pairs` of wires.

    The default is all pairs.
    """
    block, wires = _blank(circuit, wires, "iqp_embedding")
    x = _array(x, [len(wires)], "iqp_embedding: x")
    chosen = [as_wires(pair, "iqp_embedding") for pair in pairs or ()]
    if any(len(pair) != 2 or not set(pair) <= set(wires) for pair in chosen):
        raise ValueError(f"iqp_embedding: each pair must be two of the wires {wires}; got {pairs}")
    listed = combinations(wires, 2) if pairs is None else chosen
    places = [(wires.index(first), wires.index(second)) for first, second in listed]
    x = [_symbol(block, _at(x, wire), "iqp_embedding: x") for wire in range(len(wires))]
    for _ in range(_positive(repeats, "iqp_embedding: repeats")):
        for wire in range(len(wires)):
            block.h(wire).rz(x[wire], wire)
        for i, j in places:
            block.rzz(x[i] * x[j], i, j)
    return circuit.append(block, wires)


def basic_entangling_layers(
    circuit: Circuit, w: Any, wires: Wires = None, axis: str = "X"
) -> Circuit:
    """For w of shape (layers, wires): a rotation of each wire, then a ring of cx."""
    block, wires = _blank(circuit, wires, "basic_entangling_layers")
    n, rotate = len(wires), _rotation(block, axis, "basic_entangling_layers")
    w = _array(w, ["layers", n], "basic_entangling_layers: w")
    for layer in range(w.shape[-2]):
        for wire in range(n):
            rotate(_at(w, layer, wire), wire)
        for wire in range(n if n > 2 else n - 1):
            block.cx(wire, (wire + 1) % n)
    return circuit.append(block, wires)


def _strong_layer(block: Circuit, w: Any, layer: int, reach: int | None = None) -> None:
    n = block.n_wires
    for wire in range(n):
        block.rot(*[_at(w, layer, wire, angle) for angle in range(3)], wire)
    for wire in range(n if n > 1 else 0):
        block.cx(wire, (wire + (layer % (n - 1) + 1 if reach is None else reach)) % n)


def strongly_entangling_layers(
    circuit: Circuit, w: Any, wires: Wires = None, ranges: Sequence[int] | None = None
) -> Circuit:
    """For w of shape (layers, wires, 3): rot on each wire, then cx from wire i to i + range.

    The range of layer l is ranges[l], or else l % (wires - 1) + 1.
    """
    block, wires = _blank(circuit, wires, "strongly_entangling_layers")
    w = _array(w, ["layers", len(wires), 3], "strongly_entangling_layers: w")
    if ranges is not None and (
        len(ranges) != w.shape[-3] or any(r % len(wires) == 0 for r in ranges)
    ):
        raise ValueError(
            f"strongly_entangling_layers: needs {w.shape[-3]} ranges, none a multiple of "
            f"{len(wires)}; got {list(ranges)}"
        )
    for layer in range(w.shape[-3]):
        _strong_layer(block, w, layer, None if ranges is None else ranges[layer])
    return circuit.append(block, wires)


def data_reuploading(
    circuit: Circuit, x: Any, w: Any, wires: Wires = None, axis: str = "X"
) -> Circuit:
    """Strongly entangling layers, with the angle embedding of x before each of them."""
    block, wires = _blank(circuit, wires, "data_reuploading")
    w = _array(w, ["layers", len(wires), 3], "data_reuploading: w")
    for layer in range(w.shape[-3]):
        _strong_layer(angle_embedding(block, x, axis=axis), w, layer)
    return circuit.append(block, wires)


def qft(circuit: Circuit, wires: Wires = None) -> Circuit:
    """The quantum Fourier transform, with its final swaps."""
    block, wires = _blank(circuit, wires, "qft")
    n = len(wires)
    for wire in range(n):
        block.h(wire)
        for other in range(wire + 1, n):
            block.cp(math.ldexp(math.pi, wire - other), other, wire)
    for wire in range(n // 2):
        block.swap(wire, n - 1 - wire)
    return circuit.append(block, wires)


def _pauli_terms(
    block: Circuit, hamiltonian: Observable, owner: str
) -> list[tuple[Any, str, list[int]]]:
    if not isinstance(hamiltonian, Observable):
        raise TypeError(f"{owner}: expected a sum of Paulis; got {type(hamiltonian).__name__}")
    terms = []
    for weight, word, coefficients, matrices in hamiltonian._terms:
        if any(matrix.live is not None for matrix in matrices):
            raise ValueError(f"{owner}: a Hermitian's matrix must be constant; detach it")
        factors = [_symbol(block, tensor, f"{owner}: a coefficient") for tensor in coefficients]
        for term in paulis.expand([paulis.Term(weight, word, (), matrices)]):
            wires, letters = zip(*term.word or ((0, "I"),), strict=True)
            terms.append(
                (math.prod(factors, start=Symbol.of(term.weight)), "".join(letters), [*wires])
            )
    return terms


def _suzuki(count: int, order: int, share: float) -> list[tuple[int, float]]:
    """Return each exponential's term, and its share of the time."""
    if order == 1:
        return [(term, share) for term in range(count)]
    if order == 2:
        half = _suzuki(count, 1, share / 2)
        return half + half[::-1]
    p = 1 / (4 - 4 ** (1 / (order - 1)))
    outer = 2 * _suzuki(count, order - 2, p * share)
    return outer + _suzuki(count, order - 2, (1 - 4 * p) * share) + outer


def trotter(
    circuit: Circuit, hamiltonian: Observable, time: Any, steps: int = 1, order: int = 1
) -> Circuit:
    """Approximate exp(-i time H) by a Trotter-Suzuki product of order 1, or of an even order.

    Terms act in the order in which they were added. `time` is anything that an angle can be.
    """
    block, _ = _blank(circuit, None, "trotter")
    terms, steps = _pauli_terms(block, hamiltonian, "trotter"), _positive(steps, "trotter: steps")
    if (order := _positive(order, "trotter: the order")) > 1 and (order % 2 or order > 10):
        raise ValueError(f"trotter: the order must be 1, 2, 4, 6, 8 or 10; got {order}")
    time = _symbol(block, time, "trotter: the time")
    for index, share in _suzuki(len(terms), order, 1 / steps) * steps:
        weight, word, wires = terms[index]
        block.pauli_rot(2 * share * weight * time, word, wires)
    return circuit.append(block)


def qaoa(
    circuit: Circuit, cost: Observable, gamma: Any, beta: Any, mixer: Observable | None = None
) -> Circuit:
    """h on each wire, and then exp(-i gamma[l] cost) and exp(-i beta[l] mixer) for each layer l.

    The default mixer is the sum of X on all wires. With another, prepare the start yourself: no h
    is added. Terms that do not commute act in their order.
    """
    block, wires = _blank(circuit, None, "qaoa")
    gamma = _array(gamma, ["layers"], "qaoa: gamma")
    beta = _array(beta, [gamma.shape[-1]], "qaoa: beta")
    if mixer is None:
        mixer = sum(map(X, wires[1:]), X(0))
        for wire in wires:
            block.h(wire)
    for layer in range(gamma.shape[-1]):
        trotter(trotter(block, cost, _at(gamma, layer)), mixer, _at(beta, layer))
    return circuit.append(block)
