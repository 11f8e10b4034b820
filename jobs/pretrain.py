"""Pre-train a small language model on a mix of text files, which Ray Data tokenises once on the cluster's CPUs.

    python jobs/pretrain.py --source web=/data/web:3 --source code=/data/code:1
    ray job submit --address http://127.0.0.1:8265 --working-dir jobs --runtime-env-json '{"pip": ["tokenizers"]}' \\
        -- python pretrain.py --source web=s3://my-bucket/web --storage s3://my-bucket/runs --workers 8 --gpu

Each line of a file is a document. Kill the job and submit it again, on any number of workers: it does not tokenise
again, and goes on with the same batches. Each step prints a checksum of its batch, to show that.
It needs `pip install tokenizers`.
"""

import argparse
import sys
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
from tokenizers import Tokenizer
from torch import nn

import raysample as rs

END_OF_TEXT = "<|endoftext|>"
WIDTH, HEADS = 64, 4


class Tokenize:
    def __init__(self, definition: str) -> None:
        self.tokenizer = Tokenizer.from_str(definition)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        encoded = self.tokenizer.encode_batch([text + END_OF_TEXT for text in batch["text"]])
        return {"input_ids": [np.array(each.ids, np.int32) for each in encoded]}


def make_plan(args: argparse.Namespace, tokenizer: Tokenizer) -> rs.Plan:
    orders, weights = {}, {}
    for name, path, weight in args.source:
        text = ray.data.read_text(path)
        tokens = text.map_batches(Tokenize, fn_constructor_args=[tokenizer.to_str()], batch_size=1024)
        documents = rs.prepare(tokens, f"{args.storage}/tokens/{name}")  # Runs the first time, and only opens later.
        orders[name], weights[name] = rs.BlockShuffle(documents.chunks(args.length)), weight
    return rs.Plan(rs.Mix(orders, weights), batch=args.batch, seed=args.seed)


class Model(nn.Module):
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(length, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        self.output = nn.Linear(WIDTH, vocabulary)

    def forward(self, batch: dict[str, Any]) -> Any:
        """A token sees those before it in its own document."""
        documents = batch["document_ids"]
        is_hidden = ~(documents[:, :, None] == documents[:, None, :]).tril()
        inputs = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        return self.output(self.layer(inputs, is_hidden.repeat_interleave(HEADS, 0)))


def checksum(rows: torch.Tensor) -> int:
    """That of a global batch is the sum of those of its parts."""
    return sum(zlib.crc32(row.tobytes()) for row in rows.cpu().numpy())


def train(config: dict[str, Any]) -> None:
    shard: Any = ray.train.get_dataset_shard("train")
    loader = shard.loader()  # It goes on from the checkpoint by itself.
    torch.manual_seed(0)
    network = Model(config["vocabulary"], config["length"])
    model = ray.train.torch.prepare_model(network, move_to_device=loader.device)
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=3e-3), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, done = torch.load(Path(folder, "model.pt"), map_location="cpu")
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    while done < config["steps"]:
        for batch in loader:
            step, logits = loader.step, model(batch)[:, :-1].flatten(0, 1)
            loss = nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten()) * step.target_scale
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            totals = [loss.item() / dist.get_world_size(), checksum(batch["input_ids"][step.mask])]
            dist.all_reduce(sums := torch.tensor(totals, dtype=torch.float64, device=loader.device))
            if dist.get_rank() == 0:  # Ray Train would show a `print` twice.
                sys.stdout.write(f"step {step.number}   loss {sums[0]:.3f}   checksum {sums[1]:.0f}\n")
            done = step.number + 1
            if done % config["checkpoint_every"] == 0 or done == config["steps"]:
                with tempfile.TemporaryDirectory() as folder:
                    if dist.get_rank() == 0:
                        torch.save([network.state_dict(), optimizer.state_dict(), done], Path(folder, "model.pt"))
                        loader.save(folder)
                    ray.train.report({}, None if dist.get_rank() else ray.train.Checkpoint.from_directory(folder))
            if done == config["steps"]:
                break


def source(text: str) -> tuple[str, str, float]:
    name, _, path = text.partition("=")
    if not (name.isidentifier() and path):
        raise argparse.ArgumentTypeError(f"expected NAME=PATH or NAME=PATH:WEIGHT, not {text!r}")
    start, _, weight = path.rpartition(":")
    return (name, start, float(weight)) if start and weight.replace(".", "", 1).isdecimal() else (name, path, 1)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--source", type=source, action="append", required=True, metavar="NAME=PATH[:WEIGHT]", help="a file or folder")
    add("--tokenizer", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a tokenizer.json")
    add("--length", type=int, default=128, help="tokens in a row")
    add("--batch", type=int, default=8, help="rows over all workers")
    add("--steps", type=int, default=100)
    add("--checkpoint-every", type=int, default=50)
    add("--workers", type=int, default=2)
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--backend", help="of torch.distributed; default: nccl with --gpu, or else gloo")
    add("--max-failures", type=int, default=3, help="how often to restart after a crash or a lost node")
    add("--seed", type=int, default=0)
    add("--name", default="pretrain", help="the run's name")
    add("--storage", default=str(Path.home() / "ray_results"), help="a folder or URI that all nodes share")
    args = parser.parse_args(argv)
    if min(args.workers, args.steps, args.checkpoint_every) < 1:
        parser.error("--workers, --steps and --checkpoint-every must be positive")
    if len({name for name, *_ in args.source}) < len(args.source):
        parser.error("each --source needs a name of its own")
    args.storage = args.storage.rstrip("/") if "://" in args.storage else str(Path(args.storage).resolve())
    return args


def main() -> None:
    args = parse()
    is_file = Path(args.tokenizer).is_file()
    tokenizer = Tokenizer.from_file(args.tokenizer) if is_file else Tokenizer.from_pretrained(args.tokenizer)
    rs.start_ray(cpus=args.workers + 1)
    try:
        plan = make_plan(args, tokenizer)
    except (ValueError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
    with rs.DataConfig() as data_config:
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config=vars(args) | {"vocabulary": tokenizer.get_vocab_size()},
            datasets={"train": plan},  # type: ignore[dict-item]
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
