"""What a statement is about, and the words that it shares with its negation. The rules are for English."""

import re
from collections.abc import Sequence

from anchorlens.text import lexicon
from anchorlens.text.words import Chars

_WORD = re.compile(r"\S+")
_LEAD_IN = re.compile(r"(?i)it is (?:not )?(?:the case|true|false) (?:both |either )?that ")
_DO = frozenset({"do", "does", "did"})
_HELPERS = lexicon.AUXILIARIES | lexicon.NEGATIONS


def statement_subject(statement: str) -> Chars:
    """The words before the first verb, less an article: "city of Lima" in "The city of Lima is in Peru."."""
    lead_in = _LEAD_IN.match(statement)
    words = list(_WORD.finditer(statement, lead_in.end() if lead_in else 0)) or list(
        _WORD.finditer(statement)
    )
    if len(words) > 1 and _key(words[0][0]) in lexicon.ARTICLES:
        words = words[1:]
    texts = [word[0] for word in words]
    verbs = (index for index in range(1, len(words)) if _is_verb(texts, index))
    subject = words[: next(verbs, _name_length(texts))]
    start = subject[0].start()
    return start, start + len(statement[start : subject[-1].end()].rstrip(".,;:") or subject[0][0])


def without_negation(statement: str) -> str:
    """The same for "Bees make honey." and "Bees do not make honey."."""
    keys = [_key(word) for word in _WORD.findall(re.sub(r"(?i)n['’]t\b|(?<=can)not\b", " ", statement))]
    kept = [key for key in keys if key and key not in _DO and key not in lexicon.NEGATIONS]
    return " ".join(re.sub(r"(?<=\w\w)(?:ve|es|ed|e|s)$", "", key) for key in kept) or statement


def _key(word: str) -> str:
    return re.sub(r"\W", "", word).casefold()


def _is_verb(words: Sequence[str], index: int) -> bool:
    word = words[index]
    if not word[0].islower():  # a name, a number or a quoted word
        return False
    key = _key(word)
    if key in _HELPERS:
        return True
    # A plural noun looks like a verb too, but a verb follows it, or a word such as "of" stands before it.
    following = next((_key(word) for word in words[index + 1 : index + 2] if word[0].islower()), "")
    is_followed = following in _HELPERS or following in lexicon.VERBS or following == "of"
    is_noun = is_followed or _key(words[index - 1]) in lexicon.FUNCTION_WORDS
    has_ending = bool(re.fullmatch(r"[a-z]+(?:[^sui]s|ed)\W?", word))
    return not is_noun and key not in lexicon.FUNCTION_WORDS and (key in lexicon.VERBS or has_ending)


def _name_length(words: Sequence[str]) -> int:
    """With no verb that we know: the first word, and any capitalised ones after it but the last."""
    return next((index for index in range(1, len(words) - 1) if not words[index][0].isupper()), 1)
