import io
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from drawing import figure_of
from visual.synthetic import EXTRA_CONDITIONS, HOSTILE, SETS, make_controls, make_curves, make_extras, product

from anchorlens.analysis import answer_only, control_charts, idk, saliency, token_patch
from anchorlens.analysis.curves import accuracy_chart, delta_p_chart
from anchorlens.core.errors import AnchorlensError
from anchorlens.detectors import compare
from anchorlens.patching import prompt_charts

CURVES = make_curves(conditions=EXTRA_CONDITIONS)
CONTROLS = make_controls()
EXTRAS = make_extras()
MAIN = {"condition": "knockout", "grouped_by": "knockout", "verdict": "all"}


def line(axes, label):
    (labelled,) = [candidate for candidate in axes.lines if candidate.get_label() == label]
    return labelled


def rows(table, **where):
    return table[(table[list(where)] == pd.Series(where)).all(axis=1)]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts() if text.get_text().strip()]


def notes(axes):
    return " ".join(text.get_text().replace("\n", " ") for text in axes.texts)


@pytest.mark.parametrize(
    ("build", "column", "options", "label"),
    [
        (delta_p_chart, "delta_p", {}, "Q-Anchored"),
        (delta_p_chart, "delta_p", {"verdict": "wrong", "condition": "answer_only"}, "Q-Anchored"),
        (delta_p_chart, "delta_p", {"condition": "random", "grouped_by": "random"}, "Flipped"),
        (accuracy_chart, "accuracy", {}, "Q-Anchored"),
    ],
)
def test_main_figures_draw_the_chosen_rows_in_any_row_order(build, column, options, label):
    figure = figure_of(build([("model", CURVES.sample(frac=1, random_state=0))], **options))
    expected = rows(CURVES, **(MAIN | options), dataset="NQ", pathway="Q")
    np.testing.assert_array_equal(
        line(figure.axes[0], f"{label} (NQ)").get_xydata(), expected[["layer", column]]
    )
    edges = np.concatenate([band.get_paths()[0].vertices[:, 1] for band in figure.axes[0].collections])
    assert np.isin(expected[[f"{column}_low", f"{column}_high"]], edges).all()


def test_sets_keep_their_colour_across_panels_and_pathways_their_style():
    figure = figure_of(delta_p_chart([("a", CURVES), ("b", make_curves(SETS[:1:-1]))]))
    first, second = figure.axes
    assert legend(figure) == [f"{pathway}-Anchored ({name})" for name in SETS for pathway in "QA"]
    assert len({line(first, f"Q-Anchored ({name})").get_color() for name in SETS}) == 4
    solid, dashed = line(first, "Q-Anchored (NQ)"), line(second, "A-Anchored (NQ)")
    assert solid.get_color() == dashed.get_color()
    assert (solid.is_dashed(), dashed.is_dashed()) == (False, True)
    assert (first.get_xlabel(), first.get_ylabel(), second.get_title()) == ("Layer", "ΔP (points)", "b")


def test_missing_estimates_and_missing_rows_are_gaps_and_a_lone_point_is_marked():
    curves = make_curves(["NQ"], layers=6).convert_dtypes()
    curves.loc[curves["layer"] == 2, "delta_p"] = pd.NA
    curves = curves[(curves["layer"] != 4) | (curves["pathway"] != "Q")]
    drawn = line(figure_of(delta_p_chart([("model", curves)])).axes[0], "Q-Anchored (NQ)")
    assert np.flatnonzero(np.isnan(drawn.get_ydata())).tolist() == [2, 4]
    assert np.flatnonzero(drawn.get_markevery()).tolist() == [3, 5]
    assert drawn.get_marker() == "o"


def test_a_tiny_group_has_no_flip_rate():
    curves = CURVES.assign(delta_p=CURVES["delta_p"].mask(CURVES["layer"] == 3))
    drawn = line(figure_of(token_patch.token_patch_chart(curves)).axes[0], "Q-Anchored (NQ)")
    assert np.flatnonzero(np.isnan(drawn.get_ydata())).tolist() == [3]


@pytest.mark.parametrize(
    ("curves", "options", "reason"),
    [
        (pd.DataFrame(), {}, "No data set has a probe"),
        (CURVES.iloc[:0], {}, "No data set has a probe"),
        (CURVES.assign(delta_p=np.nan), {}, "too small"),
        (make_curves(), {"condition": "answer_only"}, "no results for the condition 'answer_only'"),
    ],
)
def test_an_empty_panel_says_why(curves, options, reason):
    assert reason in notes(figure_of(delta_p_chart([("model", curves)], **options)).axes[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition": "nockout"}, "'knockout', 'random'"),
        ({"verdict": "true"}, "'all', 'right', 'wrong'"),
        ({"grouped_by": "early"}, "'knockout', 'random'"),
    ],
)
def test_bad_options_name_the_valid_ones(options, message):
    with pytest.raises(AnchorlensError, match=message):
        delta_p_chart([("model", CURVES)], **options)


@pytest.mark.parametrize("panels", [1, 3, 5, 7])
def test_nothing_is_cut_off_and_the_legend_covers_no_panel(panels):
    curves = make_curves([*SETS, "a set with rather a long name"], layers=80)
    figure = figure_of(
        delta_p_chart([("HuggingFaceTB/SmolLM2-135M-Instruct-and-then-some", curves)] * panels)
    )
    figure.draw_without_rendering()
    boxes = [axes.get_tightbbox() for axes in figure.axes] + [figure.legends[0].get_window_extent()]
    for index, box in enumerate(boxes):
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
        assert not any(box.overlaps(other) for other in boxes[:index])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "mark"), [("png", b"PNG"), ("pdf", b"CIDFontType2"), ("svg", b"<svg")])
def test_users_text_is_not_maths_in_any_format_and_settings_stay(kind, mark):
    before = dict(dict.items(matplotlib.rcParams))
    figure = figure_of(delta_p_chart([("$x^$ 東京 \U0010fffd", make_curves(["$\\bad{$", "_hidden"]))]))
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=30)
    assert mark in image.getvalue()
    assert "Q-Anchored ($\\bad{$)" in legend(figure)
    assert figure.axes[0].get_title().endswith("\\U0010fffd")
    assert dict(dict.items(matplotlib.rcParams)) == before


@pytest.mark.full
def test_a_figure_shows_in_a_notebook_without_pyplot_or_torch():
    code = """
import sys
from IPython.core.formatters import DisplayFormatter
from anchorlens.visual import attention, building, canvas, drawing, web
chart = building.empty_chart("model", "No probe")
shown, _ = DisplayFormatter().format(drawing.draw(chart, canvas.Canvas()))
assert sorted(shown) == ["image/png", "text/plain"], shown
print(sorted({"matplotlib.pyplot", "torch", "circuitsvis"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


# The function, its table, and one line of it: the panel, the label, the column and which rows.
LINES = [
    (
        control_charts.flip_rates_chart,
        CURVES,
        0,
        "Random knockout",
        "flip_rate",
        MAIN | {"condition": "random", "pathway": "all"},
    ),
    (
        control_charts.by_verdict_chart,
        CURVES,
        5,
        "A-Anchored",
        "accuracy",
        MAIN | {"verdict": "wrong", "pathway": "A"},
    ),
    (control_charts.auc_chart, CONTROLS["auc"], 0, "Shuffled labels", "auc", {"predictor": "shuffled"}),
    (
        control_charts.agreement_chart,
        CONTROLS["agreement"],
        1,
        "With the next layer",
        "kappa",
        {"compared_with": "next_layer"},
    ),
    (
        control_charts.knowledge_chart,
        CONTROLS["knowledge"],
        1,
        "Q-Anchored",
        "value",
        {"measure": "log10_popularity", "pathway": "Q"},
    ),
    (
        control_charts.self_awareness_chart,
        CONTROLS["self_awareness"],
        0,
        "Pathway probe",
        "auc",
        {"predictor": "pathway_probe"},
    ),
    (
        token_patch.token_patch_chart,
        CURVES,
        3,
        "Q-Anchored",
        "flip_rate",
        MAIN | {"condition": "token_patch_random", "pathway": "Q"},
    ),
    (
        answer_only.answer_only_chart,
        CURVES,
        1,
        "A-Anchored",
        "delta_p",
        MAIN | {"condition": "answer_only", "pathway": "A"},
    ),
    (
        idk.idk_chart,
        CONTROLS["knowledge"],
        0,
        "A-Anchored",
        "value",
        {"measure": "idk_rate", "pathway": "A"},
    ),
]


@pytest.mark.parametrize("case", LINES, ids=lambda case: case[0].__name__)
def test_each_figure_draws_its_own_rows_and_says_why_when_it_has_none(case):
    build, table, panel, label, column, where = case
    drawn = line(figure_of(build(table)).axes[panel], f"{label} (NQ)")
    np.testing.assert_array_equal(drawn.get_ydata(), rows(table, dataset="NQ", **where)[column])
    assert notes(figure_of(build(table.iloc[:0])).axes[0])


def test_saliency_counts_every_example_of_the_layer():
    table = rows(EXTRAS["saliency"], dataset="NQ").copy()
    table.loc[table["id"] == "0", "saliency"] = 0
    (axes,) = figure_of(saliency.saliency_chart(table, layer=0)).axes
    counts = {patch.get_label(): patch.get_data().values.sum() for patch in axes.patches}
    expected = rows(table, layer=0).query("saliency > 0")["pathway"].value_counts()
    assert (counts["Q-Anchored"], counts["A-Anchored"]) == (expected["Q"], expected["A"])
    assert "1 at 0" in axes.get_xlabel()
    with pytest.raises(AnchorlensError, match="one of 0, 11"):
        saliency.saliency_chart(table, layer=4)


def test_detector_points_and_transfer_cells_sit_at_their_labels():
    _, gain = figure_of(compare.detectors_chart(EXTRAS["detectors"])).axes
    x, y = line(gain, "NQ").get_data()
    labels = [gain.figure.axes[0].get_yticklabels()[round(row)].get_text() for row in y]
    expected = rows(EXTRAS["detectors"], dataset="NQ").set_index("detector")["gain"]
    assert dict(zip(labels, x, strict=True)) == expected.to_dict()

    matrix = figure_of(compare.transfer_chart(EXTRAS["transfer"])).axes[1].images[0].get_array()
    cell = rows(EXTRAS["transfer"], detector="mixture", trained_on=SETS[0], tested_on=SETS[3])
    assert matrix[0, 3] == cell["auc"].item()


def test_patch_map_shows_the_change_and_the_tokens_as_typed():
    table = product(layer=[0, 4], position=range(3, 3 + len(HOSTILE)))
    table = table.assign(token=HOSTILE * 2, before=0.5, after=0.5)
    table.loc[(table["layer"] == 4) & (table["position"] == 5), "after"] = 0.25
    figure = figure_of(prompt_charts.patch_map_chart(table.iloc[1:], title="$x^$"))
    figure.draw_without_rendering()
    image = figure.axes[0].images[0]
    assert (image.get_array()[1, 2], image.get_clim()) == (-25, (-25, 25))
    assert image.get_array().mask[0, 0]
    assert [label.get_text().split()[0] for label in figure.axes[0].get_xticklabels()] == HOSTILE
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["0", "4"]


def test_one_prompts_curves_and_head_map():
    windows = pd.DataFrame({"layer": [2, 1], "first_layer": [1, 0], "last_layer": [3, 2], "before": 0.6})
    (axes,) = figure_of(prompt_charts.knockout_windows_chart(windows.assign(after=[0.1, 0.4]))).axes
    assert line(axes, "Knocked out").get_xydata().tolist() == [[1, 0.4], [2, 0.1]]
    assert "3 layers" in axes.get_title()

    scores = pd.DataFrame({"layer": [0, 1], "p_clean": 0.9, "p_after": [0.8, 0.2], "pathway": ["A", "Q"]})
    assert [
        patch.get_x() for patch in figure_of(prompt_charts.probe_scores_chart(scores)).axes[0].patches
    ] == [0.5]

    weights = np.arange(6).reshape(3, 2) / 10
    np.testing.assert_array_equal(
        figure_of(prompt_charts.head_map_chart(weights)).axes[0].images[0].get_array(), weights
    )
    with pytest.raises(AnchorlensError, match=r"\[layer, head\]"):
        prompt_charts.head_map_chart(weights[0])


@pytest.mark.parametrize("build", [token_patch.token_patch_chart, answer_only.answer_only_chart])
def test_an_experiment_s_legend_has_only_the_sets_that_it_ran_on(build):
    name = CURVES["dataset"].iloc[0]
    figure = figure_of(build(CURVES[(CURVES["dataset"] == name) | (CURVES["condition"] == "knockout")]))
    assert legend(figure) == [f"Q-Anchored ({name})", f"A-Anchored ({name})"]
    whole = figure_of(delta_p_chart([("Model", CURVES)], **MAIN))
    colours = [line(drawn.axes[0], f"Q-Anchored ({name})").get_color() for drawn in (figure, whole)]
    assert colours[0] == colours[1]
