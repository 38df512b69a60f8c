"""Columns, values and ids, from tables in memory."""

import datasets
import numpy as np
import pandas as pd
import pytest

from anchorlens.core.errors import DataError
from anchorlens.data import Question, read_questions

FULL = {
    "id": "a",
    "question": "What is the capital of France?",
    "answers": ("Paris",),
    "subject": "France",
    "property": "capital",
    "relation": "capitals",
    "popularity": 12.5,
    "context": "Paris is in France.",
    "response": " It is Paris\n",
    "correct": False,
    "answer_span": "Paris",
    "response_ids": (7, 8),
    "token_ids": (5, 0, 7, 8),
    "prompt_length": 2,
    "question_positions": (1,),
    "answer_positions": (3,),
}


def read_row(columns=None, **row):
    return read_questions([{"question": "Q", **row}], columns=columns).questions[0]


@pytest.mark.parametrize("make", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_every_field_is_filled(make):
    assert read_questions(make([FULL])).questions == [Question(**FULL)]


def test_every_field_survives_a_csv(tmp_path):
    pd.DataFrame([FULL]).to_csv(tmp_path / "a.csv")
    assert read_questions(tmp_path / "a.csv").questions == [Question(**FULL)]


def test_a_runs_examples_are_valid_input(tmp_path):
    row = {key: value for key, value in FULL.items() if key not in {"answer_span", "response_ids"}}
    row |= {"dataset": "A", "answer": "It", "probe_position": 3, "skipped": "no answer"}
    unanswered = row | {"dataset": "B", "answer": None, "correct": None, "answer_positions": ()}
    pd.DataFrame([row, unanswered]).astype({"correct": "boolean"}).to_parquet(tmp_path / "examples.parquet")
    path = tmp_path / "examples.parquet"
    for source in (path, pd.read_parquet(path)):
        first, second = read_questions(source).questions
        assert first == Question(
            **FULL | {"id": "A/a", "answer_span": "It", "response_ids": None}, words_win=("answer",)
        )
        assert (second.id, second.correct, second.answer_positions, second.skipped) == (
            "B/a",
            None,
            None,
            None,
        )


def test_a_frames_missing_values_floats_and_named_index():
    frame = pd.DataFrame(
        {"question": ["Q", "R", None], "answer": [1984, np.nan, 2.5], "response": ["x", pd.NA, None]},
        index=pd.Index([10, 20, 30], name="id"),
    )
    assert [(row.id, row.answers, row.response, row.skipped) for row in read_questions(frame).questions] == [
        ("10", ("1984",), "x", None),
        ("20", (), "", "no gold answer"),
        ("30", ("2.5",), "", "no question"),
    ]


def test_a_datasets_selection_format_and_class_labels():
    features = datasets.Features(
        question=datasets.Value("string"), correct=datasets.ClassLabel(names=["correct", "incorrect"])
    )
    dataset = datasets.Dataset.from_dict({"question": ["Q", "R", "S"], "correct": [0, 1, 0]}, features)
    rows = read_questions(dataset.select([2, 1]).with_format("numpy")).questions
    assert [(row.question, row.correct) for row in rows] == [("S", True), ("R", False)]


@pytest.mark.parametrize(
    "row",
    [
        {"answers": np.array(["a", "b"])},
        {"answers": "['a' 'b']"},
        {"answers": "[“a”, “b”]"},
        {"answers": "a | b"},
        {"answers": {"text": ["a", "b", "a"], "answer_start": [1, 2, 3]}},
        {"answers": [{"text": "a"}, {"text": "b"}]},
        {"answer": "{'value': 'a', 'aliases': ['b']}"},
        {"Gold Answer": "a", "aliases": ["b", " ", None]},
        {"Answer 1": "a", "Answer 2": "b"},
        {"answer": "a", "alias_1": "b"},
        {"answers": ["a", "b"], "answer": "the model's"},
    ],
    ids=str,
)
def test_ways_to_write_two_answers(row):
    assert read_row(**row).answers == ("a", "b")


def test_columns_maps_and_hides():
    row = read_row(
        {"answers": "wahr", "response": "answer", "context": None}, Wahr="A", answer="B", context="C"
    )
    assert (row.answers, row.response, row.context) == (("A",), "B", None)
    with pytest.raises(DataError, match="'Frage' is no field"):
        read_row({"Frage": "question"})
    with pytest.raises(DataError, match=r"no column 'gold'.*'answer'"):
        read_row({"answers": "gold"}, answer="A")


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"answer": "A", "label": 1}, "Columns not read: ['label']"),
        ({"answer": "A", "output": "B"}, "'output' as response"),
        ({"answer": "A; B"}, "read as one answer"),
        ({"answer": "A", "correct": True}, "'correct' is given without 'response'"),
        ({"answer": "A", "response": ""}, "Every response is empty"),
        ({"answer": "A", "popularity": "1,234"}, "'1,234' was read as 1234"),
    ],
)
def test_doubtful_readings_get_a_note(row, note):
    assert note in " ".join(read_questions([{"question": "Q", **row}]).notes)


@pytest.mark.parametrize(
    "written", [["1,234,567", "12.5", "n/a"], ["1.234.567", "12,5", ""], ["1 234 567", "1.25e1", None]]
)
def test_the_decimal_mark_is_chosen_for_the_column(written):
    rows = read_questions([{"question": "Q", "answer": "A", "popularity": value} for value in written])
    assert [row.popularity for row in rows.questions] == [1234567, 12.5, None]


def test_verdicts():
    values = [True, "FALSE", "yes", 0, 1.0, np.False_, "", None]
    assert [read_row(answer="A", correct=v).correct for v in values] == [True, False] * 3 + [None] * 2


def test_answers_are_optional_with_labels_or_a_grader():
    assert read_row(correct=False).skipped is None
    assert read_questions([{"question": "Q"}], need_answers=False).questions == [
        Question(id="0", question="Q")
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"token_ids": [1, 2]}, "token_ids without a prompt_length that fits them"),
        ({"token_ids": [1, 2], "prompt_length": 1, "answer_positions": [2]}, "a position beyond token_ids"),
        ({"subject": "\ud800"}, "text that is not valid Unicode"),
    ],
    ids=["no length", "position", "surrogate"],
)
def test_unusable_rows_are_kept_and_counted(row, reason):
    good = {"question": "Q", "answer": "A"}
    result = read_questions([good, good | row])
    assert [question.skipped for question in result.questions] == [None, reason]
    assert f"Skipped, {reason}: 1 (first at row 2)." in result.notes


@pytest.mark.parametrize("ids", [[-1], [1.5], [True], "[1 2 ... 9]"])
def test_bad_token_ids_are_refused(ids):
    with pytest.raises(DataError, match="row 1, column 'response_ids': expected whole numbers"):
        read_row(answer="A", response_ids=ids)


def test_repeated_ids_lose_no_row_and_ignore_order():
    rows = [{"id": id_, "question": q, "answer": "A"} for id_, q in [("x", "P"), ("x", "Q"), ("x#2", "R")]]
    for ordered in (rows, rows[::-1]):
        assert {q.question: q.id for q in read_questions(ordered).questions} == {
            "P": "x",
            "Q": "x#3",
            "R": "x#2",
        }


def test_ids_saved_as_floats_and_relations_spelt_two_ways():
    pairs = [("7.0", "capital"), ("7.10", "Capital.")]
    result = read_questions([{"id": id_, "relation": r, "question": "Q", "answer": "A"} for id_, r in pairs])
    assert [row.id for row in result.questions] == ["7", "7.10"]
    assert "['Capital.', 'capital']" in result.notes[0]


@pytest.mark.parametrize("as_file", [False, True])
def test_class_names_at_every_depth(as_file, tmp_path):
    city = datasets.ClassLabel(names=["Lima", "Oslo"])
    text = datasets.Value("string")
    features = datasets.Features(
        question=text, answer=city, aliases=[city], meta={"near": city, "_type": text}
    )
    rows = [
        {"question": "Q", "answer": 0, "aliases": [1, -1], "meta": {"near": 1, "_type": "x"}},
        {"question": "R", "answer": -1, "aliases": [], "meta": {"near": -1, "_type": "y"}},
    ]
    source = datasets.Dataset.from_list(rows, features)
    if as_file:
        source.to_parquet(source := tmp_path / "a.parquet")
    result = read_questions(source)
    assert [(row.answers, row.skipped) for row in result.questions] == [
        (("Lima", "Oslo"), None),
        ((), "no gold answer"),
    ]
    assert [own["meta.near"] for own in result.own.values()] == ["Oslo", None]


@pytest.mark.parametrize(
    "names",
    ["ABC", "123", ["choice1", "choice2", "choice3"], ["opa", "opb", "opc"], ["one", "two", "six"], "xyz"],
)
def test_classes_that_stand_for_choices(names, tmp_path):
    rows = [{"question": f"Q{gold}", "choices": ["x", "y", "z"], "answer": gold} for gold in (0, 1)]
    dataset = datasets.Dataset.from_list(rows).cast_column("answer", datasets.ClassLabel(names=list(names)))
    dataset.to_parquet(tmp_path / "a.parquet")
    assert [row.answers for row in read_questions(tmp_path / "a.parquet").questions] == [("x",), ("y",)]


@pytest.mark.parametrize(
    ("names", "path", "labels"),
    [
        (["neg", "pos"], "label", [False, True]),
        (["right", "wrong"], "label", [True, False]),
        (["right", "wrong"], "opposite(label)", [True, False]),
        (["faithful", "invented"], "label==`0`", [True, False]),
        (["faithful", "invented"], "label=='faithful'", [True, False]),
    ],
    ids=str,
)
def test_a_class_gives_labels_by_its_name_or_its_number(names, path, labels, tmp_path):
    dataset = datasets.Dataset.from_dict({"question": ["Q", "R"], "response": ["A", "B"], "label": [0, 1]})
    dataset.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(tmp_path / "a.parquet")
    result = read_questions(tmp_path / "a.parquet", columns={"correct": path})
    assert [row.correct for row in result.questions] == labels


def test_a_saved_dataset_is_refused_with_the_way_to_open_it(tmp_path):
    datasets.Dataset.from_list([{"question": "Q", "answer": "A"}]).save_to_disk(tmp_path)
    for path in (tmp_path, *tmp_path.glob("*.arrow")):
        with pytest.raises(DataError, match="load_from_disk"):
            read_questions(path)
    assert read_questions(datasets.load_from_disk(tmp_path)).questions[0].answers == ("A",)
