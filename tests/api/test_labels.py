import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers as hf

import anchorlens as al
from anchorlens.cli.printing import save_table
from anchorlens.core.settings import DEFAULT_READER

CASES = [
    json.loads(line)
    for name in ("grading", "sentences")
    for line in (Path(__file__).parents[1] / f"text/{name}.jsonl").read_text("utf-8").splitlines()
]
ROWS = [
    {"id": "a", "question": "Who wrote The Hobbit?", "answers": ["Tolkien"], "response": " It was Tolkien."},
    {"id": "b", "question": "What is two less nine?", "answers": ["-7"], "response": "-7"},
    {"id": "c", "question": "Who wrote Emma?", "answers": ["Austen"], "response": "I don't know."},
    {"id": "d", "question": "Who wrote Dune?", "response": "Asimov"},
    {"id": "e", "question": "", "response": "Asimov"},
]


def test_every_row_gets_its_label_and_spans_or_a_reason():
    table = al.label(ROWS, reader="rules").astype(object).replace({pd.NA: None})
    assert table[
        ["id", "correct", "answer", "answer_start", "answer_end", "skipped"]
    ].to_numpy().tolist() == [
        ["a", True, "Tolkien", 8, 15, None],
        ["b", True, "-7", 0, 2, None],
        ["c", False, None, None, None, "no answer"],
        ["d", None, "Asimov", 0, 6, None],
        ["e", None, None, None, None, "no question"],
    ]
    assert table.loc[0, ["subject_spans", "property_spans"]].tolist() == [[[10, 20]], [[4, 9]]]
    assert "data: no answer: 1 of 5 rows." in al.label(ROWS, reader="rules").attrs["warnings"]


def test_questions_alone_get_subjects_and_can_be_run(model_of):
    table = al.label([{"question": "Who played Ada in The Piano?", "answers": ["Holly Hunter"]}])
    assert table["correct"].isna().all() and table["skipped"].isna().all()
    examples = al.run(model_of(), table, max_new_tokens=2, progress=False).examples
    assert len(examples.loc[0, "token_ids"]) == examples.loc[0, "prompt_length"] + 2


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_a_saved_table_goes_into_a_run_with_its_edits(model_of, tmp_path, ending):
    table = al.label(ROWS[:3], reader="rules")
    table.at[0, "answers"] = ["Lewis"]
    save_table(table, path := tmp_path / f"labels.{ending}")
    examples = al.run(model_of(), path, progress=False, reader="rules").examples
    assert examples["correct"].tolist() == [False, True, False]
    assert examples["response"].str.strip().equals(table["response"].str.strip())
    assert examples["subject"][:2].equals(table["subject"][:2])


@pytest.mark.full
def test_the_command_needs_no_torch_for_the_rules(tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "rows.csv", index=False)
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import anchorlens.__main__"
    done = subprocess.run(
        [sys.executable, "-c", code, "label", tmp_path / "rows.csv", "--reader", "rules"],
        capture_output=True,
        text=True,
    )
    *lines, has_torch = done.stdout.splitlines()
    assert ([json.loads(line)["correct"] for line in lines], has_torch) == (
        [True, True, False, None, None],
        "False",
    )
    assert "2 of 3 graded responses are right" in done.stderr


@pytest.mark.full
@pytest.mark.real
def test_the_hard_cases_with_the_default_reader():
    table = al.label([{key: case[key] for key in ("question", "answers", "response")} for case in CASES])
    assert table["correct"].tolist() == [case["correct"] for case in CASES]
    for case, answer in zip(CASES, table["answer"].fillna(""), strict=True):
        assert answer == (case["answer_span"] or answer), case
    assert (table["answer_by"] == "reader").sum() > 20


@pytest.mark.full
@pytest.mark.real
def test_the_readers_answer_is_that_of_plain_transformers():
    question, response = (
        "What ship took the naturalist?",
        "Charles Darwin sailed on the Beagle, a small vessel.",
    )
    words = hf.AutoTokenizer.from_pretrained(DEFAULT_READER)
    inputs = words(question, response, return_tensors="pt")
    with torch.no_grad():
        output = hf.AutoModelForQuestionAnswering.from_pretrained(DEFAULT_READER)(**inputs)
    start, end = output.start_logits[0, 1:].argmax() + 1, output.end_logits[0, 1:].argmax() + 1
    plain = words.decode(inputs["input_ids"][0, start : end + 1]).strip().removeprefix("the ")
    assert al.label([{"question": question, "response": response}]).loc[0, "answer"] == plain == "Beagle"
