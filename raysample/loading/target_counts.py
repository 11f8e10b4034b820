"""`count_targets=True`: counts the labels of a whole step, on all ranks, before its first micro-batch is yielded."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from raysample._checks import brief
from raysample.batching.sharding import RankSpec
from raysample.loading.batch_specs import BatchSpec, Cursor, TargetCounts
from raysample.loading.collectives import summed
from raysample.loading.prefetch import BatchPrefetcher
from raysample.plan.lease import Position

_IGNORED = -100


class CountingPrefetcher(BatchPrefetcher):
    """Takes all micro-batches of a step at once.

    Args:
        groups: Process groups that together span the ranks. None stands for the whole job.
    """

    def __init__(self, rank_spec: RankSpec, groups: list[Any] | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._world_size, self._groups = rank_spec.world_size, groups
        self._held: deque[tuple[Cursor, BatchSpec, Any, int]] = deque()
        self._total = 0

    def take(self, cursor: Cursor, repeat_from: Position | None) -> tuple[BatchSpec, Any]:
        self._hold(cursor, repeat_from)
        if not cursor.part:
            self._total = self._over_ranks(sum(count for *_, count in self._held), cursor.position.step)
        _, spec, batch, count = self._held.popleft()
        return spec._replace(targets=TargetCounts(count, self._total)), batch

    def peek(self, cursor: Cursor, repeat_from: Position | None) -> Any:
        self._hold(cursor, repeat_from)
        return copy.deepcopy(self._held[0][2])

    def discard(self, step: int = 0) -> None:
        super().discard(step)
        if self._held and step <= max(self._held[-1][1].step, self._held[-1][1].after.position.step):
            self._held.clear()

    def close(self) -> None:
        super().close()
        self._held.clear()

    def _hold(self, cursor: Cursor, repeat_from: Position | None) -> None:
        """The micro-batches from `cursor` to the end of its step."""
        if self._held and self._held[0][0] == cursor:
            return
        held: deque[tuple[Cursor, BatchSpec, Any, int]] = deque()
        while not held or cursor.part:
            spec, batch = super().take(cursor, repeat_from)
            held.append((cursor, spec, *_counted(spec, batch)))
            cursor = spec.after
        self._held = held

    def _over_ranks(self, count: int, step: int) -> int:
        if self._world_size == 1:
            return count
        if not dist.is_initialized() or (self._groups is None and dist.get_world_size() % self._world_size):
            raise RuntimeError(
                f"count_targets=True adds up the labels of all {self._world_size} ranks, so it needs a process group "
                "in which each rank has as many processes: call torch.distributed.init_process_group first"
            )
        total, steps, processes = summed([count, step, 1], self._groups or [None], self._device)
        if steps != step * processes:
            raise RuntimeError(f"count_targets=True needs all ranks at one step, and not all are at step {step}")
        return total * self._world_size // processes


def _counted(spec: BatchSpec, batch: Any) -> tuple[Any, int]:
    """The batch and its real rows' targets. Filler without a target gets one, so that a mean over it is a number."""
    if not (isinstance(batch, Mapping) and "labels" in batch):
        found = f"the keys {brief(list(batch))}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(f"count_targets=True needs batches that are dicts with the key 'labels', and got {found}")
    labels = batch["labels"]
    if spec.real == len(spec.rows):
        return batch, _count(labels)
    if spec.real and len(labels) != len(spec.rows):
        raise ValueError("with equal_slices, count_targets=True needs labels with an entry for each row")
    if not spec.real and isinstance(labels, torch.Tensor) and labels.numel() and not _count(labels):
        (labels := labels.clone())[(-1,) * labels.ndim] = 0
        (batch := copy.copy(batch))["labels"] = labels  # type: ignore[index]
    return batch, _count(labels[: spec.real])


def _count(labels: Any) -> int:
    if isinstance(labels, list | tuple):
        return sum(map(_count, labels))
    tensor = labels if isinstance(labels, torch.Tensor) else torch.as_tensor(labels, device="cpu")
    return int((tensor != _IGNORED).sum())
