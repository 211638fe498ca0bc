"""The simulator made of fused CUDA kernels, written in Triton."""

from qtorch.devices.triton_kernels.simulator import TritonSimulator

__all__ = ["TritonSimulator"]
