"""The physical ranges of noise parameters: 0 <= p <= 1, time >= 0, rate >= 0, and 0 < t2 <= 2 t1.

Constants are checked when the instruction is added. Values that depend on Parameters or tensors are
checked at each call, against the ranges that the compiler collects from `limits_of`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from qtorch.circuit.channels import NOISE
from qtorch.circuit.spec import Affine, scaled

_SMALLEST_TIME = 1e-30


class ValidRange(NamedTuple):
    """A closed interval of valid values. `rule` is the error message for a value outside it."""

    rule: str
    lowest: float
    highest: float
    is_singular: bool = False
    """Whether the derivative can be infinite at `highest`, as that of sqrt(1 - p) is."""

    def check(self, value: float) -> None:
        if value < self.lowest or value > self.highest:
            raise ValueError(f"{self.rule}; got {value:.9g}")


def limits_of(
    name: str, angles: Sequence[Affine], n_jumps: int = 0
) -> list[tuple[Affine, ValidRange]]:
    """Return (quantity, its range) pairs for an instruction. Each quantity is an Affine."""
    if name == "delay":
        return [(angles[0], ValidRange("delay: the time cannot be negative", 0, math.inf))]
    if n_jumps:
        time, *rates = angles[-1 - n_jumps :]
        of_time = ValidRange("evolve: with jumps, the time cannot be negative", 0, math.inf)
        of_rate = ValidRange("evolve: a jump's rate cannot be negative", 0, math.inf)
        return [(time, of_time), *[(rate, of_rate) for rate in rates]]
    if name not in NOISE:
        return []
    if name != "thermal_relaxation":
        probability = ValidRange(
            f"{name}: a probability must be between 0 and 1", 0, 1, "damping" in name
        )
        return [(angle, probability) for angle in angles]
    t1, t2, time = angles[:3]
    excess = t2[0] - 2 * t1[0], t2[1] + scaled(t1, -2)[1]
    if t1[0] == math.inf:  # an infinite t1 allows any t2
        excess = 0.0, ()
    return [
        (t1, ValidRange(f"{name}: t1 must be positive", _SMALLEST_TIME, math.inf)),
        (t2, ValidRange(f"{name}: t2 must be positive", _SMALLEST_TIME, math.inf)),
        (time, ValidRange(f"{name}: the time cannot be negative", 0, math.inf)),
        (
            excess,
            ValidRange(f"{name}: t2 is at most 2 * t1, so t2 - 2 * t1 is at most 0", -math.inf, 0),
        ),
    ]


def check_constants(name: str, angles: Sequence[Affine], n_jumps: int = 0) -> None:
    """Raise if a quantity that is a plain number is outside its range."""
    for (value, terms), limit in limits_of(name, angles, n_jumps):
        if not terms:
            limit.check(value)
