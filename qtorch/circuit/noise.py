"""Rules that add noise to a circuit."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from qtorch.circuit import aer, storage
from qtorch.circuit.blueprint import Instruction
from qtorch.circuit.channels import COLLAPSES, NOISE
from qtorch.circuit.checks import as_wires
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.gates import GATES
from qtorch.circuit.transforms import changes_condition, moved

_GATE_NAMES = (*GATES, "pauli_rot", "unitary", "special_unitary", "evolve", "fermionic_excitation")
_MATRICES = "special_unitary", "evolve"
"""A rule for "unitary" covers these too."""
_WIDTHS = {name: len(gate.wires) for name, gate in GATES.items()} | dict.fromkeys(COLLAPSES, 1)


class _Rule(NamedTuple):
    channel: Circuit
    """Of one instruction."""
    names: tuple[str, ...]
    wires: tuple[int, ...] | None
    on: tuple[int, ...] | None = None
    joint: bool = False
    is_aers: bool = False
    """Such a rule precedes a measurement, and gives way to another that is `on` the wires."""

    def places(self, touched: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the wires of each channel that it adds to a gate."""
        chosen = tuple(wire for wire in touched if self.wires is None or wire in self.wires)
        if not self.joint:
            return [(wire,) for wire in chosen]
        if self.is_aers and self.names == ("unitary",):  # a narrower error takes the first wires
            chosen = chosen[: self.channel.n_wires]
        is_kraus = self.channel._instructions[0].name == "kraus"
        return [chosen] if chosen and (not is_kraus or len(chosen) == self.channel.n_wires) else []


def _effective_name(gate: Instruction) -> str:
    """An inverted s is an sdg, and a controlled x is a cx."""
    name = gate.name
    if gate.inverse:
        opposite = name.removesuffix("dg") if name.endswith("dg") else f"{name}dg"
        name = opposite if opposite in GATES else name
    controlled = "c" * len(gate.controls) + name
    return controlled if controlled in GATES else name


def _touched(gate: Instruction) -> tuple[int, ...]:
    is_global_phase = gate.name == "pauli_rot" and not gate.word.strip("I")
    return (*[wire for wire, _ in gate.controls], *(() if is_global_phase else gate.wires))


def _misreading(strength: Any) -> Circuit:
    pair = strength if isinstance(strength, (tuple, list)) else [strength]
    if len(pair) not in (1, 2):
        raise ValueError(f"readout_error: expected one probability or two; got {len(pair)}")
    return Circuit(1).readout_error(*pair)


def _channel(name: str, strength: Any) -> Circuit:
    if name == "thermal_relaxation":
        if not isinstance(strength, (tuple, list)) or len(strength) != 3:
            raise ValueError(f"{name}: the strength must be (t1, t2, time); got {strength!r}")
        return Circuit(1).thermal_relaxation(strength[0], strength[1], strength[2], 0)
    if name != "kraus":
        return getattr(Circuit(1), name)(strength, 0)
    try:
        n_wires = max(len(strength[0]).bit_length() - 1, 1)
    except (TypeError, IndexError):  # which `kraus` explains
        n_wires = 1
    return Circuit(n_wires).kraus(strength, range(n_wires))


@storage.loadable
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
        self._rules: list[_Rule] = []
        self._readout = Circuit(1) if readout_error is None else _misreading(readout_error)

    def add(
        self,
        channel: str,
        strength: Any,
        after: str | Iterable[str] | None = None,
        wires: int | Sequence[int] | None = None,
        *,
        on: int | Sequence[int] | None = None,
        joint: bool = False,
    ) -> NoiseModel:
        """Add a channel on each wire of some gates, and return the model.

        Args:
            channel: The name of the circuit's method, such as `"bit_flip"`.
            strength: For `"kraus"`, its matrices, and for `"thermal_relaxation"`, `(t1, t2, time)`.
                `"readout_error"` takes what the constructor does, and `wires` alone.
            after: The gates' names, or None for all gates. It may name `"measure"` and `"reset"`.
                `"unitary"` also covers `special_unitary` and `evolve`.
            wires: Only these get the channel.
            on: Only a gate on these wires, in this order, gets it.
            joint: Whether `"depolarizing"` acts on a gate's wires together. Kraus operators on
                several wires always do, and follow the gates that have so many.

        >>> qt.NoiseModel().add("depolarizing", 0.02, after="cx", on=[0, 1], joint=True)
        NoiseModel(depolarizing)
        """
        if channel not in NOISE:
            raise ValueError(f"there is no channel {channel!r}, only {', '.join(sorted(NOISE))}")
        chosen = None if wires is None else as_wires(wires, "NoiseModel.add")
        if channel == "readout_error":
            if after is not None or on is not None or joint:
                raise ValueError("readout_error: it follows no gate, so it takes `wires` alone")
            return self._add_readout(_misreading(strength), chosen)
        names = _GATE_NAMES if after is None else (after,) if isinstance(after, str) else (*after,)
        circuit = _channel(channel, strength)
        place = None if on is None else as_wires(on, "NoiseModel.add: on")
        if joint and channel not in ("depolarizing", "kraus"):
            raise ValueError(f"joint: {channel} acts on one wire; only depolarizing takes several")
        for name in names:
            if name not in _GATE_NAMES and name not in COLLAPSES:
                raise ValueError(f"after: there is no gate {name!r}; gates are named as in 'cx'")
        widths = {_WIDTHS.get(name, math.inf) for name in names}
        if place is not None and widths.isdisjoint({math.inf, len(place)}):
            raise ValueError(f"on: no gate named {', '.join(names)} has the wires {place}")
        if circuit.n_wires > (len(place) if place else max(widths, default=1)):
            raise ValueError(f"kraus: these gates have fewer than its {circuit.n_wires} wires")
        self._rules.append(_Rule(circuit, names, chosen, place, bool(joint) or circuit.n_wires > 1))
        return self

    def _add_readout(self, circuit: Circuit, wires: tuple[int, ...] | None) -> NoiseModel:
        taken = {wire for rule in self._rules if not rule.names for wire in rule.wires or ()}
        if self._readout._instructions if wires is None else taken.intersection(wires):
            raise ValueError("readout_error: this model has one already, for the same wires")
        if wires is None:
            self._readout = circuit
        else:
            self._rules.append(_Rule(circuit, (), wires))
        return self

    @classmethod
    def from_qiskit(cls, model: Any) -> NoiseModel:
        """Return the noise of a `qiskit_aer.noise.NoiseModel`, whose qubit i is wire i.

        For what it keeps and refuses, see docs/noise.md#noise-models.
        """
        aer.require_model(model)
        result = cls()
        for gate, qubits, operators in aer.gate_errors(model, (*_GATE_NAMES, *sorted(COLLAPSES))):
            circuit = _channel("kraus", operators)
            result._rules.append(_Rule(circuit, (gate,), None, qubits, joint=True, is_aers=True))
        for qubit, angles in aer.readout_errors(model):
            circuit = Circuit(1)._append("readout_error", angles, ())
            result._add_readout(circuit, None if qubit is None else (qubit,))
        return result

    def apply(self, circuit: Circuit) -> Circuit:
        """Return a noisy copy of the circuit."""
        if not isinstance(circuit, Circuit):
            raise TypeError(f"expected a Circuit; got {type(circuit).__name__}")
        noisy = copy.copy(circuit)
        noisy._instructions = []
        firsts = [noisy._take_over(rule.channel) for rule in self._rules]
        matching: dict[tuple[str, Any], set[int]] = defaultdict(set)
        for index, rule in enumerate(self._rules):
            for name in (*rule.names, *(_MATRICES if "unitary" in rule.names else ())):
                matching[name, rule.on].add(index)
        for gate in circuit._instructions:
            name, touched = _effective_name(gate), _touched(gate)
            own, before, after = matching[name, touched], list[Instruction](), list[Instruction]()
            for index in sorted(own | matching[name, None]):
                rule = self._rules[index]
                if rule.is_aers and not rule.on and any(self._rules[i].is_aers for i in own):
                    continue
                for wires in rule.places(touched):
                    added = moved(rule.channel._instructions[0], wires, firsts[index])
                    added = added._replace(wires=wires, condition=gate.condition)
                    (before if rule.is_aers and name == "measure" else after).append(added)
            if after and changes_condition(gate, gate.condition):
                raise ValueError("cannot add noise to a measure that its condition reads")
            noisy._instructions += [*before, gate, *after]
        for rule, first in zip(self._rules, firsts, strict=True):
            wires = tuple(wire for wire in rule.wires or () if wire < noisy.n_wires)
            if wires and not rule.names:
                noisy._refuse_second_readout_error(wires)
                instruction = moved(rule.channel._instructions[0], (), first)
                noisy._instructions.append(instruction._replace(wires=wires))
        for instruction in self._readout._instructions:
            noisy._refuse_second_readout_error(())
            noisy._instructions.append(moved(instruction, (), noisy._take_over(self._readout)))
        return noisy

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(rules=[*map(tuple, self._rules)], readout=self._readout)

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "NoiseModel") as data:
            self._rules, self._readout = [_Rule(*rule) for rule in data["rules"]], data["readout"]
            for circuit in (self._readout, *[rule.channel for rule in self._rules]):
                storage.require(isinstance(circuit, Circuit), circuit)
            for rule in self._rules:
                storage.require(rule.joint or rule.channel.n_wires == 1, rule)

    def __repr__(self) -> str:
        circuits = [*[rule.channel for rule in self._rules], self._readout]
        names = [each.name for circuit in circuits for each in circuit._instructions]
        if len(names) > 8:
            names = [f"{names.count(name)} {name}" for name in dict.fromkeys(names)]
        return f"NoiseModel({', '.join(names)})"
