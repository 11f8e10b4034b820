"""The reads of Ray Data as sources. raysample finds and fetches a row's bytes, and Ray's own code makes the row."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raysample import _ray_internals
from raysample._arrays import Ints
from raysample._ray_plan import FileRead, Numbers, RowGroupReader
from raysample.data.listed_files import file_set, relative_names
from raysample.data.origin import digests_of
from raysample.data.row_groups import RowGroups
from raysample.formats import parquet_file
from raysample.sources.columns import require_columns
from raysample.sources.fingerprint import digest
from raysample.sources.ray_dataset import conformed
from raysample.sources.source import Columns, Reader, Source
from raysample.storage.file_set import FileSet
from raysample.storage.retry import retry_read

_THREADS = 32


@dataclass(frozen=True, eq=False)
class RayRange(Source):
    numbers: Numbers

    def __len__(self) -> int:
        return self.numbers.length

    def open_reader(self) -> Reader:
        return _RangeReader(self.numbers)

    def arrow_schema(self) -> Any:
        return self.open_reader().arrow_schema()


@dataclass(frozen=True, eq=False)
class _RangeReader(Reader):
    numbers: Numbers
    is_table = True

    def read(self, rows: Ints) -> Columns:
        _, column, shape = self.numbers
        return {column: np.multiply.outer(rows, np.ones(shape or (), np.int64))}

    def read_arrow(self, rows: Ints) -> Any:
        return _ray_internals.columns_as_arrow(self.read(rows))

    def arrow_schema(self) -> Any:
        return self.read_arrow(np.arange(1)).schema

    def fingerprint(self) -> str:
        return digest(self.numbers)

    def begins_with(self, rows: int, fingerprint: str) -> bool:
        return rows <= self.numbers.length and digest(self.numbers._replace(length=rows)) == fingerprint


class RayParquet(RowGroups):
    """`read_parquet`. Only the footers are read here."""

    def __init__(self, read: FileRead) -> None:
        assert isinstance(read.reader, RowGroupReader)
        self._reader, files, schema = read.reader, file_set(read.files, "Parquet file"), read.reader.schema
        self._names = read.reader.only(None).schema.names
        """Also those that the rows do not have, which a filter may need."""
        with ThreadPoolExecutor(_THREADS) as threads:
            inspected = list(threads.map(partial(_inspected, files, schema.names), range(len(files))))
        options = digests_of(read.reader.options)["values"]
        names = relative_names(files) if read.reader.shows_paths else [""] * len(files)
        digests = [
            digest(footer.digest, options, name, repr(read.reader.folder_values(path)))
            for (footer, _), name, path in zip(inspected, names, files.paths, strict=True)
        ]
        groups = [(file, *group) for file, (_, found) in enumerate(inspected) for group in found]
        self._footers = [footer for footer, _ in inspected]
        super().__init__(files, groups, digests, schema)

    def identity(self) -> str:
        return digest(self.fingerprint(), [self.files.identity(file) for file in range(len(self.files))])

    def load_block(self, block: int, columns: list[str] | None) -> Any:
        file, group = self.place_of(block)
        require_columns(columns or [], self._names)
        reader = self._reader if columns is None else self._reader.only(columns)
        if self.files.host not in (None, socket.gethostname()):  # This node may have another file of the same size.
            parquet_file.verified_metadata(self.files, file, self._footers[file])
        try:
            read = partial(reader.read, self.files.path(file), self.files.sizes.item(file), group)
            return conformed(retry_read(read, self.files.describe(file)), reader.schema)
        except pa.ArrowException as error:
            raise ValueError(f"{self.describe_block(block)} cannot be read: {error}") from error
        finally:
            self.files.check(file)


def _inspected(files: FileSet, names: list[str], file: int) -> tuple[parquet_file.Footer, list[tuple[int, int, int]]]:
    """A file's footer, and the number, rows and bytes of each row group that has rows."""
    footer, metadata = parquet_file.inspect(files, file)
    leaves, groups = parquet_file.leaves_of(metadata, names), map(metadata.row_group, range(metadata.num_row_groups))
    return footer, [
        (number, group.num_rows, sum(group.column(leaf).total_uncompressed_size for leaf in leaves))
        for number, group in enumerate(groups)
        if group.num_rows
    ]
