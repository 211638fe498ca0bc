"""What each exporter does with snapshots, `prepare_mixed` and an `evolve` with jumps."""

import pennylane as qml
import pytest
import torch

import qtorch as qt

EXPORTERS = [qt.to_qasm, qt.to_qiskit, qt.to_pennylane]


@pytest.mark.parametrize("export", EXPORTERS[:2])
def test_a_snapshot_is_dropped_and_a_mixed_start_is_refused(export):
    assert export(qt.Circuit(2).snapshot("I").h(0).snapshot("t")) == export(qt.Circuit(2).h(0))
    with pytest.raises(ValueError, match=r"has (no )?prepare_mixed"):
        export(qt.Circuit(1).prepare_mixed(torch.eye(2) / 2))


@pytest.mark.parametrize("export", EXPORTERS)
@pytest.mark.parametrize("matrix", [[[0, 1], [0, 0]], torch.eye(2, requires_grad=True)])
def test_jumps_are_refused(export, matrix):
    with pytest.raises(ValueError, match="evolve with jumps"):
        export(qt.Circuit(1).evolve(qt.Z(0), 1.0, jumps=[(0.5, matrix, 0)]))


@pytest.mark.parametrize("name", ["snapshot", "prepare_mixed", "lindblad", "jump"])
def test_an_imported_gate_may_have_one_of_their_names(name):
    circuit = qt.from_qasm(f'include "qelib1.inc"; gate {name} a {{ x a; }} qreg q[1]; {name} q;')
    assert qt.to_qasm(circuit).endswith("x q[0];\n")
    assert [each.name for each in qt.to_qiskit(circuit)] == ["x"]
    assert qml.tape.make_qscript(qt.to_pennylane(circuit))().operations == [qml.X(0)]
    assert qt.draw(circuit) == f"0: ─{name}─"
