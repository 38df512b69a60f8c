"""Time a whole run on a GPU, with random weights in the shape of a large model.

    python benchmarks/large_models.py llama-3-8b [--dtype bfloat16] [--tokenizer NAME]

Time and memory depend on the shape and not on the weights, so none are downloaded. The results mean nothing.
The vocabulary is the tokenizer's, labels are coin flips, and answers are cut at four tokens, as a random model
never stops.
"""

import argparse
import tempfile
import time
import zlib
from pathlib import Path

import torch
import transformers as hf
from transformer_lens.model_bridge import TransformerBridge

import anchorlens as al
from anchorlens.core.settings import DEFAULT_MODEL
from anchorlens.data import load_sets
from anchorlens.data.builtin import BUILTIN_SETS, builtin_rows
from anchorlens.pipeline.estimate import estimate

SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "smollm2-135m": (hf.LlamaConfig, (30, 576, 1536, 9, 3), 64),
    "llama-3-8b": (hf.LlamaConfig, (32, 4096, 14336, 32, 8), 128),
    "qwen3-32b": (hf.Qwen3Config, (64, 5120, 25600, 64, 8), 128),
}


def random_model(shape: str, tokenizer_name: str, dtype: torch.dtype, folder: Path) -> TransformerBridge:
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_name)
    kind, sizes, head_dim = SHAPES[shape]
    config = kind(**dict(zip(SIZES, sizes, strict=True)), head_dim=head_dim, vocab_size=len(tokenizer))
    torch.manual_seed(0)
    with torch.device("cuda"):
        source = hf.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").eval()
    source.config.architectures = [type(source).__name__]
    source.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return TransformerBridge.boot_transformers(str(folder), hf_model=source, device="cuda", dtype=dtype)


def coin(question: str, response: str, answers: list[str]) -> bool:
    return zlib.crc32(question.encode()) // 7 % 2 == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    options = parser.parse_args()
    rows = [row for name in BUILTIN_SETS for row in builtin_rows(name)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        run = al.run  # imported before the clock starts
        model = random_model(options.shape, options.tokenizer, getattr(torch, options.dtype), folder)
        start = time.perf_counter()
        study = run(
            model,
            rows,
            grader=coin,
            max_new_tokens=4,
            sources=False,
            out=Path(scratch) / "run",
            progress=False,
        )
        seconds = time.perf_counter() - start
        sizes = estimate(str(folder), load_sets(rows), study.settings, sources=False, dtype=options.dtype)
    expected = sum(size for item, size in sizes.items() if item.startswith("Device memory"))
    print(f"{options.shape} in {options.dtype} on {torch.cuda.get_device_name()}")
    print(f"{study.overview.loc[0, 'used']:,} of {len(rows):,} questions used, in {seconds:.1f} s")
    print(f"Stages: {study.record['seconds']}")
    print(
        f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB. --dry-run: {expected / 1e9:.1f} GB"
    )


if __name__ == "__main__":
    main()
