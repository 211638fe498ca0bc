"""Renders the grid of `layout.py` as Unicode text, wrapped to a width in characters."""

from __future__ import annotations

from collections.abc import Sequence

from qtorch.circuit.checks import as_integer
from qtorch.circuit.circuit import Circuit
from qtorch.drawing.layout import DASHES, Element, arrange, label_width, wrap

_NARROWEST = 20


def _cells(column: Sequence[Element], n_wires: int, n_rows: int, width: int) -> list[str]:
    """Return a column's text on each of the 2 n_rows - 1 lines. Odd lines lie between rows."""
    fills = [" " if line % 2 else "─═"[line >= 2 * n_wires] for line in range(2 * n_rows - 1)]
    labels = [""] * len(fills)
    for element in column:
        between = DASHES if element[min(element)].kind == "snapshot" else "│"
        for line in range(2 * min(element), 2 * max(element)):
            labels[line] = {" ": between, "─": "┼", "═": "╪"}[fills[line]]
        for row, (label, _) in element.items():
            labels[2 * row] = label if len(label) <= width else label[: width - 1] + "…"
    cells = []
    for label, fill in zip(labels, fills, strict=True):
        indent = 1 + (width - 1) // 2 - (len(label) - 1) // 2
        cells.append((fill * indent + label).ljust(width + 2, fill)[: width + 2])
    return cells


def draw(circuit: Circuit, width: int = 100) -> str:
    """Return a text diagram whose lines are at most `width` characters long.

    More than 8 registers get no rows, and are named beside their gates. A diagram may have 100,000
    wires, and its rows times its columns may be 20 million. A snapshot is a dashed line across all
    wires, with its label on the first.

    >>> print(qt.draw(qt.Circuit(2).h(0).cx(0, 1).rz(2 * qt.Parameter("t"), 1)))
    0: ─H──●──────────
           │
    1: ────X──RZ(2*t)─
    """
    if (width := as_integer(width, "draw: the width")) < _NARROWEST:
        raise ValueError(f"draw: the width must be at least {_NARROWEST}; got {width}")
    names, columns = arrange(circuit)
    margin = min(max(map(len, names)), width // 3)
    heads = [" " * (margin + 2)] * (2 * len(names) - 1)
    heads[::2] = [f"{name[:margin]:>{margin}}: " for name in names]
    room = width - margin - 3
    widths = [min(label_width(column), room - 2) for column in columns] or [1]
    lines, blocks = wrap([each + 2 for each in widths], room), []
    for line in lines:
        cells = [_cells((columns or [[]])[i], circuit.n_wires, len(names), widths[i]) for i in line]
        texts = ["".join(parts) for parts in zip(heads, *cells, strict=True)]
        if line is not lines[-1]:
            texts[::2] = [f"{text}»" for text in texts[::2]]
        blocks.append("\n".join(text.rstrip() for text in texts))
    return "\n\n\n".join(blocks)
