"""Every shortcut against plain transformers."""

import random

import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens.models.decoding import StopRule
from anchorlens.models.engine import Engine
from anchorlens.models.loading import adapt
from anchorlens.models.rows import Reading


def sequences(seed, count=12):
    """Shared openings, duplicates, prefixes of one another, lengths from 3 to 16, and the pad token inside."""
    rng = random.Random(seed)
    rows = [[0, 301, *rng.choices([0, 302, 403, 504], k=rng.randint(1, 14))] for _ in range(count)]
    return [
        *rows,
        rows[0],
        rows[1][:3],
        [0, 301, 302],
        [0, 301, *range(400, 409)],
        [0, 301, *range(500, 514)],
    ]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("mode", "budget"), [("mask", 1024), ("mask", 7), ("zero", 1024)])
def test_readings(model_of, folder_of, kind, family, mode, budget):
    engine, source = (
        Engine(adapt(model_of(family, kind)), mode=mode, batch_tokens=budget),
        tiny.plain(folder_of(family)),
    )
    rng = random.Random(0)
    asked = [(row, rng.sample(range(1, len(row)), rng.randint(0, 2))) for row in sequences(budget)]
    readings = [Reading.at(row, len(row) - 1, blocked) for row, blocked in asked]
    engine.read([Reading(reading.tokens) for reading in readings[::2]], "resid_post")  # a partly filled cache
    found = torch.cat([engine.read(part, "resid_post") for part in (readings[:8], readings[8:])])
    for activations, (row, blocked) in zip(found, asked, strict=True):
        expected = reference.forward(source, row, edit=reference.knocking_out(blocked, range(3), mode))[1][
            :, -1
        ]
        torch.testing.assert_close(activations, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_generation_and_scoring(model_of, folder_of, kind, family):
    engine, source = Engine(adapt(model_of(family, kind)), batch_tokens=40), tiny.plain(folder_of(family))
    prompts = sequences(1, count=4)
    responses = engine.generate(prompts, StopRule(engine.adapter, 5, one_line=False))
    assert [response.ids for response in responses] == [
        reference.greedy(source, prompt, 5) for prompt in prompts
    ]
    others = [[*response.ids, 77] for response in responses]
    for prompt, response, scored in zip(prompts, responses, engine.score(prompts, others), strict=True):
        logprobs = reference.forward(source, prompt + scored.ids)[0][len(prompt) - 1 : -1].log_softmax(-1)
        assert scored.logprobs == pytest.approx(logprobs[range(len(logprobs)), scored.ids].tolist(), abs=2e-4)
        assert scored.entropies == pytest.approx((-(logprobs.exp() * logprobs).sum(-1)).tolist(), abs=2e-4)
        assert response.logprobs == pytest.approx(scored.logprobs[:-1], abs=2e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_shortcuts_are_really_taken(model_of, kind, family):
    engine = Engine(adapt(model_of(family, kind)))
    engine.read([Reading((0, 301, 302))], "resid_post")
    assert (len(engine._tree) > 0) == (kind == "bridge")
    assert engine.checker.late_rows_work()


def test_a_second_stop_id_ends_the_answer(tmp_path, plain, kind):
    prompt = [0, 301, 302]
    free = reference.greedy(plain, prompt, 6)
    engine = Engine(adapt(tiny.load(tiny.save(tmp_path, stop_ids=[0, free[3]]), kind)))
    (response,) = engine.generate([prompt], StopRule(engine.adapter, 6, one_line=False))
    assert response.ids == free[: free.index(free[3])]
    assert not response.truncated


@pytest.mark.parametrize("family", ["opt", "gptj", "bloom"])
def test_other_architectures_work_or_are_refused_by_name(folder_of, family):
    try:
        engine = Engine(adapt(folder_of(family)))
    except al.AnchorlensError as error:
        assert type(tiny.plain(folder_of(family))).__name__ in str(error)
        return
    rows = [(0, 301, 302, 303, 304), (0, 301, 555, 303, 304)]
    clean, blocked = (engine.read([Reading(row, keys) for row in rows], "resid_post") for keys in ((), (2,)))
    assert not torch.allclose(*clean, atol=1e-2)
    torch.testing.assert_close(*blocked, atol=1e-4, rtol=0)


def test_a_model_that_ignores_edits_is_refused(folder_of, kind):
    model = tiny.load(folder_of(), kind)
    al.check_model(model)
    point = model.hook_dict["blocks.1.attn.hook_attn_scores"]
    add_hook = point.add_hook
    point.add_hook = lambda hook, **options: add_hook(
        lambda x, hook, fn=hook: (fn(x, hook=hook), None)[1], **options
    )
    with pytest.raises(al.AnchorlensError, match=r"LlamaForCausalLM.*still reach later positions"):
        al.run(model, tiny.answered(), progress=False)


def test_a_model_loaded_with_sdpa_stays_causal(folder_of, plain):
    from transformer_lens.model_bridge import TransformerBridge

    source = tiny.plain(folder_of(), attn_implementation="sdpa")
    engine = Engine(adapt(TransformerBridge.boot_transformers(folder_of(), hf_model=source, device="cpu")))
    rows = [[0, 301, 302, 303, 304], [0, 301, 302, 303, 555]]
    first, second = engine.capture(rows, [range(5)] * 2, "resid_post")
    assert torch.equal(first[:, :4], second[:, :4])
    torch.testing.assert_close(first, reference.forward(plain, rows[0])[1], atol=1e-4, rtol=0)


def test_running_out_of_memory_shrinks_the_batch(model, monkeypatch):
    readings = [Reading(tuple(row), (1,)) for row in sequences(2, count=40)]
    engine = Engine(adapt(model))
    expected, forward, limit = engine.read(readings, "resid_post"), engine.adapter._forward, [40]

    def small_device(tokens, *args, **inputs):
        if tokens.numel() > limit[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(tokens, *args, **inputs)

    monkeypatch.setattr(engine.adapter, "_forward", small_device)
    engine.reset()
    torch.testing.assert_close(engine.read(readings, "resid_post"), expected, atol=1e-4, rtol=0)
    limit[0] = 0
    with pytest.raises(al.AnchorlensError, match="does not fit in memory"):
        engine.read(readings, "resid_post")


def test_no_graph_is_kept_when_gradients_are_enabled(model):
    with torch.enable_grad():
        engine = Engine(adapt(model))
        found = engine.read([Reading((0, 301, 302, 303), (1,))], "resid_post")
        assert torch.is_grad_enabled()
    assert not found.requires_grad
    assert not any(keys.requires_grad for keys, _ in engine.rows.prefix([0, 301]))


def test_masks_follow_each_layers_device():
    class Point:
        def layer(self):
            return 0

    _, (_, track), (_, block), _ = al.hooks.knockout([1])
    for device in ("cpu", "meta"):
        scores = torch.zeros(1, 2, 3, 3, device=device)
        track(scores, hook=Point())
        assert block(scores, hook=Point()).device.type == device
