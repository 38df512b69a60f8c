"""The routes with one sequence per row. They work on every model.

Rows are padded on the right only. Attention is causal, so no real token sees the padding, and no mask is needed
that could upset learned positions or a sliding window.

A batch's "cut" is the position of its first new token. The tokens before it, its prefix, come from a KV cache.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.progress import Meter
from anchorlens.engine.decoding import Request, Response, StopRule, choose, choose_next, to_steps
from anchorlens.engine.packing import costs_of
from anchorlens.engine.passes import Custom, Noise, Pass, alike, hooks_for, noise_hooks
from anchorlens.engine.readouts import Gradient, Readout
from anchorlens.hooks.wiring import Hooks
from anchorlens.models.adapter import Adapter, KVCache

Ids = Sequence[int]


def shared_length(rows: Sequence[Ids]) -> int:
    """The length of the prefix that all rows share: that of the first and the last, in sorted order."""
    first = min(map(tuple, rows))
    last = max(map(tuple, rows))
    for position, (token, other) in enumerate(zip(first, last, strict=False)):
        if token != other:
            return position
    return len(first)


def pad(rows: Sequence[Ids]) -> list[list[int]]:
    """Rows of one length, each filled up with its last token."""
    width = max(map(len, rows))
    return [list(row) + [row[-1]] * (width - len(row)) for row in rows]


class PrefixRows:
    """Batches of at most `budget` new tokens, after a prefix that is computed once.

    Nobody reads a prefix's attention, so `for_prefix` may be a fused adapter where `adapter` cannot be.
    """

    name = "shared prefix"

    def __init__(self, adapter: Adapter, budget: int, meter: Meter) -> None:
        self.adapter = adapter
        self.for_prefix = adapter
        self.budget = budget
        self.meter = meter
        self._prefix: list[int] = []
        self._prefix_noise: Noise | None = None
        self._prefix_cache: KVCache = []

    @staticmethod
    def declines(
        adapter: Adapter, length: int, passes: Sequence[Pass], readout: Readout | None
    ) -> str | None:
        """Why this route cannot take passes over the same `length` tokens. Decoding has no readout."""
        is_custom = any(isinstance(pass_.edit, Custom) for pass_ in passes)
        return "a function's hooks need whole rows" if is_custom else None

    def run(self, passes: Sequence[Pass], readout: Readout) -> list[Tensor]:
        rows = [self._tokens(pass_) for pass_ in passes]
        starts = [pass_.start for pass_ in passes]
        grad = isinstance(readout, Gradient)
        # Caching each row's whole prefix, beyond what all rows share, costs a second pass through the model.
        # That pays if most prefixes repeat, or if it shortens a backward pass.
        prefixes = {row[:start] for row, start in zip(rows, starts, strict=True)}
        per_row = grad or 2 * min(len(set(rows)), len(prefixes)) <= len(rows)
        cuts = starts if per_row else [min(shared_length(rows), *starts)] * len(rows)
        results: dict[int, Tensor] = {}
        for batch in self._metered(rows, cuts, weight=3 if grad else 1):
            chosen = [passes[index] for index in batch]
            earliest = min(pass_.start for pass_ in chosen)
            cut = self._cut([rows[index] for index in batch], earliest, per_row)
            forward = partial(self._forward, chosen, cut, readout.until)
            results.update(zip(batch, readout.read(chosen, cut, forward), strict=True))
        return [results[index] for index in range(len(passes))]

    def prefix(self, tokens: Ids, noise: Noise | None = None) -> KVCache | None:
        """The keys and values of `tokens`, reusing what they share with the previous prefix. Long ones go in pieces."""
        if not len(tokens):
            return None
        reused = shared_length([self._prefix, tokens])
        if noise != self._prefix_noise:
            reused = min([reused, *_noised_positions([noise, self._prefix_noise])])
        kv = [(keys[:, :, :reused], values[:, :, :reused]) for keys, values in self._prefix_cache]
        adapter = self.adapter if noise else self.for_prefix
        most_scores = self.budget * costs_of(adapter.is_fused, adapter.device.type).scores_a_token
        size = max(min(self.budget, most_scores // len(tokens)) // 2, 1)
        for first in range(reused, len(tokens), size):
            output = adapter.run(
                [list(tokens[first : first + size])],
                kv=kv if first else None,
                hooks=self._noise([noise], first),
            )
            kv = self.adapter.read_cache(output.cache)
            # One statement, so that Ctrl-C cannot leave the cache under another prefix's tokens.
            self._prefix, self._prefix_noise, self._prefix_cache = list(tokens[: first + size]), noise, kv
        return kv

    def split(self, rows: Sequence[Ids], at_most: int) -> tuple[int, KVCache | None, list[list[int]]]:
        """The length and the KV cache of the rows' shared prefix, and the padded rest of each row."""
        cut = self._cut(rows, at_most)
        return cut, self.prefix(rows[0][:cut]), pad([row[cut:] for row in rows])

    def batches(
        self, rows: Sequence[Ids], cuts: Sequence[int] = (), *, extra: int = 0, weight: int = 1
    ) -> Iterator[list[int]]:
        """Indices of rows with one cut and similar lengths. A row costs `weight` per new token, plus `extra`."""
        shared = shared_length(rows)
        copies = Counter(map(tuple, rows))
        cuts = cuts or [shared] * len(rows)
        batch: list[int] = []
        for index in sorted(range(len(rows)), key=lambda index: (cuts[index], len(rows[index]))):
            row = rows[index]
            cut = cuts[index]
            # Equal rows divide the cost of their prefix. Once it is cached, each still holds a copy of its keys.
            prefix_cost = max(cut - shared, 0) // copies[tuple(row)] + cut // 8
            cost = weight * (len(row) - cut) + prefix_cost + extra
            if batch and ((len(batch) + 1) * cost > self.budget or cut != cuts[batch[0]]):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        scored = [Response() for _ in prompts]
        rows = [[*prompt, *response[:-1]] for prompt, response in zip(prompts, responses, strict=True)]
        for batch in self._metered(rows):
            shortest_prompt = min(len(prompts[index]) for index in batch)
            cut, kv, rest = self.split([rows[index] for index in batch], shortest_prompt - 1)
            # For each token of a response: where the logits that predict it are, and whose it is.
            cells = []
            for row, index in enumerate(batch):
                first_column = len(prompts[index]) - 1 - cut
                for offset, token in enumerate(responses[index]):
                    cells.append((row, first_column + offset, index, token))
            cell_rows, cell_columns, indices, tokens = map(list, zip(*cells, strict=True))
            logits = self.logits(rest, kv, cell_rows, cell_columns)[0]
            for index, step in zip(indices, to_steps([choose(logits, torch.tensor(tokens))]), strict=True):
                scored[index].add(step)
        return scored

    def generate(self, requests: Sequence[Request], rule: StopRule) -> list[Response]:
        responses = [Response() for _ in requests]
        prompts = [request.prompt for request in requests]
        for batch in self._metered(prompts, extra=rule.max_new_tokens // 8):
            self._decode([requests[index] for index in batch], [responses[index] for index in batch], rule)
        return responses

    def _decode(self, requests: list[Request], responses: list[Response], rule: StopRule) -> None:
        """All rows start at the shortest prompt's end. Longer prompts feed their own tokens until they run out."""
        length = len(requests[0].prompt)
        rows = [list(request.prompt[:length]) for request in requests]
        cached = self._cut(rows, min(length - 1, *(request.first_pass.start for request in requests)))
        kv = self.prefix(rows[0][:cached])
        needs_whole_rows = any(isinstance(request.edit, Custom) for request in requests)
        while rows:
            edits = [
                request.edit and request.edit.in_step(row, cached)
                for request, row in zip(requests, rows, strict=True)
            ]
            hooks = hooks_for(edits, cached, [len(rows)] * self.adapter.n_layers) if any(edits) else []
            new_tokens = [row[cached:] for row in rows]
            logits, new_kv = self.logits(new_tokens, kv, list(range(len(rows))), [-1] * len(rows), hooks)
            samplers = [request.sampler for request in requests]
            steps = to_steps([choose_next(logits, samplers, [len(response.ids) for response in responses])])
            kept = []
            for index, (request, response, step) in enumerate(zip(requests, responses, steps, strict=True)):
                if length < len(request.prompt):
                    rows[index].append(request.prompt[length])
                elif rule.extend(response, step, len(request.prompt)):
                    rows[index].append(response.ids[-1])
                else:
                    continue
                kept.append(index)
            if len(kept) < len(rows):
                rows = [rows[index] for index in kept]
                requests = [requests[index] for index in kept]
                responses = [responses[index] for index in kept]
                new_kv = [(keys[kept], values[kept]) for keys, values in new_kv]
            if not needs_whole_rows:
                kv = new_kv
                cached = length
            length += 1

    def logits(
        self,
        tokens: list[list[int]],
        kv: KVCache | None,
        row: list[int],
        column: list[int],
        hooks: Hooks | None = None,
    ) -> tuple[Float[Tensor, "n d_vocab"], KVCache]:
        """The logits at each pair of `row` and `column`, and the KV cache after `tokens`."""
        output = self.adapter.run(tokens, kv=kv, hooks=hooks, unembed=lambda final: final[row, column][None])
        assert output.logits is not None
        return output.logits[0], self.adapter.read_cache(output.cache)

    def _tokens(self, pass_: Pass) -> tuple[int, ...]:
        return pass_.needed

    def _noise(self, noises: Sequence[Noise | None], cached: int) -> Hooks:
        return noise_hooks(noises, cached, lambda: self.adapter.embedding_std)

    def _metered(self, rows: Sequence[Ids], cuts: Sequence[int] = (), **costs: int) -> Iterator[list[int]]:
        shared = shared_length(rows) - 1
        batches = list(self.batches(rows, cuts, **costs))
        return self.meter.over(batches, lambda batch: sum(len(rows[index]) - shared for index in batch))

    def _cut(self, rows: Sequence[Ids], at_most: int, per_row: bool = False) -> int:
        """How many tokens of a batch come from a KV cache: those that it shares, unless there is one `per_row`."""
        return at_most if per_row else min(shared_length(rows), at_most)

    def _prefixes(self, passes: Sequence[Pass], cut: int, until: int | None) -> tuple[Any, list[int]]:
        """The KV cache of the distinct prefixes of length `cut`, and which of them each pass has."""
        prefixes = []
        for pass_ in passes:
            is_noised = pass_.noise and min(pass_.noise.positions) < cut
            prefixes.append((pass_.tokens[:cut], pass_.noise if is_noised else None))
        distinct = list(dict.fromkeys(prefixes))
        if len(distinct) == 1:
            return self.prefix(*distinct[0]), [0] * len(passes)
        rows, noises = zip(*distinct, strict=True)
        shared, kv, rest = self.split(rows, min([cut - 1, *_noised_positions(noises)]))
        output = self.adapter.run(rest, kv=kv, hooks=self._noise(noises, shared), until=until)
        kv = self.adapter.read_cache(output.cache)
        if until is not None:
            kv = kv[: until + 1]
        return kv, [distinct.index(prefix) for prefix in prefixes]

    def _forward(
        self, passes: Sequence[Pass], cut: int, depth: int | None, reading: Hooks, **ending: Any
    ) -> Any:
        kv, owners = self._prefixes(passes, cut, depth)
        edits = self._noise([pass_.noise for pass_ in passes], cut)
        edits += hooks_for([pass_.edit for pass_ in passes], cut, [len(passes)] * self.adapter.n_layers)
        tokens = pad([self._tokens(pass_)[cut:] for pass_ in passes])
        return self.adapter.run(tokens, kv=kv, owners=owners, hooks=edits + reading, **ending).logits


class WholeRows(PrefixRows):
    """Rows of one length, from position 0 and with no padding, so that a user's hook can count from either end."""

    name = "whole rows"

    @staticmethod
    def declines(
        adapter: Adapter, length: int, passes: Sequence[Pass], readout: Readout | None
    ) -> str | None:
        return None

    def batches(self, rows: Sequence[Ids], cuts: Sequence[int] = (), **_: int) -> Iterator[list[int]]:
        for group in alike(map(len, rows)):
            size = max(self.budget // len(rows[group[0]]), 1)
            for first in range(0, len(group), size):
                yield group[first : first + size]

    def _tokens(self, pass_: Pass) -> tuple[int, ...]:
        return pass_.tokens

    def _cut(self, rows: Sequence[Ids], at_most: int, per_row: bool = False) -> int:
        return 0


def _noised_positions(noises: Sequence[Noise | None]) -> list[int]:
    return [position for noise in noises if noise for position in noise.positions]
