"""Reads outputs off the state, and seeds the costate from their cotangents.

The costate is defined by d(sum(cotangents * outputs)) = Re <costate|d state>.

A Pauli word maps state[i] to (-i)**(number of Ys) * (-1)**parity(i & signs) * state[i ^ flips].
Words with the same flips differ only by their signs, and a Walsh-Hadamard transform sums a chunk of
rows with every pattern of signs at once. So each further word costs one addition per chunk.
"""

from __future__ import annotations

from qtorch.devices.jit.formula import Ptr, Ref, formula, kernel
from qtorch.devices.jit.jets import product_terms
from qtorch.devices.jit.numerics import clear
from qtorch.devices.jit.values import Index, Lanes, Memory
from qtorch.devices.jit.walks import is_set, row_at, share_of, step_after
from qtorch.devices.simd.arrays import add_to_entry, gather, read_entry, reals_at, scatter_add
from qtorch.devices.simd.sweeps import rows_of
from qtorch.devices.simd.tables import CHUNK, CHUNK_BITS


def _walsh_hadamard(values: list[Lanes]) -> list[Lanes]:
    for bit in (1 << level for level in range(CHUNK_BITS)):
        values = [value.materialize() for value in values]
        values = [
            values[i ^ bit] - values[i] if i & bit else values[i] + values[i ^ bit]
            for i in range(CHUNK)
        ]
    return values


@formula
def _fill_spectrum(spectrum: Memory, bra: Memory, ket: Memory) -> None:
    products = [(bra[row].conj() * ket[row]).real for row in range(CHUNK)]
    for signs, value in enumerate(_walsh_hadamard(products)):
        spectrum[signs] = value


@formula
def _add_spectrum(costate: Memory, spectrum: Memory, ket: Memory) -> None:
    for row, value in enumerate(_walsh_hadamard([spectrum[signs] for signs in range(CHUNK)])):
        costate[row] += value * ket[row]


@formula
def _signed(value: Lanes, bits: Index) -> Lanes:
    return value * bits.sign()


@formula
def _copy_flipped(
    spare: Memory, state: Memory, chunk: Index, rows: Index, lanes: Index, imaginary: Index
) -> None:
    count = chunk * 0 + CHUNK
    for row in count.times():
        spare[row] = state[(chunk + row) ^ rows]
    width = spare.zero.width
    for bit in (1 << level for level in range(width.bit_length() - 1)):
        for _ in (lanes & bit).equals(bit).times():
            for row in count.times():
                spare[row] = spare[row].shuffle(spare[row], [lane ^ bit for lane in range(width)])
    for _ in imaginary.times():
        for row in count.times():
            spare[row] = -spare[row].times_i()


@kernel
def _flipped(work: Ref, state: Ptr, chunk: int, group: Ref) -> Ptr:
    """Return a chunk of the state after a group's flips, times -i if the group is imaginary."""
    if group.row_flips % CHUNK or group.lane_flips or group.imaginary:
        _copy_flipped(work.spare, state, chunk, group.row_flips, group.lane_flips, group.imaginary)
        return work.spare
    return state + (chunk ^ group.row_flips)


@kernel
def read_words(work: Ref, readout: Ref) -> None:
    setup, array, spectrum = work.setup, work.arrays[readout.array], work.spectrum
    first, last = share_of(setup.state_rows // CHUNK, work.share, work.shares)
    clear(work.sums, setup.jets * array.size)
    for whole, left, right in product_terms(setup.jets):
        bra = work.state + left * setup.state_rows
        ket = work.state + right * setup.state_rows
        sums = work.sums + whole * array.size
        for chunk in range(first * CHUNK, last * CHUNK, CHUNK):
            if is_set(work.stop):
                return
            for number in range(readout.first_group, readout.last_group):
                group = setup.groups[number]
                _fill_spectrum(spectrum, bra + chunk, _flipped(work, ket, chunk, group))
                for position in range(group.first_word, group.last_word):
                    word = setup.words[position]
                    weight = setup.lane_signs[word.lane_signs] * word.weight
                    value = _signed(spectrum[word.row_signs & (CHUNK - 1)], chunk & word.row_signs)
                    sums[word.output] = sums[word.output] + weight * value
    for entry in range(setup.jets * array.size):
        add_to_entry(work, array, entry, work.sums[entry])


@kernel
def seed_words(work: Ref, readout: Ref, is_first: bool) -> None:
    setup, array, spectrum = work.setup, work.arrays[readout.array], work.spectrum
    first, last = share_of(setup.state_rows // CHUNK, work.share, work.shares)
    for entry in range(setup.jets * array.size):
        work.sums[entry] = read_entry(work, array, entry) * setup.first_lanes[work.live_lanes] * 2.0
    for whole, left, right in product_terms(setup.jets):
        costate = work.costate + whole * setup.state_rows
        ket = work.state + right * setup.state_rows
        cotangents = work.sums + left * array.size
        for chunk in range(first * CHUNK, last * CHUNK, CHUNK):
            if is_set(work.stop):
                return
            if is_first and left == 0:
                clear(costate + chunk, CHUNK)
            for number in range(readout.first_group, readout.last_group):
                group = setup.groups[number]
                clear(spectrum, CHUNK)
                for position in range(group.first_word, group.last_word):
                    word = setup.words[position]
                    weight = setup.lane_signs[word.lane_signs] * word.weight
                    value = _signed(weight * cotangents[word.output], chunk & word.row_signs)
                    signs = word.row_signs & (CHUNK - 1)
                    spectrum[signs] = spectrum[signs] + value
                _add_spectrum(costate + chunk, spectrum, _flipped(work, ket, chunk, group))


@formula
def _overlap(bra: Memory, ket: Memory, row: Index, traced: Memory, like: Memory) -> Lanes:
    running = Memory.local(like.zero)
    for (offset,) in rows_of(traced):
        running[0] += (bra[row ^ offset].conj() * ket[row ^ offset]).real
    return running[0]


@formula
def _add_scaled(costate: Memory, ket: Memory, row: Index, traced: Memory, scale: Lanes) -> None:
    scale = scale.cast(costate.item)
    for (offset,) in rows_of(traced):
        costate[row ^ offset] += scale * ket[row ^ offset]


@formula
def _scatter_complex(
    data: Memory, offsets: Memory, scale: Index, count: Index, value: Lanes
) -> None:
    scatter_add(data, offsets, scale, count, value.real)
    scatter_add(data + 1, offsets, scale, count, value.imag)


@formula
def _gather_complex(
    data: Memory, offsets: Memory, scale: Index, live: Lanes, like: Memory
) -> Lanes:
    real, imag = (gather(data + part, offsets, scale, like) for part in range(2))
    return (real + imag.times_i()) * live.cast(like.item)


@kernel
def _locate(work: Ref, readout: Ref) -> tuple[Ptr, Ptr, int]:
    """Return where the group's numbers start, and the lanes' offsets from there and their unit."""
    array = work.arrays[readout.array]
    data = reals_at(work, work.addresses[array.data]) + work.row * array.row_stride
    if work.setup.wires_in_lanes:
        return data, work.setup.walks + readout.lane_entries, 1
    return data, work.lane_rows, array.row_stride


@kernel
def transfer_probabilities(work: Ref, readout: Ref, seeding: bool) -> None:
    """Add the probabilities to their array, or seed the costate from the cotangents there."""
    setup, array = work.setup, work.arrays[readout.array]
    rows, entries = setup.walks + readout.rows, setup.walks + readout.entries
    traced, live = setup.walks + readout.traced, setup.first_lanes[work.live_lanes]
    first_sample, offsets, scale = _locate(work, readout)
    first, last = share_of(rows[0], work.share, work.shares)
    for whole, left, right in product_terms(setup.jets):
        ket = work.state + right * setup.state_rows
        plane = left if seeding else whole
        data = first_sample + plane * array.size
        row, entry = row_at(rows, first), row_at(entries, first)
        for position in range(first, last):
            if is_set(work.stop):
                return
            if seeding:
                cotangent = gather(data + entry, offsets, scale, work.sums) * live * 2.0
                costate = work.costate + whole * setup.state_rows
                _add_scaled(costate, ket, row, traced, cotangent)
            else:
                bra = work.state + left * setup.state_rows
                value = _overlap(bra, ket, row, traced, work.sums)
                scatter_add(data + entry, offsets, scale, work.live_lanes, value)
            row ^= step_after(rows, position)
            entry ^= step_after(entries, position)


@kernel
def transfer_amplitudes(work: Ref, readout: Ref, state: Ptr, inwards: bool) -> None:
    """Add a state to an array of amplitudes, or that array to the state."""
    setup, array = work.setup, work.arrays[readout.array]
    rows, entries = setup.walks + readout.rows, setup.walks + readout.entries
    first_sample, offsets, scale = _locate(work, readout)
    live = setup.first_lanes[work.live_lanes]
    first, last = share_of(rows[0], work.share, work.shares)
    for index in range(setup.jets):
        plane = state + index * setup.state_rows
        data = first_sample + index * array.size
        row, entry = row_at(rows, first), row_at(entries, first)
        for position in range(first, last):
            if is_set(work.stop):
                return
            if inwards:
                plane[row] = plane[row] + _gather_complex(data + entry, offsets, scale, live, state)
            else:
                _scatter_complex(data + entry, offsets, scale, work.live_lanes, plane[row])
            row ^= step_after(rows, position)
            entry ^= step_after(entries, position)
