"""A Clifford frame that tells when its gates conserve particles, and that can keep their phase.

A product C of Clifford gates conserves the number of particles if and only if it takes each wire's
Z to some wire's Z. It is then a diagonal gate, made of S and CZ gates, followed by a permutation of
the wires, times a global phase. The tableau (clifford_frame.py) gives all but that phase.

The phase is <0...0|C|0...0>. To find it, the frame follows one nonzero amplitude of C |0...0>. A
rotation mixes that with a second amplitude, which a stabilizer of the state relates to the first.

In the masks here, wire w is bit w.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator

from qtorch.devices import ir
from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.algebra.paulis import masks_of, phase_of
from qtorch.devices.clifford_frame import IDENTITY, CliffordFrame, Image


def _even_bits(bits: int) -> int:
    return int(bin(bits)[:1:-2][::-1], 2)


class ConservingFrame(CliffordFrame):
    """The Clifford gates since the last moment at which they were written out."""

    def __init__(self, n_wires: int, keeps_phase: bool) -> None:
        super().__init__(n_wires)
        self._n_wires, self.keeps_phase = n_wires, keeps_phase
        self.changed = 0
        """The mask of the wires whose X or Z is not its own image."""
        self._state, self._amplitude = 0, 1 + 0j

    def note_changes(self, wires: tuple[int, ...]) -> None:
        """Update `changed` after a gate on these wires."""
        for wire in wires:
            x, z = self.image(wire, "X")[:2], self.image(wire, "Z")[:2]
            self.changed &= ~(1 << wire)
            self.changed |= (x != (0, 1 << 2 * wire) or z != (0, 2 << 2 * wire)) << wire

    def origin(self, wire: int) -> int | None:
        """Return the wire whose Z is the image of this wire's Z, or None if there is none."""
        power, bits, _ = self.image(wire, "Z")
        is_z = not power and bits.bit_count() == 1 and not bits & self.x_bits
        return bits.bit_length() // 2 - 1 if is_z else None

    def pulled_back(self, word: ir.PauliString) -> tuple[int, int, int]:
        """Return the masks x and z, and the sign, of a Pauli string's image."""
        x, z = masks_of(word)
        if not (x | z) & self.changed:
            return x, z, 1
        power, bits, _ = self.image_of(word)
        x, z = _even_bits(bits), _even_bits(bits >> 1)
        return x, z, 1 - (power - (x & z).bit_count() & 2)

    def _amplitude_ratio(self, flipped: int) -> complex:
        """Return <s ^ flipped|C|0...0> / <s|C|0...0>, for the basis state s that is followed."""
        pivots: dict[int, tuple[Image, int]] = {}

        def reduced(image: Image, z: int) -> tuple[Image, int]:
            while (lead := (image.bits & self.x_bits).bit_length()) in pivots:
                image, z = self.product(image, pivots[lead][0]), z ^ pivots[lead][1]
            return image, z

        for wire in range(self._n_wires):
            image, z = reduced(self.image(wire, "Z"), 1 << wire)
            if lead := (image.bits & self.x_bits).bit_length():
                pivots[lead] = image, z
        word = [(wire, "X") for wire in set_bits(flipped)]
        # If the image of X**flipped Z**z is diagonal, the state is an eigenvector of that string.
        image, z = reduced(self.image_of(word) if word else IDENTITY, 0)
        if image.bits & self.x_bits:
            return 0
        return 1j**image.power * (-1) ** (z & (self._state ^ flipped)).bit_count()

    def rotate(self, word: ir.PauliString, quarters: int) -> None:
        if self.keeps_phase:
            (x, z), state, half = masks_of(word), self._state, quarters % 8 * math.pi / 4
            ratio = self._amplitude_ratio(x) if x else 1
            entry = phase_of(x, z) * (-1) ** (z & state).bit_count()  # <s ^ x|P|s>
            here = math.cos(half) - 1j * math.sin(half) * entry.conjugate() * ratio
            there = math.cos(half) * ratio - 1j * math.sin(half) * entry
            self._state ^= x if abs(there) > abs(here) else 0
            self._amplitude *= there if abs(there) > abs(here) else here
        if word:
            super().rotate(word, quarters)

    def phases(self) -> Iterator[tuple[int, float]]:
        """Yield (wires, h) for the factors exp(-i h n ... n) of a conserving frame's diagonal gate.

        Each n is the occupation of one of the wires, before the permutation.
        """
        if self.keeps_phase:
            yield 0, -round(cmath.phase(self._amplitude) * 4 / math.pi) * math.pi / 4
        for wire in set_bits(self.changed):
            power, bits, _ = self.image(wire, "X")
            own = _even_bits(bits)
            yield own, power * math.pi / 2
            for other in set_bits(_even_bits(bits >> 1) & own - 1):
                yield own | 1 << other, math.pi
