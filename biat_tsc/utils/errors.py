"""Exception types, and retries of transient network and storage errors."""

import difflib
import errno
import http.client
import logging
import re
import socket
import ssl
import time
import urllib.error
from collections.abc import Callable, Collection


class UserError(Exception):
    """An error whose message gives the cause and, if there is one, the fix."""


class TransientError(UserError):
    """A network or storage failure, after which the same command may succeed."""


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Raises UserError, with the closest match and all `choices`, if `value` is not among them."""
    if value in choices:
        return
    closest = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    raise UserError(f"Unknown {name} {value!r}.{hint} Choose from: {', '.join(sorted(choices))}.")


class RunInterrupted(Exception):
    """The run received a stop signal and saved a checkpoint. The same command resumes it."""


RETRY_DELAYS_SECONDS = (1, 4, 15)  # One for each retry.

_NETWORK_ERRORS = (ConnectionError, socket.gaierror, ssl.SSLEOFError, http.client.IncompleteRead)
_TRANSIENT_TYPES = (TransientError, TimeoutError, *_NETWORK_ERRORS)
_TRANSIENT_ERRNOS = {errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
# TensorStore, array-record and JAX's runtime give their status only in the message.
_TRANSIENT_STATUSES = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):")


log = logging.getLogger(__name__)


def is_transient(error: BaseException | None) -> bool:
    """Whether `error`, or any error in its `__cause__` chain, may disappear on a retry."""
    if error is None:
        return False
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (408, 429) or error.code >= 500
    if isinstance(error, urllib.error.URLError):
        return isinstance(error.reason, OSError) and is_transient(error.reason)
    if isinstance(error, _TRANSIENT_TYPES) or _TRANSIENT_STATUSES.search(str(error)):
        return True
    from gcsfs.retry import is_retriable  # It is slow to import.

    has_transient_errno = getattr(error, "errno", None) in _TRANSIENT_ERRNOS
    return has_transient_errno or is_retriable(error) or is_transient(error.__cause__)


def get_error_type(cause: BaseException) -> type[UserError]:
    return TransientError if is_transient(cause) else UserError


def call_with_retries[Result](action: Callable[[], Result], subject: object) -> Result:
    """Returns `action()`, retrying transient errors after each of `RETRY_DELAYS_SECONDS`.

    Args:
        action: An idempotent function. Its other errors propagate unchanged.
        subject: The path or URL to name in messages.

    Raises:
        TransientError: If the last attempt also fails with a transient error.
    """
    delays = list(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return action()
        except Exception as error:
            if isinstance(error, UserError) or not is_transient(error):
                raise
            description = f"{subject}: {str(error) or type(error).__name__}"
            if not delays:
                raise TransientError(f"Gave up on {description}. Run the command again.") from error
            log.warning("Retrying in %g s after an error from %s", delays[0], description)
        time.sleep(delays.pop(0))
