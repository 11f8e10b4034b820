"""Steps of a fixed number of rows. Any step is found in closed form, and a rank computes its own rows only."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raysample._checks import whole
from raysample.batching import drawing
from raysample.batching.batch import Batch
from raysample.batching.course import Mark, Tuning
from raysample.batching.dealing import Shares, even_slice
from raysample.order.seeds import derive, derive_each
from raysample.order.stream import Stream

LARGEST_BATCH = 2**24


@dataclass(frozen=True)
class FixedCourse:
    """A `Course`. Its offsets count draws."""

    stream: Stream
    drop_last: bool
    one_source_per_step: bool = False

    def start(self, tuning: Tuning) -> Mark:
        return drawing.opening(tuning, self._stride(tuning))

    def check(self, tuning: Tuning) -> None:
        batch = whole("batch", tuning.batch, 1, LARGEST_BATCH)
        if self.drop_last and batch > tuning.epoch_length:
            raise ValueError(
                f"with drop_last, a batch of {batch:,} leaves no step in an epoch of {tuning.epoch_length:,} rows: "
                "use a smaller batch, or keep the last one"
            )

    def retuned(self, mark: Mark, tuning: Tuning) -> Mark:
        least = int(tuning.batch) if self.drop_last else 1
        return drawing.retuned(mark, tuning, stride=self._stride(tuning), least=least)

    def window(self, mark: Mark) -> None:
        return None

    def advance(self, mark: Mark, step: int) -> Mark:
        if step == mark.step:
            return mark
        batch, length = int(mark.tuning.batch), mark.tuning.epoch_length
        steps_left, draws_left = self._cut(length - mark.offset, batch)
        ahead = step - mark.step
        if ahead < steps_left:
            epoch, offset, drawn = mark.epoch, mark.offset + ahead * batch, ahead * batch
        else:
            steps, draws = self._cut(length, batch)
            epochs, ahead = divmod(ahead - steps_left, steps)
            epoch, offset, drawn = mark.epoch + 1 + epochs, ahead * batch, draws_left + epochs * draws + ahead * batch
        return Mark(step, epoch, offset, mark.tuning, mark.blend and mark.blend.after(drawn // mark.blend.stride))

    def toward(self, mark: Mark, epoch: int) -> int:
        batch, length = int(mark.tuning.batch), mark.tuning.epoch_length
        rest, full = self._cut(length - mark.offset, batch)[0], self._cut(length, batch)[0]
        return mark.step + rest + (epoch - mark.epoch - 1) * full

    def batch(self, mark: Mark, step: int) -> Batch:
        return self.shares(mark, range(step, step + 1), 0, 1).rows

    def shares(self, mark: Mark, steps: range, rank: int, world_size: int) -> Shares:
        mark = self.advance(mark, steps.start)
        batch = int(mark.tuning.batch)
        starts = np.arange(len(steps)) * batch
        sizes = np.full(len(steps), batch)
        if not self.one_source_per_step:
            sizes[-1] = min(batch, mark.tuning.epoch_length - mark.offset - int(starts[-1]))
        firsts, counts = even_slice(sizes, rank, world_size)
        held = np.maximum(counts, 1)
        firsts = np.where(counts, firsts, rank % sizes)
        ends = np.cumsum(held)
        ahead = np.arange(ends[-1])
        if mark.blend is None or self.one_source_per_step:
            ahead += np.repeat(starts + firsts - (ends - held), held)
        else:
            # A mix repeats a pattern, in which a rank with few rows might meet only one source: rotate each step.
            key = derive(mark.tuning.seed, "rotation", mark.epoch)
            turn = (derive_each(key, starts + mark.offset) % sizes.astype(np.uint64)).astype(np.int64)
            ahead += np.repeat((firsts + turn) % sizes - (ends - held), held)
            size = np.repeat(sizes, held)
            ahead += np.repeat(starts, held) - size * (ahead >= size)
        unknown: list[float] = [0] * len(steps)
        return Shares(drawing.draw(self.stream, mark, ahead), counts, -(-sizes // world_size), sizes, unknown, unknown)

    def shapes(self, mark: Mark, steps: range) -> Iterable[tuple[int, int]]:
        return (steps[0], len(steps) - 1), (steps[-1], 1)

    def _stride(self, tuning: Tuning) -> int:
        return int(tuning.batch) if self.one_source_per_step else 1

    def _cut(self, draws: int, batch: int) -> tuple[int, int]:
        """The steps that so many draws of an epoch make, and the draws that those steps use."""
        if self.drop_last:
            return draws // batch, draws // batch * batch
        steps = -(-draws // batch)
        return steps, steps * batch if self.one_source_per_step else draws
