import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer

import raysample as rs
from raysample.data.mapping import MapBatches, Mapped
from raysample.data.packed_result import PackedResult
from raysample.loading.collation import ByColumn, to_tensors
from raysample.loading.results import Result
from tests.data.lazy import Piped
from tests.helpers import pairs


def squares(columns, log=None):
    if log:
        Path(log, str(columns["id"].min())).touch()
    if 666 in columns["id"]:
        raise KeyError("a bad row")
    return {"square": columns["id"] ** 2, "pid": [os.getpid()] * len(columns["id"])}


class Scaled:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, columns):
        self.calls += 1
        return {"x": columns["item"] * self.factor, "calls": np.full(len(columns["item"]), self.calls)}


def train_loop(config):
    rank, seen = ray.train.get_context().get_world_rank(), []
    given = {"fn": squares, "num_cpus": 3}  # Few calls at once, because each new process takes seconds to start.
    loader = ray.train.get_dataset_shard("train").loader(map_batches=given, micro_batch=3)
    state, is_changed = None, False
    while loader.epoch < 2:
        for batch in loader:
            step = loader.step
            assert batch["square"].tolist() == ((step.index + 100 * step.source) ** 2).tolist()
            assert os.getpid() not in batch["pid"]
            seen.append((step.number, pairs(step)))
            if step.sync and step.number == 2 and not is_changed:
                state = loader.state_dict()
            if step.sync and step.number == 4 and not is_changed:
                loader.load_state_dict(state)
                seen, is_changed = [entry for entry in seen if entry[0] <= 2], True
                loader.set_weights({"table": 1, "list": 3})
    loader.close()
    Path(config["folder"], f"{rank}.json").write_text(json.dumps(seen))


@pytest.mark.slow
def test_workers_get_the_plans_batches_through_a_resume_and_a_change(cluster, tmp_path):
    table = rs.BlockShuffle(
        ray.data.from_items([{"id": row} for row in range(40)], override_num_blocks=1), lanes=2, block_rows=5
    )
    mix = rs.Mix({"table": table, "list": [{"id": 100 + row} for row in range(21)]})
    with rs.DataConfig() as config:
        TorchTrainer(
            train_loop,
            train_loop_config={"folder": str(tmp_path)},
            datasets={"train": rs.Plan(mix, 10)},
            dataset_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
        ).fit()
    found = {}
    for rank in range(2):
        for step, rows in json.loads((tmp_path / f"{rank}.json").read_text()):
            found.setdefault(step, []).extend(map(tuple, rows))
    plan = rs.Plan(mix, 10, schedule=[rs.Change(3, weights={"table": 1, "list": 3})])
    assert found == {step: pairs(plan.batch(step)) for step in range(14)}


def test_the_look_ahead_is_bounded_and_an_error_waits_its_turn(cluster, tmp_path):
    plan = rs.Plan(rs.InOrder(pa.table({"id": np.arange(660, 700)})), 2)
    loader = Piped(plan, map_batches={"fn": squares, "fn_kwargs": {"log": tmp_path}}, prefetch_factor=2)
    batches = iter(loader)
    assert [next(batches)["square"][0] for _ in range(3)] == [660**2, 662**2, 664**2]
    with pytest.raises(KeyError, match="a bad row"):
        next(batches)
    assert {660, 662, 664, 666} <= {int(path.name) for path in tmp_path.iterdir()} <= {660, 662, 664, 666, 668}


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_row_that_map_batches_fails_for_is_a_bad_row(cluster, on_error):
    plan = rs.Plan(rs.InOrder(pa.table({"id": np.arange(664, 672)})), 4)
    loader = Piped(plan, map_batches=squares, on_error=on_error, prefetch_factor=1)
    found = [(batch["square"].tolist(), ((664 + loader.step.index) ** 2).tolist()) for batch in loader]
    assert all(squared == expected and 666**2 not in squared for squared, expected in found)
    assert [len(squared) for squared, _ in found] == [3 if on_error == "skip" else 4, 4]
    assert [(error.row, error.step) for error in loader.errors] == [(2, 0)]


@pytest.mark.slow
def test_a_views_functions_run_in_the_pipeline_before_map_batches(cluster):
    view = rs.source(pa.table({"id": range(6)})).random_map(lambda row, rng: {"id": rng.random(), "at": os.getpid()})
    plan = rs.Plan(view, 2)
    loader = Piped(plan, map_batches=lambda columns: {"twice": 2 * columns["id"], "at": columns["at"]})
    for batch, plain in zip(loader, rs.Loader(plan), strict=True):
        assert torch.equal(batch["twice"], 2 * plain["id"])
        assert os.getpid() not in batch["at"]
    loader.close()


@pytest.mark.slow
def test_a_class_is_built_once_and_outlives_epochs(cluster):
    given = {"fn": Scaled, "fn_constructor_args": [10]}
    loader = Piped(rs.Plan(range(6), 2), map_batches=given, collate_fn=lambda samples: samples, prefetch_factor=1)
    calls = []
    for _ in range(2):
        for samples in loader:
            assert [sample["x"] for sample in samples] == (loader.step.index * 10).tolist()
            calls.append(samples[0]["calls"])
    assert calls == [1, 2, 3, 4, 5, 6]
    assert ray.data.DataContext.get_current().target_max_block_size > 1  # The user's own Datasets are as they were.
    loader.close()


@pytest.mark.slow
def test_a_cluster_with_no_free_cpu_is_an_error_and_not_a_hang(cluster):
    group = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    try:
        ray.get(group.ready(), timeout=60)  # Which also shows that closed pipelines have given their CPUs back.
        with pytest.raises(RuntimeError, match="no CPU free for map_batches"):
            next(iter(Piped(rs.Plan([{"id": 1}], 1), map_batches=squares, timeout=2)))
    finally:
        ray.util.remove_placement_group(group)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"map_batches": "decode"}, "must be a function"),
        ({"map_batches": {"fn": squares, "batch_size": 4}}, "one micro-batch"),
        ({"map_batches": squares, "num_workers": 2}, "prefetch_factor"),
        ({"map_batches": squares, "prefetch_factor": 0}, "prefetch_factor must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        Piped(rs.Plan(range(4), 2), **arguments)


def test_plans_and_loaders_that_cannot_have_a_pipeline_are_refused():
    with pytest.raises(ValueError, match="needs Ray Train"):
        rs.Loader(rs.Plan(range(4), 2), map_batches=squares)
    with pytest.raises(ValueError, match="cannot follow Packed"):
        Piped(rs.Plan([[1, 2]], rs.Packed(1, 4, [2])), map_batches=squares)


def test_what_the_function_returns_is_checked_and_collated():
    def collated(function, finish=None):
        collation = Mapped(MapBatches.of(function), finish or ByColumn(to_tensors))
        return collation({"pairs": [(1, "a"), (2, "bc")]}, (), None)

    batch = collated(
        lambda rows: {"n": torch.tensor(rows["item_0"]), "ids": [list(s.encode()) for s in rows["item_1"]]}
    )
    assert (batch["n"].tolist(), [ids.tolist() for ids in batch["ids"]]) == ([1, 2], [[97], [98, 99]])
    assert collated(lambda rows: rows, ByColumn(pa.Table.to_pydict, True)) == {"item_0": [1, 2], "item_1": ["a", "bc"]}
    with pytest.raises(ValueError, match="must keep every row"):
        collated(lambda rows: {"n": rows["item_0"][:1]})
    with pytest.raises(ValueError, match="a dict of columns"):
        collated(lambda rows: None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_that_a_stage_made_on_its_gpu_arrives_on_the_cpu(dtype):
    found = PackedResult.of(Result({"x": torch.ones(3, dtype=dtype, device="cuda")})).open()["x"]
    assert (found.device.type, found.dtype, found.tolist()) == ("cpu", dtype, [1, 1, 1])
