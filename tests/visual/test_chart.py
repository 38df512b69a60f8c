"""A chart as a value, and the helpers that build one. No builder of the package is used here."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from drawing import drawn, figure_of
from matplotlib.figure import Figure

from anchorlens.visual.building import empty_chart, line_panel, sets_in, split_legend
from anchorlens.visual.canvas import Canvas
from anchorlens.visual.chart import DASHED, Arrangement, Axis, Chart, Style
from anchorlens.visual.drawing import draw

TABLE = pd.DataFrame({"dataset": ["b", "b", "a", "a"], "layer": [1, 0, 0, 1], "entropy": [4, 3, 1, 2.0]})
TABLE = TABLE.assign(entropy_low=TABLE["entropy"] - 0.5, entropy_high=TABLE["entropy"] + 0.25)


def entropy_chart(table=TABLE, **options):
    panel = line_panel("Entropy by layer", table, "entropy", y=Axis("Entropy (nats)"), **options)
    return Chart([panel], legend=split_legend(sets_in(table)))


def test_the_simplest_chart_has_a_line_a_band_and_a_key_for_each_set():
    figure = figure_of(entropy_chart())
    (axes,) = figure.axes
    assert drawn(axes, "b").tolist() == [3, 4]
    assert drawn(axes, "a").tolist() == [1, 2]
    band_edges = [set(band.get_paths()[0].vertices[:, 1]) for band in axes.collections]
    assert band_edges == [{2.5, 3.25, 3.5, 4.25}, {0.5, 1.25, 1.5, 2.25}]
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["b", "a"]
    assert [key.get_color() for key in legend.legend_handles] == [line.get_color() for line in axes.lines]


def test_a_mistyped_column_is_an_error_and_not_an_empty_panel():
    with pytest.raises(KeyError, match="entopy"):
        line_panel("Entropy", TABLE, "entopy", y=Axis())


def test_a_set_has_the_same_colour_whether_the_canvas_or_the_chart_names_the_others():
    def colour_of_b(chart, canvas):
        return draw(chart, canvas).axes[0].lines[0].get_color()

    only_b = entropy_chart(TABLE[TABLE["dataset"] == "b"])
    beside_a = colour_of_b(entropy_chart(), Canvas())
    assert colour_of_b(only_b, Canvas(sets=("a", "b"))) == beside_a
    assert colour_of_b(replace(only_b, sets=["a"]), Canvas()) == beside_a
    assert colour_of_b(only_b, Canvas()) != beside_a


def test_notes_are_appended_and_are_warnings_where_the_size_is_fixed():
    first = entropy_chart().with_notes(["First."])
    both = first.with_notes(["Second."])
    assert first.notes == ("First.",)
    assert [text.get_text() for text in figure_of(both).texts] == ["First.\nSecond."]
    with pytest.warns(UserWarning) as caught:
        figure = draw(both, Canvas(width=3.25))
    assert [str(warning.message) for warning in caught] == ["First.", "Second."]
    assert figure.texts == []


def test_an_empty_chart_says_why_in_each_of_the_users_axes():
    all_axes = tuple(Figure().subplots(1, 2))
    draw(empty_chart("Title", "No rows."), Canvas(all_axes))
    assert [axes.texts[0].get_text() for axes in all_axes] == ["No rows.", "No rows."]


def test_the_digest_changes_with_any_part_of_the_chart():
    chart = entropy_chart()
    (panel,) = chart.panels
    series = panel.series[0]

    def with_series(**changes):
        changed_series = [replace(series, **changes), *panel.series[1:]]
        return replace(chart, panels=[replace(panel, series=changed_series)])

    variants = [
        chart,
        chart.with_notes(["A note."]),
        replace(chart, sets=["c"]),
        replace(chart, colours={"a": "#000000"}),
        replace(chart, legend=split_legend(["a"])),
        replace(chart, arrangement=Arrangement(share_y=True)),
        entropy_chart(levels=[0]),
        entropy_chart(x_label="Depth"),
        with_series(high=np.nextafter(series.high, np.inf)),
        with_series(style=Style(dashes=DASHED)),
    ]
    assert len({variant.digest() for variant in variants}) == len(variants)


def test_the_digest_depends_only_on_what_the_chart_holds():
    chart = entropy_chart()
    assert entropy_chart(TABLE.iloc[[1, 0, 3, 2]].convert_dtypes()).digest() == chart.digest()
    assert replace(chart, panels=tuple(chart.panels)).digest() == chart.digest()
