"""The user's own columns stay in a study, and split its figures."""

import numpy as np
import pandas as pd
import pytest
import tiny
from drawing import drawn, has_data
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.core.errors import AnchorlensError
from anchorlens.stats.baselines import free_baselines

ROWS = [
    row
    | {
        "kind": ["supporting", "misleading"][at // 2 % 2],
        "year": 1990 + at,
        "fold": "x",
        "tags": ["a"],
        "mixed": [1, "a"][at % 2],
    }
    for at, row in enumerate(tiny.answered(120))
]


@pytest.fixture(scope="module")
def study(model_of):
    return al.run(model_of(), {"Tiny": ROWS}, progress=False)


def test_they_survive_the_folder_relabelling_and_a_second_run(model_of, tmp_path, quick_pictures):
    def own(table):
        return table[["kind", "year", "user_fold", "tags", "mixed"]].iloc[3].tolist()

    options = {"out": tmp_path / "a", "progress": False, "sources": False}
    bare = al.run(model_of(), {"Tiny": tiny.answered(60)}, **options)
    al.run(model_of(), {"Tiny": ROWS[:60]}, **options)  # the same run, since they change no number
    opened = al.load(tmp_path / "a", model=model_of(), progress=False)
    assert opened.effects.equals(bare.effects)
    fixed = opened.relabel([{"id": opened.examples["id"][0], "correct": not opened.examples["correct"][0]}])
    again = al.run(model_of(), opened.examples, progress=False, sources=False)
    labelled = al.label(ROWS[:4], reader="rules", progress=False)
    for table in (opened.examples, fixed.examples, again.examples, labelled):
        assert own(table) == ["misleading", 1993, "x", ["a"], "a"]
    assert list(again.examples) == list(opened.examples)


def test_a_split_curve_is_the_mean_of_its_own_rows(study):
    axes = study.plot_control("flip_rates", by="kind").axes[1]
    effects = study.effects.query("condition == 'knockout'").merge(study.examples[["id", "kind"]])
    for kind, rows in effects.groupby("kind"):
        expected = rows.groupby("layer")["delta_p"].mean()
        np.testing.assert_allclose(drawn(axes, f"Question knockout (kind = {kind})"), expected, atol=1e-9)


def test_a_split_sweep_is_the_mean_of_its_own_rows(study):
    sweep = study.knockout(read_layer=2)
    late = (study.examples["year"] > 2040).rename("late")
    rows = sweep.table[sweep.table["id"].isin(study.examples["id"][late])]
    found = drawn(sweep.plot(by=late).axes[0], "Question hidden (late = True)")
    np.testing.assert_allclose(found, rows.groupby("layer")["delta"].mean(), atol=1e-9)


FIGURES = {
    "delta_p": lambda study, by: al.plot_delta_p([study], by=by),
    "accuracy": lambda study, by: study.plot_accuracy(by=by),
    "auc": lambda study, by: study.plot_control("auc", by=by),
    "sources": lambda study, by: study.sources().plot(by=by),
    "intervene": lambda study, by: study.intervene(al.Knockout("subject")).plot(by=by),
    "patch": lambda study, by: al.plot_patch(study.patch(), by=by),
    "heads": lambda study, by: study.heads(limit=12, top=2).plot(by=by),
    "causal": lambda study, by: study.causal_trace(limit=12, draws=1).plot(by=by),
    "saliency": lambda study, by: study.saliency(limit=12).plot(by=by),
    "detectors": lambda study, by: study.detect("length").plot(by=by),
}


@pytest.mark.full
@pytest.mark.parametrize("name", FIGURES)
def test_every_figure_can_be_split(study, name):
    figure = FIGURES[name](study, "kind")
    texts = " ".join(one.get_text() for one in figure.findobj(lambda one: hasattr(one, "get_text")))
    assert "kind = supporting" in texts
    assert "kind = misleading" in texts


def test_baselines_in_a_group_are_those_trained_on_the_whole_set(study):
    scores = free_baselines(study.examples)["question_only"]
    rows = (study.examples["kind"] == "misleading").to_numpy()
    axes = study.plot_control("auc", by="kind").axes[1]
    (points,) = [line for line in axes.lines if line.get_label() == "kind = misleading"]
    at = [label.get_text() for label in axes.get_yticklabels()].index("Question only")
    found = points.get_xdata()[np.round(points.get_ydata()) == at]
    assert found == pytest.approx(roc_auc_score(study.examples["correct"][rows].astype(bool), scores[rows]))


def test_groups_of_one_label_or_one_row_leave_gaps(study):
    assert has_data(study.plot_delta_p(by="correct"))
    assert has_data(study.plot_delta_p(by=pd.Series([None] + ["a"] * 118 + ["b"])))


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("knid", "such as .*'kind'"),
        ("year", "120 values.*qcut"),
        (pd.Series([1]), "index of"),
        (pd.Series([1] * 200), "index of"),
        ("popularity", "empty"),
    ],
)
def test_a_split_that_cannot_be_drawn_says_why(study, by, message):
    with pytest.raises(AnchorlensError, match=message):
        study.plot_delta_p(by=by)


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [("raw", "Who?\n(A) Ann\n(B) Bo"), ("{choices}\nSo: {question}", "(A) Ann\n(B) Bo\nSo: Who?")],
)
def test_choices_are_shown_and_never_blocked(model_of, prompt, shown):
    row = {"question": "Who?", "choices": ["Ann", "Bo"], "answer": "B", "response": "B"}
    study = al.run(model_of(), [row], prompt=prompt, progress=False)
    example, decode = study.examples.iloc[0], model_of().tokenizer.decode
    assert decode(example["token_ids"][1 : example["prompt_length"]]) == shown
    assert (
        decode(example["token_ids"][example["question_start"] :][: example["question_length"]]).strip()
        == "Who?"
    )
    assert example["correct"]
    assert not study.relabel([{"id": "0", "choices": ["Bo", "Ann"]}]).examples["correct"][0]


def test_notes_come_before_the_model_and_a_warning_with_three_rows_after(model_of, capsys):
    rows = [{"question": f"Who is {n}?", "answer": "word " * 30, "response": "Ann"} for n in range(12)]
    study = al.run(model_of(), rows, reader="rules")
    said = capsys.readouterr().err
    assert (
        said.index("is a paragraph") < said.index("answers, knockouts") < said.index("only 0 of 12 responses")
    )
    assert next(text for text in study.warnings if "graded right" in text).count("it said 'Ann'") == 3
