"""The one-qubit noise channels as Pauli transfer matrices, with PennyLane's definitions.

The Pauli transfer matrix of a channel E is the real 4 x 4 matrix `R[i, j] = trace(P_i E(P_j)) / 2`,
for P in I, X, Y, Z. Each channel here, of strength p, has

    R(p) = constant + p * linear + sqrt(1 - p) * root.

Kraus operators contain sqrt(p), so they have no derivative at p = 0, whereas this form does.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Channel(NamedTuple):
    """One row of the table. `Circuit` gets a method of this name, documented by `summary`."""

    name: str
    pennylane: str
    """The name of PennyLane's class for the same channel."""
    summary: str
    transfer: np.ndarray
    """The constant, linear and root parts of the Pauli transfer matrix, of shape (3, 4, 4)."""


def _pauli_channel(x: float, y: float, z: float) -> np.ndarray:
    """Return the parts of R = diag(1, 1 - p x, 1 - p y, 1 - p z)."""
    return np.array([np.eye(4), -np.diag([0, x, y, z]), np.zeros((4, 4))])


def _damping(decays: bool) -> np.ndarray:
    """Return the parts of amplitude damping if `decays`, and otherwise of phase damping.

    Both scale X and Y by sqrt(1 - p). Amplitude damping also takes <Z> to p + (1 - p) <Z>.
    """
    linear = np.zeros((4, 4))
    linear[3] = decays * np.array([1, 0, 0, -1])
    return np.array([np.diag([1, 0, 0, 1]), linear, np.diag([0, 1, 1, 0])])


CHANNELS = {
    channel.name: channel
    for channel in (
        Channel(
            "depolarizing",
            "DepolarizingChannel",
            "X, Y or Z, each with probability p / 3",
            _pauli_channel(*[4 / 3] * 3),
        ),
        Channel("bit_flip", "BitFlip", "X with probability p", _pauli_channel(0, 2, 2)),
        Channel("phase_flip", "PhaseFlip", "Z with probability p", _pauli_channel(2, 2, 0)),
        Channel(
            "amplitude_damping",
            "AmplitudeDamping",
            "1 decays to 0 with probability p",
            _damping(True),
        ),
        Channel(
            "phase_damping", "PhaseDamping", "Scales coherences by sqrt(1 - p)", _damping(False)
        ),
    )
}

NOISE = frozenset({*CHANNELS, "thermal_relaxation", "kraus", "readout_error"})
"""The names of the noise instructions. A circuit with one has no statevector."""

OPEN_SYSTEM = frozenset({"prepare_mixed", "lindblad", "jump"})
"""The other instructions that mix the state. The last two make up an `evolve` with jumps."""

MEASURE_OR_RESET = frozenset({"measure", "reset"})


def name_as_written(name: str) -> str:
    """Return what the user wrote to get an instruction of this name, for an error message."""
    return "evolve with jumps" if name in ("lindblad", "jump") else name
