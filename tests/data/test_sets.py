"""Naming, sampling and hashing a run's data sets."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from anchorlens.core.errors import DataError
from anchorlens.data import Question, fingerprint, load_sets, read_questions
from anchorlens.data.builtin import BUILTIN_SETS, builtin_rows

ROWS = [{"id": n, "question": f"Q{n}", "answers": ["A"]} for n in range(1000)]


def ids(rows=ROWS, **options):
    return [int(question.id) for question in load_sets(rows, **options)["data"].questions]


@pytest.mark.parametrize("data", [None, "builtin", ["BUILTIN"], [(None, "builtin")]])
def test_the_default_is_every_builtin_set(data):
    sets = load_sets(data)
    assert {name: len(question_set.questions) for name, question_set in sets.items()} == {
        name: len(builtin_rows(name)) for name in BUILTIN_SETS
    }
    assert not any(row.skipped for question_set in sets.values() for row in question_set.questions)


def test_names(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text("Frage,answer\nQ,A\n")
    first = BUILTIN_SETS[0]
    sets = load_sets([path, ("Mine", str(path)), first.upper()], columns={"question": "Frage"})
    assert list(sets) == [question_set.name for question_set in sets.values()] == ["quiz", "Mine", first]
    assert list(load_sets({"A": ROWS, "B": first})) == ["A", "B"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([("A", ROWS), ("A", ROWS)], "Two data sets are named 'A'"),
        ({" ": ROWS}, "name cannot be empty"),
        ([], "empty"),
        ({"A": []}, "empty"),
        ({"question": ["Q"], "answers": ["A"]}, "list of dicts"),
        ([ROWS[0], "Q"], "row 2 must be a dict"),
        ("nowhere/popqaa", "nowhere/popqaa: no such file.*popqa, triviaqa"),
        ("Why? " * 100, "no such file"),
        (".", "folder"),
        (7, "not int"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes(data, message):
    with pytest.raises(DataError, match=message):
        load_sets(data)


@pytest.mark.parametrize("limit", [0, -1, 2.5, True])
def test_bad_limit(limit):
    with pytest.raises(DataError, match="limit must be"):
        load_sets(ROWS, limit=limit)


def test_samples_are_seeded_nested_spread_out_and_in_file_order():
    sample = ids(limit=200)
    assert len(sample) == 200
    assert sample == sorted(sample) == ids(ROWS[::-1], limit=200)[::-1]
    assert set(ids(limit=50)) < set(sample)
    assert 20 < len(set(sample) & set(ids(limit=200, seed=1))) < 60
    assert 80 < sum(n < 500 for n in sample) < 120
    assert ids(limit=5000) == list(range(1000))


def test_row_numbers_are_given_before_sampling():
    rows = [{"question": row["question"], "answers": ["A"]} for row in ROWS]
    assert all(row.question == f"Q{row.id}" for row in load_sets(rows, limit=10)["data"].questions)


def test_fingerprint_is_stable_and_sees_every_change():
    row = Question(id="0", question="Q", answers=("A",))
    assert fingerprint([row]) == hashlib.sha256(b'{"answers": ["A"], "id": "0", "question": "Q"}').hexdigest()
    assert fingerprint([row]) == fingerprint(read_questions([{"Query": "Q ", "gold": "A"}]).questions)
    changes = [{}, {"response": ""}, {"correct": False}, {"popularity": 0.0}, {"answers": ("A", "B")}]
    assert len({fingerprint([replace(row, **change)]) for change in changes}) == len(changes)


def test_only_an_unnamed_set_is_told_that_its_name_is_a_guess():
    rows = [{"question": "Who?", "answer": "Ann", "aliases": ["Anne"]}]
    assert "name is a guess" in load_sets(rows)["TriviaQA"].notes[1]
    assert load_sets({"Mine": rows})["Mine"].notes == ["Recognised as TriviaQA."]
    assert "name is a guess" in load_sets([{"question": "who is it", "answer": ["Ann"]}])["NQ"].notes[1]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("Places", {"columns": {"response": "reply"}}, "'reply', which is no column of Places"),
        (None, {"columns": {"rows": "data[]"}}, "which is no column of"),
        (ROWS, {"columns": {"choices": "id"}}, "no row has two or more choices"),
        (ROWS, {"columns": {"answers": ["id", "answers"]}}, "a path or None"),
        (ROWS, {"encoding": "cp1252"}, "applies only to a CSV"),
        ("Places", {"encoding": "cp1252"}, "applies only to a CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_options_that_would_do_nothing(data, options, message):
    with pytest.raises(DataError, match=message):
        load_sets(data, **options)


def test_an_option_needs_only_one_source_and_every_path_expands(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "quiz.csv").write_bytes("Frage,answer\nWo?,Köln\n".encode("cp850"))
    for data in ({"Places": "Places", "quiz": "~/quiz.csv"}, ["Places", Path("~/quiz.csv")]):
        sets = load_sets(data, columns={"question": "Frage"}, encoding="cp850")
        assert sets["quiz"].questions[0].answers == ("Köln",)


def test_numpy_integers_are_integers():
    assert ids(limit=np.int64(5), seed=np.int32(1)) == ids(limit=5, seed=1)
    sets = load_sets(pd.DataFrame([["Q", "A"]]), columns={"question": 0, "answers": np.int64(1)})
    assert sets["data"].questions == [Question(id="0", question="Q", answers=("A",))]
