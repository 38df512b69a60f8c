"""The README's and the manual's code runs as written, with a tiny model in place of every named one."""

from functools import partial

import pytest
import tiny
from pages import PAGES, fenced, shell_commands
from transformer_lens.model_bridge import TransformerBridge

import anchorlens as al
from anchorlens.api import entry, example
from anchorlens.cli import app
from anchorlens.models import loading
from anchorlens.pipeline import judging
from anchorlens.text.grading import Correctness


def steps(page):
    """The page's Python blocks and `anchorlens` commands, in their order."""
    for language, code in fenced(page):
        if language == "python":
            yield code
        elif language == "sh":
            yield from (words[1:] for words in shell_commands(code) if words[:1] == ["anchorlens"])


@pytest.fixture(scope="module")
def scaled_down(folder_of, tmp_path_factory):
    """Every name gives a tiny model, every set has 60 rows, and the example is such a run."""
    model = tiny.load(folder_of(num_hidden_layers=13, max_position_embeddings=256))
    load_sets = entry.load_sets
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(loading, "load_config", lambda *_, **__: model.original_model.config)
        patches.setattr(TransformerBridge, "boot_transformers", lambda *_, **__: model)
        patches.setattr(
            entry, "load_sets", lambda data, **options: load_sets(data, **options | {"limit": 60})
        )
        patches.setattr(al, "run", partial(al.run, max_new_tokens=3))
        # A random model is never right. Only our own grader is replaced, so that a page's own one really runs.
        patches.setattr(judging, "judge", lambda reply, *_: Correctness(*[tiny.coin(reply.question)] * 2))
        folder = tmp_path_factory.mktemp("example")
        al.run(data=list(example.SETS), out=folder, progress=False)
        patches.setattr(example, "SHIPPED", folder)
        yield


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in PAGES if list(steps(page))], ids=lambda page: page.name)
def test_a_page_runs_in_an_empty_folder(page, scaled_down, quick_pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for step in steps(page):
        if isinstance(step, str):
            exec(compile(step, page.name, "exec"), names)
        else:
            app(step, standalone_mode=False)
