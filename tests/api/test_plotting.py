"""Figures in an author's own axes, size and style."""

import re
import warnings

import matplotlib
import numpy as np
import pandas as pd
import pytest
import tiny
from drawing import drawn, has_data
from matplotlib.figure import Figure
from matplotlib.text import Text

import anchorlens as al
from anchorlens.core.errors import AnchorlensError


@pytest.fixture(scope="module")
def study(model_of):
    rows = tiny.answered(120)
    return al.run(model_of(), {"One": rows[::2], "Two": rows[1::2], "Unprobed": rows[:3]}, progress=False)


PLOTS = {
    "delta_p": lambda study: study.plot_delta_p,
    "accuracy": lambda study: lambda **options: al.plot_accuracy({"a": study, "b": study}, **options),
    "auc": lambda study: lambda **options: study.plot_control("auc", **options),
    "sources": lambda study: study.sources().plot,
    "sweep": lambda study: study.knockout(limit=20).plot,
    "heads": lambda study: study.heads(limit=12, top=2, datasets="Two").plot,
    "causal": lambda study: study.causal_trace(limit=6, draws=1, datasets="Two").plot,
    "detectors": lambda study: study.detect("length").plot,
    "scores": lambda study: study.trace(question="Who is it?", answer="Ann", dataset="Two").plot_scores,
}


def texts(figure):
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text().strip()]


@pytest.mark.filterwarnings("ignore:.*held-out AUC")
@pytest.mark.parametrize("name", PLOTS)
def test_every_plot_takes_axes_sets_and_a_size(study, name):
    plot = PLOTS[name](study)
    narrow = plot(figsize=3.25, datasets=["Two"])
    narrow.draw_without_rendering()
    assert narrow.get_figwidth() == 3.25
    assert min(text.get_fontsize() for text in texts(narrow)) >= 7
    assert not any(re.search(r"\bOne\b", text.get_text()) for text in texts(narrow))
    boxes = [part.get_tightbbox() for part in (*narrow.axes, *narrow.legends)]
    for index, box in enumerate(boxes):
        assert narrow.bbox.padded(1).contains(*box.min) and narrow.bbox.padded(1).contains(*box.max)
        assert not any(box.padded(-1).overlaps(other) for other in boxes[:index])

    for count in {1, len(narrow.axes)}:
        figure = Figure(figsize=(9, 4))
        *ours, theirs = figure.subplots(1, count + 1)
        assert plot(ax=ours if count > 1 else ours[0], datasets="Two") is figure
        assert has_data(figure) == has_data(narrow) == (name != "sources")  # a random model has no signal
        assert sum(bool(axes.get_title()) for axes in figure.axes) == len(narrow.axes)
        assert not theirs.has_data()
        assert (figure.get_size_inches().tolist(), figure.legends, figure.texts) == ([9, 4], [], [])


@pytest.mark.parametrize("name", [name for name in PLOTS if name != "scores"])
def test_every_plot_of_a_study_is_split_by_a_column(study, name, monkeypatch):
    monkeypatch.setattr("anchorlens.api.plotting.draw", lambda chart, canvas: repr(chart))
    plot = PLOTS[name](study)
    halves = pd.Series(study.examples.index % 2, name="half")
    assert "half = 1" in plot(by=halves) and "half = 1" not in plot()


def test_a_set_keeps_its_numbers_and_colour_and_its_warning_is_not_lost(study):
    label = "A-Anchored (Two)"
    ax = Figure().subplots()
    whole = study.plot_delta_p().axes[0]
    with pytest.warns(UserWarning, match="Two: the probe's held-out AUC"):
        study.plot_delta_p(ax=ax, datasets="Two")
    np.testing.assert_array_equal(drawn(ax, label), drawn(whole, label))
    panels = [ax, whole, study.knockout(datasets="Two", limit=20).plot().axes[0]]
    lines = [line for axes in panels for line in axes.lines if "(Two)" in line.get_label()]
    assert len({line.get_color() for line in lines}) == 1


def test_the_users_style_wins_and_stays(study):
    style = {"font.size": 14, "lines.linewidth": 3, "font.family": "serif", "figure.figsize": (5, 3)}
    style["axes.prop_cycle"] = matplotlib.cycler(color=["#111111", "#222222", "#333333"])
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        before = dict(dict.items(matplotlib.rcParams))
        (axes,) = study.plot_accuracy().axes
        assert dict(dict.items(matplotlib.rcParams)) == before
    label = axes.xaxis.label
    assert (label.get_fontsize(), label.get_fontfamily()[0], axes.figure.get_figwidth()) == (14, "serif", 5)
    assert {(line.get_linewidth(), line.get_color()) for line in axes.lines} == {
        (3, "#111111"),
        (3, "#222222"),
    }


def test_more_than_six_sets_get_a_panel_each(study):
    letters = pd.Series(list("abcd" * 31)[:123], name="k")
    figure = study.plot_control("flip_rates", by=letters, datasets=["One", "Two"])
    assert len(figure.axes) == 16
    assert figure.axes[3].get_title().startswith("One, k = b")
    rows = study.examples[letters == "b"].query("dataset == 'One'")[["dataset", "id"]]
    expected = study.effects.merge(rows).query("condition == 'random'").groupby("layer")["delta_p"].mean()
    np.testing.assert_allclose(drawn(figure.axes[3], "Random knockout (One, k = b)"), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ax": "left"}, "Matplotlib axes"),
        ({"ax": Figure().subplots(2)}, "1 panel"),
        ({"ax": Figure().subplots(), "figsize": 3}, "not both"),
        ({"figsize": (3, -1)}, "width, height"),
        ({"datasets": "Three"}, "'One', 'Two'"),
    ],
)
def test_bad_options_are_named(study, options, message):
    with pytest.raises(AnchorlensError, match=message):
        study.plot_delta_p(**options)
