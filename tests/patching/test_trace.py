import numpy as np
import pytest
import reference
import tiny
import torch

import anchorlens as al

PROMPT = "What is the capital of Peru? It is"


def ids(model, text):
    return [0, *model.tokenizer.encode(text, add_special_tokens=False)]


def probability(plain, trace, **intervention):
    logits = reference.forward(plain, trace.token_ids, **intervention)[0]
    return pytest.approx(
        reference.probability(logits, trace.token_ids, trace.answer_positions), rel=1e-3, abs=0
    )


@pytest.mark.parametrize("family", ["llama3", "mistral", "gpt2"])
@pytest.mark.parametrize("mode", ["mask", "zero"])
def test_knockout_windows(model_of, folder_of, kind, family, mode):
    plain = tiny.plain(folder_of(family))
    trace = al.trace(model_of(family, kind), PROMPT, subject="Peru", answer="Lima", mode=mode)
    table = trace.knockout(window=2).table
    assert table[["first_layer", "last_layer"]].to_numpy().tolist() == [[0, 1], [1, 2], [2, 2]]
    for row in table.itertuples():
        edit = reference.knocking_out(
            trace.question_positions, range(row.first_layer, row.last_layer + 1), mode
        )
        assert (row.before, row.after) == (probability(plain, trace), probability(plain, trace, edit=edit))


def test_the_default_answer_is_the_models_own(model, plain):
    trace = al.trace(model, PROMPT, subject="Peru", max_new_tokens=3)
    assert trace.token_ids == ids(model, PROMPT) + reference.greedy(plain, ids(model, PROMPT), 3)
    assert "".join(trace.tokens[at] for at in trace.question_positions) == " Peru"


@pytest.mark.parametrize("subject", ["Peru", "Qx", "Xqzjxq Qz", "the"])
def test_the_patch_map_aligns_donors_of_any_length(model, plain, subject):
    trace, donor = al.trace(model, PROMPT, subject="Peru", answer="Lima"), PROMPT.replace("Peru", subject)
    table = trace.patch(donor=donor, progress=False).table
    states, shift = (
        reference.forward(plain, ids(model, donor))[1],
        len(ids(model, donor)) - len(ids(model, PROMPT)),
    )
    assert table.loc[table["position"] >= trace.question_positions[-1], "after"].notna().all()
    for row in table.dropna().itertuples():
        source = row.position + (shift if row.position >= trace.question_positions[0] else 0)
        assert row.after == probability(
            plain, trace, patch=(row.layer, "resid_post", [row.position], states[row.layer, source])
        )
    assert (table["after"] == table["before"]).all() == (subject == "Peru")


@pytest.mark.parametrize("restore", [False, True])
@pytest.mark.parametrize("site", ["q", "k", "v", "z", "pattern"])
def test_patching_by_head_reads_a_logit_difference(model, plain, site, restore):
    trace, donor = (
        al.trace(model, PROMPT, subject="Peru", answer="Lima"),
        PROMPT.replace("capital", "currency"),
    )
    own, other = ids(model, PROMPT), ids(model, donor)
    assert len(own) == len(other)
    right, wrong = trace.token_ids[len(own)], ids(model, " Oslo")[1]
    result = trace.patch(
        donor, site=site, restore=restore, positions=[-4, -1], against="Oslo", progress=False
    )
    assert len(result.table) == 3 * (2 if site in "kv" else 4)
    for row in result.table.itertuples():
        runs = (other, own) if restore else (own, other)
        logits = reference.transplant(plain, *runs, site, row.layer, [-4, -1], [row.head])[-1]
        assert row.after == pytest.approx(float(logits[right] - logits[wrong]), abs=2e-4)
    changes = (result.table["after"] - result.table["before"]).to_numpy().reshape(3, -1)
    np.testing.assert_array_equal(result.plot().axes[0].images[0].get_array(), changes)


def test_restoring_into_a_longer_donor_reads_the_users_metric(model, plain):
    trace, donor = al.trace(model, PROMPT, subject="Peru", answer="Lima"), PROMPT.replace("Peru", "Xqzjxq Qz")
    table = trace.patch(donor, site="mlp_out", restore=True, metric=torch.std, progress=False).table.dropna()
    logits, states = reference.forward(plain, ids(model, PROMPT), site="mlp_out")
    assert table["clean"].iloc[0] == pytest.approx(float(logits[-1].std()), abs=1e-5)
    for row in table[table["position"] >= trace.question_positions[-1]].itertuples():
        patch = (row.layer, "mlp_out", [row.position - len(logits)], states[row.layer, row.position])
        expected = reference.forward(plain, ids(model, donor), patch=patch)[0][-1].std()
        assert row.after == pytest.approx(float(expected), abs=1e-5)


def test_restoring_after_noise(model, plain):
    trace = al.trace(model, PROMPT, subject="Peru", answer="Lima")
    tokens, subject = trace.token_ids, trace.question_positions
    table, states = (
        trace.patch(restore=True, positions="subject", progress=False).table,
        reference.forward(plain, tokens)[1],
    )
    assert set(table["position"]) == set(subject)
    for row in table.itertuples():
        patch = (row.layer, "resid_post", [row.position], states[row.layer, row.position])
        noises = [reference.noise(plain, len(tokens), subject, seed) for seed in range(5)]
        runs = [reference.forward(plain, tokens, patch=patch, noise=noise)[0] for noise in noises]
        expected = np.mean([reference.probability(logits, tokens, trace.answer_positions) for logits in runs])
        assert row.after == pytest.approx(expected, rel=1e-3, abs=0)


def test_the_head_map_shows_effects(study, plain):
    example = next(study.examples.itertuples())
    trace = study.trace(example.id)
    on_answer, on_probe = (
        trace.head_map(show="effect", read_layer=layer, progress=False) for layer in (None, 1)
    )
    direction, _ = study.probe(1, fold=example.fold)
    clean = reference.forward(plain, trace.token_ids)
    assert (len(on_answer.table), len(on_probe.table)) == (12, 8)
    for row in on_probe.table.merge(on_answer.table, on=["layer", "head"]).itertuples():
        edit = reference.knocking_out(trace.question_positions, [row.layer], heads=[(row.layer, row.head)])
        logits, states = reference.forward(plain, trace.token_ids, edit=edit)
        assert row.effect_x == pytest.approx(
            float((states - clean[1])[1, example.probe_position] @ direction), abs=1e-4
        )
        after, before = (
            reference.probability(one, trace.token_ids, trace.answer_positions) for one in (logits, clean[0])
        )
        assert row.effect_y == pytest.approx(np.log(after / before), abs=2e-4)
    np.testing.assert_array_equal(
        on_probe.plot().axes[0].images[0].get_array().flatten(), on_probe.table["effect"]
    )


def test_head_map_equals_plain_attention(model, plain):
    trace = al.trace(model, PROMPT, subject="Peru", answer="Lima")
    patterns = torch.cat(plain(torch.tensor([trace.token_ids]), output_attentions=True).attentions).detach()
    expected = patterns[:, :, trace.answer_positions][..., trace.question_positions].sum(-1).mean(-1)
    np.testing.assert_allclose(trace.head_map().table["attention"], expected.flatten(), atol=1e-5)


def test_an_example_of_a_study(study):
    example = study.examples.iloc[3]
    trace = study.trace(example["id"])
    assert trace.token_ids == example["token_ids"]
    assert (
        trace.scores["p_after"].tolist()
        == study.effects.query("id == @example.id and condition == 'knockout'")["p_after"].tolist()
    )
    patched = trace.patch("What is the capital of Qx?", progress=False)
    assert patched.plot().axes[0].images[0].get_array().size == len(patched.table)
    heights = [list(line.get_ydata()) for line in trace.plot_scores().axes[0].lines]
    assert all(trace.scores[column].tolist() in heights for column in ("p_clean", "p_after"))
    assert "Q-anchored at layers" in trace._repr_html_()


def test_mistakes_name_the_valid_values(model, study):
    trace = al.trace(model, PROMPT, answer="Lima")
    for attempt, message in [
        (lambda: al.trace(model, PROMPT, subject="Chile"), "'Chile' is not in the prompt"),
        (lambda: al.trace(model, "Why " * 200, subject="Why", occurrence=1), "context is 128"),
        (lambda: trace.attention(layer=3), "from 0 to 2"),
        (lambda: trace.attention(layer=1, head=4), "from 0 to 3"),
        (lambda: trace.patch(donor="Peru!"), "cannot be aligned"),
        (lambda: trace.patch(site="heads"), "'resid_post'"),
        (lambda: trace.patch(positions=[99]), "A position must be .*, not 99"),
        (lambda: trace.patch(against="Lima"), "No token tells"),
        (lambda: trace.patch(metric=lambda logits: logits, progress=False), "one number"),
        (lambda: trace.patch(PROMPT.replace("Peru", "Xqzjxq Qz"), site="pattern"), "prompt's length"),
        (lambda: trace.head_map(show="effect", read_layer=1), "with a probe"),
        (trace.plot_scores, "no probe"),
        (lambda: study.trace("absent"), "Ids look like"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            attempt()
