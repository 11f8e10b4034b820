"""The tests that need CUDA do not need Ray, so that any machine with a GPU can run this file."""

import gc
import os
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import raysample as rs
from raysample.loading.containers import map_tensors
from raysample.loading.transfer import compact, pinned
from tests.loading.devices import CUDA, needs_cuda

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    rows: torch.Tensor
    label: str


def nested(rows):
    rows = torch.tensor(rows)
    return OrderedDict(a=(rows, [rows + 1]), b=Pair(rows, "text"), c=Record(rows, "text"), d=pack_sequence([rows]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["meta", CUDA])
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


def square(rows):
    return torch.diag(torch.tensor(rows) + 1.0)


VIEWS = {
    "expanded": lambda rows: square(rows)[0].expand(3, -1),
    "windows": lambda rows: square(rows).unfold(1, 2, 1),
    "column": lambda rows: square(rows)[:, 0],
    "channels last": lambda rows: square(rows).view(1, 2, 2, 4).permute(0, 3, 1, 2),
}


class Tagged(torch.Tensor):
    """A subclass of the kind that torchvision's are."""


LAYOUTS = VIEWS | {
    "coo": lambda rows: square(rows).to_sparse(),
    "coo of expanded values": lambda rows: torch.sparse_coo_tensor([rows], torch.ones(1).expand(len(rows)), [8]),
    "csr": lambda rows: square(rows).to_sparse_csr(),
    "csc": lambda rows: square(rows).to_sparse_csc(),
    "bsr": lambda rows: square(rows).to_sparse_bsr((2, 2)),
    "bsc": lambda rows: square(rows).to_sparse_bsc((2, 2)),
    "subclass": lambda rows: square(rows).as_subclass(Tagged),
    "jagged": lambda rows: torch.nested.nested_tensor([torch.ones(row + 1) for row in rows], layout=torch.jagged),
    "nested": lambda rows: torch.nested.nested_tensor([torch.ones(row + 1) for row in rows]),
    "quantized": lambda rows: torch.quantize_per_tensor(square(rows), 0.5, 0, torch.quint8),
}
NOT_ON_META = {"nested", "quantized"}
experimental_layouts = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated|invariant)")


def values_of(tensor):
    if tensor.is_nested:
        return [row.tolist() for row in tensor.unbind()]
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()


@experimental_layouts
@pytest.mark.parametrize(
    ("device", "workers"), [("cpu", 1), ("meta", 0), *(pytest.param("cuda", n, marks=needs_cuda) for n in (0, 1))]
)
def test_tensors_of_any_layout_arrive_as_they_were_made(device, workers):
    def collate(rows):
        return {name: make(rows) for name, make in LAYOUTS.items() if device != "meta" or name not in NOT_ON_META}

    loader = rs.Loader(rs.Plan(range(8), 4), collate_fn=collate, device=device, num_workers=workers)
    for batch in loader:
        for name, made in collate(loader.step.index.tolist()).items():
            assert (type(batch[name]), batch[name].layout, batch[name].device.type) == (type(made), made.layout, device)
            assert device == "meta" or values_of(batch[name]) == values_of(made)


@experimental_layouts
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_list_of_samples_of_any_layout_is_a_source(layout):
    sample = LAYOUTS[layout]([0, 1, 2, 3])
    (batch,) = rs.Loader(rs.Plan([sample] * 2, 2), collate_fn=list, device="cpu")
    assert list(map(values_of, batch)) == [values_of(sample)] * 2


@pytest.mark.parametrize("view", VIEWS)
def test_what_is_pinned_takes_the_memory_of_its_elements(view):
    made = VIEWS[view]([0, 1, 2, 3])
    found = compact(made)
    buffer = torch.empty_strided(found.shape, found.stride()).copy_(found)  # As torch pins.
    assert buffer.untyped_storage().nbytes() == made.numel() * made.element_size()
    assert buffer.equal(made)
    assert (found is made) == (view == "channels last")


@experimental_layouts
def test_a_sparse_tensor_is_pinned_without_its_expanded_values():
    assert compact(LAYOUTS["coo of expanded values"]([0, 1]))._values().is_contiguous()


@needs_cuda
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_pinned(view, workers):
    plan = rs.Plan(rs.InOrder(range(4)), 4)
    (batch,) = rs.Loader(plan, collate_fn=VIEWS[view], device="cpu", pin_memory=True, num_workers=workers)
    assert batch.is_pinned()
    assert batch.equal(VIEWS[view]([0, 1, 2, 3]))


class Graph:
    """It moves in place, as PyG's batches do."""

    def __init__(self, rows):
        self.nodes, self.is_pinned = torch.as_tensor(rows), False

    def to(self, device, non_blocking=False):
        self.nodes, self.non_blocking = self.nodes.to(device, non_blocking=non_blocking), non_blocking
        return self

    def pin_memory(self):
        self.is_pinned = True
        return self


@dataclass
class Sentences:
    ids: torch.Tensor
    lengths: torch.Tensor

    def to(self, device):
        self.ids = self.ids.to(device)


class Forwarding(dict):
    def to(self, *args, **kwargs):
        self["inner"].to(*args, **kwargs)
        return self


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["meta", CUDA])
def test_objects_move_by_their_own_method_at_any_depth(device, workers):
    def collate(rows):
        sentences = [Sentences(torch.tensor(rows), torch.tensor(rows)) for _ in range(2)]
        return {"graphs": [Graph(rows)], "text": sentences[0], "outer": Forwarding(inner=sentences[1])}

    for batch in rs.Loader(rs.Plan(range(8), 4), collate_fn=collate, device=device, num_workers=workers):
        (graph,) = batch["graphs"]
        assert {each.device.type for each in (graph.nodes, batch["text"].ids, batch["outer"]["inner"].ids)} == {device}
        assert batch["text"].lengths.is_cpu
        assert graph.is_pinned == graph.non_blocking == (device == "cuda")


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_a_datasets_own_objects_stay_where_they_are(device):
    graphs = [Graph([row]) for row in range(4)]
    (batch,) = rs.Loader(rs.Plan(graphs, 4), collate_fn=list, device=device)
    assert {graph.nodes.device.type for graph in batch} == {device}
    assert all(graph.nodes.is_cpu and not graph.is_pinned for graph in graphs)


def test_objects_are_pinned_by_their_own_method_at_any_depth():
    assert pinned({"graphs": [Graph([1])]})["graphs"][0].is_pinned


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_all_tensors_of_a_tokenizers_batch_are_moved(device):
    encoding = pytest.importorskip("transformers").BatchEncoding

    def collate(rows):
        return encoding({"ids": torch.tensor(rows), "ragged": [torch.tensor(rows)]})

    (batch,) = rs.Loader(rs.Plan(range(4), 4), collate_fn=collate, device=device)
    assert (type(batch), batch["ids"].device.type, batch["ragged"][0].device.type) == (encoding, device, device)


class FailsAtTwo(Graph):
    def to(self, device):
        if self.nodes[0] == 2:
            raise ValueError("no room")
        return self


def fails_at_two(rows):
    if rows == [2]:
        raise ValueError("no room")
    return Graph(rows)


@pytest.mark.parametrize("collate", [FailsAtTwo, fails_at_two])
@pytest.mark.parametrize("device", ["meta", CUDA])
def test_an_error_comes_at_its_own_step(device, collate):
    loader = rs.Loader(rs.Plan(rs.InOrder(range(4)), 1), collate_fn=collate, device=device)
    batches = iter(loader)
    assert [loader.step.number for _ in zip(range(2), batches, strict=False)] == [0, 1]
    with pytest.raises(ValueError, match="no room") as caught:
        next(batches)
    assert "raysample was loading step 2." in caught.value.__notes__


class Changing:
    def __init__(self, bad=()):
        self.epoch, self.bad, self.read = 0, bad, []

    def __len__(self):
        return 4

    def __getitem__(self, row):
        if row in self.bad:
            raise ValueError("corrupt")
        self.read.append(row)
        return str(self.epoch)


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_copies_run_one_batch_ahead_but_not_into_the_next_epoch(device):
    dataset = Changing()
    loader = rs.Loader(rs.Plan(dataset, 1), device=device)
    assert [len(dataset.read) for _ in loader] == [2, 3, 4, 4]
    dataset.epoch = 1
    assert [batch[0] for batch in loader] == ["1"] * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", "meta", CUDA])
def test_max_errors_is_reached_at_the_same_step(device):
    loader = rs.Loader(rs.Plan(rs.InOrder(Changing(bad=(1, 2))), 2), device=device, on_error="skip", max_errors=1)
    with pytest.raises(RuntimeError, match=r"max_errors=1 .* step 1"):
        list(loader)
    assert loader.step.number == 0


@needs_cuda
@pytest.mark.parametrize("wrap", [Graph, torch.Tensor.to_sparse])
def test_no_later_copy_overwrites_an_object_in_use(wrap):
    def collate(rows):
        return wrap(torch.full((2**18,), rows[0] + 1.0)), torch.zeros(2**18)

    busy, means = torch.ones(4096, 4096, device="cuda"), []
    for batch, _ in rs.Loader(rs.Plan(rs.InOrder(range(16)), 1), collate_fn=collate):
        busy @ busy
        means.append((batch.nodes if wrap is Graph else batch._values()).mean())
    assert torch.stack(means).tolist() == pytest.approx(range(1, 17))


def test_a_subprocess_does_not_free_its_parents_garbage():
    class Tensor:
        """Freeing one of CUDA's aborts a forked process."""

        def __del__(self):
            freed.append(os.getpid())

    def collate(rows):
        gc.collect()
        return freed

    freed = []
    loader = rs.Loader(rs.Plan(range(4), 4), collate_fn=collate, num_workers=1)
    gc.disable()
    try:
        garbage = Tensor()
        garbage.itself = garbage
        del garbage
        assert list(loader) == [[]]
    finally:
        gc.enable()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_gathered_objects_come_back_to_the_cpu(device):
    loader = rs.Loader(rs.Plan(range(4), 4), resume=False, device=device)
    graphs = loader.gather(lambda batch: list(map(Graph, batch)))
    assert [(graph.nodes.device.type, graph.nodes.item()) for graph in graphs] == [("cpu", row) for row in range(4)]


@needs_cuda
def test_making_a_loader_does_not_start_cuda():
    program = "import torch, raysample as rs; rs.Loader(rs.Plan(range(4), 4)); assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", program], check=True)
