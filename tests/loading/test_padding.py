import array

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


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: np.array(ids[::-1])[::-1],
        lambda ids: np.array(ids, ">i4"),
        lambda ids: np.array(ids, object),
        lambda ids: list(torch.tensor(ids)),
        lambda ids: list(np.array(ids)),
        lambda ids: range(ids[0], ids[-1] + 1),
        lambda ids: array.array("i", ids),
        pa.array,
    ],
)
def test_numbers_are_padded_however_they_are_held(form):
    assert rs.pad([form([1, 2, 3]), form([4])]).tolist() == [[1, 2, 3], [4, 0, 0]]


@pytest.mark.parametrize("frame", [[2, 1], torch.tensor([2, 1]), np.arange(1, 3)[::-1]])
def test_a_field_may_be_a_list_of_frames(frame):
    assert rs.pad([{"x": [frame] * 2}, {"x": [frame]}])["x"].tolist() == [[[2, 1], [2, 1]], [[2, 1], [0, 0]]]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_samples_that_are_lists_go_field_by_field(form):
    ids, labels = rs.pad([[form([4]), 0], [form([1, 2]), 1]])
    assert (ids.tolist(), labels.tolist()) == ([[4, 0], [1, 2]], [0, 1])
    ids, names = rs.pad([{"pair": [form([4]), "a"]}, {"pair": [form([1, 2]), "b"]}])["pair"]
    assert (ids.tolist(), names) == ([[4, 0], [1, 2]], ["a", "b"])


def test_a_samples_tensors_are_fields_even_if_equally_long():
    source, target = rs.pad([[torch.ones(2), torch.zeros(2)]])
    assert (source.tolist(), target.tolist()) == ([[1, 1]], [[0, 0]])


def test_what_is_not_numbers_stays_a_list():
    samples = [{"chat": [{"role": "user"}] * n, "spans": [[0, 5, "name"]] * n, "tags": [["a"], []] * n} for n in (1, 2)]
    assert rs.pad(samples) == {name: [sample[name] for sample in samples] for name in samples[0]}


def test_booleans_are_widened_only_to_hold_the_padding():
    batch = rs.pad([dict.fromkeys(("labels", "mask"), flags) for flags in ([True, False], [True])])
    assert batch["labels"].tolist() == [[1, 0], [1, -100]]
    assert (batch["mask"].tolist(), batch["mask"].dtype) == ([[True, False], [True, False]], torch.bool)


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
        ([[[1, 2], [3]], [[4], [5, 6]]], 0, "not one array.*a tuple or a dict"),
        ([[[1], 0], [[1], 0, 0]], 0, "the same fields"),
        ([None, [[1], 0]], 0, "the same fields"),
        ([(1, 2, 3), (4, 5)], 0, "the same fields"),
        ([[1], [[1]]], 0, "same number of axes"),
        ([{"ids": [1]}], {"id": 1}, "did you mean 'ids'"),
        ([[1], [1, 2]], 0.5, "cannot pad whole numbers with 0.5"),
        ([{"ids": [1]}, {"ids": None}], 0, "field 'ids'.*None"),
    ],
)
def test_refusals(samples, value, message):
    with pytest.raises(ValueError, match=message):
        rs.pad(samples, value=value)
