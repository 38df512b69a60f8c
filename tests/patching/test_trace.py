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
        (lambda: trace.patch(site="z"), "'resid_post'"),
        (trace.plot_scores, "no probe"),
        (lambda: study.trace("absent"), "Ids look like"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            attempt()
