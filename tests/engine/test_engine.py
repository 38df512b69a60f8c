"""Every shortcut against plain transformers."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cache

import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens.engine.decoding import Request, StopRule
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Pass
from anchorlens.engine.readouts import Activations
from anchorlens.engine.rows import PrefixRows
from anchorlens.engine.tree import Tree
from anchorlens.models.adapter import Adapter
from anchorlens.models.loading import adapt

REFUSED = dict.fromkeys(["opt", "gptj"], "edits to its attention are ignored")


def blocking(row, keys=(), mode="mask", **where):
    return Pass(tuple(row), Block(tuple(keys), mode, **where) if keys else None)


def read(engine, passes):
    return torch.stack(engine.run(passes, Activations("resid_post")))[:, :, 0]


def routes(engine):
    taken, engine.choices = {name: dict(declined) for name, declined in engine.choices}, Counter()
    return taken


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


@pytest.fixture(scope="module")
def plain_of(folder_of):
    return cache(lambda family: tiny.plain(folder_of(family)))


@pytest.fixture(scope="module")
def plain_reading(plain_of):
    """Every layer at the last position, in plain transformers. Each class of model is compared with the same."""

    @cache
    def reading(family, row, blocked, mode):
        edit = reference.knocking_out(blocked, range(3), mode)
        return reference.forward(plain_of(family), row, edit=edit)[1][:, -1]

    return reading


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("mode", "budget"), [("mask", 1024), ("mask", 7), ("zero", 1024)])
def test_readings(model_of, plain_reading, kind, family, mode, budget):
    engine = Engine(adapt(model_of(family, kind)), mode=mode, batch_tokens=budget)
    rng = random.Random(0)
    asked = [(row, rng.sample(range(1, len(row)), rng.randint(0, 2))) for row in sequences(budget)]
    passes = [blocking(row, blocked, mode) for row, blocked in asked]
    read(engine, [Pass(pass_.tokens) for pass_ in passes[::2]])  # a partly filled cache
    readings = torch.cat([read(engine, part) for part in (passes[:8], passes[8:])])
    for activations, (row, blocked) in zip(readings, asked, strict=True):
        expected = plain_reading(family, tuple(row), tuple(blocked), mode)
        torch.testing.assert_close(activations, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_generation_and_scoring(model_of, plain_of, kind, family):
    engine = Engine(adapt(model_of(family, kind)), batch_tokens=40)
    source = plain_of(family)
    prompts = sequences(1, count=4)
    responses = engine.generate(
        [Request(tuple(row)) for row in prompts], StopRule(engine.adapter, 5, one_line=False)
    )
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
    row, fastest = (0, 301, 302, 303), "prefix tree"
    for passes, expected in [
        ([blocking(row)], fastest),
        ([blocking(row, [1])], fastest),
        ([blocking(row, [1], "zero")], "shared prefix"),
        ([blocking(row, [1], queries=(3,))], "shared prefix"),
        ([blocking(row), blocking(row, [1], layers=(1,))], "layer sweep"),
    ]:
        read(engine, passes)
        ((name, declined),) = routes(engine).items()
        assert (name, "prefix tree" in declined) == (expected, expected != "prefix tree")


def test_a_long_row_takes_another_route_than_its_neighbours(model_of):
    engine = Engine(adapt(model_of("mistral")))
    read(engine, [blocking((0, 301, 302)), blocking(range(300, 309))])
    assert routes(engine) == {
        "prefix tree": {},
        "shared prefix": {"prefix tree": "it takes at most 4 tokens"},
    }


def test_a_new_field_of_an_edit_is_not_taken_for_a_total_knockout():
    @dataclass(frozen=True)
    class Weaker(Block):
        strength: float = 0.5

    assert Pass((0, 1, 2), Block((1,), "mask")).hidden == (1,)
    assert Pass((0, 1, 2), Weaker((1,), "mask")).hidden is None


@pytest.fixture(scope="module")
def unbroken(model_of):
    return al.run(model_of(), tiny.answered(), sources=False, progress=False)


@pytest.mark.parametrize(
    ("fault", "reason"), [(KeyError("rope"), "KeyError: 'rope'"), (None, "other results")]
)
def test_a_shortcut_that_fails_is_recorded_with_its_reason(model_of, unbroken, monkeypatch, fault, reason):
    run = Tree.run

    def broken(self, passes, readout):
        if fault:
            raise fault
        return [2 * reading for reading in run(self, passes, readout)]

    monkeypatch.setattr(Tree, "run", broken)
    study = al.run(model_of(), tiny.answered(), sources=False, progress=False)
    assert unbroken.record["routes"]["knockout"] == [
        {"route": "prefix tree", "sequences": 60, "declined": {}}
    ]
    (taken,) = study.record["routes"]["knockout"]
    assert taken["route"] == "shared prefix"
    assert reason in taken["declined"]["prefix tree"]
    assert study.effects["p_after"].tolist() == pytest.approx(unbroken.effects["p_after"].tolist(), abs=1e-4)


def test_a_second_stop_id_ends_the_answer(tmp_path, plain, kind):
    prompt = [0, 301, 302]
    free = reference.greedy(plain, prompt, 6)
    engine = Engine(adapt(tiny.load(tiny.save(tmp_path, stop_ids=[0, free[3]]), kind)))
    (response,) = engine.generate([Request(tuple(prompt))], StopRule(engine.adapter, 6, one_line=False))
    assert response.ids == free[: free.index(free[3])]
    assert not response.truncated


@pytest.mark.parametrize("family", ["opt", "gptj", "bloom"])
def test_other_architectures_equal_plain_transformers_or_are_refused_as_listed(folder_of, family):
    source = tiny.plain(folder_of(family))
    if family in REFUSED:
        with pytest.raises(al.AnchorlensError, match=f"{type(source).__name__}.*{REFUSED[family]}"):
            Engine(adapt(folder_of(family)))
        return
    engine, rows = Engine(adapt(folder_of(family))), [(0, 301, 302, 303, 304), (0, 301, 555, 303, 304)]
    clean, blocked = (read(engine, [blocking(row, keys) for row in rows]) for keys in ((), (2,)))
    with torch.no_grad():
        states = source(torch.tensor(rows), output_hidden_states=True).hidden_states
    torch.testing.assert_close(clean[:, :2], torch.stack(states[1:3], dim=1)[:, :, -1], atol=2e-4, rtol=1e-4)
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
    first, second = engine.run([Pass(tuple(row), read=range(5)) for row in rows], Activations("resid_post"))
    assert torch.equal(first[:, :4], second[:, :4])
    torch.testing.assert_close(first, reference.forward(plain, rows[0])[1], atol=1e-4, rtol=0)


def test_running_out_of_memory_shrinks_the_batch(model, monkeypatch):
    readings = [blocking(row, (1,)) for row in sequences(2, count=40)]
    engine = Engine(adapt(model))
    expected, run, limit = read(engine, readings), Adapter.run, [40]

    def small_device(adapter, tokens, **options):
        if torch.as_tensor(tokens).numel() > limit[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(adapter, tokens, **options)

    monkeypatch.setattr(Adapter, "run", small_device)
    engine.release()
    torch.testing.assert_close(read(engine, readings), expected, atol=1e-4, rtol=0)
    limit[0] = 0
    with pytest.raises(al.AnchorlensError, match="does not fit in memory"):
        read(engine, readings)


def test_no_graph_is_kept_when_gradients_are_enabled(model):
    with torch.enable_grad():
        engine = Engine(adapt(model))
        found = read(engine, [blocking((0, 301, 302, 303), (1,))])
        prefix = engine._route_for(PrefixRows, is_fused=True).prefix([0, 301])
        assert torch.is_grad_enabled()
    assert not found.requires_grad
    assert not any(keys.requires_grad for keys, _ in prefix)


def test_masks_follow_each_layers_device():
    class Point:
        def layer(self):
            return 0

    _, (_, track), (_, block), _ = al.hooks.knockout([1])
    for device in ("cpu", "meta"):
        scores = torch.zeros(1, 2, 3, 3, device=device)
        track(scores, hook=Point())
        assert block(scores, hook=Point()).device.type == device
