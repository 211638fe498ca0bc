"""Distributed statevector simulation: one state in equal shards on the 2**g ranks of a group.

Of the n qubits, g are global and n - g are local. Rank r holds the amplitudes psi_r of the state
psi in which the global qubits spell r. That shard is (rows, jets, 2**(n - g)) complex numbers,
where a row is one sample of the batch and a jet is a hyper-dual number (see devices/simulator.py).
If a gate needs more than n - g local qubits, the shards are larger and some ranks hold only zeros.

Gates on local qubits need no communication, and with few exceptions neither do diagonal gates and
controls. Before a gate flips a global qubit, a global-qubit swap exchanges that qubit with a local
one, by an all-to-all. The gates are reordered to need few swaps. Haener and Steiger,
arXiv:1704.01127, also schedule a distributed simulation so as to reduce its communication.

Each rank runs an ordinary dense simulator, called its kernel here, on its shard, backwards too by
the adjoint method. Outputs and gradients are sums over the shards. For an observable O that is
diagonal on the global qubits,

    <psi|O|psi> = sum over r of <psi_r|O_r|psi_r>,

where O_r is O with the global qubits set to r. An all-reduce gives every rank the whole of each
output, (rows, jets, size), and of each gradient, (rows or 1, jets, size). These are real, with
complex numbers as (real, imaginary) pairs, and `size` is that of the output or the input.

    schedule.py      chooses the local qubits of each round, the work between two swaps
    rank_program.py  turns the schedule into one rank's Program
    exchange.py      performs a global-qubit swap
    sampling.py      samples shots without gathering the state
    agreement.py     checks that all ranks make the same call
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, kernels, memory, products, shots
from qtorch.devices.dense.branches import ShotBranchingTree
from qtorch.devices.dense.schedule import MOST_WIRES
from qtorch.devices.dense.simulator import (
    CAPABILITIES,
    GATES,
    KERNEL_READOUTS,
    OPERATIONS,
    DenseSimulator,
    plan_trees,
)
from qtorch.devices.jit import host
from qtorch.devices.sharded import sampling
from qtorch.devices.sharded.agreement import Agreement
from qtorch.devices.sharded.exchange import AllToAllSwap, piece_bytes
from qtorch.devices.sharded.rank_program import RankProgram
from qtorch.devices.sharded.ranks import Ranks
from qtorch.devices.sharded.schedule import SwapSchedule
from qtorch.devices.simd.simulator import SimdSimulator
from qtorch.devices.simulator import Cost, OutcomeCounts, OutcomeProbabilities, Task
from qtorch.devices.tensors import as_rows

BYTES_PER_SECOND = {"cpu": 1e9, "cuda": 25e9}
"""A rank's assumed bandwidth: Ethernet or loopback for CPUs, 200 Gbit/s InfiniBand for GPUs."""

_SHARDED = GATES | {ir.FusedMatrix, ir.Expectations, ir.Probabilities}
"""The operations and readouts that run without gathering the whole state."""


_kernels = WeakKeyDictionary[Any, dict[tuple[str, torch.dtype], DenseSimulator]]()
"""The kernel that each process group has agreed on, by device type and precision."""


class _KernelMemo(NamedTuple):
    """The kernel that ran the forward pass on this rank's shard, and what it kept for backward."""

    kernel: DenseSimulator
    kept: object


def schedule_of(program: ir.Program, n_ranks: int) -> SwapSchedule:
    """Return the swap schedule of a program of gates, which is cached on the program."""
    return program.derive((SwapSchedule, n_ranks), lambda: SwapSchedule(program, n_ranks))


def _rank_program(program: ir.Program, ranks: Ranks, n_ranks: int, rank: int) -> RankProgram:
    return program.derive(
        (RankProgram, ranks.name, n_ranks, rank),
        lambda: RankProgram(
            program, schedule_of(program, n_ranks), rank, partial(AllToAllSwap, ranks)
        ),
    )


def _shard_task(task: Task, shard: RankProgram) -> Task:
    return task.resized(task.rows, task.jets, shard.program)._replace(shared=task.shared)


def sent_bytes(task: Task, n_ranks: int) -> int:
    """Return the bytes that each rank sends in a forward run. A gradient sends up to 4x that."""
    schedule = schedule_of(task.program, n_ranks)
    part = task.state_bytes >> task.program.n_wires - schedule.n_local
    return int(task.rows * part * schedule.traffic)


def estimate_shard(task: Task, gradient: str | None, n_ranks: int, kernel: DenseSimulator) -> Cost:
    """Return one rank's cost for a program of gates, without the whole outputs."""
    own = _shard_task(task, _rank_program(task.program, Ranks(None), n_ranks, 0))
    seconds, needed = kernel.estimate_kernel(own, gradient)
    rate = BYTES_PER_SECOND.get(task.device.type, BYTES_PER_SECOND["cpu"])
    seconds += sent_bytes(task, n_ranks) * (4 if gradient else 1) / rate
    return Cost(seconds, needed + 4 * min(piece_bytes(task.device), task.rows * own.state_bytes))


def _shardable_trees(program: ir.Program) -> list[ShotBranchingTree] | None:
    """Return the sampling plan of each measurement basis, or None if shots need the whole state."""
    trees = program.derive(plan_trees, lambda: plan_trees(program))
    return trees if all(t.n_steps == 1 and t.first.kinds <= _SHARDED for t in trees) else None


def _gathers_state(program: ir.Program) -> bool:
    """Return whether each rank holds the whole state at some point."""
    if program.start is not None:
        return True
    if program.shots is not None:
        return _shardable_trees(program) is None
    return not program.kinds | program.readout_kinds <= _SHARDED


class ShardedSimulator(DenseSimulator):
    """Runs gates, expectation values and probabilities on shards.

    Other operations and readouts run as on one device, on a state that every rank gathers.
    """

    capabilities = CAPABILITIES._replace(
        # A sweep through snapshots would gather the state at each.
        operations=dict.fromkeys(CAPABILITIES.operations, OPERATIONS - {ir.Snapshot}),
        fuses_matrices=False,
    )
    collective: Agreement

    def __init__(self, group: str | None) -> None:
        self._ranks = Ranks(group)
        self.collective = Agreement(self, self._ranks)

    def place(self, device: torch.device) -> torch.device:
        return device if device.type == "meta" else self._ranks.place(device)

    def describe_memory(self, program: ir.Program) -> str:
        if _gathers_state(program):
            return f"{super().describe_memory(program)}, whose whole state each rank gathers,"
        return f"shards of {super().describe_memory(program)}"

    def explain_note(self, task: Task) -> str:
        program, size = products.with_inputs(task).program, self._ranks.size
        if program.n_wires > MOST_WIRES:
            return ""
        gates = tuple(each for each in program.operations if type(each) in GATES)
        readouts = tuple(each for each in program.readouts if type(each) in KERNEL_READOUTS)
        own = task._replace(program=replace(program, operations=gates, readouts=readouts))
        schedule = schedule_of(own.program, size)
        part = memory.format_bytes(task.state_bytes >> program.n_wires - schedule.n_local)
        return (
            f"memory is per rank: each of {size} holds {part} of a state"
            + (", and gathers all of it" if _gathers_state(task.program) else "")
            + f"\nexchanges in a run: {schedule.n_exchanges}, in which each rank sends "
            f"{memory.format_bytes(sent_bytes(own, size))}; with a gradient, up to 4 times that"
        )

    def estimate_kernel(self, task: Task, gradient: str | None) -> Cost:
        seconds, needed = estimate_shard(task, gradient, self._ranks.size, kernels.dense_for(task))
        # Each whole array also needs this rank's indices into it, and copies for the agreement.
        needed += task.output_bytes * (5 if gradient else 2)
        if task.program.start is not None:
            needed += task.rows * task.state_bytes * (5 if gradient else 4)
        return Cost(seconds, needed)

    def estimate(self, task: Task, gradient: str | None) -> Cost:
        if (
            task.program.shots is None
            or _gathers_state(task.program)
            or task.program.n_wires > MOST_WIRES
        ):
            return super().estimate(task, gradient)
        rows, costs = min(task.rows, self.rows_at_once(task.program)), []
        for tree in _shardable_trees(task.program) or ():
            own = products.with_inputs(task.resized(rows, 1, tree.first))
            costs.append(estimate_shard(own, None, self._ranks.size, kernels.dense_for(own)))
        needed = (
            max(cost.bytes for cost in costs) + sampling.WORKING_BYTES + shots.result_bytes(task)
        )
        return Cost(sum(cost.seconds for cost in costs) * task.rows / rows, needed)

    def _kernel(self, task: Task) -> DenseSimulator:
        """Return a kernel that all ranks have, and that gives all shards the same memory layout."""
        known = _kernels.setdefault(self._ranks.group, {})
        if (key := (task.device.type, task.dtype)) not in known:
            if task.device.type == "cpu":
                processors = self._ranks.all_gather(host.processor())
                known[key] = SimdSimulator(host.Processor(*map(min, zip(*processors, strict=True))))
            else:
                own = kernels.dense_for(task)
                known[key] = (
                    own if len(set(self._ranks.all_gather(own.name))) == 1 else kernels.GENERAL
                )
        return known[key]

    def _localize(
        self, task: Task, inputs: Sequence[Tensor]
    ) -> tuple[RankProgram, Task, list[Tensor]]:
        """Return this rank's program, task and inputs. A start state is cut down to its shard."""
        shard = _rank_program(task.program, self._ranks, self._ranks.size, self._ranks.rank)
        given = list(inputs)
        if (start := shard.start) is not None:
            whole = as_rows(task, inputs, task.program.input_sizes)[start.array]
            given[start.array] = whole.detach().index_select(2, start.indices(task.device))
        return shard, _shard_task(task, shard), given

    def forward_gates(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        (shard, own, given), kernel = self._localize(task, inputs), self._kernel(task)
        parts, kept = kernel.forward_gates(own, given, keep)
        outputs = [torch.zeros(s, dtype=task.dtype, device=task.device) for s in task.shapes]
        for places, part in zip(shard.outputs, parts, strict=True):
            whole = outputs[places.array].view(task.rows, task.jets, -1)
            whole.index_add_(2, places.indices(task.device), part)
        memo = None if kept is None else _KernelMemo(kernel, kept)
        return [*map(self._ranks.all_reduce, outputs)], memo

    def backward_gates(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        if memo is None:
            return self._backward(task, inputs, cotangents, _KernelMemo(self._kernel(task), None))
        # With a memo, autograd calls this directly, so the ranks have not yet compared their calls.
        with self.collective.agreeing(
            task, [*inputs, *cotangents], "a resumed gradient", None
        ) as given:
            return self._backward(task, given[: len(inputs)], given[len(inputs) :], memo)

    def _backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: _KernelMemo
    ) -> list[Tensor]:
        shard, own, given = self._localize(task, inputs)
        rows = as_rows(task, cotangents, task.program.output_sizes)
        weights = [
            rows[places.array].detach().index_select(2, places.indices(task.device))
            for places in shard.outputs
        ]
        gradients = memo.kernel.backward_gates(own, given, weights, memo.kept)
        if (start := shard.start) is not None:
            part = gradients[start.array]
            gradients[start.array] = whole = part.new_zeros(inputs[start.array].shape)
            whole.view(*part.shape[:2], -1).index_add_(2, start.indices(task.device), part)
        return [*map(self._ranks.all_reduce, gradients)]

    def _sample_shards(
        self, task: Task, inputs: Sequence[Tensor], counts: np.ndarray, random: np.random.Generator
    ) -> OutcomeCounts:
        """Run a program of one Probabilities readout, and sample counts[row] shots in each row."""
        task, inputs = products.as_inputs(task, inputs)
        (shard, own, given), (readout,) = self._localize(task, inputs), task.program.readouts
        (part,), _ = self._kernel(task).forward_gates(own, given)
        width = len(ir.read_wires(readout))
        return sampling.sample(
            self._ranks, part.flatten(1), shard.outputs[0], width, counts, random
        )

    def sample(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[OutcomeCounts | OutcomeProbabilities]:
        if (trees := _shardable_trees(task.program)) is None:
            return super().sample(task, inputs, random)
        return (tree.sample(self, task, inputs, random, self._sample_shards) for tree in trees)
