"""The Clifford frame, in which Clifford gates cost nothing.

Let C be the product of the Clifford gates up to some moment. Every Pauli operator P at that moment
is stored as its image C^H P C, at the start of the circuit. A Clifford gate then only changes the
images of its wires' X and Z (an inverse stabilizer tableau), and no other string moves.

Masks are Python integers, in which wire w has the bits 2 w (X) and 2 w + 1 (Z).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.clifford import conjugate_string


class Image(NamedTuple):
    """i**power X**x Z**z, with x and z interleaved in `bits`, and a hash that is linear in them."""

    power: int
    bits: int
    hash: int


IDENTITY = Image(0, 0, 0)


@cache
def _conjugations(
    name: str, width: int, inverse: bool
) -> list[tuple[int, str, int, list[tuple[int, str]]]]:
    """Return (place, letter, power of i, letters) for each X or Z that G^H . G changes."""
    changed = []
    for place, letter in [(place, letter) for place in range(width) for letter in "XZ"]:
        sign, letters = conjugate_string(name, range(width), [(place, letter)], not inverse)
        word = [pair for pair in letters.items() if pair[1] != "I"]
        if (sign, word) != (1, [(place, letter)]):
            changed.append((place, letter, 1 - sign, word))
    return changed


class CliffordFrame:
    """The images of each wire's X and Z, as the circuit's Clifford gates are applied in order."""

    def __init__(self, n_wires: int) -> None:
        self.x_bits = (4**n_wires - 1) // 3
        self._hashes = np.random.default_rng(0).integers(1 << 63, size=2 * n_wires).tolist()
        self._images: dict[tuple[int, str], Image] = {}

    def product(self, left: Image, right: Image, power: int = 0) -> Image:
        """Return i**power left right."""
        swaps = (left.bits >> 1 & right.bits & self.x_bits).bit_count()
        power += left.power + right.power + 2 * swaps
        return Image(power & 3, left.bits ^ right.bits, left.hash ^ right.hash)

    def image(self, wire: int, letter: str) -> Image:
        if letter == "Y":
            return self.product(self.image(wire, "X"), self.image(wire, "Z"), 1)
        if (found := self._images.get((wire, letter))) is None:
            place = 2 * wire + (letter == "Z")
            found = self._images[wire, letter] = Image(0, 1 << place, self._hashes[place])
        return found

    def image_of(self, word: Sequence[tuple[int, str]]) -> Image:
        result = self.image(*word[0])
        for wire, letter in word[1:]:
            result = self.product(result, self.image(wire, letter))
        return result

    def apply(self, gate: ir.Clifford) -> None:
        wires, changed = gate.targets, {}
        for place, letter, power, word in _conjugations(gate.name, len(wires), gate.inverse):
            image = self.image_of([(wires[own], each) for own, each in word])
            changed[wires[place], letter] = Image(image.power ^ power, *image[1:])
        self._images.update(changed)

    def rotate(self, word: ir.PauliString, quarters: int) -> None:
        """Apply the rotation about `word` by quarters * pi / 2."""
        generator = self.image_of(word)
        for wire, own in word if quarters % 4 else ():
            for letter in "XZ".replace(own, ""):
                left = generator if quarters % 2 else IDENTITY
                self._images[wire, letter] = self.product(left, self.image(wire, letter), quarters)
