"""What a model's configuration tells before any weight is read: its commit, its size, and whether it can work."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from anchorlens.core.errors import ModelError
from anchorlens.core.hub import raise_if_rate_limited
from anchorlens.models.failures import explaining

_NOT_ATTENTION = re.compile("linear|mamba|conv|recurrent|hybrid|ssm")
_WEIGHTS = [
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]


def load_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The configuration of a model that can be studied."""
    config = read_config(name, revision=revision, trust_remote_code=trust_remote_code)
    check_architecture(name, config)
    return config


def read_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Any model's configuration. For one on the hub, `_commit_hash` holds the commit that `revision` stands for."""
    from transformers import AutoConfig

    is_folder = Path(name).is_dir()
    if not is_folder and (name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name):
        raise ModelError(f"There is no model folder {name}.")
    if is_folder and not (Path(name) / "config.json").is_file():
        raise ModelError(f"{name} is no model folder: it has no config.json.")
    with explaining(name):
        if not is_folder and not _cached_commit(name, revision, _WEIGHTS):
            raise_if_rate_limited(name, "config.json", revision=revision)
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        config._commit_hash = None if is_folder else _cached_commit(name, revision)
    return config


def check_architecture(name: str, config: Any) -> None:
    text = config.get_text_config()
    kinds = [kind for key in ("layer_types", "layers_block_type") for kind in getattr(text, key, None) or ()]
    if config.is_encoder_decoder or any(kind.endswith("ForMaskedLM") for kind in config.architectures or ()):
        raise ModelError(
            f"{name} is an encoder or encoder-decoder model. Only decoder-only language models work."
        )
    if other := next(filter(_NOT_ATTENTION.search, map(str, kinds)), None):
        raise ModelError(
            f"{name} has {other} layers, through which tokens meet with no attention pattern, so knockout cannot "
            "hide the question. Only models in which every layer uses softmax attention work."
        )
    if not any(
        hasattr(text, key)
        for key in ("num_attention_heads", "n_head", "n_heads", "num_heads", "num_query_heads")
    ):
        raise ModelError(f"{name} has no attention heads, so there is nothing to knock out.")


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE changes scale at every position, so that a result depends on its batch."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    by_layer_type = [own for own in rope.values() if isinstance(own, dict)] or [rope]
    key = "original_max_position_embeddings"
    long = [own for own in by_layer_type if own.get("rope_type", own.get("type")) in ("longrope", "su")]
    return min((own.get(key) or getattr(text, key) for own in long), default=None)


def count_parameters(config: Any, *, trust_remote_code: bool = False) -> int:
    import transformers

    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind: Any = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with explaining(config.name_or_path), torch.device("meta"):
        return kind.from_config(config, trust_remote_code=trust_remote_code).num_parameters()


def commit_in(paths: Iterable[object]) -> str | None:
    """The commit of the first path that lies in the hub's cache."""
    found = (re.search(r"snapshots[/\\]([0-9a-f]{40})[/\\]", path) for path in paths if isinstance(path, str))
    return next((match[1] for match in found if match), None)


def _cached_commit(name: str, revision: str | None, files: Iterable[str] = ("config.json",)) -> str | None:
    return commit_in(try_to_load_from_cache(name, file, revision=revision) for file in files)
