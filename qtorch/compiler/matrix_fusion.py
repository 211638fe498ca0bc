"""Gate fusion: multiplies neighbouring gates into one matrix on up to four wires.

Gates U_1, ..., U_m that act on k wires in all become U = U_m ... U_1, of shape (2**k, 2**k), if

    sum of the gates' costs >= gain * MATRIX_COSTS[k],

where a cost counts vector instructions per amplitude, MATRIX_COSTS[k] is that of a dense matrix,
and the gain is CONSTANT_GAIN or VARYING_GAIN below. Constant gates give a ConstantMatrix, which is
multiplied out here in NumPy. If any gate depends on an input (an array that is given at each call),
the result is a FusedMatrix: a list of factors that torch multiplies at each call
(devices/products.py).

`gate_fuser.py` has the greedy search for the groups. `exponentiate`, below, turns an Evolution (the
exponential of a Pauli sum) on few wires into the same two kinds of matrix.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from qtorch.compiler.fusion_tables import MATRIX_COSTS, FusionCandidate, FusionGroup, GateFusionJob
from qtorch.devices import ir
from qtorch.devices.algebra.paulis import PAULIS, mask_of, matrix_of, phase_of
from qtorch.devices.dense.schedule import MOST_WIRES
from qtorch.devices.embedding import embedding, pauli_masks, walsh_tables
from qtorch.devices.jit.loader import run_planner
from qtorch.devices.jit.records import address_of, blank, column, pack

ONE_QUBIT_COST, MULTI_RZ_COST = 9, 1.5
"""The costs of a FusedOneQubitGate (a run of rotations on one wire) and of a MultiRZ (a rotation
about Z...Z), in the unit of MATRIX_COSTS."""

CONSTANT_GAIN, VARYING_GAIN = 1.1, 1.5
"""The factor by which gates must cost more than their matrix, to be fused. It is larger for a
matrix that depends on the inputs, whose gradient must be accumulated too."""

FEWEST_WIRES = 10
"""On fewer wires, the search pays only for a circuit that already has a ConstantMatrix."""

WORTH_BUILDING = 1 << 24
"""The cost of building matrices in torch at each call. Gates that depend on the inputs are fused
only if they save this much, summed over a state's amplitudes."""

SMALL_EVOLUTION = 4
"""On more wires, applying an Evolution as a series is cheaper than building its matrix, unless it
has at least half of all 4**wires Pauli strings."""

WIDEST_CONSTANT_EVOLUTION = 8
"""A constant Evolution on up to this many wires is exponentiated once, here."""

_VARYING = ir.InputMatrix, ir.FusedMatrix
_MATRICES = {ir.ConstantMatrix, *_VARYING}


def _is_constant(operation: ir.Operation) -> bool:
    # This is the commonest kind, and its first rotation usually settles the question.
    if type(operation) is ir.FusedOneQubitGate:
        return not (
            operation.rotations[0].angle.terms or any(t.angle.terms for t in operation.rotations)
        )
    if isinstance(operation, _VARYING):
        return False
    return type(operation) is ir.XGate or not any(angle.terms for angle in ir.angles_of(operation))


def _describe_for_fuser(operation: ir.Operation, n_wires: int) -> tuple[int, float, bool]:
    """Return the `wires`, `cost` and `varies` of the FusionGroup that has only this operation."""
    if type(operation) is ir.XGate:
        control = 0 if operation.control is None else 1 << operation.control
        return 1 << operation.target | control, 0, False
    varies = not _is_constant(operation)
    if type(operation) is ir.FusedOneQubitGate and not operation.controls:
        return 1 << operation.target, ONE_QUBIT_COST, varies
    # A postselection renormalises, which undoes earlier changes of the norm on any wire. So it is a
    # barrier on every wire.
    if isinstance(operation, ir.Postselection):
        return (1 << n_wires) - 1, math.inf, varies
    cost = math.inf
    if 0 < len(operation.wires) < len(MATRIX_COSTS):
        if isinstance(operation, ir.MultiRZ):
            cost = MULTI_RZ_COST
        elif isinstance(operation, ir.FusedOneQubitGate):
            cost = ONE_QUBIT_COST / 2 ** len(operation.controls)
        elif isinstance(operation, ir.ConstantMatrix | ir.InputMatrix | ir.FusedMatrix):
            cost = MATRIX_COSTS[len(operation.targets)] / 2 ** len(operation.controls)
    # Classical wires are left out. Operations on them never fuse, so they keep their order.
    return mask_of([wire for wire in operation.wires if wire < n_wires]), cost, varies


def _find_groups(program: ir.Program, may_vary: bool) -> tuple[list[list[ir.Operation]], float]:
    """Run the gate fuser. Gates that depend on the inputs take part only if `may_vary`.

    Returns:
        The groups of operations in execution order, or [] if nothing fuses; and the cost per
            amplitude that is saved by the groups which depend on the inputs.
    """
    operations, count, n_wires = program.operations, len(program.operations), program.n_wires
    records = []
    for position, operation in enumerate(operations):
        wires, cost, varies = _describe_for_fuser(operation, n_wires)
        records.append(
            (wires, cost if may_vary or not varies else math.inf, varies, position, 0, -1)
        )
    groups, order, following = pack(FusionGroup, records), array("q", range(count)), blank(count)
    # The kernel indexes a table by these wires, and checks no bounds.
    assert not max(column(groups, FusionGroup, "wires"), default=0) >> n_wires
    tables = groups, order, following, blank(count, FusionCandidate), blank(n_wires)
    fields: list[Any] = [*map(address_of, tables), n_wires, count, CONSTANT_GAIN, VARYING_GAIN]
    job = run_planner("qtorch.compiler.gate_fuser", GateFusionJob(*fields))
    result, lasts = [], column(groups, FusionGroup, "last")
    for position in order[: job.n_groups] if job.n_groups < count else ():
        result.append([operations[position]])
        last = lasts[position]
        while position != last:
            result[-1].append(operations[position := following[position]])
    return result, job.varying_saving


def _factors(operation: ir.Operation) -> list[ir.Factor]:
    """Return the operation as factors of a FusedMatrix, in the order in which they act."""
    if rotations := ir.gadgets_of(operation):
        return [ir.Evolution((*dict(word),), (word,), (t,), on) for word, t, on in rotations]
    if isinstance(operation, ir.XGate):
        controls = () if operation.control is None else ((operation.control, 1),)
        return [ir.ConstantMatrix(operation.targets, PAULIS[1], controls)]
    if isinstance(operation, ir.FusedMatrix):
        return [f._replace(controls=operation.controls + f.controls) for f in operation.factors]
    assert isinstance(operation, ir.Factor)
    return [operation]


def constant_matrix(factor: ir.Factor) -> np.ndarray:
    """Return the matrix of a factor that depends on no input, without its controls.

    An Evolution gives exp(-i sum_j angle_j P_j / 2) for its Pauli strings P_j, by diagonalising the
    sum.

    Returns:
        A complex array of shape (2**k, 2**k), for the factor's k targets.
    """
    if isinstance(factor, ir.ConstantMatrix):
        return factor.matrix
    assert isinstance(factor, ir.Evolution)
    if len(factor.words) == 1:
        pauli = matrix_of("".join(dict(factor.words[0]).get(w, "I") for w in factor.targets))
        half = factor.angles[0].offset / 2
        return math.cos(half) * np.eye(len(pauli)) - 1j * math.sin(half) * pauli
    size = 1 << len(factor.targets)
    weights, (walsh, entries) = np.zeros((size, size), complex), walsh_tables(size)
    for (x_mask, z_mask), angle in zip(pauli_masks(factor), factor.angles, strict=True):
        weights[x_mask, z_mask] += phase_of(x_mask, z_mask).conjugate() * angle.offset / 2
    values, vectors = np.linalg.eigh((weights @ walsh).ravel()[entries].reshape(size, size))
    return vectors * np.exp(-1j * values) @ vectors.conj().T


def _as_one_matrix(group: Sequence[ir.Operation]) -> ir.Operation:
    """Return a group's product, in which consecutive constant factors are multiplied out."""
    if len(group) == 1:
        return group[0]
    wires, factors = tuple(sorted({w for each in group for w in each.wires})), list[ir.Factor]()
    for factor in (factor for each in group for factor in _factors(each)):
        if _is_constant(factor):
            matrix = np.append(constant_matrix(factor), [0, 1])[embedding(factor, wires)]
            if factors and isinstance(factors[-1], ir.ConstantMatrix):
                matrix = matrix @ constant_matrix(factors.pop())
            factor = ir.ConstantMatrix(wires, matrix)
        factors.append(factor)
    return factors[0] if all(map(_is_constant, group)) else ir.FusedMatrix(wires, tuple(factors))


def may_fuse(program: ir.Program) -> bool:
    n_wires = program.n_wires
    return n_wires <= MOST_WIRES and (n_wires >= FEWEST_WIRES or ir.ConstantMatrix in program.kinds)


def fuse_matrices(program: ir.Program) -> tuple[ir.Operation, ...]:
    """Return the program's operations, with matrices in place of the groups for which that pays."""
    n_wires, operations = program.n_wires, program.operations
    highest_cost = max(MATRIX_COSTS) if program.kinds & _MATRICES else ONE_QUBIT_COST
    groups, saving = None, 0.0
    if highest_cost * len(operations) << n_wires >= WORTH_BUILDING:
        groups, saving = _find_groups(program, may_vary=True)
    if groups is None or saving * 2**n_wires < WORTH_BUILDING:
        if not any(type(each) is not ir.XGate and _is_constant(each) for each in operations):
            return operations
        groups, _ = _find_groups(program, may_vary=False)
    return tuple(map(_as_one_matrix, groups)) or operations


def _is_wide(evolution: ir.Evolution) -> bool:
    return bool(4 ** len(evolution.targets) > max(4**SMALL_EVOLUTION, 2 * len({*evolution.words})))


def exponentiate(
    operations: Iterable[ir.Operation], has_series: bool, has_matrices: bool = True
) -> Iterator[ir.Operation]:
    """Turn each Evolution into a matrix.

    Wide ones stay if `has_series` is set, which says that the simulator applies them as a series.
    Without `has_matrices`, so do all that depend on the inputs.
    """
    for each in operations:
        if isinstance(each, ir.Conditional):
            yield each._replace(operations=tuple(exponentiate(each.operations, has_series)))
        elif not isinstance(each, ir.Evolution) or (
            has_series and (_is_wide(each) or not (has_matrices or _is_constant(each)))
        ):
            yield each
        elif len(each.targets) <= WIDEST_CONSTANT_EVOLUTION and _is_constant(each):
            yield ir.ConstantMatrix(each.targets, constant_matrix(each), each.controls)
        else:
            yield ir.FusedMatrix(
                each.targets, (each._replace(controls=(), scaling=()),), each.controls
            )
