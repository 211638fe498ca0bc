"""The layout that text diagrams and figures share: a grid of rows and columns.

The rows are the wires, followed by the classical registers. Each instruction becomes an `Element`,
with a label on each row that it involves. Elements are placed as early as possible: each goes in
the first column after all earlier elements in the rows that it spans. `text.py` and `figure.py`
render the columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from qtorch.circuit.channels import MEASURE_OR_RESET, NOISE
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.notation import InfixPrinter
from qtorch.circuit.spec import PREPARATIONS, Affine, Composite, Instruction, Recorded
from qtorch.circuit.transforms import expanded
from qtorch.devices import torch_private
from qtorch.devices.ir.gates import GATES

MOST_WIRES, MOST_CELLS = 100_000, 20_000_000
"""A cell is one row of one column."""

_LONGEST_ANGLE = 28
_MOST_REGISTER_ROWS = 8
"""With more registers than this, they get no rows, and are named beside their gates instead."""


class Mark(NamedTuple):
    """What an instruction shows on one row. A "symbol" is a control dot or a swap's cross."""

    label: str
    kind: Literal["gate", "noise", "collapse", "classical", "symbol", "snapshot"] = "gate"


DASHES = "┊"
"""A snapshot's mark on each wire but the first, which has its label."""

Element = dict[int, Mark]
"""An instruction's marks by row, which a vertical line joins."""


def _number(value: float) -> str:
    """Print a number as a simple fraction of pi if it is one, and otherwise to three digits."""
    for denominator in (1, 2, 3, 4, 6, 8, 16):
        multiple = value * denominator / math.pi
        if 0.5 < abs(multiple) < 33 and abs(multiple - round(multiple)) < 1e-9:
            factor = {1: "", -1: "-"}.get(round(multiple), round(multiple))
            return f"{factor}π/{denominator}" if denominator > 1 else f"{factor}π"
    return f"{value + 0:.3g}"


def _angle(circuit: Circuit, affine: Affine) -> str:
    def tensor(key: int) -> str:
        captured = circuit._tensors[key]
        value = None if captured.ndim else torch_private.peek(captured, torch.float64)
        return "tensor" if value is None or value.ndim else f"{value:.3g}"

    text = InfixPrinter(circuit._shapes, _number, tensor).write(affine)
    return text.replace(" ", "").replace("**", "^")


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_ANGLE else text[: _LONGEST_ANGLE - 1] + "…"


def _numbered(mark: Mark, count: int) -> list[Mark]:
    """Return a mark for each of `count` wires, numbered since their order matters."""
    return [mark._replace(label=f"{mark.label}:{i}") for i in range(count)] if count > 1 else [mark]


def _wire_marks(circuit: Circuit, instruction: Recorded) -> list[Mark]:
    """Return a mark for each of the instruction's wires, in their order."""
    name, wires, affines = instruction.name, instruction.wires, instruction.angles
    angles = [_angle(circuit, affine) for affine in affines[: 1 if len(affines) > 3 else 3]]
    if len(affines) > 3:
        angles.append("…")
    elif isinstance(instruction, Instruction) and isinstance(instruction.tensor, str):
        angles = [instruction.tensor]
    angles = [*map(_shortened, angles)]
    suffix = (f"({', '.join(angles)})" if angles else "") + ("†" if instruction.inverse else "")
    if isinstance(instruction, Composite):
        return _numbered(Mark(name + suffix), len(wires))
    word = instruction.word
    if name == "delay":
        return [Mark(f"delay({angles[0]} {word})" if word else name)]
    if name in MEASURE_OR_RESET:
        return [Mark("M" if name == "measure" else "|0>", "collapse")]
    if name == "postselect":
        return [Mark(f"<{instruction.bit}|", "collapse")]
    if name == "fermionic_excitation":
        return [Mark("Z" if letter == "Z" else f"excitation{suffix}:{letter}") for letter in word]
    if name == "orbital_rotation":
        named = {place: Mark(f"orbitals{suffix}:{i}") for i, place in enumerate(instruction.modes)}
        return [named.get(place, Mark("Z")) for place in range(len(wires))]
    if name == "lindblad":
        count = len(instruction.jumps)
        time = _shortened(_angle(circuit, affines[-1 - count]))
        return [Mark(f"evolve({time}, {count} jump{'s' * (count > 1)})", "noise")] * len(wires)
    if name == "evolve" or (name in PREPARATIONS and wires == tuple(range(circuit.n_wires))):
        return [Mark(name + suffix)] * len(wires)
    if name == "readout_error":
        return [Mark(name + suffix, "noise")] * (len(wires) or circuit.n_wires)
    if name == "pauli_rot":
        return [Mark(f"R_{word}{suffix}:{letter}") for letter in word]
    controls = sum("control" in wire for wire in GATES[name].wires) if name in GATES else 0
    name, count = name[controls:], len(wires) - controls
    if name == "swap":
        marks = [Mark("\N{MULTIPLICATION SIGN}", "symbol")] * 2
    elif name in NOISE:
        marks = _numbered(Mark(name + suffix, "noise"), count)
    elif len(name) > 5:
        marks = _numbered(Mark(name + suffix), count)
    else:
        marks = [Mark(name.upper().replace("DG", "†") + suffix)] * count
    return [Mark("●", "symbol")] * controls + marks


def _element(circuit: Circuit, instruction: Recorded) -> Element:
    """Return all of an instruction's marks: on its wires, its controls and its registers."""
    if isinstance(instruction, Instruction) and instruction.name == "snapshot":
        dashes = dict.fromkeys(range(circuit.n_wires), Mark(DASHES, "snapshot"))
        return dashes | {0: Mark(_shortened(repr(instruction.word)), "snapshot")}
    if isinstance(instruction, Instruction) and instruction.name == "jump":
        return {}  # it only holds a matrix for the evolve that follows
    label = instruction.label
    body = instruction.body if isinstance(instruction, Composite) else ()
    if len(body) == 1 and body[0].controls:
        # A Composite such as mcx is clearer when it is drawn as its one controlled gate.
        (instruction,) = expanded([instruction])
    rows = instruction.wires or range(circuit.n_wires)
    element = dict(zip(rows, _wire_marks(circuit, instruction), strict=True))
    if not instruction.wires:  # a readout error, for the wires that have none of their own
        taken = {
            w for each in circuit._instructions if each.name == instruction.name for w in each.wires
        }
        element = {wire: mark for wire, mark in element.items() if wire not in taken}
    if label:
        text, kind = element[rows[-1]]
        element[rows[-1]] = Mark(f"{text} {label!r}", "gate" if kind == "symbol" else kind)
    element.update({wire: Mark("○●"[bit], "symbol") for wire, bit in instruction.controls})
    notes = [
        (name, ("" if index is None else f"[{index}]") + f"{'=' if equal else '≠'}{value}")
        for name, index, value, equal in instruction.condition
    ]
    if is_measure := isinstance(instruction, Instruction) and instruction.name == "measure":
        assert isinstance(instruction, Instruction)
        notes.append((instruction.register, f"[{instruction.bit}]"))
    if notes and len(circuit._registers) > _MOST_REGISTER_ROWS:
        label, kind = element[last := rows[-1]]
        named = [name + note for name, note in notes]
        label += f"→{named.pop()}" if is_measure else ""
        element[last] = Mark(f"{label} if {','.join(named)}" if named else label, kind)
    elif notes:
        for row, register in enumerate(circuit._registers, circuit.n_wires):
            if own := [note for name, note in notes if name == register]:
                element[row] = Mark(",".join(own), "classical")
    return element


def arrange(circuit: Circuit) -> tuple[list[str], list[list[Element]]]:
    """Return the rows' names, and the elements of each column."""
    if not isinstance(circuit, Circuit):
        raise TypeError(f"expected a Circuit; got {type(circuit).__name__}")
    if circuit.n_wires > MOST_WIRES:
        raise ValueError(
            f"a diagram may have {MOST_WIRES:,} wires; got {circuit.n_wires:,}. "
            "circuit.instructions lists the gates of any circuit"
        )
    names = [*map(str, range(circuit.n_wires))]
    if len(circuit._registers) <= _MOST_REGISTER_ROWS:
        names += circuit._registers
    ordered = sorted(circuit._recorded, key=lambda each: each.name == "readout_error")
    elements = (_element(circuit, instruction) for instruction in ordered)
    columns: list[list[Element]] = []
    free = [0] * len(names)
    for element in filter(None, elements):
        first, end = min(element), max(element) + 1
        column = max(free[first:end])
        if (column + 1) * len(names) > MOST_CELLS:
            raise ValueError(
                f"a diagram's rows times its columns may be {MOST_CELLS:,}, and this one's are "
                "more. circuit.instructions lists the gates of any circuit"
            )
        free[first:end] = [column + 1] * (end - first)
        columns += [[] for _ in range(column + 1 - len(columns))]
        columns[column].append(element)
    return names, columns


def label_width(column: Sequence[Element]) -> int:
    return max(len(mark.label) for element in column for mark in element.values())


def wrap(widths: Sequence[float], room: float) -> list[list[int]]:
    """Split the columns into lines of width `room`, and return each line's column indices.

    A column that is wider than `room` gets a line of its own.
    """
    lines: list[list[int]] = [[]]
    used = 0.0
    for index, width in enumerate(widths):
        if lines[-1] and used + width > room:
            lines.append([])
            used = 0
        lines[-1].append(index)
        used += width
    return lines
