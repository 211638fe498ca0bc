"""Renders the grid of `layout.py` as a Matplotlib figure, and displays circuits in notebooks."""

from __future__ import annotations

import io
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from qtorch.circuit.circuit import Circuit
from qtorch.drawing.layout import DASHES, Element, arrange, label_width, wrap
from qtorch.drawing.text import draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_PLOTTED, MOST_SHOWN = 5000, 400
"""The most gates plus wires that `plot` takes, and that a notebook draws unasked."""

_POINTS = 9
_CHARACTER, _ROW, _BOX, _GAP = 0.65 * _POINTS / 72, 0.42, 0.28, 0.12
"""Sizes in inches, the axes' unit. A DejaVu Sans Mono glyph is 0.602 em wide, more if hinted."""

_INK = "#222222"
_COLOURS = {"gate": "#dbe9f6", "noise": "#fde3cf", "collapse": "#e4e4e4", "classical": "white"}
_COLOURS["snapshot"] = "#e0f0dc"


def _box_width(characters: int) -> float:
    return max(_BOX, characters * _CHARACTER + _GAP)


def _write(axes: Any, x: float, y: float, text: str, align: str = "center") -> None:
    style = {"family": "DejaVu Sans Mono", "size": _POINTS, "color": _INK, "parse_math": False}
    axes.text(x, y, text, ha=align, va="center", zorder=4, **style)


def _draw_element(axes: Any, element: Element, x: float, top: float) -> None:
    from matplotlib.patches import Rectangle

    ends = [top + _ROW * row for row in (min(element), max(element))]
    if is_snapshot := element[min(element)].kind == "snapshot":
        ends[1] += _BOX / 2
    axes.plot([x, x], ends, "--" if is_snapshot else "-", color=_INK, linewidth=1, zorder=2)
    is_controlled = any(mark.label in "●○" for mark in element.values())
    for row, (label, kind) in element.items():
        y = top + _ROW * row
        style = {"color": _INK, "zorder": 3}
        if label == "X" and is_controlled:
            axes.plot(x, y, "o", markersize=14, markerfacecolor="white", **style)
            axes.plot(x, y, "+", markersize=14, **style)
        elif kind == "symbol":
            marker, face = "o" if label in "●○" else "x", "white" if label == "○" else _INK
            axes.plot(x, y, marker, markersize=7, markerfacecolor=face, **style)
        elif label != DASHES:
            width = _box_width(len(label))
            corner = x - width / 2, y - _BOX / 2
            box = Rectangle(corner, width, _BOX, lw=0.8, zorder=3, fc=_COLOURS[kind], ec=_INK)
            axes.add_patch(box)
            _write(axes, x, y, label)


def plot(circuit: Circuit, width: float = 12.0) -> Figure:
    """Return a Matplotlib figure of the circuit, wrapped to `width` inches.

    It needs the `plot` extra. A notebook shows a circuit of up to 400 gates and wires by itself.

    >>> figure = qt.plot(qt.Circuit(2).h(0).cx(0, 1))
    """
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError("plot needs matplotlib, which the extra `plot` installs")
    from matplotlib.figure import Figure

    names, columns = arrange(circuit)
    if not width >= 2:
        raise ValueError(f"plot: the width must be at least 2 inches; got {width}")
    if (size := len(circuit._recorded) + len(names)) > MOST_PLOTTED:
        raise ValueError(f"plot: takes {MOST_PLOTTED} gates and wires, and not {size}; use draw")
    margin = _box_width(max(map(len, names))) + _GAP
    widths = [_box_width(label_width(column)) + _GAP for column in columns]
    lines = wrap(widths, width - margin - 3 * _GAP)
    lengths = [margin + _GAP + max(sum(widths[i] for i in line), _BOX) for line in lines]
    pitch = (len(names) + 0.7) * _ROW
    figure = Figure((max(lengths) + 2 * _GAP, len(lines) * pitch - 0.5 * _ROW), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(0, figure.get_figwidth()), ylim=(figure.get_figheight(), 0))
    axes.set_axis_off()
    for index, (line, length) in enumerate(zip(lines, lengths, strict=True)):
        top, x = index * pitch + 0.6 * _ROW, margin + _GAP / 2
        for row, name in enumerate(names):
            y = top + row * _ROW
            _write(axes, margin - _GAP, y, name, "right")
            for offset in (0,) if row < circuit.n_wires else (-0.015, 0.015):
                axes.plot([margin, length], [y + offset] * 2, color=_INK, linewidth=0.8, zorder=1)
            if line is not lines[-1]:
                _write(axes, length + _GAP / 2, y, "»")
        for column in line:
            for element in columns[column]:
                _draw_element(axes, element, x + widths[column] / 2, top)
            x += widths[column]
    return figure


def _is_small(circuit: Circuit) -> bool:
    return len(circuit._recorded) + circuit.n_wires <= MOST_SHOWN


def _as_svg(circuit: Circuit) -> str | None:
    if not _is_small(circuit) or find_spec("matplotlib") is None:
        return None
    plot(circuit).savefig(file := io.StringIO(), format="svg")
    return file.getvalue()


def _as_text(circuit: Circuit, printer: Any, _: bool) -> None:
    printer.text(draw(circuit) if _is_small(circuit) else repr(circuit))


# IPython's display hooks are attached here, because qtorch/circuit may not import qtorch/drawing.
Circuit._repr_svg_, Circuit._repr_pretty_ = _as_svg, _as_text  # type: ignore[attr-defined]
