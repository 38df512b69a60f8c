"""The published sets on the Hugging Face hub."""

from dataclasses import dataclass
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.core.hub import RATE_LIMITED, is_rate_limit, raise_if_rate_limited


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
    import datasets
    from huggingface_hub import try_to_load_from_cache

    try:
        if not try_to_load_from_cache(hub_set.repository, "README.md", repo_type="dataset"):
            raise_if_rate_limited(hub_set.repository, "README.md", kind="dataset")
        return datasets.load_dataset(hub_set.repository, hub_set.config, split=hub_set.split)
    except Exception as error:  # the hub's client, its HTTP library and the cache each have their own
        if is_rate_limit(error):
            raise DataError(RATE_LIMITED) from error
        cause = str(error).strip().split("\n")[0][:200] or type(error).__name__
        raise DataError(
            f"it could not be loaded from the Hugging Face hub ({cause}). If you have it as a file, "
            f"pass the path: --data {hub_set.name}=FILE, or data={{{hub_set.name!r}: 'FILE'}}."
        ) from error
