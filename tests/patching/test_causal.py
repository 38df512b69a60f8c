import random

import numpy as np
import pytest
import reference
import tiny

import anchorlens as al
from anchorlens.patching.causal_trace import ROLES, CausalTrace, token_roles


@pytest.mark.parametrize(
    ("family", "site", "window", "readout"),
    [
        ("llama3", "resid_post", 1, "probe"),
        pytest.param("gpt2", "mlp_out", 2, "answer", marks=pytest.mark.full),
        pytest.param("pythia", "attn_out", 2, "answer", marks=pytest.mark.full),
    ],
)
def test_a_trace_equals_plain_transformers(model_of, folder_of, by_id, kind, family, site, window, readout):
    rows = tiny.answered(60 if readout == "probe" else 3)
    study, plain = (
        al.run(model_of(family, kind), rows, sources=False, progress=False),
        tiny.plain(folder_of(family)),
    )
    options = {"site": site, "window": window, "noise": 3.0, "draws": 2, "readout": readout}
    options["read_layer"] = 2 if readout == "probe" else None
    result, scores = study.causal_trace(**options, limit=3), study.tables["causal_scores"]
    examples = study._state.examples(study._state.runner, scores["dataset"][0])
    draw = CausalTrace(**options).prepare(examples)
    drawn = {one.id: draw(one)[1] for one in examples.examples}

    def percent(example, **change):
        logits, states = reference.forward(plain, example.token_ids, **change)
        if readout == "answer":
            return 100 * reference.probability(logits, example.token_ids, example.answer_positions)
        return 100 * reference.probe(study, example, 2, states[2, example.probe_position])

    for id, own in scores.groupby("id"):
        example = by_id(study)[id]
        states, clean = reference.forward(plain, example.token_ids, site=site)[1], percent(example)
        sign = -1 if readout == "probe" and clean < 50 else 1
        noises = [
            reference.noise(plain, len(example.token_ids), example.subject_positions, noise.seed)
            for noise, _ in drawn[id]
        ]
        corrupted = np.mean([percent(example, noise=noise) for noise in noises])
        close = {"rel": 1e-3, "abs": 1e-3 * max(clean, corrupted)}
        assert own["clean"].iloc[0] - own["corrupted"].iloc[0] == pytest.approx(
            sign * (clean - corrupted), **close
        )
        for row in own.itertuples():
            layers, restored = range(row.layer, min(row.layer + window, 3)), []
            for noise, (_, tokens) in zip(noises, drawn[id], strict=True):
                patch = [
                    (layer, site, [tokens[row.role]], states[layer, tokens[row.role]]) for layer in layers
                ]
                restored.append(percent(example, noise=noise, patch=patch))
            assert row.effect == pytest.approx(sign * (np.mean(restored) - corrupted), **close)

    means = scores.pivot_table(index="role", columns="layer", values="effect").reindex(list(ROLES))
    np.testing.assert_allclose(
        result.plot().axes[0].images[0].get_array().filled(np.nan), means.astype(float)
    )


def test_roles_by_hand():
    assert token_roles((2, 3, 4, 8), 11) == {
        "subject_first": [2],
        "subject_middle": [3],
        "subject_last": [4, 8],
        "next": [5, 9],
        "further": [6, 7, 10],
        "last": [11],
    }


def test_every_token_from_the_subject_on_has_one_role():
    draw = random.Random(0)
    for _ in range(300):
        last = draw.randrange(2, 20)
        subject = tuple(sorted(draw.sample(range(1, last), draw.randrange(1, last))))
        roles = token_roles(subject, last)
        assert sorted(at for own in roles.values() for at in own) == list(range(subject[0], last + 1))
        assert {at for role, own in roles.items() if "subject" in role for at in own} == set(subject)


@pytest.mark.parametrize(("add_bos", "traced"), [(False, 1), (True, 2)])
def test_a_subject_at_position_zero_is_counted_and_left_out(model_of, add_bos, traced):
    rows = [
        {"question": text, "subject": "Peru", "response": " Lima", "correct": True}
        for text in ("Peru has the capital", "The capital of Peru is")
    ]
    study = al.run(model_of("pythia"), rows, prompt="raw", add_bos=add_bos, progress=False)
    assert study.causal_trace(draws=1).table["n"].max() == traced
    assert study.tables["causal_scores"]["skipped"].str.contains("position 0").sum() == 2 - traced
