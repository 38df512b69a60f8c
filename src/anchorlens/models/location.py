"""Where a model's files are: in a folder, in the hub's cache, or still on the hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from anchorlens.core.errors import AnchorlensError, ModelError
from anchorlens.core.hub import outage
from anchorlens.models.failures import explaining

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)

_SNAPSHOT = re.compile(r"snapshots[/\\]([0-9a-f]{40})(?:[/\\]|$)")
# Seconds for the hub to answer. A model that is in the cache has no need to wait long.
_PATIENCE_IF_CACHED = 2
_PATIENCE = 15


@dataclass(frozen=True)
class Location:
    """A folder's absolute path, or a name on the hub.

    With `offline`, only the cache is read. `outage` is set if the cache lacks files that the hub cannot give.
    """

    name: str
    revision: str | None = None
    offline: bool = False
    outage: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def commit(self) -> str | None:
        """What the revision stands for, once a file has been read."""
        snapshot = None if self.is_folder else _snapshot(self.name, self.revision)
        return snapshot.name if snapshot else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For every call that may ask the hub. TransformerLens passes on no `local_files_only`."""
        network = patch.object(constants, "HF_HUB_OFFLINE", True) if self.offline else nullcontext()
        try:
            with explaining(self.name), network:
                yield
        except ModelError as error:
            if self.outage and isinstance(error.__cause__, OSError | ValueError):
                raise ModelError(f"Cannot load the model {self.name}: {self.outage}") from error
            raise

    def file(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has no such file."""
        from transformers.utils import cached_file

        with self.reading():
            path = cached_file(
                self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        return Path(path) if path else None


def locate(
    name: str | os.PathLike[str], revision: str | None = None, *, needs_code: bool = False
) -> Location:
    """The hub is asked with no retry. If it does not serve, or the cache is up to date, it is not asked again."""
    name = os.path.expanduser(name)  # noqa: PTH111 - a Path would rewrite a hub name
    if name and Path(name).is_dir():
        # TransformerLens would take a relative path such as "phi-2" for its alias of a model on the hub.
        folder = str(Path(name).absolute())
        if revision is not None and revision != commit_in([folder]):
            raise AnchorlensError(f"revision is for a model on the hub, and {name} is a local folder.")
        return Location(folder)
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
        raise ModelError(f"There is no model folder {name}.")
    if constants.HF_HUB_OFFLINE:
        return Location(name, revision)

    with explaining(name):
        snapshot = _snapshot(name, revision)
        is_cached = snapshot is not None and _can_be_loaded(snapshot)
    timeout = _PATIENCE_IF_CACHED if is_cached else _PATIENCE
    # The hub limits requests for files and requests for listings separately.
    requests = (
        lambda: get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=revision), timeout=timeout),
        lambda: HfApi().model_info(name, revision=revision, timeout=timeout),
    )
    for request in requests:
        try:
            answer = request()
        except Exception as error:  # loading names any other cause better
            answer = None
            if reason := outage(error):
                return Location(name, revision, offline=True, outage=None if is_cached else reason)
    if not (snapshot and is_cached and answer) or needs_code:
        return Location(name, revision)
    return Location(name, revision, offline=_is_up_to_date(snapshot, answer))


def commit_in(paths: Iterable[object]) -> str | None:
    """The commit of the first path that lies in the hub's cache."""
    for path in paths:
        match = _SNAPSHOT.search(path) if isinstance(path, str) else None
        if match:
            return match[1]
    return None


def has_weights(folder: Path) -> bool:
    return any((folder / file).is_file() or (folder / f"{file}.index.json").is_file() for file in WEIGHTS)


def has_any(folder: Path, files: Iterable[str]) -> bool:
    return any((folder / file).is_file() for file in files)


def _snapshot(name: str, revision: str | None) -> Path | None:
    for file in (CONFIG, ADAPTER_CONFIG):
        path = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(path, str):
            return Path(path).parent
    return None


def _can_be_loaded(snapshot: Path) -> bool:
    if (snapshot / ADAPTER_CONFIG).is_file():
        return has_any(snapshot, ADAPTER_WEIGHTS)
    if not has_any(snapshot, VOCABULARIES):
        return False
    for file in WEIGHTS:
        index = snapshot / f"{file}.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else [file]
        if all((snapshot / shard).is_file() for shard in set(shards)):
            return True
    return False


def _is_up_to_date(snapshot: Path, listing: Any) -> bool:
    """Another program may have downloaded only the files that it needed."""
    on_hub = {file.rfilename for file in listing.siblings or ()}
    needed = on_hub & {ADAPTER_CONFIG, "generation_config.json", "tokenizer.json", *TOKENIZER_SETTINGS}
    if "vocab.json" in on_hub and "tokenizer.json" not in on_hub:
        needed |= on_hub & {"vocab.json", "merges.txt"}
    return listing.sha == snapshot.name and all((snapshot / file).is_file() for file in needed)
