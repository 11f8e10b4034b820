"""Keeps batches under way, and starts again when the loop wants another than the next."""

import copy
import time
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import torch

from raysample._default_device import cpu_as_default
from raysample.loading.bad_rows import BadRows
from raysample.loading.batch_specs import BatchSpec, BatchSpecs, Cursor
from raysample.loading.executor import Executor, Start
from raysample.loading.in_flight import InFlight
from raysample.loading.read_ahead import ReadAhead
from raysample.loading.reader_set import ReaderSet
from raysample.loading.transfer import Transfer
from raysample.plan.lease import Position


class BatchPrefetcher:
    """One loader's batches on their way. It runs ahead of the loop, and has no say in where the loop stands."""

    def __init__(
        self,
        make_specs: Callable[..., BatchSpecs],
        readers: ReaderSet,
        read_ahead: ReadAhead,
        bad_rows: BadRows,
        executor: Executor,
        device: torch.device,
    ) -> None:
        self.seconds_waited, self._bad_rows, self._read_ahead = 0.0, bad_rows, read_ahead
        self._make_specs, self._readers, self._executor, self._device = make_specs, readers, executor, device
        self._transfer = Transfer(device)
        self._specs: BatchSpecs | None = None
        self._received: Iterator[tuple[BatchSpec, Any]] = iter(())
        self._next: Cursor | None = None
        """The micro-batch that is first among those under way, if they are still good."""
        self._yielded = 0
        self._peeked: tuple[BatchSpec, Any] | None = None

    def take(self, cursor: Cursor, repeat_from: Position | None) -> tuple[BatchSpec, Any]:
        """The micro-batch at `cursor`. After an error it may be asked for again."""
        began = time.perf_counter()
        try:
            with cpu_as_default():
                if cursor != self._next:
                    self._start(cursor, repeat_from)
                spec, batch = self._peeked or next(self._received)
            if spec.errors:
                self._bad_rows.require_few(spec)
        except BaseException as error:
            error.add_note(f"raysample was loading step {cursor.position.step}.")
            self.close()
            raise
        self._next, self._peeked = spec.after, None
        if spec.ends_epoch:
            self._read_ahead.end_epoch()
        self._yielded += 1
        self.seconds_waited += time.perf_counter() - began
        return spec, batch

    def peek(self, cursor: Cursor, repeat_from: Position | None) -> Any:
        """A copy of that micro-batch, which the next `take` gives as it was."""
        self._peeked, self._next = self.take(cursor, repeat_from), cursor
        self._yielded -= 1
        return copy.deepcopy(self._peeked[1])

    def discard(self, step: int = 0) -> None:
        """Forget all that is known of the steps from `step` on, and keep what was prefetched if none of it is."""
        if self._specs and not self._specs.renew(step):
            self._next = None

    def close(self) -> None:
        self._received, self._next, self._peeked = iter(()), None, None
        self._executor.close()

    def _start(self, cursor: Cursor, repeat_from: Position | None) -> None:
        self._specs, self._peeked = self._make_specs(cursor, self._read_ahead.expect, repeat_from), None
        specs = self._read_ahead.through(self._specs) if self._readers.reads_ahead else self._specs
        in_flight, start = InFlight(specs, self._readers, self._bad_rows), Start(cursor.position.step, self._yielded)
        batches = self._executor.run(in_flight.tasks(), self._device, start)
        self._received = self._transfer(map(in_flight.receive, repeat(batches)))
