"""Iterable datasets as sources. Row i is the i-th item that an iterator yields on the rank that reads it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from raysample._arrays import Ints
from raysample._default_device import cpu_as_default
from raysample.sources.source import Reader, Source

_END = object()


@dataclass(frozen=True, eq=False)
class IterableSource(Source):
    data: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def open_reader(self) -> "_ForwardReader":
        return _ForwardReader(self.data)

    def count(self, most: int) -> int:
        """How many items this process gets, up to `most`. A dataset that shards itself yields fewer than its len()."""
        with cpu_as_default():
            return sum(1 for _ in itertools.islice(self.data, most))


class _ForwardReader(Reader):
    """Goes forward through one iterator, and starts another when it is asked for an earlier row."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._items: Iterator[Any] | None = None
        self._next = 0

    def fingerprint(self) -> None:
        return None

    def read(self, rows: Ints) -> list[Any]:
        if worker := get_worker_info():
            raise ValueError(
                f"iterable datasets under Ported are read in the training process, so num_workers={worker.num_workers} "
                "cannot be used: pass num_workers=0, or make the datasets map-style"
            )
        return [self._item(row) for row in rows.tolist()]

    def _item(self, row: int) -> Any:
        items, self._items = self._items, None  # If reading fails, the iterator's position is unknown.
        if items is None or row < self._next:
            items, self._next = iter(self._data), 0
        item = next(itertools.islice(items, row - self._next, None), _END)
        if item is _END:
            raise ValueError(
                f"a {type(self._data).__name__} ended before its item {row}, which it had yielded before: "
                "under Ported, every iter() of a dataset must give the same items"
            )
        self._items, self._next = items, row + 1
        return item
