"""Train twice, once in peace and once under kills and resizes, and compare every batch and the final weights.

    python jobs/chaos.py
    ray job submit --address http://127.0.0.1:8265 --working-dir jobs -- python chaos.py --storage s3://my-bucket/runs

It harms only what it started: its own workers, their DataLoader subprocesses and its coordinator. No node is touched.
It resizes by going on from the checkpoint with another number of workers, which is also what Ray Train does.
The exit status is 0 if the two runs agree.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

import raysample as rs

STAGE_STEPS, CHECKPOINT_EVERY = 40, 10
TOLERANCE = 1e-5
SECONDS = 120
FAULTS = {8: "coordinator", 25: "worker", 55: "coordinator", 93: "DataLoader subprocess"}


class Witness:
    """Outlives the workers. It hears of every batch, also of those that are rolled back, and causes each fault once."""

    def __init__(self, faults: dict[int, str]) -> None:
        self._faults = dict(faults)
        self._batches: list[tuple[int, list[tuple[int, int]]]] = []
        self._events: list[str] = []

    def begin(self, step: int, workers: int) -> None:
        self._events.append(f"step {step:>4}: started on {workers} worker{'s' * (workers > 1)}")

    def fault_at(self, step: int) -> str | None:
        if victim := self._faults.pop(step, None):
            self._events.append(f"step {step:>4}: killed {'the' if victim == 'coordinator' else 'a'} {victim}")
        return victim

    def trained(self, step: int, rows: list[tuple[int, int]]) -> None:
        self._batches.append((step, rows))

    def account(self) -> Any:
        return self._batches, self._events


def make_plan() -> rs.Plan:
    inputs = torch.randn(1500, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    targets = inputs.sin().sum(1, keepdim=True)
    sources = {"large": TensorDataset(inputs[100:], targets[100:]), "small": TensorDataset(inputs[:100], targets[:100])}
    return rs.Plan(rs.Mix(sources, {"large": 3, "small": 1}), batch=32, seed=7)


def kill(victim: str | None, coordinator: Any) -> None:
    if victim == "coordinator":
        ray.kill(coordinator, no_restart=False)
    elif victim == "worker":
        os.kill(os.getpid(), signal.SIGKILL)
    elif victim:
        multiprocessing.active_children()[0].kill()


def train(config: dict[str, Any]) -> None:
    shard: Any = ray.train.get_dataset_shard("train")
    loader, witness = shard.loader(micro_batch=8, num_workers=1), config["witness"]
    rank, workers = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).double()
    model: Any = ray.train.torch.prepare_model(network, move_to_device=loader.device)
    optimizer, done = torch.optim.SGD(model.parameters(), lr=0.02), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, done = torch.load(Path(folder, "model.pt"), map_location="cpu")
        network.load_state_dict(weights)
    if rank == 0:
        ray.get(witness.begin.remote(done, workers), timeout=SECONDS)

    rows: list[tuple[int, int]] = []
    while done < config["until"]:
        for inputs, targets in loader:
            step = loader.step
            with contextlib.nullcontext() if step.sync or model is network else model.no_sync():
                ((model(inputs) - targets).square().mean() * step.loss_scale).backward()
            rows += zip(step.source[step.mask].tolist(), step.index[step.mask].tolist(), strict=True)
            if step.number in FAULTS and rank == workers - 1:
                kill(ray.get(witness.fault_at.remote(step.number), timeout=SECONDS), config["coordinator"])
            if not step.sync:
                continue
            optimizer.step()
            optimizer.zero_grad()
            parts: list[Any] = [None] * workers
            dist.all_gather_object(parts, rows)
            rows, done = [], step.number + 1
            if rank == 0:
                ray.get(witness.trained.remote(step.number, [row for part in parts for row in part]), timeout=SECONDS)
            if done == 22:  # Lost in the first rollback, so the loop has to make it again.
                loader.set_weights({"large": 1, "small": 2})
            if done % CHECKPOINT_EVERY == 0:
                with tempfile.TemporaryDirectory() as folder:
                    torch.save((network.state_dict(), done), Path(folder, "model.pt"))
                    loader.save(folder)
                    ray.train.report({}, None if rank else ray.train.Checkpoint.from_directory(folder))
            if done == config["until"]:
                break


def run(name: str, storage: str, gpu: bool, stages: dict[int, int], faults: dict[int, str]) -> Any:
    """Train up to each step of `stages` on its number of workers. Returns the weights, the batches and the events."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    witness: Any = ray.remote(Witness).options(num_cpus=0, label_selector=here).remote(faults)
    with rs.DataConfig() as data_config:
        for until, workers in stages.items():
            result = ray.train.torch.TorchTrainer(
                train,
                # No other program has a reason to hold the coordinator, so there is no public way to it.
                train_loop_config={"until": until, "witness": witness, "coordinator": data_config._coordinator},
                datasets={"train": make_plan()},  # type: ignore[dict-item]
                dataset_config=data_config,
                scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=gpu),
                run_config=ray.train.RunConfig(
                    name=name,
                    storage_path=storage,
                    failure_config=ray.train.FailureConfig(max_failures=len(faults)),
                    checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
                ),
            ).fit()
    assert result.checkpoint is not None
    with result.checkpoint.as_directory() as folder:
        weights, _ = torch.load(Path(folder, "model.pt"), map_location="cpu")
    return weights, *ray.get(witness.account.remote(), timeout=SECONDS)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--workers", type=int, nargs=3, default=[2, 3, 1], metavar="N", help="the three sizes of the disturbed run")
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--storage", help="a folder or URI that all nodes share; on one machine, by default a temporary folder")
    args = parser.parse_args(argv)
    if min(args.workers) < 1:
        parser.error("--workers must be positive")
    if not args.storage and os.environ.get("RAY_ADDRESS", "local") != "local":
        parser.error("on a cluster, pass --storage with a folder or URI that all nodes share")

    rs.start_ray(cpus=max(args.workers) + 1)
    stages = {STAGE_STEPS * number: workers for number, workers in enumerate(args.workers, 1)}
    name, steps = f"chaos-{uuid.uuid4().hex[:8]}", max(stages)
    with tempfile.TemporaryDirectory() as scratch:
        storage = args.storage or scratch
        storage = storage if "://" in storage else str(Path(storage).expanduser().resolve())
        calm_weights, calm_batches, _ = run(f"{name}-calm", storage, args.gpu, {steps: 1}, {})
        weights, batches, events = run(f"{name}-disturbed", storage, args.gpu, stages, FAULTS)

    expected = dict(calm_batches)
    same = {step for step, _ in batches} - {step for step, rows in batches if rows != expected.get(step)}
    distance = max(float((weights[key] - calm_weights[key]).abs().max()) for key in weights)
    agree = len(same) == steps and distance <= TOLERANCE
    print("\nThe disturbed run", *events, sep="\n  ")
    print("Against one undisturbed worker")
    print(f"  identical global batches: {len(same)} of {steps} ({len(batches) - steps} steps were trained twice)")
    print(f"  largest difference in a weight: {distance:.1e} (at most {TOLERANCE:.0e} is allowed)")
    print("The runs agree." if agree else "THE RUNS DIFFER.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
