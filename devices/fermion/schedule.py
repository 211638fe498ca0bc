"""Cache blocking for a matrix of spin strings: groups transitions into passes.

A pass has some active wires of each spin, and its transitions flip only those. So the occupations
of the other wires label independent tiles of the state. A tile is small enough for the cache, and
tiles with equal numbers of particles have one structure, so a SIMD vector holds several.

Gates keep their order, except that one may move ahead of others with which it commutes. The terms
of an observable have no order, so their passes are a greedy set cover.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.fermion.sector import Sector
from qtorch.devices.fermion.transitions import MOST_WIRES, Transitions

_LOOKAHEAD = 256
"""How many gates in a row a pass may leave behind, before it stops looking for more."""

_SMALL_TILE = 1024
"""A smaller tile gets further active wires, since each transition has a fixed cost per tile."""


class ScheduledPass(NamedTuple):
    active: int
    """The mask of the active wires."""
    members: np.ndarray
    """The indices of the pass's transitions, in order."""


class _TileSizes:
    """The largest tile of each set of active wires, in determinants."""

    def __init__(self, sector: Sector, most: int) -> None:
        self._alpha, self._beta, self.most = sector.alpha.wires, sector.beta.wires, most
        self._alphas, self._betas = (
            [spin.most_strings_on(width) for width in range(spin.wires.bit_count() + 1)]
            for spin in sector
        )
        self.everything = self._alpha | self._beta

    def of(self, active: int) -> int:
        alpha, beta = (active & self._alpha).bit_count(), (active & self._beta).bit_count()
        return self._alphas[alpha] * self._betas[beta]

    def padded(self, active: int, tested: int) -> int:
        """Enlarge a small tile, first by wires that are tested, and then by the lowest wires."""
        most = self.most if self.of(self.everything) <= self.most else min(self.most, _SMALL_TILE)
        for wanted in (tested, self.everything):
            spins = (set_bits(wanted & own & ~active)[::-1] for own in (self._beta, self._alpha))
            for wire in [each for pair in zip_longest(*spins) for each in pair if each is not None]:
                if self.of(active | 1 << wire) <= most:
                    active |= 1 << wire
        return active


def schedule_gates(gates: Transitions, sector: Sector, tile: int) -> Iterator[ScheduledPass]:
    """Yield passes with tiles of up to `tile` determinants, unless one gate needs more."""
    sizes, flipped = _TileSizes(sector, tile), gates.flipped.tolist()
    involved = (gates.flipped | gates.tested | gates.signing).tolist()
    waiting = [*range(len(flipped) - 1, -1, -1)]
    while waiting:
        members, skipped, in_a_row = list[int](), list[int](), 0
        active = skipped_flips = skipped_wires = 0
        while waiting and in_a_row < _LOOKAHEAD:
            own = flipped[gate := waiting.pop()]
            fits = not own & ~active or not active or sizes.of(active | own) <= tile
            if fits and not (own & skipped_wires or involved[gate] & skipped_flips):
                members.append(gate)
                active, in_a_row = active | own, 0
            else:
                skipped.append(gate)
                skipped_flips, skipped_wires = skipped_flips | own, skipped_wires | involved[gate]
                in_a_row += 1
        waiting += reversed(skipped)
        tested = int(np.bitwise_or.reduce(gates.tested[members]))
        yield ScheduledPass(sizes.padded(active, tested), np.array(members))


def schedule_terms(terms: Transitions, sector: Sector, tile: int) -> Iterator[ScheduledPass]:
    """Yield passes that cover an observable's terms, each with many of those that are left."""
    sizes, wires = _TileSizes(sector, tile), np.arange(MOST_WIRES)
    masks, numbers = np.unique(terms.flipped, return_inverse=True)
    passes, holds = np.full(len(masks), -1), (masks[:, None] >> wires & 1).astype(np.float32)
    actives: list[int] = []
    while len(left := np.flatnonzero(passes < 0)):
        # Drop the wire that the fewest remaining terms need, until the tile fits.
        kept, active = int(masks[left[-1]]), int(np.bitwise_or.reduce(masks[left]))
        while sizes.of(active) > max(tile, sizes.of(kept)):
            uses = holds[left].sum(0).tolist()
            active ^= 1 << min(set_bits(active & ~kept), key=uses.__getitem__)
            left = left[masks[left] & ~active == 0]
        passes[left] = len(actives)
        actives.append(active)
    order = np.argsort(passes[numbers], stable=True)
    parts = np.split(order, np.bincount(passes[numbers]).cumsum())
    for active, members in zip(actives, parts, strict=False):
        tested = int(np.bitwise_or.reduce(terms.tested[members]))
        yield ScheduledPass(sizes.padded(active, tested), members)
