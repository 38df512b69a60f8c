"""The notebook widget of `Study.explore`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from itertools import product
from typing import Any

import ipywidgets as widgets

from anchorlens.core.errors import AnchorlensError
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
_STYLE = "<style>.al-pick.mod-active { background: #e69f00 !important; color: black !important; }</style>"


def explore(
    results: Results, runner: Runner, question: str | None, answer: str | None, dataset: str | None
) -> Any:
    """The widget, which opens with the given text or with a right answer of the study."""
    typist = Typist(results, runner, dataset)
    known = typist.known
    if question is None:
        first = known.sort_values("correct", ascending=False, kind="stable").fillna({"context": ""}).iloc[0]
        return Explorer(typist, first["question"], answer or first["response"].strip(), first["context"]).box
    contexts = known.loc[known["question"] == question, "context"].dropna()
    return Explorer(typist, question, answer or "", next(iter(contexts), "")).box


class Explorer:
    """The controls, and what they show. Every change runs the model again."""

    def __init__(self, typist: Typist, question: str, answer: str, context: str) -> None:
        self.typist, self.engine, self.busy = typist, typist.runner.engine, False
        self.warnings = about_probes(typist.results)
        self.typed: Typed | None = None
        self.picks: dict[int, Any] = {}
        last, n_heads = self.engine.adapter.n_layers - 1, self.engine.adapter.n_heads
        text: dict[str, Any] = {
            "continuous_update": False,
            "layout": {"width": "min(45em, 98%)"},
            "style": _LABEL,
        }
        self.question = widgets.Text(question, description="Question", **text)
        self.answer = widgets.Text(
            answer, description="Answer", placeholder="Empty: the model answers", **text
        )
        self.context = widgets.Text(context, description="Context", placeholder="None", **text)
        self.layers = widgets.IntRangeSlider(value=(0, last), max=last, description="Block in layers", **text)
        self.layer = widgets.IntSlider(
            choose_layer("layer", None, last + 1), max=last, description="Look at layer", **text
        )
        self.heads = [self._pick(str(head), True, f"Block in head {head}") for head in range(n_heads)]
        self.tokens, self.verdict = widgets.HBox(layout=_WRAPPED), widgets.HTML()
        self.figure, self.attention = widgets.Image(layout={"width": "min(36em, 100%)"}), widgets.Output()
        for field in (self.question, self.answer, self.context):
            field.observe(self.read_text, "value")
        for slider in (self.layers, self.layer):
            slider.observe(self.show, "value")
        every = [widgets.Button(description=word, layout={"width": "auto"}) for word in ("All", "None")]
        for button in every:
            button.on_click(lambda pressed: self.set_heads(pressed.description == "All"))
        self.box = widgets.VBox(
            [
                widgets.HTML(
                    _STYLE + "Press Enter after typing. Orange tokens and heads are blocked: click to change."
                ),
                *(self.question, self.answer, self.context, self.tokens, self.layers),
                widgets.HBox([widgets.Label("Block in heads"), *self.heads, *every], layout=_WRAPPED),
                *(self.layer, self.verdict, self.figure, self.attention),
            ]
        )
        self.read_text()

    def read_text(self, _: object = None) -> None:
        """A new text starts with the tokens that the run would block."""
        self.typed, self.tokens.children = None, ()
        with self._reporting():
            given: dict[str, Any] = {
                "response": self.answer.value.strip() or None,
                "context": self.context.value.strip(),
            }
            self.typed = self.typist.read(Question(id="", question=self.question.value, **given))
            example = self.typed.example
            labels = token_labels(self.engine.adapter.tokenizer, example.probed_tokens())
            self.picks = {
                at: self._pick(show_whitespace(labels[at]), at in example.blocked_positions, f"Position {at}")
                for at in range(max(example.own_start(), 1), example.probe_position)
            }
            probed = widgets.Label(f"{show_whitespace(labels[-1])} ← the probe reads this token")
            self.tokens.children = [*self.picks.values(), probed]
        self.show()

    def set_heads(self, blocked: bool) -> None:
        self.busy = True
        for head in self.heads:
            head.value = blocked
        self.busy = False
        self.show()

    def show(self, _: object = None) -> None:
        if self.busy or self.typed is None:
            return
        with self._reporting():
            self.typist.runner.model.engine()  # refuses a model that the user has edited meanwhile
            block, layer, example = self._block(), self.layer.value, self.typed.example
            scores = self.typed.scores(self.engine, block)
            figure = draw(probe_scores_chart(scores, self.typed.about), Canvas(width=5.6, height=2.9))
            figure.savefig(image := io.BytesIO(), format="png", dpi=120)
            shown = replace(example, blocked_positions=block.keys if block else ())
            heads, model = range(len(self.heads)), self.typist.results.record["model"]["name"]
            view = attention_of(self.engine, shown, layer, heads, model, block=block)
            clean, after = (
                f"<b>{'right' if says_right(p) else 'wrong'}</b> (P = {p:.2f})"
                for p in scores.loc[layer, ["p_clean", "p_after"]]
            )
            warning = self.warnings.get(example.dataset, "")
            self.verdict.value = (
                f"At layer {layer} the probe calls “{escape(example.answer or '')}” {clean} on the clean pass, "
                f"and {after} after knockout. {escape(warning)}"
            )
            self.figure.value, self.figure.layout.display = image.getvalue(), None
            self.attention.outputs = (
                {"output_type": "display_data", "data": {"text/html": str(view)}, "metadata": {}},
            )

    def _block(self) -> Block | None:
        keys = tuple(at for at, pick in self.picks.items() if pick.value)
        heads = [head for head, pick in enumerate(self.heads) if pick.value]
        if not keys or not heads:
            return None
        block, layers = Block(keys, self.engine.mode), range(self.layers.value[0], self.layers.value[1] + 1)
        if len(heads) < len(self.heads):
            return block.in_heads(product(layers, heads))
        return block if len(layers) == self.engine.adapter.n_layers else replace(block, layers=tuple(layers))

    def _pick(self, text: str, value: bool, tooltip: str) -> Any:
        button = widgets.ToggleButton(value, description=text, tooltip=tooltip, layout={"width": "auto"})
        button.observe(self.show, "value")
        return button.add_class("al-pick")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Jupyter hides a callback's errors, and the last picture would then pass for the new one."""
        try:
            yield
        except Exception as error:
            self.verdict.value = f"<b>{escape(str(error))}</b>"
            self.figure.layout.display, self.attention.outputs = "none", ()
            if not isinstance(error, AnchorlensError):
                raise
