"""Filling the HTML templates, and drawing their charts as inline SVG. All else is escaped.

A template lies beside its code and is named by its path, such as "fedmerit/payouts/payment.html".
It reaches that code through `load("package.module")`. Names stay in the page's own legends.
"""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from fedmerit.core.registry import load
from fedmerit.core.text import money, number, percent


def fill(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(**values).encode(errors="backslashreplace")


def template_text(name: str) -> str:
    package, _, path = name.partition("/")
    return files(package).joinpath(path).read_text("utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(template_text),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, percent=percent, money=money)
    # Only a study knows every option.
    environment.filters["worded"] = load("fedmerit.runs.study.titles:worded")
    environment.globals.update(load=load)
    return environment


if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe set, without its yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("solid", "dashed", "dotted")
MOST_LINES = len(_COLOURS) * len(_DASHES)
_DIGIT = 0.018  # Its width, as a share of a chart's.
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a94a0",
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebef",
}


@dataclass(frozen=True)
class Pen:
    colour: str
    dash: str = "solid"
    width: float = 1.5


OVERALL, GUIDE = Pen("#1c2530", width=2.4), Pen("#8a94a0", "dotted", 1)


def pen(index: int) -> Pen:
    return Pen(_COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)])


def line_chart(
    name: str,
    lines: Sequence[tuple[Pen, Sequence[float], Sequence[float | None]]],
    x_label: str,
    y_label: str,
) -> Markup:
    def draw(axes: "Axes") -> None:
        for style, xs, ys in lines:
            look: dict[str, Any] = {
                "color": style.colour,
                "linestyle": style.dash,
                "linewidth": style.width,
            }
            axes.plot(xs, np.array(ys, float), marker="o" if len(xs) == 1 else None, **look)
        if x_label == "Round":
            axes.locator_params("x", nbins=6, steps=None, integer=True, min_n_ticks=1)

    return chart(name, draw, x_label, y_label)


def point_chart(
    name: str, points: Sequence[tuple[str, Pen, float, float]], x_label: str, y_label: str
) -> Markup:
    """Each point has a short mark of our own. Points too close to tell apart share one label."""

    def draw(axes: "Axes") -> None:
        places = np.array([point[2:] for point in points])
        spans, labels = np.ptp(places, axis=0).clip(1e-9), dict[int, list[str]]()
        for index, (mark, style, x, y) in enumerate(points):
            axes.plot(x, y, "o", color=style.colour)
            is_near = (np.abs(places - places[index]) < (0.05, 0.07) * spans).all(axis=1)
            shared = labels.setdefault(next((i for i in labels if is_near[i]), index), [])
            if mark:
                shared.append(mark)
        for index, marks in labels.items():
            axes.annotate(
                ", ".join(marks), places[index], (0, 6), textcoords="offset points", ha="center"
            )
        axes.margins(0.15)
        axes.locator_params("x", nbins=5, steps=None)

    return chart(name, draw, x_label, y_label)


def _make_room(axes: "Axes") -> None:
    """For the longest tick labels. Measuring them would take a further drawing."""
    wide, high = (
        max(map(len, own.get_major_formatter().format_ticks(own.get_majorticklocs().tolist())))
        for own in (axes.xaxis, axes.yaxis)
    )
    left, right = 0.09 + _DIGIT * high, 0.99 - _DIGIT * wide / 2
    axes.figure.subplots_adjust(left=left, right=right, top=0.94, bottom=0.16)
    if len(axes.get_xticks()) > (fitting := (right - left) / (_DIGIT * (wide + 2))):
        axes.locator_params("x", nbins=max(2, int(fitting) - 1))


def chart(name: str, draw: Callable[["Axes"], None], x_label: str, y_label: str) -> Markup:
    """`name` must be unique in the page: it keeps the figures' element ids apart."""
    # Imported on use: it takes half a second, and most commands draw nothing.
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({**_STYLE, "svg.hashsalt": name})
        figure = Figure(figsize=(5, 3))
        draw(axes := figure.add_subplot(xlabel=x_label, ylabel=y_label))
        _make_room(axes)
        return _inline_svg(figure)


def _inline_svg(figure: "Figure") -> Markup:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    svg = text.getvalue()
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])
    return Markup(
        re.sub(r"font(-family)?: ([^;\"]*?)'DejaVu Sans'[^;\"]*", r"font\1: \2sans-serif", svg)
    )
