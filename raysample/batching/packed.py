"""Steps of documents packed into rows of a fixed length."""

from bisect import bisect_right
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from raysample._arrays import Ints
from raysample._checks import brief, whole
from raysample.batching.batch import Batch
from raysample.batching.tokens import checked_window
from raysample.order.permutation import permute
from raysample.order.seeds import derive
from raysample.sources.groups import group

MOST_TOKENS = 2**31 - 1
"""In a step, because variable-length attention counts them in int32."""

_TRIES = 8


@dataclass(frozen=True, eq=False)
class Packed:
    """A global batch of `rows` rows of `length` tokens, each filled with whole documents.

    A longer document is split into pieces of `length` tokens and a rest. No token is lost.

    Args:
        rows: Packed rows in a step. This is what a change of the batch sets.
        length: Tokens in a packed row.
        lengths: The documents' lengths, in any of the forms that `Tokens` takes.
        column: Where a document that is a dict has its tokens. By default in the column that `lengths` names if that
            holds lists, and else in "input_ids".
        window: The most draws that are packed together, as for `Tokens`.
    """

    rows: int
    length: int
    lengths: Any
    _: KW_ONLY
    column: str | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            rows=whole("rows", self.rows, 1), length=whole("length", self.length, 1), window=checked_window(self.window)
        )
        if not (self.column is None or isinstance(self.column, str)):
            raise ValueError(f"column must be the name of the column that holds the tokens, not {brief(self.column)}")


@dataclass(frozen=True)
class Packing:
    """A `Grouping`: first-fit decreasing, and then the packed rows in a random order, so many a step."""

    length: int
    columns: tuple[tuple[str, ...], ...]
    """For each source, where to look for a document's tokens. Only loaders read this."""

    def check(self, size: int | float) -> None:
        if whole("the number of packed rows in a step", size, 1) * self.length > MOST_TOKENS:
            raise ValueError(
                f"{size:,} rows of {self.length:,} tokens exceed the limit of {MOST_TOKENS:,} tokens in a step: "
                "the batch of a Packed plan counts rows, not tokens"
            )

    def capacity(self, size: int | float) -> int | float:
        return size * self.length

    def usable(self, lengths: Ints, size: int | float) -> int:
        """As many as fill whole steps, so that a window does not end in a step of a few rows."""
        ends, count = np.cumsum(np.maximum(lengths, 1)), len(lengths)
        packs = self._count(lengths)
        wanted = packs // int(size) * int(size)
        for _ in range(_TRIES):
            if not wanted or packs <= wanted or count == 1:
                break
            count = max(1, int(np.searchsorted(ends, int(ends[count - 1]) * wanted // packs, side="right")))
            packs = self._count(lengths[:count])
        return count

    def group(self, draws: Batch, size: int | float, kinds: Ints, key: int) -> tuple[Batch, Ints]:
        assert draws.length is not None
        documents, offsets, sizes = _pieces(draws.length, self.length)
        rows, places, first = int(size), np.empty_like(documents), 0
        for number, (_, members) in enumerate(group(kinds[documents])[0]):
            packs, count = _first_fit(sizes[members], self.length)
            places[members] = first + permute(np.arange(count), count, derive(key, number))[packs]
            first += -(-count // rows) * rows
        order = np.argsort(places, kind="stable")
        pieces = replace(draws.take(documents), length=sizes, offset=offsets, pack=places % rows)
        return pieces.take(order), np.searchsorted(places[order], np.arange(0, first + 1, rows))

    def _count(self, lengths: Ints) -> int:
        return _first_fit(_pieces(lengths, self.length)[2], self.length)[1]


def _pieces(lengths: Ints, room: int) -> tuple[Ints, Ints, Ints]:
    """The document, the offset and the size of each piece."""
    counts = np.maximum(-(-lengths // room), 1)
    documents = np.repeat(np.arange(len(lengths)), counts)
    offsets = _counting(counts) * room
    return documents, offsets, np.minimum(lengths[documents] - offsets, room)


def _counting(counts: Ints) -> Ints:
    """`arange` of each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _first_fit(sizes: Ints, room: int) -> tuple[Ints, int]:
    """The row of each piece, and how many rows there are.

    A row takes the largest piece that fits until none does, and that pattern is repeated for as long as the histogram
    has its pieces. So the loop's turns follow the number of distinct sizes, not of pieces.
    """
    sizes = np.maximum(sizes, 1)  # Or there would be no end to how many empty documents fit.
    distinct, counts = np.unique(sizes, return_counts=True)
    stocked = distinct.tolist()
    stock = dict(zip(stocked, counts.tolist(), strict=True))
    runs, rows = [], 0
    while stocked:
        pattern, free, below = {}, room, len(stocked)
        while below := bisect_right(stocked, free, hi=below):
            below -= 1
            size = stocked[below]
            pattern[size] = min(stock[size], free // size)
            free -= size * pattern[size]
        repeats = min(stock[size] // each for size, each in pattern.items())
        for size, each in pattern.items():
            runs.append((size, rows, each, each * repeats))
            stock[size] -= each * repeats
            if not stock[size]:
                del stocked[bisect_right(stocked, size) - 1]
        rows += repeats
    _, firsts, eaches, totals = np.array(sorted(runs)).T
    packs = np.empty_like(sizes)
    packs[np.argsort(sizes, kind="stable")] = np.repeat(firsts, totals) + _counting(totals) // np.repeat(eaches, totals)
    return packs, rows
