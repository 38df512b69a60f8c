"""Causal tracing, from Meng et al., "Locating and Editing Factual Associations in GPT" (arXiv:2202.05262).

1. Noise on the subject's embeddings corrupts the run.
2. One token's clean activation is written back, in one layer or a window of layers.
3. The effect is how much of the probability returns, averaged by the token's role.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, Skip, check_choice
from anchorlens.core.example import STATEMENT, Example
from anchorlens.core.results import Results, Tables
from anchorlens.core.seeding import generator
from anchorlens.core.settings import SITES, Site, check_integer, settle
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Edit, Noise, Overwrite, Pass
from anchorlens.engine.readouts import Readout
from anchorlens.patching.measure import check_window, compare, in_windows, windows
from anchorlens.patching.measured import Measured, notes_on_read_probes
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.tasks import Task
from anchorlens.stats.estimates import ratio
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.tables import build, from_rows, of_type, split_by, to_wide, usable
from anchorlens.store.cache import Tensors
from anchorlens.visual.building import empty_chart, floats, signed_limits
from anchorlens.visual.chart import Arrangement, Axis, Chart, HeatMap, Ticks
from anchorlens.visual.words import SITE_NAMES

ROLES = {
    "subject_first": "First subject token",
    "subject_middle": "Middle subject tokens",
    "subject_last": "Last subject token",
    "next": "Next token",
    "further": "Further tokens",
    "last": "Last token",
}
KEYS = ("dataset", "site", "readout", "read_layer", "window", "noise")

_SHARD = 4
_OPTION_COLUMNS = (
    of_type("string", "site readout") | of_type("Int64", "read_layer window draws") | {"noise": float}
)
_SCORE_COLUMNS = (
    of_type("string", "dataset id role")
    | {"layer": "Int64"}
    | of_type(float, "clean corrupted effect")
    | _OPTION_COLUMNS
    | of_type("string", "group skipped")
)
_MEAN_COLUMNS = (
    of_type(str, "dataset role")
    | {"layer": "int64"}
    | of_type(float, "effect low high clean corrupted")
    | {"n": "int64"}
    | _OPTION_COLUMNS
)


class Draw(NamedTuple):
    """One draw of noise, and the position that it restores for each role."""

    noise: Noise
    restored: dict[str, int]


class Corruptions(NamedTuple):
    clean: Pass
    draws: list[Draw]


@dataclass(frozen=True)
class Restore(Task[Corruptions]):
    kind = "causal_trace"
    readout: Readout
    n_layers: int
    site: Site
    window: int

    def compute(self, engine: Engine, items: list[Corruptions]) -> Tensors:
        return {"scores": torch.stack([self._scores(engine, *example) for example in items])}

    def released_inputs(self, items: list[Corruptions]) -> object:
        return [[self.readout, self.n_layers, self.site, self.window], items]

    def _scores(self, engine: Engine, clean: Pass, draws: list[Draw]) -> Float[Tensor, "draw score"]:
        """The clean score, the corrupted one, and one for each role and layer. NaN fills the place of absent roles."""
        swept = windows(range(self.n_layers), self.window)

        def restorations(draw: Draw) -> list[Edit]:
            edits = []
            for position in draw.restored.values():
                clean_activation = Pass(clean.tokens, read=(position,))
                edits += in_windows(Overwrite(self.site, (position,), clean_activation), swept)
            return edits

        corrupted = [replace(clean, noise=draw.noise) for draw in draws]
        measured = compare(engine, corrupted, [restorations(draw) for draw in draws], self.readout)
        scores = measured.new_full((len(draws), 2 + len(ROLES) * len(swept)), torch.nan)
        scores[:, 0] = engine.run([clean], self.readout)[0]
        scores[:, 1 : 1 + measured.shape[1]] = measured
        return scores


@dataclass(frozen=True, kw_only=True)
class CausalTrace(Measured):
    name = "causal_trace"
    order = 23
    tables = {"causal_scores": KEYS}
    summaries = ("causal_trace",)
    result = "causal_trace"
    title = "Causal trace"
    caption = (
        "Noise on the subject lowers the probability. Then one token's clean activation is put back. Blue cells "
        "are the tokens and layers where that brings the probability back. Each panel has its own scale."
    )

    site: Site
    window: int | None
    noise: float
    draws: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("site", self.site, SITES)
        settle(self, draws=check_integer("draws", self.draws, 1))
        if self.window is not None:
            settle(self, window=check_integer("window", self.window, 1))
        is_number = isinstance(self.noise, Real) and not isinstance(self.noise, bool)
        if not is_number or not 0 < self.noise < math.inf:
            raise AnchorlensError(f"noise must be a number above 0, not {self.noise!r}.")
        settle(self, noise=float(self.noise))

    def obstacle(self, examples: ExampleSet) -> str | None:
        if examples.kind == STATEMENT and self.readout == "answer":
            return 'a statement has no answer that follows its subject. Set readout="probe"'
        return None

    def check(self, sets: Sequence[ExampleSet]) -> None:
        if self.window is not None:
            check_window(self.window, sets[0].n_layers)
        super().check(sets)

    def prepare(self, examples: ExampleSet) -> Callable[[Example], Corruptions]:
        measure = self.measure(examples)

        def corrupt(example: Example) -> Corruptions:
            clean = measure.ask(example)
            last = example.probe_position if measure.probes else clean.read[0]
            subject = noised_positions(replace(example, probe_position=last))
            if example.subject_visible:
                raise Skip(
                    "part of the subject is at position 0 (see add_bos), or shares a token with the template"
                )
            if not subject:
                raise Skip("no token of the subject up to the one that is read")
            roles = token_roles(subject, last)
            draws = []
            for index in range(self.draws):
                random = generator(examples.settings.seed, "noise", example.id, index)
                noise = Noise(subject, self.noise, random.getrandbits(32))
                # One token of each role estimates the role's mean, at a cost that does not grow with its size.
                draws.append(
                    Draw(noise, {role: random.choice(positions) for role, positions in roles.items()})
                )
            return Corruptions(clean, draws)

        return corrupt

    def run(self, examples: ExampleSet) -> Tables:
        measure = self.measure(examples)
        corruptions, skipped = examples.prepare(self.prepare(examples))
        examples.say_skipped("causal tracing", skipped)
        window = self.window or self._default_window(examples.n_layers)
        task = Restore(measure.readout, len(measure.layers), self.site, window)
        options = measure.columns | {
            "site": self.site,
            "window": window,
            "noise": self.noise,
            "draws": self.draws,
        }
        rows = [options | examples.identify(row) | {"skipped": reason} for row, reason in skipped.items()]
        for row, scores in examples.compute(task, corruptions, _SHARD).by_item().items():
            probabilities = measure.probability(scores.numpy())
            clean, corrupted, *restored = measure.kept(probabilities, probabilities[0, 0]).mean(0)
            shared = options | examples.identify(row) | {"clean": clean, "corrupted": corrupted}
            cells = product(corruptions[row].draws[0].restored, measure.layers)
            for (role, layer), after in zip(cells, restored, strict=False):
                rows.append(shared | {"role": role, "layer": layer, "effect": after - corrupted})
        return {"causal_scores": from_rows(rows, _SCORE_COLUMNS)}

    def _default_window(self, n_layers: int) -> int:
        """One attention or MLP output seldom matters alone. Meng et al. restore 10 layers of 48."""
        return 1 if self.site == "resid_post" else max(round(n_layers / 5), 1)

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        blocks = []
        for key, rows in split_by(usable(results.extras["causal_scores"]), (*KEYS, "draws")):
            blocks += [key | means for means in _role_means(rows)]
        return {"causal_trace": build(blocks, _MEAN_COLUMNS)}

    @classmethod
    def can_chart(cls, results: Results) -> bool:
        return "causal_trace" in results.extras

    @classmethod
    def chart(cls, results: Results) -> Chart:
        means = results.extras["causal_trace"]
        return causal_trace_chart(results.model_name, means).with_notes(notes_on_read_probes(results, means))


def noised_positions(example: Example) -> tuple[int, ...]:
    """Every copy of the subject. A user's own question positions count as the subject."""
    is_named = example.subject_positions or example.property_positions
    return tuple(example.span(("subject" if is_named else "question", "restated")))


def token_roles(subject: tuple[int, ...], last: int) -> dict[str, list[int]]:
    """The positions of each role that the prompt has. A subject's only token counts as its last."""
    roles: dict[str, list[int]] = {role: [] for role in ROLES}
    in_subject = set(subject)
    for position in range(subject[0], last + 1):
        follows_subject = position - 1 in in_subject
        if position in in_subject and position + 1 not in in_subject:
            roles["subject_last"].append(position)
        elif position in in_subject:
            roles["subject_middle" if follows_subject else "subject_first"].append(position)
        elif position < last:
            roles["next" if follows_subject else "further"].append(position)
    roles["last"] = [last]
    return {role: positions for role, positions in roles.items() if positions}


def _role_means(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Each role's mean is over the examples that have such a token."""
    examples = rows.drop_duplicates("id")
    layers = np.unique(rows["layer"].to_numpy(int))
    bootstrap = Bootstrap(examples["group"])
    probabilities = examples[["clean", "corrupted"]].mean().to_dict()
    for role in ROLES:
        by_layer = to_wide(rows[rows["role"] == role], "effect", examples["id"], "layer")
        effects = by_layer.reindex(columns=layers).to_numpy(float)
        interval = bootstrap.mean(effects).interval()
        yield probabilities | {
            "role": role,
            "layer": layers,
            "effect": ratio(np.nansum(effects, axis=0), interval.n),  # also where too few give no interval
            "low": interval.low,
            "high": interval.high,
            "n": interval.n,
        }


def causal_trace_chart(model: str, means: pd.DataFrame) -> Chart:
    """A heat map for each set and site."""
    if means.empty:
        return empty_chart("Causal trace", "No example has a subject to corrupt.")
    traces = split_by(means.sort_values("dataset", kind="stable"), KEYS)
    panels = [_trace_map(key, rows) for key, rows in traces]
    max_columns = 1 if len(panels) < 4 else 2
    return Chart(
        panels,
        heading=f"{model}: what returns when one clean activation is restored",
        arrangement=Arrangement(max_columns=max_columns, panel_size=(3.9, 1.45), side_margin=2.6),
    )


def _trace_map(key: dict[str, Any], rows: pd.DataFrame) -> HeatMap:
    effects = floats(rows.pivot(index="role", columns="layer", values="effect").loc[list(ROLES)])
    sample_sizes = rows.groupby("role")["n"].max()
    role_labels = []
    for role, words in ROLES.items():
        short_words = words.removesuffix(" tokens").removesuffix(" token")
        role_labels.append(f"{short_words} ({sample_sizes[role]:,})")
    x_label = "Restored layer" if key["window"] == 1 else f"Centre of {key['window']} restored layers"
    return HeatMap(
        _trace_title(key, rows.iloc[0]),
        x=Axis(x_label),
        y=Axis("Token (n)", ticks=Ticks(role_labels)),
        values=effects,
        value_label="Gain (points)",
        value_limits=signed_limits(effects),
        first_row_on_top=True,
        dataset=key["dataset"],
        reads_probe=key["readout"] == "probe",
    )


def _trace_title(key: dict[str, Any], row: pd.Series) -> str:
    readout = f"Verdict at layer {key['read_layer']}" if key["readout"] == "probe" else "Answer"
    return (
        f"{key['dataset']}: {SITE_NAMES[key['site']]}\n"
        f"{readout}: {row['clean']:.1f}% clean, {row['corrupted']:.1f}% with noise of {key['noise']:g}σ"
    )
