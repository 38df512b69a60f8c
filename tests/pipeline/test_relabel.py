"""Corrections, through `relabel` and through an edited table of examples."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tiny

import anchorlens as al
from anchorlens.cli.printing import save_table
from anchorlens.data import load_sets
from anchorlens.data.edits import about_unread, checksums
from anchorlens.engine.engine import Engine
from anchorlens.pipeline.correction_log import History
from anchorlens.pipeline.corrections import read_corrections
from anchorlens.pipeline.edited_cells import find_corrections
from anchorlens.pipeline.same_cell import same_cell

pytestmark = pytest.mark.usefixtures("quick_pictures")
ROWS = [row | {"kind": "plain"} for row in tiny.sentences(40)]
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
        with pytest.warns(UserWarning, match="change nothing"):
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
        ([{"id": ROWS[0]["id"], "correct": True, "anwser": "maps"}], "Did you mean 'answer'"),
        ([{"id": ROWS[0]["id"], "subject": "What", "is_correct": True}], "Did you mean 'correct'"),
        ([{"id": ROWS[0]["id"], "correct": True, "Correct": False}], "two columns are named like"),
        ([{"id": ROWS[0]["id"], "correct": True, "response_ids": [5]}], "only run reads"),
        ([{"id": ROWS[0]["id"], "correct": True, "fold": 9}], "fold follows from the other columns"),
        ([{"id": ROWS[0]["id"], "correct": None, "subject": " "}], "hold no value"),
        ([{"id": ROWS[0]["id"], "popularity": "high"}], "popularity: expected a number"),
        ([{"id": ROWS[0]["id"], "response": "Mu", "answer_positions": [3]}], "new text has new tokens"),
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


def edits_in(study, table):
    """The edited columns by id, and the notes. Nothing is fitted."""
    results = study._state.results
    corrections, notes = find_corrections(read_corrections(table, results.examples), History(results))
    return {correction.was.id: correction.columns for correction in corrections}, " ".join(notes)


def edited(table, at, **cells):
    table = table.copy()
    for column, cell in cells.items():
        table.at[at, column] = cell
    return table


def counting_edits(examples):
    """For each column that can be edited: a row of its own, and a new value."""
    values = {
        "question": "Which city rules Mu?",
        "context": "Mu sank.",
        "answers": ["Atlantis"],
        "response": "Atlantis",
        "correct": not examples["correct"][4],
        "answer": "maps",
        "subject": "What",
        "property": "What",
        "skipped": "left out: ambiguous",
        "question_positions": [examples["question_start"][9]],
        "subject_positions": [examples["question_start"][10]],
        "property_positions": [examples["question_start"][11]],
        "answer_positions": [examples["prompt_length"][12]],
        "choices": [examples["answers"][13][0], "Atlantis"],
        "relation": "other",
        "popularity": 1234.5,
        "fold_group": "pair",
        "kind": "odd",
    }
    return {column: (at, value) for at, (column, value) in enumerate(values.items())}


def another(cell):
    if isinstance(cell, list):
        return [*cell, [0, 4] if cell and isinstance(cell[0], list) else 7]
    if isinstance(cell, bool | np.bool_):
        return not cell
    return "other" if isinstance(cell, str) else cell + 1


@pytest.mark.parametrize("source", ["examples", "label"])
def test_an_edit_to_any_column_counts_or_is_refused_or_named(first, source):
    """A new column fails here until it is one of these, for relabel and for run."""
    table = first.examples if source == "examples" else al.label(ROWS, reader="rules", progress=False)
    counting = counting_edits(first.examples)
    assert edits_in(first, table)[0] == {}
    for column in table:
        at, value = counting.get(column) or (0, another(table[column][0]))
        unedited = table[at : at + 1]
        row = edited(unedited, at, **{column: value})
        if column in counting:
            assert edits_in(first, row)[0] == {ROWS[at]["id"]: [column]}
        elif source == "label" and column in ("label_by", "answer_by", "span_disagrees"):
            assert f"not read: {column} 1" in edits_in(first, row)[1]
        elif (source, column) != ("label", "dataset"):  # that is the name of label's own input
            with pytest.raises(al.AnchorlensError, match=r"cannot be edited|no example with id"):
                edits_in(first, row)

        before = load_sets(unedited)["data"]
        try:
            after = load_sets(pd.concat([row, table[-1:]]))["data"]
        except al.AnchorlensError as error:
            assert column in str(error)
            continue
        is_read = after.questions[0] != before.questions[0] or column in ("kind", "dataset")
        assert is_read or column in about_unread(list(table))[0], column


def test_all_edits_together_give_what_a_run_on_the_edited_table_gives(model_of, first):
    table = first.examples
    edits = counting_edits(table)
    for column, (at, value) in edits.items():
        table.at[at, column] = value
    table.loc[20:29, "fold_group"] = "pair"
    table["checked_by"] = "Ada"
    fixed = first.relabel(table)
    fresh = run(model_of(), table)
    for study in (fixed, fresh):
        examples = study.examples
        for column, (at, value) in edits.items():
            if column in ("subject_positions", "property_positions"):
                assert value[0] in examples["blocked_positions"][at]
            else:
                cell = examples[column][at]
                assert (cell.strip() if isinstance(cell, str) else cell) == value, column
        assert examples.query("fold_group == 'pair'")["fold"].nunique() == 1
        assert set(examples["checked_by"]) == {"Ada"}
    columns = ["correct", "answer", "blocked_positions", "group", "fold", "relation", "popularity", "kind"]
    used = [study.examples.query("skipped.isna()")[columns] for study in (fixed, fresh)]
    pd.testing.assert_frame_equal(*used)
    np.testing.assert_allclose(fixed.effects["p_after"], fresh.effects["p_after"], atol=2e-3)
    fixed.sources()
    assert fixed.tables["source_scores"]["donor"].equals(fresh.tables["source_scores"]["donor"])
    assert edits_in(fixed, table)[0] == {}


def as_excel_saves_it(table, path):
    """With semicolons, decimal commas, ten digits and German truth values."""
    table = table.assign(truncated="FALSCH", correct=table["correct"].map({True: "WAHR", False: "FALSCH"}))
    table.to_csv(path, sep=";", decimal=",", float_format="%.10g", index=False, encoding="utf-8-sig")


def through_parquet_to_csv(table, path):
    """Its lists come back as arrays, which NumPy writes with no commas."""
    table.to_parquet(path)
    pd.read_parquet(path).to_csv(path)


SAVERS = {
    "ours.csv": save_table,
    "ours.jsonl": save_table,
    "pandas.xlsx": lambda table, path: table.to_excel(path),
    "excel.csv": as_excel_saves_it,
    "arrays.csv": through_parquet_to_csv,
}


@pytest.fixture(scope="module")
def corrected_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corrected")


@pytest.fixture
def corrected(model_of, first, corrected_folder, quick_pictures):
    """A first round that outdates many cells of its table, opened from its folder, and that table."""
    table = edited(first.examples, RIGHT, response="Atlantis", relation="other")
    table = edited(table, 20, question="Which city rules Mu?")
    table = edited(table, 21, subject="What", correct=not table["correct"][21])
    table = edited(table, 22, skipped="ambiguous")
    if not (corrected_folder / "run.json").exists():
        first.relabel(table, out=corrected_folder)
    return al.load(corrected_folder, model=model_of(), progress=False), table


@pytest.mark.parametrize("name", SAVERS)
def test_a_saved_table_shows_only_its_new_edits_in_a_second_round(corrected, tmp_path, name):
    study, table = corrected
    SAVERS[name](edited(table, 30, popularity=0.25, correct=not table["correct"][30]), tmp_path / name)
    edits, notes = edits_in(study, tmp_path / name)
    assert edits == {ROWS[30]["id"]: ["correct", "popularity"]}
    assert "correct 1, answer 1" in notes


def test_three_rounds_with_one_table_give_what_one_round_gives(first, corrected):
    study, table = corrected
    table = edited(table, 21, response="Lemuria")
    table = edited(table, 30, correct=not table["correct"][30])
    study = study.relabel(table.to_dict("records"))
    table = edited(edited(table, RIGHT, response="Mu"), 22, subject="What")
    study = study.relabel(table)
    at_once = first.relabel(table)
    pd.testing.assert_frame_equal(study.examples, at_once.examples)
    assert study.examples.loc[RIGHT, ["answer", "correct", "label_by"]].tolist() == ["Mu", False, "rules"]
    assert study.examples.loc[21, "label_by"] == "given"
    assert study.examples.loc[22, ["subject", "skipped"]].tolist() == ["What", "left out: ambiguous"]
    assert "replaced the response in 2 rows" in study.methods()


def test_an_edit_to_fold_is_refused_even_if_it_is_that_of_another_round(corrected):
    study, table = corrected
    now = study.examples
    moved = (table["fold"] != now["fold"]).fillna(False).idxmax()
    for taken, other in ((table, now), (now, table)):
        with pytest.raises(al.AnchorlensError, match=f"row {moved + 1}: fold follows .* same fold_group"):
            edits_in(study, edited(taken, moved, fold=other["fold"][moved]))


@pytest.mark.parametrize(("at", "column"), [(RIGHT, "response"), (RIGHT, "relation"), (21, "correct")])
def test_an_undoing_is_refused_in_the_old_table_and_counts_in_a_new_one(first, corrected, at, column):
    study, table = corrected
    original = {column: first.examples[column][at]}
    with pytest.raises(al.AnchorlensError, match=f"{column} from before an earlier correction"):
        edits_in(study, edited(table, at, **original))
    for undoing in (edited(study.examples, at, **original), [{"id": ROWS[at]["id"], **original}]):
        assert edits_in(study, undoing)[0] == {ROWS[at]["id"]: [column]}


def test_a_table_with_no_checksums_keeps_its_outdated_cells_to_itself(first):
    table = edited(
        first.examples[["id", "response", "answer", "correct", "fold"]], RIGHT, response="Atlantis"
    )
    study = first.relabel(table)
    assert any(
        "came with their old label, and were graded the other way: 1" in note for note in study.warnings
    )
    edits, notes = edits_in(study, edited(table, WRONG, correct=True))
    assert edits == {ROWS[WRONG]["id"]: ["correct"]}
    assert "not read: correct 1, answer 1" in notes
    assert edits_in(study, [{"id": ROWS[RIGHT]["id"], "correct": True}])[0] == {
        ROWS[RIGHT]["id"]: ["correct"]
    }


def test_a_label_that_is_added_beside_an_earlier_edit_counts(first):
    fix = {"id": ROWS[RIGHT]["id"], "response": "Atlantis"}
    assert edits_in(first.relabel([fix]), [fix | {"correct": True}])[0] == {fix["id"]: ["correct"]}


def test_a_folder_with_no_log_of_its_corrections_names_them_and_refuses_an_old_table(corrected, tmp_path):
    study, table = corrected
    folder = shutil.copytree(study.folder, tmp_path / "run")
    (folder / "corrections.parquet").unlink()
    without_log = al.load(folder, progress=False)
    assert "response in 1 row" in without_log.methods()
    with pytest.raises(al.AnchorlensError, match="take examples anew"):
        edits_in(without_log, table)


def test_the_table_that_the_report_saves_can_be_edited(first):
    rows = [
        {
            **row[["dataset", "id", "question", "response", "answer"]],
            "gold": " | ".join(row["answers"]),
            "grade": "right" if row["correct"] else "wrong",
            "pathway": "A",
            "p_knockout": 50,
        }
        for _, row in first.examples.iterrows()
    ]
    rows[10]["response"] = rows[10]["response"][:12] + "…"
    rows[WRONG]["grade"] = "right"
    rows[RIGHT]["gold"] = "Atlantis | Mu"
    examples = first.relabel(rows).examples
    assert examples["correct"][[WRONG, RIGHT]].tolist() == [True, False]
    assert examples["answers"][RIGHT] == ["Atlantis", "Mu"]
    assert examples["response"].equals(first.examples["response"])
    rows[10]["response"] = "New maps…"
    with pytest.raises(al.AnchorlensError, match="was shortened"):
        edits_in(first, rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grader": tiny.coin}, "grader would change nothing"),
        ({"extractor": str.split}, "extractor would change nothing"),
        ({"grader": "coin"}, "must be a function"),
    ],
)
def test_an_option_that_cannot_act_is_refused(first, options, message):
    with pytest.raises(al.AnchorlensError, match=message):
        first.relabel([{"id": np.str_(ROWS[WRONG]["id"]), "correct": np.int64(1)}], **options)


def test_a_folder_is_not_taken_for_that_of_another_grader(first, tmp_path):
    fix = [{"id": ROWS[WRONG]["id"], "answers": ["Atlantis"]}]
    assert first.relabel(fix, grader=lambda *_: True, out=tmp_path).examples["correct"][WRONG]
    with pytest.raises(al.AnchorlensError, match="other labels or spans"):
        first.relabel(fix, grader=lambda *_: False, out=tmp_path)


def test_an_answer_that_pandas_reads_as_missing_is_not_taken_for_a_cleared_one(tmp_path):
    rows = [{"question": "How many moons has Venus?", "answers": ["None"], "response": "None"}]
    al.label(rows, reader="rules", progress=False).to_csv(tmp_path / "labels.csv")
    assert load_sets(tmp_path / "labels.csv")["labels"].questions[0].response == "None"
    with pytest.raises(al.AnchorlensError, match="keep_default_na=False"):
        load_sets(pd.read_csv(tmp_path / "labels.csv"))


def test_an_added_row_is_answered_by_a_run_and_refused_by_relabel(first):
    new_row = {"dataset": "Tiny", "id": "new", "question": "Which city rules Mu?", "answers": ["Atlantis"]}
    table = pd.concat([first.examples[:2], pd.DataFrame([new_row])])
    assert [row.has_response for row in load_sets(table)["data"].questions] == [True, True, False]
    with pytest.raises(al.AnchorlensError, match="To add rows or rename them, give the table to run"):
        first.relabel(table)


def test_a_new_subject_replaces_positions_that_were_set_earlier(first):
    row = first.examples[:1]
    row = edited(row, 0, subject_positions=[], property_positions=[])
    row["checksums"] = checksums(row.iloc[0].to_dict())
    assert "question" not in load_sets(row)["data"].questions[0].words_win
    assert "question" in load_sets(edited(row, 0, subject="What"))["data"].questions[0].words_win


def test_false_in_skipped_leaves_no_row_out(first):
    flags = [{"id": ROWS[at]["id"], "skipped": flag} for at, flag in enumerate([True, False, "no", 0])]
    assert edits_in(first, flags)[0] == {ROWS[0]["id"]: ["skipped"]}
    table = first.examples[:2].assign(skipped=[True, False])
    assert [row.skipped for row in load_sets(table)["data"].questions] == ["left out: True", None]


def test_a_replaced_response_is_still_named_after_its_row_is_let_in_again(first):
    without = first.relabel([{"id": ROWS[3]["id"], "response": "Oslo", "skipped": "ambiguous"}])
    methods = without.relabel([{"id": ROWS[3]["id"], "skipped": False}]).methods()
    assert "replaced the response in 1 row" in methods
    assert "left out" not in methods


def test_remarks_rounded_results_and_unedited_input_columns_can_come_with_a_correction(first):
    row = first.examples.iloc[WRONG]
    fix = {"id": row["id"], "correct": True}
    as_run = {"prompt": row["question"], "gold": "|".join(row["answers"]), "output": row["response"]}
    rounded = {"mean_logprob": round(row["mean_logprob"], 1)}
    assert edits_in(first, [fix | as_run | rounded])[0] == {row["id"]: ["correct"]}
    assert edits_in(first, [fix | {"corrected": "May"}])[0] == {row["id"]: ["correct", "corrected"]}
    with pytest.raises(al.AnchorlensError, match="Did you mean 'answers'"):
        edits_in(first, [fix | as_run | {"gold": "Atlantis"}])


@pytest.mark.parametrize(
    ("cell", "value", "is_same"),
    [
        ("none", None, False),
        (None, "-", False),
        (None, "NA", True),
        ("<NA>", None, True),
        (None, "=1+1", True),
        (1e17, 10**17 + 9, True),
        (1235, 1234.567, False),
    ],
)
def test_what_a_file_does_to_a_cell_is_told_from_an_edit(cell, value, is_same):
    assert same_cell(cell, value) == is_same
