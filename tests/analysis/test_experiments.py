from dataclasses import replace

import numpy as np
import pytest
import reference
import tiny
import torch
from drawing import drawn

import anchorlens as al
from anchorlens.core.example import Example
from anchorlens.engine.decoding import Response
from anchorlens.engine.engine import Engine

SETTINGS = [{}, {"site": "attn_out", "position": "last", "mode": "zero"}]


def read(study, plain, example, tokens, layer=2):
    return reference.probe(
        study, example, layer, reference.forward(plain, tokens, site=study.settings.site)[1][layer, -1]
    )


def used(study):
    return {example.id: example for example in study.examples.dropna(subset="fold").itertuples()}


@pytest.mark.parametrize("settings", SETTINGS)
def test_answer_only_keeps_the_template(model, plain, settings):
    study = al.run(
        model, tiny.answered(), prompt="Q: {question}\nA:", sources=False, progress=False, **settings
    )
    result, examples = study.answer_only(limit=10), used(study)
    for row in result.table.query("layer == 2").itertuples():
        example = examples[row.id]
        tokens = [0, *model.tokenizer.encode("Q:\nA:", add_special_tokens=False)]
        tokens += example.token_ids[example.prompt_length : example.probe_position + 1]
        assert row.p_after == pytest.approx(read(study, plain, example, tokens), abs=1e-4)
    assert "answer_only" in set(study.findings["claim"])
    result = study.answer_only()
    means = result.table.query("pathway == 'A'").groupby("layer")["delta_p"].mean()
    np.testing.assert_allclose(drawn(result.plot().axes[1], "A-Anchored (data)"), means)


@pytest.mark.parametrize("settings", SETTINGS)
def test_token_patching_reads_the_answer_after_the_donors_words(model, plain, settings):
    def row(subject, correct, word):
        return {
            "question": f"What is the {word} of {subject}?",
            "subject": subject,
            "property": word,
            "response": "Lima",
            "correct": correct,
        }

    wrong = [f"Zz{n}" for n in range(12)]
    rows = [row(f"Peru{n}", True, "capital") for n in range(12)] + [
        row(name, False, "main currency") for name in wrong
    ]
    study = al.run(model, rows, prompt="raw", sources=False, progress=False, **settings)
    table, examples = study.token_patch().table.query("layer == 2"), used(study)
    for found in table.query("condition != 'token_patch_random'").iloc[::4].itertuples():
        example = examples[found.id]
        word = "capital" if found.condition == "token_patch_subject" else "main currency"
        subjects = [example.subject] if found.condition == "token_patch_property" else wrong
        texts = [f"What is the {word} of {subject}? Lima" for subject in subjects]
        options = [
            read(study, plain, example, [0, *model.tokenizer.encode(text, add_special_tokens=False)])
            for text in texts
        ]
        assert example.correct
        assert np.abs(np.array(options) - found.p_after).min() < 1e-5
    assert (
        table.groupby("condition")
        .size()[["token_patch", "token_patch_subject", "token_patch_property"]]
        .tolist()
        == [12] * 3
    )


def test_swapping_goes_run_for_run():
    example = Example(question="", token_ids=(0, 1, 2, 3, 4, 5), random_positions=(1, 3, 4), probe_position=5)
    for positions, expected in [
        ([1], (0, 11, 2, 5)),
        ([1, 3, 5], (0, 11, 2, 13, 15, 5)),
        ([1, 2, 4], (0, 11, 12, 2, 14, 5)),
    ]:
        donor = replace(example, token_ids=tuple(range(10, 16)), random_positions=positions)
        assert al.Swap("random").swapped(example, donor) == expected
    assert al.Swap("random").swapped(example, example) == example.token_ids


@pytest.mark.parametrize(("settings", "frozen"), [(SETTINGS[0], True), (SETTINGS[1], False)])
def test_saliency_agrees_with_finite_differences(folder_of, kind, settings, frozen):
    model, plain = (
        tiny.load(folder_of(), kind).requires_grad_(not frozen),
        tiny.plain(folder_of(), dtype=torch.float64),
    )
    study = al.run(model, tiny.answered(), prompt="raw", sources=False, progress=False, **settings)
    with torch.no_grad():
        table = study.saliency(layer=1, limit=6).table
    assert all(weight.grad is None for weight in model.parameters())
    examples = used(study)
    row = min(table.itertuples(), key=lambda row: len(examples[row.id].answer_positions))
    example = examples[row.id]

    def loss(edge, factor):
        def edit(layer, scores, softmax):
            pattern = softmax(scores)
            pattern[(0, *edge[1:])] *= factor if layer == edge[0] else 1
            return pattern

        states = reference.forward(plain, example.token_ids, site=study.settings.site, edit=edit)[1]
        p = reference.probe(study, example, 1, states[1, example.probe_position])
        return -np.log(p if example.correct else 1 - p)

    edges = [
        (*place, query, key)
        for place in np.ndindex(2, 4)
        for query in example.answer_positions
        for key in example.question_positions
    ]
    expected = np.mean([abs(loss(edge, 1.01) - loss(edge, 0.99)) / 0.02 for edge in edges])
    assert row.saliency == pytest.approx(expected, rel=0.01)


def test_idk_asks_again_with_another_prompt(folder_of, monkeypatch):
    model = tiny.load(folder_of(max_position_embeddings=256))
    study = al.run(model, tiny.answered(), sources=False, progress=False)

    def decline_on_k(self, requests, rule):
        texts = [model.tokenizer.decode(request.prompt) for request in requests]
        assert all('say "I don\'t know"' in text for text in texts)
        replies = [" I don't know" if "k" in text.rpartition("Q:")[2] else " Lima" for text in texts]
        ids = [model.tokenizer.encode(reply, add_special_tokens=False) for reply in replies]
        return [Response(one, [0.0] * len(one), [0.0] * len(one)) for one in ids]

    monkeypatch.setattr(Engine, "generate", decline_on_k)
    result = study.idk()
    assert result.table["refused"].tolist() == ["k" in example.question for example in used(study).values()]
    assert "idk_rate" in set(study.tables["knowledge"]["measure"])
    rows = study.effects.query("condition == 'knockout' and pathway == 'A'").merge(result.table, on="id")
    rates = 100 * rows.groupby("layer")["refused"].mean()
    np.testing.assert_allclose(drawn(result.plot().axes[0], "A-Anchored (data)"), rates)
