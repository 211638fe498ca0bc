from qtorch.bridges.pennylane.device import QtorchQubit as QtorchQubit
