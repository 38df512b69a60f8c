"""The notebook widget of `Study.explore`."""

import asyncio
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from itertools import product
from typing import Any

import ipywidgets as widgets

from anchorlens.api.tracing import about_unscored
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import Example
from anchorlens.core.results import Results
from anchorlens.data import Question
from anchorlens.engine.passes import Block
from anchorlens.patching.prompt import attention_of
from anchorlens.patching.prompt_charts import probe_scores_chart
from anchorlens.pipeline.probe_warnings import about_probes
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.typed import Typed, Typist
from anchorlens.stats.layers import choose_layer
from anchorlens.stats.pathways import says_right
from anchorlens.text.positions import token_labels
from anchorlens.visual.canvas import Canvas
from anchorlens.visual.drawing import draw
from anchorlens.visual.lettering import show_whitespace

_WRAPPED = {"flex_flow": "row wrap", "align_items": "center"}
_LABEL = {"description_width": "7.5em"}
_STYLE = (
    "<style>.al-pick.mod-active { background: #e69f00 !important; color: black !important; } "
    ".al-outdated { opacity: 0.3; }</style>"
)
_WORKING = '<b role="status">Working…</b>'
_QUIET_SECONDS = 0.2


def explore(
    results: Results, runner: Runner, question: str | None, answer: str | None, dataset: str | None
) -> Any:
    """The widget, which opens with the given text or with a right answer of the study."""
    for name, text in (("question", question), ("answer", answer)):
        if text is not None and not isinstance(text, str):
            raise AnchorlensError(f"{name} must be some text, not {text!r}.")
    typist = Typist(results, runner, dataset)
    known = typist.known
    if question is None:
        right_first = known.sort_values("correct", ascending=False, kind="stable")
        first = right_first.fillna({"context": ""}).iloc[0]
        return Explorer(typist, first["question"], answer or first["response"].strip(), first["context"]).box
    contexts = known.loc[known["question"] == question, "context"].dropna()
    return Explorer(typist, question, answer or "", next(iter(contexts), "")).box


class AfterLastChange:
    """Does its work once the changes stop. Clicks that come during a run then cost one more run, not one each."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._waiting: asyncio.TimerHandle | None = None

    def ask(self) -> None:
        if self._waiting:
            self._waiting.cancel()
        try:
            kernel_loop = asyncio.get_running_loop()
        except RuntimeError:  # outside a notebook no clicks can pile up
            self._work()
        else:
            self._waiting = kernel_loop.call_later(_QUIET_SECONDS, self._work)


class Pick(widgets.ToggleButton):
    """A token or a head, which is blocked while its button is on."""

    def __init__(self, text: str, value: bool, tooltip: str) -> None:
        super().__init__(value, description=text, tooltip=tooltip, layout={"width": "auto"})
        self.add_class("al-pick")
        self._last_set_by_kernel = False

    def set_from_kernel(self, value: bool) -> None:
        self.value = value
        self._last_set_by_kernel = True

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """Takes a click. One that changes nothing was made before the browser saw our value, so it flips ours."""
        came_early = self._last_set_by_kernel and sync_data.get("value") == self.value
        self._last_set_by_kernel = False
        super().set_state(sync_data)
        if came_early:
            self.value = not self.value


class Explorer:
    """The controls, and what they show. The model runs again for their latest state."""

    def __init__(self, typist: Typist, question: str, answer: str, context: str) -> None:
        self.typist = typist
        self.engine = typist.runner.engine
        self.warnings = about_probes(typist.results)
        self.typed: Typed | None = None
        self.text_is_new = True
        self.shown: Example | None = None  # the one that the token buttons belong to
        self.note = ""
        self.update_soon = AfterLastChange(self.update)
        self.is_setting_controls = False
        n_layers = self.engine.adapter.n_layers
        last_layer = n_layers - 1

        options: dict[str, Any] = {
            "continuous_update": False,
            "layout": {"width": "min(45em, 98%)"},
            "style": _LABEL,
        }
        self.question = widgets.Text(question, description="Question", **options)
        self.answer = widgets.Text(
            answer, description="Answer", placeholder="Empty: the model answers", **options
        )
        self.context = widgets.Text(context, description="Context", placeholder="None", **options)
        for field in (self.question, self.answer, self.context):
            field.observe(self.text_changed, "value")

        self.layers = widgets.IntRangeSlider(
            value=(0, last_layer), max=last_layer, description="Block in layers", **options
        )
        self.layer = widgets.IntSlider(
            choose_layer("layer", None, n_layers), max=last_layer, description="Look at layer", **options
        )
        self.layers.observe(self.layers_changed, "value")
        self.layer.observe(self.changed, "value")

        self.heads = [
            self._toggle(str(head), True, f"Block in head {head}")
            for head in range(self.engine.adapter.n_heads)
        ]
        self.token_buttons: dict[int, Pick] = {}  # by position
        self.tokens = widgets.HBox(layout=_WRAPPED)
        self.verdict = widgets.HTML()
        self.figure = widgets.Image(layout={"width": "min(36em, 100%)"})
        self.attention = widgets.Output()
        self.box = self._lay_out()
        self.update()

    def _lay_out(self) -> Any:
        all_or_none = [widgets.Button(description=word, layout={"width": "auto"}) for word in ("All", "None")]
        for button in all_or_none:
            button.on_click(lambda pressed: self.set_heads(pressed.description == "All"))
        hint = "Press Enter after typing. Orange tokens and heads are blocked: click to change."
        return widgets.VBox(
            [
                widgets.HTML(_STYLE + hint),
                self.question,
                self.answer,
                self.context,
                self.tokens,
                self.layers,
                widgets.HBox([widgets.Label("Block in heads"), *self.heads, *all_or_none], layout=_WRAPPED),
                self.layer,
                self.verdict,
                self.figure,
                self.attention,
            ]
        )

    def changed(self, _: object = None) -> None:
        if self.is_setting_controls:
            return
        self.verdict.value = _WORKING
        for picture in (self.figure, self.attention):
            picture.add_class("al-outdated")
        self.update_soon.ask()

    def text_changed(self, _: object) -> None:
        self.text_is_new = True
        self.changed()

    def layers_changed(self, _: object) -> None:
        """The view moves into the blocked layers, since no other shows the edit."""
        first, last = self.layers.value
        with self._setting_controls():
            self.layer.value = min(max(self.layer.value, first), last)

    def set_heads(self, blocked: bool) -> None:
        with self._setting_controls():
            for head in self.heads:
                head.set_from_kernel(blocked)

    def update(self) -> None:
        self.note = ""
        if self.text_is_new:
            self.read_text()
        self.show()
        for picture in (self.figure, self.attention):
            picture.remove_class("al-outdated")

    def read_text(self) -> None:
        self.text_is_new = False
        self.typed = None
        self.tokens.children = ()
        with self._reporting():
            given: dict[str, Any] = {
                "response": self.answer.value.strip() or None,
                "context": self.context.value.strip(),
            }
            self.typed = self.typist.read(Question(id="", question=self.question.value, **given))
            example = self.typed.example
            labels = token_labels(self.engine.adapter.tokenizer, example.probed_tokens())
            blocked = self._blocked_in(example)
            self.shown = example
            self.token_buttons = {}
            for position in range(max(example.own_start(), 1), example.probe_position):
                label = show_whitespace(labels[position])
                is_blocked = position in blocked
                self.token_buttons[position] = self._toggle(label, is_blocked, f"Position {position}")
            probed = widgets.Label(f"{show_whitespace(labels[-1])} ← the probe reads this token")
            self.tokens.children = [*self.token_buttons.values(), probed]

    def _blocked_in(self, example: Example) -> set[int]:
        """What the run would block. After a new answer, the user's choices stay on all tokens that it left alone."""
        blocked = set(example.blocked_positions)
        if self.shown is None:
            return blocked
        chosen = self._chosen_positions()
        by_hand = chosen ^ set(self.shown.blocked_positions)
        kept = set()
        if (example.question, example.context) == (self.shown.question, self.shown.context):
            for position in by_hand & set(range(example.probe_position)):
                if example.token_ids[: position + 1] == self.shown.token_ids[: position + 1]:
                    kept.add(position)
        if kept != by_hand:
            self.note = "Your choice of tokens does not fit the new text, so check which are blocked."
        return (blocked - kept) | (chosen & kept)

    def _chosen_positions(self) -> set[int]:
        return {position for position, button in self.token_buttons.items() if button.value}

    def show(self) -> None:
        if self.typed is None:
            return
        with self._reporting():
            self.typist.runner.model.engine()  # refuses a model that the user has edited meanwhile
            block = self._block()
            layer = self.layer.value
            example = self.typed.example
            scores = self.typed.scores(self.engine, block)
            figure = draw(probe_scores_chart(scores, self.typed.about), Canvas(width=5.6, height=2.9))
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=120)
            shown = replace(example, blocked_positions=block.keys if block else ())
            model_name = self.typist.results.record["model"]["name"]
            view = attention_of(self.engine, shown, layer, range(len(self.heads)), model_name, block=block)
            nearest = (scores["layer"] - layer).abs().idxmin()  # given probes may leave layers out
            clean = _verdict(scores.loc[nearest, "p_clean"])
            after = _verdict(scores.loc[nearest, "p_after"])
            notes = [about_unscored(example), self.warnings.get(example.dataset, ""), self.note]
            warning = " ".join(filter(None, notes))
            self.verdict.value = (
                f"At layer {scores.loc[nearest, 'layer']} the probe calls “{escape(example.answer or '')}” {clean} "
                f"on the clean pass, and {after} after knockout. {escape(warning)}"
            )
            self.figure.value = image.getvalue()
            self.figure.layout.display = None
            self.attention.outputs = (
                {"output_type": "display_data", "data": {"text/html": str(view)}, "metadata": {}},
            )

    def _block(self) -> Block | None:
        positions = tuple(sorted(self._chosen_positions()))
        heads = [head for head, button in enumerate(self.heads) if button.value]
        if not positions or not heads:
            return None
        block = Block(positions, self.engine.mode)
        first_layer, last_layer = self.layers.value
        layers = range(first_layer, last_layer + 1)
        if len(heads) < len(self.heads):
            return block.in_heads(product(layers, heads))
        if len(layers) < self.engine.adapter.n_layers:
            return replace(block, layers=tuple(layers))
        return block

    def _toggle(self, text: str, value: bool, tooltip: str) -> Pick:
        button = Pick(text, value, tooltip)
        button.observe(self.changed, "value")
        return button

    @contextmanager
    def _setting_controls(self) -> Iterator[None]:
        """Several controls count as one change."""
        self.is_setting_controls = True
        try:
            yield
        finally:
            self.is_setting_controls = False
        self.changed()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Jupyter hides a callback's errors, and the last picture would then pass for the new one."""
        try:
            yield
        except Exception as error:
            self.verdict.value = f"<b>{escape(str(error))}</b>"
            self.figure.layout.display = "none"
            self.attention.outputs = ()
            if not isinstance(error, AnchorlensError):
                raise


def _verdict(p_right: Any) -> str:
    word = "right" if says_right(p_right) else "wrong"
    return f"<b>{word}</b> (P = {p_right:.2f})"
