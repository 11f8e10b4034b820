"""One file of a file system that is not the operating system's, opened for requests from many threads."""

import hashlib
import io
import os
import pickle
import threading
import time
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import fs

from raysample._arrays import Array, Ints
from raysample.storage.filesystems import StrictHandler
from raysample.storage.io_threads import THREADS

UNKNOWN_TIME = -1
_OBJECT_STORES = ("s3", "gcs", "abfs")
_RECENT_SECONDS = 3
_MARKS = (0xF5, 0xF6)
_building = threading.Lock()
os.register_at_fork(before=_building.acquire, after_in_parent=_building.release, after_in_child=_building.release)


class RemoteFile:
    """Opening it takes one request, which also tells its size, its time of change and its tag."""

    size: int
    modified: int
    tag: str | None
    """Differs for any other content, as an ETag does. None if the file system tells nothing of the kind."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path, self._stream = filesystem, path, None
        self.lock, self.seen_at = threading.Lock(), time.monotonic()
        """When the last request began that found it unchanged."""
        # On GCS a stream begins a download, and its time and ETag also change with the object's metadata.
        self._gcs = _GcsObject(filesystem, path) if _type_of(filesystem) == "gcs" else None
        if is_object_store(filesystem) and not self._gcs:
            self._stream = filesystem.open_input_file(path)
            facts = {name.lower(): value.decode() for name, value in self._stream.metadata().items()}
            written = facts.get("last-modified")
            self.size, self.tag = self._stream.size(), facts.get("etag")
            self.modified = int(datetime.fromisoformat(written).timestamp()) * 10**9 if written else UNKNOWN_TIME
            return
        if (info := filesystem.get_file_info(path)).size is None:
            raise FileNotFoundError(path)
        self.size, self.modified, self.tag = info.size, modified_at(info), None
        if self.modified != UNKNOWN_TIME:
            self.tag = str(self.modified) if self.modified % 10**9 else None
        elif isinstance(handler := getattr(filesystem, "handler", None), StrictHandler):
            self.tag = {name.lower(): value for name, value in handler.fs.info(path).items()}.get("etag")

    def read_into(self, buffer: Array, offset: int) -> None:
        """Fill an array of bytes by one request. Raises OSError if fewer arrive."""
        if not len(buffer):
            return
        if self._stream is None:
            content = self._read(offset, len(buffer))
            if len(content) == len(buffer):
                buffer[:] = np.frombuffer(content, np.uint8)
                return
        else:
            # Arrow says that an S3 response filled the buffer even if it was shorter. One that did changes the last
            # byte from at least one of two marks.
            for mark in _MARKS:
                buffer[-1] = mark
                if self._stream.get_stream(offset, len(buffer)).readinto(buffer) == len(buffer) and buffer[-1] != mark:
                    return
        raise OSError(f"fewer than the {len(buffer):,} bytes from byte {offset:,} on arrived")

    def is_all_of(self, content: Array) -> bool:
        """Whether these bytes are known to be the version that was opened. The ETag of a small object is its MD5."""
        if len(content) != self.size or self.tag is None:
            return False
        return self.tag.strip('"') == hashlib.md5(content.data, usedforsecurity=False).hexdigest()

    def _read(self, offset: int, size: int) -> Any:
        if self._gcs:
            return self._gcs.read_whole(size) if size == self.size else self._gcs.read_range(offset, size)
        handler: Any = getattr(self._filesystem, "handler", None)
        if type(handler) is StrictHandler and handler.fs.async_impl:  # Its files would read megabytes ahead.
            return handler.fs.cat_file(self._path, offset, offset + size)
        with self._filesystem.open_input_file(self._path) as stream:
            return stream.read_at(size, offset)


class _GcsObject:
    """The first use of one of Arrow's seekable GCS files asks for the whole object, with the GIL held.

    So that is done once at most, and not for an object that is read in one piece.
    """

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path, self._lock = filesystem, path, threading.Lock()
        self._file: Any = None

    def read_whole(self, size: int) -> Any:
        with self._filesystem.open_input_stream(self._path, compression=None) as stream:
            return stream.read_buffer(size)

    def read_range(self, offset: int, size: int) -> Any:
        with self._lock:
            if self._file is None:
                if (file := self._filesystem.open_input_file(self._path)).closed:  # How Arrow tells of a failure.
                    raise OSError("the download did not begin")
                file.seek(max(0, file.size() - 1))  # Ends that download, which would keep a connection.
                self._file = file
        return self._file.get_stream(offset, size).read_buffer(size)


class RemoteStream(io.RawIOBase):
    """For `pyarrow.PythonFile`. `fetch` fills an array with the bytes from an offset on."""

    def __init__(self, size: int, fetch: Callable[[int, Array], None]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size if size >= 0 else self._size))

    def read_buffer(self, size: int) -> Any:
        """What Arrow calls in place of `read`, to spare a copy."""
        start, size = self._position, max(0, min(size, self._size - self._position))
        content = self._buffer_at(start, size)
        self._position = start + size
        return content

    def _buffer_at(self, start: int, size: int) -> Any:
        self._fetch(start, content := np.empty(size, np.uint8))
        return pa.py_buffer(content)


def modified_at(info: Any) -> int:
    return UNKNOWN_TIME if info.mtime_ns is None else int(info.mtime_ns)


def just_written(filesystem: Any, modified: Ints) -> list[int]:
    """The objects that could be written again and keep their time of change, which a store gives in whole seconds."""
    if not (len(modified) and is_object_store(filesystem)):
        return []
    now = max(time.time_ns(), int(modified.max()))  # The store's clock may be ahead.
    return np.flatnonzero(modified > now - _RECENT_SECONDS * 10**9).tolist()


def is_object_store(filesystem: Any) -> bool:
    return _type_of(filesystem) in _OBJECT_STORES


def _type_of(filesystem: Any) -> str:
    while type(filesystem) is fs.SubTreeFileSystem:
        filesystem = filesystem.base_fs
    return str(filesystem.type_name)


def is_same_storage(one: Any, other: Any) -> bool:
    """Arrow's `equals` compares the keys in use, and two clients of one role may each have been given their own."""
    return bool((is_object_store(one) and one.__reduce__() == other.__reduce__()) or one.equals(other))


def own_client(filesystem: Any) -> Any:
    """The same file system, with connections that no other process shares, and enough of them for all threads."""
    return _client(pickle.dumps(filesystem), os.getpid()) if is_object_store(filesystem) else filesystem


@lru_cache(maxsize=64)
def _client(pickled: bytes, process: int) -> Any:
    with _building:
        usual = pa.io_thread_count()
        pa.set_io_thread_count(max(usual, THREADS))  # An S3 client takes its limit of connections from this.
        try:
            return pickle.loads(pickled)
        finally:
            pa.set_io_thread_count(usual)
