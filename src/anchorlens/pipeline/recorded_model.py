"""The model of a run or a detector: loaded when first needed, and never another one in its place."""

import os
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import torch

from anchorlens.core.errors import ModelError
from anchorlens.core.model_options import DEFAULT_OPTIONS, ModelOptions
from anchorlens.core.paths import user_path
from anchorlens.core.progress import Progress
from anchorlens.core.ranks import ModelCopy
from anchorlens.core.settings import DEFAULT_MODEL, Mode
from anchorlens.engine.engine import Engine
from anchorlens.models.identity import difference, identify
from anchorlens.models.loading import adapt, choose_device, is_by_name
from anchorlens.models.tensor_parallel import prepare_split
from anchorlens.models.user_hooks import editing_hooks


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
        options: ModelOptions = DEFAULT_OPTIONS,
        *,
        for_detector: bool = False,
    ) -> None:
        self.record = record
        self.asked = _as_recorded(options)
        self._given = given
        self._mode = mode
        self._progress = progress
        self._options = options
        self._for_detector = for_detector
        self._by_name = is_by_name(given, options)
        self.copy = ModelCopy(options.tensor_parallel or 1)
        if self.copy.size > 1:  # now, since every rank must take part, and some may never load the model
            self._options = replace(options, device=prepare_split(self.copy, choose_device(options.device)))
        self._engine: Engine | None = None
        self._is_verified = False

    def engine(self) -> Engine:
        """A model that the user holds is compared on every call: it may have new weights or hooks."""
        if self._engine is None:
            self._engine = self._load()
        else:
            self._engine.refresh()
        if self.record is not None and not self._is_verified:
            self._verify(self._engine, self.record)
            self._engine.user_hooks.allowed = editing_hooks(self.record)
        self._is_verified = self._by_name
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
        return choose_device(self._options.device, self._options.device_map)

    def follow(self, earlier: dict[str, Any]) -> None:
        """Where this run asks for what an `earlier` one did, load what that one got: a branch may have moved on."""
        if not self._by_name or not earlier:
            return
        asked_earlier = earlier.get("loading")
        if not asked_earlier:
            # An older folder does not say what was asked, and on a GPU its default dtype depended on the card.
            asked_earlier = {"dtype": None} if earlier["device"] == "cuda" else {}
        names = ["dtype"]
        if self._is_named(earlier):
            if not Path(earlier["source"]).is_dir():
                names.append("revision")
            self._options = replace(self._options, recorded_adapter=earlier.get("adapter", {}))
        for name in names:
            if name in asked_earlier and asked_earlier[name] == self.asked[name] and earlier[name]:
                self._options = replace(self._options, **{name: earlier[name]})

    def _verify(self, engine: Engine, record: dict[str, Any]) -> None:
        identity = identify(engine.user_hooks, record.get("hooks_text", ""))
        reason = difference(record, identity, any_dtype=self._for_detector)
        if not reason:
            return
        if self._for_detector:
            raise ModelError(
                f"This detector is for {record['name']}, and this model is not that one: {reason}."
            )
        raise ModelError(
            f"This is not the model that the run used: {reason}. Pass that {record['model_class']} "
            "as load(folder, model=...). To measure what a hook does, give it to study.intervene."
        )

    def _is_named(self, record: dict[str, Any]) -> bool:
        name = os.fspath(self._given or DEFAULT_MODEL)
        folder = user_path(name).absolute()  # as a folder is recorded
        return record["source"] in (name, str(folder))

    def _load(self) -> Engine:
        model = self._given
        options = self._options
        if self._by_name and self.record is not None:
            # The record fills in what the user left unset. Never trust_remote_code: the folder may be someone else's.
            if options.dtype is None:
                options = replace(options, dtype=self.record["dtype"])
            if model is None or self._is_named(self.record):
                model = self.record["source"]
                options = replace(options, recorded_adapter=self.record.get("adapter", {}))
                if options.revision is None and not Path(model).is_dir():
                    options = replace(options, revision=self.record["revision"])
            if torch.cuda.is_available() and options.device is None and options.device_map is None:
                options = replace(options, device_map=self.record.get("loading", {}).get("device_map"))
        if self._by_name:
            self._progress.say(f"Loading {model or DEFAULT_MODEL}")
        return Engine(adapt(model, options), mode=self._mode, batch_tokens=options.batch_tokens)


def _as_recorded(options: ModelOptions) -> dict[str, Any]:
    """What run.json keeps of the options that the user asked for."""
    split = {"tensor_parallel": options.tensor_parallel} if options.tensor_parallel else {}
    return {
        **split,
        "revision": options.revision,
        "dtype": options.dtype and str(options.dtype).removeprefix("torch."),
        # A map by module fits only one machine.
        "device_map": options.device_map if isinstance(options.device_map, str) else None,
        "trust_remote_code": bool(options.trust_remote_code),
    }
