"""The benchmark's circuits and checks. Nothing here is timed."""

import os
import pkgutil
import signal
import subprocess
import sys
from functools import partial

import dynamics
import everyday
import fermions
import interfaces
import lattices
import matrices
import molecules
import networks
import numpy as np
import pytest
import report
import run as benchmark
import wide
from contestants import CONTESTANTS
from isolation import FAILED, OUT_OF_TIME, UNSUPPORTED, Missing, run_isolated
from measure import Timing
from workloads import (
    MAIN,
    OTHER_CIRCUITS,
    Everyday,
    Heisenberg,
    Hosted,
    Hubbard,
    Lattice,
    Lucj,
    Matrices,
    MaxCut,
    Molecule,
    Pulse,
    Reservoir,
    Tree,
    Wide,
    Workload,
    Xxz,
)


@pytest.mark.parametrize(
    "workload",
    [
        *(
            Workload(6, 2, 3, ansatz)
            for ansatz in sorted({w.ansatz for w in (MAIN | OTHER_CIRCUITS).values()})
        ),
        Workload(3, 2, 1, hessian=True),
        Workload(2, 1, 2, noise=0.1),
    ],
    ids=str,
)
def test_qtorch_and_pennylane_are_given_the_same_job(workload):
    theirs = CONTESTANTS["default.mixed" if workload.noise else "default.qubit"](
        workload, "float64"
    )()
    for name in ("qtorch", "qtorch.qubit"):
        for actual, expected in zip(CONTESTANTS[name](workload, "float64")(), theirs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-11)


def test_they_are_given_the_same_matrices():
    workload = Matrices(4, 3, is_trained=True, is_brick=True)
    ours, theirs = (f(workload, "float64")()[0] for f in (matrices.qtorch, matrices.default_qubit))
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("job", [Lucj(4, 2, 3), Hubbard(3, 2)], ids=["lucj", "hubbard"])
def test_ffsim_is_given_the_same_job(job):
    pytest.importorskip("ffsim")
    ours, theirs = (f(job, "float64")()[0] for f in fermions.CONTESTANTS[type(job)].values())
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("job", [Reservoir(3, 4), Heisenberg(6, 3), Pulse(2, 3)], ids=str)
def test_the_peers_in_dynamics_are_given_the_same_job(job):
    if isinstance(job, Pulse):
        pytest.importorskip("dynamiqs")
    ours, theirs = (f(job, "float64")()[0] for f in dynamics.CONTESTANTS[type(job)].values())
    np.testing.assert_allclose(ours, theirs, atol=1e-6 if isinstance(job, Pulse) else 1e-12)


def test_they_are_given_the_same_molecule():
    pytest.importorskip("pyscf")
    ours, theirs = (f(Molecule(4), "float64")()[0] for f in (molecules.qtorch, molecules.lightning))
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize(
    "job", [Everyday("filters", 4, 3, 5, filters=2), Everyday("deep", 3, 2, 5)]
)
def test_a_baseline_by_hand_does_the_same_job(job):
    ours, theirs = (build(job, "float64")() for build in everyday.contestants(job).values())
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_cones_cut_by_hand_are_those_of_the_ring():
    workload = Wide(12, 2, is_ring=True)
    ours, theirs = (f(workload, "float64")()[0] for f in (wide.qtorch, wide.by_hand))
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize(
    ("job", "baseline"), [(MaxCut(8, 2), networks.CONES), (Tree(4, 3), networks.LEVELS)]
)
def test_a_contraction_by_hand_does_the_same_job(job, baseline):
    builders = networks.CONTESTANTS[type(job)]
    ours, theirs = (builders[name](job, "float64")() for name in ("qtorch", baseline))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_quimb_is_given_the_same_chain():
    pytest.importorskip("quimb")
    ours, theirs = (f(Xxz(7, 3, 8), "float64")() for f in networks.CONTESTANTS[Xxz].values())
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-12)


@pytest.mark.parametrize("job", [Lattice(3, 2, 3), Lattice(2, 3, min_coefficient=1e-14)])
def test_monoprop_is_given_the_same_lattice(job):
    pytest.importorskip("monoprop")
    ours, theirs = (build(job, "float64")() for build in lattices.CONTESTANTS.values())
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_a_changing_structure_keeps_its_gradient():
    job = Hosted(Workload(3, 1, 1), "changing")
    step = interfaces.CONTESTANTS["qtorch"](job, "float64")
    for _ in range(2):
        expected = CONTESTANTS["qtorch"](job.layered, "float64")()[1]
        np.testing.assert_allclose(step()[0], expected, atol=1e-12)


def test_each_scrambled_layer_reaches_one_wire_further():
    gates = Workload(5, 3, 1, "scrambled").gates(np.zeros(5), np.zeros((3, 10)))
    assert [wires[1] for name, wires, _ in gates if name == "cx" and wires[0] == 3] == [4, 0, 1]


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_a_peer_that_disagrees_stops_the_run(monkeypatch, wrong):
    def measure(name, *_):
        return Timing(1, 1, 1, [np.ones(2), np.array([1, 1 if name == "qtorch" else wrong])])

    monkeypatch.setattr(benchmark, "measure", measure)
    with pytest.raises(SystemExit, match="Qulacs: its derivatives differ"):
        benchmark.race("tiny", "float64", ["Qulacs"], 1)


def printed(capsys, processor, **tables):
    report.print_table("machine", ["Processor", "Cores", "System"], [[processor, "2", "Linux"]])
    for name, cell in tables.items():
        report.print_table(name, ["Head"], [[cell]])
    return capsys.readouterr().out


def shown(name, cell, processor):
    caption = f"*Run on 2 cores of a {processor} processor, under Linux.*"
    return f"<!-- table: {name} -->\n\n| Head |\n| --- |\n| {cell} |\n\n{caption}\n\nProse.\n\n"


def test_the_report_replaces_tables_and_names_their_machine(capsys):
    kept, output = shown("a", "1 ms", "zen"), printed(capsys, "xeon", b="3 ms", unused="4 ms")
    page = kept + shown("b", "2 ms", "zen")
    assert report.update([page], output) == [kept + shown("b", "3 ms", "xeon")]
    with pytest.raises(ValueError, match="one machine; it names 2"):
        report.update([page], printed(capsys, "zen", a="1 ms") + output)


def test_an_earlier_release_is_raced_from_its_own_checkout(monkeypatch, capsys, tmp_path):
    def measure(name, job, dtype, timeout, checkout):
        return Timing(3 if checkout == tmp_path else 2, 1, 1, [np.ones(1)])

    monkeypatch.setattr(benchmark, "measure", measure)
    arguments = ["tiny", "--peers", "--against", str(tmp_path)]
    with pytest.raises(SystemExit):
        benchmark.main(arguments)
    assert "is no checkout of qtorch" in capsys.readouterr().err
    (tmp_path / "qtorch").mkdir()
    (tmp_path / "qtorch" / "__init__.py").write_text("RELEASE = 'earlier'")
    benchmark.main(arguments)
    assert "| tiny | float64 | 2,000 ms | 3,000 ms | 1.50x |" in capsys.readouterr().out
    release = partial(pkgutil.resolve_name, "qtorch:RELEASE")
    assert run_isolated([release], 600, tmp_path) == ["earlier"]


def test_a_process_is_replaced_only_after_a_failure():
    calls = [os.getpid, partial(__import__, "absent"), os.getpid, partial(int, "x"), os.getpid]
    first, absent, same, raised, other, died = run_isolated([*calls, partial(os._exit, 1)], 600)
    assert first == same != other
    assert absent == Missing(UNSUPPORTED, "No module named 'absent'")
    assert (raised.kind, died.kind) == (FAILED, FAILED)
    assert raised.reason.startswith("ValueError: invalid literal")


def test_scripts_that_isolate_their_calls_do_not_import_qtorch():
    """Each isolated process imports the script again, before it chooses a checkout."""
    code = "import run, startup, sys; sys.exit('qtorch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], cwd=report.ROOT / "benchmarks")
    assert result.returncode == 0


def test_a_call_that_hangs_is_stopped():
    assert run_isolated([signal.pause, os.getpid], 0.1) == [Missing(OUT_OF_TIME)] * 2
