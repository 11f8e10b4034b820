"""Shares what each rank found in a pass with all the others."""

import pickle
from typing import TypeVar

import torch
import torch.distributed as dist

from raysample.batching.sharding import RankSpec
from raysample.loading.collectives import gathered
from raysample.loading.meeting import AbsenceError, meet

_Found = TypeVar("_Found")


def require_group(rank_spec: RankSpec) -> None:
    """Refuse ranks that have no way to reach each other."""
    if rank_spec.world_size == 1:
        return
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"this loader is rank {rank_spec.rank} of {rank_spec.world_size}, "
            "and there is no process group to reach the others: "
            "call torch.distributed.init_process_group first, or pass world_size=1 to evaluate all rows here"
        )
    if dist.get_world_size() < rank_spec.world_size:
        raise RuntimeError(
            f"this loader is one of {rank_spec.world_size} ranks, but the job has {dist.get_world_size()} processes, "
            "so some rows would be left out: pass the job's world_size"
        )


def exchange(found: _Found, subject: str, rank_spec: RankSpec, timeout: float, device: torch.device) -> list[_Found]:
    """What each rank found, in rank order. Of processes that share a rank, the first counts.

    All must give the same `subject`, which says what they went through.
    """
    if rank_spec.world_size == 1:
        return [found]
    letter = pickle.dumps((rank_spec.rank, f"{subject} on {rank_spec.world_size} ranks", found))
    letters = [pickle.loads(each) for each in gathered(letter, _sizes(letter, timeout), device)]
    by_rank: dict[int, _Found] = {}
    for process, (rank, theirs, part) in enumerate(letters):
        if theirs != letters[0][1]:
            raise RuntimeError(
                f"process 0 ran {letters[0][1]}, and process {process} ran {theirs}: all must evaluate the same pass"
            )
        by_rank.setdefault(rank, part)
    if missing := sorted(set(range(rank_spec.world_size)) - set(by_rank)):
        raise RuntimeError(
            f"no process has rank {missing[0]} of {rank_spec.world_size}, so its rows were not evaluated"
        )
    return [by_rank[rank] for rank in range(rank_spec.world_size)]


def _sizes(letter: bytes, timeout: float) -> list[int]:
    """Of all letters. No process enters the collective unless all do: NCCL would end one that waited there in vain."""
    advice = "every process must call it, and a slow one needs a longer timeout"
    try:
        # A late process that joined the next evaluation would add the figures of an older model to it.
        return meet("evaluation", len(letter), timeout, late_joins_next=False)
    except AbsenceError as error:
        raise RuntimeError(
            f"waited up to {timeout:g} s for {error.absent} to finish the evaluation: {advice}"
        ) from None
    except RuntimeError as error:
        raise RuntimeError(f"the process that holds the job's store has left the evaluation: {advice}") from error
