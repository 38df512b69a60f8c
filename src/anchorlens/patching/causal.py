"""Causal tracing, from Meng et al., "Locating and Editing Factual Associations in GPT" (arXiv:2202.05262).

1. Noise on the subject's embeddings corrupts the run.
2. One token's clean activation is written back, in one layer or a window of layers.
3. The effect is how much of the probability returns, averaged by the token's role.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.analysis import causal as analysis
from anchorlens.core.errors import AnchorlensError, Skip, check_choice
from anchorlens.core.example import Example
from anchorlens.core.seeding import generator
from anchorlens.core.settings import SITES, Site, check_integer
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Noise, Overwrite, Pass
from anchorlens.patching.measure import Measure, compare, in_windows, windows
from anchorlens.patching.plan import Plan, Tables
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.tables import CAUSAL_SCORE_COLUMNS, from_rows

NOISE = 3.0  # standard deviations of the embeddings
_SHARD = 4

Draws = list[tuple[Noise, dict[str, int]]]  # each draw's noise, and the token that it restores for each role


def noised_positions(example: Example) -> tuple[int, ...]:
    """Every copy of the subject. A user's own question positions count as the subject."""
    named = example.subject_positions or example.property_positions
    return tuple(example.span(("subject" if named else "question", "restated")))


def token_roles(subject: tuple[int, ...], last: int) -> dict[str, list[int]]:
    """The positions of each role that the prompt has. A subject's only token counts as its last."""
    roles: dict[str, list[int]] = {role: [] for role in analysis.ROLES}
    for at in range(subject[0], last + 1):
        if at in subject:
            follows = "subject_middle" if at - 1 in subject else "subject_first"
            roles[follows if at + 1 in subject else "subject_last"].append(at)
        elif at < last:
            roles["next" if at - 1 in subject else "further"].append(at)
    return {role: positions for role, positions in (roles | {"last": [last]}).items() if positions}


@dataclass(frozen=True, kw_only=True)
class CausalTrace(Plan):
    keys = analysis.KEYS
    site: Site
    window: int | None
    noise: float
    draws: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("site", self.site, SITES)
        check_integer("draws", self.draws, 1)
        check_integer("window", 1 if self.window is None else self.window, 1)
        if not isinstance(self.noise, Real) or not 0 < self.noise < math.inf:
            raise AnchorlensError(f"noise must be a number above 0, not {self.noise!r}.")

    def prepare(self, examples: ExampleSet) -> Callable[[Example], tuple[Pass, Draws]]:
        measure = self.measure(examples)

        def draw_for(example: Example) -> tuple[Pass, Draws]:
            clean = measure.ask(example)
            subject = noised_positions(replace(example, probe_position=clean.read[0]))
            if example.subject_visible:
                raise Skip(
                    "part of the subject is at position 0 (see add_bos), or shares a token with the template"
                )
            if not subject:
                raise Skip("no token of the subject up to the one that is read")
            draws, roles = [], token_roles(subject, clean.read[0])
            for index in range(self.draws):
                draw = generator(examples.settings.seed, "noise", example.id, index)
                noise = Noise(subject, float(self.noise), draw.getrandbits(32))
                # One token of each role estimates the role's mean, at a cost that does not grow with its size.
                draws.append((noise, {role: draw.choice(positions) for role, positions in roles.items()}))
            return clean, draws

        return draw_for

    def run(self, examples: ExampleSet) -> Tables:
        measure, (jobs, skipped) = self.measure(examples), examples.passes(self.prepare(examples))
        examples.say_skipped("causal tracing", Counter(skipped.values()))
        # One attention or MLP output seldom matters alone. Meng et al. restore 10 layers of 48.
        width = self.window or (1 if self.site == "resid_post" else max(round(examples.n_layers / 5), 1))

        def work(engine: Engine, own: list[tuple[Pass, Draws]]) -> Tensor:
            return torch.stack([self._scores(engine, measure, width, *job) for job in own])

        inputs = [measure.readout, len(measure.layers), self.site, width]
        scores = examples.compute("causal_trace", jobs, work, inputs, _SHARD)
        about = measure.columns | {
            "site": self.site,
            "window": width,
            "noise": self.noise,
            "draws": self.draws,
        }
        rows: list[dict[str, Any]] = [
            about | examples.about(row) | {"skipped": why} for row, why in skipped.items()
        ]
        for row, found in scores.items():
            probabilities = measure.probability(found)
            clean, corrupted, *restored = measure.kept(probabilities, probabilities[0, 0]).mean(0)
            own = about | examples.about(row) | {"clean": clean, "corrupted": corrupted}
            cells = [(role, layer) for role in jobs[row][1][0][1] for layer in measure.layers]
            rows += [
                own | {"role": role, "layer": layer, "effect": after - corrupted}
                for (role, layer), after in zip(cells, restored, strict=False)
            ]
        return {analysis.SCORES: from_rows(rows, CAUSAL_SCORE_COLUMNS)}

    def _scores(
        self, engine: Engine, measure: Measure, width: int, clean: Pass, draws: Draws
    ) -> Float[Tensor, "draw score"]:
        """The clean score, the corrupted one, and one for each role and layer. NaN fills the place of absent roles."""
        swept = windows(measure.layers, width)

        def restoring(at: int) -> list[Any]:
            return in_windows(Overwrite(self.site, (at,), Pass(clean.tokens, read=(at,))), swept)

        edits = [[edit for at in tokens.values() for edit in restoring(at)] for _, tokens in draws]
        found = compare(engine, [replace(clean, noise=noise) for noise, _ in draws], edits, measure.readout)
        scores = found.new_full((len(draws), 2 + len(analysis.ROLES) * len(swept)), torch.nan)
        scores[:, 0], scores[:, 1 : 1 + found.shape[1]] = engine.run([clean], measure.readout)[0], found
        return scores
