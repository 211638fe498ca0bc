"""Common circuits, as PennyLane defines them if it does. Each adds to a circuit and returns it.

Features and weights are Parameters, parts or expressions of them, tensors, arrays or lists. The
shapes given here are those of one sample, and a tensor may have batch dimensions in front. `wires`
defaults to all of the circuit's wires.
"""

from qtorch.templates.chemistry import excitations, uccsd, ucj
from qtorch.templates.embeddings import (
    amplitude_embedding,
    angle_embedding,
    basis_embedding,
    iqp_embedding,
)
from qtorch.templates.hierarchical import qcnn, qcnn_shape, tree, tree_shape
from qtorch.templates.layers import (
    basic_entangling_layers,
    data_reuploading,
    qaoa,
    qft,
    simplified_two_design,
    strongly_entangling_layers,
    trotter,
)

__all__ = [
    "amplitude_embedding",
    "angle_embedding",
    "basic_entangling_layers",
    "basis_embedding",
    "data_reuploading",
    "excitations",
    "iqp_embedding",
    "qaoa",
    "qcnn",
    "qcnn_shape",
    "qft",
    "simplified_two_design",
    "strongly_entangling_layers",
    "tree",
    "tree_shape",
    "trotter",
    "uccsd",
    "ucj",
]
