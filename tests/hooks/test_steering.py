"""`hooks.steer` against a hook on plain transformers."""

import numpy as np
import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens import hooks

TOKENS = torch.tensor([[0, 301, 402, 503], [0, 311, 412, 513]], device=tiny.DEVICE)
VECTOR = 3 * torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
UNIT = VECTOR / VECTOR.norm()
CHANGES = {
    "add": lambda residual: residual + VECTOR,
    "remove": lambda residual: residual - (residual @ UNIT)[:, None] * UNIT,
}


def generate(model, edits, use_cache):
    with torch.no_grad(), model.hooks(fwd_hooks=edits):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        return model.generate(TOKENS, max_new_tokens=5, use_past_kv_cache=use_cache, **options)[
            :, 4:
        ].tolist()


@pytest.mark.parametrize("site", ["resid_post", "attn_out", "mlp_out"])
@pytest.mark.parametrize("mode", CHANGES)
def test_it_equals_a_hook_on_plain_transformers(model, plain, site, mode):
    logits = model.run_with_hooks(TOKENS, fwd_hooks=hooks.steer(VECTOR, layers=1, mode=mode, site=site))
    with reference.steered(plain, 1, site, 0, CHANGES[mode]):
        expected = reference.forward(plain, TOKENS[1])[0]
    torch.testing.assert_close(logits[1].cpu(), expected, atol=2e-4, rtol=0)
    assert not torch.allclose(logits, model(TOKENS), atol=1e-2)


@pytest.mark.parametrize("family", ["llama3", "mistral"])  # Mistral's cache drops old keys
def test_it_reaches_every_generated_token_with_and_without_the_cache(model_of, folder_of, kind, family):
    model, plain = model_of(family, kind), tiny.plain(folder_of(family))
    with reference.steered(plain, 1, "resid_post", 0, CHANGES["add"]):
        expected = [reference.greedy(plain, row.tolist(), 5, stop_ids=()) for row in TOKENS]
    edits = hooks.steer(VECTOR, layers=1)
    assert (
        generate(model, edits, True) == generate(model, edits, False) == expected != generate(model, [], True)
    )


def test_listed_positions_and_rows_are_steered_alone_and_once(model):
    edits = hooks.steer(torch.stack([VECTOR, -VECTOR]), layers=0, positions=[[1, 1], [2, 3]])
    clean, steered = {}, {}
    model.run_with_hooks(TOKENS, fwd_hooks=hooks.capture(clean))
    model.run_with_hooks(TOKENS, fwd_hooks=edits + hooks.capture(steered))
    signs = torch.tensor([[0, 1, 0, 0], [0, 0, -1, -1]])
    torch.testing.assert_close((steered[0] - clean[0]).cpu(), signs[..., None] * VECTOR, atol=1e-5, rtol=0)
    assert generate(model, edits, True) == generate(model, edits, False)


def test_an_array_will_do_and_gradients_reach_a_tensor(model):
    vector = VECTOR.clone().requires_grad_()
    logits = model.run_with_hooks(TOKENS, fwd_hooks=hooks.steer(vector, layers=1))
    assert torch.autograd.grad(logits.sum(), vector)[0].abs().min() > 0
    assert torch.equal(logits, model.run_with_hooks(TOKENS, fwd_hooks=hooks.steer(VECTOR.numpy(), layers=1)))


@pytest.mark.parametrize(
    ("vector", "options", "message"),
    [
        (VECTOR[:5], {}, r"shape \[5\], not \[32\]"),
        (torch.ones(1), {}, r"shape \[1\], not \[32\]"),
        (VECTOR.expand(3, -1), {}, r"not \[32\] or \[2, 32\]"),
        (VECTOR * 1e25, {}, "overflows"),
        (VECTOR * np.inf, {}, "NaN or an infinity"),
        ("probe", {}, "must be a tensor"),
        (VECTOR * 0, {"mode": "remove"}, "no direction"),
        (VECTOR, {"mode": "subtract"}, "mode"),
        (VECTOR, {"layers": 7}, "no layer 7"),
        (VECTOR, {"positions": [4]}, "position 4"),
    ],
)
def test_a_mistake_is_named(model, vector, options, message):
    with pytest.raises(al.AnchorlensError, match=message):
        model.run_with_hooks(TOKENS, fwd_hooks=hooks.steer(vector, **{"layers": 1} | options))


def test_a_vector_that_overflows_half_precision_is_refused(folder_of):
    model = tiny.load(folder_of(), dtype=torch.float16)
    with pytest.raises(al.AnchorlensError, match="float16"):
        model.run_with_hooks(TOKENS, fwd_hooks=hooks.steer(VECTOR * 1e5, layers=1))
