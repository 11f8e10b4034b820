"""The size of a Dataset, without running it."""

from typing import Any, NamedTuple

import pyarrow.parquet as pq

from raysample._ray_plan import versions
from raysample._ray_plan.file_reads import listed
from raysample._ray_plan.logical import PLANNERS, SHUFFLES, dataset_of, only_moves_blocks, ops, optimized

SAMPLE_ROWS = 16

_WELL_ESTIMATED = ("ImageDatasource", "BinaryDatasource", "RangeDatasource")
_LEAST_WIDTHS = {"INT32": 1, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
"""Parquet stores all the narrower integers as INT32."""
_SAMPLED_FOOTERS = 8


class ReadSize(NamedTuple):
    rows: int
    nbytes: int
    """In memory. It errs on the low side."""
    sample: Any
    """If functions follow the read: a Dataset of what they make of its first `SAMPLE_ROWS` rows."""


def read_size(dataset: Any) -> ReadSize | None:
    """Of a Dataset that is a read of known size, followed by no operator that is meant to leave rows out."""
    read, maps = optimized(dataset), list[Any]()
    while isinstance(read, (ops.MapRows, ops.MapBatches, ops.Project, *SHUFFLES)) or only_moves_blocks(read):
        maps[:0] = [read] if type(read) in PLANNERS else []
        (read,) = read.input_dependencies
    if isinstance(read, ops.ReadFiles) and read.datasource_name == "ParquetV2":
        is_whole = versions.pushed_condition(read) is None and read.scanner.limit is None
        size = _parquet_size(read) if is_whole else None
    elif isinstance(read, ops.Read) and type(read.datasource).__name__ in _WELL_ESTIMATED:
        size = read.infer_metadata().num_rows, int(read.datasource.estimate_inmemory_data_size())
    else:
        size = None
    sample = ops.Limit(limit=SAMPLE_ROWS, input_dependencies=[read])
    for operator in maps:
        sample = operator._with_new_input_dependencies([sample])
    return size and ReadSize(*size, dataset_of(dataset, sample) if maps else None)


def _parquet_size(operator: Any) -> tuple[int, int]:
    """From the footers of a few files. A value of fixed width takes that much, however well it was compressed."""
    files, schema = listed(operator), operator.scanner.read_schema()
    sampled, rows, nbytes = files[:: len(files) // _SAMPLED_FOOTERS + 1], 0, 0
    for path, _ in sampled:
        footer = pq.read_metadata(path, filesystem=operator.input_dependencies[0].filesystem)
        groups = map(footer.row_group, range(footer.num_row_groups))
        chunks = (group.column(leaf) for group in groups for leaf in range(group.num_columns))
        rows += footer.num_rows
        nbytes += sum(
            chunk.num_values * _LEAST_WIDTHS.get(chunk.physical_type, 0) or chunk.total_uncompressed_size
            for chunk in chunks
            if chunk.path_in_schema.partition(".")[0] in schema.names
        )
    scale = sum(size for _, size in files) / max(sum(size for _, size in sampled), 1)
    return int(rows * scale), int(nbytes * scale)
