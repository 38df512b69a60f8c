"""The Hugging Face hub's rate limit, which a download would sleep through for a quarter of an hour."""

RATE_LIMITED = (
    "the hub is limiting your requests (HTTP 429). Wait a few minutes, or run `hf auth login` for a higher limit. "
    "On a cluster, download it once and set HF_HUB_OFFLINE=1."
)


def raise_if_rate_limited(
    repository: str, file: str, *, kind: str = "model", revision: str | None = None
) -> None:
    """Makes one request, with no retry."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # the download itself names any other cause better
        if is_rate_limit(error):
            raise


def is_rate_limit(error: BaseException | None) -> bool:
    """The libraries wrap the hub's answer in errors of their own."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 429 or is_rate_limit(error.__cause__ or error.__context__)
