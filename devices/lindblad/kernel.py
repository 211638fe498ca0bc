"""The compiled CPU kernel that multiplies vectors by an XOR matrix (matrix.py), and its gradient.

The target is cut into tiles. For each term and each setting of the bits that the term depends on,
one value stays in registers, while a loop runs over the tile's other bits:

    forwards    target[p, lane] += value[lane] source[p ^ flip, lane ^ lane_flip]
    gradient    sums[lane]      += target[p, lane] source[p ^ flip, lane ^ lane_flip]

The loop is compiled once for each lane_flip, so its shuffles are constant. For higher derivatives
every number is a jet (a hyper-dual number), and each product is a product of jets. job.py has the
layouts, and jit/formula.py explains `@kernel` and `@formula`.
"""

from __future__ import annotations

from collections.abc import Iterator

from qtorch.devices.jit.atomics import fetch_and_increment
from qtorch.devices.jit.bits import bit_count
from qtorch.devices.jit.formula import Ref, fields_of, formula, kernel, pointer_maker
from qtorch.devices.jit.jets import product_terms
from qtorch.devices.jit.records import RealLanes
from qtorch.devices.jit.values import Index, Lanes, Memory
from qtorch.devices.jit.walks import share_of
from qtorch.devices.lindblad.job import LANES, MULTIPLY, TILE

_vectors_at = pointer_maker(RealLanes)

_Walk = tuple[Index, Index, Index, Index, Index, Index]
"""A term's part in a tile: the tile's first position, the tile's bits that the value depends on and
how many settings those have, and then the tile's length, the flip and the lane_flip."""


def _subsets(mask: Index, count: Index) -> Iterator[tuple[Index, Index]]:
    """Emit a loop over the `count` subsets of a mask, each with its rank."""
    subset = Memory.local(mask * 0)
    for rank in count.times():
        current = subset[0]
        yield rank, current
        subset[0] = (current + mask * -1) & mask


def _blocks(
    source: Memory, numbers: Memory, walk: _Walk
) -> Iterator[tuple[Index, Iterator[tuple[Index, Lanes]]]]:
    """Emit a loop over a term's nonzero values. Yield the number of one, and its inner loop.

    That loop yields each position of the target, with the vector that it takes from the source.
    """
    origin, mask, count, length, flip, lane_flip = walk
    free, n_free = (length + -1) ^ mask, length // count

    def inner(first: Index, case: int) -> Iterator[tuple[Index, Lanes]]:
        for _, rest in _subsets(free, n_free):
            vector = source[(first + rest) ^ flip]
            yield first + rest, vector.shuffle(vector, [lane ^ case for lane in range(LANES)])

    for case in range(LANES):
        for _ in lane_flip.equals(case).times():
            for rank, setting in _subsets(mask, count):
                for _ in ((number := numbers[rank]).equals(-1) ^ 1).times():
                    yield number, inner(origin + setting, case)


@formula
def _add_term(target: Memory, source: Memory, values: Memory, numbers: Memory, walk: _Walk) -> None:
    for number, vectors in _blocks(source, numbers, walk):
        value = values[number]
        for place, vector in vectors:
            target[place] = target[place] + value * vector


@formula
def _add_gradient(
    target: Memory, source: Memory, sums: Memory, numbers: Memory, walk: _Walk
) -> None:
    total = Memory.local(target.zero)
    for number, vectors in _blocks(source, numbers, walk):
        total[0] = target.zero
        for place, vector in vectors:
            total[0] = total[0] + target[place] * vector
        sums[number] = sums[number] + total[0]


@formula
def _combine(
    target: Memory,
    vectors: tuple[Memory, Memory, Memory],
    factors: tuple[Lanes, Lanes, Lanes],
    length: Index,
) -> None:
    a, b, c = (factor.cast(target.item) for factor in factors)
    for place in length.times():
        target[place] = vectors[0][place] * a + vectors[1][place] * b + vectors[2][place] * c


@kernel
def _rank(position: int, mask: int) -> int:
    """Return the bits of `position` that `mask` selects, moved together."""
    rank, unit = 0, 1
    while mask:
        rank += unit * (position & mask & -mask != 0)
        mask, unit = mask & mask - 1, 2 * unit
    return rank


@kernel
def _run(job: Ref, step: Ref, row: int, task: int) -> None:
    length = min(job.positions, TILE)
    first, last = 0, job.positions // length
    if job.splits:
        first, last = share_of(last, task, job.tasks)
    own = row * job.jets * job.positions
    target = _vectors_at(job, job.vectors[step.target]) + own
    source = _vectors_at(job, job.vectors[step.source]) + own
    second = _vectors_at(job, job.vectors[step.second]) + own
    third = _vectors_at(job, job.vectors[step.third]) + own
    values = job.values + row * job.value_stride
    per_task = max(job.rows * job.value_stride, job.jets * job.n_values)
    sums = job.sums + (task * per_task + row * job.value_stride)
    for tile in range(first, last):
        origin = tile * length
        for whole, left, right in product_terms(job.jets):
            if step.kind == MULTIPLY and left == 0:
                at = whole * job.positions + origin
                factors = step.of_source, step.of_second, step.of_third
                _combine(target + at, (source + at, second + at, third + at), factors, length)
            for index in range(step.first_term, step.last_term):
                term = job.terms[index]
                numbers, mask = job.numbers + (term.first + _rank(origin, term.mask)), term.mask
                mask &= length - 1
                walk = origin, mask, 1 << bit_count(mask), length, term.flip, term.lane_flip
                vector = source + right * job.positions
                if step.kind == MULTIPLY:
                    part = values + left * job.n_values
                    _add_term(target + whole * job.positions, vector, part, numbers, walk)
                else:
                    total = sums + whole * job.n_values
                    _add_gradient(target + left * job.positions, vector, total, numbers, walk)


def run_job(job: Ref) -> None:
    """The entry point of each thread, which claims tasks (shares of the job) until none is left."""
    while True:
        task = fetch_and_increment(fields_of(job))
        if task >= job.tasks:
            return
        first, last = share_of(job.rows, task, job.tasks)
        if job.splits:
            first, last = 0, job.rows
        for row in range(first, last):
            for index in range(job.n_steps):
                _run(job, job.steps[index], row, task)
