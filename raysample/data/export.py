"""A plan's steps as a Ray Dataset."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data

from raysample import _ray_internals
from raysample._arrays import Ints, split_by
from raysample._checks import brief
from raysample._default_device import cpu_as_default
from raysample.batching.batch import Batch, joined
from raysample.plan.plan import Plan, compiled_of
from raysample.sources.columns import as_record
from raysample.sources.ray_dataset import fetch
from raysample.sources.source import Reader
from raysample.sources.transform import Draws

_TASK_ROWS = 2**16
"""A task opens the sources anew, so it takes at least about this many rows."""
_MOST_TASKS = 256
_READ_ROWS = 1024


def to_dataset(plan: Plan, steps: range, *, samples: bool = True) -> ray.data.Dataset:
    """The samples of these steps as a lazy Dataset, in the plan's order. Steps that the plan skips are left out.

    Its first columns are "step", "source" (a name) and "row". The samples' own follow, with "sample_" before a name
    that is taken. A sample that is not a dict goes in "item", or if it is a tuple in "item_0", "item_1" and so on.

    Args:
        plan: The plan. `loader.plan` and `replay` give one that holds a run's changes.
        steps: A rising range.
        samples: If False, no source is read, and there are only the first columns.
    """
    if not isinstance(plan, Plan):
        raise ValueError(f"to_dataset takes a Plan, not {brief(plan)}")
    if not (isinstance(steps, range) and steps.step > 0):
        raise ValueError(f"steps must be a rising range, such as range(plan.steps_in_epoch(0)), not {brief(steps)}")
    rows = 0
    if steps:
        compiled_of(plan).checked_step(steps[-1])
        rows = len(plan.batch(steps[0])) * len(steps)
    tasks = max(1, min(rows // _TASK_ROWS, len(steps), _MOST_TASKS))
    dataset: Any = ray.data.range(tasks, override_num_blocks=tasks)
    dataset.context.execution_options.preserve_order = True  # A Dataset has its own copy of the context.
    arguments = [ray.put(plan)], steps, tasks, bool(samples)
    exported: ray.data.Dataset = dataset.map_batches(_export, fn_args=arguments, batch_size=None)
    return exported


def _export(numbers: Mapping[str, Ints], held: list[Any], steps: range, tasks: int, samples: bool) -> Iterator[Any]:
    (plan,) = fetch(held)
    readers = [source.open_reader() for source in compiled_of(plan).sources.values()] if samples else []
    for task in numbers["id"].tolist():
        for step, batch, seed in _chunks(plan, steps[len(steps) * task // tasks : len(steps) * (task + 1) // tasks]):
            columns = {"step": step, "source": pa.array(plan.names).take(batch.source), "row": batch.index}
            if batch.offset is not None:
                columns |= {"pack": batch.pack, "offset": batch.offset, "length": batch.length}
            if samples:
                table = _samples(readers, batch, plan.names, seed)
                for name, column in zip(table.column_names, table.columns, strict=True):
                    free = name
                    while free in columns or (free != name and free in table.column_names):
                        free = f"sample_{free}"
                    columns[free] = column
            yield pa.table(columns)


def _chunks(plan: Plan, steps: range) -> Iterator[tuple[Ints, Batch, int]]:
    """The rows of a few steps at a time, the step of each, and their seed, which a resume may have changed."""
    compiled = compiled_of(plan)
    trained = (step for step in steps if not compiled.is_skipped(step))
    for seed, group in groupby(trained, lambda step: compiled.timeline.step_state(step).settings.seed):
        while waiting := _enough_rows(plan, group):
            yield np.repeat([*waiting], [*map(len, waiting.values())]), joined([*waiting.values()]), seed


def _enough_rows(plan: Plan, steps: Iterator[int]) -> dict[int, Batch]:
    batches, rows = {}, 0
    for step in steps:
        if len(batch := plan.batch(step)):  # All its rows may be excluded.
            batches[step] = batch
        if (rows := rows + len(batch)) >= _READ_ROWS:
            break
    return batches


def _samples(readers: list[Reader], batch: Batch, names: tuple[str, ...], seed: int) -> Any:
    groups, order = split_by(batch.source)
    tables = [
        table_of(readers[source], batch.index[where], Draws(seed, names[source], batch.draw[where]))
        for source, where in groups
    ]
    if len(tables) == 1:
        return tables[0]
    try:
        table = _ray_internals.concat_blocks(tables)
    except _ray_internals.MissingTensorError:
        raise
    except Exception as error:
        raise ValueError(
            f"the sources {brief([names[source] for source, _ in groups])} have columns of one name and different "
            f"types ({error.__cause__ or error}): rename one, or pass samples=False"
        ) from error
    return _ray_internals.take_rows(table, order)


def table_of(reader: Reader, rows: Ints, draws: Draws) -> Any:
    """Any source's samples as an Arrow table."""
    reader.expect(rows)
    if reader.is_table:
        return reader.read_arrow(rows)
    with cpu_as_default():
        found = reader.read(rows)
        records = [as_record(sample) for sample in (reader.transform(found, draws) if reader.transform else found)]
    names = dict.fromkeys(name for record in records for name in record)
    return _ray_internals.columns_as_arrow(
        {str(name): [_plain(record.get(name)) for record in records] for name in names}
    )


def _plain(value: Any) -> Any:
    """Torch's tensors as numpy's arrays and numbers, which Arrow has types for."""
    return value.detach().cpu().numpy()[()] if hasattr(value, "detach") else value
