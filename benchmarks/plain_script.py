"""The engine's work in plain transformers: SDPA, large sorted batches, and the prefix that all rows share cached.

It is given the engine's inputs for free. It cannot show a pattern or take a gradient on one, since SDPA has none.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from contenders import Prefix, padded
from torch import Tensor

from anchorlens.engine.passes import Block, Overwrite, Pass, noise_hooks
from anchorlens.engine.readouts import Activations, LogProbability, ProbeLogit, Readout
from anchorlens.engine.rows import shared_length


class _Read(Exception):
    """Ends a pass after the last layer that is read."""


class PlainScript:
    """A batch has at most `budget` tokens, of which a cached one counts an eighth."""

    def __init__(self, model, budget: int) -> None:
        self.model = model
        self.layers = model.model.layers
        self.budget = budget
        self.embedding_std = float(model.model.embed_tokens.weight.float().std())

    def generate(self, prompts: Sequence[list[int]], n_tokens: int) -> list[list[int]]:
        responses = {}
        prefix = Prefix(self.model, prompts[0][: min(shared_length(prompts), min(map(len, prompts)) - 1)])
        # Only the first step has many tokens for each row.
        for batch in self._batches(prompts, len(prefix)):
            state = self.begin(prefix, [prompts[index] for index in batch])
            steps = []
            for _ in range(n_tokens):
                state = self.step(*state)
                steps.append(state[0])
                if (state[0] == self.model.config.eos_token_id).all():
                    break
            responses.update(zip(batch, torch.cat(steps, dim=1).tolist(), strict=True))
        return [responses[index] for index in range(len(prompts))]

    def begin(self, prefix: Prefix, prompts: Sequence[list[int]]) -> tuple:
        rest = padded([prompt[len(prefix) :] for prompt in prompts], "left").to(self.model.device)
        mask = torch.cat([rest.new_ones(len(rest), len(prefix)), rest >= 0], dim=1)
        positions = (mask.cumsum(1) - 1)[:, len(prefix) :].clamp(min=0)
        return rest.clamp(min=0), mask, positions, prefix.cache(len(prompts))

    def step(self, tokens: Tensor, mask: Tensor, positions: Tensor, cache) -> tuple:
        output = self.model(
            tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
        )
        mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
        return output.logits.argmax(-1), mask, positions[:, -1:] + 1, output.past_key_values

    @staticmethod
    def takes(passes: Sequence[Pass], readout: Readout) -> bool:
        edits = [pass_.edit for pass_ in passes if pass_.edit]
        are_plain = all(isinstance(edit, Overwrite) or getattr(edit, "mode", "") == "mask" for edit in edits)
        return are_plain and type(readout) in (Activations, ProbeLogit, LogProbability)

    def run(self, passes: Sequence[Pass], readout: Readout) -> list[Tensor]:
        rows = [list(pass_.needed) for pass_ in passes]
        prefix = Prefix(self.model, rows[0][: min(shared_length(rows), *(pass_.start for pass_ in passes))])
        values = self._donors_values(passes)
        results = {}
        for batch in self._batches(rows, len(prefix)):
            readings = self._read([passes[index] for index in batch], readout, prefix, values)
            results.update(zip(batch, readings, strict=True))
        return [results[index] for index in range(len(passes))]

    def _batches(self, rows: Sequence[list[int]], cached: int) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
            if batch and (len(batch) + 1) * (len(rows[index]) - cached + cached // 8) > self.budget:
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _donors_values(self, passes: Sequence[Pass]) -> dict:
        """By site and donor's pass, as [layer, position, d_model]."""
        edits = [pass_.edit for pass_ in passes if isinstance(pass_.edit, Overwrite)]
        values = {}
        for site in {edit.site for edit in edits}:
            donors = list(
                {edit.values for edit in edits if edit.site == site and isinstance(edit.values, Pass)}
            )
            if donors:
                values[site] = dict(zip(donors, self.run(donors, Activations(site)), strict=True))
        return values

    def _read(self, passes: list[Pass], readout: Readout, prefix: Prefix, values: dict) -> list[Tensor]:
        cut = len(prefix)
        tokens = padded([pass_.needed[cut:] for pass_ in passes], "right").clamp(min=0).to(self.model.device)
        cells = [(row, position - cut) for row, pass_ in enumerate(passes) for position in pass_.read]
        rows, columns = torch.tensor(cells, device=tokens.device).T
        layers = (
            [] if isinstance(readout, LogProbability) else sorted(readout.layers or range(len(self.layers)))
        )
        kept = []

        def keep(module, inputs, output) -> None:
            kept.append(_first(output)[rows, columns])
            if len(kept) == len(layers):
                raise _Read

        with ExitStack() as hooks, suppress(_Read):
            self._add_edits(hooks, passes, cut, cut + tokens.shape[1], values)
            for layer in layers:
                hooks.enter_context(self._module(layer, readout.site).register_forward_hook(keep))
            final = self.model.model(tokens, past_key_values=prefix.cache(len(passes)), use_cache=bool(cut))[
                0
            ]
        counts = [len(pass_.read) for pass_ in passes]
        if isinstance(readout, LogProbability):
            following = [pass_.tokens[position + 1] for pass_ in passes for position in pass_.read]
            logprobs = self.model.lm_head(final[rows, columns]).float().log_softmax(-1)
            return [
                part.sum() for part in logprobs[range(len(cells)), following].cpu().double().split(counts)
            ]
        by_pass = torch.stack(kept).cpu().split(counts, dim=1)
        if type(readout) is Activations:
            return list(by_pass)
        targets = [pass_.target for pass_ in passes]
        return [
            states[layers.index(target.layer), 0].double() @ target.weight.double() + target.bias
            for states, target in zip(by_pass, targets, strict=True)
        ]

    def _add_edits(self, hooks: ExitStack, passes: list[Pass], cut: int, length: int, values: dict) -> None:
        for _, add in noise_hooks([pass_.noise for pass_ in passes], cut, lambda: self.embedding_std):
            embedding = self.model.model.embed_tokens
            hooks.enter_context(embedding.register_forward_hook(lambda *given, add=add: add(given[2], None)))
        masks = {}  # layers with the same edits share one
        for layer, block in enumerate(self.layers):
            edits = [
                (row, pass_.edit)
                for row, pass_ in enumerate(passes)
                if pass_.edit and (pass_.edit.layers is None or layer in pass_.edit.layers)
            ]
            if blocks := tuple((row, edit) for row, edit in edits if isinstance(edit, Block)):
                key = (blocks, layer if any(edit.heads for _, edit in blocks) else None)
                if key not in masks:
                    masks[key] = self._mask(blocks, layer, len(passes), cut, length)
                use_mask = partial(_with_mask, masks[key])
                hooks.enter_context(block.self_attn.register_forward_pre_hook(use_mask, with_kwargs=True))
            for row, edit in edits:
                if isinstance(edit, Overwrite):
                    source = values[edit.site][edit.values] if isinstance(edit.values, Pass) else edit.values
                    patch = partial(_overwrite, row, [at - cut for at in edit.positions], source[layer])
                    hooks.enter_context(self._module(layer, edit.site).register_forward_hook(patch))

    def _mask(self, blocks: tuple, layer: int, batch: int, cut: int, length: int) -> Tensor:
        n_heads = self.model.config.num_attention_heads if any(edit.heads for _, edit in blocks) else 1
        keys = torch.zeros(batch, 1, 1, length, dtype=torch.bool)
        queries = torch.zeros(batch, 1, length, 1, dtype=torch.bool)
        heads = torch.zeros(batch, n_heads, 1, 1, dtype=torch.bool)
        for row, edit in blocks:
            keys[row, ..., list(edit.keys)] = True
            queries[row, :, list(edit.queries) if edit.queries else slice(None)] = True
            heads[row, [head for at, head in edit.heads if at == layer] if edit.heads else slice(None)] = True
        keys, queries, heads = (marks.to(self.model.device) for marks in (keys, queries[:, :, cut:], heads))
        positions = torch.arange(length, device=self.model.device)
        distance = positions[cut:, None] - positions
        return (distance == 0) | ((distance > 0) & ~(keys & queries & heads))

    def _module(self, layer: int, site: str):
        block = self.layers[layer]
        return {"resid_post": block, "attn_out": block.self_attn, "mlp_out": block.mlp}[site]


def _first(output) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _with_mask(mask: Tensor, module, inputs: tuple, options: dict) -> tuple:
    return inputs, options | {"attention_mask": mask}


def _overwrite(row: int, columns: list[int], values: Tensor, module, inputs, output) -> None:
    _first(output)[row, columns] = values[: len(columns)].to(_first(output))
