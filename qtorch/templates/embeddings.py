"""Quantum feature maps: templates that encode classical data x in a state.

- Angle embedding: `exp(-i x[i] P / 2)` on wire i, for a Pauli axis P.
- Amplitude embedding: the state `sum(x[j] |j>) / |x|`.
- Basis embedding: `X**x[i]` on wire i.
- IQP embedding: Hadamards, then `exp(-i (sum(x[i] Z_i) + sum(x[i] x[j] Z_i Z_j)) / 2)`.

One sample of x has the shape `(features,)`, and a tensor may have batch dimensions in front. The
IQP embedding follows Havlicek et al., arXiv:1804.11326.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.broadcasting import entry
from qtorch.circuit.checks import as_tensor, as_wires
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.parameter import Entries, Expression
from qtorch.devices import torch_private
from qtorch.templates.arguments import (
    Wires,
    as_array,
    as_count,
    empty_subcircuit,
    rotation_about,
)


@untraced
def angle_embedding(circuit: Circuit, x: Any, wires: Wires = None, axis: str = "X") -> Circuit:
    """Add the angle embedding: `exp(-i x[i] P / 2)` on wire i, where P is the Pauli `axis`.

    `x` has the shape `(features,)`. There may be fewer features than wires.

    >>> qt.templates.angle_embedding(qt.Circuit(3), qt.Parameter("x", 3), axis="Y")
    Circuit(n_wires=3, gates=3, parameters={'x': (3,)})
    """
    block, wires = empty_subcircuit(circuit, wires, "angle_embedding")
    x = as_array(x, ["features"], "angle_embedding: x")
    rotate = rotation_about(block, axis, "angle_embedding")
    if x.shape[-1] > len(wires):
        raise ValueError(
            f"angle_embedding: {x.shape[-1]} features do not fit on {len(wires)} wires"
        )
    rotate(x, range(x.shape[-1]))
    return circuit.append(block, wires)


@untraced
def amplitude_embedding(circuit: Circuit, x: Any, normalize: bool = True) -> Circuit:
    """Start from the amplitude embedding, `sum(x[j] |j>) / |x|`. It must come before any gate.

    `x` has the shape `(features,)`, with at most `2**n_wires` features, and is padded with zeros.
    Without `normalize`, its norm must be 1 already. Schuld et al., arXiv:1804.00633, use this
    encoding for a classifier.

    >>> qt.QNode(qt.templates.amplitude_embedding(qt.Circuit(2), [1, 2, 2]), qt.probs())()
    tensor([0.1111, 0.4444, 0.4444, 0.0000], dtype=torch.float64)
    """
    block, wires = empty_subcircuit(circuit, None, "amplitude_embedding")
    if isinstance(x, Entries) and len(x.shape) == 1 and 0 < len(x) <= 1 << block.n_wires:
        return circuit.append(block._prepare(x, normalize, wires))
    if not isinstance(x, Expression):
        tensor = as_tensor(x, "amplitude_embedding: x")
        if tensor.ndim and 0 < tensor.shape[-1] <= 1 << block.n_wires:
            return circuit.append(block._prepare(tensor, normalize, wires, isinstance(x, Sequence)))
    raise ValueError(
        f"amplitude_embedding: {block.n_wires} wires take a Parameter or a tensor of 1 to "
        f"{1 << block.n_wires} features; got shape {tuple(np.shape(x))}"
    )


@untraced
def basis_embedding(circuit: Circuit, bits: Any, wires: Wires = None) -> Circuit:
    """Add the basis embedding: `X**bits[i]` on wire i, which takes `|0...0>` to `|bits>`.

    `bits` has the shape `(wires,)`. An integer stands for its binary digits, highest first. A
    Parameter's values are not checked: any other than 0 and 1 gives that power of X.

    >>> qt.QNode(qt.templates.basis_embedding(qt.Circuit(3), 6), qt.counts(), shots=10)()
    {'110': 10}
    """
    block, wires = empty_subcircuit(circuit, wires, "basis_embedding")
    if isinstance(bits, (int, np.integer)):
        if not 0 <= bits < 1 << len(wires):
            raise ValueError(f"basis_embedding: {bits} does not fit on {len(wires)} wires")
        bits = [int(digit) for digit in f"{bits:0{len(wires)}b}"]
    bits = as_array(bits, [len(wires)], "basis_embedding: the bits")
    known = torch_private.peek(bits, torch.float64) if isinstance(bits, Tensor) else bits
    if isinstance(known, np.ndarray) and known.dtype != object and not np.isin(known, (0, 1)).all():
        raise ValueError("basis_embedding: each bit must be 0 or 1")
    for wire in range(len(wires)):
        if not isinstance(bit := entry(bits, wire), float):
            # X**b = exp(i pi b / 2) RX(pi b), which needs no branch on the value of b.
            angle = math.pi * block._as_factor(bit, "basis_embedding: the bits")
            block.rx(angle, wire).pauli_rot(-angle, "I", wire)
        elif bit:
            block.x(wire)
    return circuit.append(block, wires)


@untraced
def iqp_embedding(
    circuit: Circuit,
    x: Any,
    wires: Wires = None,
    repeats: int = 1,
    pairs: Sequence[Sequence[int]] | None = None,
) -> Circuit:
    """Add the IQP (instantaneous quantum polynomial) embedding, `repeats` times.

    Each repeat is `h` on every wire, then `exp(-i (sum(x[i] Z_i) + sum(x[i] x[j] Z_i Z_j)) / 2)` as
    `rz` and `rzz` gates. The second sum is over `pairs`, by default all pairs of wires. `x` has the
    shape `(wires,)`. This is PennyLane's form of the feature map of Havlicek et al.,
    arXiv:1804.11326.

    >>> qt.templates.iqp_embedding(qt.Circuit(3), qt.Parameter("x", 3))
    Circuit(n_wires=3, gates=9, parameters={'x': (3,)})
    """
    block, wires = empty_subcircuit(circuit, wires, "iqp_embedding")
    x = as_array(x, [len(wires)], "iqp_embedding: x")
    chosen = [as_wires(pair, "iqp_embedding") for pair in pairs or ()]
    if any(len(pair) != 2 or not set(pair) <= set(wires) for pair in chosen):
        raise ValueError(f"iqp_embedding: each pair must be two of the wires {wires}; got {pairs}")
    listed = combinations(wires, 2) if pairs is None else chosen
    places = [(wires.index(first), wires.index(second)) for first, second in listed]
    x = [block._as_factor(entry(x, wire), "iqp_embedding: x") for wire in range(len(wires))]
    for _ in range(as_count(repeats, "iqp_embedding: repeats")):
        for wire in range(len(wires)):
            block.h(wire).rz(x[wire], wire)
        for i, j in places:
            block.rzz(x[i] * x[j], i, j)
    return circuit.append(block, wires)
