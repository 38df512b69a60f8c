"""Generation under edits and by sampling, on every route, against plain transformers."""

import pytest
import reference
import tiny
import torch
from scipy.stats import chisquare

from anchorlens.core.progress import Meter
from anchorlens.engine.decoding import Request, Sampler, StopRule, sample
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Overwrite, Push, Steering
from anchorlens.engine.rows import PrefixRows, WholeRows
from anchorlens.engine.tree import Tree
from anchorlens.models.loading import adapt

LENGTH = 5
ALL = range(tiny.N_LAYERS)
PROMPTS = [
    (0, 301, 402, 503, 350, 360),
    (0, 301, 402, 510),
    (0, 301, 402, 503, 350, 361, 371, 381),
    (0, 320, 421, 433),
]
VECTORS = 3 * torch.randn(2, tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
STEERINGS = [Steering("resid_post", "add", {1: vector}) for vector in VECTORS]


def knockout(keys, layers=None, mode="mask", heads=None, queries=None):
    """`keys` and `queries` count back from the prompt's end, so 0 is the first generated token."""

    def case(plain, prompt, _):
        blocked = tuple(len(prompt) - back for back in keys)
        looking = queries and tuple(len(prompt) - back for back in queries)
        edit = reference.knocking_out(blocked, layers or ALL, mode, heads=heads, queries=looking)
        expected = reference.greedy(plain, prompt, LENGTH, (), edit=edit)
        return Block(blocked, mode, looking, heads, layers=layers), expected

    return case


def steer(plain, prompt, index):
    with reference.steered(
        plain, 1, "resid_post", len(prompt) - 1, lambda stream: stream + VECTORS[index % 2]
    ):
        return Push(STEERINGS[index % 2], len(prompt) - 1), reference.greedy(plain, prompt, LENGTH, ())


def patch(plain, prompt, _):
    positions = (len(prompt) - 3, len(prompt) - 1)
    expected = reference.greedy(plain, prompt, LENGTH, (), patch=(0, "mlp_out", positions, VECTORS))
    return Overwrite("mlp_out", positions, {0: VECTORS}, layers=(0,)), expected


CASES = {
    "knockout": knockout((3, 2)),
    "in one layer": knockout((3, 2), (1,)),
    "in some heads": knockout((3, 2), (0, 2), heads=((0, 1), (0, 2), (2, 3))),
    "from the response": knockout((3, 2, 1), queries=(0, -1, -2, -3, -4)),
    "the last token": knockout((2, 1)),
    "zero": knockout((3, 2), mode="zero"),
    "steer": steer,
    "patch": patch,
}


def rule_of(adapter):
    rule = StopRule(adapter, LENGTH, one_line=False)
    rule.stop_ids = set()
    return rule


def ids(responses):
    return [response.ids for response in responses]


def check(model, plain, case):
    """The engine's own choice, and each other route that takes the edit."""
    edits, expected = zip(*(case(plain, prompt, index) for index, prompt in enumerate(PROMPTS)), strict=True)
    requests = [Request(prompt, edit) for prompt, edit in zip(PROMPTS, edits, strict=True)]
    engine = Engine(adapt(model))
    rule = rule_of(engine.adapter)
    clean = [Request(prompt) for prompt in PROMPTS]
    before = ids(engine.generate(clean, rule))
    engine.choices.clear()
    assert ids(engine.generate(requests, rule)) == list(expected) != before
    routes = {route for route, _ in engine.choices}
    assert ids(engine.generate(clean, rule)) == before
    for route in (Tree, PrefixRows, WholeRows):
        if route.declines(engine.adapter, 13, [requests[0].first_pass], None) is None:
            assert ids(route(engine.adapter, 64, Meter()).generate(requests, rule)) == list(expected), route
    return routes


@pytest.mark.parametrize("name", CASES)
def test_an_edit_holds_through_every_generated_token(model, plain, name):
    is_for_rows = name in ("the last token", "zero", "patch")
    assert check(model, plain, CASES[name]) == {"shared prefix" if is_for_rows else "prefix tree"}


@pytest.mark.full
@pytest.mark.parametrize("family", ["mistral", "qwen3", "gpt2", "pythia", "gemma2"])
def test_it_does_in_every_family(model_of, folder_of, kind, family):
    plain = tiny.plain(folder_of(family))
    for name in ("knockout", "in some heads", "steer", "patch"):
        check(model_of(family, kind), plain, CASES[name])


def test_a_sample_depends_on_its_seed_alone(model):
    requests = [
        Request(prompt, edit, Sampler(0.8, seed))
        for prompt in PROMPTS
        for edit in (None, Push(STEERINGS[0], len(prompt) - 1))
        for seed in range(4)
    ]
    engine = Engine(adapt(model))
    rule = rule_of(engine.adapter)
    together = ids(engine.generate(requests, rule))
    assert len(set(map(tuple, together))) > 20
    assert ids(engine.generate(requests[::-1], rule))[::-1] == together
    assert ids(Engine(adapt(model), batch_tokens=3).generate(requests[::5], rule)) == together[::5]
    assert ids(PrefixRows(engine.adapter, 64, Meter()).generate(requests, rule)) == together


def test_a_sampled_token_keeps_the_models_own_probability(model, plain):
    engine = Engine(adapt(model))
    requests = [Request(PROMPTS[0], sampler=Sampler(2.0, seed)) for seed in range(3)]
    for response in engine.generate(requests, rule_of(engine.adapter)):
        logprobs = reference.forward(plain, [*PROMPTS[0], *response.ids])[0].log_softmax(-1)
        expected = [
            float(logprobs[len(PROMPTS[0]) - 1 + step, token]) for step, token in enumerate(response.ids)
        ]
        assert response.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_tokens_are_drawn_as_often_as_the_softmax_says(temperature):
    tokens = [0, 1, 255, 256, 300, 599]  # in three blocks, of which the last is not full
    logits = torch.full((600,), -torch.inf)
    logits[tokens] = torch.tensor([1.0, 0.0, 0.5, -0.5, 0.8, 0.2])
    samplers = [Sampler(temperature, seed % 1000) for seed in range(4000)]
    drawn = sample(logits.expand(4000, -1), samplers, [seed // 1000 for seed in range(4000)])
    expected = 4000 * (logits.double() / temperature).softmax(0)[tokens]
    assert chisquare(drawn.bincount(minlength=600)[tokens], expected).pvalue > 0.01


def test_rounding_changes_no_sample_and_a_tiny_temperature_is_greedy():
    noise = torch.randn(2, 300, 20_000, generator=torch.Generator().manual_seed(0))
    samplers = [Sampler(1, seed) for seed in range(300)]
    assert torch.equal(
        sample(noise[0], samplers, [0] * 300), sample(noise[0] + 1e-5 * noise[1], samplers, [0] * 300)
    )
    assert torch.equal(sample(noise[0], [Sampler(1e-300, 0)] * 300, [0] * 300), noise[0].argmax(-1))
