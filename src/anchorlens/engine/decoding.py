"""Greedy decoding: what to keep of each step, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.core.errors import ModelError
from anchorlens.models.adapter import Adapter
from anchorlens.text.positions import to_text

Step = tuple[int, float, float]  # a token, its log-probability, and the entropy of its distribution

_LOGITS_AT_ONCE = 2**18


@dataclass
class Response:
    """A response's tokens and how sure the model was of each. The stop token is not among them."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    truncated: bool = False

    def add(self, step: Step) -> None:
        token, logprob, entropy = step
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.entropies.append(entropy)


def choose(
    logits: Float[Tensor, "n d_vocab"], forced: Int[Tensor, " n"] | None = None
) -> Float[Tensor, "n 3"]:
    """The `Step` of each row's likeliest token, or of the `forced` one. It stays on the device."""
    # A few rows at a time stay in the processor's cache.
    size = max(_LOGITS_AT_ONCE // logits.shape[1], 1) if logits.device.type == "cpu" else 1024
    steps = []
    for first in range(0, len(logits), size):
        logprobs = logits[first : first + size].log_softmax(-1, dtype=torch.float32)
        if forced is None:
            picked, chosen = logprobs.max(-1)
        else:
            chosen = forced[first : first + size].to(logits.device)
            picked = logprobs.gather(-1, chosen[:, None])[:, 0]
        entropy = -logprobs.exp().mul_(logprobs).nansum(-1)
        steps.append(torch.stack([chosen.float(), picked, entropy], dim=1))  # exact for ids below 2^24
    return torch.cat(steps)


def to_steps(chosen: Sequence[Float[Tensor, "n 3"]]) -> list[Step]:
    """What `choose` gave, after a single wait for the device."""
    tokens, logprobs, entropies = torch.cat(list(chosen)).cpu().T
    if logprobs.isnan().any():
        raise ModelError("The model's logits hold NaN. If it runs in float16, try bfloat16 or float32.")
    return list(zip(tokens.long().tolist(), logprobs.tolist(), entropies.tolist(), strict=True))


def usual_length(max_new_tokens: int) -> int:
    """A guess at a response's tokens, to plan memory and show progress."""
    return max(max_new_tokens // 2, 1)


class StopRule:
    """Ends a response at a stop token, at its length limit, and with `one_line` at its first line's end."""

    def __init__(self, adapter: Adapter, max_new_tokens: int, *, one_line: bool) -> None:
        self.adapter = adapter
        self.max_new_tokens = max_new_tokens
        self.one_line = one_line
        self.stop_ids = adapter.stop_ids()
        self._token_text = cache(lambda token: to_text(adapter.tokenizer, [token]))

    def extend(self, response: Response, step: Step, prompt_length: int) -> bool:
        """Add a step to the response, and say whether it goes on."""
        token = step[0]
        if token in self.stop_ids:
            return False
        if self.one_line and "\n" in self._token_text(token) and self._ends_line([*response.ids, token]):
            if self._token_text(token).strip():
                response.add(step)
            return False
        response.add(step)
        length = len(response.ids)
        response.truncated = length >= self.max_new_tokens or prompt_length + length >= self.adapter.n_ctx
        return not response.truncated

    def share_left(self, response: Response) -> float:
        """At most how much of an unfinished response is still to come."""
        return 1 - len(response.ids) / self.max_new_tokens

    def _ends_line(self, ids: list[int]) -> bool:
        answer = to_text(self.adapter.tokenizer, ids).rpartition("</think>")[2]
        return "<think>" not in answer and "\n" in answer.lstrip()
