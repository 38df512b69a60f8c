"""A published set that is in the cache loads at once when the hub, here a local server, does not serve."""

import http.server
import json
import threading

import datasets
import pytest
from huggingface_hub import constants

from anchorlens.core.errors import DataError
from anchorlens.data import hub_sets, read_questions


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.server.status is None:
            self.server.finished.wait(5)
            return
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.finished = threading.Event()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "sets")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "message"), [(429, "limiting"), (503, "HTTP 503"), (None, "cannot be reached")]
)
def test_the_hub_is_asked_once(hub, monkeypatch, tmp_path, status, message):
    hub.status = status
    monkeypatch.setattr(hub_sets, "_PATIENCE", 10 if status else 0.2)
    with pytest.raises(DataError, match=f"{message}.*--data NQ=FILE"):
        read_questions("nq")

    # The cache, as a download leaves it.
    folder = tmp_path / "sets" / "google-research-datasets___nq_open" / "nq_open" / "0.0.0" / ("a" * 40)
    datasets.Dataset.from_list([{"question": "who", "answer": ["Ann"]}]).save_to_disk(folder)
    next(folder.glob("*.arrow")).rename(folder / "nq_open-validation.arrow")
    splits = {"validation": {"name": "validation", "num_examples": 1, "dataset_name": "nq_open"}}
    info = {"dataset_name": "nq_open", "config_name": "nq_open", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert read_questions("nq").questions[0].answers == ("Ann",)
    assert sum("nq_open" in path for path in hub.requests) == 2
    assert not datasets.config.HF_HUB_OFFLINE
