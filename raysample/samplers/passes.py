"""Counts a dataset's passes in shared memory, so that loader workers know theirs even when they start afresh."""

import os
import weakref
from typing import Any

import torch
from torch.utils.data import get_worker_info

_SLOTS = 512
_counters: "weakref.WeakSet[PassCounter]" = weakref.WeakSet()


class PassCounter:
    """Of V workers, w writes only the slots w, w + V, ... So none needs a lock, and between passes all agree.

    A process shares the memory with its loader workers only. Any other that receives it, as the ranks of `mp.spawn`
    do, takes a copy before it uses it or hands it on.
    """

    def __init__(self) -> None:
        self.__setstate__((torch.zeros((2, _SLOTS), dtype=torch.int64, device="cpu"), os.getpid()))

    def __getstate__(self) -> tuple[torch.Tensor, int]:
        return self._own(), self._owner

    def __setstate__(self, state: tuple[Any, int]) -> None:
        self._slots: torch.Tensor = state[0].share_memory_()
        self._owner = state[1]
        _counters.add(self)

    def upcoming(self, worker: int = 0) -> int:
        """The number of the next pass."""
        return int(self._own()[0, worker])

    def unfinished(self) -> bool:
        """Whether some worker has not reached the end of the latest pass."""
        return bool(self._own()[1].any())

    def set(self, number: int, worker: int = 0, workers: int = 0, *, reading: bool = False) -> None:
        if workers > _SLOTS:
            raise ValueError(f"ConcatDataset supports up to {_SLOTS} loader workers, but num_workers={workers}.")
        mine = self._own().numpy()[:, worker :: max(workers, 1)]
        mine[0], mine[1] = number, reading and workers > 0

    def _own(self) -> torch.Tensor:
        if self._owner != os.getpid() and get_worker_info() is None:
            self.__setstate__((self._slots.clone(), os.getpid()))
        return self._slots


def _own_all() -> None:
    for counter in list(_counters):
        counter._own()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_own_all)
