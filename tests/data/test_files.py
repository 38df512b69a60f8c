"""Files as people save them give the same questions as a clean one, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import time

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorlens.core.errors import DataError
from anchorlens.data import Question, limits, read_questions

ROWS = [
    {"id": "007", "question": "What is Colombia’s capital?", "answers": ["Bogotá", "Santa Fe, D.C."]},
    {"id": "b", "question": 'Who wrote "1984"; and when?', "answers": ["Orwell"]},
    {"id": "c", "question": "Which code\nhas Namibia?", "answers": ["NA", "None", "1984"]},
]
EXPECTED = [Question(**row | {"answers": tuple(row["answers"])}) for row in ROWS]
GRID = [list(ROWS[0])] + [
    [r["id"], r["question"], json.dumps(r["answers"], ensure_ascii=False)] for r in ROWS
]


def delimited(grid=GRID, separator=","):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator="\n").writerows(grid)
    return stream.getvalue()


def workbook(*grids, formats=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for grid in grids:
        sheet = book.create_sheet()
        for row in grid:
            sheet.append(row)
    for cell, number_format in formats:
        sheet[cell].number_format = number_format
    stream = io.BytesIO()
    book.save(stream)
    return stream.getvalue()


CSV = delimited()
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
FRAME = pd.DataFrame(ROWS)
FORMS = {
    "clean.csv": CSV,
    "tabs.tsv": delimited(separator="\t"),
    "semicolons.csv": "sep=;\n" + delimited(separator=";"),
    "pipes.txt": delimited(separator="|"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "title.csv": "Questions\nExported, by me\n\n" + CSV + ",,\n\n",
    "capitals.CSV": CSV.replace("id,question,answers", " ID,Question ,ANSWERS,"),
    "joined.csv": "\ufeff" + delimited(GRID[:2]) + "# part 2\n\ufeff" + delimited(GRID[:1] + GRID[2:]),
    "trailing-spaces.csv": CSV.replace('"\n', '"  \n'),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "python-lists.csv": FRAME.to_csv(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": JSONL,
    "lines.json": JSONL.replace("\n", "\r\n\r\n"),
    "mixed-case.jsonl": JSONL.replace('"question"', '"Question"', 1),
    "list.txt": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "keyed.json": json.dumps({r["id"]: {"question": r["question"], "answers": r["answers"]} for r in ROWS}),
    "column-lists.json": json.dumps(FRAME.to_dict("list")),
    "table.parquet": FRAME.to_parquet(),
    "book.xlsx": workbook([["Read me"]], [["Quiz"], [], *GRID, []]),
    **{f"{o}.json": FRAME.to_json(orient=o) for o in ("columns", "split", "index", "table")},
    **{
        f"{e}.csv": CSV.encode(e)
        for e in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "mac_roman")
    },
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="quiz.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_questions(path, **options)

    return write_and_read


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_questions(read, name):
    result = read(FORMS[name], name)
    assert result.questions == EXPECTED
    assert (result.name, result.source) == (name.split(".")[0], name)


def test_only_a_guessed_encoding_gets_a_note(read):
    assert read(CSV).notes == []
    assert "guessed: Windows-1252" in read(CSV.encode("cp1252")).notes[0]


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1251", "Какой город является столицей России и где он находится?", "Москва"),
        ("shift_jis", "日本の首都はどこですか。それはどのような都市ですか。", "東京です"),
        ("cp1250", "Who was the first king of Poland?", "Bolesław"),
        ("utf-8", "Is $a~{bc~}$ the same as +AGE-?", "No"),
        ("cp850", "Where is Zürich, and is it near São Paulo?", "Müller"),
    ],
)
def test_other_code_pages(read, encoding, question, answer):
    (row,) = read(f'question,answer\n"{question}",{answer}\n'.encode(encoding)).questions
    assert (row.question, row.answers) == (question, (answer,))


@pytest.mark.parametrize("word", ["NA", "None", "null", "nan", "N/A", "1984", "007", "1.50", "[REC]", "=1+1"])
def test_text_stays_text(read, word):
    (row,) = read(f"question,answer,subject,response\n{word},{word},{word},{word}\n").questions
    assert (row.question, row.answers, row.subject, row.response) == (word, (word,), word, word)


def test_json_numbers_keep_their_digits(read):
    (row,) = read('{"id": 12345678901234567890, "question": "Q", "answer": [1.50, 1984]}', "a.json").questions
    assert (row.id, row.answers) == ("12345678901234567890", ("1.50", "1984"))


def test_responses_keep_their_spaces_and_may_be_empty(read):
    rows = read('question,answer,response\n Q1 ,A, Paris \nQ2,A,\nQ3,A,"""a""  \nb"\n').questions
    assert [(row.question, row.response) for row in rows] == [
        ("Q1", " Paris "),
        ("Q2", ""),
        ("Q3", '"a"  \nb'),
    ]


@pytest.mark.parametrize("questions", [['"Hey Jude" is by?', "Next?"], ['"Open', 'Who sold a 12"']])
def test_tabs_without_quoting(read, questions):
    result = read("question\tanswer\n" + "".join(f"{question}\tA\n" for question in questions), "a.tsv")
    assert [row.question for row in result.questions] == questions


def test_workbook_cells_are_read_as_shown_or_skipped(read):
    answers = [1984, 0.25, 7, datetime.date(1990, 5, 1), "#NAME?"]
    grid = [["question", "answer"], *[["Q", answer] for answer in answers]]
    rows = read(workbook(grid, formats=[("B3", "0%"), ("B4", "000")]), "a.xlsx").questions
    assert [row.answers for row in rows[:3]] == [("1984",), ("25%",), ("007",)]
    assert [row.skipped for row in rows[3:]] == [
        "a date or time in place of text",
        "a spreadsheet error in place of text",
    ]


REFUSED = [
    ("a.csv", "", "empty"),
    ("a.csv", "question,answer\n", "empty"),
    ("a.json", "[]", "empty"),
    ("a.csv", "Frage,Antwort\nWo?,Hier\n", r"no question column.*'Frage', 'Antwort'.*columns="),
    ("a.csv", "question,x\nQ,A\n", "no answers column"),
    ("a.csv", "question,answer\nQ,\n", r"none of its rows.*no gold answer \(1\)"),
    ("a.csv", "Title\nquestion,answer\nQ,A\nWho, then?,B\n", "line 4 has more cells"),
    ("a.csv", 'question,answer\n"Q,A\nR,B\n', "line 2 has a quote"),
    ("a.csv", "question,answer,answer\nQ,A,B\n", "more than one column is named 'answer'"),
    ("a.csv", "question,correct\nQ,maybe\n", "line 2, column 'correct'.*'maybe'"),
    ("a.csv", "question,answer,popularity\nQ,A,inf\n", "line 2, column 'popularity'.*'inf'"),
    ("a.csv", "question,answers\nQ,\"['a', 'b\"\n", "line 2.*not a valid list"),
    ("a.csv", "question,answer\nQ,A\0B\n", "line 2 holds a NUL"),
    ("a.csv", "question,answer\nQ,Bogotá\n".encode() + "R,Bogotá\n".encode("cp1252"), "mixes"),
    ("a.jsonl", JSONL + '{"question": "Q', "line 4 is not valid JSON"),
    ("a.jsonl", JSONL + "[1]", "line 4 must be an object"),
    ("a.jsonl", '{"question": "Q", "answer": "A", "answer": "B"}', "'answer' twice"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
    ("a.parquet", FORMS["table.parquet"][:-20], "damaged"),
    ("a.xlsx", FORMS["book.xlsx"][:-200], "not a readable xlsx"),
    ("a.xls", b"\xd0\xcf\x11\xe0", r"old \(.xls\)"),
    ("a.csv.gz", FORMS["zipped.csv.gz"][:-9], "cannot be read"),
    ("a.pkl", b"\x80\x04", "pickles are never read"),
    ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ("a.csv", "question,answer\n" + "x" * 1_000_001 + ",A\n", "line 2.*limit of 1,000,000"),
    ("a.json", json.dumps({"question": "x" * 1_000_001, "answer": "A"}), "limit of 1,000,000"),
    ("a.csv", "question,answer\nQ,[" + "“" * 200_000, "not a valid list"),
    ("a.json", "[" * 200_000, "limit of 32"),
    ("a.json", '{"question": "Q", "answer": ' + "[" * 33 + "]" * 33 + "}", "limit of 32"),
    ("a.csv", "question,answer\nQ," + "[" * 200_000, "limit of 32"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals_are_quick_and_name_the_cause(read, name, content, message):
    started = time.process_time()
    with pytest.raises(DataError, match=f"^{name}: .*{message}"):
        read(content, name)
    assert time.process_time() - started < 5


def test_long_fields_load_and_the_csv_limit_is_left_as_found(read):
    before = csv.field_size_limit()
    assert len(read("question,answer,context\nQ,A," + "x" * 500_000).questions[0].context) == 500_000
    assert csv.field_size_limit() == before


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx"])
def test_the_size_limit_applies_after_unpacking(read, monkeypatch, name):
    grid = [["question", "answer"], ["x" * 30_000, "A"]]
    content = workbook(grid) if name.endswith("xlsx") else gzip.compress(delimited(grid).encode())
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 20_000)
    assert len(content) < 20_000
    with pytest.raises(DataError, match="limit of 20,000 bytes"):
        read(content, name)


TEXT = st.text(alphabet="ab1 ,;|\"'\n[]{}\\#é東", max_size=12)
WORDS = TEXT.map(lambda text: f"x{text}".strip())


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    rows=st.lists(
        st.tuples(WORDS, st.lists(WORDS, min_size=1, max_size=3, unique=True), TEXT), min_size=1, max_size=4
    ),
    separator=st.sampled_from(",;\t|"),
    write_list=st.sampled_from([json.dumps, repr]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, write_list):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    grid = [["question", "answers", "response"], *[[q, write_list(a), r] for q, a, r in rows]]
    path.write_bytes(delimited(grid, separator).encode())
    assert [(row.question, list(row.answers), row.response) for row in read_questions(path).questions] == rows


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    name=st.sampled_from(sorted(FORMS)),
    offset=st.integers(0, 400),
    cut=st.integers(0, 9),
    junk=st.binary(max_size=3),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, offset, cut, junk):
    content = FORMS[name].encode() if isinstance(FORMS[name], str) else FORMS[name]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content[:offset] + junk + content[offset + cut :])
    try:
        assert any(row.skipped is None for row in read_questions(path).questions)
    except DataError as error:
        assert str(error).startswith(name)


def test_a_named_encoding_is_used_and_needs_no_note(read):
    content = "question,answer\nWho?,Ælfræd þ\n".encode("cp861")
    result = read(content, encoding="cp861")
    assert (result.questions[0].answers, result.notes) == (("Ælfræd þ",), [])
    with pytest.raises(DataError, match="line 2 is not utf-8"):
        read(content, encoding="utf-8")
    with pytest.raises(DataError, match="no encoding 'klingon'"):
        read(content, encoding="klingon")


def test_an_accent_far_down_a_file_counts(read):
    assert read("question,answer,x\nQ,A," + "x" * 300_000 + "\nR,Bogotá,\n").questions[1].answers == (
        "Bogotá",
    )


def test_small_files_that_expand_are_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 2**20)
    repeated = pd.DataFrame({"question": ["Q"] * 2000, "answer": "A", "context": "x" * 10_000})
    for name, content in {
        "a.parquet": repeated.to_parquet(compression="zstd"),
        "b.parquet": repeated.astype("category").to_parquet(compression="zstd"),
        "a.csv.gz": gzip.compress(b"question,answer\nQ,A" + b"\n" * 2**21),
    }.items():
        with pytest.raises(DataError, match="limit of 1,048,576 bytes"):
            read(content, name)


def asked(count):
    return [{"question": f"Q{number}", "answer": "A"} for number in range(count)]


def sharing(**fields):
    return json.dumps({"data": [{"paragraphs": [fields | {"qas": asked(300)}]}]})


def with_repeated_text():
    texts = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * 500_000])
    table = pa.table({"question": ["Q"], "answer": pa.ListArray.from_arrays([0, 100_000], texts)})
    pq.write_table(table, stream := io.BytesIO(), compression="zstd", store_schema=False)
    return stream.getvalue()


KEYS = {f"key{number}": {} for number in range(2000)}
EXPANDING = {
    "passage.json": lambda: sharing(context="x" * 50_000),
    "passages.json": lambda: sharing(context=[{"text": "x" * 50_000}]),
    "parent-keys.json": lambda: sharing(**KEYS),
    "parent-object.json": lambda: sharing(meta={"ids": [1] * 2000}),
    "template.json": lambda: json.dumps(
        {"name": "r", "prompt_templates": ["{}" * 2000], "samples": [{"subject": "x" * 2000, "object": "A"}]}
    ),
    "columns.json": lambda: json.dumps({"question": dict.fromkeys(KEYS, "Q")} | KEYS),
    "numbered.json": lambda: json.dumps([{"question": "Q", f"gold{number}": "A"} for number in range(1000)]),
    "short-rows.csv": lambda: ",".join(["question", "answer", *KEYS]) + "\nQ,A" * 1000,
    "lists.json.gz": lambda: gzip.compress(b"[" + b"[]," * 200_000 + b"[]]"),
    "sparse.xlsx": lambda: workbook([GRID[0], *[{"A": "Q", "XFD": "x"}] * 20]),
    "one-row.parquet": with_repeated_text,
    "empty.parquet": lambda: pd.DataFrame({"question": ["Q"] * 100_000, "answer": None}).to_parquet(),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_whatever_expands_a_file_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 2**20)
    monkeypatch.setattr(limits, "FREE_CELLS", 150_000)
    with pytest.raises(DataError, match=r"the limit of [\d,]+ (bytes|cells|characters)"):
        read(EXPANDING[name](), name)


def test_a_field_that_every_row_spells_differently_is_refused():
    with pytest.raises(DataError, match="more than one column"):
        read_questions([{"question": "Q", "answer" + "_" * count: "A"} for count in range(1, 200)])


@pytest.mark.parametrize("nested", [False, True])
def test_keys_that_differ_in_every_row_are_left_out_and_counted(nested):
    rows = [row | {"kind": "a"} for row in asked(500)]
    for number, row in enumerate(rows):
        row |= {"votes": {f"town{number}": 2}} if nested else {f"town{number}": 2}
    result = read_questions(rows)
    assert result.own["7"] == {"kind": "a"}
    assert "too many: 500 columns" in " ".join(result.notes)


def test_a_few_rare_columns_and_an_object_of_many_keys_are_kept():
    rows = [row | {"scores": dict.fromkeys(map(str, range(60)), 1)} for row in asked(50)]
    rows[3]["remark"] = "odd"
    own = read_questions(rows).own
    assert (own["3"]["remark"], own["4"]["remark"], own["4"]["scores.59"]) == ("odd", None, 1)


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("clean.csv", "rows"),
        ("clean.csv", "lines"),
        ("lines.jsonl", "rows"),
        ("table.parquet", "rows"),
        ("book.xlsx", "cells"),
    ],
)
def test_counts_have_limits(read, monkeypatch, name, unit):
    monkeypatch.setitem(limits.MAX_COUNTS, unit, 2)
    with pytest.raises(DataError, match=f"limit of 2 {unit}"):
        read(FORMS[name], name)


def test_empty_cells_far_to_the_right_cost_nothing(read):
    content = workbook(GRID, formats=[(f"XFD{row}", "0.00") for row in range(1, 8000)])
    started = time.process_time()
    assert read(content, "a.xlsx").questions == EXPECTED
    assert time.process_time() - started < 5
