"""One prompt: its tokens, knockout, patching and attention."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.analysis.caveats import weak_probes
from anchorlens.engine.decoding import StopRule
from anchorlens.engine.passes import Pass
from anchorlens.engine.patterns import attention_patterns
from anchorlens.engine.readouts import Attention
from anchorlens.engine.recorded import RecordedModel
from anchorlens.errors import AnchorlensError, check_choice
from anchorlens.example import Example, from_table
from anchorlens.patching.prompt import knockout_windows, patch_map
from anchorlens.pipeline.example_set import choose_layer
from anchorlens.pipeline.runner import Runner
from anchorlens.progress import Progress
from anchorlens.results import Experiment, Results
from anchorlens.settings import MODES, SITES, Mode, Settings, Site, check_integer
from anchorlens.text.answers import find_answer
from anchorlens.text.keywords import find_keywords
from anchorlens.text.phrases import copies
from anchorlens.text.positions import decode, find_phrase, to_text, token_labels
from anchorlens.text.prompts import Prompter, choose_framing, continue_prompt
from anchorlens.visual import single
from anchorlens.visual.attention import attention_view
from anchorlens.visual.html import Html
from anchorlens.visual.layout import add_notes
from anchorlens.visual.tokens import token_view

_NEVER_BLOCKED = "which is never knocked out. Set add_bos=True to put BOS before it."


def trace(
    model: Any,
    prompt: str,
    *,
    subject: str | None = None,
    property: str | None = None,
    answer: str | None = None,
    occurrence: int | None = None,
    mode: Mode = "mask",
    max_new_tokens: int = 12,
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
        occurrence: Which copy of the subject is meant, if there are several. -1 is the last.
        mode: "mask" or "zero", as in `hooks.knockout`.
        max_new_tokens: The longest response to generate.
        add_bos: Add BOS even if the model has none of its own, so that the first word can be knocked out.
    """
    check_choice("mode", mode, MODES)
    longest = check_integer("max_new_tokens", max_new_tokens, 1)
    if not isinstance(prompt, str) or not prompt.strip() or (answer is not None and not answer.strip()):
        raise AnchorlensError("The prompt, and the answer if you give one, must be some text.")
    if prompt.endswith(" "):
        prompt, answer = prompt.rstrip(" "), answer and " " + answer.lstrip(" ")
    spans = [
        find_phrase(prompt, words, which)
        for words, which in ((subject, occurrence), (property, None))
        if words is not None
    ]
    if not spans:
        keywords = find_keywords(prompt)
        repeats = [one for start, end in keywords.subject for one in copies(prompt, prompt[start:end])]
        spans = [*keywords.subject, *repeats, *keywords.property]
    recorded = RecordedModel(model, mode, Progress(False))
    engine = recorded.engine()
    adapter = engine.adapter
    settings = Settings(prompt="raw", add_bos=add_bos)
    prompter = Prompter(adapter.tokenizer, settings, choose_framing(adapter.tokenizer, settings, adapter.bos))
    tokens = prompter.build(prompt).tokens
    question = tuple(position for position in tokens.overlapping(spans) if position > 0)
    if not question:
        raise AnchorlensError(f"The subject has no token after position 0, {_NEVER_BLOCKED}")
    if 0 in tokens.overlapping(spans):
        warnings.warn(f"The subject's first token is at position 0, {_NEVER_BLOCKED}", stacklevel=2)
    given = None if answer is None else continue_prompt(adapter.tokenizer, tokens, answer)
    if len(tokens.ids) + (len(given.ids) if given else 1) > adapter.n_ctx:
        raise AnchorlensError(
            f"The prompt has {len(tokens.ids)} tokens, and the model's context is {adapter.n_ctx}."
        )
    response = given or decode(
        adapter.tokenizer, engine.generate([tokens.ids], StopRule(adapter, longest, one_line=True))[0].ids
    )
    if not response.ids:
        raise AnchorlensError(
            "The model stops at once after this prompt. Name the answer to read with answer=."
        )
    span = None if given else find_answer(prompt, response.text)
    steps = response.overlapping([span]) if span else range(len(response.ids))
    example = Example(
        question=prompt,
        token_ids=(*tokens.ids, *response.ids),
        prompt_length=len(tokens.ids),
        question_positions=question,
        blocked_positions=question,
        answer_positions=tuple(len(tokens.ids) + step for step in steps),
    )
    return Trace(recorded, example, lambda: prompter)


def trace_example(results: Results, runner: Runner, id: str, dataset: str | None) -> "Trace":
    examples = results.examples[results.examples["dataset"].isin(results.datasets(dataset, probed=False))]
    found = from_table(examples[examples["id"] == id])
    if not found:
        raise AnchorlensError(
            f"No example has the id {id!r}. Ids look like {', '.join(map(repr, examples['id'][:3]))}."
        )
    if len(found) > 1:
        raise AnchorlensError(
            f"Set dataset: the id {id!r} is in {' and '.join(one.dataset for one in found)}."
        )
    if found[0].skipped:
        raise AnchorlensError(f"The example {id!r} was skipped: {found[0].skipped}.")
    own = results.effects[
        (results.effects[["dataset", "id", "condition"]] == [found[0].dataset, id, "knockout"]).all(axis=1)
    ]
    scores = own[["layer", "p_clean", "p_after", "delta_p", "pathway"]].reset_index(drop=True)
    return Trace(
        runner.model,
        found[0],
        lambda: runner.fresh().prompter(),
        scores if len(scores) else None,
        weak_probes(results).get(found[0].dataset),
    )


class Trace:
    """One prompt and its answer. `trace` and `Study.trace` make it.

    Attributes:
        token_ids: The prompt, then the response.
        tokens: Their texts.
        question_positions: The positions of the exact question tokens.
        answer_positions: The positions of the exact answer tokens.
        response: The response's text.
        answer: The exact answer's text.
        scores: For an example of a study, the probe's `p_clean`, `p_after`, `delta_p` and `pathway` by layer.
    """

    def __init__(
        self,
        model: RecordedModel,
        example: Example,
        prompter: Callable[[], Prompter],
        scores: pd.DataFrame | None = None,
        warning: str | None = None,
    ) -> None:
        self._model, self._example, self._prompter, self.scores = model, example, prompter, scores
        self._warnings = [warning] if warning else []
        tokenizer = model.engine().adapter.tokenizer
        self.token_ids, self.tokens = list(example.token_ids), token_labels(tokenizer, example.token_ids)
        self.question_positions = list(example.question_positions)
        self.answer_positions = list(example.answer_positions)
        self.response = to_text(tokenizer, self.token_ids[example.prompt_length :])
        self.answer = to_text(tokenizer, [self.token_ids[at] for at in self.answer_positions]).strip()

    def show_tokens(self) -> Html:
        """The tokens that the model really got, with the spans marked."""
        spans = {
            name: list(getattr(self._example, f"{name}_positions"))
            for name in ("question", "context", "answer")
        }
        return token_view(self.tokens, {name: positions for name, positions in spans.items() if positions})

    def knockout(self, *, window: int = 5) -> Experiment:
        """The answer's probability with the question knocked out in `window` layers round each layer."""
        table = knockout_windows(self._model.engine(), self._example, check_integer("window", window, 1))
        return Experiment(table, lambda: single.plot_knockout_windows(table))

    def patch(
        self, donor: str | None = None, *, site: Site = "resid_post", progress: bool = True
    ) -> Experiment:
        """The answer's probability after patching each layer and position alone, as a heatmap.

        With a donor of another length, the prompts' common ending and the last token of the part that differs are
        aligned. Other positions in that part have no counterpart, and are NaN.

        Args:
            donor: Another prompt, or for an example of a study another question. None patches with zeros.
            site: "resid_post", "attn_out" or "mlp_out".
            progress: Show a progress bar.
        """
        check_choice("site", site, SITES)
        if donor is not None and (not isinstance(donor, str) or not donor.strip()):
            raise AnchorlensError(f"The donor must be some text, not {donor!r}.")
        engine = self._model.engine()
        tokens = None if donor is None else self._donor_ids(donor.rstrip(" "))
        table = patch_map(engine, self._example, tokens, site, Progress(progress))
        title = f"{site} from “{donor}”" if donor else f"{site} set to zero"
        return Experiment(table, lambda: single.plot_patch_map(table, title=title))

    def attention(self, layer: int | None = None, *, head: int | Sequence[int] | None = None) -> Html:
        """One layer's attention, clean beside knocked out. `.save(path)` writes it as a page that works offline.

        Args:
            layer: By default two thirds of the way up.
            head: One head or several. All by default.
        """
        engine = self._model.engine()
        adapter, layer = engine.adapter, choose_layer("layer", layer, engine.adapter.n_layers)
        asked = range(adapter.n_heads) if head is None else head if isinstance(head, Iterable) else [head]
        heads = [check_integer("head", one, 0, adapter.n_heads - 1) for one in asked]
        clean, knocked_out = attention_patterns(engine, self._example, layer)[:, heads].numpy()
        return attention_view(
            self.tokens[: clean.shape[-1]],
            clean,
            knocked_out,
            question_positions=list(self._example.blocked_positions),
            answer_positions=self.answer_positions,
            layer=layer,
            heads=heads,
            blocks_context=self._example.blocked_positions != self._example.question_positions,
        )

    def head_map(self) -> Experiment:
        """Each head's attention from the answer to the question, as a layer × head map."""
        engine = self._model.engine()
        asked = Pass(self._example.token_ids, read=self._example.answer_positions)
        [patterns] = engine.run([asked], Attention(layers=range(engine.adapter.n_layers)))
        flow = patterns[..., self.question_positions].sum(-1).mean(-1).numpy()
        table = (
            pd.DataFrame(flow)
            .rename_axis(index="layer", columns="head")
            .stack()
            .rename("attention")
            .reset_index()
        )
        return Experiment(table, lambda: single.plot_head_map(flow))

    def plot_scores(self) -> Figure:
        """The probe's P(right) by layer, clean and knocked out. Only an example of a study has one."""
        if self.scores is None:
            raise AnchorlensError("This trace has no probe. Use study.trace(id) on a data set that has one.")
        return add_notes(single.plot_probe_scores(self.scores), self._warnings)

    def _donor_ids(self, donor: str) -> list[int]:
        prompter, example = self._prompter(), self._example
        if prompter.writes_date and not prompter.framing.date:
            own = prompter.build(example.question, example.context).tokens.ids
            if own != self.token_ids[: example.prompt_length]:
                raise AnchorlensError(
                    "The chat template writes today's date, and this folder has no record of its own, so the "
                    "donor's prompt would differ. Run the study into a new folder."
                )
        return prompter.build(donor, example.context).tokens.ids

    def __repr__(self) -> str:
        return f"<Trace of {len(self.token_ids)} tokens, answer {self.answer!r}>"

    def _repr_html_(self) -> str:
        note = f"<p>Answer: <b>{escape(self.answer)}</b></p>"
        if self.scores is not None:
            layers = ", ".join(map(str, self.scores.loc[self.scores["pathway"] == "Q", "layer"]))
            note += f"<p>Q-anchored at layers: {layers or 'none'}</p>"
        return self.show_tokens()._repr_html_() + note
