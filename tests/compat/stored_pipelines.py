"""Writes samples/pipelines-v1: small files, and the states and batches of Ray Datasets that read them."""

import datetime
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
from PIL import Image
from ray.data.datasource import Partitioning
from ray.data.expressions import col, lit

import raysample as rs
from tests.data.lazy import noisy, spelt

SAMPLE = Path(__file__).with_name("samples") / "pipelines-v1"


def write_files(folder):
    for part in range(2):
        ids = np.arange(6 * part, 6 * part + 6)
        rows = [
            {"id": id, "score": id / 4, "path": f"{id}.wav", "note": f"é{id}" if id % 3 else None, "tags": [1] * id}
            | {"meta": {"day": datetime.datetime(2020, 1, 1 + id)}}
            for id in ids.tolist()
        ]
        places = {kind: folder / kind / f"year={2000 + part}" for kind in ("parquet", "json", "images", "tar")}
        for place in places.values():
            place.mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), places["parquet"] / "a.parquet", row_group_size=2 + part)
        (places["json"] / "a.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
        with tarfile.open(places["tar"] / "a.tar", "w") as tar:
            for id in ids.tolist()[:3]:
                Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) + id).save(image := io.BytesIO(), "png")
                (places["images"] / f"{id}.png").write_bytes(image.getvalue())
                for field, content in {"png": image.getvalue(), "cls": b"%d" % id, "json": b'{"a": [%d]}' % id}.items():
                    member = tarfile.TarInfo(f"{id}.{field}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def seen(row):
    """With the types that the function was given."""
    return {"seen": repr(spelt(row | {"__url__": None}))}


def seen_in_batch(batch):
    rows = batch if isinstance(batch, dict) else batch.to_dict("list")
    return {"seen": [repr(spelt(rows))] * len(rows["id"])}


def stored(row):
    return {"pair": (row["id"], 2), "image": np.full((2, 1 + row["id"] % 2), 0.5, np.float32), "deep": {"x": [None]}}


def parquet(folder, **options):
    return ray.data.read_parquet(str(folder / "parquet"), **options)


PIPELINES = {
    "range": lambda folder: ray.data.range(9).map(noisy).map(stored).map(seen),
    "tensors": lambda folder: ray.data.range_tensor(9, shape=(2, 1)).map(seen),
    "items": lambda folder: ray.data.from_items([{"a": a, "b": [1] * a} for a in range(6)]).map(seen),
    "parquet": lambda folder: parquet(folder, partitioning=Partitioning("hive", field_types={"year": int})).map(seen),
    "partition filter": lambda folder: parquet(folder).filter(expr=col("year") == "2001").map(seen),
    "both filters": lambda folder: parquet(folder).filter(expr=(col("year") == "2001") & (col("id") != 7)).map(seen),
    "columns": lambda folder: (
        parquet(folder)
        .rename_columns({"id": "n"})
        .with_column("twice", col("n") * 2 + lit(1))
        .drop_columns(["meta"])
        .map(seen)
    ),
    "chosen columns": lambda folder: parquet(folder).select_columns(["path", "id"]).map(seen),
    "numpy batches": lambda folder: parquet(folder).map_batches(seen_in_batch),
    "pandas batches": lambda folder: parquet(folder).map_batches(seen_in_batch, batch_format="pandas"),
    "json": lambda folder: ray.data.read_json(str(folder / "json")).map(seen),
    "pandas json": lambda folder: ray.data.read_json(str(folder / "json"), lines=True).map(seen),
    "images": lambda folder: ray.data.read_images(str(folder / "images"), size=(2, 2), mode="L").map(seen),
    "binary": lambda folder: ray.data.read_binary_files(str(folder / "images")).map(seen),
    "webdataset": lambda folder: ray.data.read_webdataset(str(folder / "tar")).map(seen),
}


def loader_of(name):
    return rs.Loader(rs.Plan(rs.from_ray(PIPELINES[name](SAMPLE)), 2, seed=7))


def rest_of_epoch(loader):
    return [list(batch["seen"]) for batch in loader]


def write_sample():
    write_files(SAMPLE)
    runs = {}
    for name in PIPELINES:
        loader = loader_of(name)
        for _ in loader:
            break
        runs[name] = {"state": loader.state_dict(), "rest": rest_of_epoch(loader)}
    (SAMPLE / "runs.jsonl").write_text("".join(json.dumps({"name": name, **run}) + "\n" for name, run in runs.items()))
