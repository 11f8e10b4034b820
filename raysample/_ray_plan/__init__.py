"""All that raysample knows of a Ray Dataset's logical plan, which is private to Ray.

It gives the rest of the package plain descriptions of a Dataset's read and operators, and runs a Dataset in order.
tests/data/test_ray_plan.py fails with the name of whatever Ray has moved.
"""

from raysample._ray_plan.estimates import SAMPLE_ROWS, read_size
from raysample._ray_plan.file_reads import Files
from raysample._ray_plan.ordered_run import OrderedRun, operator_that_mixes_union
from raysample._ray_plan.outline import frozen_functions, outlines, unrepeatable_operator
from raysample._ray_plan.parts import (
    Condition,
    FileRead,
    LanceRead,
    Numbers,
    Projection,
    Resources,
    RowGroupReader,
    Shuffle,
    StreamReader,
    Unsupported,
    UserFunction,
    parts_of,
    user_function,
)
from raysample._ray_plan.versions import RAY

__all__ = [
    "RAY",
    "SAMPLE_ROWS",
    "Condition",
    "FileRead",
    "Files",
    "LanceRead",
    "Numbers",
    "OrderedRun",
    "Projection",
    "Resources",
    "RowGroupReader",
    "Shuffle",
    "StreamReader",
    "Unsupported",
    "UserFunction",
    "frozen_functions",
    "operator_that_mixes_union",
    "outlines",
    "parts_of",
    "read_size",
    "unrepeatable_operator",
    "user_function",
]
