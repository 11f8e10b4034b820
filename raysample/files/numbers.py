"""Finds the columns of numbers among those of delimited files."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_MISSING = pa.array(["", "na", "n/a", "#n/a", "null", "none"])
# With a zero in front it is a code, and with more digits an identifier that a float would round.
_WHOLE = r"^-?(0|[1-9][0-9]{0,17})$"
_REAL = r"^([-+]?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|nan|[-+]?inf(inity)?)$"
_LIKE_A_NUMBER = r"^[-+]?[0-9]+([,\s\x{a0}\x{202f}][0-9]+|\.[0-9]{3})*(\.[0-9]+)?(e[-+]?[0-9]+)?$"
_CODE = r"^(0[0-9]+|[0-9]{19,})$"
_LONGEST = 40
_PAST_FLOATS = r"^[-+]?([0-9]{17,}|9[0-9]{15})$"


def as_numbers(column: Any, *, has_decimal_commas: bool) -> tuple[Any, int | None]:
    """The column as numbers, if that is what all its cells are. If only most are, also the first row that is not."""
    if (pc.mean(pc.binary_length(column)).as_py() or _LONGEST) >= _LONGEST:
        return column, None
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    cells = pc.if_else(pc.is_in(cells, _MISSING), None, cells)
    if has_decimal_commas and not pc.any(pc.match_substring(cells, ".")).as_py():
        cells = pc.replace_substring(cells, ",", ".")
    if pc.all(pc.match_substring_regex(cells, _WHOLE)).as_py():
        return cells.cast(pa.int64()), None
    fits = pc.and_not(pc.match_substring_regex(cells, _REAL), pc.match_substring_regex(cells, _PAST_FLOATS))
    if pc.all(fits).as_py():
        return cells.cast(pa.float64()), None
    near = pc.match_substring_regex(cells, _LIKE_A_NUMBER)
    if (pc.mean(near).as_py() or 0) <= 0.5 or pc.any(pc.match_substring_regex(cells, _CODE)).as_py():
        return column, None
    return column, int(pc.index(fits, False).as_py())
