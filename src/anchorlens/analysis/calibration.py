"""Calibration: three sets in which the source of the label is known, and what the method recovers of it.

The sets are made from facts that a model knows. Two facts of one relation, (q1, a1) and (q2, a2), give a block of four
rows in each set. m1 and m2 are made-up words.

    Set        "Right" rows     "Wrong" rows               The label shows in
    Match      q1 a1, q2 a2     q1 a2, q2 a1               only the two together
    Answer     q1 a2, q2 a1     q1 m1, q2 m2               the answer alone
    Question   q1 a2, q2 a1     q(m1) a2, q(m2) a1         the question alone

Each set is planted twice: with bare answers, and with sentences that restate the row's own question before they answer.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from anchorlens.analysis.sources import LATER, SCORES, SOURCES, source_tables
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Results
from anchorlens.core.seeding import generator
from anchorlens.data import Question, QuestionSet, load_sets
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.ranks import Ranks
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.starting import start_run
from anchorlens.text.normalize import normalize
from anchorlens.text.prompts import continue_prompt

Pair = tuple[Question, Question]

FEWEST_BLOCKS = 15
BLOCK_ROWS = 4

IN_SENTENCES = " in sentences"  # ends the name of such a set

_TOLERANCE = 0.15
_ONSETS = (*"bdfgklmnprstvz", "br", "dr", "gl", "kr", "pl", "tr")
_LEAD_INS = {  # by built-in relation
    "capital": "The capital of {} is",
    "currency": "The currency of {} is the",
    "largest_city": "The most populous city in {} is",
    "author": "The author of {} is",
    "birth_country": "{} was born in",
    "food_country": "{} comes from",
    "painter": "{} was painted by",
    "sport": "{} is famous for",
    "city_country": "The city of {} is in",
    "city_state": "The city of {} is in the US state of",
    "landmark_country": "{} is in",
    "state_capital": "The capital of the US state of {} is",
    "atomic_number": "The atomic number of {} is",
    "element_symbol": "The chemical symbol of {} is",
    "field_of_study": "The study of {} is called",
    "formula": "The chemical formula of {} is",
    "si_unit": "The SI unit of {} is the",
    "species_name": "The common name of the species {} is the",
}


def plant(runner: Runner, ranks: Ranks, n_blocks: int) -> dict[str, QuestionSet]:
    """Have the model answer the built-in questions, and make the planted sets from those that it gets right."""
    settings = runner.settings
    built_in = load_sets(None)
    labeller = Labeller(settings, reader=AnswerReader(settings, runner.progress))
    start_run(runner, labeller, built_in, ranks)
    responder = Responder(runner, labeller)
    facts = []
    for name, question_set in built_in.items():
        questions = question_set.questions
        examples = runner.map(f"{name}: what the model knows", questions, partial(responder.respond, name))
        for question, example in zip(questions, examples, strict=True):
            if example.correct and not (example.skipped or example.span_disagrees):
                facts.append(replace(question, response=example.answer))
    pairs = pair_up(facts, n_blocks, settings.seed)
    if len(pairs) < FEWEST_BLOCKS:
        raise AnchorlensError(
            f"The model answers {len(facts):,} of the built-in questions right, which gives {len(pairs)} pairs of "
            f"facts, and calibration needs {FEWEST_BLOCKS}. Try another prompt or a larger model."
        )
    runner.progress.say(
        f"The model knows {len(facts):,} built-in facts, of which {2 * len(pairs):,} are planted."
    )

    def with_ids(row: Question) -> Question:
        prompt = responder.prompter.build(row.question).tokens
        response = continue_prompt(responder.tokenizer, prompt, row.response or "")
        row = replace(row, response_ids=tuple(response.ids))
        if row.response == row.answer_span:
            return row
        # The lead-in may hold the answer's words too, as in "The capital of Singapore is Singapore".
        start = response.text.rindex(row.answer_span or "")
        steps = response.overlapping([(start, start + len(row.answer_span or ""))])
        return replace(row, answer_positions=tuple(len(prompt.ids) + step for step in steps))

    planted = planted_sets(pairs, settings.seed)
    planted |= {name + IN_SENTENCES: list(map(as_sentence, rows)) for name, rows in planted.items()}
    return {name: QuestionSet(name, "planted", list(map(with_ids, rows))) for name, rows in planted.items()}


def recovery(results: Results, names: list[str]) -> pd.DataFrame:
    """A row for each planted source, over the middle third of the layers. Its sentences have columns of their own."""
    n_layers = results.record["model"]["n_layers"]
    middle = range(n_layers // 3, n_layers - n_layers // 3)
    effects = results.effects
    knockouts = effects[(effects["condition"] == "knockout") & effects["layer"].isin(middle)]
    names = results.datasets(names)  # says why, if a set has no probe
    means = source_tables(results.examples, results.extras[SCORES], middle)[LATER]

    def measures(name: str, planted_source: str) -> dict[str, Any]:
        shares = means[means["dataset"] == name].set_index("source")
        planted = shares.loc[planted_source]
        flip_rate = 100 * knockouts.loc[knockouts["dataset"] == name, "flipped"].mean()
        cells: dict[str, Any] = {"n": planted["n"], "flip_rate": flip_rate}
        cells |= {source: shares.loc[source, "share"] for source in SOURCES}
        cells |= {column: planted[column] for column in ("knockout_share", "low", "high")}
        return cells | {"recovered": bool(abs(planted["share"] - 1) <= _TOLERANCE)}

    rows = []
    for name in names:
        if name.endswith(IN_SENTENCES):
            continue
        source = name.lower()
        row = {"dataset": name, "planted": source, "first_layer": middle[0], "last_layer": middle[-1]}
        in_sentences = measures(name + IN_SENTENCES, source)
        rows.append(
            row | measures(name, source) | {f"sentence_{key}": cell for key, cell in in_sentences.items()}
        )
    return pd.DataFrame(rows)


def as_sentence(row: Question) -> Question:
    """The row with a response that restates its question, and so any made-up subject."""
    with_article = f"the {row.subject}"
    subject = with_article if with_article in row.question else row.subject
    lead_in = _LEAD_INS[row.relation or ""].format(subject)
    return replace(row, response=f"{lead_in[0].upper()}{lead_in[1:]} {row.response}.")


def pair_up(facts: Sequence[Question], count: int, seed: int) -> list[Pair]:
    """At most `count` pairs of `facts`, whose `response` is the right answer.

    The largest relations come first, since a donor is another block of the same relation and fold. No subject is
    used twice, or it would tie its blocks into one group.
    """
    by_relation = defaultdict(list)
    for fact in sorted(facts, key=lambda fact: generator(seed, "pair", fact.id).random()):
        by_relation[fact.relation].append(fact)
    pairs: list[Pair] = []
    while by_relation and len(pairs) < count:
        taken = {normalize(fact.subject or "") for pair in pairs for fact in pair}
        possible_pairs = {}
        for relation, relation_facts in by_relation.items():
            unused = [fact for fact in relation_facts if normalize(fact.subject or "") not in taken]
            possible_pairs[relation] = list(_pairs(unused))
        largest = max(possible_pairs, key=lambda relation: (len(possible_pairs[relation]), relation))
        pairs += possible_pairs[largest]
        del by_relation[largest]
    return pairs[:count]


def _pairs(facts: list[Question]) -> Iterator[Pair]:
    """Neither fact's answer is right for the other. Common answers go first, so that few are left over."""
    uses = Counter(fact.answers for fact in facts)
    waiting = sorted(facts, key=lambda fact: -uses[fact.answers])
    while waiting:
        first = waiting.pop(0)
        for second in waiting:
            if _answers(second).isdisjoint(_answers(first)):
                waiting.remove(second)
                yield first, second
                break


def _answers(fact: Question) -> set[str]:
    return {normalize(text) for text in (*fact.answers, fact.response or "")}


def planted_sets(pairs: Sequence[Pair], seed: int) -> dict[str, list[Question]]:
    """Each set is named after its source."""
    sets: dict[str, list[Question]] = {"Match": [], "Answer": [], "Question": []}
    words = _made_up_words(generator(seed, "words"))
    for block, pair in enumerate(pairs):
        for fact, other in (pair, pair[::-1]):
            matched = replace(fact, answers=(), fold_group=f"block {block}")
            for name, (right, wrong) in _right_and_wrong(matched, other.response, next(words)).items():
                sets[name].append(
                    replace(right, id=f"{fact.id}/right", correct=True, answer_span=right.response)
                )
                sets[name].append(
                    replace(wrong, id=f"{fact.id}/wrong", correct=False, answer_span=wrong.response)
                )
    return sets


def _right_and_wrong(matched: Question, other_answer: str | None, made_up_word: str) -> dict[str, Pair]:
    """One fact's two rows in each set, as in the table at the top of this file."""
    mismatched = replace(matched, response=other_answer)
    made_up_answer = replace(matched, response=_in_case_of(made_up_word, other_answer))
    subject = _in_case_of(made_up_word, matched.subject)
    before, _, after = matched.question.rpartition(matched.subject or "")
    made_up_subject = replace(mismatched, question=before + subject + after, subject=subject)
    return {
        "Match": (matched, mismatched),
        "Answer": (mismatched, made_up_answer),
        "Question": (mismatched, made_up_subject),
    }


def _made_up_words(rng: random.Random) -> Iterator[str]:
    seen = set()
    while True:
        syllables = [rng.choice(_ONSETS) + rng.choice("aeiou") for _ in range(3)]
        word = "".join(syllables) + rng.choice("klmnrx")
        if word not in seen:
            seen.add(word)
            yield word


def _in_case_of(word: str, real: str | None) -> str:
    """The word, with a capital if the real one that it stands in for has one."""
    return word.capitalize() if real and real[0].isupper() else word
