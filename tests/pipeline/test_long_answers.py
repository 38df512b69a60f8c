"""A sentence is an example. Its numbers are those of plain transformers on that sentence alone."""

import itertools

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens.core.example import from_table
from anchorlens.models.adapter import Adapter

LAYERS = range(tiny.N_LAYERS)
ROWS = tiny.long_answers()


def run(model, rows=ROWS, **options):
    return al.run(model, {"Long": rows}, progress=False, **{"block": "context", "prompt": "raw"} | options)


@pytest.fixture(scope="module")
def long_study(model_of):
    return run(model_of())


def some(study):
    return list(enumerate(from_table(study.examples)))[::7]


def mean_of(plain, example, tokens=None, shift=0, **options):
    _, activations = reference.forward(plain, tokens or example.token_ids, **options)
    return activations[:, [position + shift for position in example.answer_positions]].mean(1)


def test_each_sentence_is_a_row_with_its_place_and_label(long_study):
    examples = long_study.examples
    assert examples["skipped"].isna().all() and examples["parent_id"].nunique() == len(ROWS)
    rows = {row["id"]: row for row in ROWS}
    for sentence in examples.itertuples():
        row = rows[sentence.parent_id]
        assert sentence.answer == row["response"][sentence.start : sentence.end]
        assert sentence.answer.endswith("there.") and sentence.writer == row["writer"]
        touched = [start < sentence.end and sentence.start < end for start, end in row["wrong_spans"]]
        assert sentence.correct == (not any(touched))
    assert (examples.groupby("context")["fold"].nunique() == 1).all()
    assert (long_study.settings.position, long_study.settings.penalty) == ("mean", 0.001)


@pytest.mark.parametrize(
    ("family", "mode", "site"),
    [
        ("llama3", "mask", "resid_post"),
        ("llama3", "zero", "mlp_out"),
        ("gpt2", "mask", "attn_out"),
        ("mistral", "mask", "resid_post"),  # whose sliding window rules out the prefix tree
    ],
)
def test_every_condition_equals_plain_transformers(model_of, folder_of, kind, family, mode, site):
    study = run(model_of(family, kind), mode=mode, site=site)
    plain = tiny.plain(folder_of(family))
    read = {
        name: torch.stack([study.activations(layer, condition=name) for layer in LAYERS], dim=1)
        for name in ("clean", "knockout", "random")
    }
    for row, example in some(study):
        assert read["clean"][row] == pytest.approx(mean_of(plain, example, site=site), abs=2e-4)
        hiding = reference.knocking_out(example.context_positions, LAYERS, mode)
        assert read["knockout"][row] == pytest.approx(
            mean_of(plain, example, site=site, edit=hiding), abs=2e-4
        )
        logits, _ = reference.forward(plain, example.token_ids)
        probability = reference.probability(logits, example.token_ids, example.answer_positions)
        assert example.mean_logprob == pytest.approx(
            np.log(probability) / len(example.answer_positions), abs=1e-3
        )
        if mode == "mask":  # under which it does not matter what the hidden tokens are
            end = example.context_positions[-1] + 1
            size = len(example.context_positions)
            tokens = [*example.token_ids[:end], *[7] * size, *example.token_ids[end:]]
            hiding = reference.knocking_out(range(end, end + size), LAYERS)
            control = mean_of(plain, example, tokens, size, site=site, edit=hiding)
            assert read["random"][row] == pytest.approx(control, abs=2e-4)


@pytest.mark.parametrize("position", ["answer", "last"])
def test_the_last_token_of_a_sentence_is_its_own(model_of, plain, position):
    study = run(model_of(), position=position, penalty=0.01)
    assert study.settings.penalty == 0.01
    for row, example in some(study):
        expected = reference.forward(plain, example.token_ids)[1][1, example.answer_positions[-1]]
        assert study.activations(1)[row] == pytest.approx(expected, abs=2e-4)


def count_tokens(monkeypatch):
    counts = []
    original = Adapter.run

    def counting(self, tokens, **options):
        counts.append(torch.as_tensor(tokens).numel())
        return original(self, tokens, **options)

    monkeypatch.setattr(Adapter, "run", counting)
    return counts


@pytest.mark.parametrize("mode", ["mask", "zero"])
def test_the_work_does_not_grow_with_the_number_of_sentences(model_of, monkeypatch, mode):
    monkeypatch.setattr("anchorlens.patching.anchored_knockout._attention_views", lambda *_: [])
    counts = count_tokens(monkeypatch)
    rows = tiny.long_answers(n_sentences=4)

    def tokens_with(size):
        def pieces(response):
            return list(itertools.pairwise([*range(0, len(response) - 3, size), len(response)]))

        counts.clear()
        study = run(
            model_of(), [row | {"sentence_spans": pieces(row["response"])} for row in rows], mode=mode
        )
        return sum(counts), study.examples

    few, examples = tokens_with(40)
    many, more_examples = tokens_with(8)
    assert len(more_examples) > 3 * len(examples) and many < 1.05 * few
    if mode == "mask":
        responses = examples.drop_duplicates("parent_id")
        prompts = responses.drop_duplicates("context")["prompt_length"].sum()
        said = (responses["token_ids"].map(len) - responses["prompt_length"]).sum()
        checks = 800
        assert few < 3 * (prompts + said) + checks


def test_edits_and_sweeps_read_the_mean_too(long_study, plain):
    table = long_study.intervene(al.Knockout("context", layers=[1]), name="middle", limit=4).table
    swept = (
        long_study.knockout(span="context", read_layer=2, limit=4).table.query("layer == 1").set_index("id")
    )
    dropped = long_study.intervene(al.Swap("context", source="nothing"), name="dropped", limit=4).table
    for example in from_table(long_study.examples[long_study.examples["id"].isin(table["id"])]):

        def p_right(mean, example=example):
            return pytest.approx(reference.probe(long_study, example, 2, mean[2]), abs=1e-4)

        hidden = mean_of(plain, example, edit=reference.knocking_out(example.context_positions, [1]))
        cell = "id == @example.id and layer == 2"
        assert table.query(cell)["p_after"].item() == p_right(hidden)
        assert swept.at[example.id, "after"] == p_right(hidden)
        assert swept.at[example.id, "before"] == p_right(mean_of(plain, example))
        kept = [token for at, token in enumerate(example.token_ids) if at not in example.context_positions]
        without = mean_of(plain, example, kept, -len(example.context_positions))
        assert dropped.query(cell)["p_after"].item() == p_right(without)


def test_short_answers_can_be_read_at_their_mean(model_of, plain):
    study = al.run(model_of(), {"Tiny": tiny.answered()}, position="mean", progress=False)
    examples = {example.id: example for example in from_table(study.examples)}
    assert max(len(example.answer_positions) for example in examples.values()) > 2
    for row in study.tables["source_scores"].query("layer == 1").dropna(subset="donor")[::9].itertuples():
        example = examples[row.id]
        asks = examples[row.donor]
        mixed = asks.prompt_ids() + example.token_ids[example.prompt_length :]
        mean = mean_of(plain, example, mixed, asks.prompt_length - example.prompt_length)
        p_right = torch.sigmoid(torch.tensor(row.z_own_answer))
        assert p_right == pytest.approx(reference.probe(study, example, 1, mean[1]), abs=1e-4)


@pytest.mark.full
def test_the_other_analyses_need_no_code_of_their_own(long_study):
    assert long_study.heads(span="context", limit=3, top=2).table["effect"].notna().any()
    assert long_study.patch(span="context", source="zero", limit=3).table["after"].notna().any()
    assert long_study.saliency(limit=3).table["saliency"].gt(0).all()
    assert long_study.causal_trace(limit=3, draws=1, readout="probe").table["effect"].notna().any()
    assert long_study.token_patch(limit=6).table["p_after"].notna().all()
    assert long_study.answer_only(limit=6).table["p_after"].notna().all()
    assert long_study.detect().table["auc"].between(0, 1).all()
    example = long_study.examples.iloc[4]
    stored = long_study.effects.query("id == @example.id and condition == 'knockout'")
    traced = long_study.trace(example["id"]).scores
    assert traced["p_clean"].to_numpy() == pytest.approx(stored["p_clean"].to_numpy(), abs=1e-4)


@pytest.mark.parametrize("analysis", ["idk", "generate", "steer"])
def test_what_needs_new_labels_is_refused_with_the_reason(long_study, analysis):
    with pytest.raises(al.AnchorlensError, match="sentences of a new response have no labels"):
        getattr(long_study, analysis)()


def test_one_instruction_does_not_tie_all_passages_and_none_is_needed(model_of):
    asked = run(model_of(), [row | {"question": "Summarise it."} for row in ROWS]).examples
    rows = [{name: cell for name, cell in row.items() if name != "question"} for row in ROWS]
    unasked = run(model_of(), rows).examples
    for examples in (asked, unasked):
        assert examples["group"].nunique() == examples["context"].nunique() and examples["fold"].notna().all()
    with pytest.raises(al.AnchorlensError, match=r'no question to knock out\. Set block="context"'):
        run(model_of(), rows, block="question")


def test_responses_to_one_question_share_a_fold_with_no_passage(model_of):
    rows = [{name: cell for name, cell in row.items() if name != "context"} for row in ROWS]
    study = run(model_of(), rows, block="question", prompt="short")
    assert (study.examples.groupby("question")["fold"].nunique() == 1).all()
    assert {"knockout", "random"} <= set(study.effects["condition"])


def test_rows_that_cannot_be_split_are_counted(model_of):
    odd = [{"wrong_spans": None}, {"response": " ", "wrong_spans": []}, {"start": 5}]
    rows = [*ROWS, *(ROWS[0] | {"id": f"odd{number}"} | cells for number, cells in enumerate(odd))]
    examples = run(model_of(), rows).examples.set_index("id")
    assert examples.at["odd0:0", "skipped"].startswith("no wrong_spans")
    assert examples.at["odd1:0", "skipped"] == "the response has no sentence"
    assert (examples.at["odd2:0", "start"], examples.at["odd2:0", "user_start"]) == (0, 5)


def test_a_limit_takes_whole_responses(model_of):
    counts = run(model_of(), limit=5).examples["parent_id"].value_counts()
    assert len(counts) == 5 and (counts >= 3).all()


def test_a_folder_carries_on_and_takes_corrected_labels(model_of, tmp_path, quick_pictures, monkeypatch):
    first = run(model_of(), out=tmp_path / "run")
    pd.testing.assert_frame_equal(run(model_of(), out=tmp_path / "run").effects, first.effects)
    study = al.load(tmp_path / "run", model=model_of(), progress=False)
    counts = count_tokens(monkeypatch)
    assert study.activations(1, condition="random").isfinite().all() and not counts
    sentence = study.examples.iloc[3]
    corrected = study.relabel([{"id": sentence["id"], "correct": not sentence["correct"]}]).examples
    assert corrected.at[3, "correct"] != sentence["correct"]
    kept = ["answer", "answer_by", "answer_positions", "start", "group"]
    pd.testing.assert_frame_equal(corrected[kept], study.examples[kept])
    for edit in ({"start": 1}, {"response": "Other words."}, {"answer": "has"}):
        with pytest.raises(al.AnchorlensError, match="wrong_spans"):
            study.relabel([{"id": sentence["id"]} | edit])


def test_a_runs_own_examples_run_again(long_study, model_of):
    again = run(model_of(), long_study.examples)
    columns = ["id", "answer_by", "answer_positions", "correct", "fold", "parent_id", "start"]
    pd.testing.assert_frame_equal(again.examples[columns], long_study.examples[columns])
    assert again.activations(2) == pytest.approx(long_study.activations(2), abs=1e-4)
