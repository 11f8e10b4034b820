"""Finds token files, and reads what each says of itself."""

import io
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from raysample._checks import brief
from raysample._warnings import warn
from raysample.formats.shard_listing import list_shards
from raysample.sources.fingerprint import digest
from raysample.storage.file_set import FileSet
from raysample.storage.location import is_hidden
from raysample.storage.ranges import RangeReader, Ranges, open_ranges
from raysample.storage.retry import retry_read
from raysample.storage.search import Match

IDX_HEADER = struct.Struct("<9sQBQQ")
"""Megatron's: magic, version, dtype, sequences, and documents plus one."""

_KIND = "token file"
_EXTENSIONS = (".idx", ".bin", ".npy")
_COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip", ".npz")
_NO_TOKENS = {
    (b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0"): "is compressed: unpack it",
    (b"PK\x03\x04",): "is a zip archive, as torch.save and np.savez write: save the tokens with np.save",
    (b"PAR1",): "is Parquet: open it with rs.Parquet",
    (b"version https://git-lfs",): "is only a pointer of Git LFS: fetch it with git lfs pull",
}
"""How other files begin. Bare tokens have no header, so any of these would pass for some."""
_IDX_MAGIC = b"MMIDIDX\0\0"
_IDX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""By magic and version."""
_LLMC_MAGICS = (20240520, 20240522, 20240801)
_LLMC_HEADER_BYTES = 1024
_SAMPLE_BYTES = 4096
_THREADS = 64


class Header(NamedTuple):
    dtype: np.dtype[Any]
    start: int
    """The byte at which the tokens begin."""
    tokens: int
    documents: int
    """As far as the file tells."""
    sequences: int = 0
    """Of Megatron's, whose documents are runs of sequences."""


class Sampled(NamedTuple):
    """Files, and a digest of each one's samples as the driver read them."""

    files: FileSet
    digests: list[str]

    def take(self, files: list[int]) -> "Sampled":
        return Sampled(self.files.take(files), [self.digests[file] for file in files])

    def check_copies(self) -> None:
        """Another node may have its own files at these paths, and shards of other tokens often have the same size."""
        if self.files.host not in (None, socket.gethostname()):
            for file, samples in enumerate(_samples(self.files)):
                if digest(samples) != self.digests[file]:
                    raise self.files.changed(file, "this node has another file there than the driver's")


@dataclass(frozen=True, eq=False)
class Shards:
    """Token files of one dtype, none of which is empty."""

    files: FileSet
    indexes: FileSet | None
    """Megatron's `.idx` of each."""
    headers: list[Header]
    digests: list[str]
    """Of some bytes of each file, at its start, middle and end."""
    sampled: list[Sampled]
    """The files, and then any indexes."""


def open_shards(paths: Any, filesystem: Any, dtype: Any) -> Shards:
    dtype = _checked_dtype(dtype)
    files, indexes = _paired(list_shards(paths, filesystem, _KIND, _token_files))
    with ThreadPoolExecutor(1) as thread:  # So that remote files take one round trip less.
        sampling = thread.submit(_samples, files)
        stated, samples = _samples(indexes) if indexes else None, sampling.result()
    sampled = [Sampled(files, list(map(digest, samples)))]
    if indexes and stated:
        sampled.append(Sampled(indexes, list(map(digest, stated))))
        headers = [_idx_header(indexes, file, each[0]) for file, each in enumerate(stated)]
        _check_pairs(open_ranges(indexes), files, headers)
        samples = [own + other for own, other in zip(samples, stated, strict=True)]
    else:
        headers = [_header(files, file, each[0], dtype) for file, each in enumerate(samples)]
    _check_dtypes(files, headers, dtype)
    kept = [file for file, header in enumerate(headers) if header.documents]
    if not kept:
        raise ValueError(f"there are no tokens in {brief(list(files.paths))}")
    if empty := [files.path(file) for file, header in enumerate(headers) if not header.documents]:
        warn(f"left out token files that are empty: {brief(empty)}")
    digests = [digest(headers[file].dtype.str, headers[file][1:], samples[file]) for file in kept]
    headers, sampled = [headers[file] for file in kept], [each.take(kept) for each in sampled]
    return Shards(sampled[0].files, indexes and sampled[1].files, headers, digests, sampled)


def _checked_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        found = None
    if found is None or found.kind not in "iu" or not any(map(str.isdigit, str(dtype))):
        raise ValueError(f"dtype must be a type of whole numbers with its size, such as 'uint16', not {brief(dtype)}")
    return found


def _token_files(matches: list[Match]) -> list[Match]:
    """Also those that are there only compressed, so that they are refused and not left out."""
    names = {match.name for match in matches}

    def holds_tokens(name: str) -> bool:
        stem, extension = os.path.splitext(name)
        if extension.lower() in _COMPRESSED:
            return stem.endswith(_EXTENSIONS) and stem not in names
        return extension in _EXTENSIONS

    return [each for each in matches if not is_hidden(each.name) and (each.is_named or holds_tokens(each.name))]


def _paired(listed: FileSet) -> tuple[FileSet, FileSet | None]:
    """The files of tokens, and Megatron's index of each. Either file of a pair names both."""
    if packed := [path for path in listed.paths if path.lower().endswith(_COMPRESSED)]:
        raise ValueError(f"the {_KIND} {packed[0]!r} is compressed, so its tokens cannot be read by place: unpack it")
    names = list(dict.fromkeys(f"{path[:-4]}.bin" if path.endswith(".idx") else path for path in listed.paths))
    files = _existing(listed, names)
    if lost := sorted(set(names) - set(files.paths)):
        raise ValueError(f"the {_KIND} {lost[0]!r} is missing, though its .idx is there")
    indexes = _existing(listed, [f"{name[:-4]}.idx" for name in names if name.endswith(".bin")])
    if 0 < len(indexes) < len(files):
        alone = sorted(set(names) - {f"{path[:-4]}.bin" for path in indexes.paths})
        raise ValueError(
            f"the {_KIND} {alone[0]!r} has no .idx, and others have theirs: "
            "put it back, or make files of different formats sources of a Mix"
        )
    return files, indexes or None


def _existing(listed: FileSet, paths: list[str]) -> FileSet:
    known = {path: number for number, path in enumerate(listed.paths)}
    if all(path in known for path in paths):
        return listed.take([known[path] for path in paths])

    def look_up(path: str) -> Any:
        return retry_read(lambda: listed.filesystem.get_file_info(path), repr(path))

    with ThreadPoolExecutor(_THREADS) as threads:
        infos = [info for info in threads.map(look_up, paths) if info.size is not None]
    return FileSet.of(listed.filesystem, infos, _KIND)


def _samples(files: FileSet) -> list[list[bytes]]:
    sizes = np.minimum(files.sizes, _SAMPLE_BYTES).repeat(3)
    offsets = (files.sizes.repeat(3) - sizes) * np.tile([0, 1, 2], len(files)) // 2
    contents = open_ranges(files).read(Ranges(np.arange(len(files)).repeat(3), offsets, sizes))
    return [contents[start : start + 3] for start in range(0, len(contents), 3)]


def _header(files: FileSet, file: int, head: bytes, dtype: np.dtype[Any] | None) -> Header:
    size, where = files.sizes.item(file), files.describe(file)
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if head.startswith(npy.MAGIC_PREFIX):
        header = _npy_header(head, where)
    elif magic in _LLMC_MAGICS:
        if (magic, version) not in _LLMC_DTYPES:
            raise ValueError(f"{where} is llm.c's with magic {magic} and version {version}, which is no training data")
        header = Header(np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_HEADER_BYTES, count, min(count, 1))
    elif not size:
        header = Header(dtype or np.dtype(np.uint8), 0, 0, 0)
    elif advice := next((advice for starts, advice in _NO_TOKENS.items() if head.startswith(starts)), None):
        raise ValueError(f"{where} {advice}")
    elif dtype is None:
        raise ValueError(
            f"{where} does not state its dtype, and has no Megatron .idx beside it: "
            "pass the dtype that it was written with, as in dtype='uint16'"
        )
    elif size % dtype.itemsize:
        raise ValueError(
            f"{where} ends at byte {size:,}, in the middle of a {dtype}: it is cut short, or of another dtype"
        )
    else:
        header = Header(dtype, 0, size // dtype.itemsize, 1)
    if size != (end := header.start + header.tokens * header.dtype.itemsize):
        raise ValueError(
            f"{where} has {size:,} bytes, but its header says {header.tokens:,} tokens, which end at byte {end:,}: "
            "it is cut short or damaged"
        )
    return header


def _npy_header(head: bytes, where: str) -> Header:
    stream = io.BytesIO(head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except ValueError as error:
        raise ValueError(f"{where} has a damaged header: {error}") from error
    if dtype.hasobject:
        raise ValueError(f"{where} holds pickled objects: save the tokens flat, with an eos after each document")
    if len(shape) not in (1, 2) or (is_fortran and len(shape) == 2):
        raise ValueError(
            f"{where} holds an array of shape {shape}{' in Fortran order' * is_fortran}: "
            "save the tokens flat, or in C order with a document in each row"
        )
    tokens = int(np.prod(shape))
    return Header(dtype, stream.tell(), tokens, min(tokens, shape[0] if len(shape) == 2 else 1))


def _idx_header(indexes: FileSet, file: int, head: bytes) -> Header:
    """Its `tokens` are yet to be filled in."""
    size, where = indexes.sizes.item(file), f"the index {indexes.path(file)!r}"
    if len(head) < IDX_HEADER.size or not head.startswith(_IDX_MAGIC):
        raise ValueError(f"{where} does not begin with Megatron's header: it has {size:,} bytes, from {head[:9]!r} on")
    _, version, code, sequences, bounds = IDX_HEADER.unpack_from(head)
    if version != 1 or code not in _IDX_DTYPES or not bounds:
        raise ValueError(f"{where} has an unknown header, with version {version}, dtype {code} and {bounds} bounds")
    end = IDX_HEADER.size + 12 * sequences + 8 * bounds
    if size not in (end, end + sequences):  # A multimodal one ends in a byte for each sequence.
        raise ValueError(
            f"{where} has {size:,} bytes, but its {sequences:,} sequences in {bounds - 1:,} documents end at byte "
            f"{end:,}: it is cut short or damaged"
        )
    return Header(np.dtype(_IDX_DTYPES[code]), 0, 0, bounds - 1, sequences)


def _check_pairs(indexes: RangeReader, files: FileSet, headers: list[Header]) -> None:
    """Each index must end where its tokens do. Fills in how many those are."""
    sequences, documents = np.array([(header.sequences, header.documents) for header in headers]).T
    # The last length, the last offset with the first bound after it, and the last bound.
    offsets = IDX_HEADER.size + np.stack([4 * sequences - 4, 12 * sequences - 8, 12 * sequences + 8 * documents], 1)
    ranges = Ranges(np.arange(len(files)).repeat(3), offsets.ravel(), np.tile([4, 16, 8], len(files)))
    for file, (length, offset, first, last) in enumerate(struct.iter_unpack("<iqqq", b"".join(indexes.read(ranges)))):
        header, size, where = headers[file], files.sizes.item(file), f"index {indexes.files.path(file)!r}"
        if (first, last) != (0, header.sequences):
            raise ValueError(
                f"the documents of the {where} cover the sequences from {first:,} up to {last:,}, of "
                f"{header.sequences:,}: it is damaged, or was written without end_document"
            )
        if size != (end := offset + length * header.dtype.itemsize if header.sequences else 0):
            raise ValueError(
                f"{files.describe(file)} has {size:,} bytes, but the last document of its {where} ends at byte "
                f"{end:,}: it is cut short, or the two are no pair"
            )
        headers[file] = header._replace(tokens=size // header.dtype.itemsize)


def _check_dtypes(files: FileSet, headers: list[Header], given: np.dtype[Any] | None) -> None:
    stated = [(file, header.dtype) for file, header in enumerate(headers) if header.documents]
    for file, dtype in stated:
        if dtype.kind not in "iu":
            raise ValueError(f"{files.describe(file)} holds {dtype}, and tokens are whole numbers")
        if given is not None and dtype != given:
            raise ValueError(f"{files.describe(file)} says that it holds {dtype}, and not {given}: leave dtype out")
        if dtype != stated[0][1]:
            raise ValueError(
                f"{files.describe(file)} holds {dtype}, and {files.path(stated[0][0])!r} holds {stated[0][1]}: "
                "make them sources of a Mix"
            )
