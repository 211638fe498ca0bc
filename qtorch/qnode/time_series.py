"""Chooses how to run a Program with snapshots: in one sweep, or by a run of each prefix.

A Snapshot evaluates some readouts, the Program's outputs, in the middle of the circuit. A simulator
that declares it carries its state through all snapshots, in one forward and one backward sweep.

Otherwise each snapshot ends a Program of its own, a prefix of the circuit, which has the same
inputs. route.py chooses for each prefix, so light cones and the simulators that go backwards serve
too, and each moment gets shots of its own. That takes time quadratic in the number of snapshots,
but it wins if the whole state is large and a prefix's light cones are not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from qtorch.autograd.memory_check import MemoryCheck
from qtorch.devices import ir, memory
from qtorch.devices.simulator import Cost, Simulator, Task
from qtorch.devices.torch_private import Transforms
from qtorch.qnode.cone_runner import LightConeRunner
from qtorch.qnode.program_runner import OutputShapes, ProgramRunner
from qtorch.qnode.route import GROUP_SECONDS, CallContext, Route, RouteCandidate

PLANNING_SECONDS = 1e-5
"""What planning one operation of a prefix adds to a step, if a plan serves a few steps."""

_NOT_COPIED = ir.Snapshot, ir.StatePreparation, ir.ReadoutError
"""A prefix has no snapshots. Its preparations come first, and all readout errors last."""

Compare = Callable[[Route, Task], list[RouteCandidate]]


class TimeSeriesRoute:
    """Has the interface of a Route. The constructor raises if the options leave no way."""

    def __init__(self, program: ir.Program, named: Simulator | None, diff_method: str) -> None:
        self._program, self._options = program, (named, diff_method)
        operations = program.operations
        self._moments = [
            (end, each.readouts) for end, each in enumerate(operations) if type(each) is ir.Snapshot
        ]
        """For each prefix, its number of operations and its readouts."""
        if program.final_readouts:
            self._moments.append((len(operations), program.final_readouts))
        self._longest = self._route_of(*self._moments[-1])
        self._sweep: Route | None = None
        is_late = any(
            type(each) is ir.StatePreparation for each in operations[self._moments[0][0] :]
        )
        declared = named.capabilities.operations.values() if named else [{ir.Snapshot}]
        if not (program.shots or is_late) and any(ir.Snapshot in each for each in declared):
            with contextlib.suppress(ValueError):
                self._sweep = Route(program, named, diff_method)

    def _route_of(self, end: int, indices: Sequence[int]) -> tuple[Route, ir.Program]:
        whole = self._program
        readouts = tuple([whole.readouts[index] for index in indices])
        kept = [each for each in whole.operations[:end] if type(each) not in _NOT_COPIED]
        first = [each for each in whole.operations[:end] if type(each) is ir.StatePreparation]
        last = [each for each in whole.operations if type(each) is ir.ReadoutError]
        program = replace(whole, operations=(*first, *kept, *last), readouts=readouts)
        return Route(program, *self._options), program

    @cached_property
    def _prefixes(self) -> list[tuple[Route, ir.Program]]:
        return [*[self._route_of(*each) for each in self._moments[:-1]], self._longest]

    def _estimate_prefixes(self, job: Task, compare: Compare) -> RouteCandidate:
        parts = [compare(route, job.with_program(program))[0] for route, program in self._prefixes]
        readouts, indices = list(job.program.readouts), [own for _, own in self._moments]
        for part, own in zip(parts, indices, strict=True):
            assert part.task is not None
            for index, readout in zip(own, part.task.program.readouts, strict=True):
                readouts[index] = readout
        seconds, outputs = GROUP_SECONDS * len(parts), 2 * job.output_bytes
        forward, step = zip(*[part.costs for part in parts], strict=True)
        costs = (
            Cost(
                seconds + sum(c.seconds for c in forward), outputs + max(c.bytes for c in forward)
            ),
            Cost(seconds + sum(c.seconds for c in step), outputs + sum(c.bytes for c in step)),
        )
        costliest = max(parts, key=lambda part: part.step_cost)
        assert costliest.task is not None
        program = replace(job.program, operations=(), readouts=tuple(readouts))
        return costliest._replace(
            task=job._replace(program=program, device=costliest.task.device),
            costs=costs,
            factorization=None,
            parts=tuple(parts),
            prefixes=tuple(indices),
        )

    def _compare(self, job: Task, compare: Compare) -> list[RouteCandidate]:
        sweeps: list[RouteCandidate] = []
        if self._sweep is not None:
            with contextlib.suppress(ValueError):  # then no sweep runs on this device
                sweeps = compare(self._sweep, job)
        seconds = sweeps[0].seconds_to_beat if sweeps else float("inf")
        least = sum(GROUP_SECONDS + PLANNING_SECONDS * end for end, _ in self._moments)
        if seconds <= least:
            return sweeps
        # Planning all prefixes takes long, so the longest stands for them at first.
        longest = compare(self._longest[0], job.with_program(self._longest[1]))
        least += longest[0].seconds_to_beat * (len(self._moments) + 1) / 2
        if (
            sweeps
            and seconds <= least
            and (seconds < least or longest[0].rank() >= sweeps[0].rank())
        ):
            return sweeps
        prefixes = self._estimate_prefixes(job, compare)
        if not sweeps:
            return [prefixes, *longest[1:]]
        return [prefixes, *sweeps] if prefixes.rank() < sweeps[0].rank() else [*sweeps, prefixes]

    def compare_costs(self, job: Task, is_thorough: bool = False) -> list[RouteCandidate]:
        return self._compare(job, lambda route, own: route.compare_costs(own, is_thorough))

    def compare_costs_for(
        self, job: Task, context: CallContext, is_thorough: bool
    ) -> list[RouteCandidate]:
        return self._compare(
            job, lambda route, own: route.compare_costs_for(own, context, is_thorough)
        )


class PrefixRunner:
    """Runs each prefix by a runner of its own, and has a ProgramRunner's interface itself."""

    reaches_every_input = False

    def __init__(
        self,
        chosen: RouteCandidate,
        rows: int,
        shapes: OutputShapes,
        shared_bytes: int,
        row_bytes: int,
    ) -> None:
        assert chosen.task is not None
        self.task, self._indices = chosen.task._replace(rows=rows, shapes=shapes), chosen.prefixes
        self._runners: list[Runner] = [
            make_runner(part, rows, tuple([shapes[i] for i in own]), shared_bytes, row_bytes)
            for part, own in zip(chosen.parts, chosen.prefixes, strict=True)
        ]
        self.input_bytes: int = shared_bytes + chosen.task.rows * row_bytes
        self.is_small = chosen.step_cost.bytes + self.input_bytes <= memory.ALWAYS_FITS
        self.uses_plain_autograd: bool = any(each.uses_plain_autograd for each in self._runners)
        pairs = zip(self._runners, chosen.parts, strict=True)
        runner, largest = max(pairs, key=lambda pair: pair[1].step_cost.bytes)
        others = chosen.step_cost.bytes - largest.step_cost.bytes
        self.memory_check: MemoryCheck = runner.memory_check._replace(
            kept_bytes=runner.memory_check.kept_bytes + others
        )

    def run(
        self,
        inputs: Sequence[Tensor],
        device: torch.device,
        transforms: Transforms | None,
        seed: Callable[[int], Tensor],
    ) -> list[Tensor]:
        """Return each readout of the whole program, in `task.shapes`. See `ProgramRunner.run`."""
        outputs: dict[int, Tensor] = {}
        for runner, own in zip(self._runners, self._indices, strict=True):
            outputs.update(zip(own, runner.run(inputs, device, transforms, seed), strict=True))
        return [outputs[index] for index in range(len(outputs))]


Runner = ProgramRunner | LightConeRunner | PrefixRunner


def make_runner(
    chosen: RouteCandidate, rows: int, shapes: OutputShapes, shared_bytes: int, row_bytes: int
) -> Runner:
    """Return the runner of a route's choice. The arguments are those of ProgramRunner."""
    whole = ProgramRunner if chosen.factorization is None else LightConeRunner
    return (PrefixRunner if chosen.prefixes else whole)(
        chosen, rows, shapes, shared_bytes, row_bytes
    )
