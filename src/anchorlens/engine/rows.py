"""The routes with one sequence per row. They work on every model.

Rows are padded on the right only. Attention is causal, so no real token sees the padding, and no mask is needed
that could upset learned positions or a sliding window.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from anchorlens.core.progress import Meter
from anchorlens.engine.decoding import Response, StopRule, to_steps
from anchorlens.engine.packing import SCORES_A_TOKEN
from anchorlens.engine.passes import Custom, Noise, Pass, alike, hooks_for, noise_hooks
from anchorlens.engine.readouts import Gradient, Readout
from anchorlens.hooks.wiring import Hooks
from anchorlens.models.adapter import Adapter, KVCache

Ids = Sequence[int]


def shared_length(rows: Sequence[Ids]) -> int:
    """How many tokens all rows open with."""
    first, last = min(map(tuple, rows)), max(map(tuple, rows))
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def pad(rows: Sequence[Ids]) -> list[list[int]]:
    width = max(map(len, rows))
    return [[*row, *[row[-1]] * (width - len(row))] for row in rows]


class PrefixRows:
    """Batches of at most `budget` new tokens, after a prefix that is computed once."""

    name = "shared prefix"

    def __init__(self, adapter: Adapter, budget: int, meter: Meter) -> None:
        self.adapter, self.budget, self.meter = adapter, budget, meter
        self._prefix: list[int] = []
        self._prefix_noise: Noise | None = None
        self._prefix_cache: KVCache = []

    def declines(self, length: int, passes: Sequence[Pass], readout: Readout | None) -> str | None:
        """Why this route cannot take passes over the same `length` tokens. Decoding has no readout."""
        is_custom = any(isinstance(one.edit, Custom) for one in passes)
        return "a function's hooks need whole rows" if is_custom else None

    def run(self, passes: Sequence[Pass], readout: Readout) -> list[Tensor]:
        rows, starts = [self._tokens(one) for one in passes], [one.start for one in passes]
        # A prefix of each row's own costs a second pass. It pays if they repeat, or to shorten a backward pass.
        grad, prefixes = (
            isinstance(readout, Gradient),
            {row[:at] for row, at in zip(rows, starts, strict=True)},
        )
        own = grad or 2 * min(len(set(rows)), len(prefixes)) <= len(rows)
        cuts = starts if own else [min(shared_length(rows), *starts)] * len(rows)
        found: dict[int, Tensor] = {}
        for batch in self._metered(rows, cuts, weight=3 if grad else 1):
            chosen = [passes[i] for i in batch]
            cut = self._cut([rows[i] for i in batch], min(one.start for one in chosen), own)
            forward = partial(self._forward, chosen, cut, readout.until)
            found.update(zip(batch, readout.read(chosen, cut, forward), strict=True))
        return [found[index] for index in range(len(passes))]

    def prefix(self, tokens: Ids, noise: Noise | None = None) -> KVCache | None:
        """The keys and values of `tokens`, reusing what they share with the previous prefix. Long ones go in pieces."""
        if not len(tokens):
            return None
        known, noises = shared_length([self._prefix, tokens]), {noise, self._prefix_noise}
        if len(noises) > 1:
            known = min([known, *(at for one in noises if one for at in one.positions)])
        kv = [(keys[:, :, :known], values[:, :, :known]) for keys, values in self._prefix_cache]
        size = max(min(self.budget, self.budget * SCORES_A_TOKEN // len(tokens)) // 2, 1)
        for first in range(known, len(tokens), size):
            output = self.adapter.run(
                [list(tokens[first : first + size])],
                kv=kv if first else None,
                hooks=self._noise([noise], first),
            )
            kv = self.adapter.read_cache(output.cache)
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
        shared, copies = shared_length(rows), Counter(map(tuple, rows))
        cuts = cuts or [shared] * len(rows)
        batch: list[int] = []
        for index in sorted(range(len(rows)), key=lambda index: (cuts[index], len(rows[index]))):
            row, cut = rows[index], cuts[index]
            # Cached tokens cost no compute once they are there, but each row holds a copy of their keys.
            cost = weight * (len(row) - cut) + max(cut - shared, 0) // copies[tuple(row)] + cut // 8 + extra
            if batch and ((len(batch) + 1) * cost > self.budget or cut != cuts[batch[0]]):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        scored = [Response() for _ in prompts]
        rows = [[*prompt, *response[:-1]] for prompt, response in zip(prompts, responses, strict=True)]
        for batch in self._metered(rows):
            cut, kv, rest = self.split([rows[i] for i in batch], min(len(prompts[i]) for i in batch) - 1)
            cells = [
                (row, len(prompts[i]) - 1 - cut + step, i, token)
                for row, i in enumerate(batch)
                for step, token in enumerate(responses[i])
            ]
            row, column, owners, forced = (list(part) for part in zip(*cells, strict=True))
            logits = self.logits(rest, kv, row, column)[0]
            for owner, step in zip(owners, to_steps(logits, forced), strict=True):
                scored[owner].add(step)
        return scored

    def generate(self, prompts: Sequence[Ids], rule: StopRule) -> list[Response]:
        responses = [Response() for _ in prompts]
        for live in self._metered(prompts, extra=rule.max_new_tokens // 8):
            # All rows start at the shortest prompt's end. Longer prompts feed their own tokens until they run out.
            length = len(prompts[live[0]])
            _, kv, fed = self.split([prompts[i][:length] for i in live], length - 1)
            while live:
                logits, kv = self.logits(fed, kv, list(range(len(live))), [-1] * len(live))
                kept = [
                    row
                    for row, (i, step) in enumerate(zip(live, to_steps(logits), strict=True))
                    if length < len(prompts[i]) or rule.extend(responses[i], step, len(prompts[i]))
                ]
                if len(kept) < len(live):
                    live, kv = [live[row] for row in kept], [(k[kept], v[kept]) for k, v in kv]
                fed = [
                    [prompts[i][length] if length < len(prompts[i]) else responses[i].ids[-1]] for i in live
                ]
                length += 1
        return responses

    def logits(
        self, tokens: list[list[int]], kv: KVCache | None, row: list[int], column: list[int]
    ) -> tuple[Float[Tensor, "n d_vocab"], KVCache]:
        output = self.adapter.run(tokens, kv=kv, unembed=lambda final: final[row, column][None])
        assert output.logits is not None
        return output.logits[0], self.adapter.read_cache(output.cache)

    def _tokens(self, one: Pass) -> tuple[int, ...]:
        return one.needed

    def _noise(self, noises: Sequence[Noise | None], cached: int) -> Hooks:
        return noise_hooks(noises, cached, lambda: self.adapter.embedding_std)

    def _metered(self, rows: Sequence[Ids], cuts: Sequence[int] = (), **costs: int) -> Iterator[list[int]]:
        shared, batches = shared_length(rows) - 1, list(self.batches(rows, cuts, **costs))
        return self.meter.over(batches, lambda batch: sum(len(rows[i]) - shared for i in batch))

    def _cut(self, rows: Sequence[Ids], at_most: int, own: bool = False) -> int:
        """How many tokens of a batch come from a KV cache: those that it shares, unless each row has its `own`."""
        return at_most if own else min(shared_length(rows), at_most)

    def _prefixes(self, passes: Sequence[Pass], cut: int, until: int | None) -> tuple[Any, list[int]]:
        """The KV cache of the distinct prefixes of length `cut`, and which of them each pass has."""
        keys = [
            (one.tokens[:cut], one.noise if one.noise and min(one.noise.positions) < cut else None)
            for one in passes
        ]
        distinct = list(dict.fromkeys(keys))
        if len(distinct) == 1:
            return self.prefix(*distinct[0]), [0] * len(passes)
        rows, noises = zip(*distinct, strict=True)
        shared, kv, rest = self.split(rows, min([cut - 1, *(min(one.positions) for one in noises if one)]))
        output = self.adapter.run(rest, kv=kv, hooks=self._noise(noises, shared), until=until)
        kv = self.adapter.read_cache(output.cache)[: None if until is None else until + 1]
        return kv, list(map(distinct.index, keys))

    def _forward(
        self, passes: Sequence[Pass], cut: int, depth: int | None, reading: Hooks, **ending: Any
    ) -> Any:
        kv, owners = self._prefixes(passes, cut, depth)
        edits = self._noise([one.noise for one in passes], cut)
        edits += hooks_for([one.edit for one in passes], cut, [len(passes)] * self.adapter.n_layers)
        tokens = pad([self._tokens(one)[cut:] for one in passes])
        return self.adapter.run(tokens, kv=kv, owners=owners, hooks=edits + reading, **ending).logits


class WholeRows(PrefixRows):
    """Rows of one length, from position 0 and with no padding, so that a user's hook can count from either end."""

    name = "whole rows"

    def declines(self, length: int, passes: Sequence[Pass], readout: Readout | None) -> str | None:
        return None

    def batches(self, rows: Sequence[Ids], cuts: Sequence[int] = (), **_: int) -> Iterator[list[int]]:
        for group in alike(map(len, rows)):
            size = max(self.budget // len(rows[group[0]]), 1)
            yield from (group[first : first + size] for first in range(0, len(group), size))

    def _tokens(self, one: Pass) -> tuple[int, ...]:
        return one.tokens

    def _cut(self, rows: Sequence[Ids], at_most: int, own: bool = False) -> int:
        return 0
