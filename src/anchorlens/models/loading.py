"""From a hub name, a folder or the user's own model to an adapter."""

import os
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from anchorlens.core.errors import AnchorlensError, ModelError, check_choice
from anchorlens.core.model_options import DEFAULT_OPTIONS, ModelOptions
from anchorlens.core.paths import user_path
from anchorlens.core.ranks import ModelCopy, local_rank, world_size
from anchorlens.core.settings import DEFAULT_MODEL
from anchorlens.models.adapter import Adapter
from anchorlens.models.checkpoint import check_tokenizer, load_whole
from anchorlens.models.config import count_parameters, load_config
from anchorlens.models.isolation import no_side_effects
from anchorlens.models.location import Location, locate
from anchorlens.models.lora import SavedAdapter, apply_adapter, find_adapter, record_of
from anchorlens.models.quantisation import (
    cast_unquantised,
    describe_unpacked,
    explaining_quantised,
    method_of,
    prepare_quantised,
    quantisation_config,
)
from anchorlens.models.tensor_parallel import Split, check_splits

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# In parameters. The card's size plays no part, so that a model gets one default everywhere.
_MOST_IN_FLOAT32 = 2e9
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential", "disk")


def load_model(
    name: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    offload_folder: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a TransformerBridge with its raw weights, so that probes also apply to the plain transformers model.

    Args:
        name: A name on the Hugging Face hub, or a local folder. It may be that of a LoRA adapter.
        device: By default CUDA if there is one, and otherwise the CPU. "mps" is used only if you ask for it.
        dtype: "float32", "bfloat16" or "float16". By default float32, except that on CUDA a model of over 2 billion
            parameters, or with a `device_map`, gets bfloat16. On a card that lacks bfloat16 it gets float16.
            A 4-bit model keeps by default the dtype that it was saved in.
        device_map: Splits the model over GPUs, or over the CPU and disk, as in transformers: "auto", or a dict of
            module to device.
        offload_folder: Where a `device_map` that names "disk" may write. Needs TransformerLens 4.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow the model's repository to run its own Python code.
    """
    options = ModelOptions(
        device=device,
        dtype=dtype,
        device_map=device_map,
        offload_folder=offload_folder,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    return _load(name, options)


def _load(name: str | os.PathLike[str], options: ModelOptions) -> Any:
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"load_model takes a hub name or a folder, not a {type(name).__name__}.")
    device = choose_device(options.device, options.device_map)
    placement = _placement(options, device)
    # Weights that are made in inference mode could never take part in a gradient.
    with no_side_effects(), torch.inference_mode(False):
        base, adapter = find_model(name, options)
        config = load_config(base, options)
        copy = ModelCopy(options.tensor_parallel or 1)
        split = Split(copy, device) if copy.size > 1 else None
        if split:
            check_splits(base.name, config, copy.size, has_adapter=adapter is not None)
        dtype = choose_dtype(options, device, config)
        commit = config._commit_hash
        with base.reading():
            from transformer_lens.model_bridge import TransformerBridge

            model: Any = TransformerBridge.boot_transformers(
                base.name,
                dtype=dtype,
                revision=commit or base.revision,
                trust_remote_code=options.trust_remote_code,
                model_class=_NetworkLoader(config, adapter, dtype if options.dtype else None, split),
                tokenizer=_tokenizer_of(adapter, options),
                **placement,
            )
    check_tokenizer(base, model.tokenizer)
    if split:
        split.complete(model)
    network = model.original_model
    network.config._commit_hash = commit  # where transformers itself kept it before 5.23
    origin: dict[str, Any] = {}  # what the network itself no longer shows
    if adapter:
        model.tokenizer.chat_template = adapter.lone_chat_template or model.tokenizer.chat_template
        origin["name"] = adapter.location.name
        origin["revision"] = adapter.location.commit
        origin["adapter"] = record_of(adapter, commit)
    if quantisation_config(config) and not quantisation_config(network.config):
        origin["quantisation"] = describe_unpacked(config)
    network.anchorlens_origin = origin
    return model


def find_model(name: str | os.PathLike[str], options: ModelOptions) -> tuple[Location, SavedAdapter | None]:
    """Where the model's own weights are, and the adapter that goes on them, if the name is that of one."""
    location = locate(name, options.revision, needs_code=options.trust_remote_code)
    adapter = find_adapter(location, options.recorded_adapter)
    return (adapter.base if adapter else location), adapter


@dataclass(frozen=True)
class _NetworkLoader:
    """TransformerLens takes this for a model class, so the network is checked and completed before it is wrapped."""

    config: Any
    adapter: SavedAdapter | None
    asked_dtype: torch.dtype | None
    split: Split | None

    def from_pretrained(self, name: str, **options: Any) -> Any:
        from transformer_lens.model_bridge.sources.transformers import (
            determine_architecture_from_hf_config,
            get_hf_model_class_for_architecture,
        )

        auto_class = get_hf_model_class_for_architecture(determine_architecture_from_hf_config(self.config))
        load = partial(load_whole, auto_class, name, "predict the next token", **options)
        if self.split:
            return self.split.load(load)
        with explaining_quantised(name, self.config):
            network = load()
        if quantisation_config(self.config):
            prepare_quantised(name, network)
            if self.asked_dtype:
                cast_unquantised(name, network, self.asked_dtype)
        return apply_adapter(self.adapter, network) if self.adapter else network


def _tokenizer_of(adapter: SavedAdapter | None, options: ModelOptions) -> Any:
    """An adapter may have been trained with a chat template of its own. None leaves the base model's tokenizer."""
    from transformers import AutoTokenizer

    if adapter is None or adapter.base == adapter.location or not adapter.has_tokenizer:
        return None
    return AutoTokenizer.from_pretrained(adapter.folder, trust_remote_code=options.trust_remote_code)


def _placement(options: ModelOptions, device: torch.device) -> dict[str, Any]:
    """The keywords that tell TransformerLens where the weights go."""
    device_map = options.device_map
    if device_map is None or _is_one_device(device_map):
        placement: dict[str, Any] = {"device": device} if device_map is None else {"device_map": {"": device}}
        can_offload = False
    else:
        placement = {"device_map": device_map}
        can_offload = isinstance(device_map, str) or "disk" in device_map.values()
    if options.offload_folder is not None:
        if not can_offload:
            raise AnchorlensError('offload_folder needs a device_map that is "auto" or names "disk".')
        if version("transformer-lens").startswith("3."):
            raise AnchorlensError("offload_folder needs TransformerLens 4.")
        placement["offload_folder"] = str(user_path(options.offload_folder))
    return placement


def _is_one_device(device_map: Any) -> bool:
    """transformers also takes a device in place of a map."""
    return device_map is not None and not isinstance(device_map, dict) and device_map not in _STRATEGIES


def is_by_name(model: Any, options: ModelOptions) -> bool:
    """Whether the model is ours to load. If it is not, there must be no option for loading it."""
    if model is None or isinstance(model, str | os.PathLike):
        return True
    if given := options.loading_keywords():
        raise AnchorlensError(
            f"{', '.join(given)} can be set only for a model given by name: your own model is left as it is."
        )
    return False


def adapt(model: Any = None, options: ModelOptions = DEFAULT_OPTIONS) -> Adapter:
    """An adapter for a model object, or for a name that is loaded with `options`."""
    if is_by_name(model, options):
        model = _load(DEFAULT_MODEL if model is None else model, options)
    classes = {base.__name__ for base in type(model).__mro__}
    if "TransformerBridge" in classes:
        from anchorlens.models.bridge import BridgeAdapter

        return BridgeAdapter(model)
    if "HookedTransformer" in classes:
        from anchorlens.models.hooked import HookedAdapter

        return HookedAdapter(model)
    raise ModelError(
        f"The model must be a hub name, a folder, a HookedTransformer or a TransformerBridge, not a "
        f"{type(model).__name__}. For a transformers model, pass its name or the folder it was saved to. "
        "For a peft model, pass the folder that its save_pretrained wrote."
    )


def choose_device(device: str | torch.device | None, device_map: Any = None) -> torch.device:
    if isinstance(device_map, dict) and {str(place) for place in device_map.values()} <= {"cpu", "disk"}:
        return torch.device("cpu")
    if _is_one_device(device_map):
        device = device_map
    takes_any_gpu = device_map is None and str(device) in ("None", "cuda") and torch.cuda.is_available()
    if takes_any_gpu and world_size() > 1:
        # Each rank takes its own, unless the script has chosen one with set_device.
        return torch.device("cuda", torch.cuda.current_device() or local_rank() % torch.cuda.device_count())
    if device is None:
        # Not MPS, on which TransformerLens warns of silently wrong results.
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise AnchorlensError(
            f"The device {str(device)!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None


def choose_dtype(options: ModelOptions, device: torch.device, config: Any) -> torch.dtype:
    if options.dtype is not None:
        name = str(options.dtype).removeprefix("torch.")
        check_choice("dtype", name, DTYPES)
        return DTYPES[name]
    if method_of(config) == "bitsandbytes" and config.dtype in DTYPES.values():
        return config.dtype
    if device.type != "cuda":
        return torch.float32
    if options.device_map is None and count_parameters(config, options) <= _MOST_IN_FLOAT32:
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
