"""One prompt: its tokens, knockout, patching and attention."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from html import escape
from typing import Any, Literal, cast

import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from anchorlens.api.plotting import PlotOptions, of_prompt, plot_prompt
from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.example import Example, from_table, to_table
from anchorlens.core.progress import Progress
from anchorlens.core.results import Experiment, Names, Results, Size
from anchorlens.core.settings import HOOK_SITES, MODES, HookSite, Mode, Settings, Span, check_integer, several
from anchorlens.data import Question
from anchorlens.engine.decoding import Request, StopRule
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Pass
from anchorlens.engine.readouts import Attention
from anchorlens.hooks.wiring import as_list
from anchorlens.patching import prompt_charts
from anchorlens.patching.measure import Measure, check_window
from anchorlens.patching.patch_map import PatchMap, choose_metric
from anchorlens.patching.prompt import attention_of, head_effects, knockout_windows
from anchorlens.pipeline.probe_warnings import about_probes
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.typed import SCORE_COLUMNS, Typist
from anchorlens.pipeline.unscored import unscored_sentences
from anchorlens.probes import Probes
from anchorlens.stats.layers import choose_layer, choose_probed_layer
from anchorlens.text.answers import find_answer
from anchorlens.text.keywords import find_keywords
from anchorlens.text.phrases import copies
from anchorlens.text.positions import Tokens, decode, find_phrase, to_text, token_labels
from anchorlens.text.prompts import Prompter, choose_prompt_format, continue_prompt
from anchorlens.text.words import Chars
from anchorlens.visual.html import Html
from anchorlens.visual.terms import terms_for
from anchorlens.visual.tokens import token_view
from anchorlens.visual.words import SITE_NAMES

_NEVER_BLOCKED = "which is never knocked out. Set add_bos=True to put BOS before it."
_MAX_NEW_TOKENS = 12
_WINDOW = 5


def trace(
    model: Any,
    prompt: str,
    *,
    subject: str | None = None,
    property: str | None = None,
    answer: str | None = None,
    occurrence: int | None = None,
    mode: Mode = "mask",
    max_new_tokens: int = _MAX_NEW_TOKENS,
    add_bos: bool = False,
) -> "Trace":
    """Look at one raw prompt, with no data set, labels or probe.

    Args:
        model: A hub name, a folder, a HookedTransformer or a TransformerBridge.
        prompt: The text as the model gets it. Only BOS is added, if the model wants one. Spaces at its end go to
            the answer, because tokenizers join a space to the word after it.
        subject: The words to knock out. With neither a subject nor a property, a rule chooses both.
        property: More words to knock out.
        answer: The answer whose probability is read. By default the model's own greedy one.
        occurrence: Which copy of the subject is meant, if there are several. -1 is the last. With a property
            alone, which copy of that.
        mode: "mask" or "zero", as in `hooks.knockout`.
        max_new_tokens: The longest response to generate, if you give no `answer`.
        add_bos: Add BOS even if the model has none of its own, so that the first word can be knocked out.
    """
    check_choice("mode", mode, MODES)
    max_new_tokens = check_integer("max_new_tokens", max_new_tokens, 1)
    if not _is_text(prompt) or (answer is not None and not _is_text(answer)):
        raise AnchorlensError("The prompt, and the answer if you give one, must be some text.")
    if answer is not None and max_new_tokens != _MAX_NEW_TOKENS:
        raise AnchorlensError("With answer= nothing is generated, so max_new_tokens would do nothing.")
    if occurrence is not None:
        occurrence = check_integer("occurrence", occurrence, -len(prompt))
    if prompt.endswith(" "):
        prompt = prompt.rstrip(" ")
        if answer is not None:
            answer = " " + answer.lstrip(" ")
    subject_spans, property_spans = _question_spans(prompt, subject, property, occurrence)

    recorded = RecordedModel(model, mode, Progress(False))
    engine = recorded.engine()
    tokenizer = engine.adapter.tokenizer
    settings = Settings(prompt="raw", add_bos=add_bos)
    prompter = Prompter(tokenizer, settings, choose_prompt_format(tokenizer, settings, engine.adapter.bos))
    tokens = prompter.build(prompt).tokens

    question_spans = subject_spans + property_spans
    question_positions = _blockable_positions(tokens, question_spans)
    if not question_positions:
        raise AnchorlensError(f"The subject has no token after position 0, {_NEVER_BLOCKED}")
    if 0 in tokens.overlapping(question_spans):
        warnings.warn(f"The subject's first token is at position 0, {_NEVER_BLOCKED}", stacklevel=2)

    response = _respond(engine, tokens, answer, max_new_tokens)
    answer_span = find_answer(prompt, response.text) if answer is None else None
    answer_indices = response.overlapping([answer_span]) if answer_span else range(len(response.ids))
    example = Example(
        question=prompt,
        token_ids=(*tokens.ids, *response.ids),
        prompt_length=len(tokens.ids),
        question_positions=question_positions,
        subject_positions=_blockable_positions(tokens, subject_spans),
        property_positions=_blockable_positions(tokens, property_spans),
        blocked_positions=question_positions,
        answer_positions=tuple(len(tokens.ids) + index for index in answer_indices),
    )
    return Trace(recorded, example, lambda: prompter)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _question_spans(
    prompt: str, subject: str | None, property: str | None, occurrence: int | None
) -> tuple[list[Chars], list[Chars]]:
    """Where the subject and the property stand in the prompt. If neither is given, a rule chooses both."""
    if subject is None and property is None:
        if occurrence is not None:
            raise AnchorlensError("occurrence chooses among the copies of a subject, so give subject= too.")
        keywords = find_keywords(prompt)
        subject_spans = list(keywords.subject)
        for start, end in keywords.subject:
            subject_spans.extend(copies(prompt, prompt[start:end]))
        return subject_spans, list(keywords.property)
    if subject is None:
        return [], [find_phrase(prompt, cast(str, property), occurrence)]
    subject_spans = [find_phrase(prompt, subject, occurrence)]
    if property is None:
        return subject_spans, []
    first_copy = find_phrase(prompt, property, 0)
    if first_copy != find_phrase(prompt, property, -1):
        raise AnchorlensError(
            f"The property {property!r} occurs more than once in the prompt: add a word beside the copy that you mean."
        )
    return subject_spans, [first_copy]


def _blockable_positions(tokens: Tokens, spans: list[Chars]) -> tuple[int, ...]:
    return tuple(position for position in tokens.overlapping(spans) if position > 0)


def _respond(engine: Engine, prompt: Tokens, answer: str | None, max_new_tokens: int) -> Tokens:
    """The given answer's tokens, or else the model's greedy response."""
    adapter = engine.adapter
    response = None if answer is None else continue_prompt(adapter.tokenizer, prompt, answer)
    room_needed = 1 if response is None else len(response.ids)
    if len(prompt.ids) + room_needed > adapter.n_ctx:
        raise AnchorlensError(
            f"The prompt has {len(prompt.ids)} tokens, and the model's context is {adapter.n_ctx}."
        )
    if response is None:
        [generated] = engine.generate(
            [Request(tuple(prompt.ids))], StopRule(adapter, max_new_tokens, one_line=True)
        )
        response = decode(adapter.tokenizer, generated.ids)
    if not response.ids:
        raise AnchorlensError(
            "The model stops at once after this prompt. Name the answer to read with answer=."
        )
    return response


def trace_example(results: Results, runner: Runner, id: str, dataset: str | None) -> "Trace":
    example = _find_example(results, id, dataset)
    keys = results.effects[["dataset", "id", "condition"]]
    is_its_knockout = (keys == [example.dataset, id, "knockout"]).all(axis=1)
    scores = results.effects.loc[is_its_knockout, SCORE_COLUMNS].reset_index(drop=True)
    has_probe = len(scores) > 0

    def probe(layer: int) -> Measure:
        choose_probed_layer("read_layer", layer, results.record["model"]["n_layers"], results.layers)
        probes = Probes.stored(results.probes, example.dataset)
        return Measure(range(layer + 1), probes, runner.settings.site, runner.settings.position)

    return Trace(
        runner.model,
        example,
        lambda: runner.fresh().prompter(),
        scores if has_probe else None,
        about_probes(results).get(example.dataset),
        probe if has_probe else None,
    )


def _find_example(results: Results, id: str, dataset: str | None) -> Example:
    examples = results.examples[results.examples["dataset"].isin(results.datasets(dataset, probed=False))]
    matches = from_table(examples[examples["id"] == id])
    if not matches:
        raise AnchorlensError(
            f"No example has the id {id!r}. Ids look like {', '.join(map(repr, examples['id'][:3]))}."
        )
    if len(matches) > 1:
        names = " and ".join(example.dataset for example in matches)
        raise AnchorlensError(f"Set dataset: the id {id!r} is in {names}.")
    [example] = matches
    if example.skipped:
        raise AnchorlensError(f"The example {id!r} was skipped: {example.skipped}.")
    return example


def trace_text(results: Results, runner: Runner, question: Question, dataset: str | None) -> "Trace":
    typist = Typist(results, runner, dataset)
    typed = typist.read(question)
    engine = typist.runner.engine
    extractor = results.record["functions"]["extractor"]
    if extractor and not typed.has_known_subject:
        warnings.warn(
            f"The run's subjects came from {extractor}, and this one from our rule. Give subject=.",
            stacklevel=3,
        )
    if typed.example.subject_visible:
        warnings.warn("Knockout leaves part of this question's subject visible.", stacklevel=3)
    if unscored := about_unscored(typed.example):
        warnings.warn(unscored, stacklevel=3)

    def probe(layer: int) -> Measure:
        choose_probed_layer("read_layer", layer, typed.probes.n_layers, typed.probes.layers)
        return Measure(range(layer + 1), typed.probes, typed.site, typed.position)

    return Trace(
        runner.model,
        typed.example,
        lambda: runner.fresh().prompter(),
        typed.scores(engine, Block(typed.example.blocked_positions, engine.mode)),
        about_probes(results).get(typed.example.dataset),
        probe,
        typed.about,
    )


def about_unscored(example: Example) -> str:
    """A sentence if the probe reads one answer in a response of several sentences."""
    count = unscored_sentences(example.response or "", example.answer or "")
    if not count:
        return ""
    return f"Only {example.answer!r} is scored. The response's other sentences are not: {count:,}."


def _blocked(example: Example) -> str:
    """What the example's knockout blocks, as a run's `block` names it."""
    blocked = set(example.blocked_positions)
    question = set(example.question_positions)
    if blocked <= question:
        return "question"
    return "both" if blocked & question else "context"


def _patch_title(site: HookSite, donor: str | None, restore: bool) -> str:
    name = SITE_NAMES.get(site, site)
    if restore:
        return f"{name} restored in “{donor}”" if donor else f"{name} restored after noise on the subject"
    return f"{name} from “{donor}”" if donor else f"{name} set to zero"


class Trace:
    """One prompt and its answer. `trace` and `Study.trace` make it.

    Attributes:
        token_ids: The prompt, then the response.
        tokens: Their texts.
        question_positions: The positions of the exact question tokens.
        answer_positions: The positions of the exact answer tokens.
        response: The response's text.
        answer: The exact answer's text.
        scores: From `Study.trace`, the probe's `p_clean`, `p_after`, `delta_p` and `pathway` by layer.
    """

    def __init__(
        self,
        model: RecordedModel,
        example: Example,
        prompter: Callable[[], Prompter],
        scores: pd.DataFrame | None = None,
        warning: str | None = None,
        probe: Callable[[int], Measure] | None = None,
        about: str = "",
    ) -> None:
        self._about = about
        self._model = model
        self._example = example
        self._prompter = prompter
        self._warnings = [warning] if warning else []
        self._probe = probe
        self.scores = scores
        tokenizer = model.engine().adapter.tokenizer
        self.token_ids = list(example.token_ids)
        self.tokens = token_labels(tokenizer, example.token_ids)
        self.question_positions = list(example.question_positions)
        self.answer_positions = list(example.answer_positions)
        self.response = to_text(tokenizer, self.token_ids[example.prompt_length :])
        answer_ids = [self.token_ids[position] for position in self.answer_positions]
        self.answer = to_text(tokenizer, answer_ids).strip()

    def show_tokens(self) -> Html:
        """The tokens that the model really got, with the spans marked."""
        spans = {
            "question": list(self._example.question_positions),
            "context": list(self._example.context_positions),
            "answer": list(self._example.answer_positions),
        }
        return token_view(self.tokens, {name: positions for name, positions in spans.items() if positions})

    def knockout(self, *, window: int = _WINDOW) -> Experiment:
        """The answer's probability with the question knocked out in `window` layers round each layer."""
        engine = self._model.engine()
        window = check_integer("window", window, 1)
        if window != _WINDOW:  # the default serves the smallest models too
            check_window(window, engine.adapter.n_layers)
        table = knockout_windows(engine, self._example, window)
        return of_prompt(table, lambda: prompt_charts.knockout_windows_chart(table, _blocked(self._example)))

    def patch(
        self,
        donor: str | None = None,
        *,
        site: HookSite = "resid_post",
        restore: bool = False,
        positions: Span | int | Iterable[int] | None = None,
        against: str | None = None,
        metric: Callable[[Float[Tensor, " d_vocab"]], Any] | None = None,
        progress: bool = True,
    ) -> Experiment:
        """Patch each layer and position alone, or each head, and read the answer's probability. It draws a heatmap.

        With a donor of another length, the prompts' common ending and the last token of the part that differs are
        aligned. Other positions in that part have no counterpart, and are NaN.

        Args:
            donor: Another prompt, or for an example of a study another question. None patches with zeros.
            site: "resid_pre", "resid_post", "attn_out" or "mlp_out" go by position. "z", "q", "k", "v" and "pattern",
                as in `hooks.capture`, go by head, at all positions at once.
            restore: The other way round: run the donor, and write this prompt's activations into it. With no donor,
                run this prompt with noise on its subject, and average five draws.
            positions: Patch only these positions of the prompt, or this span. -1 is the prompt's last token.
            against: Another answer. Read the answer's logit less this one's, at the first token where they differ.
            metric: Read your own number instead, from the logits that predict the answer's first token.
            progress: Show a progress bar.

        Returns:
            A table of `layer`, then `position` and `token` or `head`, and the reading `before` and `after` the patch.
                With `restore`, `before` is that of the corrupted run, and `clean` is added.
        """
        check_choice("site", site, HOOK_SITES)
        check_choice("restore", restore, (False, True))
        if donor is not None and not _is_text(donor):
            raise AnchorlensError(f"The donor must be some text, not {donor!r}.")
        engine = self._model.engine()
        chosen_positions = None if positions is None else self._prompt_positions(positions)
        answer_metric = choose_metric(engine.adapter.tokenizer, self._example, against, metric)
        donor_ids = None if donor is None else self._donor_ids(donor.rstrip(" "))
        patch_map = PatchMap(engine, self._example, site, answer_metric, Progress(progress))
        table = patch_map.table(donor_ids, restore, chosen_positions)
        title = _patch_title(site, donor, restore)
        return of_prompt(
            table, lambda: prompt_charts.patch_map_chart(table, title=title, reading=answer_metric.name)
        )

    def attention(self, layer: int | None = None, *, head: int | Sequence[int] | None = None) -> Html:
        """One layer's attention, clean beside knocked out. `.save(path)` writes it as a page that works offline.

        Args:
            layer: By default two thirds of the way up.
            head: One head or several. All by default.
        """
        engine = self._model.engine()
        n_heads = engine.adapter.n_heads
        layer = choose_layer("layer", layer, engine.adapter.n_layers)
        if head is None:
            heads = list(range(n_heads))
        else:
            given = [check_integer("head", index, 0, n_heads - 1) for index in several("head", as_list(head))]
            heads = list(dict.fromkeys(given))
        return attention_of(engine, self._example, layer, heads, self._model.name)

    def head_map(
        self,
        *,
        show: Literal["attention", "effect"] = "attention",
        read_layer: int | None = None,
        progress: bool = True,
    ) -> Experiment:
        """A layer × head map. A head can matter without attending from the answer, so look at both kinds.

        Args:
            show: "attention" is each head's attention from the answer to the question. "effect" is the change in
                the answer's log-probability when the question is knocked out in that head alone.
            read_layer: For a trace from `Study.trace`, show the effect on the logit of this layer's probe instead.
            progress: Show a progress bar.
        """
        check_choice("show", show, ("attention", "effect"))
        engine = self._model.engine()
        measure = Measure(range(engine.adapter.n_layers))
        if read_layer is not None:
            if show != "effect" or self._probe is None:
                raise AnchorlensError(
                    'read_layer needs show="effect", and study.trace on a set with a probe.'
                )
            measure = self._probe(choose_layer("read_layer", read_layer, engine.adapter.n_layers))
        if show == "effect":
            effects = head_effects(engine, self._example, measure, Progress(progress))
            notes = [] if read_layer is None else self._warnings
            chart = prompt_charts.head_effects_chart(effects, read_layer, _blocked(self._example))
            return of_prompt(effects, lambda: chart.with_notes(notes))
        clean_pass = Pass(self._example.token_ids, read=self._example.answer_positions)
        [patterns] = engine.run([clean_pass], Attention(layers=measure.layers))
        to_question = patterns[..., self.question_positions].sum(-1).mean(-1).numpy()
        table = (
            pd.DataFrame(to_question)
            .rename_axis(index="layer", columns="head")
            .stack()
            .rename("attention")
            .reset_index()
        )
        return of_prompt(table, lambda: prompt_charts.head_map_chart(to_question))

    def plot_scores(self, *, datasets: Names = None, ax: Any = None, figsize: Size = None) -> Figure:
        """The probe's P(right) by layer, clean and knocked out. Only a trace from `Study.trace` has a probe."""
        if self.scores is None:
            raise AnchorlensError("This trace has no probe. Use study.trace on a data set that has one.")
        if datasets not in (None, self._example.dataset, [self._example.dataset]):
            raise AnchorlensError(
                f"These scores are from the probes of {self._example.dataset}. Give study.trace the dataset."
            )
        chart = prompt_charts.probe_scores_chart(self.scores, self._about).with_notes(self._warnings)
        return plot_prompt(chart, PlotOptions(ax=ax, figsize=figsize))

    def _prompt_positions(self, given: Any) -> list[int]:
        length = self._example.prompt_length
        if isinstance(given, str):
            positions = replace(self._example, probe_position=length - 1).span(cast(Span, given))
        else:
            positions = [
                check_integer("A position", position, -length, length - 1) % length
                for position in several("positions", as_list(given))
            ]
        if not positions:
            raise AnchorlensError(f"The prompt has no token of the {given}.")
        return sorted(set(positions))

    def _donor_ids(self, donor: str) -> list[int]:
        prompter = self._prompter()
        example = self._example
        if prompter.writes_date and not prompter.prompt_format.date:
            rebuilt_ids = prompter.build(example.question, example.context, example.choices).tokens.ids
            if rebuilt_ids != self.token_ids[: example.prompt_length]:
                raise AnchorlensError(
                    "The chat template writes today's date, and this folder has no record of its own, so the "
                    "donor's prompt would differ. Run the study into a new folder."
                )
        return prompter.build(donor, example.context, example.choices).tokens.ids

    def __repr__(self) -> str:
        return f"<Trace of {len(self.token_ids)} tokens, answer {self.answer!r}>"

    def _repr_html_(self) -> str:
        note = f"<p>Answer: <b>{escape(self.answer)}</b></p>"
        if self.scores is not None:
            layers = ", ".join(map(str, self.scores.loc[self.scores["pathway"] == "Q", "layer"]))
            hides_passage = self._example.blocked_positions == self._example.context_positions
            terms = terms_for("context" if hides_passage else "question", to_table([self._example]))
            note += f"<p>{terms('Q-anchored')} at layers: {layers or 'none'}. {escape(self._about)}</p>"
        return self.show_tokens()._repr_html_() + note
