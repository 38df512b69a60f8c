"""Activation patching for a single prompt, by layer and position or by layer and head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import Example
from anchorlens.core.progress import Progress
from anchorlens.core.settings import HEAD_SITES, HookSite
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Edit, Noise, Overwrite, Pass
from anchorlens.engine.readouts import Activations, Attention, LogProbability, Metric, Readout
from anchorlens.engine.rows import shared_length
from anchorlens.patching.causal_trace import noised_positions
from anchorlens.patching.measure import Measure, compare, in_windows, windows
from anchorlens.text.positions import Tokens, to_text, token_labels
from anchorlens.text.prompts import continue_prompt

_DRAWS = 5
_NOISE = 3.0  # standard deviations of the embeddings


class AnswerMetric(NamedTuple):
    """What is read off the logits that predict the answer's tokens at `positions`."""

    name: str
    readout: Readout
    positions: tuple[int, ...]


def choose_reading(
    tokenizer: Any, example: Example, against: str | None, metric: Callable[[Tensor], Any] | None
) -> AnswerMetric:
    answer = example.answer_positions
    if metric is not None:
        if against is not None or not callable(metric):
            raise AnchorlensError(
                "metric is a function from logits to a number. For a logit difference, give only against=."
            )
        return AnswerMetric("metric", Metric(metric), answer[:1])
    if against is None:
        return AnswerMetric("probability", LogProbability(), answer)
    if not isinstance(against, str) or not against.strip():
        raise AnchorlensError(f"against must be another answer, as text, not {against!r}.")
    before = Tokens(to_text(tokenizer, example.token_ids[: answer[0]]), [], [])
    own, rival = (
        example.token_ids[answer[0] : answer[-1] + 1],
        continue_prompt(tokenizer, before, against).ids,
    )
    if (step := shared_length([own, rival])) == min(len(own), len(rival)):
        raise AnchorlensError(f"No token tells {against!r} from the answer: one of them opens the other.")
    difference = Metric(lambda logits: logits[own[step]] - logits[rival[step]])
    return AnswerMetric("logit difference", difference, (answer[0] + step,))


def align(own: Sequence[int], donor: Sequence[int], labels: tuple[list[str], list[str]]) -> dict[int, int]:
    """The donor's position for each of our positions, from the first that differs.

    Prompts of one length align position by position. Otherwise their common ending aligns, and so does the last
    token of the part that differs, which is where a model gathers a subject. The rest of that part has no match.
    """
    start = shared_length([own, donor])
    shift = len(donor) - len(own)
    if shift == 0:
        return {position: position for position in range(start, len(own))}
    ending = shared_length([own[start:][::-1], donor[start:][::-1]])
    if ending == 0:
        raise AnchorlensError(
            f"The donor has {len(donor)} tokens and the prompt {len(own)}, and they end differently "
            f"({labels[1][-1]!r} and {labels[0][-1]!r}), so their positions cannot be aligned. "
            "Choose a donor that differs only in its subject."
        )
    both_differ = min(len(own), len(donor)) - ending > start
    return {position: position + shift for position in range(len(own) - ending - both_differ, len(own))}


@dataclass(frozen=True)
class _Exchange:
    """Activations of `source` go into each of `runs`. `places` maps a prompt position to its place in the two."""

    runs: list[Pass]
    source: tuple[int, ...] | None  # None is zeros
    places: dict[int, tuple[int, int]]
    same_until: int  # before this position the two are equal, and a patch changes nothing
    shown_from: int


class PatchMap:
    """The donor's activations, or zeros, in the prompt's run. To `restore` is to put the prompt's into the donor's run,
    or with no donor into runs with noise on the subject.
    """

    def __init__(
        self, engine: Engine, example: Example, site: HookSite, reading: AnswerMetric, progress: Progress
    ) -> None:
        self.engine, self.site, self.reading, self.progress = engine, site, reading, progress
        self.example, self.prompt = example, example.token_ids[: example.prompt_length]
        self.layers, self.labels = (
            range(engine.adapter.n_layers),
            token_labels(engine.adapter.tokenizer, self.prompt),
        )

    def table(
        self, donor: Sequence[int] | None, restore: bool, positions: Sequence[int] | None
    ) -> pd.DataFrame:
        exchange = self._exchange(donor, restore, positions)
        shown = range(exchange.shown_from, len(self.prompt)) if positions is None else positions
        table = (self._by_head if self.site in HEAD_SITES else self._by_position)(exchange, shown)
        return table.assign(clean=self._scores([self._ask(self.prompt)], [])[0]) if restore else table

    def _exchange(
        self, donor: Sequence[int] | None, restore: bool, positions: Sequence[int] | None
    ) -> _Exchange:
        own, clean = self.prompt, self._ask(self.prompt)
        first = min(self.example.question_positions, default=1)
        if donor is None and not restore:
            return _Exchange(
                [clean], None, {at: (at, at) for at in positions or range(first, len(own))}, 0, first
            )
        if donor is None:
            subject = noised_positions(replace(self.example, probe_position=len(own) - 1))
            subject = subject or self.example.question_positions
            runs = [replace(clean, noise=Noise(subject, _NOISE, seed)) for seed in range(_DRAWS)]
            return _Exchange(
                runs, own, {at: (at, at) for at in range(subject[0], len(own))}, subject[0], first
            )
        if self.site == "pattern" and len(donor) != len(own):
            raise AnchorlensError(
                f"A pattern needs a donor of the prompt's length, which is {len(own)} tokens and not {len(donor)}."
            )
        matched = align(own, donor, (self.labels, token_labels(self.engine.adapter.tokenizer, donor)))
        shared = shared_length([own, donor])
        opening = max(min(first, shared) - 4, 0)  # of a long shared prefix, only the last tokens
        if restore:
            return _Exchange(
                [self._ask(donor)], own, {at: (at, to) for at, to in matched.items()}, shared, opening
            )
        return _Exchange([clean], tuple(donor), {at: (to, at) for at, to in matched.items()}, shared, opening)

    def _by_position(self, exchange: _Exchange, shown: Sequence[int]) -> pd.DataFrame:
        chosen, rows = [at for at in shown if at in exchange.places], []
        values, [plain] = self._values(exchange, chosen), self._scores(exchange.runs, [])
        with self.progress.bar("Patching", len(chosen), "position") as bar:
            for at in shown:
                before, after = plain, [plain if at < exchange.same_until else math.nan] * len(self.layers)
                if at in chosen:
                    own = dict(enumerate(values[:, [chosen.index(at)]]))
                    edit = Overwrite(self.site, exchange.places[at][1:], own)
                    before, *after = self._scores(exchange.runs, in_windows(edit, windows(self.layers, 1)))
                    bar.update()
                rows += [(layer, at, self.labels[at], before, after[layer]) for layer in self.layers]
        return pd.DataFrame(rows, columns=["layer", "position", "token", "before", "after"])

    def _by_head(self, exchange: _Exchange, shown: Sequence[int]) -> pd.DataFrame:
        if not (chosen := [at for at in shown if at in exchange.places]):
            raise AnchorlensError(
                "There is nothing to patch: at these positions the runs are equal, or do not align."
            )
        values, rows = self._values(exchange, chosen), []
        targets, heads = tuple(exchange.places[at][1] for at in chosen), range(values.shape[2])
        with self.progress.bar("Patching", len(self.layers), "layer") as bar:
            for layer in self.layers:
                edits = [
                    Overwrite(self.site, targets, {layer: values[layer]}, (head,), layers=(layer,))
                    for head in heads
                ]
                before, *after = self._scores(exchange.runs, edits)
                rows += [(layer, head, before, after[head]) for head in heads]
                bar.update()
        return pd.DataFrame(rows, columns=["layer", "head", "before", "after"])

    def _ask(self, prompt: Sequence[int]) -> Pass:
        """The pass that reads our own answer after `prompt`."""
        shift, response = len(prompt) - len(self.prompt), self.example.token_ids[len(self.prompt) :]
        moved = tuple(at + shift for at in self.reading.positions)
        asked = Measure(self.layers).ask(
            replace(self.example, token_ids=(*prompt, *response), answer_positions=moved)
        )
        if len(asked.tokens) > (longest := self.engine.adapter.n_ctx):
            raise AnchorlensError(
                f"The donor and the answer do not fit the model's context of {longest} tokens."
            )
        return asked

    def _values(self, exchange: _Exchange, chosen: Sequence[int]) -> Float[Tensor, "layer pos *feature"]:
        source = Pass(exchange.source or self.prompt, read=tuple(exchange.places[at][0] for at in chosen))
        if self.site == "pattern":
            found = self.engine.run([source], Attention(layers=self.layers))[0].transpose(1, 2)
        else:
            [found] = self.engine.run([source], Activations(self.site, layers=self.layers))
        return found if exchange.source else torch.zeros_like(found)

    def _scores(self, runs: Sequence[Pass], edits: Sequence[Edit]) -> list[float]:
        """The mean over the runs with no edit, and then with each."""
        found = compare(self.engine, runs, [edits] * len(runs), self.reading.readout)
        return (found.exp() if isinstance(self.reading.readout, LogProbability) else found).mean(0).tolist()
