"""The indexed draws of donors against plain searches, and the token ids that a swap feeds the model."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import permutations

import pytest

import anchorlens as al
from anchorlens.core.errors import Skip
from anchorlens.core.example import Example
from anchorlens.core.seeding import generator
from anchorlens.pipeline.donors import patch_donors, source_donors, swap_donors


def random_examples(rng, count, kinds):
    """With few `kinds` of each trait, many examples have few donors or none."""
    return [
        Example(
            question="",
            id=f"{index:04}",
            group=f"group {rng.randrange(kinds)}",
            answer=f"answer {rng.randrange(kinds)}",
            correct=rng.random() < 0.6,
            fold=rng.randrange(2),
            token_ids=(0, rng.randrange(kinds), 100 + index, 7, 8),
            property_positions=(1,),
            subject_positions=(2, 3)[: rng.randint(1, 2)],
            probe_position=4,
        )
        for index in range(count)
    ]


def searched_swap_donor(examples, example):
    wrong = [other for other in examples if not other.correct]
    start = generator(0, "token donor", example.id).randrange(len(wrong)) if wrong else 0
    others = [other for other in wrong[start:] + wrong[:start] if other.group != example.group]
    best = [other for other in others if other.token_ids[1] != example.token_ids[1]]
    return next(iter(best + others), None)


def searched_patch_donor(examples, example):
    others = [
        other
        for other in examples
        if other.fold == example.fold and other.group != example.group and other.answer != example.answer
    ]
    as_long = [other for other in others if other.subject_positions == example.subject_positions]
    return generator(0, "donor", example.id).choice(as_long or others) if others else None


def searched_source_donor(examples, example):
    in_fold = [other for other in examples if other.fold == example.fold]
    rng = generator(0, "source donor", example.id)
    draws = (rng.choice(in_fold) for _ in range(500))
    return next((other for other in draws if other.group != example.group), None)


KINDS = {
    "swap": (lambda examples: swap_donors(examples, 0), searched_swap_donor),
    "patch": (lambda examples: patch_donors(examples, "subject", {}, 0), searched_patch_donor),
    "source": (lambda examples: source_donors(examples, 0), searched_source_donor),
}


def donor_or_none(donor_of, example):
    with suppress(Skip):
        return donor_of(example)
    return None


@pytest.mark.parametrize(("indexed", "searched"), KINDS.values(), ids=KINDS)
def test_a_seed_gives_the_donor_of_a_plain_search(indexed, searched):
    rng = random.Random(0)
    for _ in range(120):
        examples = random_examples(rng, rng.randint(1, 20), rng.randint(1, 4))
        donor_of = indexed(examples[::-1])
        for example in examples:
            assert donor_or_none(donor_of, example) == searched(examples, example)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_own_group", [True, False])
def test_ten_times_the_rows_take_ten_times_the_steps(kind, has_own_group, monkeypatch):
    """All rows share a property, an answer and a length. All but one may share a group too."""
    monkeypatch.setattr("anchorlens.pipeline.donors._MOST_DRAWS", 10)
    steps = []

    class Counted(Example):
        def __getattribute__(self, name):
            steps[-1] += 1
            return super().__getattribute__(name)

    for count in (50, 500):
        steps.append(0)
        examples = []
        for index, example in enumerate(random_examples(random.Random(0), count, 1)):
            group = str(index if has_own_group else index == 0)
            examples.append(Counted(**vars(example) | {"group": group, "fold": 0}))
        donor_of = KINDS[kind][0](examples)
        for example in examples:
            donor = donor_or_none(donor_of, example)
            assert donor is None or donor.group != example.group
    assert steps[1] < 12 * steps[0]


def sentence(rng, first_token):
    """Template, question, template, answer. The question's words are distinct, but for a copy of the subject."""
    parts = [("subject", rng.randint(1, 3)), ("property", rng.randint(1, 2)), ("random", 1), ("other", 1)]
    rng.shuffle(parts)
    if rng.random() < 0.5:
        parts += [("other", 1), ("repeat", dict(parts)["subject"])]
    roles = ["template", *(role for role, length in parts for _ in range(length))]
    question_length = len(roles) - 1
    roles += ["template"] * rng.randint(0, 1) + ["answer"]

    def positions(*names):
        return tuple(position for position, role in enumerate(roles) if role in names)

    tokens = [first_token + position for position in range(len(roles))]
    for repeat, original in zip(positions("repeat"), positions("subject"), strict=False):
        tokens[repeat] = tokens[original]
    example = Example(
        question="",
        token_ids=tuple(tokens),
        question_start=1,
        question_length=question_length,
        subject_positions=positions("subject", "repeat"),
        repeat_positions=positions("repeat"),
        property_positions=positions("property"),
        question_positions=positions("subject", "repeat", "property"),
        random_positions=positions("random"),
        answer_positions=positions("answer"),
        prompt_length=len(roles) - 1,
        probe_position=len(roles) - 1,
    )
    return example, roles


def expected_tokens(spans, example, roles, donor, donor_roles):
    """Token by token: the widest span that holds a token decides what stands for it."""

    def lent(*names):
        pairs = zip(donor.token_ids, donor_roles, strict=True) if donor else []
        return [token for token, role in pairs if role in names]

    in_question = ("subject", "repeat", "property", "random", "other")
    named = {*spans, *(["subject", "property"] if "question" in spans else [])}
    tokens = []
    for position, role in enumerate(roles):
        span = "subject" if role == "repeat" else role
        if "whole_question" in named and role in in_question:
            tokens += lent(*in_question) if position == 1 else []
        elif span in named:
            tokens += lent(span) if roles[position - 1] != role else []
        elif "last_prompt_token" in named and position == example.prompt_length - 1:
            tokens += [donor.token_ids[donor.prompt_length - 1]] if donor else []
        else:
            tokens.append(example.token_ids[position])
    return tuple(tokens)


def test_overlapping_spans_give_the_same_tokens_in_any_order():
    rng = random.Random(0)
    names = ["whole_question", "question", "subject", "property", "random", "last_prompt_token"]
    for _ in range(400):
        example, roles = sentence(rng, 100)
        donor, donor_roles = sentence(rng, 200) if rng.random() < 0.7 else (None, None)
        spans = rng.choices(names, k=rng.randint(1, 3))
        expected = expected_tokens(spans, example, roles, donor, donor_roles)
        for order in permutations(spans):
            assert al.Swap(order).swapped(example, donor) == expected, (order, roles)


def test_spans_that_cross_are_skipped_in_either_order():
    """A user's own question positions may reach into the passage."""
    example = Example(
        question="",
        token_ids=tuple(range(6)),
        context_positions=(1, 2),
        question_positions=(2, 3),
        probe_position=5,
    )
    for order in permutations(["context", "question"]):
        with pytest.raises(Skip, match="neither holds the other"):
            al.Swap(order).swapped(example, replace(example, token_ids=tuple(range(10, 16))))


def test_a_removed_token_that_the_question_shares_with_the_template_stays_removed():
    example = Example(
        question="",
        token_ids=(0, 1, 2, 3, 4),
        question_start=1,
        question_length=2,
        closing_ids=(9,),
        prompt_length=4,
        probe_position=4,
    )
    assert al.Swap("whole_question").swapped(example, None) == (0, 9, 4)
    assert al.Swap(["whole_question", "last_prompt_token"]).swapped(example, None) == (0, 4)
