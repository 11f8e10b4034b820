import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import torch

import raysample as rs
from raysample._ray_internals import ray_version
from raysample.data import export
from tests.helpers import pairs


def expected(plan, steps):
    return [(step, plan.names[source], row) for step in steps for source, row in pairs(plan.batch(step))]


def places(rows):
    return [(row["step"], row["source"], row["row"]) for row in rows]


def test_a_mix_comes_in_the_plans_order_with_its_samples(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_TASK_ROWS", 30)
    pq.write_table(pa.table({"x": np.arange(50) * 2, "source": ["crawl"] * 50}), tmp_path / "x.parquet", 10)
    listed = [{"x": 2 * row, "source": "list"} for row in range(20)]
    plan = rs.Plan(rs.Mix({"files": rs.BlockShuffle(rs.Parquet(tmp_path)), "list": listed}), 8, seed=3)
    rows = rs.to_dataset(plan, range(3, 16)).take_all()
    assert places(rows) == expected(plan, range(3, 16))
    assert list(rows[0]) == ["step", "source", "row", "x", "sample_source"]
    assert all(row["x"] == 2 * row["row"] for row in rows)
    assert {(row["source"], row["sample_source"]) for row in rows} == {("files", "crawl"), ("list", "list")}


@pytest.mark.xfail(
    ray_version() < (2, 60, 1), reason="rows without a tensor are refused", raises=ValueError, strict=True
)
def test_samples_that_are_not_dicts_get_columns(cluster):
    images = torch.utils.data.TensorDataset(torch.arange(24.0).reshape(6, 2, 2), torch.arange(6))
    plan = rs.Plan(rs.Mix({"images": images, "numbers": range(100, 106)}), 12)
    for row in rs.to_dataset(plan, range(1)).take_all():
        if row["source"] == "images":
            assert (row["item_0"].tolist(), row["item_1"]) == (images[row["row"]][0].tolist(), row["row"])
        else:
            assert (row["item"], row["item_0"]) == (100 + row["row"], None)


def test_an_audit_reads_nothing_and_leaves_out_skipped_steps(cluster):
    loader = rs.Loader(rs.Plan(range(10**12), 5))
    loader.skip(range(10**9 + 2, 10**9 + 5))
    rows = rs.to_dataset(loader.plan, range(10**9, 10**9 + 9, 2), samples=False).take_all()
    assert places(rows) == expected(loader.plan, [10**9, 10**9 + 6, 10**9 + 8])
    assert list(rows[0]) == ["step", "source", "row"]
    assert rs.to_dataset(loader.plan, range(0)).take_all() == []


def test_nothing_runs_before_the_dataset_is_used(cluster, tmp_path):
    mark = tmp_path / "built"
    plan = rs.Plan(rs.Recipe(lambda: mark.touch() or range(1000), length=1000), 100)
    assert rs.to_dataset(plan, range(10**12)) is not None
    dataset = rs.to_dataset(plan, range(25))
    assert not mark.exists()
    assert not ray.data.DataContext.get_current().execution_options.preserve_order
    assert [row["item"] for row in dataset.take_all()] == [row for *_, row in expected(plan, range(25))]


@pytest.mark.parametrize("steps", [5, [1, 2], range(5, 0, -1), range(-1, 3)])
def test_other_steps_than_a_rising_range_are_refused(steps):
    with pytest.raises(ValueError, match="step"):
        rs.to_dataset(rs.Plan(range(9), 3), steps)


def test_sources_whose_columns_clash_are_named(cluster):
    plan = rs.Plan(rs.Mix({"words": ["a", "b"], "numbers": [1, 2]}), 4)
    with pytest.raises(Exception, match=r"sources \['words', 'numbers'\] have columns .* samples=False"):
        rs.to_dataset(plan, range(1)).take_all()


def test_augmented_rows_are_those_that_a_loader_gives(cluster):
    view = rs.source(pa.table({"x": range(20)})).select(range(3, 15)).random_map(lambda row, rng: {"x": rng.random()})
    loader = rs.Loader(plan := rs.Plan(view, 4, seed=5))
    trained = [x for _ in range(2) for batch in loader for x in batch["x"].tolist()]
    assert [row["x"] for row in rs.to_dataset(plan, range(6)).take_all()] == trained
