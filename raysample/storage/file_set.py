"""The files of a source as the driver listed them, and reads that make sure that they are still the same."""

import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from raysample._arrays import Array, Ints
from raysample._checks import brief
from raysample.storage import io_threads
from raysample.storage.filesystems import is_local, local_path, place_of
from raysample.storage.location import public
from raysample.storage.remote_file import (
    UNKNOWN_TIME,
    RemoteFile,
    RemoteStream,
    is_same_storage,
    just_written,
    modified_at,
    own_client,
)
from raysample.storage.retry import retry_read

_Result = TypeVar("_Result")
_MOST_OPEN = 2**14
_LOCKS = 256
_SECOND = 10**9


class _Opened:
    """What one process has opened of remote files. A pickle leaves it behind."""

    def __init__(self) -> None:
        self.process, self.client = os.getpid(), None
        self.files: dict[int, RemoteFile] = {}
        self.locks = [threading.Lock() for _ in range(_LOCKS)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Opened, ()


@dataclass(frozen=True, eq=False, repr=False)
class FileSet:
    """Files, by their numbers. Each read is retried, and refused if its file has changed since the listing."""

    filesystem: Any
    kind: str
    """What a message calls one, such as "tar file"."""
    _paths: Any
    """An Arrow array, as there may be millions."""
    sizes: Ints
    modified: Ints
    host: str | None
    """Of local files: where `modified` holds. Another node may have its own copies."""
    _tags: dict[str, str | None] = field(default_factory=dict)
    """By path, of objects that were so new at the listing that their time of change would not show a rewrite."""
    _first_seen: dict[tuple[str, int], int] = field(default_factory=dict, init=False)
    """By host and file: the time of change that a node's own copy must keep."""
    _opened: _Opened = field(default_factory=_Opened, init=False)

    @classmethod
    def of(cls, filesystem: Any, infos: Sequence[Any], kind: str = "file") -> "FileSet":
        """From a `pyarrow.fs.FileInfo` for each."""
        for info in infos:
            if info.size is None:
                raise ValueError(f"the {kind} {info.path!r} is missing: every worker must be able to read it")
        host = socket.gethostname() if is_local(filesystem) else None
        paths = pa.array([info.path for info in infos], pa.large_string())
        sizes = np.array([info.size for info in infos], np.int64)
        modified = np.array([_modified(filesystem, info) for info in infos], np.int64)
        files = cls(filesystem, kind, paths, sizes, modified, host)
        recent = {file: io_threads.submit(partial(files.remote, file)) for file in just_written(filesystem, modified)}
        files._tags.update({files.path(file): opening.result().tag for file, opening in recent.items()})
        return files

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def is_local(self) -> bool:
        return self.host is not None

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self._paths.to_pylist())

    def path(self, file: int) -> str:
        return str(self._paths[file].as_py())

    def describe(self, file: int) -> str:
        return f"the {self.kind} {self.path(file)!r}"

    def take(self, files: Sequence[int] | Ints) -> "FileSet":
        chosen = np.asarray(files, np.int64)
        return replace(self, _paths=self._paths.take(chosen), sizes=self.sizes[chosen], modified=self.modified[chosen])

    def identity(self, file: int) -> str:
        """A digest of a file's place, size and time of change, as they were listed."""
        facts = place_of(self.filesystem), self.path(file), self.sizes.item(file), self.modified.item(file)
        return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()

    def version(self, file: int) -> str | None:
        """Tells a remote file's content from any other, in the key of a cache entry. None if nothing does."""
        tag = None if self.is_local else self.remote(file).tag
        return tag and f"{self.identity(file)} {tag}"

    def remote(self, file: int) -> RemoteFile:
        """As this process first found it."""
        opened = self._here()
        with opened.locks[file % _LOCKS]:
            if (found := opened.files.get(file)) is None:
                if len(opened.files) >= _MOST_OPEN:
                    opened.files = {}
                found = opened.files[file] = self._open(file)
        return found

    def is_open(self, file: int) -> bool:
        return file in self._here().files

    def read(self, file: int, offset: int, size: int) -> bytes:
        """One range of bytes."""
        self.require_within(file, offset + size)
        if self.is_local:
            return bytes(self.scan(file, lambda stream: stream.read_at(size, offset) if size else b""))
        self.fetch(file, offset, content := np.empty(size, np.uint8))
        self.check(file)
        return content.tobytes()

    def fetch(self, file: int, offset: int, buffer: Array) -> None:
        """Fill an array with bytes of a remote file. They are not to be used before a later `check`."""

        def once() -> None:
            try:
                remote.read_into(buffer, offset)
            except OSError:
                self._require_tag(file, self._open_once(file))
                raise

        remote = self.remote(file)
        retry_read(once, self.describe(file))

    def scan(self, file: int, read: Callable[[Any], _Result]) -> _Result:
        """What `read` makes of the file, as a `pyarrow.NativeFile`. After an OSError it is called again."""

        def once() -> _Result:
            # The check comes last, which covers a change during the read, and explains a read that failed of one.
            try:
                with self._stream(file) as stream:
                    return read(stream)
            finally:
                self.check(file)

        if not self.is_local:
            self.remote(file)
        return retry_read(once, self.describe(file))

    def check(self, file: int) -> None:
        """Raise a ValueError if the file has changed or gone."""
        if self.is_local:
            status = retry_read(lambda: os.stat(self.local_path(file)), self.describe(file))
            self.require_same(file, status.st_size, status.st_mtime_ns)
            return
        asked, remote = time.monotonic(), self.remote(file)
        with remote.lock:
            if remote.seen_at < asked:  # Or else one request has served several threads.
                began = time.monotonic()
                self._require_tag(file, self._open(file))
                remote.seen_at = began

    def local_path(self, file: int) -> str:
        return str(local_path(self.filesystem, self.path(file)))

    def require_same(self, file: int, size: int, modified: int) -> None:
        if size != (listed := self.sizes.item(file)):
            raise self.changed(file, f"it had {listed:,} bytes and has {size:,}")
        listed = self.modified.item(file)
        if self.host is None:
            # An object store gives whole seconds for one file, and may give more digits in a listing.
            unit = 1 if listed % _SECOND and modified % _SECOND else _SECOND
            is_same = UNKNOWN_TIME in (listed, modified) or listed // unit == modified // unit
        elif self.host == (host := socket.gethostname()):
            is_same = modified == listed
        else:
            is_same = modified == self._first_seen.setdefault((host, file), modified)
        if not is_same:
            raise self.changed(file, "it has been written again")

    def require_within(self, file: int, stop: int) -> None:
        if stop > (size := self.sizes.item(file)):
            raise ValueError(
                f"{self.describe(file)} has {size:,} bytes, and a row ends at byte {stop:,}: it is cut short, or its "
                "index is another file's"
            )

    def changed(self, file: int, how: str) -> ValueError:
        return ValueError(
            f"{self.describe(file)} has changed since the plan was built ({how}): put it back, or build the plan again"
        )

    def _stream(self, file: int) -> Any:
        if self.is_local:
            return self.filesystem.open_input_file(self.path(file))
        # Arrow's own stream would take a request to open, and let a short response pass.
        return pa.PythonFile(RemoteStream(self.sizes.item(file), partial(self.fetch, file)), mode="r")

    def _here(self) -> _Opened:
        if self._opened.process != os.getpid():
            vars(self)["_opened"] = _Opened()
        return self._opened

    def _client(self) -> Any:
        opened = self._here()
        opened.client = opened.client or own_client(self.filesystem)
        return opened.client

    def _open(self, file: int) -> RemoteFile:
        return retry_read(lambda: self._open_once(file), self.describe(file))

    def _open_once(self, file: int) -> RemoteFile:
        found = RemoteFile(self._client(), self.path(file))
        self.require_same(file, found.size, found.modified)
        if found.tag != self._tags.get(self.path(file), found.tag):
            raise self.changed(file, "it has been written again")
        return found

    def _require_tag(self, file: int, found: RemoteFile) -> None:
        if found.tag != self._here().files.get(file, found).tag:
            raise self.changed(file, "it has been written again")


def find_paths(paths: Any, kind: str, files_of: Callable[[Any], tuple[Any, list[Any]]]) -> FileSet:
    """The files of one path or several. `files_of` gives a path's file system, and an info for each of its files."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not (isinstance(given, Sequence) and given and all(isinstance(path, str | os.PathLike) for path in given)):
        raise ValueError(f"a source of {kind}s needs a file, a folder, a glob or a list of those, not {brief(paths)}")
    listed = [files_of(path) for path in given]
    filesystem = listed[0][0]
    if other := [path for path, (each, _) in zip(given, listed, strict=True) if not is_same_storage(each, filesystem)]:
        raise ValueError(
            f"{public(given[0])} and {public(other[0])} are on different storage: make them sources of a Mix"
        )
    infos, seen = [info for _, found in listed for info in found], set()
    for info in infos:
        if info.path in seen:
            raise ValueError(f"the paths name {info.path!r} twice, which would repeat its rows: name it once")
        seen.add(info.path)
    return FileSet.of(filesystem, infos, kind)


def fits(name: str, part: str) -> bool:
    """Whether a name matches a part of a glob. Letter case counts, except in the extension."""
    stem, extension = os.path.splitext(name)
    return fnmatchcase(name, part) or fnmatchcase(stem + extension.lower(), part)


def _modified(filesystem: Any, info: Any) -> int:
    if is_local(filesystem) and filesystem.type_name != "local":  # fsspec's times are floats, which lose digits.
        return os.stat(str(local_path(filesystem, info.path))).st_mtime_ns
    return modified_at(info)
