"""Corrections, through `relabel` and through an edited table of examples."""

import numpy as np
import pandas as pd
import pytest
import tiny

import anchorlens as al
from anchorlens.engine.engine import Engine

pytestmark = pytest.mark.usefixtures("quick_pictures")
ROWS = tiny.sentences(40)
RIGHT, WRONG = (
    next(at for at, row in enumerate(ROWS) if tiny.coin(row["question"]) is side) for side in (True, False)
)


def run(model, rows=ROWS, **options):
    return al.run(model, {"Tiny": rows}, reader="rules", progress=False, **options)


@pytest.fixture(scope="module")
def first(model_of):
    return run(model_of())


@pytest.fixture
def passes(monkeypatch):
    """The number of sequences in each call of the model."""
    counts, original = [], Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, own, *a, **k: counts.append(len(own)) or original(self, own, *a, **k)
    )
    return counts


def changed(at, **fields):
    return [row | fields if index == at else row for index, row in enumerate(ROWS)]


def assert_same(found, expected):
    columns = [
        "correct",
        "answer",
        "subject",
        "token_ids",
        "probe_position",
        "blocked_positions",
        "fold",
        "skipped",
    ]
    pd.testing.assert_frame_equal(found.examples[columns], expected.examples[columns])
    np.testing.assert_allclose(
        found.effects[["p_clean", "p_after"]], expected.effects[["p_clean", "p_after"]], atol=2e-3
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("at", "edit", "as_input"),
    [
        (WRONG, {"correct": True}, None),
        (RIGHT, {"answers": ["Atlantis"]}, None),
        (RIGHT, {"answer": "maps"}, {"answer_span": "maps"}),
        (RIGHT, {"subject": "What"}, None),
        (RIGHT, {"response": "Atlantis"}, None),
        (RIGHT, {"question": "Which city rules Mu?"}, {"subject": None, "property": None}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_edit_gives_what_a_run_on_the_edited_input_gives(model_of, first, tmp_path, at, edit, as_input):
    expected = run(model_of(), changed(at, **edit | (as_input or {})), sources=False)
    assert not expected.examples.drop(columns="checksums").equals(first.examples.drop(columns="checksums"))
    assert_same(first.relabel([{"id": ROWS[at]["id"], **edit}]), expected)
    table = first.examples
    ((column, value),) = edit.items()
    table.at[at, column] = value
    table.to_csv(tmp_path / "edited.csv", index=False)
    assert_same(run(model_of(), tmp_path / "edited.csv", sources=False), expected)


def test_a_label_needs_no_model_and_a_subject_only_its_own_row(model_of, tmp_path, passes, monkeypatch):
    old = run(model_of(), out=tmp_path / "a")
    files = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*.*")}
    passes.clear()
    old.relabel([{"id": ROWS[0]["id"], "subject": "What"}])
    assert passes == [1, 1]  # its two knockouts
    monkeypatch.delattr("anchorlens.pipeline.recorded_model.adapt")
    (tmp_path / "fixes.csv").write_text(f"ID;Correct;subject\n{ROWS[WRONG]['id']};yes;\n")
    new = al.load(tmp_path / "a").relabel(tmp_path / "fixes.csv", out=tmp_path / "b")
    assert new.examples.loc[WRONG, ["correct", "label_by", "span_disagrees"]].tolist() == [
        True,
        "given",
        True,
    ]
    assert "Tiny: Rows relabelled: 1 (correct 1)." in new.warnings
    assert files == {path: path.read_bytes() for path in (tmp_path / "a").rglob("*.*")}
    (tmp_path / "a").rename(tmp_path / "gone")
    assert al.load(tmp_path / "b").activations(1).equal(al.load(tmp_path / "gone").activations(1))


def test_a_study_in_memory_lends_its_rows_too(first, passes):
    first.relabel([{"id": ROWS[-1]["id"], "subject": "What"}])
    assert passes == [1, 1]


def test_an_unedited_table_changes_nothing(first, tmp_path):
    first.examples.to_csv(tmp_path / "all.csv")
    for table in (first.examples, tmp_path / "all.csv", pd.read_csv(tmp_path / "all.csv")):
        same = first.relabel(table)
        assert same.examples.equals(first.examples) and same.effects.equals(first.effects)


def test_a_row_that_is_left_out_stays_out_until_it_is_let_in(model_of, first):
    without = first.relabel([{"id": ROWS[3]["id"], "skipped": "ambiguous"}])
    for study in (without, run(model_of(), without.examples)):
        assert study.examples.loc[3, "skipped"] == "left out: ambiguous"
        assert ROWS[3]["id"] not in set(study.effects["id"])
    assert_same(without.relabel(without.examples.assign(skipped=None)), first)


def test_the_users_label_outlasts_a_later_edit(first):
    labelled = first.relabel([{"id": ROWS[WRONG]["id"], "correct": True}])
    assert labelled.relabel([{"id": ROWS[WRONG]["id"], "answer": "maps"}]).examples.loc[WRONG, "correct"]


def test_a_folder_takes_one_set_of_corrections(model_of, first, tmp_path):
    fix = [{"id": ROWS[WRONG]["id"], "correct": True}]
    assert first.relabel(fix, out=tmp_path).effects.equals(first.relabel(fix, out=tmp_path).effects)
    with pytest.raises(al.AnchorlensError, match="holds another run"):
        first.relabel([{"id": ROWS[RIGHT]["id"], "correct": False}], out=tmp_path)
    with pytest.raises(al.AnchorlensError, match="has other rows"):
        run(model_of(), out=tmp_path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "nowhere", "correct": True}], "row 1: the study has no example with id 'nowhere'"),
        ([{"correct": True}], "has no id"),
        ([], "are empty"),
        ([{"id": ROWS[0]["id"], "label": 1}], "none of the columns"),
        ([{"id": ROWS[0]["id"], "correct": "perhaps"}], "expected true or false"),
        ([{"id": ROWS[0]["id"], "correct": True}] * 2, "twice"),
        ([{"id": ROWS[0]["id"], "subject": "Atlantis"}], "not in the question"),
        ([{"id": ROWS[0]["id"], "answer": "Atlantis"}], "not in the response"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(first, tmp_path, rows, message):
    with pytest.raises(al.AnchorlensError, match=message):
        first.relabel(rows, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_other_sets_stay_as_they_are_and_a_grader_is_asked_for(model_of):
    old = al.run(model_of(), {"A": ROWS, "B": ROWS}, reader="rules", grader=tiny.coin, progress=False)
    fix = {"id": ROWS[RIGHT]["id"], "answers": ["Atlantis"]}
    with pytest.raises(al.AnchorlensError, match="Add the dataset column"):
        old.relabel([fix])
    with pytest.raises(al.AnchorlensError, match="pass it as grader="):
        old.relabel([fix | {"dataset": "B"}])
    new = old.relabel([fix | {"dataset": "B"}], grader=lambda *_: False)
    assert new.effects.query("dataset == 'A'").equals(old.effects.query("dataset == 'A'"))
    assert (new.examples["correct"] != old.examples["correct"]).to_numpy().nonzero()[0].tolist() == [
        len(ROWS) + RIGHT
    ]
