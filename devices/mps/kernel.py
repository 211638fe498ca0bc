"""The compiled loops, which follow a list of instructions with a row in each SIMD lane."""

from __future__ import annotations

from qtorch.devices.jit.formula import Ref, formula, kernel, pointer_maker, words_of
from qtorch.devices.jit.jets import subsets
from qtorch.devices.jit.numerics import clear, cos_sin
from qtorch.devices.jit.records import ComplexLanes, RealLanes
from qtorch.devices.jit.values import Index, Memory
from qtorch.devices.jit.walks import count_up
from qtorch.devices.mps.job import ADD_CONTRACTION, CLEAR, CONTRACT, SINCOS, SPREAD

_reals_at = pointer_maker(RealLanes)
_pairs_at = pointer_maker(ComplexLanes)


@formula
def _contract(
    result: Memory, left: Memory, right: Memory, table: Memory, conjugates: Index, adds: Index
) -> None:
    """It works on 2 rows and 2 columns at once. A table repeats its last one to make that even."""
    rows = table + 3
    columns = rows + table[0] * 4
    inner = columns + table[1] * 4
    for i in table[0].times():
        lefts = [left + rows[i * 4 + 2 * half] for half in range(2)]
        for j in table[1].times():
            rights = [right + columns[j * 4 + 2 * half] for half in range(2)]
            places = [rows[i * 4 + a] + columns[j * 4 + b] for b in (1, 3) for a in (1, 3)]
            sums = [[Memory.local(result.zero) for _ in range(2)] for _ in places]
            for _ in adds.times():
                for place, (real, imag) in zip(places, sums, strict=True):
                    real[0], imag[0] = result[place].real, result[place].imag
            for is_conjugated in (0, 1):
                for k in (table[2] * conjugates.equals(is_conjugated)).times():
                    own = [each[inner[k * 2]] for each in lefts]
                    own = [each.conj() for each in own] if is_conjugated else own
                    others = (each[inner[k * 2 + 1]] for each in rights)
                    products = (a * b for b in others for a in own)
                    for product, (real, imag) in zip(products, sums, strict=True):
                        real[0], imag[0] = real[0] + product.real, imag[0] + product.imag
            for place, (real, imag) in zip(places, sums, strict=True):
                result[place] = real[0] + imag[0].times_i()


@formula
def _spread(
    numbers: Memory, targets: Memory, sources: Memory, weights: Memory, count: Index
) -> None:
    for index in count.times():
        target = targets[index]
        numbers[target] = numbers[target] + numbers[sources[index]] * weights[index]


@formula
def _sincos(pairs: Memory, angles: Memory, count: Index) -> None:
    for index in count.times():
        pairs[index * 2], pairs[index * 2 + 1] = cos_sin(angles[index])


@formula
def _turn(pairs: Memory, lower: Memory, tangents: Memory, count: Index) -> None:
    """Add i * tangent * lower to each pair."""
    for index in count.times():
        real, imag = index * 2, index * 2 + 1
        pairs[real] = pairs[real] - tangents[index] * lower[imag]
        pairs[imag] = pairs[imag] + tangents[index] * lower[real]


@formula
def _sincos_vjp(angles: Memory, pairs: Memory, cotangents: Memory, count: Index) -> None:
    for index in count.times():
        real, imag = index * 2, index * 2 + 1
        angles[index] = (
            angles[index] + pairs[real] * cotangents[imag] - pairs[imag] * cotangents[real]
        )


@kernel
def _run(job: Ref, step: Ref, first: int, plane: int) -> None:
    """Compute one component. The planes of its subsets have been."""
    reals, pairs, span = _reals_at(job, job.arena) + first, _pairs_at(job, job.arena), job.span
    own, kind, indices = reals + plane * span, step.kind, job.indices
    if kind == CLEAR:
        clear(own + step.result, step.length)
    elif kind == SPREAD:
        _spread(
            own, indices + step.result, indices + step.left, job.weights + step.table, step.length
        )
    elif kind == SINCOS and plane == 0:
        _sincos(own + step.result, own + step.left, step.length)
    else:
        for part in subsets(plane):
            here, there = part * span, (plane ^ part) * span
            if kind in (CONTRACT, ADD_CONTRACTION):
                _contract(
                    pairs + ((first + plane * span) // 2 + step.result),
                    pairs + ((first + here) // 2 + step.left),
                    pairs + ((first + there) // 2 + step.right),
                    indices + step.table,
                    step.conjugates,
                    int(kind == ADD_CONTRACTION or part > 0),
                )
            elif kind != SINCOS:
                left, right = reals + (here + step.left), reals + (there + step.right)
                _sincos_vjp(own + step.result, left, right, step.length)
            elif part & -plane:  # d exp(i t) = i dt exp(i t), along the plane's lowest unit
                lower, tangents = reals + (there + step.result), reals + (here + step.left)
                _turn(own + step.result, lower, tangents, step.length)


def run_job(job: Ref) -> None:
    while True:
        group = count_up(words_of(job))
        if group >= job.groups:
            return
        for index in range(job.length):
            for plane in range(job.jets):
                _run(job, job.instructions[index], group * job.jets * job.span, plane)
