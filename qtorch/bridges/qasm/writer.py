"""`to_qasm`: writes a Circuit as OpenQASM 2 or 3.

In come a Circuit and values for some of its Parameters. Out comes a program's text on one register
`q`, which uses only the standard gates that every reader of that version knows. Any other gate is
lowered to the IR's rotations and CNOTs, and matrices and states are decomposed by synthesis.py.
Added controls become `ctrl @` and `negctrl @` modifiers in OpenQASM 3, and uniformly controlled
rotations in OpenQASM 2.

The global phase is summed along the way, and written once as rz(t) p(-t) = exp(-i t / 2).
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from qtorch.bridges.qasm import gates, identities, synthesis
from qtorch.bridges.qasm.expressions import CONSTANTS
from qtorch.bridges.values import BoundValues
from qtorch.circuit.channels import NOISE, OPEN_SYSTEM, name_as_written
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.spec import Affine, Clause, Instruction, Key
from qtorch.circuit.transforms import expanded
from qtorch.compiler.evolutions import split
from qtorch.compiler.matrix_fusion import constant_matrix
from qtorch.compiler.translate import gate_operation
from qtorch.devices.ir import (
    Angle,
    AxisRotation,
    ConstantMatrix,
    Controls,
    Evolution,
    FusedOneQubitGate,
    Gate,
    MultiRZ,
    Operation,
    XGate,
)
from qtorch.devices.ir.lowering import lower_operations
from qtorch.devices.ir.modifiers import combine, control

_BOTH = {name: name for name in ("h", "x", "y", "z", "s", "sdg", "t", "tdg", "rx", "ry", "rz")}
_BOTH |= {name: name for name in ("cx", "cy", "cz", "ch", "crz", "ccx", "reset")}
_STANDARD = {
    2: _BOTH | {"p": "u1", "u": "u3", "cp": "cu1"},
    # Without u, since readers of OpenQASM 3 disagree on the global phases of U and u3.
    3: _BOTH | {name: name for name in ("p", "sx", "cp", "crx", "cry", "swap", "cswap")},
}
"""For each version, the gates that are written directly: qtorch's name and OpenQASM's."""
_RESERVED = re.compile(
    "OPENQASM|include|[qc]reg|gate|opaque|measure|reset|barrier|if|else|for|in|while|switch|case|"
    "default|break|continue|end|return|def|defcal|defcalgrammar|cal|extern|box|let|input|output|"
    "const|readonly|mutable|qubit|bool|bit|u?int|float|angle|complex|array|void|duration|stretch|"
    "durationof|inv|pow|(neg)?ctrl|dim|pragma|im|dt|[nmu]?s|nop|(a|arc)?(sin|cos|tan)|exp|ln|log|"
    "sqrt|mod|ceiling|floor|popcount|rot[lr]|real|imag|sizeof|q"
)
_MAX_CONTROLS_IN_2 = 10
_MAX_EVOLUTION_WIRES = 8


def _number(value: float) -> str:
    """Return an exact float literal, with the decimal point that OpenQASM 2 needs."""
    if not math.isfinite(value):
        raise ValueError(f"an angle must be finite; got {value}")
    text = repr(float(value))
    return text if "." in text else text.replace("e", ".0e")


def _without_evolution(gate: Operation) -> Operation:
    """Return an Evolution as a constant matrix, since it has no exact product formula."""
    if not isinstance(gate, Evolution):
        return gate
    if any(angle.terms for angle in gate.angles):
        raise ValueError(
            "special_unitary, and an evolve whose terms do not commute, need values for "
            "their Parameters; qt.templates.trotter keeps them symbolic"
        )
    if len(gate.targets) > _MAX_EVOLUTION_WIRES:
        raise ValueError(
            f"terms that do not commute may evolve on {_MAX_EVOLUTION_WIRES} wires; got "
            f"{len(gate.targets)}. qt.templates.trotter approximates them by gates"
        )
    return ConstantMatrix(gate.targets, constant_matrix(gate), gate.controls)


class _QasmWriter:
    def __init__(self, circuit: Circuit, version: int, values: Mapping[str, Any]) -> None:
        self._circuit, self._version, self._values = circuit, version, BoundValues(circuit, values)
        self._taken: set[str] = set()
        self._atoms: list[str] = []
        """The text of each input or function call. An Angle's terms index this list."""
        self._phase = Angle(0.0)
        self._inputs = self._name_inputs(sorted(n for n in circuit._shapes if n not in values))
        self._registers = {name: self._name(name) for name in circuit._registers}

    def _name(self, wanted: str) -> str:
        """Reserve an ASCII identifier like `wanted` that has no other meaning in the program."""
        name = re.sub("[^A-Za-z0-9_]", lambda odd: f"u{ord(odd[0]):04x}", wanted)
        if not re.match("[a-z]" if self._version == 2 else "[A-Za-z_]", name):
            name = f"r{name}"
        known = self._taken, gates.library(), CONSTANTS
        while any(name in names for names in known) or _RESERVED.fullmatch(name):
            name += "_"
        self._taken.add(name)
        return name

    def _name_entries(self, name: str, shape: tuple[int, ...]) -> list[str]:
        widths = [len(str(size - 1)) for size in shape]
        return [
            self._name("_".join([name, *map(str.zfill, map(str, index), widths)]))
            for index in np.ndindex(shape)
        ]

    def _name_inputs(self, parameters: Sequence[str]) -> dict[str, list[str]]:
        """Return an input's name for each entry of each Parameter.

        The names sort in the entries' order, since Qiskit binds a list of values by sorted name.
        """
        shapes = self._circuit._shapes
        inputs = {name: self._name_entries(name, shapes[name]) for name in parameters}
        names = [name for entries in inputs.values() for name in entries]
        if names == sorted(names):
            return inputs
        width = len(str(len(parameters) - 1))  # numbered, since w2_0 would sort before w_0
        self._taken.clear()
        return {
            name: self._name_entries(f"p{rank:0{width}}_{name}", shapes[name])
            for rank, name in enumerate(parameters)
        }

    def _text(self, angle: Angle) -> str:
        parts = [
            self._atoms[a] if w == 1 else f"{_number(w)}*{self._atoms[a]}"
            for a, _, w in angle.terms
        ]
        if angle.offset or not parts:
            parts.append(_number(angle.offset))
        return " + ".join(parts)

    def _term(self, key: Key, entry: int) -> Angle:
        if isinstance(key, tuple):
            operands = [self._text(self._angle(each)) for each in key[1:]]
            self._atoms.append(identities.write(key, operands))
        else:
            self._atoms.append(self._inputs[str(key)][entry])
        return Angle(0.0, ((len(self._atoms) - 1, 0, 1.0),))

    def _angle(self, affine: Affine) -> Angle:
        offset, terms = affine
        return combine(offset, [w for _, _, w in terms], [self._term(k, e) for k, e, _ in terms])

    def _line(
        self, name: str, angles: Sequence[Angle], wires: Sequence[int], controls: Controls = ()
    ) -> str:
        modifiers = "".join("ctrl @ " if bit else "negctrl @ " for _, bit in controls)
        listed = f"({', '.join(map(self._text, angles))})" if angles else ""
        qubits = ", ".join(f"q[{wire}]" for wire in (*[wire for wire, _ in controls], *wires))
        return f"{modifiers}{name}{listed} {qubits};"

    def _controlled_rotation(
        self, gate: FusedOneQubitGate, rotation: AxisRotation
    ) -> Iterable[Gate]:
        """Return a controlled rotation as rotations and CNOTs, as OpenQASM 2 has no modifiers."""
        wires, bits = zip(*gate.controls, strict=True)
        if len(wires) > _MAX_CONTROLS_IN_2:
            raise ValueError(f"a gate with {len(wires)} controls needs OpenQASM 3")
        angles = np.zeros([2] * len(wires))
        angles[bits] = rotation.angle.offset
        if rotation.axis != "X":
            return synthesis.uniformly_controlled_rotation(
                rotation.axis, angles, wires, gate.target
            )
        before, after = (
            FusedOneQubitGate(gate.target, (AxisRotation("Z", Angle(s * math.pi / 2)),))
            for s in (1, -1)
        )
        return [
            before,
            *synthesis.uniformly_controlled_rotation("Y", angles, wires, gate.target),
            after,
        ]

    def _lines(self, lowered: Iterable[Operation], keeps_phase: bool) -> Iterator[str]:
        """Yield the lowered gates' statements. With `keeps_phase`, sum their global phases."""
        for gate in lowered:
            if isinstance(gate, XGate):
                yield self._line("x" if gate.control is None else "cx", (), gate.wires[::-1])
            elif isinstance(gate, MultiRZ) and not gate.wires:
                if keeps_phase:
                    self._phase = combine(0.0, (1, 1), (self._phase, gate.angle))
            elif isinstance(gate, MultiRZ):
                ladder = [self._line("cx", (), (wire, gate.wires[-1])) for wire in gate.wires[:-1]]
                yield from (*ladder, self._line("rz", [gate.angle], gate.wires[-1:]), *ladder)
            elif isinstance(gate, ConstantMatrix):
                is_not = np.array_equal(gate.matrix, [[0, 1], [1, 0]])
                if is_not and [bit for _, bit in gate.controls] == [1, 1]:
                    yield self._line("ccx", (), (*gate.wires[1:], *gate.targets))
                elif is_not and self._version == 3:
                    yield self._line("x", (), gate.targets, gate.controls)
                else:
                    parts = [
                        *synthesis.shannon_decomposition(np.asarray(gate.matrix), gate.targets)
                    ]
                    yield from self._lines(control(parts, gate.controls), keeps_phase)
            else:
                assert isinstance(gate, FusedOneQubitGate)
                for rotation in gate.rotations:
                    if gate.controls and self._version == 2:
                        yield from self._lines(
                            self._controlled_rotation(gate, rotation), keeps_phase
                        )
                    else:
                        name = f"r{rotation.axis.lower()}"
                        yield self._line(name, [rotation.angle], gate.targets, gate.controls)

    def _statements(self, instruction: Instruction) -> Iterable[str]:
        name, wires, condition = instruction.name, instruction.wires, instruction.condition
        is_modified = instruction.controls or instruction.inverse
        if name in NOISE:
            raise ValueError(f"OpenQASM has no noise, and this circuit has {name}")
        if name in OPEN_SYSTEM:
            what = name_as_written(name)
            raise ValueError(f"OpenQASM has no mixed states, and this circuit has {what}")
        if name == "snapshot":
            return []
        if name == "measure":
            measure = f"measure q[{wires[0]}]"
            bit = f"{self._registers[instruction.register]}[{instruction.bit}]"
            return [f"{measure} -> {bit};" if self._version == 2 else f"{bit} = {measure};"]
        if name == "postselect":
            raise ValueError("OpenQASM has no postselection, and this circuit has some")
        if name == "prepare":
            return self._lines(
                synthesis.mottonen_preparation(self._values.amplitudes(instruction), wires), True
            )
        instruction = self._values.bound(instruction)
        if name == "delay":
            (time,), unit = map(self._angle, instruction.angles), instruction.word
            text = f"({self._text(time)}) * 1" if time.terms else f"{time.offset + 0:.15g}"
            return [f"delay[{text}{unit}] q[{wires[0]}];"] if unit else []
        if name in (standard := _STANDARD[self._version]) and not is_modified:
            return [self._line(standard[name], [*map(self._angle, instruction.angles)], wires)]
        gates = [gate_operation(i, [*map(self._angle, i.angles)]) for i in split(instruction)]
        return self._lines(lower_operations(map(_without_evolution, gates)), not condition)

    def _conditioned(self, text: str, condition: Sequence[Clause]) -> str:
        """Return the statement inside one `if` for each clause of the condition."""
        for name, index, value, equal in reversed(condition):
            register = self._registers[name]
            if self._version == 2:
                text = f"if ({register} == {value}) {text}"
            elif index is not None:
                text = f"if ({'' if value == equal else '!'}{register}[{index}]) {{ {text} }}"
            else:
                text = f"if ({register} == {value}) {'' if equal else '{ } else '}{{ {text} }}"
        return text

    def text(self) -> str:
        circuit, is_2 = self._circuit, self._version == 2
        library = "qelib1" if is_2 else "stdgates"
        lines = [f"OPENQASM {self._version}.0;", f'include "{library}.inc";']
        lines += [f"input float[64] {name};" for names in self._inputs.values() for name in names]
        lines.append(f"qreg q[{circuit.n_wires}];" if is_2 else f"qubit[{circuit.n_wires}] q;")
        for name, size in zip(self._registers.values(), circuit._registers.values(), strict=True):
            lines.append(f"creg {name}[{size}];" if is_2 else f"bit[{size}] {name};")
        first, is_fresh = len(lines), True
        for each in expanded(circuit._recorded):
            lines += [self._conditioned(text, each.condition) for text in self._statements(each)]
            if 0 in each.wires and each.name != "delay":  # phase goes after wire 0's first resets
                is_fresh &= each.name == "reset"
                first = len(lines) if is_fresh else first
        if (phase := self._phase).terms or phase.offset:
            # rz(t) p(-t) is a global phase. It replaces gphase, which PennyLane reads negated.
            opposite, p = combine(0.0, (-1,), (phase,)), _STANDARD[self._version]["p"]
            lines[first:first] = [self._line("rz", [phase], [0]), self._line(p, [opposite], [0])]
        return "\n".join(lines) + "\n"


def _needs_version_3(circuit: Circuit, values: Mapping[str, Any]) -> str | None:
    """Return the reason why OpenQASM 2 cannot express the circuit, or None if it can."""
    if missing := [name for name in circuit._shapes if name not in values]:
        return f"Parameter {missing[0]!r} has no value"
    for each in expanded(circuit._recorded):
        if each.name == "delay" and each.word:
            return "it has a delay"
        for name, index, _, equal in each.condition:
            is_whole = index is None or circuit._registers[name] == 1
            if len(each.condition) > 1 or not (equal and is_whole):
                return "a condition is more than one whole register's value"
    return None


@untraced
def to_qasm(circuit: Circuit, version: int | None = None, /, **values: Any) -> str:
    """Return the circuit as OpenQASM, with the same state, global phase included.

    A Parameter without a value becomes one `input float` per entry. Their names sort by Parameter
    and then by index. The `version` is 2 by default, unless the circuit has such inputs, added
    controls, delays or conditions that need 3.

    >>> import qtorch as qt
    >>> print(to_qasm(Circuit(2).h(0).crz(qt.Parameter("t"), 0, 1), t=0.5), end="")
    OPENQASM 2.0;
    include "qelib1.inc";
    qreg q[2];
    h q[0];
    crz(0.5) q[0], q[1];
    """
    if not isinstance(circuit, Circuit):
        raise TypeError(f"to_qasm: expected a Circuit; got {type(circuit).__name__}")
    if "version" in values and "version" not in circuit._shapes:
        raise ValueError("to_qasm: give the version by position, as in to_qasm(circuit, 3)")
    reason = _needs_version_3(circuit, values)
    if version is None:
        version = 3 if reason or any(each.controls for each in circuit._instructions) else 2
    if version not in (2, 3):
        raise ValueError(f"to_qasm: the version must be 2 or 3; got {version!r}")
    if version == 2 and reason:
        raise ValueError(f"to_qasm: this circuit needs OpenQASM 3, since {reason}")
    try:
        return _QasmWriter(circuit, int(version), values).text()
    except ValueError as error:
        raise ValueError(f"to_qasm: {error}") from None
