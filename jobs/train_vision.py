"""Train an image classifier on a Ray Data pipeline, which decodes and augments on the cluster's CPUs at each draw.

    python jobs/train_vision.py /data/pets
    ray job submit --address http://127.0.0.1:8265 --working-dir jobs --runtime-env-json '{"pip": ["pillow"]}' \\
        -- python train_vision.py s3://my-bucket/pets --storage s3://my-bucket/runs --workers 8 --gpu

The folder has a subfolder of images for each class. Kill the job and submit it again, on any number of workers: it goes
on with the same batches, pixel for pixel. Each step prints a checksum of its batch, to show that.
An image that cannot be decoded is left out. It needs `pip install pillow`.
"""

import argparse
import sys
import tempfile
import zlib
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import ray.data
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn

import raysample as rs

SIDE, CROP = 40, 32


def labelled(row: dict[str, Any], classes: dict[str, int]) -> dict[str, Any]:
    return {"image": row["image"], "label": classes[PurePosixPath(row["path"]).parent.name]}


def augment(row: dict[str, Any]) -> dict[str, Any]:
    """An ordinary Ray Data function. Under from_ray, numpy's generator is seeded for each draw."""
    top, left = np.random.randint(SIDE - CROP + 1, size=2)
    crop = row["image"][top : top + CROP, left : left + CROP]
    return row | {"image": crop[:, ::-1] if np.random.random() < 0.5 else crop}


def make_plans(args: argparse.Namespace) -> tuple[dict[str, Any], int]:
    """The plans, and the number of classes. Only the files' names are read here."""
    images = ray.data.read_images(args.folder, size=(SIDE, SIDE), mode="RGB", include_paths=True)
    names = sorted({PurePosixPath(path).parent.name for path in rs.from_ray(images).column("path")})
    if len(names) < 2:
        raise ValueError(f"{args.folder} needs a subfolder of images for each of two classes or more")
    images = images.map(partial(labelled, classes={name: label for label, name in enumerate(names)}))
    shares = {"train": 9, "val": 1}
    train, held_out = rs.from_ray(images.map(augment)).split(shares)["train"], rs.from_ray(images).split(shares)["val"]
    plans = {"train": rs.Plan(train, args.batch, seed=args.seed), "val": rs.Plan(rs.InOrder(held_out), args.batch)}
    return plans, len(names)


def checksum(images: torch.Tensor) -> int:
    """That of a global batch is the sum of those of its parts."""
    return sum(zlib.crc32(image.tobytes()) for image in images.cpu().numpy())


def pixels(batch: dict[str, Any]) -> Any:
    return batch["image"].permute(0, 3, 1, 2) / 255


def train(config: dict[str, Any]) -> None:
    shards: Any = [ray.train.get_dataset_shard(key) for key in ("train", "val")]
    loader, held_out = shards[0].loader(on_error="skip"), shards[1].loader(on_error="skip", resume=False)
    torch.manual_seed(0)
    convolve = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    network = nn.Sequential(*convolve, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, config["classes"]))
    model = ray.train.torch.prepare_model(network, move_to_device=loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments = torch.load(Path(folder, "model.pt"), map_location="cpu")
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    def say(line: str) -> None:
        if dist.get_rank() == 0:
            sys.stdout.write(f"{line}\n")  # Ray Train would show a `print` twice.

    for epoch in range(loader.epoch, config["epochs"]):
        for batch in loader:
            step = loader.step
            loss = nn.functional.cross_entropy(model(pixels(batch)), batch["label"]) * step.loss_scale
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            totals = [loss.item() / dist.get_world_size(), checksum(batch["image"][step.mask])]
            dist.all_reduce(sums := torch.tensor(totals, dtype=torch.float64, device=loader.device))
            say(f"step {step.number}   loss {sums[0]:.3f}   checksum {sums[1]:.0f}")
        with torch.no_grad():
            accuracy = held_out.reduce(lambda batch: network(pixels(batch)).argmax(1) == batch["label"]).mean
        say(f"epoch {epoch + 1}   accuracy {accuracy:.1%}")
        with tempfile.TemporaryDirectory() as folder:
            if dist.get_rank() == 0:
                torch.save([network.state_dict(), optimizer.state_dict()], Path(folder, "model.pt"))
                loader.save(folder)
            saved = None if dist.get_rank() else ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"accuracy": accuracy}, saved)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", help="a folder or URI that all nodes can read")
    add("--batch", type=int, default=64, help="over all workers")
    add("--epochs", type=int, default=5)
    add("--workers", type=int, default=2)
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--backend", help="of torch.distributed; default: nccl with --gpu, or else gloo")
    add("--max-failures", type=int, default=3, help="how often to restart after a crash or a lost node")
    add("--seed", type=int, default=0)
    add("--name", default="train_vision", help="the run's name")
    add("--storage", default=str(Path.home() / "ray_results"), help="a folder or URI that all nodes share")
    args = parser.parse_args(argv)
    if min(args.workers, args.epochs) < 1:
        parser.error("--workers and --epochs must be positive")
    args.storage = args.storage if "://" in args.storage else str(Path(args.storage).resolve())
    return args


def main() -> None:
    args = parse()
    rs.start_ray(cpus=args.workers + 2)  # The pipeline needs CPUs that the workers do not hold.
    try:
        plans, classes = make_plans(args)
    except (ValueError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
    with rs.DataConfig() as data_config:
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"epochs": args.epochs, "classes": classes},
            datasets=plans,
            dataset_config=data_config,
            torch_config=ray.train.torch.TorchConfig(backend=args.backend),
            scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
            run_config=ray.train.RunConfig(
                name=args.name,
                storage_path=args.storage,
                failure_config=ray.train.FailureConfig(max_failures=args.max_failures),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            ),
        ).fit()


if __name__ == "__main__":
    main()
