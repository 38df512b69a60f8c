"""Gradients in whatever mode the caller has put torch. `enable_grad` alone does not undo inference mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from anchorlens.core.errors import ModelError
from anchorlens.engine.passes import Pass
from anchorlens.models.adapter import Adapter
from anchorlens.models.quantisation import is_repacked


@contextmanager
def allowing_gradients(adapter: Adapter) -> Iterator[None]:
    if is_repacked(adapter.four_bit_layers):
        raise ModelError(
            "This needs gradients, and bitsandbytes has repacked the quantised weights for a CPU kernel that has "
            "none. Load the model again, and pass it here before you run it yourself."
        )
    with torch.inference_mode(False), torch.no_grad():
        _replace_inference_buffers(adapter.network)
        try:
            yield
        except RuntimeError as error:
            if "inference tensor" not in str(error).lower():
                raise
            raise ModelError(
                "This needs gradients, but the model's weights, or tensors that its hooks use, were made under "
                "torch.inference_mode(). Make them outside it or under torch.no_grad(), or use load_model."
            ) from error


def with_ordinary_tensors(pass_: Any) -> Pass:
    """Autograd refuses tensors that were made in inference mode, but not their copies."""
    edit = replace(pass_.edit, factor=pass_.edit.factor.detach().clone())
    target = pass_.target and pass_.target._replace(weight=pass_.target.weight.clone())
    return replace(pass_, edit=edit, target=target)


def _replace_inference_buffers(network: torch.nn.Module) -> None:
    """Rotary tables grow during a pass, which may have run in inference mode. Their values stay as they are."""
    for module in network.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_inference():
                module._buffers[name] = buffer.clone()
