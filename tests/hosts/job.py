"""A DDP job whose data, indexes, checkpoints and journal are on S3, and the same job in one undisturbed process.

A worker and the test speak through that host's own /tmp, so they can while the host is cut off.
"""

import json
import os
import socket
import tempfile
import time
import uuid
from contextlib import nullcontext
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
import ray.train
import ray.train.torch
import torch

import raysample as rs
from tests.helpers import pairs
from tests.sources.s3 import Bucket

NAME, STEPS, SAVE_EVERY = "hosts", 180, 20
LOOP_CHANGE = rs.Change(15, weights={"code": 1, "web": 3})
OUTSIDE_CHANGE = rs.Change(160, weights={"code": 5, "web": 1})
HELD_OUT, VOCABULARY = 53, 1000


def write_data(folder):
    """Three files of each kind, so that Ray's nodes share the indexing."""
    random = np.random.default_rng(0)
    for kind in ("code", "web", "points", "held-out"):
        (folder / kind).mkdir(parents=True)
    for part, held_out in enumerate(np.array_split(np.arange(HELD_OUT), 3)):
        documents = [[*random.integers(2, VOCABULARY, random.integers(3, 40)).tolist(), 1] for _ in range(200)]
        np.concatenate(documents[:100]).astype("uint16").tofile(folder / f"code/{part}.bin")
        pq.write_table(pa.table({"input_ids": documents[100:]}), folder / f"web/{part}.parquet", row_group_size=20)
        for kind, values in {"points": random.random(70), "held-out": held_out}.items():
            (folder / kind / f"{part}.jsonl").write_text("".join(f'{{"x": {value}}}\n' for value in values.tolist()))


def augment(row):
    while (Path.home() / "hold").exists():  # The test wants a call to be under way on this host.
        (Path.home() / "holding").touch()
        time.sleep(0.1)
    return {"x": row["x"] + np.random.normal()}


def plans(folder, filesystem=None, index=None, schedule=()):
    """Only the token files' index is kept in `index`. A node gets the others through Ray."""
    code = rs.TokenFiles(f"{folder}/code", "uint16", eos=1, filesystem=filesystem, index=index).packs(16)
    web = rs.BlockShuffle(rs.Parquet(f"{folder}/web", filesystem=filesystem).chunks(16))
    points = ray.data.read_json(f"{folder}/points", filesystem=filesystem).map(augment)
    return {
        "train": rs.Plan(
            rs.Mix({"code": code, "web": web}, {"code": 1, "web": 1}), batch=16, seed=3, schedule=schedule
        ),
        "points": rs.Plan(rs.from_ray(points), batch=7, seed=4),
        "val": rs.Plan(rs.InOrder(rs.Jsonl(f"{folder}/held-out", filesystem=filesystem)), batch=8),
    }


def network():
    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(VOCABULARY, 4).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def steps(model, optimizer, text, points):
    """Train, and yield each step's number and what this process was given for it."""
    batches, more = (chain.from_iterable(repeat(loader)) for loader in (text, points))
    seen = {"rows": [], "tokens": []}
    for batch in batches:
        step = text.step
        with nullcontext() if step.sync or not hasattr(model, "no_sync") else model.no_sync():
            ((model(batch["input_ids"].long()) - 1).square().mean() * step.loss_scale).backward()
        seen["rows"] += map(list, pairs(step))
        seen["tokens"] += batch["input_ids"][step.mask].tolist()
        if step.sync:
            optimizer.step()
            optimizer.zero_grad()
            yield step.number, seen | {"points": next(more)["x"][points.step.mask].tolist()}
            seen = {"rows": [], "tokens": []}


def undisturbed(folder):
    """What each step is given, and the final weights, from the local files."""
    made, (model, optimizer) = plans(folder, schedule=[LOOP_CHANGE, OUTSIDE_CHANGE]), network()
    trained = steps(model, optimizer, rs.Loader(made["train"]), rs.Loader(made["points"]))
    return [next(trained)[1] for _ in range(STEPS)], model.weight.detach()


def loop(config):
    context, group = ray.train.get_context(), [uuid.uuid4().hex]
    rank, size = context.get_world_rank(), context.get_world_size()
    torch.distributed.broadcast_object_list(group)
    text = ray.train.get_dataset_shard("train").loader(micro_batch=4, num_workers=1)
    points = ray.train.get_dataset_shard("points").loader()
    held_out = ray.train.get_dataset_shard("val").loader(resume=False)
    bare, optimizer = network()
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "model.pt"))
        bare.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    model = ray.train.torch.prepare_model(bare, move_to_device=False)

    def tell(**record):
        who = {"group": group[0], "rank": rank, "size": size, "host": socket.gethostname(), "time": time.time()}
        with open(f"/tmp/notes-{group[0]}-{rank}.jsonl", "a") as stream:
            stream.write(json.dumps(who | record) + "\n")

    def pause(step):
        tell(pause=step)
        while not Path(f"/tmp/go-{step}").exists():
            time.sleep(0.1)
        if Path("/tmp/stale").exists():
            try:
                tell(stale=text.set_weights({"code": 1, "web": 0}))
            except RuntimeError as error:
                tell(stale=str(error))
                raise

    for number, seen in steps(model, optimizer, text, points):
        tell(step=number, **seen)
        if (done := number + 1) == LOOP_CHANGE.at:
            text.set_weights(LOOP_CHANGE.weights)
        if done in config["pauses"]:
            pause(done)
        if done % SAVE_EVERY == 0:
            result = held_out.reduce(lambda batch: batch["x"])
            tell(evaluated=held_out.gather(lambda batch: batch["x"]).tolist(), total=result.total)
            with tempfile.TemporaryDirectory() as folder:
                torch.save({"model": bare.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/model.pt")
                text.save(folder)
                points.save(folder)
                ray.train.report({}, None if rank else ray.train.Checkpoint.from_directory(folder))
        if done == STEPS:
            return


def train(bucket, workers, pauses, failures):
    """The driver. It leaves the final weights and the run's replay in /tmp/result.pt."""
    ray.init(address=os.environ["RAY_ADDRESS"])
    bucket = Bucket(**bucket)
    made = plans(f"{bucket.name}/data", bucket.filesystem, bucket.uri("indexes"))
    with rs.DataConfig() as data_config:
        result = ray.train.torch.TorchTrainer(
            loop,
            train_loop_config={"pauses": pauses},
            datasets=made,
            dataset_config=data_config,
            torch_config=ray.train.torch.TorchConfig(backend="gloo"),
            scaling_config=ray.train.ScalingConfig(num_workers=workers, resources_per_worker={"trainer": 1, "CPU": 0}),
            run_config=ray.train.RunConfig(
                name=NAME, storage_path=bucket.uri("runs"), failure_config=ray.train.FailureConfig(failures)
            ),
        ).fit()
    replayed = rs.replay(made["train"], bucket.uri(f"runs/{NAME}"))
    with result.checkpoint.as_directory() as folder:
        weights = torch.load(Path(folder, "model.pt"))["model"]["weight"]
    rows = [list(map(list, pairs(replayed.batch(step)))) for step in range(STEPS)]
    torch.save({"weights": weights, "rows": rows}, "/tmp/result.pt")


def steer():
    ray.init(address=os.environ["RAY_ADDRESS"])
    assert rs.connect(NAME).set_weights(OUTSIDE_CHANGE.weights, at=OUTSIDE_CHANGE.at) == OUTSIDE_CHANGE.at
