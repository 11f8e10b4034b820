"""Names for the kinds of array that the package passes around, and how to take rows of any."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.uint64]


def rows_of(array: Any, rows: Any) -> Any:
    """`array[rows]`, also for a tensor of a dtype that an older torch cannot index, such as uint16."""
    try:
        return array[rows]
    except RuntimeError:
        return sys.modules["torch"].stack([array[row] for row in rows.tolist()])
