"""Chooses how a QNode is simulated and differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qtorch.devices import SIMULATORS

DIFF_METHODS = ("adjoint", "parameter-shift", "backprop")


def _check_choice(value: Any, what: str, choices: Sequence[str]) -> None:
    if value not in ("auto", *choices):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(
            f"{what} must be one of {', '.join(map(repr, ('auto', *choices)))}; got {value!r}"
        )


def resolve(
    simulator: str, diff_method: str, shots: int | None, trains_matrix: bool, noisy: bool
) -> tuple[str, str]:
    """Return the simulator, which may still be "auto", and the method, which may not."""
    _check_choice(simulator, "simulator", SIMULATORS)
    _check_choice(diff_method, "diff_method", DIFF_METHODS)
    if shots is not None:
        if shots < 1:
            raise ValueError(f"shots must be at least 1, or None for exact results; got {shots}")
        if diff_method not in ("auto", "parameter-shift"):
            raise ValueError(
                f"diff_method={diff_method!r} needs the exact state, so it cannot be combined with "
                'shots; use diff_method="parameter-shift"'
            )
        diff_method = "parameter-shift"
    if noisy:
        if diff_method == "adjoint":
            raise ValueError(
                'a channel cannot be undone, so a noisy circuit cannot use diff_method="adjoint"; '
                'use "auto" or "backprop"'
            )
        simulator = "auto"
    if trains_matrix:
        if diff_method not in ("auto", "backprop") or simulator not in ("auto", "torch"):
            raise ValueError(
                'unitary or kraus: a matrix that requires grad needs diff_method="backprop", on '
                'the "torch" simulator and without shots; detach it to use it as a constant'
            )
        diff_method = "backprop"
    if noisy:
        return "density", "backprop" if diff_method == "auto" else diff_method
    if diff_method == "backprop":
        if simulator not in ("auto", "torch"):
            raise ValueError(f'diff_method="backprop" needs simulator="torch"; got {simulator!r}')
        simulator = "torch"
    return simulator, "adjoint" if diff_method == "auto" else diff_method
