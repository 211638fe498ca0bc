"""The start state's stabilizers, by which Pauli strings without an expectation are deleted early.

In the Clifford frame (clifford_frame.py), only a product of Zs has a nonzero expectation in the
start state |0...0>. Going backwards, a string that anticommutes with a stabilizer S, a product of
Zs, can never become one if all earlier generators commute with S. `Stabilizers` finds up to one
such S for each wire, as early as there is one, by Gaussian elimination. So a first layer of
rotations, or any n independent ones, do not make the sum grow.

Masks are Python integers, in which wire w has the bits 2 w (X) and 2 w + 1 (Z).
"""

from __future__ import annotations

from collections.abc import Iterator

from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.clifford_frame import IDENTITY, CliffordFrame, Image


class Stabilizers:
    """A basis of the products of Zs that commute with every generator so far."""

    def __init__(self, frame: CliffordFrame) -> None:
        self._x_bits = self._members = frame.x_bits
        """The basis elements are named by the X bits of wires. Each starts as that wire's Z."""
        self._masks: dict[int, int] = {}
        """Each element's wires, as X bits, if they have changed."""
        self._holders: dict[int, int] = {}
        """The transposed table: the elements that hold each wire."""

    def _mask(self, member: int) -> int:
        return self._masks.get(member, 1 << member)

    def restrict(self, generator: Image) -> Image:
        """Return and give up an element that anticommutes with a generator, or the identity."""
        hit = 0
        for place in set_bits(generator.bits & self._x_bits) if self._members else ():
            hit ^= self._holders.get(place, 1 << place)
        if not hit:
            return IDENTITY
        members = set_bits(hit)
        pivot = min(members, key=lambda member: self._mask(member).bit_count())
        mask = self._mask(pivot)
        for member in members:
            self._masks[member] = self._mask(member) ^ mask
        for place in set_bits(mask):
            self._holders[place] = self._holders.get(place, 1 << place) ^ hit
        self._members ^= 1 << pivot
        return Image(0, mask << 1, 0)

    def remaining(self) -> Iterator[Image]:
        return (Image(0, self._mask(member) << 1, 0) for member in set_bits(self._members))
