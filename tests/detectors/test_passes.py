"""The detectors that run the model again, against plain transformers and the exported hooks."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.detectors import baselines, reweighting
from anchorlens.detectors.compare import Comparison, detect
from anchorlens.detectors.evidence import from_run
from anchorlens.detectors.methods import predict, train
from anchorlens.detectors.reweighted_pass import Passage, Variant, batches


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(reweighting, "STEPS", 3)


def evidence_of(model, rows=None, **settings):
    study = al.run(model, {"Tiny": rows or tiny.answered(40)}, folds=3, progress=False, **settings)
    return from_run(study._workspace, ["Tiny"])


def passages_of(evidence):
    return [Passage.of(row) for row in evidence.rows.itertuples()]


@pytest.mark.parametrize("site", ["resid_post", "attn_out"])
def test_reweighting_at_zero_strength_equals_the_plain_pass(model, site):
    evidence = evidence_of(model, site=site)
    gate = np.linspace(0, 1, len(evidence.rows))
    variants = [Variant(torch.zeros(2, layer + 1), gate) for layer in (0, 2)]
    found = reweighting.reweighted(evidence, passages_of(evidence), variants)
    for index, layer in enumerate((0, 2)):
        torch.testing.assert_close(found[:, index], evidence.read("clean", layer), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama3", "mistral", "gpt2"])
def test_the_batched_pass_equals_one_whole_example_at_a_time(model_of, kind, family):
    model = model_of(family, kind)
    evidence = evidence_of(model, prompt="raw")  # keeps the question inside Mistral's window
    passages, rng = passages_of(evidence), np.random.default_rng(0)
    variants = [
        Variant(torch.tensor(rng.random((2, size))).float(), rng.random(len(passages))) for size in (2, 3)
    ]
    found = reweighting.reweighted(evidence, passages, variants)
    assert max(map(len, batches(passages))) > 1
    assert (found[:, 1] - evidence.read("clean", 2)).abs().max() > 0.01
    for example in range(0, len(passages), 7):
        passage = passages[example]
        for index, variant in enumerate(variants):
            store, g = {}, variant.gate[example]

            def scale(pattern, hook, passage=passage, variant=variant, g=g):
                a, b = variant.strengths[:, hook.layer()]
                pattern = pattern.clone()
                for query in passage.answer:
                    pattern[:, :, query, passage.question] *= 1 + g * a - (1 - g) * b
                return pattern

            edits = [(f"blocks.{layer}.attn.hook_pattern", scale) for layer in range(variant.layer + 1)]
            with torch.no_grad():
                model.run_with_hooks(
                    torch.tensor([passage.tokens], device=tiny.DEVICE),
                    fwd_hooks=edits + al.hooks.capture(store),
                )
            torch.testing.assert_close(
                found[example, index], store[variant.layer][0, -1].cpu(), atol=2e-4, rtol=2e-4
            )


def test_a_user_s_own_hook_gets_whole_rows(model):
    def steer(residual, hook):
        return residual + (torch.arange(residual.shape[1], device=tiny.DEVICE) == 2)[:, None]

    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", steer)]):
        evidence = evidence_of(model)
        variant = Variant(torch.zeros(2, 3), np.ones(len(evidence.rows)))
        found = reweighting.reweighted(evidence, passages_of(evidence), [variant])
        torch.testing.assert_close(found[:, 0], evidence.read("clean", 2), atol=1e-4, rtol=1e-4)


def test_the_gradient_agrees_with_finite_differences(model):
    evidence = evidence_of(model)
    learner = reweighting.Learner(Comparison(evidence).training, passages_of(evidence))
    examples = max(batches(learner.passages), key=len)
    gradient = sum(share[0] for share in learner.gradients(examples))
    strengths, losses = learner.variants[0].strengths.data, []
    for step in (0.01, -0.01):
        strengths[:] = step * gradient.sign()
        losses.append(learner.loss(examples).item())
    assert gradient.abs().sum() > 1e-3
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(gradient.abs().sum().item(), rel=0.02)


@pytest.mark.parametrize("gradients_on", [True, False])
def test_training_keeps_its_bounds_and_leaves_the_model_alone(model, monkeypatch, gradients_on):
    monkeypatch.setattr(reweighting, "LEARNING_RATE", 2.0)
    evidence = evidence_of(model)
    comparison = Comparison(evidence)
    with torch.set_grad_enabled(gradients_on):
        trained = train("reweighting", comparison.training.without_last())
    a, b = np.concatenate([weights["strengths"] for weights, _ in trained], axis=1)
    assert min(a.min(), b.min()) == 0
    assert a.max() > 1 >= b.max()
    assert all(weight.grad is None for weight in model.parameters())
    assert not evidence.engine().adapter.has_user_hooks()
    (weights, held_out), test = trained[0], comparison.fold == 0
    np.testing.assert_allclose(predict("reweighting", weights, evidence)[test], held_out[test], atol=1e-4)


def test_a_fold_s_labels_do_not_affect_its_reweighting(model_of):
    evidence = evidence_of(model_of(), tiny.answered(60))
    held_out = (evidence.rows["fold"] == 0).to_numpy(bool)
    changed = replace(evidence, rows=evidence.rows.assign(correct=evidence.rows["correct"] ^ held_out))
    before, after = (Comparison(part).scores("reweighting") for part in (evidence, changed))
    np.testing.assert_allclose(before[held_out], after[held_out], atol=1e-3)
    assert np.abs(before - after)[~held_out].max() > 0.01


def test_both_are_at_chance_on_meaningless_labels(model_of):
    rows = [
        {"question": f"What is the capital of {a} {b}?", "response": f"{b}", "correct": tiny.coin(f"{a} {b}")}
        for a in range(100, 120)
        for b in range(200, 220)
    ]
    evidence = evidence_of(model_of(), rows)
    comparison = Comparison(evidence)
    for name in ("reweighting", "p_true"):
        assert roc_auc_score(comparison.training.correct, comparison.scores(name)) == pytest.approx(
            0.5, abs=0.1
        )


@pytest.mark.parametrize("prompt", ["raw", "chat"])
def test_p_true_equals_plain_transformers(model, plain, prompt):
    evidence, tokenizer = evidence_of(model, prompt=prompt), model.tokenizer
    found = baselines.p_true(evidence)[:, 0]
    for index in (0, 17):
        row = evidence.rows.iloc[index]
        text = f"{row.question}\nProposed answer: {row.answer}\nIs it correct, yes or no?"
        if prompt == "chat":
            text = f"<s><|user|>\n{text}<|end|>\n<|assistant|>\n<think>\n</think>\n"
        elif evidence.engine().adapter.bos is not None:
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
    study = al.run(model_of(), {"Tiny": rows}, prompt="raw", folds=3, progress=False)
    table, detections, _ = detect(study._workspace, "p_true")
    assert table.set_index("detector")["n"].to_dict() == {"p_true": 39, "probe": 40}
    assert detections["score"].isna().sum() == 1
