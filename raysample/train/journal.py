"""A plan's history in the run's storage, as numbered JSON entries.

Object stores cannot append, so each entry is a file of its own that appears whole or not at all. Every 256 of them are
joined into one file, which keeps a long history quick to read.
"""

import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

from pyarrow import fs

Entry: TypeAlias = dict[str, Any]

VERSION = 1
FOLDER = "raysample"
LARGEST_FILE = 2**30

_JOINED = 256
_TRIES = 4
_NAME = re.compile(r"(\d{10})(?:-(\d{10}))?\.jsonl")


class Journal:
    """Use `read` first, and then `append`. One process at a time may append."""

    def __init__(self, filesystem: Any, run_folder: str, key: str) -> None:
        self._filesystem = filesystem
        # With the prefix, not even a key of ".." leaves the folder.
        self.folder = f"{run_folder.rstrip('/')}/{FOLDER}/journal-{quote(key, safe='')}"
        self._count = 0
        self._loose: list[bytes] = []
        self._torn: str | None = None

    def read(self) -> list[Entry]:
        """All entries. A last one that was cut short was never acknowledged, and is left out."""
        try:
            return self._read()
        except FileNotFoundError:  # The writer joined some files meanwhile.
            return self._read()

    def append(self, entry: Entry) -> None:
        """Returns once the entry is stored."""
        line = json.dumps({"version": VERSION, "number": self._count, **entry}, allow_nan=False).encode() + b"\n"
        if self._torn:
            self._filesystem.delete_file(self._torn)
            self._torn = None
        if not self._count:
            self._filesystem.create_dir(self.folder)
        self._create(self._path(self._count), line)
        self._count += 1
        self._loose.append(line)
        if len(self._loose) >= _JOINED:
            with suppress(OSError):  # The entry is safe, and the next one tries again.
                self._join()

    def _read(self) -> list[Entry]:
        spans = self._spans()
        paths = [self._path(*span) for span in spans]
        with ThreadPoolExecutor(16) as pool:
            contents = list(pool.map(self._content, paths))
        entries: list[Entry] = []
        self._loose, self._torn = [], None
        for (first, last), path, content in zip(spans, paths, contents, strict=True):
            if first > len(entries):
                raise ValueError(f"the journal in {self.folder} lacks entry {len(entries)}: restore the missing file")
            try:
                found = list(_parse(content, range(first, last + 1)))
            except ValueError as error:
                if first == last and path == paths[-1]:
                    self._torn = path
                    break
                raise ValueError(f"the journal's file {path} is damaged ({error}): restore it") from error
            if newer := [entry["version"] for entry in found if entry["version"] > VERSION]:
                raise ValueError(
                    f"{path} has format version {newer[0]}, and this raysample reads up to {VERSION}: upgrade it"
                )
            entries[first:] = found
            self._loose = [*self._loose, content.rstrip() + b"\n"] if first == last else []
        self._count = len(entries)
        return entries

    def _spans(self) -> list[tuple[int, int]]:
        """The first and last entry of each file, leaving out files that a joined one has replaced."""
        listing = self._filesystem.get_file_info(fs.FileSelector(self.folder, allow_not_found=True))
        names = filter(None, (_NAME.fullmatch(info.base_name) for info in listing))
        spans: list[tuple[int, int]] = []
        for first, last in sorted(
            ((int(name[1]), int(name[2] or name[1])) for name in names), key=lambda span: (span[0], -span[1])
        ):
            if not spans or last > spans[-1][1]:
                spans.append((first, last))
        return spans

    def _path(self, first: int, last: int | None = None) -> str:
        return f"{self.folder}/{first:010d}{'' if last in (None, first) else f'-{last:010d}'}.jsonl"

    def _content(self, path: str) -> bytes:
        with self._filesystem.open_input_file(path) as stream:
            if stream.size() > LARGEST_FILE:
                raise ValueError(f"{path} is not part of a journal: it is larger than {LARGEST_FILE // 2**20} MiB")
            return bytes(stream.read())

    def _join(self) -> None:
        numbers = range(self._count - len(self._loose), self._count)
        self._create(self._path(numbers[0], numbers[-1]), b"".join(self._loose))
        self._loose = []
        # The last stays: were it gone, a second job that is about to write it would not notice this one.
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(self._filesystem.delete_file, map(self._path, numbers[:-1])))

    def _create(self, path: str, content: bytes) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                if self._filesystem.get_file_info(path).type == fs.FileType.NotFound:
                    self._write(path, content)
                elif self._content(path) != content:
                    raise RuntimeError(
                        f"another job has written {path}: two runs at once need different names or storage"
                    )
                return
            except OSError:
                if not tries_left:
                    raise
                time.sleep(1 / 2**tries_left)

    def _write(self, path: str, content: bytes) -> None:
        draft = f"{self.folder}/.{uuid.uuid4().hex}.tmp"
        if self._filesystem.type_name == "local":
            _write_durably(draft, path, content)
            return
        # An object appears only once it is whole. Any other file system gets a draft, and a rename.
        is_atomic = self._filesystem.type_name in ("s3", "gcs")
        with self._filesystem.open_output_stream(path if is_atomic else draft) as stream:
            stream.write(content)
        if not is_atomic:
            self._filesystem.move(draft, path)


def journal_keys(filesystem: Any, run_folder: str) -> list[str]:
    """The keys of the datasets that have a journal in a run's folder."""
    listing = filesystem.get_file_info(fs.FileSelector(f"{run_folder.rstrip('/')}/{FOLDER}", allow_not_found=True))
    return sorted(
        unquote(info.base_name.removeprefix("journal-")) for info in listing if info.base_name.startswith("journal-")
    )


def _parse(content: bytes, numbers: range) -> Iterator[Entry]:
    lines = [line for line in content.splitlines() if line.strip()]
    if len(lines) != len(numbers):
        raise ValueError(f"it has {len(lines)} entries, not {len(numbers)}")
    for number, line in zip(numbers, lines, strict=True):
        try:
            entry = json.loads(line)
        except RecursionError:
            entry = None
        if not isinstance(entry, dict) or not isinstance(entry.get("version"), int) or entry.get("number") != number:
            raise ValueError(f"entry {number} is not where it should be")
        yield entry


def _write_durably(draft: str, path: str, content: bytes) -> None:
    """pyarrow has no fsync, and without one a power cut could take back what was acknowledged."""
    with open(draft, "wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    os.rename(draft, path)
    with suppress(OSError):  # Some mounts cannot sync a folder.
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
