"""What a model's configuration tells before any weight is read: its commit, its size, and whether it can work."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from anchorlens.core.errors import ModelError
from anchorlens.core.hub import raise_if_rate_limited
from anchorlens.core.model_options import ModelOptions
from anchorlens.models.failures import explaining

_NOT_ATTENTION = re.compile("linear|mamba|conv|recurrent|hybrid|ssm")
_SNAPSHOT = re.compile(r"snapshots[/\\]([0-9a-f]{40})[/\\]")
_WEIGHTS = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "num_query_heads")


def load_config(name: str, options: ModelOptions) -> Any:
    """The configuration of a model that can be studied."""
    config = read_config(name, options)
    check_architecture(name, config)
    return config


def read_config(name: str, options: ModelOptions) -> Any:
    """Any model's configuration. For one on the hub, `_commit_hash` holds the commit that the revision stands for."""
    from transformers import AutoConfig

    revision = options.revision
    is_folder = Path(name).is_dir()
    if not is_folder and (name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name):
        raise ModelError(f"There is no model folder {name}.")
    if is_folder and not (Path(name) / "config.json").is_file():
        raise ModelError(f"{name} is no model folder: it has no config.json.")
    with explaining(name):
        if not is_folder and not _cached_commit(name, revision, _WEIGHTS):
            raise_if_rate_limited(name, "config.json", revision=revision)
        config = AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=options.trust_remote_code
        )
        config._commit_hash = None if is_folder else _cached_commit(name, revision)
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


def commit_in(paths: Iterable[object]) -> str | None:
    """The commit of the first path that lies in the hub's cache."""
    for path in paths:
        match = _SNAPSHOT.search(path) if isinstance(path, str) else None
        if match:
            return match[1]
    return None


def _cached_commit(name: str, revision: str | None, files: Iterable[str] = ("config.json",)) -> str | None:
    return commit_in(try_to_load_from_cache(name, file, revision=revision) for file in files)
