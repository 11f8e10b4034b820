"""A small DDP job that stops where a test wants to harm it, and its comparison with one undisturbed process.

The workers and the test speak through files, which outlive both the workers and the cluster.
"""

import json
import multiprocessing
import os
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import ray.train
import ray.train.torch
import torch

import raysample as rs
from tests.helpers import pairs

PATIENCE = 300
LOOP_STEP, LOOP_WEIGHTS = 15, {"a": 1, "b": 4}
"""The loop sets these weights from this step on."""


def tables():
    values = np.sin(np.arange(1200.0) ** 1.5).reshape(300, 4)
    rows = [{"x": row[:3], "y": row[3:] + row[0]} for row in values]
    return {"a": rows[:211], "b": rows[211:]}


def plan_of(sources=None, schedule=()):
    """Neither the batch nor an epoch's last one divides among 3 ranks."""
    return rs.Plan(rs.Mix(sources or tables(), {"a": 3, "b": 1}), batch=16, seed=5, schedule=schedule)


def network():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])


def wait_for(what, condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return found


def loop(config):
    folder, context = Path(config["folder"]), ray.train.get_context()
    rank, size, replica = context.get_world_rank(), context.get_world_size(), config.get("replica", 1)
    group = [uuid.uuid4().hex]
    torch.distributed.broadcast_object_list(group)
    held_out = ray.train.get_dataset_shard("val").loader(resume=False)
    loader = ray.train.get_dataset_shard("train").loader(
        rank=rank // replica, world_size=size // replica, micro_batch=4, **config.get("loader", {})
    )
    bare, optimizer = network()
    model = ray.train.torch.prepare_model(bare, move_to_device=False)
    if checkpoint := ray.train.get_checkpoint():
        saved = torch.load(Path(checkpoint.path, "model.pt"))
        bare.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    def tell(**record):
        with open(folder / f"{group[0]}-{rank}.jsonl", "a") as stream:
            stream.write(json.dumps({"group": group[0], "rank": rank, "size": size, **record}) + "\n")

    def pause(name):
        if name in config["pauses"] and not (folder / f"go-{name}").exists():
            children = [child.pid for child in multiprocessing.active_children()]
            tell(pause=name, pid=os.getpid(), children=children, node=ray.get_runtime_context().get_node_id())
            wait_for(f"leave to go on from {name}", (folder / f"go-{name}").exists)

    warned = False
    while True:
        rows = []
        for batch in loader:
            step = loader.step
            with nullcontext() if step.sync or model is bare else model.no_sync():
                (loss_of(model, batch) * step.loss_scale).backward()
            rows += pairs(step)
            pause(step.number)  # After its first micro-batch.
            if not step.sync:
                continue
            optimizer.step()
            optimizer.zero_grad()
            tell(step=step.number, rows=rows)
            rows, done = [], step.number + 1
            if done == LOOP_STEP:
                if rank == size - 1:
                    pause("vote")
                assert loader.set_weights({"a": rank, "b": 1} if rank else LOOP_WEIGHTS) == LOOP_STEP
            if urgent := step.number == config.get("notice") and not warned and not checkpoint:
                warned = wait_for("the preemption notice", ray.train.get_preemption_info)
            if done % 20 == 0 or done == config["steps"] or urgent:
                assert [held_out.step.index.tolist() for _ in held_out] == [np.split(np.arange(6), size)[rank].tolist()]
                with tempfile.TemporaryDirectory() as saving:
                    torch.save({"model": bare.state_dict(), "optimizer": optimizer.state_dict()}, f"{saving}/model.pt")
                    loader.save(saving)
                    ray.train.report({}, None if rank else ray.train.Checkpoint.from_directory(saving))
            if done == config["steps"]:
                return


class Trial:
    def __init__(self, folder, name="trial"):
        self.name, self.storage, self.folder = name, Path(folder), Path(folder, f"{name}-notes")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data_config = None

    def fit(self, plan, workers, *, director=None, failures=0, scaling=None, **config):
        """Train, while `director` runs beside the trainer."""
        errors = []

        def direct():
            try:
                director()
            except BaseException as error:
                errors.append(error)
                for name in config["pauses"]:
                    self.release(name)

        config = {"folder": str(self.folder), "pauses": (), **config}
        thread = threading.Thread(target=direct if director else None, daemon=True)
        with rs.DataConfig() as self.data_config:
            trainer = ray.train.torch.TorchTrainer(
                loop,
                train_loop_config=config,
                datasets={"train": plan, "val": rs.Plan(rs.InOrder(range(6)), batch=6)},
                dataset_config=self.data_config,
                torch_config=ray.train.torch.TorchConfig(backend="gloo"),
                scaling_config=ray.train.ScalingConfig(num_workers=workers, **scaling or {}),
                run_config=ray.train.RunConfig(
                    name=self.name,
                    storage_path=str(self.storage),
                    failure_config=ray.train.FailureConfig(max_failures=failures),
                ),
            )
            thread.start()
            try:
                result = trainer.fit()
            finally:
                if errors:
                    raise errors[0]
            thread.join(PATIENCE)
        assert not errors, errors
        return result

    def records(self):
        files = sorted(self.folder.glob("*.jsonl"))
        return [json.loads(line) for path in files for line in path.read_text().split("\n")[:-1]]

    def reach(self, name, size):
        """Wait until so many ranks of one group have paused there, and return what each says of itself."""

        def paused():
            groups = defaultdict(list)
            for record in self.records():
                if record.get("pause") == name:
                    groups[record["group"]].append(record)
            return next((ranks for ranks in groups.values() if len(ranks) == size), None)

        return wait_for(f"{size} ranks to pause at {name}", paused)

    def release(self, name):
        (self.folder / f"go-{name}").touch()

    def await_checkpoints(self, count):
        """`report` returns before Ray has recorded a checkpoint, and a crash then would resume from an older one."""
        snapshot = self.storage / self.name / "checkpoint_manager_snapshot.json"
        wait_for(
            "a checkpoint", lambda: snapshot.exists() and snapshot.read_text().count("checkpoint_dir_name") > count
        )

    def kill_coordinator(self):
        ray.kill(self.data_config._coordinator, no_restart=False)

    def groups(self):
        """(world size, first step) of each worker group that trained, in the order of those steps."""
        firsts = {}
        for record in self.records():
            if "step" in record and record["rank"] == 0:
                firsts.setdefault(record["group"], (record["size"], record["step"]))
        return sorted(firsts.values(), key=lambda group: group[1])

    def assert_undisturbed(self, checkpoint, steps, changes=(), replica=1):
        """Every step of every group, the final weights and the replay are those of one process under a schedule."""
        loader = rs.Loader(plan_of(schedule=[rs.Change(LOOP_STEP, weights=LOOP_WEIGHTS), *changes]))
        (model, optimizer), expected = network(), {}
        while steps - 1 not in expected:
            for batch in loader:
                loss_of(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                expected[loader.step.number] = pairs(loader.step)
                if loader.step.number == steps - 1:
                    break
        joined = defaultdict(list)
        for record in self.records():
            if "step" in record:
                joined[record["group"], record["step"], record["size"]].append(list(map(tuple, record["rows"])))
        whole = {key: ranks for key, ranks in joined.items() if len(ranks) == key[2]}
        assert {step for _, step, _ in whole} == set(expected)
        for (_, step, _), ranks in whole.items():
            for member in range(replica):
                assert [row for rows in ranks[member::replica] for row in rows] == expected[step], step
        final = torch.load(Path(checkpoint, "model.pt"))["model"]
        torch.testing.assert_close(final, model.state_dict(), rtol=0, atol=1e-5)
        for path in (self.storage / self.name, checkpoint):
            replayed = rs.replay(plan_of(), path)
            assert {step: pairs(replayed.batch(step)) for step in expected} == expected
