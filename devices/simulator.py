"""The contract between a simulator and the rest of qtorch.

A simulator declares its `Capabilities`, estimates the `Cost` of a `Task`, and evaluates the task's
Program: a function from real input arrays to one real output array per readout, a measured quantity
such as a list of expectation values. Plain autograd differentiates a `Simulator`. An
`AdjointSimulator` also has a kernel, `forward` and `backward`, that computes vector-Jacobian
products itself. On a statevector it uses the adjoint method, which runs the circuit backwards and
needs a fixed number of states (Jones and Gacon, arXiv:2009.02823).

Inputs and outputs are real, and hold these numbers in this order, whatever their actual shapes:

    input i:                     (rows or 1, jets, program.input_sizes[i])
    output j and its cotangent:  (rows, jets, program.output_sizes[j])

A cotangent is the gradient of the loss with respect to an output. A row is one sample of the
flattened batch. An input with one row is shared by all rows, and its gradient is the sum over them.
A complex number is a (real, imaginary) pair along the last axis. Wire 0 is the most significant bit
of a basis state's index. The exception is the output of a NativeState readout, which is the final
state in the simulator's own layout and may be complex.

A jet is a hyper-dual number: a dual number with k nilpotent units e_i, where e_i**2 = 0. It has
jets = 2**k components, one per subset of the units, indexed by the subset's bitmask. k = 0 is
ordinary arithmetic, and each unit carries one more directional derivative. So one kernel over jets
gives derivatives of every order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices.ir import Postselection, Program
from qtorch.devices.overlaps import gram_seconds

ADJOINT, SHIFT, BACKPROP = "adjoint", "parameter-shift", "backprop"
"""The values of `diff_method`."""

CPU = torch.device("cpu")

OUTCOMES_AT_ONCE = 1 << 22
"""How many probabilities one call of `sample` may hold, over all of its rows."""


class Task(NamedTuple):
    """A program, with the batch size, derivative order, precision and device of one run."""

    program: Program
    rows: int
    """The number of samples in the flattened batch."""
    jets: int
    """2**k for k nested directional derivatives, and 1 for plain values."""
    dtype: torch.dtype
    """The real type of all inputs and outputs: float32 or float64."""
    device: torch.device
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shape to give each readout's output. It holds (rows, jets, size) numbers."""
    shared: frozenset[int] = frozenset()
    """The indices of the inputs that have one row, which an estimate may count once."""
    shifted: tuple[tuple[int, int] | None, ...] = ()
    """If given, the rows are (circuits, 2, len(shifted)) copies, with one angle moved up or down.

    This has the (input, entry) of each pair's angle, or None unless it moves by pi / 2. At most two
    pairs, which are adjacent, move the same angle. A simulator is free to ignore this.
    """
    has_frozen_start: bool = False
    """Whether nobody needs the start state's gradient, so that `backward` may give zeros for it."""

    def with_program(self, program: Program) -> Task:
        return self if program is self.program else Task(program, *self[1:])

    def resized(self, rows: int, jets: int = 1, program: Program | None = None) -> Task:
        """Return a task of another size, with outputs of shape (rows, jets, size)."""
        program = program or self.program
        shapes = tuple([(rows, jets, size) for size in program.output_sizes])
        return Task(program, rows, jets, self.dtype, self.device, shapes)

    @property
    def state_bytes(self) -> int:
        """The bytes of one row's dense statevector: (jets, 2**n_wires) complex numbers."""
        return self.jets * 2 * self.dtype.itemsize << self.program.n_wires

    @property
    def output_bytes(self) -> int:
        return self.rows * self.jets * sum(self.program.output_sizes) * self.dtype.itemsize


class Capabilities(NamedTuple):
    """What a simulator supports. qnode/route.py and the conformance tests choose by these."""

    operations: Mapping[str, frozenset[type]]
    """The types of operation that it runs under each `diff_method`, the preferred method first.

    The key ADJOINT requires an AdjointSimulator. The key BACKPROP says that plain autograd can
    differentiate `evaluate`. The compiler rewrites other operations as the listed ones.
    """
    readouts: frozenset[type]
    """The types of readout that it computes. NativeState among them requires `fidelities`."""
    devices: tuple[str, ...] | None
    """The types of device that it computes on, or None for any."""
    operation_seconds: float
    """A lower bound on the time of one operation, however small the task."""
    ops_with_shots: frozenset[type] = frozenset()
    """Further kinds of operation, which it runs only with shots."""
    adjoint_ops: frozenset[type] = frozenset()
    """The types of operation and of readout that its adjoint kernel, `forward`, takes."""
    is_exact: bool = True
    """Whether its results are exact up to rounding. "auto" chooses only exact simulators."""
    samples_noise: bool = False
    """Whether its results are means over sampled noise. Its programs are then `is_random`."""
    fuses_matrices: bool = False
    """Whether it gains when neighbouring gates become one matrix on a few wires."""
    has_shots: bool = False
    """Whether it samples measurement outcomes, and so has `sample`."""
    max_order: float = math.inf
    """The highest order of derivative that it has by ADJOINT."""
    has_forward_mode: bool = True
    """Whether its kernel takes jets > 1, as forward mode and every order past the first need."""
    values_only: frozenset[type] = frozenset()
    """The readouts that it gives but cannot differentiate by ADJOINT."""
    follows_cones: bool = False
    """Whether it runs each term on its own light cone, so that the route need not cut for it."""
    keeps_gates: bool = False
    """Whether the compiler must not merge or move gates, as when it truncates after each."""
    conserves_particles: bool = False
    """Whether it runs only circuits that conserve particles, which lowered gates would hide."""

    def computes_on(self, device: torch.device) -> bool:
        return self.devices is None or device.type in self.devices

    def accepted(self, method: str, program: Program) -> frozenset[type]:
        """Return the types of operation that the program may keep under a `diff_method`."""
        # Postselection reweights earlier measurements' outcomes, so those cannot be sampled first.
        if program.shots is None or Postselection in program.kinds:
            return self.operations[method]
        return self.operations[method] | self.ops_with_shots


class Cost(NamedTuple):
    """The estimated time and peak memory of a task."""

    seconds: float
    """A rough figure, which only has to rank simulators."""
    bytes: int


class OutcomeCounts(NamedTuple):
    """A sparse histogram of shots, with one entry for each (row, outcome) that occurred.

    A row whose state is not finite has no entries.
    """

    rows: np.ndarray
    """Each entry's row of the batch, of shape (entries,)."""
    bits: np.ndarray
    """Each entry's outcome, of shape (entries, measured wires)."""
    counts: np.ndarray
    """How many shots gave each entry, of shape (entries,)."""


class OutcomeProbabilities(NamedTuple):
    """The distribution of each row's outcomes, from which shots.py draws the shots itself."""

    probabilities: Tensor
    """Of shape (rows, 2**width), or the amplitudes, (rows, 2**width, 2), whose squares they are."""
    places: tuple[int, ...]
    """For each measured wire, its bit in an outcome's index, counted from the least significant."""


class BatchPart(NamedTuple):
    """A task and its inputs, whose outputs are those of some rows of a larger batch."""

    rows: np.ndarray
    """Those rows' numbers, of shape (task.rows,)."""
    task: Task
    inputs: Sequence[Tensor]


KernelCall = Callable[[Task, Sequence[Tensor], bool], Sequence[Tensor]]
"""`run_kernel(task, tensors, gradient)`, which calls a simulator's adjoint kernel.

If `gradient` is False, `tensors` are the inputs, and the result is the outputs of `forward`. If it
is True, they are the inputs and then the cotangents, and the result is the gradients of `backward`.
"""


class Collective(ABC):
    """The processes that make each call of a distributed simulator together."""

    @abstractmethod
    def require(self, n_wires: int) -> None:
        """Raise ValueError if a circuit of `n_wires` is too small to split among the processes."""

    @abstractmethod
    def agreeing(
        self, task: Task, tensors: Sequence[Tensor], step: str, gradient: str | None
    ) -> AbstractContextManager[Sequence[Tensor]]:
        """Return a context in which all processes make the same kernel call.

        All processes raise if their calls differ, or do not fit in memory.

        Args:
            tensors: the inputs, followed in a backward call by the cotangents.
            step: the kind of call, such as "a gradient". It is compared, and shown in errors.
            gradient: as in `Simulator.estimate`.

        Returns:
            A context that gives the tensors to run with. They have the shapes of `tensors`, and are
                equal on all processes.
        """

    @abstractmethod
    def report_error(self, error: Exception) -> None:
        """Make the other processes raise the error with which this one left a call."""


class Simulator(ABC):
    """One method of running Programs. Threads share an instance, so it holds only caches.

    A subclass sets `name` and `capabilities`, and defines `estimate` and `evaluate`.
    """

    name: str
    capabilities: Capabilities
    option: Option | None = None
    """The Option that built this simulator, or None if users ask for it by name."""
    order_advice = 'use simulator="auto"'
    """What an error advises when a derivative's order is too high for this simulator."""
    collective: Collective | None = None
    """The processes that share each call, or None if one process runs it."""

    def delegate(self, task: Task) -> Simulator:
        """Return `self`, or a simulator of the same operations that suits the task better."""
        return self

    def place(self, device: torch.device) -> torch.device:
        """Return the device on which to simulate when the caller's tensors are on `device`."""
        return device if self.capabilities.computes_on(device) else CPU

    @staticmethod
    def exceeded_limit(program: Program) -> str | None:
        """Return a fixed limit, as on a gate's wires, that rules the program out, or None."""
        return None

    def find_fault(self, task: Task) -> str | None:
        """Return why the kernels are unreliable in the task's device and precision, or None.

        This may run a self-test, so only the simulator that has been chosen is asked. After a
        fault, `skip_reason` must rule out tasks of that device and precision.
        """
        return None

    def skip_reason(
        self, job: Task, compiled: Callable[[], Program], seconds_to_beat: float = math.inf
    ) -> str | None:
        """Return why "auto" must skip this simulator for a task, or None.

        Args:
            job: the task, whose program is not yet compiled for this simulator.
            compiled: returns the compiled program. Call it last, since it costs more than most
                checks do.
            seconds_to_beat: the best estimate so far. A search for a plan should give up after a
                time in proportion to it.
        """
        return None

    def is_decisive(self, task: Task, step: Cost) -> bool:
        """Return True if "auto" may choose this simulator without planning for any other.

        It is asked of a simulator that conserves particles, with the cost of a training step.
        """
        return False

    def first_search_bound(self, job: Task) -> float:
        """Return the highest `seconds_to_beat` to search under before the others have had a turn.

        It applies to a simulator that follows light cones. If that one gives up, it is asked again.
        """
        return math.inf

    def least_seconds(self, job: Task) -> float:
        """Return a quick lower bound on the estimated time of an uncompiled task's gradient."""
        return self.capabilities.operation_seconds * len(job.program.operations)

    def kernel_covers(self, task: Task) -> bool:
        """Return True if the adjoint kernel computes every output directly.

        The caller may then skip `evaluate`, and call the kernel once.
        """
        return task.program.kinds | task.program.readout_kinds <= self.capabilities.adjoint_ops

    def rows_at_once(self, program: Program) -> int:
        """Return the largest number of rows to pass to one call of `sample`."""
        outcomes = min(program.shots or 1, 1 << program.n_wires + program.n_bits)
        return max(1, OUTCOMES_AT_ONCE // max(outcomes, 1 << program.n_wires))

    def split_batch(self, task: Task, inputs: Sequence[Tensor]) -> Iterator[BatchPart] | None:
        """Return parts in which to `compute` or `sample` a batch of shifted circuits, or None.

        Each row is in one part. A part's program has the same readouts, but may resume from a state
        that was computed for it. Its inputs may be overwritten when the next part is asked for.

        Args:
            inputs: tensors of shape (rows or 1, 1, input size), which need no gradient.
        """
        return None

    def describe_memory(self, program: Program) -> str:
        """Return the plural subject of a memory error's message, such as "34 qubits"."""
        return f"{program.n_wires} qubits"

    def explain_note(self, task: Task) -> str:
        """Return the text that `explain` adds when this simulator is chosen."""
        return ""

    @abstractmethod
    def estimate(self, task: Task, gradient: str | None) -> Cost:
        """Return the time and the peak memory of a task, without running it.

        Args:
            gradient: ADJOINT or BACKPROP to include a backward pass by that method, or None.
        """

    @abstractmethod
    def evaluate(
        self, task: Task, inputs: Sequence[Tensor], run_kernel: KernelCall | None
    ) -> Sequence[Tensor]:
        """Return the outputs differentiably, using only torch operations and `run_kernel`.

        Args:
            inputs: for each input, (rows or 1, jets, input size) numbers.
            run_kernel: this simulator's adjoint kernel as a differentiable function. It is None
                under BACKPROP.

        Returns:
            For each readout j, a tensor of shape task.shapes[j]. The simulator chooses the shape of
                a NativeState, whose first axis is the rows.
        """

    def compute(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs of `evaluate`, in the same shapes, detached from autograd."""
        with torch.no_grad():
            return [output.detach() for output in self.evaluate(task, inputs, None)]

    def sample(
        self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator
    ) -> Iterator[OutcomeCounts | OutcomeProbabilities]:
        """Sample `program.shots` outcomes per row in each measurement basis.

        Args:
            inputs: detached tensors of shape (rows or 1, 1, input size).
            random: the generator from which to sample.

        Yields:
            A histogram for each basis of `shots.bases_of(program)`, in order. Its bits have the
                shape (entries, len(basis.letters)), with the wires in the order of `basis.letters`.
                A simulator that has all the outcomes' probabilities yields those instead.
        """
        raise NotImplementedError(f"{self.name} has no shots")

    def fidelities(self, left: Tensor, right: Tensor) -> Tensor:
        """Return trace(rho_i sigma_j), which is |<psi_i|phi_j>|**2 for pure states.

        Args:
            left, right: outputs of a NativeState readout, of shapes (m, ...) and (n, ...). They
                hold the m states rho_i (or psi_i), and the n states sigma_j (or phi_j).

        Returns:
            A real, differentiable tensor of shape (m, n).
        """
        raise NotImplementedError(f"{self.name} gives no overlaps")

    def fidelity_seconds(self, task: Task, m: int, n: int) -> float:
        """Estimate `fidelities` of m by n of the task's final states, without a gradient.

        The default takes a state for a complex vector that fills a quarter of its row's memory.
        """
        many = task._replace(rows=1 << 16)
        size = self.estimate(many, None).bytes // (4 * many.rows * task.dtype.itemsize)
        return gram_seconds(m, n, size, 2, task.dtype, task.device)


class Option:
    """A value of `simulator=` that holds settings and builds its simulator from them.

    A subclass is a frozen dataclass that checks its fields, which are numbers, strings or None.
    Pickles and exported programs store them by name.
    """

    simulator_class: ClassVar[type[Simulator]]
    """The class to build, whose constructor takes the settings as keywords."""
    stored_name: ClassVar[str]
    """The option's name in exported programs, which must never change."""
    usage: ClassVar[str]
    """How users write the option, for error messages."""

    def settings(self) -> dict[str, Any]:
        return dict(vars(self))

    def restore(self, settings: Mapping[str, Any]) -> None:
        """Fill an empty instance with settings from a file, and check them."""
        type(self).__init__(self, **settings)

    def __setstate__(self, settings: dict[str, Any]) -> None:
        self.restore(settings)

    def build(self) -> Simulator:
        simulator = self.simulator_class(**self.settings())
        simulator.name, simulator.option = repr(self), self
        return simulator


class AdjointSimulator(Simulator):
    """A simulator whose kernel computes its own vector-Jacobian products, over jets."""

    @abstractmethod
    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        """Run a program of `capabilities.adjoint_ops`, outside autograd.

        Args:
            inputs: for each input, (rows or 1, jets, input size) numbers.
            keep: whether a `backward` with the same inputs will follow.

        Returns:
            For each readout j, a newly allocated tensor of shape task.shapes[j], which holds (rows,
                jets, output size) numbers.
            A memo, such as the final state, or None. It saves work in one call of `backward`, which
                consumes it.
        """

    @abstractmethod
    def backward(
        self, task: Task, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], memo: Any = None
    ) -> list[Tensor]:
        """Return the gradient of sum(cotangents * outputs) with respect to each input.

        The multiplication is that of jets, so each gradient is a jet too.

        Args:
            inputs: for each input, (rows or 1, jets, input size) numbers.
            cotangents: for each readout, (rows, jets, output size) numbers.
            memo: from `forward` on the same inputs, or None to run the circuit again.

        Returns:
            For each input, a tensor of that input's shape. A shared input's is summed over rows.
        """

    def run_kernel(self, task: Task, tensors: Sequence[Tensor], gradient: bool) -> list[Tensor]:
        """Call `forward` or `backward` as a KernelCall, outside autograd."""
        count = len(task.program.input_sizes)
        if gradient:
            return self.backward(task, tensors[:count], tensors[count:])
        return self.forward(task, tensors)[0]

    def compute(self, task: Task, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return [output.detach() for output in self.evaluate(task, inputs, self.run_kernel)]
