"""Train a small byte-level language model with DDP on a mix of text sources.

    python jobs/train_lm.py
    python jobs/train_lm.py --source books=data/books --source code=src --weight books=3 --weight code=1
    ray job submit --working-dir . -- python jobs/train_lm.py --gpu --workers 2 8 --storage /mnt/shared/runs

Run it again under the same --name, on any number of workers, and it goes on from its checkpoint with the same batches.
"""

import argparse
import contextlib
import pydoc_data.topics
import sysconfig
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import ray.data
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn

import raysample as rs

CONTEXT = 128  # Bytes in the longest row.
START, PADDING = 256, -100


def read_text(path: str) -> ray.data.Dataset:
    files = ray.data.read_binary_files(path)
    return files.map(lambda file: {"text": file["bytes"].decode("utf-8-sig", "replace")})


def builtin_text() -> dict[str, ray.data.Dataset]:
    """Text that every Python installation has."""
    modules = sorted(str(path) for path in Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    code = ray.data.read_binary_files(modules).map(lambda file: {"text": file["bytes"].decode("utf-8", "replace")})
    return {"code": code, "help": ray.data.from_items([{"text": text} for text in pydoc_data.topics.topics.values()])}


def cut(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Paragraphs, in rows of at most CONTEXT bytes. One in 25 is held out, by content so that no copy is trained on."""
    paragraphs = [part.encode() for part in document["text"].split("\n\n") if part.strip()]
    rows = [text[start : start + CONTEXT] for text in paragraphs for start in range(0, len(text), CONTEXT)]
    return [{"bytes": row, "held_out": zlib.crc32(row) % 25 == 0} for row in rows]


def collate(rows: list[dict[str, Any]]) -> torch.Tensor:
    tokens = [torch.tensor(list(row["bytes"])) for row in rows]
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=PADDING)


class Model(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(START + 1, width), nn.Linear(width, 256)
        self.recur = nn.LSTM(width, width, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of each row, summed over its bytes."""
        before = nn.functional.pad(tokens[:, :-1].clamp(min=0), (1, 0), value=START)
        logits = self.head(self.recur(self.embed(before))[0])
        return nn.functional.cross_entropy(logits.mT, tokens, ignore_index=PADDING, reduction="none").sum(1)


@torch.no_grad()
def evaluate(model: nn.Module, loader: rs.Loader) -> float:
    totals = torch.zeros(2, dtype=torch.float64)
    for tokens in loader:
        if loader.step.mask.all():
            totals += torch.stack([model(tokens).sum(), (tokens != PADDING).sum()]).cpu()
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def train(config: dict[str, Any]) -> None:
    shards: Any = {key: ray.train.get_dataset_shard(key) for key in ("train", "val")}
    loader = shards["train"].loader(micro_tokens=config["micro_tokens"], collate_fn=collate, accept=config["accept"])
    held_out = shards["val"].loader(micro_tokens=config["micro_tokens"], collate_fn=collate, resume=False)
    names, is_first = loader.plan.names, ray.train.get_context().get_world_rank() == 0

    torch.manual_seed(0)
    network = Model()
    model: Any = ray.train.torch.prepare_model(network, move_to_device=loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    done, trained = 0, {}  # Steps so far, and the bytes of each source in them.
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "model.pt"), map_location="cpu")
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done, trained = saved["steps"], saved["trained"]
    seen = np.zeros(len(names), np.int64)  # This rank's bytes since the last checkpoint.

    def save(**metrics: float) -> None:
        counts = torch.tensor(seen, device=loader.device)
        dist.all_reduce(counts)
        trained.update({name: trained.get(name, 0) + count for name, count in zip(names, counts.tolist(), strict=True)})
        seen[:] = 0
        saved = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "steps": done, "trained": trained}
        with tempfile.TemporaryDirectory() as folder:
            if is_first:
                torch.save(saved, Path(folder, "model.pt"))
                loader.save(folder)
            checkpoint = ray.train.Checkpoint.from_directory(folder) if is_first else None
            ray.train.report({"steps": done, "trained": trained, **metrics}, checkpoint)

    warned = False
    while done < config["steps"]:
        for tokens in loader:
            step, lengths = loader.step, (tokens != PADDING).sum(1)
            with model.no_sync() if model is not network and not step.sync else contextlib.nullcontext():
                (model(tokens).sum() / lengths.sum() * step.token_scale).backward()
            np.add.at(seen, step.source, lengths.cpu().numpy() * step.mask)
            if not step.sync:
                continue
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            done = step.number + 1
            if not warned and ray.train.get_preemption_info():
                warned = True
                save()  # A node is about to go: no time for validation.
            if done == 1 or done % config["checkpoint_every"] == 0 or done >= config["steps"]:
                loss = evaluate(network, held_out)
                save(val_loss=loss)
                if is_first:
                    print(f"step {done:>6}   held-out loss {loss:.3f} nats a byte", flush=True)
            if done >= config["steps"]:
                break


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--source", type=pair, action="append", default=[], metavar="NAME=PATH", help="default: Python's own text")
    add("--weight", type=pair, action="append", default=[], metavar="NAME=W", help="share of bytes; default 1 each")
    add("--workers", type=int, nargs="+", default=[2], metavar="N", help="a number, or the least and the most")
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--steps", type=int, default=400)
    add("--tokens", type=int, default=4096, help="padded bytes in a step, over all workers")
    add("--micro-tokens", type=int, default=4096, help="padded bytes in one forward pass")
    add("--checkpoint-every", type=int, default=100, metavar="STEPS")
    add("--seed", type=int, default=0)
    add("--name", default="train_lm", help="the run's name")
    add("--storage", default="~/ray_results", help="a folder or URI that all nodes share")
    add("--max-failures", type=int, default=3, help="how often to restart after a crash")
    add("--accept", action="append", default=[], metavar="FIELD", help="resume although this has changed")
    args = parser.parse_args(argv)
    if min(args.steps, args.checkpoint_every, args.micro_tokens, *args.workers) < 1 or len(args.workers) > 2:
        parser.error("steps, tokens and workers must be positive, and --workers takes one number or two")
    if len(dict(args.source)) < len(args.source):
        parser.error("two sources have the same name")

    rs.start_ray(cpus=max(args.workers) + 2)
    ray.data.DataContext.get_current().enable_progress_bars = False
    try:
        texts = {name: read_text(path) for name, path in args.source} or builtin_text()
        rows = {name: text.flat_map(cut) for name, text in texts.items()}
        weights = dict.fromkeys(rows, 1.0) | {name: float(weight) for name, weight in args.weight}
        training = {name: data.filter(lambda row: not row["held_out"]) for name, data in rows.items()}
        batch = rs.Tokens(args.tokens, "bytes", window=2048)
        plan = rs.Plan(rs.Mix(training, weights, unit="tokens"), batch, seed=args.seed)
        first, *others = (data.filter(lambda row: row["held_out"]) for data in rows.values())
        validation = rs.Plan(rs.InOrder(first.union(*others).limit(2048)), batch)
    except (ValueError, FileNotFoundError) as error:
        parser.error(str(error))

    with rs.DataConfig() as data_config:
        result = ray.train.torch.TorchTrainer(
            train,
            train_loop_config=vars(args),
            datasets={"train": plan, "val": validation},  # type: ignore[dict-item]
            dataset_config=data_config,
            scaling_config=ray.train.ScalingConfig(
                num_workers=tuple(args.workers) if len(args.workers) > 1 else args.workers[0], use_gpu=args.gpu
            ),
            run_config=ray.train.RunConfig(
                name=args.name,
                storage_path=args.storage if "://" in args.storage else str(Path(args.storage).expanduser().resolve()),
                failure_config=ray.train.FailureConfig(max_failures=args.max_failures),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
            ),
        ).fit()

    metrics = result.metrics or {}
    print(f"\n{metrics['steps']} steps, held-out loss {metrics['val_loss']:.3f}, in {result.path}")
    print(f"{'source':<16}{'planned':>9}{'actual':>9}{'bytes':>14}")
    for name, planned in plan.shares().items():
        count = metrics["trained"].get(name, 0)
        print(f"{name:<16}{planned:>9.1%}{count / sum(metrics['trained'].values()):>9.1%}{count:>14,}")


if __name__ == "__main__":
    main()
