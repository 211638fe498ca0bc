"""Chooses the simulator, the device and the differentiation method of a call, by a cost model.

A Program is a circuit as input arrays, operations and readouts (its outputs). A Task is a Program
with a dtype, a device and a number of rows (samples of the flattened batch). Each simulator
declares its Capabilities, and estimates a Task's seconds and bytes. No simulator is named here. The
choice is a branch-and-bound search:

1. Screen out the simulators that lack one of the Program's operations or readouts, or the method.
2. Estimate a simulator that conserves particles, on the Program as it was written. If it is
   decisive, it is chosen at once. Otherwise lower the Program (rewrite its gates as basic ones),
   and prune it to the causal light cone of its readouts. A simulator that runs some gates whole, as
   they were written, gets the original.
3. For each simulator and device: skip it if its quick lower bound exceeds the best time so far, or
   if it gives a reason of its own to be skipped, unless the user asked for it. Otherwise compile
   the Program for it, and estimate. Off the inputs' device, each copy adds the latency and the
   transfer time of devices/gpu_costs.py.
4. Estimate the Program as batches of light cones too, each with its own best simulator, unless the
   user asked for a simulator that runs gates whole or across processes.
   A simulator that follows light cones itself comes after those, so that the best time of all
   bounds its search for a plan. It may try a short search first, and a longer one at the end.
5. Sort by whether the forward pass fits in memory, whether the gradient fits, whether the candidate
   is only a fallback for the simulator that the user asked for, and then by the seconds of a
   training step (forward and backward).

A `job` below is a Task whose Program is not yet compiled for a simulator. No tensor is touched.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from qtorch.circuit.checks import shown
from qtorch.compiler.compile import NOISE, REWRITTEN, compile_for, resets_as_channels
from qtorch.compiler.cones import prune_to_light_cone
from qtorch.compiler.factorize import ConeFactorization, factorize
from qtorch.devices import gpu_costs, ir, memory
from qtorch.devices.registry import OPTIONS, SIMULATORS
from qtorch.devices.simulator import (
    ADJOINT,
    BACKPROP,
    CPU,
    SHIFT,
    Capabilities,
    Cost,
    Option,
    Simulator,
    Task,
)
from qtorch.qnode.options import SPSA

GROUP_SECONDS = 2e-4
"""The overhead of gathering one batch of light cones' angles, or of assembling the results."""

WIDEST_MATRIX = 14
"""No machine holds the matrix of a gate on many more wires."""

_EVOLUTIONS = ir.Evolution, ir.FusedMatrix
_LACKS = "it cannot run"
_USER_TERMS = {
    **dict.fromkeys(NOISE, "noise"),
    ir.Lindblad: "evolve with jumps",
    ir.MixedPreparation: "prepare_mixed",
    ir.Snapshot: "snapshots in one sweep",
    ir.Postselection: "postselect",
    ir.MeasureOrReset: "mid-circuit measurements",
    ir.Amplitudes: "state()",
    ir.NativeState: "overlaps of states",
    **dict.fromkeys((ir.Samples, ir.Counts), "shots"),
}
"""How error messages name each kind of operation or readout."""


def check_options(simulator: Any, diff_method: Any = "auto", shots: int | None = None) -> bool:
    """Raise for options that no circuit can have. Return whether they ask for parameter shift."""
    usages = [each.usage for each in OPTIONS.values()]
    for what, value, choices, kind, others in (
        ("simulator", simulator, ("auto", *SIMULATORS), Option, usages),
        ("diff_method", diff_method, ("auto", ADJOINT, SHIFT, BACKPROP), SPSA, ["qt.SPSA()"]),
    ):
        is_name = isinstance(value, str)
        if not (value in choices if is_name else isinstance(value, kind)):
            listed = ", ".join([*map(repr, choices), *others])
            error = ValueError if is_name else TypeError
            raise error(f"{what} must be one of {listed}; got {shown(value)}")
    if shots is not None and shots < 1:
        raise ValueError(f"shots must be at least 1, or None for exact results; got {shots}")
    if shots is not None and diff_method == BACKPROP:
        raise ValueError(
            f"diff_method={diff_method!r} needs the exact state, so it cannot be combined with "
            'shots; use diff_method="parameter-shift", "adjoint" or qt.SPSA()'
        )
    return shots is not None or diff_method == SHIFT


class CallContext(NamedTuple):
    """The facts about a call that its tensors' shapes do not show."""

    has_gradient: bool = True
    copies: int = 1
    """The product of the batch sizes of the enclosing `vmap` calls."""


class RouteCandidate(NamedTuple):
    """One way to run a call: a simulator, a method and, once estimated, a device and costs."""

    simulator: Simulator
    method: str = ""
    """The `diff_method`, or "" if screening ruled the simulator out."""
    rejection: str = ""
    """Why the candidate cannot be chosen, whatever it costs, or ""."""
    is_fallback: bool = False
    """Whether it is used only if the named simulator cannot do the job on the inputs' device."""
    task: Task | None = None
    """The task with the compiled Program and the device, once the candidate has been estimated."""
    costs: tuple[Cost, ...] = ()
    """The costs without a gradient and with one, so that a bool indexes them. () if unestimated."""
    is_skipped: bool = False
    """Whether `rejection` is the simulator's own reason to be skipped. The user can overrule that
    by asking for this simulator."""
    preparations: tuple[ir.StatePreparation, ...] = ()
    """The StatePreparations whose product is the `start` of the task's program."""
    factorization: ConeFactorization | None = None
    parts: tuple[RouteCandidate, ...] = ()
    """The candidate of each batch of cones, or of each prefix. `simulator` is the costliest's."""
    prefixes: tuple[tuple[int, ...], ...] = ()
    """If each snapshot has a run of its own (time_series.py), the readouts that each part gives."""

    @property
    def gradient_method(self) -> str | None:
        """The method to estimate a gradient for. None for parameter shift, which only adds runs."""
        return None if self.method == SHIFT else self.method

    @property
    def lacks_something(self) -> bool:
        """Whether it was ruled out for an operation or a readout that the simulator lacks."""
        return self.rejection.startswith(_LACKS)

    @property
    def step_cost(self) -> Cost:
        """The cost of a training step: a forward pass and its gradient."""
        return self.costs[1]

    def keeps_structure(self, program: ir.Program) -> bool:
        """Return whether the simulator runs some of the program's gates whole, without lowering."""
        declared = self.simulator.capabilities.operations.get(self.method, frozenset())
        return not (declared & ir.STRUCTURED).isdisjoint(program.kinds)

    def rank(self, has_gradient: bool = True) -> tuple[Any, ...]:
        """Return the sort key of step 5 above, for which less is better.

        Candidates whose forward pass does not fit come last, in order of size.
        """
        (forward, step), free = self.costs, math.inf
        if self.task is not None and step.bytes > memory.ALWAYS_FITS:
            free = memory.free_bytes(self.task.device)
        if forward.bytes > free:
            return True, forward.bytes
        return False, has_gradient and step.bytes > free, self.is_fallback, step.seconds

    @property
    def seconds_to_beat(self) -> float:
        """The time of a training step, or infinity if that does not fit in memory."""
        return math.inf if any(self.rank()[:2]) else self.step_cost.seconds


def _lacking(capabilities: Capabilities, method: str, program: ir.Program) -> frozenset[type]:
    """Return the kinds of operation and of readout that keep a simulator from running a program."""
    rewritten = REWRITTEN
    # Deferring measurements would add their ancillas to the state that is returned.
    if ir.NativeState in program.readout_kinds:
        rewritten = REWRITTEN - {ir.MeasureOrReset, ir.Conditional}
    unknown = program.kinds - ir.STRUCTURED - capabilities.accepted(method, program)
    operations = unknown - rewritten
    if not operations and not program.kinds.isdisjoint(NOISE):  # it cannot be deferred past noise
        has_channel = resets_as_channels(program) and ir.Kraus in capabilities.operations[method]
        operations = frozenset() if has_channel else unknown & {ir.MeasureOrReset}
    shots = {ir.Samples} if program.shots and not capabilities.has_shots else set()
    return operations | shots | (program.readout_kinds - capabilities.readouts)


def _screen(simulator: Simulator, program: ir.Program, name: str, wanted: str) -> RouteCandidate:
    """Return a candidate with the simulator's first wanted method that runs the program.

    Args:
        name: The simulator that the user asked for, or "auto".
        wanted: The `diff_method` that the user asked for, or "auto".
    """
    capabilities = simulator.capabilities
    rejection = f'it has no diff_method="{wanted}"'
    for method in capabilities.operations:
        if method != wanted and (wanted != "auto" or method == SHIFT):
            continue
        if lacking := _lacking(capabilities, method, program):
            words = " or ".join(sorted({_USER_TERMS.get(kind, "this circuit") for kind in lacking}))
            if ir.MeasureOrReset in lacking and not program.kinds.isdisjoint(NOISE):
                words += " with noise"
            is_general = wanted == "auto" or ir.Samples in lacking
            rejection = f"{_LACKS} {words}" + ("" if is_general else f" by {wanted}")
        elif name == simulator.name or (name == "auto" and capabilities.is_exact):
            return RouteCandidate(simulator, method)
        elif not capabilities.is_exact:
            return RouteCandidate(simulator, method, "it approximates, so it must be named")
        elif (
            not (program.is_pure or program.is_random)
            and {ir.OneQubitChannel, ir.MeasureOrReset} <= capabilities.operations[method]
        ):
            return RouteCandidate(simulator, method, is_fallback=True)
        else:
            return RouteCandidate(simulator, rejection=f'simulator="{name}" was asked for')
    return RouteCandidate(simulator, rejection=rejection)


def _advice(program: ir.Program) -> str:
    """Return, for an error message, the options with which a program does run."""
    parts = []
    for method in (SHIFT,) if program.shots else (ADJOINT, BACKPROP):
        able = [each for each in SIMULATORS.values() if method in each.capabilities.operations]
        if names := [
            f'"{each.name}"' for each in able if not _lacking(each.capabilities, method, program)
        ]:
            subject = "shots need" if program.shots else f'diff_method="{method}" needs'
            parts.append(f"{subject} simulator={' or '.join(names)}")
    return "; ".join(parts)


def _with_copies(cost: Cost, job: Task, passes: int) -> Cost:
    """Add the time to copy a job's inputs and outputs between devices, `passes` times."""
    sizes, itemsize = job.program.input_sizes, job.dtype.itemsize
    numbers = sum(size * (1 if i in job.shared else job.rows) for i, size in enumerate(sizes))
    copied = min(numbers * itemsize + job.output_bytes, 1 << 200)
    count = len(sizes) + len(job.program.readouts)
    return cost._replace(seconds=cost.seconds + passes * gpu_costs.copy_seconds(count, copied))


class Route:
    """Chooses how to run one program. The constructor raises if the options leave no way."""

    def __init__(self, program: ir.Program, named: Simulator | None, diff_method: str) -> None:
        self._name = name = named.name if named else "auto"
        self._wanted = diff_method if program.shifts is None else SHIFT
        # Processes that run together cannot each choose by their own estimates.
        self._collective = named.collective if named else None
        able = named.capabilities if named else None
        self._truncates = able is not None and not (able.is_exact or able.samples_noise)
        self._may_leave = self._collective is None
        """Whether a job with inputs on an accelerator may compute on the CPU."""
        self._simulators = [] if self._collective else [*SIMULATORS.values()]
        if named and program.shots and not named.capabilities.has_shots:
            self._simulators = [named]  # so that noise does not hide the error behind a fallback
        elif named and named.option:
            self._simulators.insert(0, named)
        self._program, self._candidates = program, self._screen(program)
        self._lowers = not (able and able.keeps_gates) and not any(
            each.simulator.name == name and each.keeps_structure(program)
            for each in self._candidates
        )
        self._lowers &= ir.Snapshot not in program.kinds
        """False if there are snapshots, or if the named simulator takes the gates as written.
        Either rules out light cones."""
        if all(candidate.rejection for candidate in self._candidates):
            asked = [each for each in self._candidates if name in ("auto", each.simulator.name)]
            reasons = "; ".join(f'"{each.simulator.name}": {each.rejection}' for each in asked)
            raise ValueError(f"this circuit cannot run as asked ({reasons}); {_advice(program)}")

    def _screen(self, program: ir.Program) -> list[RouteCandidate]:
        return [_screen(each, program, self._name, self._wanted) for each in self._simulators]

    def _placements(self, job: Task) -> list[tuple[RouteCandidate, torch.device]]:
        """Return each candidate with each device that it may compute on.

        The CPU comes first. It wins small jobs, whose other candidates then need no estimate.
        """
        home, placed = job.device, []
        may_leave = home.type not in ("cpu", "meta") and self._may_leave
        is_same = job.program is self._program
        for candidate in self._candidates if is_same else self._screen(job.program):
            simulator = candidate.simulator
            computes_on = simulator.capabilities.computes_on
            if simulator.name == self._name:
                device = simulator.place(home)
            else:
                device = CPU if may_leave and not computes_on(home) else home
            placed.append((candidate, device))
            if may_leave and candidate.method and device != CPU and computes_on(CPU):
                placed.append((candidate._replace(is_fallback=self._name != "auto"), CPU))
        return sorted(placed, key=lambda pair: (pair[0].is_fallback, pair[1] != CPU))

    def _estimate(
        self,
        candidate: RouteCandidate,
        job: Task,
        device: torch.device,
        fastest: float,
        is_thorough: bool,
    ) -> RouteCandidate:
        """Return the candidate with a task and costs, or rejected if it cannot beat `fastest`."""
        simulator, capabilities = candidate.simulator, candidate.simulator.capabilities
        placed = job if device == job.device else job._replace(device=device)

        def compiled() -> ir.Program:
            accepted = capabilities.accepted(candidate.method, job.program)
            return compile_for(
                job.program, accepted, capabilities.fuses_matrices, capabilities.keeps_gates
            )

        if simulator.name != self._name:
            if not capabilities.computes_on(device):
                return candidate._replace(rejection=f"it does not compute on {job.device.type}")
            if not is_thorough and fastest < math.inf and simulator.least_seconds(placed) > fastest:
                return candidate._replace(rejection="it is slower")
            if skip_reason := simulator.skip_reason(placed, compiled, fastest):
                return candidate._replace(rejection=skip_reason, is_skipped=True)
        task = placed.with_program(compiled())
        simulator, preparations = simulator.delegate(task), job.program.preparations
        costs = simulator.estimate(task, None), simulator.estimate(task, candidate.gradient_method)
        if device != job.device:
            costs = _with_copies(costs[0], job, 1), _with_copies(costs[1], job, 2)
        return candidate._replace(
            simulator=simulator, task=task, costs=costs, preparations=preparations
        )

    def _comes_last(self, candidate: RouteCandidate) -> bool:
        return self._name == "auto" and candidate.simulator.capabilities.follows_cones

    def _comes_first(self, candidate: RouteCandidate) -> bool:
        return self._name == "auto" and candidate.simulator.capabilities.conserves_particles

    def _estimate_first(self, job: Task) -> list[RouteCandidate]:
        """Return the candidates that conserve particles, for a job whose program is as written."""
        return [
            self._estimate(candidate, job, device, math.inf, True)
            if candidate.method
            else candidate
            for candidate, device in self._placements(job)
            if self._comes_first(candidate)
        ]

    def _decided(self, job: Task, first: Sequence[RouteCandidate]) -> list[RouteCandidate]:
        """Return all candidates, unestimated, behind a decisive one of `first`, or else []."""
        for each in first if job.device == CPU else ():
            if each.task is None or each.seconds_to_beat == math.inf:
                continue
            if each.simulator.is_decisive(each.task, each.step_cost):
                reason = f'"{each.simulator.name}" is made for this circuit'
                others = [own for own in self._candidates if own.simulator is not each.simulator]
                return [each, *[own._replace(rejection=own.rejection or reason) for own in others]]
        return []

    def _with_last(
        self, candidates: list[RouteCandidate], job: Task, is_thorough: bool
    ) -> list[RouteCandidate]:
        """Add the candidates that follow light cones themselves to the others, the best first."""
        placed = [pair for pair in self._placements(job) if self._comes_last(pair[0])]
        waiting = [(*pair, pair[0].simulator.first_search_bound(job)) for pair in placed]
        for candidate, device, bound in waiting:
            found, fastest = candidate, candidates[0].seconds_to_beat
            if candidate.method:
                found = self._estimate(candidate, job, device, min(fastest, bound), is_thorough)
            if found.is_skipped and bound < fastest:  # it gets a second turn, after the others
                waiting.append((candidate, device, math.inf))
            else:
                candidates = _in_order([*candidates, found])
        return candidates

    def _estimate_whole(
        self,
        job: Task,
        is_thorough: bool,
        written: ir.Program | None = None,
        first: Sequence[RouteCandidate] = (),
    ) -> list[RouteCandidate]:
        """Return the candidates that run the job's program in one piece, the best first.

        `written` is the program before lowering, for the simulators that run its gates whole.
        Those that come first are the given ones, and those that come last are left out.
        """
        candidates, needs_fallback = list(first), True
        fastest = min([each.seconds_to_beat for each in first if each.costs], default=math.inf)
        for candidate, device in self._placements(job):
            if candidate.is_fallback and not needs_fallback and not is_thorough:
                continue
            if self._comes_first(candidate) or self._comes_last(candidate):
                continue
            if candidate.method:
                own = job
                if written and candidate.keeps_structure(written):
                    own = job.with_program(written)
                candidate = self._estimate(candidate, own, device, fastest, is_thorough)
            if candidate.costs and not candidate.rejection:
                fastest = min(fastest, candidate.seconds_to_beat)
                needs_fallback &= candidate.is_fallback or fastest == math.inf
            candidates.append(candidate)
        if all(each.rejection for each in candidates):
            reasons = "; ".join(f'"{each.simulator.name}": {each.rejection}' for each in candidates)
            raise ValueError(f"no simulator runs this circuit on {job.device} ({reasons})")
        return _in_order(candidates)

    def _estimate_cones(self, job: Task, seconds_to_beat: float) -> list[RouteCandidate]:
        """Return the candidate that runs the job's light cones, or [] if it must be slower."""
        if (
            seconds_to_beat < 2 * GROUP_SECONDS
            or (found := factorize(job.program, seconds_to_beat)) is None
        ):
            return []
        seconds, parts = GROUP_SECONDS * (1 + len(found.batches)), list[RouteCandidate]()
        for batch in found.batches:
            if seconds + sum(part.step_cost.seconds for part in parts) > seconds_to_beat:
                return []
            own = job._replace(program=batch.program, rows=job.rows * batch.n_instances)
            parts.append(
                self._estimate_whole(own._replace(shared=batch.shared(job.shared)), False)[0]
            )
        sizes = (each.n_instances * sum(each.program.input_sizes) for each in found.batches)
        gathered = 4 * (job.rows * sum(sizes) * job.dtype.itemsize + job.output_bytes)
        # The batches run one after another, so a forward pass needs the largest one's memory. Each
        # keeps memory for a gradient, so a training step needs the sum.
        forward, step = zip(*[part.costs for part in parts], strict=True)
        costs = [
            Cost(
                seconds + sum(c.seconds for c in forward), gathered + max(c.bytes for c in forward)
            ),
            Cost(seconds + sum(c.seconds for c in step), gathered + sum(c.bytes for c in step)),
        ]
        costliest = max(parts, key=lambda part: part.step_cost)
        assert costliest.task is not None
        task = job._replace(program=found.program, device=costliest.task.device)
        return [
            costliest._replace(
                task=task, costs=tuple(costs), factorization=found, parts=tuple(parts)
            )
        ]

    def compare_costs(self, job: Task, is_thorough: bool = False) -> list[RouteCandidate]:
        """Return the candidates for a task of the translated program, the chosen one first.

        Unless `is_thorough` is set, those that cannot beat an earlier one are not estimated.
        """
        if self._collective:
            self._collective.require(job.program.n_wires)
        candidates = self._compare_costs(job, is_thorough)
        for each in candidates[0].parts or candidates[:1]:
            assert each.task is not None
            if fault := each.simulator.find_fault(each.task):
                if each.simulator.name == self._name:
                    raise RuntimeError(f'{fault}; use simulator="auto"')
                # The faulty simulator now gives a skip reason, so another one wins.
                return self._compare_costs(job, is_thorough)
        return candidates

    def compare_costs_for(
        self, job: Task, context: CallContext, is_thorough: bool
    ) -> list[RouteCandidate]:
        """Like `compare_costs`, but stay on the inputs' accelerator if the context favours it.

        `vmap` and parameter shift multiply the rows, and a call without a gradient needs less
        memory.
        """
        candidates, shifts = self.compare_costs(job, is_thorough), job.program.shifts or ()
        # A gradient by parameter shift takes two further runs for each frequency of each angle.
        runs = context.copies * (1 + 2 * sum(map(sum, shifts)) if context.has_gradient else 1)
        assert candidates[0].task is not None
        if candidates[0].task.device == job.device or (runs == 1 and context.has_gradient):
            return candidates
        able = [
            each
            for each in self.compare_costs(job._replace(rows=job.rows * runs))
            if not each.rejection
        ]
        best = min(able, key=partial(RouteCandidate.rank, has_gradient=context.has_gradient))
        if best.task is None or best.task.device != job.device:
            return candidates
        staying = copy.copy(self)
        staying._may_leave = False
        return staying.compare_costs(job, is_thorough)

    def _compare_costs(self, job: Task, is_thorough: bool) -> list[RouteCandidate]:
        written, first = job.program, self._estimate_first(job)
        if decided := self._decided(job, first):
            return decided
        if self._lowers:
            job = job.with_program(prune_to_light_cone(written))
        has_whole_gates = not written.kinds.isdisjoint(ir.STRUCTURED)
        whole_gates = written if has_whole_gates else None
        candidates = self._estimate_whole(job, is_thorough, whole_gates, first)
        if self._collective or not self._lowers:
            return candidates
        if candidates[0].simulator.capabilities.follows_cones and not written.shots:
            return candidates
        if not self._truncates:
            cones = self._estimate_cones(job, candidates[0].seconds_to_beat)
            return self._with_last(_in_order(candidates + cones), job, is_thorough)
        # Truncating cones gives other results than truncating the whole state. A row's result must
        # not depend on its batch, so the choice is made for one row.
        alone = job._replace(rows=1, shared=frozenset())
        whole = self._estimate_whole(alone, False)[0]
        if _in_order([whole, *self._estimate_cones(alone, whole.seconds_to_beat)])[0] is whole:
            return candidates
        return self._estimate_cones(job, math.inf) + candidates


def _in_order(candidates: Sequence[RouteCandidate]) -> list[RouteCandidate]:
    able = [each for each in candidates if not each.rejection]
    if len(able) > 1:
        able.sort(key=RouteCandidate.rank)
    return able + [each for each in candidates if each.rejection]


def alternatives(candidates: Sequence[RouteCandidate], gradient: bool) -> tuple[str, str]:
    """Return the end of an out-of-memory message: what each other way needs, and approximations."""
    first = candidates[0]
    assert first.task is not None
    skip_reasons = {
        each.simulator.name: each.rejection
        for each in candidates
        if each.is_skipped or (each.simulator.capabilities.follows_cones and each.lacks_something)
    }
    passed_over = "".join(
        f'; simulator="{name}" was passed over: {why}' for name, why in skip_reasons.items()
    )
    sizes = "".join(
        ("; its light cones" if each.factorization else f'; simulator="{each.simulator.name}"')
        + ("" if each.task.device == first.task.device else f" on {each.task.device}")
        + ("" if each.simulator.capabilities.is_exact else ", which approximates,")
        + f" would need {memory.format_bytes(each.costs[gradient].bytes)}"
        for each in candidates[1:]
        if each.task is not None
    )
    approximate, task = [], first.task
    if first.step_cost.seconds == math.inf and not first.parts:  # there is no plan at all
        note = first.simulator.explain_note(task)
        sizes = f"; {note}{sizes}" if note else sizes
    spans = [len(op.targets) for op in task.program.operations if type(op) in _EVOLUTIONS]
    if max(spans, default=0) > WIDEST_MATRIX:
        return (
            f"{sizes}; an evolve of terms that do not commute needs the whole state of its "
            f"{max(spans)} wires, and qt.templates.trotter approximates it by gates"
        ), ""
    for option in OPTIONS.values() if first.simulator.capabilities.is_exact else ():
        able = option.simulator_class.capabilities
        if able.is_exact or all(_lacking(able, each, task.program) for each in able.operations):
            continue
        if task.output_bytes >= memory.free_bytes(task.device):
            continue
        if option.simulator_class.exceeded_limit(task.program):
            continue
        if option.stored_name in sizes:  # the simulator's own note has already advised it
            continue
        if not able.samples_noise:
            approximate.append(f"; simulator={option.usage} would run it, and approximates")
        elif not task.program.is_pure:
            size = memory.format_bytes(task.state_bytes)
            approximate.append(f"; simulator={option.usage} samples the noise, on states of {size}")
    return sizes + passed_over, "".join(approximate)
