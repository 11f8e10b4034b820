"""What two ranks do together, on the job's own group. No test here needs Ray."""

import json
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

import raysample as rs
from raysample.loading import collectives, meeting
from raysample.samplers import ranks
from tests.loading.devices import needs_cuda

pytestmark = pytest.mark.xdist_group("collectives")  # So that the ranks run once.
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def held_out(**arguments):
    return rs.Loader(rs.Plan(range(9), 4), resume=False, **arguments)


def refusal(timeout):
    with pytest.raises(RuntimeError) as caught:
        held_out().reduce(abs, timeout=timeout)
    return str(caught.value)


def one_rank(rank, backend, port, folder):
    os.environ["LOCAL_RANK"] = str(rank)  # As torchrun does. Nothing here calls torch.cuda.set_device.
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=120))
    dist.init_process_group(backend, store=store, rank=rank, world_size=2)
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"  # From here on, opening a gloo group fails.
    found = {"totals": [held_out(device=device).reduce(abs).total for device in (None, "cpu")]}
    with torch.inference_mode():
        found["totals"].append(held_out().reduce(abs).total)
    with torch.device("meta"):
        found["totals"].append(held_out().reduce(abs).total)
        counting = rs.Loader(rs.Plan([{"labels": torch.tensor([1, -100], device="cpu")}] * 6, 6), count_targets=True)
        found["targets"] = [counting.step.targets for _ in counting]
    found["sampler"] = [ranks.shared_seed(None, True), ranks.layout(None, None, 2, rank).local_size]

    if rank == 0:
        found["refusal"] = refusal(0.2)
        store.set("given up", "")
    else:
        store.wait(["given up"])
        found["refusal"] = refusal(60)

    collectives._ROUND_BYTES = 1000
    found["gathered"] = held_out().gather(lambda batch: [str(row) * (1 + 999 * rank) for row in batch.tolist()])
    (folder / str(rank)).write_text(json.dumps(found))
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=needs_two_gpus)])
def found(request, tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("ranks"), dist.TCPStore("127.0.0.1", 0, is_master=True)
    torch.multiprocessing.spawn(one_rank, (request.param, server.port, folder), nprocs=2)
    return [json.loads((folder / rank).read_text()) for rank in "01"]


def test_evaluation_opens_no_group_whatever_the_device_and_the_mode(found):
    assert [each["totals"] for each in found] == [[36] * 4] * 2


def test_targets_are_counted_under_a_default_device(found):
    assert [each["targets"] for each in found] == [[6]] * 2


def test_samplers_agree_without_a_group_of_their_own(found):
    assert found[0]["sampler"] == found[1]["sampler"]


def test_a_late_rank_is_named_and_does_not_join_the_next_evaluation(found):
    assert "waited up to 0.2 s for the processes [1]" in found[0]["refusal"]
    assert "came too late" in found[1]["refusal"]


def test_results_of_unequal_sizes_travel_in_several_rounds(found):
    plan = rs.Plan(range(9), 4)
    of_rank_1 = {row for step in range(2) for row in plan.batch(step).index[2:].tolist()}
    expected = [str(row) * (1000 if row in of_rank_1 else 1) for row in range(9)]
    assert found[0]["gathered"] == found[1]["gathered"] == expected


def one_rank_of_each_attempt(rank, port, folder):
    """All attempts have one store, as under torchrun. Only torch's own keys are kept apart."""
    store, totals = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=120)), []
    dist.distributed_c10d._get_default_store = lambda: store
    for attempt, size in enumerate([2, 2, 3]):
        if rank >= size:
            continue
        meeting._PROCESS = f"{attempt}-{rank}".encode()
        dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size)
        if attempt:
            totals.append(held_out().reduce(abs, timeout=30).total)
        elif rank == 0:
            assert "the processes [1]" in refusal(0.1)
        else:
            next(iter(held_out()))  # As if it crashed in its pass.
        dist.barrier()
        dist.destroy_process_group()
    (folder / str(rank)).write_text(json.dumps(totals))


@pytest.mark.slow
def test_ranks_meet_after_a_crash_and_a_resize_that_the_store_has_outlived(tmp_path):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torch.multiprocessing.spawn(one_rank_of_each_attempt, (server.port, tmp_path), nprocs=3)
    assert [json.loads((tmp_path / rank).read_text()) for rank in "012"] == [[36, 36], [36, 36], [36]]


@pytest.mark.parametrize(
    ("backends", "loaders", "expected"),
    [
        ("cpu:gloo,cuda:gloo", "cuda:1", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cpu"),
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("xpu:xccl", "cpu", "xpu"),
        pytest.param("cuda:nccl", "cpu", "cuda:0", marks=needs_cuda),
    ],
)
def test_a_backend_gets_tensors_of_a_device_that_it_takes(backends, loaders, expected):
    assert collectives.collective_device(backends, torch.device(loaders)) == torch.device(expected)
