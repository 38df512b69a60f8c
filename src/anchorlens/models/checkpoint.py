"""A network that is wholly its checkpoint. transformers would fill in what is missing at random, and drop the rest."""

import re
import warnings
from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

import torch

from anchorlens.core.errors import ModelError
from anchorlens.core.model_options import DEFAULT_OPTIONS
from anchorlens.models.config import read_config
from anchorlens.models.isolation import no_side_effects
from anchorlens.models.location import ADAPTER_CONFIG, Location, locate

# Constants that older versions of transformers saved with the weights, and that a model now computes.
_OLD_BUFFER = re.compile(
    r"((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq|(cos|sin)_cached|position_ids|_extra_state)$"
)
_ADAPTER_WEIGHT = re.compile(
    r"lora_(A|B|embedding|magnitude)|\.base_layer\.|modules_to_save|ia3_l|prompt_encoder"
)
_OTHER_TASKS_HEAD = re.compile(r"(score|classifier|qa_outputs)\.")
# Parts that text does not pass through: those of a multimodal model, and those that only training uses.
_OTHER_MODALITY = re.compile(r"(model\.)?\w*(vision|visual|audio|multi_modal_projector)\w*\.")
_SIDE_PART = re.compile(r"pooler|projector|mtp")
_MOST_NAMED = 3


def load_whole(auto_class: Any, name: str, task: str, **options: Any) -> Any:
    """As `from_pretrained`, but never with an adapter. `task` completes "it was not trained to"."""
    # Where peft is installed, transformers would add an adapter that lies in the folder, and report only on that.
    with (
        patch("transformers.models.auto.auto_factory.is_peft_available", lambda: False),
        patch("transformers.integrations.peft.is_peft_available", lambda: False),
    ):
        network, report = auto_class.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    missing = {key for key in report["missing_keys"] if not _OTHER_MODALITY.match(key)}
    extra = _without_buffers(report["unexpected_keys"], network)
    # Where weights are missing, any extra ones may be those, under other names.
    unused = extra if missing else [key for key in extra if _matters(key, network)]
    misshapen = [
        f"{key} is {list(saved)}, not {list(wanted)}" for key, saved, wanted in report["mismatched_keys"]
    ]
    if faults := list_faults(missing, unused, misshapen):
        advice = _advice(network, task, missing, unused)
        raise ModelError(f"The weights in {name} do not fit a {type(network).__name__}. {faults} {advice}")
    for key, weight in network.named_parameters():
        if key in report["missing_keys"]:
            weight.data.zero_()  # no text reaches it, but at random it would give each load another identity
    other_head = [key for key in extra if _OTHER_TASKS_HEAD.match(key)]
    if other_head and _has_tied_head(network):
        warnings.warn(
            f"{name} has a head for another task ({min(other_head)}), which is left out. The next token is read "
            "through the embeddings, which that task's training may have spoiled.",
            stacklevel=2,
        )
    return network


def load_on_cpu(
    auto_class: Any, name: str, revision: str | None, *, task: str
) -> tuple[Any, Any, str, str | None]:
    """A helper model in float32 and its tokenizer, then the name and the commit by which to find them again."""
    from transformers import AutoTokenizer

    location = locate(name, revision)
    with no_side_effects(), location.reading(), torch.device("cpu"):
        if location.file(ADAPTER_CONFIG):
            raise ModelError(
                f"{name} holds an adapter. Merge it into its base model with peft, and pass that."
            )
        commit = read_config(location, DEFAULT_OPTIONS)._commit_hash or revision
        options = {"revision": commit, "trust_remote_code": False}
        network = load_whole(auto_class, location.name, task, dtype=torch.float32, **options)
        tokenizer = AutoTokenizer.from_pretrained(location.name, **options)
    check_tokenizer(location, tokenizer)
    return network, tokenizer, location.name, commit


def check_tokenizer(location: Location, tokenizer: Any) -> None:
    """Where it finds no vocabulary, transformers makes a tokenizer that knows only its special tokens."""
    if tokenizer is None or len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1:
        return
    if location.outage:
        raise ModelError(f"Cannot load the tokenizer of {location.name}: {location.outage}")
    raise ModelError(
        f"{location.name} has no tokenizer. Save the model's there, with tokenizer.save_pretrained."
    )


def list_faults(missing: Iterable[str], unused: Iterable[str], misshapen: Iterable[str] = ()) -> str:
    kinds = {"Missing": missing, "Of another shape": misshapen, "With no place in the model": unused}
    sentences = []
    for kind, given in kinds.items():
        names = sorted(given)
        if names:
            rest = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            sentences.append(f"{kind}: {', '.join(names[:_MOST_NAMED])}{rest}.")
    return " ".join(sentences)


def _without_buffers(keys: Iterable[str], network: Any) -> list[str]:
    """A buffer that the model computes for itself may have been saved too, with or without the base's prefix."""
    buffers = {name for part in (network, network.base_model) for name, _ in part.named_buffers()}
    return [key for key in keys if key not in buffers and not _OLD_BUFFER.search(key)]


def _has_tied_head(network: Any) -> bool:
    """Then a classifier's checkpoint lacks no weight of the language model."""
    head = network.get_output_embeddings()
    return head is not None and head.weight is network.get_input_embeddings().weight


def _matters(key: str, network: Any) -> bool:
    """Whether a weight that was not loaded would have acted on the text. A value head, for one, would not."""
    if _ADAPTER_WEIGHT.search(key):
        return True
    if _OTHER_TASKS_HEAD.match(key) or _OTHER_MODALITY.match(key):
        return False
    # A checkpoint's names may lack the prefix of the base model.
    first, _, rest = key.removeprefix(f"{network.base_model_prefix}.").partition(".")
    for part in (network, network.base_model):
        if isinstance(getattr(part, first, None), torch.nn.Module):
            return True
    if _SIDE_PART.search(first):
        return False
    return key.startswith(f"{network.base_model_prefix}.") or rest in network.state_dict()


def _advice(network: Any, task: str, missing: set[str], unused: list[str]) -> str:
    if any(map(_ADAPTER_WEIGHT.search, unused)):
        return "It was saved with an unmerged adapter. Save peft's merge_and_unload() of it, or the adapter alone."
    if missing and (renamed := [key for key in unused if key.endswith(f".{max(missing)}")]):
        prefix = min(renamed).removesuffix(f".{max(missing)}")
        return (
            f"Its names start with {prefix!r}, as a compiled or wrapped model's do. "
            f"Save the model inside the wrapper: model.{prefix}.save_pretrained(...)."
        )
    lacks_only_head = missing and not any(key.startswith(f"{network.base_model_prefix}.") for key in missing)
    if lacks_only_head or any(map(_OTHER_TASKS_HEAD.match, unused)):
        return f"So it was not trained to {task}, or was saved without that head."
    if missing:
        return "The missing ones would be random. Download or save the checkpoint again, with its own config.json."
    return "Its config.json may be another model's. Restore the one that was saved with these weights."
