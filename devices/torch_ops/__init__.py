"""The simulator made of plain torch operations. It runs on any device, and is the reference."""

from qtorch.devices.torch_ops.simulator import TorchSimulator

__all__ = ["TorchSimulator"]
