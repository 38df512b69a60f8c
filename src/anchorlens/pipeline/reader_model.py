"""A small extractive question-answering model, which points at the answer in a sentence.

It is given the question and the response, and never a gold answer. See Rajpurkar et al., arXiv:1806.03822.
"""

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

_LONGEST_INPUT, _LONGEST_ANSWER = 384, 24  # tokens


class Reader:
    """It runs in float32 on the CPU, so that it takes no memory from the model under study."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        from transformers import AutoModelForQuestionAnswering, AutoTokenizer

        with explaining(name), no_side_effects(), torch.device("cpu"):
            if (folder := Path(name).expanduser()).is_dir():
                name = str(folder.absolute())
            revision = read_config(name, ModelOptions(revision=revision))._commit_hash or revision
            self.model, loaded = AutoModelForQuestionAnswering.from_pretrained(
                name,
                revision=revision,
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=False,
            )
            self.tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if loaded["missing_keys"]:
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
        own = [part == 1 for part in inputs.sequence_ids()]
        allowed, new = (
            torch.tensor(
                [mine and overlaps(tuple(at), places) for at, mine in zip(offsets, own, strict=True)]
            )
            for places in (passage.allowed, passage.new)
        )
        output = self.model(**inputs)
        best = _best_span(output.start_logits[0], output.end_logits[0], allowed, new)
        return best and (offsets[best[0]][0], offsets[best[1]][1])


def _best_span(
    starts: Float[Tensor, " token"],
    ends: Float[Tensor, " token"],
    allowed: Bool[Tensor, " token"],
    new: Bool[Tensor, " token"],
) -> tuple[int, int] | None:
    """The first and last token of the best run of allowed tokens that holds a new one."""

    def counts(marks: Bool[Tensor, " token"]) -> Int[Tensor, "first last"]:
        total = marks.cumsum(0)
        return total[None] - (total - marks.long())[:, None]

    length = counts(torch.ones_like(allowed))
    valid = (length > 0) & (length <= _LONGEST_ANSWER) & (counts(~allowed) == 0) & (counts(new) > 0)
    if not valid.any():
        return None
    return divmod(int((starts[:, None] + ends[None]).masked_fill(~valid, -torch.inf).argmax()), len(starts))
