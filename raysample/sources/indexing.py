"""`source[i]`."""

import operator
import os
import sys
import threading
from typing import Any

import numpy as np

from raysample._checks import brief
from raysample._default_device import cpu_as_default
from raysample._warnings import warn
from raysample.sources.blame import mark_own
from raysample.sources.source import Reader, Source
from raysample.sources.transform import Draws, python_rows


class _OpenReader:
    """A source's reader for `[i]`. A pickle leaves it behind, and so does a fork, which would not copy its threads."""

    def __init__(self) -> None:
        self.process, self.lock = os.getpid(), threading.Lock()
        self.reader: Reader | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenReader, ()


def row_of(source: Source, index: Any) -> Any:
    try:
        row = operator.index(index)
    except TypeError:
        raise TypeError(
            f"a source is indexed by a row's number, not by {brief(index)}: use select for rows, or column"
        ) from None
    if not -len(source) <= row < len(source):
        raise IndexError(f"row {row:,} is out of range: the source has {len(source):,} rows")
    rows, opened = np.array([row % len(source)]), vars(source).get("_open_reader")
    if opened is None or opened.process != os.getpid():
        opened = vars(source)["_open_reader"] = _OpenReader()
    with opened.lock, cpu_as_default():
        try:
            reader = opened.reader = opened.reader or source.open_reader()
            found = reader.read_rows(rows)
        except Exception as error:
            if opened.reader is None or opened.reader.dataset is None:
                mark_own(error)
            raise
    if reader.transform and any(each.is_random for each in reader.transform.functions) and _is_called_by_torch():
        warn(
            "a dataset or DataLoader of torch's indexes a random_map, which gives a row the same augmentation every "
            "time: give the view itself to the Plan or to a Mix, and iterate a raysample Loader"
        )
    with cpu_as_default():
        return (reader.transform(found, Draws(0, "", rows)) if reader.transform else python_rows(found))[0]


def _is_called_by_torch() -> bool:
    return str(sys._getframe(3).f_globals.get("__name__")).startswith("torch.utils.data.")
