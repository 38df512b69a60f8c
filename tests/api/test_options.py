"""Each option of a run changes its results, or the run says that the rows left it nothing to do."""

import json
from dataclasses import fields
from functools import cache

import numpy as np
import pytest
import tiny

import anchorlens as al

# Each setting with another value than its default, and with what it needs beside it.
CHANGES = {
    "limit": (30, {}),
    "seed": (1, {}),
    "prompt": ("raw", {}),
    "chat": (True, {}),
    "system": ("Be brief.", {"chat": True}),
    "thinking": (True, {"chat": True}),
    "max_new_tokens": (1, {}),
    "block": ("context", {}),
    "mode": ("zero", {}),
    "site": ("mlp_out", {}),
    "position": ("before_answer", {}),
    "penalty": (1, {}),
    "folds": (3, {}),
    "probe_seed": (1, {}),
    "probe": ("mass_mean", {}),
    "add_bos": (True, {"chat": True}),
}
SHOWN_ELSEWHERE = {"reader"}  # in tests/pipeline/test_reader.py
USUAL = {"prompt": "{context} {question}", "max_new_tokens": 2, "reader": "rules"}


@pytest.fixture(scope="module")
def numbers_of(folder_of):
    model = tiny.load(folder_of(chat_template=tiny.CHAT))  # this template writes no BOS
    rows = [row | {"context": "An atlas."} for row in tiny.answered(41)]
    del rows[0]["response"]

    @cache
    def numbers(**settings):
        study = al.run(model, rows, sources=False, progress=False, **settings)
        return study.examples["token_ids"].map(list).tolist(), study.effects["p_after"].round(5).tolist()

    return lambda settings: numbers(**dict(sorted((USUAL | settings).items())))


@pytest.mark.parametrize(
    "name", [field.name for field in fields(al.Settings) if field.name not in SHOWN_ELSEWHERE]
)
def test_every_setting_changes_the_tokens_or_the_probabilities(numbers_of, name):
    value, beside = CHANGES[name]
    assert numbers_of(beside | {name: value}) != numbers_of(beside)


def test_numpy_values_give_the_settings_of_plain_ones():
    plain = {"limit": 9, "seed": 1, "folds": 3, "probe_seed": 2, "max_new_tokens": 4, "penalty": 0.5}
    plain |= {"chat": True, "thinking": True, "add_bos": True}
    settings = al.Settings(**{name: np.array(value)[()] for name, value in plain.items()})
    assert json.dumps(vars(settings)) == json.dumps(vars(al.Settings(**plain)))


def grader(question, response, answers):
    return True


def extractor(question):
    return question.split()[-1], None


@pytest.mark.parametrize(
    ("option", "brought", "note"),
    [
        ({"grader": grader}, {"correct": False}, "grader is not used"),
        ({"extractor": extractor}, {"subject": "Peru", "property": "capital"}, "extractor is not used"),
        ({"max_new_tokens": 2}, {"response": "Cusco"}, "max_new_tokens changes nothing"),
        ({"prompt": "raw"}, {"token_ids": [0, 7, 8], "prompt_length": 2}, "whatever prompt says"),
    ],
)
def test_an_option_that_every_row_overrides_is_named(model_of, capsys, option, brought, note):
    row = {"question": "What is the capital of Peru?", "answers": ["Lima"]}
    options = {"max_new_tokens": 2, "reader": "rules", "sources": False} | option
    study = al.run(model_of(), [row | brought], **options)
    assert sum(note in warning for warning in study.warnings) == 1
    printed = capsys.readouterr().err
    assert printed.count(note) == 1 and printed.index(note) < printed.index("answers, knockouts")
    assert not any(note in warning for warning in al.run(model_of(), [row], **options).warnings)


def test_label_names_the_functions_that_every_row_overrides():
    row = {"question": "What is the capital of Peru?", "answers": ["Lima"], "response": "Lima"}
    options = {"grader": grader, "extractor": extractor, "reader": "rules", "progress": False}
    assert not al.label([row], **options).attrs["warnings"]
    brought = {"correct": True, "subject": "Peru", "property": "capital"}
    about_grader, about_extractor = al.label([row | brought], **options).attrs["warnings"]
    assert "grader is not used" in about_grader and "extractor is not used" in about_extractor


def test_a_run_counts_the_responses_that_say_more_than_it_probes(model_of):
    rows = tiny.answered(4)
    options = {"reader": "rules", "sources": False, "progress": False}
    assert not any("sentences" in warning for warning in al.run(model_of(), rows, **options).warnings)
    rows[0]["response"] += ". The moon is made of cheese."
    warnings = al.run(model_of(), rows, **options).warnings
    assert any("1 of 4 responses have several sentences" in warning for warning in warnings)


def test_a_field_of_the_template_that_rows_lack_is_counted(model_of):
    rows = tiny.answered(3)
    rows[0]["context"] = "An atlas."
    study = al.run(model_of(), rows, prompt="{context} {question} {choices}", reader="rules", progress=False)
    assert [warning for warning in study.warnings if "template" in warning] == [
        "data: The prompt template has {context}, which stays empty in 2 of 3 rows.",
        "data: The prompt template has {choices}, which stays empty in 3 of 3 rows.",
    ]


def test_a_penalty_that_the_probe_has_no_use_for_is_named_before_the_model_loads(capsys):
    with pytest.raises(al.AnchorlensError, match="no model folder"):
        al.run("./absent", tiny.answered(2), probe="mass_mean", penalty=1, reader="rules")
    assert "penalty is for the logistic probe" in capsys.readouterr().err


@pytest.mark.usefixtures("quick_pictures")
def test_paths_start_at_the_home_folder(model_of, tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    options = {"sources": False, "progress": False}
    al.run(model_of(), tiny.answered(2), out="~/first", **options)
    al.run(model_of(), tiny.answered(2), out="~/second", reuse="~/first", **options)
    assert al.load("~/second").report("~/report.html") == home / "report.html"
    assert al.load("~/second").report("~draft.html").name == "~draft.html"
    assert {path.name for path in home.iterdir()} == {"first", "second", "report.html"}
    assert {path.name for path in tmp_path.iterdir()} == {"home", "~draft.html"}
