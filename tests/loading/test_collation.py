import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import raysample as rs


def only_batch(data, size, **arguments):
    loader = rs.Loader(rs.Plan(data, size), **arguments)
    (batch,) = loader
    return batch, loader.step


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}])
def test_a_table_arrives_as_a_dict_of_tensors(arguments):
    table = pa.table(
        {
            "id": pa.array([0, 1, 2], pa.int32()),
            "flag": [True, False, True],
            "pair": [[0.0, 0.5], [1.0, 1.5], [2.0, 2.5]],
            "ragged": [[], [1], [2, 2]],
            "text": ["a", "", "ü"],
            "blob": [b"\0", b"1", b""],
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, dtype=np.uint8).reshape(3, 2, 2)),
        }
    )
    batch, _ = only_batch(rs.InOrder(table), 3, **arguments)
    assert batch["id"].dtype == torch.int32
    assert batch["flag"].tolist() == [True, False, True]
    assert batch["pair"].tolist() == [[0, 0.5], [1, 1.5], [2, 2.5]]
    assert [row.tolist() for row in batch["ragged"]] == [[], [1], [2, 2]]
    assert (batch["text"], batch["blob"]) == (["a", "", "ü"], [b"\0", b"1", b""])
    assert torch.equal(batch["image"], torch.arange(12, dtype=torch.uint8).reshape(3, 2, 2))


def test_writing_to_a_batch_leaves_the_table_alone():
    table = pa.table({"even": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]]})
    batch, _ = only_batch(rs.InOrder(table), 2)
    batch["even"].zero_()
    batch["ragged"][1].zero_()
    assert table.to_pydict() == {"even": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]]}


def test_tables_and_datasets_share_a_batch():
    table = pa.table({"id": range(5), "x": [[row, row] for row in range(5)], "tag": ["table"] * 5})
    dataset = [{"tag": "list", "id": 100 + row, "x": torch.tensor([100 + row] * 2)} for row in range(7)]
    batch, step = only_batch(rs.Mix({"table": table, "list": dataset}), 12)
    expected = (step.index + 100 * step.source).tolist()
    assert batch["id"].tolist() == batch["x"][:, 1].tolist() == expected
    assert batch["tag"] == [("table", "list")[source] for source in step.source]


def test_a_collate_function_gets_a_list_of_samples():
    mix = rs.Mix({"table": pa.table({"id": [0, 1, 2]}), "list": ["x", "y"]})
    batch, step = only_batch(mix, 5, collate_fn=list)
    assert batch == ["xy"[row] if source else {"id": row} for source, row in zip(step.source, step.index, strict=True)]


def test_getitems_is_called_once_for_each_source():
    class Batched:
        def __len__(self):
            return 6

        def __getitem__(self, row):
            raise AssertionError

        def __getitems__(self, rows):
            return [(row, len(rows)) for row in rows]

    (rows, sizes), step = only_batch(rs.Mix({"a": Batched(), "b": Batched()}), 12)
    assert rows.tolist() == step.index.tolist()
    assert set(sizes.tolist()) == {6}


def test_a_hugging_face_dataset():
    from datasets import Dataset

    data = Dataset.from_dict({"id": range(9), "text": list("abcdefghi")})
    batch, step = only_batch(data, 9)
    assert batch["id"].tolist() == step.index.tolist()
    assert batch["text"] == ["abcdefghi"[row] for row in step.index]


@pytest.mark.parametrize(
    ("other", "message"),
    [(pa.table({"y": [1]}), r"\['x'\] and source 'b' has \['y'\]"), (range(1), "source 'b' must be dicts")],
)
def test_rows_that_cannot_share_a_batch_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        only_batch(rs.Mix({"a": pa.table({"x": [1]}), "b": other}), 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tensor_dataset_is_gathered_into_the_batches_that_torch_would_make(workers):
    class Reversed(TensorDataset):
        def __getitem__(self, row):
            return super().__getitem__(6 - row)

    tensors = torch.arange(42.0).view(2, 3, 7).permute(2, 0, 1), torch.arange(7).to(torch.uint16)
    for dataset in (TensorDataset(*tensors), Reversed(*tensors)):
        plan = rs.Plan(dataset, 3)
        found = list(rs.Loader(plan, num_workers=workers))
        torch.testing.assert_close(found, list(DataLoader(dataset, batch_sampler=plan.sampler())), check_stride=True)
        assert type(found[0]) is list
    assert list(rs.Loader(rs.Plan(TensorDataset(*tensors), 4), collate_fn=len)) == [4, 3]
