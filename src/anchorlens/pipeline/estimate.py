"""What a run will need, from the model's configuration alone."""

from typing import Any

from anchorlens.core.settings import Settings
from anchorlens.data import QuestionSet
from anchorlens.engine.tree import capacity
from anchorlens.models.config import count_parameters, load_config
from anchorlens.models.loading import choose_device, choose_dtype, expand
from anchorlens.pipeline.interventions import OWN_CONDITIONS
from anchorlens.pipeline.shards import SHARD_SIZE, guess_tokens


def estimate(
    model: str, sets: dict[str, QuestionSet], settings: Settings, *, sources: bool = True, **loading: Any
) -> dict[str, int]:
    """Bytes for each large item."""
    trusted = bool(loading.get("trust_remote_code"))
    config = load_config(expand(model), revision=loading.get("revision"), trust_remote_code=trusted)
    device = choose_device(loading.get("device"), loading.get("device_map"))
    split = loading.get("device_map") is not None
    width = choose_dtype(
        loading.get("dtype"), device, config, split=split, trust_remote_code=trusted
    ).itemsize
    text = config.get_text_config()
    layers, d_model, heads = text.num_hidden_layers, text.hidden_size, text.num_attention_heads
    d_keys = (getattr(text, "num_key_value_heads", None) or heads) * (
        getattr(text, "head_dim", None) or d_model // heads
    )
    sizes = [len(questions.questions) for questions in sets.values()]
    shard = min(max(sizes), SHARD_SIZE)
    token_bytes = layers * 2 * d_keys * width
    # The knockouts double a question and its response, and a tree keeps some room to grow.
    longest = max(2 * sum(guess_tokens(own.questions, settings)) for own in sets.values())
    held = int(1.5 * min(shard * longest, capacity(token_bytes, device)))
    one_pass, table_bytes = layers * d_model * width, layers * (80 + 32 * sources)
    return {
        "Device memory: weights": count_parameters(config, trust_remote_code=trusted) * width,
        "Device memory: keys and values": held * token_bytes,
        "Device memory: one layer's probes": max(sizes) * d_model * 4 * 5,
        "Main memory: one shard": (3 + 3 * sources) * shard * one_pass,
        "Disk: cached activations": (len(OWN_CONDITIONS) + 2 * sources) * sum(sizes) * one_pass,
        "Disk: results": len(sizes) * settings.folds * layers * d_model * 4 + sum(sizes) * table_bytes,
    }
