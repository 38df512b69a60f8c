"""Which example lends its activations or its tokens to another. The draws are seeded by the example's id."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from anchorlens.core.errors import Skip
from anchorlens.core.example import Example
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Span

Donors = Callable[[Example], Example]


def patch_donors(
    examples: Sequence[Example], span: Span | Sequence[Span], verdicts: Mapping[str, bool], seed: int
) -> Donors:
    """The same fold, the opposite verdict, the nearest span length. With no verdicts: another subject and answer."""
    by_kind: dict[object, dict[int, list[Example]]] = defaultdict(lambda: defaultdict(list))
    for example in sorted(examples, key=lambda example: example.id):
        if length := len(example.span(span)):
            by_kind[example.fold, verdicts.get(example.id, True)][length].append(example)

    def donor(example: Example) -> Example:
        by_length, own = by_kind[example.fold, not verdicts.get(example.id, False)], len(example.span(span))
        for length in sorted(by_length, key=lambda length: (abs(length - own), -length)):
            options = by_length[length]
            if not verdicts:
                options = [
                    one for one in options if one.group != example.group and one.answer != example.answer
                ]
            if options:
                return generator(seed, "donor", example.id).choice(options)
        needs = (
            "of the same fold with the opposite verdict" if verdicts else "with another subject and answer"
        )
        raise Skip(f"no donor {needs}")

    return donor


def stretch(positions: Sequence[int], length: int) -> tuple[int, ...]:
    """A donor's positions for a span of `length` tokens: last on last, first on first, and the rest spread evenly."""
    step = (len(positions) - 1) / max(length - 1, 1)
    return tuple(positions[-1 - round(back * step)] for back in reversed(range(length)))


def source_donors(examples: Sequence[Example], seed: int) -> Donors:
    """The same fold and relation, and another group. No label plays a part."""
    by_kind = defaultdict(list)
    for example in sorted(examples, key=lambda example: example.id):
        by_kind[example.fold, example.relation].append(example)

    def donor(example: Example) -> Example:
        options = by_kind[example.fold, example.relation]
        if all(one.group == example.group for one in options):
            raise Skip("no donor of the same fold and relation in another group")
        draw = generator(seed, "source donor", example.id)
        while (found := draw.choice(options)).group == example.group:
            pass
        return found

    return donor


def swap_donors(examples: Sequence[Example], seed: int) -> Donors:
    """A wrong answer on another subject, and if possible with another property."""
    wrong = sorted((example for example in examples if not example.correct), key=lambda example: example.id)

    def asks(example: Example) -> list[int]:
        return [example.token_ids[at] for at in example.property_positions]

    def donor(example: Example) -> Example:
        start = generator(seed, "token donor", example.id).randrange(len(wrong))
        fallback = None
        for one in (wrong[at % len(wrong)] for at in range(start, start + len(wrong))):
            if one.group != example.group:
                if asks(one) != asks(example):
                    return one
                fallback = fallback or one
        return fallback or example

    return donor
