"""Diagrams."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mixed_twin import RandomProcess

import qtorch as qt
from qtorch.devices.ir.gates import GATES


def example():
    circuit = qt.Circuit(3).ry(torch.pi / 2, 0).crx(1 - qt.Parameter("w", 2)[1], 2, 0).swap(0, 1)
    circuit.bit_flip(torch.tensor(0.25), 2).measure(1, "m")
    with circuit.when("m", 0):
        circuit.append(qt.Circuit(1).s(0).inverse().control([0]), [0, 2])
    return circuit


def test_a_diagram():
    assert qt.draw(example()).replace("\N{MULTIPLICATION SIGN}", "x").splitlines() == [
        "0: ─RY(π/2)──RX(-w[1]+1)────────x──────────────○──",
        "                  │             │              │",
        "1: ───────────────┼─────────────x──────────M───┼──",
        "                  │                        │   │",
        "2: ───────────────●───────bit_flip(0.25)───┼───S†─",
        "                                           │   │",
        "m: ═══════════════════════════════════════[0]══=0═",
    ]
    assert qt.draw(qt.Circuit(1)) == "0: ───"


def test_snapshots_mixed_starts_and_jumps():
    jumps = [(0.5, [[0, 1], [0, 0]], 0), (0.1, qt.Parameter("J", (2, 2)), 1)]
    circuit = qt.Circuit(3).prepare_mixed(qt.Parameter("rho", (2, 2)), 2).snapshot("X")
    circuit.evolve(qt.Z(0), qt.Parameter("t"), jumps).snapshot("X")
    assert qt.draw(circuit).splitlines() == [
        "0: ─────────────────────'X'──evolve(t, 2 jumps)──'X'─",
        "                         ┊           │            ┊",
        "1: ──────────────────────┊───evolve(t, 2 jumps)───┊──",
        "                         ┊                        ┊",
        "2: ─prepare_mixed(rho)───┊────────────────────────┊──",
    ]
    labels = [text.get_text() for text in qt.plot(circuit).axes[0].texts]
    assert labels.count("'X'") == labels.count("evolve(t, 2 jumps)") == 2 and "┊" not in labels


@given(seed=st.integers(0, 2**31), width=st.integers(20, 120))
def test_wrapping_keeps_to_the_width_and_loses_no_gate(seed, width):
    circuit = RandomProcess(4, 20, seed, True, True).circuit()
    text = qt.draw(circuit, width)
    assert max(map(len, text.splitlines())) <= width
    for symbol in "●┼│":
        assert text.count(symbol) == qt.draw(circuit, 10**6).count(symbol)


def test_every_gate_has_a_diagram_of_its_own():
    circuits = [
        getattr(qt.Circuit(4), name)(*[0.5] * len(gate.angles), *range(len(gate.wires)))
        for name, gate in GATES.items()
    ]
    assert len({qt.draw(circuit) for circuit in circuits}) == len(GATES)


def test_the_labels_of_a_figure_fit_and_do_not_overlap():
    figure = qt.plot(RandomProcess(4, 12, 0, True, True).circuit(), width=9)
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert len(boxes) > 30 and figure.get_figwidth() <= 9
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_circuit_shows_itself_unless_it_is_large():
    assert "RX(-w[1]+1)" in example()._repr_svg_()
    assert qt.Circuit(1000)._repr_svg_() is None
    with pytest.raises(ValueError, match="use draw"):
        qt.plot(qt.Circuit(10**4))
    with pytest.raises(ValueError, match="may have 100,000 wires"):
        qt.draw(qt.Circuit(10**7).h(0))
    with pytest.raises(ValueError, match="rows times its columns may be 20,000,000"):
        qt.draw(qt.from_qasm("OPENQASM 3; qubit[50000] q; for int i in [0:400] h q[0];"))
    with pytest.raises(ValueError, match="at least 20"):
        qt.draw(example(), 5)
