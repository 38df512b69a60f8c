"""Q-/A-anchored activation patching, after Meng et al. (arXiv:2202.05262).

One layer's activation at the question (a Q patch) or at the answer (an A patch) is replaced by a donor's, the mean or
zeros, and the change is read downstream. The curves are kept for the Q-anchored and the A-anchored examples apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from anchorlens.core.errors import AnchorlensError, Skip
from anchorlens.core.example import Example, span_names
from anchorlens.core.results import Tables
from anchorlens.core.settings import Site, Source, Span
from anchorlens.engine.passes import Pass
from anchorlens.patching.measure import windows
from anchorlens.patching.measured import span_words
from anchorlens.patching.sweep import MEAN_COLUMNS, RESULT_COLUMNS, Sweep
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Patch
from anchorlens.stats.tables import from_rows, of_type
from anchorlens.visual.words import SITE_NAMES

_COLUMNS = (
    of_type("string", "dataset id")
    | of_type("Int64", "patched_layer read_layer")
    | of_type("string", "span site source donor readout")
    | RESULT_COLUMNS
    | {"stretched": "boolean"}
)
_SOURCE_WORDS = {"donor": "from a donor", "mean": "set to its mean", "zero": "set to zero"}


@dataclass(frozen=True, kw_only=True)
class PatchSweep(Sweep):
    name = "patch"
    order = 20
    title = "Activation patching"
    caption = (
        "One layer's activation is replaced at one span, which is a group of tokens such as the question's key "
        "words. Where a line leaves 0, the span carries something that the probe or the answer uses."
    )
    line_columns = ("span",)
    panel_columns = ("site", "source", "readout", "read_layer")
    layer_column = "patched_layer"
    tables = {"patches": ("dataset", *line_columns, *panel_columns)}
    summaries = ("patch_curves",)
    curve_columns = (
        of_type(str, "dataset span site source readout")
        | {"read_layer": "Int64", "pathway": str, "patched_layer": "int64"}
        | MEAN_COLUMNS
    )

    span: Span
    site: Site
    source: Source

    def __post_init__(self) -> None:
        super().__post_init__()
        span_names([self.span])
        Patch(self.span, site=self.site, source=self.source)  # which checks them
        if self.readout == "probe" and self.read_layer == 0:
            raise AnchorlensError("read_layer must be at least 1: the patched layers lie below it.")

    def check(self, sets: Sequence[ExampleSet]) -> None:
        if self.readout == "probe" and self.verdict_layer(sets[0]) == 0:
            raise AnchorlensError(
                "The probe that would be read is at layer 0, so there is no layer below it to patch. "
                'Set read_layer to a later one that has a probe, or readout="answer".'
            )
        reads_before_answer = self.readout == "answer" or sets[0].settings.position == "before_answer"
        if self.span == "answer" and reads_before_answer:
            raise AnchorlensError(
                "This readout comes before the answer appears, so patching the answer cannot change it. "
                'Use span="question" or "last_prompt_token".'
            )
        if any(examples.examples for examples in sets):
            super().check(sets)

    def prepare(self, examples: ExampleSet) -> Callable[[Example], Example]:
        measure = self.measure(examples)
        patched_positions = Patch(self.span, site=self.site, source=self.source).positions(examples)
        donor_for = examples.patch_donors(self.span, self.read_layer)

        def as_read(example: Example) -> Example:
            example = measure.as_read(example)
            if not example.span(self.span):
                raise Skip(f"no token of the {self.span} up to the one that is read")
            patched_positions(example)
            if self.source == "donor":
                donor_for(example)
            return example

        return as_read

    def run(self, examples: ExampleSet) -> Tables:
        measure = self.measure(examples)
        as_read = self.prepare(examples)
        layers = measure.layers[:-1] if self.readout == "probe" else measure.layers
        donor_for = examples.patch_donors(self.span, self.read_layer)
        patch = Patch(self.span, site=self.site, layers=layers, source=self.source).bind(examples, donor_for)

        def patched(example: Example) -> Pass:
            return measure.ask(example, patch(as_read(example)).edit)

        rows = []
        for example, by_layer in self.swept_rows(examples, "patch", patched, windows(layers, 1)):
            shared = asdict(self) | {"read_layer": self.verdict_layer(examples)}
            if self.source == "donor" and "skipped" not in by_layer[0]:
                example = as_read(example)
                donor = donor_for(example)
                shared["donor"] = donor.id
                shared["stretched"] = len(donor.span(self.span)) != len(example.span(self.span))
            rows += [shared | row for row in by_layer]
        table = from_rows(rows, _COLUMNS)
        n_stretched = table.loc[table["stretched"].fillna(False), "id"].nunique()
        if n_stretched:
            examples.say(
                f"{n_stretched} of {len(examples.rows)} donors of the {self.span} are stretched to its length."
            )
        return {"patches": table}

    @classmethod
    def line_name(cls, row: Any) -> str:
        return f"{span_words(row.span).capitalize()} patch"

    @classmethod
    def panel_order(cls, curves: pd.DataFrame) -> pd.Series:
        return curves["site"].map(list(SITE_NAMES).index)

    @classmethod
    def layer_label(cls, key: dict[str, Any]) -> str:
        return "Patched layer"

    @classmethod
    def edit_words(cls, key: dict[str, Any]) -> str:
        return f"{SITE_NAMES[key['site']]} {_SOURCE_WORDS[key['source']]}"

    @classmethod
    def panel_caveats(cls, key: dict[str, Any], rows: pd.DataFrame) -> dict[str, str]:
        draws_answer_patch = rows.loc[rows["span"] == "answer", "delta"].notna().any()
        if key["site"] == "resid_post" and draws_answer_patch:
            return {
                "The answer patch is a ceiling": "A ceiling overwrites the very token that the probe reads."
            }
        return {}

    @classmethod
    def caption_of(cls, curves: pd.DataFrame) -> str:
        caption = super().caption_of(curves)
        if (curves["source"] == "donor").any():
            return f"{caption} A donor is another example that supplies the new values."
        return caption
