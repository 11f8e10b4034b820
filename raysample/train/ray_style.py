"""The conventions of Ray's `iter_batches` and `iter_torch_batches`, for loops that were written against them."""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raysample import _ray_internals
from raysample._arrays import Ints
from raysample._checks import brief
from raysample._warnings import warn
from raysample.batching.stepper import is_packed
from raysample.loading.batch_specs import BatchSpec
from raysample.loading.collation import ByColumn, Collation, to_tensors
from raysample.loading.containers import map_tensors
from raysample.loading.step import Step
from raysample.plan.plan import Plan, compiled_of
from raysample.sources.columns import as_record
from raysample.sources.dtypes import as_numbers
from raysample.sources.source import Reader

ROWS = "rows"
"""The format of `iter_rows`: a list of dicts."""

_FORMATS = {None: "numpy", "default": "numpy", "numpy": "numpy", "pandas": "pandas", "pyarrow": "pyarrow"}
_RAYS_OWN = ("batch_size", "drop_last", "local_shuffle_buffer_size", "local_shuffle_seed", "prefetch_batches")


@dataclass(frozen=True)
class RayStyle:
    """How a batch of columns is handed over."""

    batch_format: str
    collate_fn: Callable[[Any], Any] | None = None
    dtypes: Any = None

    @classmethod
    def for_torch(cls, collate_fn: Callable[[Any], Any] | None, dtypes: Any) -> "RayStyle":
        if collate_fn is None:
            return cls("numpy", to_tensors, dtypes)
        if dtypes is not None:
            raise ValueError("give a collate_fn or dtypes, not both: the function can set the types")
        return cls(_ray_internals.collate_format(collate_fn), collate_fn)

    @classmethod
    def for_format(cls, batch_format: str | None) -> "RayStyle":
        if batch_format not in _FORMATS:
            raise ValueError(f"batch_format must be 'numpy', 'pandas' or 'pyarrow', not {brief(batch_format)}")
        return cls(_FORMATS[batch_format])

    def collation(self) -> Collation:
        if self.batch_format == ROWS:
            return _AsRows()
        return ByColumn(self._finish, takes_arrow=self.batch_format != "numpy")

    def _finish(self, columns: Any) -> Any:
        batch = columns
        if self.batch_format == "pandas":
            _ray_internals.require_whole_tensors(columns)
            batch = columns.to_pandas(integer_object_nulls=True)
        if self.collate_fn:
            batch = self.collate_fn(batch)
        if self.dtypes is None:
            return batch
        dtypes = self.dtypes if isinstance(self.dtypes, Mapping) else dict.fromkeys(batch, self.dtypes)
        if unknown := [name for name in dtypes if name not in batch]:
            warn(f"dtypes names {brief(unknown)}, but the columns are {brief(list(batch))}")
        return {name: _cast(column, dtypes.get(name)) for name, column in batch.items()}


class _AsRows:
    takes_arrow = True

    def for_sources(self, readers: Collection[Reader]) -> "_AsRows":
        return self

    def __call__(self, parts: Mapping[str, Any], tables: Container[str], order: Ints | None) -> list[dict[str, Any]]:
        rows = [
            row
            for name, part in parts.items()
            for row in (_ray_internals.rows_of(part) if name in tables else map(_as_row, part))
        ]
        return rows if order is None else [rows[position] for position in order.tolist()]


def _as_row(sample: Any) -> dict[str, Any]:
    """As in Ray, a number is Python's and a tensor is numpy's."""
    row = map_tensors(dict(as_record(sample)), as_numbers)
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in row.items()}


class FillerWatch:
    """Tells a loop that was written for Ray of filler, once, unless it has shown that it knows."""

    def __init__(self) -> None:
        self.is_known = False

    def after(self, spec: BatchSpec) -> None:
        """Call it when the loop has dealt with a micro-batch."""
        if spec.real < len(spec.rows) and not self.is_known:
            self.is_known = True
            warn(
                f"at step {spec.step}, {len(spec.rows) - spec.real} of this worker's {len(spec.rows)} rows were "
                "filler: copies, which keep the workers in step where the rows do not go round. This loop counts them "
                "as data. Multiply the loss by shard.step.loss_scale, leave them out of metrics with shard.step.mask, "
                "or give the Plan drop_last=True"
            )


class WatchedStep(Step):
    __slots__ = ("_watch",)

    def __init__(self, spec: BatchSpec, watch: FillerWatch) -> None:
        super().__init__(spec)
        self._watch = watch

    def __getattribute__(self, name: str) -> Any:
        if name == "mask" or name.endswith("_scale"):
            self._watch.is_known = True
        return super().__getattribute__(name)


def loader_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not Ray's own. A local shuffle is refused."""
    for name in ("local_shuffle_buffer_size", "local_shuffle_seed"):
        if arguments.get(name) is not None:
            raise ValueError(
                f"{name}={arguments[name]!r} asks for a local shuffle, which would make a step's rows depend on the "
                "number of workers: leave it out, since the plan's order shuffles all rows"
            )
    ours = {name: value for name, value in arguments.items() if name not in _RAYS_OWN}
    if ahead := arguments.get("prefetch_batches"):
        if (workers := ours.get("num_workers")) and "prefetch_factor" not in ours:
            return ours | {"prefetch_factor": -(-ahead // workers)}
        cause = "prefetch_factor says how far to read ahead, with num_workers or map_batches"
        warn(f"prefetch_batches={ahead!r} has no effect here: {cause}")
    return ours


def require_plans_batch(arguments: Mapping[str, Any], plan: Plan, step: int, world_size: int) -> None:
    """Refuse a `batch_size` or a `drop_last` that is not what the plan gives each worker anyway."""
    compiled = compiled_of(plan)
    drop_last = compiled.spec.properties["drop_last"]
    if arguments.get("drop_last") not in (None, drop_last):
        raise ValueError(
            f"drop_last={arguments['drop_last']!r} conflicts with the plan's {drop_last}: set it on the Plan"
        )
    size, batch = arguments.get("batch_size"), compiled.step_state(step).settings.batch
    counts_rows = compiled.stepper.batcher is None or is_packed(compiled.stepper)
    if size is not None and (not counts_rows or size * world_size != batch):
        raise ValueError(
            f"batch_size={size!r} on each of {world_size} workers conflicts with the plan's global batch of {batch}: "
            "leave it out, and pass micro_batch to cap what one forward pass holds"
        )


def _cast(column: Any, dtype: torch.dtype | None) -> Any:
    return column if dtype is None else map_tensors(column, lambda tensor: tensor.to(dtype))
