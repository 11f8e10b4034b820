"""Tries again after an error that may pass. All of the package's retrying goes through `retry`."""

import errno
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

_Result = TypeVar("_Result")
PAUSES = (0.1, 0.5, 2.0, 5.0, 15.0)
"""Seconds before each further try."""
READ_SECONDS = 660
"""How long a read waits while no request ends: a little longer than the stores' own limits, whose errors say more."""


def retry(action: Callable[[], _Result], pauses: Iterable[float], *on: type[Exception]) -> _Result:
    """The result of `action`, which is tried once more after each pause for as long as it raises one of `on`."""
    for pause in pauses:
        with suppress(*on):
            return action()
        time.sleep(pause)
    return action()


def retry_read(action: Callable[[], _Result], what: str) -> _Result:
    """The result of `action`, which reads `what` and raises OSError for the faults of storage alone."""
    try:
        return retry(_refusing_lasting_faults(what)(action), PAUSES, OSError)
    except OSError as error:
        # S3's client sends a request unsigned if it could not get its keys, so this refusal too may pass.
        if "ACCESS_DENIED" in str(error):
            raise _forbidden(what, error) from error
        raise RuntimeError(f"could not read {what} in {len(PAUSES) + 1} tries: {error}") from error


def overdue(what: str) -> RuntimeError:
    return RuntimeError(f"waited {READ_SECONDS} s for {what}: check its storage")


def _forbidden(what: str, error: OSError) -> ValueError:
    return ValueError(f"{what} may not be read ({error}): check the permissions and credentials")


@contextmanager
def _refusing_lasting_faults(what: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise ValueError(f"{what} is missing: every worker must be able to read it at that path") from error
    except PermissionError as error:
        raise _forbidden(what, error) from error
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise ValueError(f"{what} cannot be followed ({error.strerror}): mend the path or its links") from error
        raise
