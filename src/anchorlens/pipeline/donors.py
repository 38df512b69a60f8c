"""Which example is the donor of another's new activations or tokens. The draws are seeded by the example's id."""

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
        # With no verdicts, every example is filed under True above, and looks under True here.
        opposite = not verdicts.get(example.id, False)
        by_length = by_kind[example.fold, opposite]
        span_length = len(example.span(span))
        for length in sorted(by_length, key=lambda length: (abs(length - span_length), -length)):
            candidates = by_length[length]
            if not verdicts:
                candidates = [
                    other
                    for other in candidates
                    if other.group != example.group and other.answer != example.answer
                ]
            if candidates:
                return generator(seed, "donor", example.id).choice(candidates)
        if verdicts:
            raise Skip("no donor of the same fold with the opposite verdict")
        raise Skip("no donor with another subject and answer")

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
        candidates = by_kind[example.fold, example.relation]
        if all(candidate.group == example.group for candidate in candidates):
            raise Skip("no donor of the same fold and relation in another group")
        rng = generator(seed, "source donor", example.id)
        while True:
            candidate = rng.choice(candidates)
            if candidate.group != example.group:
                return candidate

    return donor


def swap_donors(examples: Sequence[Example], seed: int) -> Donors:
    """A wrong answer on another subject, and if possible with another property."""
    wrong = sorted((example for example in examples if not example.correct), key=lambda example: example.id)

    def property_tokens(example: Example) -> list[int]:
        return [example.token_ids[position] for position in example.property_positions]

    def donor(example: Example) -> Example:
        start = generator(seed, "token donor", example.id).randrange(len(wrong))
        fallback = None
        for offset in range(len(wrong)):
            candidate = wrong[(start + offset) % len(wrong)]
            if candidate.group == example.group:
                continue
            if property_tokens(candidate) != property_tokens(example):
                return candidate
            fallback = fallback or candidate
        return fallback or example

    return donor
