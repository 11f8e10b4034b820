"""Lists of integer lists in two flat arrays, which forked loader workers share instead of copying."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]


def _offsets(lengths: Any) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def integers(name: str, values: Any) -> Integers:
    """Returns a list, tensor or Arrow array as a flat array of integers."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must hold integers, but holds {array.dtype} values of shape {array.shape}.")
    return array if array.size else array.astype(np.int64)


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`. Indexing and iteration give lists."""

    values: Integers
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, name: str, rows: Any) -> "Ragged":
        """Takes nested lists, a list of tensors, a matrix or an Arrow list array."""
        if isinstance(rows, Ragged):
            return rows
        if hasattr(rows, "combine_chunks"):
            # Chunk by chunk, as joining them in Arrow overflows its 32-bit offsets.
            parts = [cls.of(name, chunk) for chunk in rows.chunks if len(chunk)] or [cls.of(name, [])]
            values = np.concatenate([part.values for part in parts if part.values.size] or [parts[0].values])
            return cls(values, _offsets(np.concatenate([part.lengths for part in parts])))
        if hasattr(rows, "value_lengths"):
            if rows.null_count:
                raise ValueError(f"{name} has {rows.null_count} null rows. Drop them, or make them empty lists.")
            return cls(integers(name, rows.flatten()), _offsets(np.asarray(rows.value_lengths())))
        if getattr(rows, "is_nested", False):
            rows = rows.unbind()
        try:
            lists = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
            lengths = [len(row) for row in lists]
        except TypeError:
            raise ValueError(f"{name} must be a list of lists of integers, but is {rows!r:.80}.") from None
        return cls(integers(name, list(itertools.chain.from_iterable(lists))), _offsets(lengths))

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> list[int]:
        row = range(len(self))[row]
        values: list[int] = self.values[self.offsets[row] : self.offsets[row + 1]].tolist()
        return values

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return self.tolist() == list(other) if isinstance(other, Ragged | list) else NotImplemented

    def tolist(self) -> list[list[int]]:
        return list(self)

    def take(self, rows: Integers) -> "Ragged":
        rows = rows.astype(np.int64, copy=False)
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = _offsets(lengths)
        return Ragged(self.values[np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])], offsets)

    def expand(self, table: "Ragged") -> "Ragged":
        """Replaces each value by that row of `table`."""
        pieces = table.take(self.values)
        return Ragged(pieces.values, pieces.offsets[self.offsets])

    def expanded_lengths(self, table: "Ragged") -> NDArray[np.int64]:
        """The lengths that `expand` would give."""
        return np.diff(_offsets(table.lengths[self.values])[self.offsets])
