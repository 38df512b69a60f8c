import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens import hooks

TOKENS = torch.tensor(
    [[0, 301, 402, 503, 604, 705, 306, 407], [0, 311, 412, 513, 614, 715, 316, 417]], device=tiny.DEVICE
)


def captured(model, edits, site="resid_post", tokens=TOKENS, **inputs):
    store = {}
    with torch.no_grad():
        model.run_with_hooks(tokens, fwd_hooks=edits + hooks.capture(store, site), **inputs)
    return torch.stack([store[layer] for layer in range(tiny.N_LAYERS)]).cpu()


def even(scores, hook):
    return torch.where(scores > -1e4, 0.0, scores)


@pytest.mark.parametrize(("mode", "last_row"), [("mask", [1 / 2, 0, 1 / 2]), ("zero", [1 / 3, 0, 1 / 3])])
def test_the_three_by_three_case(model, mode, last_row):
    edits = [("blocks.0.attn.hook_attn_scores", even), *hooks.knockout([1], layers=[0], mode=mode)]
    pattern = captured(model, edits, "pattern", TOKENS[:1, :3])[0, 0, 0]
    torch.testing.assert_close(pattern, torch.tensor([[1, 0, 0], [1 / 2, 1 / 2, 0], last_row]))


@pytest.mark.parametrize("mode", ["mask", "zero"])
def test_each_row_equals_plain_transformers(model, plain, mode):
    keys = [[1, 2], [4]]
    found = captured(model, hooks.knockout(keys, layers=range(2), mode=mode))
    for row in range(2):
        edit = reference.knocking_out(keys[row], range(2), mode)
        torch.testing.assert_close(
            found[:, row], reference.forward(plain, TOKENS[row], edit=edit)[1], atol=1e-4, rtol=0
        )


def test_replacing_masked_tokens_changes_nothing_downstream(model):
    other = TOKENS.clone()
    other[:, 2:4] = 77
    first, second = (captured(model, hooks.knockout([2, 3]), tokens=tokens) for tokens in (TOKENS, other))
    assert torch.equal(first[:, :, 4:], second[:, :, 4:])
    first, second = (
        captured(model, hooks.knockout([2, 3], mode="zero"), tokens=tokens) for tokens in (TOKENS, other)
    )
    assert not torch.equal(first[:, :, 4:], second[:, :, 4:])


def test_only_the_named_queries_are_blocked(model):
    pattern = captured(model, hooks.knockout([2], queries=[[5], [6]]), "pattern")
    blocked = (pattern[..., 2:, 2] == 0).all(0).all(1)
    assert blocked.nonzero().tolist() == [[0, 3], [1, 4]]


@pytest.mark.parametrize("key_heads", [4, 2, 1])
def test_only_the_named_head_changes(folder_of, kind, key_heads):
    model = tiny.load(folder_of(num_key_value_heads=key_heads), kind)
    clean, edited = (captured(model, edits, "pattern")[0] for edits in ([], hooks.knockout([2], heads=[3])))
    assert [not torch.equal(clean[:, head], edited[:, head]) for head in range(4)] == [
        False,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_blocked_weights_are_exactly_zero_beside_very_low_scores(folder_of, kind, dtype):
    def sink(scores, hook):
        lowest = max(-1e6, torch.finfo(scores.dtype).min / 2)
        return torch.where((scores > -1e4) & (torch.arange(8, device=tiny.DEVICE) != 2), lowest, scores)

    edits = [("blocks.0.attn.hook_attn_scores", sink), *hooks.knockout([2])]
    pattern = captured(tiny.load(folder_of(), kind, dtype), edits, "pattern")[0]
    assert pattern.isfinite().all()
    assert (pattern[..., 3:, 2] == 0).all()


@pytest.mark.parametrize("padding", [0, 3])
def test_with_every_earlier_key_blocked_a_token_sees_only_itself(model, padding):
    mask = torch.ones_like(TOKENS)
    mask[0, :padding] = 0
    pattern = captured(model, hooks.knockout(range(8)), "pattern", attention_mask=mask)
    real = pattern[:, 0, :, padding:]
    assert torch.equal(real, torch.eye(8)[padding:].expand_as(real))


@pytest.mark.parametrize("mode", ["mask", "zero"])
def test_gradients_flow_and_masked_tokens_get_none(model, mode):
    shift = torch.zeros(2, 8, tiny.D_MODEL, device=tiny.DEVICE, requires_grad=True)
    edits = [("blocks.0.hook_resid_pre", lambda resid, hook: resid + shift), *hooks.knockout([2], mode=mode)]
    (gradient,) = torch.autograd.grad(model.run_with_hooks(TOKENS, fwd_hooks=edits)[:, -1, 5].sum(), shift)
    assert gradient.isfinite().all()
    assert gradient[:, 3].abs().sum() > 0
    assert bool(gradient[:, 2].abs().sum() == 0) == (mode == "mask")


@pytest.mark.parametrize("family", ["llama3", "gpt2", "mistral"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_acts_on_the_right_positions_or_refuses(model_of, folder_of, kind, family, use_cache):
    model, source, prompt = model_of(family, kind), tiny.plain(folder_of(family)), TOKENS[0].tolist()
    expected, values = list(prompt), torch.linspace(-9, 9, tiny.D_MODEL)
    for _ in range(5):
        edit, patch = reference.knocking_out([5, 6], range(3)), (0, "resid_post", [7], values)
        expected.append(int(reference.forward(source, expected, edit=edit, patch=patch)[0][-1].argmax()))
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "use_past_kv_cache": use_cache}
    try:
        with model.hooks(fwd_hooks=hooks.knockout([5, 6]) + hooks.patch("resid_post", [7], values, layers=0)):
            assert model.generate(TOKENS[:1], max_new_tokens=5, **options)[0].tolist() == expected
    except al.AnchorlensError as error:
        assert (family, use_cache) == ("mistral", True)
        assert "use_past_kv_cache=False" in str(error)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hooks.knockout([1], layers=[3]), "layers 0 to 2"),
        (lambda: hooks.knockout([1], layers=range(9)), "layers 0 to 2"),
        (lambda: hooks.knockout([1], layers=[-1]), "counted from 0"),
        (lambda: hooks.knockout([1], heads=[4]), "heads are 0 to 3"),
        (lambda: hooks.knockout([8]), "positions 0 to 7"),
        (lambda: hooks.knockout([-1]), "counted from 0"),
        (lambda: hooks.knockout([1.5]), "whole numbers"),
        (lambda: hooks.knockout(torch.tensor([True, False])), "whole numbers"),
        (lambda: hooks.knockout([[1], [2], [3]]), "3 rows, but the batch has 2"),
        (lambda: hooks.knockout([1], mode="drop"), "'mask', 'zero'"),
        (lambda: hooks.capture({}, "resid_pots"), "'resid_post', 'attn_out', 'mlp_out'"),
        (lambda: hooks.patch("attn", [1], "zero", layers=0), "'resid_post', 'attn_out', 'mlp_out'"),
        (lambda: hooks.patch("attn_out", [1], "zero", layers=3), "layers 0 to 2"),
    ],
)
def test_mistakes_name_the_valid_values(model, make, message):
    with pytest.raises(al.AnchorlensError, match=message):
        model.run_with_hooks(TOKENS, fwd_hooks=make())
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


def test_a_hook_that_never_fires_is_an_error(model):
    edits = hooks.knockout([1], layers=[1])
    edits[2] = (lambda name: False, edits[2][1])
    with pytest.raises(al.AnchorlensError, match="never fired in layer 1"):
        model.run_with_hooks(TOKENS, fwd_hooks=edits)


def test_reweighting_scales_only_the_chosen_edges(model):
    clean = captured(model, [], "pattern")
    edits = hooks.reweight([1, 2], queries=[6], gate=[1.0, 0.25], a=[2.0], b=[0.4])
    expected = clean[0].clone()
    expected[:, :, 6, 1:3] *= torch.tensor([3.0, 1.2])[:, None, None]
    torch.testing.assert_close(captured(model, edits, "pattern")[0], expected)
    idle = hooks.reweight([1, 2], queries=[6], gate=0.3, a=[0.0] * 3, b=[0.0] * 3)
    assert torch.equal(captured(model, idle), captured(model, []))


def test_hooks_act_once_in_compatibility_mode(folder_of):
    model = tiny.load(folder_of("gpt2"))
    model.enable_compatibility_mode(disable_warnings=True)
    clean = captured(model, [], "pattern")[0]
    doubled = captured(model, hooks.reweight([1], queries=[6], gate=1.0, a=[1.0], b=[0.0]), "pattern")[0]
    torch.testing.assert_close(doubled[:, :, 6, 1], 2 * clean[:, :, 6, 1])
    al.check_model(model)
