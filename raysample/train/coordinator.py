"""The coordinator: one Ray actor for a run, with a desk for each of its plans."""

import asyncio
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from raysample.batching.course import Course
from raysample.plan.changes import Request
from raysample.plan.lease import Position, Run
from raysample.plan.state import Fingerprints
from raysample.train.desk import Desk, Group, NotReadyError
from raysample.train.journal import Journal

NAMESPACE = "raysample"


class Seat(NamedTuple):
    """Who calls."""

    run_folder: str
    key: str
    group: Group
    rank: int


class Papers(NamedTuple):
    """What a desk is built from."""

    run_name: str
    filesystem: Any
    sealed_rules: bytes
    course: Course


class UnknownSeatError(RuntimeError):
    """The coordinator has no desk for the caller, because it is new or was restarted. The caller brings the papers."""


class Coordinator:
    """It keeps nothing that the workers and the journal cannot give it again, so Ray may restart it at any moment."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._desks: dict[tuple[str, str], Desk] = {}
        self._run: tuple[str, str] | None = None
        """The name and the folder of the run that attached last."""
        self._decided: dict[int, asyncio.Event] = {}

    async def attach(self, seat: Seat, papers: Papers, fingerprints: Fingerprints) -> None:
        try:
            with self._desk(seat):
                return
        except UnknownSeatError:
            journal = Journal(papers.filesystem, seat.run_folder, seat.key)
        self._desks.pop((seat.run_folder, seat.key), None)
        desk = Desk(journal, pickle.loads(papers.sealed_rules), papers.course, seat.group, fingerprints)
        self._desks[seat.run_folder, seat.key] = desk
        self._run = papers.run_name, seat.run_folder

    async def ask(self, seat: Seat, method: str, *arguments: Any) -> Any:
        """Call a method of the caller's desk."""
        with self._desk(seat) as desk:
            return getattr(desk, method)(*arguments)

    async def lease(self, seat: Seat, branch: int, step: int, progress: tuple[int, float] | None) -> list[Run]:
        with self._desk(seat) as desk:
            if progress:
                desk.note(seat.rank, *progress)
            return desk.lease(branch, step)

    async def change(
        self, seat: Seat, branch: int, serial: int, step: int, request: Request | None, seconds: float
    ) -> tuple[int, Position]:
        """Wait until all ranks ask for the loop's next change."""
        with self._desk(seat) as desk:
            ballot = desk.vote(branch, serial, seat.rank, step, request)
        decided = self._decided.setdefault(id(ballot), asyncio.Event())
        if ballot.outcome is None:
            try:
                await asyncio.wait_for(decided.wait(), seconds)
            except TimeoutError:
                if ballot.outcome is None:
                    desk.give_up(branch, ballot, seconds)
        self._decided.pop(id(ballot), decided).set()
        if isinstance(ballot.outcome, Exception):
            raise ballot.outcome
        assert ballot.outcome is not None
        with self._desk(seat) as desk:
            return ballot.outcome, desk.position(branch, step)

    async def names(self) -> list[str]:
        """What this run may be found by."""
        return [name for name in (self._name, self._run and self._run[0]) if name]

    async def steer(self, key: str | None, ticket: str, request: Request) -> int:
        with self._guarded(self._address(key)) as desk:
            return desk.steer(ticket, request)

    async def status(self, key: str | None) -> dict[str, Any]:
        address = self._address(key)
        return {"key": address[1], **self._desks[address].status()}

    def _address(self, key: str | None) -> tuple[str, str]:
        """The desk that someone outside means: by default the only one, or else "train"."""
        folder = self._run[1] if self._run else ""
        keys = sorted(found for place, found in self._desks if place == folder)
        key = key or (keys[0] if len(keys) == 1 else "train")
        if key not in keys:
            raise NotReadyError(f"its workers have opened {keys or 'no plan'}, and not {key!r}")
        return folder, key

    @contextmanager
    def _desk(self, seat: Seat) -> Iterator[Desk]:
        desk = self._desks.get((seat.run_folder, seat.key))
        if desk is None or seat.group.began > desk.group.began:
            raise UnknownSeatError
        desk.admit(seat.group)
        with self._guarded((seat.run_folder, seat.key)):
            yield desk

    @contextmanager
    def _guarded(self, address: tuple[str, str]) -> Iterator[Desk]:
        try:
            yield self._desks[address]
        except OSError as error:
            # The entry may have been stored all the same, so only the journal knows where things stand.
            del self._desks[address]
            raise RuntimeError(f"the coordinator could not write its journal in {address[0]}: {error}") from error
