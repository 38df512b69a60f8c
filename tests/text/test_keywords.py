import csv
import json
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from anchorlens.core.errors import AnchorlensError
from anchorlens.text.keywords import find_keywords
from anchorlens.text.phrases import locate
from anchorlens.text.words import split_words

POPQA = Path(__file__).parents[3] / "shared" / "data" / "popqa.tsv"
PIECES = [
    "Who",
    "what",
    "which",
    "how",
    "many",
    "is",
    "did",
    "of",
    "the",
    "or",
    "and",
    "Oslo",
    "Bo's",
    "city",
]
PIECES += ["played", "first", "between", "May", "1969", ",", "?", '"', "'", "東京", "name"]
TEXT = st.one_of(st.text(max_size=30), st.lists(st.sampled_from(PIECES), max_size=12).map(" ".join))


def texts(question, **given):
    keywords = find_keywords(question, **given)
    return tuple(
        [question[start:end] for start, end in spans] for spans in (keywords.subject, keywords.property)
    )


@pytest.mark.parametrize(
    ("marked", "phrase"),
    [
        ("Who is the author of [e]?", "e"),
        ("Who was the director of [W]?", "W"),
        ("What genre is [genre]?", "genre"),
        ("Who is the author of [Who]?", "Who"),
        ("What is [S]'s occupation?", "S"),
        ("who wrote [the hobbit]", "The Hobbit"),
        ("Where is [St\u00a0Ives]?", "St Ives"),
        ("Where is [St Ives]?", "St\u00a0Ives"),
        ("Who is [O’Neil]?", "O'Neil"),
        ("[東京]はどこですか", "東京"),
        ("İİ, who made [C++ (1985)]?", "c++ (1985)"),
    ],
)
def test_locate(marked, phrase):
    assert locate(marked.replace("[", "").replace("]", ""), phrase) == (
        marked.index("["),
        marked.index("]") - 1,
    )


def test_locate_finds_nothing():
    assert locate("Where is Oslo?", "Bergen") is None
    assert locate("Where is Oslo?", " ") is None


@pytest.mark.parametrize(
    ("question", "subject", "asked"),
    [
        ("What is Ada King's occupation?", "Ada King", ["occupation"]),
        ("In what city was Ada King born?", "Ada King", ["city", "born"]),
        ("What is Ho the capital of?", "Ho", ["capital"]),
        ("What sport does Bo play?", "Bo", ["sport", "play"]),
        ("Who is the author of Who?", "Who", ["author"]),
        ("What is Bo Berg Jr.'s occupation?", "Bo Berg Jr.", ["occupation"]),
        ("The original language of Emma is the same as the", "Emma", ["original language"]),
        ("Mount Bo is located in the continent of", "Mount Bo", ["located", "continent"]),
    ],
)
def test_property_of_a_given_subject(question, subject, asked):
    assert texts(question, subject=subject) == ([subject], asked)


@pytest.mark.parametrize(
    ("question", "subject", "asked"),
    [
        ("What is the capital of France?", ["France"], ["capital"]),
        ("The capital of France is", ["France"], ["capital"]),
        ("Who wrote The Hobbit?", ["The Hobbit"], ["wrote"]),
        ("The old series ‘Salt in the wind’ was set in which city?", ["Salt in the wind"], ["city"]),
        ('"Which state is the ""Salt State""?"', ["Salt State"], ["state"]),
        ("The man who built Hever Castle kept what kind of bird?", ["Hever Castle"], ["bird"]),
        ("Which river is longer, the Nile or the Thames?", ["Nile", "Thames"], ["river"]),
        ("Are Bo Berg and Ada King from the same town?", ["Bo Berg", "Ada King"], ["town"]),
        ("when was the tower of london built", ["tower of london"], ["built"]),
        ("who sang salt in my tea", ["salt in my tea"], ["sang"]),
        ("when was the last time oslo won a cup", ["oslo", "a cup"], ["won"]),
        ("What was the home of the Norse gods?", ["Norse gods"], ["home"]),
        ("Who wrote Interview with the Vampire?", ["Interview with the Vampire"], ["wrote"]),
        ("Which Game of Thrones book is the longest?", ["Game of Thrones"], ["book"]),
        (
            "Who scored for Leeds in the 1972 Cup Final, to the joy of all?",
            ["Leeds", "1972 Cup Final"],
            ["scored"],
        ),
        ("who plays red on orange is the new black", ["orange is the new black"], ["plays"]),
        ("who is bo's father", ["bo"], ["father"]),
        ("how many moons does the planet mars have", ["planet mars"], ["moons"]),
    ],
)
def test_rule(question, subject, asked):
    assert texts(question) == (subject, asked)


def test_given_values_are_kept_apart():
    keywords = find_keywords("What genre is genre?", subject="genre", property="genre")
    assert (keywords.subject, keywords.property) == (((14, 19),), ((5, 10),))
    assert texts("Is Oslo or Bo larger?", subject=["Bo", "Oslo"], property="larger") == (
        ["Oslo", "Bo"],
        ["larger"],
    )
    assert texts("The capital of Peru?", subject="Peru", property="capital of Peru") == (
        ["Peru"],
        ["capital", "of"],
    )


@pytest.mark.parametrize("name", ["subject", "property"])
def test_a_given_value_must_be_in_the_question(name):
    with pytest.raises(AnchorlensError, match=f"{name} 'Bergen' is not in the question"):
        find_keywords("Where is Oslo?", **{name: "Bergen"})
    with pytest.raises(AnchorlensError, match=f"{name} must be text"):
        find_keywords("Where is 1984?", **{name: 1984})


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(TEXT, st.integers(0, 30), st.integers(0, 8), st.sampled_from(["subject", "property"]))
@example("00:0", 2, 1, "subject")
def test_spans_are_disjoint_and_present(question, start, length, name):
    keywords = find_keywords(question, **{name: question[start : start + length]})
    spans = sorted(keywords.subject + keywords.property)
    assert all(0 <= start < end <= len(question) for start, end in spans)
    assert all(first[1] <= second[0] for first, second in pairwise(spans))
    assert spans or not split_words(question)


@pytest.mark.parametrize("unit", ["Ab ", "ab ", "Ab, ", "Ab or ", "ab of ", " 'a", '"', "what ", "Ab and "])
def test_long_question_is_quick(unit):
    start = time.process_time()
    find_keywords(unit * (20_000 // len(unit)))
    assert time.process_time() - start < 2


@pytest.mark.full
@pytest.mark.skipif(not POPQA.is_file(), reason="needs the full data sets")
def test_every_popqa_relation_has_one_template_and_one_property():
    seen = set()
    with POPQA.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if row["subj"]:
                question = row["question"]
                keywords = find_keywords(question, subject=row["subj"])
                ((start, end),) = keywords.subject
                asked = tuple(question[a:b] for a, b in keywords.property)
                seen.add((row["prop"], question[:start], question[end:], asked))
    assert len(seen) == 16


@pytest.mark.full
@pytest.mark.skipif(not POPQA.is_file(), reason="needs the full data sets")
@pytest.mark.parametrize(
    ("name", "title"), [("triviaqa", "TriviaQA"), ("hotpotqa_dev", "HotpotQA"), ("nq_open_dev", "NQ")]
)
def test_documented_share_of_blocked_words(name, title):
    ours, content = [], []
    with POPQA.with_name(f"{name}.jsonl").open(encoding="utf-8") as file:
        for line in file:
            question = json.loads(line)["question"].strip()
            keywords = find_keywords(question)
            blocked = keywords.subject + keywords.property
            words = split_words(question)
            ours.append(fmean(any(start <= word.start < end for start, end in blocked) for word in words))
            content.append(fmean(not word.function for word in words))
    page = (Path(__file__).parents[2] / "docs" / "grading.md").read_text("utf-8")
    assert f"| {title} | {len(ours):,} | {fmean(ours):.0%} | {fmean(content):.0%} |" in page
