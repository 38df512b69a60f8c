"""From characters to token positions."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any, cast

from anchorlens.core.errors import AnchorlensError
from anchorlens.text.phrases import matches, overlap_mask, pattern, whole_words
from anchorlens.text.words import Chars as Chars

if TYPE_CHECKING:
    from jaxtyping import Int
    from torch import Tensor

_WINDOW = 8  # tokens that are decoded together, about
_BROKEN = "\ufffd"  # what a part of a character decodes to


@dataclass(frozen=True)
class Tokens:
    """A text, its token ids, and the characters that each token covers."""

    text: str
    ids: list[int]
    offsets: list[Chars]

    def overlapping(self, spans: Iterable[Chars]) -> list[int]:
        """The positions of all tokens that share a character with any span."""
        return [position for position, touches in enumerate(overlap_mask(self.offsets, spans)) if touches]

    def characters(self, positions: Iterable[int], origin: int = 0) -> list[Chars]:
        """What the tokens at `positions` cover, counted from the character `origin`."""
        known = [self.offsets[position] for position in positions if 0 <= position < len(self.offsets)]
        return [(start - origin, end - origin) for start, end in known]


def encode(tokenizer: Any, text: str, *, bos: int | None = None) -> Tokens:
    """Tokenise `text` as it stands, after `bos` if one is given and the text does not open with it."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = list(encoded["input_ids"])
    offsets = [(start, end) for start, end in encoded["offset_mapping"]]
    if bos is not None and ids[:1] != [bos]:
        ids.insert(0, bos)
        offsets.insert(0, (0, 0))
    return Tokens(text, ids, offsets)


def to_text(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def decode(tokenizer: Any, ids: Sequence[int]) -> Tokens:
    """Offsets for ids that must not be tokenised again, since the text may give other ids."""
    text = to_text(tokenizer, ids)
    offsets = []
    start = 0
    # A token's text depends on those just before it, so each is decoded at the end of a window.
    first = 0
    shift = 0  # from a character of the window to the same one of the text
    last_boundary = 0
    for count in range(1, len(ids) + 1):
        window = to_text(tokenizer, ids[first:count])
        added = window[start - shift :]
        settled = len(os.path.commonprefix([added, text[start : start + len(added)]]))  # noqa: RUF071 - no paths
        # A token that ends inside a character overlaps that character, as does the next token.
        is_cut = settled < len(added)
        offsets.append((start, start + settled + is_cut))
        start += settled
        next_first = first
        if settled and not is_cut and not window.endswith(_BROKEN):
            next_first = last_boundary
            last_boundary = count
        elif count - first > 2 * _WINDOW and _may_open_window(tokenizer, ids[count - _WINDOW : count]):
            next_first = count - _WINDOW
        if next_first >= first + _WINDOW:
            first = next_first
            shift += len(window) - len(to_text(tokenizer, ids[first:count]))
    return Tokens(text, list(ids), offsets)


def _may_open_window(tokenizer: Any, ids: Sequence[int]) -> bool:
    """Whether decoding may begin with these tokens, although they may begin inside a character.

    With SentencePiece a stray byte spoils its whole run of bytes, so there the window must be spoilt by itself.
    """
    pieces = tokenizer.convert_ids_to_tokens([int(token) for token in ids])
    if None in pieces:  # a model may have more ids than its tokenizer, and those finish no character
        return False
    return not pieces[0].startswith("<0x") or (len(set(ids)) == 1 and _BROKEN in to_text(tokenizer, ids))


def as_decoded(tokenizer: Any, text: str) -> str:
    """The text as it comes back from a tokenizer that changes accents, ligatures or case."""
    return to_text(tokenizer, encode(tokenizer, text).ids)


def token_labels(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's text, with the spaces that decoding it alone would drop."""
    tokens = decode(tokenizer, ids)
    return [tokens.text[start:end] for start, end in tokens.offsets]


def find_phrase(text: str, phrase: str, occurrence: int | None = None) -> Chars:
    """Where `phrase` stands in `text`, as whole words if it ever does. Ambiguity is an error."""
    if not isinstance(phrase, str) or not phrase.strip():
        raise AnchorlensError(f"The phrase to find must be some text, not {phrase!r}.")
    spans = matches(text, whole_words(pattern(phrase)), pattern(phrase))
    if not spans:
        raise AnchorlensError(f"{phrase!r} is not in the prompt {text!r}.")
    count = len(spans)
    index = occurrence or 0
    is_ambiguous = occurrence is None and count > 1
    if is_ambiguous or not -count <= index < count:
        raise AnchorlensError(
            f"{phrase!r} occurs {count} times in the prompt: set occurrence= from 0 to {count - 1}."
        )
    return spans[index]


class FoundPositions(list[int]):
    """Positions in a row that opens with `leading_pads` pad tokens, so that hooks can follow other padding."""

    leading_pads: int


def find_positions(
    model: Any,
    tokens: 'str | Sequence[int] | Int[Tensor, "*batch pos"]',
    phrase: str | Sequence[str],
    *,
    occurrence: int | None = None,
) -> Any:
    """The positions of every token that overlaps `phrase`, ready for the hooks.

    Args:
        model: Anything with a `tokenizer`, such as a HookedTransformer or a TransformerBridge.
        tokens: The very tokens that you will run, so that BOS and padding count. Text goes through
            `model.to_tokens`, as it does when you run the model on text.
        phrase: The words to find. For a batch, one phrase for all rows or one per row.
        occurrence: Which copy is meant, if there are several. -1 is the last.

    Returns:
        A list of positions, or for [batch, pos] tokens one list per row.
    """
    ids: Any = model.to_tokens(tokens)[0] if isinstance(tokens, str) else tokens
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    if ids and isinstance(ids[0], Iterable):
        phrases = [phrase] * len(ids) if isinstance(phrase, str) else list(phrase)
        if len(phrases) != len(ids):
            raise AnchorlensError(f"There are {len(phrases)} phrases for {len(ids)} rows of tokens.")
        return [
            find_positions(model, row, words, occurrence=occurrence)
            for row, words in zip(ids, phrases, strict=True)
        ]
    decoded = decode(model.tokenizer, ids)
    if isinstance(phrase, str) and not matches(decoded.text, pattern(phrase)):
        phrase = as_decoded(model.tokenizer, phrase)
    span = find_phrase(decoded.text, cast(str, phrase), occurrence)
    positions = FoundPositions(decoded.overlapping([span]))
    pads = takewhile(lambda token: token == model.tokenizer.pad_token_id, ids)
    positions.leading_pads = len(list(pads))
    return positions
