"""Lists of integer lists in two flat arrays, which forked loader workers share instead of copying."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]


def _cuts(lengths: Any) -> NDArray[np.int64]:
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
    """Row i is `_values[_offsets[i]:_offsets[i + 1]]`. Indexing and iteration give lists."""

    _values: Integers
    _offsets: NDArray[np.int64]

    @classmethod
    def _of(cls, name: str, rows: Any) -> "Ragged":
        """Takes nested lists, a list of tensors, a matrix or an Arrow list array."""
        if isinstance(rows, Ragged):
            return rows
        if hasattr(rows, "combine_chunks"):
            # Chunk by chunk, as joining them in Arrow overflows its 32-bit offsets.
            parts = [cls._of(name, chunk) for chunk in rows.chunks if len(chunk)] or [cls._of(name, [])]
            values = np.concatenate([part._values for part in parts if part._values.size] or [parts[0]._values])
            return cls(values, _cuts(np.concatenate([part._lengths for part in parts])))
        if hasattr(rows, "value_lengths"):
            if rows.null_count:
                raise ValueError(f"{name} has {rows.null_count} null rows. Drop them, or make them empty lists.")
            return cls(integers(name, rows.flatten()), _cuts(np.asarray(rows.value_lengths())))
        if getattr(rows, "is_nested", False):
            rows = rows.unbind()
        try:
            lists = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
            lengths = [len(row) for row in lists]
        except TypeError:
            raise ValueError(f"{name} must be a list of lists of integers, but is {rows!r:.80}.") from None
        return cls(integers(name, list(itertools.chain.from_iterable(lists))), _cuts(lengths))

    @property
    def _lengths(self) -> NDArray[np.int64]:
        return np.diff(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> list[int]:
        row = range(len(self))[row]
        values: list[int] = self._values[self._offsets[row] : self._offsets[row + 1]].tolist()
        return values

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return self.tolist() == list(other) if isinstance(other, Ragged | list) else NotImplemented

    def tolist(self) -> list[list[int]]:
        return list(self)

    def _take(self, rows: Integers) -> "Ragged":
        rows = rows.astype(np.int64, copy=False)
        starts = self._offsets[rows]
        lengths = self._offsets[rows + 1] - starts
        offsets = _cuts(lengths)
        return Ragged(self._values[np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])], offsets)

    def _expand(self, table: "Ragged") -> "Ragged":
        """Replaces each value by that row of `table`."""
        pieces = table._take(self._values)
        return Ragged(pieces._values, pieces._offsets[self._offsets])

    def _expanded_lengths(self, table: "Ragged") -> NDArray[np.int64]:
        """The lengths that `_expand` would give."""
        return np.diff(_cuts(table._lengths[self._values])[self._offsets])
