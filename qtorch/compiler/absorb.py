"""Moves the CNOTs and NOTs at a program's end into its observables, where they cost nothing."""

from __future__ import annotations

from dataclasses import replace

from qtorch.devices.program import Expectations, Flip, Operation, Program, Word


def absorb_final_flips(program: Program) -> Program:
    """Use <psi|F P F|psi>, in which F P F is again a Pauli word, up to its sign."""
    readouts = [readout for readout in program.readouts if isinstance(readout, Expectations)]
    if len(readouts) < len(program.readouts):
        return program
    kept: list[Operation] = []
    flips: list[Flip] = []
    used: set[int] = set()
    for operation in reversed(program.operations):
        if isinstance(operation, Flip) and used.isdisjoint(operation.wires):
            flips.append(operation)
        else:
            kept.append(operation)
            used.update(operation.wires)
    if not flips:
        return program

    # All words at once: bit j of xs[wire] says that word j has X or Y there, and of zs, Z or Y.
    words = [word for readout in readouts for terms in readout.sums for _, word in terms]
    xs, zs, negated = [0] * program.n_wires, [0] * program.n_wires, 0
    for index, word in enumerate(words):
        for wire, letter in word:
            xs[wire] |= (letter != "Z") << index
            zs[wire] |= (letter != "X") << index
    for target, control in flips:
        if control is None:
            negated ^= zs[target]
        else:
            negated ^= xs[control] & zs[target] & ~(xs[target] ^ zs[control])
            xs[target] ^= xs[control]
            zs[control] ^= zs[target]

    def bits(mask: int) -> str:
        return f"{mask:0{len(words)}b}"[::-1]

    letters = {"10": "X", "11": "Y", "01": "Z"}
    columns = [(wire, bits(xs[wire]), bits(zs[wire])) for wire in range(program.n_wires)]
    signs = enumerate(bits(negated))

    def conjugated(weight: float) -> tuple[float, Word]:
        j, sign = next(signs)
        word = tuple((w, letters[x[j] + z[j]]) for w, x, z in columns if x[j] + z[j] in letters)
        return -weight if sign == "1" else weight, word

    changed = [
        Expectations(tuple(tuple(conjugated(weight) for weight, _ in terms) for terms in r.sums))
        for r in readouts
    ]
    return replace(program, operations=tuple(reversed(kept)), readouts=tuple(changed))
