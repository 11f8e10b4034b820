"""Agrees on a change between the ranks of a `torch.distributed` job.

The ranks vote in the job's key-value store. A collective could neither name a missing rank nor be used again after it
had timed out, and some ranks might see it succeed while others see it fail.
"""

import pickle
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from raysample.plan.changes import Request, absence, require_one_step

_CARRIED, _VOID = b"carried", b"void"


def agreed(request: Request, step: int, seconds: float) -> Request:
    """Rank 0's request. Without a process group there is no way to ask, and each rank keeps its own."""
    if not (dist.is_available() and dist.is_initialized()):
        return request
    rank, size, limit = dist.get_rank(), dist.get_world_size(), timedelta(seconds=seconds)
    ballot = _next_ballot(dist.distributed_c10d._get_default_store(), rank)  # torch 2.6 has no public way to it.
    if rank == 0:
        ballot.set("request", pickle.dumps(request))
    ballot.append("votes", f"{rank}:{step} ")
    if ballot.add("come", 1) == size:
        ballot.compare_set("outcome", "", _CARRIED)
    with suppress(RuntimeError):
        ballot.wait(["outcome"], limit)
    # The first outcome stands, so that no rank goes on with a change that another has given up on.
    outcome = ballot.compare_set("outcome", "", _VOID)
    steps = {int(voter): int(at) for voter, at in (vote.split(b":") for vote in ballot.get("votes").split())}
    if outcome == _VOID:
        raise absence([other for other in range(size) if other not in steps], step, seconds)
    first: Request = pickle.loads(ballot.get("request"))
    _leave(ballot, rank, size, limit)
    require_one_step(steps)
    return first


def _next_ballot(store: Any, rank: int) -> Any:
    """The first that this rank has not voted in, and that the others have not given up."""
    while True:
        number = store.add(f"raysample/turn-{rank}", 1)
        ballot = dist.PrefixStore(f"raysample/ballot-{number}", store)  # type: ignore[attr-defined]
        if not ballot.check(["outcome"]):
            return ballot


def _leave(ballot: Any, rank: int, size: int, limit: timedelta) -> None:
    """Rank 0 may host the store, so it leaves last, and clears the ballot away."""
    if ballot.add("gone", 1) == size:
        ballot.set("empty", "")
    if rank == 0:
        with suppress(RuntimeError):  # The change is made, whatever has become of the others.
            ballot.wait(["empty"], limit)
            for key in ("request", "votes", "come", "outcome", "gone", "empty"):
                ballot.delete_key(key)
