"""The files that evaluation work leaves behind, paths into nested rows, and rows that make no sense."""

import ast
import json
import re
from pathlib import Path

import pandas as pd
import pytest

from anchorlens.core.errors import IN_SHELL, DataError, worded
from anchorlens.data import read_questions

FILES = Path(__file__).parent / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text())
READ = {name: rows for name, rows in EXPECTED.items() if isinstance(rows, list)}


def printed(result):
    fields = ("question", "answers", "response", "correct", "context")
    rows = [json.loads(json.dumps(row.given())) for row in result.questions]
    return [{name: row[name] for name in fields if name in row} for row in rows]


def advice(message):
    return [ast.literal_eval(mapping) for mapping in re.findall(r"columns=(\{.*?\})", str(message))]


@pytest.mark.parametrize("name", READ)
def test_each_file_gives_its_expected_rows(name):
    assert printed(read_questions(FILES / name)) == READ[name]


@pytest.mark.parametrize("name", [name for name in READ if name.endswith(".jsonl")])
def test_the_same_after_pandas_has_saved_it(name, tmp_path):
    frame = pd.DataFrame(map(json.loads, (FILES / name).read_text().splitlines()))
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, pd.read_parquet(tmp_path / "a.parquet"), *tmp_path.iterdir()):
        assert printed(read_questions(source)) == READ[name]


def harness(doc, **more):
    return {"doc_id": 0, "doc": doc, "target": "x", "resps": [[" 7"]], "filtered_resps": ["7"], **more}


def test_a_harness_log_is_read_with_the_layout_of_its_documents_and_one_filter():
    doc = {"question": "How many?", "answer": "3 + 4 = 7\n#### 7"}
    rows = [harness(doc, filter="strict", exact_match=0.0), harness(doc, filter="loose", exact_match=1.0)]
    result = read_questions(rows)
    assert printed(result) == [
        {"question": "How many?", "answers": ["7"], "response": " 7", "correct": False}
    ]
    assert "Recognised as lm-evaluation-harness samples with GSM8K." in result.notes
    assert [row.correct for row in read_questions(rows, columns=advice(result.notes[0])[0]).questions] == [
        True
    ]


@pytest.mark.parametrize("pairs", [False, True], ids=["new", "old"])
@pytest.mark.parametrize("doc", [{"choices": ["no", "yes"], "answer": 1}, {"label": 1}])
def test_a_harness_log_of_scored_options(doc, pairs):
    arguments = {
        f"gen_args_{index}": {"arg_0": "Q", "arg_1": text} for index, text in enumerate([" no", " yes"])
    }
    scores = [["-9.5", "False"], ["-10.25", "False"]]
    log = harness(
        {"question": "Is it?"} | doc,
        target="1",
        filtered_resps=scores,
        resps=[[score] for score in scores],
        acc=0.0,
    )
    log["arguments"] = [list(argument.values()) for argument in arguments.values()] if pairs else arguments
    (row,) = read_questions([log]).questions
    assert (row.choices, row.answers, row.response, row.correct) == (("no", "yes"), ("yes",), " no", False)


def test_inspect_samples_with_parts_partial_scores_and_errors():
    def sample(content, value):
        output = {"choices": [{"message": {"content": content}}] if content else []}
        chat = [
            {"role": "system", "content": "S"},
            {"role": "user", "content": [{"type": "text", "text": "Who?"}]},
        ]
        return {
            "epoch": 1,
            "input": chat,
            "target": ["Ann"],
            "output": output,
            "scores": {"s": {"value": value}},
        }

    parts = [{"type": "reasoning", "reasoning": "Bob?"}, {"type": "text", "text": "Ann"}]
    rows = read_questions(
        [sample(parts, "C"), sample("Annie", "P"), sample("Bo", 0.0), sample(None, None)]
    ).questions
    assert {row.question for row in rows} == {"Who?"}
    assert [(row.response, row.correct) for row in rows] == [
        ("Ann", True),
        ("Annie", None),
        ("Bo", False),
        ("", None),
    ]


def test_inspect_scales_are_no_labels_and_metadata_is_not_shown():
    sample = {
        "epoch": 1,
        "input": "Q",
        "target": "A",
        "output": {"completion": "B"},
        "metadata": {"context": "A"},
    }
    result = read_questions([sample | {"scores": {"s": {"value": value}}} for value in (1, 5)])
    assert [(row.correct, row.context) for row in result.questions] == [(None, None)] * 2
    assert result.own["0"]["metadata.context"] == "A"


def test_an_exact_answer_that_llmsknow_did_not_find_is_not_used():
    row = {
        "question": "Q: Who? A:",
        "raw_question": "Who?",
        "model_answer": "Ann",
        "automatic_correctness": 1,
    }
    spans = [("Ann", 1), ("NO ANSWER", 1), ("An", 0)]
    rows = read_questions([row | {"exact_answer": a, "valid_exact_answer": v} for a, v in spans]).questions
    assert [(question.question, question.answer_span) for question in rows] == [
        ("Who?", "Ann"),
        ("Who?", None),
        ("Who?", None),
    ]


@pytest.mark.parametrize("name", ["question", "prompt"])
def test_a_question_column_wins_over_its_templated_messages(name):
    row = {name: "Who?", "answer": "Ann", "messages": [{"role": "user", "content": "Be brief. Who?"}]}
    assert read_questions([row]).questions[0].question == "Who?"


NESTED = {
    "topic": "mills",
    "pages": [{"id": 9, "passage": "P", "quiz": [{"ask": {"en": "When did it close?"}, "sol": ["1931"]}]}],
}


@pytest.mark.parametrize(
    "content",
    [
        NESTED,
        {"data": [NESTED]},
        [{"n": 1, "Frage": "When did it close?", "Antwort": "1931"}],
        "Nr;Frage;Lösung (kurz)\n1;When did it close?;1931 \n".replace("Nr;", "id;"),
        [{"query": "When did it close?", "meta": {"id": "x", "solution": "1931"}}],
    ],
    ids=["nested", "wrapped", "flat", "csv", "answer"],
)
def test_an_unknown_layout_gets_advice_that_works(content, tmp_path):
    (path := tmp_path / "a.txt").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(DataError, match="column was found among") as error:
        read_questions(path)
    (row,) = read_questions(path, columns=advice(error.value)[0]).questions
    assert (row.question, row.answers) == ("When did it close?", ("1931",))


def test_nested_rows_have_their_parents_fields_but_not_their_ids():
    columns = {"rows": "pages[].quiz[]", "question": "Ask.EN", "answers": "sol[0]"}
    result = read_questions([NESTED], columns=columns)
    assert (result.questions[0].id, result.questions[0].context, result.own) == (
        "0",
        "P",
        {"0": {"topic": "mills"}},
    )
    for change, message in [
        ({"rows": "pages[].x[]"}, "leads to no rows"),
        ({"answers": "sol[9]"}, r"no column 'sol\[9\]'"),
        ({"answers": "sol[["}, "fails as a path"),
    ]:
        with pytest.raises(DataError, match=message):
            read_questions([NESTED], columns=columns | change)


def test_a_column_that_tells_conflicting_rows_apart_is_named():
    path = FILES / "pronoun_with_sentence.csv"
    with pytest.raises(DataError, match=r"different gold answers.*'sentence'") as error:
        read_questions(path)
    shown, hidden = (read_questions(path, columns=columns) for columns in advice(error.value))
    assert shown.questions[1].context.startswith("The judge")
    assert ["different gold" in " ".join(question_set.notes) for question_set in (shown, hidden)] == [
        False,
        True,
    ]


def test_an_unread_label_is_noticed_and_can_be_read_either_way():
    rows = [{"question": "Q", "answer": "A", "response": "B", "is wrong": value} for value in (1, 0, None)]
    ways = advice(read_questions(rows).notes[-1])
    labels = [[row.correct for row in read_questions(rows, columns=columns).questions] for columns in ways]
    assert labels == [[True, False, None], [False, True, None]]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"answer": "word " * 30}, "gold answer is a paragraph"),
        ({"answer": "A", "context": "['It's old', 'b']"}, "no valid lists"),
        ({"answer": "[0, 1]"}, "read as several answers"),
        ({"answer": "A", "answer 1": "B", "answer 2": "C"}, "not read: ['answer 1', 'answer 2']"),
        ({"answer": "A", "answer 2": "C"}, "'answer 2' as answers"),
        ({"answer": "a", "choices": ["x", "y"]}, "always has the same letter"),
        ({"answer": "A", "subject": "anatomy"}, "not read as their subject"),
    ],
)
def test_doubtful_files_get_a_note(row, note):
    assert note in " ".join(read_questions([{"question": f"Q{n}", **row} for n in range(10)]).notes)


@pytest.mark.parametrize(
    "text",
    [
        "[1] Smith wrote it.",
        "[1, 2] are its sources",
        '{"a": 1}',
        "['Tis so",
        "[[1,2],[3,4]]",
        '[{"age": 3}]',
    ],
)
def test_a_passage_that_only_looks_like_a_list_stays_text(text):
    assert read_questions([{"question": "Q", "answer": "A", "context": text}]).questions[0].context == text


def test_own_columns_are_numbers_only_if_nothing_is_lost(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "question,answer,n,x,code,version,flag\nQ,A,1,0.5,007,3.10,TRUE\nR,A,,2,8,3.9,false\n"
    )
    assert list(read_questions(path).own.values()) == [
        {"n": 1, "x": 0.5, "code": "007", "version": "3.10", "flag": True},
        {"n": None, "x": 2, "code": "8", "version": "3.9", "flag": False},
    ]


def test_in_a_shell_advice_is_flags():
    message = "Pass columns={'rows': \"[?f=='a']\", 'question': 'my q', 'context': None}."
    assert worded(message) == message
    token = IN_SHELL.set(True)
    try:
        assert (
            worded(message) == "Pass --column \"rows=[?f=='a']\" --column 'question=my q' --column context= ."
        )
    finally:
        IN_SHELL.reset(token)
