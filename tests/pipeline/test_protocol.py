"""A whole run against the literal protocol: one example at a time, knocked out in layers up to k only."""

import numpy as np
import pytest
import reference
import tiny
import torch
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import anchorlens as al


def check_against_the_literal_protocol(study, source, count=6, layers=range(tiny.N_LAYERS)):
    settings, examples = study.settings, study.examples
    effects = study.effects.set_index(["id", "condition", "layer"]).sort_index()
    used = examples[examples["skipped"].isna()]
    for example in used.iloc[:: len(used) // count].itertuples():
        clean = reference.forward(source, example.token_ids, site=settings.site)[1][:, example.probe_position]
        for condition, blocked in (
            ("knockout", example.blocked_positions),
            ("random", example.random_positions),
        )[: 2 if settings.block == "question" else 1]:
            for k in layers:
                edit = reference.knocking_out(blocked, range(k + 1), settings.mode)
                after = reference.forward(source, example.token_ids, site=settings.site, edit=edit)[1]
                p = reference.probe(study, example, k, clean[k])
                p_after = reference.probe(study, example, k, after[k, example.probe_position])
                row = effects.loc[(example.id, condition, k)]
                assert (row.p_clean, row.p_after) == pytest.approx((p, p_after), abs=1e-4)
                assert row.delta_p == pytest.approx(100 * (p_after - p if p > 0.5 else p - p_after), abs=0.02)
                assert row.flipped == ((p > 0.5) != (p_after > 0.5))


@pytest.mark.full
@pytest.mark.tl3
@pytest.mark.parametrize(
    ("family", "prompt"),
    [*((family, "short") for family in tiny.FAMILIES), ("mistral", "chat"), ("qwen3", "chat")],
)
def test_every_family(folder_of, kind, family, prompt):
    # A window that is shorter than the prompt, yet lets the answer reach the question.
    folder = folder_of(family, sliding_window=16) if family == "mistral" else folder_of(family)
    source = tiny.plain(folder)
    options = {"grader": tiny.coin, "max_new_tokens": 4, "sources": False, "progress": False}
    study = al.run(tiny.load(folder, kind), tiny.questions(48), prompt=prompt, **options)
    for example in study.examples.iloc[::20].itertuples():
        response = example.token_ids[example.prompt_length :]
        assert (
            response
            == reference.greedy(source, example.token_ids[: example.prompt_length], 4)[: len(response)]
        )
    check_against_the_literal_protocol(study, source, count=3)


def test_a_probe_does_not_read_rounding_noise(model_of, kind):
    """With a window of 4, the answer sees only the chat template, so all activations are the same."""
    rows = [row | {"response": "Lima"} for row in tiny.answered()]
    effects = al.run(model_of("mistral", kind), rows, prompt="chat", progress=False).effects
    assert (effects["p_clean"] - 0.5).abs().max() < 1e-4
    assert not effects["flipped"].any()


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "zero"},
        {"site": "attn_out", "position": "before_answer"},
        {"site": "mlp_out", "position": "last", "mode": "zero"},
        {"prompt": "raw", "position": "before_answer"},
        {"block": "context"},
        {"block": "both", "prompt": "Read: {context}\n{question}\nReply:", "chat": True},
    ],
)
def test_other_settings(model, plain, settings):
    context = {"context": "Lima is in Peru."} if "block" in settings else {}
    rows = [row | context | {"response": row["response"] + ". Yes."} for row in tiny.answered(40)]
    study = al.run(model, rows, progress=False, **settings)
    check_against_the_literal_protocol(study, plain, count=4)
    example = next(study.examples.itertuples())
    places = {"answer": example.answer_positions[-1], "before_answer": example.answer_positions[0] - 1}
    assert example.probe_position == places.get(study.settings.position, len(example.token_ids) - 1)
    blocked = model.tokenizer.decode([example.token_ids[at] for at in example.blocked_positions])
    assert ("Lima is in Peru." in blocked) == bool(context)
    assert (example.subject in blocked) == (study.settings.block != "context")


def test_saved_probes_equal_scikit_learns(model, plain, tmp_path, quick_pictures):
    study = al.run(model, {"Tiny": tiny.answered()}, out=tmp_path, penalty=0.5, sources=False, progress=False)
    rows, saved = study.examples, load_file(tmp_path / "probes.safetensors")
    rows = rows[rows["skipped"].isna()]
    states = torch.stack(
        [reference.forward(plain, row.token_ids)[1][:, row.probe_position] for row in rows.itertuples()]
    )
    labels, folds = rows["correct"].to_numpy(bool), rows["fold"].to_numpy(int)
    assert saved["Tiny/layers"].tolist() == [0, 1, 2]
    for fold, layer in np.ndindex(5, 3):
        x = states[:, layer].double().numpy()
        fitted = make_pipeline(
            StandardScaler(), LogisticRegression(C=0.5, class_weight="balanced", tol=1e-10, max_iter=5000)
        )
        fitted.fit(x[folds != fold], labels[folds != fold])
        ours = 1 / (1 + np.exp(-x @ saved["Tiny/weight"][fold, layer] - saved["Tiny/bias"][fold, layer]))
        np.testing.assert_allclose(ours, fitted.predict_proba(x)[:, 1], atol=1e-4)


@pytest.mark.full
@pytest.mark.real
def test_real_weights(kind):
    """SmolLM2 through the bridge, and distilgpt2 as a HookedTransformer."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct" if kind == "bridge" else "distilgpt2"
    model, rows = name, tiny.questions(40)
    if kind == "hooked":
        from transformer_lens import HookedTransformer

        model = HookedTransformer.from_pretrained_no_processing(name, device=tiny.DEVICE)
        rows = tiny.answered(40)  # by itself this model only repeats the question
    source = tiny.plain(name, dtype=torch.float32)
    study = al.run(model, rows, grader=tiny.coin, max_new_tokens=3, sources=False, progress=False)
    last = study.record["model"]["n_layers"] - 1
    check_against_the_literal_protocol(study, source, count=2, layers=[last // 2, last])
