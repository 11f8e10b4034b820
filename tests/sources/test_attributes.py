"""Fingerprints of datasets that keep their data under names of their own."""

import pickle
from functools import cached_property

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.sources.test_fingerprint import fingerprint


class Own:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return row


class Slotted:
    __slots__ = ("corpus",)
    __len__, __getitem__ = Own.__len__, Own.__getitem__

    def __init__(self, corpus):
        self.corpus = corpus


class Remembers(Own):
    """All but `corpus` change as it is read."""

    def __getitem__(self, row):
        self.shard = self.corpus[row:]
        self.note(row)

    def note(self, row):
        self.features[row] = 1
        self.texts.append(str(self.tokens))

    @cached_property
    def tokens(self):
        return np.arange(3)


@pytest.fixture
def mapped(tmp_path):
    def build(values):
        np.array(values).tofile(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.bin")
        return np.memmap(path, np.int64, "r")

    return build


@pytest.mark.parametrize(
    "build",
    [
        lambda file: Own(corpus=file),
        lambda file: Own(_shards=[file[:50], file[50:]]),
        lambda file: Own(X=np.array(file), y=np.zeros(4)),
        lambda file: Own(input_ids=torch.tensor(file)),
        lambda file: Own(texts=list(map(str, file))),
        lambda file: Own(anything=pa.table({"x": file.tolist()})),
        lambda file: Own(base=Own(corpus=file)),
        lambda file: torch.utils.data.ConcatDataset([Own(corpus=file)]),
        Slotted,
    ],
)
def test_one_other_value_is_noticed_and_another_path_or_a_pickle_is_not(mapped, build):
    first, second, other = (build(mapped([*range(60), value, *range(39)])) for value in (0, 0, 1))
    assert fingerprint(first) == fingerprint(pickle.loads(pickle.dumps(second))) != fingerprint(other)


def test_reading_a_dataset_does_not_change_its_fingerprint(mapped):
    dataset = Remembers(corpus=mapped(range(9)), features=np.zeros(4), texts=[], cache=(cache := mapped([0])))
    before = fingerprint(dataset)
    dataset[2]
    dataset.cache = cache[:0]
    assert fingerprint(dataset) == before is not None


class Comprehends(Own):
    """It changes only `features`."""

    def __getitem__(self, row):
        sample = {}
        sample["x"] = [self.tokens[at] for at in range(row) if {each: self.ids[each] for each in range(at)}]
        for each in range(row):
            self.features[each] = 1
        return sample

    def drain(self, others):
        return {other.pop() for other in others}, self.texts


@pytest.mark.parametrize(("name", "counts"), [("tokens", True), ("ids", True), ("texts", True), ("features", False)])
def test_a_comprehension_counts_for_the_same_on_every_python(name, counts):
    attributes = {name: np.arange(4)}
    assert fingerprint(Comprehends(**attributes)) == (fingerprint(Own(**attributes)) if counts else None)


def test_an_array_that_the_loop_may_update_does_not_count():
    assert fingerprint(Own(losses=np.zeros(4), epoch=3)) is None


def test_a_dataset_with_a_usual_attribute_keeps_the_fingerprint_of_that_alone(mapped):
    assert fingerprint(Own(labels=[1, 2], corpus=mapped([3]))) == fingerprint(Own(labels=[1, 2]))
