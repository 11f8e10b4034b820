"""Steps made by regrouping the draws of a window by their lengths."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from raysample._arrays import Ints
from raysample.batching import drawing
from raysample.batching.batch import Batch
from raysample.batching.course import Mark, Tuning
from raysample.batching.dealing import Shares, shares_of
from raysample.batching.lengths import Lengths
from raysample.order.permutation import permute
from raysample.order.seeds import derive
from raysample.order.stream import Stream

_WINDOWS_KEPT = 3


class Grouping(Protocol):
    """A rule that makes steps of a window's draws."""

    def check(self, size: int | float) -> None:
        """Raise ValueError if steps of this size cannot be made."""

    def group(self, draws: Batch, size: int | float, *, by_source: bool) -> tuple[Batch, Ints]:
        """The draws, step after step, and the cuts between steps, from 0 to the end. They come in a random order."""


class _Window(NamedTuple):
    mark: Mark
    rows: Batch
    bounds: Ints
    order: Ints


@dataclass(frozen=True)
class WindowedCourse:
    """A `Course`. Its offsets count draws, and its marks stand between windows."""

    stream: Stream
    lengths: Lengths
    grouping: Grouping
    most_draws: int
    one_source_per_step: bool = False
    _recent: list[_Window] = field(default_factory=list, init=False, repr=False, compare=False)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.stream, self.lengths, self.grouping, self.most_draws, self.one_source_per_step)

    def start(self, tuning: Tuning) -> Mark:
        return drawing.opening(tuning)

    def check(self, tuning: Tuning) -> None:
        self.grouping.check(tuning.batch)

    def retuned(self, mark: Mark, tuning: Tuning) -> Mark:
        return drawing.retuned(mark, tuning)

    def window(self, mark: Mark) -> int:
        return len(self._planned(mark).order)

    def advance(self, mark: Mark, step: int) -> Mark:
        if step == mark.step or step < mark.step + self.window(mark):
            return mark
        draws = self._draws(mark)
        epochs, offset = divmod(mark.offset + draws, mark.tuning.epoch_length)
        return Mark(step, mark.epoch + epochs, offset, mark.tuning, mark.blend and mark.blend.after(draws))

    def toward(self, mark: Mark, epoch: int) -> int:
        return mark.step + self.window(mark)

    def batch(self, mark: Mark, step: int) -> Batch:
        window = self._planned(mark)
        chosen = window.order[step - mark.step]
        return window.rows.take(np.arange(window.bounds[chosen], window.bounds[chosen + 1]))

    def shares(self, mark: Mark, steps: range, rank: int, world_size: int) -> Shares:
        return shares_of((self.batch(mark, step) for step in steps), rank, world_size)

    def shapes(self, mark: Mark, steps: range) -> Iterable[tuple[int, int]]:
        return ((step, 1) for step in steps)

    def _draws(self, mark: Mark) -> int:
        """The rest of the epoch is cut evenly, because a small last window would be grouped badly."""
        left = mark.tuning.epoch_length - mark.offset
        windows = -(-left // self.most_draws)
        return -(-left // windows)

    def _planned(self, mark: Mark) -> _Window:
        for window in tuple(self._recent):
            if window.mark == mark:
                return window
        count = self._draws(mark)
        key = derive(mark.tuning.seed, "window", mark.epoch, mark.offset)
        draws = drawing.draw(self.stream, mark, permute(np.arange(count), count, derive(key, "draws")))
        draws = replace(draws, length=self.lengths.of(draws.source, draws.index))
        rows, bounds = self.grouping.group(draws, mark.tuning.batch, by_source=self.one_source_per_step)
        steps = len(bounds) - 1
        window = _Window(mark, rows, bounds, permute(np.arange(steps), steps, derive(key, "steps")))
        self._recent[:] = [window, *self._recent[: _WINDOWS_KEPT - 1]]
        return window
