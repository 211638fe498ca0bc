"""A differentiable quantum-circuit simulator for PyTorch.

The names in `__all__` are the public interface. The submodules are not.
"""

from qtorch.circuit.circuit import Circuit
from qtorch.circuit.measurements import counts, expval, probs, sample, state, var
from qtorch.circuit.observables import Hermitian, X, Y, Z
from qtorch.circuit.parameter import Parameter
from qtorch.interface.function import TorchInterface
from qtorch.interface.placement import match_gpu_device
from qtorch.nn.layer import QuantumLayer
from qtorch.parallel.module import DataParallel
from qtorch.qnode.metric import metric_tensor
from qtorch.qnode.qnode import QNode

__version__ = "0.1.0"

__all__ = [
    "Circuit",
    "DataParallel",
    "Hermitian",
    "Parameter",
    "QNode",
    "QuantumLayer",
    "TorchInterface",
    "X",
    "Y",
    "Z",
    "counts",
    "expval",
    "match_gpu_device",
    "metric_tensor",
    "probs",
    "sample",
    "state",
    "var",
]
