"""Reads a ticket's rows and collates them. This is the dataset of the loader's torch DataLoader."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raysample._arrays import Ints
from raysample.batching.batch import Batch
from raysample.loading.collation import Collation, Part
from raysample.sources.groups import group
from raysample.sources.source import Reader, RemoteReader, TableReader


class Job(NamedTuple):
    """What a DataLoader subprocess is sent."""

    rows: Batch
    seed: int
    ready: dict[int, Any]
    """For sources that only the training process can read: their rows, read already."""


@dataclass(frozen=True)
class Fetcher:
    names: tuple[str, ...]
    readers: tuple[Reader | None, ...]
    """None where the rows come with the job."""
    tables: frozenset[int]
    collation: Collation

    def __getitem__(self, job: Job) -> Any:
        groups, order = _by_source(job.rows, len(self.names))
        parts = []
        for source, where in groups:
            reader = self.readers[source]
            rows = job.ready[source] if reader is None else _read(reader, job.rows.index[where], self.collation)
            parts.append(Part(self.names[source], source in self.tables, rows))
        return self.collation(parts, order)

    def __reduce__(self) -> tuple[Any, ...]:
        """For spawned subprocesses. In a Ray worker, classes of the driver's script exist by value only."""
        fields = (self.names, self.readers, self.tables, self.collation)
        if (cloudpickle := sys.modules.get("ray.cloudpickle")) and sys.modules["ray"].is_initialized():
            return _unpickle, (cloudpickle.dumps(fields),)
        return Fetcher, fields


class Shelf:
    """A plan's open sources, in the training process."""

    def __init__(self, readers: Mapping[str, Reader], make_collation: Callable[[bool], Collation]) -> None:
        numbered = list(enumerate(readers.values()))
        self._remote = {source: reader for source, reader in numbered if isinstance(reader, RemoteReader)}
        tables = frozenset(source for source, reader in numbered if isinstance(reader, TableReader))
        local = tuple(None if source in self._remote else reader for source, reader in numbered)
        self.fetcher = Fetcher(tuple(readers), local, tables, make_collation(bool(tables)))

    def expect(self, rows: Batch) -> None:
        for source, where in self._remote_groups(rows):
            self._remote[source].expect(rows.index[where])

    def job(self, rows: Batch, seed: int) -> Job:
        collation = self.fetcher.collation
        ready = {
            source: _read(self._remote[source], rows.index[where], collation)
            for source, where in self._remote_groups(rows)
        }
        return Job(rows, seed, ready)

    def _remote_groups(self, rows: Batch) -> list[tuple[int, Any]]:
        groups = _by_source(rows, len(self.fetcher.names))[0] if self._remote else []
        return [(source, where) for source, where in groups if source in self._remote]


def _by_source(rows: Batch, sources: int) -> tuple[list[tuple[int, Any]], Ints | None]:
    """The positions of each source's rows, and the order that joins them again if there are several."""
    if sources == 1 or np.all(rows.source == rows.source[0]):
        return [(int(rows.source[0]), slice(None))], None
    return group(rows.source)


def _read(reader: Any, rows: Ints, collation: Collation) -> Any:
    return reader.read_arrow(rows) if collation.takes_arrow and hasattr(reader, "read_arrow") else reader.read(rows)


def _unpickle(payload: bytes) -> Fetcher:
    import pickle

    return Fetcher(*pickle.loads(payload))
