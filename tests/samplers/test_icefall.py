import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raysample.samplers import LmDataset, LmDatasetCollate, sort_by_length

WORDS = [[3, 6], [2, 8, 9, 3], [5], [5, 6, 7, 8, 9]]
SENTENCES = [[0, 1, 2], [1, 0, 1], [0, 1], [1, 3, 0, 2, 0], [3], [0, 2, 1]]
FORMS = {
    "lists": list,
    "tensors": lambda rows: [torch.tensor(row, dtype=torch.int32) for row in rows],
    "nested": lambda rows: torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged),
    "arrow slice": lambda rows: pa.array([[0], *rows], pa.list_(pa.int32()))[1:],
    "arrow chunks": lambda rows: pa.chunked_array([rows[:1], [], rows[1:]], pa.large_list(pa.uint8())),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_worked_example(form):
    sentences, lengths = sort_by_length(form(SENTENCES), form(WORDS))
    assert lengths.tolist() == [14, 10, 7, 7, 6, 5]
    assert sentences == [SENTENCES[at] for at in (3, 1, 0, 5, 2, 4)]
    dataset = LmDataset(form(sentences.tolist()), form(WORDS), torch.tensor(lengths), max_sent_len=3, batch_size=4)
    assert [len(item) for item in dataset] == [1, 2, 2, 1]

    collate = LmDatasetCollate(1, -1, 0)
    x, y, lengths = collate([dataset[3]])
    assert (x.tolist(), y.tolist(), lengths.tolist()) == ([[1, 5, 6, 7, 8, 9]], [[5, 6, 7, 8, 9, -1]], [6])
    assert (x.dtype, y.dtype, lengths.dtype) == (torch.int64, torch.int64, torch.int32)
    x, y, lengths = collate([dataset[1]])
    assert lengths.tolist() == [11, 8]
    assert (x[1].tolist(), y[1].tolist()) == ([1, 3, 6, 2, 8, 9, 3, 5, 0, 0, 0], [3, 6, 2, 8, 9, 3, 5, -1, 0, 0, 0])


@given(st.lists(st.lists(st.integers(0, 4), max_size=6), max_size=30), st.integers(1, 9), st.integers(1, 9))
def test_every_sentence_comes_once_in_batches_sized_by_the_rule(sentences, max_sent_len, batch_size):
    words = [*WORDS, []]
    rest = sorted(([token for word in each for token in words[word]] for each in sentences), key=len, reverse=True)
    ordered, lengths = sort_by_length(sentences, words)
    for item in LmDataset(ordered, words, lengths, max_sent_len, batch_size):
        size = min(batch_size, batch_size // (len(rest[0]) // max_sent_len + 1) + 1)
        x, _, counts = LmDatasetCollate(1, -1, 0)([item])
        assert [row[1:count] for row, count in zip(x.tolist(), counts, strict=True)] == rest[:size]
        rest = rest[size:]
    assert not rest


def test_lengths_past_32_bits():
    _, lengths = sort_by_length(np.zeros((2, 2**16), np.int32), np.ones((1, 2**16), np.int32))
    assert lengths.tolist() == [2**32, 2**32]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LmDataset([[4]], WORDS, [1], 3, 4), "word id 4"),
        (lambda: LmDataset([[-1]], WORDS, [1], 3, 4), "word id -1"),
        (lambda: LmDataset([[0.5]], WORDS, [1], 3, 4), "must hold integers"),
        (lambda: LmDataset([0], WORDS, [1], 3, 4), "list of lists"),
        (lambda: LmDataset(pa.array([[0], None]), WORDS, [2, 0], 3, 4), "1 null rows"),
        (lambda: LmDataset([[0]], WORDS, [2, 2], 3, 4), "2 entries for 1 sentences"),
        (lambda: LmDataset([[0]], WORDS, [2], 3, 0), "batch_size .* not 0"),
        (lambda: LmDatasetCollate(1, 2, 0)([[[1]], [[2]]]), "batch_size=1.*micro_batch=1"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_warns_of_unsorted_sentences():
    with pytest.warns(UserWarning, match="sentence 1 has 4 tokens after one of 2"):
        LmDataset([[0], [1]], WORDS, [2, 4], 3, 4)
