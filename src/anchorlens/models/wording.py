"""A recorded model in words."""

from pathlib import PurePath
from typing import Any


def model_details(model: dict[str, Any]) -> str:
    """What a paper should say after the model's name: "30 layers, float32, revision 0123456789"."""
    details = [f"{model['n_layers']} layers", model["dtype"]]
    if model.get("revision"):
        details.append(f"revision {model['revision'][:10]}")
    if "quantisation" in model:
        details.append(quantisation_in_words(model["quantisation"]))
    if "adapter" in model:
        details.append(adapter_in_words(model["adapter"]))
    return ", ".join(details)


def quantisation_in_words(quantisation: dict[str, Any]) -> str:
    text = "quantised"
    if quantisation["bits"]:
        text += f" to {quantisation['bits']} bits"
    if "type" in quantisation:
        text += f" as {quantisation['type']}"
    text += f" with {quantisation['method']}"
    if "compute_dtype" in quantisation:
        text += f" and multiplied in {quantisation['compute_dtype']}"
    if quantisation.get("unpacked"):
        text += " and unpacked for the run"
    return text


def adapter_in_words(adapter: dict[str, Any]) -> str:
    text = f"with a {adapter['kind']} adapter"
    if adapter.get("scaling") == []:
        return f"{text} that was switched off"
    if adapter["rank"]:
        text += f" of rank {adapter['rank']}"
    base = "its base model"
    if adapter.get("base"):
        source = PurePath(adapter["base_source"])
        base = source.name if source.is_absolute() else adapter["base"]
    if adapter.get("base_revision"):
        base += f" at revision {adapter['base_revision'][:10]}"
    return f"{text} {'merged into' if adapter['merged'] else 'on'} {base}"
