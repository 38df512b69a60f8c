"""The published sets: hub rows through a mock, made-up files of each shape, and real files where present."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

from anchorlens.core.errors import DataError
from anchorlens.data import Question, fingerprint, load_sets, read_questions
from anchorlens.pipeline.record import as_recorded
from anchorlens.store.folder import RunFolder

REAL = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="the published files are not beside the checkout")

POPQA = {"id": 7, "subj": "Nan", "prop": "country", "obj": "Siam", "s_pop": 9, "o_pop": 1}
POPQA |= {"question": "Where is Nan?", "possible_answers": '["Thailand", "Siam"]', "s_aliases": '["N"]'}
TRIVIA = {"question": '"Who sang ""Help""?"', "question_id": "t1", "question_source": "a quiz"}
TRIVIA |= {"answer": {"value": "Beatles", "aliases": ["Fab Four"], "normalized_value": "beatles"}}
HOTPOT = {"id": "h1", "question": " Is A a B? ", "answer": "yes", "type": "comparison", "level": "hard"}
HOTPOT |= {"supporting_facts": {"title": ["A"], "sent_id": [0]}}
HOTPOT |= {"context": {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Three."]]}}
HUB = {
    "PopQA": (
        ("akariasai/PopQA", None, "test"),
        POPQA,
        Question(
            id="7",
            question="Where is Nan?",
            answers=("Thailand", "Siam"),
            subject="Nan",
            relation="country",
            popularity=9,
        ),
    ),
    "TriviaQA": (
        ("mandarjoshi/trivia_qa", "rc.nocontext", "validation"),
        TRIVIA,
        Question(id="t1", question='Who sang "Help"?', answers=("Beatles", "Fab Four")),
    ),
    "HotpotQA": (
        ("hotpotqa/hotpot_qa", "distractor", "validation"),
        HOTPOT,
        Question(id="h1", question="Is A a B?", answers=("yes",), relation="comparison"),
    ),
    "NQ": (
        ("google-research-datasets/nq_open", "nq_open", "validation"),
        {"question": "what is none", "answer": ["N/A", "---"]},
        Question(id="0", question="what is none", answers=("N/A", "---")),
    ),
}


@pytest.fixture(autouse=True)
def no_requests(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def hub(monkeypatch):
    rows = {address: [row] for address, row, _ in HUB.values()}

    def load_dataset(path, name=None, *, split):
        return datasets.Dataset.from_list(rows[path, name, split])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return rows


@pytest.mark.parametrize("name", HUB)
def test_by_name_and_from_a_saved_copy(hub, tmp_path, name):
    _, row, expected = HUB[name]
    frame = pd.DataFrame([row])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in (name.lower(), name.upper(), frame, *tmp_path.iterdir()):
        result = read_questions(source)
        assert (result.name, result.questions) == (name, [expected])


def test_triviaqa_repeats_ids_and_hides_some_answers(hub):
    hidden = TRIVIA | {"question_id": "t2", "answer": {"value": "<unk>", "aliases": []}}
    hub[HUB["TriviaQA"][0]] += [TRIVIA, hidden]
    rows = read_questions("triviaqa").questions
    assert [(row.id, row.skipped) for row in rows] == [("t1", None), ("t1#2", None), ("t2", "no gold answer")]


def test_with_no_hub_the_error_says_how_to_pass_a_file(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(DataError, match=r"offline.*--data PopQA=FILE"):
        read_questions("popqa")


@pytest.mark.parametrize("context", [HOTPOT["context"], [["A", ["One.", " Two."]], ["B", ["Three."]]]])
def test_hotpotqa_paragraphs_only_on_request(context):
    rows = [HOTPOT | {"context": context}]
    assert read_questions(rows).questions[0].context is None
    assert (
        read_questions(rows, columns={"context": "context"}).questions[0].context
        == "A: One. Two.\n\nB: Three."
    )


def test_a_users_file_is_not_taken_for_a_published_one():
    assert read_questions([{"question": "Who?", "answer": ["A"]}]).name == "data"
    assert read_questions([{"question": "Who?", "answer": "A", "type": "person"}]).name == "data"


def test_cloze_files(tmp_path):
    relation = {"name": "capital", "prompt_templates": ["The capital of {} is"]}
    relation["samples"] = [{"subject": "Colombia", "object": "Bogot\\u00e1"}]
    known = {"known_id": 0, "subject": "Colombia", "attribute": "Bogotá", "relation_id": "capital"}
    known |= {"prompt": "The capital of Colombia is", "template": "{} has", "prediction": " Cali"}
    for content in (relation, [known]):
        (tmp_path / "a.json").write_text(json.dumps(content))
        assert read_questions(tmp_path / "a.json").questions == [
            Question(
                id="0", question=known["prompt"], answers=("Bogotá",), subject="Colombia", relation="capital"
            )
        ]


@needs_real
@pytest.mark.parametrize(
    ("file", "name", "rows"),
    [
        ("popqa_all_columns.tsv", "PopQA", 2996),
        ("nq_open_dev.jsonl", "NQ", 3610),
        ("triviaqa.jsonl", "TriviaQA", 3000),
        ("triviaqa_official_sample.json", "TriviaQA", 1),
        ("triviaqa_official_unfiltered_dev.json", "TriviaQA", 3),
        ("hotpotqa_dev.jsonl", "HotpotQA", 7405),
        ("hotpotqa_dev_supporting_facts.jsonl", "HotpotQA", 500),
        ("hotpotqa_official_sample.json", "HotpotQA", 20),
        ("hotpotqa_hub_shape_sample.jsonl", "HotpotQA", 100),
        ("known_1000.json", "known_1000", 1209),
        ("relations/landmark_in_country.json", "landmark_in_country", 836),
    ],
)
def test_real_files(file, name, rows):
    result = read_questions(REAL / file)
    assert (result.name, len(result.questions), len({row.id for row in result.questions})) == (
        name,
        rows,
        rows,
    )
    for row in result.questions:
        assert row.answers
        assert row.skipped is row.context is row.response is row.property is None
        assert row.question == row.question.strip()
        assert name != "TriviaQA" or '""' not in row.question
        assert (row.subject or "") in row.question


@needs_real
def test_real_popqa_equals_pandas_reading():
    frame = pd.read_csv(REAL / "popqa.tsv", sep="\t", dtype=str, keep_default_na=False)
    rows = read_questions(REAL / "popqa.tsv").questions
    for ours, theirs in zip(rows, frame.itertuples(), strict=True):
        assert (ours.id, ours.question, ours.relation) == (theirs.id, theirs.question, theirs.prop)
        assert (ours.subject, ours.popularity) == (theirs.subj or None, int(theirs.s_pop))
        assert set(ours.answers) == {answer.strip() for answer in json.loads(theirs.possible_answers)}


def test_a_repeated_triviaqa_question_weighs_once_but_in_an_older_folder(hub, tmp_path):
    rows = [TRIVIA | {"question_id": f"t{n}", "question": f"Who is {n}?"} for n in range(30)]
    hub[HUB["TriviaQA"][0]] = rows + rows[:20]
    sample = load_sets("triviaqa", limit=25)["TriviaQA"]
    assert len({row.question for row in sample.questions}) == 25
    assert sample.notes == ["Left out, so that each question weighs once: 20 repeats."]
    hub[HUB["TriviaQA"][0]] = rows
    assert {row.id for row in sample.questions} == {
        row.id for row in load_sets("triviaqa", limit=25)["TriviaQA"].questions
    }
    hub[HUB["TriviaQA"][0]] = rows + rows[:20]
    as_released = sorted(read_questions("triviaqa").questions, key=lambda row: row.id)
    older = {"datasets": {"TriviaQA": {"hash": fingerprint(as_released)}}}
    assert len(as_recorded(load_sets("triviaqa"), RunFolder(tmp_path), older)["TriviaQA"].questions) == 50
