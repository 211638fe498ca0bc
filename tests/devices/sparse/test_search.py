"""The search for a support is bounded in time and memory, and says when it takes long."""

import logging
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from twin import RandomCircuit, close, random

import qtorch as qt
from qtorch.compiler.compile import compile_for, lower
from qtorch.devices import memory, progress, registry
from qtorch.devices.simulator import ADJOINT, Task
from qtorch.devices.sparse import search, simulator

SPARSE = simulator.SIMULATOR
UNLIMITED = search.SearchCost(math.inf, math.inf, math.inf)
T = qt.Parameter("t")


def givens_network(n_wires, particles, depth, phase_after=None):
    w, circuit = qt.Parameter("w", (depth, n_wires - 1)), qt.Circuit(n_wires)
    for index in range(particles):
        circuit.x(index * n_wires // particles)
    for layer in range(depth):
        for wire in range(layer % 2, n_wires - 1, 2):
            circuit.single_excitation(w[layer, wire], wire, wire + 1)
        if layer == phase_after:
            circuit.cp(0.3, 3, 4)
    return circuit


def parity_of(circuit, simulator="auto"):
    wires = range(circuit.n_wires)
    return qt.QNode(circuit, qt.expval(qt.pauli_sum([(1.0, "X" * len(wires), wires)])), simulator)


def compiled(f):
    program = f._evaluator.program
    return compile_for(program, SPARSE.capabilities.accepted(ADJOINT, program))


def skip_reason(f, *seconds_to_beat):
    job = Task(lower(f._evaluator.program), 1, 1, torch.float64, torch.device("cpu"))
    return SPARSE.skip_reason(job, partial(compiled, f), *seconds_to_beat)


@pytest.fixture
def searches(monkeypatch):
    """The searches that are begun. They look ahead early and not far, to keep the tests short."""
    monkeypatch.setattr(search, "LOOK_AHEAD_SECONDS", 0.02)
    monkeypatch.setattr(search, "GATE_SECONDS", 0)
    monkeypatch.setattr(search, "_MOST_KNOWN", 1 << 19)
    begun, run = [], search._SupportSearch.run
    monkeypatch.setattr(search._SupportSearch, "run", lambda self: begun.append(self) or run(self))
    return begun


@pytest.fixture
def without_fermion(monkeypatch):
    """The circuits here conserve particles, so that simulator would take them."""
    monkeypatch.delitem(registry.SIMULATORS, "fermion")


@pytest.mark.usefixtures("without_fermion")
def test_auto_soon_leaves_a_givens_network_with_a_phase_to_simd(monkeypatch, searches):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2 << 30)
    monkeypatch.setattr(search, "_MOST_KNOWN", 1 << 23)
    f = parity_of(givens_network(24, 10, 24, phase_after=20))
    assert f.explain(w=random(24, 23)).simulator == "simd"
    (only,) = searches
    assert only.table_bytes < 64 << 20  # the tables would take a GiB at the phase gate


def test_the_budget_follows_the_time_to_beat(monkeypatch, searches):
    monkeypatch.setattr(simulator, "SEARCH_SECONDS", 0)
    f = parity_of(givens_network(18, 4, 18))
    assert "too much time or memory" in skip_reason(f, 1e-3)
    assert "too much time or memory" in skip_reason(f, 1.1e-3)
    assert len(searches) == 1 and searches[0].seconds < 3e-3
    assert skip_reason(f) is None


def ladder(n_wires):
    circuit = qt.Circuit(n_wires).ry(T, 0)
    for wire in range(1, n_wires):
        circuit.cry(T, 0, wire)
    return parity_of(circuit, "sparse"), {"t": 0.1}


def molecule(n):
    rng, occupied = np.random.default_rng(0), [*range(n // 2), *range(n, n + n // 2)]
    factors = rng.normal(size=(3, n, n))
    factors = factors + factors.transpose(0, 2, 1)
    two = np.einsum("kpq,krs->pqrs", factors, factors)
    w = qt.Parameter("w", len(qt.templates.excitations(2 * n, occupied)))
    circuit = qt.templates.uccsd(qt.Circuit(2 * n), w, occupied)
    f = qt.QNode(circuit, qt.expval(qt.molecular_hamiltonian(0.0, factors[0], two)), "sparse")
    return f, {"w": random(*w.shape)}


TOO_LARGE = {
    "wide": (
        1 << 30,
        lambda: (parity_of(givens_network(200, 5, 24), "sparse"), {"w": random(24, 199)}),
    ),
    "amplitudes": (1 << 34, lambda: ladder(40)),
    "gates": (
        1 << 30,
        lambda: (parity_of(givens_network(40, 20, 60), "sparse"), {"w": random(60, 39)}),
    ),
    "observable": (60 << 20, lambda: molecule(10)),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_named_support_is_refused_long_before_it_fills_the_memory(monkeypatch, searches, case):
    free, make = TOO_LARGE[case]
    monkeypatch.setattr(memory, "free_bytes", lambda device: free)
    f, values = make()
    with pytest.raises(memory.InsufficientMemoryError, match="reachable amplitudes .* is free"):
        f(**values)
    (only,) = searches
    assert only._cost(len(only.labels)).bytes < free / 2


def test_a_prepared_state_that_does_not_fit_is_refused():
    circuit = qt.Circuit(40).prepare([0.6, 0.8], wires=[0])
    for wire in range(39):
        circuit.cx(wire, wire + 1).cry(T, wire + 1, wire)
    with pytest.raises(memory.InsufficientMemoryError, match="reachable amplitudes of 40"):
        parity_of(circuit, "sparse")(t=0.1)


@pytest.mark.usefixtures("without_fermion")
def test_memory_that_others_take_during_a_search_gives_a_refusal(monkeypatch):
    def fail(*_):
        raise MemoryError

    circuit, w = givens_network(12, 2, 5), random(5, 11)
    assert parity_of(circuit).explain(w=w).simulator == "sparse"
    monkeypatch.setattr(search._SupportSearch, "_add", fail)
    circuit = givens_network(12, 2, 5).x(1)  # another structure, which has no plan yet
    assert parity_of(circuit).explain(w=w).simulator != "sparse"
    with pytest.raises(memory.InsufficientMemoryError, match="reachable amplitudes of 12"):
        parity_of(circuit, "sparse")(w=w)


@given(
    seed=st.integers(0, 2**31), first=st.integers(0, 12), most_known=st.sampled_from([0, 8, 999])
)
def test_a_look_ahead_is_a_lower_bound(seed, first, most_known):
    """On so few wires, the sample is the whole support."""
    program = compiled(qt.QNode(RandomCircuit(7, 14, seed).circuit(), qt.state(), "sparse"))
    program = simulator.products.with_inputs(Task(program, 1, 1, torch.float64, "cpu")).program
    walk = search._SupportSearch(program, UNLIMITED)
    for operation in program.operations[:first]:
        walk.apply(operation)
    bound, before = search._LookAhead(walk, program.n_wires, most_known), walk.table_bytes
    for operation in program.operations[first:]:
        bound.apply(operation)
        walk.apply(operation)
    assert bound.slots <= len(walk.labels)
    assert bound.known is None or np.isin(bound.known, walk.labels).all()
    assert bound.table_bytes <= walk.table_bytes - before


@given(seed=st.integers(0, 2**31))
@settings(max_examples=40)
def test_the_quick_bound_is_a_lower_bound(seed):
    rng, circuit = np.random.default_rng(seed), qt.Circuit(6)
    gates = {"x": (0, 1), "y": (0, 1), "cx": (0, 2), "ccx": (0, 3), "cry": (1, 2), "crx": (1, 2)}
    gates |= {"single_excitation": (1, 2), "cy": (0, 2), "ry": (1, 1), "cp": (1, 2)}
    for name in rng.choice([*gates], 12):
        n_angles, width = gates[name]
        getattr(circuit, name)(*[T] * n_angles, *rng.permutation(6)[:width].tolist())
    program = compiled(qt.QNode(circuit, qt.state(), "sparse"))
    bits = max(search.log2_size_bounds(program), default=0)
    assert 1 << bits <= len(search.find_support(program, UNLIMITED).labels)


@pytest.mark.parametrize("particles", [10, 150])
def test_auto_soon_leaves_a_shallow_wide_circuit_to_the_others(searches, particles):
    assert skip_reason(parity_of(givens_network(300, particles, 4))) is not None
    assert sum(len(each.labels) for each in searches) < (1 << 19 if particles == 10 else 1)


def test_a_search_that_just_fits_survives_its_look_aheads(monkeypatch, searches):
    monkeypatch.setattr(search, "LOOK_AHEAD_SECONDS", 0)
    monkeypatch.setattr(search, "_SAMPLED_SLOTS", 256)
    program = compiled(qt.QNode(givens_network(16, 8, 16), qt.probs(), "sparse"))
    assert len(search.find_support(program, UNLIMITED).labels) == math.comb(16, 8)
    taken = searches[0]._cost(math.comb(16, 8))
    assert len(search.find_support(program, taken).labels) == math.comb(16, 8)


def test_long_planning_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(search, "_PAIRS_PER_RUN", 5)
    circuit, w = givens_network(8, 4, 5), random(5, 7)
    with caplog.at_level(logging.WARNING, "qtorch"):
        close(parity_of(circuit, "sparse")(w=w), parity_of(circuit, "torch")(w=w))
    assert "operations reach" in caplog.text and "an observable's matrix" in caplog.text
