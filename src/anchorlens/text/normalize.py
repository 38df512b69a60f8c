"""The form in which words are compared: no case, accents, punctuation or articles, and one way to write a number."""

from collections.abc import Sequence

from anchorlens.text import lexicon
from anchorlens.text.quantities import with_dates, with_numbers
from anchorlens.text.words import Word, split_words


def comparison_words(words: Sequence[Word]) -> list[Word]:
    """Join initials, write numbers in digits, drop articles and write dates as day, month, year."""
    joined = with_numbers(_join_initials(words))
    kept = joined[:1]
    for following in joined[1:]:
        if _is_article(kept[-1], following):
            article = kept.pop()
            # The comma of "Mexico, the city says" outlasts the article, or it would read as "Mexico City".
            if article.gap.strip():
                following = following._replace(gap=article.gap)
        kept.append(following)
    return with_dates(kept)


def normalize(text: str) -> str:
    """The comparison form: no case, accents, punctuation or articles. Bare symbols stay as typed."""
    return " ".join(word.key for word in comparison_words(split_words(text))) or text.strip()


def _is_article(word: Word, following: Word) -> bool:
    if word.key != "a":
        return word.key in lexicon.ARTICLES
    # In "vitamin A is", "A-ha" and "A, I think" it is a letter.
    no_noun = following.key in lexicon.AUXILIARIES or following.key in ("it", "and", "or", "in", "of")
    return not (no_noun or following.gap[:1] in ("-", ",", "\n", "*"))


def _join_initials(words: Sequence[Word]) -> list[Word]:
    joined: list[Word] = []
    after_initial = False
    for word in words:
        initial = len(word.key) == 1 and word.key.isascii() and word.key.isalpha()
        if initial and after_initial and word.gap.strip() == ".":
            last = joined[-1]
            joined[-1] = last._replace(end=word.end, text=last.text + word.text, key=last.key + word.key)
        else:
            joined.append(word)
        after_initial = initial
    return joined
