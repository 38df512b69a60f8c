"""A small extractive question-answering model, which points at the answer in a sentence.

It is given the question and the response, and never a gold answer. See Rajpurkar et al., arXiv:1806.03822.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.core.errors import ModelError
from anchorlens.core.model_options import ModelOptions
from anchorlens.models.config import read_config
from anchorlens.models.failures import explaining
from anchorlens.models.isolation import no_side_effects
from anchorlens.text.passages import Passage
from anchorlens.text.phrases import overlaps
from anchorlens.text.words import Chars

_LONGEST_INPUT = 384  # tokens
_LONGEST_ANSWER = 24  # tokens


class Reader:
    """It runs in float32 on the CPU, so that it takes no memory from the model under study."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        from transformers import AutoModelForQuestionAnswering, AutoTokenizer

        with explaining(name), no_side_effects(), torch.device("cpu"):
            folder = Path(name).expanduser()
            if folder.is_dir():
                name = str(folder.absolute())
            revision = read_config(name, ModelOptions(revision=revision))._commit_hash or revision
            self.model, loading_info = AutoModelForQuestionAnswering.from_pretrained(
                name,
                revision=revision,
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=False,
            )
            self.tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if loading_info["missing_keys"]:
            raise ModelError(
                f"{name} cannot be the reader: it was not trained to point at an answer in a text."
            )
        self.model.eval()
        weights = xxhash.xxh3_64()
        for _, weight in sorted(self.model.named_parameters()):
            weights.update(weight.detach().contiguous().numpy().data)
        self.identity = {
            "name": name,
            "revision": revision,
            "weights": weights.hexdigest(),
        }

    def read(self, passage: Passage) -> Chars | None:
        """The likeliest answer among the characters that the passage allows."""
        with torch.inference_mode(), torch.device("cpu"):
            return self._read(passage)

    def _read(self, passage: Passage) -> Chars | None:
        # One at a time: padding would let a passage's neighbours change its scores.
        inputs = self.tokenizer(
            passage.question,
            passage.text,
            truncation="longest_first",
            max_length=_LONGEST_INPUT,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        offsets = inputs.pop("offset_mapping")[0].tolist()
        in_text = [sequence == 1 for sequence in inputs.sequence_ids()]  # the question is sequence 0

        def mask_of(spans: Sequence[Chars]) -> Bool[Tensor, " token"]:
            tokens = zip(offsets, in_text, strict=True)
            return torch.tensor([is_text and overlaps(tuple(offset), spans) for offset, is_text in tokens])

        output = self.model(**inputs)
        best = _best_span(
            output.start_logits[0], output.end_logits[0], mask_of(passage.allowed), mask_of(passage.new)
        )
        if best is None:
            return None
        first, last = best
        return offsets[first][0], offsets[last][1]


def _best_span(
    starts: Float[Tensor, " token"],
    ends: Float[Tensor, " token"],
    allowed: Bool[Tensor, " token"],
    new: Bool[Tensor, " token"],
) -> tuple[int, int] | None:
    """The first and last token of the best run of allowed tokens that holds a new one."""

    def counts(marks: Bool[Tensor, " token"]) -> Int[Tensor, "first last"]:
        """How many tokens are marked from `first` to `last`, both included."""
        total = marks.cumsum(0)
        return total[None] - (total - marks.long())[:, None]

    length = counts(torch.ones_like(allowed))
    valid = (length > 0) & (length <= _LONGEST_ANSWER) & (counts(~allowed) == 0) & (counts(new) > 0)
    if not valid.any():
        return None
    scores = (starts[:, None] + ends[None]).masked_fill(~valid, -torch.inf)
    return divmod(int(scores.argmax()), len(starts))
