"""Indexes of data that has none: built once, part by part, kept on disk, and memory-mapped wherever they are used.

Each part is kept in a file of its own, so that data which gains a file needs only that one read. The parts are also
joined into one file, so that a batch is looked up in one call however many files it draws from.
"""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]

from raysample._arrays import Array, Ints
from raysample._process import in_ray
from raysample.sources.fingerprint import digest
from raysample.sources.index_file import VERSION, DamagedIndexError, IndexFile, write_copy, write_joined, write_part
from raysample.sources.index_folders import IndexFolders, private_folder
from raysample.storage.io_threads import Threads

if TYPE_CHECKING:
    from raysample.sources.index_tasks import Holder

Build: TypeAlias = Callable[[Any], Mapping[str, Array]]

_THREADS = 8
_QUIET_SECONDS = 2


def build_index(
    kind: str, parts: Sequence[Any], build: Build, *, keys: Sequence[Any], folder: str | os.PathLike[str] | None = None
) -> "Index":
    """The index of some parts, such as files. Only those that have not been indexed before are read.

    Args:
        kind: A name that ends in a version, such as "tar-1". Change it when `build` changes what it gives.
        parts: What `build` takes. There is at least one.
        build: Gives flat arrays of numbers, with the same names and dtypes for every part. It runs on Ray if that is
            running, so it and the parts must be picklable.
        keys: For each part, plain values that hold all that its arrays depend on.
        folder: A folder or a URI to keep the index in, if not this user's own.
    """
    recipe = _IndexRecipe(kind, parts, build, [digest(VERSION, key) for key in keys])
    folders = IndexFolders.of(folder)
    if file := folders.find_local(recipe.name):
        folders.share(file, is_new=False)
    else:
        with folders.writing(recipe.name):
            file = folders.find(recipe.name) or recipe.write(folders)
    index = Index(recipe, file.checksum, folders)
    vars(index)["_file"] = file
    return index


@dataclass(frozen=True, eq=False)
class _IndexRecipe:
    kind: str
    parts: Sequence[Any]
    build: Build
    keys: list[str]

    @cached_property
    def name(self) -> str:
        return self._name_of(self.keys[0] if len(self.keys) == 1 else digest(self.keys))

    def write(self, folders: IndexFolders) -> IndexFile:
        names = [self._name_of(key) for key in self.keys]
        with ThreadPoolExecutor(_THREADS) as threads:
            # A single part's file is the whole index, which the caller has looked for.
            found = threads.map(folders.find, names) if len(names) > 1 else []
            files = {number: file for number, file in enumerate(found) if file}
        missing = {number: part for number, part in enumerate(self.parts) if number not in files}
        with closing(_built(self.build, missing)) as built:
            for number, arrays in tqdm(built, f"Indexing ({self.kind})", len(missing), delay=_QUIET_SECONDS):
                files[number] = write_part(folders.local / names[number], arrays)
                folders.share(files[number], is_new=True)
        if len(names) == 1:
            return files[0]
        joined = write_joined(folders.local / self.name, [files[number] for number in range(len(names))])
        folders.share(joined, is_new=True)
        return joined

    def _name_of(self, key: str) -> str:
        return f"{self.kind}-{key}.index"


@dataclass(frozen=True, eq=False)
class Index:
    """Named arrays, each of all parts end to end. It pickles without them, and finds them again on any node."""

    _recipe: _IndexRecipe
    _checksum: str
    _folders: IndexFolders
    _holder: "Holder | None" = None

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def bounds(self, name: str) -> Ints:
        """Where each part begins in an array, and where the last ends."""
        return self._bounds[name]

    def part(self, number: int, name: str) -> Array:
        start, stop = self.bounds(name)[number : number + 2]
        return self[name][start:stop]

    def __reduce__(self) -> tuple[Any, ...]:
        holder = self._holder
        if holder is None and in_ray() and "_file" in vars(self):
            from raysample.sources.index_tasks import Holder

            with suppress(OSError):  # The file has been deleted, and others will build it again.
                holder = Holder.here(self._file.path)
        return Index, (self._recipe, self._checksum, self._folders, holder)

    @cached_property
    def _bounds(self) -> dict[str, Ints]:
        return {name: np.array(each["bounds"], np.int64) for name, each in self._file.layout.items()}

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        try:
            return self._file.mapped()
        except FileNotFoundError:  # The folder has been cleared since.
            del vars(self)["_file"]
            return self._file.mapped()

    @cached_property
    def _file(self) -> IndexFile:
        name, own = self._recipe.name, replace(self._folders, local=private_folder())
        if file := self._if_same(self._folders.find_local(name)):
            return file
        with own.writing(name):
            file = self._if_same(own.find(name)) or self._if_same(self._from_holder(own))
            file = file or self._if_same(self._recipe.write(replace(own, remote=None)))
        if file is None:
            raise ValueError(
                f"the index {name} comes out otherwise here than where the source was made, so the data has changed: "
                "put it back, or build the plan again"
            )
        return file

    def _if_same(self, file: IndexFile | None) -> IndexFile | None:
        return file if file and file.checksum == self._checksum else None

    def _from_holder(self, folders: IndexFolders) -> IndexFile | None:
        if self._holder and in_ray():
            with suppress(FileNotFoundError, DamagedIndexError):
                return write_copy(folders.local / self._recipe.name, self._holder.pieces())
        return None


def _built(build: Build, parts: Mapping[int, Any]) -> Generator[tuple[int, Mapping[str, Array]], None, None]:
    """Each part's number and arrays, as they finish. Few are in memory at once."""
    build_here = partial(_built_here, Threads(_THREADS, "raysample-index"), build, parts)
    if in_ray() and len(parts) > 1:
        from raysample.sources.index_tasks import built_on_ray

        yield from built_on_ray(build, parts, build_here)
    else:
        yield from build_here(list(parts))


def _built_here(
    threads: Threads, build: Build, parts: Mapping[int, Any], numbers: list[int]
) -> Iterator[tuple[int, Mapping[str, Array]]]:
    """Not on a `ThreadPoolExecutor`, with which Ctrl-C would wait for the files that are being read."""
    waiting = iter(numbers)
    running: dict[Future[Mapping[str, Array]], int] = {}
    while True:
        for number in islice(waiting, _THREADS - len(running)):
            running[threads.submit(partial(build, parts[number]))] = number
        if not running:
            return
        for done in wait(running, return_when=FIRST_COMPLETED).done:
            yield running.pop(done), done.result()
