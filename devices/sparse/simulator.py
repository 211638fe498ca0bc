"""Sparse statevector simulation on a precomputed support: the "sparse" simulator.

The support is the set of basis states that the circuit can reach for any values of its parameters
(search.py). It is small if the gates conserve particle number, as in the UCCSD circuits of quantum
chemistry. The state is a real vector x with a slot for each reachable real or imaginary part
(support.py), and

    exp(-i t P / 2): (u, v) -> (c u + s v, c v - s u), with c = cos(t / 2) and s = sin(t / 2)
    <H> = x^T M x

So a rotation by the angle t about a Pauli string P is a Givens rotation of the values (u, v) of
listed pairs of slots, and a Pauli sum H is a real symmetric CSR matrix M (sums.py). Gradients use
the adjoint method of Jones and Gacon, arXiv:2009.02823 (adjoint.py). Other readouts are computed
from x by torch (subspace/readouts.py).

States have the shape (rows, jets, slots). A row is one sample of the flattened batch, and a jet is
a hyper-dual number whose 2**k components hold a value and all its mixed derivatives along k
directions. A program's inputs are real, of shape (rows or 1, jets, size), and a readout's output
holds (rows, jets, size) real numbers. In both, a complex number is a (real, imaginary) pair.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, memory, products
from qtorch.devices.overlaps import gram_seconds
from qtorch.devices.simulator import ADJOINT, CPU, SHIFT, Capabilities, Cost, KernelCall, Task
from qtorch.devices.sparse import rivals, search
from qtorch.devices.sparse.adjoint import SparseEvolution, SparsePlan
from qtorch.devices.sparse.search import SearchCost, SupportTooLarge, find_support
from qtorch.devices.sparse.support import log2_size_bounds
from qtorch.devices.subspace.labels import count_words
from qtorch.devices.subspace.simulator import SubspaceSimulator
from qtorch.devices.tensors import as_arrays, from_portions, portions, take_rows

FEWEST_WIRES, SPARSITY_BITS, MOST_TRIED_BITS = 10, 3, 21
"""The automatic choice, `simulator="auto"`, tries this simulator only on FEWEST_WIRES or more,
and if the slots number at most 2**(n_wires - SPARSITY_BITS) and at most 2**MOST_TRIED_BITS."""

CALL_SECONDS = 7e-5
"""What Python and NumPy take in a forward pass, however small the state is."""

SEARCH_SECONDS, SEARCH_STEPS = 1.0, 2
"""With "auto", the search for the support may take SEARCH_SECONDS, divided by the words in a label,
plus SEARCH_STEPS training steps on the best other simulator (rivals.py), plus a time per gate."""

WORKING_BYTES = 32 << 20
"""A batch runs in portions of about this size.
Its final state is kept for the backward pass only if it is a single portion."""

_GATES = frozenset(get_args(ir.Gate)) | {ir.PauliGadget, ir.Snapshot}
_OPERATIONS = _GATES | {ir.FusedMatrix}


def _find(
    program: ir.Program,
    most_slots: float = math.inf,
    most_seconds: float = math.inf,
    dense_bytes: float = math.inf,
) -> SparsePlan:
    """Return the program's plan, or raise SupportTooLarge if the search passes a limit.

    The plan holds the support, and the index tables of the gates and of the Pauli sums.
    If a dense simulation of `dense_bytes` would fit, the search may use only half the free memory.
    """

    def plan() -> SparsePlan:
        free = memory.free_bytes(CPU)
        most_bytes = max(memory.ALWAYS_FITS, free // 2 if dense_bytes < free else free)
        return SparsePlan(
            program, find_support(program, SearchCost(most_slots, most_bytes, most_seconds))
        )

    return program.derive(SparsePlan, plan)


def _plan(program: ir.Program) -> SparsePlan:
    """Return the program's plan, or raise InsufficientMemoryError."""
    try:
        return _find(program)
    except SupportTooLarge as error:
        # The estimate has already refused such a program, unless the memory has filled since.
        needed = memory.format_bytes(int(error.cost.bytes))
        raise memory.InsufficientMemoryError(
            f"the reachable amplitudes of {program.n_wires} qubits need over {needed}; "
            'free some memory, or use simulator="auto"'
        ) from None


def _kernel_part(program: ir.Program) -> ir.Program:
    """Return the kernel's program: at each moment the Pauli sums, and the slots if needed."""

    def make() -> ir.Program:
        plan, moments = _plan(program), list[list[ir.Readout]]()
        for labels, indices in zip(plan.labels, program.moments, strict=True):
            moments.append([program.readouts[index] for index in indices if index in plan.sums])
            moments[-1] += [ir.StateBuffer(len(labels))] * (len(moments[-1]) < len(indices))
        part, own = program.with_moments(moments), copy.copy(plan)
        places = [i for i, each in enumerate(part.readouts) if isinstance(each, ir.Expectations)]
        own.sums = dict(zip(places, plan.sums.values(), strict=True))
        part.derive(SparsePlan, lambda: own)
        return part

    return program.derive(_kernel_part, make)


def _portions(task: Task, plan: SparsePlan) -> list[slice]:
    return portions(task.rows, WORKING_BYTES // (task.jets * 8 * (plan.size + plan.offsets[-1])))


def _evolve(
    task: Task,
    inputs: Sequence[np.ndarray],
    rows: slice,
    read: Callable[[int, Tensor], None] | None = None,
) -> SparseEvolution:
    part = task._replace(rows=rows.stop - rows.start)
    return SparseEvolution(_plan(task.program), part, take_rows(inputs, rows), read)


class SparseSimulator(SubspaceSimulator):
    """A statevector on the circuit's support, with exact derivatives of every order."""

    name = "sparse"
    capabilities = Capabilities(
        {ADJOINT: _OPERATIONS, SHIFT: _OPERATIONS},
        frozenset(get_args(ir.Readout)),
        devices=("cpu",),
        operation_seconds=0,
        adjoint_ops=_GATES | {ir.Expectations, ir.StateBuffer},
        has_shots=True,
    )

    def count_slots(self, program: ir.Program) -> int:
        return _plan(products.with_inputs(Task(program, 1, 1, torch.double, CPU)).program).size

    def labels(self, program: ir.Program, moment: int) -> np.ndarray:
        return _plan(program).labels[moment]

    def final_slots(self, task: Task, inputs: Sequence[Tensor]) -> Tensor:
        given = as_arrays(task, inputs, task.program.input_sizes)
        return _evolve(task, given, slice(0, task.rows)).state[:, 0]

    def describe_memory(self, program: ir.Program) -> str:
        return f"the reachable amplitudes of {program.n_wires} qubits"

    def skip_reason(
        self, job: Task, compiled: Callable[[], ir.Program], seconds_to_beat: float = math.inf
    ) -> str | None:
        n_wires = job.program.n_wires
        if n_wires < FEWEST_WIRES:
            return f"it is tried on {FEWEST_WIRES} wires or more"
        most_bits = min(n_wires - SPARSITY_BITS, MOST_TRIED_BITS)
        skip_reason = f"it stops at 2^{most_bits} reachable numbers, unless it is named"
        # Finding a pair of slots takes longer than a dense simulator spends on an amplitude.
        visits, most_visits = 0, (1 << n_wires - 5) + 16 * len(job.program.operations)
        for bits in log2_size_bounds(job.program):
            if bits > most_bits:
                return skip_reason
            if (visits := visits + (1 << bits) // 2) > most_visits:
                return "its tables would take longer to make than they save, unless it is named"
        # "auto" asks this simulator first, so the others' training steps are guessed here.
        gates = sum(not isinstance(each, ir.XGate) for each in job.program.operations)
        step_seconds = min(seconds_to_beat, rivals.guess_step_seconds(job))
        # Planning takes any simulator some time for each gate.
        most_seconds = (
            SEARCH_SECONDS / count_words(n_wires)
            + SEARCH_STEPS * step_seconds
            + 2 * search.GATE_SECONDS * gates
        )
        program = products.with_inputs(job._replace(program=compiled())).program
        try:
            _find(program, 1 << most_bits, most_seconds, 2 * job.state_bytes)
        except SupportTooLarge as error:
            if error.cost.slots > 1 << most_bits:
                return skip_reason
            return "its tables would take too much time or memory to make, unless it is named"
        return None

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        building, whole = products.estimate(task, gradient), task.program
        task = products.with_inputs(task)
        program, rows, jets, itemsize = task.program, task.rows, task.jets, task.dtype.itemsize
        try:
            plan = _find(program)
        except SupportTooLarge as error:
            return Cost(math.inf, int(error.cost.bytes))
        if program.shots is not None:
            rows = min(rows, self.rows_at_once(whole))
        kernel_kinds = self.capabilities.adjoint_ops
        others = [each for each in program.readouts if type(each) not in kernel_kinds]
        reading = self.estimate_readouts(task, others, rows)
        visits = 1.5 * plan.n_pairs + 4 * sum(map(len, plan.labels))
        visits += sum(4 * step.slots.size * step.slots.shape[1] for step in plan.matrices)
        seconds = CALL_SECONDS + 4e-5 * (len(plan.labels) + len(plan.matrices)) + reading.seconds
        needed = building.bytes + reading.bytes + 2 * rows * jets * plan.offsets[-1] * itemsize
        if program.shots is None:
            visits += sum(each.n_entries for each in plan.sums.values())
            needed += sum(each.count_bytes(task.dtype) for each in {*plan.sums.values()})
        else:
            needed += 4 * plan.support.labels.nbytes
        working = _portions(task._replace(rows=rows), plan)[0].stop * jets * plan.size * itemsize
        copies = 3 + torch.get_num_threads() if gradient else 1
        needed += working * (copies + 4 * bool(plan.matrices))
        seconds += 1e-9 * min(task.rows * jets**2 * visits, 1e300)
        return Cost(seconds * (3 if gradient else 1) + building.seconds, needed)

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        """Return the outputs, and a memo for `backward` if `keep` is set and there is one portion.

        The memo is a pair: the evolution, which holds the final state, and a costate or None. That
        costate is the gradient of the only output, an expectation, with respect to the state.
        """
        program, plan = task.program, _plan(task.program)
        for labels, indices in zip(plan.labels, program.moments, strict=True):
            if any(program.output_sizes[i] != len(labels) for i in indices if i not in plan.sums):
                raise ValueError(f"this exported circuit is damaged: it has {len(labels)} slots")
        given, slices = as_arrays(task, inputs, program.input_sizes), _portions(task, plan)
        is_one = program.output_sizes == (1,) and bool(plan.sums) and len(plan.labels) == 1
        if keep and len(slices) == task.jets == 1 and is_one:
            # The costate 2 M x also gives the value x^T M x, which saves a product with M.
            evolution = _evolve(task, given, slices[0])
            image = plan.sums[0].costate(evolution.state, np.ones(task.rows))
            values = np.einsum("rjs,rjs->r", evolution.state.numpy(), image.numpy(), dtype=float)
            return [from_portions([values / 2], task.shapes[0], task.dtype)], (evolution, image)
        outputs: list[list[np.ndarray]] = [[] for _ in program.readouts]

        def read(moment: int, state: Tensor) -> None:
            for index in program.moments[moment]:
                sums = plan.sums.get(index)
                outputs[index].append(sums.expectations(state) if sums else state.numpy())

        for rows in slices:
            read(-1, (evolution := _evolve(task, given, rows, read)).state)
        results = [
            from_portions(*pair, task.dtype) for pair in zip(outputs, task.shapes, strict=True)
        ]
        return results, (evolution, None) if keep and len(slices) == 1 else None

    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        program, plan = task.program, _plan(task.program)
        given = [] if memo else as_arrays(task, inputs, program.input_sizes)
        weights = as_arrays(task, cotangents, program.output_sizes)
        gradients: list[list[np.ndarray]] = [[] for _ in inputs]
        for rows in _portions(task, plan):
            evolution, costate = memo or (_evolve(task, given, rows), None)
            costate_at = partial(self._costate, program, take_rows(weights, rows))
            if costate is None:
                costate = costate_at(-1, evolution.state)
            else:
                np.multiply(costate.numpy(), weights[0], costate.numpy(), casting="unsafe")
            for parts, part in zip(gradients, evolution.backward(costate, costate_at), strict=True):
                parts.append(part)
        results = []
        for parts, tensor in zip(gradients, inputs, strict=True):
            if tensor.numel() == parts[0][0].size:  # all rows share this input
                parts = [np.sum([part.sum(0) for part in parts], 0)]
            results.append(from_portions(parts, tensor.shape, task.dtype))
        return results

    def _costate(
        self, program: ir.Program, weights: Sequence[np.ndarray], moment: int, state: Tensor
    ) -> Tensor:
        """Return the gradient of one moment's sum(weights * outputs) with respect to its state.

        It has the shape (rows, jets, slots). `weights` has each readout's cotangent, the loss's
        gradient with respect to its output, of shape (rows or 1, jets, output size).
        """
        costate, sums = torch.zeros_like(state), _plan(program).sums
        for index in program.moments[moment]:
            shape = len(state), *weights[index].shape[1:]
            own = np.array(np.broadcast_to(weights[index], shape), float, order="C")
            costate += sums[index].costate(state, own) if index in sums else torch.from_numpy(own)
        return costate

    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        assert run_kernel is not None
        task, inputs = products.as_inputs(task, inputs)
        if self.kernel_covers(task):
            return run_kernel(task, inputs, False)
        program, outputs = task.program, dict[int, Tensor]()
        results = iter(run_kernel(task.resized(task.rows, 1, _kernel_part(program)), inputs, False))
        for moment, indices in enumerate(program.moments):
            own = [index for index in indices if index in _plan(program).sums]
            outputs |= {index: next(results).reshape(task.shapes[index]) for index in own}
            if others := [index for index in indices if index not in own]:
                outputs.update(self.finish(task, inputs, moment, next(results), others))
        return [outputs[index] for index in range(len(outputs))]

    def fidelity_seconds(self, task: Task, m: int, n: int) -> float:
        try:
            size = _find(products.with_inputs(task).program).size
        except SupportTooLarge:
            return math.inf
        return gram_seconds(m, n, 2 * size, 2, task.dtype, task.device)


SIMULATOR = SparseSimulator()
