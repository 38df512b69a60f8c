"""Rows with wrong_spans, and statements, in the forms in which users save them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorlens.core.errors import DataError
from anchorlens.data import load_sets, read_questions
from anchorlens.data.spans import OTHER_TEXT
from anchorlens.pipeline.sentences import with_sentences

ROW = {"id": "a", "question": "Where?", "response": " It is in Peru. It is big."}


def spans_of(cell):
    return read_questions([ROW | {"wrong_spans": cell}]).questions[0].wrong_spans


@pytest.mark.parametrize(
    "cell",
    [
        [[10, 14], [22, 25]],
        [(22, 25), (10.0, 14.0), (10, 14)],
        np.array([[10, 14], [22, 25]]),
        [{"start": 10, "end": 14, "text": "Peru"}, {"start": 22, "end": 25, "kind": "x"}],
        {"start": [10, 22], "end": [14, 25]},
        "[(10, 14), (22, 25)]",
        "[{'start': 10, 'end': 14}, {'start': 22, 'end': 25}]",
    ],
)
def test_pairs_and_objects_are_the_same(cell):
    assert spans_of(cell) == ((10, 14), (22, 25))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_a_saved_file_tells_no_spans_from_no_marks(tmp_path, suffix):
    cells = [[[10, 14]], [], None]
    table = pd.DataFrame(
        [ROW | {"id": f"r{number}", "wrong_spans": cell} for number, cell in enumerate(cells)]
    )
    path = tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path, index=False)
    questions = read_questions(path).questions
    assert [row.wrong_spans for row in questions] == [((10, 14),), (), None]
    assert [bool(row.skipped) for row in questions] == [False, False, True]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([[10, 27]], "outside the response, which has 26 characters"),
        ([[14, 10]], "must end after it starts"),
        ([[10, 10]], "must end after it starts"),
        ([[-1, 3]], "from 0 up"),
        ([[1.5, 3]], "from 0 up"),
        ([10, 14], "is no span"),
        ([[1, 2, 3]], "is no span"),
        (["Peru"], "is no span"),
        ("10-14", "expected a list of spans"),
        ("[[10, 14]", "not a valid list"),
    ],
)
@pytest.mark.parametrize("field", ["wrong_spans", "sentence_spans"])
def test_a_bad_span_names_its_row(field, cell, message):
    good = ROW | {"wrong_spans": []}
    with pytest.raises(DataError, match=rf"row 2 \(id 'b'\).*{field}.*{message}"):
        read_questions([good, good | {"id": "b", field: cell}])


def test_spans_need_their_response_and_their_own_words():
    with pytest.raises(DataError, match="need the response"):
        read_questions([{"question": "Where?", "wrong_spans": []}])
    shifted = ROW | {"id": "b", "wrong_spans": [{"start": 9, "end": 13, "text": "Peru"}]}
    assert read_questions([ROW | {"wrong_spans": []}, shifted]).questions[1].skipped == OTHER_TEXT


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 25), st.integers(1, 12)), max_size=3))
def test_a_sentence_is_wrong_if_it_shares_a_character_with_a_span(places):
    spans = [[start, min(start + length, 26)] for start, length in places]
    marked = {character for start, end in spans for character in range(start, end)}
    [split] = with_sentences(load_sets([ROW | {"wrong_spans": spans}])).values()
    assert [row.answer_chars for row in split.questions] == [(1, 15), (16, 26)]
    assert [row.correct for row in split.questions] == [
        marked.isdisjoint(range(1, 15)),
        marked.isdisjoint(range(16, 26)),
    ]


def test_a_span_between_the_users_sentences_is_reported():
    [split] = with_sentences(
        load_sets([ROW | {"wrong_spans": [[22, 25]], "sentence_spans": [[1, 15]]}])
    ).values()
    assert [row.correct for row in split.questions] == [True] and "touches no sentence" in split.notes[-1]


def test_accents_that_may_have_moved_the_spans_are_reported():
    row = ROW | {"response": "Zu\u0308rich is in Peru.", "wrong_spans": [[13, 17]]}
    [split] = with_sentences(load_sets([row])).values()
    assert "accents are characters of their own" in split.notes[-1]


def test_nested_responses_are_read_by_paths(tmp_path):
    response = {"response": "One. Two.", "model": "m", "labels": [{"start": 5, "end": 8, "text": "Two"}]}
    (tmp_path / "nested.jsonl").write_text(json.dumps({"source": "An article.", "responses": [response]}))
    columns = {"rows": "responses[]", "context": "source", "wrong_spans": "labels"}
    [row] = read_questions(tmp_path / "nested.jsonl", columns=columns).questions
    assert (row.question, row.context, row.wrong_spans, row.skipped) == ("", "An article.", ((5, 8),), None)


def test_statements_need_no_flags(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("Statement;Label;answer\nLima is in Peru.;1;x\nLima is in Mali.;0;y\n;1;z\nUnsure.;;z\n")
    read = read_questions(path)
    assert [(row.response, row.correct, row.skipped) for row in read.questions] == [
        ("Lima is in Peru.", True, None),
        ("Lima is in Mali.", False, None),
        (None, True, "no statement"),
        ("Unsure.", None, "no label"),
    ]
    assert read.own["0"] == {"answer": "x"} and "1 is read as true" in read.notes[0]
    assert read_questions(path, columns={"correct": "opposite(Label)"}).questions[0].correct is False


def test_the_sample_files_are_read():
    files = Path(__file__).parent / "files"
    assert [row.correct for row in read_questions(files / "true_false_statements.csv").questions] == [
        True,
        False,
        True,
    ]
    columns = {"question": "model_input", "response": "model_output_text", "wrong_spans": "hard_labels"}
    marked = read_questions(files / "marked_spans.jsonl", columns=columns).questions
    assert [row.wrong_spans for row in marked] == [((20, 24),), ()]


def test_a_statement_beside_a_question_stays_the_users_column():
    row = {"question": "Where?", "answers": ["Peru"], "statement": "It is.", "label": 0}
    read = read_questions([row])
    assert (read.questions[0].question, read.questions[0].correct) == ("Where?", None)
    assert read.own["0"]["statement"] == "It is."
    assert read_questions([row], columns={"statement": "statement"}).questions[0].question == "It is."


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"statement": "It is.", "truth": 1}, "no label column was found"),
        ({"statement": "It is.", "label": "half-true"}, "expected true or false"),
        ({"claim": "It is.", "label": 1}, "'statement': 'NAME'"),
    ],
)
def test_what_is_not_certain_is_refused(row, message):
    with pytest.raises(DataError, match=message):
        read_questions([row])
