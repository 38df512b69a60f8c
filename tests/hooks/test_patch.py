from types import SimpleNamespace

import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens import hooks

TOKENS = torch.tensor([[0, 301, 402, 503, 604, 705], [0, 311, 412, 513, 614, 715]], device=tiny.DEVICE)
DONORS = TOKENS + 9
SITES = ["resid_post", "attn_out", "mlp_out"]


def capture(model, tokens, site, **options):
    store = {}
    model.run_with_hooks(tokens, fwd_hooks=hooks.capture(store, site, **options))
    return store


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("site", SITES)
def test_patching_equals_plain_transformers(model_of, folder_of, kind, family, site):
    model, source = model_of(family, kind), tiny.plain(folder_of(family))
    ours, theirs = [[2, 4], [3]], [[1, 2], [5]]
    edits = hooks.patch(site, ours, capture(model, DONORS, site, positions=theirs), layers=1)
    found = model.run_with_hooks(TOKENS, fwd_hooks=edits)
    for row in range(2):
        values = reference.forward(source, DONORS[row], site=site)[1][1, theirs[row]]
        expected = reference.forward(source, TOKENS[row], patch=(1, site, ours[row], values))[0]
        torch.testing.assert_close(found[row].cpu(), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("site", SITES)
def test_a_self_patch_changes_exactly_nothing(model, site):
    edits = hooks.patch(
        site, [[1, 2], [4]], capture(model, TOKENS, site, positions=[[1, 2], [4]]), layers=range(3)
    )
    assert torch.equal(model.run_with_hooks(TOKENS, fwd_hooks=edits), model(TOKENS))


def test_the_last_residual_is_the_blocks_output_before_the_final_norm(model, plain):
    last = capture(model, TOKENS[:1], "resid_post")[2].cpu()
    torch.testing.assert_close(
        plain.lm_head(plain.model.norm(last)), plain(TOKENS[:1].cpu()).logits, atol=1e-4, rtol=0
    )
    assert not torch.allclose(last, plain.model.norm(last), atol=0.1)


def test_mean_zero_vector_and_cache_sources(model):
    clean = capture(model, TOKENS, "mlp_out")[1]
    vector, cache = torch.arange(32.0), model.run_with_cache(DONORS)[1]
    donors = capture(model, DONORS, "mlp_out")[1][:, 2:4]
    for source, expected in [
        ("mean", clean[:, 2:4].mean((0, 1))),
        ("zero", 0.0),
        (vector, vector),
        (cache, donors),
    ]:
        store = {}
        with model.hooks(
            fwd_hooks=hooks.patch("mlp_out", [2, 3], source, layers=1) + hooks.capture(store, "mlp_out")
        ):
            model(TOKENS)
        wanted = clean.clone()
        wanted[:, 2:4] = expected
        torch.testing.assert_close(store[1], wanted)


def test_gradients_reach_the_source_and_the_users_hook_sees_no_edit_in_place(model):
    source, seen = torch.zeros(32, requires_grad=True), []
    edits = [("blocks.0.hook_resid_post", lambda resid, hook: seen.append(resid))]
    logits = model.run_with_hooks(TOKENS, fwd_hooks=edits + hooks.patch("resid_post", [2], source, layers=0))
    assert torch.autograd.grad(logits[:, -1, 3].sum(), source)[0].abs().sum() > 0
    assert torch.equal(seen[0], capture(model, TOKENS, "resid_post")[0])


def test_capture_follows_cached_generation(model):
    whole, chosen = {}, {}
    with model.hooks(fwd_hooks=hooks.capture(whole) + hooks.capture(chosen, positions=[0, 3])):
        tokens = model.generate(
            TOKENS[:1], max_new_tokens=3, do_sample=False, stop_at_eos=False, verbose=False
        )
    expected = capture(model, tokens[:, :-1].clone(), "resid_post")[2]
    torch.testing.assert_close(whole[2], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(chosen[2], expected[:, [0, 3]], atol=1e-4, rtol=0)


def test_a_source_that_does_not_fit_is_refused(model):
    short = capture(model, DONORS, "resid_post", positions=[[1, 2], [3]])
    for source, message in [
        (short, "fewer positions"),
        (capture(model, DONORS[:, :5], "resid_post"), r"shape \[2, 5, 32\], not \[2, 2, 32\]"),
        ({}, "no resid_post tensor for layer 0"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            model.run_with_hooks(TOKENS, fwd_hooks=hooks.patch("resid_post", [1, 2], source, layers=0))


@pytest.mark.parametrize("heads", [None, [1]])
def test_a_patch_from_the_host_reads_nothing_back_from_the_device(heads):
    """The meta device holds no numbers, so any read from it, which on a GPU is a wait, raises."""
    _, (_, track), (_, replace), _ = hooks.patch(
        "z", [[1, 2], [4, 0]], torch.ones(2, 2, 4, 8), layers=0, heads=heads
    )
    point = SimpleNamespace(layer=lambda: 0)
    track(torch.empty(2, 4, 6, 6, device="meta"), point)
    patched = replace(torch.empty(2, 6, 4, 8, device="meta"), point)
    assert (patched.device.type, patched.shape) == ("meta", (2, 6, 4, 8))
