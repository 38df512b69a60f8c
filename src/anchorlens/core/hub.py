"""When the Hugging Face hub does not serve. Its client would sleep through a rate limit for a quarter of an hour."""

RATE_LIMITED = (
    "the hub is limiting your requests (HTTP 429). Wait a few minutes, or run `hf auth login` for a higher limit. "
    "On a cluster, download it once and set HF_HUB_OFFLINE=1."
)


def is_rate_limit(error: BaseException | None) -> bool:
    """The libraries wrap the hub's answer in errors of their own."""
    if error is None:
        return False
    return _status(error) == 429 or is_rate_limit(error.__cause__ or error.__context__)


def outage(error: Exception) -> str | None:
    """Why a request failed, if the fault is the hub's or the network's. An unknown or gated repository is neither."""
    if is_rate_limit(error):
        return RATE_LIMITED
    status = _status(error)
    if status is not None and status >= 500:
        return f"the hub answers with an error (HTTP {status}). Try again later."
    # By name, since the hub's client changes its HTTP library between versions.
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        return f"the hub cannot be reached ({type(error).__name__}). Check the connection, and try again."
    return None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
