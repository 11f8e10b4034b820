"""CSV and TSV. Python's reader does the parsing, because it can say on which line a fault is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import pyarrow as pa

from raysample._checks import brief
from raysample.files.decoding import require_room
from raysample.files.header import Record, find_header, is_blank
from raysample.files.sheet import Sheet, column_names, require_few_columns

_DELIMITERS = ",\t;|"
_DECLARED = re.compile(r'"?sep=(.)"?[^\w\n]*(?=\n)', re.IGNORECASE)
_SAMPLE_CHARACTERS = 2**20
_SAMPLE_RECORDS = 200


def read_delimited(
    text: str, usual: str, header: int | Sequence[str] | None, wanted: Collection[str], most_cells: int
) -> Sheet:
    """Every cell as text, or null if it is empty. `usual` is the delimiter that the file's extension promises."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    declared = _DECLARED.match(text)
    if declared:
        text = text[declared.end() :]
    delimiter = declared[1] if declared else _delimiter(text[:_SAMPLE_CHARACTERS], usual)
    require_room(text.count(delimiter), most_cells)
    records = _all_records(text, delimiter)[bool(declared) :]
    if all(map(is_blank, records)):
        return Sheet(pa.table({}), len(records))
    if header is None or isinstance(header, int):
        first = find_header(records[:_SAMPLE_RECORDS], wanted) if header is None else _at_line(records, header)
        above, titles, records = records[:first], records[first].cells, records[first + 1 :]
    else:
        above, titles = [], list(header)
    rows = [record for record in records if not is_blank(record)]
    require_few_columns(len(titles))
    require_room(len(titles) * len(rows), most_cells)
    needed = max(number + 1 for number, title in enumerate(titles) if title.strip() or not number)
    for line, cells in rows:
        if len(cells) < needed or any(cell.strip() for cell in cells[len(titles) :]):
            raise ValueError(
                f"line {line:,} has {len(cells)} fields, and the header {brief(titles)} has {needed}: "
                f"quote any value that holds a {delimiter!r} or a line break, and see that the file is whole"
            )
    columns = []
    for number, title in enumerate(titles):
        column = [cells[number] or None if number < len(cells) else None for _, cells in rows]
        if title.strip() or any(cell and cell.strip() for cell in column):
            columns.append((title if title.strip() else f"column {number + 1}", pa.array(column, pa.string())))
    table = pa.table([array for _, array in columns], column_names([title for title, _ in columns]))
    lines = [line for line, _ in rows]
    return Sheet(
        table, len(records) - len(rows), _remarks(above, titles, rows), lines, has_decimal_commas=delimiter == ";"
    )


def _remarks(above: list[Record], header: list[str], rows: list[Record]) -> list[str]:
    notes = []
    if titles := [record for record in above if not is_blank(record)]:
        notes.append(f"passed over {len(titles)} line(s) above the header, from {brief(titles[0].cells[0], 60)} on")
    if rows and rows[-1].cells[0].strip(" :").lower() in ("total", "totals", "grand total", "sum"):
        notes.append(f"line {rows[-1].line:,} looks like a row of totals, and was read as data: delete it if it is one")
    if again := [line for line, cells in rows if cells == header]:
        notes.append(
            f"{len(again):,} row(s) repeat the header, from line {again[0]:,} on, and were read as data: delete them"
        )
    return notes


def _at_line(records: list[Record], line: int) -> int:
    for number, record in enumerate(records):
        if record.line == line and not is_blank(record):
            return number
    raise ValueError(f"the header is said to be in line {line:,}, but no row begins there")


def _delimiter(sample: str, usual: str) -> str:
    """The one that cuts most rows into the same number of fields. Where another is no better, the usual one."""

    def merit(delimiter: str) -> tuple[float, int]:
        widths: Counter[int] = Counter()
        # Lenient about quotes, since the sample may end inside some, and the delimiter may be the wrong one.
        reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            widths.update(len(cells) for cells in islice(reader, _SAMPLE_RECORDS) if "".join(cells).strip())
        width, count = max(widths.items(), key=lambda item: (item[0] > 1, item[1], item[0]), default=(1, 0))
        if width == 1 or 2 * count < widths.total() + (delimiter != usual):
            return 0, 0
        return count / widths.total(), width

    return max(sorted(_DELIMITERS, key=lambda delimiter: delimiter != usual), key=merit)


def _all_records(text: str, delimiter: str) -> list[Record]:
    if delimiter != "\t":
        first = next((line for line in io.StringIO(text[:_SAMPLE_CHARACTERS]) if delimiter in line), "").rstrip()
        is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
        return list(_records(text, delimiter, is_spaced=is_spaced))
    # Most TSV files have no quoting, and in those a quotation mark at the start of a field is part of the text.
    lines = enumerate(text.removesuffix("\n").split("\n"), 1)
    bare = [Record(number, line.split("\t")) for number, line in lines]
    widths = {len(record.cells) for record in bare if not is_blank(record)}
    try:
        quoted = list(_records(text, delimiter))
    except ValueError:
        return bare
    return bare if len(quoted) != len(bare) and len(widths) == 1 and widths != {1} else quoted


def _records(text: str, delimiter: str, *, is_spaced: bool = False) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line:,} has a quotation mark that is not closed where its field ends ({error}): "
            "inside a quoted field, write each one twice"
        ) from None
