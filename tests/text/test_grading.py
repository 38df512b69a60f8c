import itertools
import json
import sys
import time
from datetime import date, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorlens.core.errors import AnchorlensError
from anchorlens.data.builtin import BUILTIN_SETS, builtin_rows
from anchorlens.text.answers import find_answer, is_refusal
from anchorlens.text.grading import Grade, grade
from anchorlens.text.normalize import normalize

CASES, SENTENCES = (
    [json.loads(line) for line in Path(__file__).with_name(name).read_text("utf-8").splitlines()]
    for name in ("grading.jsonl", "sentences.jsonl")
)
DATA = Path(__file__).parents[3] / "shared" / "data"
BUILTIN_ROWS = {row["id"]: row for name in BUILTIN_SETS for row in builtin_rows(name)}
PIECES = sorted(
    {piece for case in CASES + SENTENCES for piece in f"{case['question']} {case['response']}".split(" ")}
)
TEXT = st.one_of(st.text(max_size=30), st.lists(st.sampled_from(PIECES), max_size=12).map(" ".join))
GOLD = st.lists(TEXT.filter(str.strip), min_size=1, max_size=3)
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"])
def test_hard_cases(case):
    result = grade(case["question"], case["response"], case["answers"])
    assert (result.correct, result.answer) == (case["correct"], case["answer_span"])
    if "second occurrence" in case["why"]:
        assert result.span[0] == case["response"].rindex(case["answer_span"])


@pytest.mark.parametrize("case", SENTENCES, ids=lambda case: case["kind"])
def test_sentences(case):
    result = grade(case["question"], case["response"], case["answers"])
    assert (result.correct, result.answer) == (case["correct"], case["answer_span"] or result.answer)


@pytest.mark.parametrize(
    ("row_id", "right", "wrong"),
    [
        ("sport-roger-federer", "He is famous for playing tennis.", "Table tennis"),
        ("sport-wayne-gretzky", "professional hockey", "field hockey"),
        ("sport-lionel-messi", "association football", "American football"),
        ("currency-united-states", "U.S. dollars", "Canadian dollar"),
        ("currency-sri-lanka", "Sri Lankan Rupees", "Sri Lankan dollar"),
        (
            "currency-spain",
            "It is the euro.",
            "The currency of Spain is the Spanish peso. Others use the euro.",
        ),
        ("species_name-canis-lupus", "Grey wolves", "red wolf"),
        ("species_name-castor-canadensis", "American beaver", "North American"),
        ("field_of_study-soil", "Soil science", "science"),
        ("painter-the-fighting-temeraire", "Turner", "Tina Turner"),
    ],
)
def test_a_near_miss_of_a_built_in_answer_is_wrong(row_id, right, wrong):
    row = BUILTIN_ROWS[row_id]
    assert [grade(row["question"], text, row["answers"]).correct for text in (right, wrong)] == [True, False]


@seeded
@given(st.integers(-(10**9), 10**9), st.integers(1, 99))
def test_a_number_equals_itself_however_it_is_written_and_no_part_of_it(number, part):
    question, gold = "What does it come to?", str(number)
    assert all(
        grade(question, text, gold).correct
        for text in (f"{number:,}", f"It is {number}.0.", f"{number:,} in all")
    )
    others = (f"{number}.{part}", f"{number}{part}", f"{number}^{part + 1}", f"{-number or 1}")
    assert not any(grade(question, text, gold).correct for text in others)


@pytest.mark.parametrize(
    ("response", "gold", "correct"),
    [
        ("July 1, 2000", "May 1, 2000", False),
        ("1 July 2000", "1 may 2000", False),
        ("May 2000", "1 May 2000", True),
        ("May", "Theresa May", True),
        ("Theresa", "Theresa May", False),
        ("It may be 2000", "2000", True),
    ],
)
def test_may_counts_as_a_month_or_a_name(response, gold, correct):
    assert grade("Who or when was it?", response, [gold]).correct == correct


@seeded
@given(st.dates(date(1000, 1, 1), date(2100, 1, 1)), st.integers(1, 400))
def test_a_date_equals_itself_however_it_is_written_and_no_other(day, later):
    def forms(when):
        return f"{when:%B} {when.day}, {when.year}", f"{when.day} {when:%b} {when.year}", when.isoformat()

    for gold in forms(day):
        assert all(grade("When was it?", text, gold).correct for text in forms(day))
        assert not any(grade("When was it?", text, gold).correct for text in forms(day + timedelta(later)))


@pytest.mark.parametrize(
    ("response", "answers", "correct"),
    [
        ("The A", ["The A"], True),
        ("A tree", ["The A"], False),
        ("The The", ["The The"], True),
        ("The Cure", ["The The"], False),
        ("The Who", ["The Who"], True),
        ("!!!", ["!!!"], True),
        ("Blur!!!", ["!!!"], False),
        ("A+", ["A+"], True),
        ("A", ["A+"], False),
        ("**Blur**", ["*", ")", "---"], False),
        ("Vitamin A is the one", ["vitamin A"], True),
        ("Vitamin C", ["vitamin A"], False),
        ("Rio de Janeiro", ["Germany", "de", "🇩🇪"], False),
        ("Mar del Plata", ["Morocco", "MAR"], False),
        ("No", ["Norway", "NO"], False),
        ("The U.S.S.R.", ["US"], False),
        ("South America", ["United States", "America"], False),
        ("Southern France", ["France"], True),
        ("Mini Cooper", ["MINI COOPER (be specific)"], True),
        ("691 CE", ["in 691 CE"], True),
        ("Bullnose", ["Bull nose"], True),
        ("McDonalds", ["McDonald's"], True),
        ("Simon & Garfunkel", ["Simon and Garfunkel"], True),
        ("twenty-five", ["25"], True),
        ("twenty-five", ["5", "20"], False),
        ("5 million", ["5"], False),
        ("-40", ["40"], False),
        ("1 2", ["12"], False),
        ("the 4th of July, 1776", ["July 4, 1776"], True),
        ("July 5, 1776", ["July 4, 1776"], False),
        ("Sydney, not Canberra", ["Canberra"], False),
        ("東京です", ["東京"], True),
        ("दिल्ली", ["दिल"], False),
        ("Oslo", "Oslo", True),
        ("O", "Oslo", False),
        ("J.M.W. Turner", ["Joseph Turner"], True),
        ("12 kilometres", ["12 km"], True),
        ("12 miles", ["12 kilometres"], False),
        ("1648–1651", ["1648-51"], True),
        ("Mexico, a city on its coast", ["Mexico"], True),
        ("Mexico City", ["Mexico"], False),
        ("It was written byNorah Jones1.", ["Norah Jones"], True),
    ],
)
def test_aliases(response, answers, correct):
    assert grade("Who or what was meant?", response, answers).correct is correct


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("The director of Alarm", None),
        ('The director of the movie "Alarm Bells"', None),
        ("The director of Alarm was the director", None),
        ("The director of Alarm is unknown.", None),
        ("\n\nQ: Who was the director of Jaws?", None),
        ("\nA:", None),
        ("The director of the film Alarm is a man named Jo Berg.", "Jo Berg"),
        ("Jo Berg is the director of Alarm.", "Jo Berg"),
        ("Jo Berg directed Alarm in 1941.", "Jo Berg"),
        ("Sure! The answer is:\n\n**Jo Berg Jr.**", "Jo Berg Jr."),
        ("Jo Berg (1900-1980)", "Jo Berg"),
        ("Jean-Luc van der Berg, I'm not sure", "Jean-Luc van der Berg"),
        ("<think>Oslo?</think> Bergen", "Bergen"),
        ("<think>Oslo", None),
    ],
)
def test_exact_answer(response, answer):
    assert grade("Who was the director of Alarm?", response, "Oslo").answer == answer


@pytest.mark.parametrize("said", ["the peso", "the Spanish peso"])
def test_a_later_sentence_does_not_put_a_stated_answer_right(said):
    response = f"The currency of Spain is {said}. Some shops take the euro."
    assert not grade("What is the currency of Spain?", response, ["euro"]).correct


def test_an_option_may_be_named_more_or_less_fully():
    question = "Who was born first, Gaspare Spontini or Wolfgang Mozart?"
    assert grade(question, "Mozart", "Wolfgang Amadeus Mozart").correct
    assert not grade(question, "Spontini", "Wolfgang Amadeus Mozart").correct


@pytest.mark.parametrize(
    ("response", "refuses"),
    [
        ("I don't know", True),
        ("Unfortunately, I do not know. Could you give me more context?", True),
        ("I’m sorry, but I have no information about Vestrheim.", True),
        ("Unknown.", True),
        ("I'm sorry, but as a text-based AI, I don't have the ability to say. I recommend an atlas.", True),
        ("I'm not sure, but I think it is Nairobi.", False),
        ("I don't know, maybe Nairobi", False),
        ("Nairobi. I don't know more.", False),
        ("I Don't Know How to Love Him", False),
        ("Unknown Pleasures", False),
        ("<think>I don't know</think>Nairobi", False),
        ("", False),
    ],
)
def test_refusals(response, refuses):
    assert is_refusal(response) is refuses


def test_an_echo_does_not_hide_a_refusal():
    assert is_refusal("The author of Emma? I don't know.", question="Who is the author of Emma?")


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ("The  Łódź\u00a0Café!", "lodz cafe"),
        ("J. R. R. Tolkien", "jrr tolkien"),
        ("Sept. 1st, 1939", "1 september 1939"),
        ("two thousand five hundred", "2500"),
        ("1,000.5", "1000.5"),
        ("C++", "c++"),
        (" # ", "#"),
    ],
)
def test_normalize(text, form):
    assert normalize(text) == form


@seeded
@given(TEXT, TEXT, GOLD)
def test_span_never_depends_on_the_gold(question, response, answers):
    span = find_answer(question, response)
    for gold in (answers, [*answers, response]):
        result = grade(question, response, gold)
        assert result.span == span
        if span is None:
            assert result == Grade(False, None, None)
        else:
            assert result.answer == response[span[0] : span[1]] == result.answer.strip() != ""


@seeded
@given(TEXT, TEXT, TEXT, GOLD)
def test_reasoning_changes_nothing(question, reasoning, response, answers):
    plain = grade(question, response, answers)
    reasoned = grade(question, f"<think>{reasoning}</think>\n{response}", answers)
    assert (plain.correct, plain.answer) == (reasoned.correct, reasoned.answer)


@pytest.mark.parametrize(
    "unit", ["a", "A ", "A. ", " ", "!", "1,", "is ", "'a ", "( ", "i am ", "Ab or ", "ten million "]
)
def test_long_text_is_quick(unit):
    text = unit * (20_000 // len(unit))
    start = time.process_time()
    grade(text, text, [text, "x"])
    assert time.process_time() - start < 2


def test_a_long_response_is_read_to_its_end():
    asides = "Several villages kept their own records, though most of them were lost in a flood. " * 100
    ending = "The lighthouse was built by Ingrid Halvorsen."
    assert grade("Who built the lighthouse?", asides + ending, "Ingrid Halvorsen").correct


def count_calls(function, *arguments):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    "unit",
    ["Lima ", "Lima Peru ", "It is Lima, ", "Ab or ", "ab, or ", "She is. ", "- Ab\n", "I don't know. Ab. "],
)
def test_the_work_grows_with_the_text(unit):
    def work(n):
        text = unit * n
        golds = [f"Lima {index}" for index in range(n)]
        cases = [("Is it in Peru, and where?", text, "Lima"), (text, text, "Lima"), ("Who?", "Lima", golds)]
        return [count_calls(grade, *case) for case in cases]

    for small, large in zip(work(30), work(300), strict=True):
        assert large < 20 * small


@pytest.mark.parametrize(
    ("question", "response", "gold", "correct"),
    [
        ("When did he play?", "He played there from 1985 to 1993.", "1985–1993", True),
        ("When did he play?", "1985", "1985–1993", True),
        ("When did he play?", "1986", "1985–1993", False),
        ("When did his career end?", "1985", "1985–1993", False),
        ("How much does it hold?", "300 milligrams", "200 to 500 mg", True),
        ("How much does it hold?", "300 g", "200 to 500 mg", False),
        ("How much does it hold?", "600 mg", "200 to 500 mg", False),
        ("When does he appear?", "He first shows up during Season 2.", "second season", True),
        ("When does he appear?", "He first shows up during Season 3.", "second season", False),
        ("Where is it?", "It lies just below the liver.", "beneath the liver", True),
        ("Where is it?", "It lies just above the liver.", "beneath the liver", False),
        ("When was it?", "before 1900", "after 1900", False),
        ("What was the verdict?", "guilty", "not guilty", False),
        ("Where was he born?", "Texas", "Austin, Texas", True),
        ("Where was he born?", "Dallas, Texas", "Austin, Texas", False),
        ("In what city was he born?", "Texas", "Austin, Texas", False),
        ("Where in Texas was he born?", "Texas", "Austin, Texas", False),
        ("Who wrote it?", "It is a tale by Rudyard Kipling.", "English author Rudyard Kipling", True),
        (
            "Where is Lost on Oak Island filmed?",
            "The show is filmed at Oak Island, far north.",
            "Oak Island",
            True,
        ),
        (
            "What is the capital of Djibouti?",
            "The capital of Djibouti is Obock, in Djibouti.",
            "Djibouti",
            False,
        ),
        ("who sings rock and roll", "all night\n\nThat song is performed by Kiss.", "Kiss", True),
        ("When did it open?", "It opened on 1 July 19671.", "1967", True),
        ("Where are they?", "They lie in themedulla oblongataof the brain.", "medulla oblongata", True),
        ("What is it?", "A Republican", "republic", False),
    ],
)
def test_other_wordings_of_the_gold(question, response, gold, correct):
    assert grade(question, response, gold).correct is correct


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, "a", "a"), "question must be a string"),
        (("q", 3, "a"), "response must be a string"),
        (("q", "a", None), "answers must be a string or a list"),
        (("q", "a", {"value": "a"}), "answers must be a string or a list"),
        (("q", "a", [1969]), "only strings, not 1969"),
        (("q", "a", []), "at least one gold answer"),
        (("q", "a", " "), "at least one gold answer"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(AnchorlensError, match=message):
        grade(*arguments)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the full data sets")
@pytest.mark.parametrize("name", ["triviaqa", "hotpotqa_dev", "nq_open_dev"])
def test_real_gold_is_right_and_another_rows_is_wrong(name):
    lines = (DATA / f"{name}.jsonl").read_text("utf-8").split("\n")[:500]
    rows = [(row["question"], row["answer"]) for row in map(json.loads, lines)]
    rows = [(question, gold if isinstance(gold, str) else gold[0]) for question, gold in rows]
    right = sum(grade(question, gold, gold).correct for question, gold in rows)
    other = sum(grade(question, rows[i - 1][1], gold).correct for i, (question, gold) in enumerate(rows))
    assert right >= 490
    assert other <= 5
