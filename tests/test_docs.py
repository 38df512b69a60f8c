"""The README's and the manual's code runs as written, with a tiny model in place of every named one."""

import re
import shlex
from pathlib import Path

import pytest
import tiny
import typer
from transformer_lens.model_bridge import TransformerBridge

import anchorlens as al
from anchorlens import entry
from anchorlens.cli import app
from anchorlens.models import loading
from anchorlens.pipeline.labelling import Labeller

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.M | re.S)


@pytest.fixture
def scaled_down(monkeypatch, folder_of, tmp_path):
    folder = folder_of(num_hidden_layers=21, max_position_embeddings=256)
    model, load_sets = tiny.load(folder), entry.load_sets
    monkeypatch.setattr(loading, "load_config", lambda *_, **__: model.original_model.config)
    monkeypatch.setattr(TransformerBridge, "boot_transformers", lambda *_, **__: model)
    monkeypatch.setattr(
        entry, "load_sets", lambda data, **options: load_sets(data, **options | {"limit": 60})
    )
    monkeypatch.setattr(Labeller, "_label", lambda self, question, response: tiny.coin(question.question))
    monkeypatch.setattr("anchorlens.reporting.render_report", lambda *_, **__: "report")
    monkeypatch.chdir(tmp_path)
    return model


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run(page, scaled_down):
    names = {"al": al, "model": scaled_down, "data": "Countries"}
    if "runs/demo" in page.read_text(encoding="utf-8"):
        names["study"] = al.run(data="Countries", out="runs/demo", max_new_tokens=3, progress=False)
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)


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
