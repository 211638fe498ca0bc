"""The Program, the unit of the intermediate representation that a simulator runs.

A Program applies its operations (operations.py) in order to a start state, and evaluates its
readouts, the requested outputs (readouts.py), on the result or at a Snapshot. It holds no tensors.

A simulator is called with one real tensor (rows or 1, jets, input_sizes[i]) for each input, and
returns (rows, jets, output_sizes[j]) for each readout. A row is one sample of the batch. `jets`
counts the 2**k components of a hyper-dual number, which carries k nested derivatives, and is 1 for
plain values (see devices/simulator.py). The last axis is a flattened array, in which complex
numbers are (real, imaginary) pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise, starmap
from operator import attrgetter
from typing import Any, TypeVar

from qtorch.devices.ir.operations import (
    Angle,
    Conditional,
    InputMatrix,
    MeasureOrReset,
    Operation,
    Pure,
    ReadoutError,
    Snapshot,
    StatePreparation,
)
from qtorch.devices.ir.readouts import Readout

T = TypeVar("T")

_ITSELF = object()


@dataclass(frozen=True, eq=False)
class Program:
    """An immutable function from input arrays to one output array per readout."""

    n_wires: int
    """The number of qubits."""
    input_sizes: tuple[int, ...]
    """How many real numbers one row of each input holds."""
    operations: tuple[Operation, ...]
    readouts: tuple[Readout, ...]
    start: int | None = None
    """The index of the input that holds the start state, in place of StatePreparations.

    Its size is 2 * 2**n_wires, with real and imaginary parts interleaved. If None, the program
    starts in |0...0>.
    """
    n_bits: int = 0
    """The number of classical wires, which are numbered from `n_wires` and initially hold 0."""
    outcome_wires: int = 0
    """How many of the last qubits were added to hold the outcomes of deferred measurements."""
    shifts: tuple[tuple[int, ...], ...] | None = None
    """If set, the parameter-shift rule differentiates the program.

    The inputs are then stacks of matrices, arrays of gate angles, the amplitudes of any
    StatePreparations, and a seed, in that order. The seed is three integers, stored as floats, from
    which the shots of all rows are sampled. Without shots it is there too, and is ignored.

    `shifts` has a tuple for each input of the first two kinds, which is () for matrices. For each
    angle it counts the distinct positive eigenvalue gaps of the gate's generator: 1 for the
    two-term shift rule, 2 for the four-term rule, or 0 if the gate has no rule.
    """
    shots: int | None = None
    """If set, the outputs are estimates from so many shots."""
    is_random: bool = False
    """Whether noise is sampled as quantum trajectories. The last input is then their seed.

    Without shots, each row has a seed of its own. With shots, all rows share the shots' seed.
    """

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, which is kept under `key` for as long as the program lasts."""
        if key not in self._derived:
            # _ITSELF avoids a reference cycle, which only the garbage collector could free.
            made = make()
            self._derived.setdefault(key, _ITSELF if made is self else made)
        return self if (found := self._derived[key]) is _ITSELF else found  # type: ignore[return-value]

    def has_derived(self, key: Hashable) -> bool:
        return key in self._derived

    @cached_property
    def output_sizes(self) -> tuple[int, ...]:
        return tuple(readout.size for readout in self.readouts)

    @cached_property
    def readout_kinds(self) -> frozenset[type]:
        return frozenset(map(type, self.readouts))

    @cached_property
    def kinds(self) -> frozenset[type]:
        """The classes of the operations, including those under conditions.

        Having classical wires counts as MeasureOrReset, and a measurement with readout error as
        ReadoutError.
        """
        kinds: set[type] = set(map(type, self.operations))
        every = self.operations
        if Conditional in kinds:
            conditionals = [each for each in every if isinstance(each, Conditional)]
            every += tuple([inner for each in conditionals for inner in each.operations])
            kinds.update(map(type, every))
        if self.n_bits:
            kinds.add(MeasureOrReset)
            if any(isinstance(each, MeasureOrReset) and each.angles for each in every):
                kinds.add(ReadoutError)
        return frozenset(kinds)

    @cached_property
    def readout_errors(self) -> dict[int, tuple[Angle, ...]]:
        """For each wire with a ReadoutError, the probabilities of reading 0 as 1, and 1 as 0."""
        return {
            each.wire: each.angles for each in self.operations if isinstance(each, ReadoutError)
        }

    @property
    def is_dynamic(self) -> bool:
        """Whether the program has mid-circuit measurements, resets or classical wires."""
        return MeasureOrReset in self.kinds

    @property
    def is_pure(self) -> bool:
        """Whether the program ends in one statevector, rather than in a mixture."""
        return all(issubclass(kind, Pure) for kind in self.kinds)

    @cached_property
    def preparations(self) -> tuple[StatePreparation, ...]:
        operations = self.operations if StatePreparation in self.kinds else ()
        return tuple(each for each in operations if isinstance(each, StatePreparation))

    @cached_property
    def moments(self) -> tuple[tuple[int, ...], ...]:
        """For each moment in time at which the state is read, the indices of its readouts.

        Those moments are the Snapshots and then the end. They have nothing to do with the readout
        Moments, which gives an observable's statistical moments.
        """
        operations = self.operations if Snapshot in self.kinds else ()
        early = [each.readouts for each in operations if isinstance(each, Snapshot)]
        return *early, tuple(sorted(set(range(len(self.readouts))).difference(*early)))

    @property
    def final_readouts(self) -> tuple[int, ...]:
        """The indices of the readouts that no Snapshot evaluates."""
        return self.moments[-1]

    def with_moments(self, readouts: Sequence[Sequence[Readout]]) -> Program:
        """Return the program with these readouts at each of its `moments`, numbered in turn."""
        ranges = starmap(range, pairwise(accumulate(map(len, readouts), initial=0)))
        operations = self.operations
        if Snapshot in self.kinds:
            operations = tuple(
                each._replace(readouts=(*next(ranges),)) if isinstance(each, Snapshot) else each
                for each in operations
            )
        return replace(self, operations=operations, readouts=tuple(chain(*readouts)))

    @cached_property
    def matrix_sizes(self) -> dict[int, int]:
        """For each input that an unconditional InputMatrix reads, the dimension of its matrices."""
        return {
            each.source: 1 << len(each.targets)
            for each in (self.operations if InputMatrix in self.kinds else ())
            if isinstance(each, InputMatrix)
        }

    @cached_property
    def widest(self) -> int:
        """The largest number of wires that one operation involves."""
        return max(map(len, map(attrgetter("wires"), self.operations)), default=0)
