"""Does the probe check an answer against the passage? The measure of sources.py, with the passage alone exchanged.

answer  = gap of z(donor's passage, own question and response) / gap of z(own passage, own question and response)
context = gap of z(own passage, donor's question and response) / the same
match   = 1 − answer − context
"""

from collections.abc import Callable
from dataclasses import dataclass

from anchorlens.analysis.sources import SCORES, Mix, Sources, source_tables
from anchorlens.core.errors import Skip
from anchorlens.core.example import Example
from anchorlens.core.results import Results, Tables
from anchorlens.core.settings import Position
from anchorlens.engine.passes import Pass
from anchorlens.pipeline.donors import context_donors
from anchorlens.pipeline.example_set import ExampleSet

CONTEXT_SCORES = "context_source_scores"
CONTEXT_LATER = "context_source_means"


@dataclass(frozen=True, kw_only=True)
class ContextSources(Sources):
    name = "context_sources"
    order = 11
    tables = {CONTEXT_SCORES: ("dataset",)}
    summaries = ("context_sources", CONTEXT_LATER)
    result = "context_sources"
    part = "context"
    source_titles = {
        "answer": "The answer alone",
        "context": "The passage alone",
        "match": "Their match",
        "knockout": "Removed by knockout",
    }
    title = "Passage or memory"
    caption = (
        "Our measure, not the paper's. The signal is how much higher the probe scores right answers than wrong "
        "ones. The answer's share is what is left of it after another example's passage, and the passage's is what "
        "is left when all else is another example's. The rest needs both: the probe checks one against the other."
    )

    def obstacle(self, examples: ExampleSet) -> str | None:
        has_passage = any(example.context_positions for example in examples.whole.examples)
        return None if has_passage else "no example has a context"

    def mixer(self, examples: ExampleSet) -> Callable[[Example], Mix]:
        position = examples.settings.position
        donor_for = context_donors(examples.whole.examples, examples.settings.seed)

        def mix(example: Example) -> Mix:
            if not example.context_positions:
                raise Skip("it has no context")
            donor = donor_for(example)
            return Mix(
                donor, _with_passage(example, donor, position), _with_passage(donor, example, position)
            )

        return mix

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        scores = results.extras[CONTEXT_SCORES].rename(columns={"z_own_context": "z_own_question"})
        tables = source_tables(results.examples, scores).values()
        renamed = [table.replace({"source": {"question": "context"}}) for table in tables]
        return dict(zip(cls.summaries, renamed, strict=True))

    @classmethod
    def confounded(cls, results: Results) -> dict[str, str]:
        """No response is cut, so only a probe that cannot see the answer misleads."""
        if results.record["settings"]["position"] != "before_answer" or CONTEXT_LATER not in results.extras:
            return {}
        reason = (
            "the probe reads the token before the answer, so the answer's share is that of what precedes it."
        )
        return {name: f"{name}: {reason}" for name in results.extras[CONTEXT_LATER]["dataset"]}


def sources_of(results: Results) -> type[Sources]:
    """Those that the summary rests on: the passage's if the run hides it, unless it has only the question's."""
    if results.block == "context":
        has_only_question = SCORES in results.extras and CONTEXT_SCORES not in results.extras
        return Sources if has_only_question else ContextSources
    return Sources


def _with_passage(example: Example, donor: Example, position: Position) -> Pass:
    tokens = example.probed_tokens()
    first = example.context_positions[0]
    last = example.context_positions[-1]
    read = example.read_positions(position)
    if last >= read[0]:
        raise Skip("the probe reads a token of the passage")
    passage = donor.token_ids[donor.context_positions[0] : donor.context_positions[-1] + 1]
    shift = len(passage) - (last + 1 - first)
    return Pass(tokens[:first] + passage + tokens[last + 1 :], read=tuple(place + shift for place in read))
