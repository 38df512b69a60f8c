"""A question and an answer that the user types, as an example of a study, with probes that have not seen it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import SENTENCE, STATEMENT, Example, from_table, shared_kind, to_table
from anchorlens.core.results import Results
from anchorlens.core.settings import Position, Site
from anchorlens.data import Question
from anchorlens.data.edits import NO_ANSWER
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.tasks import probed_pass
from anchorlens.probes import Probes
from anchorlens.probes.given import GivenProbes
from anchorlens.probes.scoring import SEEN_BY_ALL
from anchorlens.probes.ties import Ties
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
    position: Position
    about: str
    has_known_subject: bool  # from the user or the study, and not from our rule

    def scores(self, engine: Engine, block: Block | None) -> pd.DataFrame:
        """The probe's verdict by layer, clean and under `block`."""
        fold = np.array([self.example.fold])
        layers = self.probes.layers

        def p_right(by_layer: Tensor) -> np.ndarray:
            return np.column_stack([self.probes.p_right(layer, fold, by_layer[layer]) for layer in layers])

        passes = [probed_pass(self.example, self.position, edit) for edit in (None, block)]
        clean, blocked = engine.means(passes, self.site).split(1, dim=1)
        p_clean = p_right(clean)
        p_after = p_right(blocked)
        table = effects_table(self.example.dataset, [""], "knockout", p_clean, p_after, p_after, layers)
        return table[SCORE_COLUMNS]


class Typist:
    """Builds prompts and finds spans as the run did. Nothing is written to its folder."""

    def __init__(self, results: Results, runner: Runner, dataset: str | None) -> None:
        self.results = results
        self.sets = results.datasets(dataset)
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
        response = question.response
        if response is not None and (not isinstance(response, str) or not response.strip()):
            raise AnchorlensError("The answer must be some text. Leave it out to have the model answer.")
        question = self._as_in_study(replace(question, question=question.question.strip()))
        example = self._example(self._of_the_studys_kind(question))
        nearest, is_seen = self._nearest(example)
        name = nearest["dataset"]
        probes = Probes.stored(self.results.probes, name)
        if given := self.runner.given_probes:
            fold_group = nearest.get("fold_group") if is_seen else None
            [ties] = Ties.of(to_table([example]))
            ties = ties._replace(fold_group=fold_group if isinstance(fold_group, str) else None)
            probes, fold, description = _given_probes_for(given, name, ties, probes.n_layers)
            if nearest["words"] == normalize(example.question):  # as the run scored it
                probes = Probes.stored(self.results.probes, name)
                fold = int(nearest["fold"])
        elif is_seen:
            fold = int(nearest["fold"])
            description = f"The probes of {name} that never saw this subject"
        else:
            probes = probes.mean()
            fold = 0
            description = f"The mean of the probes of {name}"
        return Typed(
            replace(example, dataset=name, fold=fold),
            probes,
            self.runner.settings.site,
            self.runner.settings.position,
            description,
            bool(question.subject),
        )

    def _as_in_study(self, question: Question) -> Question:
        """A question of the study keeps its choices, context, subject and property, unless the user gives them."""
        matches = self.known[self.known["question"] == question.question]
        if matches.empty:
            return question
        [known] = from_table(matches[:1])
        if question.choices is None:
            question = replace(question, choices=known.choices)
        if question.context is None:
            question = replace(question, context=known.context)
        if known.subject and not (question.subject or question.property):
            question = replace(
                question, subject=known.subject, property=known.property, words_win=("question",)
            )
        return question

    def _of_the_studys_kind(self, question: Question) -> Question:
        """Among statements the question is one, and among sentences all of the answer is read."""
        kind = shared_kind(self.known)
        if kind == STATEMENT:
            if question.response not in (None, question.question):
                raise AnchorlensError(
                    "This study reads statements. Give one as the question, with no answer."
                )
            return replace(question, response=question.question, answer_by=STATEMENT)
        if kind == SENTENCE and question.response:
            return replace(question, answer_by=SENTENCE)
        return question

    def _example(self, question: Question) -> Example:
        self.reader.settle([question])
        [example] = self.responder.respond("", [question])
        if example.skipped == NO_ANSWER and question.response:
            # A response such as "I don't know" holds no answer, so all of it is read.
            [example] = self.responder.respond("", [replace(question, answer_span=question.response.strip())])
        if example.skipped == NO_ANSWER:
            raise AnchorlensError(f"There is no answer in the response {example.response!r}. Give one.")
        if example.skipped:
            raise AnchorlensError(f"This text cannot be used: {example.skipped}.")
        return example

    def _nearest(self, example: Example) -> tuple[pd.Series, bool]:
        """The study's example that says which set's probes to use, and whether they have trained on its group."""
        words = normalize(example.question)
        topic = normalize(example.subject or "") or None
        word_set = set(words.split())

        def overlap_with(text: str) -> float:
            other_words = set(text.split())
            return len(word_set & other_words) / (len(word_set | other_words) + 1)  # both may be empty

        overlap = self.known["words"].map(overlap_with)
        overlap = overlap.mask(self.known["words"] == words, 2.0)  # the very same question beats any overlap
        dataset = self.known.loc[overlap.idxmax(), "dataset"]
        rows = self.known[self.known["dataset"] == dataset]
        seen = pd.concat([rows[rows["words"] == words], rows[rows["topic"] == topic]])
        if len(seen):
            return seen.iloc[0], True
        return rows.iloc[0], False


def _given_probes_for(given: GivenProbes, dataset: str, ties: Ties, n_layers: int) -> tuple[Probes, int, str]:
    """The probes, the fold and their description. Text that is new to the run may not be new to the probes."""
    held_out = given.held_out(dataset, ties)
    if held_out is None:
        return given.mean(dataset, n_layers), 0, "The given probes"
    if len(held_out.folds) > 1:
        raise AnchorlensError(f"This text cannot be used: {SEEN_BY_ALL}.")
    [fold] = held_out.folds
    description = f"The given probes of {held_out.source} that never saw this subject"
    return given.of_folds(held_out.source, n_layers), fold, description
