"""Quantised models: which can be studied, what a run records of them, and what their identity must see."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anchorlens.core.errors import ModelError
from anchorlens.models.failures import is_out_of_memory
from anchorlens.models.weights import hash_tensors

# Projections that TransformerLens cuts into their parts, which it cannot do to packed weights.
_FUSED = re.compile(r"\.(c_attn|query_key_value|qkv_proj|Wqkv|wqkv|W_pack|gate_up_proj)$")


def quantisation_config(config: Any) -> dict[str, Any]:
    """Empty for a plain model. It is a dict in a file, and an object once the model is loaded."""
    for part in (config, config.get_text_config()):
        if stated := getattr(part, "quantization_config", None):
            return stated if isinstance(stated, dict) else stated.to_dict()
    return {}


def method_of(config: Any) -> str | None:
    stated = quantisation_config(config)
    if not stated:
        return None
    method = stated.get("quant_method", "bitsandbytes" if "load_in_8bit" in stated else "an unnamed method")
    return str(getattr(method, "value", method))


def check_quantisation(name: str, config: Any) -> None:
    if quantisation_config(config).get("load_in_8bit"):
        raise ModelError(
            f"{name} is quantised to 8 bits with bitsandbytes, which also rounds the activations, in a way that "
            "depends on every token in the batch. So blocked and later tokens would reach the probe. "
            "Use the model in 4 bits, or unquantised."
        )


@contextmanager
def explaining_quantised(name: str, config: Any) -> Iterator[None]:
    """For loading a model that may be quantised. Each method needs packages and devices of its own."""
    method = method_of(config)
    try:
        if method:
            from transformers.quantizers import AutoHfQuantizer

            # transformers would go on, and read the weights as plain numbers.
            if not AutoHfQuantizer.supports_quant_method(quantisation_config(config)):
                raise ModelError(f"{name} is quantised with {method}, which transformers does not know.")
        yield
    except Exception as error:
        if method is None or isinstance(error, ModelError | OSError) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:400]
        raise ModelError(f"{name} is quantised with {method}, and cannot be loaded here. {cause}") from error


def prepare_quantised(name: str, network: torch.nn.Module) -> None:
    """For a quantised network that we have just loaded, before TransformerLens wraps it."""
    for path, module in network.named_modules():
        if _FUSED.search(path) and _is_packed(module):
            raise ModelError(
                f"{name} is quantised, and TransformerLens cannot split its fused projection {path} while the "
                "weights are packed. Use the unquantised model."
            )
    layers = four_bit_layers(network)
    # transformers does not check the shapes of quantised weights.
    paths = {module: path for path, module in network.named_modules()}
    for layer in layers:
        state = getattr(layer.weight, "quant_state", None)
        if state is None or tuple(state.shape) != (layer.out_features, layer.in_features):
            raise ModelError(
                f"The config.json of {name} says that it is quantised, but {paths[layer]}.weight has no 4-bit scales "
                "of the right shape. Download or save the checkpoint again."
            )
        layer.support_avx512bf16_for_cpu = False  # see `without_repacking`


def cast_unquantised(name: str, network: Any, dtype: torch.dtype) -> None:
    """transformers leaves a quantised checkpoint's other weights as they were saved, whatever dtype it is given."""
    if network.get_input_embeddings().weight.dtype == dtype:
        return
    if not four_bit_layers(network):
        raise ModelError(
            f"{name} is quantised with {method_of(network.config)}, so its dtype cannot be chosen."
        )
    for weight in network.parameters():
        if weight.is_floating_point() and not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(dtype)


def four_bit_layers(network: torch.nn.Module) -> list[Any]:
    """Those of bitsandbytes, which need not be installed."""
    named = [module for module in network.modules() if type(module).__name__ == "Linear4bit"]
    return [
        module for module in named if hasattr(module, "compute_dtype")
    ]  # peft's wrapper has the same name


@contextmanager
def without_repacking(layers: list[Any]) -> Iterator[None]:
    """On some CPUs, bitsandbytes rewrites a layer's weights in its first pass, into a coarser form with no gradient."""
    repacking = [layer for layer in layers if getattr(layer, "support_avx512bf16_for_cpu", False)]
    try:
        for layer in repacking:
            layer.support_avx512bf16_for_cpu = False
        yield
    finally:
        for layer in repacking:
            layer.support_avx512bf16_for_cpu = True


def is_repacked(layers: list[Any]) -> bool:
    return any(getattr(layer.weight.quant_state, "packing_format_for_cpu", False) for layer in layers)


def describe_quantisation(network: torch.nn.Module, config: Any) -> dict[str, Any]:
    """Empty for a plain model. `scales` is a hash of what a quantiser keeps outside the model's parameters."""
    layers = four_bit_layers(network)
    weights: list[Any] = list(network.parameters())
    states = [weight.quant_state for weight in weights if getattr(weight, "quant_state", None)]
    if states:
        description = {"method": "bitsandbytes", "bits": 4, "type": states[0].quant_type}
        if layers and layers[0].compute_dtype:
            description["compute_dtype"] = str(layers[0].compute_dtype).removeprefix("torch.")
        scales = [tensor for state in states for tensor in _scales(state)]
        return description | {"scales": hash_tensors(scales)}
    if config is None or not quantisation_config(config):
        return {}
    buffers = [
        buffer
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and not buffer.is_meta
    ]
    bits = quantisation_config(config).get("bits")
    return {"method": method_of(config), "bits": bits, "scales": hash_tensors(buffers)}


def describe_unpacked(config: Any) -> dict[str, Any]:
    """Where a device lacks the kernels for FP8 or MXFP4, transformers turns the weights into plain ones."""
    return {"method": method_of(config), "bits": None, "scales": None, "unpacked": True}


def _scales(state: Any) -> list[Tensor]:
    """With double quantisation, the scales have scales of their own."""
    if not state.nested:
        return [state.absmax, state.code]
    return [state.absmax, state.code, torch.as_tensor(state.offset), *_scales(state.state2)]


def _is_packed(module: torch.nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or hasattr(weight, "quant_state"):
        return True
    return weight.element_size() == 1 or not weight.is_floating_point()
