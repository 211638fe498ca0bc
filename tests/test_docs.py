"""The examples in the docstrings, the README and docs/ run, and the gate list is the table."""

import doctest
import importlib
import pkgutil
import re

import pytest
from processes import ROOT

import qtorch
from qtorch.circuit.channels import CHANNELS
from qtorch.circuit.gates import GATES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(qtorch.__path__, "qtorch.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_reference_lists_every_gate_and_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    for gate in GATES.values():
        row = f"| `{gate.name}({', '.join(gate.angles + gate.wires)})` | {gate.summary} |"
        assert row in text
    for channel in CHANNELS.values():
        row = f"| `{channel.name}(p, wire)` | {channel.summary} |"
        assert row in (ROOT / "docs" / "noise.md").read_text()
    for name in qtorch.templates.__all__:
        assert f"| `{name}(" in (ROOT / "docs" / "templates.md").read_text()
    for name in qtorch.__all__:
        assert f"qt.{name}" in text
