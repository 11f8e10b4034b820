"""The tests that need CUDA do not need Ray, so that any machine with a GPU can run this file."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import raysample as rs
from raysample.loading.transfer import map_tensors

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    rows: torch.Tensor
    label: str


def nested(rows):
    rows = torch.tensor(rows)
    return OrderedDict(a=(rows, [rows + 1]), b=Pair(rows, "text"), c=Record(rows, "text"), d=pack_sequence([rows]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_nested_batches_reach_the_device_in_their_own_containers(device, workers):
    loader = rs.Loader(rs.Plan(range(10), 4), collate_fn=nested, device=device, num_workers=workers)
    for batch in loader:
        assert [type(value) for value in (batch, batch["a"], batch["b"], batch["c"])] == [
            OrderedDict,
            tuple,
            Pair,
            Record,
        ]
        moved = [batch["a"][0], batch["a"][1][0], batch["b"].left, batch["c"].rows, batch["d"].data]
        assert {(tensor.device.type, len(tensor)) for tensor in moved} == {(device, len(loader.step.index))}
        assert batch["d"].batch_sizes.is_cpu
        assert batch["b"].right == batch["c"].label == "text"


def test_the_original_batch_is_left_alone():
    batch = nested([1, 2])
    assert map_tensors(batch, torch.neg)["c"].rows.tolist() == [-1, -2]
    assert batch["c"].rows.tolist() == batch["a"][0].tolist() == [1, 2]


def test_the_default_device_is_a_gpu_only_where_there_is_one():
    assert next(iter(rs.Loader(rs.Plan(range(4), 4)))).is_cuda == torch.cuda.is_available()


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_copies_ahead_neither_shift_the_state_nor_overwrite_a_batch_in_use(workers):
    plan = rs.Plan(torch.arange(64.0)[:, None].expand(64, 2**18), 4)
    loader, on_cpu = rs.Loader(plan, num_workers=workers), rs.Loader(plan, device="cpu")
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch, _ in zip(loader, on_cpu, strict=True):
        busy @ busy  # The sum below is still queued when the next batch is copied.
        sums.append(batch.mean(1))
        assert loader.state_dict() == on_cpu.state_dict()
    assert [rows.tolist() for rows in sums] == [plan.batch(step).index.tolist() for step in range(16)]
