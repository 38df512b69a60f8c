"""What becomes of each row: spans, the user's own answers and labels, and skips."""

import random

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch

import anchorlens as al

FRANCE = {"question": "What is the capital of France?", "answers": ["Paris"], "subject": "France"}


def examples(model, rows, **options):
    return al.run(model, rows, progress=False, **options).examples


def text_at(model, example, span):
    return model.tokenizer.decode([example["token_ids"][at] for at in example[f"{span}_positions"]]).strip()


@pytest.mark.parametrize("prompt", ["short", "chat"])
def test_subjects_get_every_overlapping_token_from_the_right_place(model, prompt):
    subjects = ["Dvořák", "東京", "e", "W", "spider"]
    rows = [
        {"question": f"Who wrote {name}?", "subject": name, "response": "Ann", "correct": True}
        for name in subjects
    ]
    system = {"system": "Who wrote spider?"} if prompt == "chat" else {}
    for name, example in zip(
        subjects, examples(model, rows, prompt=prompt, **system).to_dict("records"), strict=True
    ):
        assert text_at(model, example, "subject") == name
        after = model.tokenizer.decode(example["token_ids"][example["subject_positions"][-1] + 1 :])
        assert after.startswith("?")
        assert "Who wrote" not in after
        assert not set(example["random_positions"]) & set(example["question_positions"])
        assert min(example["random_positions"]) >= example["question_start"]


def test_the_span_never_depends_on_the_gold_answer(model):
    rows = [FRANCE | {"response": "Lyon, or maybe Paris", "answers": [gold]} for gold in ("Lyon", "Paris")]
    first, second = examples(model, rows).to_dict("records")
    assert first["answer_positions"] == second["answer_positions"]


def test_given_ids_are_used_even_if_the_text_would_give_others(model):
    letters = [model.tokenizer.convert_tokens_to_ids(letter) for letter in "capital"]
    assert letters != model.tokenizer.encode("capital", add_special_tokens=False)
    rows = [
        {"question": "Who?", "correct": True} | given
        for given in ({"response_ids": [*letters, 1]}, {"response": "capital"})
    ]
    study = al.run(model, rows, progress=False)
    kept, again = study.examples.to_dict("records")
    assert kept["token_ids"][kept["prompt_length"] :] == letters
    assert (kept["retokenized"], again["retokenized"]) == (False, True)
    assert any("tokenised again" in warning for warning in study.warnings)


def test_a_prefix_that_merges_with_the_question_is_not_cached_wrongly(model, plain):
    rows = [{"question": question, "answers": ["x"]} for question in ("ital of Peru?", "e Verde?", "s?")]
    found = examples(model, rows, prompt="The cap{question}", max_new_tokens=3)
    for row, example in zip(rows, found.itertuples(), strict=True):
        prompt = example.token_ids[: example.prompt_length]
        assert prompt == [0, *model.tokenizer.encode("The cap" + row["question"], add_special_tokens=False)]
        assert example.token_ids[len(prompt) :] == reference.greedy(plain, prompt, 3)


def test_reasoning_is_no_answer(model, tmp_path, kind):
    norway = {"question": "What is the capital of Norway?", "answers": ["Oslo"]}
    closed, unclosed = examples(
        model,
        [norway | {"response": text} for text in ("<think>Oslo?</think> Bergen", "<think>Oslo")],
        prompt="chat",
        thinking=True,
    ).to_dict("records")
    assert (closed["correct"], text_at(model, closed, "answer")) == (False, "Bergen")
    assert (unclosed["correct"], unclosed["skipped"]) == (False, "no answer")
    opens = tiny.load(tiny.save(tmp_path, chat_template=tiny.CHAT + "<think>\n"), kind)
    (cut,) = examples(opens, [norway | {"response": "Oslo"}], prompt="chat", thinking=True).to_dict("records")
    assert (cut["correct"], cut["skipped"]) == (False, "no answer")


def test_rows_win_over_functions_and_functions_over_rules(model):
    base = {"question": "What is the capital of France?", "response": "It is old Lyon"}
    rows = [base, base | {"correct": False, "subject": "France", "answer_span": "old"}]
    first, second = examples(
        model, rows, grader=lambda *_: True, extractor=lambda _: (["What", "of"], None)
    ).to_dict("records")
    assert (first["correct"], text_at(model, first, "question")) == (True, "What of")
    assert (second["correct"], text_at(model, second, "question"), text_at(model, second, "answer")) == (
        False,
        "France",
        "old",
    )
    with pytest.raises(al.AnchorlensError, match="True or False"):
        examples(model, rows, grader=lambda *_: "no")


def test_a_runs_own_examples_give_the_same_run(model, study):
    again = al.run(model, {"Tiny": study.examples}, sources=False, progress=False)
    np.testing.assert_allclose(again.effects["p_after"], study.effects["p_after"], atol=1e-4)


def test_every_unusable_row_is_kept_with_its_reason(model):
    bad = {
        "longer than the model's context": {"question": "Why " * 200},
        "no answer": {"response": "I don't know."},
        "not in the question": {"subject": "Spain", "response": "Paris"},
        "not in the response": {"response": "Paris", "answer_span": "Lyon"},
        "outside the model's vocabulary": {"response_ids": [10**6]},
        "do not spell the response": {"response_ids": [400], "response": "Paris"},
    }
    study = al.run(
        model,
        tiny.answered() + [FRANCE | row | {"id": reason} for reason, row in bad.items()],
        progress=False,
    )
    skipped = study.examples.dropna(subset="skipped").set_index("id")
    assert all(reason in skipped.loc[reason, "skipped"] for reason in bad)
    assert skipped["fold"].isna().all()
    assert not set(skipped.index) & set(study.effects["id"])
    assert study.overview.loc[0, ["rows", "skipped"]].tolist() == [66, len(skipped)]


def test_rows_join_by_id_and_duplicates_share_a_fold(model):
    rows = tiny.answered()
    rows += [row | {"id": row["id"] + "-copy", "subject": None} for row in rows[:8]]
    shuffled = random.Random(0).sample(rows, len(rows))
    first, second = (al.run(model, data, sources=False, progress=False) for data in (rows, shuffled))
    keys = ["id", "condition", "layer"]
    pd.testing.assert_frame_equal(
        *(one.effects.sort_values(keys, ignore_index=True) for one in (first, second)), atol=5e-3
    )
    assert (first.examples.groupby("question")["fold"].nunique() <= 1).all()


def test_a_set_with_no_right_answers_keeps_its_examples(model, tmp_path, quick_pictures):
    data = {"Good": tiny.answered(), "Hard": [row | {"correct": False} for row in tiny.answered(30)]}
    al.run(model, data, out=tmp_path, progress=False)
    study = al.load(tmp_path)
    assert (study.examples["dataset"] == "Hard").sum() == 30
    assert set(study.curves["dataset"]) == {"Good"}
    assert any(warning.startswith("Hard has no probe: 0 answers are right") for warning in study.warnings)


def test_half_precision_shows_its_noise_floor(folder_of, kind):
    study = al.run(tiny.load(folder_of(), kind, torch.bfloat16), tiny.answered(), progress=False)
    assert study.record["datasets"]["data"]["noise_floor"]["n"] > 50
    assert any("rounding in bfloat16 alone flips" in warning for warning in study.warnings)


@pytest.mark.full
def test_the_users_hooks_act_on_whole_rows_and_survive_an_interrupt(folder_of, kind, plain):
    model, calls = tiny.load(folder_of("llama3"), kind).train(), []

    def users_hook(resid, hook):
        if len(calls) == 12:
            raise KeyboardInterrupt
        calls.append(0)
        return resid.index_fill(1, torch.tensor([2], device=resid.device), 1.0)

    model.add_hook("blocks.1.hook_resid_post", users_hook)
    before = (
        model.tokenizer.padding_side,
        model.training,
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
    )
    with pytest.raises(KeyboardInterrupt):
        al.run(model, tiny.answered(), batch_tokens=1024, progress=False)
    assert (
        model.tokenizer.padding_side,
        model.training,
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
    ) == before
    assert sum(len(point.fwd_hooks) for point in set(model.hook_dict.values())) == 1
    calls.append(0)
    study = al.run(model, tiny.answered(40), progress=False)
    example = next(study.examples.itertuples())
    states = reference.forward(plain, example.token_ids, patch=(1, "resid_post", [2], torch.ones(32)))[1]
    expected = reference.probe(study, example, 2, states[2, example.probe_position])
    assert study.effects.loc[2, "p_clean"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limt": 3}, "Did you mean 'limit'"),
        ({"prompt": "Q:"}, "holds {question} once"),
        ({"thinking": True}, "need a chat prompt"),
        ({"block": "context"}, "needs a context field"),
        ({"penalty": 0}, "above 0"),
        ({"folds": 2}, "from 3 to 20"),
    ],
)
def test_bad_settings_fail_before_the_model_loads(options, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.run("./no-model", [FRANCE], **options)
