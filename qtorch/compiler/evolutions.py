"""Splits the exponential of a Pauli sum into a product of commuting factors, exactly.

Let the sum have the Pauli strings P_j with real angles a_j. Join two strings by an edge if they
anticommute. The connected components C of that graph commute with each other, so

    exp(-i sum_j a_j P_j / 2) = prod_C exp(-i sum_{j in C} a_j P_j / 2),

without a Trotter error. A component of one string is a Pauli rotation, which has a parameter-shift
rule. A larger component stays an evolution, on only its own wires, and takes in those whose wires
lie within its own: the two halves of a chain of hops conserve particles only together. Evolutions
come first, so that a batch of times finds a shared state.

This pass works on a circuit's Instructions, before `translate.py` turns them into a simulator's
operations. Their `words` are Pauli strings, each as (index in `wires`, "X", "Y" or "Z") pairs. The
code that exports circuits to other formats uses the pass too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from qtorch.circuit.spec import Affine, Instruction, scaled
from qtorch.compiler.orbital_gates import orbital_gates
from qtorch.devices import ir
from qtorch.devices.algebra.graphs import connected_components
from qtorch.devices.algebra.paulis import PauliString, all_pauli_strings

WIDEST_UNSPLIT = 8
"""Up to this many wires, an open evolution stays whole, so that its slices run as one call."""


def _anticommutation_components(words: Sequence[PauliString]) -> Iterator[list[int]]:
    """Yield the connected components of the strings' anticommutation graph, as sorted indices.

    Sets of strings are bit masks. SciPy's search would need the adjacency matrix, which is
    quadratic and slower at every size.
    """
    # Bit j of clashes[wire, letter] says that string j has another letter on that wire.
    clashes: dict[tuple[int, str], int] = defaultdict(int)
    for index, word in enumerate(words):
        for wire, letter in word:
            for other in "XYZ".replace(letter, ""):
                clashes[wire, other] |= 1 << index
    left = (1 << len(words)) - 1
    while left:
        waiting, members = left & -left, []
        left ^= waiting
        while waiting:
            members.append(index := waiting.bit_length() - 1)
            found = 0
            # Two strings anticommute if they clash on an odd number of wires, hence the XOR.
            for pair in words[index] if left else ():
                found ^= clashes[pair]
            waiting, left = waiting ^ 1 << index | found & left, left & ~found
        yield sorted(members)


def _places(members: Sequence[int], words: Sequence[PauliString]) -> set[int]:
    return {place for index in members for place, _ in words[index]}


def _factors(words: Sequence[PauliString]) -> list[list[int]]:
    """Return the indices of the strings in each evolution, widest first, and in each rotation."""
    components = [*_anticommutation_components(words)]
    larger = [(_places(each, words), each) for each in components if len(each) > 1]
    evolutions: list[list[int]] = []
    owners: dict[int, list[tuple[set[int], list[int]]]] = defaultdict(list)
    for places, members in sorted(larger, key=lambda pair: -len(pair[0])):
        if wider := [own for spanned, own in owners[min(places)] if places <= spanned]:
            wider[0] += members
        else:
            evolutions.append(members)
            for place in places:
                owners[place].append((places, members))
    return evolutions + [each for each in components if len(each) == 1]


def _excitation(instruction: Instruction) -> list[Instruction]:
    """Return a fermionic excitation as a controlled Pauli rotation between two CNOT ladders.

    After CNOTs from the first wire, the two basis states that the excitation mixes differ in that
    wire alone. The Zs of the rotation are the Jordan-Wigner string.
    """
    count = len(instruction.word.rstrip("Z"))
    (pivot, *others), signing = instruction.wires[:count], instruction.wires[count:]
    ladder = [Instruction("cx", (), (pivot, wire)) for wire in others]
    bits = (int(letter == "+") for letter in instruction.word[1:count])
    controls = (*instruction.controls, *zip(others, bits, strict=True))
    angle = scaled(instruction.angles[0], 1 if instruction.bit != instruction.inverse else -1)
    rotation = Instruction("pauli_rot", (angle,), (pivot, *signing), controls)
    parts = *ladder, rotation._replace(word="Y" + "Z" * len(signing)), *ladder
    return [part._replace(condition=instruction.condition) for part in parts]


def split(instruction: Instruction) -> Iterator[Instruction]:
    """Yield the commuting factors of an `evolve` or a `special_unitary`.

    A Pauli string that commutes with all others gives a `pauli_rot`, and each larger component an
    `evolve`. Their angles are those of exp(-i sum(angle P) / 2). For export to other formats, a
    `fermionic_excitation` becomes a controlled `pauli_rot` between CNOTs, and so do those of a
    constant `orbital_rotation`. Any other gate is yielded as it is.
    """
    if instruction.name == "orbital_rotation" and instruction.constant:
        yield from (part for gate in orbital_gates(instruction) for part in split(gate))
        return
    if instruction.name == "fermionic_excitation":
        yield from _excitation(instruction)
        return
    if instruction.name not in ("evolve", "special_unitary"):
        yield instruction
        return
    angles, words, wires = instruction.angles, instruction.words, instruction.wires
    factor = -2.0 if instruction.inverse else 2.0
    if instruction.name == "special_unitary":
        words, factor = all_pauli_strings(len(wires))[1:], -factor
        if (key := instruction.tensor) is not None:
            angles = tuple((0.0, ((key, entry, 1.0),)) for entry in range(len(words)))
    for members in _factors(words):
        places = sorted(_places(members, words)) or [0]
        part = Instruction(
            "evolve",
            tuple(scaled(angles[index], factor) for index in members),
            tuple(wires[place] for place in places),
            instruction.controls,
            condition=instruction.condition,
        )
        if len(members) == 1:
            letters = "".join(letter for _, letter in words[members[0]])
            yield part._replace(name="pauli_rot", word=letters or "I")
        else:
            new = {place: index for index, place in enumerate(places)}
            moved = (tuple((new[place], p) for place, p in words[index]) for index in members)
            yield part._replace(words=tuple(moved))


def _coefficients(angle: Affine) -> dict[object, float]:
    """Return the total weight of each (key, entry), and the offset under None."""
    totals: dict[object, float] = {None: angle[0]}
    for key, entry, weight in angle[1]:
        totals[key, entry] = totals.get((key, entry), 0.0) + weight
    return totals


def _ratio(angle: Affine, time: Affine) -> float | None:
    """Return the number w for which angle = w * time, or None."""
    own, unit = _coefficients(angle), _coefficients(time)
    key = max(unit, key=lambda each: abs(unit[each]))
    weight = own.get(key, 0.0) / (unit[key] or 1.0)
    pairs = ((own.get(each, 0.0), weight * unit.get(each, 0.0)) for each in own | unit)
    return weight if all(math.isclose(a, b, rel_tol=1e-15) for a, b in pairs) else None


def with_scaling(instruction: Instruction) -> Instruction:
    """Append a time t and weights w[j] to an `evolve`'s angles, if those have the form t w[j].

    `Circuit.evolve` multiplies its time by each coefficient, and this finds the factors again.
    """
    products: dict[Affine, tuple[Affine, Affine]] = {}
    for offset, terms in instruction.angles:
        key = terms[0][0] if len(terms) == 1 and not offset else None
        if isinstance(key, tuple) and key[0] == "mul":
            products[offset, terms] = key[1], scaled(key[2], terms[0][2])
    varying = [angle for angle in instruction.angles if any(term[2] for term in angle[1])]
    for time in varying[:1] + [first for first, _ in products.values()][:1]:
        weights = []
        for angle in instruction.angles:
            if angle in products and products[angle][0] == time:
                weights.append(products[angle][1])
            elif (ratio := _ratio(angle, time)) is not None:
                weights.append((ratio, ()))
        if len(weights) == len(instruction.angles):
            return instruction._replace(angles=(*instruction.angles, time, *weights))
    return instruction


def split_lindblad(operation: ir.Lindblad) -> list[ir.Operation]:
    """Return a wide open evolution as one for each set of wires that its terms and jumps connect.

    Light cones can then leave out the others.
    """
    if len(operation.targets) <= WIDEST_UNSPLIT:
        return [operation]
    _, words, angles, jumps = operation
    terms = [*[(word,) for word in words], *jumps]
    links = [sorted({wire for word in each for wire, _ in word}) for each in terms]
    labels, firsts = connected_components(links), [*operation.strength_places, len(angles)]
    members: dict[int, list[int]] = defaultdict(list)
    for index, wires in enumerate(links):
        if wires:  # a multiple of the identity has no effect
            members[labels[wires[0]]].append(index)
    parts: list[ir.Operation] = []
    for indices in members.values():
        targets = tuple(sorted({wire for index in indices for wire in links[index]}))
        closed = [(words[i], angles[i]) for i in indices if i < len(words)] or [((), ir.Angle(0.0))]
        own_words, own_angles = zip(*closed, strict=True)
        if own_jumps := [i - len(words) for i in indices if i >= len(words)]:
            own_angles += tuple([a for i in own_jumps for a in angles[firsts[i] : firsts[i + 1]]])
            parts.append(
                ir.Lindblad(targets, own_words, own_angles, (*[jumps[i] for i in own_jumps],))
            )
        else:
            parts.append(ir.Evolution(targets, own_words, own_angles))
    return parts
