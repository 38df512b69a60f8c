"""What a model's configuration tells before any weight is read: its commit, its size, and whether it can work."""

import re
from pathlib import Path
from typing import Any

import torch

from anchorlens.core.errors import ModelError
from anchorlens.core.model_options import ModelOptions
from anchorlens.models.failures import explaining
from anchorlens.models.location import CONFIG, Location
from anchorlens.models.quantisation import check_quantisation

_NOT_ATTENTION = re.compile("linear|mamba|conv|recurrent|hybrid|ssm")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "num_query_heads")


def load_config(location: Location, options: ModelOptions) -> Any:
    """The configuration of a model that can be studied."""
    config = read_config(location, options)
    check_architecture(location.name, config)
    return config


def read_config(location: Location, options: ModelOptions) -> Any:
    """Any model's configuration. For one on the hub, `_commit_hash` holds the commit that the revision stands for."""
    from transformers import AutoConfig

    name = location.name
    if location.is_folder and not (Path(name) / CONFIG).is_file():
        raise ModelError(f"{name} is no model folder: it has no {CONFIG}.")
    with location.reading():
        config = AutoConfig.from_pretrained(
            name, revision=location.revision, trust_remote_code=options.trust_remote_code
        )
        config._commit_hash = location.commit
    return config


def check_architecture(name: str, config: Any) -> None:
    text = config.get_text_config()
    is_masked_lm = any(kind.endswith("ForMaskedLM") for kind in config.architectures or ())
    if config.is_encoder_decoder or is_masked_lm:
        raise ModelError(
            f"{name} is an encoder or encoder-decoder model. Only decoder-only language models work."
        )
    layer_types: list[str] = []
    for key in ("layer_types", "layers_block_type"):
        layer_types += map(str, getattr(text, key, None) or ())
    unsupported = [kind for kind in layer_types if _NOT_ATTENTION.search(kind)]
    if unsupported:
        raise ModelError(
            f"{name} has {unsupported[0]} layers, through which tokens meet with no attention pattern, so knockout "
            "cannot hide the question. Only models in which every layer uses softmax attention work."
        )
    if not any(hasattr(text, key) for key in _HEAD_COUNTS):
        raise ModelError(f"{name} has no attention heads, so there is nothing to knock out.")
    check_quantisation(name, config)


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE changes scale at every position, so that a result depends on its batch."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    by_layer_type = [entry for entry in rope.values() if isinstance(entry, dict)] or [rope]
    key = "original_max_position_embeddings"
    switches = []
    for parameters in by_layer_type:
        if parameters.get("rope_type", parameters.get("type")) in ("longrope", "su"):
            switches.append(parameters.get(key) or getattr(text, key))
    return min(switches, default=None)


def count_parameters(config: Any, options: ModelOptions) -> int:
    import transformers

    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind: Any = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with explaining(config.name_or_path), torch.device("meta"):
        return kind.from_config(config, trust_remote_code=options.trust_remote_code).num_parameters()
