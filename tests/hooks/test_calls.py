"""The hooks under the ways in which TransformerLens can be called: texts in a batch, early stops, cut caches."""

from functools import cache

import pytest
import tiny
import torch

import anchorlens as al
from anchorlens import hooks

PROMPTS = ["The capital of France is", "As we all know from school, the capital of Peru is", "Chile is in"]
SUBJECTS = ["France", "Peru", "Chile"]
GREEDY = {"max_new_tokens": 5, "do_sample": False, "stop_at_eos": False, "verbose": False}
TOKENS = torch.tensor([[0, 301, 402, 503, 604, 705]], device=tiny.DEVICE)
EDITS = {
    "knockout": hooks.knockout,
    "patch": lambda positions: hooks.patch("resid_post", positions, torch.linspace(-9, 9, 32), layers=0),
}


def generated(model, prompts, edits, **options):
    with model.hooks(fwd_hooks=edits):
        return model.generate(prompts, return_type="tokens", **GREEDY, **options)[:, -5:].tolist()


@cache
def generated_alone(model, edit):
    """Each prompt's tokens under the edit, in a batch of its own."""
    tokens = [
        generated(model, prompt, edit(al.find_positions(model, prompt, subject)))[0]
        for prompt, subject in zip(PROMPTS, SUBJECTS, strict=True)
    ]
    assert tokens != generated(model, PROMPTS, [])
    return tokens


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("counted_on", ["text", "right", "left"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_row_of_a_batch_generates_what_it_does_alone(model, edit, counted_on, use_cache):
    given = PROMPTS if counted_on == "text" else model.to_tokens(PROMPTS, padding_side=counted_on)
    edits = edit(al.find_positions(model, given, SUBJECTS))
    assert generated(model, PROMPTS, edits, use_past_kv_cache=use_cache) == generated_alone(model, edit)


def test_positions_of_unknown_padding_are_refused_when_generate_pads(model):
    for positions in ([[2], [3], [1]], [2]):
        with pytest.raises(al.AnchorlensError, match="pads these prompts on the left"):
            generated(model, PROMPTS, hooks.knockout(positions))
    unpadded = generated(model, PROMPTS[:1] * 2, hooks.knockout([2]))
    assert unpadded == generated(model, PROMPTS[0], hooks.knockout([2])) * 2


@pytest.mark.parametrize(("stop", "layers"), [(1, 2), (2, [0, 2]), (-1, 2), (0, None)])
def test_a_hook_beyond_stop_at_layer_is_an_error(model, stop, layers):
    for edits in (hooks.capture({}, layers=layers), hooks.knockout([1], layers=layers)):
        with pytest.raises(al.AnchorlensError, match=r"never fire.*stop_at_layer"):
            model.run_with_hooks(TOKENS, stop_at_layer=stop, fwd_hooks=edits)
        with pytest.raises(al.AnchorlensError, match="never fire"), model.hooks(fwd_hooks=edits):
            model(TOKENS, stop_at_layer=stop)


@pytest.mark.parametrize("layers", [None, [0, 1]])
def test_hooks_below_stop_at_layer_work(model, layers):
    store = {}
    model.run_with_hooks(TOKENS, stop_at_layer=2, fwd_hooks=hooks.capture(store, layers=layers))
    assert list(store) == [0, 1]


@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize("site", ["resid_post", "mlp_out"])
def test_a_later_edit_in_place_leaves_what_was_captured(model, detach, site):
    def steer(activation, hook):
        activation[:, -1] += 5.0

    clean, store = {}, {}
    model.run_with_hooks(TOKENS, fwd_hooks=hooks.capture(clean, site))
    edits = [*hooks.capture(store, site, layers=0, detach=detach), (f"blocks.0.hook_{site}", steer)]
    logits = model.run_with_hooks(TOKENS, fwd_hooks=edits)
    assert torch.equal(store[0], clean[0])
    assert not torch.allclose(logits, model(TOKENS))
    if not detach:
        assert torch.autograd.grad(logits[0, -1, 3], store[0])[0].abs().sum() > 0


@pytest.mark.parametrize(
    ("cut", "names"), [((2, None), None), ((None, None, 2), None), ([0, 2, 3], "blocks.1.hook_resid_post")]
)
def test_a_cache_that_was_cut_is_refused(model, cut, names):
    cache = model.run_with_cache(TOKENS, pos_slice=cut, names_filter=names)[1]
    with pytest.raises(al.AnchorlensError, match="cut by pos_slice"):
        model.run_with_hooks(TOKENS, fwd_hooks=hooks.patch("resid_post", [2], cache, layers=1))


def test_a_whole_cache_of_another_length_is_read_at_the_same_positions(model):
    edits = hooks.patch("resid_post", [2], model.run_with_cache(TOKENS[:, :4])[1], layers=1)
    torch.testing.assert_close(
        model.run_with_hooks(TOKENS, fwd_hooks=edits), model(TOKENS), atol=1e-4, rtol=0
    )
