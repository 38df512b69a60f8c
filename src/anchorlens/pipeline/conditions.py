"""The interventions that have a name of ours: those of every run, and of the paper's experiments."""

import math
from dataclasses import dataclass
from functools import cache

from anchorlens.core.errors import Skip
from anchorlens.core.example import Example
from anchorlens.core.seeding import generator
from anchorlens.core.settings import RESTATED, Settings, Span
from anchorlens.engine.passes import Block, Pass
from anchorlens.pipeline.interventions import Apply, Examples, Intervention, Knockout, Swap

OWN_CONDITIONS = ("clean", "knockout", "random")  # every run reads these for every example


@dataclass(frozen=True)
class _WhereRestated(Knockout):
    """Any other example would repeat the run's own knockout."""

    def bind(self, examples: Examples) -> Apply:
        knock_out = super().bind(examples)
        blocks_subject = examples.settings.block != "context"

        def apply(example: Example) -> Pass:
            if not (blocks_subject and example.restated_positions):
                raise Skip("the response restates no blocked subject")
            return knock_out(example)

        return apply


@dataclass(frozen=True)
class _HiddenCopy(Intervention):
    """The control of a passage's knockout. A prompt has too few other tokens to hide as many, so they are added.

    The blocked tokens, shuffled, go in after the passage and are hidden. The knockout is as large, and loses nothing.
    """

    def bind(self, examples: Examples) -> Apply:
        settings = examples.settings

        @cache
        def shuffled(blocked: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(generator(settings.seed, "copy").sample(blocked, len(blocked)))

        def apply(example: Example) -> Pass:
            tokens = example.probed_tokens()
            copy = shuffled(tuple(example.token_ids[position] for position in example.blocked_positions))
            start = max(example.context_positions or example.blocked_positions) + 1
            if start > example.probe_position:
                raise Skip("nothing that is read comes after the passage")
            if len(example.token_ids) + len(copy) > examples.model.get("n_ctx", math.inf):
                raise Skip("with a copy of the passage it would not fit the model's context")
            block = Block(tuple(range(start, start + len(copy))), settings.mode)
            read = tuple(position + len(copy) for position in example.read_positions(settings.position))
            return Pass(tokens[:start] + copy + tokens[start:], block, read)

        return apply


def built_in(settings: Settings) -> dict[str, Intervention]:
    """The conditions of a run and of the paper's experiments."""
    blocked: tuple[Span, ...] = ("question", "context") if settings.block == "both" else (settings.block,)
    return {
        "clean": Intervention(),
        "knockout": Knockout(blocked),
        "random": Knockout("random") if settings.block == "question" else _HiddenCopy(),
        RESTATED: _WhereRestated((*blocked, "restated")),
        "token_patch": Swap("question", examples="right"),
        "token_patch_subject": Swap("subject", examples="right"),
        "token_patch_property": Swap("property", examples="right"),
        "token_patch_random": Swap("random", examples="right"),
        "answer_only": Swap("whole_question", source="nothing"),
    }
