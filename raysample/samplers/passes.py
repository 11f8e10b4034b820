"""Counts a dataset's passes in shared memory, so that loader workers know theirs even when they start afresh."""

from typing import Any

import torch

_SLOTS = 512


class PassCounter:
    """Of V workers, w writes only the slots w, w + V, ... So none needs a lock, and between passes all agree."""

    def __init__(self) -> None:
        self.__setstate__({"_slots": torch.zeros((2, _SLOTS), dtype=torch.int64, device="cpu")})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned loader worker receives the same memory. Any other copy gets its own, and shares that.
        self._slots: torch.Tensor = state["_slots"].share_memory_()

    def upcoming(self, worker: int = 0) -> int:
        """The number of the next pass."""
        return int(self._slots[0, worker])

    def unfinished(self) -> bool:
        """Whether some worker has not reached the end of the latest pass."""
        return bool(self._slots[1].any())

    def set(self, number: int, worker: int = 0, workers: int = 0, *, reading: bool = False) -> None:
        if workers > _SLOTS:
            raise ValueError(f"ConcatDataset supports up to {_SLOTS} loader workers, but num_workers={workers}.")
        mine = self._slots.numpy()[:, worker :: max(workers, 1)]
        mine[0], mine[1] = number, reading and workers > 0
