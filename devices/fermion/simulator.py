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
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, memory, moments
from qtorch.devices.fermion import job
from qtorch.devices.fermion.launcher import Tiling, count_threads
from qtorch.devices.fermion.observables import sums_on
from qtorch.devices.fermion.plan import FermionPlan, find_plan, labels_of, plan_of, sums_of
from qtorch.devices.fermion.readouts import PhasedState, SectorImage
from qtorch.devices.fermion.run import FermionRun
from qtorch.devices.fermion.tabulated import SPARSE, is_tabulated, tabulated
from qtorch.devices.fermion.transitions import MOST_WIRES
from qtorch.devices.overlaps import gram_seconds
from qtorch.devices.simulator import ADJOINT, CPU, SHIFT, Capabilities, Cost, KernelCall, Task
from qtorch.devices.subspace.simulator import SubspaceSimulator
from qtorch.devices.tensors import as_arrays, as_rows, from_array, portions, take_rows

FEWEST_WIRES = 10
"""On fewer wires, a dense statevector is as fast, so "auto" does not try this simulator."""

WORKING_BYTES = 128 << 20
"""A batch runs in portions of about this size.
Its final state is kept for the backward pass only if it is a single portion."""

_PAIR_SECONDS = {True: 1.2e-9, False: 4e-10}
"""The time to rotate a pair of real numbers, in short scalar loops, and otherwise."""

_QUICK_SECONDS = 0.02
"""Planning a molecule for any other simulator takes longer than many steps of this time."""

_LABEL_BYTES = 64
"""What it takes for each slot to list and sort the labels."""

_GATES = frozenset({*get_args(ir.Gate), *ir.STRUCTURED, ir.PauliGadget})


class _KernelPart(NamedTuple):
    """The kernel's share of a program whose readouts it does not all compute."""

    program: ir.Program
    """Its readouts are the Pauli sums, an image for each observable of `tables`, and the state."""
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


def _kernel_part(program: ir.Program) -> _KernelPart:
    def make() -> _KernelPart:
        plan, sizes, tables = plan_of(program), list(program.input_sizes), dict[int, Any]()
        count, readouts = plan.planes * plan.sector.size, list[ir.Readout]()
        for index, readout in enumerate(program.readouts):
            if isinstance(readout, ir.Expectations):
                readouts.append(readout)
            for sums, table in _image_terms(readout, plan):
                readouts.append(SectorImage(count, sums, len(sizes)))
                sizes.append(sums.size)
                tables.setdefault(index, []).append(table)
        state = PhasedState if ir.Amplitudes in program.readout_kinds else ir.StateBuffer
        part = replace(program, input_sizes=tuple(sizes), readouts=(*readouts, state(count)))
        part.derive(FermionPlan, lambda: plan)
        return _KernelPart(part, tables)

    return program.derive(_KernelPart, make)


def _portions(task: Task, plan: FermionPlan) -> list[slice]:
    numbers = plan.planes * plan.sector.size + plan.offsets[-1] + 4 * plan.n_gates
    numbers += sum(4 * each.n_terms for each in sums_of(task.program) if each)
    return portions(task.rows, WORKING_BYTES // (8 * task.jets * numbers))


def _start(task: Task, inputs: Sequence[np.ndarray], rows: slice) -> FermionRun:
    part = task._replace(rows=rows.stop - rows.start)
    return FermionRun(plan_of(task.program), part, take_rows(inputs, rows))


def _to_tensor(parts: Sequence[np.ndarray], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return from_array(parts[0] if len(parts) == 1 else np.concatenate(parts), shape, dtype)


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

    def labels(self, program: ir.Program) -> np.ndarray:
        return labels_of(plan_of(program).sector, plan_of(program).planes)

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
        n_terms = sum(
            len(terms) for each in program.readouts for terms in getattr(each, "sums", ())
        )
        is_filled = plan.n_moving > plan.sector.size.bit_length() or step.seconds < _QUICK_SECONDS
        return n_terms > program.n_wires**2 and is_filled

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        program, jets, itemsize = task.program, task.jets, task.dtype.itemsize
        plan = plan_of(program)
        slots, size = self.count_slots(program), plan.sector.size
        copies = 1 + bool(gradient) + (3 * bool(gradient or jets > 1) if plan.rotations else 0)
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
        pairs = plan.gate_pairs * (2.5 if gradient else 1) + bool(gradient) * plan.density_pairs
        pairs += sum(each.count_pairs(plan.planes) for each in sums) * (0.8 if gradient else 0.5)
        pairs = task.rows * jets**2 * (pairs + 10 * slots * (1 + len(plan.rotations)))
        threads = count_threads(int(min(pairs, 1e18)) // 4) if lanes > 1 or task.rows > 1 else 1
        seconds = _PAIR_SECONDS[lanes == 1 and not is_tabulated(kernel)] * pairs / threads
        seconds += (5e-5 + 1e-3 * len(plan.rotations)) * (2 if gradient else 1)
        n_values = plan.n_gates + sum(each.n_terms for each in sums)
        needed = least + (held - 1) * copies * jets * slots * itemsize + reading.bytes
        needed += 8 * held * jets * (2 * plan.offsets[-1] + (4 + threads) * n_values)
        needed += threads * job.scratch_bytes(min(tile, size), jets, plan.planes, lanes, itemsize)
        needed += n_values * (200 if plan.sector.beta.wires else 4 * min(tile, size))
        needed += 0 if kernel is task else 3 * kernel.output_bytes
        return Cost(seconds + reading.seconds * (3 if gradient else 1), needed)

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
        if keep and task.jets == 1 and is_one and (sums := sums_of(program)[0]):
            run = _start(task, given, slices[0])
            sums.apply(run.tiling, np.ones((1, 1, 1)), run.state, image := np.zeros_like(run.state))
            values = np.einsum("rjpd,rjpd->r", run.state, image, dtype=float)
            return [_to_tensor([values], task.shapes[0], task.dtype)], (run, image)
        outputs: list[list[np.ndarray]] = [[] for _ in program.readouts]
        for rows in slices:
            run = _start(task, given, rows)
            for readout, sums, parts in zip(
                program.readouts, sums_of(program), outputs, strict=True
            ):
                if sums is None:
                    parts.append(run.state)
                elif isinstance(readout, SectorImage):
                    parts.append(np.zeros_like(run.state))
                    sums.apply(
                        run.tiling, take_rows(given, rows)[readout.source], run.state, parts[-1]
                    )
                else:
                    parts.append(sums.observe(run.tiling, run.state, run.state))
        results = [_to_tensor(*pair, task.dtype) for pair in zip(outputs, task.shapes, strict=True)]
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
            run, costate = memo or (_start(task, given, rows), None)
            by_weights = list[np.ndarray]()
            if costate is None:
                own = take_rows(given, rows), take_rows(weights, rows)
                costate, by_weights = self._costate(program, run, *own)
            else:
                np.multiply(costate, 2 * weights[0][..., None], costate, casting="unsafe")
            found = run.backward(costate)[: len(inputs) - len(by_weights)] + by_weights
            for parts, part in zip(gradients, found, strict=True):
                parts.append(part)
        results = []
        for parts, tensor in zip(gradients, inputs, strict=True):
            if task.rows > 1 and tensor.numel() == parts[0][0].size:  # all rows share this input
                parts = [np.sum([part.sum(0) for part in parts], 0)]
            results.append(_to_tensor(parts, tensor.shape, task.dtype))
        return results

    def _costate(
        self,
        program: ir.Program,
        run: FermionRun,
        inputs: Sequence[np.ndarray],
        cotangents: Sequence[np.ndarray],
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the gradient by the final state, and those by the weights of each SectorImage."""
        state, by_weights = run.state, []
        costate = np.zeros_like(state)
        for readout, sums, given in zip(
            program.readouts, sums_of(program), cotangents, strict=True
        ):
            if sums is None:
                costate += given.reshape(-1, *state.shape[1:])
            elif isinstance(readout, SectorImage):
                vector = np.empty_like(state)
                vector[:] = given.reshape(-1, *state.shape[1:])
                sums.apply(run.tiling, inputs[readout.source], vector, costate)
                by_weights.append(sums.observe(run.tiling, vector, state))
            else:
                sums.apply(run.tiling, 2 * given, state, costate)
        return costate, by_weights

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
        *results, slots = run_kernel(task.resized(task.rows, 1, part), [*inputs, *weights], False)
        known: list[Tensor | None] = []
        for index, readout in enumerate(program.readouts):
            images = [results.pop(0) for _ in tables.get(index, ())]
            pairs = [(b, image) for image in images for b in (slots, image)[: readout.count]]
            if pairs:
                known.append(torch.cat([(bra * ket).sum(-1) for bra, ket in pairs], -1))
            else:
                known.append(results.pop(0) if isinstance(readout, ir.Expectations) else None)
        return self.finish(task, inputs, slots, known)

    def fidelity_seconds(self, task: Task, m: int, n: int) -> float:
        return gram_seconds(m, n, 2 * plan_of(task.program).sector.size, 2, task.dtype, task.device)


SIMULATOR = FermionSimulator()
