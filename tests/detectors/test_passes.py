"""The detectors that run the model again, against plain transformers and the exported hooks."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.detectors.compare import Comparison
from anchorlens.detectors.methods import baselines, reweighting
from anchorlens.detectors.registry import predict, train


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(reweighting, "STEPS", 3)


def examples_of(model, rows=None, **settings):
    study = al.run(
        model, {"Tiny": rows or tiny.answered(40)}, folds=3, sources=False, progress=False, **settings
    )
    return study._state.examples(study._state.runner, "Tiny")


@pytest.mark.parametrize("site", ["resid_post", "attn_out"])
def test_reweighting_at_zero_strength_equals_the_plain_pass(model, site):
    examples = examples_of(model, site=site)
    gate = np.linspace(0, 1, len(examples.rows))
    variants = [(torch.zeros(2, layer + 1), gate) for layer in (0, 2)]
    found = reweighting.reweighted(examples, variants)
    for index, layer in enumerate((0, 2)):
        torch.testing.assert_close(found[index], examples.read("clean", layer), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama3", "mistral", "gpt2"])
def test_the_batched_pass_equals_one_whole_example_at_a_time(model_of, kind, family):
    model = model_of(family, kind)
    examples = examples_of(model, prompt="raw")  # keeps the question inside Mistral's window
    everyone, rng = examples.examples, np.random.default_rng(0)
    variants = [(torch.tensor(rng.random((2, size))).float(), rng.random(len(everyone))) for size in (2, 3)]
    found = reweighting.reweighted(examples, variants)
    assert (found[1] - examples.read("clean", 2)).abs().max() > 0.01
    for example in range(0, len(everyone), 7):
        one = everyone[example]
        for index, (strengths, gate) in enumerate(variants):
            store, g, top = {}, gate[example], strengths.shape[1] - 1

            def scale(pattern, hook, one=one, strengths=strengths, g=g):
                a, b = strengths[:, hook.layer()]
                pattern = pattern.clone()
                for query in one.answer_positions:
                    pattern[:, :, query, list(one.blocked_positions)] *= 1 + g * a - (1 - g) * b
                return pattern

            edits = [(f"blocks.{layer}.attn.hook_pattern", scale) for layer in range(top + 1)]
            with torch.no_grad():
                model.run_with_hooks(
                    torch.tensor([one.probed_tokens()], device=tiny.DEVICE),
                    fwd_hooks=edits + al.hooks.capture(store),
                )
            torch.testing.assert_close(found[index, example], store[top][0, -1].cpu(), atol=2e-4, rtol=2e-4)


@pytest.mark.full
def test_a_user_s_own_hook_gets_whole_rows(model):
    def steer(residual, hook):
        return residual + (torch.arange(residual.shape[1], device=tiny.DEVICE) == 2)[:, None]

    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", steer)]):
        examples = examples_of(model)
        variant = (torch.zeros(2, 3), np.ones(len(examples.rows)))
        found = reweighting.reweighted(examples, [variant])
        torch.testing.assert_close(found[0], examples.read("clean", 2), atol=1e-4, rtol=1e-4)


def test_the_gradient_agrees_with_finite_differences(model):
    examples = examples_of(model)
    learner, rows = reweighting.Learner(Comparison(examples).training), range(12)
    plain, gradient = learner.plains[0], learner.gradients(rows)[0]
    lines, losses = learner.weights[0][plain.split.scorer], []
    for step in (0.01, -0.01):
        found = reweighting.reweighted(examples, [(step * gradient.sign(), plain.p_q)])[0]
        p = ((found * lines[:, :-1]).sum(-1) + lines[:, -1]).sigmoid().numpy()
        losses.append(-np.log(np.where(plain.split.labels, p, 1 - p))[rows][plain.split.train[rows]].sum())
    assert gradient.abs().sum() > 1e-3
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(gradient.abs().sum().item(), rel=0.02)


@pytest.mark.full
@pytest.mark.parametrize("gradients_on", [True, False])
def test_training_keeps_its_bounds_and_leaves_the_model_alone(model, monkeypatch, gradients_on):
    monkeypatch.setattr(reweighting, "LEARNING_RATE", 2.0)
    examples = examples_of(model)
    comparison = Comparison(examples)
    with torch.set_grad_enabled(gradients_on):
        trained = train("reweighting", comparison.training.without_last())
    a, b = np.concatenate([weights["strengths"] for weights, _ in trained], axis=1)
    assert min(a.min(), b.min()) == 0
    assert a.max() > 1 >= b.max()
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(point.fwd_hooks for point in model.hook_dict.values())
    (weights, held_out), test = trained[0], comparison.fold == 0
    np.testing.assert_allclose(predict("reweighting", weights, examples)[test], held_out[test], atol=1e-4)


@pytest.mark.full
def test_a_fold_s_labels_do_not_affect_its_reweighting(model_of):
    examples = examples_of(model_of(), tiny.answered(60))
    held_out = (examples.rows["fold"] == 0).to_numpy(bool)
    changed = replace(examples, rows=examples.rows.assign(correct=examples.rows["correct"] ^ held_out))
    before, after = (Comparison(part).scores("reweighting") for part in (examples, changed))
    np.testing.assert_allclose(before[held_out], after[held_out], atol=1e-3)
    assert np.abs(before - after)[~held_out].max() > 0.01


@pytest.mark.full
def test_both_are_at_chance_on_meaningless_labels(model_of):
    rows = [
        {"question": f"What is the capital of {a} {b}?", "response": f"{b}", "correct": tiny.coin(f"{a} {b}")}
        for a in range(100, 120)
        for b in range(200, 220)
    ]
    examples = examples_of(model_of(), rows)
    comparison = Comparison(examples)
    for name in ("reweighting", "p_true"):
        assert roc_auc_score(comparison.training.correct, comparison.scores(name)) == pytest.approx(
            0.5, abs=0.1
        )


@pytest.mark.parametrize("prompt", ["raw", "chat"])
def test_p_true_equals_plain_transformers(model, plain, prompt):
    examples, tokenizer = examples_of(model, prompt=prompt), model.tokenizer
    found = baselines.p_true({}, examples)[:, 0]
    for index in (0, 17):
        row = examples.rows.iloc[index]
        text = f"{row.question}\nProposed answer: {row.answer}\nIs it correct, yes or no?"
        if prompt == "chat":
            text = f"<s><|user|>\n{text}<|end|>\n<|assistant|>\n<think>\n</think>\n"
        elif examples.runner.engine.adapter.bos is not None:
            text = f"<s>{text}"
        logprobs = []
        for word in ("Yes", "No") if prompt == "chat" else (" Yes", " No"):
            opening, verdict = (tokenizer.encode(part, add_special_tokens=False) for part in (text, word))
            with torch.no_grad():
                logits = plain(torch.tensor([opening + verdict])).logits[0, len(opening) - 1 : -1]
            logprobs.append(logits.log_softmax(-1)[range(len(verdict)), verdict].sum().item())
        assert found[index] == pytest.approx(logprobs[0] - logprobs[1], abs=1e-3)


def test_p_true_skips_and_counts_prompts_that_no_longer_fit(model_of):
    rows = tiny.answered(40)
    rows[0] = rows[0] | {"question": "What is the" + " capital" * 110 + " of France?", "subject": "France"}
    study = al.run(model_of(), {"Tiny": rows}, prompt="raw", folds=3, sources=False, progress=False)
    table, detections = study.detect("p_true").table, study.tables["detections"]
    assert table.set_index("detector")["n"].to_dict() == {"p_true": 39, "probe": 40}
    assert detections["score"].isna().sum() == 1
