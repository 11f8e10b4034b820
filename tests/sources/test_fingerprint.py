from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

import raysample as rs
from raysample.sources.adapt import as_source


def hugging_face(values):
    from datasets import Dataset

    return Dataset.from_dict({"x": values}).with_transform(lambda rows: 1 / 0)


class Holder:
    def __init__(self, values):
        self.data, self.cache = values, {id(self): object()}

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        raise AssertionError("a fingerprint may not load rows")


@dataclass
class Sample:
    value: int


def fingerprint(data):
    return as_source(data).open_reader().fingerprint()


@pytest.mark.parametrize(
    "build",
    [
        list,
        np.array,
        torch.tensor,
        Holder,
        hugging_face,
        lambda values: [{"text": str(value), "thing": object()} for value in values],
        lambda values: [torch.tensor([value], dtype=torch.float16) for value in values],
        lambda values: pa.table({"x": [[value] * (value % 3 + 1) for value in values]}),
        lambda values: TensorDataset(torch.zeros(len(values)), torch.tensor(values)),
        lambda values: Subset(range(2000), values),
        lambda values: ConcatDataset([range(3), values]),
        lambda values: StackDataset(x=values),
        lambda values: [Path(f"{value}.png") for value in values],
        lambda values: [Sample(value) for value in values],
        lambda values: dict(enumerate(values)),
        lambda values: Holder(pd.DataFrame({"x": values, "y": "text"})),
        lambda values: Holder(pa.table({"x": values})),
        pd.Series,
        pa.array,
    ],
)
def test_equal_data_is_equal_and_one_other_row_is_not(build):
    values = list(range(1000))
    changed, swapped = [*values[:501], 0, *values[502:]], [*values[:501], 502, 501, *values[503:]]
    assert fingerprint(build(values)) == fingerprint(build(values[:]))
    assert len({fingerprint(build(each)) for each in (values, changed, swapped)}) == 3


def test_files_count_by_their_names_and_order_and_not_by_their_folder():
    def folder(root, names):
        dataset = Holder(range(2))
        dataset.samples = [(f"{root}/{name}", 0) for name in names]
        return fingerprint(dataset)

    assert folder("/mnt/a", "xy") == folder("/scratch", "xy") != folder("/scratch", "yx")


def test_a_series_is_read_by_position():
    (batch,) = rs.Loader(rs.Plan(rs.InOrder(pd.Series([5, 6, 7], index=[2, 0, 1])), 3))
    assert batch.tolist() == [5, 6, 7]


def test_stored_states_keep_their_fingerprints():
    found = [
        fingerprint(data) for data in (range(9), [1.5, "a", {"b": None}], np.eye(3), pa.table({"x": [[1], [2, 3]]}))
    ]
    assert found == ["3444319165391ae8", "fcb1e1e16a312a2f", "d01fb5f8e0de7664", "b8025a51f5c95a02"]


def test_a_huge_array_is_only_sampled():
    assert fingerprint(np.broadcast_to(np.int64(1), (10**12, 64))) != fingerprint(
        np.broadcast_to(np.int64(2), (10**12, 64))
    )


def test_a_recipe_is_built_by_the_loader_and_not_by_the_plan():
    built = []
    plan = rs.Plan(rs.InOrder(rs.Recipe(lambda: built.append(1) or [7, 8, 9], length=3)), 3)
    assert (plan.batch(0).index.tolist(), built) == ([0, 1, 2], [])
    assert [batch.tolist() for batch in rs.Loader(plan)] == [[7, 8, 9]]
    assert rs.Recipe(lambda: range(12)).length == 12


def test_a_recipe_that_builds_another_length_is_refused():
    plan = rs.Plan(rs.Mix({"images": rs.Recipe(lambda: range(9), length=10)}), 3)
    with pytest.raises(ValueError, match=r"'images'.*length=10, but built 9"):
        rs.Loader(plan)


@pytest.mark.parametrize("label", ["v2", lambda data: "v2"])
def test_a_state_of_another_version_of_a_recipe_is_refused_until_accepted(label):
    old, new = (rs.Loader(rs.Plan(rs.Recipe(lambda: range(9), 9, each), 3)) for each in ("v1", label))
    next(iter(old))
    with pytest.raises(ValueError, match=r"'v1/\w+' in the state, 'v2/\w+' now"):
        new.load_state_dict(old.state_dict())
    new.load_state_dict(old.state_dict(), accept="fingerprint")
    assert [new.step.number for _ in new] == [1, 2]


def test_a_dataset_that_changes_its_length_after_planning_is_refused():
    data = [1, 2, 3]
    plan = rs.Plan(data, 3)
    data.append(4)
    with pytest.raises(ValueError, match="3 rows when the plan was built, and has 4"):
        rs.Loader(plan)
