"""The coordinator as a Ray actor, and a handle on it whose calls mypy checks against the coordinator's methods."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar
from urllib.parse import quote, unquote

import ray

from raysample.plan.state import Fingerprints
from raysample.run.coordinator import Coordinator, Registration, WorkerId
from raysample.train.metrics import Gauges

NAMESPACE = "raysample"
COORDINATOR_SECONDS = 120
"""How long a caller waits for an answer by default. A restart takes a few seconds."""

_EXPORT_SECONDS = 2
_P = ParamSpec("_P")
_T = TypeVar("_T")


class UnansweredError(RuntimeError):
    """There is no telling whether the coordinator has done what it was asked to."""


class CoordinatorActor(Coordinator):
    """The coordinator, with its status exported as Ray metrics."""

    _exporter: asyncio.Task[None] | None = None

    async def attach(self, worker: WorkerId, registration: Registration, fingerprints: Fingerprints) -> None:
        stepper: Any = registration.stepper
        if isinstance(stepper, ray.ObjectRef):  # So that thousands of ranks need not each send it.
            registration = registration._replace(stepper=await stepper)
        await super().attach(worker, registration, fingerprints)
        self._exporter = self._exporter or asyncio.create_task(self._export())

    async def _export(self) -> None:
        gauges = Gauges()
        while True:
            for run, key, status in self._statuses():
                gauges.set(run, key, status)
            await asyncio.sleep(_EXPORT_SECONDS)


def start_actor(job: str, run_name: str | None) -> Any:
    """On this node, because an actor that asks for nothing may land on a spot node."""
    return (
        ray.remote(CoordinatorActor)
        .options(
            name=f"{job}:{quote(run_name or '')}",  # For `Listed`.
            namespace=NAMESPACE,
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            max_restarts=-1,
            max_task_retries=-1,
            max_concurrency=1_000_000,  # Each waiting rank holds one call.
        )
        .remote(run_name)
    )


class Listed(NamedTuple):
    """What Ray knows of a coordinator, whether or not that answers."""

    actor: Any
    config_name: str | None
    has_runs: bool
    """Whether it has the method `runs`. One of release 0.1.0 has not, and Ray kills an actor that lacks a method."""


def list_actors() -> list[Listed]:
    found = []
    entries: Any = ray.util.list_named_actors(all_namespaces=True)
    for name in (entry["name"] for entry in entries if entry["namespace"] == NAMESPACE):
        _, colon, config_name = name.partition(":")
        with suppress(ValueError):  # It has ended meanwhile.
            found.append(Listed(ray.get_actor(name, NAMESPACE), unquote(config_name) or None, bool(colon)))
    return found


@dataclass(frozen=True)
class Reply(Generic[_T]):
    """The answer to a call that is under way."""

    reference: Any

    def is_ready(self) -> bool:
        return bool(ray.wait([self.reference], timeout=0)[0])

    def get(self, seconds: float, what: str) -> _T:
        """Wait for it, and raise the coordinator's own errors as they are. `what` says what it was asked to do."""
        try:
            answer: _T = ray.get(self.reference, timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            raise UnansweredError(
                f"waited {seconds:g} s for the raysample coordinator to {what}: "
                "its node or the run's storage may be down"
            ) from None
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ValueError | RuntimeError):
                raise error.cause from None
            raise UnansweredError(f"the raysample coordinator failed to {what}: {error.cause!r}") from error
        except ray.exceptions.RayActorError as error:
            raise UnansweredError(
                f"the raysample coordinator is gone, and cannot {what}: "
                "its DataConfig was closed, or its driver has ended"
            ) from error
        return answer


class CoordinatorHandle:
    """Each of the coordinator's methods, with the same parameters, giving a `Reply`."""

    def __init__(self, actor: Any) -> None:
        self.attach = _typed(actor.attach, Coordinator.attach)
        self.compare = _typed(actor.compare, Coordinator.compare)
        self.restore = _typed(actor.restore, Coordinator.restore)
        self.position = _typed(actor.position, Coordinator.position)
        self.start_of = _typed(actor.start_of, Coordinator.start_of)
        self.lease = _typed(actor.lease, Coordinator.lease)
        self.state = _typed(actor.state, Coordinator.state)
        self.spec_and_timeline = _typed(actor.spec_and_timeline, Coordinator.spec_and_timeline)
        self.note = _typed(actor.note, Coordinator.note)
        self.change = _typed(actor.change, Coordinator.change)
        self.names = _typed(actor.names, Coordinator.names)
        self.runs = _typed(actor.runs, Coordinator.runs)
        self.steer = _typed(actor.steer, Coordinator.steer)
        self.status = _typed(actor.status, Coordinator.status)


def _typed(method: Any, like: Callable[Concatenate[Coordinator, _P], Awaitable[_T]]) -> Callable[_P, Reply[_T]]:
    return lambda *arguments, **keywords: Reply(method.remote(*arguments, **keywords))
