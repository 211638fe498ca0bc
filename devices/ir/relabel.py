"""Relabels the wires, angles and inputs of operations, and the wires of readouts.

An input is one of a program's numbered arrays, which hold angles, matrices or amplitudes. A readout
is one of its outputs, such as expectation values.

Light cones and shared stretches of gates use this to renumber their wires from 0, and parameter
shift to give each angle an input entry of its own. `wires` maps old numbers to new ones.
An operation's fields are recognised by their names, so a new field that holds wires, angles or an
input needs a case in `relabel_operation`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from qtorch.devices import ir


def _same(value: Any) -> Any:
    return value


def relabel_string(word: ir.PauliString, wires: Mapping[int, int]) -> ir.PauliString:
    return tuple(sorted([(wires[wire], letter) for wire, letter in word]))


def relabel_operation(
    operation: ir.Operation,
    wires: Mapping[int, int],
    angle: Callable[[ir.Angle], ir.Angle] = _same,
    source: Callable[[int], int] = _same,
) -> ir.Operation:
    """Return the operation on new wires, and with new angles and inputs.

    Args:
        wires: The new number of each wire and classical bit.
        angle: Gives each angle's replacement. It is called in the order of `ir.angles_of`.
        source: Gives the new index of an input that holds matrices or amplitudes.
    """

    def controls(pairs: ir.Controls) -> ir.Controls:
        return tuple([(wires[wire], bit) for wire, bit in pairs])

    def field(name: str, value: Any) -> Any:
        if name in ("target", "control", "wire"):
            return None if value is None else wires[value]
        if name in ("targets", "signing"):
            return tuple([wires[wire] for wire in value])
        if name == "strings":
            return tuple([field("signing", string) for string in value])
        if name == "wires":
            return tuple(sorted([wires[wire] for wire in value]))
        if name in ("angle", "strength"):
            return angle(value)
        if name in ("angles", "scaling"):
            return tuple(map(angle, value))
        if name == "rotations":
            return tuple([ir.AxisRotation(axis, angle(own)) for axis, own in value])
        if name == "controls":
            return controls(value)
        if name == "cases":
            return tuple(map(controls, value))
        if name == "word":
            return relabel_string(value, wires)
        if name == "words":
            return tuple([relabel_string(word, wires) for word in value])
        if name == "jumps":
            return tuple([field("words", words) for words in value])
        if name in ("factors", "operations"):
            return tuple([relabel_operation(inner, wires, angle, source) for inner in value])
        return source(value) if name in ("source", "blocks") else value

    if isinstance(operation, ir.MeasureOrReset):
        return ir.MeasureOrReset(*map(field, ("wire", "wire", "angles"), operation))
    if isinstance(operation, ir.Postselection) and operation.written is None:
        operation = operation._replace(written=operation.wire)
    return type(operation)(*map(field, operation._fields, operation))


def relabel_readout(readout: ir.Readout, wires: Mapping[int, int]) -> ir.Readout:
    """Return a readout on new `wires`. It must not be a readout of the whole state."""
    if isinstance(readout, ir.Expectations):
        sums = ([(w, relabel_string(word, wires)) for w, word in terms] for terms in readout.sums)
        return ir.Expectations(tuple(map(tuple, sums)))
    if isinstance(readout, ir.Moments):
        terms = (tuple([term.on(wires.__getitem__) for term in o]) for o in readout.observables)
        return replace(readout, observables=tuple(terms))
    assert isinstance(readout, ir.Probabilities | ir.ReducedDensityMatrix | ir.Samples | ir.Counts)
    return replace(readout, wires=tuple([wires[wire] for wire in readout.wires]))
