"""Waits for the coordinator, with a time limit and with its own errors."""

from typing import Any

import ray

COORDINATOR_SECONDS = 120
"""How long a caller waits for an answer by default. A restart takes a few seconds."""


class UnansweredError(RuntimeError):
    """There is no telling whether the coordinator has done what it was asked to."""


def answer(reference: Any, seconds: float, what: str) -> Any:
    try:
        return ray.get(reference, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise UnansweredError(
            f"waited {seconds:g} s for the raysample coordinator to {what}: its node or the run's storage may be down"
        ) from None
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ValueError | RuntimeError):
            raise error.cause from None
        raise UnansweredError(f"the raysample coordinator failed to {what}: {error.cause!r}") from error
    except ray.exceptions.RayActorError as error:
        raise UnansweredError(
            f"the raysample coordinator is gone, and cannot {what}: its DataConfig was closed, or its driver has ended"
        ) from error
