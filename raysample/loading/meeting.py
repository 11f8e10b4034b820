"""Has all processes of a `torch.distributed` job meet in the job's key-value store.

A collective could neither name a missing process nor be used again after it had timed out, and some processes might see
it succeed while others see it fail.
"""

import io
import pickle
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from raysample._checks import brief

_Note = TypeVar("_Note")
_HELD, _VOID = b"held", b"void"
_PROCESS = uuid.uuid4().hex.encode()


class AbsenceError(RuntimeError):
    """A meeting was given up."""

    def __init__(self, ranks: list[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks
        """Those that have not come. It is empty if the last came too late."""
        self.absent = f"the processes {brief(ranks)}" if ranks else "a process that came too late"


def job_store() -> Any:
    """The key-value store of the job's process group, or None if there is no group."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.distributed_c10d._get_default_store()  # torch 2.6 has no public way to it.


def attempt_store() -> Any:
    """A part of that store for the job's present processes: torchrun keeps the store when it restarts them.

    A process that finds its rank taken by an earlier one opens the next part.
    """
    store, rank = job_store(), dist.get_rank()
    latest = f"raysample/{dist.get_world_size()}-ranks"
    number = store.compare_set(latest, "", "0").decode()
    while store.compare_set(f"{latest}/{number}/rank-{rank}", "", _PROCESS) != _PROCESS:
        number = store.compare_set(latest, number, str(int(number) + 1)).decode()
    return dist.PrefixStore(f"{latest}/{number}", store)  # type: ignore[attr-defined]


def meet(purpose: str, note: _Note, seconds: float, *, late_joins_next: bool) -> list[_Note]:
    """The small note of each process, in rank order. Either all get them, or all that came get an `AbsenceError`.

    A process that comes to a meeting which was given up gets that error too, unless it is to join the next one.
    """
    rank, size, limit = dist.get_rank(), dist.get_world_size(), timedelta(seconds=seconds)
    place = _next_place(purpose, rank)
    while late_joins_next and place.check(["outcome"]):
        place = _next_place(purpose, rank)
    place.append("notes", pickle.dumps((rank, note)))
    if place.add("come", 1) == size:
        place.compare_set("outcome", "", _HELD)
    with suppress(RuntimeError):
        place.wait(["outcome"], limit)
    # The first outcome stands, so that no process goes on from a meeting that another has given up on.
    outcome = place.compare_set("outcome", "", _VOID)
    notes = _unpickled(place.get("notes"))
    if outcome == _VOID:
        raise AbsenceError([other for other in range(size) if other not in notes])
    _leave(place, rank, size, limit)
    return [notes[other] for other in range(size)]


def _next_place(purpose: str, rank: int) -> Any:
    store = attempt_store()
    number = store.add(f"{purpose}-turn-{rank}", 1)
    return dist.PrefixStore(f"{purpose}-{number}", store)  # type: ignore[attr-defined]


def _unpickled(content: bytes) -> dict[int, Any]:
    stream, notes = io.BytesIO(content), []
    while stream.tell() < len(content):
        notes.append(pickle.load(stream))
    return dict(notes)


def _leave(place: Any, rank: int, size: int, limit: timedelta) -> None:
    """Rank 0 may host the store, so it leaves last, and clears the keys away."""
    if place.add("gone", 1) == size:
        place.set("empty", "")
    if rank == 0:
        with suppress(RuntimeError):  # The meeting was held, whatever has become of the others.
            place.wait(["empty"], limit)
            for key in ("notes", "come", "outcome", "gone", "empty"):
                place.delete_key(key)
