"""Gradients under inference mode and no_grad: the same numbers, or a message that names the mode."""

import copy
from contextlib import nullcontext

import pytest
import tiny
import torch

import anchorlens as al
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Fade, Pass, Scale, Target
from anchorlens.engine.readouts import Gradient, ProbeLoss
from anchorlens.models.loading import adapt


def gradients(model):
    """Every tensor is made in the caller's mode."""
    target = Target(1, torch.linspace(-1, 1, tiny.D_MODEL, dtype=torch.float64), 0.0)
    edits = [
        Scale((4,), (1, 2), torch.ones(2, 1, 1, 1)),
        Fade(Block((1, 2), "mask"), torch.full((2, 4), 0.5)),
    ]
    engine = Engine(adapt(model))
    readout = Gradient(ProbeLoss("resid_post", layers=[1]), torch.flatten)
    return torch.cat(
        [engine.run([Pass((0, 9, 30, 40, 50), edit, target=target)], readout)[0] for edit in edits]
    )


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, nullcontext])
def test_gradients_are_the_same_in_every_mode(model, mode):
    expected = gradients(model)
    assert expected.abs().min() > 0
    with mode():
        before = (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        assert torch.equal(gradients(model), expected)
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == before


def test_a_model_that_we_load_in_inference_mode_has_gradients(folder_of, model_of):
    with torch.inference_mode():
        model = tiny.load(folder_of())
        inside = gradients(model)
    assert torch.equal(inside, gradients(model_of()))
    assert torch.equal(inside, gradients(model))


def test_tables_that_a_model_made_in_inference_mode_do_no_harm(folder_of, kind):
    model = tiny.load(folder_of(), kind)
    expected = gradients(model)
    with torch.inference_mode():
        for module in adapt(model).network.modules():
            module._buffers.update(
                {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
            )
    assert torch.equal(gradients(model), expected)


def test_weights_that_the_user_made_in_inference_mode_are_named(folder_of, plain):
    from transformer_lens.model_bridge import TransformerBridge

    with torch.inference_mode():
        model = TransformerBridge.boot_transformers(folder_of(), hf_model=copy.deepcopy(plain))
    with pytest.raises(al.AnchorlensError, match=r"made under torch\.inference_mode\(\)"):
        gradients(model)
