"""Splits each readout into a mean over quantum trajectories, and postprocessing by torch.

A readout is a requested output. A trajectory is one sampled statevector psi, and the density matrix
rho is the mean of |psi><psi|. A wire is a qubit or a classical bit, and among a readout's k wires
the first is the most significant. Each readout gives these real numbers for each row, which is one
element of the batch:

    Expectations            trace(rho H) for each Pauli sum H       (sums,)
    Probabilities           the distribution of the k wires         (2**k,)
    ReducedDensityMatrix    rho, traced over all other wires        (2**k, 2**k, 2)
    Moments                 trace(rho O**j) for j = 1..count        (observables O, count)

The last axis of 2 is (real, imaginary). The first three are averaged over the trajectories, and
Moments are computed from the mean ReducedDensityMatrix of their observables' wires. Means have the
shape (rows, 1, size), where `size` is a shape above, flattened. The program's inputs have the shape
(rows or 1, 1, their length). The axis of length 1 is that of jets (derivative components).

A wire's readout error reads 0 as 1 with the probability p0, and 1 as 0 with p1. Its confusion
matrix is C[read, true] = [[1 - p0, p1], [p0, 1 - p1]]. It is not sampled, but applied to the means:

    Probabilities    (a, b) -> C (a, b), for the probabilities a and b of the wire's 0 and 1
    Expectations     P -> (1 - p0 - p1) P + (p1 - p0) I, for the Pauli operator P on the wire

Readout error does not affect a ReducedDensityMatrix. Moments never meet one, because
measure/moments.py then asks for Pauli strings instead, or raises. simulator.py describes the whole
method.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, moments
from qtorch.devices.angles import AngleMap
from qtorch.devices.tensors import add_up, constant, take, to_complex

ReadoutErrors = Mapping[int, tuple[ir.Angle, ...]]
"""(p0, p1) for each wire that has a readout error."""

Postprocess = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""From a mean (rows, 1, size) and the program's inputs to a readout's output.

The result's first axis is the rows. Its other axes vary, but flatten to the readout's numbers in
order, and the caller reshapes them.
"""


def without_final_measurements(
    program: ir.Program,
) -> tuple[list[ir.Operation], dict[int, int], ReadoutErrors]:
    """Take the ir.ReadoutError operations and the final measurements out of the operations.

    A measurement is final if it has no condition, no later operation uses its qubit or its bit, and
    no readout reads its qubit. Its bit is then read from its qubit in the final state, and needs no
    sampling.

    Returns:
        The remaining operations, the qubit to read for each such bit, and each qubit's (p0, p1),
        which come from the operations that were taken out.
    """
    used = {w for each in program.readouts for w in ir.read_wires(each) if w < program.n_wires}
    kept, wires, readout_errors = [], {}, dict(program.readout_errors)
    for operation in reversed(program.operations):
        if isinstance(operation, ir.ReadoutError):
            continue
        is_final = isinstance(operation, ir.MeasureOrReset) and used.isdisjoint(operation.wires)
        if isinstance(operation, ir.MeasureOrReset) and is_final and operation.bit is not None:
            wires[operation.bit], readout_errors[operation.wire] = operation.wire, operation.angles
        else:
            kept.append(operation)
        used.update(operation.wires)
    return kept[::-1], wires, {wire: angles for wire, angles in readout_errors.items() if angles}


def flip_probabilities(
    readout_errors: ReadoutErrors, wires: Sequence[int]
) -> Callable[[Sequence[Tensor], Tensor], Tensor]:
    """Return a function that gives the wires' p0 and p1, of shape (rows or 1, wires, 2).

    Its arguments are the inputs, and a tensor whose dtype and device the result takes.
    """
    angles = AngleMap([angle for wire in wires for angle in readout_errors[wire]])
    return lambda inputs, like: angles.apply(inputs, 1, like.dtype, like.device)[:, 0].unflatten(
        -1, (len(wires), 2)
    )


def _expectations(
    readout: ir.Expectations, readout_errors: ReadoutErrors
) -> tuple[ir.Readout, Postprocess]:
    """Readout error turns each Pauli string into a weighted sum of its substrings.

    The mean is then (rows, 1, distinct substrings), and the output is (rows, 1, sums).
    """
    wires = sorted(readout_errors.keys() & ir.read_wires(readout))
    if not wires:
        return readout, lambda values, _: values
    ranks, words = {wire: rank for rank, wire in enumerate(wires)}, dict[ir.PauliString, int]()

    def choices(wire: int, letter: str) -> list[tuple[ir.PauliString, tuple[int, ...]]]:
        if wire not in ranks:
            return [(((wire, letter),), ())]
        kept: list[tuple[ir.PauliString, tuple[int, ...]]] = [
            (((wire, letter),), (2 * ranks[wire],))
        ]
        return (
            kept if len(set(readout_errors[wire])) == 1 else [*kept, ((), (2 * ranks[wire] + 1,))]
        )

    terms, factors = [], []
    for owner, each in enumerate(readout.sums):
        for weight, word in each:
            for parts in product(*[choices(*pair) for pair in word]):
                part = tuple(pair for pairs, _ in parts for pair in pairs)
                terms.append((owner, words.setdefault(part, len(words)), weight))
                factors.append(tuple(place for _, places in parts for place in places))
    owners, places, weights = map(np.array, zip(*terms, strict=True))
    table, flip_probs = moments.product_table(factors), flip_probabilities(readout_errors, wires)

    def postprocess(values: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        of_zero, of_one = flip_probs(inputs, values).unbind(-1)
        scales = torch.stack([1 - of_zero - of_one, of_one - of_zero], -1).flatten(1)[:, None]
        scales = moments.multiply_entries(scales, table)
        scales = scales * constant(weights, values.dtype, values.device)
        return add_up(take(values, places) * scales, owners, readout.size)

    return ir.Expectations(tuple(((1.0, word),) for word in words)), postprocess


def bits_first(wires: Sequence[int], n_wires: int) -> tuple[int, ...]:
    """Return the classical wires and then the qubits, each in the given order."""
    return tuple(sorted(wires, key=lambda wire: wire < n_wires))


def _probabilities(
    wires: Sequence[int], n_wires: int, readout_errors: ReadoutErrors
) -> tuple[ir.Readout, Postprocess]:
    """The mean lists the bits first. The output restores the order of `wires`, and applies C."""
    order, faulty = bits_first(wires, n_wires), [wire for wire in wires if wire in readout_errors]
    flip_probs = flip_probabilities(readout_errors, faulty)

    def postprocess(values: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        rows = values.shape[0]
        if order != tuple(wires):
            entries = np.arange(1 << len(wires)).reshape([2] * len(wires))
            values = take(values, entries.transpose([*map(order.index, wires)]).ravel())
        for wire, flip in zip(faulty, flip_probs(inputs, values).unbind(1), strict=True):
            place = wires.index(wire)
            zero, one = values.reshape(rows, 1 << place, 2, 1 << len(wires) - 1 - place).unbind(2)
            flow = flip[:, 0, None, None] * zero - flip[:, 1, None, None] * one
            values = torch.stack([zero - flow, one + flow], 2)
        return values

    return ir.Probabilities(order), postprocess


def _moments(readout: ir.Moments) -> tuple[ir.Readout, Postprocess]:
    """The mean is (rows, 1, 2 * 4**k) in pairs, and the output is (rows, observables * count)."""
    density = ir.ReducedDensityMatrix(tuple(sorted(ir.read_wires(readout))) or (0,))

    def postprocess(pairs: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        rho = to_complex(pairs[:, 0]).unflatten(1, density.shape[:2])
        return moments.of_density(rho, density.wires, readout, inputs)

    return density, postprocess


def reduce(program: ir.Program) -> tuple[ir.Program, list[Postprocess]]:
    """Return the program whose readouts are averaged, and the postprocessing of each output."""
    operations, moved, readout_errors = without_final_measurements(program)
    pairs: list[tuple[ir.Readout, Postprocess]] = []
    for index, readout in enumerate(program.readouts):
        if isinstance(readout, ir.Expectations):
            pairs.append(_expectations(readout, readout_errors))
        elif isinstance(readout, ir.Moments):
            pairs.append(_moments(readout))
        elif isinstance(readout, ir.Probabilities):
            own = moved if index in program.final_readouts else {}
            wires = [own.get(wire, wire) for wire in readout.wires]
            pairs.append(_probabilities(wires, program.n_wires, readout_errors))
        else:
            pairs.append((readout, lambda values, _: values))
    readouts = tuple(readout for readout, _ in pairs)
    if len(operations) < len(program.operations) or readouts != program.readouts:
        program = replace(program, operations=tuple(operations), readouts=readouts)
    return program, [postprocess for _, postprocess in pairs]
