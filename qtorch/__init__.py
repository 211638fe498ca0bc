"""A differentiable quantum-circuit simulator for PyTorch.

The names in `__all__` are the public interface. Of the submodules, only `templates` is public.
"""

from pathlib import Path

# In a clone, qtorch/devices links to devices/. Where Git makes no symlinks, it is a plain file.
if Path(__file__).with_name("devices").is_file():
    __path__.append(str(Path(__file__).parents[1]))

from qtorch import pickles, templates
from qtorch.analysis.kernel import fidelity_kernel
from qtorch.analysis.metric import metric_tensor
from qtorch.autograd.function import TorchInterface
from qtorch.autograd.placement import match_gpu_device
from qtorch.bridges.observable import observable
from qtorch.bridges.pennylane import from_pennylane, to_pennylane
from qtorch.bridges.qasm.reader import from_qasm, load_qasm
from qtorch.bridges.qasm.writer import to_qasm
from qtorch.bridges.qiskit import from_qiskit, to_qiskit
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.fermions import fermion_sum, molecular_hamiltonian
from qtorch.circuit.measurements import (
    counts,
    density_matrix,
    entropy,
    expval,
    probs,
    purity,
    rdm,
    sample,
    state,
    var,
)
from qtorch.circuit.noise import NoiseModel
from qtorch.circuit.observables import Hermitian, Projector, X, Y, Z, pauli_sum
from qtorch.circuit.parameter import Parameter
from qtorch.devices.truncation import TruncationWarning
from qtorch.drawing.figure import plot
from qtorch.drawing.text import draw
from qtorch.nn.layer import QuantumLayer
from qtorch.optim import NaturalGradient
from qtorch.parallel.module import DataParallel
from qtorch.qnode.options import MPS, SPSA, PauliPropagation, Sharded, Trajectories
from qtorch.qnode.qnode import QNode

pickles.register()

__version__ = "0.4.0"

__all__ = [
    "MPS",
    "SPSA",
    "Circuit",
    "DataParallel",
    "Hermitian",
    "NaturalGradient",
    "NoiseModel",
    "Parameter",
    "PauliPropagation",
    "Projector",
    "QNode",
    "QuantumLayer",
    "Sharded",
    "TorchInterface",
    "Trajectories",
    "TruncationWarning",
    "X",
    "Y",
    "Z",
    "counts",
    "density_matrix",
    "draw",
    "entropy",
    "expval",
    "fermion_sum",
    "fidelity_kernel",
    "from_pennylane",
    "from_qasm",
    "from_qiskit",
    "load_qasm",
    "match_gpu_device",
    "metric_tensor",
    "molecular_hamiltonian",
    "observable",
    "pauli_sum",
    "plot",
    "probs",
    "purity",
    "rdm",
    "sample",
    "state",
    "templates",
    "to_pennylane",
    "to_qasm",
    "to_qiskit",
    "var",
]
