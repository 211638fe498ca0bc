"""What every simulator must do, judged by plain autograd on textbook matrices.

Each case goes as far as the simulator declares. Those that approximate run where they lose nothing:
with bonds that hold any state here, limits that keep every Pauli string, or noise with one outcome.
One that conserves particles gets circuits that do, and must refuse the others.
"""

import copy
import math
from functools import partial

import fermion_twin
import numpy as np
import pytest
import torch
import twin
from free_twin import KINDS, FreeCircuit
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from twin import HAS_REAL_GPU, TRITON_MARKS, RandomCircuit, close, derivatives, random

import qtorch as qt
from qtorch.circuit.measurements import Measurement
from qtorch.devices.ir import Amplitudes, Moments, NativeState, Postselection, Snapshot
from qtorch.devices.ir.gates import GATES
from qtorch.devices.pauli.simulator import PauliSimulator
from qtorch.devices.registry import SIMULATORS, find_simulator
from qtorch.devices.simulator import Simulator
from qtorch.qnode.program_runner import ProgramRunner

seeds = st.integers(0, 2**31)


class OnCones(str):
    """The name of a simulator that runs on light cones, and so cannot return the whole state."""


IN_ONE_PROCESS = [
    *[pytest.param(name, marks=TRITON_MARKS * (name == "triton")) for name in SIMULATORS],
    pytest.param(OnCones("simd"), id="cones"),
    pytest.param(qt.MPS(32), id="truncated"),
    pytest.param(qt.PauliPropagation(min_coefficient=1e-30), id="thresholded"),
    pytest.param(qt.PauliPropagation(max_weight=20), id="weighted"),
    pytest.param(qt.Trajectories(3), id="trajectories"),
]


@pytest.fixture(params=[qt.Sharded()] if torch.distributed.is_initialized() else IN_ONE_PROCESS)
def simulator(request, monkeypatch):
    """test_sharded.py runs this file on the ranks of a process group."""
    if isinstance(request.param, qt.Sharded):  # some circuits here have one wire
        monkeypatch.setattr("qtorch.devices.sharded.agreement.Agreement.require", lambda *_: None)
    if isinstance(request.param, OnCones):
        request.getfixturevalue("always_cut")
    if request.param == "triton":
        request.getfixturevalue("few_tiles")
    if capabilities(request.param).is_exact:
        yield request.param
        return
    kind, chosen, make_stage = request.param.simulator_class, set(), ProgramRunner.__init__

    def spy(stage, candidate, *arguments):
        chosen.add(type(candidate.simulator))
        make_stage(stage, candidate, *arguments)

    monkeypatch.setattr(kind, "delegate", Simulator.delegate)
    monkeypatch.setattr(ProgramRunner, "__init__", spy)
    yield request.param
    assert chosen <= {kind}, "another simulator did its work"


def capabilities(simulator):
    return find_simulator(simulator).capabilities


def conserves(simulator):
    return capabilities(simulator).conserves_particles


def random_circuit(simulator, *arguments, **named):
    kind = fermion_twin.ConservingCircuit if conserves(simulator) else RandomCircuit
    return kind(*arguments, **named)


def refuses(f, cause, **values):
    with pytest.raises(ValueError, match=f'"fermion" cannot run this circuit: .*({cause})'):
        f(**values)


def node(circuit, measurements, simulator, *options, flip=1.0, **named):
    """Return a QNode. A simulator that samples noise gets some, or "auto" would take its place."""
    if capabilities(simulator).samples_noise:
        circuit = copy.copy(circuit).bit_flip(flip, 0)
        circuit = circuit.x(0) if flip else circuit
    return qt.QNode(circuit, measurements, simulator, *options, **named)


def up_to(order, simulator):
    return min(order, capabilities(simulator).max_order)


def has_state(simulator, differentiated=True):
    able = capabilities(simulator)
    readouts = able.readouts - able.values_only if differentiated else able.readouts
    return Amplitudes in readouts and not isinstance(simulator, OnCones)


def final_state(simulator, differentiated=False):
    """Return the fullest measurement that the simulator declares, and that of a statevector."""
    if has_state(simulator, differentiated):
        return qt.state(), lambda state: state
    return qt.density_matrix(), lambda state: state[..., :, None] * state[..., None, :].conj()


def free_node(case, simulator, with_state):
    f = node(case.circuit(), case.measurements(with_state), simulator)
    return lambda *values: f(**dict(zip(case.names, values, strict=True)))


def declared(kinds, simulator):
    operations = capabilities(simulator).operations.values()
    postselects = any(Postselection in each for each in operations)
    return [kind for kind in kinds if kind != "postselect" or postselects]


def judge(case, simulator):
    return partial(case.outputs, with_state=has_state(simulator))


def examples(count, **strategies):
    """Hypothesis's `given`. Triton's interpreter, gloo and those that approximate get a quarter."""

    def decorate(test):
        def run(simulator):
            is_slow = simulator in ("triton", qt.Sharded()) and not HAS_REAL_GPU
            is_slow = is_slow or not capabilities(simulator).is_exact

            @given(st.fixed_dictionaries(strategies))
            @settings(max_examples=max(count // 4, 3) if is_slow else count)
            def check(example):
                if "n_wires" in example and not has_state(simulator):  # 4**n numbers
                    example["n_wires"] = min(example["n_wires"], 6)
                test(simulator, **example)

            check()

        return run

    return decorate


@pytest.mark.parametrize("name", GATES)
def test_each_gate_has_its_textbook_matrix_and_derivatives(simulator, name):
    gate = GATES[name]
    n_wires = len(gate.wires) + 1
    wires = torch.randperm(n_wires)[1:].tolist()
    basis = torch.eye(2**n_wires, dtype=torch.complex128)
    t, starts = qt.Parameter("t", 3), [qt.Circuit(n_wires).prepare(basis)]
    if conserves(simulator):  # each basis state in turn. The phases keep an x from counting as one
        bits = [np.flatnonzero([*map(int, f"{i:0{n_wires}b}")]) for i in range(len(basis))]
        starts = [
            qt.Circuit(n_wires).x(own).pauli_rot(0.0, "Z" * n_wires, range(n_wires)) for own in bits
        ]
    circuits = [getattr(each.declare(t), name)(*t[: len(gate.angles)], *wires) for each in starts]
    measurement, of_state = final_state(simulator, differentiated=True)
    nodes, leaves = [node(each, measurement, simulator) for each in circuits], [random(3)]
    if conserves(simulator) and not fermion_twin.conserves(
        twin.apply_gate(basis, name, [1.0] * 3, wires)
    ):
        return refuses(nodes[-1], f"{name} .*on wire", t=leaves[0])
    assert nodes[0].explain(t=torch.ones(3)).simulator == str(simulator)
    order = up_to(2, simulator) if gate.angles else 0
    close(
        derivatives(lambda t: torch.stack([f(t=t) for f in nodes]).squeeze(0), leaves, order),
        derivatives(lambda t: of_state(twin.apply_gate(basis, name, t, wires)), leaves, order),
        1e-12,
    )


@examples(80, word=st.text("IXYZ", min_size=1, max_size=7), seed=seeds)
def test_pauli_rot(simulator, word, seed):
    torch.manual_seed(seed)
    wires, start = torch.randperm(7)[: len(word)].tolist(), torch.randn(128, dtype=torch.complex128)
    start /= start.norm()
    circuit = qt.Circuit(7).prepare(start)
    if conserves(simulator):
        case, values = random_circuit(simulator, 7, 10, seed), torch.rand(5).double().split([2, 3])
        circuit, start = case.circuit(*[each.numpy() for each in values]), case.state(*values)
    circuit.pauli_rot(0.7, word, wires)
    if conserves(simulator) and word.strip("IZ"):
        return refuses(node(circuit, qt.state(), simulator), "changes the number of particles")
    expected = twin.apply_gate(start, "pauli_rot", [0.7], wires, word)
    measurement, of_state = final_state(simulator)
    close(node(circuit, measurement, simulator)(), of_state(expected), 1e-12)


@examples(
    25,
    n_wires=st.integers(1, 9),
    batch=st.sampled_from([(), (1,), (3,), (8,), (19,), (2, 3)]),
    with_state=st.booleans(),
    seed=seeds,
)
def test_random_circuits_to_second_order(simulator, n_wires, batch, with_state, seed):
    torch.manual_seed(seed)
    case, with_state = (
        random_circuit(simulator, n_wires, 20, seed),
        with_state and has_state(simulator),
    )
    f = node(case.circuit(), case.measurements(with_state), simulator)
    leaves, order = (random(*batch, 2), random(3)), up_to(2, simulator)
    expected = derivatives(lambda x, w: case.outputs(x, w, None, with_state), leaves, order)
    close(derivatives(lambda x, w: f(x=x, w=w), leaves, order), expected)
    close(derivatives(lambda x, w: f(x=x, w=w), leaves, 1), expected[:2])


@examples(8, n_wires=st.integers(1, 8), batch=st.sampled_from([(), (2,)]), seed=seeds)
def test_orders_one_to_four(simulator, n_wires, batch, seed):
    torch.manual_seed(seed)
    case = random_circuit(simulator, n_wires, 8, seed)
    f = node(case.circuit(), case.measurements(has_state(simulator)), simulator)
    leaves = random(*batch, 2), random(3)
    order = up_to(4, simulator)
    expected = derivatives(judge(case, simulator), leaves, order)
    # The judge takes the sine of each order's result, which from this size on amplifies rounding.
    assume(all(gradient.abs().max() < 1e5 for gradient in expected[min(order, 3)]))
    close(derivatives(lambda x, w: f(x=x, w=w), leaves, order), expected, 1e-8)
    if order < 4:
        with pytest.raises(ValueError, match="has only .*derivatives"):
            derivatives(lambda x, w: f(x=x, w=w), leaves, order + 1)


def test_forward_mode(simulator):
    case, x, w = random_circuit(simulator, 2, 4, seed=6), random(2).detach(), random(3).detach()
    f = node(case.circuit(), case.measurements(False), simulator)

    def tangents(function):
        return torch.func.jvp(function, (x, w), (x.cos(), w.cos()))[1]

    if capabilities(simulator).has_forward_mode:
        close(tangents(lambda x, w: f(x=x, w=w)), tangents(partial(case.outputs, with_state=False)))
    else:
        with pytest.raises(ValueError, match="in reverse mode"):
            tangents(lambda x, w: f(x=x, w=w))


@examples(
    15,
    n_wires=st.integers(1, 8),
    dtype=st.sampled_from([torch.float64, torch.complex128]),
    batches=st.sampled_from([((), ()), ((5,), ()), ((), (5,)), ((3, 1), (4,))]),
    seed=seeds,
)
def test_start_amplitudes_are_differentiated(simulator, n_wires, dtype, batches, seed):
    torch.manual_seed(seed)
    case = random_circuit(simulator, n_wires, 10, seed)
    circuit = case.circuit(start=qt.Parameter("a", 2**n_wires))
    f = node(circuit, case.measurements(has_state(simulator)), simulator)
    leaves = random(*batches[0], 2), random(3), random(*batches[1], 2**n_wires, dtype=dtype)
    if conserves(simulator):
        return refuses(f, "prepare", **dict(zip("xwa", leaves, strict=True)))
    order = up_to(2, simulator)
    expected = derivatives(judge(case, simulator), leaves, order)
    close(derivatives(lambda x, w, a: f(x=x, w=w, a=a), leaves, order), expected)


@examples(
    12,
    n_wires=st.integers(1, 9),
    batches=st.sampled_from([((), ()), ((3,), ()), ((), (9,)), ((2, 1), (2,))]),
    seed=seeds,
)
def test_matrices_evolutions_and_postselection_to_second_order(simulator, n_wires, batches, seed):
    torch.manual_seed(seed)
    if isinstance(find_simulator(simulator), PauliSimulator):  # a matrix has 16**n numbers there
        n_wires = min(n_wires, 4)
    case = FreeCircuit(n_wires, 6, seed, declared(KINDS, simulator))
    f, leaves = free_node(case, simulator, has_state(simulator)), case.leaves(*batches)
    if conserves(simulator):
        return refuses(partial(f, *leaves), "prepare|on wire")
    order = up_to(2, simulator)
    close(derivatives(f, leaves, order), derivatives(judge(case, simulator), leaves, order), 1e-8)


@examples(
    6, n=st.integers(1, 2), batch=st.sampled_from([(), (3,)]), is_identity=st.booleans(), seed=seeds
)
def test_orbital_rotations_integrals_and_rdms_to_second_order(
    simulator, n, batch, is_identity, seed
):
    torch.manual_seed(seed)
    case, wires = fermion_twin.ConservingCircuit(2 * n, 3, seed), torch.randperm(2 * n)[:3].tolist()
    u = qt.Parameter("u", (len(wires),) * 2)
    hamiltonian = qt.molecular_hamiltonian(
        0, qt.Parameter("h", (n, n)), qt.Parameter("g", (n,) * 4)
    )
    circuit = case.circuit().orbital_rotation(u, wires)
    f = node(circuit, (qt.expval(hamiltonian), qt.rdm(1), qt.rdm(2)), simulator)

    def plain(x, w, u, h, g):
        state = fermion_twin.rotate_orbitals(case.state(x, w), u, wires)
        one, two = fermion_twin.densities(state)
        return fermion_twin.energy(state, h, g), one.sum(-3).mT, two.sum((-5, -6))

    matrices = fermion_twin.unitaries(*batch, *u.shape)
    matrices = 0 * matrices + torch.eye(len(wires)) if is_identity else matrices
    arrays = matrices, *map(torch.tensor, fermion_twin.integrals(n, seed, True)[1:])
    leaves, order = (
        (random(2), random(3), *[a.requires_grad_() for a in arrays]),
        up_to(2, simulator),
    )
    actual = derivatives(lambda *v: f(**dict(zip("xwuhg", v, strict=True))), leaves, order)
    close(actual, derivatives(plain, leaves, order), 1e-8)


def test_they_have_orders_three_and_four(simulator):
    if conserves(simulator):  # its matrices are those of orbital rotations
        circuit = qt.Circuit(3).x([0, 2]).orbital_rotation(qt.Parameter("u", (3, 3)), [2, 0, 1])
        f, leaves = (
            node(circuit, qt.state(), simulator),
            [fermion_twin.unitaries(3, 3).requires_grad_()],
        )
        exact = partial(fermion_twin.rotate_orbitals, twin.zero_state(3).roll(5), wires=[2, 0, 1])
        return close(derivatives(lambda u: f(u=u), leaves, 4), derivatives(exact, leaves, 4), 1e-8)
    case = FreeCircuit(2, 3, 0, declared(("matrix", "evolve", "postselect"), simulator))
    f, leaves = free_node(case, simulator, False), case.leaves()

    def plain(*leaves):
        return case.outputs(*leaves, with_state=False)[0]

    order = up_to(4, simulator)
    close(derivatives(lambda *v: f(*v)[0], leaves, order), derivatives(plain, leaves, order), 1e-8)


@examples(10, n_wires=st.integers(1, 5), seed=seeds)
def test_captured_tensors_as_angles(simulator, n_wires, seed):
    torch.manual_seed(seed)
    # Two tensors are two angles, even if they are equal, so each gate must conserve by itself.
    named = (
        {"names": (*fermion_twin.DIAGONAL, *fermion_twin.MOVING)} if conserves(simulator) else {}
    )
    case = random_circuit(simulator, n_wires, 15, seed, **named)

    def rebuilt(x, w):
        return node(case.circuit(x, w), case.measurements(has_state(simulator)), simulator)()

    leaves, order = (random(4, 2), random(3)), up_to(2, simulator)
    close(derivatives(rebuilt, leaves, order), derivatives(judge(case, simulator), leaves, order))


@examples(15, n_wires=st.integers(1, 10), rows=st.sampled_from([1, 5, 16, 37]), seed=seeds)
def test_float32(simulator, n_wires, rows, seed):
    torch.manual_seed(seed)
    case = random_circuit(simulator, n_wires, 20, seed)
    f = node(case.circuit(), case.measurements(has_state(simulator)), simulator)
    leaves = random(rows, 2, dtype=torch.float32), random(3, dtype=torch.float32)
    actual = derivatives(lambda x, w: f(x=x, w=w), leaves, 1)
    dtypes = [torch.float32] * 3 + ([torch.complex64] if has_state(simulator) else [])
    assert [out.dtype for out in actual[0]] == dtypes
    expected = derivatives(lambda x, w: judge(case, simulator)(x.double(), w.double()), leaves, 1)
    close(actual, expected, 2e-4, check_dtype=False)


def test_wire_zero_is_the_most_significant_bit(simulator):
    result = node(qt.Circuit(3).x(0), qt.probs([1, 0, 2]), simulator, flip=0.0)()
    assert result.tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


def test_a_circuit_without_gates(simulator):
    measurement, of_state = final_state(simulator)
    state, z = node(qt.Circuit(9), (measurement, qt.expval(qt.Z(8) + 2)), simulator, flip=0.0)()
    close(state, of_state(twin.zero_state(9)), 0)
    assert z == 3


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("n_wires", "rows"), [(3, 11), (9, 2)])
def test_nan_stays_in_its_own_sample(simulator, bad, n_wires, rows):
    case = random_circuit(simulator, n_wires, 20, seed=1)
    f = node(case.circuit(), case.measurements(with_state=False), simulator)
    x, w = random(rows, 2), random(3)
    poisoned = x.detach().clone()
    poisoned[-1, 0] = bad
    poisoned.requires_grad_()
    clean, dirty = f(x=x, w=w), f(x=poisoned, w=w)
    is_reached = dirty[0][-1].isnan()
    # A term keeps its value if its cone lacks the angle, or its determinants lack the NaN.
    if capabilities(simulator).follows_cones or conserves(simulator):
        assert is_reached.any()
        close(dirty[0][-1][~is_reached], clean[0][-1][~is_reached])
    else:
        assert is_reached.all()
    close([out[:-1] for out in dirty], [out[:-1] for out in clean])
    (expected,), (actual,) = (
        torch.autograd.grad(outputs[0].sum(), leaf)
        for outputs, leaf in ((clean, x), (dirty, poisoned))
    )
    close(actual[:-1], expected[:-1])
    assert actual[-1].isnan().any()


def test_angles_of_any_size(simulator):
    magnitudes = torch.logspace(-20, 20, 161, dtype=torch.float64)
    t = torch.cat([magnitudes, -magnitudes, torch.arange(-40.0, 40).double() * math.pi / 2])
    measurement, of_state = final_state(simulator)
    if conserves(simulator):
        state = node(qt.Circuit(2).x(1).single_excitation(t, 0, 1), measurement, simulator)()[
            :, 1:3
        ]
    else:
        state = node(qt.Circuit(1).ry(t, 0), measurement, simulator)()
    close(state.real, of_state(torch.stack([(t / 2).cos(), (t / 2).sin()], -1)), 1e-15)


def test_a_matrix_that_is_unitary_to_few_digits_has_exact_gradients(simulator):
    matrix = np.array([[0.70711, 0.70711], [0.70711, -0.70711]])
    t = qt.Parameter("t")
    circuit = qt.Circuit(1).ry(t, 0).unitary(matrix, 0).rz(t, 0)

    def plain(t):
        state = twin.apply(twin.apply_gate(twin.zero_state(1), "ry", [t], [0]), matrix, [0])
        return twin.expval(twin.apply_gate(state, "rz", [t], [0]), [(1.0, {0: "X"})])

    if conserves(simulator):
        return refuses(node(qt.Circuit(1).unitary(matrix, 0), qt.probs(), simulator), "not unitary")
    f, leaves = node(circuit, qt.expval(qt.X(0)), simulator), [random()]
    order = up_to(2, simulator)
    actual, expected = (derivatives(each, leaves, order) for each in (lambda t: f(t=t), plain))
    close(actual[0], expected[0], 1e-13)
    # A truncated state is undone by the matrix's adjoint, which is its inverse to so many digits.
    close(actual[1:], expected[1:], 1e-5 if isinstance(simulator, qt.MPS) else 1e-13)


@pytest.mark.parametrize("diff_method", ["auto", "parameter-shift"])
def test_reduced_states(simulator, diff_method):
    case = random_circuit(simulator, 3, 6, seed=2)
    readouts = qt.density_matrix([2, 0]), qt.purity([0, 1])
    f = node(case.circuit(), readouts, simulator, diff_method)

    def plain(x, w):
        state = case.state(x, w).reshape(2, 2, 2)
        rho = torch.einsum("abc,dbf->cafd", state, state.conj()).reshape(4, 4)
        last = torch.einsum("abc,abf->cf", state, state.conj())
        return rho, (last @ last).trace().real

    leaves = random(2), random(3)
    close(derivatives(lambda x, w: f(x=x, w=w), leaves, 1), derivatives(plain, leaves, 1))


def test_moments_of_an_observable_with_trainable_parts(simulator):
    case = random_circuit(simulator, 3, 6, seed=3)

    def ours(x, w, c, m):
        observable = c * qt.Hermitian(m + m.mH, 2) @ qt.Y(0) + qt.X(1)
        readouts = qt.expval(observable), qt.var(observable)
        return node(case.circuit(), readouts, simulator)(x=x, w=w)

    def plain(x, w, c, m):
        state = case.state(x, w)
        image = c[:, None] * twin.apply(twin.apply_gate(state, "y", [], [0]), m + m.mH, [2])
        image = image + twin.apply_gate(state, "x", [], [1])
        mean = (state.conj() * image).sum(-1).real
        return mean, (image.conj() * image).sum(-1).real - mean**2

    leaves = random(2), random(3), random(4), random(2, 2, dtype=torch.complex128)
    order = 0 if Moments in capabilities(simulator).values_only else up_to(2, simulator)
    close(derivatives(ours, leaves, order), derivatives(plain, leaves, order))


def test_fidelities(simulator):
    case, x, w = random_circuit(simulator, 3, 6, seed=4), random(3, 2), random(3)
    if NativeState not in capabilities(simulator).readouts:
        with pytest.raises(ValueError, match="cannot run overlaps of states"):
            node(case.circuit(), Measurement("own_state"), simulator)
        return
    own = node(case.circuit(), Measurement("own_state"), simulator)(x=x, w=w)
    states = case.state(x, w)
    close(find_simulator(simulator).fidelities(own, own[:2]), (states @ states[:2].mH).abs() ** 2)


def test_shots_in_several_bases(simulator):
    case, x, w = random_circuit(simulator, 3, 8, seed=5), random(2, 2).detach(), random(3).detach()
    measurements = *case.measurements(False), qt.counts([1])
    if not capabilities(simulator).has_shots:
        with pytest.raises(ValueError, match="cannot run shots"):
            node(case.circuit(), measurements, simulator, shots=10**9)
        return
    f = node(case.circuit(), measurements, simulator, shots=10**9)
    *estimates, counts = f(x=x, w=w)
    close(estimates, case.outputs(x, w, with_state=False), 1e-3)
    ones = torch.tensor([row.get("1", 0) / 1e9 for row in counts]).double()
    close(ones, twin.probs(case.state(x, w), [1])[:, 1], 1e-3)


@pytest.mark.parametrize("shots", [None, 10**9])
def test_a_measurement_that_controls_a_pauli_rotation(simulator, shots):
    t = qt.Parameter("t")
    circuit = qt.Circuit(2).ry(t, 0).measure(0, "m").reset(0)
    with circuit.when("m"):
        circuit.rxx(t, 0, 1)
    if shots and not capabilities(simulator).has_shots:
        with pytest.raises(ValueError, match="cannot run shots"):
            node(circuit, qt.expval(qt.Z(1)), simulator, shots=shots)
        return
    if conserves(simulator):
        return refuses(node(circuit, qt.probs(), simulator, shots=shots), "mid-circuit", t=0.1)
    tolerance = 1e-3 if shots else 1e-12
    if capabilities(simulator).samples_noise:  # and the outcome: this is 5 standard deviations
        simulator, tolerance = qt.Trajectories(10_000), 5e-2
    f, leaves = node(circuit, qt.expval(qt.Z(1)), simulator, shots=shots), [random()]
    assert f.explain(t=0.1).simulator == str(simulator)
    expected = derivatives(lambda t: 1 - (t / 2).sin() ** 2 * (1 - t.cos()), leaves, 1)
    close(derivatives(lambda t: f(t=t), leaves, 1), expected, tolerance)


@examples(3, n_wires=st.integers(2, 5), seed=seeds)
def test_a_time_series_is_the_result_of_each_prefix(simulator, n_wires, seed):
    case, ends = random_circuit(simulator, n_wires, 9, seed), []
    if conserves(simulator):  # each gate must conserve particles by itself, and keep the wires
        case = fermion_twin.ConservingCircuit(n_wires, 9, seed, ("rz", "cp", "single_excitation"))
    circuit, count = qt.Circuit(n_wires), len(case.gates)
    for first, last in [(0, count - 6), (count - 6, count - 3), (count - 3, count - 3)]:
        part, prefix = copy.copy(case), copy.copy(case)
        part.gates, prefix.gates = case.gates[first:last], case.gates[:last]
        circuit.append(part.circuit()).snapshot("t").snapshot("unread")
        ends.append(prefix)
    part.gates = case.gates[last:]
    circuit.append(part.circuit()).declare(qt.Parameter("x", 2), qt.Parameter("w", 3))
    sums = [twin.observable(terms) for terms in case.sums]
    series = qt.expval(sums, at="t"), qt.var(sums[1], at="t"), qt.probs(case.marginal, at="t")
    f = node(circuit, (*series, qt.expval(sums)), simulator)

    def expected(x, w):
        moments = zip(*[each.outputs(x, w, None, False) for each in ends], strict=True)
        stacked = [
            torch.stack([v.expand(2, *v.shape[v.ndim - k :]) for v in own], 1)
            for own, k in zip(moments, (1, 0, 1), strict=True)
        ]
        return *stacked, case.outputs(x, w)[0]

    leaves, order = (random(2, 2), random(3)), up_to(2, simulator)
    close(
        derivatives(lambda x, w: f(x=x, w=w), leaves, order), derivatives(expected, leaves, order)
    )
    if any(Snapshot in each for each in capabilities(simulator).operations.values()):
        chosen = str(f.explain(x=[0, 0], w=leaves[1])).splitlines()[1]
        assert "moments" not in chosen or simulator == "torch"  # whose small stages cost more
