"""The layer sweep: a route for sequences under edits in different layers, in a single pass.

The first rows have no edit, and each edit has a row of its own. What an edit cannot change is computed once: the
tokens before its first position come from a KV cache, and its row joins the batch, as a copy of its sequence's
clean row, only at its first layer.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.engine.passes import Block, Overwrite, Pass, alike, hooks_for
from anchorlens.engine.readouts import FromLogits, Readout
from anchorlens.engine.rows import PrefixRows, pad, shared_length
from anchorlens.hooks.wiring import Hooks, hook_name

_LONG_PREFIX = 64


class _Job(NamedTuple):
    """Some of one sequence's passes, by index. Those that are `edited` all start at `cut`."""

    clean: Pass
    cut: int
    plain: list[int]
    edited: list[int]


class LayerSweep(PrefixRows):
    name = "layer sweep"

    def declines(self, length: int, passes: Sequence[Pass], readout: Readout | None) -> str | None:
        edits = [one.edit for one in passes if one.edit]
        by_layer = all(isinstance(edit, Block | Overwrite) and edit.layers for edit in edits)
        # For other passes it would be no faster, so there is nothing to explain.
        return None if by_layer and 0 < len(edits) < len(passes) else ""

    def run(self, passes: Sequence[Any], readout: Readout) -> list[Tensor]:
        read = [] if isinstance(readout, FromLogits) else readout.layers or [0]
        joins = {index: min([*one.edit.layers, *read]) for index, one in enumerate(passes) if one.edit}
        batches, found = list(self._together(list(self._jobs(passes, joins)))), dict[int, Tensor]()
        for jobs in self.meter.over(batches, lambda jobs: sum(self._size(job, job) for job in jobs)):
            late = sorted((joins[index], row, index) for row, job in enumerate(jobs) for index in job.edited)
            layers, copied, indices = zip(*late, strict=True)
            rows = [*(job.clean for job in jobs), *(passes[index] for index in indices)]
            forward = partial(self._sweep, rows, layers, copied, jobs[0].cut, readout.until)
            scores = readout.read(rows, jobs[0].cut, forward)
            found.update(zip(indices, scores[len(jobs) :], strict=True))
            found.update({index: scores[row] for row, job in enumerate(jobs) for index in job.plain})
        return [found[index] for index in range(len(passes))]

    def _jobs(self, passes: Sequence[Pass], joins: dict[int, int]) -> Iterator[_Job]:
        for group in alike(one.sequence for one in passes):
            clean, plain = replace(passes[group[0]], edit=None), [at for at in group if at not in joins]
            edited = sorted(joins.keys() & group, key=joins.__getitem__)
            # All rows share the noise, so it can be cached.
            cuts = [replace(passes[index], noise=None).start for index in edited]
            for own in alike(cuts):
                job = _Job(clean, cuts[own[0]], plain, [])
                size = max(self.budget // self._size(job, job), 1)
                for first in range(0, len(own), size):
                    yield job._replace(edited=[edited[at] for at in own[first : first + size]])

    def _size(self, job: _Job, longest: _Job) -> int:
        """A job's cost in a batch, as in `batches`. Half of its edited rows are there on average."""
        return (2 + len(job.edited)) * (len(longest.clean.needed) - job.cut + job.cut // 8) // 2

    def _together(self, jobs: list[_Job]) -> Iterator[list[_Job]]:
        """Batches of jobs with one cut. A long prefix of a job's own is worth keeping, so its jobs go one by one."""
        shared, batch = shared_length([job.clean.tokens for job in jobs]), list[_Job]()
        alone = [job for job in jobs if job.cut > shared + _LONG_PREFIX]
        # In token order, and with late edits first, each prefix is mostly or wholly a part of the previous one.
        yield from ([job] for job in sorted(alone, key=lambda job: (job.clean.tokens, -job.cut)))
        others = [job for job in jobs if job.cut <= shared + _LONG_PREFIX]
        for job in sorted(others, key=lambda job: (-job.cut, len(job.clean.needed))):
            if batch and (
                job.cut != batch[0].cut or sum(self._size(one, job) for one in [*batch, job]) > self.budget
            ):
                yield batch
                batch = []
            batch.append(job)
        yield from [batch] if batch else []

    def _sweep(
        self,
        rows: list[Pass],
        joins: Sequence[int],
        copied: Sequence[int],
        cut: int,
        depth: int | None,
        reading: Hooks,
        **ending: Any,
    ) -> Any:
        """`joins` and `copied` give each edited row's first layer and its clean row."""
        clean = rows[: len(rows) - len(joins)]
        rows_at = [len(clean) + bisect_right(joins, layer) for layer in range(self.adapter.n_layers)]
        kv, prefix_of = self._prefixes(clean, cut, depth)
        tokens, source = pad([one.needed[cut:] for one in clean]), [*range(len(clean)), *copied]
        # The model sizes its mask by the tokens, and only a mask of one row fits a batch that grows.
        start = self.adapter.embed(tokens, kv, self._noise([one.noise for one in clean], cut))
        edits: Hooks = [(hook_name(0, "resid_pre"), lambda _, hook: start)]
        edits += [(hook_name(layer, "resid_pre"), _grow(source[: rows_at[layer]])) for layer in set(joins)]
        edits += hooks_for([row.edit for row in rows], cut, rows_at)
        owners = [prefix_of[row] for row in source]
        return self.adapter.run(tokens[:1], kv=kv, owners=owners, hooks=edits + reading, **ending).logits


def _grow(source: list[int]) -> Callable[..., Tensor]:
    def grow(residual: Float[Tensor, "row pos d_model"], hook: Any) -> Tensor:
        return torch.cat([residual, residual[source[len(residual) :]]])

    return grow
