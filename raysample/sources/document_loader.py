"""Reads runs of any source's rows as documents."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from raysample._arrays import Array, Ints, split_by
from raysample._cache import LRUCache
from raysample._checks import brief, is_hugging_face
from raysample._default_device import cpu_as_default
from raysample.sources.block_source import BlockSource, load_table
from raysample.sources.columns import only_columns
from raysample.sources.documents import Documents, field_names
from raysample.sources.sequence import SequenceSource
from raysample.sources.source import Reader, Source, StoredLengths
from raysample.sources.table import ArrowReader
from raysample.sources.transform import Draws
from raysample.sources.views import SelectedView


@dataclass(frozen=True, eq=False)
class DocumentLoader:
    """It may be used on several threads. Where the source allows it, only the columns that matter are read."""

    source: Source
    column: str
    _readers: LRUCache[Reader] = field(default_factory=lambda: LRUCache(1))

    @property
    def reader(self) -> Reader:
        with self._readers.lock:
            return self._readers.get(os.getpid(), self.source.open_reader)

    @property
    def base(self) -> Source:
        """The source, or that of which it is a selection."""
        return self.source.source if isinstance(self.source, SelectedView) else self.source

    @cached_property
    def stored_lengths(self) -> StoredLengths | None:
        return self.base.stored_lengths(self.column)

    @property
    def fields(self) -> list[str] | None:
        """The columns to read, or None if only reading would tell."""
        schema = self.base.arrow_schema()
        return None if schema is None else field_names(schema.names, self.column)

    def load(self, first: int, end: int) -> Documents:
        """The rows from `first` up to `end`."""
        if isinstance(base := self.base, BlockSource):
            found = self._from_blocks(first, end, lambda block, _: load_table(base, block, self.fields))
        elif isinstance(base, SequenceSource) and is_hugging_face(base.data) and base.data.format["type"] != "custom":
            found = base.data.with_format("arrow")[self._base_rows(first, end).tolist()]
        else:
            found = self._read(np.arange(first, end))
        try:
            return Documents.of(found, self.column, first)
        except ValueError as error:
            if isinstance(base, BlockSource):
                blocks = [base.describe_block(block) for block, _ in self.by_block(first, end)[0]]
                error.add_note(f"raysample was reading the rows {first:,} to {end - 1:,}, from {brief(blocks, 2000)}.")
            raise

    def measure(self, first: int, end: int) -> tuple[Ints, bool]:
        """The lengths of those rows, and whether they have labels of their own."""
        if (stored := self.stored_lengths) is None:
            documents = self.load(first, end)
            return documents.lengths, documents.labels is not None
        groups, order = self.by_block(first, end)
        lengths = np.concatenate([stored.of_block(block)[rows] for block, rows in groups], dtype=np.int64)
        return lengths[order], self.fields != [self.column]

    def head(self, first: int, end: int, tokens: int) -> Documents:
        """With stored lengths: the first tokens of those rows."""
        stored, fields, lengths = self.stored_lengths, self.fields, self.measure(first, end)[0]
        assert stored and fields  # noqa: PT018
        lengths = lengths[: np.cumsum(lengths).searchsorted(tokens) + 1]
        found = self._from_blocks(first, first + len(lengths), partial(stored.first_rows, columns=fields))
        documents = Documents.of(found, self.column, first)
        if not np.array_equal(documents.lengths, lengths):
            raise ValueError(f"the rows from {first:,} on have other lengths than were stored: prepare the data again")
        return documents.head(tokens)

    def by_block(self, first: int, end: int) -> tuple[list[tuple[int, Ints]], Array]:
        """The blocks of `base` that hold those rows, each with their numbers in it, and the order that joins them."""
        blocks, rows = self.base.blocks(), self._base_rows(first, end)
        assert blocks
        groups, order = split_by(np.searchsorted(blocks.bounds, rows, side="right") - 1)
        return [(block, rows[where] - blocks.bounds[block]) for block, where in groups], order

    def _base_rows(self, first: int, end: int) -> Ints:
        rows = np.arange(first, end)
        return self.source.selection.rows(rows) if isinstance(self.source, SelectedView) else rows

    def _from_blocks(self, first: int, end: int, load: Callable[[int, int], Any]) -> Any:
        """`load` takes a block, and how many of its first rows will do."""
        (groups, order), tables = self.by_block(first, end), []
        for block, rows in groups:
            table = load(block, int(rows.max()) + 1)
            table = only_columns(table, field_names(table.column_names, self.column))
            is_whole = np.array_equal(rows, np.arange(table.num_rows))
            tables.append(table if is_whole else ArrowReader([table]).read_arrow(rows))
        return tables[0] if len(tables) == 1 else ArrowReader(tables).read_arrow(order)

    def _read(self, rows: Ints) -> Any:
        reader = self.reader
        if reader.transform and any(each.is_random for each in reader.transform.functions):
            raise ValueError(
                "a random_map gives other documents at each draw, so they cannot be cut into fixed rows: "
                "put it after chunks or packs, or make the plan's batch Packed"
            )
        with self._readers.lock, cpu_as_default():
            found = reader.read_rows(rows)
            return reader.transform(found, Draws(0, "", rows)) if reader.transform else found
