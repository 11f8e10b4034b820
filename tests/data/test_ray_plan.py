"""Pins what raysample/_ray_plan assumes of Ray. If one of these fails after an upgrade, mend that package.

An option that Ray has gained must be honoured or refused there, or else from_ray would drop it in silence.
"""

import dataclasses
import inspect
import pydoc

import pytest
import ray.data
from ray.data._internal.logical import operators

from raysample._ray_plan import RAY

SCANNERS = "formats.parquet" if RAY >= (2, 60) else "scanners"
ParquetScanner = pydoc.locate(f"ray.data._internal.datasource_v2.{SCANNERS}.parquet_scanner.ParquetScanner")
ADDED = {
    (2, 60): {"synthesized_columns"},
    (2, 61): {"merge_schema", "processed_join_conjuncts", "block_udf_modified_columns"},
}
TO_COME = {name for release, names in ADDED.items() if release > RAY for name in names}
WHERE = "num_cpus num_gpus memory concurrency override_num_blocks label_selector fallback_strategy max_calls resources "
WHERE += "accelerator_type runtime_env ray_remote_args parallelism"
FILES = "paths filesystem partition_filter shuffle include_paths file_extensions"
PARTITIONED = f"{FILES} partitioning ignore_missing_paths"
READS = {
    "read_parquet": f"{PARTITIONED} catalog columns tensor_column_schema merge_schema include_row_hash skip_paths "
    "arrow_parquet_args",
    "read_images": f"{PARTITIONED} arrow_open_file_args size mode",
    "read_binary_files": f"{PARTITIONED} arrow_open_stream_args",
    "read_json": f"{PARTITIONED} lines arrow_open_stream_args arrow_json_args",
    "read_webdataset": f"{FILES} arrow_open_stream_args decoder fileselect filerename suffixes verbose_open "
    "expand_json",
    "read_lance": "uri version columns filter storage_options scanner_options",
    "range": "n",
    "range_tensor": "n shape",
}
MAP = "input_dependencies compute ray_remote_args ray_remote_args_fn can_modify_num_rows min_rows_per_bundled_input "
MAP += "per_block_limit"
FUNCTION = f"{MAP} fn fn_args fn_kwargs fn_constructor_args fn_constructor_kwargs"
FIELDS = {
    operators.MapRows: FUNCTION,
    operators.FlatMap: FUNCTION,
    operators.MapBatches: f"{FUNCTION} batch_size batch_format zero_copy_batch",
    operators.Filter: f"{FUNCTION} predicate_expr processed_join_conjuncts",
    operators.Project: f"{MAP} exprs batch_size batch_format zero_copy_batch",
    operators.Read: f"{MAP} datasource datasource_or_legacy_reader parallelism num_outputs detected_parallelism",
    operators.ReadFiles: f"{MAP} datasource_name scanner schema parallelism block_udf block_udf_modified_columns "
    "num_outputs",
    ParquetScanner: "schema batch_size predicate filesystem ignore_prefixes shuffle partitioning partition_predicate "
    "columns limit target_block_size synthesized_columns parquet_format_kwargs"
    + (" include_paths include_row_hash" if RAY < (2, 60) else ""),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_has_the_options_that_from_ray_knows(read):
    options = set(inspect.signature(getattr(ray.data, read)).parameters) - set(WHERE.split())
    assert options == set(READS[read].split()) - TO_COME, f"Ray has changed the options of {read}"


@pytest.mark.parametrize("kind", FIELDS, ids=lambda kind: kind.__name__)
def test_an_operator_has_the_fields_that_are_read_of_it(kind):
    names = {field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    assert names - {"input_dependencies"} == set(FIELDS[kind].split()) - {"input_dependencies", *TO_COME}, (
        f"Ray has changed the fields of {kind.__name__}"
    )
