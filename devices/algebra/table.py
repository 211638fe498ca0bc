"""Many Pauli strings in the binary symplectic representation, packed into bit planes.

The table is two bit matrices of shape (wires, strings), x and z. One wire's bits for all strings
are a bit plane, stored as one Python int. For a string's letter on a wire, (x, z) is (0, 0) for I,
(1, 0) for X, (0, 1) for Z and (1, 1) for Y. In this layout, clifford.py conjugates all the strings
by a gate in a few bitwise operations. Signs are not stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtorch.devices.algebra.paulis import PauliString, strings_from_bits

_FEW_STRINGS = 64
"""Up to this many strings, a loop over their letters is quicker than calling NumPy."""


class PauliTable(NamedTuple):
    """Bit j of xs[wire] is set if string j has X or Y on that wire, and of zs[wire] if Z or Y.

    It takes time and memory in proportion to strings times wires, however short the strings are.
    """

    xs: Sequence[int]
    zs: Sequence[int]
    n_words: int
    """The number of Pauli strings."""

    @staticmethod
    def of(words: Sequence[PauliString]) -> PauliTable:
        """Pack Pauli strings. The table ends with the highest wire on which any of them acts."""
        digits: dict[tuple[int, str], bytearray] = defaultdict(lambda: bytearray(b"0" * len(words)))
        one = ord("1")
        for place, word in enumerate(reversed(words)):
            for pair in word:
                digits[pair][place] = one
        xs = [0] * (max(digits, default=(-1, ""))[0] + 1)
        zs = xs.copy()
        for (wire, letter), own in digits.items():
            plane = int(own, 2)
            xs[wire] |= plane if letter != "Z" else 0
            zs[wire] |= plane if letter != "X" else 0
        return PauliTable(tuple(xs), tuple(zs), len(words))

    def count_letters(self) -> int:
        """Return the total weight of the strings, which is their number of letters other than I."""
        return sum((x | z).bit_count() for x, z in zip(self.xs, self.zs, strict=True))

    def words(self) -> list[PauliString]:
        if self.n_words > _FEW_STRINGS:
            return strings_from_bits(self._unpacked(self.xs), self._unpacked(self.zs))
        words: list[list[tuple[int, str]]] = [[] for _ in range(self.n_words)]
        for wire, (x, z) in enumerate(zip(self.xs, self.zs, strict=True)):
            left = x | z
            while left:
                left ^= (bit := 1 << (index := left.bit_length() - 1))
                words[index].append((wire, ("Y" if z & bit else "X") if x & bit else "Z"))
        return [*map(tuple, words)]

    def masks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each string's masks x and z, in int64, for up to 63 wires. Wire w is bit w."""
        if not self.xs:
            return np.zeros(self.n_words, np.int64), np.zeros(self.n_words, np.int64)
        bits = 1 << np.arange(len(self.xs))
        return self._unpacked(self.xs) @ bits, self._unpacked(self.zs) @ bits

    def _unpacked(self, planes: Sequence[int]) -> np.ndarray:
        """Return bit planes as an array of 0s and 1s, of shape (strings, wires)."""
        size = -(-self.n_words // 8)
        packed = np.frombuffer(b"".join([plane.to_bytes(size, "little") for plane in planes]), "u1")
        return np.unpackbits(packed.reshape(-1, size), 1, self.n_words, "little").T
