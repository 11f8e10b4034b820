"""Files of tokens as a source of documents."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raysample._arrays import Array, Ints
from raysample.formats.token_file_rows import file_token_rows
from raysample.formats.token_headers import Sampled, open_shards
from raysample.formats.token_indexes import DocumentIndex, document_index
from raysample.formats.token_reading import Locate, PieceReader, TokenStream
from raysample.sources.columns import require_columns
from raysample.sources.fingerprint import digest
from raysample.sources.pieces import Pieces, RowRule, edges_of, merged
from raysample.sources.selections import Selection
from raysample.sources.source import Columns, Reader, Source
from raysample.sources.values import objects
from raysample.storage.disk_cache import DiskCache

COLUMN = "input_ids"
_DOCUMENTS_AT_A_TIME = 2**18
_TOKENS_AT_A_TIME = 2**24


@dataclass(frozen=True, eq=False, init=False, repr=False)
class TokenFiles(Source):
    """Files of tokens, with a row {"input_ids": array} for each document: Megatron's, llm.c's, .npy, or bare tokens.

    Args:
        paths: A file, a folder, a glob or a list of those: local, or URIs. A Megatron .idx or .bin names the pair.
        dtype: That of files which do not state theirs.
        eos: In files without an index, a document ends after this token. Otherwise each file is one document.
        filesystem: One of pyarrow's or fsspec's, where a URI cannot say enough.
        index: A folder or a URI for the indexes that are built, if not this user's own folder.
    """

    _stream: TokenStream
    _index: DocumentIndex
    _digests: list[str]
    """Of each file."""
    _sampled: list[Sampled]
    _identity: str
    _folder: Any

    def __init__(
        self,
        paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        dtype: Any = None,
        *,
        eos: int | None = None,
        filesystem: Any = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        shards = open_shards(paths, filesystem, dtype)
        documents, dtype = document_index(shards, eos, index), shards.headers[0].dtype
        firsts, eos = documents.token_bounds[:-1], None if shards.indexes or eos is None else int(eos)
        shifts = np.array([header.start for header in shards.headers]) - firsts * dtype.itemsize
        counts = np.diff(documents.document_bounds).tolist()
        digests = [digest(each, eos, count) for each, count in zip(shards.digests, counts, strict=True)]
        identities = [
            each.identity(file) for each in (shards.files, shards.indexes) if each for file in range(len(each))
        ]
        vars(self).update(
            _stream=TokenStream(shards.files, dtype, firsts, shifts),
            _index=documents,
            _digests=digests,
            _sampled=shards.sampled,
            _identity=digest(identities, digests),
            _folder=index,
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the tokens."""
        return self._stream.dtype.newbyteorder("=")

    @property
    def tokens(self) -> int:
        """How many there are in all."""
        return self._index.token_bounds.item(-1)

    def __repr__(self) -> str:
        return (
            f"TokenFiles({len(self._digests):,} files, {len(self):,} documents, {self.tokens:,} tokens of {self.dtype})"
        )

    def __len__(self) -> int:
        return self._index.document_bounds.item(-1)

    def open_reader(self) -> "_TokenFileReader":
        return _TokenFileReader(self)

    def arrow_schema(self) -> Any:
        return pa.schema([(COLUMN, pa.large_list(pa.from_numpy_dtype(self.dtype)))])

    def identity(self) -> str:
        return self._identity

    def row_lengths(self, column: str) -> Array:
        require_columns([column], [COLUMN])
        return np.concatenate([lengths for _, lengths in self._lengths()])

    def load_columns(self, names: list[str]) -> Iterator[Any]:
        require_columns(names, [COLUMN])
        reader = self.open_reader()
        for rows, lengths in self._lengths():
            for first, end in pairwise(merged(lengths, _TOKENS_AT_A_TIME)):
                yield reader.read_arrow(rows[first:end])

    def _lengths(self) -> Iterator[tuple[Ints, Ints]]:
        index = self._index.for_thread()
        for first in range(0, len(self), _DOCUMENTS_AT_A_TIME):
            rows = np.arange(first, min(first + _DOCUMENTS_AT_A_TIME, len(self)))
            yield rows, index.spans(rows)[1]

    def _make_locate(self) -> Locate:
        index = self._index.for_thread()
        return lambda rows: Pieces(np.arange(len(rows) + 1), *index.spans(rows))

    def _token_rows(self, rule: RowRule, selection: Selection | None, folder: Any) -> Source:
        require_columns([rule.column], [COLUMN])
        documents = self if selection is None else self._selected(selection)
        return file_token_rows(documents, self._stream, self._index, selection, rule, folder or self._folder)


class _TokenFileReader(Reader):
    is_table = True

    def __init__(self, source: TokenFiles) -> None:
        for sampled in source._sampled:
            sampled.check_copies()
        self._source, self._pieces = source, PieceReader(source._stream, source._make_locate)
        self.reads_ahead = self._pieces.reads_ahead

    def __reduce__(self) -> tuple[Any, ...]:
        return _TokenFileReader, (self._source,)

    def fingerprint(self) -> str:
        return digest(self._source._digests)

    def begins_with(self, rows: int, fingerprint: str) -> bool:
        files = self._source._index.document_bounds.searchsorted(rows)
        return digest(self._source._digests[:files]) == fingerprint

    def arrow_schema(self) -> Any:
        return self._source.arrow_schema()

    def expect(self, rows: Ints) -> None:
        self._pieces.expect(rows)

    def use_cache(self, cache: DiskCache) -> None:
        self._pieces.use_cache(cache)

    def read(self, rows: Ints) -> Columns:
        pieces, tokens = self._pieces.read(rows)
        if len(sizes := set(pieces.sizes.tolist())) == 1:
            return {COLUMN: tokens.reshape(len(rows), sizes.pop())}
        return {COLUMN: objects(_each(pieces, tokens))}

    def read_rows(self, rows: Ints) -> Any:
        return [{COLUMN: each} for each in _each(*self._pieces.read(rows))]

    def read_arrow(self, rows: Ints) -> Any:
        pieces, tokens = self._pieces.read(rows)
        return pa.table({COLUMN: pa.LargeListArray.from_arrays(edges_of(pieces.sizes), tokens)})


def _each(pieces: Pieces, tokens: Array) -> list[Array]:
    return [tokens[start:stop] for start, stop in pairwise(edges_of(pieces.sizes).tolist())]
