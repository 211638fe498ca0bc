"""Cuts a program into the light cones of its readouts' terms.

A word's cone is the union of its letters' cones, and where those share no wire, its expectation is
a product. So are the distribution and the reduced state of such wires. With shots, terms must see
the same outcomes, so only independent parts are cut apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from qtorch.compiler.compile import REWRITTEN, compile_for
from qtorch.compiler.cones import FEWEST_WIRES, Cone, read_letters, walker_of
from qtorch.compiler.relabel import moved_readout
from qtorch.compiler.shapes import Batch, Group, Member, Shapes
from qtorch.devices import program as ir

WIDEST_CONE = 30
"""A wider one is not followed further. It becomes the whole independent part that it lies in."""

LARGEST_OUTPUT = 1 << 26
"""How many numbers of a row are put together from parts, at most."""

MOST_STATES = 1
"""The cones' states together must be smaller than this many of the whole program's."""

_LONG_SUM = 16
"""A cone's terms of one sum are added up by the simulator if there are more than this many."""

_CUT = frozenset({ir.Expectations, ir.Probabilities, ir.Density, ir.Samples, ir.Counts})


class Place(NamedTuple):
    """Where a factor lies among the groups' outputs."""

    group: int
    readout: int
    run: int
    entry: int
    """Of an expectation, in its readout."""
    wires: tuple[int, ...]
    """Of any other factor, in the whole program."""


class Term(NamedTuple):
    """weight * the product of the factors is added to `output`. Only Expectations have several."""

    output: int
    weight: float
    factors: tuple[Place, ...]


class Cut(NamedTuple):
    program: ir.Program
    """The whole one, as it was compiled before it was cut."""
    groups: tuple[Group, ...]
    terms: tuple[tuple[Term, ...], ...]
    """For each readout of the whole program."""


_Piece = tuple[Cone, ir.Readout]
_Product = tuple[int, float, list[_Piece]]


class _NoGain(Exception):
    """The cones are no smaller than the program."""


def _connect(links: Iterable[Iterable[int]]) -> dict[int, int]:
    """Return for each wire one that stands for all that a chain of links joins it to."""
    members: dict[int, list[int]] = {}
    for wires in links:
        sets = {id(own): own for own in (members.setdefault(wire, [wire]) for wire in wires)}
        largest, *others = sorted(sets.values(), key=len, reverse=True) or [[]]
        for other in others:
            largest += other
            members.update(dict.fromkeys(other, largest))
    return {wire: own[0] for wire, own in members.items()}


def _independent_parts(program: ir.Program, links: Iterable[Iterable[int]]) -> dict[int, Cone]:
    """Return each wire's part. Operations join wires, and so do `links`."""
    alone = [(wire,) for wire in range(program.n_wires + program.n_bits)]
    roots = _connect([*alone, *[each.wires for each in program.operations], *links])
    contents: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for wire, root in roots.items():
        contents[root][0].append(wire)
    for place, operation in enumerate(program.operations):
        contents[roots[operation.wires[0]]][1].append(place)
    parts = {root: Cone(*map(frozenset, lists)) for root, lists in contents.items()}
    return {wire: parts[root] for wire, root in roots.items()}


def _union(cones: Collection[Cone]) -> Cone:
    first, *others = cones
    if not others:
        return first
    wires, operations = zip(*others, strict=True)
    return Cone(first.wires.union(*wires), first.operations.union(*operations))


def _words(readout: ir.Readout) -> list[ir.Word]:
    if isinstance(readout, ir.Expectations):
        return [word for terms in readout.sums for _, word in terms]
    return [tuple(read_letters(readout))]


class _Cutter:
    def __init__(self, program: ir.Program) -> None:
        self._program, self._walker = program, walker_of(program)
        self._base = self._walker.walk((), self._walker.scaling)
        # A product of estimates has another variance than the estimate of a product.
        estimated = (r for r in program.readouts if not isinstance(r, ir.Samples | ir.Counts))
        links = [dict(word) for each in estimated for word in _words(each) if program.shots]
        self._parts = _independent_parts(program, [self._base.wires, *links])
        self._seeds: dict[tuple[int, str], Cone] = {}
        self.cones: dict[Cone, tuple[int, ...]] = {}
        """Each with the wires of the first piece that is read from it."""
        self._widest = 0 if program.shots else WIDEST_CONE
        self._bits, self._size = 1 if program.is_pure else 2, 0
        """The size of all cones' states, at so many bits for a wire."""

    def _seed(self, pair: tuple[int, str]) -> Cone:
        if pair not in self._seeds:
            self._seeds[pair] = self._walker.walk([pair], (), self._widest)
        return self._seeds[pair]

    def _gather(self, word: ir.Word, seeds: Sequence[Cone]) -> dict[Cone, ir.Word]:
        """Return the word in pieces whose cones share no wire, given each letter's cone."""
        # The base's norm scales every piece, and must count only once. Sampled pieces may be
        # correlated, and the product of their estimates would then be biased.
        if self._base.wires or (self._program.is_random and not self._program.shots and seeds):
            return {_union({self._base, *seeds}): word}
        roots = _connect([cone.wires for cone in set(seeds)])
        pieces: dict[int, dict[tuple[int, str], Cone]] = defaultdict(dict)
        for pair, cone in zip(word, seeds, strict=True):
            pieces[roots[pair[0]]][pair] = cone
        return {_union({*piece.values()}): (*piece,) for piece in pieces.values()}

    def _clusters(self, word: ir.Word) -> Iterable[tuple[Cone, ir.Word]]:
        pieces = self._gather(word, [*map(self._seed, word)])
        if any(len(cone.wires) > self._widest for cone in pieces):
            pieces = self._gather(word, [self._parts[wire] for wire, _ in word])
        for cone in [each for each in pieces if each not in self.cones]:
            self.cones[cone] = (*dict(pieces[cone]),)
            self._size += 1 << self._bits * len(cone.wires)
        if self._size >> self._bits * (self._program.n_wires + self._program.n_bits) >= MOST_STATES:
            raise _NoGain
        return pieces.items()

    def products(self, readout: ir.Readout) -> list[_Product]:
        if isinstance(readout, ir.Expectations):
            return [
                (output, weight, [(cone, _sum_of([(1.0, w)])) for cone, w in self._clusters(word)])
                for output, terms in enumerate(readout.sums)
                for weight, word in terms
            ]
        if isinstance(readout, ir.Counts):
            readout = ir.Samples(readout.wires, self._program.shots or 1)
        elif isinstance(readout, ir.Density):
            readout = ir.Density(readout.wires)
        assert isinstance(readout, ir.Probabilities | ir.Density | ir.Samples)
        if readout.size > LARGEST_OUTPUT:
            raise _NoGain
        clusters = self._clusters(tuple(read_letters(readout)))
        return [(0, 1.0, [(cone, replace(readout, wires=(*dict(w),))) for cone, w in clusters])]


def _sum_of(terms: Iterable[tuple[float, ir.Word]]) -> ir.Expectations:
    return ir.Expectations((tuple(terms),))


def _find_hosts(cones: Iterable[Cone]) -> dict[Cone, Cone]:
    """Return for each cone one that holds it, and that no other holds."""
    hosts, by_wire = {}, defaultdict[int, list[Cone]](list)
    for cone in sorted(cones, key=lambda each: -len(each.operations) - len(each.wires)):
        hosts[cone] = next((each for each in by_wire[min(cone.wires)] if each.holds(cone)), cone)
        for wire in cone.wires if hosts[cone] is cone else ():
            by_wire[wire].append(cone)
    return hosts


def _hosted(products: list[_Product], hosts: dict[Cone, Cone]) -> list[_Product]:
    """Return the products with their pieces in the hosts, and with long sums as one piece."""
    result: list[_Product] = []
    sums: dict[tuple[int, Cone], list[tuple[float, ir.Word]]] = defaultdict(list)
    for output, weight, pieces in products:
        if len(pieces) == 1 and isinstance(readout := pieces[0][1], ir.Expectations):
            sums[output, hosts[pieces[0][0]]].append((weight, readout.sums[0][0][1]))
        else:
            result.append((output, weight, [(hosts[cone], each) for cone, each in pieces]))
    for (output, host), terms in sums.items():
        if len(terms) > _LONG_SUM:
            result.append((output, 1.0, [(host, _sum_of(terms))]))
        else:
            result += [(output, weight, [(host, _sum_of([(1.0, w)]))]) for weight, w in terms]
    return result


def _cut(program: ir.Program) -> Cut:
    cutter = _Cutter(program)
    products = [cutter.products(readout) for readout in program.readouts]
    hosts, shapes = _find_hosts(cutter.cones), Shapes(program, walker_of(program))
    by_shape: dict[Hashable, dict[Cone, Member]] = defaultdict(dict)
    for cone, read in cutter.cones.items():
        if hosts[cone] is cone:
            shape, member = shapes.classify(cone, read)
            by_shape[shape][cone] = member
    if not by_shape:
        raise _NoGain
    batches = [Batch(program, [*members.values()]) for members in by_shape.values()]
    homes = {
        c: (g, i) for g, members in enumerate(by_shape.values()) for i, c in enumerate(members)
    }
    sums: list[dict[ir.Readout, int]] = [{} for _ in batches]
    others: list[dict[ir.Readout, int]] = [{} for _ in batches]

    def place(cone: Cone, readout: ir.Readout) -> Place:
        """Each group's expectations are its last readout."""
        group, member = homes[cone]
        local = moved_readout(readout, batches[group].numbers[member])
        run = batches[group].runs[member]
        if isinstance(readout, ir.Expectations):
            return Place(group, -1, run, sums[group].setdefault(local, len(sums[group])), ())
        index = others[group].setdefault(local, len(others[group]))
        return Place(group, index, run, 0, ir.read_wires(readout))

    terms = [
        tuple(
            Term(o, w, tuple([place(*p) for p in pieces])) for o, w, pieces in _hosted(each, hosts)
        )
        for each in products
    ]
    groups = []
    for batch, own, readouts in zip(batches, sums, others, strict=True):
        listed = tuple(each.sums[0] for each in own if isinstance(each, ir.Expectations))
        groups.append(batch.group([*readouts, ir.Expectations(listed)] if own else [*readouts]))
    return Cut(program, tuple(groups), tuple(terms))


def cut(program: ir.Program) -> Cut | None:
    """Return the program as batches of cones, unless those are no smaller. It is cached."""

    def attempt() -> Cut | None:
        try:
            return _cut(compile_for(program, REWRITTEN))
        except _NoGain:
            return None

    if program.n_wires < FEWEST_WIRES or not program.readout_kinds <= _CUT:
        return None
    return program.derive(cut, attempt)
