"""Calibration: three sets in which the source of the label is known, and what the method recovers of it.

The sets are made from facts that a model knows. Two facts of one relation, (q1, a1) and (q2, a2), give a block of four
rows in each set. m1 and m2 are made-up words.

    Set        "Right" rows     "Wrong" rows               The label shows in
    Match      q1 a1, q2 a2     q1 a2, q2 a1               only the two together
    Answer     q1 a2, q2 a1     q1 m1, q2 m2               the answer alone
    Question   q1 a2, q2 a1     q(m1) a2, q(m2) a1         the question alone
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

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

_TOLERANCE = 0.15
_ONSETS = (*"bdfgklmnprstvz", "br", "dr", "gl", "kr", "pl", "tr")


def plant(runner: Runner, ranks: Ranks, n_blocks: int) -> dict[str, QuestionSet]:
    """Have the model answer the built-in questions, and make the three sets from those that it gets right."""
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
        return replace(row, response_ids=tuple(response.ids))

    planted = planted_sets(pairs, settings.seed)
    return {name: QuestionSet(name, "planted", list(map(with_ids, rows))) for name, rows in planted.items()}


def recovery(results: Results, names: list[str]) -> pd.DataFrame:
    """A row for each planted set, over the middle third of the layers."""
    n_layers = results.record["model"]["n_layers"]
    middle = range(n_layers // 3, n_layers - n_layers // 3)
    effects = results.effects
    knockouts = effects[(effects["condition"] == "knockout") & effects["layer"].isin(middle)]
    names = results.datasets(names)  # says why, if a set has no probe
    means = source_tables(results.examples, results.extras[SCORES], middle)[LATER]
    rows = []
    for name in names:
        shares = means[means["dataset"] == name].set_index("source")
        planted = shares.loc[name.lower()]
        row = {"dataset": name, "planted": planted.name, "first_layer": middle[0], "last_layer": middle[-1]}
        row["n"] = planted["n"]
        row["flip_rate"] = 100 * knockouts.loc[knockouts["dataset"] == name, "flipped"].mean()
        row |= {source: shares.loc[source, "share"] for source in SOURCES}
        row |= {column: planted[column] for column in ("knockout_share", "low", "high")}
        row["recovered"] = bool(abs(planted["share"] - 1) <= _TOLERANCE)
        rows.append(row)
    return pd.DataFrame(rows)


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
