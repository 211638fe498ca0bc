"""The operations of the intermediate representation: gates, channels and measurements.

Operations are immutable records of constants, and hold no torch tensors. What varies between calls
comes from the program's inputs, which are flat real arrays, through an Angle or a `source`. Common
fields and properties:

    targets     the wires whose bits may change. The first is the highest bit of a matrix's index
    controls    (wire, bit) pairs. The operation acts where all of them hold, and is I elsewhere
    wires       every wire involved. The operation commutes with Z on those that are not targets
    source      the index of an input. Complex numbers lie there as (real, imaginary) pairs

Constant matrices are NumPy arrays, which may be complex. The shape of an input is that for one
sample of the batch, before it is flattened, and its last axis of 2 is (real, imaginary).

Formulas include the global phase, ^H is the conjugate transpose, and k is the number of targets.
psi is a statevector, and rho a density matrix. To lower an operation is to rewrite it as simpler
ones (lowering.py). Exported programs store the fields by position (serial.py), so their order must
not change.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import accumulate
from typing import NamedTuple, get_args

import numpy as np

from qtorch.devices.algebra.paulis import PauliString

Controls = tuple[tuple[int, int], ...]
"""(wire, bit) pairs. A controlled operation acts where each of these wires holds its bit."""

WIDEST_MULTI_RZ = 4
"""The most wires of a MultiRZ.

A wider string of Zs is a PauliGadget, so that its wires need not fit in one tile, the block of
amplitudes that a kernel works on at a time.
"""


class Angle(NamedTuple):
    """An affine function of the inputs: offset + sum(weight * inputs[source][entry]).

    It is a rotation angle in radians, or else the strength or probability of some noise.
    """

    offset: float
    terms: tuple[tuple[int, int, float], ...] = ()
    """(source, entry, weight) triples. Without any, the angle is a constant."""


class AxisRotation(NamedTuple):
    """exp(-i angle P / 2), where P is the Pauli matrix that `axis` names: "X", "Y" or "Z"."""

    axis: str
    angle: Angle


class FusedOneQubitGate(NamedTuple):
    """U = R_m ... R_1 on `target`, which a simulator may apply as one 2 x 2 matrix."""

    target: int
    rotations: tuple[AxisRotation, ...]
    """R_1 to R_m, in the order in which they act."""
    controls: Controls = ()

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.target,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.target, *[w for w, _ in self.controls]) if self.controls else (self.target,)


class XGate(NamedTuple):
    """X on `target` or, with a `control`, the CNOT |c, t> -> |c, t XOR c>.

    Both only relabel basis states, so a simulator need not move any amplitude.
    """

    target: int
    control: int | None = None

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.target,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.target,) if self.control is None else (self.target, self.control)


class MultiRZ(NamedTuple):
    """exp(-i angle Z...Z / 2) on up to WIDEST_MULTI_RZ wires. On none, it is a global phase.

    It is diagonal, and so has no targets.
    """

    wires: tuple[int, ...]
    angle: Angle

    @property
    def targets(self) -> tuple[int, ...]:
        return ()


class ConstantMatrix(NamedTuple):
    """psi -> matrix psi on `targets`, for a constant unitary of shape (2**k, 2**k)."""

    targets: tuple[int, ...]
    matrix: np.ndarray
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[w for w, _ in self.controls]) if self.controls else self.targets


class InputMatrix(NamedTuple):
    """psi -> U psi on `targets`, where U = inputs[source][place].

    The input is a stack of shape (matrices, 2**k, 2**k, 2). A user's U is only approximately
    unitary, and the jump operators that the trajectory simulator passes are not unitary at all.
    """

    targets: tuple[int, ...]
    source: int
    place: int = 0
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[w for w, _ in self.controls]) if self.controls else self.targets


class PauliGadget(NamedTuple):
    """exp(-i angle P / 2), for a Pauli string P.

    `word` is P. A PauliGadget is the lowered form of any rotation that fits neither a
    FusedOneQubitGate nor a MultiRZ. Its targets are the wires on which P has X or Y.
    """

    word: PauliString
    angle: Angle
    controls: Controls = ()

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple([wire for wire, letter in self.word if letter != "Z"])

    @property
    def wires(self) -> tuple[int, ...]:
        return (*[wire for wire, _ in self.word], *[wire for wire, _ in self.controls])


class PauliRotation(NamedTuple):
    """exp(-i angle P / 2), as the circuit wrote it, before any lowering."""

    targets: tuple[int, ...]
    letters: str
    """P, as one of "I", "X", "Y" and "Z" for each target."""
    angle: Angle
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[w for w, _ in self.controls]) if self.controls else self.targets


class Excitation(NamedTuple):
    """exp(angle (T - T^H) / 2), a Givens rotation of pairs of basis states by angle / 2.

    T is |10><01| on two targets, or |1100><0011| on four, times Z on each `signing` wire.
    """

    targets: tuple[int, ...]
    signing: tuple[int, ...]
    """The wires of a fermionic excitation's Jordan-Wigner string. A qubit excitation has none."""
    angle: Angle
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *self.signing, *[wire for wire, _ in self.controls])


class OrbitalRotation(NamedTuple):
    """a^H_i -> sum_j u[j, i] a^H_j on the modes `targets`, where u = inputs[source][place].

    The input is a stack of shape (matrices, k, k, 2).
    """

    targets: tuple[int, ...]
    """The modes, in the order of the Jordan-Wigner map."""
    strings: tuple[tuple[int, ...], ...]
    """The other wires that lie between each mode and the next, in that map."""
    source: int
    place: int
    blocks: int
    """The input that holds `orbital_blocks.smooth_blocks` of the stack, for the lowering."""
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        between = [wire for string in self.strings for wire in string]
        return (*self.targets, *between, *[wire for wire, _ in self.controls])


class Clifford(NamedTuple):
    """A gate of `algebra.clifford.CLIFFORDS`, with the global phase that gates.py gives it."""

    targets: tuple[int, ...]
    """All the gate's own wires in order, such as the control and the target of "cz"."""
    name: str
    """Its key in `gates.GATES`."""
    inverse: bool = False
    """Whether U^H acts instead of U."""
    controls: Controls = ()
    """Controls that are added to the gate's own."""

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[w for w, _ in self.controls]) if self.controls else self.targets


class NamedGate(NamedTuple):
    """Any other gate of `gates.GATES`, such as t, u or ccx. The other fields are as in Clifford."""

    targets: tuple[int, ...]
    name: str
    angles: tuple[Angle, ...]
    """The gate's arguments, in the order that gates.py lists them."""
    inverse: bool = False
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[w for w, _ in self.controls]) if self.controls else self.targets


class Evolution(NamedTuple):
    """exp(-i sum_j angles[j] words[j] / 2), the exact evolution under a Pauli sum."""

    targets: tuple[int, ...]
    words: tuple[PauliString, ...]
    """Pauli strings within `targets`, by the program's wire numbers. They need not commute."""
    angles: tuple[Angle, ...]
    controls: Controls = ()
    scaling: tuple[Angle, ...] = ()
    """If given, a time t and a weight w[j] for each word, such that angles[j] = t w[j].

    A simulator may read these instead, so that a batch of times shares one series.
    """

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[w for w, _ in self.controls]) if self.controls else self.targets


Factor = ConstantMatrix | InputMatrix | Evolution


class FusedMatrix(NamedTuple):
    """U = F_m ... F_1 on `targets`. devices/products.py builds U before the simulation starts."""

    targets: tuple[int, ...]
    factors: tuple[Factor, ...]
    """F_1 to F_m, in the order in which they act. All their wires lie within `targets`."""
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[w for w, _ in self.controls]) if self.controls else self.targets


class StatePreparation(NamedTuple):
    """|0...0> -> sum_i a[i] |i> on `targets`, on which nothing has acted yet."""

    targets: tuple[int, ...]
    source: int
    """The input that holds the amplitudes a, of shape (2**k, 2)."""
    is_normalized: bool = False
    """Whether the norm of a is 1 for all values of the parameters, so that its derivative is 0."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Postselection(NamedTuple):
    """psi -> M psi / |M psi|, where M is the projector |bit><bit| on `wire`."""

    wire: int
    bit: int
    written: int | None = None
    """For error messages, the wire's number in the circuit, if the program has renumbered it."""

    @property
    def targets(self) -> tuple[int, ...]:
        return ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.wire,)


class OneQubitChannel(NamedTuple):
    """A channel on one qubit, given by its Pauli transfer matrix R[P, Q] = trace(P E(Q)) / 2.

    E is the channel, and R = transfer[0] + p transfer[1] + sqrt(1 - p) transfer[2]. If R is
    diagonal, the channel is a Pauli channel. Otherwise it must be amplitude damping, the decay of
    |1> to |0>.
    """

    targets: tuple[int]
    transfer: np.ndarray
    """Real, of shape (3, 4, 4), with P and Q in the order I, X, Y, Z."""
    strength: Angle
    """p, between 0 and 1."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Depolarizing(NamedTuple):
    """rho -> (1 - p) rho + p sum_P P rho P / (4**k - 1), where p is the `strength`.

    The sum runs over all Pauli strings on `targets` but the identity.
    """

    targets: tuple[int, ...]
    strength: Angle

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class ReadoutError(NamedTuple):
    """Flips the classical result of measuring `wire`. It is the last operation on that wire.

    The flip is the same in whichever basis is measured, so this is not a quantum channel, and it
    does not affect ReducedDensityMatrix or NativeState. It turns the expectation <P> of a Pauli
    operator on the wire into (1 - p0 - p1) <P> + p1 - p0.
    """

    wire: int
    angles: tuple[Angle, ...]
    """p0 and p1, the probabilities that 0 is read as 1, and that 1 is read as 0."""

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.wire,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.wire,)


class Kraus(NamedTuple):
    """The channel rho -> sum_i K[i] rho K[i]^H on `targets`, with constant Kraus operators."""

    targets: tuple[int, ...]
    matrices: np.ndarray
    """K, of shape (operators, 2**k, 2**k)."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class InputKraus(NamedTuple):
    """The channel rho -> sum_i K[i] rho K[i]^H on `targets`, with Kraus operators from an input."""

    targets: tuple[int, ...]
    source: int
    """The input that holds K, of shape (operators, 2**k, 2**k, 2)."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class MixedPreparation(NamedTuple):
    """|0...0><0...0| -> rho on `targets`, on which nothing has acted yet."""

    targets: tuple[int, ...]
    source: int
    """The input that holds rho, of shape (2**k, 2**k, 2)."""
    is_normalized: bool = False
    """Whether rho is a constant, whose trace is 1 to rounding."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Lindblad(NamedTuple):
    """rho -> exp(L) rho, for L rho = -i [A, rho] + sum_i s[i] D(J[i]) rho.

    A = sum_j angles[j] words[j] / 2, as in an Evolution, and the dissipator of a jump operator is
    D(J) rho = J rho J^H - {J^H J, rho} / 2. Each J is a Pauli sum with complex weights.
    """

    targets: tuple[int, ...]
    words: tuple[PauliString, ...]
    angles: tuple[Angle, ...]
    """One for each word. Then, for each jump, its strength s >= 0, followed by the real and the
    imaginary part of each of its strings' weights."""
    jumps: tuple[tuple[PauliString, ...], ...]
    """The Pauli strings of each J, within `targets`, by the program's wire numbers."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets

    @property
    def strength_places(self) -> list[int]:
        """The index of each jump's strength among the angles."""
        sizes = [1 + 2 * len(words) for words in self.jumps]
        return [*accumulate(sizes, initial=len(self.words))][:-1]


class Snapshot(NamedTuple):
    """Evaluates some of the program's readouts here, instead of at the end, and changes nothing.

    Its targets are all the program's wires, so that no compiler pass moves an operation past it.
    """

    targets: tuple[int, ...]
    readouts: tuple[int, ...]
    """Indices into the program's readouts. Each occurs in at most one Snapshot."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class MeasureOrReset(NamedTuple):
    """A mid-circuit measurement of `wire` in the Z basis or, without a `bit`, a reset to |0>.

    The outcome b has the probability |<b|psi>|**2. A measurement applies |b><b| and records b, and
    a reset applies |0><b| and discards b. Both then renormalize the state.
    """

    wire: int
    bit: int | None = None
    """The classical wire that the outcome overwrites. Those are numbered from `Program.n_wires`."""
    angles: tuple[Angle, ...] = ()
    """With readout error, the probabilities of recording 1 for 0, and 0 for 1. Otherwise empty."""

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.wire if self.bit is None else self.bit,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.wire,) if self.bit is None else (self.wire, self.bit)


class Conditional(NamedTuple):
    """Classical control: `operations` run in order if the classical wires match one of `cases`.

    If one of the operations is a MeasureOrReset, it is the only one.
    """

    cases: tuple[Controls, ...]
    """Mutually exclusive cases, each of which lists (classical wire, bit) pairs that must all hold.
    """
    operations: tuple[Operation, ...]

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple({wire for operation in self.operations for wire in operation.targets})

    @property
    def tested(self) -> tuple[int, ...]:
        """The classical wires that the condition reads."""
        return tuple({wire for case in self.cases for wire, _ in case})

    @property
    def wires(self) -> tuple[int, ...]:
        return tuple(
            {w for operation in self.operations for w in operation.wires}.union(self.tested)
        )


Gate = FusedOneQubitGate | XGate | MultiRZ | ConstantMatrix | InputMatrix
"""What every simulator runs. A simulator may declare further kinds."""

Structured = PauliRotation | Excitation | OrbitalRotation | Clifford | NamedGate
"""Whole gates, as the circuit wrote them. lowering.py rewrites those that a simulator lacks."""

STRUCTURED: frozenset[type] = frozenset(get_args(Structured))

Unitary = Gate | PauliGadget | Evolution | FusedMatrix | Structured

Pure = Unitary | StatePreparation | Postselection | Snapshot
"""The operations that take a statevector to one statevector."""

Channel = OneQubitChannel | Depolarizing | Kraus | InputKraus

Operation = (
    Pure | Channel | Lindblad | MixedPreparation | ReadoutError | MeasureOrReset | Conditional
)
"""An operation involves its `wires`, and commutes with Z on all of them but its `targets`."""


def gadgets_of(operation: Operation) -> list[PauliGadget]:
    """Return the rotations of a FusedOneQubitGate, MultiRZ or PauliGadget, and [] for any other."""
    if isinstance(operation, FusedOneQubitGate):
        target, rotations, controls = operation
        return [PauliGadget(((target, axis),), angle, controls) for axis, angle in rotations]
    if isinstance(operation, MultiRZ):
        return [PauliGadget(tuple((wire, "Z") for wire in operation.wires), operation.angle)]
    return [operation] if isinstance(operation, PauliGadget) else []


def angles_of(operation: Operation) -> list[Angle]:
    """Return all the Angles of an operation in order, including those of nested operations."""
    if isinstance(operation, FusedOneQubitGate):
        return [rotation.angle for rotation in operation.rotations]
    if isinstance(operation, Conditional):
        return [angle for inner in operation.operations for angle in angles_of(inner)]
    if isinstance(operation, FusedMatrix):
        return [angle for factor in operation.factors for angle in angles_of(factor)]
    if isinstance(operation, Evolution):
        return [*operation.angles, *operation.scaling]
    if isinstance(operation, (Lindblad, ReadoutError, MeasureOrReset, NamedGate)):
        return list(operation.angles)
    if isinstance(operation, OneQubitChannel | Depolarizing):
        return [operation.strength]
    if isinstance(operation, (MultiRZ, PauliGadget, PauliRotation, Excitation)):
        return [operation.angle]
    return []


def key_of(value: object) -> Hashable:
    """Return a hashable key that equal operations share, or equal parts of operations."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return (type(value), *map(key_of, value)) if isinstance(value, tuple) else value
