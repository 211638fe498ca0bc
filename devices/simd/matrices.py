"""Steps that apply a dense matrix, be it a constant or an input, and gather its gradient.

The gradient by entry (i, j) is the sum of costate[i] * conj(state[j]) over the other wires, with
the state from before the step and the costate from after it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qtorch.devices.jit.formula import Ptr, Ref, formula, kernel, pointer_maker
from qtorch.devices.jit.jets import product_terms
from qtorch.devices.jit.numerics import clear
from qtorch.devices.jit.records import Complexes
from qtorch.devices.jit.values import Index, Lanes, Memory
from qtorch.devices.simd.arrays import add_to_entry, gather
from qtorch.devices.simd.sweeps import rows_of

MATRIX, INVERSE, ADJOINT = range(3)

_complexes_at = pointer_maker(Complexes)


def _has_32_registers(tile: Memory) -> bool:
    return tile.zero.width * tile.zero.itemsize == 64


def _times(matrix: Memory, vector: Sequence[Lanes]) -> list[Lanes]:
    """Return matrix @ vector. Column by column, the sums need not wait for each other."""
    size = len(vector)
    images = [(matrix[size * i] * vector[0]).materialize() for i in range(size)]
    for j in range(1, size):
        images = [
            (y + matrix[size * i + j] * vector[j]).materialize() for i, y in enumerate(images)
        ]
    return images


def _small_sets(walk: Memory, members: Memory) -> Iterator[list[Index]]:
    """Emit a loop over the sets of rows that a matrix mixes, for each of the sizes 2 and 4."""
    for size in (2, 4):
        for _ in members[0].equals(size).times():
            offsets = [members[1 + i] for i in range(size)]
            for (row,) in rows_of(walk):
                yield [row ^ offset for offset in offsets]


@formula
def _multiply_small(tile: Memory, walk: Memory, members: Memory, matrix: Memory) -> None:
    for rows in _small_sets(walk, members):
        for row, image in zip(rows, _times(matrix, [tile[row] for row in rows]), strict=True):
            tile[row] = image


@formula
def _add_small(
    target: Memory, source: Memory, walk: Memory, members: Memory, matrix: Memory
) -> None:
    for rows in _small_sets(walk, members):
        for row, image in zip(rows, _times(matrix, [source[row] for row in rows]), strict=True):
            target[row] += image


@formula
def _undo_small(
    tiles: tuple[Memory, Memory], walk: Memory, members: Memory, matrices: Memory, outer: Memory
) -> None:
    """`matrices` holds the inverse and then the adjoint."""
    for rows in _small_sets(walk, members):
        size, state = len(rows), _times(matrices, [tiles[0][row] for row in rows])
        costate = [tiles[1][row] for row in rows]
        for i, row in enumerate(rows):
            tiles[0][row] = state[i]
            for j in range(size):
                outer[size * i + j] += costate[i] * state[j].conj()
        for row, image in zip(rows, _times(matrices + size * size, costate), strict=True):
            tiles[1][row] = image


class _Sum:
    """A running complex sum."""

    def __init__(self, like: Memory) -> None:
        self._real, self._imag = Memory.local(like.zero), Memory.local(like.zero)

    def add(self, term: Lanes) -> None:
        self._real[0] += term.real
        self._imag[0] += term.imag

    def get(self) -> Lanes:
        return self._real[0] + self._imag[0].times_i()


@formula
def _multiply_large(
    target: Memory,
    source: Memory,
    walk: Memory,
    members: Memory,
    matrix: Memory,
    adds: Index,
    spare: Memory,
) -> None:
    """For 8 rows or more. As many outputs as the registers hold share each load of an amplitude."""
    size, together = members[0], 8 if _has_32_registers(target) else 4
    for (row,) in rows_of(walk):
        for column in size.times():
            spare[column] = source[row ^ members[column + 1]]
        for block in (size // together).times():
            first, sums = block * together, [_Sum(target) for _ in range(together)]
            for _ in adds.times():
                for i, running in enumerate(sums):
                    running.add(target[row ^ members[first + (i + 1)]])
            for column in size.times():
                amplitude = spare[column]
                for i, running in enumerate(sums):
                    running.add(matrix[(first + i) * size + column] * amplitude)
            for i, running in enumerate(sums):
                target[row ^ members[first + (i + 1)]] = running.get()


@formula
def _sum_outer(
    tiles: tuple[Memory, Memory], walk: Memory, rows: Memory, columns: Memory, outer: Memory
) -> None:
    """Set `outer` to a 2x2 block of the gradient, given the offsets of its rows and its columns."""
    sums = [_Sum(outer) for _ in range(4)]
    offsets = [(rows[i], columns[i]) for i in range(2)]
    for (row,) in rows_of(walk):
        costate = [tiles[1][row ^ offset] for offset, _ in offsets]
        state = [tiles[0][row ^ offset] for _, offset in offsets]
        for entry, running in enumerate(sums):
            running.add(costate[entry // 2] * state[entry % 2].conj())
    for entry, running in enumerate(sums):
        outer[entry] = running.get()


@formula
def _spread(lanes: Memory, matrix: Memory, count: Index, samples: Memory, stride: Index) -> Index:
    """Give each lane its sample's matrix. Return 1 if all of them are zero."""
    for _ in stride.equals(0).times():
        for entry in count.times():
            lanes[entry] = matrix[entry]
    reals = Memory(matrix.builder, matrix.address, matrix.item, 1)
    for _ in stride.equals(0).equals(0).times():
        for entry in count.times():
            real, imag = (gather(reals + (entry * 2 + i), samples, stride, lanes) for i in range(2))
            lanes[entry] = real + imag.times_i()
    is_zero = Memory.local(count.equals(0).equals(0))
    for entry in count.times():
        is_zero[0] &= lanes[entry].is_zero()
    return is_zero[0]


@formula
def _parts(value: Lanes, like: Memory) -> tuple[Lanes, Lanes]:
    return value.real.cast(like.item), value.imag.cast(like.item)


@kernel
def _locate(work: Ref, step: Ref, which: int, plane: int) -> tuple[Ptr, int]:
    """Return the first lane's matrix, and how many reals lie between two samples' matrices."""
    setup = work.setup
    if step.source < 0:
        size = setup.walks[step.members]
        return setup.matrices + (step.slot + which * size * size), 0
    array = work.arrays[step.source if which == MATRIX else step.inverses + which - INVERSE]
    first = (work.row * array.row_stride + plane * array.size) // 2 + step.slot
    stride = 0 if setup.wires_in_lanes else array.row_stride
    return _complexes_at(work, work.addresses[array.data]) + first, stride


@kernel
def _hand_in(work: Ref, step: Ref, plane: int, outer: Ptr, first: int, count: int) -> None:
    array = work.arrays[step.source]
    for index in range(count):
        entry = plane * array.size + 2 * (step.slot + first + index)
        real, imag = _parts(outer[index], work.angle)
        add_to_entry(work, array, entry, real)
        add_to_entry(work, array, entry + 1, imag)


@kernel
def multiply(work: Ref, tile: Ptr, step: Ref, which: int) -> None:
    """Apply the step's MATRIX, INVERSE or ADJOINT, one term of the product of jets at a time."""
    setup = work.setup
    walk, members = setup.walks + step.walk, setup.walks + step.members
    size = members[0]
    for whole, left, right in product_terms(setup.jets):
        adds = 1 if left else 0
        if adds and step.source < 0:
            continue
        target = tile + whole * setup.tile_stride
        source = tile + right * setup.tile_stride
        matrix, stride = _locate(work, step, which, left)
        if size > 4 and not stride:
            _multiply_large(target, source, walk, members, matrix, adds, work.spare)
        elif _spread(work.matrix, matrix, size * size, work.lane_rows, stride) and adds:
            continue  # each row of a whole Hessian or Jacobian moves few matrices
        elif size > 4:
            _multiply_large(target, source, walk, members, work.matrix, adds, work.spare)
        elif adds:
            _add_small(target, source, walk, members, work.matrix)
        else:
            _multiply_small(target, walk, members, work.matrix)


@kernel
def _add_gradient(work: Ref, step: Ref) -> None:
    setup, outer = work.setup, work.spare
    walk, size = setup.walks + step.walk, setup.walks[step.members]
    offsets = setup.walks + (step.members + 1)
    for whole, left, right in product_terms(setup.jets):
        tile = work.tile + right * setup.tile_stride
        tiles = tile, work.cotile + left * setup.tile_stride
        for i in range(0, size, 2):
            for j in range(0, size, 2):
                _sum_outer(tiles, walk, offsets + i, offsets + j, outer)
                _hand_in(work, step, whole, outer, i * size + j, 2)
                _hand_in(work, step, whole, outer + 2, (i + 1) * size + j, 2)


@kernel
def undo(work: Ref, step: Ref) -> None:
    setup = work.setup
    walk, members = setup.walks + step.walk, setup.walks + step.members
    count = members[0] * members[0]
    if step.source >= 0 and setup.jets == 1 and count <= 16:
        for index in range(2):
            matrix, stride = _locate(work, step, INVERSE + index, 0)
            _spread(work.matrix + index * count, matrix, count, work.lane_rows, stride)
        clear(work.spare, count)
        _undo_small((work.tile, work.cotile), walk, members, work.matrix, work.spare)
        _hand_in(work, step, 0, work.spare, 0, count)
        return
    multiply(work, work.tile, step, INVERSE)
    if step.source >= 0:
        _add_gradient(work, step)
    multiply(work, work.cotile, step, ADJOINT)
