"""The pass pipeline: lowers a translated Program to a simulator's operations, and optimises it.

A Program is a circuit as `translate.py` makes it: input arrays, operations and readouts (its
outputs). Its gates are whole, that is, as the circuit wrote them, and `ir.STRUCTURED` lists their
kinds. Lowering rewrites a gate as simpler gates. `compile_for` runs these passes, in this order:

1. Merge commuting Pauli rotations (merge_rotations.py), and lower the whole gates that the
   simulator lacks (devices/ir/lowering.py).
2. Rewrite the other kinds that it lacks: StatePreparations as a start state, PauliGadgets
   (rotations about wide Pauli strings) as CNOT ladders, and measurements by deferring them
   (defer.py). Evolutions (exponentials of Pauli sums) become matrices, except for wide ones that
   the simulator runs itself.
3. Optimise by peephole passes (peephole.py).
4. Absorb the last gates into the observables (absorb.py), if the state is pure and is read only at
   the end, and the method of differentiation is not parameter shift, which shots imply.
5. Fuse gates into matrices, if the simulator gains from that (matrix_fusion.py).

Steps 3 and 4 are left out for a simulator that truncates after each gate, whose result they would
change. Each step maps a Program to a Program, and the results are cached on the Program that was
given.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from qtorch.compiler.absorb import absorb_final_rotations, absorb_final_x_gates
from qtorch.compiler.defer import defer
from qtorch.compiler.matrix_fusion import exponentiate, fuse_matrices, may_fuse
from qtorch.compiler.merge_rotations import merge_rotations
from qtorch.compiler.peephole import run_peephole_passes
from qtorch.devices import ir
from qtorch.devices.ir.lowering import join_conditionals, lower_operations, split_conditionals

REWRITTEN = frozenset(
    {ir.PauliGadget, ir.Evolution, ir.StatePreparation, ir.MeasureOrReset, ir.Conditional}
)
"""The kinds of operation that `compile_for` can rewrite as others, beside those in STRUCTURED."""

NOISE = *get_args(ir.Channel), ir.Lindblad, ir.MixedPreparation, ir.ReadoutError

_RESET_KRAUS = np.array([[[1, 0], [0, 0]], [[0, 1], [0, 0]]], complex)


def _lower(program: ir.Program, lacking: frozenset[type]) -> ir.Program:
    operations: Sequence[ir.Operation] = program.operations
    if has_conditions := ir.Conditional in program.kinds:
        operations = [*split_conditionals(operations)]
    # For parameter shift, `translate` merged the rotations while they still shared their angles.
    if ir.PauliRotation in lacking and program.shifts is None:
        operations = merge_rotations(operations)
    operations = lower_operations(operations, lacking)
    if has_conditions:
        operations = join_conditionals(operations)
    return replace(program, operations=tuple(operations))


def lower(program: ir.Program, accepted: frozenset[type] = frozenset()) -> ir.Program:
    """Lower the STRUCTURED kinds of operation that are not `accepted`. The result is cached."""
    lacking = ir.STRUCTURED - accepted
    if lacking.isdisjoint(program.kinds):
        return program
    return program.derive((_lower, lacking), lambda: _lower(program, lacking))


def _with_start(program: ir.Program) -> ir.Program:
    """Replace the StatePreparations by one start state, of shape (2**n_wires, 2).

    The last axis holds the real and the imaginary part. That state takes the place of the first
    preparation's input, and `qnode/program_runner.py` builds it.
    """
    start, sizes = program.preparations[0].source, list(program.input_sizes)
    sizes[start] = 2 << program.n_wires
    others = tuple(each for each in program.operations if not isinstance(each, ir.StatePreparation))
    return replace(program, input_sizes=tuple(sizes), operations=others, start=start)


def _smaller_side(readout: ir.Readout, n_wires: int) -> ir.Readout:
    """Trace out the larger side of a bipartition, if only the spectrum is needed.

    By the Schmidt decomposition, the two reduced density matrices of a pure state have the same
    nonzero eigenvalues.
    """
    if isinstance(readout, ir.ReducedDensityMatrix) and readout.only_spectrum:
        others = tuple(sorted(set(range(n_wires)) - set(readout.wires)))
        return replace(readout, wires=min(readout.wires, others, key=len))
    return readout


def resets_as_channels(program: ir.Program) -> bool:
    """Return whether a program's resets become Kraus channels, for a simulator that lacks them.

    Nothing can be deferred past noise, so that is the only way with noise, if nothing is measured.
    """
    return not program.n_bits and not program.kinds.isdisjoint(NOISE)


def _as_channel(operation: ir.Operation) -> ir.Operation:
    is_reset = isinstance(operation, ir.MeasureOrReset)
    return ir.Kraus(operation.targets, _RESET_KRAUS) if is_reset else operation


def _compile(program: ir.Program, removed: frozenset[type], keeps_gates: bool) -> ir.Program:
    if ir.StatePreparation in removed:
        program = _with_start(program)
    if ir.PauliGadget in removed:
        ladders = lower_operations(program.operations, {ir.PauliGadget})
        program = replace(program, operations=tuple(ladders))
    if ir.MeasureOrReset in removed and resets_as_channels(program):
        program = replace(program, operations=tuple(map(_as_channel, program.operations)))
    elif ir.MeasureOrReset in removed:
        program = defer(program)
    operations, readouts = program.operations, program.readouts
    if ir.Evolution in program.kinds:
        operations = tuple(exponentiate(operations, ir.Evolution not in removed, not keeps_gates))
    # An operation without wires is a global phase, which only Amplitudes can show.
    if ir.Amplitudes not in program.readout_kinds and program.kinds - {
        ir.FusedOneQubitGate,
        ir.XGate,
    }:
        operations = tuple(operation for operation in operations if operation.wires)
    # Under parameter shift, a bipartition's other side must not be used if it would include the
    # ancillas of deferred measurements. No gate's shift rule allows for their coherences.
    if program.is_pure and not (program.outcome_wires and program.shifts is not None):
        readouts = tuple(_smaller_side(readout, program.n_wires) for readout in readouts)
    if keeps_gates:
        return replace(program, operations=operations, readouts=readouts)
    fused = replace(program, operations=run_peephole_passes(operations), readouts=readouts)
    # With shots, the Pauli strings as written decide which of them are measured together.
    if program.is_pure and program.shifts is None and ir.Snapshot not in program.kinds:
        # A simulator that needs its PauliGadgets lowered holds no matrix-product state, so half of
        # a CNOT ladder cannot raise a bond dimension.
        fused = absorb_final_rotations(
            absorb_final_x_gates(fused, splits_gates=ir.PauliGadget in removed)
        )
    return fused


def compile_for(
    program: ir.Program,
    accepted: frozenset[type],
    fuses_matrices: bool = False,
    keeps_gates: bool = False,
) -> ir.Program:
    """Return the program, lowered and optimised for one simulator. It is cached.

    Args:
        program: As `translate` returns it, or already lowered.
        accepted: The kinds of operation that the simulator runs. Others are rewritten if possible.
        fuses_matrices: Whether to fuse neighbouring gates into dense matrices.
        keeps_gates: Whether to leave out the passes that merge gates or move them.
    """
    program = lower(program, accepted)
    removed = program.kinds & (REWRITTEN - accepted)
    fused = program.derive(
        (_compile, removed, keeps_gates), lambda: _compile(program, removed, keeps_gates)
    )
    if not (fuses_matrices and may_fuse(fused)):
        return fused
    return fused.derive(fuse_matrices, lambda: replace(fused, operations=fuse_matrices(fused)))
