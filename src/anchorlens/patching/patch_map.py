"""Activation patching for a single prompt, by layer and position or by layer and head."""

import math
import warnings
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
_PREFIX_SHOWN = 4  # tokens before the question or the first difference


class AnswerMetric(NamedTuple):
    """What is read off the logits that predict the answer's tokens at `positions`."""

    name: str
    readout: Readout
    positions: tuple[int, ...]


def choose_metric(
    tokenizer: Any, example: Example, against: str | None, metric: Callable[[Tensor], Any] | None
) -> AnswerMetric:
    """The user's metric, or the logit difference `against` another answer, or else the answer's probability."""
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
    before_answer = Tokens(to_text(tokenizer, example.token_ids[: answer[0]]), [], [])
    answer_ids = example.token_ids[answer[0] : answer[-1] + 1]
    rival_ids = continue_prompt(tokenizer, before_answer, against).ids
    first_differing = shared_length([answer_ids, rival_ids])
    if first_differing == min(len(answer_ids), len(rival_ids)):
        raise AnchorlensError(f"No token tells {against!r} from the answer: one of them opens the other.")
    answer_token = answer_ids[first_differing]
    rival_token = rival_ids[first_differing]
    difference = Metric(lambda logits: logits[answer_token] - logits[rival_token])
    return AnswerMetric("logit difference", difference, (answer[0] + first_differing,))


def align(
    prompt: Sequence[int], donor: Sequence[int], prompt_labels: list[str], donor_labels: list[str]
) -> dict[int, int]:
    """The donor's position for each position of the prompt, from the first that differs.

    Prompts of one length align position by position. Otherwise their common ending aligns, and so does the last
    token of the part that differs, which is where a model gathers a subject. The rest of that part has no match.
    """
    prefix_length = shared_length([prompt, donor])
    shift = len(donor) - len(prompt)
    if shift == 0:
        return {position: position for position in range(prefix_length, len(prompt))}
    suffix_length = shared_length([prompt[prefix_length:][::-1], donor[prefix_length:][::-1]])
    if suffix_length == 0:
        raise AnchorlensError(
            f"The donor has {len(donor)} tokens and the prompt {len(prompt)}, and they end differently "
            f"({donor_labels[-1]!r} and {prompt_labels[-1]!r}), so their positions cannot be aligned. "
            "Choose a donor that differs only in its subject."
        )
    first_aligned = len(prompt) - suffix_length
    # If one is only the other with tokens put in, no two differing tokens face each other.
    if prefix_length + suffix_length < min(len(prompt), len(donor)):
        first_aligned -= 1
    return {position: position + shift for position in range(first_aligned, len(prompt))}


class _Place(NamedTuple):
    """The position that an activation is read at, and the one that it is written to."""

    source: int
    target: int


@dataclass(frozen=True)
class _Exchange:
    """Activations of `source` go into each of `runs`."""

    runs: list[Pass]
    source: tuple[int, ...] | None  # None is zeros
    places: dict[int, _Place]  # by position in the prompt
    same_until: int  # before this position the two are equal, and a patch changes nothing
    shown_from: int


class PatchMap:
    """The donor's activations, or zeros, in the prompt's run. To `restore` is to put the prompt's into the donor's run,
    or with no donor into runs with noise on the subject.
    """

    def __init__(
        self, engine: Engine, example: Example, site: HookSite, metric: AnswerMetric, progress: Progress
    ) -> None:
        self.engine = engine
        self.example = example
        self.site = site
        self.metric = metric
        self.progress = progress
        self.prompt = example.token_ids[: example.prompt_length]
        self.layers = range(engine.adapter.n_layers)
        self.labels = token_labels(engine.adapter.tokenizer, self.prompt)
        self.question_start = min(example.question_positions, default=1)

    def table(
        self, donor: Sequence[int] | None, restore: bool, positions: Sequence[int] | None
    ) -> pd.DataFrame:
        clean = self._answer_pass(self.prompt)
        if donor is not None:
            exchange = self._with_donor(clean, donor, restore)
        elif restore:
            exchange = self._with_noise(clean)
        else:
            exchange = self._with_zeros(clean, positions)
        shown = range(exchange.shown_from, len(self.prompt)) if positions is None else positions
        patched = [position for position in shown if position in exchange.places]
        is_own_donor = donor is not None and tuple(donor) == self.prompt
        if is_own_donor and self.site not in HEAD_SITES:  # a common check, which gives exactly 0
            warnings.warn(
                "The donor has the prompt's own tokens, so no patch changes anything.", stacklevel=3
            )
        elif not patched:
            raise AnchorlensError(
                "There is nothing to patch: at these positions the runs are equal, or do not align."
            )
        if self.site in HEAD_SITES:
            table = self._by_head(exchange, patched)
        else:
            table = self._by_position(exchange, patched, shown)
        if restore:
            [clean_score] = self._scores([clean], [])
            table["clean"] = clean_score
        return table

    def _with_zeros(self, clean: Pass, positions: Sequence[int] | None) -> _Exchange:
        patched = positions or range(self.question_start, len(self.prompt))
        places = {position: _Place(position, position) for position in patched}
        return _Exchange([clean], None, places, same_until=0, shown_from=self.question_start)

    def _with_noise(self, clean: Pass) -> _Exchange:
        subject = noised_positions(replace(self.example, probe_position=len(self.prompt) - 1))
        subject = subject or self.example.question_positions
        if not subject:
            raise AnchorlensError("This prompt has no subject to add noise to.")
        runs = [replace(clean, noise=Noise(subject, _NOISE, seed)) for seed in range(_DRAWS)]
        places = {position: _Place(position, position) for position in range(subject[0], len(self.prompt))}
        return _Exchange(runs, self.prompt, places, same_until=subject[0], shown_from=self.question_start)

    def _with_donor(self, clean: Pass, donor: Sequence[int], restore: bool) -> _Exchange:
        if self.site == "pattern" and len(donor) != len(self.prompt):
            raise AnchorlensError(
                f"A pattern needs a donor of the prompt's length, which is {len(self.prompt)} tokens and not "
                f"{len(donor)}."
            )
        in_donor = align(self.prompt, donor, self.labels, token_labels(self.engine.adapter.tokenizer, donor))
        same_until = shared_length([self.prompt, donor])
        shown_from = max(min(self.question_start, same_until) - _PREFIX_SHOWN, 0)
        if restore:
            places = {position: _Place(source=position, target=in_donor[position]) for position in in_donor}
            return _Exchange([self._answer_pass(donor)], self.prompt, places, same_until, shown_from)
        places = {position: _Place(source=in_donor[position], target=position) for position in in_donor}
        return _Exchange([clean], tuple(donor), places, same_until, shown_from)

    def _by_position(self, exchange: _Exchange, patched: list[int], shown: Sequence[int]) -> pd.DataFrame:
        activations = self._source_activations(exchange, patched)
        index_of = {position: index for index, position in enumerate(patched)}
        [unpatched_score] = self._scores(exchange.runs, [])
        rows = []
        with self.progress.bar("Patching", len(patched), "position") as bar:
            for position in shown:
                before = unpatched_score
                if position in index_of:
                    by_layer = dict(enumerate(activations[:, [index_of[position]]]))
                    edit = Overwrite(self.site, (exchange.places[position].target,), by_layer)
                    before, *after = self._scores(exchange.runs, in_windows(edit, windows(self.layers, 1)))
                    bar.update()
                elif position < exchange.same_until:
                    after = [unpatched_score] * len(self.layers)
                else:  # it has no counterpart in the donor
                    after = [math.nan] * len(self.layers)
                label = self.labels[position]
                rows += [(layer, position, label, before, after[layer]) for layer in self.layers]
        return pd.DataFrame(rows, columns=["layer", "position", "token", "before", "after"])

    def _by_head(self, exchange: _Exchange, patched: list[int]) -> pd.DataFrame:
        activations = self._source_activations(exchange, patched)
        targets = tuple(exchange.places[position].target for position in patched)
        heads = range(activations.shape[2])
        rows = []
        with self.progress.bar("Patching", len(self.layers), "layer") as bar:
            for layer in self.layers:
                edits = [
                    Overwrite(self.site, targets, {layer: activations[layer]}, (head,), layers=(layer,))
                    for head in heads
                ]
                before, *after = self._scores(exchange.runs, edits)
                rows += [(layer, head, before, after[head]) for head in heads]
                bar.update()
        return pd.DataFrame(rows, columns=["layer", "head", "before", "after"])

    def _answer_pass(self, prompt: Sequence[int]) -> Pass:
        """The pass that reads the example's answer after `prompt`, which may be the donor's."""
        response = self.example.token_ids[len(self.prompt) :]
        shift = len(prompt) - len(self.prompt)
        answer_positions = tuple(position + shift for position in self.metric.positions)
        example = replace(self.example, token_ids=(*prompt, *response), answer_positions=answer_positions)
        answer_pass = Measure(self.layers).ask(example)
        n_ctx = self.engine.adapter.n_ctx
        if len(answer_pass.tokens) > n_ctx:
            raise AnchorlensError(
                f"The donor and the answer do not fit the model's context of {n_ctx} tokens."
            )
        return answer_pass

    def _source_activations(
        self, exchange: _Exchange, patched: Sequence[int]
    ) -> Float[Tensor, "layer pos *feature"]:
        sources = tuple(exchange.places[position].source for position in patched)
        source_pass = Pass(exchange.source or self.prompt, read=sources)
        if self.site == "pattern":
            [patterns] = self.engine.run([source_pass], Attention(layers=self.layers))
            activations = patterns.transpose(1, 2)
        else:
            [activations] = self.engine.run([source_pass], Activations(self.site, layers=self.layers))
        return activations if exchange.source else torch.zeros_like(activations)

    def _scores(self, runs: Sequence[Pass], edits: Sequence[Edit]) -> list[float]:
        """The mean over the runs with no edit, and then with each."""
        scores = compare(self.engine, runs, [edits] * len(runs), self.metric.readout)
        if isinstance(self.metric.readout, LogProbability):
            scores = scores.exp()
        return scores.mean(0).tolist()
