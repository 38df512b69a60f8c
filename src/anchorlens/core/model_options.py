"""How a model is loaded and run. Users give these as keywords, and inside the package they travel as one value."""

import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from anchorlens.core.errors import AnchorlensError, check_choice, option_name
from anchorlens.core.settings import check_integer, settle

_LOADING_OPTIONS = (
    "device",
    "dtype",
    "device_map",
    "offload_folder",
    "revision",
    "trust_remote_code",
    "tensor_parallel",
)
MODEL_OPTIONS = ("batch_tokens", *_LOADING_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keywords of `load_model`, with `tensor_parallel` and `batch_tokens`. None leaves the choice to us."""

    batch_tokens: int | None = None
    device: Any = None
    dtype: Any = None
    device_map: Any = None
    offload_folder: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    tensor_parallel: int | None = None
    # Not a keyword. It has an adapter loaded as it was for a recorded run.
    recorded_adapter: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.device is not None and self.device_map is not None:
            raise AnchorlensError("Set device or device_map, not both.")
        if self.revision is not None and not (isinstance(self.revision, str) and self.revision):
            raise AnchorlensError(
                f"revision must be the name of a branch, tag or commit, not {self.revision!r}."
            )
        if not isinstance(self.offload_folder, str | os.PathLike | None):
            raise AnchorlensError(f"offload_folder must be a path, not {self.offload_folder!r}.")
        if self.batch_tokens is not None:
            settle(self, batch_tokens=check_integer("batch_tokens", self.batch_tokens, 1))
        if self.tensor_parallel is not None:
            size = check_integer(option_name("tensor_parallel"), self.tensor_parallel, 1)
            settle(self, tensor_parallel=size if size > 1 else None)
        if self.tensor_parallel and self.device_map is not None:
            raise AnchorlensError(
                f"{option_name('tensor_parallel')} and {option_name('device_map')} are two ways to split a model. "
                "Set one of them."
            )
        check_choice("trust_remote_code", self.trust_remote_code, (None, False, True))
        device_map = _plain(self.device_map)
        if isinstance(device_map, dict):
            device_map = {module: _plain(place) for module, place in device_map.items()}
        settle(
            self,
            device=_plain(self.device),
            device_map=device_map,
            trust_remote_code=bool(self.trust_remote_code),
        )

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
        """Those options of loading that are set."""
        keywords = {name: getattr(self, name) for name in _LOADING_OPTIONS}
        # By identity, since 0 equals False and is the first GPU.
        return {name: value for name, value in keywords.items() if value is not None and value is not False}


def _plain(place: Any) -> Any:
    """A GPU's number as an int, which a NumPy integer is not."""
    return int(place) if isinstance(place, Integral) and not isinstance(place, bool) else place


DEFAULT_OPTIONS = ModelOptions()
