"""Splitting a response into sentences, and finding what a statement is about."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorlens.text.sentences import split_sentences
from anchorlens.text.statements import statement_subject, without_negation
from anchorlens.visual.highlights import pieces

QUICK = settings(max_examples=200, derandomize=True, deadline=None)
FRAGMENTS = [
    "Dr. Li",
    " paid 3.50",
    ". ",
    "? ",
    "\n",
    "\r\n",
    "1. ",
    "- ",
    "“Go.”",
    " 你好。",
    "😀",
    "é",
    "a) ",
    ": ",
    " ",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=6), max_size=25).map("".join)


@pytest.mark.parametrize(
    "written",
    [
        "Dr. Smith paid $3.50 in the U.S. on Jan. 5.| He left.",
        "J. K. Rowling wrote it, e.g. in 1997.| Why?| Yes.| OK!",
        "Do this:|\n1. Boil water.| It takes 2.5 minutes.|\n2. Add salt|\n\n10) Serve",
        "You need:|\r\n- flour|\r\n- two eggs|\r\n* milk|\na) sugar|\nb) salt",
        "Steps:| 1. Boil water.| 2. Add salt.| 3. Serve.",
        "This line is\nwrapped by a mail program.| The next is not.",
        "  Café 😀 is open.| 你好。|再见！| It (see Fig. 2) works.  ",
        "The answer is:|\n42",
        "5.",
    ],
)
def test_lists_decimals_and_titles_survive(written):
    text = written.replace("|", "")
    assert [text[start:end] for start, end in split_sentences(text)] == list(
        map(str.strip, written.split("|"))
    )


@QUICK
@given(TEXTS)
def test_sentences_are_in_order_and_hold_all_but_blanks(text):
    spans = split_sentences(text)
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
    sentences = [text[start:end] for start, end in spans]
    assert all(sentence and sentence == sentence.strip() for sentence in sentences)
    assert "".join("".join(sentences).split()) == "".join(text.split())


@QUICK
@given(
    st.text(min_size=1, max_size=20), st.lists(st.tuples(st.integers(0, 19), st.integers(1, 9)), max_size=5)
)
def test_a_response_is_shown_whole_even_if_its_spans_overlap(text, places):
    spans = [(start, min(start + length, len(text))) for start, length in places if start < len(text)]
    cut = pieces(text, spans)
    assert "".join(piece.text for piece in cut) == text and sum(piece.is_span for piece in cut) == len(spans)


@pytest.mark.parametrize(
    ("subject", "statement", "negation"),
    [
        (
            "city of Los Angeles",
            "The city of Los Angeles is in Peru.",
            "The city of Los Angeles is not in Peru.",
        ),
        ("Tin", "Tin has the symbol Sn.", "Tin does not have the symbol Sn."),
        (
            "Spanish word 'es'",
            "The Spanish word 'es' means 'is'.",
            "The Spanish word 'es' doesn't mean 'is'.",
        ),
        ("Ada Byron", "Ada Byron lived in the U.K.", "Ada Byron did not live in the U.K."),
        ("Wright brothers", "The Wright brothers made a plane.", "The Wright brothers didn't make a plane."),
        ("Bats", "Bats can fly.", "Bats cannot fly."),
        (
            "salmon",
            "It is the case that the salmon is a fish.",
            "It is not the case that the salmon is a fish.",
        ),
    ],
)
def test_a_statement_and_its_negation_have_one_subject(subject, statement, negation):
    assert statement[slice(*statement_subject(statement))] == subject
    assert negation[slice(*statement_subject(negation))] == subject


def test_without_a_known_verb_the_words_tie_a_negation():
    assert without_negation("Honey bees sting.") == without_negation("Honey bees don’t sting.")
    assert without_negation("Honey bees sting.") != without_negation("Honey bees swim.")


@QUICK
@given(TEXTS.filter(str.strip))
def test_every_statement_has_a_subject(statement):
    start, end = statement_subject(statement)
    assert 0 <= start < end <= len(statement) and statement[start:end].strip()
