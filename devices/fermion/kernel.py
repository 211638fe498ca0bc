"""The compiled loops of the fermion simulator: gates and observables on tiles of spin strings.

job.py has the records and says what each kind of job computes. For each pass and SIMD tile:

1. Gather the tile from the state, with one occupation of the inactive wires in each lane.
2. For each run of Couplings that share their outer moves, work out each lane's factor. Then take
   each outer move's two rows of the tile, which fit in the first-level cache, through the run.
3. Scatter the tile back.

A gate is a Givens rotation of the values (u, v) at each move's source and target, by the half angle
h and the move's sign f:  (u, v) -> (u cos h - v f sin h, v cos h + u f sin h). With K for its
generator, and e_S for a product of the nilpotent units of jets (jit/jets.py),

    exp(h K) = exp(h[0] K) prod_S (1 + h[S] e_S K).

A tile has the shape (jets, planes, outer strings, inner strings, lanes). A `@kernel` is compiled by
Numba, and a `@formula` emits instructions into its caller (jit/formula.py).
"""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir

from qtorch.devices.fermion.job import APPLY, LONGEST_RUN, OBSERVE, ROTATE, UNROTATE
from qtorch.devices.jit.atomics import fetch_and_increment
from qtorch.devices.jit.bits import bit_count
from qtorch.devices.jit.formula import Ptr, Ref, fields_of, formula, kernel, pointer_maker
from qtorch.devices.jit.jets import product_terms, subsets
from qtorch.devices.jit.numerics import clear
from qtorch.devices.jit.records import Integers, RealLanes, Reals
from qtorch.devices.jit.values import INDEX, LANE, Index, Lanes, Memory

_vectors, _reals, _integers = map(pointer_maker, (RealLanes, Reals, Integers))

_INDEX = (1 << 31) - 1
"""The bits of a source or of a target, in its half of a move."""

Rows = tuple[Memory, Memory]
"""The rows of a tile at an outer move's source and at its target."""

Moves = tuple[Memory, Index]
"""A list of inner moves, and its length."""


def _unpacked(moves: Moves) -> Iterator[tuple[Index, Index, Lanes]]:
    """Emit a loop over the moves, and yield the source, the target and the sign of one."""
    words, count = moves
    builder = words.builder
    halves = builder.bitcast(words.address, LANE.as_pointer())
    for move in count.times():
        source, target = (
            builder.load(builder.gep(halves, [(move * 2 + half).value]), typ=LANE)
            for half in (0, 1)
        )
        one = builder.and_(words[move].value, INDEX(-1 << 63))
        one = builder.bitcast(builder.or_(one, INDEX(0x3FF << 52)), ir.DoubleType())
        target = builder.and_(target, LANE(_INDEX))
        i, j = (Index(builder, builder.zext(half, INDEX)) for half in (source, target))
        yield i, j, Lanes.of(builder, one)


@formula
def _layout(vectors: Memory) -> tuple[Index, Index]:
    """Return the lanes and the bytes of a vector."""
    lanes, size = vectors.zero.width, vectors.zero.width * vectors.zero.itemsize
    return Index(vectors.builder, INDEX(lanes)), Index(vectors.builder, INDEX(size))


@formula
def _scalars(vectors: Memory) -> Memory:
    return Memory(vectors.builder, vectors.address, vectors.item.element, 1)


@formula
def _store(scalars: Memory, index: Index, value: Lanes) -> None:
    scalars[index] = value


@formula
def _load(scalars: Memory, index: Index, into: Memory, place: Index, factor: Lanes) -> None:
    """Add a scalar, times a factor, to an entry of `into`."""
    into[place] = into[place] + scalars[index] * factor


@formula
def _is_zero(vectors: Memory) -> Index:
    return vectors[0].is_zero()


@formula
def _copy_in(tile: Memory, row: Memory, offsets: Memory, count: Index, lanes: Index) -> None:
    for column in count.times():
        tile[column * lanes] = row[offsets[column]]


@formula
def _copy_out(tile: Memory, row: Memory, offsets: Memory, count: Index, lanes: Index) -> None:
    for column in count.times():
        row[offsets[column]] = tile[column * lanes]


@formula
def _add_out(tile: Memory, row: Memory, offsets: Memory, count: Index, lanes: Index) -> None:
    for column in count.times():
        offset = offsets[column]
        row[offset] = row[offset] + tile[column * lanes]


@formula
def _rotate(rows: Rows, moves: Moves, cos: Lanes, sin: Lanes) -> None:
    for i, j, sign in _unpacked(moves):
        u, v, signed = rows[0][i], rows[1][j], sin * sign
        rows[0][i], rows[1][j] = cos * u - signed * v, cos * v + signed * u


@formula
def _unrotate(rows: Rows, costate: Rows, moves: Moves, cos: Lanes, sin: Lanes) -> Lanes:
    """Rotate the state and the costate back, and return the slope."""
    slope = Memory.local(rows[0].zero)
    for i, j, sign in _unpacked(moves):
        u, v, a, b, signed = rows[0][i], rows[1][j], costate[0][i], costate[1][j], sin * sign
        slope[0] = slope[0] + (b * u - a * v) * sign
        rows[0][i], rows[1][j] = cos * u + signed * v, cos * v - signed * u
        costate[0][i], costate[1][j] = cos * a + signed * b, cos * b - signed * a
    return slope[0]


@formula
def _add(into: Rows, rows: Rows, moves: Moves, weight: Lanes, transposed: Lanes) -> None:
    """Add weight M + transposed M^T, applied to `rows`."""
    for i, j, sign in _unpacked(moves):
        u, v = rows[0][i], rows[1][j]
        into[1][j] = into[1][j] + (weight * sign) * u
        into[0][i] = into[0][i] + (transposed * sign) * v


@formula
def _add_symmetric(into: Rows, rows: Rows, moves: Moves, weight: Lanes) -> None:
    _add(into, rows, moves, weight, weight)


@formula
def _dot(bra: Rows, ket: Rows, moves: Moves, transposed: Lanes) -> Lanes:
    """Return bra^T (M + transposed M^T) ket."""
    forth, back = Memory.local(bra[0].zero), Memory.local(bra[0].zero)
    for i, j, sign in _unpacked(moves):
        forth[0] = forth[0] + (bra[1][j] * ket[0][i]) * sign
        back[0] = back[0] + (bra[0][i] * ket[1][j]) * sign
    return forth[0] + back[0] * transposed


@formula
def _add_one_way(into: Rows, rows: Rows, moves: Moves, weight: Lanes) -> None:
    for i, j, sign in _unpacked(moves):
        into[1][j] = into[1][j] + (weight * sign) * rows[0][i]


@formula
def _dot_one_way(bra: Rows, ket: Rows, moves: Moves) -> Lanes:
    """Return bra^T M ket."""
    total = Memory.local(bra[0].zero)
    for i, j, sign in _unpacked(moves):
        total[0] = total[0] + (bra[1][j] * ket[0][i]) * sign
    return total[0]


@formula
def _shifted(rows: Rows, offset: Index) -> Rows:
    return rows[0] + offset, rows[1] + offset


@kernel
def _write_offsets(job: Ref, spin: Ref, inactive: int, offsets: Ptr) -> None:
    """Write each active string's offset in a plane of the state, beside these inactive bits."""
    for place in range(spin.n_active):
        bits, offset, below = spin.active[place] | inactive, 0, 0
        for byte in range(job.n_bytes):
            value = bits >> 8 * byte & 255
            offset += spin.ranks[(below * job.n_bytes + byte << 8) + value]
            below += bit_count(value)
        offsets[place] = offset


@kernel
def _locate(job: Ref, tiles: Ref, first: int, n_lanes: int, lanes: Ptr, offsets: Ptr) -> None:
    """Write each lane's (sample, inactive bits), and the offsets of its rows and its columns."""
    outer, inner = tiles.outer, tiles.inner
    for lane in range(n_lanes):
        occupation = (first + lane) // job.rows
        of_outer = outer.inactive[occupation // inner.n_inactive]
        of_inner = inner.inactive[occupation % inner.n_inactive]
        lanes[2 * lane], lanes[2 * lane + 1] = (first + lane) % job.rows, of_outer | of_inner
        own = offsets + lane * (outer.n_active + inner.n_active)
        _write_offsets(job, outer, of_outer, own)
        _write_offsets(job, inner, of_inner, own + outer.n_active)


@kernel
def _transfer(
    job: Ref,
    tiles: Ref,
    planes: int,
    located: tuple[int, Ptr, Ptr],
    address: int,
    tile: Ptr,
    direction: int,
) -> None:
    """Gather a tile from the state at `address` (direction 0), scatter it (1), or add it (2)."""
    (n_lanes, lanes, offsets), (width, _) = located, _layout(tile)
    n_rows, n_columns = tiles.outer.n_active, tiles.inner.n_active
    for layer in range(job.jets * planes):
        plane = layer // planes * job.planes + layer % planes
        for row in range(n_rows):
            vectors = tile + (layer * n_rows + row) * n_columns
            if direction == 0 and n_lanes < width:
                clear(vectors, n_columns)
            for lane in range(n_lanes):
                own = offsets + lane * (n_rows + n_columns)
                start = (lanes[2 * lane] * job.jets * job.planes + plane) * job.n_determinants
                scalars, whole = _scalars(vectors) + lane, _reals(job, address) + (start + own[row])
                if direction == 0:
                    _copy_in(scalars, whole, own + n_rows, n_columns, width)
                elif direction == 1:
                    _copy_out(scalars, whole, own + n_rows, n_columns, width)
                else:
                    _add_out(scalars, whole, own + n_rows, n_columns, width)


@formula
def _read(doubles: Memory, index: Index, into: Memory, place: Index) -> None:
    into[place] = doubles[index]


@kernel
def _lane_sign(coupling: Ref, bits: int) -> float:
    if bits & coupling.tested != coupling.pattern:
        return 0.0
    return coupling.sign * (1 - 2 * (bit_count(bits & coupling.signing) & 1))


@kernel
def _prepare_run(
    job: Ref, run: Ref, count: int, inner: Ref, located: tuple[int, Ptr, Ptr], work: tuple[Ptr, Ptr]
) -> int:
    """Fill in the slots of a run's Couplings, and return how many slots there are.

    A slot has `jets` vectors of values, one of cosines, and `jets` for sums. Neighbouring terms
    with the same moves share one. `work` is the slots, and then a list that gives each slot's first
    Coupling and, from LONGEST_RUN on, each Coupling's slot or -1.
    """
    (n_lanes, lanes, _), (slots, listed) = located, work
    width, size, n_slots = _layout(slots)[0], 2 * job.jets + 1, 0
    for place in range(count):
        coupling, listed[LONGEST_RUN + place] = run[place], -1
        bounds, is_met = inner.indptr + coupling.inner * inner.stride, False
        for lane in range(n_lanes if bounds[0] < bounds[1] else 0):
            is_met |= lanes[2 * lane + 1] & coupling.tested == coupling.pattern
        if not is_met:
            continue
        last = run[listed[n_slots - 1]] if n_slots else coupling
        if not (
            n_slots
            and job.kind >= APPLY
            and last.inner == coupling.inner
            and last.source_plane == coupling.source_plane
            and last.target_plane == coupling.target_plane
        ):
            clear(slots + n_slots * size, size)
            listed[n_slots] = place
            n_slots += 1
        listed[LONGEST_RUN + place] = n_slots - 1
        scalars = _scalars(slots + (n_slots - 1) * size)
        for lane in range(n_lanes if job.kind != OBSERVE else 0):
            sign = _lane_sign(coupling, lanes[2 * lane + 1])
            entry = lanes[2 * lane] * job.value_stride + coupling.transition
            for jet in range(job.jets if sign else 0):
                _load(job.values, entry + jet * job.n_values, scalars, jet * width + lane, sign)
            if job.kind < APPLY and sign:
                _read(job.cosines, entry, scalars, job.jets * width + lane)
            elif job.kind < APPLY:
                _store(scalars, job.jets * width + lane, 1.0)
    return n_slots


@kernel
def _collect_run(
    job: Ref, run: Ref, count: int, located: tuple[int, Ptr, Ptr], work: tuple[Ptr, Ptr], sums: Ptr
) -> None:
    """Add each lane of the slots' sums to its sample's."""
    (n_lanes, lanes, _), (slots, listed) = located, work
    for place in range(count):
        coupling, slot = run[place], listed[LONGEST_RUN + place]
        for jet in range(job.jets if slot >= 0 else 0):
            scalars = _scalars(slots + (slot * (2 * job.jets + 1) + job.jets + 1 + jet))
            for lane in range(n_lanes):
                entry = (lanes[2 * lane] * job.jets + jet) * job.n_values + coupling.transition
                _load(scalars, lane, sums, entry, _lane_sign(coupling, lanes[2 * lane + 1]))


@kernel
def _rotate_jets(
    job: Ref, rows: tuple[Ptr, Ptr], span: int, moves: tuple[Ptr, int], slot: Ptr, sign: float
) -> None:
    for jet in range(job.jets):
        _rotate(_shifted(rows, jet * span), moves, slot[job.jets], slot[0] * sign)
    for units in range(1, job.jets):
        if not _is_zero(slot + units):
            tangent = slot[units] * sign
            for jet in subsets(job.jets - 1 ^ units):
                into = _shifted(rows, (jet | units) * span)
                _add(into, _shifted(rows, jet * span), moves, tangent, tangent * -1.0)


@kernel
def _couple_jets(
    job: Ref,
    rows: tuple[Ptr, Ptr],
    others: tuple[Ptr, Ptr],
    span: int,
    moves: tuple[Ptr, int],
    slot: Ptr,
    sign: float,
) -> None:
    """Run one Coupling on one outer move, over jets whose components lie `span` vectors apart."""
    if job.kind != ROTATE:
        for whole, left, right in product_terms(job.jets):
            ket, total = _shifted(rows, right * span), slot + (job.jets + 1 + whole)
            bra, into = _shifted(others, left * span), _shifted(others, whole * span)
            if job.kind == APPLY and _is_zero(slot + left):
                continue
            if job.kind == APPLY and job.has_transposes:
                _add_symmetric(into, ket, moves, slot[left] * sign)
            elif job.kind == APPLY:
                _add_one_way(into, ket, moves, slot[left] * sign)
            elif job.has_transposes:
                transposed = 1.0 if job.kind == OBSERVE else -1.0
                total[0] = total[0] + _dot(bra, ket, moves, transposed) * sign
            else:
                total[0] = total[0] + _dot_one_way(bra, ket, moves) * sign
    if job.kind < APPLY:
        _rotate_jets(job, rows, span, moves, slot, sign if job.kind == ROTATE else -sign)
    if job.kind == UNROTATE:
        _rotate_jets(job, others, span, moves, slot, -sign)


@kernel
def _run_couplings(
    job: Ref, tiles: Ref, planes: int, run: Ref, n_slots: int, work: tuple[Ptr, Ptr], tile: Ptr
) -> None:
    """Take each outer move's rows through a run. The tile of `other` follows that of the state."""
    (slots, listed), outer, inner, kind, jets = work, tiles.outer, tiles.inner, job.kind, job.jets
    n_columns, indptr, stride = inner.n_active, inner.indptr, inner.stride
    size, bounds = outer.n_active * n_columns, outer.indptr + run.outer * outer.stride
    to_other = 0 if job.other == job.state else jets * planes * size
    for move in range(bounds[0], bounds[1]):
        word = outer.moves[move]
        source, target = (
            tile + (word & _INDEX) * n_columns,
            tile + (word >> 32 & _INDEX) * n_columns,
        )
        sign = -1.0 if word < 0 else 1.0
        for step in range(n_slots):
            number = n_slots - 1 - step if kind == UNROTATE else step
            coupling, slot = run[listed[number]], slots + number * (2 * jets + 1)
            first, last = indptr[coupling.inner * stride], indptr[coupling.inner * stride + 1]
            moves = inner.moves + first, last - first
            rows = source + coupling.source_plane * size, target + coupling.target_plane * size
            others = _shifted(rows, to_other)
            if jets > 1 or not job.has_transposes:
                _couple_jets(job, rows, others, planes * size, moves, slot, sign)
            elif kind == APPLY:
                _add_symmetric(others, rows, moves, slot[0] * sign)
            elif kind == ROTATE:
                if not _is_zero(slot):
                    _rotate(rows, moves, slot[1], slot[0] * sign)
            elif kind == UNROTATE and not _is_zero(slot):
                slot[2] = slot[2] + _unrotate(rows, others, moves, slot[1], slot[0] * sign) * sign
            elif to_other:
                transposed = 1.0 if kind == OBSERVE else -1.0
                slot[2] = slot[2] + _dot(others, rows, moves, transposed) * sign
            else:
                slot[2] = slot[2] + _dot_one_way(rows, rows, moves) * (2 * sign)


@kernel
def _are_zero(vectors: Ptr, count: int) -> bool:
    place = 0
    while place < count and _is_zero(vectors + place):
        place += 1
    return place == count


@kernel
def _run_tile(job: Ref, current: Ref, tiles: Ref, first: int, n_lanes: int, item: int) -> None:
    """Run a pass on one SIMD tile, whose lanes are those of its class from `first` on."""
    scratch, planes = job.scratch + item * job.scratch_stride, current.planes
    slots, count = _vectors(job, scratch), job.jets * planes * tiles.outer.n_active
    count *= tiles.inner.n_active
    (width, vector_bytes), n_vectors = _layout(slots), LONGEST_RUN * (2 * job.jets + 1)
    tile, listed = (
        slots + n_vectors,
        _integers(job, scratch + (n_vectors + 2 * count) * vector_bytes),
    )
    lanes = listed + 2 * LONGEST_RUN
    located, work = (n_lanes, lanes, lanes + 2 * width), (slots, listed)
    _locate(job, tiles, first, n_lanes, lanes, located[2])
    _transfer(job, tiles, planes, located, job.state, tile, 0)
    if job.kind != UNROTATE and _are_zero(tile, count):
        return
    if job.kind == APPLY:
        clear(tile + count, count)
    elif job.other != job.state:
        _transfer(job, tiles, planes, located, job.other, tile + count, 0)
    sums = job.sums + item * job.rows * job.jets * job.n_values
    for step in range(current.n_runs):
        bounds = current.run_indptr + (current.n_runs - 1 - step if job.kind == UNROTATE else step)
        run, length = current.couplings[bounds[0]], bounds[1] - bounds[0]
        moves = tiles.outer.indptr + run.outer * tiles.outer.stride
        if moves[0] < moves[1]:
            n_slots = _prepare_run(job, run, length, tiles.inner, located, work)
            _run_couplings(job, tiles, planes, run, n_slots, work, tile)
            if job.kind == UNROTATE or job.kind == OBSERVE:
                _collect_run(job, run, length, located, work, sums)
    if job.kind < APPLY:
        _transfer(job, tiles, planes, located, job.state, tile, 1)
    if job.kind == UNROTATE or job.kind == APPLY:
        _transfer(job, tiles, planes, located, job.other, tile + count, 1 + (job.kind == APPLY))


@kernel
def _run_part(job: Ref, current: Ref, item: int) -> None:
    """Run the SIMD tiles whose middles lie in one part of a pass's cumulative work."""
    width, total = _layout(_vectors(job, job.scratch))[0], 0
    for number in range(current.n_classes):
        tiles = current.classes[number]
        n_lanes = job.rows * tiles.outer.n_inactive * tiles.inner.n_inactive
        total += (n_lanes + width - 1) // width * tiles.work
    share, done = total // job.n_parts + 1, 0
    for number in range(current.n_classes):
        tiles = current.classes[number]
        n_lanes = job.rows * tiles.outer.n_inactive * tiles.inner.n_inactive
        for first in range(0, n_lanes, width):
            if (done + tiles.work // 2) // share == job.first_part + item:
                _run_tile(job, current, tiles, first, min(width, n_lanes - first), item)
            done += tiles.work


def run_job(job: Ref) -> None:
    """Any number of threads may call this on one job. Results do not depend on how many do."""
    while True:
        item = fetch_and_increment(fields_of(job))
        if item >= job.items:
            return
        for step in range(job.n_passes):
            _run_part(
                job, job.passes[job.n_passes - 1 - step if job.kind == UNROTATE else step], item
            )
