"""Where a text asks its last question, among worked examples, lead-in sentences, instructions and options."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from anchorlens.text import lexicon
from anchorlens.text.words import Chars, Word, abbreviates, split_words

_TURN = r"(?:<[|｜][^<>\s]{1,40}[|｜]>|</?s>|\[/?INST\]|<\w{3,5}_of_turn>)(?:user|assistant|system|model)?"
_LINE_END = re.compile(rf"\n|{_TURN}")
# Worked examples on one line: "Q: … A: … Q: …", or "Norway -> Oslo, Peru ->".
_LINE_END_OR_LABEL = re.compile(rf"{_LINE_END.pattern}| (?=(?:Q|Question|A|Answer):)")
_LINE_END_OR_COMMA = re.compile(rf"{_LINE_END.pattern}|[,;] ")
_LABEL = re.compile(r"[#*> \t]*+(?:(Q)\d++[.)]|([^\W\d]++(?: [^\W\d]++)?) ?\d*+\**+(?::(?!\S)|:\*++))")
_OPTION = re.compile(r"\s*+\(?[A-Za-z](?:\)|[.:](?! ?[A-Z]\.))\s")
_MARK = re.compile(r"""(?<![.!?])[.!?]++["”’')]*+(?=\s)|:(?=\s)|[。？！]""")
_QUOTED = re.compile(r"""["“][^"“”\n]{1,300}+["”]|(?<!\w)['‘][^'‘’\n]{1,120}+['’](?!\w)""")
_MOST_NEIGHBOURS = 8  # sentences on one side, in which a question may find its subject
_OPENING = 60  # characters that show how a sentence opens


class LastQuestion(NamedTuple):
    """Characters of the text. Each part lies within the one before it."""

    own: Chars  # what follows the worked examples
    topic: Chars  # the sentence that asks, with those that it needs for its subject
    asking: Chars


class _Sentence(NamedTuple):
    start: int
    end: int
    line: int
    label: str  # of its line, in lower case
    role: Literal["question", "statement", "instruction", "answer", "option"]
    words: list[Word]


@lru_cache(maxsize=16)
def last_question(text: str) -> LastQuestion:
    """A text of one sentence is all three parts."""
    whole = (0, len(text))
    sentences = list(_sentences(text))
    own = sentences[_after_labelled_examples(sentences) :]
    said = [sentence for sentence in own if sentence.role in ("question", "statement")]
    said = said or [sentence for sentence in own if sentence.role == "instruction"]
    if not said or (len(sentences) == 1 and sentences[0].start == 0):
        return LastQuestion(whole, whole, whole)
    index = _asking(text, said)
    asking = said[index]
    first = _after_plain_examples(said, index)
    has_examples = first > 0 or len(own) < len(sentences)
    own_start = (said[first] if first else own[0]).start if has_examples else 0
    topic = _with_its_subject(said[first:], index - first)
    return LastQuestion((own_start, len(text)), (topic[0].start, topic[-1].end), (asking.start, asking.end))


def _after_labelled_examples(sentences: Sequence[_Sentence]) -> int:
    """The index of the first sentence after the last labelled answer that has a question after it."""
    first = 0
    after_answer = 0
    for index, sentence in enumerate(sentences):
        if sentence.role == "answer":
            after_answer = index + 1
        elif sentence.role in ("question", "statement") or sentence.label in lexicon.QUESTION_LABELS:
            first = after_answer
    # An answer may run over several lines, up to the next label.
    labelled = next((index for index in range(first, len(sentences)) if sentences[index].label), first)
    return labelled if first and sentences[labelled].role not in ("answer", "option") else first


def _asking(text: str, said: Sequence[_Sentence]) -> int:
    """The last question, unless a sentence to complete stands after it and its answer."""
    last = len(said) - 1
    questions = [index for index, sentence in enumerate(said) if sentence.role == "question"]
    if not questions:
        return last
    is_unfinished = text[said[last].end - 1] not in ".!\"”’')" and not said[last].label
    return last if is_unfinished and questions[-1] < last - 1 else questions[-1]


def _after_plain_examples(said: Sequence[_Sentence], index: int) -> int:
    """Where the last question begins, if an earlier one was answered with no label."""
    for earlier in range(index - 2, -1, -1):
        if said[earlier].role == "question" and said[earlier + 1].role == "statement":
            on_line = [i for i in range(earlier + 2, index + 1) if said[i].line == said[index].line]
            return index if said[earlier].line == said[index].line else on_line[0]
    return 0


def _with_its_subject(said: Sequence[_Sentence], index: int) -> Sequence[_Sentence]:
    """The sentence that asks, and its neighbours if it says "she" or "the film" for what they name."""
    asking = said[index]
    words = asking.words
    stems = {word.stem for word in words if not word.function}
    is_fragment = asking.role == "question" and not (stems and (_opens_question(words) or _asks(words)))
    leans = is_fragment or _refers_back(words)
    # With no capitals to go by, a question may well hold a name.
    if not leans and (_has_name(words) or not words[0].capital or asking.role != "question"):
        return [asking]
    earliest = max(index - _MOST_NEIGHBOURS, 0)
    named = [
        i for i in range(earliest, index) if _has_name(said[i].words) and not _refers_back(said[i].words)
    ]
    first = max(named, default=earliest)
    for others in (said[first:index], said[index + 1 : index + 1 + _MOST_NEIGHBOURS]):
        other_words = [word for sentence in others for word in sentence.words]
        shares_word = any(word.stem in stems for word in other_words)
        is_definite = any(word.key == "the" for word in words) and (_has_name(other_words) or len(stems) < 2)
        is_statement = all(sentence.role == "statement" for sentence in others)
        if others and (leans or (is_statement and (shares_word or is_definite))):
            return sorted([asking, *others])
    return [asking]


def _has_name(words: Sequence[Word]) -> bool:
    """The first word of a sentence has a capital anyway."""
    return any(word.capital and not word.function for word in words[1:])


def _refers_back(words: Sequence[Word]) -> bool:
    """Whether it has a "she" or a "this" that no name before it could stand for."""
    follows_name = False
    for index, word in enumerate(words):
        if index > 0 and word.capital:
            follows_name = True
        elif word.key == "that" and index > 0:
            if words[index - 1].key in lexicon.PREPOSITIONS | lexicon.AUXILIARIES:
                return True
        elif word.key in lexicon.POINTERS and not (
            follows_name and word.key in ("its", "his", "their", "it")
        ):
            return True
    return False


def _asks(words: Sequence[Word]) -> bool:
    return any(word.key in lexicon.QUESTION_WORDS for word in words)


def _opens_question(words: Sequence[Word]) -> bool:
    keys = [word.key for word in words[:2]]
    if keys[1:] and keys[0] in lexicon.PREPOSITIONS:
        return keys[1] in lexicon.QUESTION_WORDS
    return bool(keys) and keys[0] in lexicon.QUESTION_OPENERS and keys != ["do", "not"]


def _is_instruction(words: Sequence[Word]) -> bool:
    """Whether it is about the task or the people at it. Words in capitals may be those of a title."""
    plain = [word for word in words if not word.capital]
    opens_title = any(word.capital for word in words[1:2]) and (words[0].function or words[0].key == "step")
    if not opens_title:
        plain.append(words[0])
    return any(word.key in lexicon.TASK_WORDS for word in plain)


def _sentences(text: str) -> Iterator[_Sentence]:
    lines = [(span, _LABEL.match(text, *span)) for span in _lines(text)]
    names = [(match[1] or match[2]).lower() if match else "" for _, match in lines]
    counts = Counter(names)
    answer_labels = set(lexicon.ANSWER_LABELS)
    # A bare label at the end asks for the answer, unless it is itself the item: "Kenya: Nairobi", then "Peru:".
    if len(lines) > 1 and (cue := lines[-1][1]) and not text[cue.end() : lines[-1][0][1]].strip():
        is_item = len(lines) > 2 and all(counts[name] == 1 and name for name in names[-3:])
        if not is_item or not lexicon.QUESTION_LABELS.isdisjoint(names):
            answer_labels.add(names[-1])
    waiting_label = ""  # one that stood on a line of its own
    for line, (((start, end), match), name) in enumerate(zip(lines, names, strict=True)):
        label = waiting_label
        if match and (name in answer_labels or name in lexicon.QUESTION_LABELS or counts[name] > 1):
            label = name
        is_option = (
            line > 0 and label not in lexicon.QUESTION_LABELS and _OPTION.match(text, start, end) is not None
        )
        if match and label == name:
            start = match.end()
        waiting_label = "" if text[start:end].strip() else label
        is_answer = label in answer_labels and names[line : line + 2] != ["a", "b"]
        for first, last in _split(text, start, end):
            words = split_words(text, first, last)
            if not words:
                continue
            has_mark = text[first:last].rstrip("\"”’') ").endswith(("?", "？"))
            is_option = (is_option or (first > start and bool(_OPTION.match(text, first)))) and not has_mark
            role: Literal["question", "statement", "instruction", "answer", "option"] = "statement"
            if is_answer:
                role = "answer"
            elif is_option or label in ("options", "choices"):
                role = "option"
            elif _is_instruction(words) and not (has_mark and _says_what(words)):
                role = "question" if words[0].key in lexicon.QUESTION_WORDS else "instruction"
            elif has_mark or _opens_question(words):
                role = "question"
            yield _Sentence(first, last, line, label, role, words)


def _says_what(words: Sequence[Word]) -> bool:
    """Whether it is more than "Can you help me?" or "What is your answer?"."""
    return sum(not (word.function or word.key in lexicon.TASK_WORDS) for word in words) > 1


def _lines(text: str) -> Iterator[Chars]:
    line_end = _LINE_END
    if re.search(r"\b(?:Q|Question):", text) and re.search(r" (?:A|Answer):", text):
        line_end = _LINE_END_OR_LABEL
    elif "\n" not in text and text.rstrip().endswith(("->", "=>", "→")):
        line_end = _LINE_END_OR_COMMA
    start = 0
    for stop, after in [*(match.span() for match in line_end.finditer(text)), (len(text), 0)]:
        if text[start:stop].strip():
            yield start, stop
        start = after


def _split(text: str, start: int, end: int) -> Iterator[Chars]:
    """The sentences of a line, without the spaces round them."""
    unquoted = _QUOTED.sub(lambda match: re.sub(r"[.!?:](?=..)", " ", match[0]), text[start:end])
    stops = []
    first = start
    for mark in _MARK.finditer(unquoted):
        mark_start = start + mark.start()
        mark_end = start + mark.end()
        if mark[0] == "." and abbreviates(text, mark_start, mark_end):
            continue
        before = split_words(text, first, min(mark_start, first + _OPENING))
        after = split_words(text, mark_end, min(end, mark_end + _OPENING))
        if before and after and _ends_sentence(text, (mark_start, mark_end), before, after):
            stops.append(mark_end)
            first = mark_end
    for first, last in zip([start, *stops], [*stops, end], strict=True):
        sentence = text[first:last]
        yield last - len(sentence.lstrip()), first + len(sentence.rstrip())


def _ends_sentence(text: str, mark: Chars, before: Sequence[Word], after: Sequence[Word]) -> bool:
    """Not in a title such as "Mamma Mia! Here We Go Again". `before` and `after` open the two sides."""
    sign = text[mark[0]]
    if not sign.isascii():
        return True
    asks_next = _opens_question(after)
    if sign == ":":
        return not _opens_question(before) and (asks_next or _is_instruction(before))
    if after[0].text.islower():
        is_number = len(before) == 1 and before[0].numeric
        return sign == "." and (is_number or _asks(after[:1]))
    if sign == "?" or _asks(after[:2]):
        return True
    if sign == "!" and text[max(mark[0] - _OPENING, 0) : mark[0]].rpartition(" ")[2][:1].isupper():
        return _is_instruction(before)
    # A question goes on to its mark, over any abbreviation: "Who directed Mulholland Blvd. Two?"
    goes_on = text[mark[1] : mark[1] + _OPENING].partition("\n")[0].rstrip().endswith("?")
    return asks_next or not (_opens_question(before) and goes_on and not _asks(after))
