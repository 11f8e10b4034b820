"""Train a recurrent language model with DDP on icefall's LmDataset, whose batches shrink as sentences grow.

    python jobs/train_rnn_lm.py
    python jobs/train_rnn_lm.py --text corpus.txt --ranks 8 --workers 4 --gpu

Each line of the text is a sentence, and a word's tokens are its bytes and a space. Run it again under the same --name,
on any number of workers, and it goes on with the same batches.
"""

import argparse
import pydoc_data.topics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

import raysample as rs
from raysample.samplers import LmDataset, LmDatasetCollate, sort_by_length

SOS, EOS, BLANK = 256, 257, 258


def make_dataset(lines: Sequence[str], max_sent_len: int, batch_size: int) -> LmDataset:
    ids: dict[str, int] = {}
    sentences = [[ids.setdefault(word, len(ids)) for word in line.split()] for line in lines if line.strip()]
    words = [list(f"{word} ".encode()) for word in ids]
    ordered, lengths = sort_by_length(sentences, words)
    return LmDataset(ordered, words, lengths, max_sent_len, batch_size)


def make_plan(dataset: LmDataset, ranks: int, seed: int) -> rs.Plan:
    """An item is a whole batch, so a step holds one for each virtual rank."""
    return rs.Plan(rs.Ported(DistributedSampler, dataset, ranks=ranks), batch=ranks, seed=seed)


class RnnLm(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BLANK + 1, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.output = nn.Linear(width, BLANK)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """The mean loss of the tokens."""
        logits = self.output(self.lstm(self.embedding(x))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=BLANK)


def train(config: dict[str, Any]) -> None:
    shard: Any = ray.train.get_dataset_shard("train")
    # With fewer workers than virtual ranks, a worker takes its items one by one and accumulates their gradients.
    loader = shard.loader(micro_batch=1, collate_fn=LmDatasetCollate(SOS, EOS, BLANK))
    torch.manual_seed(0)
    network = RnnLm().to(loader.device)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    parts: dict[str, Any] = {"model.pt": network, "optimizer.pt": optimizer}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, part in parts.items():
                part.load_state_dict(torch.load(Path(folder, name), map_location="cpu"))
    model = ray.train.torch.prepare_model(network, move_to_device=loader.device)

    while loader.epoch < config["epochs"]:
        totals = torch.zeros(2, dtype=torch.float64, device=loader.device)
        for x, y, lengths in loader:
            loss = model(x, y)
            (loss * loader.step.loss_scale).backward()
            if loader.step.mask.all():
                totals += torch.stack([loss.detach() * lengths.sum(), lengths.sum()])
            if loader.step.sync:
                nn.utils.clip_grad_norm_(model.parameters(), 5.0)
                optimizer.step()
                optimizer.zero_grad()
        dist.all_reduce(totals)
        metrics = {"epochs": loader.epoch, "loss": float(totals[0] / totals[1]), "tokens": int(totals[1])}
        with tempfile.TemporaryDirectory() as folder:
            if dist.get_rank() == 0:
                # Ray Train would show a `print` twice.
                sys.stdout.write("epoch {epochs:>3}   loss {loss:.3f}\n".format(**metrics))
                for name, part in parts.items():
                    torch.save(part.state_dict(), Path(folder, name))
                loader.save(folder)
            ray.train.report(metrics, None if dist.get_rank() else ray.train.Checkpoint.from_directory(folder))


def fit(plan: rs.Plan, run: ray.train.RunConfig, epochs: int, workers: int, gpu: bool = False) -> dict[str, Any]:
    """Returns the last epoch's metrics."""
    rs.start_ray(cpus=workers)
    with rs.DataConfig() as data_config:
        trainer = ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"epochs": epochs},
            datasets={"train": plan},  # type: ignore[dict-item]
            dataset_config=data_config,
            scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=gpu),
            run_config=run,
        )
        return trainer.fit().metrics or {}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file; default: Python's help topics")
    add("--max-sent-len", type=int, default=50, help="batches of longer sentences hold fewer")
    add("--batch-size", type=int, default=32, help="the most sentences in one rank's batch")
    add("--ranks", type=int, default=2, help="batches in a step")
    add("--workers", type=int, default=2)
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--epochs", type=int, default=2)
    add("--seed", type=int, default=0)
    add("--name", default="train_rnn_lm", help="the run's name")
    add("--storage", default=str(Path.home() / "ray_results"), help="a folder or URI that all nodes share")
    args = parser.parse_args(argv)
    if min(args.workers, args.epochs) < 1:
        parser.error("--workers and --epochs must be positive")
    try:
        text = args.text.read_text("utf-8") if args.text else "\n".join(pydoc_data.topics.topics.values())
        plan = make_plan(make_dataset(text.splitlines(), args.max_sent_len, args.batch_size), args.ranks, args.seed)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    storage = args.storage if "://" in args.storage else str(Path(args.storage).resolve())
    metrics = fit(plan, ray.train.RunConfig(name=args.name, storage_path=storage), args.epochs, args.workers, args.gpu)
    print("{epochs} epochs, loss {loss:.3f} nats a token over {tokens:,} tokens".format(**metrics))


if __name__ == "__main__":
    main()
