"""A small extractive question-answering model, which points at the answer in a sentence.

It is given the question and the response, and never a gold answer. See Rajpurkar et al., arXiv:1806.03822.
"""

from collections.abc import Sequence

import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.models.checkpoint import load_on_cpu
from anchorlens.text.passages import Passage
from anchorlens.text.phrases import overlap_mask
from anchorlens.text.positions import encode
from anchorlens.text.words import Chars

_WINDOW = 384  # the tokens that the reader sees at once
_LONGEST_ANSWER = 24  # tokens


class Reader:
    """It runs in float32 on the CPU, so that it takes no memory from the model under study."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        from transformers import AutoModelForQuestionAnswering

        self.model, self.tokenizer, name, revision = load_on_cpu(
            AutoModelForQuestionAnswering, name, revision, task="point at an answer in a text"
        )
        self.model.eval()
        self._window = min(_WINDOW, self.tokenizer.model_max_length)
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
        question, overlap = self._fit(passage)
        windows = self.tokenizer(
            question,
            passage.text,
            truncation="only_second",
            max_length=self._window,
            stride=overlap,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        offsets = windows.pop("offset_mapping")
        del windows["overflow_to_sample_mapping"]
        tokens = [offset for window in offsets for offset in window]
        # The question is sequence 0.
        in_text = torch.tensor(
            [part == 1 for index in range(len(offsets)) for part in windows.sequence_ids(index)]
        )

        def masks_of(spans: Sequence[Chars]) -> tuple[Bool[Tensor, " token"], ...]:
            return (torch.tensor(overlap_mask(tokens, spans)) & in_text).split(list(map(len, offsets)))

        candidates = []
        # One at a time: padding would let a window's neighbours change its scores.
        for index, (allowed, new) in enumerate(
            zip(masks_of(passage.allowed), masks_of(passage.new), strict=True)
        ):
            if not new.any():
                continue
            output = self.model(**{name: torch.tensor([rows[index]]) for name, rows in windows.items()})
            starts = output.start_logits[0]
            ends = output.end_logits[0]
            if best := _best_span(starts, ends, allowed, new):
                first, last = best
                score = float(starts[first] + ends[last])
                candidates.append((score, (offsets[index][first][0], offsets[index][last][1])))
        return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None

    def _fit(self, passage: Passage) -> tuple[str, int]:
        """The question to put before each window of the text, and by how many tokens the windows overlap.

        Where the two do not fit together, the question gets half of the room, for its end.
        """
        room = self._window - self.tokenizer.num_special_tokens_to_add(pair=True)
        question = passage.question
        tokens = encode(self.tokenizer, question)
        most = max(room // 2, room - len(encode(self.tokenizer, passage.text).ids))
        while len(tokens.ids) > most:  # a word that is cut may take more tokens than before
            question = question[max(tokens.offsets[-most][0], 1) :]
            tokens = encode(self.tokenizer, question)
        return question, (room - len(tokens.ids)) // 3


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
