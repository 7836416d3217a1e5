"""Tell what the Hugging Face Hub does not have from what could not be fetched just now."""

from collections.abc import Iterator

from data_modules.base import HropeError

_BUSY = (408, 429)  # like a server's own errors, these pass


def explain_hub_error(error: BaseException, what: str, keys: str, instead: str) -> HropeError:
    """The message for a failed download of `what`, which the settings `keys` name. `instead` is a way round."""
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if any(map(_is_network_fault, _chain(error))):
        return HropeError(
            f"The Hub is not reachable, so {what} could not be fetched ({cause}). Check your connection and "
            f"HF_HUB_OFFLINE, try again later, or {instead}."
        )
    if any("NotFound" in kind.__name__ for link in _chain(error) for kind in type(link).__mro__):
        return HropeError(
            f"On the Hub, {what} was not found ({cause}). Check {keys}; a private or gated one needs `hf auth login`."
        )
    return HropeError(f"Could not load {what} ({cause}). Check {keys}, or {instead}.")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_network_fault(error: BaseException) -> bool:
    """By name, since the Hub client has changed its HTTP library between releases."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    names = {kind.__name__ for kind in type(error).__mro__}
    faults = {"ConnectionError", "TimeoutError", "TransportError", "LocalEntryNotFoundError"}
    return status in _BUSY or status >= 500 or bool(names & faults)
