"""Interventions: frozen values that turn an example into a pass.

Knockout, token patching and answer-only are from Luo et al., "Two Pathways to Truthfulness" (arXiv:2601.07422).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from itertools import groupby, product
from numbers import Integral
from typing import Any, Literal, Protocol, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, Skip, check_choice
from anchorlens.core.example import Example, span_names
from anchorlens.core.settings import MODES, SITES, Mode, Settings, Site, Source, Span, check_integer
from anchorlens.engine.passes import Block, Overwrite, Pass
from anchorlens.pipeline.donors import Donors, stretch, swap_donors

Spans = Span | Sequence[Span]
Layers = int | Iterable[int] | None
Apply = Callable[[Example], Pass]

OWN_CONDITIONS = ("clean", "knockout", "random")  # every run reads these for every example
WRONG_ANSWER = "the answer is wrong"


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
    def shard_prefix(self) -> str:
        """The first part of its shards' names in the cache."""
        return "activations"

    def bind(self, examples: Examples) -> Apply:
        """Check the fields against the run. The result gives an example's pass, or raises `Skip`."""
        return lambda example: Pass(example.probed_tokens())

    def describe(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "label": self.label, "fields": asdict(self)}

    def _settle(self, **plain: Any) -> None:
        """Plain tuples, so that equal interventions compare and hash alike, also after a trip through JSON."""
        for name, value in plain.items():
            object.__setattr__(self, name, value)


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
        heads = _numbers("heads", self.heads, pairs=self.layers is None)
        self._settle(
            span=_spans(self.span), layers=_numbers("layers", self.layers), heads=heads, queries=queries
        )

    @property
    def label(self) -> str:
        where = [_listed("layer", self.layers), _listed("head", self.heads)]
        how = [self.queries and f"from {_words(self.queries)}", self.mode and f"{self.mode} mode"]
        parts: list[Any] = [f"Knockout of {_words(self.span)}", *where, *how]
        return ", ".join(filter(None, parts))

    def bind(self, examples: Examples) -> Apply:
        every = range(examples.model["n_heads"])
        asked: Any = self.heads or every
        pairs = (
            asked if isinstance(asked[0], tuple) else tuple(product(_layers(self.layers, examples), asked))
        )
        layers = _layers([layer for layer, _ in pairs], examples)
        for _, head in pairs:
            check_integer("A head", head, 0, len(every) - 1)
        # Left unset where they leave nothing out, which opens the faster routes.
        where: Any = {
            "layers": None if len(layers) == examples.n_layers else layers,
            "heads": None if len(pairs) == len(layers) * len(every) else pairs,
        }

        def apply(example: Example) -> Pass:
            keys = tuple(at for at in _positions(example, self.span) if at < example.probe_position)
            queries = None if self.queries is None else _positions(example, self.queries)
            edit = Block(keys, self.mode or examples.settings.mode, queries, **where) if keys else None
            return Pass(example.probed_tokens(), edit)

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
        self._settle(span=_spans(self.span), layers=_numbers("layers", self.layers))

    @property
    def label(self) -> str:
        parts = [f"Patch of {_words(self.span)}", self.site, _listed("layer", self.layers)]
        ceiling = self.site == "resid_post" and "answer" in span_names(self.span)
        return ", ".join(filter(None, parts)) + f", source: {self.source}" + " (a ceiling)" * ceiling

    def bind(self, examples: Examples, donors: Donors | None = None) -> Apply:
        layers, donors = _layers(self.layers, examples), donors or examples.patch_donors(self.span)
        fixed = torch.zeros(examples.n_layers, 1, examples.model["d_model"])
        by_layer = examples.mean(self.site, self.span) if self.source == "mean" else fixed
        values = {layer: by_layer[layer] for layer in layers}

        def apply(example: Example) -> Pass:
            positions = _positions(example, self.span)
            source: Any = values
            if self.source == "donor":
                donor = donors(example)
                source = Pass(donor.probed_tokens(), read=stretch(donor.span(self.span), len(positions)))
            return Pass(example.probed_tokens(), Overwrite(self.site, positions, source, layers=layers))

        return apply


@dataclass(frozen=True)
class Swap(Intervention):
    """Puts other tokens in place of a span, as in `Swap("subject")`. Later tokens stay the same, but may move.

    The donor is a wrong answer on another subject. Its words may not fit the rest of the sentence.

    Attributes:
        span: As for `Knockout`. Each of several spans takes the donor's span of that name.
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
        self._settle(span=_spans(self.span))

    @property
    def label(self) -> str:
        label = f"{'Swap' if self.source == 'donor' else 'Removal'} of {_words(self.span)}"
        return label + ", in right answers" * (self.examples == "right")

    def bind(self, examples: Examples) -> Apply:
        donors = swap_donors(examples.whole.examples, examples.settings.seed)

        def apply(example: Example) -> Pass:
            if self.examples == "right" and not example.correct:
                raise Skip(WRONG_ANSWER)
            tokens = self.swapped(example, donors(example) if self.source == "donor" else None)
            if tokens == example.probed_tokens():
                raise Skip("the swap would change nothing")
            if len(tokens) > examples.model.get("n_ctx", len(tokens)):
                raise Skip("the new tokens would not fit the model's context")
            return Pass(tokens)

        return apply

    def swapped(self, example: Example, donor: Example | None) -> tuple[int, ...]:
        pieces = [[token] for token in example.probed_tokens()]
        parts = {"question": ("subject", "property")}
        repeats = [at for at in example.repeat_positions if at < len(pieces)]
        for span in [part for name in span_names(self.span) for part in parts.get(name, [name])]:
            own, given = _runs(example, span), _runs(donor, span) if donor else []
            # Run for run. The last takes all that the donor has left, and runs beyond the donor's are dropped.
            trades = [(run, given[at : None if run is own[-1] else at + 1]) for at, run in enumerate(own)]
            trades += [(run, given) for run in _adjacent(repeats) if span == "subject"]
            for run, taken in trades if given or not donor else []:
                pieces[run[0] : run[-1] + 1] = [[] for _ in run]
                pieces[run[-1]] = [(donor or example).token_ids[at] for part in taken for at in part]
        if not donor and "whole_question" in span_names(self.span):
            # A token that the question shares with the template keeps the template's part.
            first, after = example.question_start - 1, example.question_start + example.question_length
            for at, kept in ((first, example.opening_ids), (after, example.closing_ids)):
                if kept and at < example.probe_position:
                    pieces[at] = list(kept)
        if not pieces[-1]:
            raise Skip("the probed token would be gone")
        return tuple(token for piece in pieces for token in piece)


def built_in(settings: Settings) -> dict[str, Intervention]:
    """The conditions of a run and of the paper's experiments."""
    return {
        "clean": Intervention(),
        "knockout": Knockout(("question", "context") if settings.block == "both" else settings.block),
        "random": Knockout("random"),
        "token_patch": Swap("question", examples="right"),
        "token_patch_subject": Swap("subject", examples="right"),
        "token_patch_property": Swap("property", examples="right"),
        "token_patch_random": Swap("random", examples="right"),
        "answer_only": Swap("whole_question", source="nothing"),
    }


def _spans(spans: Spans, what: str = "span") -> Spans:
    names = tuple(dict.fromkeys(span_names(spans, what)))
    return names[0] if len(names) == 1 else names


def _numbers(name: str, given: Any, *, pairs: bool = False) -> tuple[Any, ...] | None:
    """Sorted whole numbers, or pairs of them. Their range is checked once the model is known."""
    if given is None:
        return None
    plain = given.tolist() if hasattr(given, "tolist") else given
    items = [
        tuple(one) if isinstance(one, Iterable) else (one,)
        for one in (plain if isinstance(plain, Iterable) else [plain])
    ]
    whole = all(isinstance(part, Integral) and not isinstance(part, bool) for one in items for part in one)
    if not whole or {len(one) for one in items} not in ({1}, {2} if pairs else {1}):
        other = ", or (layer, head) pairs with no layers=" if name == "heads" else ""
        raise AnchorlensError(
            f"{name} must be one or more whole numbers counted from 0{other}, not {given!r}."
        )
    return tuple(sorted({tuple(map(int, one)) if len(one) == 2 else int(one[0]) for one in items}))


def _layers(layers: Any, examples: Examples) -> tuple[int, ...]:
    every = range(examples.n_layers)
    return tuple(sorted({check_integer("A layer", layer, 0, every[-1]) for layer in layers or every}))


def _positions(example: Example, span: Spans) -> tuple[int, ...]:
    if positions := example.span(span):
        return tuple(positions)
    raise Skip(f"no token of {_words(span)} up to the probed one")


def _runs(example: Example, span: Any) -> list[list[int]]:
    """The span's stretches, without the subject's repeats. A user's own question positions count as the subject."""
    unnamed = span == "subject" and not example.span(("subject", "property"))
    repeats = example.repeat_positions if span == "subject" else ()
    return _adjacent([at for at in example.span("question" if unnamed else span) if at not in repeats])


def _adjacent(positions: Sequence[int]) -> list[list[int]]:
    return [[at for _, at in run] for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]


def _words(spans: Spans) -> str:
    wording = {"question": "exact question tokens", "random": "random tokens", "restated": "restated subject"}
    return "the " + " and the ".join(wording.get(name, name.replace("_", " ")) for name in span_names(spans))


def _listed(noun: str, values: Any) -> str | None:
    """As in "layers 0–5", "heads 0, 3" or, for pairs, "heads 5.1, 7.3"."""
    if values is None:
        return None
    texts = [".".join(map(str, one)) if isinstance(one, tuple) else str(one) for one in values]
    is_range = len(values) > 2 and isinstance(values[0], int) and values[-1] - values[0] == len(values) - 1
    return f"{noun}{'s' * (len(values) > 1)} " + (f"{texts[0]}–{texts[-1]}" if is_range else ", ".join(texts))
