"""Where this process stands in its job, and what its ranks must agree on."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist

from raysample._checks import whole
from raysample._process import job_rank_and_size, train_worker
from raysample._warnings import warn
from raysample.loading.meeting import AbsenceError, job_store, meet
from raysample.samplers import checks

_T = TypeVar("_T")
_virtual = ContextVar("virtual", default=False)


class Layout(NamedTuple):
    """One rank's place among nodes of equal size."""

    world_size: int
    rank: int
    local_size: int
    local_rank: int

    @property
    def nodes(self) -> int:
        return self.world_size // self.local_size

    @property
    def node(self) -> int:
        return self.rank // self.local_size


@contextlib.contextmanager
def virtual() -> Iterator[None]:
    """Samplers built in this block stand for other ranks than this process, so they call no collective."""
    token = _virtual.set(True)
    try:
        yield
    finally:
        _virtual.reset(token)


def world(size: int | None, rank: int | None, names: tuple[str, str] = ("num_replicas", "rank")) -> tuple[int, int]:
    """Returns the world size and the rank, checked, and taken from the job where they are None."""
    if size is None or rank is None:
        job_rank, job_size = job_rank_and_size()
        size, rank = job_size if size is None else size, job_rank if rank is None else rank
    size = whole(names[0], size, 1)
    return size, whole(names[1], rank, 0, size - 1)


def layout(size: int | None, rank: int | None, local_size: int | None, local_rank: int | None) -> Layout:
    """Like `world`, with the place in the node. A collective, if the ranks are those of the process group."""
    size, rank = world(size, rank)
    worker = train_worker()
    if local_size is None:
        local_size = worker.get_local_world_size() if worker else _variable(1, "LOCAL_SIZE", "LOCAL_WORLD_SIZE")
    # Ranks compare notes before any of them raises, which would leave the others waiting.
    ours = _has_group() and (size, rank) == (dist.get_world_size(), dist.get_rank())
    sizes = _gather(local_size) if ours else [local_size]
    local_size = whole("local_size", local_size, 1)
    if size % local_size or any(other != local_size for other in sizes):
        raise ValueError(
            f"This sampler needs nodes of equal size, but the {size} ranks have local_size {sizes}. Put the same "
            "number of ranks on each node, or use raysample.Ported, whose layout does not depend on the cluster."
        )
    if local_rank is None:
        local_rank = worker.get_local_rank() if worker else _variable(rank % local_size, "LOCAL_RANK")
    return Layout(size, rank, local_size, whole("local_rank", local_rank, 0, local_size - 1))


def ignore_node(local_rank: int | None, local_size: int | None) -> None:
    """For a sampler that takes these and has no use for them. `Ported` says so itself, and only once."""
    given = {"local_rank": local_rank or None, "local_size": None if local_size == 1 else local_size}
    if not _virtual.get():
        checks.no_effect(
            "this sampler's rows do not depend on a rank's place in its node: NodeDistributedSampler's do",
            **{name: value for name, value in given.items() if value is not None},
        )


def shared_seed(seed: int | None, must_agree: bool) -> int:
    """Returns `seed`, or else rank 0's draw from numpy's global generator. Every rank draws."""
    if seed is not None:
        return checks.torch_seed(seed)
    drawn = int(np.random.randint(2**31))
    if _has_group():
        return _gather(drawn)[0]
    if must_agree:
        problem = "With seed=None the ranks agree on a seed through torch.distributed, which is not initialised."
        remedy = "Pass a seed, or call init_process_group before building the sampler."
        if job_rank_and_size()[1] > 1:
            raise ValueError(f"{problem} {remedy}")
        warn(f"{problem} Ranks that draw different seeds repeat and miss rows. {remedy}")
    return drawn


def _variable(default: int, *names: str) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def _has_group() -> bool:
    return not _virtual.get() and dist.is_available() and dist.is_initialized()


def _gather(value: _T) -> list[_T]:
    """Through the store: NCCL would need each rank to have chosen its GPU, and gloo each host to know its address."""
    seconds = job_store().timeout.total_seconds()
    try:
        return meet("sampler", value, seconds, late_joins_next=False)
    except AbsenceError as error:
        raise RuntimeError(
            f"Waited {seconds:g} s for {error.absent} to build this sampler too. Every rank must build it."
        ) from None
