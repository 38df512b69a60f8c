"""The model of a run or a detector: loaded when first needed, and never another one in its place."""

import os
from pathlib import PurePath
from typing import Any

import torch

from anchorlens.core.errors import AnchorlensError, ModelError
from anchorlens.core.progress import Progress
from anchorlens.core.settings import DEFAULT_MODEL, MODEL_OPTIONS, Mode
from anchorlens.engine.engine import Engine
from anchorlens.models.identity import difference, identify
from anchorlens.models.loading import adapt, choose_device
from anchorlens.models.user_hooks import editing_hooks


def check_options(caller: str, options: dict[str, Any]) -> None:
    if unknown := options.keys() - MODEL_OPTIONS:
        raise AnchorlensError(
            f"{caller} has no option {min(unknown)!r}. It takes {', '.join(MODEL_OPTIONS)}."
        )


class RecordedModel:
    """`given` is the user's model, a name, or None for the one in `record`. With no record, any model will do.

    A detector keeps no activations, so unlike a run it may be used in another dtype.
    """

    def __init__(
        self,
        given: Any,
        mode: Mode,
        progress: Progress,
        record: dict[str, Any] | None = None,
        *,
        for_detector: bool = False,
        batch_tokens: int | None = None,
        **loading: Any,
    ) -> None:
        self.record, self._given, self._mode, self._progress = record, given, mode, progress
        self._for_detector, self._batch_tokens = for_detector, batch_tokens
        self._loading = {name: value for name, value in loading.items() if value is not None}
        split = loading.get("device_map")
        self.asked = {
            "revision": loading.get("revision"),
            "dtype": loading.get("dtype") and str(loading["dtype"]).removeprefix("torch."),
            "device_map": split if isinstance(split, str) else None,  # a map by module fits one machine
            "trust_remote_code": bool(loading.get("trust_remote_code")),
        }
        self._by_name = given is None or isinstance(given, str | os.PathLike)
        self._engine: Engine | None = None
        self._trusted = False

    def engine(self) -> Engine:
        """A model that the user holds is compared on every call: it may have new weights or hooks."""
        if self._engine is None:
            self._engine = self._load()
        else:
            self._engine.refresh()
        if self.record is not None and not self._trusted:
            found = identify(self._engine.user_hooks, self.record.get("hooks_text", ""))
            if reason := difference(self.record, found, any_dtype=self._for_detector):
                raise ModelError(
                    f"This detector is for {self.record['name']}, and this model is not that one: {reason}."
                    if self._for_detector
                    else f"This is not the model that the run used: {reason}. Pass that {self.record['model_class']} "
                    "as load(folder, model=...). To measure what a hook does, give it to study.intervene."
                )
            self._engine.user_hooks.allowed = editing_hooks(self.record)
        self._trusted = self._by_name
        return self._engine

    @property
    def name(self) -> str:
        return PurePath((self.record or self.engine().adapter.describe())["name"]).name

    @property
    def device(self) -> torch.device:
        """Where the model is, or would be loaded."""
        if self._engine is not None:
            return self._engine.adapter.device
        if isinstance(self._given, torch.nn.Module):
            return adapt(self._given).device
        return choose_device(self._loading.get("device"), self._loading.get("device_map"))

    def follow(self, earlier: dict[str, Any]) -> None:
        """Where this run asks for what an `earlier` one did, load what that one got: a branch may have moved on."""
        if not self._by_name or not earlier:
            return
        # An older folder does not say what was asked, and on a GPU its default dtype depended on the card.
        was = earlier.get("loading") or ({"dtype": None} if earlier["device"] == "cuda" else {})
        keys = ["dtype", "revision"] if self._is_named(earlier) else ["dtype"]
        self._loading |= {
            key: earlier[key] for key in keys if key in was and was[key] == self.asked[key] and earlier[key]
        }

    def _is_named(self, record: dict[str, Any]) -> bool:
        return os.fspath(self._given or DEFAULT_MODEL) == record["source"]

    def _load(self) -> Engine:
        model, loading = self._given, self._loading
        if self._by_name and self.record is not None:
            recorded = {"dtype": self.record["dtype"]}
            if model is None or self._is_named(self.record):
                model, recorded["revision"] = self.record["source"], self.record["revision"]
            # Trust in remote code is never taken from a folder, which may be someone else's.
            if torch.cuda.is_available() and "device" not in loading:
                recorded["device_map"] = self.record.get("loading", {}).get("device_map")
            loading = recorded | loading
        if self._by_name:
            self._progress.say(f"Loading {model or DEFAULT_MODEL}")
        return Engine(adapt(model, **loading), mode=self._mode, batch_tokens=self._batch_tokens)
