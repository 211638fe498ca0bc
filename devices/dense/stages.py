"""Splits a statevector program into stages, at its postselections, time evolutions and snapshots.

The adjoint method uncomputes each gate, so it stores no intermediate states. Three operations do
not fit into its kernel:

- A postselection, psi <- P psi / |P psi| for the state psi and a projector P, has no inverse. Torch
  applies it.
- A time evolution, psi <- exp(-i A) psi for a Pauli sum A, has a kernel of its own in evolution.py.
- A snapshot reads the state, so it ends a stage of gates.

The state passes from stage to stage as a real tensor of shape (rows or 1, 1, 2 * 2**n_wires), with
real and imaginary parts interleaved and wire 0 as the most significant bit. A row is one sample of
the batch, and the state has one row until a stage reads an input that has more. The middle axis, on
which kernels can carry higher derivatives, holds only the value here. For a gradient, autograd
saves those states, or else every sqrt(m)-th of m.

Each stage is given only the entries that it reads of each input. So a stage's cost does not grow
with the circuit, and the repeated steps of a time series share one program, with its plans.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qtorch.devices import checkpointing, ir
from qtorch.devices.ir.relabel import relabel_operation
from qtorch.devices.simulator import Task
from qtorch.devices.states import ROUNDING_STEPS, require_possible
from qtorch.devices.tensors import as_rows, constant, take

KERNEL_READOUTS = frozenset({ir.Expectations, ir.Probabilities, ir.Amplitudes})

Evolve = Callable[[Task, Sequence[Tensor]], Sequence[Tensor]]
"""Runs the kernel of one stage on its inputs, and returns its outputs, differentiably."""

Read = Callable[[int, Tensor], Tensor]
"""Returns the output of the readout with this index, given the amplitudes (rows, 1, reals)."""

T = TypeVar("T")

_CUTS = ir.Evolution, ir.Postselection, ir.Snapshot


class Stage(NamedTuple):
    """One kernel call or one postselection, and the whole program's readouts that follow it."""

    program: ir.Program | ir.Postselection
    own: tuple[int, ...] = ()
    """The readouts that are the kernel's first outputs. A further output is the amplitudes."""
    derived: tuple[int, ...] = ()
    """The readouts that torch computes from the amplitudes."""
    entries: dict[int, list[int]] | None = None
    """The entries that it is given of each input that it reads, or None if it takes all as is."""


def with_state(items: Sequence[T], start: int | None, state: T) -> tuple[T, ...]:
    """Put `state` in the place of the start state among the inputs, or last if there is none."""
    place = len(items) if start is None else start
    return (*items[:place], state, *items[place + 1 :])


def _narrowed(
    operations: Sequence[ir.Operation], n_wires: int
) -> tuple[tuple[ir.Operation, ...], dict[int, list[int]]]:
    """Return operations that read consecutive entries, and those entries' old indices by input."""
    places: dict[int, dict[int, int]] = {}

    def place(source: int, entry: int) -> int:
        own = places.setdefault(source, {})
        return own.setdefault(entry, len(own))

    def angle(old: ir.Angle) -> ir.Angle:
        return ir.Angle(old.offset, tuple([(s, place(s, entry), w) for s, entry, w in old.terms]))

    def renumbered(each: ir.Operation) -> ir.Operation:
        if not isinstance(each, ir.InputMatrix):
            return relabel_operation(each, same, angle) if ir.angles_of(each) else each
        size = 2 << 2 * len(each.targets)
        entries = [place(each.source, each.place * size + entry) for entry in range(size)]
        return each._replace(place=entries[0] // size)

    same = {wire: wire for wire in range(n_wires)}
    result = tuple(map(renumbered, operations))
    return result, {source: [*own] for source, own in places.items()}


def _pieces(program: ir.Program) -> Iterator[tuple[list[ir.Operation], tuple[int, ...]]]:
    """Yield each stage's operations and readouts. The first has only gates, if any."""
    gates, is_first = list[ir.Operation](), True
    for operation in program.operations:
        if not isinstance(operation, _CUTS):
            gates.append(operation)
            continue
        if isinstance(operation, ir.Snapshot):
            yield gates, operation.readouts
        else:
            if gates or is_first:
                yield gates, ()
            yield [operation], ()
        gates, is_first = [], False
    if program.final_readouts:
        yield gates, program.final_readouts


def _split(program: ir.Program) -> list[Stage]:
    pieces, stages, known = [*_pieces(program)], list[Stage](), dict[Hashable, ir.Program]()
    amplitudes, n_inputs = ir.Amplitudes(program.n_wires), len(program.input_sizes)
    for index, (operations, indices) in enumerate(pieces):
        if operations and isinstance(operations[0], ir.Postselection):
            stages.append(Stage(operations[0], entries={}))
            continue
        own = tuple([i for i in indices if type(program.readouts[i]) in KERNEL_READOUTS])
        derived = tuple([i for i in indices if i not in own])
        is_needed = bool(derived) or index < len(pieces) - 1
        outputs = [program.readouts[i] for i in own]
        outputs += [amplitudes] * (is_needed and (bool(operations) or not index))
        if len(pieces) == 1 and ir.Snapshot not in program.kinds:
            return [Stage(replace(program, readouts=tuple(outputs)), own, derived)]
        narrowed, entries = _narrowed(operations, program.n_wires)
        sizes = tuple([len(entries.get(source, [0])) for source in range(n_inputs)])
        start = program.start
        if index or start is not None:
            sizes = with_state(sizes, start, 2 << program.n_wires)
            start = n_inputs if start is None else start
        part = ir.Program(program.n_wires, sizes, narrowed, tuple(outputs), start)
        key = sizes, start, *map(id, outputs), *map(ir.key_of, narrowed)
        stages.append(Stage(known.setdefault(key, part), own, derived, entries))
    return stages


def split(program: ir.Program) -> list[Stage]:
    """Return the stages of a program without FusedMatrix operations."""
    if program.kinds.isdisjoint(_CUTS) and program.readout_kinds <= KERNEL_READOUTS:
        return [Stage(program, tuple(range(len(program.readouts))))]
    return program.derive(_split, lambda: _split(program))


def subtasks(task: Task) -> Iterator[tuple[Stage, Task]]:
    """Yield each stage with the task to estimate it by, whose rows may be 1."""
    start = task.program.start
    is_shared = start is None or start in task.shared
    for stage in split(task.program):
        own = task.with_program(stage.program) if isinstance(stage.program, ir.Program) else task
        if stage.entries is not None:
            state = len(task.program.input_sizes) if start is None else start
            batched = stage.entries.keys() - task.shared | (set() if is_shared else {state})
            shared = frozenset(range(len(own.program.input_sizes))) - batched
            own = own._replace(rows=task.rows if batched else 1, shared=shared)
            is_shared = not batched
        yield stage, own


def count_saved(task: Task) -> int:
    """Return how many states of each row autograd saves between the stages."""
    stages = split(task.program)
    total = sum(2 + 4 * len(stage.derived) for stage in stages[:-1])
    if task.jets > 1 or task.rows * task.state_bytes * total <= checkpointing.KEPT_BYTES:
        return total
    count = len(checkpointing.segments_of(stages))
    return min(total, count + total // count + 2)


def _postselect(pairs: Tensor, operation: ir.Postselection) -> Tensor:
    """Project a state onto one value of a wire, and normalise it."""
    wire, bit, _ = operation
    # The axes are (rows, earlier wires, this wire, later wires with the complex parts).
    halves = pairs.reshape(pairs.shape[0], 1 << wire, 2, pairs.shape[-1] >> wire + 1)
    weights = (halves * halves).sum((1, 3), keepdim=True)
    probability, noise = weights[:, :, bit], (ROUNDING_STEPS * torch.finfo(pairs.dtype).eps) ** 2
    require_possible(operation, probability, weights.sum(2), noise)
    mask = constant([[1 - bit], [bit]], pairs.dtype, pairs.device)
    return (halves * (mask * probability.rsqrt()[..., None])).reshape(pairs.shape)


def _stage_inputs(
    task: Task, stages: Sequence[Stage], rows: Sequence[Tensor]
) -> list[list[Tensor]]:
    """Return each stage's inputs, without the state. An input that it does not read is one 0."""
    blank = torch.zeros(1, 1, 1, dtype=task.dtype, device=task.device)
    given = [[blank] * len(rows) for _ in stages]
    for source, tensor in enumerate(rows):
        used = {
            i: s.entries[source] for i, s in enumerate(stages) if s.entries and source in s.entries
        }
        if used:  # one gather for all stages, since each gather's gradient is as large as the input
            parts = take(tensor, [*chain(*used.values())]).split([*map(len, used.values())], -1)
            for index, part in zip(used, parts, strict=True):
                given[index][source] = part
    return given


def run(task: Task, inputs: Sequence[Tensor], evolve: Evolve, read: Read) -> Sequence[Tensor]:
    """Run the stages in turn on the program's inputs, and return one tensor per readout, or output.

    An input holds (rows or 1, size) reals, and an output (rows, size) in its shape from
    `task.shapes`, where size is the tensor's own count of reals per row.
    """
    program, stages = task.program, split(task.program)
    if stages[0].program is program:
        return evolve(task, inputs)
    rows = as_rows(task, inputs, program.input_sizes)
    given = [rows] if stages[0].entries is None else _stage_inputs(task, stages, rows)

    def whole(tensor: Tensor) -> Tensor:
        return tensor.expand(task.rows, -1, -1).contiguous()

    def advance(state: Tensor, indices: Sequence[int]) -> tuple[Tensor, dict[int, Tensor]]:
        outputs: dict[int, Tensor] = {}
        for index in indices:
            (part, own, derived, entries), tensors = stages[index], given[index]
            if isinstance(part, ir.Postselection):
                state = _postselect(state, part)
                continue
            if part.start is not None:
                tensors = [*with_state(tensors, program.start, state)]
            is_shared = entries is not None and all(each.shape[0] == 1 for each in tensors)
            count = 1 if is_shared else task.rows
            results = evolve(task.resized(count, 1, part), tensors) if part.readouts else ()
            state = results[-1] if len(results) > len(own) else state
            pairs = zip(own, results, strict=False)
            outputs |= {i: whole(result).reshape(task.shapes[i]) for i, result in pairs}
            outputs |= {i: read(i, whole(state)) for i in derived}
        return state, outputs

    state = torch.empty(0) if program.start is None else rows[program.start]
    outputs: dict[int, Tensor] = {}
    segments: Sequence[Sequence[int]] = [range(len(stages))]
    total = 2 * (len(stages) - 1) * task.state_bytes
    subject = f"the states of {program.n_wires} qubits in {len(stages)} stages"
    may = len(stages) > 3 and checkpointing.may_checkpoint(task, inputs, total, subject)
    if may and task.rows * total > checkpointing.KEPT_BYTES:
        segments = checkpointing.segments_of(segments[0])
    for segment in segments[:-1]:
        state, found = checkpoint(advance, state, segment, use_reentrant=False)
        outputs |= found
    outputs |= advance(state, segments[-1])[1]
    return [outputs[index] for index in range(len(outputs))]
