"""Reads rows from blocks that are fetched ahead of need, and kept up to a limit."""

import os
import weakref
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raysample._arrays import Ints, split_by
from raysample._warnings import warn
from raysample.sources.block_cache import cached_table
from raysample.sources.block_source import BlockSource
from raysample.sources.columns import join_columns, join_tables
from raysample.sources.gathering import Chunk, gather_columns, gather_table
from raysample.sources.source import Columns, Reader
from raysample.sources.table import ArrowReader
from raysample.storage.disk_cache import DiskCache
from raysample.storage.expected import Expected
from raysample.storage.io_threads import Threads
from raysample.storage.mapped_entries import MappedFile

BLOCK_SECONDS = 1260
"""How long a read waits for a block: a little longer than the stores' own limits, whose errors say more."""

_Rows = TypeVar("_Rows")
_WORKSPACE = 16
"""What decoding takes, in blocks: the file's bytes, growing buffers and the allocator's slack, on two threads."""
_LEAD_BYTES = 2**28
_LEAD_READS = 32
"""A block is fetched when so many bytes of rows are left before its first, or so many reads, or two blocks."""
_THRASHING = 5
"""Rows fetched for each that is used, beyond which a warning is due."""
_FEWEST_TO_JUDGE = 32
_THREAD_NAME = "raysample-blocks"


class _Block(NamedTuple):
    rows: ArrowReader
    nbytes: int
    file: MappedFile | None


@dataclass(slots=True)
class _Entry:
    loading: "Future[_Block]"
    nbytes: int
    """A guess until the block has arrived."""


class BlockReader(Reader):
    """Reads a `BlockSource`. Only the loading of blocks runs on other threads.

    What `expect` says is a hint, which decides what is fetched early and what is dropped first, and never what is read.
    The source's `cache_bytes` limits the blocks that are held or on their way, but one that is larger is held alone.
    Its guess at their sizes is scaled up when a block turns out larger.
    """

    is_table = reads_ahead = True

    def __init__(self, source: BlockSource) -> None:
        self._source, self._bounds, self._limit = source, source.block_bounds, source.cache_bytes
        self._sizes = np.maximum(source.block_bytes, 1)
        self._nbytes, self._largest = int(source.block_bytes.sum()), int(source.block_bytes.max(initial=0))
        self._longest = int(np.diff(self._bounds).max(initial=0))
        self._threads, self._cache = Threads(source.threads, _THREAD_NAME), DiskCache()
        self._process = os.getpid()
        self._entries: dict[int, _Entry] = {}
        self._chunks: dict[int, Chunk] = {}
        """Of the entries that have been read from, and are one chunk."""
        self._files: dict[int, MappedFile] = {}
        """Of those, where they are mapped."""
        self._rows_used, self._last_used = np.zeros((2, len(self._sizes)), np.int64)
        self._reads = 0
        self._held = 0
        self._unmeasured: set[int] = set()
        self._scale: float | None = None
        self._expected = Expected()
        self._first = self._read_rows = 0
        """Where the present read begins among the expected rows, and how many it has."""
        self._look_at: int | None = None
        """From this position on, there may be something new to fetch."""
        self._dropped = self._dropped_rows = self._dropped_rows_used = 0
        self._has_warned = False
        weakref.finalize(self, _cancel, self._entries, self._process)

    def fingerprint(self) -> str | None:
        return self._source.fingerprint()

    def begins_with(self, rows: int, fingerprint: str) -> bool | None:
        return self._source.begins_with(rows, fingerprint)

    def arrow_schema(self) -> Any:
        return self._source.arrow_schema()

    def use_cache(self, cache: DiskCache) -> None:
        self._cache = cache

    def expect(self, rows: Ints) -> None:
        self._expected.add(rows)

    def read(self, rows: Ints) -> Columns:
        return self._gather(rows, gather_columns, join_columns)

    def read_arrow(self, rows: Ints) -> Any:
        return self._gather(rows, gather_table, join_tables)

    def _gather(
        self,
        rows: Ints,
        gather: Callable[[Mapping[int, Chunk], Ints, Ints], _Rows],
        join: Callable[[list[_Rows], Ints], _Rows],
    ) -> _Rows:
        self._move_to(rows)
        blocks = self._blocks_of(rows)
        rows, needed = rows - self._bounds[blocks], dict.fromkeys(blocks.tolist()).keys()
        self._last_used[blocks] = self._reads = self._reads + 1
        if (chunks := self._all_chunks(needed)) is not None:
            self._fetch_ahead(needed)
            np.add.at(self._rows_used, blocks, 1)
            return gather(chunks, blocks, rows)
        groups, order = split_by(blocks)
        pieces = {}
        # Blocks that are here go first, so that making room for the others never drops one that is still needed.
        for block, where in sorted(groups, key=lambda item: item[0] not in self._entries):
            pieces[block] = gather(*self._get(block, {block}).locate(rows[where]))
            self._rows_used[block] += len(where)
        return join([pieces[block] for block, _ in groups], order)

    def _blocks_of(self, rows: Ints) -> Ints:
        return self._bounds.searchsorted(rows, side="right") - 1

    def _move_to(self, rows: Ints) -> None:
        if self._process != os.getpid():  # A fork copies no threads, so what they were loading never arrives.
            self._process, self._threads = os.getpid(), Threads(self._source.threads, _THREAD_NAME)
            for block in list(self._unmeasured):
                self._forget(block)
        has_news, position = self._expected.update(), self._expected.position
        first = self._expected.advance(rows)
        self._first, self._read_rows = self._expected.position if first is None else first, len(rows)
        if has_news or first not in (None, position):
            self._look_at = 0

    def _all_chunks(self, blocks: Set[int]) -> dict[int, Chunk] | None:
        """These blocks, if each is one chunk and none has to make room for another."""
        for block in self._files.keys() & blocks:
            if not self._files[block].is_intact():
                self._forget(block)
        if not blocks <= self._chunks.keys():
            self._start_all([block for block in blocks if block not in self._entries])
            for block in blocks - self._chunks.keys():
                if blocks <= self._entries.keys():
                    self._get(block, blocks)
            if not blocks <= self._chunks.keys():
                return None
        return {block: self._chunks[block] for block in blocks}

    def _start_all(self, blocks: list[int]) -> None:
        """From remote storage, a read's blocks are fetched at once, if they fit even with very wrong guesses."""
        if self._source.threads > BlockSource.threads:
            for block in blocks:
                if self._held + self._guess(block) <= self._limit // 4:
                    self._start(block)

    def _get(self, block: int, current: Set[int]) -> ArrowReader:
        """Waits for one of the blocks that are being read."""
        if block not in self._entries:
            self._make_room(self._guess(block), block)
            self._start(block)
        self._fetch_ahead(current)
        loading = self._entries[block].loading
        if not loading.done() and not wait([loading], BLOCK_SECONDS).done:
            raise RuntimeError(f"waited {BLOCK_SECONDS} s for {self._source.describe_block(block)}: check its storage")
        if error := loading.exception():
            self._forget(block)  # The next read tries again.
            raise error
        reader, _, file = loading.result()
        if file and not file.is_intact():
            self._forget(block)
            return self._get(block, current)
        if block in self._unmeasured:
            self._make_room(0, block)
            self._fetch_ahead(current)
        if len(reader.chunks) == 1:
            self._chunks[block] = reader.chunks[0]
            if file:
                self._files[block] = file
        return reader

    def _rows_in(self, block: int) -> int:
        return int(self._bounds[block + 1] - self._bounds[block])

    def _guess(self, block: int) -> int:
        return int(self._sizes[block] * (self._scale or 1))

    def _start(self, block: int) -> None:
        loading = self._threads.submit(partial(_load, self._source, block, self._cache))
        entry = self._entries[block] = _Entry(loading, self._guess(block))
        self._held += entry.nbytes
        self._unmeasured.add(block)
        self._rows_used[block], self._last_used[block] = 0, self._reads

    def _least_recent_first(self) -> list[int]:
        return sorted(self._entries, key=self._last_used.item)

    def _measure(self) -> None:
        """Replace the guesses for blocks that have arrived."""
        for block in [block for block in self._unmeasured if self._entries[block].loading.done()]:
            self._unmeasured.remove(block)
            entry = self._entries[block]
            if not entry.loading.exception():
                nbytes = entry.loading.result().nbytes
                self._held, entry.nbytes = self._held + nbytes - entry.nbytes, nbytes
                self._scale = max(self._scale or 1, nbytes / self._sizes[block])

    def _coming(self) -> tuple[list[int], Ints, int]:
        """The blocks that will soon be needed, in that order, the position of each one's last row, and of the end."""
        row_bytes = self._nbytes * (self._scale or 1) / self._bounds[-1]
        lead = max(int(_LEAD_BYTES / max(row_bytes, 1)), _LEAD_READS * self._read_rows, 2 * self._longest)
        blocks = self._blocks_of(self._expected.since(self._first)[0, :lead])
        low = blocks.min(initial=len(self._sizes))
        first, last = np.full((2, blocks.max(initial=low) - low + 1), -1)
        last[blocks - low] = positions = np.arange(len(blocks))
        first[blocks[::-1] - low] = positions[::-1]
        found = blocks[np.sort(first[first >= 0])]
        return found.tolist(), self._first + last[found - low], self._first + len(blocks)

    def _fetch_ahead(self, current: Set[int]) -> None:
        """Start on as many expected blocks as fit without dropping one that is expected too."""
        # Guesses can be far too small, so nothing is risked on them before one has been checked.
        if self._scale is None or self._look_at is None or self._first < self._look_at:
            return
        self._measure()
        expected, lasts, end = self._coming()
        needed = {*current, *expected}
        room = self._limit
        if self._nbytes * self._scale > room:
            room -= min(int(_WORKSPACE * self._largest * self._scale), room // 2)
            # Blocks that are used up go at once, since the next pass would not find them here anyway.
            for block in self._entries.keys() - needed:
                if self._rows_used[block] >= self._rows_in(block):
                    self._drop(block)
        spare = filterfalse((needed | self._unmeasured).__contains__, self._least_recent_first())
        self._look_at = self._first + (end - self._first) // 4 + 1 if self._expected.since(end).size else None
        for turn, block in enumerate(expected):
            if block in self._entries:
                continue
            while self._held + self._guess(block) > room:
                if (victim := next(spare, None)) is None:
                    self._look_at = int(lasts[: max(turn, 1)].min()) + 1
                    return
                self._drop(victim)
            self._start(block)

    def _make_room(self, nbytes: int, current: int) -> None:
        """Drop blocks that are not expected, the least recently used first, and then those that are needed last."""
        self._measure()
        if self._held + nbytes <= self._limit:
            return
        expected = self._coming()[0]
        needed = set(expected)
        for block in [block for block in self._least_recent_first() if block not in needed] + expected[::-1]:
            if block != current and block in self._entries and self._held + nbytes > self._limit:
                self._drop(block)

    def _forget(self, block: int) -> _Entry:
        entry = self._entries.pop(block)
        self._held -= entry.nbytes
        self._unmeasured.discard(block)
        self._chunks.pop(block, None)
        self._files.pop(block, None)
        return entry

    def _drop(self, block: int) -> None:
        entry = self._forget(block)
        if not entry.loading.cancel():
            wait([entry.loading], BLOCK_SECONDS)  # Its memory is not free before then.
            self._note_waste(self._rows_in(block), self._rows_used.item(block))

    def _note_waste(self, rows: int, used: int) -> None:
        self._dropped += 1
        self._dropped_rows += rows
        self._dropped_rows_used += used
        # Judged over a cache's worth at least, because the blocks at which a run resumes are used in part only.
        if self._has_warned or self._dropped < max(_FEWEST_TO_JUDGE, 2 * len(self._entries)):
            return
        if self._dropped_rows > _THRASHING * self._dropped_rows_used:
            self._has_warned = True
            warn(
                f"this worker fetched {self._dropped_rows:,} rows to use {self._dropped_rows_used:,}, through a cache "
                f"of {self._limit / 2**20:,.1f} MiB. Use BlockShuffle, with lanes a multiple of the world size and "
                "cache_bytes above lanes x window / world size blocks"
            )


def _load(source: BlockSource, block: int, cache: DiskCache) -> _Block:
    table, file = cached_table(source, block, cache)
    return _Block(ArrowReader([table]), file.status.st_size if file else int(table.get_total_buffer_size()), file)


def _cancel(entries: Mapping[int, _Entry], process: int) -> None:
    for entry in list(entries.values()) if process == os.getpid() else ():
        entry.loading.cancel()
