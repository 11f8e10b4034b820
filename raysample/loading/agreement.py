"""Agrees on a change between the ranks of a `torch.distributed` job."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from raysample.plan.changes import Request, require_one_step


class Agreement:
    def __init__(self, world_size: int) -> None:
        self._is_alone = world_size == 1
        self._group: Any = None

    def reach(self, request: Request, step: int, timeout: float) -> Request:
        """Rank 0's request. Without a process group there is no way to ask, and each rank keeps its own."""
        if self._is_alone or not (dist.is_available() and dist.is_initialized()):
            return request
        limit = timedelta(seconds=timeout)
        votes: list[Any] = [None] * dist.get_world_size()
        try:
            # A group of its own stays out of the way of the model's collectives, and gloo can name a missing rank.
            self._group = self._group or dist.new_group(backend="gloo", timeout=limit)
            dist.monitored_barrier(self._group, limit, wait_all_ranks=True)
            dist.all_gather_object(votes, (step, request if dist.get_rank() == 0 else None), self._group)
        except RuntimeError as error:
            raise RuntimeError(
                f"waited up to {timeout:g} s for all ranks to make the change at step {step}; "
                f"every rank must call it ({error})"
            ) from error
        require_one_step({rank: vote[0] for rank, vote in enumerate(votes)})
        agreed: Request = votes[0][1]
        return agreed
