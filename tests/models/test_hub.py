"""A hub that limits requests, errs or hangs. It is a mock on this machine."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf
from huggingface_hub import constants, hf_hub_download

import anchorlens as al
from anchorlens.data import load_sets
from anchorlens.models import location
from anchorlens.models.checkpoint import load_on_cpu

TOKENS = torch.tensor([[0, 300, 400, 500]])
FAULTS = {
    "limited": r"limiting your requests \(HTTP 429\)",
    "listings limited": r"limiting your requests \(HTTP 429\)",
    "erring": "HTTP 503",
    "hanging": r"cannot be reached \(ReadTimeout\)",
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        hub.requests.append(path)
        if hub.fault == "hanging":
            hub.finished.wait(5)
        elif hub.fault == "erring":
            self.answer(503)
        elif hub.fault == "limited" or (hub.fault == "listings limited" and path.startswith("/api/")):
            self.answer(429, {"Retry-After": "10"})
        else:
            self.serve(path)

    do_HEAD = do_GET

    def serve(self, path):
        name = re.search("lab/([a-z]+)", path)[0]
        folder = Path(self.server.folders[name])
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        file = folder / path.rpartition("/")[2]
        headers = {"X-Repo-Commit": commit}
        if "/resolve/" in path and file.is_file():
            body = file.read_bytes()
            self.answer(200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body)
        elif path.startswith("/api/") and "/tree/" not in path:
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            self.answer(200, headers, json.dumps({"id": name, "sha": commit, "siblings": files}).encode())
        else:
            self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path, folder_of):
    """It serves `folders` by name, into an empty cache, until it is given a `fault`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folders = {"lab/tiny": folder_of()}
        server.fault = None
        server.requests = []
        server.finished = threading.Event()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(hf.utils.hub.hf_api(), "endpoint", address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def break_down(hub, fault, monkeypatch):
    hub.fault = fault
    hub.requests.clear()
    for name in ("_PATIENCE", "_PATIENCE_IF_CACHED"):
        monkeypatch.setattr(location, name, 0.2 if fault == "hanging" else 10)


def load_reader():
    return load_on_cpu(hf.AutoModelForQuestionAnswering, "lab/reader", None, task="point")


def test_cached_models_load_with_no_retry(hub, plain, monkeypatch, tmp_path):
    hub.folders["lab/reader"] = tiny.save_reader(tmp_path / "reader")
    al.load_model("lab/tiny")
    commit = load_reader()[-1]
    for fault in (None, *FAULTS):
        break_down(hub, fault, monkeypatch)
        model = al.load_model("lab/tiny", device="cpu")
        torch.testing.assert_close(model(TOKENS), plain(TOKENS).logits, atol=1e-4, rtol=0)
        assert model.tokenizer.chat_template
        assert load_reader()[-1] == commit
        assert len(hub.requests) <= 4
        assert not constants.HF_HUB_OFFLINE


@pytest.mark.parametrize(("fault", "message"), FAULTS.items(), ids=FAULTS)
def test_what_is_not_cached_fails_with_no_retry(hub, monkeypatch, fault, message):
    for file in ("config.json", "model.safetensors", None):
        break_down(hub, fault, monkeypatch)
        with pytest.raises(al.AnchorlensError, match=message):
            al.load_model("lab/tiny")
        assert len(hub.requests) <= 2
        hub.fault = None
        if file:
            hf_hub_download("lab/tiny", file)


def test_a_data_set_names_the_rate_limit(hub):
    hub.fault = "limited"
    with pytest.raises(al.AnchorlensError, match=FAULTS["limited"]):
        load_sets("popqa")


def test_the_cache_is_completed_and_follows_the_branch(hub, folder_of):
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("lab/tiny", file)
    assert al.load_model("lab/tiny").tokenizer.chat_template
    hub.folders["lab/tiny"] = folder_of(seed=1)
    logits = al.load_model("lab/tiny", device="cpu")(TOKENS)
    torch.testing.assert_close(logits, tiny.plain(folder_of(seed=1))(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("quick_pictures")
def test_an_adapter_on_the_hub_keeps_the_base_that_it_had(hub, folder_of, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    adapted = tiny.save_adapter(tmp_path / "lora", folder_of())
    tiny.edit_json(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path="lab/tiny")
    hub.folders["lab/lora"] = tmp_path / "lora"
    logits = al.load_model("lab/lora", device="cpu")(TOKENS)
    torch.testing.assert_close(logits, adapted(TOKENS).logits, atol=1e-4, rtol=0)
    options = {"data": tiny.answered(2), "out": tmp_path / "run", "sources": False, "progress": False}
    record = al.run("lab/lora", **options).record["model"]
    assert (record["name"], record["adapter"]["base"]) == ("lab/lora", "lab/tiny")
    assert record["revision"] == hashlib.sha1(bytes(tmp_path / "lora")).hexdigest()

    hub.folders["lab/tiny"] = folder_of(seed=1)
    al.load_model("lab/tiny")  # the cache's branch moves too
    break_down(hub, "limited", monkeypatch)
    al.load(tmp_path / "run", progress=False)._state.runner.model.engine()
    assert al.run("lab/lora", **options).record["model"] == record
