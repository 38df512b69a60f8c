"""One copy of a model split over several ranks, by transformers' own tensor parallelism."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from anchorlens.core.errors import AnchorlensError, ModelError, option_name
from anchorlens.core.ranks import ModelCopy
from anchorlens.models.process_group import copy_mesh, join_ranks
from anchorlens.models.quantisation import quantisation_config
from anchorlens.models.rounding import are_close
from anchorlens.models.split_hooks import keep_in_step, show_whole_activations
from anchorlens.models.versions import minor_version
from anchorlens.models.weights import is_split

# Under these, a rank holds a run of whole heads, and a run of each MLP's neurons.
_PLAIN_STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce"}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_DIVIDED = {
    "num_attention_heads": "attention heads",
    "num_key_value_heads": "key-value heads",
    "intermediate_size": "neurons in each MLP",
}
_TRIAL_TOKENS = [[5, 6, 7, 8]]


def prepare_split(copy: ModelCopy, device: torch.device) -> torch.device:
    """Every rank must call this, and gets its own device. After that, each copy can load without the others."""
    if minor_version("transformers") < (5, 23):
        raise AnchorlensError(f"{option_name('tensor_parallel')} needs transformers 5.23.")
    if device.type not in ("cpu", "cuda"):
        raise AnchorlensError(
            f"{option_name('tensor_parallel')} works on cuda and cpu, and not on {device.type}."
        )
    device = join_ranks(device)
    copy_mesh(copy.size, device.type)
    return device


class Split:
    """The steps of loading a split model: `load`, and once TransformerLens has wrapped it, `complete`."""

    def __init__(self, copy: ModelCopy, device: torch.device) -> None:
        self._copy = copy
        self._device = device
        self._expected_logits = torch.empty(0)

    def load(self, from_pretrained: Callable[..., Any]) -> Any:
        from transformers.distributed import DistributedConfig
        from transformers.distributed.utils import TransformersDeviceMesh

        mesh = copy_mesh(self._copy.size, self._device.type)
        placed = (self._device, TransformersDeviceMesh(mesh, mesh))
        # transformers' own mesh would span all ranks, which leaves room for one copy only.
        with patch("transformers.distributed.mixin.initialize_distributed_mesh", lambda _: placed):
            config = DistributedConfig(tp_size=self._copy.size, tp_plan="auto")
            network = from_pretrained(distributed_config=config, device_map=None)
        self._copy.gather(None)  # a rank that failed to load must not be waited for in a collective
        with torch.no_grad():
            self._expected_logits = network(self._trial_tokens()).logits
        return network

    def complete(self, bridge: Any) -> None:
        unembedding = bridge.unembed.original_component
        _remove_added_bias(unembedding)
        with torch.no_grad():
            logits = bridge(self._trial_tokens())
        if not are_close(logits.float(), self._expected_logits.float(), self._expected_logits.dtype):
            reason = "TransformerLens gives other logits than transformers does"
            raise _refusal(bridge.cfg.model_name, self._copy.size, reason)
        show_whole_activations(bridge, self._copy)
        keep_in_step(bridge, self._copy)

    def _trial_tokens(self) -> torch.Tensor:
        return torch.tensor(_TRIAL_TOKENS, device=self._device)


def check_splits(name: str, config: Any, size: int, *, has_adapter: bool = False) -> None:
    """From the configuration, before any weight is read."""
    if reason := _why_unsplittable(config, size, has_adapter):
        raise _refusal(name, size, reason)


def _refusal(name: str, size: int, reason: str) -> ModelError:
    return ModelError(
        f"{name} cannot be split with {option_name('tensor_parallel', size)}: {reason}. "
        f"Try {option_name('device_map', 'auto')}, which splits a model by layers."
    )


def _why_unsplittable(config: Any, size: int, has_adapter: bool) -> str | None:
    if quantisation_config(config):
        return "it is quantised"
    if has_adapter:
        return "it is an adapter, which would have to be merged and saved first"
    text = config.get_text_config()
    plan = text.base_model_tp_plan
    if not plan:
        return f"transformers has no plan for splitting a {text.model_type} model"
    styles = {
        module.rpartition(".")[2]: style for module, style in plan.items() if module.startswith("layers.")
    }
    splits_heads = all(styles.get(projection) == "colwise" for projection in _PROJECTIONS)
    if not splits_heads or not set(styles.values()) <= _PLAIN_STYLES:
        return f"a {text.model_type} model has fused projections, experts or other parts that hooks could not follow"
    for key, what in _DIVIDED.items():
        count = getattr(text, key, None)
        if isinstance(count, int) and count % size:
            return f"its {count:,} {what} do not divide by {size}"
    return None


def _remove_added_bias(unembedding: Any) -> None:
    """TransformerLens adds one of zeros for the whole vocabulary, which does not fit a rank's part of it."""
    if is_split(unembedding.weight) and unembedding.bias is not None and not is_split(unembedding.bias):
        del unembedding.bias
        unembedding.register_parameter("bias", None)
