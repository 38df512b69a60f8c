import numpy as np
import pytest
from drawing import drawn, figure_of, has_data
from visual.synthetic import SETS, make_patches

from anchorlens.patching.anchored_patching import PatchSweep

TABLE = make_patches(SETS[:2], layers=4)
CURVES = PatchSweep.paired_curves(TABLE)


def means(query):
    return TABLE.query(f"dataset == 'PopQA' and {query}").groupby("patched_layer")["delta"].mean()


@pytest.mark.parametrize("span", ["question", "answer"])
def test_both_patches_share_a_panel_and_its_examples(span):
    probe, _ = figure_of(PatchSweep.curves_chart([("Model", CURVES)], SETS)).axes
    expected = means(f"readout == 'probe' and span == '{span}' and id not in ['0', '1']")
    np.testing.assert_allclose(drawn(probe, f"{span.capitalize()} patch (PopQA)"), expected)
    assert "n = 40 (PopQA), 40 (TriviaQA)" in probe.get_title()


def test_the_ceiling_is_marked_and_the_answer_readout_is_named():
    probe, answer = figure_of(PatchSweep.curves_chart([("Model", CURVES)], SETS)).axes
    assert ["ceiling" in axes.get_title() for axes in (probe, answer)] == [True, False]
    assert probe.get_ylabel() == "ΔP (points)"
    assert "answer's" in answer.get_ylabel() and "ΔP" not in answer.get_ylabel()
    np.testing.assert_allclose(drawn(answer, "Question patch (PopQA)"), means("readout == 'answer'"))


def test_pathways_get_panels_and_not_lines():
    q, a = figure_of(
        PatchSweep.curves_chart([("", CURVES.query("readout == 'probe'"))], SETS, by_pathway=True)
    ).axes
    assert (q.get_title()[:10], a.get_title()[:10]) == ("Q-anchored", "A-anchored")
    expected = means("span == 'answer' and pathway == 'A' and id != '0'")
    np.testing.assert_allclose(drawn(a, "Answer patch (PopQA)"), expected)
    assert q.get_ylim() == a.get_ylim()


def test_no_rows_give_a_reason():
    figure = figure_of(PatchSweep.curves_chart([("", CURVES.iloc[:0])], SETS))
    assert not has_data(figure) and figure.axes[0].texts
