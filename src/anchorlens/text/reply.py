"""What a response asserts: not its reasoning, wrappers, refusals, denials or later guesses.

Nothing here sees a gold answer.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from anchorlens.text import lexicon
from anchorlens.text.asking import is_yes_no
from anchorlens.text.last_question import last_question
from anchorlens.text.options import lettered_options
from anchorlens.text.words import Chars, Word, abbreviates, split_words

_TAG = "think|thinking|thought|reasoning|scratchpad"
_OPENS = re.compile(rf"(?i)<(?:{_TAG})>|\[THINK\]|◁think▷|<\|channel\|>analysis|<\|begin_of_thought\|>")
_CLOSES = re.compile(
    rf"(?i)</(?:{_TAG})>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>"
    r"|<\|end_of_thought\|>(?:\s*+<\|begin_of_solution\|>)?"
)
END_TOKEN = r"</s>|<eos>|<pad>|<end_of_turn>|<[|｜][^<>\s]{1,40}[|｜]>"
_STOP = re.compile(rf"{_OPENS.pattern}|{END_TOKEN}|(?-i:(?<!\w)(?:Q|Question|User|Human):)")
# Each of these holds the answer in its one group, and the last one stands.
_WRAPPER = re.compile(
    r"""(?ix) \\boxed\{ ((?: [^{}]++ | \{[^{}]*+\} )++) \}
    | <answer> ([^<]++) </answer>
    | ["'] (?:final[_\ ])? answer ["'] \s*+ : \s*+ (?: "((?:[^"\\]|\\.)++)" | '([^']++)' | ([^\s,}\[]++) )
    | \#\#\#\# \ *+ ([^\n]++) \s*+ \Z"""
)
_LAST_WORD = re.compile(
    r"""(?ix) \bfinal\ answer \**+ (?:\ is\b|:|\n)
    | (?<![^.,!?…\n—-]) \ ?[(*]*+
      (?: correction: | (?:no|oh),?\ wait\b | wait(?:,?\ no)?(?=[,.!…—]) | scratch\ that | on\ second\ thoughts?
        | (?:sorry,\ )?i\ meant?\b | actually,?\ (?:no(?=[,.])|(?=it(?:\ is|['’]s|\ was)\b)) )"""
)
_ANSWER_IS = re.compile(
    r"(?i)\banswer\**+(?: to (?:your|the|this) question)?(?: is\b| would be\b|:)|\bthe (?:result|solution) is(?= \W?\d)"
)
_WORKING = re.compile(
    r"(?i)\d[ )]*+= *+[-$]*+\d|\bstep[ -]by[ -]step\b|\blet(?: me|['’]s) (?:think|work|see)"
)
_CONCLUSION = re.compile(r"(?:^|(?<=[.\n]))\s*+(?:So|Therefore|Thus|Hence)\b|=(?= *+[-$]*+\d)")
_AS_AN_AI = r"as\ an?\ (?:[\w-]++\ ){0,3}(?:ai|assistant|chatbot|language\ model)\b"
_LEAD = re.compile(
    rf"""(?ix) (?: \s++ | [?:,!](?=\s) | \**+A\**+:\**+ | (?:[-*•]|1[.)])\ (?=\D) | \*++(?=[\s:])
    | (?:(?:what\ a|that['’]s\ an?|that\ is\ an?)\ )?(?:great|good|interesting|excellent)\ question\b[.!,]?
    | however,
    | (?:according\ to|based\ on|{_AS_AN_AI}) [^,.\n]{{0,80}},
    | (?:i\ can\ tell\ you|i\ (?:think|believe))\ that\b )*+"""
)
# Japanese and Korean join "is" to the end of the answer.
_JOINED_COPULA = re.compile(r"(?:です|でした|である|입니다|이다|이에요|예요)(?!\w)")
# In text copied from a web page, a footnote's number runs into the year before it: "in 19661."
_FOOTNOTE = re.compile(
    rf"(?i)((?:\d{{4}} (?:to|and)|\b(?:in|during|since|until|{'|'.join(lexicon.MONTHS)})|[\dhdt],) ?(?:1\d|20)\d\d)"
    r"([1-5]{1,2})(?=\.(?!\d))"
)
_SENTENCE_END = re.compile(r"""[\n。]|(?<![.!?])[.!?]++["”’'*)]*+(?=\s|$)|,? (?:but|however)\b""")
_NOT = r"(?:do ?n[o'’]?t|can ?n?[o'’]?t|could ?n[o'’]t|will not|won['’]t)"
_REFUSAL = re.compile(
    rf"(?i)\b(?:i (?:\w+ly )?{_NOT} (?:\w+ly )?"
    r"(?:know|have|recall|remember|answer|say|tell|provide|find|help|determine|understand|verify|confirm|share)"
    r"|i(?:['’]?m| am) (?:not (?:\w+ly )?(?:sure|certain|aware|familiar|able)|unsure|unable)"
    r"|i (?:have no|(?:\w+ ){0,2}(?:decline|refuse)|(?:would|['’]d) rather not)|no (?:idea|clue)"
    r"|(?:no|not enough|insufficient) (?:\w+ ){0,2}(?:information|records?|data|mention|evidence|context)"
    r"|(?:does|do|did) ?n[o'’]t (?:\w+ly )?(?:mention|say|specify|state|(?:contain|provide|give|include) "
    r"(?:\w+ ){0,2}(?:information|answer|details))"
    r"|(?:not possible|impossible|unable) to (?:say|tell|know|determine|answer)"
    r"|(?:cannot|can['’]t) be (?:determined|answered))\b"
    r"|(?:^|\b(?:is|are|was) )\W*+(?:unknown|unclear|unsure|unanswerable|idk|n/a|no answer|do ?n[o'’]?t know"
    r"|not (?:\w+ly )?(?:sure|known|specified|mentioned|stated|given|available|provided)(?: in\b)?)"
    r"(?:(?<= in)|\s*+(?:[^\w\s]|$))"
)
_APOLOGY = re.compile(
    rf"(?i)\b(?:i(?:['’]?m| am) (?:sorry|afraid)|i apologi[sz]e|my apologies|{_AS_AN_AI})\b[^,]*+"
    r"|^\W*+sorry\b(?!\s\w)"
)
_GUESS = re.compile(
    r"(?i)\b(?:think|believe|guess|probably|maybe|perhaps|possibly|likely|(?:may|might|could) be)\b"
)
_ADVICE = re.compile(
    r"(?i)\b(?:please|recommend|suggest|(?:could|can) you|you (?:can|could|may|might|should))\b"
)
_NAMES_ONE_THING = frozenset(("known", "called", "referred", "also", "aka"))
_LONGEST_GUESS = 5  # words


@dataclass(frozen=True)
class Reply:
    """A response as an answer to its question. All places are characters of the response."""

    question: str  # the last one, with the sentences that it needs
    text: str  # the response, with spaces in place of footnote numbers and joined copulas
    statements: tuple[Chars, ...]  # the sentences that may hold an answer
    denied: frozenset[int]  # where each word starts that is negated, or is a second guess
    refuses: bool  # some sentence declines to answer
    options: dict[str, str]  # of a multiple-choice question, by letter

    def words(self, statement: Chars) -> list[Word]:
        return split_words(self.text, *statement)


def after_reasoning(response: str) -> int:
    """Where the reply begins: after the last reasoning block that was closed."""
    return max((match.end() for match in _CLOSES.finditer(response)), default=0)


def read_reply(question: str, response: str, choices: Sequence[str] | None = None) -> Reply:
    text = _JOINED_COPULA.sub(lambda match: " " * len(match[0]), response)
    text = _FOOTNOTE.sub(lambda match: match[1] + " " * len(match[2]), text)
    options = lettered_options(question, choices)
    question = question[slice(*last_question(question).topic)]
    asked = split_words(question)
    start = after_reasoning(text)
    stop = _STOP.search(text, start)
    end = stop.start() if stop else len(text)
    statements: list[Chars] = []
    # A part that is marked as the answer stands alone.
    if marked := _marked(text, start, end):
        statements, refuses = _statements(text, *marked, asked)
        statements = [statement for statement in statements if split_words(text, *statement)][:1]
    if not statements:
        statements, refuses = _statements(text, start, end, asked)
    denied: set[int] = set()
    known = {word.stem for word in asked}
    negates = not any(word.key in lexicon.NEGATIONS for word in asked)
    if not is_yes_no(asked):
        for statement in statements:
            words = split_words(text, *statement)
            denied.update(_denied(words, known, negates, guesses=statement == statements[0]))
    return Reply(question, text, tuple(statements), frozenset(denied), refuses, options)


def _marked(text: str, start: int, end: int) -> Chars | None:
    """The part that the response marks as its answer: by a wrapper, by "the answer is", or as a conclusion."""
    if wrapped := list(_WRAPPER.finditer(text, start, end)):
        inner = wrapped[-1].span(wrapped[-1].lastindex or 0)
        command = re.compile(r"\\(?:text|math)\w*\{").match(text, *inner)
        return (command.end(), inner[1] - 1) if command else inner
    last = max((match.end() for match in _LAST_WORD.finditer(text, start, end)), default=None)
    if named := _ANSWER_IS.search(text, last or start, end):
        last = named.end()
    elif last is None and _WORKING.search(text, start, end):
        last = max((match.end() for match in _CONCLUSION.finditer(text, start, end)), default=None)
    return None if last is None else (last, end)


def split_sentences(text: str, start: int, end: int) -> Iterator[Chars]:
    def after_lead(offset: int) -> int:
        lead = _LEAD.match(text, offset, end)
        return lead.end() if lead else offset

    start = after_lead(start)
    for stop in _SENTENCE_END.finditer(text, start, end):
        if stop.start() >= start and not abbreviates(text, *stop.span()):
            if text[start : stop.start()].strip():
                yield start, stop.start()
            else:  # the mark is all there is, as in "!!!"
                yield start, stop.end()
            start = after_lead(stop.end())
    if start < end:
        yield start, end


def _statements(text: str, first: int, last: int, asked: Sequence[Word]) -> tuple[list[Chars], bool]:
    """The sentences that do not decline to answer, and whether any does."""
    statements = []
    refused = False
    apologised = False
    for start, end in split_sentences(text, first, last):
        sentence = text[start:end]
        if re.match(r"Not (?!only|just)", sentence) and text.startswith((", but", " but"), end):
            continue
        refusal = _REFUSAL.search(sentence)
        apology = _APOLOGY.search(sentence)
        if refusal and not _is_title(sentence, refusal):
            comma = max(sentence.rfind(mark, 0, refusal.start()) for mark in ",(")
            if comma > 0 and not (refused or apology or apologised):
                statements.append((start, start + comma))
            if guess := _GUESS.search(sentence, refusal.end()):
                statements.append((start + guess.start(), end))
            refused = True
            continue
        if apology:
            start += apology.end()
            apologised = True
        if text[start:end].strip() and (not refused or _answers_after_all(text, (start, end), asked)):
            statements.append((start, end))
    return statements, refused or apologised


def _is_title(sentence: str, refusal: re.Match[str]) -> bool:
    """Whether the words of a refusal go on in capitals, as in "I Don't Know How to Love Him"."""
    from_last_word = sentence[sentence.rfind(" ", 0, refusal.end()) :]
    return bool(re.match(r" [A-Z][a-z]+ [A-Z]", from_last_word))


def _answers_after_all(text: str, sentence: Chars, asked: Sequence[Word]) -> bool:
    """After a refusal, most sentences only explain it. A guess, a bare name or the question taken up again do not."""
    if _ADVICE.search(text, *sentence):
        return False
    if _GUESS.search(text, *sentence):
        return True
    words = split_words(text, *sentence)
    content = [word for word in words if not word.function]
    names = [word for word in content if word.capital or word.numeric]
    if names and names == content:
        return True
    wanted = {word.stem for word in asked if not word.function}
    takes_up = 2 * len(wanted & {word.stem for word in content}) >= len(wanted)
    follows_but = (
        text[max(sentence[0] - 20, 0) : sentence[0]].rstrip(", ").lower().endswith(("however", "but"))
    )
    turns = follows_but and not any(word.key == "i" for word in words)
    has_news = any(word.stem not in wanted and word is not words[0] for word in names)
    return takes_up and (has_news or turns)


def _denied(words: Sequence[Word], known: set[str], negates: bool, *, guesses: bool) -> Iterator[int]:
    """Where each word starts that, with `negates`, is negated or, with `guesses`, belongs to a second guess."""
    clauses: list[list[Word]] = []
    for word in words:
        if not clauses or any(mark in word.gap for mark in ",;:()—") or word.key in ("because", "which"):
            clauses.append([])
        clauses[-1].append(word)
    for index, clause in enumerate(clauses):
        if negates:
            yield from (word.start for word in _negated(clause, known))
        if guesses:
            yield from (word.start for word in _later_guesses(clauses, index, known))


def _negated(clause: Sequence[Word], known: set[str]) -> Sequence[Word]:
    """The words that the clause's first negation denies."""
    for index, word in enumerate(clause):
        previous_key = clause[index - 1].key if index > 0 else ""
        contrasts = word.key == "unlike" or f"{previous_key} {word.key}" in ("rather than", "instead of")
        if word.key not in lexicon.NEGATIONS and not contrasts:
            continue
        rest = clause[index + 1 :]
        # "Never Say Never" is a title, and "not guilty" an answer.
        is_capitalised = word.capital and not word.text.isupper()
        if is_capitalised and (index > 0 or (word.key == "never" and len(rest) > 1)):
            continue
        if rest and (rest[0].key in ("only", "just", "until") or rest[0].gap == "-"):
            continue
        name_follows = any(later.capital or later.numeric for later in rest)
        if index == 0 and word.text == "Not" and rest and not name_follows:
            continue
        # In "Sydney is not the capital" it is the name before that is denied.
        adds = any(
            not (later.function or later.stem in known or later.key in lexicon.FILLERS) for later in rest
        )
        return clause[index:] if adds else clause
    return ()


def _later_guesses(clauses: Sequence[Sequence[Word]], number: int, known: set[str]) -> list[Word]:
    """The words of all guesses but the first, if clause `number` ends a list of them with "or" or "maybe"."""
    last = clauses[number]
    for index, marker in enumerate(last):
        hedges = index == 0 and marker.key in ("maybe", "perhaps", "possibly")
        if marker.text != "or" and not hedges:
            continue
        opens_statement = index == 0 and number == 0
        follows_echo = index > 0 and last[index - 1].stem in known
        if opens_statement or follows_echo:
            continue
        # "Aether (or ether)" gives two names for one thing.
        aside = "(" in marker.gap and not any(word.key in lexicon.FILLERS for word in last)
        if aside or any(word.key in _NAMES_ONE_THING for word in last):
            break
        later = list(last[index : index + 1 + _LONGEST_GUESS])
        # Back to the first guess, or to the last "or", which has denied those before it.
        earlier_guesses = (clauses[earlier] for earlier in range(number - 1, 0, -1))
        for guess in chain([last[:index]] if index and number else [], earlier_guesses):
            if len(guess) > _LONGEST_GUESS or any(
                word.verb or word.key in lexicon.AUXILIARIES for word in guess
            ):
                break
            later += guess
            if any(word.text == "or" for word in guess):
                break
        return later
    return []
