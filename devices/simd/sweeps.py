"""The inner loops: formulas that each make one sweep over a tile.

A matrix is the pair (a, b), which stands for [[a, -conj(b)], [b, conj(a)]]. An `undo_` formula
applies the inverse to a tile of the state and one of the costate, and adds Im <costate|P|state> to
`overlaps` for each Pauli matrix P that the gradient needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qtorch.devices.jit.formula import formula
from qtorch.devices.jit.values import Index, Lanes, Memory
from qtorch.devices.simd.tables import BLOCK_SLOTS

Pair = tuple[Lanes, Lanes]


def rows_of(*walks: Memory) -> Iterator[list[Index]]:
    """Emit a loop along walks of equal length, in step."""
    cursors = [Memory.local(walk[1]) for walk in walks]
    for position in walks[0][0].times():
        rows = [cursor[0] for cursor in cursors]
        yield rows
        step = (position + 1).trailing_zeros() + 2
        for cursor, row, walk in zip(cursors, rows, walks, strict=True):
            cursor[0] = row ^ walk[step]


def _span(row: Index, partners: Sequence[Index]) -> list[Index]:
    rows = [row]
    for partner in partners:
        rows += [other ^ partner for other in rows]
    return rows


def _pairs(count: int, bit: int) -> list[tuple[int, int]]:
    return [(low, low | 1 << bit) for low in range(count) if not low >> bit & 1]


def _rotate(matrix: Pair, pair: Pair) -> Pair:
    (a, b), (x, y) = matrix, pair
    return a * x - b.conj() * y, b * x + a.conj() * y


def _load(tile: Memory, row: Index, partner: Index) -> Pair:
    return tile[row], tile[row ^ partner]


def _store(tile: Memory, row: Index, partner: Index, pair: Pair) -> None:
    tile[row], tile[row ^ partner] = pair


def _add(first: Pair, second: Pair) -> Pair:
    return first[0] + second[0], first[1] + second[1]


class _Overlaps:
    """Running sums of Im <costate|P|state>, for the axes that a matrix of this type turns about."""

    def __init__(self, tile: Memory, matrix: Pair | None = None) -> None:
        axes = [0, 1, 2]
        if matrix is not None and not matrix[0].im:
            axes = [0] if matrix[1].im else [1]
        self.sums = {axis: Memory.local(tile.zero) for axis in axes}

    def add(self, costate: Pair, state: Pair) -> None:
        (u, v), (x, y) = [value.materialize().conj() for value in costate], state
        terms = (u * y + v * x).imag, (v * x - u * y).real, (u * x - v * y).imag
        for axis, running in self.sums.items():
            running[0] += terms[axis]

    def hand_in(self, overlaps: Memory, stride: Index | int) -> None:
        for axis, running in self.sums.items():
            overlaps[stride * axis] += running[0]


@formula
def load_matrix(coefficients: Memory, stride: Index) -> Pair:
    return coefficients[0], coefficients[stride]


@formula
def invert(matrix: Pair) -> Pair:
    return matrix[0].conj(), -matrix[1]


@formula
def one(coefficients: Memory) -> tuple[Pair]:
    return ((coefficients[0], coefficients[1]),)


@formula
def two(coefficients: Memory) -> tuple[Pair, ...]:
    return one(coefficients) + one(coefficients + BLOCK_SLOTS)


@formula
def about_x(matrices: Sequence[Pair]) -> tuple[Pair, ...]:
    return tuple((a.real, b.imag.times_i()) for a, b in matrices)


@formula
def about_y(matrices: Sequence[Pair]) -> tuple[Pair, ...]:
    return tuple((a.real, b.real) for a, b in matrices)


@formula
def apply_blocks(
    tile: Memory, walk: Memory, partners: Sequence[Index], matrices: Sequence[Pair]
) -> None:
    """Apply a matrix to each of a few wires, while their amplitudes are in registers."""
    for (row,) in rows_of(walk):
        rows = _span(row, partners[: len(matrices)])
        state = [tile[row] for row in rows]
        for bit, matrix in enumerate(matrices):
            for i, j in _pairs(len(rows), bit):
                state[i], state[j] = _rotate(matrix, (state[i], state[j]))
        for row, amplitude in zip(rows, state, strict=True):
            tile[row] = amplitude


@formula
def undo_blocks(
    tiles: tuple[Memory, Memory],
    walk: Memory,
    partners: Sequence[Index],
    matrices: Sequence[Pair],
    overlaps: Memory,
) -> None:
    sums = [_Overlaps(tiles[0], matrix) for matrix in matrices]
    for (row,) in rows_of(walk):
        rows = _span(row, partners[: len(matrices)])
        state, costate = ([tile[row] for row in rows] for tile in tiles)
        # A matrix on one wire leaves another wire's overlaps as they are, so all can come first.
        for bit, running in enumerate(sums):
            for i, j in _pairs(len(rows), bit):
                running.add((costate[i], costate[j]), (state[i], state[j]))
        for tile, values in zip(tiles, (state, costate), strict=True):
            for bit, matrix in enumerate(matrices):
                for i, j in _pairs(len(rows), bit):
                    values[i], values[j] = _rotate(invert(matrix), (values[i], values[j]))
            for row, amplitude in zip(rows, values, strict=True):
                tile[row] = amplitude
    for bit, running in enumerate(sums):
        running.hand_in(overlaps + BLOCK_SLOTS * bit, 1)


def _rotate_dual(
    planes: Sequence[Memory],
    row: Index,
    partner: Index,
    matrix: Sequence[Pair],
    old: Sequence[Pair],
) -> None:
    tangent = _rotate(matrix[0], old[1])
    if len(matrix) > 1:
        tangent = _add(tangent, _rotate(matrix[1], old[0]))
    _store(planes[1], row, partner, tangent)
    _store(planes[0], row, partner, _rotate(matrix[0], old[0]))


def _dual_matrices(coefficients: Memory) -> Iterator[list[Pair]]:
    """Emit two branches: for a matrix without a tangent in any lane, and for one with it.

    Each row of a whole Hessian or Jacobian moves few gates, so most take the first.
    """
    matrix = [(coefficients[plane], coefficients[2 + plane]) for plane in range(2)]
    is_fixed = matrix[1][0].is_zero() & matrix[1][1].is_zero()
    for _ in is_fixed.times():
        yield matrix[:1]
    for _ in is_fixed.equals(0).times():
        yield matrix


@formula
def apply_dual_block(
    tile: Memory, stride: Index, walk: Memory, partner: Index, coefficients: Memory
) -> None:
    """`apply_blocks` for jets with one unit, whose second plane is `stride` rows further on."""
    planes = tile, tile + stride
    for matrix in _dual_matrices(coefficients):
        for (row,) in rows_of(walk):
            _rotate_dual(planes, row, partner, matrix, [_load(p, row, partner) for p in planes])


@formula
def undo_dual_block(
    tiles: tuple[Memory, Memory],
    stride: Index,
    walk: Memory,
    partner: Index,
    coefficients: Memory,
    overlaps: Memory,
) -> None:
    planes, coplanes = ((tile, tile + stride) for tile in tiles)
    value, tangent = _Overlaps(tiles[0]), _Overlaps(tiles[0])
    for matrix in _dual_matrices(coefficients):
        inverse = [*map(invert, matrix)]
        for (row,) in rows_of(walk):
            state, costate = ([_load(p, row, partner) for p in both] for both in (planes, coplanes))
            value.add(costate[0], state[0])
            tangent.add(costate[0], state[1])
            tangent.add(costate[1], state[0])
            _rotate_dual(planes, row, partner, inverse, state)
            _rotate_dual(coplanes, row, partner, inverse, costate)
    value.hand_in(overlaps, 2)
    tangent.hand_in(overlaps + 1, 2)


@formula
def add_block(target: Memory, source: Memory, walk: Memory, partner: Index, matrix: Pair) -> None:
    """One term of a product of jets: target += matrix @ source."""
    for (row,) in rows_of(walk):
        term = _rotate(matrix, _load(source, row, partner))
        _store(target, row, partner, _add(_load(target, row, partner), term))


@formula
def add_block_overlaps(
    tiles: tuple[Memory, Memory], walk: Memory, partner: Index, overlaps: Memory, stride: Index
) -> None:
    running = _Overlaps(tiles[0])
    for (row,) in rows_of(walk):
        running.add(_load(tiles[1], row, partner), _load(tiles[0], row, partner))
    running.hand_in(overlaps, stride)


def _entries(members: Memory, stride: Index | int) -> Iterator[tuple[Index, Index]]:
    """Emit a loop over a table: each entry's offset in the tile, and its place in the table."""
    place = Memory.local(members[0] * 0)
    for (offset,) in rows_of(members):
        yield offset, place[0]
        place[0] += stride


@formula
def apply_diagonal(tile: Memory, walk: Memory, members: Memory, phases: Memory) -> None:
    for offset, entry in _entries(members, 1):
        phase = phases[entry]
        for (row,) in rows_of(walk):
            tile[row ^ offset] *= phase


@formula
def undo_diagonal(
    tiles: tuple[Memory, Memory], walk: Memory, members: Memory, phases: Memory, overlaps: Memory
) -> None:
    for offset, entry in _entries(members, 1):
        inverse, running = phases[entry].conj(), Memory.local(tiles[0].zero)
        for (row,) in rows_of(walk):
            state, costate = (tile[row ^ offset] for tile in tiles)
            running[0] += (costate.conj() * state).imag.materialize()
            tiles[0][row ^ offset], tiles[1][row ^ offset] = inverse * state, inverse * costate
        overlaps[entry] += running[0]


@formula
def add_diagonal(
    target: Memory,
    source: Memory,
    walk: Memory,
    members: Memory,
    phases: Memory,
    stride: Index,
    sign: Lanes,
    kept: Lanes,
) -> None:
    """target = kept * target + phases * source, with the phases conjugated if `sign` is -1."""
    for offset, entry in _entries(members, stride):
        phase = (phases[entry].real + (phases[entry].imag * sign).times_i()).materialize()
        for (row,) in rows_of(walk):
            target[row ^ offset] = target[row ^ offset] * kept + phase * source[row ^ offset]


@formula
def add_diagonal_overlaps(
    tiles: tuple[Memory, Memory], walk: Memory, members: Memory, overlaps: Memory, stride: Index
) -> None:
    for offset, entry in _entries(members, stride):
        running = Memory.local(tiles[0].zero)
        for (row,) in rows_of(walk):
            running[0] += (
                tiles[1][row ^ offset].conj() * tiles[0][row ^ offset]
            ).imag.materialize()
        overlaps[entry] += running[0]


@formula
def exchange(tile: Memory, walk: Memory, partner: Index, lane_bit: Index) -> None:
    """Swap a wire of the tile with the one on a bit of the lane's index. This undoes itself."""
    lanes = tile.zero.width
    for bit in range(lanes.bit_length() - 1):
        low = [lanes + (lane ^ 1 << bit) if lane >> bit & 1 else lane for lane in range(lanes)]
        for _ in lane_bit.equals(bit).times():
            for (row,) in rows_of(walk):
                x, y = _load(tile, row, partner)
                pair = x.shuffle(y, low), x.shuffle(y, [pick | 1 << bit for pick in low])
                _store(tile, row, partner, pair)


@formula
def copy_rows(target: Memory, target_walk: Memory, source: Memory, source_walk: Memory) -> None:
    for target_row, source_row in rows_of(target_walk, source_walk):
        target[target_row] = source[source_row]
