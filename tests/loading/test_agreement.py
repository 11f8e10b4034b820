"""The loop's changes between two real processes of a gloo group."""

import json
from datetime import timedelta

import pytest
import torch.distributed as dist
import torch.multiprocessing

import raysample as rs
from tests.helpers import pairs, reference, take


def plan_of(*schedule):
    return rs.Plan(rs.Mix({"a": range(100), "b": range(100)}), 8, schedule=schedule)


def one_rank(rank, port, folder):
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=120))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    loader = rs.Loader(plan_of())
    steps = take(loader, 2)
    assert loader.set_weights({"a": 3, "b": 1} if rank == 0 else {"a": 0, "b": 1}) == 2
    steps += take(loader, 1)

    if rank == 0:
        with pytest.raises(RuntimeError, match=r"waited 0\.2 s for rank 1 to make the change at step 3"):
            loader.set_batch(2, timeout=0.2)
    dist.barrier()
    if rank == 1:  # Too late to join the vote that rank 0 has given up.
        with pytest.raises(RuntimeError, match="for rank 0"):
            loader.set_batch(2, timeout=0.2)
    dist.barrier()

    with pytest.raises(ValueError, match="all zero"):
        loader.set_weights({"a": rank, "b": 0})
    steps += take(loader, rank)
    with pytest.raises(RuntimeError, match="rank 0 asked for a change before step 3, and rank 1 before step 4"):
        loader.set_batch(2)
    steps += take(loader, 1 - rank)

    keys = []
    for _ in range(20):
        assert loader.set_batch(6 + rank) == 4
        dist.barrier()
        keys.append(store.num_keys())
        dist.barrier()
    assert len(set(keys)) == 1
    steps += take(loader, 3)
    (folder / str(rank)).write_text(json.dumps([[pairs(step) for step in steps], loader.state_dict()]))
    dist.destroy_process_group()


def test_rank_zero_decides_and_a_missing_rank_is_named(tmp_path):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torch.multiprocessing.spawn(one_rank, (server.port, tmp_path), nprocs=2)
    (first, state), (second, other_state) = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    trained = {step: list(map(tuple, first[step] + second[step])) for step in range(len(first))}
    assert trained == reference(plan_of(rs.Change(2, weights={"a": 3, "b": 1}), rs.Change(4, batch=6)), range(7))
    assert state == other_state
