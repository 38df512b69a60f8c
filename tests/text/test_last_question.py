"""The subject, the property and the grade come from the last question of a prompt."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorlens.text.grading import grade
from anchorlens.text.keywords import find_keywords
from anchorlens.text.last_question import last_question

SHOTS = [("What is the capital of New Zealand?", "Wellington"), ("Who wrote Jane Eyre?", "Charlotte Brontë")]
STYLES = {
    "Q and A": ("Q: {}\nA: {}\n\n", "Q: {}\nA:"),
    "one line": ("Q: {} A: {} ", "Q: {} A:"),
    "words": ("Question: {}\nAnswer: {}.\n", "Question: {}\nAnswer:"),
    "numbered": ("Q1. {}\nA1: {}\n", "Q3. {}\nA3:"),
    "bold": ("**Question:** {}\n**Answer:** {}\n", "**Question:** {}\n**Answer:**"),
    "headings": ("### Instruction:\n{}\n\n### Response:\n{}\n\n", "### Instruction:\n{}\n\n### Response:\n"),
    "turns": ("User: {}\nAssistant: It is {}. Shall I go on?\n", "User: {}\nAssistant:"),
    "own labels": ("Frage: {}\nAntwort: {}\n", "Frage: {}\nAntwort:"),
    "reasoning": ("Q: {}\nA: Look at Old World maps.\nSo it is {}.\n", "Q: {}\nA: Let's think step by step."),
    "options": ("{}\nA. {}\nB. San Jose\nAnswer: A\n\n", "{}\nA. La Paz\nB. Buenos Aires\nAnswer:"),
    "chatml": (
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n",
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "inst": ("<s>[INST] {} [/INST] {}</s>", "<s>[INST] {} [/INST]"),
    "no labels": ("{}\n{}\n\n", "{}\n"),
    "pairs": ("{} {}\n", "{}"),
    "list": ("1. {} {}\n", "3. {}"),
    "running text": ("{} {}. ", "{}"),
}
QUESTIONS = [
    "What is the capital of Peru?",
    "Who wrote The Hobbit?",
    "What do bees make?",
    "What is the largest planet?",
    "who sang salt in my tea",
    "Which river is longer, the Nile or the Thames?",
    "Who directed Mamma Mia! Here We Go Again?",
    "Name the capital of Peru.",
    "The capital of Peru is",
]


def shifted(question, by):
    keywords = find_keywords(question)
    return [
        [(start + by, end + by) for start, end in spans] for spans in (keywords.subject, keywords.property)
    ]


def texts(question):
    return [[question[start:end] for start, end in spans] for spans in shifted(question, 0)]


@pytest.mark.parametrize("style", STYLES)
def test_worked_examples_change_nothing(style):
    shot, last = STYLES[style]
    for question in QUESTIONS[:4] if style == "running text" else QUESTIONS:
        examples = "Answer in British English.\n\n" + "".join(shot.format(*pair) for pair in SHOTS)
        prompt = examples + last.format(question)
        assert shifted(prompt, 0) == shifted(question, prompt.rindex(question)), prompt
        assert len(examples) <= last_question(prompt).own[0] <= prompt.rindex(question)


@pytest.mark.parametrize(
    "frame",
    [
        "I am writing a report for Mrs Jones at Oak Hill School. {}",
        "Here is a question from the Oxford Book of Facts. {}",
        "You are an expert on South America and World History.\n{}",
        "Hi Claude! {}",
        "Can you help me? {}",
        "Answer the following in Plain English: {}",
        "{} Answer in British English.",
        "{}\nDo not explain. Reply as Sherlock Holmes would.",
    ],
)
def test_an_instruction_changes_nothing(frame):
    for question in QUESTIONS[:4]:
        prompt = frame.format(question)
        assert shifted(prompt, 0) == shifted(question, prompt.index(question)), prompt


@pytest.mark.parametrize(
    ("prompt", "subject", "asked"),
    [
        ("New South Wales is large. What is the capital of Peru?", ["Peru"], ["capital"]),
        ("The capital of New Zealand is Wellington. The capital of Peru is", ["Peru"], ["capital"]),
        ("New Zealand -> Wellington\nSri Lanka -> Colombo\nPeru ->", ["Peru"], []),
        ("New Zealand -> Wellington, Sri Lanka -> Colombo, Peru ->", ["Peru"], []),
        ("New Zealand: Wellington\nSri Lanka: Colombo\nPeru:", ["Peru"], []),
        ("Country: New Zealand\nCapital: Wellington\n\nCountry: Peru\nCapital:", ["Peru"], []),
        ("Ada King was a mathematician. In what city was she born?", ["Ada King"], ["city"]),
        ("Salt Road is a drama. What year was the film released?", ["Salt Road"], ["year"]),
        ("That spring, Ada King married. Which year?", ["Ada King"], ["year"]),
        ("In the first Boston Marathon, some gave up. How many finished?", ["Boston Marathon"], ["finished"]),
        ("Who wrote Jane Eyre? When was it published?", ["Jane Eyre"], ["published"]),
        ("In what city was he born? Bo Berg was a painter.", ["Bo Berg"], ["city"]),
        ("Which is longer? The Nile or the Thames?", ["The Nile", "Thames"], ["longer"]),
        ("What is the capital of\nPeru?", ["Peru"], ["capital"]),
        ("Who founded St. Mary's Hospital?", ["St. Mary's Hospital"], ["founded"]),
    ],
)
def test_the_subject_is_in_the_sentences_that_the_question_needs(prompt, subject, asked):
    assert texts(prompt) == [subject, asked]


def test_given_words_are_those_of_the_last_question():
    prompt = (
        "Q: What is the capital of Peru?\nA: Lima\nQ: what is the Capital of peru?\nA: The capital of Peru is"
    )
    keywords = find_keywords(prompt, subject="Peru", property="capital")
    assert [prompt[slice(*span)] for span in keywords.subject + keywords.property] == ["peru", "Capital"]
    title = "Who Goes There? What Next"
    question = f"Who is the author of {title}?"
    assert find_keywords(question, subject=title).words(question)["property"] == "author"


@pytest.mark.parametrize(
    ("prompt", "response", "gold", "answer"),
    [
        ("Is Lima in Peru? Yes\nWho wrote Emma?", "Not Dickens, it was Austen.", "Austen", "Austen"),
        (
            "Q: Who wrote Emma?\nA: Austen\nQ: Who wrote Persuasion?\nA:",
            "Austen wrote it.",
            "Austen",
            "Austen",
        ),
        ("Q: Who wrote Emma?\nA: Austen\nQ: Is Lima in Peru?\nA:", "Yes it is.", "yes", "Yes"),
        (
            "Is it A or B?\nA. Oslo\nB. Rome\nAnswer: A\n\nWhich is in Peru?\nA. Quito\nB. Lima\nAnswer:",
            "B",
            "Lima",
            "B",
        ),
        (
            "Mara Berg lives in Bergen. Where does Mara live?",
            "Bergen is where she lives.",
            "Bergen",
            "Bergen",
        ),
        ("Which?\n" + "\n".join(f"{letter}. x{letter}x" for letter in "ABCDEFGHIJKL"), "L", "xLx", "L"),
    ],
)
def test_a_response_answers_the_last_question(prompt, response, gold, answer):
    result = grade(prompt, response, gold)
    assert (result.correct, result.answer) == (True, answer)


PIECES = [
    "Q:",
    "A:",
    "B.",
    "Ab:",
    "\n",
    "What",
    "is",
    "she",
    "Oslo",
    "the",
    "?",
    ".",
    "!",
    '"',
    "->",
    "you",
    "？",
]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=16), st.sampled_from([" ", ""]))
def test_each_part_lies_within_the_one_before(pieces, gap):
    text = gap.join(pieces)
    own, topic, asking = last_question(text)
    assert 0 <= own[0] <= topic[0] <= asking[0] <= asking[1] <= topic[1] <= own[1] == len(text)
