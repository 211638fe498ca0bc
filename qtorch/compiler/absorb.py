"""Moves the gates at a program's end into its observables, where they cost nothing."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

import numpy as np

from qtorch.devices.algebra.paulis import words_of
from qtorch.devices.ir import Block, Expectations, Flip, Operation, Program
from qtorch.devices.ladders import find_conjugations

MOST_LETTERS = 1 << 22
"""Each word can come to span all wires, which for a wide circuit's sum would be quadratic."""

LETTERS_PER_ITEM = 16
"""On over 64 wires, the words may grow to this many letters for each operation and each letter
that they had. Where a layer of entangling gates remains, the smaller bonds are worth any growth."""


def _closing_ladders(program: Program) -> set[int]:
    """Return the places of the CNOTs that end a gate. A swap has only CNOTs, and may go whole."""
    found = find_conjugations(operations := program.operations)
    return {i for each in found for i in each.closing if type(operations[each.core[0]]) is not Flip}


def absorb_final_flips(program: Program, splits_gates: bool) -> Program:
    """Use <psi|F P F|psi>, in which F P F is again a Pauli word, up to its sign.

    Unless it `splits_gates`, the CNOTs that end a larger gate stay with the rest of that gate.
    """
    readouts = [readout for readout in program.readouts if isinstance(readout, Expectations)]
    if len(readouts) < len(program.readouts):
        return program
    kept: list[Operation] = []
    flips: list[Flip] = []
    used: set[int] = set()
    fixed = set() if splits_gates else _closing_ladders(program)
    for place, operation in reversed([*enumerate(program.operations)]):
        if isinstance(operation, Flip) and used.isdisjoint(operation.wires) and place not in fixed:
            flips.append(operation)
        else:
            kept.append(operation)
            used.update(operation.wires)
    terms = [term for readout in readouts for each in readout.sums for term in each]
    if not flips or (program.n_wires > 64 and program.n_wires * len(terms) > MOST_LETTERS):
        return program

    # All words at once: xs[wire, j] says that word j has X or Y there, and zs, Z or Y.
    wires = [wire for _, word in terms for wire, _ in word]
    owners = np.repeat(np.arange(len(terms)), [len(word) for _, word in terms])
    letters = np.frombuffer("".join([p for _, word in terms for _, p in word]).encode(), "S1")
    xs, zs = np.zeros((2, program.n_wires, len(terms)), bool)
    xs[wires, owners], zs[wires, owners] = letters != b"Z", letters != b"X"
    negated = np.zeros(len(terms), bool)
    for target, control in flips:
        if control is None:
            negated ^= zs[target]
        else:
            negated ^= xs[control] & zs[target] & ~(xs[target] ^ zs[control])
            xs[target] ^= xs[control]
            zs[control] ^= zs[target]
    is_shallow = 3 * sum(len(each.wires) > 1 for each in kept) < program.n_wires
    allowed = LETTERS_PER_ITEM * (len(wires) + len(program.operations))
    if program.n_wires > 64 and is_shallow and np.count_nonzero(xs | zs) > allowed:
        return program

    weights = np.where(negated, -1.0, 1.0) * [weight for weight, _ in terms]
    conjugated = zip(weights.tolist(), words_of(xs.T, zs.T), strict=True)
    changed = [
        Expectations(tuple([tuple(islice(conjugated, len(each))) for each in readout.sums]))
        for readout in readouts
    ]
    return replace(program, operations=tuple(reversed(kept)), readouts=tuple(changed))


def absorb_final_turns(program: Program) -> Program:
    """Drop a wire's last turn if no word has another letter there, which shortens its Block."""
    readouts = [readout for readout in program.readouts if isinstance(readout, Expectations)]
    if len(readouts) < len(program.readouts):
        return program
    operations = list(program.operations)
    last = {wire: place for place, each in enumerate(operations) for wire in each.wires}
    blocks = {
        wire: block
        for wire, place in last.items()
        if isinstance(block := operations[place], Block) and block.turns[1:] and not block.controls
    }
    if not blocks:
        return program
    words = (word for readout in readouts for terms in readout.sums for _, word in terms)
    read = set[tuple[int, str]]().union(*words)
    for wire, block in blocks.items():
        if not any((wire, letter) in read for letter in "XYZ" if letter != block.turns[-1].axis):
            operations[last[wire]] = block._replace(turns=block.turns[:-1])
    return replace(program, operations=tuple(operations))
