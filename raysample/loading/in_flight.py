"""The micro-batches that an executor has been given, from their specs to their batches."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raysample.loading.bad_rows import BadRows
from raysample.loading.batch_specs import BatchSpec
from raysample.loading.fetching import Failures, FetchTask, Samples
from raysample.loading.reader_set import ReaderSet
from raysample.loading.token_counts import TokenCounter

_NO_BATCH = object()


@dataclass(slots=True)
class _MicroBatch:
    spec: BatchSpec
    batch: Any = _NO_BATCH
    samples: Samples | None = None
    """Those that an earlier try has made."""
    error: Exception | None = None


class InFlight:
    """Pairs each batch with its spec. One that comes back with bad rows is sent again without them.

    Only this process can do that: a substitute may lie in a source that subprocesses do not read.
    """

    def __init__(self, specs: Iterator[BatchSpec], readers: ReaderSet, bad_rows: BadRows) -> None:
        self._specs, self._readers, self._bad_rows = specs, readers, bad_rows
        self._counter = TokenCounter(readers.readers)
        self._in_order: deque[_MicroBatch] = deque()
        self._sent: deque[_MicroBatch | Exception] = deque()
        self._to_send_again: deque[_MicroBatch] = deque()

    def tasks(self) -> Iterator[FetchTask]:
        """For the executor. An error here waits its turn: the batches before it are good."""
        try:
            while True:
                if self._to_send_again:
                    each = self._to_send_again.popleft()
                else:
                    spec = next(self._specs)
                    each = _MicroBatch(self._bad_rows.without_excluded(spec) if spec.leased.exclusions else spec)
                    self._in_order.append(each)
                task = self._readers.task(each.spec.rows, each.spec.seed, each.samples)
                if self._counter.length:
                    each.spec = each.spec._replace(counts=self._counter(each.spec.rows))
                self._sent.append(each)
                yield task
        except Exception as error:
            self._sent.append(error)

    def receive(self, batches: Iterator[Any]) -> tuple[BatchSpec, Any]:
        """The next micro-batch, given what the executor makes of the tasks."""
        while not self._in_order or self._in_order[0].batch is _NO_BATCH:
            batch, each = next(batches, _NO_BATCH), self._sent.popleft()
            if isinstance(each, Exception):
                raise each
            if batch is _NO_BATCH:
                raise RuntimeError(f"the dataset or collate_fn raised StopIteration at step {each.spec.step}")
            if type(batch) is Failures:
                self._try_again(each, batch)
            else:
                each.batch = batch
        each = self._in_order.popleft()
        if each.error:
            raise each.error
        return each.spec, each.batch

    def _try_again(self, each: _MicroBatch, failures: Failures) -> None:
        try:
            each.spec, each.samples = self._bad_rows.without_failed(each.spec, failures.causes), failures.samples
            self._to_send_again.append(each)
        except RuntimeError as error:
            each.batch, each.error = None, error
