import numpy as np
import pyarrow as pa
import pytest
import torch

import raysample as rs


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, bytes])
def test_sequences_are_padded_at_the_end(form):
    values, lengths = rs.pad([form([]), form([1, 2, 3]), form([4])], value=-1, lengths=True)
    assert (values.tolist(), values.dtype) == ([[-1, -1, -1], [1, 2, 3], [4, -1, -1]], torch.int64)
    assert lengths.tolist() == [0, 3, 1]


def test_each_field_gets_its_own_filling():
    samples = [
        {"ids": [1, 2], "labels": np.array([1, 2], np.uint16), "attention_mask": [1, 1], "y": 3, "words": ["a"]},
        {"ids": [3], "labels": np.array([3], np.uint16), "attention_mask": [1], "y": 4, "words": ["b", "c"]},
    ]
    for value in 9, {"ids": 9}:
        batch = rs.pad(samples, value=value)
        assert batch.pop("words") == [["a"], ["b", "c"]]
        assert {name: tensor.tolist() for name, tensor in batch.items()} == {
            "ids": [[1, 2], [3, 9]],
            "labels": [[1, 2], [3, -100]],
            "attention_mask": [[1, 1], [1, 0]],
            "y": [3, 4],
        }


def test_tuples_and_every_axis():
    features, texts, labels = rs.pad(
        [(torch.ones(1, 2), "a", torch.tensor(1)), (torch.ones(2, 1), "b", torch.tensor(2))]
    )
    assert features.tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert (texts, labels.tolist()) == (["a", "b"], [1, 2])


def test_a_table_is_padded_within_the_budget():
    table = pa.table({"frames": [[[row, 0.5]] * (row + 1) for row in range(9)], "name": list("abcdefghi")})
    loader = rs.Loader(rs.Plan(table, rs.Tokens(18, "frames")), collate_fn=rs.pad)
    for batch in loader:
        rows = loader.step.index
        assert batch["frames"].shape == (len(rows), rows.max() + 1, 2)
        assert batch["frames"][:, :, 1].sum(1).tolist() == ((rows + 1) / 2).tolist()
        assert batch["name"] == ["abcdefghi"[row] for row in rows]


@pytest.mark.parametrize(
    ("samples", "value", "message"),
    [
        ([], 0, "at least one"),
        ([{"a": [1]}, {"b": [1]}], 0, "another is"),
        ([[1], [[1]]], 0, "same number of axes"),
        ([{"ids": [1]}], {"id": 1}, "did you mean 'ids'"),
        ([[1], [1, 2]], 0.5, "cannot pad whole numbers with 0.5"),
        ([{"ids": [1]}, {"ids": None}], 0, "field 'ids'.*None"),
    ],
)
def test_refusals(samples, value, message):
    with pytest.raises(ValueError, match=message):
        rs.pad(samples, value=value)
