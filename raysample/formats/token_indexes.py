"""Where the documents of token files lie, among the tokens of all files end to end."""

import copy
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np

from raysample._arrays import Array, Ints
from raysample._checks import whole
from raysample._warnings import warn
from raysample.formats.token_headers import IDX_HEADER, Header, Sampled, Shards
from raysample.sources.index_store import Index, build_index
from raysample.sources.pieces import edges_of, ranges_of
from raysample.storage.file_set import FileSet
from raysample.storage.ranges import RangeReader, Ranges, open_ranges

MOST_COPIED = 2**21
"""Megatron's indexes of up to so many documents in all are read and checked at once, and kept as our own are."""
_SCANNED_BYTES = 2**24


class DocumentIndex(ABC):
    def __init__(self, documents: Ints, tokens: Ints) -> None:
        self.document_bounds, self.token_bounds = edges_of(documents), edges_of(tokens)
        """Where each file begins, and where the last ends."""

    def for_thread(self) -> "DocumentIndex":
        """The same index, for one thread alone."""
        return self

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """Each document's first token, and how many it has."""
        files = self.document_bounds[1:].searchsorted(documents, "right")
        starts, stops = self._within(files, documents)
        return starts + self.token_bounds[files], stops - starts

    @abstractmethod
    def _within(self, files: Ints, documents: Ints) -> tuple[Ints, Ints]:
        """Where these documents begin and end in their files."""


def document_index(shards: Shards, eos: Any, folder: Any) -> DocumentIndex:
    """Its key has the files' digests too: shards often have one size, and an archive may give all the same time."""
    files, headers = shards.files, shards.headers
    documents, tokens, sequences = np.array([(each.documents, each.tokens, each.sequences) for each in headers]).T
    if shards.indexes:
        index = _MegatronIndex(documents, tokens, sequences, headers[0].dtype.itemsize, shards.indexes)
        if documents.sum() > MOST_COPIED:
            return index
        key = [shards.indexes.identity(file) for file in range(len(files))], shards.digests
        return _ListedIndex(documents, tokens, build_index("megatron-1", [index], _copied, keys=[key], folder=folder))
    if eos is None:
        return _EvenIndex(documents, tokens)
    limits = np.iinfo(headers[0].dtype)
    eos = whole(f"eos, as a token of {headers[0].dtype.name},", eos, limits.min, limits.max)
    parts = [(shards.sampled[0].take([file]), header) for file, header in enumerate(headers)]
    keys = [(files.identity(file), sampled, eos) for file, sampled in enumerate(shards.digests)]
    stored = build_index("eos-1", parts, partial(_scanned, eos=eos), keys=keys, folder=folder)
    if not stored["found"].any():
        warn(f"no token file holds eos={eos}, so each is one document: check eos and dtype")
    return _ListedIndex(np.diff(stored.bounds("edges")) - 1, tokens, stored)


class _EvenIndex(DocumentIndex):
    """A file's documents have one length."""

    def __init__(self, documents: Ints, tokens: Ints) -> None:
        super().__init__(documents, tokens)
        self._lengths = tokens // documents

    def _within(self, files: Ints, documents: Ints) -> tuple[Ints, Ints]:
        lengths = self._lengths[files]
        return (starts := (documents - self.document_bounds[files]) * lengths), starts + lengths


class _ListedIndex(DocumentIndex):
    """For each file it holds where each document begins, and where the last ends."""

    def __init__(self, documents: Ints, tokens: Ints, stored: Index) -> None:
        super().__init__(documents, tokens)
        self._stored = stored

    def for_thread(self) -> DocumentIndex:
        self._stored.bounds("edges")  # A reader opens so. This brings the index to its node, which a fork could not.
        return self

    def _within(self, files: Ints, documents: Ints) -> tuple[Ints, Ints]:
        edges, entries = self._stored["edges"], documents + files
        return edges[entries], edges[1:][entries]


class _MegatronIndex(DocumentIndex):
    """Reads the entries that are asked for, and checks them against each other."""

    def __init__(self, documents: Ints, tokens: Ints, sequences: Ints, itemsize: int, indexes: FileSet) -> None:
        super().__init__(documents, tokens)
        self._sequences, self._itemsize, self._sizes = sequences, itemsize, tokens * itemsize
        self._ranges: RangeReader = open_ranges(indexes)

    def for_thread(self) -> DocumentIndex:
        twin = copy.copy(self)
        twin._ranges = open_ranges(self._ranges.files)
        return twin

    def _within(self, files: Ints, documents: Ints) -> tuple[Ints, Ints]:
        documents, is_first = documents - self.document_bounds[files], np.ones(len(files), bool)
        is_first[1:] = (documents[1:] != documents[:-1] + 1) | (files[1:] != files[:-1])
        runs, firsts = is_first.cumsum() - 1, is_first.nonzero()[0]  # Consecutive documents are read together.
        counts, run_files = np.bincount(runs), files[firsts]
        sequences = self._sequences[run_files]
        where = IDX_HEADER.size + 12 * sequences + 8 * documents[firsts]
        bounds = self._ranges.gather(Ranges(run_files, where, 8 * (counts + 1))).view("<i8")
        entries = np.arange(len(files)) + runs
        begins, ends = bounds[entries], bounds[entries + 1]
        if (is_odd := (begins < 0) | (ends < begins) | (ends > self._sequences[files])).any():
            raise self._damaged(files[is_odd][0], f"document {documents[is_odd][0]:,}")
        offsets, shifts = self._offsets(run_files, begins[firsts], ends[firsts + counts - 1])
        return offsets[begins + shifts[runs]], offsets[ends + shifts[runs]]

    def _offsets(self, files: Ints, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The edges of some runs of sequences, in tokens, and what to add to a run's sequence to find it there."""
        counts, sequences = ends - firsts, self._sequences[files]
        places = IDX_HEADER.size + np.concatenate([4 * sequences + 8 * firsts, 4 * firsts])
        content = self._ranges.gather(Ranges(np.tile(files, 2), places, np.concatenate([8 * (counts + 1), 4 * counts])))
        edges = edges_of(counts + 1)
        offsets, lengths = content[: 8 * edges[-1]].view("<i8"), content[8 * edges[-1] :].view("<i4")
        # The last sequence has no offset after it.
        offsets[edges[1:][ends == sequences] - 1] = self._sizes[files[ends == sequences]]
        entries = ranges_of(edges[:-1], counts)
        starts, stops = offsets[entries], offsets[entries + 1]
        is_odd = (lengths < 0) | (stops - starts != lengths.astype(np.int64) * self._itemsize)
        is_odd |= (starts < 0) | (starts % self._itemsize != 0) | (stops > self._sizes[files].repeat(counts))
        if is_odd.any():
            raise self._damaged(files.repeat(counts)[is_odd][0], f"sequence {ranges_of(firsts, counts)[is_odd][0]:,}")
        return offsets // self._itemsize, edges[:-1] - firsts

    def _damaged(self, file: int, place: str) -> ValueError:
        return ValueError(
            f"the index {self._ranges.files.path(int(file))!r} is damaged: its entries for {place} do not fit together"
        )


def _copied(index: DocumentIndex) -> dict[str, Array]:
    counts = np.diff(index.document_bounds)
    starts = index.spans(np.arange(counts.sum()))[0] - index.token_bounds[:-1].repeat(counts)
    return {"edges": np.insert(starts, index.document_bounds[1:], np.diff(index.token_bounds))}


def _scanned(part: tuple[Sampled, Header], eos: int) -> dict[str, Array]:
    """A document ends after each `eos`, and where the file does."""
    sampled, (dtype, start, tokens, *_) = part
    sampled.check_copies()

    def ends_in(stream: Any) -> Ints:
        found, step = [], _SCANNED_BYTES // dtype.itemsize
        for first in range(0, tokens, step):
            size = min(step, tokens - first) * dtype.itemsize
            if len(content := stream.read_at(size, start + first * dtype.itemsize)) != size:
                raise OSError(f"got {len(content):,} of {size:,} bytes")
            found.append(np.flatnonzero(np.frombuffer(content, dtype) == eos) + first + 1)
        return np.concatenate(found)

    ends = sampled.files.scan(0, ends_in)
    return {"edges": np.concatenate([[0], ends[ends < tokens], [tokens]]), "found": np.array([len(ends)])}
