"""Finds the header of a delimited file, below whatever titles an export has put above it."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from raysample._checks import brief
from raysample.files.sheet import TEXT_NAMES, folded

_FIGURE = re.compile(r"\s*[-+]?\d[\d.,:/\sT-]*")
_MOST_ABOVE = 30


class Record(NamedTuple):
    line: int
    cells: list[str]


def is_blank(record: Record) -> bool:
    return not any(cell.strip() for cell in record.cells)


def find_header(records: list[Record], wanted: Collection[str]) -> int:
    """The position of the header among a file's first records."""
    known = {*TEXT_NAMES, *wanted}
    filled = [number for number, record in enumerate(records) if not is_blank(record)]
    if not filled:
        raise ValueError(f"its first {len(records)} lines are blank: delete them")
    first = records[filled[0]]
    if _names(first) & known and _is_wordy(first):
        return filled[0]
    widths = Counter(_width(records[number]) for number in filled)
    width = max(widths, key=lambda width: (widths[width], width))
    # pandas leaves the name of its index empty, so the first cell does not count.
    full = [
        number
        for number in filled[:_MOST_ABOVE]
        if _width(records[number]) >= width and all(cell.strip() for cell in records[number].cells[1:width])
    ]
    openers = [number for number in full if number - 1 not in full and _is_wordy(records[number])]
    best = full[0] if full else filled[0]
    for number in openers:
        is_named = bool(_names(records[number]) & known)
        if number == best and (is_named or _heads_figures(records, number)):
            break
        if _heads_figures(records, number) or (is_named and best + 1 not in full):
            return number
        if is_named:
            raise ValueError(
                f"either line {records[best].line} or line {records[number].line} could be the header: "
                "delete what is above it, or give its number as `header`"
            )
    if any(_FIGURE.fullmatch(cell) for cell in records[best].cells[:1]) or not _is_wordy(records[best], most=0.5):
        raise ValueError(
            f"line {records[best].line} looks like data, {brief(records[best].cells)}, and there is no header above "
            "it: add one, or give the columns' names or the header's line as `header`"
        )
    return best


def _width(record: Record) -> int:
    return max(number + 1 for number, cell in enumerate(record.cells) if cell.strip())


def _names(record: Record) -> set[str]:
    return set(map(folded, record.cells))


def _is_wordy(record: Record, most: float = 0) -> bool:
    """Whether at most this part of its cells are numbers or dates."""
    return sum(bool(_FIGURE.fullmatch(cell)) for cell in record.cells) <= most * len(record.cells)


def _heads_figures(records: list[Record], number: int) -> bool:
    """Whether some column has only numbers or dates below this record."""
    below = [record.cells for record in records[number + 1 :] if not is_blank(record)]
    return any(all(map(_FIGURE.fullmatch, column)) for column in zip(*below, strict=False))
