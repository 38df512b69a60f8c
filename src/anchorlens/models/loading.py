"""From a hub name, a folder or the user's own model to an adapter."""

import os
from typing import Any

import torch

from anchorlens.core.errors import AnchorlensError, ModelError, check_choice
from anchorlens.core.model_options import DEFAULT_OPTIONS, ModelOptions
from anchorlens.core.settings import DEFAULT_MODEL
from anchorlens.models.adapter import Adapter
from anchorlens.models.config import count_parameters, load_config
from anchorlens.models.failures import explaining
from anchorlens.models.isolation import no_side_effects

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# In parameters. The card's size plays no part, so that a model gets one default everywhere.
_MOST_IN_FLOAT32 = 2e9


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
        name: A name on the Hugging Face hub, or a local folder.
        device: By default CUDA if there is one, and otherwise the CPU. "mps" is used only if you ask for it.
        dtype: "float32", "bfloat16" or "float16". By default float32, except that on CUDA a model of over 2 billion
            parameters, or with a `device_map`, gets bfloat16. On a card that lacks bfloat16 it gets float16.
        device_map: Splits the model over GPUs, or over the CPU and disk, as in transformers: "auto", or a dict of
            module to device.
        offload_folder: Where a `device_map` that names "disk" may write. Needs TransformerLens 4.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow the model's repository to run its own Python code.
    """
    name = expand(name)
    if device is not None and device_map is not None:
        raise AnchorlensError("Set device or device_map, not both.")
    place = choose_device(device, device_map)
    placement: dict[str, Any] = {"device": place} if device_map is None else {"device_map": device_map}
    if offload_folder is not None:
        placement["offload_folder"] = expand(offload_folder)
    options = ModelOptions(
        dtype=dtype, device_map=device_map, revision=revision, trust_remote_code=trust_remote_code
    )
    with no_side_effects(), explaining(name):
        config = load_config(name, options)
        chosen = choose_dtype(options, place, config)
        commit = getattr(config, "_commit_hash", None)

        from transformer_lens.model_bridge import TransformerBridge

        model: Any = TransformerBridge.boot_transformers(
            name, dtype=chosen, revision=commit or revision, trust_remote_code=trust_remote_code, **placement
        )
    model.original_model.config._commit_hash = commit  # where transformers itself kept it before 5.23
    return model


def expand(name: str | os.PathLike[str]) -> str:
    return os.path.expanduser(name)  # noqa: PTH111 - a Path would rewrite a hub name, or raise for an unknown user


def adapt(model: Any = None, options: ModelOptions = DEFAULT_OPTIONS) -> Adapter:
    """An adapter for a model object, or for a name that is loaded with `options`."""
    given = options.loading_keywords()
    if model is None or isinstance(model, str | os.PathLike):
        model = load_model(DEFAULT_MODEL if model is None else model, **given)
    elif given:
        raise AnchorlensError(
            f"{', '.join(given)} can be set only for a model given by name: your own model is left as it is."
        )
    classes = {base.__name__ for base in type(model).__mro__}
    if "TransformerBridge" in classes:
        from anchorlens.models.bridge import BridgeAdapter

        return BridgeAdapter(model)
    if "HookedTransformer" in classes:
        from anchorlens.models.hooked import HookedAdapter

        return HookedAdapter(model)
    raise ModelError(
        f"The model must be a hub name, a folder, a HookedTransformer or a TransformerBridge, not a "
        f"{type(model).__name__}. For a transformers model, pass its name or the folder it was saved to."
    )


def choose_device(device: str | torch.device | None, device_map: Any = None) -> torch.device:
    if isinstance(device_map, dict) and {str(place) for place in device_map.values()} <= {"cpu", "disk"}:
        return torch.device("cpu")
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
    if device.type != "cuda":
        return torch.float32
    if options.device_map is None and count_parameters(config, options) <= _MOST_IN_FLOAT32:
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
