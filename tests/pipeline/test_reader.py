"""The reader in a run: when it is used, what it is shown, and what a run records of it."""

import shutil
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers as hf

import anchorlens as al
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.reader_model import Reader, _best_span
from anchorlens.pipeline.reader_task import FindAnswers, cached_spans
from anchorlens.text.passages import Passage

pytestmark = pytest.mark.usefixtures("quick_pictures")


@pytest.fixture
def default_reader(monkeypatch, tmp_path):
    """Where `reader="auto"` looks. Nothing is there yet."""
    monkeypatch.setattr("anchorlens.pipeline.reader.DEFAULT_READER", str(tmp_path / "reader"))
    return tmp_path / "reader"


@pytest.fixture
def shown(monkeypatch):
    passages, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, passage: passages.append(passage) or read(self, passage))
    return passages


def test_the_best_span_is_that_of_a_search_by_hand():
    draw = torch.Generator().manual_seed(0)
    for _ in range(100):
        starts, ends = torch.randn(2, 30, generator=draw)
        allowed, new = torch.rand(2, 30, generator=draw) < torch.tensor([[0.8], [0.1]])
        valid = [
            (starts[a] + ends[b], (a, b))
            for a in range(30)
            for b in range(a, min(a + 24, 30))
            if allowed[a : b + 1].all() and new[a : b + 1].any()
        ]
        assert _best_span(starts, ends, allowed, new) == max(valid, default=(0, None))[1]


@pytest.mark.parametrize("question", ["Who?", "I am asking about it. " * 40 + "Who?"], ids=["short", "long"])
def test_a_long_passage_is_read_to_its_end(tmp_path, question):
    reader = Reader(tiny.save_reader(tmp_path))
    text = " ".join(f"w{index:03}" for index in range(400))
    seen = []
    reader.model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["input_ids"][0]), with_kwargs=True
    )
    for start in (0, 470, 1000, len(text) - 9):
        only = ((start, start + 9),)
        first, last = reader.read(Passage(question, text, only, only))
        assert start <= first < last <= start + 9
    seen.clear()
    reader.read(Passage(question, text, ((0, len(text)),), ((0, len(text)),)))
    windows = [reader.tokenizer.decode(ids) for ids in seen]
    assert max(map(len, seen)) == 384 and all("? [SEP]" in window for window in windows)
    assert all(any(f"w{index:03} w{index + 1:03}" in window for window in windows) for index in range(399))


def test_no_earlier_result_serves_a_passage_that_may_have_been_cut():
    short, long = (Passage("Who?", "Ab " * count, (), ()) for count in (100, 200))
    keys = []

    def compute(task, items):
        keys.append(task.key(items))
        return SimpleNamespace(shards=lambda: [task.compute(None, items)])

    def read(passage):
        return 0, len(passage.text)

    spans = cached_spans(SimpleNamespace(compute=compute), "weights", read, [long, short, long])
    assert spans == [(0, 600), (0, 300), (0, 600)]
    for key, items, serves in zip(keys, ([short], [long, long]), (True, False), strict=True):
        earlier = FindAnswers("weights", read).key(items)
        shared = {*earlier.file_names("model"), *earlier.row_keys("model"), *earlier.released_row_keys()}
        shared &= {*key.file_names("model"), *key.row_keys("model"), *key.released_row_keys()}
        assert len(shared) == (4 if serves else 0)


def test_its_folder_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny.save_reader(tmp_path / "reader")
    table = al.label(tiny.sentences(1), reader="~/reader", progress=False)
    assert table.attrs["reader"]["name"] == str(tmp_path / "reader")


def test_it_places_the_probe_and_never_sees_the_gold(model_of, default_reader, shown):
    tiny.save_reader(default_reader)
    rows = [row for row in tiny.sentences() if tiny.coin(row["question"])][:12]  # right, wherever it points
    study = al.run(model_of(), rows, progress=False)
    other = al.run(model_of(), [row | {"answers": ["maps"]} for row in rows], progress=False).examples
    assert shown[:12] == shown[12:] and len(shown) == 24
    assert study.examples["probe_position"].equals(other["probe_position"])
    assert study.record["reader"]["name"] == str(default_reader)
    assert set(study.examples["answer_by"]) == {"reader"}
    labels = al.label(rows, progress=False)
    for column in ("answer", "correct", "span_disagrees"):
        assert study.examples[column].equals(labels[column])
    for one in study.examples.itertuples():
        assert one.answer.endswith(model_of().tokenizer.decode(one.token_ids[one.probe_position]).strip("� "))
    assert any(f"in {labels['span_disagrees'].sum()} of 12 rows the label" in note for note in study.warnings)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (tiny.questions(4), {"max_new_tokens": 3}),
        (tiny.answered(4), {}),
        (tiny.sentences(4), {"reader": "rules"}),
    ],
    ids=["short prompt", "short answers", "rules"],
)
def test_nothing_is_loaded_where_no_sentence_needs_it(model_of, monkeypatch, rows, options):
    monkeypatch.delattr("anchorlens.pipeline.reader_model.Reader")
    study = al.run(model_of(), rows, progress=False, **options)
    assert "reader" not in set(study.examples["answer_by"].dropna())
    assert not any("reader" in note for note in study.warnings)


def test_a_run_without_it_says_so_and_keeps_to_the_rules(model_of, default_reader, tmp_path):
    first = al.run(model_of(), {"A": tiny.sentences(4)}, out=tmp_path / "run", progress=False)
    assert "no model folder" in first.record["reader"]["reason"]
    tiny.save_reader(default_reader)
    al.run(model_of(), {"B": tiny.sentences(4)}, out=tmp_path / "run", progress=False)
    study = al.load(tmp_path / "run")
    assert study.examples["answer_by"].tolist() == ["rules"] * 8
    assert any("reader could not be loaded" in note for note in study.warnings)


def test_a_stopped_run_keeps_its_reader(model_of, default_reader, tmp_path, monkeypatch, shown):
    tiny.save_reader(default_reader)
    data = {"A": tiny.sentences(4)}
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(ExampleSet, "activations", lambda *_: 1 / 0)
        al.run(model_of(), data, out=tmp_path / "run", progress=False)
    shutil.rmtree(default_reader)
    study = al.run(model_of(), data, out=tmp_path / "run", progress=False)
    assert (set(study.examples["answer_by"]), len(shown)) == ({"reader"}, 4)
    more = {"B": tiny.sentences(6)}
    with pytest.raises(al.AnchorlensError, match="reader that this work began with"):
        al.run(model_of(), more, out=tmp_path / "run", progress=False)
    tiny.save_reader(default_reader, seed=1)
    with pytest.raises(al.AnchorlensError, match="no longer the reader"):
        al.run(model_of(), more, out=tmp_path / "run", progress=False)


def test_a_later_set_may_be_the_first_to_need_it(model_of, default_reader, tmp_path):
    tiny.save_reader(default_reader)
    for data in ({"A": tiny.answered(4)}, {"B": tiny.sentences(4)}):
        al.run(model_of(), data, out=tmp_path / "run", progress=False)
    study = al.load(tmp_path / "run")
    assert study.examples["answer_by"].tolist() == ["rules"] * 4 + ["reader"] * 4
    assert study.record["reader"]["weights"]


def test_a_named_reader_must_load(tmp_path):
    headless = tiny.save_reader(tmp_path / "plain", head=hf.AutoModel)
    for reader, message in (
        (tmp_path / "none", "no model folder"),
        (headless, "not trained"),
        (3, "must be"),
    ):
        with pytest.raises(al.AnchorlensError, match=message):
            al.label(tiny.sentences(1), reader=reader)


def test_a_saved_detector_reads_as_its_run_did(model_of, tmp_path):
    rows = tiny.sentences(40)
    study = al.run(
        model_of(), rows, reader=tiny.save_reader(tmp_path / "reader"), sources=False, progress=False
    )
    study.detector("probe").save(tmp_path / "detector")
    scored = al.load_detector(tmp_path / "detector", model=model_of()).score(rows, progress=False)
    assert scored["answer"].equals(study.examples["answer"])
    assert not scored["answer"].equals(al.label(rows, reader="rules")["answer"])
