"""The README's and the manual's code runs as written, with a tiny model in place of every named one."""

import re
import shlex
import shutil
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import typer
from transformer_lens.model_bridge import TransformerBridge

import anchorlens as al
from anchorlens.analysis import claims
from anchorlens.api import entry
from anchorlens.cli import app
from anchorlens.detectors import methods, registry
from anchorlens.models import loading
from anchorlens.pipeline import judging
from anchorlens.text.grading import Correctness

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def depth_for(page):
    """Enough layers for those that the page names."""
    named = re.findall(r"layers?=(\d+)", "".join(blocks(page, "python")))
    return 1 + max([12, *map(int, named)])


@pytest.fixture(scope="module")
def model_with(folder_of):
    return cache(lambda depth: tiny.load(folder_of(num_hidden_layers=depth, max_position_embeddings=256)))


@pytest.fixture
def scaled_down(page, model_with, monkeypatch, tmp_path, quick_pictures):
    model = model_with(depth_for(page))
    load_sets = entry.load_sets
    monkeypatch.setattr(loading, "load_config", lambda *_, **__: model.original_model.config)
    monkeypatch.setattr(TransformerBridge, "boot_transformers", lambda *_, **__: model)
    monkeypatch.setattr(
        entry, "load_sets", lambda data, **options: load_sets(data, **options | {"limit": 40})
    )
    monkeypatch.setattr(al, "run", partial(al.run, max_new_tokens=3))
    # A random model is never right. Only our own grader is replaced, so that a page's own one really runs.
    monkeypatch.setattr(judging, "judge", lambda reply, *_: Correctness(*[tiny.coin(reply.question)] * 2))
    monkeypatch.chdir(tmp_path)
    return model


@pytest.fixture(scope="module")
def open_demo(tmp_path_factory):
    """`open_demo(depth)` puts a finished run in runs/demo. Each is made once."""

    @cache
    def finished(depth):
        folder = tmp_path_factory.mktemp(f"demo-{depth}")
        return al.run(data="Countries", out=folder, progress=False).folder

    return lambda depth: al.load(shutil.copytree(finished(depth), "runs/demo"), progress=False)


@pytest.mark.full
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run(page, scaled_down, open_demo):
    names = {"al": al, "model": scaled_down, "data": "Countries"}
    if "runs/demo" in "".join(blocks(page, "python")):
        names["study"] = open_demo(depth_for(page))
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)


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
            "al": SimpleNamespace(run=lambda *a, **k: found.append(al.run(*a, **k))),
            "model": model_of(),
            "data": rows,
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
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if "anchorlens" in words:
            name, *arguments = words[words.index("anchorlens") + 1 :]
            commands[name].make_context(name, arguments)
        if words[:1] == ["make"]:
            assert f"\n{words[1]}:" in makefile


def test_every_public_name_is_in_the_reference():
    documented = set(re.findall(r"^::: anchorlens\.(\S+)", (ROOT / "docs/api.md").read_text(), flags=re.M))
    assert documented == {*al.__all__, *(f"hooks.{name}" for name in al.hooks.__all__)} - {"hooks"}
    assert all(getattr(al, name) for name in al.__all__)
