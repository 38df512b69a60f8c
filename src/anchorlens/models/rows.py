"""Passes with one sequence a row, after a shared prefix that is computed once. They work on every model.

Rows are padded on the right only. Attention is causal, so no real token sees the padding, and no mask is needed
that could upset learned positions or a sliding window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.models.adapter import Adapter, Past
from anchorlens.models.decoding import Response, StopRule, to_steps

Ids = Sequence[int]


@dataclass(frozen=True)
class Reading:
    """Read the activation at the last of `tokens`, with the `blocked` positions knocked out in every layer."""

    tokens: tuple[int, ...]
    blocked: tuple[int, ...] = ()

    @classmethod
    def at(cls, tokens: Ids, position: int, blocked: Ids = ()) -> "Reading":
        # A token still sees itself, and later ones cannot matter.
        return cls(tuple(map(int, tokens[: position + 1])), tuple(int(at) for at in blocked if at < position))


def shared_length(rows: Sequence[Ids]) -> int:
    """How many tokens all rows open with."""
    first, last = min(map(tuple, rows)), max(map(tuple, rows))
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def pad(rows: Sequence[Ids]) -> list[list[int]]:
    width = max(map(len, rows))
    return [[*row, *[row[-1]] * (width - len(row))] for row in rows]


def stack_layers(store: dict[int, Tensor]) -> Tensor:
    """[batch, layer, ...] on the CPU, from layers that may be on several devices."""
    return torch.stack([store[layer].cpu() for layer in range(len(store))], dim=1)


class RowRunner:
    """Runs batches of at most `budget` new tokens. Without `share`, every pass starts at position 0."""

    def __init__(self, adapter: Adapter, budget: int, *, share: bool) -> None:
        self.adapter, self.budget, self.share = adapter, budget, share
        self._prefix: list[int] = []
        self._prefix_past: Past = []

    def prefix(self, tokens: Ids) -> Past | None:
        """The keys and values of `tokens`, reusing what they share with the previous prefix."""
        if not len(tokens):
            return None
        known = shared_length([self._prefix, tokens])
        past = [(keys[:, :, :known], values[:, :, :known]) for keys, values in self._prefix_past]
        if known < len(tokens):
            output = self.adapter.run([list(tokens[known:])], past=past if known else None)
            past = self.adapter.read_cache(output.cache)
            self._prefix, self._prefix_past = list(tokens), past
        return past

    def split(self, rows: Sequence[Ids], at_most: int) -> tuple[int, Past | None, list[list[int]]]:
        """The length and the past of the rows' shared opening, and the padded rest of each row."""
        cut = min(shared_length(rows), at_most) if self.share else 0
        return cut, self.prefix(rows[0][:cut]), pad([row[cut:] for row in rows])

    def batches(self, rows: Sequence[Ids], extra: int = 0) -> Iterator[list[int]]:
        """Indices of rows of similar length. `extra` tokens a row are counted against the budget."""
        shared = shared_length(rows) if self.share and len(rows) else 0
        batch: list[int] = []
        for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
            # Shared tokens cost no compute, but each row holds a copy of their keys.
            cost = len(rows[index]) - shared + shared // 8 + extra
            if batch and (len(batch) + 1) * cost > self.budget:
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def capture(
        self, rows: Sequence[Ids], positions: Sequence[Ids], site: str, blocked: Sequence[Ids], mode: str
    ) -> list[Float[Tensor, "layer pos d_model"]]:
        """Each row's activations at its positions."""
        found: dict[int, Tensor] = {}
        for batch in self.batches(rows):
            wanted, keys = [positions[i] for i in batch], [blocked[i] for i in batch]
            cut, past, rest = self.split(
                [rows[i] for i in batch], min(at for row in wanted + keys for at in row)
            )
            store: dict[int, Tensor] = {}
            edits = hooks.knockout(keys, mode=mode, cached=cut) if any(map(len, keys)) else []
            self.adapter.run(
                rest, past=past, hooks=edits + hooks.capture(store, site, positions=wanted, cached=cut)
            )
            for index, activations in zip(batch, stack_layers(store), strict=True):
                found[index] = activations[:, : len(positions[index])]
        return [found[index] for index in range(len(rows))]

    def read(self, readings: Sequence[Reading], site: str, mode: str) -> Float[Tensor, "n layer d_model"]:
        rows = [reading.tokens for reading in readings]
        blocked = [reading.blocked for reading in readings]
        return torch.stack(self.capture(rows, [[len(row) - 1] for row in rows], site, blocked, mode))[:, :, 0]

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        scored = [Response() for _ in prompts]
        rows = [[*prompt, *response[:-1]] for prompt, response in zip(prompts, responses, strict=True)]
        for batch in self.batches(rows):
            cut, past, rest = self.split([rows[i] for i in batch], min(len(prompts[i]) for i in batch) - 1)
            cells = [
                (row, len(prompts[i]) - 1 - cut + step, i, token)
                for row, i in enumerate(batch)
                for step, token in enumerate(responses[i])
            ]
            row, column, owners, forced = (list(part) for part in zip(*cells, strict=True))
            logits = self.logits(rest, past, row, column)[0]
            for owner, step in zip(owners, to_steps(logits, forced), strict=True):
                scored[owner].add(step)
        return scored

    def generate(self, prompts: Sequence[Ids], rule: StopRule) -> list[Response]:
        responses = [Response() for _ in prompts]
        for live in self.batches(prompts, extra=rule.max_new_tokens // 8):
            # All rows start at the shortest prompt's end. Longer prompts feed their own tokens until they run out.
            length = len(prompts[live[0]])
            _, past, fed = self.split([prompts[i][:length] for i in live], length - 1)
            while live:
                logits, past = self.logits(fed, past, list(range(len(live))), [-1] * len(live))
                kept = [
                    row
                    for row, (i, step) in enumerate(zip(live, to_steps(logits), strict=True))
                    if length < len(prompts[i]) or rule.extend(responses[i], step, len(prompts[i]))
                ]
                if len(kept) < len(live):
                    live, past = [live[row] for row in kept], [(k[kept], v[kept]) for k, v in past]
                fed = [
                    [prompts[i][length] if length < len(prompts[i]) else responses[i].ids[-1]] for i in live
                ]
                length += 1
        return responses

    def logits(
        self, tokens: list[list[int]], past: Past | None, row: list[int], column: list[int]
    ) -> tuple[Float[Tensor, "n d_vocab"], Past]:
        output = self.adapter.run(tokens, past=past, unembed=lambda final: final[row, column][None])
        assert output.logits is not None
        return output.logits[0], self.adapter.read_cache(output.cache)
