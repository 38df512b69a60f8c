"""The published sets on the Hugging Face hub."""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from anchorlens.core.errors import DataError
from anchorlens.core.hub import RATE_LIMITED, is_rate_limit, outage

# Seconds for the hub to answer. A set that is in the cache has no need to wait long.
_PATIENCE_IF_CACHED = 2
_PATIENCE = 15


@dataclass(frozen=True)
class HubSet:
    name: str
    repository: str
    config: str | None
    split: str


HUB_SETS = {
    "popqa": HubSet("PopQA", "akariasai/PopQA", None, "test"),
    "triviaqa": HubSet("TriviaQA", "mandarjoshi/trivia_qa", "rc.nocontext", "validation"),
    "hotpotqa": HubSet("HotpotQA", "hotpotqa/hotpot_qa", "distractor", "validation"),
    "nq": HubSet("NQ", "google-research-datasets/nq_open", "nq_open", "validation"),
}


def download(hub_set: HubSet) -> Any:
    """If the hub does not serve, only the cache is read, since `datasets` would retry for minutes."""
    import datasets

    reason = _outage(hub_set.repository)
    try:
        with patch.object(datasets.config, "HF_HUB_OFFLINE", bool(reason) or datasets.config.HF_HUB_OFFLINE):
            return datasets.load_dataset(hub_set.repository, hub_set.config, split=hub_set.split)
    except Exception as error:  # the hub's client, its HTTP library and the cache each have their own
        cause = str(error).strip().split("\n")[0][:200] or type(error).__name__
        if is_rate_limit(error):
            reason = RATE_LIMITED
        problem = reason or f"it could not be loaded from the Hugging Face hub ({cause})."
        raise DataError(
            f"{problem} If you have it as a file, "
            f"pass the path: --data {hub_set.name}=FILE, or data={{{hub_set.name!r}: 'FILE'}}."
        ) from error


def _outage(repository: str) -> str | None:
    """Asks with no retry. The hub limits requests for files and requests for listings separately."""
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    is_cached = isinstance(try_to_load_from_cache(repository, "README.md", repo_type="dataset"), str)
    timeout = _PATIENCE_IF_CACHED if is_cached else _PATIENCE
    try:
        get_hf_file_metadata(hf_hub_url(repository, "README.md", repo_type="dataset"), timeout=timeout)
        HfApi().dataset_info(repository, timeout=timeout)
    except Exception as error:  # loading names any other cause better
        return outage(error)
    return None
