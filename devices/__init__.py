"""Simulators, and the contract between them and the rest of qtorch. Nothing here is public."""

from qtorch.devices.forking import register_fork_handler

register_fork_handler()
