"""capture and patch at the sites inside attention, and before a block."""

import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens import hooks

TOKENS = torch.tensor([[0, 301, 402, 503, 604, 705], [0, 311, 412, 513, 614, 715]], device=tiny.DEVICE)
DONORS = TOKENS + 9
SITES = ["resid_pre", "q", "k", "v", "z", "pattern"]


def capture(model, tokens, site, **options):
    store = {}
    model.run_with_hooks(tokens, fwd_hooks=hooks.capture(store, site, **options))
    return store


@pytest.mark.parametrize("family", ["llama3", "qwen3", "gpt2", "pythia", "gemma2"])
def test_every_site_equals_plain_transformers(model_of, folder_of, kind, family):
    model, plain, positions = model_of(family, kind), tiny.plain(folder_of(family)), [[2, 4], [3]]
    for site in SITES:
        heads = None if site == "resid_pre" else [1]
        edits = hooks.patch(site, positions, capture(model, DONORS, site), layers=1, heads=heads)
        found = model.run_with_hooks(TOKENS, fwd_hooks=edits)
        assert not torch.allclose(found, model(TOKENS), atol=1e-3), site
        for row in range(2):
            expected = reference.transplant(plain, TOKENS[row], DONORS[row], site, 1, positions[row], heads)
            torch.testing.assert_close(found[row].cpu(), expected, atol=2e-4, rtol=0, msg=site)


@pytest.mark.parametrize("site", ["k", "z", "pattern"])
def test_every_form_of_a_source_gives_the_same(model, site):
    def patched(source, positions=(2, 4), heads=(1,)):
        edits = hooks.patch(site, positions, source, layers=1, heads=heads)
        return model.run_with_hooks(TOKENS, fwd_hooks=edits)

    whole = capture(model, DONORS, site)
    narrow = capture(model, DONORS, site, positions=[2, 4], heads=1)
    assert narrow[1].shape == {"pattern": (2, 1, 2, 6)}.get(site, (2, 2, 1, 8))
    for source in (narrow, narrow[1], whole[1], model.run_with_cache(DONORS)[1]):
        assert torch.equal(patched(source), patched(whole))
    assert torch.equal(patched(whole, None), patched(whole, range(6)))
    assert torch.equal(patched("zero"), patched(torch.zeros_like(narrow[1])))
    assert torch.equal(patched(capture(model, TOKENS, site), None, None), model(TOKENS))


def test_a_whole_capture_is_read_at_the_positions_of_each_row(model):
    positions = [range(6), range(2, 6)]
    found = [
        model.run_with_hooks(TOKENS, fwd_hooks=hooks.patch("z", positions, source, layers=0))
        for source in (capture(model, DONORS, "z"), capture(model, DONORS, "z", positions=positions))
    ]
    assert torch.equal(*found)


@pytest.mark.parametrize("site", ["resid_pre", "k", "z"])
def test_a_patch_and_a_capture_follow_cached_generation(model, site):
    edits, stores = hooks.patch(site, [2], capture(model, DONORS[:1], site), layers=[0, 1]), ({}, {})
    with model.hooks(fwd_hooks=edits + hooks.capture(stores[0], site)):
        tokens = model.generate(
            TOKENS[:1], max_new_tokens=3, do_sample=False, stop_at_eos=False, verbose=False
        )
    edits = hooks.patch(site, [2], capture(model, DONORS[:1], site, positions=[2]), layers=[0, 1])
    model.run_with_hooks(tokens[:, :-1].clone(), fwd_hooks=edits + hooks.capture(stores[1], site))
    torch.testing.assert_close(*stores, atol=1e-4, rtol=0)


def test_mistakes_are_refused(model):
    patterns = capture(model, DONORS, "pattern", positions=[4])
    for build, message in [
        (lambda: hooks.capture({}, "k", heads=2), "key-value heads are 0 to 1"),
        (lambda: hooks.patch("z", [1], "zero", layers=0, heads=4), "heads are 0 to 3"),
        (lambda: hooks.capture({}, "mlp_out", heads=0), "mlp_out has no heads"),
        (lambda: hooks.patch("pattern", [2], patterns, layers=0), "attend to later"),
        (lambda: hooks.patch("z", [2], capture(model, DONORS, "k"), layers=0), r"not \[2, 1, 4, 8\]"),
        (lambda: hooks.patch("v", None, capture(model, DONORS, "v"), layers=0, heads=[1, 0]), "order"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            model.run_with_hooks(TOKENS, fwd_hooks=build())
    al.check_model(model, sites=SITES)
