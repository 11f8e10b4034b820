"""Train a small byte-level language model with DDP on a mix of text sources.

    python jobs/train_lm.py
    python jobs/train_lm.py --source books=data/books --source code='src/**/*.py' --weight books=3 --weight code=1
    ray job submit --address http://127.0.0.1:8265 --working-dir jobs -- \\
        python train_lm.py --gpu --workers 2 8 --storage s3://my-bucket/runs

`raysample train` is this program. A source is a file, folder, glob or URI of text, JSON Lines, CSV, TSV or Parquet.
Run it again under the same --name, on any number of workers, and it goes on from its checkpoint with the same batches.
"""

import argparse
import contextlib
import json
import logging
import math
import os
import pydoc_data.topics
import sys
import sysconfig
import tempfile
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Hide Ray Train's routine lines, and a harmless error about an actor of its own. A log level would not do, since it
# reports crashes at INFO too. Ray reads this when it is imported. RAY_DEDUP_LOGS=0 shows every line.
os.environ.setdefault(
    "RAY_DEDUP_LOGS_SKIP_REGEX",
    "Requesting resources|(Attempting to start|Started) training worker group|world_rank=.*node_rank="
    "|Setting up process group|Moving model to|Wrapping provided model|Checkpoint successfully created"
    "|Reporting training result|'PreemptionWatcher'.* has constructor arguments",
)

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import ray.data
import ray.train
import ray.train.collective
import ray.train.torch
import torch
import torch.distributed as dist
from ray.data.expressions import col
from ray.util.queue import Queue
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from torch import nn

import raysample as rs
from raysample.files import find_files, read_documents

CONTEXT = 128  # Bytes in the longest row.
START, PADDING = 256, -100
NOTICE_SECONDS = 120  # The longest notice that EC2 gives, and what Ray assumes of one without a deadline.


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr, flush=True)


def cut(documents: list[str]) -> pa.Table:
    """Paragraphs, in rows of at most CONTEXT bytes. One in 25 is held out, by content so that no copy is trained on."""
    paragraphs = [part.encode() for text in documents for part in text.split("\n\n") if part.strip()]
    rows = [text[start : start + CONTEXT] for text in paragraphs for start in range(0, len(text), CONTEXT)]
    held_out = [zlib.crc32(row) % 25 == 0 for row in rows]
    return pa.table({"bytes": pa.array(rows, pa.binary()), "held_out": pa.array(held_out, pa.bool_())})


def read_source(name: str, files: list[str], column: str | None, encoding: str | None) -> ray.data.Dataset:
    """Read and cut the files in Ray Data tasks, in the order of their paths."""

    def read(batch: Any) -> pa.Table:
        return cut(
            [text for file in batch["item"] for text in read_documents(file, column, encoding=encoding, report=note)]
        )

    paths = ray.data.from_items(files)
    paths.context.raise_original_map_exception = True
    try:
        rows: ray.data.Dataset = paths.map_batches(read, batch_size=1).materialize()
    except ray.exceptions.RayTaskError as error:
        raise ValueError(f"source {name!r}: {error.cause}") from None
    return rows


def builtin_text() -> dict[str, ray.data.Dataset]:
    """Text that every Python installation has."""
    modules = sorted(str(path) for path in Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    topics = cut(list(pydoc_data.topics.topics.values()))
    return {"code": read_source("code", modules, None, None), "help": ray.data.from_arrow(topics)}


def split(name: str, rows: ray.data.Dataset) -> tuple[ray.data.Dataset, ray.data.Dataset]:
    """The rows to train on, and those that are held out."""
    total = rows.count()
    training = rows.filter(expr=~col("held_out")).select_columns(["bytes"]).materialize()
    if not 0 < training.count() < total:
        raise ValueError(
            f"source {name!r} is too small: of its {total} rows of up to {CONTEXT} bytes, {training.count()} are for "
            "training and the rest are held out, and neither may be none. Give it at least 20 kB of varied text"
        )
    return training, rows.filter(expr=col("held_out"))


def keep(rows: ray.data.Dataset, storage: str, run: str) -> None:
    """Copy the rows to where `raysample inspect` looks for them, under a name that other rows would not get."""
    table = pa.concat_tables(rows.iter_batches(batch_size=None, batch_format="pyarrow"))
    checksum = 0
    for row in table["bytes"]:
        checksum = zlib.crc32(row.as_py() + b"\0", checksum)
    filesystem, root = pyarrow.fs.FileSystem.from_uri(storage)
    filesystem.create_dir(f"{root}/{run}/rows")
    pq.write_table(table, f"{root}/{run}/rows/{checksum:08x}.parquet", filesystem=filesystem)


def require_same_plan(plan: rs.Plan, run: str, accept: list[str]) -> None:
    """The workers would refuse another plan's checkpoint too, but Ray would restart them several times first."""
    try:
        checkpoint = ray.train.Result.from_path(run).checkpoint
    except RuntimeError:  # The run is new.
        return
    if checkpoint:
        with checkpoint.as_directory() as folder:
            try:
                rs.Loader(plan, device="cpu", accept=accept).load(folder)
            except ValueError as error:
                raise ValueError(f"{run}: {error}\nHere that is --accept FIELD. Another --name starts anew.") from None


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
    return float(loader.reduce(lambda tokens: (model(tokens), (tokens != PADDING).sum(1))).mean)


def seconds_until_preemption() -> float:
    """When Ray will restart the workers because a node is going, by rank 0's clock. All ranks must call this."""
    if not (notice := ray.train.get_preemption_info()):
        return math.inf
    seconds = notice.deadline_ms / 1000 - time.time() if notice.deadline_ms else NOTICE_SECONDS
    return float(ray.train.collective.broadcast_from_rank_zero(seconds))


def train(config: dict[str, Any]) -> None:
    shards: Any = {key: ray.train.get_dataset_shard(key) for key in ("train", "val")}
    loader = shards["train"].loader(micro_tokens=config["micro_tokens"], collate_fn=collate, accept=config["accept"])
    held_out = shards["val"].loader(micro_tokens=config["micro_tokens"], collate_fn=collate, resume=False)
    names, is_first = loader.plan.names, ray.train.get_context().get_world_rank() == 0

    torch.manual_seed(0)
    network = Model()
    model: Any = ray.train.torch.prepare_model(network, move_to_device=loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    done, trained, planned = 0, Counter[str](), Counter[str]()  # Steps so far, and each source's bytes and shares.
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "model.pt"), map_location="cpu")
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done, trained, planned = saved["steps"], Counter(saved["trained"]), Counter(saved["planned"])
    seen, steps = np.zeros(len(names), np.int64), list[int]()  # This rank's bytes and steps since the last checkpoint.

    def show(line: str = "") -> None:
        if is_first:
            config["progress"].put((done, line))

    def save(*, validate: bool = True) -> None:
        counts, plan = torch.tensor(seen, device=loader.device), loader.plan
        dist.all_reduce(counts)
        trained.update(dict(zip(names, counts.tolist(), strict=True)))
        for number in steps:
            planned.update(plan.shares(number))  # Someone may have steered the weights.
        seen[:], steps[:] = 0, []
        metrics: dict[str, Any] = {"steps": done, "trained": dict(trained), "planned": dict(planned)}
        if validate:
            metrics["val_loss"] = evaluate(network, held_out)
        with tempfile.TemporaryDirectory() as folder:
            if is_first:
                saved = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), **metrics}
                torch.save(saved, Path(folder, "model.pt"))
                loader.save(folder)
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder) if is_first else None)
        if validate:
            show(f"step {done:>6}   held-out loss {metrics['val_loss']:.3f} nats a byte")

    show(f"training from step {done} to {config['steps']} on {dist.get_world_size()} worker(s)")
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
            steps.append(step.number)
            show()
            if done >= config["steps"]:
                break
            if (seconds := seconds_until_preemption()) <= NOTICE_SECONDS:
                save(validate=False)
                show(f"step {done:>6}   saved, because a node is being preempted")
                time.sleep(max(0, seconds + 60))  # Any further step would be lost in the restart, which ends this.
            if done == 1 or done % config["checkpoint_every"] == 0:
                save()
    save()  # Also when there was nothing left to do, so that the result is always this one.


@contextlib.contextmanager
def progress_display(steps: int) -> Iterator[Queue]:
    """A queue on which a worker puts (steps done, a line to print or ""). A terminal also gets a progress bar."""
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # Other nodes may be preempted.
    restarts = {"max_restarts": -1, "max_task_retries": -1}
    queue = Queue(actor_options={"label_selector": this_node, "num_cpus": 0, **restarts})  # A head may have no CPUs.
    console = Console(file=sys.stdout, soft_wrap=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, disable=not console.is_terminal, redirect_stderr=sys.stderr.isatty())
    task = bar.add_task("starting workers", total=steps)

    def follow() -> None:
        for done, line in iter(queue.get, None):
            bar.update(task, description="training", completed=min(done, steps))
            if line:
                console.out(line, highlight=False)

    follower = threading.Thread(target=follow, daemon=True)
    with bar:
        follower.start()
        try:
            yield queue
        finally:
            queue.put(None)
            follower.join()


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value and name.isprintable()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value


def command_line(prog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--source", type=pair, action="append", default=[], metavar="NAME=PATH", help="default: Python's own text")
    add("--weight", type=pair, action="append", default=[], metavar="NAME=W", help="share of bytes; default 1 each")
    add("--column", action="append", default=[], metavar="[NAME=]COLUMN", help="the text in tables, if in doubt")
    add("--encoding", help="of files that are not UTF-8 or UTF-16, such as cp1252")
    add("--workers", type=int, nargs="+", default=[2], metavar="N", help="a number, or the least and the most")
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--steps", type=int, default=400, help="the step to stop at")
    add("--tokens", type=int, default=4096, help="padded bytes in a step, over all workers")
    add("--micro-tokens", type=int, default=4096, help="padded bytes in one forward pass")
    add("--checkpoint-every", type=int, default=100, metavar="STEPS")
    add("--seed", type=int, default=0)
    add("--name", default="train_lm", help="the run's name")
    add("--storage", default="~/ray_results", help="a folder or URI that all nodes share")
    add("--no-copy", action="store_true", help="keep no copy of the rows there for `raysample inspect`")
    add("--max-failures", type=int, default=3, help="how often to restart after a crash")
    add("--accept", action="append", default=[], metavar="FIELD", help="resume although this has changed")
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def make_plans(args: argparse.Namespace) -> dict[str, Any]:
    if min(args.steps, args.checkpoint_every, args.micro_tokens, *args.workers) < 1 or args.tokens < CONTEXT:
        raise ValueError(f"steps, tokens and workers must be positive, and --tokens at least {CONTEXT}")
    if len(args.workers) > 2 or args.workers != sorted(args.workers):
        raise ValueError(f"--workers takes a number, or the least and the most, not {args.workers}")
    if "/" in args.name or not args.name.strip("."):
        raise ValueError(f"--name is that of one folder in --storage, and {args.name!r} is not")
    if len(dict(args.source)) < len(args.source):
        raise ValueError("two sources have the same name")
    files = {name: find_files(path, report=note) for name, path in args.source}
    weights = dict.fromkeys(files or ["code", "help"], 1.0) | {name: float(weight) for name, weight in args.weight}
    rs.Plan(rs.Mix(dict.fromkeys(files or ["code", "help"], range(1)), weights), 1, seed=args.seed)  # Fail early.
    columns = {name: column for name, _, column in (text.rpartition("=") for text in args.column)}
    if unknown := columns.keys() - {"", *files}:
        raise ValueError(f"--column is given for {sorted(unknown)}, but the sources are {list(files)}")

    print("starting Ray and reading the text", flush=True)
    rs.start_ray(cpus=max(args.workers) + 2)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.execution_options.preserve_order = False, True
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # A bad file gets a message, and no traceback.
    rows = {name: read_source(name, files[name], columns.get(name, columns.get("")), args.encoding) for name in files}
    parts = {name: split(name, data) for name, data in (rows or builtin_text()).items()}
    batch = rs.Tokens(args.tokens, "bytes", window=2048)
    training = rs.Mix({name: data for name, (data, _) in parts.items()}, weights, unit="tokens")
    held_out = rs.Mix({name: rs.InOrder(data.limit(1024)) for name, (_, data) in parts.items()})
    plans = {"train": rs.Plan(training, batch, seed=args.seed), "val": rs.Plan(held_out, batch)}
    require_same_plan(plans["train"], f"{args.storage}/{args.name}", args.accept)
    for data, _ in () if args.no_copy else parts.values():
        keep(data, args.storage, args.name)
    return plans


def fit(args: argparse.Namespace) -> dict[str, Any]:
    plans = make_plans(args)
    workers: Any = tuple(args.workers) if len(args.workers) > 1 else args.workers[0]
    with rs.DataConfig() as data_config, progress_display(args.steps) as progress:
        result = ray.train.torch.TorchTrainer(
            train,
            train_loop_config=vars(args) | {"progress": progress},
            datasets=plans,
            dataset_config=data_config,
            scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=args.gpu),
            run_config=ray.train.RunConfig(
                name=args.name,
                storage_path=args.storage,
                failure_config=ray.train.FailureConfig(max_failures=args.max_failures),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
            ),
        ).fit()
    metrics = result.metrics or {}
    trained, planned = Counter(metrics["trained"]), Counter(metrics["planned"])
    sources = {
        name: {"planned": planned[name] / planned.total(), "actual": count / trained.total(), "bytes": count}
        for name, count in trained.items()
    }
    return {"steps": metrics["steps"], "val_loss": metrics["val_loss"], "path": result.path, "sources": sources}


def main(argv: list[str] | None = None, prog: str | None = None) -> None:
    parser = command_line(prog)
    args = parser.parse_args(argv)
    if "://" not in args.storage:
        args.storage = str(Path(args.storage).expanduser().resolve())
    try:
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            result = fit(args)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except ray.train.WorkerGroupError as error:  # Ray has printed the workers' tracebacks.
        parser.exit(1, f"error: {next(iter(error.worker_failures.values()), error)}\n")
    if args.json:
        print(json.dumps(result), flush=True)
        return
    print(f"\n{result['steps']} steps, held-out loss {result['val_loss']:.3f}, in {result['path']}")
    print(f"{'source':<16}{'planned':>9}{'actual':>9}{'bytes':>14}")
    for name, source in result["sources"].items():
        print(f"{name:<16}{source['planned']:>9.1%}{source['actual']:>9.1%}{source['bytes']:>14,}")


if __name__ == "__main__":
    main()
