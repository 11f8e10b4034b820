"""Train a small image classifier with DDP, in the order of any ported sampler.

    python jobs/train_images.py --sampler TrainingSampler
    python jobs/train_images.py --folder /data/pets --sampler ConcatDataset --ranks 8 --workers 4 --gpu

It trains on scikit-learn's digits, or on a folder that all nodes can read, with a subfolder of images for each class.
Run it again under the same --name, on any number of workers, and it goes on with the same batches.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import raysample as rs
from raysample import samplers

SAMPLERS: dict[str, type] = {
    **{name: getattr(samplers, name) for name in samplers.__all__ if name.endswith("Sampler")},
    "ConcatDataset": samplers.ConcatDataset,
    "torch": torch.utils.data.DistributedSampler,
}
SIDE = 32  # Images of a folder are resized to this.
Images = Dataset[tuple[Any, ...]]


@dataclass
class Folder(Images):
    samples: list[tuple[str, int]]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        from PIL import Image

        path, label = self.samples[row]
        with Image.open(path) as image:
            pixels = np.array(image.convert("RGB").resize((SIDE, SIDE)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, label


def read_images(folder: Path | None) -> tuple[Images, list[int]]:
    """The (image, label) pairs, and the labels by themselves."""
    if folder is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
        return TensorDataset(pixels, torch.tensor(digits.target)), digits.target.tolist()
    from PIL import Image

    files = sorted(
        path for path in folder.resolve().glob("*/*") if path.suffix.lower() in Image.registered_extensions()
    )
    classes = {name: label for label, name in enumerate(sorted({path.parent.name for path in files}))}
    if len(classes) < 2:
        raise ValueError(
            f"{folder} needs a subfolder of images for each of two classes or more, but has {len(classes)}"
        )
    labels = [classes[path.parent.name] for path in files]
    return Folder(list(zip(map(str, files), labels, strict=True))), labels


def make_plans(images: Images, labels: list[int], args: argparse.Namespace) -> dict[str, Any]:
    """Every fifth image is held out. A ConcatDataset gets a dataset for each class, and so evens the classes out."""
    rows = [row for row in range(len(labels)) if row % 5]
    data: Any = Subset(images, rows)
    if args.sampler == "ConcatDataset":
        data = {f"class {c}": Subset(images, [row for row in rows if labels[row] == c]) for c in sorted(set(labels))}
    order = rs.Ported(SAMPLERS[args.sampler], data, ranks=args.ranks, ranks_per_node=args.ranks_per_node, shuffle=True)
    held_out = rs.Ported(samplers.DistributedEvalSampler, Subset(images, range(0, len(labels), 5)), ranks=args.ranks)
    return {"train": rs.Plan(order, args.batch, seed=args.seed), "val": rs.Plan(held_out, args.batch)}


@torch.no_grad()
def evaluate(model: nn.Module, loader: rs.Loader) -> dict[str, float]:
    """The mask leaves out the filler that keeps ranks in step, so each image counts once."""
    totals = torch.zeros(2, dtype=torch.int64)
    for images, labels in loader:
        right = (model(images).argmax(1) == labels).cpu()[loader.step.mask]
        totals += torch.tensor([right.sum(), len(right)])
    totals = totals.to(loader.device)
    dist.all_reduce(totals)
    return {"accuracy": float(totals[0] / totals[1]), "evaluated": int(totals[1])}


def train(config: dict[str, Any]) -> None:
    shards: Any = [ray.train.get_dataset_shard(key) for key in ("train", "val")]
    loader, held_out = shards[0].loader(num_workers=config["loader_workers"]), shards[1].loader(resume=False)
    torch.manual_seed(0)
    convolve = nn.Conv2d(config["channels"], 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
    network = nn.Sequential(*convolve, nn.AdaptiveMaxPool2d(4), nn.Flatten(), nn.Linear(32 * 16, config["classes"]))
    model = ray.train.torch.prepare_model(network, move_to_device=loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments = torch.load(Path(folder, "model.pt"), map_location="cpu")
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    for epoch in range(loader.epoch, config["epochs"]):
        for images, labels in loader:
            (nn.functional.cross_entropy(model(images), labels) * loader.step.loss_scale).backward()
            optimizer.step()
            optimizer.zero_grad()
        metrics = {"epochs": epoch + 1, **evaluate(network, held_out)}
        if ray.train.get_context().get_world_rank():
            ray.train.report(metrics)
            continue
        # Ray Train would show a `print` twice.
        sys.stdout.write(f"epoch {epoch + 1:>3}   accuracy {metrics['accuracy']:.1%}\n")
        with tempfile.TemporaryDirectory() as folder:
            torch.save([network.state_dict(), optimizer.state_dict()], Path(folder, "model.pt"))
            loader.save(folder)
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--sampler", choices=SAMPLERS, default="DistributedSampler", help="'torch' is torch's DistributedSampler")
    add("--folder", type=Path, help="default: scikit-learn's digits")
    add("--ranks", type=int, default=2, help="the world size that the sampler is built for")
    add("--ranks-per-node", type=int, default=1)
    add("--workers", type=int, default=2, help="the real world size")
    add("--loader-workers", type=int, default=0)
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--batch", type=int, default=64, help="over all ranks")
    add("--epochs", type=int, default=5)
    add("--seed", type=int, default=0)
    add("--name", help="the run's name; default: after the sampler")
    add("--storage", default=str(Path.home() / "ray_results"), help="a folder or URI that all nodes share")
    args = parser.parse_args(argv)
    if min(args.workers, args.epochs) < 1:
        parser.error("--workers and --epochs must be positive")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        images, labels = read_images(args.folder)
        plans = make_plans(images, labels, args)
    except ImportError as error:
        raise SystemExit(f"{error}: pip install 'raysample[images]'") from None
    except ValueError as error:
        raise SystemExit(str(error)) from None

    rs.start_ray(cpus=args.workers)
    storage = args.storage if "://" in args.storage else str(Path(args.storage).resolve())
    with rs.DataConfig() as data_config:
        trainer = ray.train.torch.TorchTrainer(
            train,
            train_loop_config=vars(args) | {"channels": len(images[0][0]), "classes": max(labels) + 1},
            datasets=plans,
            dataset_config=data_config,
            scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
            run_config=ray.train.RunConfig(name=args.name or f"train_images_{args.sampler}", storage_path=storage),
        )
        metrics = trainer.fit().metrics or {}
    print("{epochs} epochs, accuracy {accuracy:.1%} on {evaluated} held-out images".format(**metrics))


if __name__ == "__main__":
    main()
