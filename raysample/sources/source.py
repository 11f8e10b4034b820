"""What the rest of the package asks of a source of rows."""

from typing import Any, Protocol, TypeAlias, runtime_checkable

from raysample._arrays import Array, Ints

Columns: TypeAlias = dict[str, Array]
"""Rows of a table: an array a column, of dtype object where the values are not numbers of one shape."""


class Reader(Protocol):
    """A source, opened in the process that trains on it."""

    def fingerprint(self) -> str | None:
        """A cheap digest that differs for most other data, or None if there is no cheap way to one."""

    def read(self, rows: Ints) -> Any:
        """The samples at `rows`, in that order: a list, or `Columns` if this is a `TableReader`."""


@runtime_checkable
class TableReader(Reader, Protocol):
    """A reader that gathers whole columns."""

    def read_arrow(self, rows: Ints) -> Any:
        """The same rows as `read`, as a `pyarrow.Table`."""


@runtime_checkable
class RemoteReader(TableReader, Protocol):
    """A reader that fetches its rows. It stays in the training process: DataLoader subprocesses get what it read."""

    def expect(self, rows: Ints) -> None:
        """Hear of rows that will be read soon, in this order, after those heard of before. Returns at once."""


@runtime_checkable
class StoredInBlocks(Protocol):
    """A source whose rows can only be fetched a block at a time."""

    @property
    def block_bounds(self) -> Ints:
        """Where each block begins, and where the last ends. None is empty."""

    @property
    def nbytes(self) -> int:
        """About how much memory all blocks would take."""

    @property
    def cache_bytes(self) -> int:
        """The most that a reader keeps of them."""


@runtime_checkable
class Source(Protocol):
    """A picklable description of rows, made on the driver and opened on each worker."""

    @property
    def length(self) -> int: ...

    def open_reader(self) -> Reader: ...

    def row_lengths(self, column: str) -> Array:
        """For every row, the number in `column`, or the length of the list, text or bytes in it."""
