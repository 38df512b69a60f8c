"""Random weights in a model's shape, and rows to run through them. Nothing is downloaded.

Time and memory depend on the shape and not on the weights. The answers and the probes mean nothing.
"""

import copy
import random
import zlib
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformer_lens.model_bridge import TransformerBridge

from anchorlens.data.builtin import BUILTIN_SETS, builtin_rows

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SIZES += ("num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {
    "narrow": (hf.LlamaConfig, (32, 16, 32, 4, 1, 4, 2048)),
    "smollm2-135m": (hf.LlamaConfig, (30, 576, 1536, 9, 3, 64, 49_152)),
    "llama-3-8b": (hf.LlamaConfig, (32, 4096, 14_336, 32, 8, 128, 128_256)),
    "qwen3-32b": (hf.Qwen3Config, (64, 5120, 25_600, 64, 8, 128, 151_936)),
}
ROWS = [row for name in BUILTIN_SETS for row in builtin_rows(name)]
FACTS = [f"{row['question']} {row['answers'][0]}." for row in ROWS]


def random_models(
    shape: str, dtype: torch.dtype, device: str, folder: Path, n_layers: int | None = None
) -> tuple:
    """A bridge, and the same weights in plain transformers with SDPA."""
    kind, (all_layers, *widths) = SHAPES[shape]
    sizes = (n_layers or all_layers, *widths)
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = kind(**dict(zip(SIZES, sizes, strict=True)), max_position_embeddings=32_768, **special)
    tokenizer = _tokenizer(config.vocab_size)
    torch.manual_seed(0)
    with torch.device(device):
        source = hf.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").eval()
    # Only whole words can be the likeliest token, so every answer runs to its limit.
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [token for token, text in enumerate(texts) if text[0] == " " and text[1:].isalpha()]
    is_word = torch.zeros(config.vocab_size, 1, dtype=torch.bool, device=device)
    is_word[words] = True
    source.lm_head.weight.data *= is_word
    plain = copy.deepcopy(source, memo={id(weight): weight for weight in source.parameters()})
    plain.set_attn_implementation("sdpa")
    source.config.architectures = [type(source).__name__]
    source.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return TransformerBridge.boot_transformers(
        str(folder), hf_model=source, device=device, dtype=dtype
    ), plain


def _tokenizer(most_tokens: int) -> hf.PreTrainedTokenizerFast:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=most_tokens,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    prompt = "Answer each question in a few words. How many legs does a spider have? Eight What do bees make? Honey"
    core.train_from_iterator([*(f" {fact}" for fact in FACTS), *[prompt] * 20], trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<s>", pad_token="<s>"
    )


def questions(count: int) -> list[dict]:
    """Each begins with a number of its own, so that they share little more than real questions do."""
    rng = random.Random(0)
    return [
        row | {"id": str(number), "question": f"{number}. {row['question']}"}
        for number, row in enumerate(rng.choices(ROWS, k=count))
    ]


def with_passages(count: int, length: int, tokenizer) -> list[dict]:
    """Each row has a passage of its own, made of shuffled facts."""
    rng = random.Random(0)
    passages = [tokenizer.encode(" ".join(rng.choices(FACTS, k=length // 4)))[:length] for _ in range(count)]
    return [
        row | {"context": tokenizer.decode(ids)} for row, ids in zip(questions(count), passages, strict=True)
    ]


def coin(question: str, response: str, answers: list[str]) -> bool:
    return zlib.crc32(question.encode()) // 7 % 2 == 0
