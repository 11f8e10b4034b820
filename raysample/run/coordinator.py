"""The coordinator: finds each call's `PlanService`, and makes ranks wait for each other. `train` runs it in Ray."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from raysample._process import pickle_without
from raysample.batching.stepper import Stepper
from raysample.plan.changes import Request
from raysample.plan.lease import Position, StepRange
from raysample.plan.spec import PlanSpec
from raysample.plan.state import Fingerprints
from raysample.plan.time_limit import StillPlanningError, planning_for
from raysample.run.history import WorkerGroup
from raysample.run.journal import Journal, journal_keys
from raysample.run.service import Barrier, NotReadyError, PlanService, fenced
from raysample.run.status import summary_of

_USUAL_KEY = "train"
_PLANNING_SECONDS = 0.25
"""A call that has to plan windows for longer is told to come again, so that the other calls get their turn."""


class WorkerId(NamedTuple):
    """Who calls."""

    run_folder: str
    key: str
    group: WorkerGroup
    rank: int


class Registration(NamedTuple):
    """What a service is built from."""

    run_name: str
    filesystem: Any
    spec: PlanSpec
    stepper: Stepper


class _Run(NamedTuple):
    folder: str
    keys: list[str]
    """Of the plans that have a journal there, which after a restart are more than have a service."""


class UnknownWorkerError(RuntimeError):
    """The coordinator does not know the caller's plan, because it is new or was restarted. The caller registers it."""


class Coordinator:
    """It keeps nothing that the workers and the journal cannot give it again, so Ray may restart it at any moment."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._services: dict[tuple[str, str], PlanService] = {}
        self._runs: dict[str, _Run] = {}
        """By name, the one that attached last at the end. A `DataConfig` may serve several, as under Ray Tune."""
        self._waiting: dict[Barrier, asyncio.Event] = {}

    async def attach(self, worker: WorkerId, registration: Registration, fingerprints: Fingerprints) -> None:
        with suppress(UnknownWorkerError), self._service(worker):
            return
        address = worker.run_folder, worker.key
        self._close(address, fenced())
        journal = Journal(registration.filesystem, *address)
        service = PlanService(journal, registration.spec, registration.stepper, worker.group, fingerprints)
        run = _Run(worker.run_folder, journal_keys(registration.filesystem, worker.run_folder))
        self._runs.pop(registration.run_name, None)
        self._services[address], self._runs[registration.run_name] = service, run

    async def compare(self, worker: WorkerId, fingerprints: Fingerprints) -> None:
        with self._service(worker) as service:
            service.compare(worker.rank, fingerprints)

    async def restore(self, worker: WorkerId, branch: int, state: Any, accept: Collection[str]) -> Position:
        with self._service(worker) as service:
            return service.restore(branch, state, accept)

    async def position(self, worker: WorkerId, branch: int, step: int) -> Position:
        with self._service(worker) as service:
            return service.position(branch, step)

    async def start_of(self, worker: WorkerId, branch: int, epoch: int) -> Position:
        with self._service(worker) as service:
            return service.start_of(branch, epoch)

    async def state(self, worker: WorkerId, branch: int, step: int) -> dict[str, Any]:
        with self._service(worker) as service:
            return service.state(branch, step)

    async def spec_and_timeline(self, worker: WorkerId, branch: int) -> bytes:
        """For `unpickle_with`, since the worker has the stepper already and that may be large."""
        with self._service(worker) as service:
            spec, timeline = service.spec_and_timeline(branch)
            return pickle_without(timeline.stepper, (spec, timeline))

    async def note(self, worker: WorkerId, step: int, waited: float) -> None:
        with self._service(worker) as service:
            service.note(worker.rank, step, waited)

    async def lease(
        self,
        worker: WorkerId,
        branch: int,
        step: int,
        progress: tuple[int, float] | None,
        count: int = 0,
        is_peek: bool = False,
    ) -> list[StepRange]:
        with self._service(worker) as service:
            if progress:
                service.note(worker.rank, *progress)
            return service.lease(branch, step, count, is_peek=is_peek)

    async def change(
        self, worker: WorkerId, branch: int, serial: int, step: int, request: Request | None, seconds: float
    ) -> tuple[int, Position]:
        """Wait until all ranks ask for the loop's next change."""
        with self._service(worker) as service:
            barrier = service.vote(branch, serial, worker.rank, step, request)
        if barrier.outcome is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._waiting.setdefault(barrier, asyncio.Event()).wait(), seconds)
        if barrier.outcome is None:
            service.give_up(branch, barrier, seconds)
        self._wake()
        if isinstance(barrier.outcome, Exception):
            raise barrier.outcome
        assert barrier.outcome is not None
        with self._service(worker) as service:
            return barrier.outcome, service.position(branch, step)

    async def names(self) -> list[str]:
        """What its runs may be found by."""
        return [name for name in (self._name, *self._runs) if name]

    async def runs(self) -> list[dict[str, Any]]:
        """A few figures on each of its runs. Until workers attach, there is one, with no dataset."""
        statuses = {(name, key): status for name, key, status in self._statuses()}
        found = {name: {key: statuses.get((name, key)) for key in run.keys} for name, run in self._runs.items()}
        return [summary_of(name, self._name, plans) for name, plans in found.items()] or [summary_of(None, self._name)]

    async def steer(self, name: str | None, key: str | None, request_id: str, request: Request) -> int:
        address = self._address(name, key)
        if not (key or address[1] == _USUAL_KEY or self._services[address].has_resumed):
            # The plan that is meant may be one that the workers have yet to open.
            raise NotReadyError(f"its workers have opened only {address[1]!r}, for evaluation: pass that as the key")
        with self._from_outside(address) as service:
            return service.steer(request_id, request)

    async def status(self, name: str | None, key: str | None) -> dict[str, Any]:
        address = self._address(name, key)
        with self._from_outside(address) as service:
            return {"key": address[1], **service.status()}

    def _statuses(self) -> list[tuple[str, str, dict[str, Any]]]:
        """The run's name, the key and the status of each plan that is in use."""
        found = []
        for name, run in self._runs.items():
            for key in run.keys:
                if service := self._services.get((run.folder, key)):
                    # A plan that cannot go on says so to its workers.
                    with suppress(ValueError, StillPlanningError), planning_for(_PLANNING_SECONDS):
                        found.append((name, key, service.status()))
        return found

    def _address(self, name: str | None, key: str | None) -> tuple[str, str]:
        """The service that someone outside means: by default "train", or else the only one."""
        if name in (None, self._name) and name not in self._runs:
            name = next(reversed(self._runs), None)
        if name is None or name not in self._runs:
            raise NotReadyError("its workers have opened no plan")
        folder, keys = self._runs[name]
        key = key or (keys[0] if len(keys) == 1 else _USUAL_KEY)
        if key not in keys:
            raise NotReadyError(f"its workers have opened {keys}, and not {key!r}")
        if (folder, key) not in self._services:
            raise NotReadyError(f"its workers have not used {key!r} since the coordinator last started")
        return folder, key

    @contextmanager
    def _service(self, worker: WorkerId) -> Iterator[PlanService]:
        service = self._services.get((worker.run_folder, worker.key))
        if service is None or worker.group.began > service.group.began:
            raise UnknownWorkerError("it was restarted")
        service.admit(worker.group)
        with self._guarded((worker.run_folder, worker.key), UnknownWorkerError):
            yield service

    @contextmanager
    def _from_outside(self, address: tuple[str, str]) -> Iterator[PlanService]:
        try:
            with self._guarded(address, NotReadyError) as service:
                yield service
        except StillPlanningError as error:
            raise NotReadyError(str(error)) from None

    @contextmanager
    def _guarded(self, address: tuple[str, str], try_again: type[Exception]) -> Iterator[PlanService]:
        try:
            with planning_for(_PLANNING_SECONDS):
                yield self._services[address]
        except OSError as error:
            # The entry may have been stored all the same, so only the journal knows where things stand.
            cause = f"the journal in {address[0]} cannot be written ({error})"
            self._close(address, UnknownWorkerError(cause))
            raise try_again(cause) from error

    def _close(self, address: tuple[str, str], reason: Exception) -> None:
        if service := self._services.pop(address, None):
            service.close(reason)
            self._wake()

    def _wake(self) -> None:
        for barrier in [barrier for barrier in self._waiting if barrier.outcome is not None]:
            self._waiting.pop(barrier).set()
