"""The compiled CPU kernel that applies two-qubit Pauli transfer matrices, and their gradients.

A row is one sample of the batch, and its state is the Pauli coefficients c[P] = trace(P rho). A
step applies one matrix, and sees c as (positions, 16). The 16 are the SIMD lanes, and index the
Pauli strings on the step's two qubits. A position x indexes all other wires. R is the 16 x 16
matrix, and a prime marks a value after the step. The costate l and dR are the gradients with
respect to c and R:

    forwards     c'[x, p]  = sum_q R[p, q] c[x, q]
    backwards    l[x, q]   = sum_p R[p, q] l'[x, p]
                 dR[p, q] += sum_x l'[x, p] c[x, q]

c' is written as contiguous vectors, while c is read one scalar at a time from wherever the previous
step left it. So no step transposes the state. For higher derivatives every number is a jet (a
hyper-dual number, with 2**k components), and each product above is a product of jets.

In the functions below, `tile` is (origin, starts, length): a run of `length` positions, of which
the i-th starts at origin + starts[i] in c. `terms` is (pairs, count), where each pair is a
coefficient's offset from that start, and its q. The pointers are to these arrays:

    columns, rows     R^T and R, each (16, 16)
    gradient          dR transposed, (16, 16), in float64
    c' and l'         the tile's part, (length, 16)
    c and l           the whole flat array, indexed by origin + starts[i] + offset
    starts, pairs     integers, (length,) and (count, 2)

A `@kernel` is ordinary Numba code. A `@formula` runs in Python at compile time, and emits LLVM
instructions for its symbolic pointers (Memory) and integers (Index). In it, plain Python loops are
unrolled, and `for i in n.times()` emits a loop over range(n), which is an `if` when n is 0 or 1.
See jit/formula.py for more, and simulator.py for the whole method.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from numba.core import cgutils

from qtorch.devices.density.job import APPLY, GATHER, LANES, SCATTER
from qtorch.devices.jit import host
from qtorch.devices.jit.atomics import fetch_and_increment
from qtorch.devices.jit.formula import Ref, fields_of, formula, kernel, pointer_maker
from qtorch.devices.jit.jets import product_terms
from qtorch.devices.jit.records import DoubleLanes, RealLanes
from qtorch.devices.jit.values import Index, Memory
from qtorch.devices.jit.walks import index_at, share_of

_vectors_at = pointer_maker(RealLanes)
_doubles_at = pointer_maker(DoubleLanes)


def _scalars(vectors: Memory) -> Memory:
    return Memory(vectors.builder, vectors.address, vectors.item.element, 1)


def _n_accumulators(vectors: Memory) -> int:
    """Return how many vector sums to keep at once, so that they take eight registers or fewer."""
    return min(4, max(1, host.vector_bits() // (LANES * vectors.zero.itemsize)))


def _unrolled(count: Index, size: int) -> Iterator[list[Index]]:
    """Emit a loop over range(count), `size` indices at a time, or singly if there are fewer.

    `count` is a power of two.
    """
    whole = count // size
    for group in whole.times():
        yield [group * size + place for place in range(size)]
    # This loop runs only if there was no whole group.
    for place in (count * whole.equals(0)).times() if size > 1 else ():
        yield [place]


def _add_products(sums: Sequence[Memory], vectors: Memory, factors: Sequence[Memory]) -> None:
    vector = vectors[0]
    for total, factor in zip(sums, factors, strict=True):
        total[0] = total[0] + vector * factor[0]


@formula
def _apply(
    target: Memory,
    source: Memory,
    columns: Memory,
    tile: tuple[Index, Memory, Index],
    terms: tuple[Memory, Index],
    adds: Index,
) -> None:
    """Write c' = R c for one tile, or add it to `target` if `adds` is 1."""
    (origin, starts, length), (pairs, n_terms) = tile, terms
    for places in _unrolled(length, _n_accumulators(target)):
        firsts = [_scalars(source) + (origin + starts[place]) for place in places]
        sums = [Memory.local(target.zero) for _ in places]
        for _ in adds.times():  # if adds is 1
            for place, total in zip(places, sums, strict=True):
                total[0] = target[place]
        for term in n_terms.times():
            offset = pairs[term * 2]
            _add_products(sums, columns + pairs[term * 2 + 1], [each + offset for each in firsts])
        for place, total in zip(places, sums, strict=True):
            target[place] = total[0]


@formula
def _clear(
    target: Memory, tile: tuple[Index, Memory, Index], cleared: Memory, count: Index
) -> None:
    """Zero a tile's part of a costate, where `_apply_transpose` will skip or repeat entries."""
    (origin, starts, length), numbers = tile, _scalars(target)
    for place in length.times():
        for index in count.times():
            numbers[(origin + starts[place]) ^ cleared[index]] = numbers.zero


@formula
def _apply_transpose(
    target: Memory,
    costate: Memory,
    rows: Memory,
    tile: tuple[Index, Memory, Index],
    terms: tuple[Memory, Index],
    adds: Index,
) -> None:
    """Scatter l = R^T l' for one tile into `target`, or add it there if `adds` is 1."""
    (origin, starts, length), (pairs, n_terms), size = tile, terms, _n_accumulators(target)
    builder = target.builder
    spare = Memory(builder, cgutils.alloca_once(builder, target.item, size), target.item, 1)
    for places in _unrolled(length, size):
        firsts = [_scalars(target) + (origin + starts[place]) for place in places]
        sums = [Memory.local(target.zero) for _ in places]
        for row in (length * 0 + LANES).times():  # a loop over p that is not unrolled
            _add_products(sums, rows + row, [_scalars(costate + place) + row for place in places])
        for index, total in enumerate(sums):
            spare[index] = total[0]
        for is_added in (0, 1):  # emits two loops, of which `adds` picks one at run time
            for term in (n_terms * adds.equals(is_added)).times():
                offset, column = pairs[term * 2], pairs[term * 2 + 1]
                for index, first in enumerate(firsts):
                    value = _scalars(spare + index)[column]
                    first[offset] = first[offset] + value if is_added else value


@formula
def _add_matrix_gradient(
    gradient: Memory,
    state: Memory,
    costate: Memory,
    tile: tuple[Index, Memory, Index],
    terms: tuple[Memory, Index],
) -> None:
    """Add one tile's sum of c[x, q] l'[x, p] to gradient[q, p]."""
    (origin, starts, length), (pairs, n_terms), size = tile, terms, _n_accumulators(state)
    for group in (n_terms // size).times():
        own = [pairs + (group * size + term) * 2 for term in range(size)]
        firsts = [_scalars(state) + (origin + pair[0]) for pair in own]
        sums = [Memory.local(state.zero) for _ in own]
        for place in length.times():
            _add_products(sums, costate + place, [each + starts[place] for each in firsts])
        for pair, total in zip(own, sums, strict=True):
            gradient[pair[1]] = gradient[pair[1]] + total[0]


@formula
def _move(target: Memory, source: Memory, terms: tuple[Memory, Index], scatters: Index) -> None:
    """Gather the numbers at some places or, if `scatters` is 1, add to the numbers there."""
    (places, count), target, source = terms, _scalars(target), _scalars(source)
    for index in (count * scatters.equals(0)).times():
        target[index] = source[places[index]]
    for index in (count * scatters).times():
        target[places[index]] = target[places[index]] + source[index]


@kernel
def _address(job: Ref, index: int, offset: int, row: int, task: int, plane: int) -> int:
    array = job.arrays[index]
    return array.address + offset + row * array.row + task * array.task + plane * array.plane


@kernel
def _run(job: Ref, step: Ref, row: int, task: int, whole: int, part: int) -> None:
    """Run a step for one term of the product of jets: a[part] b[whole ^ part] goes to `whole`.

    a is the matrix, b is the state or costate, and `whole` and `part` are bitmasks that index their
    components. The term with `part` 0 comes first and overwrites the target, and the later terms
    add to it.
    """
    rest, indices = whole ^ part, job.indices
    source = _vectors_at(job, _address(job, step.source, step.source_offset, row, task, rest))
    target = _vectors_at(job, _address(job, step.target, step.target_offset, row, task, whole))
    if step.kind >= GATHER:
        if part == 0:
            _move(target, source, (indices + step.terms, step.n_terms), int(step.kind == SCATTER))
        return
    matrix = _vectors_at(job, _address(job, step.matrix, step.matrix_offset, row, task, part))
    state = _vectors_at(job, _address(job, step.state, step.state_offset, row, task, part))
    sums = _doubles_at(job, _address(job, step.gradient, step.gradient_offset, row, task, whole))
    walk, terms = indices + step.walk, (indices + step.terms, step.n_terms)
    first, last = 0, walk[0]
    if job.splits:
        first, last = share_of(last, task, job.tasks)
    for index in range(first, last):
        tile, begun = (
            (index_at(walk, index), indices + step.starts, step.length),
            index * step.length,
        )
        if step.kind == APPLY:
            _apply(target + begun, source, matrix, tile, terms, int(part > 0))
            continue
        if part == 0 and step.n_cleared:
            _clear(target, tile, indices + step.cleared, step.n_cleared)
        _apply_transpose(
            target, source + begun, matrix, tile, terms, int(part + step.n_cleared > 0)
        )
        _add_matrix_gradient(sums, state, source + begun, tile, terms)


def run_job(job: Ref) -> None:
    """The entry point of each thread, which claims tasks (shares of the job) until none is left."""
    while True:
        task = fetch_and_increment(fields_of(job))
        if task >= job.tasks:
            return
        first, last = share_of(job.rows, task, job.tasks)
        if job.splits:
            first, last = 0, 1
        for row in range(job.first_row + first, job.first_row + last):
            for index in range(job.n_steps):
                for whole, part, _ in product_terms(job.jets):
                    _run(job, job.steps[index], row, task, whole, part)
