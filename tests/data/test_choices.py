"""Multiple choice, from the file to the label."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorlens as al
from anchorlens.core.errors import DataError
from anchorlens.data import read_questions

ORGANS = ["Liver", "Heart", "A lung", "None of the above"]
TEN = [*ORGANS[:2], *(f"organ{n}x" for n in "pqrstuvw")]


def read(*rows, **options):
    return read_questions([{"question": f"Q{n}", **row} for n, row in enumerate(rows)], **options)


@pytest.mark.parametrize(
    "row",
    [
        *({"choices": ["x", "y"], "answer": gold} for gold in (1, "1", 1.0, "B", "b", "(B)", "y", "Y")),
        {"choices": "['x' 'y']", "answer": "B"},
        {"options": "x|y", "answer": 2},
        {"options": {"A": "x", "B": "y"}, "answer": "y", "answer_idx": "B"},
        {"choices": {"text": ["x", "y"], "label": ["3", "4"]}, "answerKey": "4"},
        {"A": "x", "B": "y", "C": "", "answer": "B"},
        {"Option 1": "x", "Option 2": "y", "answer": 2},
    ],
    ids=str,
)
def test_ways_to_write_choices_and_their_gold(row):
    (question,) = read(row).questions
    assert (question.choices, question.answers) == (("x", "y"), ("y",))


def test_the_whole_column_says_whether_a_number_is_an_index():
    numbers, words = ["1", "0", "5"], ["x", "y", "z"]
    by_index = read({"choices": numbers, "answer": 0}, {"choices": words, "answer": 2})
    by_text = read({"choices": numbers, "answer": 0}, {"choices": words, "answer": "z"})
    assert [[row.answers[0] for row in question_set.questions] for question_set in (by_index, by_text)] == [
        ["1", "z"],
        ["0", "z"],
    ]
    with pytest.raises(DataError, match="could be a choice's text or its index"):
        read({"choices": numbers, "answer": 0})
    for column, gold in (("answer_key", "1"), ("answer_text", "0")):
        assert read({"choices": numbers, column: 0}).questions[0].answers == (gold,)


def test_a_gold_that_is_no_choice_is_skipped_and_other_options_are_no_choices():
    rows = read({"choices": ["x", "y"], "answer": "x"}, {"choices": ["x", "y"], "answer": "w"}).questions
    assert [row.skipped for row in rows] == [None, "the gold answer is none of the choices"]
    assert read({"options": {"temperature": 1, "top_p": 1}, "answer": "w"}).questions[0].choices is None


@pytest.mark.parametrize(
    ("choices", "response", "chosen"),
    [
        *(
            (ORGANS, text, 1)
            for text in ("B", " b", "(B)", "B. Heart", "**B**", "1", "heart.", "It is the heart.")
        ),
        (ORGANS, "The liver filters blood, so it is not that.\n\nANSWER: B", 1),
        (ORGANS, "Not the liver, but the heart.", 1),
        (ORGANS, "A lung", 2),
        (ORGANS, "It is a lung, I think.", 2),
        (ORGANS, "A", 0),
        (ORGANS, "None of the above", 3),
        (ORGANS, "Spleen", None),
        (["Paris", "Paris, Texas"], "Paris, Texas", 1),
        (["Vitamin C", "Vitamin A", "Iron"], "It is Vitamin C", 0),
        (["O", "A", "B"], "A", 1),
        (["O", "A", "B"], "(A) O", 0),
        (["-1", "1", "x > y", "x < y"], "x < y", 3),
        (["-1", "1", "8"], "-1", 0),
        *(
            (TEN, text, 1)
            for text in ("I would say B.", "I am sure it is the heart.", "I have chosen (B) Heart")
        ),
        (TEN, "I", 8),
        (TEN, "The answer is I because it pumps.", 8),
        (ORGANS, "A very strong heart.", 1),
        (ORGANS, "B. A muscle that pumps.", 1),
        (["Boston", "Washington", "Miami", "Reno"], "Washington, D.C.", 1),
        (["Lewis", "Tolkien", "Eliot"], "C. S. Lewis", 0),
        (["Kennedy", *TEN[:6]], "John F. Kennedy", 0),
        (["Yes", "I don't know"], "I don't know", 1),
        (["It melts when the sun is out", "It melts when salt is put on it"], "It melts when salt is", 1),
        ([f"thing{n}" for n in range(12)], "L", 11),
    ],
)
def test_a_response_is_right_for_its_own_choice_alone(choices, response, chosen):
    rows = [
        {"question": f"Which {n}?", "choices": choices, "answer_text": gold, "response": response}
        for n, gold in enumerate(choices)
    ]
    labels = al.label(rows, reader="rules", progress=False)
    assert labels["correct"].tolist() == [index == chosen for index in range(len(choices))]
    assert labels["answer_start"].nunique() == 1


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    choices=st.lists(
        st.text("xyzé ,'", min_size=1, max_size=9).map(lambda text: f"w{text}k"),
        min_size=2,
        max_size=6,
        unique=True,
    ),
    forms=st.tuples(*[st.sampled_from(["index", "letter", "text"])] * 2),
)
def test_any_form_of_gold_meets_any_form_of_response(choices, forms):
    def written(form, index):
        return {"index": index, "letter": "ABCDEF"[index], "text": choices[index]}[form]

    pairs = [(gold, said) for gold in range(len(choices)) for said in range(len(choices))]
    rows = [
        {
            "question": "Which?",
            "choices": choices,
            "answer": written(forms[0], g),
            "response": written(forms[1], s),
        }
        for g, s in pairs
    ]
    assert al.label(rows, reader="rules", progress=False)["correct"].tolist() == [g == s for g, s in pairs]


@pytest.mark.parametrize(
    ("choices", "gold", "response", "expected"),
    [
        ({"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "2", "2", "y"),
        ({"F": "x", "G": "y"}, "G", "G", "y"),
        ({"B": "x", "A": "y"}, "A", "A", "y"),
        (["1", "2", "3", "4"], 1, "2", "2"),
    ],
)
def test_a_response_is_read_by_the_files_own_labels_or_as_text(choices, gold, response, expected):
    (row,) = read({"choices": choices, "answer_key": gold, "response": response}).questions
    assert (row.answers, row.response) == ((expected,), expected)


def test_among_numbers_a_stray_number_is_no_index():
    words = {"choices": ["x", "y"], "answer": "x", "response": "x"}
    tens, named = ["10", "20", "30", "40"], ["One", "Two", "Three"]
    rows = read(
        words, words, {"choices": tens, "answer": "3"}, {"choices": named, "answer": "Two", "response": "2"}
    )
    assert (rows.questions[2].skipped, rows.questions[3].response) == (
        "the gold answer is none of the choices",
        "2",
    )


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"a": 3, "b": 2, "answer": 1}, ("1",)),
        ({"A": "Lima", "B": "Cusco", "answer": "Lima"}, ("Lima",)),
        ({"options": "greedy", "answers": "a|b"}, ("a", "b")),
        ({"options": "fast|greedy", "answers": "Ann|Bo"}, ("Ann", "Bo")),
        ({"ctxs": [{"text": "P"}], "answers": "a|b"}, ("a", "b")),
    ],
)
def test_columns_that_only_look_like_choices_change_nothing(row, answers):
    (question,) = read(row).questions
    assert (question.choices, question.answers, question.skipped) == (None, answers, None)


def test_a_users_grader_sees_the_choices():
    rows = [
        {"question": "Which?", "choices": ["|x|", "y"], "answer": "|x|", "response": letter}
        for letter in "AB"
    ]
    assert al.label(rows, grader=al.grade, progress=False)["correct"].tolist() == [True, False]


STYLES = ["({}){}", "({}) {}", "{}. {}", "{}) {}", "{}: {}", "{} - {}", "（{}）{}"]
STYLES += ["{}.) {}", "Option {}: {}", "**{}.** {}", "{} – {}"]


@pytest.mark.parametrize("marks", ["ABC", "abc", "123"])
@pytest.mark.parametrize("texts", [("40", "50", "60"), ("Liver", "Heart", "A lung")])
def test_choices_with_their_own_letters_are_lettered_once(marks, texts):
    for style in STYLES:
        choices = [style.format(*pair) for pair in zip(marks, texts, strict=True)]
        for gold in (marks[1], "B", choices[1], texts[1]):
            (row,) = read({"choices": choices, "answer": gold}).questions
            assert (row.choices, row.answers) == (texts, texts[1:2]), (style, gold)


@pytest.mark.parametrize("style", ["({}){}", "{}. {}"])
@pytest.mark.parametrize("marks", ["ABC", "abc", "123"])
def test_a_response_with_the_choices_own_letter_is_graded_by_it(style, marks):
    choices = [style.format(*pair) for pair in zip(marks, "456", strict=True)]
    responses = ["6", choices[2], marks[2], "5", choices[1]]
    rows = [
        {"question": "How many?", "options": choices, "answer": marks[2], "response": text}
        for text in responses
    ]
    labels = al.label(rows, reader="rules", progress=False)
    assert labels["correct"].tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(
    "choices",
    [
        ["A. Lincoln", "B. Obama"],
        ["A.D.", "B.C."],
        ["1.5", "2.5", "3.5"],
        ["1:30", "2:30"],
        ["a:b", "b:c"],
        ["1 - 2", "2 - 3", "3 - 4"],
        ["1: 2", "2: 3"],
        ["a - b", "b - a"],
        ["C. Darwin", "A. Lincoln", "B. Obama"],
        ["(a) and (b)", "(b) and (c)"],
        ["(1) only", "(2) only"],
        ["(A) x", "(C) y"],
        ["(A) x", "y"],
        ["(A)", "(B)"],
    ],
    ids=str,
)
def test_choices_that_only_seem_lettered_stay_whole(choices):
    assert read({"choices": choices, "answer_text": choices[0]}).questions[0].choices == tuple(choices)


@pytest.mark.parametrize(
    ("choices", "gold"),
    [
        (["(i) x", "(ii) y", "(iii) z"], "ii"),
        (["F. x", "G. y", "H. z"], "G"),
        (["(C) x", "(A) y", "(B) z"], "A"),
        (["A. x", "B) y", "C: z"], "B"),
        ({"1": "(A) x", "2": "(B) y", "3": "(C) z"}, "2"),
    ],
    ids=str,
)
def test_other_series_of_marks_name_their_choices(choices, gold):
    (row,) = read({"choices": choices, "answer": gold}).questions
    assert (row.choices, row.answers) == (("x", "y", "z"), ("y",))


def test_responses_that_count_from_zero_are_not_read_as_the_choices_own_numbers():
    rows = [
        {"choices": ["1. x", "2. y", "3. z"], "answer": index, "response": str(index)} for index in (0, 1)
    ]
    assert [(row.answers, row.response) for row in read(*rows).questions] == [(("x",), "x"), (("y",), "y")]


def test_the_rest_of_the_file_tells_initials_from_letters():
    species = {"choices": ["A. thaliana", "B. subtilis", "C. elegans"], "answer": "C"}
    for others, first in ((["x", "y"], "A. thaliana"), (["A. x", "B. y"], "thaliana")):
        rows = read(species, *[{"choices": others, "answer": "A"}] * 2).questions
        assert rows[0].choices[0] == first


def test_letters_are_not_taken_off_again_when_a_table_is_read_back():
    row = {
        "question": "Who?",
        "choices": ["(A) A. Ash", "(B) B. Bay", "(C) C. Cox"],
        "answer": "B",
        "response": "B",
    }
    table = al.label([row], reader="rules", progress=False)
    assert read_questions(table).questions[0].choices == ("A. Ash", "B. Bay", "C. Cox")
