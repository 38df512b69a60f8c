"""What the manual says of the code is true."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import typer
from pages import PAGES, ROOT, blocks, shell_commands

import anchorlens as al
from anchorlens.analysis import claims
from anchorlens.cli import app
from anchorlens.detectors import methods, registry


def test_the_manuals_grader_and_extractor_decide_the_labels_and_spans(model_of):
    rows = [
        {"question": "Who wrote Emma?", "answers": ["Austen"], "response": text}
        for text in ("Austen", "austen")
    ]
    (code,) = [code for code in blocks(ROOT / "docs/grading.md", "python") if "grader=" in code]
    found = []
    exec(
        code,
        {
            "al": SimpleNamespace(run=lambda data, **k: found.append(al.run(model_of(), rows, **k))),
            "row": None,
        },
    )
    assert found[0].examples[["correct", "subject", "property"]].to_numpy().tolist() == [
        [True, "Emma", "wrote"],
        [False, "Emma", "wrote"],
    ]
    assert al.grade("Who wrote Emma?", "austen", ["Austen"]).correct  # so the second label is the page's


def test_the_manuals_claim_is_one_entry(model_of, monkeypatch):
    (code,) = blocks(ROOT / "docs/extending.md", 'python title="An entry of CLAIMS"')
    monkeypatch.setattr(
        "anchorlens.analysis.summary.CLAIMS", [*claims.CLAIMS, eval(code, vars(claims).copy())]
    )
    study = al.run(model_of(), tiny.answered(150), penalty=1, sources=False, progress=False)
    rows = study.effects.query("condition == 'knockout' and layer >= 1").merge(study.examples, on="id")
    sides = (
        rows.groupby(["layer", rows["p_clean"] > 0.5, "pathway"])["mean_logprob"]
        .agg(["mean", "size"])
        .unstack()
    )
    weights = sides["size"].prod(axis=1) / sides["size"].sum(axis=1)
    expected = np.average(sides["mean"]["Q"] - sides["mean"]["A"], weights=weights)
    assert study.findings.set_index("claim").loc["q_surer", "effect"] == pytest.approx(expected, abs=1e-4)
    assert "surer of Q-anchored" in study._repr_html_()


def test_the_manuals_detector_is_one_file(model_of, study_of, monkeypatch, tmp_path):
    (code,) = blocks(ROOT / "docs/extending.md", 'python title="methods/drift.py"')
    (tmp_path / "drift.py").write_text(code)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    monkeypatch.setitem(registry.METHODS, "drift", registry.find_methods()["drift"])
    del sys.modules[f"{methods.__name__}.drift"]
    study = study_of()
    assert study.detect("drift").table["detector"].tolist() == ["probe", "drift"]
    detector = al.load_detector(study.detector("drift").save(tmp_path / "saved"), model=model_of())
    drift = (study.activations(2, condition="knockout") - study.activations(2)).norm(dim=1)
    assert abs(np.corrcoef(detector.score(tiny.answered(), progress=False)["p_right"], drift)[0, 1]) > 0.99


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_shell_blocks_name_real_commands(page):
    commands, makefile = typer.main.get_command(app).commands, (ROOT / "Makefile").read_text()
    for words in shell_commands("".join(blocks(page, "sh"))):
        if "anchorlens" in words:
            name, *arguments = words[words.index("anchorlens") + 1 :]
            commands[name].make_context(name, arguments)
        if words[:1] == ["make"]:
            assert f"\n{words[1]}:" in makefile


def test_every_public_name_is_in_the_reference():
    documented = set(re.findall(r"^::: anchorlens\.(\S+)", (ROOT / "docs/api.md").read_text(), flags=re.M))
    assert documented == {*al.__all__, *(f"hooks.{name}" for name in al.hooks.__all__)} - {"hooks"}
    assert all(getattr(al, name) for name in al.__all__)


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 26_000
