import copy
import gc
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch

import anchorlens as al

torch.set_num_threads(1)  # tiny models gain nothing from more, and tests run side by side
gc.set_threshold(50_000)

# Folders and files whose code, or whose stored models, meet TransformerLens directly.
CLOSE_TO_TRANSFORMER_LENS = {"hooks", "models", "engine", "stored", "test_positions.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Choose the tests for TransformerLens 3.9: all on a HookedTransformer, and all of the code nearest to it.

    The rest reach the bridge only through the engine, so one version of the bridge is enough for them.
    """
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_close = CLOSE_TO_TRANSFORMER_LENS & {item.path.parent.name, item.path.name}
        if (is_close and not item.get_closest_marker("no_model")) or parameters.get("kind") == "hooked":
            item.add_marker("tl3")


def pytest_collection_finish():
    gc.freeze()  # searching the imported libraries for garbage takes a tenth of a test's time


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """`folder_of(family, **config)` is the folder of a tiny model."""

    @cache
    def folder(family="llama3", **changes):
        return tiny.save(tmp_path_factory.mktemp("model"), family, **changes)

    return folder


@pytest.fixture(scope="session")
def model_of(folder_of):
    """`model_of(family, kind)` is a tiny model that tests share, and must leave as it is."""

    @cache
    def load(family, kind):
        return tiny.load(folder_of(family), kind)

    return lambda family="llama3", kind="bridge": load(family, kind)


@pytest.fixture(params=tiny.KINDS)
def kind(request):
    return request.param


@pytest.fixture
def model(model_of, kind):
    """The tiny Llama, as each installed class."""
    return model_of("llama3", kind)


@pytest.fixture(scope="session")
def plain(folder_of):
    """The tiny Llama in plain transformers."""
    return tiny.plain(folder_of("llama3"))


@pytest.fixture(scope="session")
def study_of(model_of):
    """`study_of(family, kind, **settings)` is a run on 60 answered questions, with no folder and no sources.

    Each run is made once. A test may add experiments to its copy, but all copies share the cache of passes.
    """

    @cache
    def run(family, kind, **settings):
        return al.run(model_of(family, kind), {"Tiny": tiny.answered()}, progress=False, **settings)

    def study(family="llama3", kind="bridge", *, sources=False, **settings):
        return copy.copy(run(family, kind, sources=sources, **settings))

    return study


@pytest.fixture
def study(study_of, kind):
    """A run of the tiny Llama on 60 answered questions, with no folder."""
    return study_of("llama3", kind, sources=True)


@pytest.fixture(scope="session")
def saved_run(model_of, tmp_path_factory):
    """`saved_run(data, **options)` is the folder of a new run, for a module's fixture. Its tests copy it."""

    def run(data, *, small_shards=False, **options):
        folder = tmp_path_factory.mktemp("run")
        with pytest.MonkeyPatch.context() as patches:
            use_placeholder_pictures(patches)
            if small_shards:
                use_small_shards(patches)
            al.run(model_of(), data, out=folder, **{"progress": False} | options)
        return folder

    return run


@pytest.fixture
def small_shards(monkeypatch):
    """Shards of 20 examples, so that a tiny run has several."""
    use_small_shards(monkeypatch)


@pytest.fixture
def quick_pictures(monkeypatch):
    """Drawing takes most of a tiny run's time, so tests of other things write placeholders."""
    use_placeholder_pictures(monkeypatch)


def use_small_shards(monkeypatch):
    monkeypatch.setattr("anchorlens.pipeline.shards.SHARD_SIZE", 20)


def use_placeholder_pictures(monkeypatch):
    def savefig(figure, file, **_):
        if hasattr(file, "write"):
            file.write(b"picture")
        else:
            Path(file).write_bytes(b"picture")

    monkeypatch.setattr("anchorlens.report.publishing.render_report", lambda *_, **__: "report")
    monkeypatch.setattr("anchorlens.visual.layout.Picture.savefig", savefig)
