"""Agrees on a change between the ranks of a `torch.distributed` job."""

import torch.distributed as dist

from raysample.loading.meeting import AbsenceError, job_store, meet
from raysample.plan.changes import Request, absence, require_one_step


def agreed(request: Request, step: int, seconds: float) -> Request:
    """The request that counts. Without a process group there is no way to ask, and each rank keeps its own."""
    if job_store() is None:
        return request
    counts = dist.get_rank() == 0 or request.excluded
    try:
        votes = meet("change", (step, [request] if counts else []), seconds, late_joins_next=True)
    except AbsenceError as error:
        raise absence(error.ranks, step, seconds) from None
    require_one_step({rank: at for rank, (at, _) in enumerate(votes)})
    first, *others = (each for _, requests in votes for each in requests)
    return first.joined_by(others)
