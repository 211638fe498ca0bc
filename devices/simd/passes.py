"""Runs a pass, forwards or backwards, on each of a task's tiles."""

from __future__ import annotations

from qtorch.devices.jit.formula import Ptr, Ref, kernel
from qtorch.devices.jit.jets import product_terms
from qtorch.devices.jit.numerics import clear
from qtorch.devices.jit.walks import is_set, row_at, share_of
from qtorch.devices.simd import matrices, sweeps, tables
from qtorch.devices.simd.factors import accumulate_gradients, build_factors
from qtorch.devices.simd.sweeps import about_x, about_y, one, two


@kernel
def _exchange(setup: Ref, tile: Ptr, step: Ref) -> None:
    for index in range(setup.jets):
        plane = tile + index * setup.tile_stride
        sweeps.exchange(plane, setup.walks + step.walk, step.partner, step.slot)


@kernel
def _multiply_jets(work: Ref, tile: Ptr, step: Ref, sign: float) -> None:
    """Apply a step at any order, one term of the product at a time. A sign of -1 inverts it."""
    setup, jets = work.setup, work.setup.jets
    walk, members = setup.walks + step.walk, setup.walks + step.members
    for whole, left, right in product_terms(setup.jets):
        target = tile + whole * setup.tile_stride
        source = tile + right * setup.tile_stride
        coefficients = work.coefficients + (step.slot * jets + left)
        if step.kind == tables.DIAGONAL:
            kept = 1.0 if left else 0.0
            sweeps.add_diagonal(target, source, walk, members, coefficients, jets, sign, kept)
            continue
        matrix = sweeps.load_matrix(coefficients, jets)
        if sign < 0:
            matrix = sweeps.invert(matrix)
        if left:
            sweeps.add_block(target, source, walk, step.partner, matrix)
        else:
            sweeps.apply_blocks(target, walk, (step.partner,), (matrix,))


@kernel
def _overlap_jets(work: Ref, step: Ref) -> None:
    setup, jets = work.setup, work.setup.jets
    walk, members = setup.walks + step.walk, setup.walks + step.members
    for whole, left, right in product_terms(setup.jets):
        tile = work.tile + right * setup.tile_stride
        tiles = tile, work.cotile + left * setup.tile_stride
        overlaps = work.overlaps + (step.slot * jets + whole)
        if step.kind == tables.DIAGONAL:
            sweeps.add_diagonal_overlaps(tiles, walk, members, overlaps, jets)
        else:
            sweeps.add_block_overlaps(tiles, walk, step.partner, overlaps, jets)


@kernel
def _apply_steps(work: Ref, pass_: Ref) -> None:
    setup, tile, jets = work.setup, work.tile, work.setup.jets
    for index in range(pass_.first_step, pass_.last_step):
        if is_set(work.stop):
            return
        step = setup.steps[index]
        kind, walk = step.kind, setup.walks + step.walk
        partners, at = (step.partner, step.second_partner), work.coefficients + step.slot * jets
        if kind == tables.DENSE:
            matrices.multiply(work, tile, step, matrices.MATRIX)
        elif kind == tables.EXCHANGE:
            _exchange(setup, tile, step)
        elif jets == 2 and kind != tables.DIAGONAL:
            sweeps.apply_dual_block(tile, setup.tile_stride, walk, step.partner, at)
        elif jets > 1:
            _multiply_jets(work, tile, step, 1.0)
        elif kind == tables.TWO:
            sweeps.apply_blocks(tile, walk, partners, two(at))
        elif kind == tables.TWO_X:
            sweeps.apply_blocks(tile, walk, partners, about_x(two(at)))
        elif kind == tables.TWO_Y:
            sweeps.apply_blocks(tile, walk, partners, about_y(two(at)))
        elif kind == tables.ONE:
            sweeps.apply_blocks(tile, walk, partners, one(at))
        elif kind == tables.ONE_X:
            sweeps.apply_blocks(tile, walk, partners, about_x(one(at)))
        elif kind == tables.ONE_Y:
            sweeps.apply_blocks(tile, walk, partners, about_y(one(at)))
        else:
            sweeps.apply_diagonal(tile, walk, setup.walks + step.members, at)


@kernel
def _undo_steps(work: Ref, pass_: Ref) -> None:
    setup, tiles, jets = work.setup, (work.tile, work.cotile), work.setup.jets
    for index in range(pass_.last_step - 1, pass_.first_step - 1, -1):
        if is_set(work.stop):
            return
        step = setup.steps[index]
        kind, walk = step.kind, setup.walks + step.walk
        partners, at = (step.partner, step.second_partner), work.coefficients + step.slot * jets
        overlaps = work.overlaps + step.slot * jets
        if kind == tables.DENSE:
            matrices.undo(work, step)
        elif kind == tables.EXCHANGE:
            _exchange(setup, work.tile, step)
            _exchange(setup, work.cotile, step)
        elif jets == 2 and kind != tables.DIAGONAL:
            sweeps.undo_dual_block(tiles, setup.tile_stride, walk, step.partner, at, overlaps)
        elif jets > 1:
            _overlap_jets(work, step)
            _multiply_jets(work, work.tile, step, -1.0)
            _multiply_jets(work, work.cotile, step, -1.0)
        elif kind == tables.TWO:
            sweeps.undo_blocks(tiles, walk, partners, two(at), overlaps)
        elif kind == tables.TWO_X:
            sweeps.undo_blocks(tiles, walk, partners, about_x(two(at)), overlaps)
        elif kind == tables.TWO_Y:
            sweeps.undo_blocks(tiles, walk, partners, about_y(two(at)), overlaps)
        elif kind == tables.ONE:
            sweeps.undo_blocks(tiles, walk, partners, one(at), overlaps)
        elif kind == tables.ONE_X:
            sweeps.undo_blocks(tiles, walk, partners, about_x(one(at)), overlaps)
        elif kind == tables.ONE_Y:
            sweeps.undo_blocks(tiles, walk, partners, about_y(one(at)), overlaps)
        else:
            sweeps.undo_diagonal(tiles, walk, setup.walks + step.members, at, overlaps)


@kernel
def _copy_in(setup: Ref, tile: Ptr, tile_walk: int, state: Ptr, state_walk: int) -> None:
    for index in range(setup.jets):
        plane = tile + index * setup.tile_stride
        if setup.walks[tile_walk] < setup.tile_rows:  # the rows of sleeping wires are not stored
            clear(plane, setup.tile_rows)
        source = state + index * setup.state_rows
        sweeps.copy_rows(plane, setup.walks + tile_walk, source, setup.walks + state_walk)


@kernel
def _copy_out(setup: Ref, tile: Ptr, tile_walk: int, state: Ptr, state_walk: int) -> None:
    for index in range(setup.jets):
        plane, target = tile + index * setup.tile_stride, state + index * setup.state_rows
        sweeps.copy_rows(target, setup.walks + state_walk, plane, setup.walks + tile_walk)


@kernel
def run_pass(work: Ref, pass_: Ref, backwards: bool) -> None:
    setup = work.setup
    tiles = setup.walks + pass_.tiles
    first, last = share_of(tiles[0], work.share, work.shares)
    if first == last:
        return
    build_factors(work, pass_)
    for index in range(first, last):
        if is_set(work.stop):
            return
        row = row_at(tiles, index)
        state, costate = work.state + row, work.costate + row
        if backwards:
            _copy_in(setup, work.tile, pass_.tile_after, state, pass_.state_after)
            _copy_in(setup, work.cotile, pass_.tile_after, costate, pass_.state_after)
            _undo_steps(work, pass_)
            _copy_out(setup, work.tile, pass_.tile_before, state, pass_.state_before)
            _copy_out(setup, work.cotile, pass_.tile_before, costate, pass_.state_before)
        else:
            _copy_in(setup, work.tile, pass_.tile_before, state, pass_.state_before)
            _apply_steps(work, pass_)
            _copy_out(setup, work.tile, pass_.tile_after, state, pass_.state_after)
    if backwards:
        accumulate_gradients(work, pass_)
