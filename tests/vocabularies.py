"""Tokenizers with the real vocabularies of Llama 3, Qwen and Mistral, converted from their makers' packages.

`make test-full` unpacks those packages beside the environment: only their files are read.
The chat templates are ours, with each family's turn markers.
"""

import base64
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import tiny
import transformers as hf
from tokenizers import normalizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter

FAMILIES = ["llama3", "qwen3", "mistral"]
LLAMA_CHAT = (
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\nToday Date: {{ strftime_now('%d %b %Y') }}"
    "<|eot_id|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>\n\n"
)
QWEN_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
MISTRAL_CHAT = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }}[/INST]{% endfor %}"


def _shipped(name):
    path = Path(sys.prefix, "vocabularies", name)
    return path if path.exists() else pytest.skip("`make test-full` fetches the vocabularies")


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path):
        lines = map(bytes.split, path.read_bytes().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def _llama3():
    special = [
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
    ]
    ranks = _shipped("llama_models/llama3/tokenizer.model")
    core = _Converter(ranks, extra_special_tokens=special).converted()
    leading = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 128000)])
    core.post_processor = processors.Sequence([core.post_processor, leading])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=special[0], eos_token=special[-1], chat_template=LLAMA_CHAT
    )


def _qwen3():
    ranks = _shipped("qwen_agent/utils/qwen.tiktoken")
    converter = _Converter(ranks, extra_special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    converter.pattern = converter.pattern.replace(r"\p{N}{1,3}", r"\p{N}")
    core = converter.converted()
    core.normalizer = normalizers.NFC()
    core.add_tokens(["<think>", "</think>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=QWEN_CHAT
    )


def _mistral():
    pieces = _shipped("mistral_common/data/mistral_instruct_tokenizer_240323.model.v3")
    with TemporaryDirectory() as folder:
        shutil.copy(pieces, Path(folder, "tokenizer.model"))
        made = hf.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, legacy=False)
    made.add_special_tokens({"additional_special_tokens": ["[INST]", "[/INST]"]})
    made.chat_template = MISTRAL_CHAT
    return made


def tokenizer(family):
    return {"llama3": _llama3, "qwen3": _qwen3, "mistral": _mistral}[family]()


def save(folder, family):
    """The family's vocabulary on tiny random weights."""
    made = tokenizer(family)
    ids = {"bos_token_id": made.bos_token_id, "eos_token_id": made.eos_token_id, "pad_token_id": None}
    sizes = {"vocab_size": len(made), "max_position_embeddings": 512, "sliding_window": None}
    return tiny.save(folder, family, words=made, stop_ids=[made.eos_token_id], **ids | sizes)
