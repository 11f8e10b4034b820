"""Runs the virtual ranks' samplers, and keeps what each yields in an epoch as arrays."""

import array
import functools
import itertools
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from raysample._arrays import Array, Ints
from raysample._checks import brief
from raysample._default_device import cpu_as_default
from raysample._seeds import derive
from raysample.ported.binding import Binding
from raysample.samplers import DistInfiniteBatchSampler
from raysample.samplers.base import Port
from raysample.samplers.randperm import Indices, randperm
from raysample.sources.fingerprint import digest
from raysample.sources.generators import borrowed_generators

_WALK_COST = 8
"""About how many permutations can be drawn in the time that it takes to run an epoch."""


class RankBatches(NamedTuple):
    """One virtual rank's batches of an epoch."""

    rows: Array
    cuts: Ints
    """Where each batch starts in `rows`, and where the last ends."""

    @property
    def steps(self) -> int:
        return len(self.cuts) - 1


def steps_of(by_rank: list[RankBatches]) -> int:
    """An epoch lasts until the last rank's batches have run out."""
    return max(batches.steps for batches in by_rank)


class Runner:
    """One sampler for each virtual rank, driven as a training loop would.

    Args:
        endless_steps: The steps of an epoch, if the sampler is endless.
        jumps: Whether it may go straight to a later epoch, instead of through all before it.
        expected: The digest that epoch 0 must have. That epoch is then run whenever the samplers are built.
    """

    def __init__(
        self,
        binding: Binding,
        seed: int,
        drop_last: bool,
        endless_steps: int | None,
        *,
        jumps: bool = False,
        expected: str | None = None,
    ) -> None:
        self._jumps, self._expected = jumps, expected
        self._binding, self._seed, self._drop_last, self._endless_steps = binding, seed, drop_last, endless_steps
        self._drawn: dict[tuple[int, int, bytes], tuple[Indices, torch.Tensor]] = {}
        self._samplers: list[Any] = []
        self._streams: list[Iterator[Any] | None] = []
        self._next_epoch = 0

    def epoch(self, epoch: int) -> list[RankBatches]:
        try:
            if not self._samplers or epoch < self._next_epoch:
                self._restart()
            while True:
                must_verify = self._expected is not None and self._next_epoch == 0
                if self._jumps and epoch != self._next_epoch and not must_verify:
                    self._jump(epoch)
                by_rank = [self._batches_of(rank) for rank in range(self._binding.ranks)]
                self._drawn.clear()
                if must_verify:
                    self._verify(by_rank)
                self._next_epoch += 1
                if self._next_epoch > epoch:
                    return by_rank
        except BaseException:
            self._samplers = []  # Some ranks have moved on, and others have not.
            raise

    def _restart(self) -> None:
        self._samplers = [build(self._binding, rank, self._seed) for rank in range(self._binding.ranks)]
        self._streams, self._next_epoch = [None] * len(self._samplers), 0
        for sampler in self._samplers:
            if isinstance(sampler, Port):
                sampler._permute = functools.partial(_shared_randperm, self._drawn)

    def _verify(self, by_rank: list[RankBatches]) -> None:
        if (found := digest(by_rank)) != self._expected:
            raise ValueError(
                f"{self._binding.cls.__name__} gives other rows in this process than when the plan was built (epoch 0 "
                f"has the digest {found}, not {self._expected}), so workers would not agree. Likely causes: it asks "
                "torch.distributed or the environment for its rank (take rank and world_size as arguments instead); "
                "it goes through a set of strings or calls hash(), which follow PYTHONHASHSEED (use sorted()); or the "
                "data or files that it reads differ here (make them the same, and sort directory listings)"
            )

    def _jump(self, epoch: int) -> None:
        if self._endless_steps:  # Only a port is both endless and able to jump.
            yielded = epoch * self._endless_steps
            if self._binding.cls is not DistInfiniteBatchSampler:
                # These draw every permutation from the first again, so a short way is quicker to walk.
                if (epoch - self._next_epoch) * _WALK_COST < epoch and self._samplers[0].shuffle:
                    return
                yielded *= self._binding.rank_batch
            for sampler in self._samplers:
                sampler.load_state_dict(sampler._opening_state() | {"yielded": yielded})
        self._streams, self._next_epoch = [None] * len(self._samplers), epoch

    def _batches_of(self, rank: int) -> RankBatches:
        sampler, stream = self._samplers[rank], self._streams[rank]
        with seeded_globals(self._seed, self._next_epoch):
            if stream is None:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(self._next_epoch)
                stream = iter(sampler)
            self._streams[rank] = stream if self._endless_steps else None
            return collect(self._binding, stream, self._endless_steps, self._drop_last)


def build(binding: Binding, rank: int, seed: int) -> Any:
    with seeded_globals(seed, "build"):
        return binding.build(rank, seed)


@contextmanager
def seeded_globals(seed: int, purpose: int | str) -> Iterator[None]:
    """A sampler that draws from the global generators must draw the same on every worker, and leave them alone."""
    key = derive(seed, "ported", purpose)
    with borrowed_generators(), cpu_as_default():
        random.seed(key)
        np.random.seed(key % 2**32)
        torch.default_generator.manual_seed(key)
        yield


def collect(binding: Binding, stream: Iterator[Any], steps: int | None, drop_last: bool) -> RankBatches:
    """Reads `steps` batches, or all. A sampler yields either batches, or rows to batch as a DataLoader would."""
    size, head = binding.rank_batch, list(itertools.islice(stream, 1))
    stream, rows = itertools.chain(head, stream), array.array("i" if binding.length < 2**31 else "q")
    try:
        if head and np.ndim(head[0]):
            ends = [0]
            for batch in itertools.islice(stream, steps):
                rows.extend(map(operator.index, batch))
                ends.append(len(rows))
            cuts = np.array(ends)
            if drop_last and (np.diff(cuts) < size).any():
                raise ValueError(f"{binding.cls.__name__} makes its own batches, and some are short: omit drop_last")
        else:
            rows.extend(itertools.islice(stream, steps and steps * size))
            cuts = np.minimum(np.arange(0, len(rows) + (1 if drop_last else size), size), len(rows))
    except (TypeError, OverflowError) as error:
        raise ValueError(
            f"{binding.cls.__name__} must yield row numbers or lists of them, and began with {brief(head)}: {error}"
        ) from error
    batches = RankBatches(np.asarray(rows), cuts)
    for row in (batches.rows.min(), batches.rows.max()) if rows else ():
        if not 0 <= row < binding.length:
            raise ValueError(f"{binding.cls.__name__} yielded the row {row}, but the data has {binding.length:,} rows")
    return batches


def _shared_randperm(
    drawn: dict[tuple[int, int, bytes], tuple[Indices, torch.Tensor]], n: int, generator: torch.Generator, skipped: int
) -> Indices:
    """`randperm`, computed by the first rank whose generator is in this state."""
    key = n, skipped, generator.get_state().numpy().tobytes()
    if key not in drawn:
        drawn[key] = randperm(n, generator, skipped), generator.get_state()
    generator.set_state(drawn[key][1])
    return drawn[key][0]
