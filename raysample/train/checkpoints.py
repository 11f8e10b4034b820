"""Finds a plan's state in a checkpoint, without downloading the model beside it."""

from typing import Any

from pyarrow import fs

from raysample.plan import state as states


def read_state(filesystem: Any, folder: str, key: str) -> Any:
    """The state that was saved for `key`, or None if there is none."""
    path = f"{folder.rstrip('/')}/{states.file_name(key)}"
    if filesystem.get_file_info(path).type != fs.FileType.File:
        return None
    with filesystem.open_input_file(path) as stream:
        content = states.read_file(path, stream)
    try:
        states.State.from_dict(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return content
