"""Which example is the donor of another's new activations or tokens. The draws are seeded by the example's id."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter

from anchorlens.core.errors import Skip
from anchorlens.core.example import SENTENCE, Example, parent_id
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Span

Donors = Callable[[Example], Example]

_MOST_DRAWS = 1000


def patch_donors(
    examples: Sequence[Example], span: Span | Sequence[Span], verdicts: Mapping[str, bool], seed: int
) -> Donors:
    """The same fold, the opposite verdict, the nearest span length. With no verdicts: another subject and answer."""
    by_kind: dict[object, dict[int, list[Example]]] = defaultdict(lambda: defaultdict(list))
    for example in sorted(examples, key=lambda example: example.id):
        if length := len(example.span(span)):
            by_kind[example.fold, verdicts.get(example.id)][length].append(example)
    pools = {
        (kind, length): _Pool(members, attrgetter("answer"))
        for kind, by_length in by_kind.items()
        for length, members in by_length.items()
    }

    def draw(example: Example, span_length: int) -> Example:
        kind = (example.fold, not verdicts[example.id] if verdicts else None)
        rng = generator(seed, "donor", example.id)
        for length in sorted(by_kind[kind], key=lambda length: (abs(length - span_length), -length)):
            if verdicts:
                return rng.choice(by_kind[kind][length])
            if candidates := pools[kind, length].unlike(example):
                return rng.choice(candidates)
        if verdicts:
            raise Skip("no donor of the same fold with the opposite verdict")
        raise Skip("no donor with another subject and answer")

    def donor_of(example: Example) -> Example:
        positions = tuple(example.span(span))
        donor = draw(example, len(positions))
        end = positions[-1] + 1
        is_aligned = stretch(donor.span(span), len(positions)) == positions
        if is_aligned and donor.token_ids[:end] == example.token_ids[:end]:
            raise Skip("the donor has the same tokens up to the span's end, and so the same activations")
        return donor

    return donor_of


def stretch(positions: Sequence[int], length: int) -> tuple[int, ...]:
    """A donor's positions for a span of `length` tokens: last on last, first on first, and the rest spread evenly."""
    step = (len(positions) - 1) / max(length - 1, 1)
    return tuple(positions[-1 - round(back * step)] for back in reversed(range(length)))


def source_donors(examples: Sequence[Example], seed: int) -> Donors:
    """The same fold and relation, and another group. No label plays a part."""
    by_kind = defaultdict(list)
    for example in sorted(examples, key=lambda example: example.id):
        by_kind[example.fold, example.relation].append(example)
    pools = {kind: _Pool(members) for kind, members in by_kind.items()}

    def donor_of(example: Example) -> Example:
        pool = pools[example.fold, example.relation]
        candidates = pool.unlike(example)
        if not candidates:
            raise Skip("no donor of the same fold and relation in another group")
        rng = generator(seed, "source donor", example.id)
        # Stored runs drew until the group differed. That is slow only where one group is nearly all there is.
        for _ in range(_MOST_DRAWS):
            member = rng.choice(pool.members)
            if member.group != example.group:
                return member
        return rng.choice(candidates)

    return donor_of


def context_donors(examples: Sequence[Example], seed: int) -> Donors:
    """The same fold and relation, another group and another passage. No label plays a part.

    The donors of one response's sentences come from one response, so that it takes one pass with the new passage.
    """

    def response_of(example: Example) -> str:
        return parent_id(example.id) if example.answer_by == SENTENCE else example.id

    sentences_of = defaultdict(list)
    for example in sorted(examples, key=lambda example: example.id):
        if example.context_positions:
            sentences_of[response_of(example)].append(example)
    by_kind = defaultdict(list)
    for first, *_ in sentences_of.values():
        by_kind[first.fold, first.relation].append(first)
    pools = {kind: _Pool(members, attrgetter("context")) for kind, members in by_kind.items()}

    def donor_of(example: Example) -> Example:
        candidates = pools.get((example.fold, example.relation), _Pool([])).unlike(example)
        if not candidates:
            raise Skip("no donor of the same fold and relation with another passage")
        first = generator(seed, "context donor", response_of(example)).choice(candidates)
        return generator(seed, "context donor's sentence", example.id).choice(
            sentences_of[response_of(first)]
        )

    return donor_of


def swap_donors(examples: Sequence[Example], seed: int) -> Donors:
    """A wrong answer on another subject, and if possible with another property: the next after a random place."""
    wrong = sorted((example for example in examples if not example.correct), key=lambda example: example.id)
    pools = [_Pool(wrong, _property_tokens), _Pool(wrong)]

    def donor_of(example: Example) -> Example:
        for pool in pools:
            if candidates := pool.unlike(example):
                start = generator(seed, "token donor", example.id).randrange(len(wrong))
                return candidates[candidates.count_before(start) % len(candidates)]
        raise Skip("no wrong answer on another subject to be the donor")

    return donor_of


def _property_tokens(example: Example) -> tuple[int, ...]:
    return tuple(example.token_ids[position] for position in example.property_positions)


class _Pool:
    """Possible donors, indexed by their group and by one more `trait`, so that no draw has to go through them."""

    def __init__(
        self, members: list[Example], trait: Callable[[Example], Hashable] = attrgetter("group")
    ) -> None:
        self.members = members
        self._trait = trait
        self._indices: dict[Hashable, list[int]] = defaultdict(list)
        for index, member in enumerate(members):
            for key in self._keys(member):
                self._indices[key].append(index)

    def unlike(self, example: Example) -> "_Candidates":
        """The members of another group, and with another trait."""
        return _Candidates(self.members, *(self._indices.get(key, []) for key in self._keys(example)))

    def _keys(self, example: Example) -> list[Hashable]:
        trait = self._trait(example)
        return [("group", example.group), ("trait", trait), ("both", example.group, trait)]


class _Candidates:
    """A list of the `members` without some of them, which is never built. The three lists hold sorted indices."""

    def __init__(
        self, members: list[Example], same_group: list[int], same_trait: list[int], same_both: list[int]
    ) -> None:
        self._members = members
        self._same_group = same_group
        self._same_trait = same_trait
        self._same_both = same_both

    def count_before(self, index: int) -> int:
        """How many of the first `index` members are candidates."""
        left_out = bisect_left(self._same_group, index) + bisect_left(self._same_trait, index)
        counted_twice = bisect_left(self._same_both, index)
        return index - left_out + counted_twice

    def __len__(self) -> int:
        return self.count_before(len(self._members))

    def __getitem__(self, rank: int) -> Example:
        end = bisect_left(range(len(self._members) + 1), rank + 1, key=self.count_before)
        return self._members[end - 1]
