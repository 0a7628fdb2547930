"""The pages' charts, as inline SVG. Users' names stay in the page's own legends and captions.

Matplotlib would take longer to load and to draw these than a small study takes to train.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

import numpy as np
from markupsafe import Markup

from fedmerit.core.pages import fill

# Okabe and Ito's colour-blind-safe set, without its yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = {"solid": "", "dashed": "5.5 2.4", "dotted": "1.5 2.5"}
MOST_LINES = len(_COLOURS) * len(_DASHES)
# In points. A digit is at most this wide.
_WIDTH, _HEIGHT, _DIGIT = 360, 216, 6.5
_MARKERS = {
    "dot": "m-1.7,0a1.7,1.7 0 1 0 3.4,0a1.7,1.7 0 1 0-3.4,0",
    "circle": "m-3.2,0a3.2,3.2 0 1 0 6.4,0a3.2,3.2 0 1 0-6.4,0",
    "square": "m-3,-3h6v6h-6z",
    "triangle": "m0,-3.5l3.5,7h-7z",
}
Marker = Literal["dot", "circle", "square", "triangle"]
Span = tuple[float, float]


@dataclass(frozen=True)
class Pen:
    colour: str
    dash: str = "solid"
    width: float = 1.5


OVERALL, GUIDE = Pen("#1c2530", width=2.4), Pen("#8a94a0", "dotted", 1)


def pen(index: int) -> Pen:
    return Pen(_COLOURS[index % len(_COLOURS)], [*_DASHES][index // len(_COLOURS) % len(_DASHES)])


@dataclass(frozen=True)
class _Shape:
    """`points` are `[2, count]`. NaN breaks a line, and an infinite one lies on the frame."""

    kind: Literal["line", "band", "text"] | Marker
    pen: Pen
    points: np.ndarray
    label: str = ""


@dataclass
class Chart:
    """An axis with no given span fits what is drawn, with a `margin` as a share of that.

    Attributes:
        name: Unique in the page.
        has_diagonal: Both axes then have one span, and a guide shows where they are equal.
    """

    name: str
    x_label: str
    y_label: str
    margin: float = 0.05
    x_span: Span | None = None
    y_span: Span | None = None
    has_diagonal: bool = False
    _shapes: list[_Shape] = field(default_factory=list, init=False)

    def line(self, xs: Any, ys: Any, style: Pen, label: str = "") -> None:
        self._shapes.append(_Shape("line", style, np.array([xs, ys], float), label))

    def points(self, xs: Any, ys: Any, style: Pen, marker: Marker, label: str = "") -> None:
        self._shapes.append(_Shape(marker, style, np.array([xs, ys], float), label))

    def band(self, xs: Any, lows: Any, highs: Any, style: Pen) -> None:
        edges = np.array([xs, lows, highs], float)
        for own in _unbroken(edges):
            outline = np.hstack([own[[0, 1]], own[[0, 2], ::-1]])
            self._shapes.append(_Shape("band", style, outline))

    def across(self, y: float, style: Pen, label: str = "") -> None:
        self.line([-np.inf, np.inf], [y, y], style, label)

    def upright(self, x: float, style: Pen) -> None:
        self.line([x, x], [-np.inf, np.inf], style)

    def text(self, x: float, y: float, text: str) -> None:
        self._shapes.append(_Shape("text", OVERALL, np.array([[x], [y]]), text))

    def svg(self) -> Markup:
        shapes, (xs, ys) = self._shapes, self._spans()
        if self.has_diagonal:
            shapes = [_Shape("line", GUIDE, np.array([xs, ys])), *shapes]
        named = [own for own in shapes if own.label and own.kind != "text"]
        y_ticks = ticks(ys, 7)
        left = 26 + _DIGIT * max(map(len, y_ticks))
        top, bottom = 24 if named else 10, _HEIGHT - 36
        for most in range(7, 1, -1):
            x_ticks = ticks(xs, most, self.x_label == "Round")
            right = _WIDTH - 4 - _DIGIT * (longest := max(map(len, x_ticks))) / 2
            if (len(x_ticks) + 1) * _DIGIT * (longest + 1) <= right - left:
                break

        def placed(points: np.ndarray) -> np.ndarray:
            shares = (points - np.c_[[xs[0], ys[0]]]) / np.c_[np.ptp([xs, ys], axis=1)]
            shares = np.where(np.isinf(shares), shares > 0, shares)
            return np.c_[[left, bottom]] + shares * np.c_[[right - left, top - bottom]]

        def along(axis: int, marks: dict[str, float]) -> dict[str, float]:
            places = placed(np.array([[*marks.values()]] * 2))[axis]
            return dict(zip(marks, places.round(1).tolist(), strict=True))

        keys, start = [], left
        for own in named:
            sample = [[start, start + 16], [9, 9]] if own.kind == "line" else [[start + 8], [9]]
            keys.append((start + 20, _drawn(replace(own, points=np.array(sample)))))
            start += 26 + 0.85 * _DIGIT * len(own.label)
        page = fill(
            "fedmerit/core/chart.svg",
            chart=self,
            size=(_WIDTH, _HEIGHT),
            frame={"left": left, "right": right, "top": top, "bottom": bottom},
            x_ticks=along(0, x_ticks),
            y_ticks=along(1, y_ticks),
            shapes=[_drawn(replace(own, points=placed(own.points))) for own in shapes],
            keys=keys,
        )
        return Markup(page.decode())

    def _spans(self) -> list[Span]:
        points = np.hstack([np.empty((2, 0)), *(own.points for own in self._shapes)])
        points = points[:, ~np.isnan(points).any(axis=0)]
        if self.has_diagonal:
            return [_span(points, self.margin)] * 2
        given = zip((self.x_span, self.y_span), points, strict=True)
        return [span or _span(values, self.margin) for span, values in given]


def _span(values: np.ndarray, margin: float) -> Span:
    if not (values := values[np.isfinite(values)]).size:
        return 0, 1
    low, high = float(values.min()), float(values.max())
    is_flat = high - low <= 1e-9 * abs(high)
    room = (0.05 * abs(high) or 0.05) if is_flat else margin * (high - low)
    return low - room, high + room


def ticks(span: Span, most: int, are_whole: bool = False) -> dict[str, float]:
    """Round values within the span, under their labels, with up to `most` steps between its ends.

    >>> list(ticks((-0.02, 0.31), 4)), list(ticks((0, 3e9), 2))
    (['0.0', '0.1', '0.2', '0.3'], ['0', '2e+09'])
    """
    least = max((span[1] - span[0]) / most, are_whole)
    power = math.floor(math.log10(least))
    size = next(size for size in (1, 2, 5, 10) if size * 10.0**power >= least)
    step, power = size * 10.0**power, power + (size == 10)
    counts = range(math.ceil(span[0] / step), math.floor(span[1] / step) + 1)
    # One label gives no scale.
    if len(counts) < 2 and not (are_whole and step == 1):
        return ticks(span, 2 * most)
    top = math.floor(math.log10(max(map(abs, span))))
    form = f",.{max(0, -power)}f" if -5 < top < 7 else f".{max(1, top - power + 1)}g"
    return {
        format(count * step, form).replace("-", "\N{MINUS SIGN}"): count * step for count in counts
    }


def _unbroken(points: np.ndarray) -> list[np.ndarray]:
    runs = groupby(points.T, lambda point: np.isnan(point).any())
    return [np.transpose(list(own)) for is_gap, own in runs if not is_gap]


def _drawn(shape: _Shape) -> dict[str, Any]:
    runs = [[f"{x:.1f},{y:.1f}" for x, y in own.T.tolist()] for own in _unbroken(shape.points)]
    if marker := _MARKERS.get(shape.kind):
        path = "".join(f"M{point}{marker}" for own in runs for point in own)
    else:
        path = "".join("M" + "L".join(own) for own in runs)
    return vars(shape) | {"path": path, "dashes": _DASHES[shape.pen.dash]}


def line_chart(
    name: str,
    lines: Sequence[tuple[Pen, Sequence[float], Sequence[float | None]]],
    x_label: str,
    y_label: str,
) -> Markup:
    chart = Chart(name, x_label, y_label)
    for style, xs, ys in lines:
        if len(xs) == 1:
            chart.points(xs, ys, style, "circle")
        else:
            chart.line(xs, ys, style)
    return chart.svg()


def point_chart(
    name: str, points: Sequence[tuple[str, Pen, float, float]], x_label: str, y_label: str
) -> Markup:
    """Each point has a short mark of our own. Points too close to tell apart share one label."""
    chart, places = Chart(name, x_label, y_label, 0.15), np.array([own[2:] for own in points])
    spans, labels = np.ptp(places, axis=0).clip(1e-9), dict[int, list[str]]()
    for index, (mark, style, x, y) in enumerate(points):
        chart.points([x], [y], style, "circle")
        is_near = (np.abs(places - places[index]) < (0.05, 0.07) * spans).all(axis=1)
        shared = labels.setdefault(next((i for i in labels if is_near[i]), index), [])
        if mark:
            shared.append(mark)
    for index, marks in labels.items():
        chart.text(*points[index][2:], ", ".join(marks))
    return chart.svg()
