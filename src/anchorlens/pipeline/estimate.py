"""What a run will need, from the model's configuration alone."""

from typing import Any

from anchorlens.core.model_options import ModelOptions
from anchorlens.core.settings import Settings
from anchorlens.data import QuestionSet
from anchorlens.engine.memory import capacity, most_rows
from anchorlens.models.config import count_parameters, load_config
from anchorlens.models.loading import choose_device, choose_dtype, find_model
from anchorlens.models.tensor_parallel import check_splits
from anchorlens.pipeline.conditions import OWN_CONDITIONS
from anchorlens.pipeline.shards import SHARD_SIZE, guess_tokens


def estimate(
    model: str, sets: dict[str, QuestionSet], settings: Settings, *, sources: bool = True, **keywords: Any
) -> dict[str, int]:
    """Bytes for each large item. The `keywords` are the model's options."""
    options = ModelOptions.pop_from(keywords)
    base, adapter = find_model(model, options)
    config = load_config(base, options)
    n_parts = options.tensor_parallel or 1  # a rank holds one part of the weights, and of the keys and values
    if n_parts > 1:
        check_splits(base.name, config, n_parts, has_adapter=adapter is not None)
    device = choose_device(options.device, options.device_map)
    itemsize = choose_dtype(options, device, config).itemsize

    text_config = config.get_text_config()
    n_layers = text_config.num_hidden_layers
    d_model = text_config.hidden_size
    n_heads = text_config.num_attention_heads
    n_kv_heads = getattr(text_config, "num_key_value_heads", None) or n_heads
    d_head = getattr(text_config, "head_dim", None) or d_model // n_heads

    set_sizes = [len(question_set.questions) for question_set in sets.values()]
    n_examples = sum(set_sizes)
    shard_size = min(max(set_sizes), SHARD_SIZE)
    token_bytes = n_layers * 2 * n_kv_heads * d_head * itemsize
    # The knockouts double a question and its response, and a tree keeps some room to grow.
    longest = max(2 * sum(guess_tokens(question_set.questions, settings)) for question_set in sets.values())
    cached_tokens = int(1.5 * min(shard_size * longest, capacity(token_bytes, device)))

    pass_bytes = n_layers * d_model * itemsize
    # On a GPU, shards grow with the free memory. The keys and values above are what a run can do with.
    largest_shard = min(max(set_sizes), most_rows(pass_bytes)) if device.type == "cuda" else shard_size
    passes_in_memory = 6 if sources else 3
    passes_on_disk = len(OWN_CONDITIONS) + (2 if sources else 0)
    table_bytes = n_layers * (112 if sources else 80)  # for each example
    probe_bytes = settings.folds * n_layers * d_model * 4  # for each set
    return {
        "Device memory: weights": count_parameters(config, options) * itemsize // n_parts,
        "Device memory: keys and values": cached_tokens * token_bytes // n_parts,
        "Device memory: one layer's probes": max(set_sizes) * d_model * 4 * 5,
        "Main memory: one shard": passes_in_memory * largest_shard * pass_bytes,
        "Disk: cached activations": passes_on_disk * n_examples * pass_bytes,
        "Disk: results": len(sets) * probe_bytes + n_examples * table_bytes,
    }
