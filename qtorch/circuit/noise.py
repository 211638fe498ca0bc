"""Rules that add noise to a circuit."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from qtorch.circuit import storage
from qtorch.circuit.blueprint import Instruction
from qtorch.circuit.channels import CHANNELS, COLLAPSES
from qtorch.circuit.checks import as_wires
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.gates import GATES
from qtorch.circuit.transforms import changes_condition, moved

_GATE_NAMES = (*GATES, "pauli_rot", "unitary", "special_unitary", "evolve", "fermionic_excitation")
_MATRICES = "special_unitary", "evolve"
"""A rule for "unitary" covers these too."""


def _effective_name(gate: Instruction) -> str:
    """An inverted s is an sdg, and a controlled x is a cx."""
    name = gate.name
    if gate.inverse:
        opposite = name.removesuffix("dg") if name.endswith("dg") else f"{name}dg"
        name = opposite if opposite in GATES else name
    controlled = "c" * len(gate.controls) + name
    return controlled if controlled in GATES else name


@storage.loadable
class NoiseModel:
    """Adds channels after chosen gates, and a readout error.

    Strengths are numbers, Parameters or tensors, as angles are, and so they can be trained.

    Args:
        readout_error: The probability that a measured bit is misread, or a pair: that of reading 0
            as 1, and that of reading 1 as 0.

    >>> model = NoiseModel(readout_error=0.02).add("depolarizing", 0.01, after="cx")
    >>> model.apply(Circuit(2).h(0).cx(0, 1))
    Circuit(n_wires=2, gates=5, parameters={})
    """

    def __init__(self, readout_error: Any = None) -> None:
        self._rules: list[tuple[Circuit, tuple[str, ...], tuple[int, ...] | None]] = []
        self._readout = Circuit(1)
        if readout_error is not None:
            pair = readout_error if isinstance(readout_error, (tuple, list)) else [readout_error]
            if len(pair) not in (1, 2):
                raise ValueError(f"readout_error: expected one probability or two; got {len(pair)}")
            self._readout.readout_error(*pair)

    def add(
        self,
        channel: str,
        strength: Any,
        after: str | Iterable[str] | None = None,
        wires: int | Sequence[int] | None = None,
    ) -> NoiseModel:
        """Add a one-wire channel on each wire of the gates named by `after`, or of all gates.

        `after` may also name "measure" and "reset". `wires` limits the rule to some wires. The
        channel "kraus" takes its 2x2 matrices as the strength.
        """
        if channel not in (*CHANNELS, "kraus"):
            raise ValueError(
                f"there is no channel {channel!r}, only {', '.join(CHANNELS)} and kraus"
            )
        names = _GATE_NAMES if after is None else (after,) if isinstance(after, str) else (*after,)
        for name in names:
            if name not in _GATE_NAMES and name not in COLLAPSES:
                raise ValueError(f"after: there is no gate {name!r}; gates are named as in 'cx'")
        chosen = None if wires is None else as_wires(wires, "NoiseModel.add")
        self._rules.append((getattr(Circuit(1), channel)(strength, 0), names, chosen))
        return self

    def apply(self, circuit: Circuit) -> Circuit:
        """Return a noisy copy of the circuit."""
        if not isinstance(circuit, Circuit):
            raise TypeError(f"expected a Circuit; got {type(circuit).__name__}")
        noisy = copy.copy(circuit)
        noisy._instructions = []
        firsts = [noisy._take_over(rule) for rule, _, _ in self._rules]
        for gate in circuit._instructions:
            noisy._instructions.append(gate)
            touched = [*[wire for wire, _ in gate.controls], *gate.wires]
            if gate.name == "pauli_rot" and not gate.word.strip("I"):
                touched = touched[: len(gate.controls)]  # a global phase
            for (rule, names, wires), first in zip(self._rules, firsts, strict=True):
                if _effective_name(gate) in names or (
                    gate.name in _MATRICES and "unitary" in names
                ):
                    added = [
                        moved(rule._instructions[0], (wire,), first)
                        for wire in touched
                        if wires is None or wire in wires
                    ]
                    if added and changes_condition(gate, gate.condition):
                        raise ValueError("cannot add noise to a measure that its condition reads")
                    noisy._instructions += [i._replace(condition=gate.condition) for i in added]
        for instruction in self._readout._instructions:
            noisy._refuse_second_readout_error()
            noisy._instructions.append(moved(instruction, (), noisy._take_over(self._readout)))
        return noisy

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(rules=self._rules, readout=self._readout)

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "NoiseModel") as data:
            self._rules, self._readout = list(data["rules"]), data["readout"]
            for circuit in (self._readout, *[rule for rule, _, _ in self._rules]):
                storage.require(isinstance(circuit, Circuit) and circuit.n_wires == 1, circuit)

    def __repr__(self) -> str:
        channels = [rule._instructions[0].name for rule, _, _ in self._rules]
        return f"NoiseModel({', '.join(channels + [i.name for i in self._readout._instructions])})"
