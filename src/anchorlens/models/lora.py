"""LoRA and peft's other adapters: found beside a model, checked, and merged into it."""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from anchorlens.core.errors import ModelError
from anchorlens.models.checkpoint import list_faults
from anchorlens.models.failures import is_out_of_memory
from anchorlens.models.location import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    Location,
    has_any,
    has_weights,
    locate,
)
from anchorlens.models.rounding import are_close

_TRIAL_TOKENS = [[5, 17, 11, 23]]
# These starts of training change the base's weights, through random numbers or data that the adapter does not keep.
_UNREPEATABLE_STARTS = ("pissa_niter", "corda", "astra", "lora_ga")


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter whose files are in `folder`, and the model that it belongs on."""

    location: Location
    folder: Path
    settings: dict[str, Any]
    base: Location
    stays_apart: bool = False

    @property
    def has_tokenizer(self) -> bool:
        return has_any(self.folder, VOCABULARIES)

    @property
    def lone_chat_template(self) -> str | None:
        """One that was saved with no vocabulary, and so belongs on the base model's tokenizer."""
        template = self.folder / "chat_template.jinja"
        tokenizer_settings = self.folder / "tokenizer_config.json"
        if self.has_tokenizer:
            return None
        if template.is_file():
            return template.read_text(encoding="utf-8")
        if tokenizer_settings.is_file():
            return json.loads(tokenizer_settings.read_bytes()).get("chat_template")
        return None


def find_adapter(location: Location, recorded: dict[str, Any] | None = None) -> SavedAdapter | None:
    """The adapter at this location, if there is one. A `recorded` one goes on the base that it had then.

    `recorded` is empty for a run that names no adapter. Older runs name none, though transformers had put the one
    beside their weights on them, unmerged. Only in that form does the model have the hash that they hold.
    """
    name = location.name
    file = location.file(ADAPTER_CONFIG)
    if file is None:
        if location.is_folder and has_any(Path(name), ADAPTER_WEIGHTS):
            raise ModelError(
                f"{name} has an adapter's weights but no {ADAPTER_CONFIG}. Restore it, or remove them."
            )
        return None
    with location.reading():
        settings = json.loads(file.read_bytes())
    base_name = settings.get("base_model_name_or_path")
    is_beside_base = location.is_folder and (file.parent / CONFIG).is_file() and has_weights(file.parent)
    if is_beside_base:
        base_name = name
    _check_usable(name, settings, base_name)

    if not any(location.file(weights) for weights in ADAPTER_WEIGHTS):
        raise ModelError(
            f"Cannot load the adapter {name}: {location.outage or f'it has no {ADAPTER_WEIGHTS[0]}.'}"
        )
    if location.file("tokenizer_config.json") or location.file("chat_template.jinja"):
        for tokenizer_file in (*VOCABULARIES, *TOKENIZER_SETTINGS, "merges.txt"):
            location.file(tokenizer_file)

    if is_beside_base:
        stays_apart = recorded is not None and not recorded.get("merged")
        return SavedAdapter(location, file.parent, settings, location, stays_apart)
    source = base_name
    revision = None if Path(base_name).is_dir() else settings.get("revision")
    if recorded and recorded.get("base") == base_name:  # a branch may have moved, or the working directory
        source = recorded["base_source"]
        revision = recorded["base_revision"]
    try:
        base = locate(source, revision)
        if not base.file(CONFIG) and not base.file(ADAPTER_CONFIG):
            raise ModelError(f"{source} is no model folder, and {base.outage or 'the hub does not give it.'}")
    except ModelError as error:
        raise ModelError(
            f"{name} is an adapter, whose base model was not found. {error} "
            f"The base is named by base_model_name_or_path in {ADAPTER_CONFIG}."
        ) from error
    if base.file(ADAPTER_CONFIG):
        raise ModelError(
            f"{name} is an adapter on {base_name}, which holds an adapter too. Merge that one first."
        )
    return SavedAdapter(location, file.parent, settings, base)


def _check_usable(name: str, settings: dict[str, Any], base_name: str | None) -> None:
    if not base_name:
        raise ModelError(
            f"{name} is an adapter with no base model. Set base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    if "num_virtual_tokens" in settings or settings.get("peft_type") == "ADAPTION_PROMPT":
        raise ModelError(
            f"{name} is an adapter for {settings.get('peft_type')}. It adds tokens and cannot be merged into the "
            "weights, so TransformerLens cannot run it."
        )
    _check_not_activated(name, settings)
    start = str(settings.get("init_lora_weights"))
    if start.startswith(_UNREPEATABLE_STARTS):
        raise ModelError(
            f"{name} is an adapter with init_lora_weights={start!r}. That changed its base's weights in a way that "
            "cannot be repeated. Save the trained model's merge_and_unload(), or save the adapter as a plain LoRA "
            "with peft's path_initial_model_for_weight_conversion."
        )
    if settings.get("layer_replication"):
        raise ModelError(
            f"{name} is an adapter that repeats its base model's layers, so it cannot be merged."
        )
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise ModelError(
            f"{name} is an adapter for {settings['task_type']}, not for predicting the next token."
        )
    if find_spec("peft") is None:
        raise ModelError(
            f"{name} holds a {_kind(settings)} adapter, which needs peft: pip install peft. "
            f"Or merge it where peft is installed, and pass the new folder: {_how_to_merge(name)}"
        )


def _check_not_activated(name: str, settings: dict[str, Any]) -> None:
    if settings.get("alora_invocation_tokens"):
        raise ModelError(
            f"{name} has an activated LoRA (aLoRA), which acts only after certain tokens. Only peft's own model "
            "looks for those, so under TransformerLens the adapter would do nothing."
        )


def apply_adapter(adapter: SavedAdapter, network: Any) -> Any:
    """The network with the adapter merged in. On a quantised one it stays apart, since merging would round it away."""
    name = adapter.location.name
    if any(weight.is_meta for weight in network.parameters()):
        raise ModelError(
            f"An adapter cannot be merged into offloaded weights. Merge it first: {_how_to_merge(name)}"
        )
    trainable = [weight for weight in network.parameters() if weight.requires_grad]
    wrapped = _wrap(adapter, network)
    tokens = torch.tensor(_TRIAL_TOKENS, device=network.device)
    with torch.no_grad():
        expected = wrapped(tokens).logits
        if adapter.stays_apart or getattr(network, "is_quantized", False):
            adapted = wrapped.get_base_model()
        else:
            adapted = _merge(name, wrapped)
        if not are_close(adapted(tokens).logits, expected, adapted.dtype):
            raise ModelError(f"The adapter {name} gives other logits outside peft, so it cannot be studied.")
    for weight in trainable:  # peft freezes them
        weight.requires_grad_()
    return adapted


def _wrap(adapter: SavedAdapter, network: Any) -> Any:
    """peft's model, with every one of the adapter's weights in its place."""
    import peft

    name = adapter.location.name
    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = True
    try:
        wrapped = peft.PeftModel(network, config)
        report = wrapped.load_adapter(str(adapter.folder), "default", torch_device="cpu")
    except (RuntimeError, ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        if isinstance(error, KeyError):
            cause = f"it lacks {cause}."
        elif re.search("mismatch for .*(embed|wte|lm_head)", cause):
            cause = f"its vocabulary has another size. If tokens were added, merge it first: {_how_to_merge(name)}"
        raise ModelError(
            f"The adapter {name} does not fit its base model {adapter.base.name}: {cause}"
        ) from error
    if faults := list_faults(report.missing_keys, report.unexpected_keys):
        raise ModelError(f"The adapter {name} does not fit its base model {adapter.base.name}. {faults}")
    return wrapped.eval()


def _merge(name: str, wrapped: Any) -> Any:
    _untie_head(wrapped.get_base_model())
    try:
        return wrapped.merge_and_unload()
    except (RuntimeError, ValueError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(f"The adapter {name} cannot be merged into its base model: {error}") from error


def _untie_head(network: Any) -> None:
    """An adapter on the embedding or on the head must not be merged into a matrix that both use."""
    embedding = network.get_input_embeddings()
    head = network.get_output_embeddings()
    if hasattr(embedding, "base_layer") or hasattr(head, "base_layer"):
        inner = getattr(head, "base_layer", head)
        if inner.weight is embedding.weight:
            inner.weight = torch.nn.Parameter(inner.weight.clone(), requires_grad=False)
            network.config.tie_word_embeddings = False


def record_of(adapter: SavedAdapter, base_commit: str | None) -> dict[str, Any]:
    """What only the loader knows. `base` is as the adapter names it, and `base_source` is where it was found."""
    is_beside_base = adapter.base == adapter.location
    return {
        "kind": _kind(adapter.settings),
        "rank": adapter.settings.get("r"),
        "base": None if is_beside_base else adapter.settings["base_model_name_or_path"],
        "base_source": adapter.base.name,
        "base_revision": base_commit,
        "merged": True,
    }


def adapter_layers(network: torch.nn.Module) -> dict[str, Any]:
    """The layers that peft has added to a network, by name. peft need not be installed."""
    return {
        name.replace("._original_component", ""): module
        for name, module in network.named_modules()
        if any(kind.__name__ == "BaseTunerLayer" for kind in type(module).__mro__)
    }


def describe_layers(network: torch.nn.Module) -> dict[str, Any]:
    """Empty if peft has added no layer. `scaling` holds what decides their effect and is no weight."""
    layers = adapter_layers(network).values()
    if not layers:
        return {}
    scalings = set()
    ranks = set()
    for layer in layers:
        for name in acting_adapters(layer):
            scalings.add(f"{name}: {getattr(layer, 'scaling', {}).get(name, 1):g}")
            ranks.add(getattr(layer, "r", {}).get(name, 0))
    return {
        "kind": " and ".join(sorted({_kind(settings) for settings in _settings_in(network)})) or "peft",
        "rank": max(ranks, default=0) or None,
        "merged": False,
        "scaling": sorted(scalings),
    }


def check_layers(network: torch.nn.Module) -> None:
    """For a network that holds peft's layers."""
    for settings in _settings_in(network):
        _check_not_activated("This model", settings)


def _settings_in(network: torch.nn.Module) -> list[dict[str, Any]]:
    """Those of the adapters that act, or of all if none does. peft leaves them on the network."""
    configs = getattr(network, "peft_config", {})
    acting = {name for layer in adapter_layers(network).values() for name in acting_adapters(layer)}
    return [config.to_dict() for name, config in configs.items() if name in acting or not acting]


def acting_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters:
        return []
    return list(layer.merged_adapters or layer.active_adapters)


def _kind(settings: dict[str, Any]) -> str:
    if settings.get("use_dora"):
        return "DoRA"
    kind = settings.get("peft_type", "LORA")
    kind = getattr(kind, "value", kind)  # in peft's own objects it is an enum
    return "LoRA" if kind == "LORA" else kind


def _how_to_merge(name: str) -> str:
    return (
        f'peft.AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload().save_pretrained("merged"), '
        "and save the tokenizer there too."
    )
