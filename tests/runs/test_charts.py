import re
from xml.etree import ElementTree

import numpy as np
import pytest

from fedmerit.core.charts import Chart, line_chart, pen, point_chart, ticks
from fedmerit.validation.report import charts


def number(label):
    return float(label.replace("\N{MINUS SIGN}", "-").replace(",", ""))


def read_back(svg):
    """Each shape's runs of points, as a reader finds them from the tick labels."""
    root = ElementTree.fromstring(svg)
    labels = [own for own in root.iter("text") if re.search(r"^\W?\d", own.text)]
    scales = []
    for axis, anchor in (("x", None), ("y", "end")):
        own = [label for label in labels if label.get("text-anchor") == anchor]
        places, values = [float(one.get(axis)) for one in own], [number(one.text) for one in own]
        scales.append(np.polynomial.Polynomial.fit(places, values, 1))

    def values_of(run):
        xs, ys = np.array([point.split(",") for point in run.split("m")[0].split("L")], float).T
        return np.column_stack([scales[0](xs), scales[1](ys)])

    return [list(map(values_of, path.get("d").split("M")[1:])) for path in root.find("g")]


@pytest.mark.parametrize("seed", range(40))
def test_a_line_lies_where_the_axes_say(seed):
    random = np.random.default_rng(seed)
    scales = 10.0 ** random.integers(-8, 12, 2)
    points = (random.normal(size=(9, 2)) + random.choice([0, 3, -500], 2)) * scales
    ((found,),) = read_back(line_chart("a", [(pen(0), *points.T)], "x", "y"))
    assert (np.abs(found - points) <= 0.005 * np.ptp(points, axis=0)).all()


def test_a_missing_value_breaks_a_line_and_a_band():
    chart = Chart("a", "x", "y")
    chart.line(range(5), [1, 2, None, 4, 5], pen(0))
    chart.band(range(5), [0, 1, 2, None, 4], [2, 3, 4, 5, 6], pen(0))
    line, *bands = read_back(chart.svg())
    assert [own[:, 1].round().tolist() for own in line] == [[1, 2], [4, 5]]
    assert [own[:, 1].round().tolist() for (own,) in bands] == [[0, 1, 2, 4, 3, 2], [4, 6]]


@pytest.mark.parametrize("values", [[0, 0], [0.3, 0.3], [-7e9, -7e9], [None, None], [1, np.inf]])
def test_a_line_with_no_spread_is_drawn_on_finite_axes(values):
    svg = line_chart("a", [(pen(0), [1, 2], values)], "Round", "y")
    assert "nan" not in svg and "inf" not in svg and ElementTree.fromstring(svg).tag == "svg"


def test_rounds_are_whole():
    assert list(ticks((0.9, 3.1), 7, are_whole=True)) == ["1", "2", "3"]


def test_labels_stay_text():
    svg = point_chart("a", [("<b>", pen(0), 1, 2)], "<i>", "&")
    assert {"<b>", "<i>", "&"} <= {own.text for own in ElementTree.fromstring(svg).iter("text")}


def test_no_line_crosses_thresholds_that_are_left_out_and_acting_on_all_is_exact():
    lines = [
        {"threshold": t, "net_benefit": 0.3 - 0.3 * t, "net_benefit_all": 0.3 - 0.7 * t / (1 - t)}
        | {"sensitivity": 1 - t, "specificity": t}
        for t in (0.02, 0.03, 0.05, 0.85, 0.9)
    ]
    results = {"task": "binary", "model": {}, "thresholds": lines}
    benefits, rates = (read_back(own["svg"]) for own in charts(results, {})["thresholds"])
    for runs in (benefits[0], rates[0], rates[2]):
        assert [own[:, 0].round(2).tolist() for own in runs] == [[0.02, 0.03, 0.05], [0.85, 0.9]]
    ((xs, ys),) = (own.T for own in benefits[2])
    assert np.interp(0, ys[::-1], xs[::-1]) == pytest.approx(0.3, abs=0.005)
