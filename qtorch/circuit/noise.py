"""Noise models: rules that insert channels after the matching gates of a circuit.

A rule holds one channel, as a circuit of one instruction, and the gate names and wires that it
matches. `NoiseModel.apply` rewrites the circuit's instruction list, and simulates nothing. The
channels are defined in `channels.py`, or by Kraus operators of shape `(count, 2**k, 2**k)`. Rules
that `aer.py` reads from Qiskit Aer keep Aer's own rules for matching.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from qtorch.circuit import aer, storage
from qtorch.circuit.channels import MEASURE_OR_RESET, NOISE, OPEN_SYSTEM
from qtorch.circuit.checks import as_wires
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.spec import UNITARIES, Composite, Instruction, Recorded, scaled
from qtorch.circuit.transforms import (
    IRREVERSIBLE,
    changes_condition,
    expanded,
    is_delay,
    is_global_phase,
    moved,
)
from qtorch.devices.ir.gates import GATES

_MATRICES = "special_unitary", "evolve"
"""The gates that a rule for "unitary" also matches."""
_NOISELESS = NOISE | OPEN_SYSTEM
"""The instructions after which a noise model adds nothing."""
_WIDTHS = {name: len(gate.wires) for name, gate in GATES.items()}
_WIDTHS |= dict.fromkeys((*MEASURE_OR_RESET, "delay"), 1)
_KNOWN = {*_WIDTHS, *_MATRICES, *UNITARIES, "pauli_rot", "fermionic_excitation", *aer.NAMES}


class _NoiseRule(NamedTuple):
    """One channel and where it goes. Pickles hold the fields in this order."""

    channel: Circuit
    """A circuit of one instruction, which also holds the Parameters and tensors of its strength."""
    names: tuple[str, ...] | None
    """The gate names and labels to match: None for all gates, and () for a readout error."""
    wires: tuple[int, ...] | None
    """The only wires that get the channel, or None for any."""
    on: tuple[int, ...] | None = None
    """The wires, in order, that a gate must have to match, or None for any."""
    joint: bool = False
    """Whether one channel acts on the gate's wires together, instead of one on each wire."""
    is_from_aer: bool = False
    """Aer's rules act before a measurement, and a rule with `on` overrides one without."""
    is_timed: bool = False
    """Whether the channel is thermal relaxation for each delay's duration, whatever its label."""
    dt: float | None = None
    """For a timed rule, the device's time step in seconds."""
    excited_population: float = 0.0
    """For a timed rule, the probability of 1 at equilibrium."""

    def channel_wires(self, touched: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the wires of each channel that the rule adds to a gate on the wires `touched`."""
        chosen = tuple(wire for wire in touched if self.wires is None or wire in self.wires)
        if not self.joint:
            return [(wire,) for wire in chosen]
        if self.is_from_aer:  # a narrower error takes the first wires
            if len(chosen) < self.channel.n_wires:
                raise ValueError(
                    f"the error for {self.names} acts on {self.channel.n_wires} qubits, and a gate "
                    f"so named or labelled has only the wires {touched}; give it another label"
                )
            chosen = chosen[: self.channel.n_wires]
        is_kraus = self.channel._recorded[0].name == "kraus"
        return [chosen] if chosen and (not is_kraus or len(chosen) == self.channel.n_wires) else []

    def during(self, delay: Instruction, relaxation: Instruction) -> Instruction:
        """Return the rule's thermal relaxation, with the delay's duration as its time."""
        place = f"the delay on wire {delay.wires[0]}"
        if not (seconds := {"s": 1.0, "dt": self.dt}.get(delay.word)):
            cause = "is in dt, and this model has no dt" if delay.word else "has no definite length"
            raise ValueError(f"{place} {cause}, so it cannot relax; give it in seconds")
        (t1, t2, _), time = relaxation.angles, scaled(delay.angles[0], seconds)
        if not self.excited_population:
            return relaxation._replace(angles=(t1, t2, time))
        if time[1]:
            raise ValueError(f"{place} must be a number for a device whose temperature is not 0")
        operators = aer.relaxation_operators(t1[0], t2[0], time[0], self.excited_population)
        return relaxation._replace(
            name="kraus", angles=(), constant=operators.astype("<c16").tobytes()
        )


def _names(gate: Recorded) -> set[str | None]:
    """Return the names by which rules from `NoiseModel.add` match the gate. None is any gate."""
    name = aer.qiskit_name(gate)
    names: set[str | None] = {name}
    if name not in GATES:  # such as an rx with two controls, which counts as an rx
        names.add(aer.qiskit_name(gate._replace(controls=())))
    if isinstance(gate, Instruction) and gate.name in _MATRICES:
        names.add("unitary")
    if gate.label and gate.name not in MEASURE_OR_RESET:
        names = {gate.label}
    is_gate = not is_delay(gate) and all(p.name not in IRREVERSIBLE for p in expanded([gate]))
    return names | {None} if is_gate else names


def _touched(gate: Recorded) -> tuple[int, ...]:
    """Return the gate's control wires and then its own, of which a global phase has none."""
    return (*[wire for wire, _ in gate.controls], *(() if is_global_phase(gate) else gate.wires))


class _NoiseInserter:
    """Finds the rules that match each gate of one circuit, and makes their channels."""

    def __init__(self, rules: Sequence[_NoiseRule], noisy: Circuit) -> None:
        self._rules = rules
        self.tensor_offsets = [noisy._adopt_references(rule.channel) for rule in rules]
        """For each rule, where its captured tensors begin among those of the noisy circuit."""
        self._index: dict[tuple[str, str | None, Any], list[int]] = defaultdict(list)
        """The rules' positions, by (kind of rule, gate name, `on`)."""
        self._added: dict[Hashable, tuple[list[Instruction], list[Instruction]]] = {}
        for position, rule in enumerate(rules):
            kind = "timed" if rule.is_timed else "aer" if rule.is_from_aer else "own"
            for name in [None] if rule.names is None else rule.names:
                self._index[kind, name, rule.on].append(position)

    def _matching(self, gate: Recorded, touched: tuple[int, ...]) -> list[int]:
        """Return the positions of the rules that match the gate, in the order they were added."""
        if not touched or (isinstance(gate, Instruction) and gate.name in _NOISELESS):
            return []
        keys = [("own", name) for name in _names(gate)] + [("timed", "delay")] * is_delay(gate)
        found = {
            i for key in keys for on in (touched, None) for i in self._index.get((*key, on), ())
        }
        name = aer.error_name(gate)
        name = "unitary" if isinstance(gate, Instruction) and name in _MATRICES else name
        local = self._index.get(("aer", name, touched))
        return sorted(found.union(local or self._index.get(("aer", name, None), ())))

    def with_noise(self, gate: Recorded) -> list[Recorded]:
        key: Hashable = gate
        # Only a delay's noise depends on its angles, so other gates share cache entries.
        if isinstance(gate, Instruction) and gate.name != "delay":
            placement = gate.wires, gate.controls, gate.inverse, gate.condition
            key = gate.name, gate.label, gate.word, placement
        if key not in self._added:
            self._added[key] = self._channels(gate)
        before, after = self._added[key]
        if after and gate.condition and changes_condition(gate, gate.condition):
            raise ValueError("cannot add noise to a measure that its condition reads")
        return [*before, gate, *after]

    def _channels(self, gate: Recorded) -> tuple[list[Instruction], list[Instruction]]:
        """Return the channels that go before the gate, and those that go after it."""
        touched, before, after = _touched(gate), list[Instruction](), list[Instruction]()
        matching = self._matching(gate, touched)
        is_opaque = isinstance(gate, Composite) and gate.name not in _KNOWN and not matching
        if is_opaque and any(self._matching(part, _touched(part)) for part in expanded([gate])):
            warnings.warn(
                f"{gate.name} is one instruction, so the gates inside it get no noise; apply the "
                "model to circuit.decompose(), or transpile the circuit in Qiskit",
                stacklevel=5,
            )
        for position in matching:
            rule = self._rules[position]
            for wires in rule.channel_wires(touched):
                added = moved(rule.channel._instructions[0], wires, self.tensor_offsets[position])
                added = added._replace(wires=wires, condition=gate.condition)
                if rule.is_timed and isinstance(gate, Instruction):
                    added = rule.during(gate, added)
                (before if rule.is_from_aer and gate.name == "measure" else after).append(added)
        return before, after


def _readout_error_circuit(strength: Any) -> Circuit:
    pair = strength if isinstance(strength, (tuple, list)) else [strength]
    if len(pair) not in (1, 2):
        raise ValueError(f"readout_error: expected one probability or two; got {len(pair)}")
    # In a pair, an integer cannot be meant as a wire.
    return Circuit(1).readout_error(*[float(p) if isinstance(p, Integral) else p for p in pair])


def _as_names(given: Any, what: str) -> tuple[str, ...]:
    names = (*given,) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{what}: expected names such as 'cx'; got {given!r}. For wires, use wires="
        )
    return names


def _channel(name: str, strength: Any) -> Circuit:
    """Return a circuit that holds only the named channel."""
    if name == "thermal_relaxation":
        if not isinstance(strength, (tuple, list)) or len(strength) != 3:
            raise ValueError(
                f"{name}: the strength must be (t1, t2, time), or (t1, t2) with after='delay'; "
                f"got {strength!r}"
            )
        return Circuit(1).thermal_relaxation(strength[0], strength[1], strength[2], 0)
    if name != "kraus":
        return getattr(Circuit(1), name)(strength, 0)
    try:
        n_wires = max(len(strength[0]).bit_length() - 1, 1)
    except (TypeError, IndexError):  # `kraus` raises a clearer error below
        n_wires = 1
    return Circuit(n_wires).kraus(strength, range(n_wires))


class NoiseModel:
    """Rules that add channels after chosen gates, and readout errors, to a copy of a circuit.

    Strengths are numbers, Parameters or tensors, as angles are, and so they can be trained.

    Args:
        readout_error: The probability that a measured bit is misread, or a pair: that of reading 0
            as 1, and that of reading 1 as 0.

    >>> model = qt.NoiseModel(readout_error=0.02).add("depolarizing", 0.01, after="cx")
    >>> model.apply(qt.Circuit(2).h(0).cx(0, 1))
    Circuit(n_wires=2, gates=5, parameters={})
    """

    def __init__(self, readout_error: Any = None) -> None:
        self._rules: list[_NoiseRule] = []
        self._readout = (
            Circuit(1) if readout_error is None else _readout_error_circuit(readout_error)
        )

    def add(
        self,
        channel: str,
        strength: Any,
        after: str | Iterable[str] | None = None,
        wires: int | Sequence[int] | None = None,
        *,
        on: int | Sequence[int] | None = None,
        joint: bool = False,
        labels: str | Iterable[str] | None = None,
    ) -> NoiseModel:
        """Add a channel on each wire of some gates, and return the model.

        Args:
            channel: The name of the circuit's method, such as `"bit_flip"`.
            strength: For `"kraus"`, its matrices, and for `"thermal_relaxation"`, `(t1, t2, time)`.
                With `after="delay"` that may be `(t1, t2)`, for as long as each delay lasts.
                `"readout_error"` takes the constructor's argument, and no option but `wires`.
            after: The gates' names, or None for all gates. It may name `"measure"`, `"reset"`,
                `"delay"` and Aer's gates, such as `"rzx"`. `"unitary"` also covers
                `special_unitary` and `evolve`. See docs/noise.md#names-and-labels.
            wires: Only these wires get the channel.
            on: Only a gate on these wires, in this order, gets the channel.
            joint: Whether `"depolarizing"` acts on a gate's wires together. Kraus operators on
                several wires always do, and match the gates with that number of wires.
            labels: Further names to match, which are not checked: the labels of imported gates,
                and the names of gates that an imported program defines.

        >>> qt.NoiseModel().add("depolarizing", 0.02, after="cx", on=[0, 1], joint=True)
        NoiseModel(depolarizing)
        """
        if channel not in NOISE:
            raise ValueError(f"there is no channel {channel!r}, only {', '.join(sorted(NOISE))}")
        chosen = None if wires is None else as_wires(wires, "NoiseModel.add")
        if channel == "readout_error":
            if after is not None or on is not None or joint or labels is not None:
                raise ValueError("readout_error: it follows no gate, so it takes `wires` alone")
            return self._add_readout(_readout_error_circuit(strength), chosen)
        names = () if after is None else _as_names(after, "after")
        if unknown := [name for name in names if name not in _KNOWN]:
            raise ValueError(
                f"after: there is no gate {unknown[0]!r}; gates are named as in 'cx'. For a label, "
                "or a gate that an imported program defines, use labels="
            )
        names += () if labels is None else _as_names(labels, "labels")
        is_for_all = after is None and labels is None
        is_pair = isinstance(strength, (tuple, list)) and len(strength) == 2
        is_timed = channel == "thermal_relaxation" and is_pair and names == ("delay",)
        circuit = _channel(channel, (*strength, 0.0) if is_timed else strength)
        place = None if on is None else as_wires(on, "NoiseModel.add: on")
        if joint and channel not in ("depolarizing", "kraus"):
            raise ValueError(f"joint: {channel} acts on one wire; only depolarizing takes several")
        widths = {_WIDTHS.get(name, math.inf) for name in names}
        if is_for_all or labels is not None:
            widths.add(math.inf)
        if place is not None and widths.isdisjoint({math.inf, len(place)}):
            raise ValueError(f"on: no gate named {', '.join(names)} has the wires {place}")
        if circuit.n_wires > (len(place) if place else max(widths, default=1)):
            raise ValueError(f"kraus: these gates have fewer than its {circuit.n_wires} wires")
        if names or is_for_all:
            is_joint = bool(joint) or circuit.n_wires > 1
            rule = _NoiseRule(circuit, names or None, chosen, place, is_joint, is_timed=is_timed)
            self._rules.append(rule)
        return self

    def _add_readout(self, circuit: Circuit, wires: tuple[int, ...] | None) -> NoiseModel:
        taken = {wire for rule in self._rules if rule.names == () for wire in rule.wires or ()}
        if self._readout._instructions if wires is None else taken.intersection(wires):
            raise ValueError("readout_error: this model has one already, for the same wires")
        if wires is None:
            self._readout = circuit
        else:
            self._rules.append(_NoiseRule(circuit, (), wires))
        return self

    @classmethod
    def from_qiskit(cls, model: Any) -> NoiseModel:
        """Return the noise of a `qiskit_aer.noise.NoiseModel`, whose qubit i is wire i.

        For what it keeps and refuses, see docs/noise.md#aers-models.
        """
        aer.require_model(model)
        result = cls()
        for name, qubits, operators in aer.gate_errors(model):
            circuit = _channel("kraus", operators)
            result._rules.append(
                _NoiseRule(circuit, (name,), None, qubits, joint=True, is_from_aer=True)
            )
        for each in aer.relaxations(model):
            circuit = Circuit(1).thermal_relaxation(each.t1, each.t2, 0.0, 0)
            rule = _NoiseRule(circuit, ("delay",), None, (each.qubit,), is_timed=True, dt=each.dt)
            result._rules.append(rule._replace(excited_population=each.excited_population))
        for qubit, angles in aer.readout_errors(model):
            circuit = Circuit(1)._append("readout_error", angles, ())
            result._add_readout(circuit, None if qubit is None else (qubit,))
        return result

    def apply(self, circuit: Circuit) -> Circuit:
        """Return a noisy copy of the circuit."""
        if not isinstance(circuit, Circuit):
            raise TypeError(f"expected a Circuit; got {type(circuit).__name__}")
        noisy = copy.copy(circuit)
        inserter, gates = _NoiseInserter(self._rules, noisy), circuit._recorded
        if any(rule.is_from_aer for rule in self._rules):
            gates = [part for gate in gates for part in aer.with_closed_controls(gate)]
        noisy._recorded = [each for gate in gates for each in inserter.with_noise(gate)]
        for rule, tensor_offset in zip(self._rules, inserter.tensor_offsets, strict=True):
            wires = tuple(wire for wire in rule.wires or () if wire < noisy.n_wires)
            if wires and rule.names == ():
                noisy._refuse_second_readout_error(wires)
                instruction = moved(rule.channel._instructions[0], (), tensor_offset)
                noisy._recorded.append(instruction._replace(wires=wires))
        for instruction in self._readout._instructions:
            noisy._refuse_second_readout_error(())
            noisy._recorded.append(moved(instruction, (), noisy._adopt_references(self._readout)))
        return noisy

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(rules=[*map(tuple, self._rules)], readout=self._readout)

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "NoiseModel") as data:
            self._rules, self._readout = (
                [_NoiseRule(*rule) for rule in data["rules"]],
                data["readout"],
            )
            for circuit in (self._readout, *[rule.channel for rule in self._rules]):
                storage.require(isinstance(circuit, Circuit), circuit)
            for rule in self._rules:
                storage.require(rule.joint or rule.channel.n_wires == 1, rule)
                if rule.is_timed:
                    storage.require(rule.channel._recorded[0].name == "thermal_relaxation", rule)

    def __repr__(self) -> str:
        circuits = [*[rule.channel for rule in self._rules], self._readout]
        names = [each.name for circuit in circuits for each in circuit._instructions]
        if len(names) > 8:
            names = [f"{names.count(name)} {name}" for name in dict.fromkeys(names)]
        return f"NoiseModel({', '.join(names)})"
