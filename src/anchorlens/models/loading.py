"""From a hub name, a folder or the user's own model to an adapter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from anchorlens.errors import AnchorlensError, ModelError, check_choice
from anchorlens.models.adapter import Adapter
from anchorlens.settings import DEFAULT_MODEL

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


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
        device: By default CUDA, then MPS, then the CPU.
        dtype: "float32", "bfloat16" or "float16". By default float32, except that on CUDA a model whose float32
            weights would fill over half of the GPU, or that has a `device_map`, gets bfloat16.
        device_map: Splits the model over GPUs, or over the CPU and disk, as in transformers: "auto", or a dict of
            module to device.
        offload_folder: Where a `device_map` that names "disk" may write. Needs TransformerLens 4.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow the model's repository to run its own Python code.
    """
    name = os.fspath(name)
    if device is not None and device_map is not None:
        raise AnchorlensError("Set device or device_map, not both.")
    place = choose_device(device, device_map)
    config = load_config(name, revision=revision, trust_remote_code=trust_remote_code)
    chosen = choose_dtype(
        dtype, place, config, split=device_map is not None, trust_remote_code=trust_remote_code
    )
    placement: dict[str, Any] = {"device": place} if device_map is None else {"device_map": device_map}
    if offload_folder is not None:
        placement["offload_folder"] = offload_folder

    from transformer_lens.model_bridge import TransformerBridge

    with _explaining(name), _quietly():
        model = TransformerBridge.boot_transformers(
            name, dtype=chosen, revision=revision, trust_remote_code=trust_remote_code, **placement
        )
    return model


def adapt(model: Any = None, **options: Any) -> Adapter:
    """An adapter for a model object, or for a name that is loaded with `options`."""
    given = {name: value for name, value in options.items() if value not in (None, False)}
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


def load_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoConfig

    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ModelError(f"There is no model folder {name}.")
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise ModelError(f"{name} is no model folder: it has no config.json.")
    with _explaining(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    if config.is_encoder_decoder:
        raise ModelError(f"{name} is an encoder-decoder model. Only decoder-only language models work.")
    return config


def count_parameters(config: Any, *, trust_remote_code: bool = False) -> int:
    from transformers import AutoModelForCausalLM

    with _explaining(config.name_or_path), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code).num_parameters()


def choose_device(device: str | torch.device | None, device_map: Any = None) -> torch.device:
    if isinstance(device_map, dict) and {str(place) for place in device_map.values()} <= {"cpu", "disk"}:
        return torch.device("cpu")
    if device is None:
        return torch.device(
            "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        )
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise AnchorlensError(
            f"The device {str(device)!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None


def choose_dtype(
    dtype: str | torch.dtype | None,
    device: torch.device,
    config: Any,
    *,
    split: bool,
    trust_remote_code: bool,
) -> torch.dtype:
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        check_choice("dtype", name, DTYPES)
        return DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    size = 4 * count_parameters(config, trust_remote_code=trust_remote_code)
    if not split and size < torch.cuda.get_device_properties(device).total_memory / 2:
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Turn the many ways in which loading fails into one message."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f'{name} does not fit on the device. Try dtype="bfloat16" or device_map="auto".'
        ) from error
    except Exception as error:
        text = str(error).strip()
        if "gated repo" in text:
            reason = (
                f"it is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
            )
        elif "trust_remote_code" in text:
            reason = "it needs to run code from its repository. Read that code, then set trust_remote_code."
        elif "not a valid model identifier" in text:
            reason = (
                "it is no local folder, and the hub has no such model. If it is private, run `hf auth login`."
            )
        elif "mixes CPU/disk offload" in text:
            reason = (
                "TransformerLens cannot split a model between a GPU and the CPU or disk. "
                'Use more GPUs or dtype="bfloat16", or keep all of it off the GPU.'
            )
        elif "couldn't connect" in text:
            reason = "it is no local folder or cached model, and the hub cannot be reached or refuses it."
        else:
            reason = text.splitlines()[0][:300] if text else type(error).__name__
        raise ModelError(f"Cannot load the model {name}: {reason}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' bar for reading weights, which would cut into ours. Downloads still show theirs."""
    from transformers.utils import logging

    shown = logging._tqdm_active
    logging._tqdm_active = False
    try:
        yield
    finally:
        logging._tqdm_active = shown
