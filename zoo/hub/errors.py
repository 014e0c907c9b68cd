"""Calls to the hub: tried again while it is busy, and explained when they fail."""

import errno
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

import huggingface_hub.constants
import huggingface_hub.errors

from zoo.errors import CheckpointError, HubRefusedError, HubUnreachableError, ModelNotFoundError, ZooError, suggestion
from zoo.hub.names import short_names

Result = TypeVar("Result")

_PAUSES = (1, 2, 4, 8)  # Seconds before each further try, unless the hub names its own.
_MAX_PAUSE = 60
_RETRY_SECONDS = 20  # Seconds after the first failure. A call can take longer, because the client has tries of its own.


def call_hub(hub_id: str, call: Callable[[], Result], retry: bool = True) -> Result:
    """Runs a call of the hub's client, retrying while the hub is busy. The client retries only some requests itself."""
    pauses = iter(_PAUSES if retry else ())
    deadline = None
    while True:
        try:
            return call()
        except Exception as error:
            cause = _cause(error)
            response = getattr(cause, "response", None)
            pause = _pause_after(response, next(pauses, None))
            if deadline is None:
                deadline = time.monotonic() + _RETRY_SECONDS
            if response is None or pause is None or time.monotonic() > deadline:
                raise _explain(cause, hub_id) from error
            logging.getLogger("zoo").warning(f"the hub answered HTTP {response.status_code}; trying again in {pause} s")
        time.sleep(pause)


def _cause(error: Exception) -> BaseException:
    """Unwraps the real error. The client reports both a refusal and no answer as a file that is not in the cache."""
    wrapped = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
    return error.__cause__ if wrapped and error.__cause__ else error


def _pause_after(response: Any, default_pause: int | None) -> int | None:
    """Returns how many seconds to wait before trying again, or None if that would not help."""
    if (
        response is None
        or default_pause is None
        or not (response.status_code in (408, 429) or response.status_code >= 500)
    ):
        return None
    retry_after = response.headers.get("Retry-After", "")
    pause = int(retry_after) if retry_after.isdecimal() else default_pause
    return pause if pause <= _MAX_PAUSE else None


def _explain(cause: BaseException, hub_id: str) -> ZooError:
    by_hand = f"put its files in weights/{hub_id}"
    if isinstance(cause, huggingface_hub.errors.HFValidationError):
        return ModelNotFoundError(f"the hub has no model {hub_id}: {cause}")
    if isinstance(cause, huggingface_hub.errors.HfHubHTTPError):
        return _explain_answer(cause, hub_id, by_hand)
    if isinstance(cause, OSError) and (cause.filename or cause.errno == errno.ENOSPC):
        advice = "free some space" if cause.errno in (errno.ENOSPC, errno.EDQUOT) else "make the cache writable"
        return CheckpointError(f"cannot store {hub_id}: {cause}; {advice}, or set HF_HOME to another folder")
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        reason, advice = "HF_HUB_OFFLINE is set", "unset that"
    else:
        reason, advice = str(cause).partition("\n")[0] or type(cause).__name__, "check the connection"
    return HubUnreachableError(
        f"the hub is unreachable ({reason}); {hub_id}{_nearest(hub_id)} is not cached whole, so {advice}, or {by_hand}"
    )


def _nearest(hub_id: str) -> str:
    listed = short_names()
    if hub_id in listed.values():
        return ""
    owner, _, name = hub_id.partition("/")
    return suggestion(name, listed) if owner == "Qwen" else suggestion(hub_id, listed.values())


def _explain_answer(error: huggingface_hub.errors.HfHubHTTPError, hub_id: str, by_hand: str) -> ZooError:
    errors = huggingface_hub.errors
    status = error.response.status_code
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelNotFoundError(f"{hub_id} has no such revision on the hub")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return CheckpointError(f"{hub_id} on the hub lacks {str(error.response.url).rpartition('/')[2]}")

    reason = " ".join((error.server_message or "").split())[:300]
    answer = f"HTTP {status}" + (f' ("{reason}")' if reason else "")
    nearest = _nearest(hub_id)
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT:
        return HubUnreachableError(f"the hub is failing with {answer} for {hub_id}; try again later, or {by_hand}")
    if isinstance(error, errors.GatedRepoError):
        login = " and run `hf auth login`" if status == HTTPStatus.UNAUTHORIZED else ""
        advice = f"it is gated, so ask for access at {huggingface_hub.constants.ENDPOINT}/{hub_id}{login}"
    elif status == HTTPStatus.TOO_MANY_REQUESTS:
        seconds = error.response.headers.get("Retry-After", "")
        advice = f"there were too many requests, so try again {f'in {seconds} s' if seconds.isdecimal() else 'later'}"
    elif status == HTTPStatus.UNAUTHORIZED and any(word in reason.lower() for word in ("credentials", "token")):
        # The client takes most such answers for an unknown repository.
        advice = "your token is expired or not valid, so replace or remove it (it is in HF_TOKEN, or `hf auth list`)"
    elif isinstance(error, errors.RepositoryNotFoundError) or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
        return ModelNotFoundError(f"the hub has no model {hub_id}{nearest}; if it is private, run `hf auth login`")
    else:
        advice = "check that your token and your network allow it"
        answer += nearest
    return HubRefusedError(f"the hub refused {hub_id} with {answer}; {advice}, or {by_hand}")
