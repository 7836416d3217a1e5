"""Tell what the Hugging Face Hub does not have from what could not be fetched just now."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hrope.core.errors import HropeError

_PAUSES = (2, 20)  # seconds
_ABSENT = {401, 403, 404}  # the Hub answers alike for what is private and for what does not exist
_BUSY = {408, 429, *range(500, 600)}
# By name, since the Hub's client has changed its HTTP library between releases.
_NETWORK_FAULTS = {"ConnectionError", "TimeoutError", "TransportError", "LocalEntryNotFoundError"}


@contextmanager
def explained(what: str, keys: str, instead: str) -> Iterator[None]:
    """Explain a failed download of `what`, which the settings `keys` name. `instead` is a way round."""
    try:
        yield
    except Exception as error:  # datasets, the Hub's client and the network each raise their own
        raise _explain(error, what, keys, instead) from error


def patiently(fetch: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `fetch`, and twice more if the Hub is busy."""
    for pause in _PAUSES:
        try:
            return fetch(*arguments, **options)
        except Exception as error:
            if not _is_busy(error):
                raise
        time.sleep(pause)
    return fetch(*arguments, **options)


def _is_busy(error: BaseException) -> bool:
    """Whether the Hub is there, but asked us to wait or was slow to answer."""
    return bool(_statuses(error) & _BUSY) or "ReadTimeout" in _kinds(error)


def _explain(error: BaseException, what: str, keys: str, instead: str) -> HropeError:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if _statuses(error) & _ABSENT or "DatasetNotFoundError" in _kinds(error):
        return HropeError(
            f"On the Hub, {what} was not found ({cause}). Check {keys}; a private or gated one needs `hf auth login`."
        )
    if _is_busy(error) or _kinds(error) & _NETWORK_FAULTS:
        return HropeError(
            f"The Hub is not reachable, so {what} could not be fetched ({cause}). Check your connection, "
            f"HF_HUB_OFFLINE and HF_HUB_ETAG_TIMEOUT, try again later, or {instead}."
        )
    return HropeError(f"Could not load {what} ({cause}). Check {keys}, or {instead}.")


def _statuses(error: BaseException) -> set[int | None]:
    return {getattr(getattr(link, "response", None), "status_code", None) for link in _chain(error)}


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
