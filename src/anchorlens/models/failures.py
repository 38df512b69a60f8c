"""The many ways in which loading or running a model fails, each as one message that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anchorlens.core.errors import AnchorlensError, ModelError
from anchorlens.core.hub import RATE_LIMITED, is_rate_limit

# CUDA and MPS, Linux, Windows, and Windows when it maps a file.
_NO_MEMORY = ("out of memory", "allocate memory", "not enough memory", "paging file is too small")
_CAUSES = {
    "gated repo": "it is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`.",
    "trust_remote_code": "it needs to run code from its repository. Read that code, then set trust_remote_code.",
    "not a valid model identifier": "it is no local folder, and the hub has no such model. "
    "If it is private, run `hf auth login`.",
    "mixes CPU/disk offload": "TransformerLens cannot split a model between a GPU and the CPU or disk. "
    'Use more GPUs or dtype="bfloat16", or keep all of it off the GPU.',
    "instantiate the backend tokenizer": "it has no tokenizer that can be read. Save the model's there with "
    "tokenizer.save_pretrained. If it has only a tokenizer.model, install sentencepiece or tiktoken.",
    "automatic conversion of the weights": "some weights that transformers joins into one, such as those of a "
    "layer's experts, are missing or of another shape. Download or save the checkpoint again.",
    "couldn't connect": "it is no local folder or cached model, and the hub cannot be reached or refuses it.",
}


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(sign in str(error) for sign in _NO_MEMORY)


@contextmanager
def explaining(name: str) -> Iterator[None]:
    try:
        yield
    except AnchorlensError:
        raise
    except Exception as error:
        raise ModelError(f"Cannot load the model {name}: {_cause(name, error)}") from error


def _cause(name: str, error: Exception) -> str:
    if is_out_of_memory(error):
        return 'it does not fit in memory. Try dtype="bfloat16" or device_map="auto".'
    if is_rate_limit(error):
        return RATE_LIMITED
    text = str(error).strip()
    for sign, cause in _CAUSES.items():
        if sign in text:
            return cause.format(name=name)
    return text.splitlines()[0][:300] if text else type(error).__name__
