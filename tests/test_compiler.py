"""Each pass against the unfused program, and the cache."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from twin import RandomCircuit, close, random

import qtorch as qt
from qtorch.compiler import compile as compiler
from qtorch.compiler import fuse
from qtorch.compiler.translate import lower_circuit
from qtorch.devices import get_simulator
from qtorch.devices.program import Amplitudes, Block, Flip, Phase
from qtorch.devices.schedule import schedule
from qtorch.devices.simulator import Task

FAMILIES = [
    RandomCircuit.names,
    ("x", "h", "rx", "ry", "rz", "cx"),
    ("cx", "rz", "rzz", "cp"),
    ("x", "crx", "cry", "rz", "ryy"),
]
cases = st.builds(
    RandomCircuit, st.integers(2, 4), st.just(60), st.integers(0, 2**31), st.sampled_from(FAMILIES)
)


def unfused(circuit):
    return lower_circuit(circuit._blueprint(), (Amplitudes(circuit.n_wires),), False).program


def assert_same_state(program, operations):
    inputs = [random(size).detach() for size in program.input_sizes]
    task = Task(program, 1, 1, torch.float64, torch.device("cpu"), ((2 << program.n_wires,),))
    changed = task._replace(program=replace(program, operations=tuple(operations)))
    close(*(get_simulator("torch").forward(each, inputs)[0] for each in (changed, task)), 1e-12)


@pytest.mark.parametrize("run_pass", [*fuse.PASSES, fuse.fuse], ids=lambda f: f.__name__)
@given(case=cases, exposed=st.booleans())
def test_a_pass_keeps_the_state(run_pass, case, exposed):
    program = unfused(case.circuit())
    operations = fuse.expose_phases(program.operations) if exposed else program.operations
    assert_same_state(program, run_pass(operations))


@given(seed=st.integers(0, 2**31), names=st.sampled_from(FAMILIES), width=st.integers(4, 9))
def test_a_schedule_keeps_the_state_and_its_bounds(seed, names, width):
    program = unfused(RandomCircuit(9, 60, seed, names).circuit())
    passes = schedule(program, width, 2, 2)
    operations = [operation for each in passes for sweep in each.sweeps for operation in sweep]
    assert len(operations) == len(program.operations)
    for each in passes:
        assert len(each.wires) <= width
        assert all(each.wires.issuperset(op.wires) for sweep in each.sweeps for op in sweep)
    assert_same_state(program, operations)


@given(seed=st.integers(0, 2**31), names=st.sampled_from([("cx", "x", "swap"), ("cx", "x", "rot")]))
def test_final_flips_move_into_the_observables(seed, names):
    case = RandomCircuit(4, 12, seed, names)
    case.gates.append(("cx", [], [0, 2], None))
    f = qt.QNode(case.circuit(), case.measurements()[:2])
    assert not isinstance(f._evaluator.compiled.program.operations[-1], Flip)
    x, w = random(2), random(3)
    close(f(x=x, w=w), case.outputs(x, w)[:2], 1e-12)


def compiled(circuit):
    return qt.QNode(circuit, qt.probs([0]))._evaluator.compiled.program


def test_what_fuses():
    t = qt.Parameter("t")
    block, *flips = compiled(qt.Circuit(1).h(0).ry(t, 0).x(0).rz(t, 0).rz(t, 0)).operations
    assert [turn.axis for turn in block.turns] == ["Y", "Z"]
    assert {type(flip) for flip in flips} == {Flip}
    (phase,) = compiled(qt.Circuit(2).cx(0, 1).rz(t, 1).cx(0, 1).rzz(t, 1, 0)).operations
    assert (type(phase), phase.wires, phase.angle.terms) == (Phase, (0, 1), ((0, 0, 2.0),))


def test_a_shallow_chain_takes_few_passes_and_pairs_its_matrices():
    circuit = qt.Circuit(22)
    for _ in range(4):
        for wire in range(22):
            circuit.rot(0.1, 0.2, 0.3, wire)
        for wire in range(21):
            circuit.cx(wire, wire + 1)
    passes = schedule(compiled(circuit), 11, 2, 2)
    assert len(passes) == 3
    assert sum(isinstance(sweep[0], Block) for each in passes for sweep in each.sweeps) <= 88 * 0.6


def test_a_circuit_rebuilt_with_new_tensors_reuses_its_program():
    case = RandomCircuit(3, 20, seed=0)
    first, second = (compiled(case.circuit(random(rows, 2), random(3))) for rows in (4, 9))
    assert first is second


def test_the_cache_is_bounded(monkeypatch):
    for index in range(compiler.CACHED_PROGRAMS + 10):
        compiled(qt.Circuit(1).rx(index, 0))
    assert len(compiler._cache.entries) == compiler.CACHED_PROGRAMS
    monkeypatch.setattr(compiler, "CACHED_WEIGHT", 3)
    compiled(qt.Circuit(1).h(0).h(0).h(0).h(0))
    assert len(compiler._cache.entries) == 1


def test_circuits_with_equal_hashes_do_not_share_a_program():
    assert hash(-1.0) == hash(-2.0)
    first, second = (qt.QNode(qt.Circuit(1).rx(t, 0), qt.expval(qt.Z(0)))() for t in (-1.0, -2.0))
    close(torch.stack([first, second]), torch.tensor([1.0, 2.0]).double().cos())
