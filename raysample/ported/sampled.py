"""The course of an index sampler or a batch sampler."""

import itertools
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field

import numpy as np

from raysample.batching.batch import Batch
from raysample.batching.course import Mark
from raysample.batching.dealing import Shares, shares_of
from raysample.ported.binding import Binding, is_known
from raysample.ported.epochs import EpochCourse, Recent, alike, draw_numbers
from raysample.ported.runs import Run, Runner, build, seeded_globals
from raysample.samplers import DistInfiniteBatchSampler


@dataclass(frozen=True)
class SampledCourse(EpochCourse):
    """A `Course`. A virtual rank whose batches have run out has an empty part of the step."""

    binding: Binding
    drop_last: bool
    endless: bool
    _runners: Recent[Runner] = field(default_factory=lambda: Recent(1), compare=False)
    # Two, because a loader prefetches from the next epoch while its loop may still look up steps of this one.
    _epochs: Recent[list[Run]] = field(default_factory=lambda: Recent(2), compare=False)

    @classmethod
    def of(cls, binding: Binding, seed: int, drop_last: bool) -> "SampledCourse":
        """Builds the sampler of every rank, so that whatever is wrong with one is said now."""
        steps, endless = (_declared if is_known(binding.cls) else _observed)(binding, seed, drop_last)
        if not steps:
            raise ValueError(
                f"{binding.cls.__name__} gives no batch of {binding.rank_batch} rows a rank from {binding.length:,} "
                "rows: use a smaller batch or fewer ranks, or keep the last batch"
            )
        return cls(binding.ranks, binding.rank_batch, steps, binding, drop_last, endless)

    def batch(self, mark: Mark, step: int) -> Batch:
        at = self._within(mark, step)
        parts = [rows[cuts[at] : cuts[at + 1]] if at + 1 < len(cuts) else rows[:0] for rows, cuts in self._runs(mark)]
        index = np.concatenate(parts, dtype=np.int64)
        if not len(index):
            raise ValueError(f"{self.binding.cls.__name__} gave every rank an empty batch at step {step}: skip those")
        cuts = (0, *itertools.accumulate(map(len, parts)))
        return Batch(index, np.zeros_like(index), draw_numbers(step, 0, len(index)), cuts=cuts)

    def shares(self, mark: Mark, steps: range, rank: int, world_size: int) -> Shares:
        return shares_of((self.batch(mark, step) for step in steps), rank, world_size)

    def shapes(self, mark: Mark, steps: range) -> Iterable[tuple[int, int]]:
        bounds = np.arange(len(steps) + 1) + self._within(mark, steps.start)
        return alike(steps, np.stack([np.diff(run.cuts.take(bounds, mode="clip")) for run in self._runs(mark)], 1))

    def _runs(self, mark: Mark) -> list[Run]:
        return self._epochs.get((mark.tuning.seed, mark.epoch), lambda: self._sample(mark.tuning.seed, mark.epoch))

    def _sample(self, seed: int, epoch: int) -> list[Run]:
        limit = self.steps if self.endless else None
        runs = self._runners.get(seed, lambda: Runner(self.binding, seed, self.drop_last, limit)).epoch(epoch)
        if (steps := max(run.steps for run in runs)) != self.steps:
            raise ValueError(
                f"{self.binding.cls.__name__} gave {steps} batches in epoch {epoch}, and {self.steps} in epoch 0: "
                "Ported needs equally many in every epoch, so pad or cut them to one number"
            )
        return runs


def _declared(binding: Binding, seed: int, drop_last: bool) -> tuple[int, bool]:
    """An epoch's steps, and whether the sampler is endless, by its own word."""
    made = [binding.build(rank, seed) for rank in range(binding.ranks)]
    length, endless = max(map(len, made)), made[0].endless
    if binding.cls is not DistInfiniteBatchSampler:
        return max(_batches(length, binding, drop_last), int(endless)), endless
    if drop_last and not made[0].filling:
        raise ValueError("DistInfiniteBatchSampler makes its own batches: omit drop_last, and pass filling=True")
    return length, endless


def _observed(binding: Binding, seed: int, drop_last: bool) -> tuple[int, bool]:
    """The same for a user's class, by running its first epoch. That is run twice, to see that it repeats."""
    sampler = build(binding, 0, seed)
    try:
        length = len(sampler) if isinstance(sampler, Sized) else None
    except (TypeError, NotImplementedError):
        length = None
    endless, steps = getattr(sampler, "endless", None), None
    with seeded_globals(seed, 0):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(0)
        stream = iter(sampler)
        yields_batches = bool(np.ndim(next(stream, 0)))
        if endless is None:
            beyond = 16 * binding.length if length is None else 2 * length
            endless = any(True for _ in itertools.islice(stream, beyond + 1000, None))
    if endless:
        rows = -(-binding.length // binding.ranks) if length is None else length
        steps = max(length if yields_batches and length else _batches(rows, binding, drop_last), 1)
    first, second = (Runner(binding, seed, drop_last, steps).epoch(0) for _ in range(2))
    if not all(map(np.array_equal, itertools.chain(*first), itertools.chain(*second))):
        raise ValueError(
            f"{binding.cls.__name__} gave other rows when it was built again, so workers would not agree: "
            "give it an argument called seed, and draw everything from that and the epoch"
        )
    return max(run.steps for run in first), bool(endless)


def _batches(rows: int, binding: Binding, drop_last: bool) -> int:
    return rows // binding.rank_batch if drop_last else -(-rows // binding.rank_batch)
