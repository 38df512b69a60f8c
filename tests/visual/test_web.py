"""Matplotlib and the report's script are given the same numbers for one chart."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

from anchorlens.visual.building import PATHWAYS, empty_chart, exact_series, line_panel, point_panel
from anchorlens.visual.canvas import Canvas
from anchorlens.visual.chart import Arrangement, Axis, Chart, HeatMap, Histogram, LinePanel, Style, Ticks
from anchorlens.visual.drawing import draw
from anchorlens.visual.web import web_chart

SETS = ("a", "b", "not shown")
TABLE = pd.DataFrame(
    {
        "dataset": ["b"] * 4 + ["a"] * 4,
        "pathway": ["Q"] * 4 + ["A"] * 4,
        "layer": [0, 1, 2, 3] * 2,
        "score": [2, 3, np.nan, 5, 1, 1.5, 2.5, 4],
        "score_low": [1, 2, -50, 4, 0.5, 1, np.nan, 3],
        "score_high": [3, 4, 50, 6, 2, 2, 60, 5],
        "n": 10,
    }
)


def lines(table=TABLE, **options):
    options = {"y": Axis("Score"), "by": "pathway", "styles": PATHWAYS} | options
    return line_panel("Lines", table, "score", **options)


def flat_line(height):
    return LinePanel("Flat", series=[exact_series("a", Style(), [0, 1], [height, height])])


LINES = lines(levels=[0])
HIGH_LINES = lines(TABLE.assign(score=TABLE["score"] + 100))
POINTS = point_panel(
    "Points", TABLE, "score", x=Axis("Score"), by="layer", rows={0: "First", 3: "Last"}, levels=[-1]
)
HISTOGRAM = Histogram("Counts", series=[exact_series("a", PATHWAYS["Q"], [1, 3], [4, 7])], edges=[0, 2, 4])
HEAT_MAP = HeatMap(
    "Cells",
    y=Axis("Row", ticks=Ticks(["Top", "Bottom"])),
    values=np.array([[0.5, np.nan, -1], [2, 0, 1]]),
    value_label="Effect",
    value_limits=(-2, 2),
    first_row_on_top=True,
    dataset="b",
)


def both(chart):
    """The chart's Matplotlib axes, and its panels as the report's script reads them."""
    content = json.loads(json.dumps(web_chart(chart, SETS), allow_nan=False))
    return draw(chart, Canvas(sets=SETS)).axes, content["panels"]


def array(numbers):
    return np.array(numbers, dtype=float)


def test_lines_have_the_same_values_gaps_bands_colours_and_reference_line():
    (axes,), (panel,) = both(Chart([LINES]))
    *drawn_lines, reference = axes.lines
    bands = [band for band in axes.collections if band.get_facecolor().size]
    assert [series["value"] for series in panel["series"]] == [[2, 3, None, 5], [1, 1.5, 2.5, 4]]
    for line, band, series in zip(drawn_lines, bands, panel["series"], strict=True):
        assert line.get_label() == f"{series['label']} ({series['set']})"
        assert to_hex(line.get_color()) == series["colour"]
        assert line.is_dashed() == bool(series["dash"])
        np.testing.assert_array_equal(line.get_xydata().T, array([series["steps"], series["value"]]))
        estimates = array([series["value"], series["low"], series["high"]])
        complete = estimates[:, np.isfinite(estimates).all(axis=0)]
        band_edges = {height for path in band.get_paths() for height in path.vertices[:, 1]}
        assert band_edges == set(complete[1:].ravel())
    assert list(reference.get_ydata()) == [0, 0]
    assert panel["levels"] == [0]


def test_points_have_the_same_places_intervals_and_row_names():
    (axes,), (panel,) = both(Chart([POINTS]))
    *drawn_points, reference = axes.lines
    assert [series["value"] for series in panel["series"]] == [[2, 5], [1, 4]]
    for points, bars, series in zip(drawn_points, axes.collections, panel["series"], strict=True):
        np.testing.assert_allclose(points.get_xydata().T, [series["value"], series["steps"]])
        np.testing.assert_allclose(array(bars.get_segments())[..., 0].T, [series["low"], series["high"]])
    assert [label.get_text() for label in axes.get_yticklabels()] == panel["rows"] == ["First", "Last"]
    assert list(reference.get_xdata()) == [-1, -1]
    assert panel["levels"] == [-1]


def test_a_histogram_has_the_same_counts():
    (axes,), (panel,) = both(Chart([HISTOGRAM]))
    assert axes.patches[0].get_data().values.tolist() == panel["series"][0]["value"] == [4, 7]


def test_a_heat_map_has_the_same_cells_and_scale():
    (axes,), (panel,) = both(Chart([HEAT_MAP]))
    (image,) = axes.images
    cells = panel["cells"]
    np.testing.assert_array_equal(image.get_array().filled(np.nan), array(cells["values"]))
    assert cells["values"][0] == [0.5, None, -1]
    assert list(image.get_clim()) == cells["limits"] == [-2, 2]
    assert image.colorbar.ax.get_ylabel() == cells["label"] == "Effect"
    assert [label.get_text() for label in axes.get_yticklabels()] == panel["y"]["names"] == ["Top", "Bottom"]


LIMITS = {
    "each kind": Chart([LINES, POINTS, HISTOGRAM, HEAT_MAP, replace(HEAT_MAP, first_row_on_top=False)]),
    "one end given": Chart([lines(y=Axis(limits=(None, 5))), replace(POINTS, x=Axis(limits=(-9, None)))]),
    "level in the margin": Chart([lines(levels=[0.4])]),
    "shared": Chart([LINES, HIGH_LINES, LinePanel("Empty")], arrangement=Arrangement(share_y=True)),
    "grouped": Chart([replace(LINES, y_group="g"), LINES, replace(HIGH_LINES, y_group="g")]),
    "flat": Chart([flat_line(0), flat_line(-3)]),
    "shaded": Chart([replace(flat_line(1), shaded=[1])]),
}


@pytest.mark.parametrize("name", LIMITS)
def test_open_limits_are_fitted_as_matplotlib_fits_them(name):
    all_axes, panels = both(LIMITS[name])
    for axes, panel in zip(all_axes, panels, strict=True):
        assert panel["x"]["limits"] == pytest.approx(axes.get_xlim())
        assert panel["y"]["limits"] == pytest.approx(axes.get_ylim())


def test_a_panels_set_is_the_one_that_it_names_whatever_its_title():
    panels = web_chart(Chart([HEAT_MAP, replace(LINES, title="a: lines")]), SETS)["panels"]
    assert [panel["set"] for panel in panels] == ["b", None]


def test_an_empty_panel_says_the_same_reason():
    (axes,), (panel,) = both(empty_chart("Title", "No rows."))
    assert axes.texts[0].get_text() == panel["why"] == "No rows."
    assert web_chart(Chart([LINES]), SETS)["panels"][0]["why"] == ""
