"""Decoding: which token comes next, what to keep of each step, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from anchorlens.core.errors import ModelError
from anchorlens.engine.passes import Edit, Pass
from anchorlens.hooks.uploading import upload
from anchorlens.models.adapter import Adapter
from anchorlens.text.positions import to_text

Step = tuple[int, float, float]  # a token, its log-probability, and the entropy of its distribution

_LOGITS_AT_ONCE = 2**18
_BLOCK = 256  # tokens; see `sample`


class Sampler(NamedTuple):
    """Draws one response's tokens at a temperature above 0. Only its seed decides the noise."""

    temperature: float
    seed: int


@dataclass(frozen=True)
class Request:
    """A prompt to answer, greedily unless it has a `sampler`. The `edit` holds through every generated token."""

    prompt: tuple[int, ...]
    edit: Edit | None = None
    sampler: Sampler | None = None

    @property
    def first_pass(self) -> Pass:
        return Pass(self.prompt, self.edit)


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


def choose_next(
    logits: Float[Tensor, "n d_vocab"], samplers: Sequence[Sampler | None], steps: Sequence[int]
) -> Float[Tensor, "n 3"]:
    """As `choose`, with a draw for each row that has a sampler. `steps` counts each response's tokens so far."""
    rows = [row for row, sampler in enumerate(samplers) if sampler]
    if not rows:
        return choose(logits)
    tokens = logits.argmax(-1)
    drawn = sample(logits[rows], list(filter(None, samplers)), [steps[row] for row in rows])
    tokens[rows] = drawn
    return choose(logits, tokens)


def sample(
    logits: Float[Tensor, "n d_vocab"], samplers: Sequence[Sampler], steps: Sequence[int]
) -> Int[Tensor, " n"]:
    """A token from each row's whole distribution, by the Gumbel-max trick: first a block of tokens, then one in it.

    Batching rounds the logits differently. That would move a uniform draw across the narrow steps of the cumulative
    distribution, but it hardly ever changes a maximum. Blocks keep the noise small enough to draw on the host.
    """
    n_rows, d_vocab = logits.shape
    n_blocks = -(-d_vocab // _BLOCK)
    noises = [
        np.random.default_rng([sampler.seed, step]).gumbel(size=n_blocks + _BLOCK)
        for sampler, step in zip(samplers, steps, strict=True)
    ]
    noise = upload(torch.from_numpy(np.stack(noises)).float(), logits.device)
    temperatures = torch.tensor([sampler.temperature for sampler in samplers]).clamp(1e-30, 1e30)
    below_best = logits.float() - logits.amax(-1, keepdim=True)
    scaled = below_best / upload(temperatures, logits.device)[:, None]
    blocks = pad(scaled, (0, -d_vocab % _BLOCK), value=-torch.inf).view(n_rows, n_blocks, _BLOCK)
    block = (blocks.logsumexp(-1) + noise[:, :n_blocks]).argmax(-1)
    in_block = blocks[torch.arange(n_rows, device=logits.device), block] + noise[:, n_blocks:]
    return block * _BLOCK + in_block.argmax(-1)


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
