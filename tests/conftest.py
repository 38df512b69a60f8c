import gc
from functools import cache

import pytest
import tiny
import torch

import anchorlens as al

torch.set_num_threads(1)  # tiny models gain nothing from more, and tests run side by side
gc.set_threshold(50_000)

CLOSE_TO_TRANSFORMER_LENS = {"hooks", "models", "engine"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Choose the tests for TransformerLens 3.9: all on a HookedTransformer, and all of the code nearest to it.

    The rest reach the bridge only through the engine, so one version of the bridge is enough for them.
    """
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("kind") == "hooked" or item.path.parent.name in CLOSE_TO_TRANSFORMER_LENS:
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
    return cache(lambda family="llama3", kind="bridge": tiny.load(folder_of(family), kind))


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


@pytest.fixture
def study(model):
    """A run of the tiny Llama on 60 answered questions, with no folder."""
    return al.run(model, {"Tiny": tiny.answered()}, progress=False)


@pytest.fixture
def quick_pictures(monkeypatch):
    """Drawing takes most of a tiny run's time, so tests of other things write placeholders."""
    monkeypatch.setattr("anchorlens.report.publishing.render_report", lambda *_, **__: "report")
    monkeypatch.setattr(
        "anchorlens.visual.layout.Picture.savefig",
        lambda self, file, **_: (file.write if hasattr(file, "write") else file.write_bytes)(b"picture"),
    )
