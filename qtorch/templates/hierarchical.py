"""Hierarchical classifiers, which halve the wires in use at each level until one is left to read.

- The tree tensor network: a general two-qubit gate on each pair, for weights of shape
  `(wires - 1, 15)`.
- The quantum convolutional neural network (QCNN): one general two-qubit gate on all neighbours, and
  then a controlled rotation that pools each pair, for weights of shape `(layers, 18)`.

Level l works on `wires[::2**l]`. It pairs those in order, keeps the first of each pair, and passes
an odd last one on. So the first wire is the one to read. A tensor of weights may have batch
dimensions in front. Each function's docstring has its full definition and its paper.
"""

from __future__ import annotations

from typing import Any

from qtorch.circuit.broadcasting import entry
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.templates.arguments import ALL, Wires, as_array, as_count, empty_subcircuit

_GATE, _POOLING = 15, 3
"""The angles of a `special_unitary` on two wires, and those of a controlled rotation."""


def _count_levels(n_wires: int) -> int:
    return (n_wires - 1).bit_length()


def _pairs(n_wires: int, level: int, start: int = 0) -> list[tuple[int, int]]:
    """Return disjoint pairs of neighbours among a level's wires, from its wire `start` on."""
    own = range(0, n_wires, 1 << level)[start:]
    return list(zip(own[::2], own[1::2], strict=False))


def tree_shape(n_wires: int) -> tuple[int, int]:
    """Return the shape of the weights of a `tree` on this many wires.

    >>> qt.templates.tree_shape(256)
    (255, 15)
    """
    return as_count(n_wires, "tree_shape: n_wires") - 1, _GATE


@untraced
def tree(circuit: Circuit, w: Any, wires: Wires = None) -> Circuit:
    """Add a binary tree of two-qubit gates, whose root is the first wire. Read that wire.

    `w` has the shape `(wires - 1, 15)`, which `tree_shape` returns. Gate k is
    `special_unitary(w[k], pair)`. The pairs are (0, 1), (2, 3), ..., then (0, 2), (4, 6), ..., and
    so on, for any number of wires. This is the tree tensor network of Grant et al.,
    "Hierarchical quantum classifiers" (2018), doi:10.1038/s41534-018-0116-9.

    >>> w = qt.Parameter("w", qt.templates.tree_shape(5))
    >>> [gate.wires for gate in qt.templates.tree(qt.Circuit(5), w).instructions]
    [(0, 1), (2, 3), (0, 2), (0, 4)]
    """
    block, wires = empty_subcircuit(circuit, wires, "tree")
    n = len(wires)
    w = as_array(w, tree_shape(n), "tree: w")
    pairs = [pair for level in range(_count_levels(n)) for pair in _pairs(n, level)]
    for index, pair in enumerate(pairs):
        block.special_unitary(entry(w, index, ALL), pair)
    return circuit.append(block, wires)


def qcnn_shape(n_wires: int) -> tuple[int, int]:
    """Return the shape of the weights of a `qcnn` that pools this many wires into one.

    >>> qt.templates.qcnn_shape(64)
    (6, 18)
    """
    return _count_levels(as_count(n_wires, "qcnn_shape: n_wires")), _GATE + _POOLING


@untraced
def qcnn(circuit: Circuit, w: Any, wires: Wires = None) -> Circuit:
    """Add a quantum convolutional neural network, which pools into the first wire. Read that wire.

    `w` has the shape `(layers, 18)`. `qcnn_shape` returns it for `ceil(log2(wires))` layers, which
    leave one wire. Fewer layers leave `wires[::2**layers]` to read. Layer l numbers the wires
    `wires[::2**l]` from 0, and shares its weights among them:

    - The convolution applies `special_unitary(w[l, :15])` to the pairs (0, 1), (2, 3), ..., and
      then to (1, 2), (3, 4), ...
    - The pooling applies `RZ(w[l, 17]) RY(w[l, 16]) RZ(w[l, 15])` to 0 if 1 is set, to 2 if 3 is
      set, and so on. That equals measuring the odd wires, which are not used again, and rotating
      by the outcomes.

    The design follows Cong, Choi and Lukin, "Quantum convolutional neural networks" (2019).

    >>> qt.templates.qcnn(qt.Circuit(4), qt.Parameter("w", qt.templates.qcnn_shape(4)))
    Circuit(n_wires=4, gates=13, parameters={'w': (2, 18)})
    """
    block, wires = empty_subcircuit(circuit, wires, "qcnn")
    n = len(wires)
    w = as_array(w, ["layers", _GATE + _POOLING], "qcnn: w")
    if w.shape[-2] > _count_levels(n):
        raise ValueError(
            f"qcnn: w has {w.shape[-2]} layers, but {n} wires are pooled into one by "
            f"{_count_levels(n)}; use the shape {qcnn_shape(n)}"
        )
    for layer in range(w.shape[-2]):
        angles, pairs = entry(w, layer, slice(_GATE)), _pairs(n, layer)
        for pair in pairs + _pairs(n, layer, 1):
            block.special_unitary(angles, pair)
        first, second, third = (entry(w, layer, _GATE + index) for index in range(_POOLING))
        for kept, pooled in pairs:
            block.crz(first, pooled, kept).cry(second, pooled, kept).crz(third, pooled, kept)
    return circuit.append(block, wires)
