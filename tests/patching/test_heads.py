import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from drawing import drawn

import anchorlens as al
from anchorlens.patching.heads import about_heads

PLANTED = (1, 2)


def run(model, count=60, **options):
    return al.run(model, {"Tiny": tiny.answered(count)}, sources=False, progress=False, **options)


def score(study, plain, example, readout, edit=None):
    logits, states = reference.forward(plain, example.token_ids, edit=edit)
    if readout == "answer":
        return np.log(reference.probability(logits, example.token_ids, example.answer_positions))
    direction, bias = study.probe(2, fold=example.fold)
    return float(states[2, example.probe_position] @ direction + bias)


def effect(study, plain, examples, readout, heads, mode="mask"):
    """The mean change when the question is knocked out in `heads`."""
    return np.mean(
        [
            score(
                study,
                plain,
                one,
                readout,
                reference.knocking_out(one.blocked_positions, range(3), mode, heads=heads),
            )
            - score(study, plain, one, readout)
            for one in examples
        ]
    )


@pytest.mark.parametrize(
    ("family", "readout", "mode"),
    [
        ("llama3", "probe", "mask"),
        pytest.param("gpt2", "answer", "mask", marks=pytest.mark.full),
        pytest.param("gemma2", "answer", "zero", marks=pytest.mark.full),
    ],
)
def test_exact_effects_equal_plain_transformers(model_of, folder_of, by_id, kind, family, readout, mode):
    study = run(model_of(family, kind), 60 if readout == "probe" else 6, mode=mode)
    plain, circuit = tiny.plain(folder_of(family)), study.heads(readout=readout, exact=True, top=2, limit=6)
    for verdict, rows in circuit.table.groupby("verdict"):
        scores = study.tables["head_scores"].query(f"verdict == {verdict!r}")
        examples = [by_id(study)[id] for id in scores["id"].unique()]
        expected = [effect(study, plain, examples, readout, [at], mode) for at in np.ndindex(3, 4)]
        np.testing.assert_allclose(rows["exact"], expected, atol=2e-4)
        full = effect(study, plain, examples, readout, None, mode)
        assert rows["full"].iloc[0] == pytest.approx(full, abs=2e-4)
        assert rows["effect"].sum() == pytest.approx(full, rel=0.05, abs=0.01)


def test_effects_equal_an_integral_by_finite_differences(model, plain, by_id, monkeypatch):
    monkeypatch.setattr("anchorlens.patching.head_search._FEWEST_STEPS", 16)
    study = run(model, 1)
    (example,) = by_id(study).values()
    masked = reference.knocking_out(example.blocked_positions, range(3))

    def at(gates):
        def edit(layer, scores, softmax):
            return torch.lerp(softmax(scores), masked(layer, scores, softmax), gates[layer, :, None, None])

        return score(study, plain, example, "answer", edit)

    found = study.heads(readout="answer").table.set_index(["layer", "head"])["effect"]
    for head in [(0, 1), (1, 3), (2, 0)]:
        nudge = torch.zeros(3, 4).index_put(tuple(torch.tensor(head)), torch.tensor(0.01))
        slopes = [(at(gate + nudge) - at(gate - nudge)) / 0.02 for gate in (np.arange(20) + 0.5) / 20]
        assert found[head] == pytest.approx(np.mean(slopes), rel=0.03, abs=0.003)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """One head looks at all tokens alike and writes strongly. The others write little."""
    folder = tiny.save(tmp_path_factory.mktemp("planted"))
    model, (layer, head) = tiny.plain(folder), PLANTED
    own = slice(8 * head, 8 * head + 8)
    with torch.no_grad():
        for block in model.model.layers:
            block.self_attn.o_proj.weight *= 0.02
        model.model.layers[layer].self_attn.q_proj.weight[own] = 0
        model.model.layers[layer].self_attn.o_proj.weight[:, own] *= 300
    model.save_pretrained(folder)
    return folder


@pytest.mark.full
def test_a_planted_head_is_found_drawn_and_passed_on(planted, by_id):
    model, plain = tiny.load(planted), tiny.plain(planted)
    rows = tiny.answered()
    # Each response is the token that gains most by seeing the question, so that the knockout has an effect to divide.
    examples = by_id(al.run(model, rows, sources=False, progress=False))
    for row, example in zip(rows, examples.values(), strict=True):
        prompt = example.token_ids[: example.prompt_length]
        edits = (None, reference.knocking_out(example.blocked_positions, range(3)))
        clean, blocked = (reference.forward(plain, prompt, edit=edit)[0][-1] for edit in edits)
        words = (model.tokenizer.decode(token) for token in (clean - blocked).argsort(descending=True))
        row["response"] = next(
            word for word in words if word[0] == " " and word[1:].istitle() and len(word) > 3
        ).strip()
    study = al.run(model, {"Tiny": rows}, sources=False, progress=False)
    circuit = study.heads(readout="answer", top=3)
    assert (circuit.top(1), circuit.warnings) == ([PLANTED], [])
    shares = circuit.curves.set_index(["heads", "k"])["share"]
    assert shares["top", 1] == pytest.approx(1, abs=0.05) and shares["random", 1] < 0.3

    heads, check = (axes for axes in circuit.plot().axes if axes.get_title())
    np.testing.assert_array_equal(
        heads.images[0].get_array(), circuit.table["effect"].to_numpy().reshape(3, 4)
    )
    assert "Top heads: 1.2" in heads.get_title()
    np.testing.assert_array_equal(drawn(check, "Top heads (All examples)"), shares["top"])
    assert "Layer 1" in circuit.attention(1)._repr_html_()
    assert study.intervene(al.Knockout(heads=circuit.top(1)), name="found").table["delta_p"].abs().max() > 0


def test_held_out_heads_are_chosen_by_the_other_half(model_of, plain, by_id):
    study = run(model_of(), 12)
    study.heads(readout="answer", top=2)
    scores, examples = study.tables["head_scores"].query("k == 2"), by_id(study)
    assert scores.groupby("group")["half"].nunique().max() == 1
    for half, own in scores.groupby("half"):
        others = [row for row in tiny.answered(12) if row["id"] not in set(own["id"])]
        chosen = al.run(model_of(), others, progress=False).heads(readout="answer").top(2)
        expected = effect(study, plain, [examples[id] for id in own["id"]], "answer", chosen)
        assert own["top"].mean() == pytest.approx(expected, abs=2e-4), half


def test_failed_checks_are_put_in_words():
    about = {"dataset": "d", "span": "question", "queries": "all", "readout": "probe", "read_layer": 1}
    sound = pd.DataFrame({"effect": [-2.0, -1.0], "exact": [-3.0, -1.2], "full": -3.1, "low": 0.0})
    sound = sound.assign(**about, verdict="right", n=40, steps=2)
    assert not list(about_heads(sound))
    for change, words in [
        ({"full": -3.2}, "do not add up"),
        ({"exact": [0.1, -1]}, "disagree with the exact"),
        ({"low": np.nan}, "too few"),
    ]:
        (warning,) = about_heads(sound.assign(**change))
        assert words in warning


def test_mistakes_name_the_valid_values(study_of):
    study = study_of()
    circuit = study.heads(limit=8, top=1)
    for attempt, message in [
        (lambda: study.heads(span="context"), "applies to no example"),
        (lambda: study.heads(span="answer", queries="subject"), "applies to no example"),
        (lambda: study.heads(top=0), "top must be"),
        (lambda: study.heads(readout="logit"), "'probe', 'answer'"),
        (lambda: study.knockout(window=0), "window must be"),
        (lambda: study.causal_trace(noise=0), "above 0"),
        (lambda: study.causal_trace(site="z"), "'resid_post'"),
        (lambda: circuit.top(13), "from 1 to 12"),
        (lambda: circuit.top(dataset="Other"), "'Tiny'"),
        (lambda: circuit.attention(id="absent"), "no usable example"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            attempt()
