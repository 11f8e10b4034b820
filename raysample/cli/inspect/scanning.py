"""Goes through many steps of a plan, with a progress bar and a limit on the work."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

import raysample as rs
from raysample._arrays import Ints
from raysample.batching.batch import Batch
from raysample.batching.sharding import RankSlice
from raysample.batching.stepper import StepState
from raysample.cli import terminal
from raysample.cli.inspect.stored_sampler import StoredSampler
from raysample.plan.lease import StepRange, expand, lease
from raysample.plan.plan import compiled_of

MOST_DRAWS = 200_000_000
"""The most rows that one question works out."""
MOST_STRETCHES = 100_000
"""The most epochs, windows and changes that one question goes through."""


@dataclass
class Scan:
    """The steps of a range that are not skipped. After a pass over them, `end` is how far it got."""

    plan: rs.Plan
    steps: range
    end: int = 0
    _draws: int = 0

    def ranges(self, cuts: int = 1) -> Iterator[StepRange]:
        """Stretches under one step state each, none of which crosses a multiple of `cuts` steps from the start."""
        timeline, step, stop = compiled_of(self.plan).timeline, self.steps.start, self.steps.stop
        reach(self.plan, step)
        for _ in range(MOST_STRETCHES):
            self.end = step = min(timeline.unskipped(step)[0], stop)
            if step == stop or self._draws >= MOST_DRAWS:
                return
            limit = min(stop, timeline.stretch(step)[1], step + cuts - (step - self.steps.start) % cuts)
            leased = lease(timeline, step, int(min(limit, timeline.unskipped(step)[1])) - step)[0]
            yield leased
            if self._draws < MOST_DRAWS:
                self.end = leased.steps.stop
            step = self.end

    def rows(self, leased: StepRange) -> Iterator[tuple[range, RankSlice]]:
        """The global batches of a run, some steps at a time."""
        for steps, rank_slice in expand(compiled_of(self.plan).stepper, leased, 0, 1):
            self.end, self._draws = steps.stop, self._draws + len(rank_slice.rows)
            yield steps, rank_slice
            if self._draws >= MOST_DRAWS:
                return

    def chunks(self) -> Iterator[tuple[range, Batch, Ints]]:
        """Some steps at a time: their rows without the excluded ones, and where each step's rows end among those."""
        for leased in self.ranges(len(self.steps)):
            for steps, rank_slice in self.rows(leased):
                rows, ends = rank_slice.rows, np.cumsum(rank_slice.sizes)
                if leased.exclusions:
                    step_of_row = np.repeat(np.arange(steps.start, steps.stop), rank_slice.sizes)
                    kept = np.flatnonzero(~leased.exclusions.mask(self.plan.names, rows, step_of_row))
                    rows, ends = rows.take(kept), np.searchsorted(kept, ends)
                yield steps, rows, ends

    def batches(self) -> Iterator[tuple[int, Batch]]:
        for steps, rows, ends in self.chunks():
            for step, (start, end) in zip(steps, pairwise([0, *ends.tolist()]), strict=True):
                yield step, rows.take(slice(start, end))


def is_windowed(plan: rs.Plan) -> bool:
    return compiled_of(plan).stepper.batcher is not None


def is_ported(plan: rs.Plan) -> bool:
    return StoredSampler.of(compiled_of(plan).spec) is not None


def has_lengths(plan: rs.Plan) -> bool:
    return compiled_of(plan).stepper.lengths is not None


def reach(plan: rs.Plan, step: int) -> StepState:
    """The step state of a step. Every window before it has to be planned first, and a sampler may run every epoch."""
    timeline = compiled_of(plan).timeline
    compiled_of(plan).checked_step(step)
    if is_ported(plan):
        settings = compiled_of(plan).spec.settings
        if step >= (end := MOST_STRETCHES * int(settings.epoch_length // settings.batch)):
            raise _too_far(step, end)
    if is_windowed(plan) and step > (at := timeline.origin.step_state.step):
        with terminal.progress("planning windows", step) as tell:
            first = timeline.step_state(at)
            for windows in count():
                step_state, at = timeline.stretch(at)
                if at > step:
                    break
                drawn = (
                    (step_state.epoch - first.epoch) * step_state.settings.epoch_length
                    + step_state.offset
                    - first.offset
                )
                if windows >= MOST_STRETCHES or drawn >= MOST_DRAWS:
                    raise _too_far(step, at)
                tell(at)
    return timeline.step_state(step)


def _too_far(step: int, end: int) -> ValueError:
    return ValueError(f"step {step:,} is too far: within the limit on the work, the last is {end - 1:,}")


def window_starts(plan: rs.Plan, steps: Iterable[int], reached: int) -> dict[int, int]:
    """The first start of a window from each of these steps on, as far as the windows before step `reached` tell.

    Later steps are left out, because every window up to them would have to be planned.
    """
    timeline, starts, start = compiled_of(plan).timeline, {}, -1
    first, last = timeline.known_from(), timeline.stretch(reached - 1)[1]
    for step in sorted(steps):
        if first <= step <= last:
            starts[step] = start = start if step <= start else timeline.first_change_step(step)
    return starts


def epoch_steps(plan: rs.Plan) -> int | None:
    """The steps in the first epoch that is known in full, unless finding out is past the limit."""
    spec, timeline = compiled_of(plan).spec, compiled_of(plan).timeline
    window = spec.properties.get("window") or MOST_DRAWS
    if is_windowed(plan) and spec.settings.epoch_length > min(MOST_DRAWS, MOST_STRETCHES * window):
        return None
    step_state = timeline.step_state(timeline.known_from())
    with terminal.progress("counting an epoch's steps", None):
        return plan.steps_in_epoch(step_state.epoch + bool(step_state.offset))
