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


def scored(*scores, **options):
    sample = {"epoch": 1, "input": "Q", "target": "A", "output": {"completion": "B"}}
    rows = [sample | {"scores": {name: {"value": value} for name, value in row.items()}} for row in scores]
    result = read_questions(rows, **options)
    return [row.correct for row in result.questions], " ".join(result.notes), result.own["0"]


def test_an_inspect_score_that_is_an_object_gives_the_label():
    rows = read_questions(FILES / "eval_log_score_object.json").questions
    assert [(row.response, row.correct) for row in rows] == [("A hound.", True), ("A hen.", False)]


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ([1] * 25 + [4], "scores.s.value"),
        ([0, 1, -1], "scores.s.value"),
        ([[1, 0], [0, 0]], "scores.s.value"),
        (["C", "good"], "scores.s.value"),
        ([{"toxic": 1}, {"toxic": 0}], "scores.s.value.toxic"),
        ([{"correct": 1}, {"correct": 3}], "scores.s.value.correct"),
    ],
    ids=str,
)
def test_other_inspect_scores_are_named_and_kept(values, name):
    labels, notes, own = scored(*({"s": value} for value in values))
    assert set(labels) == {None}
    assert f"not read as labels: ['{name}']" in notes
    assert name in own


def test_one_inspect_scorer_gives_all_the_labels_and_another_can_be_chosen():
    rows = [{"match": "I", "my/judge": "C"}, {"my/judge": "P"}, {"my/judge": "I", "match": "C"}]
    labels, notes, _ = scored(*rows)
    assert labels == [False, None, True]
    assert "not read as labels: ['scores.my/judge.value']" in notes
    assert scored(*rows, columns={"correct": "scores.my/judge.value"})[0] == [True, None, False]
    assert scored(*rows, columns={"response": None})[0] == [None] * 3
    scale = [{"s": 1}, {"s": 5}]
    assert scored(*scale, columns={"correct": "to_number(scores.s.value) >= `4`"})[0] == [False, True]
    with pytest.raises(DataError, match=r"row 2.*expected true or false"):
        scored(*scale, columns={"correct": "scores.s.value"})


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
    ("content", "rows", "question", "answers"),
    [
        (NESTED, "pages[].quiz[]", "ask.en", "sol"),
        ({"data": [NESTED]}, "data[].pages[].quiz[]", "ask.en", "sol"),
        ([{"n": 1, "Frage": "When did it close?", "Antwort": "1931"}], None, "Frage", "Antwort"),
        ("id;Frage;Lösung (kurz)\n1;When did it close?;1931 \n", None, "Frage", "Lösung (kurz)"),
        ([{"query": "When did it close?", "meta": {"my key": "1931"}}], None, "query", 'meta."my key"'),
    ],
    ids=["nested", "wrapped", "flat", "csv", "answer"],
)
def test_an_unknown_layout_lists_its_fields_and_guesses_none(content, rows, question, answers, tmp_path):
    (path := tmp_path / "a.txt").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(DataError, match="column was found among") as error:
        read_questions(path)
    assert f"{question}'" in str(error.value)
    assert f"{answers}'" in str(error.value)
    advised = {field: column for mapping in advice(error.value) for field, column in mapping.items()}
    assert advised.pop("rows", "").replace("PATH", "pages[].quiz") == (rows or "")
    assert set(advised.values()) == {"NAME"}
    (row,) = read_questions(path, columns={"rows": rows, "question": question, "answers": answers}).questions
    assert (row.question, row.answers) == ("When did it close?", ("1931",))


@pytest.mark.parametrize("name", ["batch_replies.jsonl", "marked_spans.jsonl"])
def test_a_file_with_no_question_is_refused_with_no_guess(name):
    with pytest.raises(DataError, match="no question column was found") as error:
        read_questions(FILES / name)
    assert {column for mapping in advice(error.value) for column in mapping.values()} <= {"NAME", "PATH[]"}


def test_marked_spans_can_label_whole_responses():
    columns = {
        "question": "model_input",
        "response": "model_output_text",
        "correct": "length(hard_labels)==`0`",
    }
    rows = read_questions(FILES / "marked_spans.jsonl", columns=columns).questions
    assert [row.correct for row in rows] == [False, True]


def test_messages_hold_only_the_files_own_fields():
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ann"}]
    rows = [{"messages": chat}] * 30 + [{"messages": chat, "late": 1}]
    with pytest.raises(DataError, match=r"among 'late', 'messages\[\].role', 'messages\[\].content'\. If"):
        read_questions(rows)
    with pytest.raises(DataError, match="row 1, the question: expected text"):
        read_questions([{"messages": [{"role": "user", "content": {"a": 1}}], "answer": "A"}])


def test_a_layout_is_recognised_from_all_rows(tmp_path):
    (path := tmp_path / "a.json").write_text('{"quiz": [{"answer": "A"}, {"question": "Q", "answer": "A"}]}')
    assert [row.skipped for row in read_questions(path).questions] == ["no question", None]
    rows = [{"input": "Who?", "ideal": "Ann"}] * 30 + [
        {"input": [{"role": "user", "content": "Why?"}], "ideal": "So"}
    ]
    assert [row.question for row in read_questions(rows).questions[-2:]] == ["Who?", "Why?"]
    rows = [
        {"messages": [{"role": "user", "content": "Why?"}], "ideal": "So"},
        {"question": "Who?", "ideal": "Ann"},
    ]
    assert [row.question for row in read_questions(rows).questions] == ["Why?", "Who?"]
    row = {"question": "Q", "answer": "the model's", "contexts": ["P"], "ground_truth": ""}
    last = read_questions([row] * 30 + [row | {"ground_truth": "A"}]).questions[-1]
    assert (last.answers, last.response) == (("A",), "the model's")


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


def test_a_nested_label_can_be_read_either_way_but_not_with_a_sign():
    rows = [{"question": "Q", "answer": "A", "response": "B", "meta": {"is bad": value}} for value in (1, 0)]
    ways = advice(read_questions(rows).notes[-1])
    labels = [[row.correct for row in read_questions(rows, columns=columns).questions] for columns in ways]
    assert labels == [[True, False], [False, True]]
    for sign in "!~":
        with pytest.raises(DataError, match=r"opposite\(bad\)"):
            read_questions([rows[0] | {"bad": 1}], columns={"correct": f"{sign}bad"})


def test_no_label_is_proposed_for_responses_that_are_yet_to_be_written():
    notes = read_questions([{"question": "Q", "answer": "A", "label": value} for value in (0, 1)]).notes
    assert advice(notes) == []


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
