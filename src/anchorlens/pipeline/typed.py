"""A question and an answer that the user types, as an example of a study, with probes that have not seen it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import Example, from_table
from anchorlens.core.results import Results
from anchorlens.core.settings import Site
from anchorlens.data import Question
from anchorlens.data.edits import NO_ANSWER
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Pass
from anchorlens.engine.readouts import Activations
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner
from anchorlens.probes import Probes
from anchorlens.stats.pathways import effects_table
from anchorlens.stats.tables import usable
from anchorlens.store.cache import Cache
from anchorlens.text.normalize import normalize

SCORE_COLUMNS = ["layer", "p_clean", "p_after", "delta_p", "pathway"]


@dataclass(frozen=True)
class Typed:
    """The example's `fold` is its row of `probes`. `about` says which probes those are."""

    example: Example
    probes: Probes
    site: Site
    about: str
    has_known_subject: bool  # from the user or the study, and not from our rule

    def scores(self, engine: Engine, block: Block | None) -> pd.DataFrame:
        """The probe's verdict by layer, clean and under `block`."""
        tokens, fold = self.example.probed_tokens(), np.array([self.example.fold])
        read = engine.run([Pass(tokens), Pass(tokens, block)], Activations(self.site))
        clean, after = (
            np.column_stack([self.probes.p_right(layer, fold, own) for layer, own in enumerate(one)])
            for one in read
        )
        return effects_table(self.example.dataset, [""], "knockout", clean, after, after)[SCORE_COLUMNS]


class Typist:
    """Builds prompts and finds spans as the run did. Nothing is written to its folder."""

    def __init__(self, results: Results, runner: Runner, dataset: str | None) -> None:
        self.results, self.sets = results, results.datasets(dataset)
        self.runner = runner.fresh(Cache())
        self.reader = AnswerReader(runner.settings, runner.progress, results.record)
        self.responder = Responder(self.runner, Labeller(runner.settings, reader=self.reader))
        rows = usable(results.examples[results.examples["dataset"].isin(self.sets)])
        self.known = rows.assign(
            words=rows["question"].map(normalize), topic=rows["subject"].fillna("").map(normalize)
        )

    def read(self, question: Question) -> Typed:
        if not isinstance(question.question, str) or not question.question.strip():
            raise AnchorlensError("The question must be some text.")
        if question.response is not None and not (
            isinstance(question.response, str) and question.response.strip()
        ):
            raise AnchorlensError("The answer must be some text. Leave it out to have the model answer.")
        question = self._as_in_study(replace(question, question=question.question.strip()))
        example = self._example(question)
        nearest, is_seen = self._nearest(example)
        name, stored = nearest["dataset"], Probes.stored(self.results.probes, nearest["dataset"])
        if is_seen:
            fold, about = int(nearest["fold"]), f"The probes of {name} that never saw this subject"
        else:
            stored = Probes(*(part.mean(0, keepdim=True) for part in stored))
            fold, about = 0, f"The mean of the probes of {name}"
        return Typed(
            replace(example, dataset=name, fold=fold),
            stored,
            self.runner.settings.site,
            about,
            bool(question.subject),
        )

    def _as_in_study(self, question: Question) -> Question:
        """A question of the study keeps its choices, context, subject and property, unless the user gives them."""
        for known in from_table(self.known[self.known["question"] == question.question][:1]):
            lacking = [name for name in ("choices", "context") if getattr(question, name) is None]
            question = replace(question, **{name: getattr(known, name) for name in lacking})
            if known.subject and not (question.subject or question.property):
                question = replace(
                    question, subject=known.subject, property=known.property, words_win=("question",)
                )
        return question

    def _example(self, question: Question) -> Example:
        self.reader.settle([question])
        [example] = self.responder.respond("", [question])
        if (
            example.skipped == NO_ANSWER and question.response
        ):  # such as "I don't know": then all of it is read
            [example] = self.responder.respond("", [replace(question, answer_span=question.response.strip())])
        if example.skipped == NO_ANSWER:
            raise AnchorlensError(f"There is no answer in the response {example.response!r}. Give one.")
        if example.skipped:
            raise AnchorlensError(f"This text cannot be used: {example.skipped}.")
        return example

    def _nearest(self, example: Example) -> tuple[pd.Series, bool]:
        """The study's example that says which set's probes to use, and whether they have trained on its group."""
        words, topic = normalize(example.question), normalize(example.subject or "") or None
        own = set(words.split())
        overlap = self.known["words"].map(
            lambda text: len(own & set(text.split())) / len(own | {*text.split(), ""})
        )
        overlap = overlap.mask(self.known["words"] == words, 2.0)
        rows = self.known[self.known["dataset"] == self.known.loc[overlap.idxmax(), "dataset"]]
        seen = pd.concat([rows[rows["words"] == words], rows[rows["topic"] == topic]])
        return (seen if len(seen) else rows).iloc[0], bool(len(seen))
