"""The records from which a measurement is planned, and the record of the plan.

A MeasurementRequest is a measurement without its tensors, so that it can be hashed and cached. A
MeasurementContext has the facts about the circuit and its options that matter. From those two,
`planning.py` makes a MeasurementPlan: a readout (the description of an array for the simulator to
compute), with an output of shape (*batch, *readout.shape), and a torch function from that output to
the user's result.

A captured tensor is one that an observable or a gate holds by reference, and that each call reads.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from torch import Tensor

from qtorch.circuit.checks import MOST_WIRES
from qtorch.circuit.formula import signed_zeros
from qtorch.circuit.integrals import IntegralCoefficient, IntegralLayout, TrainedIntegrals
from qtorch.circuit.measurements import Measurement
from qtorch.circuit.parameter import Expression
from qtorch.circuit.spec import Affine, CircuitSpec
from qtorch.devices import ir
from qtorch.devices.algebra.paulis import Term
from qtorch.devices.ir.gates import GATES


@dataclass(frozen=True)
class MeasurementRequest:
    """A measurement as hashable data. Indices stand for its coefficients and captured matrices."""

    kind: str
    """The measuring function's name, such as "expval" or "probs"."""
    observables: tuple[tuple[Term, ...], ...]
    is_list: bool
    """Whether the observables were given as a list, so that the result has an axis for them."""
    wires: tuple[int, ...] | None
    registers: tuple[str, ...] | None
    base: float | None
    """The base of an entropy's logarithm, or None for e."""
    at: str | None = None
    """The label of the snapshots at which to measure, or None for the end."""
    plans: dict[Any, MeasurementPlan] = field(default_factory=dict, repr=False, compare=False)
    """A cache of plans by MeasurementContext, which serves all circuits that are measured so."""

    @cached_property
    def _hash(self) -> int:
        """Cached, since the terms of a long Pauli sum are slow to hash."""
        return hash((self.kind, self.observables, self.wires, self.registers))

    def __hash__(self) -> int:
        return self._hash


class Coefficients(NamedTuple):
    """The coefficients of a QNode's observables that depend on tensors.

    Each is an Affine: an offset, plus weighted entries of Parameters, tensors or functions of them.
    Trained integrals add a whole range of coefficients each.
    """

    affines: tuple[Affine, ...] = ()
    parameters: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name and the shape of each Parameter that the coefficients have and the circuit lacks."""
    integrals: tuple[tuple[str | int, IntegralLayout, int], ...] = ()
    """For each array of trained integrals: its key, its layout, and how many of the affines come
    before its coefficients."""

    @property
    def size(self) -> int:
        return len(self.affines) + sum(layout.n_strings for _, layout, _ in self.integrals)


_constant_requests = WeakKeyDictionary[object, dict[Any, MeasurementRequest]]()
"""For an observable or a measurement without tensors and Parameters, its request of each kind."""


def make_requests(
    measurements: Sequence[Measurement], spec: CircuitSpec, captured: list[Tensor]
) -> tuple[tuple[MeasurementRequest, ...], Coefficients]:
    """Return a request per measurement, and the coefficients that the requests' terms index.

    The observables' tensors are appended to `captured`, in the order in which layers store them.
    """
    places: dict[tuple[int, Hashable], int] = {}
    affines: dict[Affine, int] = {}
    shapes, arrays = dict(spec.parameters), list[tuple[str | int, IntegralLayout, int]]()
    firsts, n_of_integrals = dict[TrainedIntegrals, int](), 0

    def place(tensor: Tensor, role: Hashable = "number") -> int:
        if (key := (id(tensor), role)) not in places:
            places[key] = len(captured)
            captured.append(tensor)
        return places[key]

    def declare(expression: Expression) -> None:
        for name, shape in expression._declared():
            if shapes.setdefault(name, shape) != shape:
                raise ValueError(
                    f"Parameter {name!r} has shape {shapes[name]}, so another of that name, in an "
                    f"observable, cannot have shape {shape}"
                )

    def add_integrals(integrals: TrainedIntegrals) -> None:
        nonlocal n_of_integrals
        if isinstance(source := integrals.source, Expression):
            declare(source)
        key = place(source, integrals.layout.shape) if isinstance(source, Tensor) else source.name
        arrays.append((key, integrals.layout, len(affines)))
        firsts[integrals] = len(affines) + n_of_integrals
        n_of_integrals += integrals.layout.n_strings

    def number(coefficient: Tensor | Expression | IntegralCoefficient) -> int:
        if type(coefficient) is IntegralCoefficient:
            if coefficient.integrals not in firsts:
                add_integrals(coefficient.integrals)
            return firsts[coefficient.integrals] + coefficient.string
        if isinstance(coefficient, Expression):
            declare(coefficient)
            affine = signed_zeros(coefficient._as_data(place))
        else:
            affine = 0.0, ((place(cast(Tensor, coefficient)), 0, 1.0),)
        return affines.setdefault(affine, len(affines) + n_of_integrals)

    def placed(term: Term) -> Term:
        if not (term.coefficients or term.matrices):
            return term
        if any(m.captured is not None and m.captured.ndim > 2 for m in term.matrices):
            raise ValueError(
                "only evolve takes a batch of Hermitian matrices; measure them as a list of "
                "observables, or as a pauli_sum with batched weights"
            )
        coefficients = tuple(map(number, term.coefficients))
        matrices = [
            m if m.captured is None else m._replace(captured=place(m.captured, "matrix"))
            for m in term.matrices
        ]
        return Term(term.weight, term.word, coefficients, tuple(matrices))

    def request_for(each: Measurement) -> MeasurementRequest:
        is_list = isinstance(each._observables, tuple)
        known = _constant_requests.setdefault(each if is_list else each._observables, {})
        if (request := known.get(key := (each._kind, each._at))) is None:
            given = tuple(observable._terms for observable in each._listed)
            terms = tuple(tuple(map(placed, own)) for own in given)
            request = MeasurementRequest(
                each._kind, terms, is_list, each._wires, each._registers, each._base, each._at
            )
            if not any(t.coefficients or t.matrices for own in given for t in own):
                known[key] = request
        return request

    requests = [*map(request_for, measurements)]
    added = tuple(shapes.items())[len(spec.parameters) :]
    return tuple(requests), Coefficients(tuple(affines), added, tuple(arrays))


class MeasurementContext(NamedTuple):
    """The facts about a circuit and its options on which a plan depends. No simulator is named."""

    n_wires: int
    registers: Mapping[str, range]
    """The classical wires of each register."""
    unwritten_bits: frozenset[int]
    """The classical wires that no measurement writes, which stay 0."""
    shift: bool
    """Whether parameter shift differentiates the circuit."""
    shots: int | None
    is_normalized: bool
    """Whether the state's norm is 1 whatever the inputs, and so has no derivative."""
    mixed_by: str | None
    """The name of an instruction after which the circuit has no statevector, or None."""
    has_readout_error: bool
    has_asymmetric_readout: bool
    """Whether a final readout error may have P(1|0) != P(0|1)."""
    is_random: bool
    """Whether noise is sampled, as quantum trajectories."""
    is_sharded: bool
    """Whether the state is split between processes, which makes gathering it expensive."""

    @staticmethod
    def of(
        spec: CircuitSpec, shift: bool, shots: int | None, is_random: bool, is_sharded: bool
    ) -> MeasurementContext:
        # Most instructions are gates of the table, and none of those matters here.
        instructions = tuple([each for each in spec.instructions if each.name not in GATES])
        spec = spec._replace(instructions=instructions)
        registers = spec.register_wires()
        if sum(size for _, size in spec.registers) > MOST_WIRES:
            raise ValueError(f"a circuit's registers may have at most {MOST_WIRES} bits in all")
        written = {registers[i.register][i.bit] for i in instructions if i.name == "measure"}
        read = [each for each in instructions if each.tensor is not None]
        errors = [each.angles[-2:] for each in instructions if each.name == "readout_error"]
        return MeasurementContext(
            spec.n_wires,
            registers,
            frozenset(wire for wires in registers.values() for wire in wires) - written,
            shift,
            shots,
            all(each.normalize or each.name == "special_unitary" for each in read),
            spec.mixed_by,
            bool(errors),
            any(of_zero != of_one or of_one[1] for of_zero, of_one in errors),
            is_random,
            is_sharded,
        )


class MeasurementPlan(NamedTuple):
    """What the simulator computes for one measurement, and how torch makes the result of it."""

    readout: ir.Readout
    finish: Callable[[Tensor, Any, tuple[int, ...]], Any] | None = None
    """Maps (the readout's output, the coefficients' values, the batch shape) to the result. None if
    the output is the result."""
    is_scalar: bool = False
    """Whether the output is one number per sample, and comes without an axis for that number."""
    bases: tuple[ir.PauliString, ...] = ()
    """Further measurement bases, as (wire, Pauli letter) pairs. The distribution in each is joined
    to the output's last axis before `finish`."""
    is_quadratic: bool = False
    """Whether `finish` multiplies outputs by each other, which biases a sampled estimate."""
    wants_float64: bool = False
    """Whether `finish` magnifies rounding, so that float32 values are best simulated in float64."""
    n_temporaries: int = 0
    """How many real numbers `finish` and its gradient hold for each sample, if that is many."""
