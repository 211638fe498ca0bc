"""Lays a scheduled program out as the kernel's tables.

CNOT, X and SWAP never reach the kernel. Within a tile, the row of a basis state is an XOR of one
column per wire that is 1, and those gates only change the columns. The copy back to the state puts
the rows in order again, and at no cost it also chooses which wire goes to which bit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from operator import xor
from typing import Any, NamedTuple, cast

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.paulis import masks_of, phase_of
from qtorch.devices.dense.schedule import DIAGONAL_WIRES, Pass, Sweep, schedule
from qtorch.devices.dense.segments import Swap, segments_of
from qtorch.devices.jit import buffers
from qtorch.devices.jit.records import pack
from qtorch.devices.simd import tables

CONTIGUOUS_BITS = 2
"""A tile spans the state's lowest row bits, so that it is copied in runs of whole cache lines."""

RESIDENT_SLOTS = 4096
"""Up to this many slots, the matrices of shared weights are built once for the whole batch."""


class Layout(NamedTuple):
    """The choices that a plan depends on."""

    lanes: int
    wires_in_lanes: bool
    """Whether the lanes hold wires of one sample, and not a sample each."""
    tile_bits: int
    jets: int
    itemsize: int


@cache
def _lane_tables(lanes: int) -> dict[str, np.ndarray]:
    lane = np.arange(lanes)
    return {
        "lane_signs": (-1.0) ** np.bitwise_count(lane & lane[:, None]),
        "first_lanes": (lane < np.arange(lanes + 1)[:, None]).astype(np.float64),
    }


class Plan:
    """A program as tables. `address` is that of its Setup, and lasts as long as the plan does."""

    def __init__(self, program: ir.Program, layout: Layout) -> None:
        builder = _Builder(program, layout)
        self.layout = layout
        self.state_rows = 1 << builder.row_bits
        self.tile_rows = 1 << builder.tile_bits
        # An odd stride keeps the same row of two planes out of the same cache set.
        self.tile_stride = self.tile_rows + 5
        self.slots, self.turn_slots = builder.slots, builder.turn_slots
        self.spare_rows = max(builder.dense_rows, tables.CHUNK)
        self.matrix_rows = builder.matrix_rows
        self.table_rows = builder.table_rows
        self.n_sums = max(
            (r.size for r in program.readouts if type(r) is ir.Expectations), default=0
        )
        self.cost = builder.cost
        """About how many rows one group's forward sweeps visit."""
        self.overhead = 16 * (len(builder.turns) + len(builder.terms)) + 64 * self.state_rows
        """In the same unit, a generous figure for its angles and for moving its amplitudes."""

        stages = builder.forward + builder.evolve + builder.undo
        self._ends = list(accumulate(map(len, (builder.forward, builder.evolve, builder.undo))))
        self.handovers = {
            position: (*builder.handovers[stage.item], position >= self._ends[1])
            for position, stage in enumerate(stages)
            if stage.kind == tables.HAND_OVER
        }
        """For each such stage: the swap, the wires' strides, and whether there is a costate."""

        self._arrays = {
            "stages": pack(tables.Stage, stages),
            "passes": pack(tables.Pass, builder.passes),
            "steps": pack(tables.Step, builder.steps),
            "factors": pack(tables.Factor, builder.factors),
            "turns": pack(tables.Turn, builder.turns),
            "terms": pack(tables.AngleTerm, builder.terms),
            "readouts": pack(tables.Readout, builder.readouts),
            "groups": pack(tables.Group, builder.groups),
            "words": pack(tables.Word, builder.words),
            "walks": np.array(builder.walks, np.int64),
            "matrices": np.concatenate([[], *builder.matrices]).astype(f"c{2 * layout.itemsize}"),
            **_lane_tables(layout.lanes),
        }
        setup = tables.Setup(
            **{name: array.ctypes.data for name, array in self._arrays.items()},
            jets=layout.jets,
            lanes=layout.lanes,
            wires_in_lanes=layout.wires_in_lanes,
            state_rows=self.state_rows,
            tile_rows=self.tile_rows,
            tile_stride=self.tile_stride,
            resident=builder.resident,
        )
        self._setup = pack(tables.Setup, [setup])
        self.address: int = self._setup.ctypes.data

    @cached_property
    def worker_offsets(self) -> list[int]:
        """Return where each of a Worker's buffers starts, and where the last one ends."""
        lanes, _, _, jets, itemsize = self.layout
        row_bytes, double_bytes = 2 * lanes * itemsize, 8 * lanes
        sizes = tables.Worker(
            tile=jets * self.tile_stride * row_bytes,
            cotile=jets * self.tile_stride * row_bytes,
            coefficients=jets * self.slots * row_bytes,
            spare=self.spare_rows * row_bytes,
            matrix=self.matrix_rows * row_bytes,
            spectrum=tables.CHUNK * lanes * itemsize,
            overlaps=jets * self.slots * double_bytes,
            sums=jets * self.n_sums * double_bytes,
            circle=2 * self.turn_slots * double_bytes,
            angle=jets * double_bytes,
            quaternion=jets * max(4, 2 * self.table_rows) * double_bytes,
            lane_rows=8 * lanes,
        )
        return list(
            accumulate(map(buffers.aligned, (8 * len(sizes), *sizes[: tables.WORKER_BUFFERS])))
        )

    def stages(self, backward: bool, kept: bool) -> tuple[int, int]:
        """Return a call's range of Stages. Without the final state, backward computes it first."""
        return (self._ends[1 if kept else 0], self._ends[2]) if backward else (0, self._ends[0])


_AXES: dict[Any, int] = {"X": 0, "Y": 1, "Z": 2}


def _slots_of(sweep: Sweep) -> int:
    if (kind := type(sweep[0])) is ir.Phase:
        return 1 << len({wire for phase in sweep for wire in phase.wires})
    return tables.BLOCK_SLOTS * len(sweep) if kind is ir.Block else 0


class _Builder:
    def __init__(self, program: ir.Program, layout: Layout) -> None:
        self.program, self.layout = program, layout
        lane_bits = layout.lanes.bit_length() - 1 if layout.wires_in_lanes else 0
        self.row_bits = max(program.n_wires - lane_bits, tables.CHUNK_BITS)
        self.tile_bits = min(max(layout.tile_bits, program.widest, DIAGONAL_WIRES), self.row_bits)

        self.passes: list[tables.Pass] = []
        # These four have plain tuples for records, which are several times as quick to make.
        self.steps: list[tuple[int, ...]] = []
        self.factors: list[tuple[int, ...]] = []
        self.turns: list[tuple[Any, ...]] = []
        self.terms: list[tuple[Any, ...]] = []
        self.readouts: list[tables.Readout] = []
        self.groups: list[tables.Group] = []
        self.words: list[tables.Word] = []
        self.walks: list[int] = []
        self.matrices: list[np.ndarray] = []
        self._known_walks: dict[tuple[int, ...], int] = {}
        self._matrix_entries = self._next_slot = self.slots = self.dense_rows = self.cost = 0
        self._turn_base = self.turn_slots = self.table_rows = 0
        self.matrix_rows = 2 * 4 * 4

        segments = schedule(program, self.tile_bits, CONTIGUOUS_BITS, 2 if layout.jets == 1 else 1)
        passes = [pass_ for own in segments for pass_ in own]
        slots = accumulate(_slots_of(sweep) for pass_ in passes for sweep in pass_.sweeps)
        self.resident = all(count * layout.jets <= RESIDENT_SLOTS for count in slots)
        self._uses: dict[int, list[int]] = defaultdict(list)
        """For each wire, the passes that have yet to use it, the next one last."""
        for index in reversed(range(len(passes))):
            for wire in passes[index].wires:
                self._uses[wire].append(index)

        real_wires = list(reversed(range(program.n_wires)))
        real_wires.sort(key=self._next_use)
        in_rows = program.n_wires - lane_bits
        self.lane_wires = real_wires[in_rows:]
        self.row_wires = real_wires[:in_rows] + list(
            range(program.n_wires, self.row_bits + lane_bits)
        )
        """The wire on each bit of a row's index, lowest first. Padding wires never wake."""
        self.awake = set() if program.start is None else set(real_wires)
        self.columns: dict[int, int] = {}
        self.origin = 0

        self.evolve = [tables.Stage(tables.START_AT_ZERO)]
        backwards: list[tables.Stage] = []
        if program.start is not None:
            n_arrays = len(program.input_sizes + program.output_sizes)
            n_arrays += 2 * len(program.matrix_sizes)
            self.evolve = [
                tables.Stage(tables.CLEAR_STATE, self._walk(self._row_masks(self.awake))),
                tables.Stage(tables.LOAD_START, self._add_amplitudes(program.start)),
            ]
            backwards = [tables.Stage(tables.READ_START_GRADIENT, self._add_amplitudes(n_arrays))]
        self.forward = list(self.evolve)
        """`evolve` with the readouts."""
        self.handovers: list[tuple[Swap, list[int]]] = []
        for (_, readouts, swap), own in zip(segments_of(program), segments, strict=True):
            gates = self._add_passes(own)
            reads, seeds = self._add_readouts(readouts, is_last=swap is None)
            swaps = [] if swap is None else [self._add_handover(swap)]
            self.evolve += gates + swaps
            self.forward += gates + reads + swaps
            backwards += [tables.Stage(tables.UNDO, index) for _, index in gates[: len(own)]]
            backwards += seeds[::-1] + swaps
        self.undo = backwards[::-1]

    def _add_passes(self, passes: Sequence[Pass]) -> list[tables.Stage]:
        """Return a stage for each pass, and then those that wake the other wires."""
        stages = []
        for pass_ in passes:
            stages.append(tables.Stage(tables.APPLY, len(self.passes)))
            self._add_pass(*pass_, following=len(self.passes) + 1)
        for bit, wire in enumerate(self.row_wires):
            if wire not in self.awake:
                rows = self._walk(self._row_masks(self.awake), 1 << bit)
                stages.append(tables.Stage(tables.CLEAR_STATE, rows))
                self.awake.add(wire)
        self.awake.update(self.lane_wires)
        return stages

    def _add_handover(self, swap: Swap) -> tables.Stage:
        """A row holds its lanes' real parts, and then their imaginary parts."""
        strides = {wire: 1 << bit for bit, wire in enumerate(self.lane_wires)}
        strides |= {wire: 2 * self.layout.lanes << bit for bit, wire in enumerate(self.row_wires)}
        self.handovers.append((swap, [strides[wire] for wire in range(self.program.n_wires)]))
        return tables.Stage(tables.HAND_OVER, len(self.handovers) - 1)

    def _next_use(self, wire: int) -> float:
        uses = self._uses[wire]
        return uses[-1] if uses else float("inf")

    def _walk(self, masks: Iterable[int], origin: int = 0) -> int:
        """Return a walk in which bit i of the position adds masks[i] to the row."""
        key = (origin, *masks)
        if (place := self._known_walks.get(key)) is None:
            place = self._known_walks[key] = len(self.walks)
            self.walks += 1 << len(key) - 1, origin, *accumulate(key[1:], xor), 0
        return place

    def _row_masks(self, wires: Iterable[int]) -> list[int]:
        chosen = set(wires)
        return [1 << bit for bit, wire in enumerate(self.row_wires) if wire in chosen]

    def _sweep_walk(self, involved: Container[int], controls: ir.Controls = ()) -> int:
        """Return a walk over the tile's waking wires but those `involved`, where controls hold."""
        origin, awake = self.origin, self.awake
        for wire, bit in controls:
            if bit:
                origin ^= self.columns[wire]
        masks = [c for wire, c in self.columns.items() if wire in awake and wire not in involved]
        masks.sort()
        return self._walk(masks, origin)

    def _copy_walks(self, bits: Sequence[int]) -> tuple[int, int]:
        """Return walks that pair the state's rows with the tile's."""
        bits = [bit for bit in bits if self.row_wires[bit] in self.awake]
        columns = [self.columns[self.row_wires[bit]] for bit in bits]
        return self._walk([1 << bit for bit in bits]), self._walk(columns, self.origin)

    def _add_pass(self, wires: frozenset[int], sweeps: Sequence[Sweep], following: int) -> None:
        def need(bit: int) -> tuple[bool, bool]:
            wire = self.row_wires[bit]
            return wire not in wires, wire not in self.awake

        bits = sorted(sorted(range(self.row_bits), key=need)[: self.tile_bits])
        self.columns = {self.row_wires[bit]: 1 << index for index, bit in enumerate(bits)}
        self.origin = 0
        tiles = self._walk(self._row_masks(self.awake.difference(self.columns)))
        before = self._copy_walks(bits)
        firsts = [len(table) for table in (self.steps, self.factors, self.turns)]
        if not self.resident:
            self._next_slot, self._turn_base = 0, len(self.turns)
        columns, awake = self.columns, self.awake
        for sweep in sweeps:
            if type(first := sweep[0]) is not ir.Flip:
                self._add_sweep(sweep)
            elif first.control is None:
                awake.add(first.target)
                self.origin ^= columns[first.target]
            else:
                awake.update(first.wires)
                columns[first.control] ^= columns[first.target]
        self.slots = max(self.slots, self._next_slot)
        self.turn_slots = max(self.turn_slots, len(self.turns) - self._turn_base)
        for wire in wires:
            self._uses[wire].pop()
        self._refill_lanes(following)
        for bit, wire in zip(bits, sorted(self.columns, key=self._next_use), strict=True):
            self.row_wires[bit] = wire
        after = self._copy_walks(bits)
        lasts = [len(table) for table in (self.steps, self.factors, self.turns)]
        spans = [end for span in zip(firsts, lasts, strict=True) for end in span]
        self.passes.append(tables.Pass(tiles, *before, *after, *spans))

    def _refill_lanes(self, following: int) -> None:
        """Take out of the lanes the wires that the next pass needs, and those that are asleep.

        A sleeping wire leaves half of the lanes idle, whereas in the rows it halves the work.
        """
        if not any(self._uses.values()):
            return
        idle = [wire for wire in self.columns if self._next_use(wire) > following]
        idle.sort(key=lambda wire: (wire in self.awake, self._next_use(wire)))
        for bit, wire in sorted(enumerate(self.lane_wires), key=lambda x: self._next_use(x[1])):
            needed = self._next_use(wire) == following
            if needed or (wire not in self.awake and idle and idle[-1] in self.awake):
                other = idle.pop()
                walk = self._sweep_walk([other])
                self.columns[wire] = self.columns.pop(other)
                self.steps.append(tables.Step(tables.EXCHANGE, walk, self.columns[wire], slot=bit))
                self.lane_wires[bit] = other

    def _add_factor(self, turns: Iterable[tuple[Any, ir.Angle]], phases: int = 0) -> int:
        """Add a matrix's turns about X, Y and Z, or a table's about masks. Return its slot."""
        all_turns, all_terms, slot = self.turns, self.terms, self._next_slot
        first_turn, sources = len(all_turns), 0
        for axis, (offset, terms) in turns:
            own, first_term = 0, len(all_terms)
            for term in terms:
                own |= tables.source_bit(term[0])
            all_terms += terms
            place = len(all_turns) - self._turn_base
            all_turns.append(
                (_AXES.get(axis, axis), offset, first_term, len(all_terms), place, own)
            )
            sources |= own
        self.factors.append((phases, slot, first_turn, len(all_turns), sources))
        self._next_slot += phases or tables.BLOCK_SLOTS
        return slot

    def _add_sweep(self, sweep: Sweep) -> None:
        first, columns, awake, extra_bits = sweep[0], self.columns, self.awake, 0
        if type(first) is ir.Block:
            last = cast(ir.Block, sweep[-1])
            wires: Sequence[int] = first.wires if first.controls else (first.target, last.target)
            awake.update(wires)
            kind, slot, turns = tables.ONE, self._add_factor(first.turns), first.turns
            if len(sweep) > 1:
                self._add_factor(last.turns)
                kind, turns = tables.TWO, turns + last.turns
            if len(axes := dict(turns)) == 1:
                kind += ("X" in axes) + 2 * ("Y" in axes)
            walk = self._sweep_walk(wires, first.controls)
            partners = columns[first.target], columns[last.target]
            self.steps.append((kind, walk, *partners, slot, 0, -1, 0))
        elif type(first) is ir.Phase:
            bits: dict[int, int] = {}
            masked = []
            for phase in cast(Sequence[ir.Phase], sweep):
                mask = 0
                for wire in phase.wires:
                    mask |= bits.setdefault(wire, 1 << len(bits))
                masked.append((mask, phase.angle))
            awake.update(bits)
            self.table_rows = max(self.table_rows, 1 << len(bits))
            slot, walk = self._add_factor(masked, 1 << len(bits)), self._sweep_walk(bits)
            members = self._walk(map(columns.__getitem__, bits))
            self.steps.append((tables.DIAGONAL, walk, 0, 0, slot, members, -1, 0))
        else:
            assert isinstance(first, ir.Dense | ir.InputMatrix)
            awake.update(first.wires)
            self._add_matrix(first)
            extra_bits = max(len(first.targets) - 2, 0)
        self.cost += 1 << len(awake.difference(self.lane_wires)) + extra_bits

    def _add_matrix(self, gate: ir.Dense | ir.InputMatrix) -> None:
        program, offsets = self.program, [0]
        for wire in reversed(gate.targets):
            offsets += [offset ^ self.columns[wire] for offset in offsets]
        walk, size = self._sweep_walk(gate.wires, gate.controls), len(offsets)
        step = tables.Step(tables.DENSE, walk, members=len(self.walks))
        self.walks += [size, *offsets]
        self.dense_rows = max(self.dense_rows, size)
        if isinstance(gate, ir.InputMatrix):
            inverses = len(program.input_sizes + program.output_sizes)
            inverses += 2 * list(program.matrix_sizes).index(gate.source)
            step = step._replace(slot=gate.place * size**2, source=gate.source, inverses=inverses)
            if not self.layout.wires_in_lanes:
                self.matrix_rows = max(self.matrix_rows, size**2)
        else:
            step, matrix = step._replace(slot=self._matrix_entries), gate.matrix
            # The true inverse keeps the gradient exact for a matrix that is unitary to few digits.
            self.matrices += [m.ravel() for m in (matrix, np.linalg.inv(matrix), matrix.conj().T)]
            self._matrix_entries += 3 * matrix.size
        self.steps.append(step)

    def _add_readouts(
        self, places: range, is_last: bool
    ) -> tuple[list[tables.Stage], list[tables.Stage]]:
        """Return the stages that read them, and those that seed the costate."""
        reads, seeds = [], []
        for place in places:
            readout, array = self.program.readouts[place], len(self.program.input_sizes) + place
            is_first = is_last and place == places[0]
            if isinstance(readout, ir.Expectations):
                index = self._add_words(readout, array)
                read = tables.READ_WORDS
                seed = tables.SEED_FIRST_WORDS if is_first else tables.SEED_WORDS
            else:
                if is_first:
                    everything = self._walk(self._row_masks(self.row_wires))
                    seeds.append(tables.Stage(tables.CLEAR_COSTATE, everything))
                if isinstance(readout, ir.Probabilities):
                    index = self._add_entries(array, readout.wires, 1)
                    read, seed = tables.READ_PROBABILITIES, tables.SEED_PROBABILITIES
                else:
                    index = self._add_amplitudes(array)
                    read, seed = tables.READ_AMPLITUDES, tables.SEED_AMPLITUDES
            reads.append(tables.Stage(read, index))
            seeds.append(tables.Stage(seed, index))
            self.cost += 1 << self.row_bits
        return reads, seeds

    def _add_amplitudes(self, array: int) -> int:
        return self._add_entries(array, range(self.program.n_wires), 2)

    def _add_entries(self, array: int, wires: Sequence[int], numbers_per_entry: int) -> int:
        """Add a Readout for an array that is indexed by the values of `wires`."""
        strides = {wire: numbers_per_entry << bit for bit, wire in enumerate(reversed(wires))}
        in_rows = [wire for wire in strides if wire not in self.lane_wires]
        rows = self._walk(1 << self.row_wires.index(wire) for wire in in_rows)
        entries = self._walk(strides[wire] for wire in in_rows)
        traced = self._walk(self._row_masks(set(range(self.program.n_wires)) - set(wires)))
        self.readouts.append(tables.Readout(array, 0, 0, rows, entries, traced, len(self.walks)))
        self.walks += [
            sum(strides.get(wire, 0) for bit, wire in enumerate(self.lane_wires) if lane >> bit & 1)
            for lane in range(self.layout.lanes)
        ]
        return len(self.readouts) - 1

    def _add_words(self, readout: ir.Expectations, array: int) -> int:
        lane_bits = len(self.lane_wires)
        masks = {wire: 1 << bit for bit, wire in enumerate(self.lane_wires + self.row_wires)}
        groups: dict[tuple[int, int, int], list[tables.Word]] = defaultdict(list)
        for output, terms in enumerate(readout.sums):
            for weight, word in terms:
                flips, signs = masks_of(word, masks)
                phase = phase_of(flips, signs)  # which is real or imaginary
                key = *divmod(flips, 1 << lane_bits), 1 if phase.imag else 0
                signed = weight * (phase.real + phase.imag)
                groups[key].append(tables.Word(*divmod(signs, 1 << lane_bits), output, signed))
        first_group = len(self.groups)
        for key, words in sorted(groups.items()):
            self.groups.append(tables.Group(*key, len(self.words), len(self.words) + len(words)))
            self.words += words
            self.cost += (tables.CHUNK + len(words)) << self.row_bits - tables.CHUNK_BITS
        self.readouts.append(tables.Readout(array, first_group, len(self.groups)))
        return len(self.readouts) - 1
