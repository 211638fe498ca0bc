"""The simulator of density matrices, for noisy circuits."""

from qtorch.devices.density.simulator import DensitySimulator

__all__ = ["DensitySimulator"]
