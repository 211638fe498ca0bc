"""`Circuit`, the builder to which users add gates, channels and mid-circuit measurements.

Each method checks its arguments and records one `spec.Instruction`, through the base class in
`recorder.py`. Nothing is simulated here. The methods of the plain gates and one-wire channels are
generated at the end of this file, from the tables GATES and CHANNELS.

On k wires, matrices have the shape `(*batch, 2**k, 2**k)` and amplitudes `(*batch, 2**k)`, with the
first wire as the most significant bit.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from qtorch.circuit import arrays, origins, records, storage, stored_instructions, transforms
from qtorch.circuit.broadcasting import are_several
from qtorch.circuit.channels import CHANNELS, Channel
from qtorch.circuit.checks import as_integer, as_kraus, as_label, as_wires, shown
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.generators import split_projector_controls, weighted_pauli_strings
from qtorch.circuit.jumps import read_jumps
from qtorch.circuit.observables import Observable
from qtorch.circuit.parameter import Entries, Expression, Parameter
from qtorch.circuit.recorder import CHANGED_CONDITION, Recorder
from qtorch.circuit.spec import PREPARATIONS, Affine, Instruction
from qtorch.devices.algebra.fermions import excitation_layout
from qtorch.devices.algebra.paulis import PauliString
from qtorch.devices.ir.gates import GATES, Gate

AngleLike = float | Expression | Tensor | np.ndarray
Angles = AngleLike | Sequence[AngleLike]
Wires = int | Sequence[int] | np.ndarray

_DEFAULTS = tuple(Instruction._field_defaults.values())
"""The defaults of Instruction's optional fields, with which plain gates bypass its constructor."""


class Circuit(Recorder):
    """A list of gates on the wires 0 to `n_wires - 1`, which all start in `|0>`.

    Each gate is a method that takes its angles and then its wires, and returns the circuit. An
    angle is a number, an expression of Parameter entries, or a tensor, whose shape is a batch
    shape. A tensor is captured: the circuit keeps a reference, and reads its value at each call.
    Wire 0 is the most significant bit.

    The plain gates, such as `h`, `rx` and `cx`, are listed in docs/reference.md#gates, and the
    one-wire channels in docs/noise.md#channels. A one-wire gate also takes a sequence of wires,
    with one angle or one for each; see docs/reference.md#one-gate-on-several-wires.

    >>> t = qt.Parameter("t")
    >>> qt.Circuit(2).h(0).cx(0, 1).rz(2 * t + 0.5, 1)
    Circuit(n_wires=2, gates=3, parameters={'t': ()})
    >>> qt.Circuit(4).h(range(4)).ry(qt.Parameter("x", 4), range(4))
    Circuit(n_wires=4, gates=8, parameters={'x': (4,)})
    """

    @property
    def n_wires(self) -> int:
        """The number of wires."""
        return self._n_wires

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The Parameters that need a value, by name, in the order of their first use."""
        return {name: Parameter(name, shape) for name, shape in self._shapes.items()}

    @property
    def registers(self) -> dict[str, int]:
        """The number of bits of each classical register, by name."""
        return dict(self._registers)

    @property
    def instructions(self) -> tuple[records.Record, ...]:
        """The instructions in order, as read-only records with these fields.

        - `name`: the method that added the instruction, or its name in Qiskit or OpenQASM.
        - `wires`: the wires that it acts on.
        - `angles`: numbers, expressions of Parameters, or tensors. For a channel, its strength. For
          `evolve`, the time times each term's weight.
        - `controls`: the `(wire, bit)` pairs that `control` added.
        - `inverse`: whether the gate is inverted. A gate with one angle negates the angle instead.
        - `condition`: `(register, index or None, value, equal)` for each enclosing `when`.
        - `word`: the Pauli string of `pauli_rot`, or a tuple of those of `evolve`. For a `delay`,
          its unit: `"s"`, an imported `"dt"`, or None if its length is unknown. For an
          `orbital_rotation`, all the wires that it involves, in their Jordan-Wigner order. For a
          `snapshot`, its label.
        - `array`: the matrix of `unitary`, `orbital_rotation` or `prepare_mixed`, the operators of
          `kraus` or the amplitudes of `prepare`. For a `fermionic_excitation`, its Jordan-Wigner
          string's wires.
        - `bit`: `measure`'s `(register, index)`, or `postselect`'s bit. For a
          `fermionic_excitation`, 1 if its T has a minus sign.
        - `normalize`: the argument of `prepare`.
        - `label`: the instruction's label in Qiskit.
        - `body`: for an imported instruction that has no method here, the records that define it.
          The instruction's `controls`, `inverse` and `condition` apply to all of them. For an
          `evolve` with jumps, a record named `"jump"` for each, whose first angle is the rate times
          the time. A trainable matrix is its `array`. A constant one is a sum of the Pauli strings
          in its `word`, whose weights' real and imaginary parts are the further angles.

        `word`, `array`, `bit`, `label` and `body` are None where they do not apply.

        >>> (gate,) = qt.Circuit(2).crz(2 * qt.Parameter("t"), 0, 1).instructions
        >>> gate.name, gate.angles, gate.wires
        ('crz', (2 * t,), (0, 1))
        """
        return tuple(records.describe(self._recorded, self._shapes, self._tensors))

    def declare(self, *parameters: Parameter) -> Circuit:
        """Accept values for Parameters even if no gate uses them. Their gradient is then zero."""
        for parameter in parameters:
            if not isinstance(parameter, Parameter):
                raise TypeError(f"declare: expected a Parameter; got {type(parameter).__name__}")
        self._declare([(each.name, each.shape) for each in parameters])
        return self

    @untraced
    def prepare(
        self, amplitudes: Any, normalize: bool = False, wires: int | Sequence[int] | None = None
    ) -> Circuit:
        """Start `wires`, or all wires, in the state `sum(amplitudes[j] |j>)`.

        On k wires, `amplitudes` is real or complex, of shape `(*batch, 2**k)`: numbers, a tensor, a
        Parameter or a part of one. Its norm must be within 1e-4 of 1, unless `normalize` is set.
        The first of `wires` is the most significant bit of j.

        `prepare` may come anywhere before the first gate on its wires, and a circuit may have
        several. The initial state of all wires is then built as a tensor for each sample.

        >>> qt.QNode(qt.Circuit(2).prepare([3, 4], normalize=True, wires=1), qt.probs())()
        tensor([0.3600, 0.6400, 0.0000, 0.0000], dtype=torch.float64)
        """
        wires = as_wires(range(self._n_wires) if wires is None else wires, "prepare", self._n_wires)
        given = arrays.as_amplitudes(amplitudes, len(wires))
        return self._prepare(given, normalize, wires, isinstance(amplitudes, Sequence))

    def _prepare(
        self, given: Entries | Tensor, normalize: bool, wires: Sequence[int], is_weak: bool = False
    ) -> Circuit:
        """Record a state preparation. Fewer than 2**len(wires) amplitudes are padded with zeros."""
        if not isinstance(normalize, (bool, np.bool_)):
            raise TypeError(
                f"prepare: normalize must be True or False; got {normalize!r}. Give wires by name, "
                "as in prepare(amplitudes, wires=[0, 1])"
            )
        self._refuse_condition("prepare")
        transforms.require_unused(self._recorded, wires, "prepare")
        fields: dict[str, Any] = {"is_weak": is_weak, "normalize": bool(normalize)}
        return self._append("prepare", (), tuple(wires), given, **fields)

    @untraced
    def prepare_mixed(self, rho: Any, wires: int | Sequence[int] | None = None) -> Circuit:
        """Start `wires`, or all wires, in the density matrix `rho`.

        On k wires, `rho` is real or complex, of shape `(*batch, 2**k, 2**k)`: numbers, a tensor, a
        Parameter or a part of one. To within 1e-4, it must be Hermitian and positive semidefinite,
        with trace 1. Like `prepare`, it must come before the first gate on its wires. See
        docs/dynamics.md#mixed-states.

        >>> qt.QNode(qt.Circuit(1).prepare_mixed([[0.75, 0], [0, 0.25]]).x(0), qt.probs())()
        tensor([0.2500, 0.7500], dtype=torch.float64)
        """
        name, everything = "prepare_mixed", range(self._n_wires)
        wires = as_wires(everything if wires is None else wires, name, self._n_wires)
        given = arrays.as_density_matrix(rho, len(wires))
        self._refuse_condition(name)
        transforms.require_unused(self._recorded, wires, name)
        fields: dict[str, Any] = {
            "is_weak": isinstance(rho, Sequence),
            "normalize": arrays.has_unit_trace(rho),
        }
        return self._append(name, (), wires, given, **fields)

    def snapshot(self, label: str) -> Circuit:
        """Mark this moment, for measurements that are given `at=label`. The state is not disturbed.

        A label may mark any number of moments. See docs/dynamics.md#time-series.

        >>> circuit = qt.Circuit(1).snapshot("t").x(0).snapshot("t")
        >>> qt.QNode(circuit, qt.expval(qt.Z(0), at="t"))()
        tensor([ 1., -1.], dtype=torch.float64)
        """
        self._refuse_condition("snapshot")
        return self._append("snapshot", (), (), word=as_label(label, "snapshot"))

    def postselect(self, wire: int, bit: int) -> Circuit:
        """Project a wire onto `|bit>`, and renormalise the state.

        A call raises if that outcome has probability 0. See docs/matrices.md#postselection.

        >>> qt.QNode(qt.Circuit(2).h(0).cx(0, 1).postselect(0, 1), qt.probs([1]))()
        tensor([0., 1.], dtype=torch.float64)
        """
        wires = as_wires((wire,), "postselect", self._n_wires)
        bit = int(bit) if isinstance(bit, bool) else as_integer(bit, "postselect: the bit")
        if bit not in (0, 1):
            raise ValueError(f"postselect: the bit must be 0 or 1; got {bit}")
        self._refuse_condition("postselect")
        return self._append("postselect", (), wires, bit=bit)

    def pauli_rot(self, angle: AngleLike, word: str, wires: int | Sequence[int]) -> Circuit:
        """Apply `exp(-i angle P / 2)` for the Pauli string P, given by I, X, Y or Z for each wire.

        >>> qt.QNode(qt.Circuit(2).pauli_rot(0.3, "XY", [0, 1]), qt.expval(qt.Z(1)))()
        tensor(0.9553, dtype=torch.float64)
        """
        wires = as_wires(wires, "pauli_rot", self._n_wires)
        if not isinstance(word, str):
            raise TypeError(
                f"pauli_rot: the word must be a string such as 'XYZ'; got {shown(word)}"
            )
        if len(word) != len(wires) or set(word) - set("IXYZ"):
            raise ValueError(
                f"pauli_rot: the word needs one of I, X, Y and Z for each of the wires {wires}; "
                f"got {word!r}"
            )
        return self._append("pauli_rot", (angle,), wires, word=word)

    @untraced
    def unitary(self, matrix: Any, wires: int | Sequence[int]) -> Circuit:
        """Apply a unitary matrix, for which the first of `wires` is the most significant bit.

        On k wires, `matrix` has the shape `(*batch, 2**k, 2**k)`. It may be numbers, a tensor, a
        Parameter or a part of one. See docs/matrices.md#trainable-matrices.

        >>> qt.QNode(qt.Circuit(1).unitary([[0, 1], [1, 0]], 0), qt.probs())()
        tensor([0., 1.], dtype=torch.float64)
        """
        wires = as_wires(wires, "unitary", self._n_wires)
        given = arrays.as_unitary(matrix, len(wires))
        self._append("unitary", (), wires, given, is_weak=isinstance(matrix, Sequence))
        return self._track_copies(matrix, given)

    @untraced
    def special_unitary(self, theta: Any, wires: int | Sequence[int]) -> Circuit:
        """Apply `exp(i sum(theta[j] P[j]))`, where P lists the Pauli strings other than I.

        On k wires, up to 8, there are `4**k - 1` strings, in PennyLane's order: IX, IY, IZ, XI, ...
        ZZ. `theta` is an array of so many angles, or a tensor of shape `(*batch, 4**k - 1)`.

        >>> qt.Circuit(2).special_unitary(qt.Parameter("theta", 15), [0, 1])
        Circuit(n_wires=2, gates=1, parameters={'theta': (15,)})
        """
        wires = as_wires(wires, "special_unitary", self._n_wires)
        angles, tensor = arrays.as_generator_weights(theta, len(wires))
        is_weak = isinstance(theta, Sequence)
        return self._append("special_unitary", angles, wires, tensor, is_weak=is_weak)

    @untraced
    def evolve(self, observable: Observable, time: AngleLike, jumps: Iterable[Any] = ()) -> Circuit:
        """Apply `exp(-i time observable)` on any number of wires, without Trotter error.

        With `jumps`, solve Lindblad's equation instead. Each is a triple `(rate, matrix, wires)`,
        for the jump operator `sqrt(rate) * matrix`. For costs and limits, see
        docs/dynamics.md#time-evolution and docs/dynamics.md#open-systems.

        >>> circuit = qt.Circuit(2).evolve(qt.X(0) @ qt.X(1) + qt.Z(0), qt.Parameter("t"))
        >>> qt.QNode(circuit, qt.expval(qt.Z(1)))(t=0.5)
        tensor(0.5780, dtype=torch.float64)
        >>> decay = (0.5, [[0, 1], [0, 0]], 0)
        >>> qt.QNode(qt.Circuit(1).x(0).evolve(qt.Z(0), 2.0, jumps=[decay]), qt.probs())()
        tensor([0.6321, 0.3679], dtype=torch.float64)
        """
        block, operators = Circuit(self._n_wires), [*read_jumps(jumps, self._n_wires)]
        controls: tuple[tuple[int, int], ...] = ()
        if not operators:
            observable, controls = split_projector_controls(observable)
        terms = weighted_pauli_strings(observable, "evolve", block._as_factor) or [(0.0, ())]
        block._copies |= observable._copies
        duration = block._as_factor(time, "evolve: the time")
        used = {wire for _, word in terms for wire, _ in word}.union(*[j.wires for j in operators])
        wires = as_wires(sorted(used) or 0, "evolve", self._n_wires)
        as_wires([*wires, *dict(controls)], "evolve", self._n_wires)
        places = {wire: place for place, wire in enumerate(wires)}

        def on_places(words: Iterable[PauliString]) -> tuple[PauliString, ...]:
            return tuple([tuple([(places[wire], p) for wire, p in word]) for word in words])

        name, angles = "evolve", [duration * weight for weight, _ in terms]
        fields: dict[str, Any] = {"words": on_places([word for _, word in terms])}
        if operators:
            rates = [block._as_factor(jump.rate, "evolve: a rate") for jump in operators]
            for rate, jump in zip(rates, operators, strict=True):
                angles += [duration * rate, *jump.weights]
                if jump.words:
                    block._track_copies(jump.given, jump.matrix)
                else:
                    is_weak = isinstance(jump.given, Sequence)
                    block._append("jump", (), jump.wires, jump.matrix, is_weak=is_weak)
            angles += [duration, *rates]
            name, fields["jumps"] = "lindblad", tuple([on_places(j.words) for j in operators])
        return self.append(block._append(name, angles, wires, None, controls, **fields))

    def fermionic_excitation(self, angle: AngleLike, wires: Sequence[int]) -> Circuit:
        """Apply `exp(angle (T - T^H) / 2)`, under the Jordan-Wigner map along the circuit's wires.

        T is the single excitation `a^H_q a_p` for the wires `[p, q]`, and the double excitation
        `a^H_r a^H_s a_p a_q` for `[p, q, r, s]`. The gate also involves the wires between them that
        carry its Jordan-Wigner string of Zs. `append` maps that string to the new wires like the
        rest of the gate, and does not lengthen it.

        >>> qt.QNode(qt.Circuit(2).x(0).fermionic_excitation(torch.pi / 3, [0, 1]), qt.probs())()
        tensor([0.0000, 0.2500, 0.7500, 0.0000], dtype=torch.float64)
        """
        modes = as_wires(wires, "fermionic_excitation", self._n_wires)
        if len(modes) not in (2, 4):
            raise ValueError(f"fermionic_excitation: takes 2 or 4 wires; got {len(modes)}")
        wires, word, bit = excitation_layout(modes)
        return self._append("fermionic_excitation", (angle,), wires, word=word, bit=bit)

    @untraced
    def orbital_rotation(self, u: Any, wires: int | Sequence[int]) -> Circuit:
        """Take each creation operator `a^H_i` to `sum(u[j, i] a^H_j)`, where mode i is `wires[i]`.

        On k wires, the unitary `u` has the shape `(*batch, k, k)`. It may be numbers, a tensor, a
        Parameter or a part of one. As with `fermionic_excitation`, the Jordan-Wigner map follows
        the circuit's wires, so the gate also involves those in between. See
        docs/chemistry.md#orbital-rotations.

        >>> u = [[0.6, -0.8], [0.8, 0.6]]
        >>> qt.QNode(qt.Circuit(2).x(0).orbital_rotation(u, [0, 1]), qt.state())().real
        tensor([0.0000, 0.8000, 0.6000, 0.0000], dtype=torch.float64)
        """
        chosen = as_wires(wires, "orbital_rotation", self._n_wires)
        given, first = arrays.as_unitary(u, len(chosen), "orbital_rotation"), min(chosen)
        spanned, modes = range(first, max(chosen) + 1), [wire - first for wire in chosen]
        fields: dict[str, Any] = {"is_weak": isinstance(u, Sequence), "modes": tuple(modes)}
        self._append("orbital_rotation", (), tuple(spanned), given, **fields)
        return self._track_copies(u, given)

    @untraced
    def kraus(self, matrices: Any, wires: int | Sequence[int]) -> Circuit:
        """Apply the channel `rho -> sum(K rho K^H)`, given by its Kraus operators K.

        On k wires, `matrices` has the shape `(count, 2**k, 2**k)`, and `sum(K^H K)` must be within
        1e-5 of the identity. Trainable operators are checked again at each call, to 1e-4, so
        parametrize them in a way that preserves the trace.

        >>> decay = [[[1, 0], [0, 0.8]], [[0, 0.6], [0, 0]]]
        >>> qt.QNode(qt.Circuit(1).x(0).kraus(decay, 0), qt.probs())()
        tensor([0.3600, 0.6400], dtype=torch.float64)
        """
        wires = as_wires(wires, "kraus", self._n_wires)
        given = as_kraus(matrices, len(wires))
        return self._append("kraus", (), wires, given)._track_copies(matrices, given)

    def depolarizing(
        self, p: AngleLike, wires: int | Sequence[int] | None = None, *, wire: int | None = None
    ) -> Circuit:
        """With probability `p`, apply one of the `4**k - 1` non-identity Pauli strings on k wires.

        All strings are equally likely, so Qiskit Aer's parameter is `p * 4**k / (4**k - 1)`. `wire`
        is another name for `wires`. Several wires share one channel, unlike those of `bit_flip`, so
        loop over the wires for independent errors.

        >>> qt.QNode(qt.Circuit(1).depolarizing(0.3, 0), qt.probs())()
        tensor([0.8000, 0.2000], dtype=torch.float64)
        """
        if (wires is None) == (wire is None):
            raise TypeError("depolarizing takes (p, wires), with one wire or a list of them")
        chosen = as_wires(wire if wires is None else wires, "depolarizing", self._n_wires)
        return self._append("depolarizing", (p,), chosen)

    def thermal_relaxation(self, t1: Angles, t2: Angles, time: Angles, wire: Wires) -> Circuit:
        """Scale the probability of 1 by `exp(-time / t1)`, and coherences by `exp(-time / t2)`.

        `t2` is at most `2 * t1`. Either may be `math.inf`. Several wires relax independently.

        >>> qt.QNode(qt.Circuit(1).h(0).thermal_relaxation(50, 70, 7, 0), qt.expval(qt.X(0)))()
        tensor(0.9048, dtype=torch.float64)
        """
        if are_several(wire):
            return self._append_to_each(Circuit.thermal_relaxation, (t1, t2, time), wire)
        wires = as_wires((wire,), "thermal_relaxation", self._n_wires)
        return self._append("thermal_relaxation", (t1, t2, time), wires)

    def delay(self, seconds: Angles, wire: Wires) -> Circuit:
        """Leave one wire or several idle. That does nothing, but a noise model can add relaxation.

        >>> model = qt.NoiseModel().add("thermal_relaxation", (50e-6, 70e-6), after="delay")
        >>> qt.QNode(model.apply(qt.Circuit(1).x(0).delay(50e-6, 0)), qt.probs())()
        tensor([0.6321, 0.3679], dtype=torch.float64)
        """
        if are_several(wire):
            return self._append_to_each(Circuit.delay, (seconds,), wire)
        return self._append(
            "delay", (seconds,), as_wires((wire,), "delay", self._n_wires), word="s"
        )

    def readout_error(
        self,
        p: AngleLike,
        p_of_one: AngleLike | None = None,
        *,
        wires: int | Sequence[int] | None = None,
    ) -> Circuit:
        """Flip the classical result of each measurement on `wires`, with some probability.

        A 0 is read as 1 with probability `p`, and a 1 as 0 with `p_of_one`, which defaults to `p`.
        If both are given they must be floats, since an integer is likely meant as a wire. Without
        `wires`, the error applies to all wires that have no readout error of their own.

        The error applies in whichever basis a wire is measured, and to mid-circuit measurements. It
        is not a quantum channel, so it does not affect `density_matrix`, `purity` or `entropy`.

        >>> qt.QNode(qt.Circuit(1).x(0).readout_error(0.01, 0.05), qt.probs())()
        tensor([0.0500, 0.9500], dtype=torch.float64)
        """
        chosen = () if wires is None else as_wires(wires, "readout_error", self._n_wires)
        self._refuse_second_readout_error(chosen)
        self._refuse_condition("readout_error")
        if p_of_one is not None and (_looks_like_wires(p) or _looks_like_wires(p_of_one)):
            raise TypeError(
                f"readout_error: ({p!r}, {p_of_one!r}) are the probabilities of misreading a 0 and "
                "a 1, and an integer there is not a wire. Write readout_error(p, wires=...) for "
                "some wires, or 0.0 or 1.0 for a probability"
            )
        return self._append("readout_error", (p, p if p_of_one is None else p_of_one), chosen)

    def register(self, name: str, size: int = 1) -> Circuit:
        """Add a classical register, which starts at 0. Bit i is worth `2**i`, as in OpenQASM."""
        if not isinstance(name, str):
            raise TypeError(f"a register's name must be a string; got {shown(name)}")
        if not name.isidentifier():
            raise ValueError(f"a register's name must be a Python identifier; got {name!r}")
        if (size := as_integer(size, f"register {name!r}: the size")) < 1:
            raise ValueError(f"register {name!r} needs at least one bit; got {size}")
        self._check_registers({name: size})
        self._registers[name] = size
        return self

    def measure(self, wire: int, register: str, index: int = 0) -> Circuit:
        """Measure a wire in the Z basis, collapsing the state, into bit `index` of a register.

        A register that does not exist yet is added, with one bit. See
        docs/noise.md#mid-circuit-measurement.
        """
        wires = as_wires((wire,), "measure", self._n_wires)
        self._require_open_condition()
        if index == 0 and not (isinstance(register, str) and register in self._registers):
            self.register(register)
        bit = self._bit(register, index, "measure")
        return self._append("measure", (), wires, register=register, bit=bit)

    def reset(self, wire: Wires) -> Circuit:
        """Reset one wire or several to `|0>`, whatever their state."""
        if are_several(wire):
            return self._append_to_each(Circuit.reset, (), wire)
        return self._append("reset", (), as_wires((wire,), "reset", self._n_wires))

    @contextmanager
    def when(
        self, register: str, value: int = 1, index: int | None = None, *, equal: bool = True
    ) -> Iterator[Circuit]:
        """Run the gates added in this block only if the register, or its bit `index`, is `value`.

        With `equal=False`, run them only if it differs from `value`. Blocks nest. A measurement
        into a bit that the condition reads must end the block.

        >>> circuit = qt.Circuit(2).h(0).measure(0, "m")
        >>> with circuit.when("m", 1):
        ...     _ = circuit.x(1)
        >>> qt.QNode(circuit, qt.probs())()
        tensor([0.5000, 0.0000, 0.0000, 0.5000], dtype=torch.float64)
        """
        bit = self._bit(register, 0 if index is None else index, "when")
        size = self._registers[register] if index is None else 1
        value = int(value) if isinstance(value, bool) else as_integer(value, "when: the value")
        if not 0 <= value < 1 << size:
            raise ValueError(f"when: {value} does not fit in {size} bit{'s' * (size > 1)}")
        outer = self._condition
        self._condition += ((register, None if index is None else bit, value, bool(equal)),)
        try:
            yield self
        finally:
            self._condition = outer
            if self._stale_depth > len(outer):
                self._stale_depth = 0

    @untraced
    def append(
        self, /, other: Circuit, wires: int | Sequence[int] | None = None, **values: Any
    ) -> Circuit:
        """Add another circuit, with its wire i on `wires[i]`. The default is the first wires.

        `values` replace the Parameters of those names in `other`, all at once. Each value is
        numbers or expressions in the Parameter's shape, or a tensor of shape `(*batch, *shape)`,
        which is captured. The remaining Parameters and the registers are identified by name with
        those of this circuit. See docs/expressions.md#substitution.

        >>> block, x = qt.Circuit(1).ry(qt.Parameter("t"), 0), qt.Parameter("x", 2)
        >>> qt.Circuit(2).append(block, 1, t=x[0] * x[1]).instructions[0].angles
        (x[0] * x[1],)
        """
        if not isinstance(other, Circuit):
            raise TypeError(f"append: expected a Circuit; got {type(other).__name__}")
        wires = as_wires(range(other._n_wires) if wires is None else wires, "append", self._n_wires)
        if len(wires) != other._n_wires:
            raise ValueError(f"append: that circuit has {other._n_wires} wires; got {len(wires)}")
        is_blank = not (self._recorded or self._condition)
        for each in other._simulated():
            if each.name == "readout_error" and each.wires:
                self._refuse_condition(each.name)
                self._refuse_second_readout_error(tuple(wires[wire] for wire in each.wires))
            elif each.name == "readout_error" and not (
                is_blank and wires == (*range(self._n_wires),)
            ):
                raise ValueError(
                    "append: a circuit with readout_error must come first, on all wires"
                )
            if each.name in (*PREPARATIONS, "postselect", "snapshot"):
                self._refuse_condition(each.name)
            if each.name in PREPARATIONS:
                prepared = [wires[wire] for wire in each.wires]
                transforms.require_unused(self._recorded, prepared, "append")
        if values:
            other = other._substituted(values)
        added = list(other._recorded)
        if self._stale_depth or any(
            transforms.changes_condition(i, self._condition) for i in added[:-1]
        ):
            raise ValueError(CHANGED_CONDITION)
        first = self._adopt_references(other)
        for instruction in added:
            self._push(transforms.moved(instruction, wires, first))
        return self

    def decompose(self) -> Circuit:
        """Return a copy in which each imported gate that qtorch lacks is expanded into its body.

        Noise rules then match the gates of those definitions. See docs/noise.md#names-and-labels.

        >>> circuit = qt.from_qasm("gate bell a, b { h a; cx a, b; } qreg q[2]; bell q[0], q[1];")
        >>> [[gate.name for gate in each.instructions] for each in (circuit, circuit.decompose())]
        [['bell'], ['h', 'cx']]
        """
        other = copy.copy(self)
        other._recorded = [*transforms.expanded(self._recorded)]
        return other

    def inverse(self) -> Circuit:
        """Return a new circuit that undoes this one, which must be unitary.

        >>> [(g.name, g.angles) for g in qt.Circuit(1).h(0).rx(0.3, 0).inverse().instructions]
        [('rx', (-0.3,)), ('h', ())]
        """
        transforms.require_unitary(self._recorded, "inverse")
        other = copy.copy(self)
        other._recorded = [transforms.inverted(each) for each in reversed(self._recorded)]
        return other

    def control(self, bits: int | Sequence[int] = 1) -> Circuit:
        """Return a new circuit with control wires in front of this one's wires.

        `bits` is the number of controls, all on 1, or a list of the bit that each must hold.

        >>> qt.Circuit(1).x(0).control([1, 0]).instructions[0].controls
        ((0, 1), (1, 0))
        """
        transforms.require_unitary(self._recorded, "control")
        if not isinstance(bits, Sequence):
            bits = [1] * as_integer(bits, "control: the number of controls")
        if not bits or any(bit not in (0, 1) for bit in bits):
            raise ValueError(
                f"control: needs one control or more, each on 0 or 1; got {shown(bits)}"
            )
        other = Circuit(len(bits) + self._n_wires)
        other.append(self, range(len(bits), other._n_wires))
        added = tuple(enumerate(map(int, bits)))
        other._recorded = [transforms.controlled(each, added) for each in other._recorded]
        return other

    def _bit(self, register: Any, index: Any, owner: str) -> int:
        """Return the checked index of a bit of an existing register."""
        if not isinstance(register, str) or register not in self._registers:
            raise ValueError(
                f"{owner}: there is no register {shown(register)}, only {list(self._registers)}; "
                "add one with register(name, size)"
            )
        index, size = as_integer(index, f"{owner}: a bit's index"), self._registers[register]
        if not 0 <= index < size:
            raise ValueError(
                f"{owner}: bit {index} is outside {register!r}'s bits 0..{size - 1}; "
                "register(name, size) sets their number, before the first use"
            )
        return int(index)

    def __copy__(self) -> Circuit:
        """Return a circuit that can be extended independently, but shares the captured tensors."""
        other = Circuit(self._n_wires)
        other._shapes = dict(self._shapes)
        other._recorded, other._tensors = list(self._recorded), list(self._tensors)
        other._weak, other._registers = set(self._weak), dict(self._registers)
        other._copies = dict(self._copies)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(
            n_wires=self._n_wires,
            parameters=dict(self._shapes),
            gates=[*map(stored_instructions.write_instruction, self._recorded)],
            tensors=list(self._tensors),
            weak=sorted(self._weak),
            registers=dict(self._registers),
            **origins.store(self._copies),
        )

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "Circuit") as data:
            Circuit.__init__(self, data["n_wires"])
            self.declare(*[Parameter(*item) for item in data["parameters"].items()])
            for item in data["registers"].items():
                self.register(*item)
            self._recorded = [stored_instructions.read_instruction(*gate) for gate in data["gates"]]
            self._tensors, self._weak = list(data["tensors"]), set(data["weak"])
            self._copies = origins.restore(data)
            stored_instructions.check(self._spec(), self._recorded)

    def __repr__(self) -> str:
        return f"Circuit(n_wires={self._n_wires}, gates={self._n_gates}, parameters={self._shapes})"

    if TYPE_CHECKING:  # the methods of the gates and the channels are added below

        def __getattr__(self, name: str) -> Callable[..., Circuit]: ...


def _looks_like_wires(value: Any) -> bool:
    """Return whether a value holds only integers, as a wire or a list of wires does."""
    if isinstance(value, (list, tuple, range)):
        return all(map(_looks_like_wires, value))
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, (int, np.integer, np.ndarray)) and np.asarray(value).dtype.kind != "f"


def _gate_method(gate: Gate | Channel) -> Callable[..., Circuit]:
    """Return the Circuit method for a row of GATES or CHANNELS, which takes (*angles, *wires)."""
    angles, wires = (gate.angles, gate.wires) if isinstance(gate, Gate) else (("p",), ("wire",))
    names, n_angles, is_gate = (*angles, *wires), len(angles), isinstance(gate, Gate)
    name, kind = gate.name, inspect.Parameter.POSITIONAL_OR_KEYWORD
    is_one_wire = len(wires) == 1
    signature = inspect.Signature([inspect.Parameter(each, kind) for each in ("self", *names)])

    def method(self: Circuit, *args: Any, **keywords: Any) -> Circuit:
        if keywords or len(args) != len(names):
            try:
                args = signature.bind(self, *args, **keywords).args[1:]
            except TypeError as error:
                raise TypeError(f"{name} takes ({', '.join(names)}): {error}") from None
        angles, wires = args[:n_angles], args[n_angles:]
        if not is_one_wire:
            wires = as_wires(wires, name, self._n_wires)
        elif type(wires[0]) is not int or not 0 <= wires[0] < self._n_wires:
            if are_several(wires[0]):
                return self._append_to_each(method, angles, wires[0])
            wires = as_wires(wires, name, self._n_wires)
        if not is_gate or self._condition or self._stale_depth:
            return self._append(name, angles, wires)
        # Floats, and single entries of known Parameters, skip the checks that other angles need.
        affines: tuple[Affine, ...] = ()
        for angle in angles:
            if type(angle) is Entries and not angle._is_array:
                key, shape = angle._parameter._shapes[0]
                if self._shapes.get(key) == shape:
                    affines += ((0.0, ((key, int(angle._positions), 1.0),)),)
            elif type(angle) is float and math.isfinite(angle):
                affines += ((angle, ()),)
        if len(affines) < n_angles:
            return self._append(name, angles, wires)
        fields = name, affines, wires
        self._recorded.append(tuple.__new__(Instruction, fields + _DEFAULTS))
        return self

    method.__name__, method.__qualname__ = name, f"Circuit.{name}"
    method.__doc__ = f"{gate.summary}."
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


_RECORDS: list[Gate | Channel] = [*GATES.values(), *CHANNELS.values()]
for _gate in _RECORDS:
    if _gate.name not in vars(Circuit):
        setattr(Circuit, _gate.name, _gate_method(_gate))
