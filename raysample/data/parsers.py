"""The reads whose rows are parsed one by one: images, whole files, tar shards and JSON Lines.

The source gives each row's bytes. The parser is the first operator, so a broken image is a bad row like any other.
"""

import io
import json
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from raysample import _ray_internals
from raysample._arrays import Array, Ints
from raysample._ray_plan import FileRead, Resources, StreamReader
from raysample.data.listed_files import file_set, relative_names
from raysample.data.operators import Operator
from raysample.data.origin import digests_of
from raysample.formats.jsonl import Jsonl, index_lines
from raysample.formats.shard_source import ShardReader, ShardSource
from raysample.formats.tar_samples import KEY, index_samples
from raysample.formats.webdataset import WebDataset
from raysample.formats.whole_files import Files
from raysample.sources.block_source import CACHE_BYTES
from raysample.sources.columns import column_lengths, require_columns
from raysample.sources.fingerprint import digest
from raysample.sources.index_store import build_index
from raysample.sources.source import Source
from raysample.sources.transform import Draws
from raysample.storage.file_set import FileSet

_ROWS_AT_A_TIME = 256


class RawRow(NamedTuple):
    path: str
    content: Any
    types: bytes = b""
    """Of JSON: those that Ray infers for the row's file."""


@dataclass(frozen=True, eq=False)
class Parser(Operator):
    reader: StreamReader
    resources: Resources

    @property
    def name(self) -> str:
        return f"{self.reader.kind} {digest(self.reader.options)}"

    @cached_property
    def identity(self) -> str:
        """Unlike the name, it also follows the code of a decoder."""
        return digest(self.reader.kind, digests_of(self.reader.options))

    def __call__(self, rows: list[RawRow], draws: Draws | None = None) -> list[dict[str, Any]]:
        is_json = self.reader.kind.endswith("json")
        parsed = self._lines(rows) if is_json else map(self._parsed, rows)
        return [self.reader.with_file_columns(found, row.path) for found, row in zip(parsed, rows, strict=True)]

    def _parsed(self, row: RawRow) -> dict[str, Any]:
        if self.reader.kind == "webdataset":
            (block,) = self.reader.blocks(_as_tar(row.content), row.path)
            return next(_ray_internals.rows_of(block))
        content = row.content
        if compression := self.reader.compression(row.path):
            content = pa.input_stream(pa.py_buffer(content), compression=compression).read()
        return {"image": self.reader.image(content, row.path)} if self.reader.kind == "images" else {"bytes": content}

    def _lines(self, rows: list[RawRow]) -> list[dict[str, Any]]:
        by_types, parsed = defaultdict(list), dict[int, Any]()
        for position, row in enumerate(rows):
            by_types[row.types].append(position)
        for types, positions in by_types.items():
            text = b"\n".join(rows[position].content for position in positions)
            block = self._arrow_table(text, types) if self.reader.kind == "json" else _frame(text, types)
            parsed |= zip(positions, _ray_internals.rows_of(block), strict=True)
        return [parsed[position] for position in range(len(rows))]

    def _arrow_table(self, text: bytes, types: bytes) -> Any:
        schema = pa.ipc.read_schema(pa.py_buffer(types))
        parse = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        return pyarrow.json.read_json(pa.py_buffer(text), pyarrow.json.ReadOptions(False, len(text) + 1), parse)


def _frame(text: bytes, types: bytes) -> Any:
    """With the dtypes that pandas gave the whole file, and not those that it would give these lines."""
    dtypes = json.loads(types)
    dates = [name for name, dtype in dtypes.items() if dtype.startswith("datetime")]
    frame = pd.read_json(
        io.BytesIO(text), lines=True, dtype=False, convert_axes=False, convert_dates=dates, keep_default_dates=False
    )
    return frame.reindex(columns=list(dtypes)).astype(dtypes)


def _as_tar(sample: dict[str, Any]) -> io.BytesIO:
    """One sample as a shard of its own, which is all that Ray's reader takes."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as shard:
        for name in (name for name in sample if name != KEY):
            member = tarfile.TarInfo(f"{sample[KEY]}.{name}")
            member.size = len(sample[name])
            shard.addfile(member, io.BytesIO(sample[name]))
    stream.seek(0)
    return stream


class _Parsed(Source):
    """Its rows are `RawRow`s, and its columns are those that Ray makes of them."""

    files: FileSet
    parser: Parser

    def files_of(self, rows: Ints) -> Ints:
        return rows

    def own_columns(self) -> list[str]:
        """Those that do not come from a file's path."""
        return ["image" if self.parser.reader.kind == "images" else "bytes"]

    def column_names(self) -> list[str]:
        return list(dict.fromkeys([*self.own_columns(), *self._file_columns().column_names]))

    def load_columns(self, names: list[str]) -> Iterator[Any]:
        """No file is opened for what its path says."""
        require_columns(names, self.column_names())
        by_file = self._file_columns()
        if set(names) <= set(by_file.column_names) - (set(self.own_columns()) - {"path"}):
            yield by_file.select(names).take(self.files_of(np.arange(len(self))))
            return
        for raw in self.raw_rows(names):
            yield _ray_internals.rows_as_arrow([{name: row.get(name) for name in names} for row in self.parser(raw)])

    def raw_rows(self, names: list[str]) -> Iterator[list[RawRow]]:
        """All rows, some at a time, with at least what these columns are made of."""
        reader = self.open_reader()
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            reader.expect(rows := np.arange(start, min(start + _ROWS_AT_A_TIME, len(self))))
            yield reader.read(rows)

    def row_lengths(self, column: str) -> Array:
        return np.concatenate([column_lengths(table, column) for table in self.load_columns([column])])

    def identity(self) -> str:
        return digest(self.parser.identity, [self.files.identity(file) for file in range(len(self.files))])

    def _file_columns(self) -> Any:
        return _ray_internals.rows_as_arrow(
            [self.parser.reader.with_file_columns({}, path) for path in self.files.paths]
        )

    def _paths_of(self, rows: Ints) -> tuple[str, ...]:
        return self.files.take(self.files_of(rows)).paths


class _WholeFiles(_Parsed, Files):
    def __init__(self, files: FileSet, parser: Parser) -> None:
        self.files, self.parser = files, parser
        self._name_checks = np.array([crc32(name.encode()) for name in relative_names(files)], "<u4")

    def decode(self, rows: Ints, contents: list[bytes]) -> list[Any]:
        return list(map(RawRow, self._paths_of(rows), contents))


class _Shards(_Parsed, ShardSource):
    def files_of(self, rows: Ints) -> Ints:
        return self.row_bounds.searchsorted(rows, side="right") - 1


class _Tars(_Shards, WebDataset):
    def __init__(self, files: FileSet, parser: Parser, index: Any) -> None:
        self.parser = parser
        ShardSource.__init__(self, files, index_samples, index, CACHE_BYTES)

    def decode(self, rows: Ints, contents: list[bytes]) -> list[Any]:
        return list(map(RawRow, self._paths_of(rows), super().decode(rows, contents)))

    def own_columns(self) -> list[str]:
        if self.parser.reader.decodes_fields_alone:
            return [*WebDataset.column_names(self), "__url__"]
        return list(self.parser(self.open_reader().read(np.arange(1)))[0])

    def raw_rows(self, names: list[str]) -> Iterator[list[RawRow]]:
        """No image is decoded for the sake of a label."""
        for rows in super().raw_rows(names):
            if self.parser.reader.decodes_fields_alone:
                kept = ({name: row.content[name] for name in (KEY, *names) if name in row.content} for row in rows)
                rows = [RawRow(row.path, sample | {"": b""}) for row, sample in zip(rows, kept, strict=True)]
            yield rows


class _Lines(_Shards, Jsonl):
    """Ray infers the types of each file from all its lines, so those are found once, and kept beside the index."""

    def __init__(self, files: FileSet, parser: Parser, index: Any) -> None:
        self.parser = parser
        ShardSource.__init__(self, files, index_lines, index, CACHE_BYTES)
        counts = np.diff(self.row_bounds).tolist()
        parts = [(files.take([file]), count) for file, count in enumerate(counts)]
        # Another pandas infers other types, and takes the names of these in another sense.
        inferrer = (parser.identity, pd.__version__) if parser.reader.kind == "pandas json" else parser.identity
        keys = [(files.identity(file), inferrer) for file in range(len(files))]
        self._inferred = build_index(
            "ray-json-1", parts, partial(_inferred_types, parser.reader), keys=keys, folder=index
        )

    def open_reader(self) -> ShardReader:
        self._inferred.bounds("types")  # This brings the index to the node, which a forked worker could not.
        return super().open_reader()

    def decode(self, rows: Ints, contents: list[bytes]) -> list[Any]:
        files = self.files_of(rows).tolist()
        types = {file: self._inferred.part(file, "types").tobytes() for file in set(files)}
        return list(map(RawRow, self._paths_of(rows), contents, map(types.__getitem__, files)))

    def own_columns(self) -> list[str]:
        return Jsonl.column_names(self)


def _inferred_types(reader: StreamReader, part: tuple[FileSet, int]) -> dict[str, Array]:
    file, lines = part
    path = file.path(0)

    def empty_blocks(stream: Any) -> list[tuple[Any, int]]:
        unpacked = pa.input_stream(stream, compression=reader.compression(path))
        return [(block[:0], len(block)) for block in reader.blocks(unpacked, path)]

    try:
        blocks = file.scan(0, empty_blocks) if lines else []
    except ValueError as error:
        raise ValueError(f"Ray's read_json cannot read {path!r}: {error}") from error
    if (rows := sum(count for _, count in blocks)) != lines:
        raise ValueError(f"{path!r} has {lines:,} lines, of which Ray makes {rows:,} rows: use raysample.prepare")
    if not blocks:
        types = b""
    elif reader.kind == "json":
        types = blocks[0][0].schema.serialize().to_pybytes()
    else:
        dtypes = pd.concat([frame for frame, _ in blocks]).dtypes
        types = json.dumps({name: str(dtype) for name, dtype in dtypes.items()}).encode()
    return {"types": np.frombuffer(types, np.uint8)}


def parsed_source(read: FileRead, index: Any) -> tuple[Source, Parser]:
    assert isinstance(read.reader, StreamReader)
    parser, kind = Parser(read.reader, read.resources), read.reader.kind
    if kind == "webdataset":
        return _Tars(file_set(read.files, "tar file"), parser, index), parser
    if kind.endswith("json"):
        return _Lines(file_set(read.files, "JSON Lines file"), parser, index), parser
    if snappy := [path for path in read.files.paths if path.endswith(".snappy")]:
        raise ValueError(f"from_ray cannot unpack {snappy[0]!r}: use raysample.prepare")
    return _WholeFiles(file_set(read.files), parser), parser
