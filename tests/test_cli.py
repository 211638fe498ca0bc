"""The command `qtorch`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import qtorch as qt
from qtorch.cli import main

PROGRAM = """OPENQASM 2.0; include "qelib1.inc"; qreg q[3]; creg a[1]; creg b[2]; creg idle[40];
h q[0]; measure q[0] -> a[0]; if (a == 1) x q[1]; measure q[1] -> b[1];"""


@pytest.fixture
def run(tmp_path, capsys):
    def run(text, *arguments, command="run", status=0):
        (path := tmp_path / "circuit.qasm").write_text(text)
        assert main([command, str(path), *arguments]) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_exact_probabilities(run):
    assert run(PROGRAM).split()[:10] == [
        "a:",
        "0",
        "0.5",
        "1",
        "0.5",
        "b:",
        "00",
        "0.5",
        "10",
        "0.5",
    ]
    report = json.loads(
        run("input float t; qubit[2] q; rx(t) q[0];", "--json", "--set", "t=3.141592653589793")
    )
    assert report == {"qubits": 2, "shots": None, "probabilities": {"qubits": {"01": 1.0}}}
    assert "others  0.5 " in run("qreg q[6]; h q;")


def test_a_result_pragma_is_not_passed_over_in_silence(tmp_path, capsys):
    (path := tmp_path / "b.qasm").write_text("v $0; v $0;\n#pragma braket result expectation x($0)")
    assert main(["run", str(path)]) == 0
    printed = capsys.readouterr()
    assert printed.out.split() == ["qubits:", "1", "1"] and "result pragmas" in printed.err


def test_counts_per_register_repeat_with_a_seed(run):
    options = "--shots", "1000", "--json", "--seed"
    first, again, other = (json.loads(run(PROGRAM, *options, seed)) for seed in "112")
    assert first == again != other
    zeros, ones = first["counts"]["a"].values()
    assert zeros + ones == 1000 and 400 < ones < 600
    assert first["counts"]["b"] == {"00": zeros, "10": ones}
    assert first["joint"] == {"0" * 40 + " 00 0": zeros, "0" * 40 + " 10 1": ones}


def test_errors_end_with_their_cause(run, capsys, tmp_path):
    assert "circuit.qasm:2:3: register 'r' is not declared" in run("qreg q[1];\nh r;", status=1)
    assert "shots must be at least 1" in run(PROGRAM, "--shots", "0", status=1)
    assert "--set t=NUMBER" in run("input float t; qubit q;", status=1)
    assert " need " in run("qreg q[70]; h q;", status=1)
    assert "1" * 70 in run("qreg q[70]; h q; z q; h q;", "--shots", "5")
    assert main(["draw", str(tmp_path / "none.qasm")]) == 1
    assert "none.qasm: No such file" in capsys.readouterr().err
    for arguments, status in (([], 2), (["--help"], 0), (["--version"], 0)):
        with pytest.raises(SystemExit, match=str(status)):
            main(arguments)
    assert capsys.readouterr().out.endswith(f"qtorch {qt.__version__}\n")


def test_the_installed_command_draws_on_any_terminal(tmp_path):
    (path := tmp_path / "circuit.qasm").write_text(PROGRAM)
    command = [Path(sys.executable).with_name("qtorch"), "draw", path, "--width", "30"]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert output.decode() == qt.draw(qt.from_qasm(PROGRAM), 30) + "\n"
