"""Finds plans' states in a checkpoint, without downloading the model beside them."""

import io
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from pyarrow import fs

from raysample.plan import state as states
from raysample.run.journal import journal_keys
from raysample.storage.folder import Folder
from raysample.storage.location import Location
from raysample.storage.retry import retry_read

CHECKPOINT = "checkpoint"
"""How the name of each checkpoint of Ray's begins, and the folder in it to which Ray's callback copies a Trainer's."""


class SavedStates:
    """The states of these keys, fetched at once: Ray may delete the checkpoint before the last of them is needed."""

    def __init__(self, filesystem: Any, folder: str, keys: Iterable[str]) -> None:
        self.folder = folder
        self._files = Folder(filesystem, folder)
        self._contents: dict[str, bytes] = {}
        for key in keys:
            if (content := retry_read(partial(self._fetch, key), f"the state {self._path(key)}")) is not None:
                self._contents[key] = content
        self.is_gone = not self._contents and not retry_read(lambda: self._files.has(""), f"the checkpoint {folder}")

    def get(self, key: str) -> Any:
        """The state that was saved for `key`, or None if there is none."""
        if key not in self._contents:
            return None
        content = states.read_file(self._path(key), io.BytesIO(self._contents[key]))
        try:
            states.SavedState.from_dict(content)
        except ValueError as error:
            raise ValueError(f"{self._path(key)}: {error}") from error
        return content

    def _fetch(self, key: str) -> bytes | None:
        name = states.file_name(key)
        is_file = self._files.type_of(name) == fs.FileType.File
        return self._files.read(name, states.LARGEST_FILE + 1) if is_file else None

    def _path(self, key: str) -> str:
        return self._files.path_of(states.file_name(key))


class Checkpoint(NamedTuple):
    states: Location
    """The folder that has the files."""
    keys: list[str]
    run: Location
    """Where its run's journals are, unless it was moved."""

    def read(self, key: str) -> Any:
        return SavedStates(self.states.filesystem, self.states.path, [key]).get(key)


def find_checkpoint(folder: Location) -> Checkpoint | None:
    """None unless it has states, itself or in the folder of a Hugging Face Trainer. It may also be that folder."""
    listing = folder.listing()
    if keys := _keys(listing):
        above = folder.parent
        is_inner = folder.name == CHECKPOINT and above.name.startswith(CHECKPOINT) and not _is_run(above)
        return Checkpoint(folder, keys, above.parent if is_inner else above)
    if CHECKPOINT in listing and listing[CHECKPOINT].type == fs.FileType.Directory and not _is_run(folder):
        inner = folder / CHECKPOINT
        return Checkpoint(inner, keys, folder.parent) if (keys := _keys(inner.listing())) else None
    return None


def lightning_advice(folder: Location) -> str:
    """A clause for an error, if this is a checkpoint of Lightning's."""
    if not any(name.endswith(".ckpt") for name in folder.names()):
        return ""
    return ". Lightning keeps the loader's state inside its .ckpt file, which is not opened: give the run's folder"


def _keys(names: Iterable[str]) -> list[str]:
    return [key for key in map(states.key_of, names) if key is not None]


def _is_run(folder: Location) -> bool:
    return bool(journal_keys(folder.filesystem, folder.path))
