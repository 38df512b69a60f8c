"""Interventions: frozen values that turn an example into a pass.

Knockout, token patching and answer-only are from Luo et al., "Two Pathways to Truthfulness" (arXiv:2601.07422).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from itertools import accumulate, chain, product
from typing import Any, Literal, Protocol, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, Skip, check_choice
from anchorlens.core.example import Example, span_names
from anchorlens.core.settings import (
    MODES,
    SITES,
    Mode,
    Settings,
    Site,
    Source,
    Span,
    check_integer,
    settle,
)
from anchorlens.engine.passes import Block, Overwrite, Pass
from anchorlens.hooks.wiring import as_list
from anchorlens.pipeline.donors import Donors, stretch, swap_donors
from anchorlens.pipeline.tasks import probed_pass

Spans = Span | Sequence[Span]
Layers = int | Iterable[int] | None
Apply = Callable[[Example], Pass]
Replacements = list[tuple[list[int], list[int]]]  # each run of positions, with the tokens that take its place

WRONG_ANSWER = "the answer is wrong"
NOT_READ = "no layer after the edit carries it to what the probe reads"

_SITES_IN_ORDER = ("attn_out", "mlp_out", "resid_post")  # as a block computes them
# Where two spans are the same tokens, a swap takes the donor's for the one that comes first here.
_SWAP_ORDER = (
    "whole_question",
    "context",
    "answer",
    "subject",
    "property",
    "random",
    "restated",
    "last_prompt_token",
)


class Examples(Protocol):
    """What an intervention may ask of the `ExampleSet` that it is bound to."""

    @property
    def examples(self) -> list[Example]: ...
    @property
    def whole(self) -> "Examples": ...
    @property
    def settings(self) -> Settings: ...
    @property
    def model(self) -> dict[str, Any]: ...
    @property
    def n_layers(self) -> int: ...
    @property
    def is_generating(self) -> bool: ...
    def patch_donors(self, span: Spans) -> Donors: ...
    def mean(self, site: Site, span: Spans) -> Float[Tensor, "layer 1 d_model"]: ...


@dataclass(frozen=True)
class Intervention:
    """The clean pass. A subclass adds fields, which are what run.json records of it."""

    @property
    def label(self) -> str:
        """What it does, in words."""
        return "No intervention"

    @property
    def shard_prefix(self) -> str | None:
        """The first part of its shards' names in the cache, if they need one of their own."""
        return None

    @property
    def needs_probe(self) -> bool:
        return False

    @property
    def spans_of_response(self) -> list[str]:
        """Those that it edits, and that exist only once the model has answered."""
        edited = as_list(getattr(self, "span", ()))
        return [name for name in ("answer", "restated") if name in edited]

    def bind(self, examples: Examples) -> Apply:
        """Check the fields against the run. The result gives an example's pass, or raises `Skip`."""
        return lambda example: probed_pass(example, examples.settings.position)

    def describe(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "label": self.label, "fields": asdict(self)}


@dataclass(frozen=True)
class Knockout(Intervention):
    """Stops later tokens from attending to a span, as in `Knockout("subject", layers=range(6))`.

    Blocking some layers or heads does not remove the span: the others can still copy it forward.

    Attributes:
        span: "question" (the subject and the property), "subject", "property", "context", "answer",
            "last_prompt_token", "whole_question", "random" (the run's control tokens) or "restated" (the
            subject's copies in the response). Or a list of these.
        layers: Counted from 0. All by default.
        heads: Head numbers for each of `layers`, or (layer, head) pairs in place of `layers`. All by default.
        queries: The span, or spans, that may not look. By default every later token.
        mode: "mask" or "zero", as in `hooks.knockout`. By default the run's.
    """

    span: Spans = "question"
    _: KW_ONLY
    layers: Layers = None
    heads: int | Iterable[int] | Iterable[tuple[int, int]] | None = None
    queries: Spans | None = None
    mode: Mode | None = None

    def __post_init__(self) -> None:
        if self.mode is not None:
            check_choice("mode", self.mode, MODES)
        queries = None if self.queries is None else _spans(self.queries, "queries")
        heads = whole_numbers("heads", self.heads, pairs=self.layers is None)
        span = _spans(self.span)
        layers = whole_numbers("layers", self.layers)
        settle(self, span=span, layers=layers, heads=heads, queries=queries)

    @property
    def label(self) -> str:
        parts = [f"Knockout of {_words(self.span)}"]
        if self.layers is not None:
            parts.append(listed("layer", self.layers))
        if self.heads is not None:
            parts.append(listed("head", self.heads))
        if self.queries:
            parts.append(f"from {_words(self.queries)}")
        if self.mode:
            parts.append(f"{self.mode} mode")
        return ", ".join(parts)

    @property
    def spans_of_response(self) -> list[str]:
        """As queries, "answer" can stand for every generated token."""
        return [*super().spans_of_response, *(name for name in as_list(self.queries) if name == "restated")]

    def bind(self, examples: Examples) -> Apply:
        n_heads = examples.model["n_heads"]
        pairs: Any = self.heads or range(n_heads)
        if not isinstance(pairs[0], tuple):  # head numbers, which hold in each of the layers
            pairs = tuple(product(_layers(self.layers, examples), pairs))
        layers = _layers([layer for layer, _ in pairs], examples)
        for _, head in pairs:
            check_integer("A head", head, 0, n_heads - 1)
        # None stands for all of them, which lets the engine take its faster routes.
        blocked_layers = None if len(layers) == examples.n_layers else layers
        blocked_heads = None if len(pairs) == len(layers) * n_heads else pairs
        is_last_layer = _is_last_layer(layers, examples)

        def apply(example: Example) -> Pass:
            keys = tuple(
                position for position in _positions(example, self.span) if position < example.probe_position
            )
            queries = None if self.queries is None else _positions(example, self.queries)
            if not keys:
                raise Skip(f"nothing that is read comes after {_words(self.span)}")
            if self.queries and queries and queries[-1] <= keys[0]:
                raise Skip(f"no token of {_words(self.queries)} comes after {_words(self.span)}")
            if is_last_layer and queries and not _is_read(queries, example, examples):
                raise Skip(NOT_READ)
            mode = self.mode or examples.settings.mode
            block = Block(keys, mode, queries, layers=blocked_layers, heads=blocked_heads)
            return probed_pass(example, examples.settings.position, block)

        return apply


@dataclass(frozen=True)
class Patch(Intervention):
    """Replaces the activation at a span, in all of `layers` at once, as in `Patch("answer", site="mlp_out", layers=9)`.

    A patch of the probed site at the probed token overwrites what the probe reads, so its effect is a ceiling.

    Attributes:
        span: As for `Knockout`.
        site: "resid_post", "attn_out" or "mlp_out".
        layers: Counted from 0. All by default.
        source: "donor" (an example of the same fold whose verdict two thirds of the way up is the opposite,
            and whose span is as near in length as there is), "mean" (over the span's tokens in all patched
            examples) or "zero".
    """

    span: Spans = "question"
    _: KW_ONLY
    site: Site = "resid_post"
    layers: Layers = None
    source: Source = "donor"

    def __post_init__(self) -> None:
        check_choice("site", self.site, SITES)
        check_choice("source", self.source, get_args(Source))
        settle(self, span=_spans(self.span), layers=whole_numbers("layers", self.layers))

    @property
    def label(self) -> str:
        parts = [f"Patch of {_words(self.span)}", self.site]
        if self.layers is not None:
            parts.append(listed("layer", self.layers))
        parts.append(f"source: {self.source}")
        label = ", ".join(parts)
        if self.site == "resid_post" and "answer" in span_names(self.span):
            label += " (a ceiling)"
        return label

    def bind(self, examples: Examples, donors: Donors | None = None) -> Apply:
        layers = _layers(self.layers, examples)
        donors = donors or examples.patch_donors(self.span)
        patched_positions = self.positions(examples)
        if self.source == "mean":
            by_layer = examples.mean(self.site, self.span)
        else:
            by_layer = torch.zeros(examples.n_layers, 1, examples.model["d_model"])
        values = {layer: by_layer[layer] for layer in layers}

        def apply(example: Example) -> Pass:
            positions = patched_positions(example)
            source: Any = values
            if self.source == "donor":
                donor = donors(example)
                source = Pass(donor.probed_tokens(), read=stretch(donor.span(self.span), len(positions)))
            edit = Overwrite(self.site, positions, source, layers=layers)
            return probed_pass(example, examples.settings.position, edit)

        return apply

    def positions(self, examples: Examples) -> Callable[[Example], tuple[int, ...]]:
        """Gives the positions to patch, or raises `Skip` if the probe could read no change. It runs no pass."""
        is_last_layer = _is_last_layer(_layers(self.layers, examples), examples)
        read_site = "resid_post" if examples.is_generating else examples.settings.site
        feeds_read_site = _SITES_IN_ORDER.index(self.site) <= _SITES_IN_ORDER.index(read_site)
        is_own_mean = self.source == "mean" and _has_one_activation(examples.examples, self.span)

        def patched_positions(example: Example) -> tuple[int, ...]:
            positions = _positions(example, self.span)
            if is_last_layer and not (feeds_read_site and _is_read(positions, example, examples)):
                raise Skip(NOT_READ)
            if is_own_mean:
                raise Skip(
                    "the mean is of one token after one text, and so it is that token's own activation"
                )
            return positions

        return patched_positions


@dataclass(frozen=True)
class Swap(Intervention):
    """Puts other tokens in place of a span, as in `Swap("subject")`. Later tokens stay the same, but may move.

    The donor is a wrong answer on another subject. Its words may not fit the rest of the sentence.

    Attributes:
        span: As for `Knockout`. Each of several spans takes the donor's span of that name. One that lies inside
            another goes with that one.
        source: "donor", or "nothing" to drop the tokens.
        examples: "all", or only the "right" answers, as in the paper's token patching.
    """

    span: Spans = "question"
    _: KW_ONLY
    source: Literal["donor", "nothing"] = "donor"
    examples: Literal["all", "right"] = "all"

    def __post_init__(self) -> None:
        check_choice("source", self.source, ("donor", "nothing"))
        check_choice("examples", self.examples, ("all", "right"))
        settle(self, span=_spans(self.span))

    @property
    def label(self) -> str:
        action = "Swap" if self.source == "donor" else "Removal"
        label = f"{action} of {_words(self.span)}"
        if self.examples == "right":
            label += ", in right answers"
        return label

    def bind(self, examples: Examples) -> Apply:
        donors = swap_donors(examples.whole.examples, examples.settings.seed)

        def apply(example: Example) -> Pass:
            if self.examples == "right" and not example.correct:
                raise Skip(WRONG_ANSWER)
            donor = donors(example) if self.source == "donor" else None
            pieces = self._pieces(example, donor)
            tokens = tuple(chain(*pieces))
            if tokens == example.probed_tokens():
                raise Skip("the swap would change nothing")
            if len(tokens) > examples.model.get("n_ctx", len(tokens)):
                raise Skip("the new tokens would not fit the model's context")
            if examples.settings.position != "mean":
                return Pass(tokens)
            starts = [0, *accumulate(map(len, pieces))]
            read = [range(starts[position], starts[position + 1]) for position in example.span("answer")]
            return Pass(tokens, read=tuple(chain(*read)))

        return apply

    def swapped(self, example: Example, donor: Example | None) -> tuple[int, ...]:
        """The probed tokens with the donor's spans in place of the example's. With no donor the spans are dropped."""
        return tuple(chain(*self._pieces(example, donor)))

    def _pieces(self, example: Example, donor: Example | None) -> list[list[int]]:
        """What will stand at each position."""
        pieces = [[token] for token in example.probed_tokens()]
        names = set(span_names(self.span))
        if "question" in names:
            names |= {"subject", "property"}
        spans: list[Any] = [span for span in _SWAP_ORDER if span in names]
        replaced: set[int] = set()
        by_span = [_replacements(example, donor, span) for span in spans]
        for replacements in sorted(by_span, key=lambda replacements: -len(_covered(replacements))):
            positions = _covered(replacements)
            if positions <= replaced:
                continue
            if positions & replaced:
                raise Skip("two of the spans overlap, and neither holds the other")
            replaced |= positions
            for run, tokens in replacements:
                pieces[run[0] : run[-1] + 1] = [[] for _ in run]
                pieces[run[-1]] = tokens
        if not donor and "whole_question" in spans:
            # A token that the question shares with the template keeps the template's part.
            before = example.question_start - 1
            after = example.question_start + example.question_length
            for position, template_ids in ((before, example.opening_ids), (after, example.closing_ids)):
                if template_ids and position < example.probe_position and position not in replaced:
                    pieces[position] = list(template_ids)
        if not pieces[-1]:
            raise Skip("the probed token would be gone")
        return pieces


def _spans(spans: Spans, what: str = "span") -> Spans:
    names = tuple(dict.fromkeys(span_names(as_list(spans), what)))
    return names[0] if len(names) == 1 else names


def whole_numbers(name: str, given: Any, *, pairs: bool = False) -> tuple[Any, ...] | None:
    """Sorted whole numbers, or pairs of them. Their range is checked once the model is known."""
    if given is None:
        return None
    entries = [as_list(value) for value in as_list(given)]
    are_whole = all(isinstance(number, int) and not isinstance(number, bool) for number in chain(*entries))
    lengths = {len(entry) for entry in entries}
    if are_whole and lengths == {1}:
        return tuple(sorted({number for (number,) in entries}))
    if are_whole and pairs and lengths == {2}:
        return tuple(sorted({(layer, head) for layer, head in entries}))
    or_pairs = ", or (layer, head) pairs with no layers=" if name == "heads" else ""
    raise AnchorlensError(
        f"{name} must be one or more whole numbers counted from 0{or_pairs}, not {given!r}."
    )


def _layers(layers: Any, examples: Examples) -> tuple[int, ...]:
    """The given layers, checked and sorted, or all of them."""
    layers = layers or range(examples.n_layers)
    return tuple(sorted({check_integer("A layer", layer, 0, examples.n_layers - 1) for layer in layers}))


def _is_last_layer(layers: Sequence[int], examples: Examples) -> bool:
    """Then no later layer carries an edit from another position to the probed one."""
    return 0 < layers[0] == examples.n_layers - 1


def _is_read(positions: Sequence[int], example: Example, examples: Examples) -> bool:
    """Whether one of them is a probed token, or in generation a token that predicts the response."""
    if examples.is_generating:
        return positions[-1] >= example.prompt_length - 1
    return not set(positions).isdisjoint(example.read_positions(examples.settings.position))


def _has_one_activation(examples: Sequence[Example], span: Spans) -> bool:
    """Whether the span is everywhere the same single token, after the same text."""
    prefixes = set()
    for example in examples:
        for position in example.span(span):
            prefixes.add(example.token_ids[: position + 1])
            if len(prefixes) > 1:
                return False
    return True


def _positions(example: Example, span: Spans) -> tuple[int, ...]:
    if positions := example.span(span):
        return tuple(positions)
    raise Skip(f"no token of {_words(span)} up to the probed one")


def _covered(replacements: Replacements) -> set[int]:
    return {position for run, _ in replacements for position in run}


def _replacements(example: Example, donor: Example | None, span: Span) -> Replacements:
    runs = _runs(example, span)
    repeats = []
    if span == "subject":
        n_tokens = len(example.probed_tokens())
        repeats = _adjacent([position for position in example.repeat_positions if position < n_tokens])
    if donor is None:
        return [(run, []) for run in runs + repeats]
    donor_runs = _runs(donor, span)
    if not donor_runs:
        return []

    def tokens_of(taken: list[list[int]]) -> list[int]:
        return [donor.token_ids[position] for position in chain(*taken)]

    # Run for run. The last takes all that the donor has left, and runs beyond the donor's are dropped.
    replacements = []
    for index, run in enumerate(runs):
        is_last = index == len(runs) - 1
        taken = donor_runs[index:] if is_last else donor_runs[index : index + 1]
        replacements.append((run, tokens_of(taken)))
    return replacements + [(run, tokens_of(donor_runs)) for run in repeats]


def _runs(example: Example, span: Span) -> list[list[int]]:
    """The span's runs, without the subject's repeats. A user's own question positions count as the subject."""
    if span != "subject":
        return _adjacent(example.span(span))
    has_keywords = bool(example.span(("subject", "property")))
    positions = example.span("subject" if has_keywords else "question")
    return _adjacent(sorted(set(positions) - set(example.repeat_positions)))


def _adjacent(positions: Sequence[int]) -> list[list[int]]:
    """The positions as runs of consecutive ones."""
    runs: list[list[int]] = []
    for position in positions:
        if runs and position == runs[-1][-1] + 1:
            runs[-1].append(position)
        else:
            runs.append([position])
    return runs


def _words(spans: Spans) -> str:
    wording = {"question": "exact question tokens", "random": "random tokens", "restated": "restated subject"}
    return "the " + " and the ".join(wording.get(name, name.replace("_", " ")) for name in span_names(spans))


def listed(noun: str, values: Any) -> str:
    """As in "layers 0–5", "heads 0, 3" or, for pairs, "heads 5.1, 7.3"."""
    if len(values) > 1:
        noun += "s"
    if isinstance(values[0], tuple):
        return f"{noun} " + ", ".join(f"{layer}.{head}" for layer, head in values)
    if len(values) > 2 and values[-1] - values[0] == len(values) - 1:
        return f"{noun} {values[0]}–{values[-1]}"
    return f"{noun} " + ", ".join(map(str, values))
