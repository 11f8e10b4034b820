"""Everything that raysample uses of Ray beyond its stable public API. tests/train/test_ray_internals.py pins it."""

import os
from typing import Any

CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
"""Unless the home folder has this file, Ray queries the clouds' metadata addresses, even with usage stats off."""


def keep_to_loopback() -> None:
    """Make the Ray that this process is about to start use 127.0.0.1, and not look for a route out."""
    from ray._private import ray_constants

    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False  # The variable is read only when Ray is imported.


def arrow_blocks(materialized: Any) -> list[Any]:
    """References to a materialised Dataset's blocks as Arrow tables, in the order of its rows."""
    return list(materialized.to_arrow_refs())


def run_storage() -> tuple[Any, str]:
    """In a Ray Train worker: the run's `pyarrow.fs.FileSystem`, and its folder there."""
    import ray.train

    storage = ray.train.get_context().get_storage()
    return storage.storage_filesystem, storage.experiment_fs_path


def collate_format(collate_fn: Any) -> str:
    """The batch format that `iter_torch_batches` would hand this function."""
    from ray.data.collate_fn import ArrowBatchCollateFn, PandasBatchCollateFn

    if isinstance(collate_fn, ArrowBatchCollateFn):
        return "pyarrow"
    return "pandas" if isinstance(collate_fn, PandasBatchCollateFn) else "numpy"


def is_device_wrapper(value: object) -> bool:
    """Whether this is what `prepare_data_loader` wraps a loader in, which reads one batch ahead of the loop."""
    return type(value).__module__.startswith("ray.train") and type(value).__name__ == "_WrappedDataLoader"
