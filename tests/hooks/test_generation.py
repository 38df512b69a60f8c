"""Every hook gives the same tokens with and without the key-value cache, or is refused both ways."""

import numpy as np
import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens import hooks
from anchorlens.core.settings import HEAD_SITES, HOOK_SITES

TOKENS = torch.tensor([[0, 301, 402, 503], [0, 311, 412, 513]], device=tiny.DEVICE)
DONORS = TOKENS + 9
GREEDY = {"max_new_tokens": 3, "do_sample": False, "stop_at_eos": False, "verbose": False}
# The longest of the lists by row is as long as the prompt, so only the source's filling says how to read it.
POSITIONS = {"all": None, "shared": [1, 3], "by row": [[0, 1, 2, 3], [2, 3]]}


def capture(model, tokens, site, **options):
    store = {}
    model.run_with_hooks(tokens, fwd_hooks=hooks.capture(store, site, **options))
    return store


def last_residuals(model, edits, use_cache):
    """They decide the tokens, and show a difference that is too small to change one."""
    store = {}
    with torch.no_grad(), model.hooks(fwd_hooks=edits + hooks.capture(store, layers=2)):
        model.generate(TOKENS, use_past_kv_cache=use_cache, **GREEDY)
    return store[2]


def assert_cache_plays_no_part(model, edits):
    cached = last_residuals(model, edits, True)
    torch.testing.assert_close(cached, last_residuals(model, edits, False), atol=2e-4, rtol=0)
    assert not torch.allclose(cached[:, :4], capture(model, TOKENS, "resid_post")[2], atol=1e-3)


@pytest.mark.parametrize("site", HOOK_SITES)
def test_a_patch_of_all_positions_reaches_generated_tokens(model, site):
    heads = 1 if site in HEAD_SITES else None
    assert_cache_plays_no_part(model, hooks.patch(site, None, "zero", layers=[0, 1], heads=heads))
    if site != "pattern":
        one_for_all = capture(model, DONORS, site)[1][0, 2]
        assert_cache_plays_no_part(model, hooks.patch(site, None, one_for_all, layers=1, heads=heads))


def test_generation_under_a_patch_of_all_positions_equals_plain_transformers(model, plain):
    expected = TOKENS[0].tolist()
    for _ in range(3):
        patches = [(layer, "mlp_out", list(range(len(expected))), 0.0) for layer in (0, 1)]
        expected.append(int(reference.forward(plain, expected, patch=patches)[0][-1].argmax()))
    with model.hooks(fwd_hooks=hooks.patch("mlp_out", None, "zero", layers=[0, 1])):
        assert model.generate(TOKENS[:1], **GREEDY)[0].tolist() == expected


@pytest.mark.parametrize("site", ["resid_post", "k", "pattern"])
@pytest.mark.parametrize("positions", ["shared", "by row"])
def test_a_source_is_read_the_same_way_at_every_step(model, site, positions):
    positions = POSITIONS[positions]
    sources = [
        capture(model, DONORS, site),
        capture(model, DONORS, site, positions=positions),
        model.run_with_cache(DONORS, names_filter=lambda name: name.endswith(f"hook_{site}"))[1],
    ]
    for source in sources if site == "pattern" else [*sources, "mean"]:
        assert_cache_plays_no_part(model, hooks.patch(site, positions, source, layers=1))


def test_a_longer_cache_serves_generated_tokens(model):
    cache = model.run_with_cache(torch.cat([DONORS, DONORS], dim=1))[1]
    assert_cache_plays_no_part(model, hooks.patch("attn_out", None, cache, layers=1))


def test_edits_of_attention(model):
    assert_cache_plays_no_part(model, hooks.knockout([[1], [1, 2]], heads=[0, 3], mode="zero"))
    assert_cache_plays_no_part(model, hooks.knockout([1, 3], queries=[[2], [3]], layers=1))
    assert_cache_plays_no_part(model, hooks.reweight([1], queries=[3], gate=[1, 0], a=[2.0], b=[0.5]))


@pytest.mark.parametrize("use_cache", [True, False])
def test_what_has_no_value_for_generated_tokens_is_refused(model, use_cache):
    for site, source, message in [
        ("mlp_out", "mean", "would change with each generated token"),
        ("mlp_out", capture(model, DONORS, "mlp_out"), "nothing for the generated token at position 4"),
        ("pattern", capture(model, DONORS, "pattern"), "nothing for the generated token at position 4"),
        ("q", model.run_with_cache(DONORS)[1], "nothing for the generated token at position 4"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            last_residuals(model, hooks.patch(site, None, source, layers=1), use_cache)
    with pytest.raises(al.AnchorlensError, match="positions 0 to 3"):
        last_residuals(model, hooks.knockout([1], queries=[4]), use_cache)


def test_an_index_that_is_listed_twice_counts_once_or_is_refused(model):
    def logits(positions, source, **options):
        return model.run_with_hooks(
            TOKENS, fwd_hooks=hooks.patch("z", positions, source, layers=0, **options)
        )

    whole = capture(model, DONORS, "z")
    assert torch.equal(logits([1, 1, 2], "mean"), logits([1, 2], "mean"))
    assert torch.equal(logits([1, 1, 2], whole, heads=[3, 3]), logits([1, 2], whole, heads=3))
    with pytest.raises(al.AnchorlensError, match="positions lists an index twice"):
        logits([1, 1], capture(model, DONORS, "z", positions=[1, 2]))
    with pytest.raises(al.AnchorlensError, match="heads lists an index twice"):
        logits([1], capture(model, DONORS, "z", heads=[0, 1]), heads=[3, 3])


@pytest.mark.parametrize("number", [np.int64, np.uint8, np.array, torch.tensor])
def test_any_kind_of_integer_serves(model, number):
    def logits(number):
        edits = hooks.knockout([number(1)], queries=number(3), layers=number(0), heads=[number(2)])
        edits += hooks.patch(
            "z", [[number(2)], []], "zero", layers=[number(1)], heads=number(0), cached=number(0)
        )
        return model.run_with_hooks(TOKENS, fwd_hooks=edits)

    assert torch.equal(logits(number), logits(int))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hooks.knockout([1], cached=[0, 3]), "cached must be a whole number"),
        (lambda: hooks.knockout([1], layers=True), "not a mask"),
        (lambda: hooks.knockout(TOKENS > 400), "not a mask"),
        (lambda: hooks.knockout(list(TOKENS[0] > 400)), "not a mask"),
        (lambda: hooks.patch("z", [-1], "zero", layers=0), "counted from 0"),
        (lambda: hooks.capture({}, detach="no"), "detach must be"),
        (lambda: hooks.reweight([1], queries=[2], gate=1.0, a=[], b=[]), "one number per layer"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, message):
    with pytest.raises(al.AnchorlensError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hooks.knockout([]), "keys is empty"),
        (lambda: hooks.knockout([1], queries=[]), "queries is empty"),
        (lambda: hooks.knockout([1], layers=range(0)), "layers is empty"),
        (lambda: hooks.knockout([1], heads=[]), "heads is empty"),
        (lambda: hooks.knockout([2, 3], queries=[1, 2]), "No query comes after a key"),
        (lambda: hooks.patch("z", [], "zero", layers=0), "positions is empty"),
        (lambda: hooks.patch("z", [1], "zero", layers=[]), "layers is empty"),
        (lambda: hooks.patch("z", [1], "zero", layers=0, heads=[]), "heads is empty"),
        (lambda: hooks.capture({}, layers=[]), "layers is empty"),
        (lambda: hooks.reweight([2], queries=[1], gate=1.0, a=[1.0], b=[0.0]), "No query comes after a key"),
    ],
)
def test_a_hook_that_can_do_nothing_warns_and_changes_nothing(model, make, message):
    with pytest.warns(UserWarning, match=message):
        idle = make()
    assert torch.equal(model.run_with_hooks(TOKENS, fwd_hooks=idle), model(TOKENS))
