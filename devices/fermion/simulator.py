"""Full configuration interaction for circuits that conserve particles: the "fermion" simulator.

If the gates conserve the number of particles of each spin, the state is a matrix
C[alpha string, beta string] (sector.py). Every gate and every term of an observable is a transition
(transitions.py), whose pairs of determinants are a product of two short lists. So nothing that is
stored grows with the gates times the amplitudes. recognition.py finds the transitions in a program,
however it was written, and run.py runs them and their gradient. Small sectors run from tables
(tabulated.py).

The kernel computes the expectations of Pauli sums and, for a variance, their products with the
state. torch computes the other readouts from the state (../subspace).

Inputs and outputs are real, of shape (rows or 1, jets, size), as in ../simulator.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, memory, moments
from qtorch.devices.fermion import job
from qtorch.devices.fermion.launcher import Tiling, count_threads
from qtorch.devices.fermion.observables import sums_on
from qtorch.devices.fermion.plan import FermionPlan, find_plan, plan_of, sums_of
from qtorch.devices.fermion.readouts import PhasedState, SectorImage
from qtorch.devices.fermion.run import FermionRun, Read
from qtorch.devices.fermion.tabulated import CALL_SECONDS, SPARSE, is_tabulated, tabulated
from qtorch.devices.fermion.transitions import MOST_WIRES
from qtorch.devices.overlaps import gram_seconds
from qtorch.devices.simulator import ADJOINT, CPU, SHIFT, Capabilities, Cost, KernelCall, Task
from qtorch.devices.subspace.simulator import SubspaceSimulator
from qtorch.devices.tensors import as_arrays, as_rows, from_portions, portions, take_rows

FEWEST_WIRES = 10
"""On fewer wires, a dense statevector is as fast, so "auto" does not try this simulator."""

WORKING_BYTES = 128 << 20
"""A batch runs in portions of about this size, or of 16 times that if it may share a series.
Its final state is kept for the backward pass only if it is a single portion."""

_PAIR_SECONDS = {True: 1.2e-9, False: 4e-10}
"""The time to rotate a pair of real numbers, in short scalar loops, and otherwise."""

_QUICK_SECONDS = 0.02
"""Planning a molecule for any other simulator takes longer than many steps of this time."""

_LABEL_BYTES = 64
"""What it takes for each slot to list and sort the labels."""

_GATES = frozenset({*get_args(ir.Gate), *ir.STRUCTURED, ir.PauliGadget, ir.Evolution, ir.Snapshot})


class _KernelPart(NamedTuple):
    """The kernel's share of a program whose readouts it does not all compute."""

    program: ir.Program
    """At each moment it reads the Pauli sums, an image for each observable of `tables`, and
    then the state, if there is any other readout than Pauli sums."""
    tables: dict[int, list[np.ndarray]]
    """For each Moments that is made from images, by its index, each observable's product_table."""


def _image_terms(
    readout: ir.Readout, plan: FermionPlan
) -> list[tuple[ir.Expectations, np.ndarray]]:
    """Return the observables of a Moments, if the kernel can apply them all, and otherwise []."""
    found = []
    for terms in readout.observables if isinstance(readout, ir.Moments) else ():
        (matrices, sums, table), *others = moments.group_terms(terms)
        if matrices or others:
            return []
        own = sums_on(expectations := ir.Expectations(sums), plan.sector)
        if not (own.is_conserving and (own.is_real or plan.planes == 2)):
            return []
        found.append((expectations, table))
    return found


def _needs_state(program: ir.Program, indices: Sequence[int]) -> bool:
    return not all(isinstance(program.readouts[index], ir.Expectations) for index in indices)


def _kernel_part(program: ir.Program) -> _KernelPart:
    def make() -> _KernelPart:
        plan, sizes, tables = plan_of(program), list(program.input_sizes), dict[int, Any]()
        count, by_moment = plan.planes * plan.sector.size, list[list[ir.Readout]]()
        state = PhasedState if ir.Amplitudes in program.readout_kinds else ir.StateBuffer
        for indices in program.moments:
            by_moment.append(readouts := list[ir.Readout]())
            for index in indices:
                if isinstance(readout := program.readouts[index], ir.Expectations):
                    readouts.append(readout)
                for sums, table in _image_terms(readout, plan):
                    readouts.append(SectorImage(count, sums, len(sizes)))
                    sizes.append(sums.size)
                    tables.setdefault(index, []).append(table)
            readouts += [state(count)] * _needs_state(program, indices)
        part = replace(program.with_moments(by_moment), input_sizes=tuple(sizes))
        part.derive(FermionPlan, lambda: plan)
        return _KernelPart(part, tables)

    return program.derive(_KernelPart, make)


def _portions(task: Task, plan: FermionPlan) -> list[slice]:
    numbers = plan.planes * plan.sector.size + plan.offsets[-1] + 4 * plan.n_gates
    numbers += sum(4 * each.n_terms for each in sums_of(task.program) if each)
    working = WORKING_BYTES * (
        16 if any(each.half_time.shape[0] for each in plan.evolutions) else 1
    )
    return portions(task.rows, working // (8 * task.jets * numbers))


def _start(
    task: Task, inputs: Sequence[np.ndarray], rows: slice, read: Read | None = None
) -> FermionRun:
    part = task._replace(rows=rows.stop - rows.start)
    return FermionRun(plan_of(task.program), part, take_rows(inputs, rows), read)


class FermionSimulator(SubspaceSimulator):
    """A state of fixed numbers of particles, with exact derivatives of every order."""

    name = "fermion"
    capabilities = Capabilities(
        {ADJOINT: _GATES, SHIFT: _GATES},
        frozenset(get_args(ir.Readout)),
        devices=("cpu",),
        operation_seconds=0,
        adjoint_ops=_GATES | {ir.Expectations, ir.StateBuffer, PhasedState, SectorImage},
        has_shots=True,
        keeps_gates=True,
        conserves_particles=True,
    )

    def count_slots(self, program: ir.Program) -> int:
        return plan_of(program).planes * plan_of(program).sector.size

    def labels(self, program: ir.Program, moment: int) -> np.ndarray:
        return plan_of(program).labels

    def final_slots(self, task: Task, inputs: Sequence[Tensor]) -> Tensor:
        given = as_arrays(task, inputs, task.program.input_sizes)
        return torch.from_numpy(_start(task, given, slice(0, task.rows)).state).flatten(1)

    def describe_memory(self, program: ir.Program) -> str:
        sector = plan_of(program).sector
        return f"the {sector.size:,} amplitudes of {sector.describe()}"

    def explain_note(self, task: Task) -> str:
        kind = "real" if plan_of(task.program).planes == 1 else "complex"
        return f"it holds {self.describe_memory(task.program)}, as {kind} numbers"

    def skip_reason(
        self, job: Task, compiled: Callable[[], ir.Program], seconds_to_beat: float = math.inf
    ) -> str | None:
        if not FEWEST_WIRES <= job.program.n_wires <= MOST_WIRES:
            return f"it is tried on {FEWEST_WIRES} to {MOST_WIRES} wires"
        if isinstance(plan := find_plan(compiled()), str):
            return plan
        return None if plan.n_moving and plan.sector.size > 1 else "no gate moves a particle"

    def is_decisive(self, task: Task, step: Cost) -> bool:
        """Return True for a molecule, whose terms join all wires, if it fills its sector."""
        plan, program = plan_of(task.program), task.program
        distinct = {id(each): each for each in program.readouts}.values()
        n_terms = sum(len(terms) for each in distinct for terms in getattr(each, "sums", ()))
        n_wires = program.n_wires
        is_filled = 2 * plan.n_moving > n_wires**2 and plan.moved_wires >= n_wires - 2
        return n_terms > n_wires**2 and (is_filled or step.seconds < _QUICK_SECONDS)

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        program, jets, itemsize = task.program, task.jets, task.dtype.itemsize
        plan = plan_of(program)
        slots, size = self.count_slots(program), plan.sector.size
        copies = 1 + bool(gradient) + (3 * bool(gradient or jets > 1) if plan.rotations else 0)
        is_shared = task.rows > 1 and plan.find_shared_series(task.shared) is not None
        copies += (4 if is_shared else 10 if gradient else 6) * bool(plan.evolutions)
        is_direct = program.shots is None and self.kernel_covers(task)
        least = slots * (copies * jets * itemsize + (0 if is_direct else _LABEL_BYTES))
        if least > memory.ALWAYS_FITS and least > memory.free_bytes(CPU):
            return Cost(1e-9 * task.rows * plan.gate_pairs, least)
        rows, reading, kernel = task.rows, Cost(0, 3 * task.output_bytes), task
        if program.shots is not None:
            rows = min(rows, self.rows_at_once(program))
            reading = self.estimate_readouts(task, (), rows)
        elif not is_direct:
            part = _kernel_part(program)
            others = [
                each
                for index, each in enumerate(program.readouts)
                if index not in part.tables and not isinstance(each, ir.Expectations)
            ]
            reading, kernel = self.estimate_readouts(task, others, rows), task.with_program(part[0])
        sums = [] if program.shots else [each for each in sums_of(kernel.program) if each]
        held = rows if program.shots else _portions(kernel, plan)[0].stop
        lanes, tile = Tiling.of(size, held, itemsize)
        pairs = (
            plan.gate_pairs * (2.5 if gradient else 1) / (held**0.8 if is_shared else 1)
            + bool(gradient) * plan.density_pairs
        )
        pairs += sum(each.count_pairs(plan.planes) for each in sums) * (0.8 if gradient else 0.5)
        pairs = task.rows * jets**2 * (pairs + 10 * slots * (1 + len(plan.rotations)))
        threads = count_threads(int(min(pairs, 1e18)) // 4) if lanes > 1 or task.rows > 1 else 1
        seconds = _PAIR_SECONDS[lanes == 1 and not is_tabulated(kernel)] * pairs / threads
        seconds += (
            5e-5 * len(program.moments) + 1e-3 * (len(plan.rotations) + 3 * len(plan.evolutions))
        ) * (2 if gradient else 1)
        n_values = plan.n_gates + sum(each.n_terms for each in sums)
        needed = least + (held - 1) * copies * jets * slots * itemsize + reading.bytes
        needed += 8 * held * jets * (2 * plan.offsets[-1] + (4 + threads) * n_values)
        needed += threads * job.scratch_bytes(min(tile, size), jets, plan.planes, lanes, itemsize)
        needed += n_values * (200 if plan.sector.beta.wires else 4 * min(tile, size))
        needed += 0 if kernel is task else 3 * kernel.output_bytes
        return Cost(seconds + (CALL_SECONDS + reading.seconds) * (3 if gradient else 1), needed)

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        """Return the outputs, and a memo for `backward` if `keep` is set and there is one portion.

        The memo is a pair: the run, which holds the final state, and H psi or None. That product is
        there if the only output is the expectation of H.
        """
        if is_tabulated(task):
            return SPARSE.forward(tabulated(task), inputs, keep)
        program, slots = task.program, self.count_slots(task.program)
        if any(isinstance(r, ir.StateBuffer) and r.count != slots for r in program.readouts):
            raise ValueError(f"this exported circuit is damaged: it has {slots} slots")
        given, slices = (
            as_arrays(task, inputs, program.input_sizes),
            _portions(task, plan_of(program)),
        )
        keep = keep and len(slices) == 1
        is_one = program.readout_kinds == {ir.Expectations} and program.output_sizes == (1,)
        is_one = is_one and ir.Snapshot not in program.kinds
        if keep and task.jets == 1 and is_one and (sums := sums_of(program)[0]):
            run = _start(task, given, slices[0])
            sums.apply(run.tiling, np.ones((1, 1, 1)), run.state, image := np.zeros_like(run.state))
            values = np.einsum("rjpd,rjpd->r", run.state, image, dtype=float)
            return [from_portions([values], task.shapes[0], task.dtype)], (run, image)
        outputs: list[list[np.ndarray]] = [[] for _ in program.readouts]
        all_sums = sums_of(program)

        def read(rows: slice, run: FermionRun, moment: int) -> None:
            for index in program.moments[moment]:
                readout, sums, state = program.readouts[index], all_sums[index], run.state
                if sums is None:
                    output = state if moment == -1 else state.copy()
                elif isinstance(readout, SectorImage):
                    weights = take_rows(given, rows)[readout.source]
                    sums.apply(run.tiling, weights, state, output := np.zeros_like(state))
                else:
                    output = sums.observe(run.tiling, state, state)
                outputs[index].append(output)

        for rows in slices:
            read(rows, run := _start(task, given, rows, partial(read, rows)), -1)
        results = [
            from_portions(*pair, task.dtype) for pair in zip(outputs, task.shapes, strict=True)
        ]
        return results, (run, None) if keep else None

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        if is_tabulated(task):
            return SPARSE.backward(tabulated(task), inputs, cotangents, memo)
        program = task.program
        given = as_arrays(task, inputs, program.input_sizes)
        weights = as_arrays(task, cotangents, program.output_sizes)
        gradients: list[list[np.ndarray]] = [[] for _ in inputs]
        for rows in [slice(0, task.rows)] if memo else _portions(task, plan_of(program)):
            run, image = memo or (_start(task, given, rows), None)
            own = take_rows(given, rows), take_rows(weights, rows)
            costate = np.zeros_like(run.state) if image is None else image
            by_weights: dict[int, np.ndarray] = {}
            add_costate = partial(self._add_costate, program, *own, costate, by_weights)
            if image is not None:
                np.multiply(costate, 2 * weights[0][..., None], costate, casting="unsafe")
            else:
                add_costate(run, -1)
            found = run.backward(costate, add_costate)[: len(inputs) - len(by_weights)]
            found += [by_weights[source] for source in sorted(by_weights)]
            for parts, part in zip(gradients, found, strict=True):
                parts.append(part)
        results = []
        for parts, tensor in zip(gradients, inputs, strict=True):
            if task.rows > 1 and tensor.numel() == parts[0][0].size:  # all rows share this input
                parts = [np.sum([part.sum(0) for part in parts], 0)]
            results.append(from_portions(parts, tensor.shape, task.dtype))
        return results

    def _add_costate(
        self,
        program: ir.Program,
        inputs: Sequence[np.ndarray],
        cotangents: Sequence[np.ndarray],
        costate: np.ndarray,
        by_weights: dict[int, np.ndarray],
        run: FermionRun,
        moment: int,
    ) -> None:
        """Add the gradient of one moment's readouts with respect to the state to `costate`.

        The gradient with respect to a SectorImage's weights is stored in `by_weights`.
        """
        for index in program.moments[moment]:
            readout, sums, state = program.readouts[index], sums_of(program)[index], run.state
            if sums is None:
                costate += cotangents[index].reshape(-1, *state.shape[1:])
            elif isinstance(readout, SectorImage):
                vector = np.empty_like(state)
                vector[:] = cotangents[index].reshape(-1, *state.shape[1:])
                sums.apply(run.tiling, inputs[readout.source], vector, costate)
                by_weights[readout.source] = sums.observe(run.tiling, vector, state)
            else:
                sums.apply(run.tiling, 2 * cotangents[index], state, costate)

    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        assert run_kernel is not None
        if self.kernel_covers(task):
            return run_kernel(task, inputs, False)
        program, (part, tables) = task.program, _kernel_part(task.program)
        rows, weights = as_rows(task, inputs, program.input_sizes), []
        like = torch.zeros((), dtype=task.dtype, device=task.device)
        for index, own in tables.items():
            readout: Any = program.readouts[index]
            factors = moments.coefficients_of(readout, rows, like)
            weights += [moments.multiply_entries(factors, table) for table in own]
        results = iter(run_kernel(task.resized(task.rows, 1, part), [*inputs, *weights], False))
        outputs: dict[int, Tensor] = {}
        for moment, indices in enumerate(program.moments):
            images: dict[int, list[Tensor]] = {}
            for index in indices:
                if isinstance(program.readouts[index], ir.Expectations):
                    outputs[index] = next(results).reshape(task.shapes[index])
                elif index in tables:
                    images[index] = [next(results) for _ in tables[index]]
            if not _needs_state(program, indices):
                continue
            slots = next(results)
            for index, own_images in images.items():
                readout = program.readouts[index]
                pairs = [
                    (b, image) for image in own_images for b in (slots, image)[: readout.count]
                ]
                values = torch.cat([(bra * ket).sum(-1) for bra, ket in pairs], -1)
                outputs[index] = values.reshape(task.shapes[index])
            if others := [index for index in indices if index not in outputs]:
                outputs.update(self.finish(task, inputs, moment, slots, others))
        return [outputs[index] for index in range(len(outputs))]

    def fidelity_seconds(self, task: Task, m: int, n: int) -> float:
        return gram_seconds(m, n, 2 * plan_of(task.program).sector.size, 2, task.dtype, task.device)


SIMULATOR = FermionSimulator()
