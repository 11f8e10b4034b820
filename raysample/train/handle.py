"""Watches and steers a live run from outside its job."""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import ray

from raysample._checks import amount, brief, suggestion
from raysample.plan.changes import Request
from raysample.run.service import NotReadyError
from raysample.run.status import summary_of
from raysample.storage.retry import retry
from raysample.train.actor import CoordinatorHandle, Reply, list_actors
from raysample.train.live_cluster import Caller, join

_T = TypeVar("_T")
_PAUSE = 0.25
_ASKING_SECONDS = 5
_LEAST_SECONDS = 0.1
"""To fetch an answer that has come already."""
_SCRIPT = Caller("python your_script.py", "RAY_ADDRESS")


class RunHandle:
    """One plan of a live run.

    A change is in the run's journal when its method returns, and holds from the step that it returns: the first that
    no worker has been told of, or a later `at`. It stays at that step through crashes and rollbacks, and replaces what
    older changes from outside set for later steps.
    """

    def __init__(self, actor: Any, key: str | None, seconds: float, name: str | None = None) -> None:
        self._actor, self._name, self._key, self._seconds = actor, name, key, seconds

    def status(self) -> dict[str, Any]:
        """Each rank's step and wait for data, each source's share, draws and passes, and the latest changes."""
        return self._when_ready("give its status", lambda: self._coordinator.status(self._name, self._key))

    def set_weights(self, weights: Mapping[str, float], at: int | None = None) -> int:
        """Set the mix, overriding the loop and the schedule until `release`."""
        return self._steer(Request.for_weights(weights, at))

    def set_batch(self, batch: int | float, at: int | None = None) -> int:
        """Set the size of the global batch, overriding the loop and the schedule until `release`."""
        return self._steer(Request.for_batch(batch, at))

    def release(self, at: int | None = None) -> int:
        """Give the weights and the batch back to the loop and the schedule, with the values they have set by then."""
        return self._steer(Request({"weights": None, "batch": None}, at))

    def skip(self, steps: range) -> int:
        """Leave out those of these steps that no worker has been told of."""
        return self._steer(Request.for_skip(steps))

    def exclude(self, rows: Any, source: str | None = None, at: int | None = None) -> int:
        """Leave these rows of a source out of all later steps. No other row moves."""
        return self._steer(Request.for_exclusion(rows, source, at))

    @property
    def _coordinator(self) -> CoordinatorHandle:
        """Made for each call, so that this handle can be pickled."""
        return CoordinatorHandle(self._actor)

    def _steer(self, request: Request) -> int:
        request_id = uuid.uuid4().hex  # If the answer is lost and the call sent again, the change is still made once.
        return self._when_ready(
            "make the change", lambda: self._coordinator.steer(self._name, self._key, request_id, request)
        )

    def _when_ready(self, what: str, send: Callable[[], Reply[_T]]) -> _T:
        try:
            return retry(lambda: send().get(self._seconds, what), _pauses(self._seconds), NotReadyError)
        except NotReadyError as error:
            raise RuntimeError(f"waited {self._seconds:g} s for the run to be ready: {error}") from None


class NoSuchRunError(ValueError):
    """It may be about to start."""


def connect(name: str, key: str | None = None, *, timeout: float = 60) -> RunHandle:
    """Find a live run on the Ray cluster by the name in its `RunConfig` or its `DataConfig`.

    Unless `ray.init` was called, it joins the cluster in `RAY_ADDRESS`, or else this machine's. It never starts one.

    Args:
        name: The run's name.
        key: Which of the trainer's `datasets`. By default "train", or else the only plan.
        timeout: Seconds to wait for the run to appear, and for each answer.
    """
    seconds = amount("timeout", timeout)
    if not ray.is_initialized():
        join(os.environ.get("RAY_ADDRESS"), _SCRIPT)
    try:
        return retry(lambda: find_run(name, key, seconds), _pauses(seconds), NoSuchRunError)
    except NoSuchRunError as error:
        raise NoSuchRunError(f"waited {seconds:g} s, and {error}") from None


def find_run(name: str, key: str | None, seconds: float) -> RunHandle:
    """As `connect`, with no wait for the run to appear."""
    listed = list_actors()
    answers = _answers([CoordinatorHandle(each.actor).names() for each in listed], _ASKING_SECONDS)
    found = [each.actor for each, names in zip(listed, answers, strict=True) if names and name in names]
    if len(found) > 1:
        raise ValueError(f"{len(found)} live runs are called {name!r}: tell them apart with DataConfig(name=...)")
    if found:
        return RunHandle(found[0], key, seconds, name)
    if name in (configured := [each.config_name for each in listed]):
        raise NoSuchRunError(f"the run {name!r} does not answer: it is starting, or its node or its storage is down")
    known = sorted({*filter(None, configured), *(other for names in answers for other in names or ())})
    parts = [f"the live runs are {brief(known, 1000)}"] if known else []
    if unsure := sum(not names for names in answers):
        parts.append(f"{unsure} run(s) are starting or do not answer, and may have other names")
    others = "; ".join(parts) or "the cluster has no live run. For one that has ended, use `raysample inspect`"
    raise NoSuchRunError(f"no run is called {name!r}{suggestion(name, known)}: {others}")


def list_runs(seconds: float) -> list[dict[str, Any]]:
    """A few figures on every run of the cluster, by name. Those without a name come last."""
    listed = list_actors()
    replies: list[Reply[Any]] = [
        CoordinatorHandle(each.actor).runs() if each.has_runs else CoordinatorHandle(each.actor).names()
        for each in listed
    ]
    runs = []
    for each, answer in zip(listed, _answers(replies, min(seconds, _ASKING_SECONDS)), strict=True):
        if answer is None:
            runs.append(summary_of(None, each.config_name) | {"state": "no answer"})
        elif each.has_runs:
            runs += answer
        else:
            runs.append(summary_of(answer[-1] if answer else None, None) | {"state": "older release"})
    return sorted(runs, key=lambda run: (run["name"] is None, run["name"], run["state"]))


def _pauses(seconds: float) -> Iterator[float]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield _PAUSE


def _answers(replies: list[Reply[_T]], seconds: float) -> list[_T | None]:
    """None for each that fails. They share the time, so that silent coordinators hold up no other."""
    deadline = time.monotonic() + seconds
    return [_answer_by(deadline, reply) for reply in replies]


def _answer_by(deadline: float, reply: Reply[_T]) -> _T | None:
    try:
        return reply.get(max(deadline - time.monotonic(), _LEAST_SECONDS), "say what it runs")
    except (ValueError, RuntimeError):
        return None
