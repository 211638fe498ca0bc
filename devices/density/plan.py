"""Gate and channel fusion for the density-matrix simulator (see simulator.py).

Consecutive operations within one or two wires become a FusedChannel, whose Pauli transfer matrix is
the product R_m ... R_1 of theirs. A channel E on k qubits has R[P, Q] = trace(P E(Q)) / 2**k, which
acts on the state, the coefficients trace(P rho) of the Pauli strings P. R is 4 x 4 on one qubit,
16 x 16 on two, and 8 x 8 on a qubit and a classical bit, whose index runs over the probabilities of
0 and 1. A wire is a qubit or a classical bit. A one-wire operation joins the last step on its wire
if that is a FusedChannel, or else the next one. If none follows, it gets a FusedChannel of its own.

The plan also finds when each wire is active, that is, has an axis in the state. With q active
qubits and b active classical bits, one row of the state (one sample of the batch) holds 4**q 2**b
real numbers. The plan itself holds no tensors.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from qtorch.devices import ir
from qtorch.devices.density.lindblad import LindbladStep
from qtorch.devices.density.readouts import NeededCoefficients
from qtorch.devices.ir.modifiers import evolution_without_controls


class FusedChannel:
    """Operations on one or two wires, first to last, that are applied as one transfer matrix."""

    def __init__(self, wires: tuple[int, ...], operations: list[ir.Operation]) -> None:
        self.wires, self.operations = wires, operations

    def key(self) -> Hashable:
        """Return what equal channels have in common."""
        return self.wires, *map(ir.key_of, self.operations)


class ConditionalStep(NamedTuple):
    """The fused form of an ir.Conditional: `steps` act where the bits match one of `cases`."""

    wires: tuple[int, ...]
    cases: tuple[ir.Controls, ...]
    steps: list[DensityStep]


KrausOperation = (
    ir.FusedOneQubitGate
    | ir.MultiRZ
    | ir.ConstantMatrix
    | ir.Kraus
    | ir.InputMatrix
    | ir.InputKraus
)
"""What can be applied by its Kraus operators K, as sum(K rho K^H), with no transfer matrix."""
_AT_RUN_TIME = ir.InputMatrix | ir.InputKraus | ir.MixedPreparation
_Unfused = ir.Depolarizing | ir.Postselection | ir.MixedPreparation | ir.Snapshot
DensityStep = FusedChannel | ConditionalStep | LindbladStep | KrausOperation | _Unfused
"""What the plan applies in one go.

An operation stays unfused if it has three wires or more, if it is a Postselection, or if its
matrices are given at run time. A Snapshot's targets here are only the wires that it reads.
"""


class DensityStage(NamedTuple):
    """One step for torch, or consecutive two-qubit FusedChannels that one kernel call applies.

    That call also serves the snapshots between them.
    """

    steps: range
    """Indices into `DensityPlan.steps`."""
    is_one_kernel_call: bool


def _only_letters(program: ir.Program) -> dict[int, int]:
    """Return 1, 2 or 3 for each wire that the readouts measure only as X, only as Y or only as Z.

    Two of such a wire's four coefficients suffice at the end. The result is empty unless all
    readouts are exact Expectations, without readout errors.
    """
    readouts = [each for each in program.readouts if isinstance(each, ir.Expectations)]
    if len(readouts) < len(program.readouts) or program.shots or program.readout_errors:
        return {}
    if ir.Snapshot in program.kinds:
        return {}
    pairs = {pair for each in readouts for terms in each.sums for _, word in terms for pair in word}
    counts = Counter(wire for wire, _ in pairs)
    return {wire: "IXYZ".index(letter) for wire, letter in pairs if counts[wire] == 1}


class DensityPlan:
    """A program's fused steps, and the size of the state at each of them.

    A wire becomes active at its first step, but a given start state makes all qubits active at
    once. Unless a readout (a requested output) reads a wire, it is traced out after its last step.
    """

    def __init__(self, program: ir.Program) -> None:
        self._program = program
        distinct = {id(each): each for each in program.readouts}.items()
        self.read_wires = {wire for _, readout in distinct for wire in ir.read_wires(readout)}
        known: dict[ir.Readout, NeededCoefficients] = {}
        self.needed: dict[int, NeededCoefficients] = {}
        """What to gather for each readout of a snapshot, by its index. Equal ones share these."""
        for index in sorted({*range(len(program.readouts))}.difference(program.final_readouts)):
            if (readout := program.readouts[index]) not in known:
                known[readout] = NeededCoefficients(readout, program)
            self.needed[index] = known[readout]
        self.fused: list[FusedChannel] = []
        """Every FusedChannel, including those inside ConditionalSteps."""
        self.steps = self._fuse(
            [o for o in program.operations if not isinstance(o, ir.ReadoutError)]
        )
        self.only_letters = _only_letters(program)
        self.last_step = {
            wire: index for index, step in enumerate(self.steps) for wire in step.wires
        }
        self.traced_after: list[list[int]] = [[] for _ in self.steps]
        """For each step, the wires to trace out after it."""
        for wire in self.last_step.keys() - self.read_wires:
            self.traced_after[self.last_step[wire]].append(wire)
        active = set() if program.start is None else set(range(program.n_wires))
        log2_size = self._log2_size(active)
        self.sizes: list[int] = []
        """For each step, how many numbers one row of the state holds."""
        self.saved_copies = [*map(self._saved_copies, self.steps)]
        """For each step, how many copies of the state autograd saves if torch runs the step."""
        first, self._gatherable = 4 << log2_size, set[int]()
        """The snapshots whose qubits all have axes already, while no classical bit has one."""
        for index, (step, ending) in enumerate(zip(self.steps, self.traced_after, strict=True)):
            if isinstance(step, ir.Snapshot) and active >= {*step.wires}:
                self._gatherable |= {index} if log2_size == 2 * len(active) else set()
            log2_size += self._log2_size(set(step.wires) - active)
            active.update(step.wires)
            self.sizes.append(1 << log2_size)
            log2_size -= self._log2_size(ending)
            active.difference_update(ending)
        self.end_numbers = first, 2 << self._log2_size(active | self.read_wires)
        """The working memory, in reals per row, to build the first state and to read the last."""
        self.lindblad_steps = [
            (each, size)
            for step, size in zip(self.steps, self.sizes, strict=True)
            for each in (step.steps if isinstance(step, ConditionalStep) else [step])
            if isinstance(each, LindbladStep)
        ]
        """Each LindbladStep, with the size of its state."""
        self.factor_numbers = Counter[frozenset[int]]()
        """For each set of the program's inputs, the matrix entries built from just those inputs.

        Each angle or strength in a FusedChannel counts as one transfer matrix.
        """
        for step in self.fused:
            for angle in (angle for each in step.operations for angle in ir.angles_of(each)):
                sources = frozenset(source for source, _, _ in angle.terms)
                self.factor_numbers[sources] += 1 << 2 * self._log2_size(step.wires)

    def stages(self, has_kernel: bool) -> list[DensityStage]:
        stages: list[DensityStage] = []
        waiting: list[DensityStage] = []
        """Snapshots that join the kernel call before them, if that call goes on."""
        for index, step in enumerate(self.steps):
            is_pair = isinstance(step, FusedChannel) and self._log2_size(step.wires) == 4
            own = DensityStage(range(index, index + 1), has_kernel and is_pair)
            is_open = bool(stages) and stages[-1].is_one_kernel_call
            if is_open and index in self._gatherable:
                waiting.append(own)
            elif is_open and own.is_one_kernel_call:
                stages[-1], waiting = DensityStage(range(stages[-1].steps[0], index + 1), True), []
            else:
                stages += [*waiting, own]
                waiting = []
        return stages + waiting

    def fused_in(self, stage: DensityStage) -> list[FusedChannel]:
        return [
            step for index in stage.steps if isinstance(step := self.steps[index], FusedChannel)
        ]

    def axis_size(self, wire: int) -> int:
        return 4 if wire < self._program.n_wires else 2

    def _log2_size(self, wires: Iterable[int]) -> int:
        return sum(self.axis_size(wire) // 2 for wire in wires)

    def _saved_copies(self, step: DensityStep) -> int:
        if isinstance(step, ConditionalStep):
            return 2 + sum(map(self._saved_copies, step.steps))
        if isinstance(step, ir.InputKraus):
            return 4 + 4 * self._program.input_sizes[step.source] // (2 << 2 * len(step.targets))
        if isinstance(step, ir.Kraus):
            return 4 + 4 * len(step.matrices)
        return (
            1
            if isinstance(step, FusedChannel | LindbladStep | ir.Depolarizing | ir.Snapshot)
            else 8
        )

    def _fuse(self, operations: Sequence[ir.Operation]) -> list[DensityStep]:
        steps: list[DensityStep] = []
        latest: dict[int, FusedChannel] = {}
        """For each wire, its last step, as long as that step can take more operations."""
        waiting: dict[int, list[ir.Operation]] = defaultdict(list)
        """For each wire, the one-wire operations that will open its next step."""

        def begin(wires: tuple[int, ...]) -> None:
            step = FusedChannel(wires, [each for wire in wires for each in waiting.pop(wire, ())])
            steps.append(step)
            self.fused.append(step)
            latest.update(dict.fromkeys(wires, step))

        def close(wires: Iterable[int]) -> None:
            for wire in wires:
                if wire in waiting:
                    begin((wire,))
                latest.pop(wire, None)

        def add_alone(step: DensityStep) -> None:
            close(step.wires)
            last = steps[-1] if steps else None
            if type(step) is LindbladStep and type(last) is LindbladStep and last.takes(step):
                last.operations += step.operations
            else:
                steps.append(step)

        for operation in operations:
            wires = operation.wires
            if isinstance(operation, ir.Conditional):
                add_alone(ConditionalStep(wires, operation.cases, self._fuse(operation.operations)))
            elif isinstance(operation, ir.Snapshot):
                close([*waiting, *latest])
                read = {wire for i in operation.readouts for wire in self.needed[i].wires}
                steps.append(operation._replace(targets=tuple(read)))
            elif isinstance(operation, ir.Lindblad):
                add_alone(LindbladStep(operation))
            elif isinstance(operation, ir.Evolution):
                add_alone(LindbladStep(ir.Lindblad(*evolution_without_controls(operation)[:3], ())))
            elif isinstance(operation, _AT_RUN_TIME | ir.Postselection) or (
                len(wires) > 2 and isinstance(operation, KrausOperation | ir.Depolarizing)
            ):
                add_alone(operation)
            elif len(wires) == 1 and wires[0] not in latest:
                waiting[wires[0]].append(operation)
            else:
                if wires[0] not in latest or latest[wires[0]] is not latest.get(wires[-1]):
                    begin(wires)
                latest[wires[0]].operations.append(operation)
        for wire in list(waiting):
            begin((wire,))
        return steps
