"""Chooses the simulator and the method, from what simulators declare and estimate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

from qtorch.compiler.compile import REWRITTEN, compile_for
from qtorch.compiler.cones import narrow
from qtorch.compiler.cut import Cut, cut
from qtorch.devices import memory
from qtorch.devices import program as ir
from qtorch.devices.registry import FAMILIES, SIMULATORS, USAGES, find_simulator
from qtorch.devices.simulator import (
    ADJOINT,
    BACKPROP,
    SHIFT,
    Abilities,
    Cost,
    Simulator,
    Task,
    Team,
)
from qtorch.qnode.options import Choice

GROUP_SECONDS = 2e-4
"""What it takes to gather a batch of cones' angles, or to put the results together."""

WIDEST_MATRIX = 14
"""No machine holds the matrix of a gate on many more wires."""

_EVOLUTIONS = ir.Evolution, ir.Product
_WORDS = {
    **dict.fromkeys((*get_args(ir.Channel), ir.Misreading), "noise"),
    ir.Postselection: "postselect",
    ir.Collapse: "mid-circuit measurements",
    ir.Amplitudes: "state()",
}


def check_options(simulator: Any, diff_method: Any = "auto", shots: int | None = None) -> bool:
    """Raise for options that no circuit can have. Return whether they ask for parameter shift."""
    for what, value, choices, others in (
        ("simulator", simulator, ("auto", *SIMULATORS), USAGES),
        ("diff_method", diff_method, ("auto", ADJOINT, SHIFT, BACKPROP), []),
    ):
        is_name = isinstance(value, str)
        if not (value in choices if is_name else others and isinstance(value, Choice)):
            listed = ", ".join([*map(repr, choices), *others])
            error = ValueError if is_name else TypeError
            raise error(f"{what} must be one of {listed}; got {value!r}")
    if shots is not None and shots < 1:
        raise ValueError(f"shots must be at least 1, or None for exact results; got {shots}")
    if shots is not None and diff_method not in ("auto", SHIFT):
        raise ValueError(
            f"diff_method={diff_method!r} needs the exact state, so it cannot be combined with "
            'shots; use diff_method="parameter-shift"'
        )
    return shots is not None or diff_method == SHIFT


def samples_noise(choice: Choice) -> bool:
    named = find_simulator(str(choice))
    return named is not None and named.abilities.samples_noise


def is_exact(choice: Choice) -> bool:
    named = find_simulator(str(choice))
    return named is None or named.abilities.is_exact


def team_of(choice: Choice) -> Team | None:
    named = find_simulator(str(choice))
    return None if named is None else named.team


class Candidate(NamedTuple):
    simulator: Simulator
    method: str = ""
    obstacle: str = ""
    """Why it is not chosen, whatever it costs."""
    is_reserve: bool = False
    """Whether it stands in only if the simulator that was named cannot do the job."""
    task: Task | None = None
    costs: tuple[Cost, ...] = ()
    """Without a gradient and with one, once it has been estimated."""
    has_objected: bool = False
    """Whether the obstacle is its own, which naming it may overrule."""
    preparations: tuple[ir.Preparation, ...] = ()
    """Those that make up the `start` of the task's program."""
    cut: Cut | None = None
    parts: tuple[Candidate, ...] = ()
    """With a cut, what runs each of its groups. `simulator` is then that of the dearest."""

    @property
    def gradient(self) -> str | None:
        return None if self.method == SHIFT else self.method

    def rank(self) -> tuple[Any, ...]:
        """Return what to sort by: whether it runs, whether it trains, and then its time."""
        (forward, step), free = self.costs, math.inf
        if self.task is not None and step.bytes > memory.ALWAYS_FITS:
            free = memory.free_bytes(self.task.device)
        if forward.bytes > free:
            return True, forward.bytes
        return False, step.bytes > free, self.is_reserve, step.seconds

    @property
    def seconds_to_beat(self) -> float:
        return math.inf if any(self.rank()[:2]) else self.costs[1].seconds


def _lacking(abilities: Abilities, method: str, program: ir.Program) -> frozenset[type]:
    """Return the kinds of operation and of readout that keep a simulator from running a program."""
    rewritten = REWRITTEN
    if ir.OwnState in program.readout_kinds:  # which would span the wires that hold outcomes
        rewritten = REWRITTEN - {ir.Collapse, ir.Conditional}
    operations = program.kinds - rewritten - abilities.accepted(method, program)
    return operations | (program.readout_kinds - abilities.readouts)


def _screen(simulator: Simulator, program: ir.Program, name: str, wanted: str) -> Candidate:
    """Return a candidate with the first method that is wanted and that runs the program."""
    abilities = simulator.abilities
    obstacle = f'it has no diff_method="{wanted}"'
    for method in abilities.operations:
        if method != wanted and (wanted != "auto" or method == SHIFT):
            continue
        if lacking := _lacking(abilities, method, program):
            words = " or ".join(sorted({_WORDS.get(kind, "this circuit") for kind in lacking}))
            obstacle = f"it cannot run {words}" + ("" if wanted == "auto" else f" by {wanted}")
        elif name == simulator.name or (name == "auto" and abilities.is_exact):
            return Candidate(simulator, method)
        elif not abilities.is_exact:
            return Candidate(simulator, method, "it approximates, so it must be named")
        elif (
            not (program.is_pure or program.is_random) and ir.Noise in abilities.operations[method]
        ):
            return Candidate(simulator, method, is_reserve=True)
        else:
            return Candidate(simulator, obstacle=f'simulator="{name}" was asked for')
    return Candidate(simulator, obstacle=obstacle)


def _advice(program: ir.Program) -> str:
    """Return the options with which a program does run."""
    parts = []
    for method in (ADJOINT, BACKPROP):
        able = [each for each in SIMULATORS.values() if method in each.abilities.operations]
        if names := [
            f'"{each.name}"' for each in able if not _lacking(each.abilities, method, program)
        ]:
            parts.append(f'diff_method="{method}" needs simulator={" or ".join(names)}')
    return "; ".join(parts)


class Route:
    """The ways to run a program. It raises if the options leave none."""

    def __init__(self, program: ir.Program, choice: Choice, diff_method: str) -> None:
        self._name = name = str(choice)
        self._wanted = diff_method if program.shifts is None else SHIFT
        # Processes that run together cannot each choose by their own estimates.
        self._team = team_of(choice)
        self._truncates = not (is_exact(choice) or samples_noise(choice))
        self._simulators = [] if self._team else [*SIMULATORS.values()]
        if name not in SIMULATORS and (named := find_simulator(name)):
            self._simulators.insert(0, named)
        candidates = self._screen(program)
        if all(candidate.obstacle for candidate in candidates):
            asked = [each for each in candidates if name in ("auto", each.simulator.name)]
            reasons = "; ".join(f'"{each.simulator.name}": {each.obstacle}' for each in asked)
            raise ValueError(f"this circuit cannot run as asked ({reasons}); {_advice(program)}")

    def _screen(self, program: ir.Program) -> list[Candidate]:
        return [_screen(each, program, self._name, self._wanted) for each in self._simulators]

    def _estimate(self, candidate: Candidate, job: Task, fastest: float) -> Candidate:
        simulator, abilities = candidate.simulator, candidate.simulator.abilities
        accepted = abilities.accepted(candidate.method, job.program)
        compiled = partial(compile_for, job.program, accepted, abilities.fuses_matrices)
        if simulator.name != self._name:
            if abilities.devices is not None and job.device.type not in abilities.devices:
                return candidate._replace(obstacle=f"it does not compute on {job.device.type}")
            if candidate.is_reserve and fastest < math.inf:
                return candidate._replace(obstacle=f'simulator="{self._name}" was asked for')
            if fastest < math.inf and simulator.least_seconds(job) > fastest:
                return candidate._replace(obstacle="it is slower")
            if objection := simulator.objection(job, compiled):
                return candidate._replace(obstacle=objection, has_objected=True)
        task = job._replace(program=compiled(), device=simulator.place(job.device))
        simulator, preparations = simulator.stand_in(task), job.program.preparations
        costs = simulator.estimate(task, None), simulator.estimate(task, candidate.gradient)
        return candidate._replace(
            simulator=simulator, task=task, costs=costs, preparations=preparations
        )

    def _weigh_whole(self, job: Task, is_thorough: bool) -> list[Candidate]:
        candidates, fastest = [], math.inf
        for candidate in sorted(self._screen(job.program), key=lambda each: each.is_reserve):
            if candidate.method:
                candidate = self._estimate(candidate, job, math.inf if is_thorough else fastest)
            if candidate.costs and not candidate.obstacle:
                fastest = min(fastest, candidate.seconds_to_beat)
            candidates.append(candidate)
        if all(each.obstacle for each in candidates):
            reasons = "; ".join(f'"{each.simulator.name}": {each.obstacle}' for each in candidates)
            raise ValueError(f"no simulator runs this circuit on {job.device} ({reasons})")
        return _in_order(candidates)

    def _weigh_cut(self, job: Task, seconds_to_beat: float) -> list[Candidate]:
        """Return the candidate that runs the job's cones, unless it is sure to be slower."""
        if seconds_to_beat < 2 * GROUP_SECONDS or (found := cut(job.program)) is None:
            return []
        seconds, parts = GROUP_SECONDS * (1 + len(found.groups)), list[Candidate]()
        for group in found.groups:
            if seconds + sum(part.costs[1].seconds for part in parts) > seconds_to_beat:
                return []
            own = job._replace(program=group.program, rows=job.rows * group.runs)
            parts.append(self._weigh_whole(own._replace(shared=group.shared(job.shared)), False)[0])
        sizes = (each.runs * sum(each.program.input_sizes) for each in found.groups)
        gathered = 4 * (job.rows * sum(sizes) * job.dtype.itemsize + job.output_bytes)
        # The batches run one after another, but each keeps something for a gradient.
        forward, step = zip(*[part.costs for part in parts], strict=True)
        costs = [
            Cost(
                seconds + sum(c.seconds for c in forward), gathered + max(c.bytes for c in forward)
            ),
            Cost(seconds + sum(c.seconds for c in step), gathered + sum(c.bytes for c in step)),
        ]
        dearest = max(parts, key=lambda part: part.costs[1])
        assert dearest.task is not None
        task = job._replace(program=found.program, device=dearest.task.device)
        return [dearest._replace(task=task, costs=tuple(costs), cut=found, parts=tuple(parts))]

    def weigh(self, job: Task, is_thorough: bool = False) -> list[Candidate]:
        """Return the candidates for the translated program's task, the chosen one first.

        Unless it `is_thorough`, those that cannot beat an earlier one are not estimated.
        """
        if self._team:
            self._team.require(job.program.n_wires)
        job = job._replace(program=narrow(job.program))
        candidates = self._weigh_whole(job, is_thorough)
        if self._team:
            return candidates
        if not self._truncates:
            return _in_order(candidates + self._weigh_cut(job, candidates[0].seconds_to_beat))
        # Cones truncate otherwise than the whole, so a row's result must not depend on its batch.
        alone = job._replace(rows=1, shared=frozenset())
        whole = self._weigh_whole(alone, False)[0]
        if _in_order([whole, *self._weigh_cut(alone, whole.seconds_to_beat)])[0] is whole:
            return candidates
        return self._weigh_cut(job, math.inf) + candidates


def _in_order(candidates: Sequence[Candidate]) -> list[Candidate]:
    able = [each for each in candidates if not each.obstacle]
    return sorted(able, key=Candidate.rank) + [each for each in candidates if each.obstacle]


def alternatives(candidates: Sequence[Candidate], gradient: bool) -> str:
    """Return what the candidates but the first would need, to follow the first one's refusal."""
    passed_over = "".join(
        f'; simulator="{each.simulator.name}" was passed over: {each.obstacle}'
        for each in candidates
        if each.has_objected
    )
    sizes = "".join(
        ("; its light cones" if each.cut else f'; simulator="{each.simulator.name}"')
        + ("" if each.simulator.abilities.is_exact else ", which approximates,")
        + f" would need {memory.format_bytes(each.costs[gradient].bytes)}"
        for each in candidates[1:]
        if each.costs
    )
    first = candidates[0]
    assert first.task is not None
    approximate, task = [], first.task
    spans = [len(op.targets) for op in task.program.operations if type(op) in _EVOLUTIONS]
    if max(spans, default=0) > WIDEST_MATRIX:
        return (
            f"{sizes}; an evolve of terms that do not commute needs the whole state of its "
            f"{max(spans)} wires, and qt.templates.trotter approximates it by gates"
        )
    for family in FAMILIES.values() if first.simulator.abilities.is_exact else ():
        if _lacking(family.abilities, SHIFT, task.program):
            continue
        if task.output_bytes >= memory.free_bytes(task.device):
            continue
        if not family.abilities.samples_noise:
            approximate.append(f"; simulator={family.usage} would run it, and approximates")
        elif not task.program.is_pure:
            size = memory.format_bytes(task.state_bytes)
            approximate.append(f"; simulator={family.usage} samples the noise, on states of {size}")
    return sizes + passed_over + "".join(approximate)
