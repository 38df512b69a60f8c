"""Fused attention: where it is used, that it equals plain transformers, and that the model stays as it was."""

from dataclasses import replace
from functools import cache

import pytest
import reference
import tiny
import torch
from torch.overrides import TorchFunctionMode

from anchorlens.core.progress import Meter
from anchorlens.engine.decoding import Request, StopRule
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Fade, Overwrite, Pass
from anchorlens.engine.readouts import Activations, Attention
from anchorlens.engine.rows import WholeRows
from anchorlens.models.loading import adapt

ROW = (0, 301, 302, 303, 304, 305, 306)
RESIDUAL = Activations("resid_post")


class Kernels(TorchFunctionMode):
    """Counts the calls of fused attention, and the softmaxes over scores. With `error`, the second kernel fails."""

    def __init__(self, error=None):
        super().__init__()
        self.error, self.fused, self.own = error, 0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_fused = function.__name__ == "scaled_dot_product_attention"
        self.fused += is_fused
        self.own += function.__name__ == "softmax" and args[0].ndim == 4
        if self.error and is_fused and self.fused == 2:
            raise self.error
        return function(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def engine_of(model_of):
    return cache(lambda family, kind: Engine(adapt(model_of(family, kind))))


def read(engine, passes, readout=RESIDUAL):
    """The readings, and why attention was not fused."""
    engine.choices.clear()
    readings = engine.run(passes, readout)
    ((_, declined),) = engine.choices
    return readings, dict(declined).get("fused attention")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_mask_is_fused_unless_scores_are_capped(engine_of, folder_of, kind, family):
    engine, source = engine_of(family, kind), tiny.plain(folder_of(family))
    heads = ((0, 1), (1, 2))
    total = (Block((1, 3), "mask"), reference.knocking_out((1, 3), range(3)))
    in_heads = (total[0].in_heads(heads), reference.knocking_out((1, 3), range(3), heads=heads))
    late = (Block((3,), "mask", queries=(5,)), reference.knocking_out((3,), range(3), queries=(5,)))
    for cases in ([total], [late], [(None, None), in_heads]):
        passes = [Pass(ROW, edit) for edit, _ in cases]
        readings, reason = read(engine, passes)
        for reading, (_, edit) in zip(readings, cases, strict=True):
            expected = reference.forward(source, ROW, edit=edit)[1][:, -1]
            torch.testing.assert_close(reading[:, 0], expected, atol=2e-4, rtol=1e-4)
        with Kernels() as kernels:  # by now the route has been checked, against the model's own attention
            engine.run(passes, RESIDUAL)
        if family == "gemma2":
            assert (reason, kernels.fused) == ("the model's attention has a soft cap", 0)
        else:
            assert (reason, kernels.own) == (None, 0)
            assert kernels.fused >= tiny.N_LAYERS


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_in_bfloat16_it_is_as_near_to_float32_as_plain_transformers_is(folder_of, kind, family):
    folder = folder_of(family)
    engine = Engine(adapt(tiny.load(folder, kind, dtype=torch.bfloat16)))
    edit = reference.knocking_out((1, 3), range(3))
    exact, rounded = (
        reference.forward(tiny.plain(folder, dtype=dtype), ROW, edit=edit)[1][:, -1].float()
        for dtype in (torch.float32, torch.bfloat16)
    )
    (reading,), reason = read(engine, [Pass(ROW, Block((1, 3), "mask"))])
    assert reading.dtype == torch.bfloat16
    assert (reason is None) == (family != "gemma2")
    assert (reading[:, 0].float() - exact).norm() < 3 * (rounded - exact).norm()


def test_the_record_says_why_a_pass_kept_the_models_own_attention(engine_of, kind):
    engine = engine_of("llama3", kind)
    assert read(engine, [Pass(ROW, Block((1,), "zero"))])[1] == "the edit is not a mask"
    assert read(engine, [Pass(ROW)], Attention(layers=[1]))[1] == "the attention pattern is read"
    assert read(engine, [Pass(ROW)], Activations("q"))[1] == "it has no hook at q"


@pytest.mark.parametrize("site", ["resid_post", "attn_out", "mlp_out", "z"])
def test_a_fused_patch_equals_one_in_whole_rows(engine_of, kind, site):
    engine = engine_of("llama3", kind)
    (values,) = engine.run([Pass(ROW[::-1], read=(2, 3))], Activations(site))
    passes = [Pass(ROW), Pass(ROW, Overwrite(site, (2, 3), dict(enumerate(values)), layers=(1,)))]
    readings, reason = read(engine, passes)
    assert reason is None
    assert not torch.allclose(*readings, atol=1e-2)
    expected = WholeRows(engine.adapter, 64, Meter()).run(passes, RESIDUAL)
    torch.testing.assert_close(readings, expected, atol=2e-4, rtol=1e-4)


def test_only_tokens_that_nothing_sees_may_come_from_the_cache_unedited():
    block = Block((2, 3, 4), "mask")
    partly_seen = [
        Fade(block, torch.ones(3, 4) / 2),
        replace(block, mode="zero"),
        replace(block, layers=(1,)),
    ]
    assert block.start == 5
    assert [edit.start for edit in partly_seen] == [3, 3, 3]


def test_long_decoding_with_rows_that_end_at_all_times_equals_plain_transformers(engine_of, plain, kind):
    engine = engine_of("llama3", kind)
    prompts = [[0, 301, *range(400 + 9 * row, 401 + 10 * row)] for row in range(6)]
    prompts += [prompts[0], prompts[5][:4]]
    rule = StopRule(engine.adapter, 20, one_line=False)
    rule.stop_ids = set(range(0, tiny.VOCABULARY, 17))
    responses = engine.generate([Request(tuple(row)) for row in prompts], rule)
    lengths = {len(response.ids) for response in responses}
    assert len(lengths) > 3
    assert max(lengths) == 20
    for prompt, response in zip(prompts, responses, strict=True):
        likeliest = reference.forward(plain, prompt + response.ids)[0][len(prompt) - 1 :].argmax(-1).tolist()
        assert response.ids == likeliest[:-1]
        assert response.truncated or likeliest[-1] in rule.stop_ids


def state_of(model):
    """Each module's attributes by identity, with its children, its hooks and its configuration."""
    state = []
    for root in (model, getattr(model, "original_model", model)):
        for module in root.modules():
            attributes = vars(module)
            tables = [dict(attributes[name]) for name in ("_modules", "_forward_hooks", "_forward_pre_hooks")]
            implementation = getattr(attributes.get("config"), "_attn_implementation", None)
            state.append((module, set(attributes), module.training, tables, implementation))
    return state


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError("in the kernel")])
def test_the_model_stays_as_it_was_and_the_engine_goes_on(model, error):
    engine = Engine(adapt(model))
    logits = model(torch.tensor([ROW]))
    before = state_of(model)
    for passes in ([Pass(ROW)], [Pass(ROW, Block((1,), "mask", layers=(1,)))]):
        expected, _ = read(engine, passes)
        engine.release()
        with pytest.raises(type(error)), Kernels(error):
            engine.run(passes, RESIDUAL)
        assert state_of(model) == before
        assert torch.is_grad_enabled()
        torch.testing.assert_close(read(engine, passes)[0], expected, atol=1e-5, rtol=0)
    assert torch.equal(model(torch.tensor([ROW])), logits)


def own_reading(model):
    _, activations = model.run_with_cache(torch.tensor([ROW]), names_filter="blocks.2.hook_resid_post")
    return activations["blocks.2.hook_resid_post"][0, -1].cpu()


def test_changes_to_a_model_are_never_passed_by(folder_of, kind):
    """Each is too small for a check by effect."""
    model = tiny.load(folder_of("gpt2"), kind)
    engine = Engine(adapt(model))

    def reason_after_change():
        engine.refresh()
        (reading,), reason = read(engine, [Pass(ROW)])
        torch.testing.assert_close(reading[2, 0], own_reading(model), atol=2e-5, rtol=0)
        return reason

    assert reason_after_change() is None
    handle = model.blocks[1].mlp.register_forward_hook(lambda *_: None)
    assert reason_after_change() == "the model has hooks of its own"
    handle.remove()

    block, forward = model.blocks[1], model.blocks[1].forward
    vars(block)["forward"] = lambda *inputs, **options: forward(*inputs, **options) * 1.001
    assert "has been replaced" in reason_after_change()
    del vars(block)["forward"]

    attention = model.blocks[0].attn
    weight = attention.W_V if kind == "hooked" else attention.v.original_component.weight
    weight.data = weight.data * 1.001
    reason = reason_after_change()
    assert reason is None if kind == "hooked" else "joint projection" in reason


@pytest.mark.parametrize(("family", "reason"), [("bloom", "cannot replace"), ("phi3", None)])
def test_other_bridges(folder_of, family, reason):
    engine = Engine(adapt(folder_of(family)))
    (reading,), recorded = read(engine, [Pass(ROW, Block((1,), "mask", layers=(2,)))])
    assert recorded is None if reason is None else reason in recorded
    with torch.no_grad():
        states = tiny.plain(folder_of(family))(torch.tensor([ROW]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(reading[1, 0], states[2][0, -1], atol=2e-4, rtol=1e-4)


def test_a_bridge_in_compatibility_mode_keeps_its_attention(folder_of):
    model = tiny.load(folder_of("gpt2"))
    model.enable_compatibility_mode(disable_warnings=True)
    (reading,), reason = read(Engine(adapt(model)), [Pass(ROW)])
    assert reason == "the bridge is in compatibility mode"
    torch.testing.assert_close(reading[2, 0], own_reading(model), atol=1e-4, rtol=0)
