"""How a model is loaded and run. Users give these as keywords, and inside the package they travel as one value."""

from dataclasses import dataclass
from typing import Any

from anchorlens.core.errors import AnchorlensError

_LOADING_OPTIONS = ("device", "dtype", "device_map", "offload_folder", "revision", "trust_remote_code")
MODEL_OPTIONS = ("batch_tokens", *_LOADING_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keywords of `load_model`, and the engine's `batch_tokens`. None leaves the choice to us."""

    batch_tokens: int | None = None
    device: Any = None
    dtype: Any = None
    device_map: str | dict[str, Any] | None = None
    offload_folder: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def from_keywords(cls, caller: str, keywords: dict[str, Any]) -> "ModelOptions":
        """For a `caller` that takes no other keywords."""
        unknown = keywords.keys() - MODEL_OPTIONS
        if unknown:
            raise AnchorlensError(
                f"{caller} has no option {min(unknown)!r}. It takes {', '.join(MODEL_OPTIONS)}."
            )
        return cls.pop_from(dict(keywords))

    @classmethod
    def pop_from(cls, keywords: dict[str, Any]) -> "ModelOptions":
        """Takes the model's options out of `keywords`, and leaves the settings."""
        taken = {name: keywords.pop(name) for name in MODEL_OPTIONS if name in keywords}
        return cls(**{name: value for name, value in taken.items() if value is not None})

    def loading_keywords(self) -> dict[str, Any]:
        """Those keywords of `load_model` that are set."""
        keywords = {name: getattr(self, name) for name in _LOADING_OPTIONS}
        return {name: value for name, value in keywords.items() if value not in (None, False)}


DEFAULT_OPTIONS = ModelOptions()
