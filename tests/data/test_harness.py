"""Logs of lm-evaluation-harness: a response is only what the model wrote or chose."""

import ast
import json
import re
from pathlib import Path

import pandas as pd
import pytest

from anchorlens.core.errors import DataError
from anchorlens.data import read_questions

FILES = Path(__file__).parent / "files"
ANIMALS = ["cat", "dog", "hen"]
DOC = {"question": "Which barks?"}


def sample(doc, target, requests, results, **more):
    """As the harness holds a sample in memory. Each result is the list of a request's repeats."""
    row = {"doc_id": 0, "doc": doc, "target": target, "arguments": requests, "resps": results}
    return row | {"filtered_resps": [repeats[0] for repeats in results]} | more


def options(doc, target, texts, scores, prompt="Q", **more):
    requests = [(prompt, f" {text}") for text in texts]
    return sample(doc, target, requests, [[(score, False)] for score in scores], **more)


def as_text(value):
    return list(map(as_text, value)) if isinstance(value, list | tuple) else str(value)


def newer(row):
    arguments = {
        f"gen_args_{number}": {f"arg_{place}": part for place, part in enumerate(request)}
        for number, request in enumerate(row["arguments"])
    }
    results = {name: as_text(row[name]) for name in ("resps", "filtered_resps")}
    return row | results | {"arguments": arguments, "target": str(row["target"])}


@pytest.fixture(params=["in memory", "older", "newer"])
def read(request, tmp_path):
    def write_and_read(*rows, **columns):
        source = tmp_path / "samples.jsonl"
        if request.param == "in memory":
            source = list(rows)
        elif request.param == "older":
            source.write_text(json.dumps(rows, indent=2))
        else:
            source.write_text("\n".join(json.dumps(newer(row), sort_keys=True) for row in rows))
        return read_questions(source, columns=columns)

    return write_and_read


def fields(result):
    return [(row.choices, row.answers, row.response, row.correct) for row in result.questions]


def advice(message):
    return ast.literal_eval(re.search(r"columns=(\{.*?\})", str(message))[1])


@pytest.mark.parametrize("name", ["flat_arguments", "letters_only"])
def test_options_from_the_document(name, tmp_path):
    path = FILES / f"harness_{name}.jsonl"
    frame = pd.DataFrame(map(json.loads, path.read_text().splitlines()))
    frame.to_csv(tmp_path / "a.csv")
    for source in (path, frame, tmp_path / "a.csv"):
        choices, answers, responses, labels = zip(*fields(read_questions(source)), strict=True)
        assert choices[0] == ("cat", "dog", "hen", "cow")
        assert (answers, labels) == ((("dog",), ("iron",), ("plum",)), (True, False, False))
        assert responses == ((" B",) * 3 if name == "letters_only" else ("dog", "wood", "kale"))


def test_options_in_the_prompts():
    result = read_questions(FILES / "harness_shared_ending.jsonl", columns={"question": "sentence"})
    assert fields(result) == [
        (("cup", "box"), ("cup",), "cup", True),
        (("rope", "thread"), ("thread",), "rope", False),
    ]


def test_a_shared_ending_is_no_gold_answer(read):
    requests = [(f"The {text}", " barks.") for text in ANIMALS]
    row = sample(
        DOC | {"choices": ANIMALS}, "barks.", requests, [[(-2, False)], [(-1, False)], [(-3, False)]], acc=1
    )
    assert fields(read(row)) == [(tuple(ANIMALS), (), "dog", True)]


def test_a_metric_of_another_choice_is_not_offered_as_the_label(read):
    rows = [options(DOC, 1, ANIMALS, [-2, -1, -3], acc_norm=score, doc_id=score) for score in (0, 1)]
    assert "acc_norm" not in " ".join(read(*rows).notes)


def test_a_scored_target_is_no_response_and_the_advice_works():
    with pytest.raises(DataError, match="holds no response") as error:
        read_questions(FILES / "harness_scored_target.jsonl")
    result = read_questions(FILES / "harness_scored_target.jsonl", columns=advice(error.value))
    assert fields(result) == [(None, (gold,), None, None) for gold in ("7", "7", "54")]
    assert result.questions[1].context == "A bus has 12 riders, and 5 get off."


@pytest.mark.parametrize(
    "row",
    [
        options(DOC, "dog", ["dog"], [-1.5], acc=1),
        sample(DOC, "A dog barks.", [("A dog barks.",)], [[-20.5]]),
        options(DOC, [0, 1], ["dog", "hound"], [-1, -2], exact_match=0),
    ],
    ids=["loglikelihood", "rolling", "every gold answer"],
)
def test_text_that_was_only_scored(read, row):
    with pytest.raises(DataError, match="holds no response"):
        read(row)


def test_a_row_with_one_option_is_skipped(read):
    rows = read(
        options(DOC, 1, ANIMALS, [-2, -1, -3], acc=1), options(DOC, 0, ["dog"], [-1], acc=1)
    ).questions
    assert [row.skipped for row in rows] == [None, "the log only scores a given text"]


def test_scores_with_no_prompt_are_no_options(read):
    row = options(DOC, 1, ANIMALS * 2, [-5, -4, -6, -1, -2, -3], acc=1.0, acc_mutual_info=0.0)
    row["arguments"][3:] = [("", f" {text}") for text in ANIMALS]
    assert fields(read(row)) == [(tuple(ANIMALS), ("dog",), " dog", True)]


@pytest.mark.parametrize(
    ("metrics", "label"), [({"exact_match": 0, "acc": 1.0, "acc_norm": 0.0}, True), ({"acc_norm": 0.0}, None)]
)
def test_only_a_metric_of_the_likeliest_option_is_its_label(read, metrics, label):
    assert fields(read(options(DOC, "dog", ANIMALS, [-2, -1, -3], **metrics))) == [
        (tuple(ANIMALS), ("dog",), " dog", label)
    ]


@pytest.mark.parametrize(("acc", "gold"), [(1.0, "2"), (0.0, "3")])
def test_the_label_tells_whether_a_target_is_an_index(read, acc, gold):
    assert read(options(DOC, "2", "123", [-2, -1, -3], acc=acc)).questions[0].answers == (gold,)


def test_more_than_ten_options_keep_their_order(read):
    texts = [f"kind{number}" for number in range(12)]
    (row,) = read(options(DOC, 11, texts, range(-12, 0), acc=1.0)).questions
    assert (row.choices, row.answers, row.response) == (tuple(texts), ("kind11",), " kind11")


def test_letters_need_their_options(read):
    row = options(DOC | dict(zip("xyz", ANIMALS, strict=True)), 1, "ABC", [-2, -1, -3], acc=1.0)
    with pytest.raises(DataError, match=r"does not give the text.*'x', 'y', 'z'"):
        read(row)
    assert fields(read(row, choices="[x, y, z]")) == [(tuple(ANIMALS), ("dog",), " B", True)]


@pytest.mark.parametrize("in_chat", [False, True])
@pytest.mark.parametrize(("marks", "response"), [("ABC", " A"), ("123", "dog")])
def test_letters_mean_what_the_last_question_of_the_prompt_lists(read, marks, response, in_chat):
    prompt = "Old?\n{0}. x\n{1}. y\n{2}. z\nWhich barks?\n{0}. dog\n{1}. hen\n{2}. cat\nAnswer:".format(
        *marks
    )
    if in_chat:
        prompt = [json.dumps([{"role": "user", "content": prompt}])]
    row = options(DOC | {"choices": ANIMALS}, 0, marks, [-1, -2, -3], prompt, acc=1.0)
    assert fields(read(row)) == [(("dog", "hen", "cat"), ("dog",), response, True)]


def test_a_question_that_lists_its_options_gets_no_letters_as_choices(read):
    doc = {"input": "Which barks?\n(A) cat\n(B) dog", "target": "(B)"}
    result = read(options(doc, "(B)", ["(A)", "(B)"], [-1, -2], acc=0.0))
    assert fields(result) == [(None, ("(B)",), " (A)", False)]
    assert result.own["0"]["doc.target"] == "(B)"


def test_a_task_with_several_right_options_is_refused(read):
    with pytest.raises(DataError, match="scoring of its own"):
        read(options(DOC, 0, ANIMALS, [-2, -1, -3], acc=0.61))


@pytest.mark.parametrize(("name", "label"), [("score-first", False), ("maj@3", None)])
def test_a_vote_among_repeats_does_not_label_the_first(read, name, label):
    row = sample(DOC, "dog", [("Q", {"until": []})], [["cat", "dog", "dog"]], filter=name)
    result = read(row | {"exact_match": float(label is None)})
    assert fields(result) == [(None, ("dog",), "cat", label)]
    assert "only its first response" in " ".join(result.notes)


def test_the_target_of_a_task_with_no_gold_answers_is_not_graded_against(read):
    row = sample(DOC, 0, [("Q", {})], [["dog"]], prompt_level_strict_acc=True)
    with pytest.raises(DataError, match="no answers column"):
        read(row)
    assert fields(read(row, correct="prompt_level_strict_acc")) == [(None, (), "dog", True)]


def test_filters_with_no_name_count_once_and_labels_stay_with_their_responses(read):
    rows = [sample(DOC, "7", [("Q", {})], [["7"]], exact_match=score) for score in (0.0, 1.0)]
    assert fields(read(*rows)) == [(None, ("7",), "7", False)]
    assert fields(read(*rows, response=None)) == [(None, ("7",), None, None)]


def test_a_documents_other_fields_are_named_and_its_passage_is_noticed(read):
    doc = DOC | {"story": "Rex is a dog that barks.", "deep": [{"a": 1}]}
    row = sample(doc, "Rex", [(f"{doc['story']} Which barks?", {})], [["Rex"]])
    result = read(row)
    notes = " ".join(result.notes)
    assert re.search(r"other fields: \[.*'story'.*not kept: \['deep'\]", notes)
    assert result.own["0"]["story"] == read(row, **advice(notes)).questions[0].context == doc["story"]
