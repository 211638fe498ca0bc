"""The sector of a circuit: its conserved numbers of particles, and the layout of their state.

The wires fall into two sets, called spins, each with a fixed number of particles. A string is one
spin's occupations, as a mask in which wire w is bit w. The state is the matrix of configuration
interaction, C[alpha string, beta string], with each spin's strings in ascending order (Knowles and
Handy, Chem. Phys. Lett. 111, 315, 1984). If only the total is conserved, beta has no wires.

A string's index is its rank in the combinatorial number system: the sum of binomial(p, k) over its
particles, where the k-th lowest is on the spin's p-th wire, with k from 1 and p from 0. Tables hold
that sum for each byte of a mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.algebra.paulis import mask_of
from qtorch.devices.caches import cached
from qtorch.devices.fermion.transitions import Transitions, count_bits

_CACHED_STRINGS = 256


def strings_on(wires: int, particles: int) -> np.ndarray:
    """Return the masks of all ways to put particles on the wires of a mask, in ascending order."""
    is_few = math.comb(wires.bit_count(), particles) <= _CACHED_STRINGS
    return (_strings_on if is_few else _strings_on.__wrapped__)(wires, particles)


@lru_cache(maxsize=4096)
def _strings_on(wires: int, particles: int) -> np.ndarray:
    empty, left = np.zeros(0, np.int64), wires.bit_count()
    by_count = {0: np.zeros(1, np.int64)}
    for wire in reversed(set_bits(wires)):
        left -= 1
        by_count = {
            k: np.concatenate([by_count.get(k, empty), by_count.get(k - 1, empty) | 1 << wire])
            for k in range(max(particles - left, 0), particles + 1)
        }
    return by_count[particles]


@cache
def _binomials() -> np.ndarray:
    """Return binomial(n, k) at [n, k] in float64. A negative k, as an index, gives 0 too."""
    return scipy.special.comb(np.arange(64)[:, None], np.arange(128))


class Spin(NamedTuple):
    """The wires of one spin, as a mask, and the number of particles on them."""

    wires: int
    particles: int

    @property
    def size(self) -> int:
        """The number of strings."""
        return math.comb(self.wires.bit_count(), self.particles)

    def counts_on(self, width: int) -> range:
        """Return the numbers of particles that `width` of the wires can hold."""
        others = self.wires.bit_count() - width
        return range(max(self.particles - others, 0), min(self.particles, width) + 1)

    def most_strings_on(self, width: int) -> int:
        """Return the largest number of strings that `width` wires have with any one count."""
        return max(math.comb(width, count) for count in self.counts_on(width))

    def count_moves(self, transitions: Transitions) -> np.ndarray:
        """Return on how many strings each transition acts. For wide ones, it is an upper bound."""
        free = count_bits(self.wires & ~transitions.tested)
        moves = _binomials()[free, self.particles - count_bits(transitions.pattern & self.wires)]
        flipped = transitions.flipped & self.wires
        is_wide = (transitions.flipped & ~transitions.tested != 0) & (count_bits(flipped) % 2 == 0)
        return moves * (transitions.conserve(self.wires) | is_wide)


@cached(8 << 20, 64)
def rank_tables(spin: Spin, n_bytes: int, stride: int) -> np.ndarray:
    """Return `stride` times each byte's share of a rank: (particles below it, n_bytes, 256)."""
    tables = np.zeros((spin.particles + 1, n_bytes, 256), np.int64)
    below, values = np.arange(spin.particles + 1)[:, None], np.arange(256)
    for position, wire in enumerate(reversed(set_bits(spin.wires))):
        byte, bit = divmod(wire, 8)
        binomials = np.array([math.comb(position, k) for k in range(spin.particles + 10)])
        numbers = below + count_bits(values & (2 << bit) - 1)
        tables[:, byte] += (values >> bit & 1) * binomials[numbers]
    return tables * stride


class Sector(NamedTuple):
    alpha: Spin
    beta: Spin

    @property
    def size(self) -> int:
        """The number of determinants."""
        return self.alpha.size * self.beta.size

    def determinants(self) -> np.ndarray:
        """Return the determinants, (size,), in the state's order."""
        return (strings_on(*self.alpha)[:, None] | strings_on(*self.beta)).ravel()

    def index_of(self, determinant: int) -> int:
        alpha, beta = (
            sum(math.comb((spin.wires & (1 << wire) - 1).bit_count(), k) for k, wire in numbered)
            for spin in self
            for numbered in [enumerate(reversed(set_bits(determinant & spin.wires)), 1)]
        )
        return alpha * self.beta.size + beta

    def count_pairs(self, transitions: Transitions) -> np.ndarray:
        """Return how many pairs of the sector's determinants each transition joins."""
        return self.alpha.count_moves(transitions) * self.beta.count_moves(transitions)

    def describe(self) -> str:
        spins = [spin for spin in self if spin.wires]
        particles = " + ".join(str(spin.particles) for spin in spins)
        wires = " + ".join(str(spin.wires.bit_count()) for spin in spins)
        return f"{particles} particle{'s' * (particles != '1')} on {wires} wires"


def _candidate_spins(n_wires: int, hops: Sequence[int]) -> Iterator[int]:
    """Yield sets of wires that may be a spin. Each of `hops` has two wires that are of one spin."""
    yield (1 << n_wires // 2) - 1
    yield mask_of(range(0, n_wires, 2))
    components = [1 << wire for wire in range(n_wires)]
    for hop in hops:
        joined = sum(each for each in components if each & hop)
        components = [each for each in components if not each & hop] + [joined]
    halves = [0, 0]
    for component in sorted(components, key=int.bit_count, reverse=True):
        yield component
        halves[halves[1].bit_count() < halves[0].bit_count()] |= component
    yield halves[0]


def find_sector(n_wires: int, determinant: int, gates: Transitions) -> Sector:
    """Return the smallest sector found that holds a determinant, and that no gate leaves."""
    everything, moving = (1 << n_wires) - 1, gates.take(gates.flipped != 0)

    def split(wires: int) -> Sector:
        alpha = wires if wires & 1 else everything ^ wires
        spins = (Spin(own, (own & determinant).bit_count()) for own in (alpha, everything ^ alpha))
        return Sector(*spins)

    hops = np.unique(moving.flipped[count_bits(moving.flipped) == 2]).tolist()
    candidates = dict.fromkeys([*_candidate_spins(n_wires, hops), everything])
    valid = [split(wires) for wires in candidates if moving.conserve(wires).all()]
    return min(valid, key=lambda sector: sector.size)
