"""Measure raysample beside its peers, and print the tables of docs/benchmarks.md.

    python jobs/bench/run.py                 # reading: about 10 minutes and 6 GB of disk
    python jobs/bench/run.py all --write     # also orders, views and Ray Train, and put the tables into the page
    python jobs/bench/run.py blobs --ways 'raysample|litdata' --rounds 5
    python jobs/bench/run.py transfer        # for a machine with a GPU, and so not a part of all

It needs Linux, and wants the machine to itself. The page says what to install.
"""

import argparse
import os
import platform
import re
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
READING = {
    "token-rows": "reading.token_rows",
    "chunks": "pretraining.rates",
    "chunks-opening": "pretraining.opening",
    "blobs": "reading.blobs",
    "parquet": "reading.parquet",
    "s3": "reading.from_s3",
    "ranks": "scaling.on_many_ranks",
    "ten-times": "scaling.at_ten_times",
    "loader": "ordering.loading",
}
OTHERS = {
    "indices": "ordering.sampling",
    "views": "ordering.viewing",
    "trainer": "ordering.training",
    "padding": "ordering.lengths",
    "ray-images": "ray_pipelines.images",
    "ray-prepare": "ray_pipelines.preparing",
}
ON_THE_PAGE = READING | OTHERS
BENCHMARKS = ON_THE_PAGE | {"transfer": "transfer.to_the_gpu"}
"""Each is a function that returns Markdown. On the page, that stands between two comments with its name."""
_CHARTED = {"token-rows": "Rows of 2,048 tokens", "blobs": "Blobs of 60 kB"}
_PACKAGES = ("numpy", "pyarrow", "torch", "ray", "datasets", "grain", "litdata", "mosaicml-streaming", "webdataset")


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return f"On {os.cpu_count()} cores ({processor}) and no GPU, with Python {platform.python_version()}, {packages}."


def draw() -> None:
    import chart

    chart.draw({title: _around(name)[1] for name, title in _CHARTED.items()}, PAGE.with_suffix(".svg"))


def _around(name: str) -> list[str]:
    return PAGE.read_text().split(f"<!-- {name} -->")


def write(name: str, text: str) -> None:
    before, _, after = _around(name)
    PAGE.write_text(f"{before}<!-- {name} -->\n{text}\n<!-- {name} -->{after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all, or some of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--ways", default="", help="measure only the readers whose names match this expression")
    parser.add_argument("--rounds", type=int, default=3, help="how often each reader runs")
    parser.add_argument("--data", type=Path, help="keep the data in this folder, for another run")
    parser.add_argument("--write", action="store_true", help="put the tables into the page")
    given = parser.parse_args()
    names = list(ON_THE_PAGE) if given.names == ["all"] else given.names or list(READING)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}")
    if given.write and given.ways:
        parser.error("--write needs all the readers: leave out --ways")
    if given.write and "transfer" in names:
        parser.error("--write cannot take transfer: the page's tables are from a machine without a GPU")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # Idle threads that spin would count as work.
    os.environ.update(TQDM_DISABLE="1", PYTHONWARNINGS="ignore")
    from harness import FailedRunError, Settings

    scratch = tempfile.TemporaryDirectory()  # Removed when the program ends.
    Settings.data = (given.data or Path(scratch.name)).resolve()
    Settings.ways, Settings.rounds = given.ways, given.rounds
    failed = []
    for name in names:
        module, _, function = BENCHMARKS[name].partition(".")
        try:
            text = getattr(import_module(module), function)()
        except FailedRunError:  # Such as a Ray that timed out. The other tables are still worth having.
            failed.append(name)
            continue
        print(f"### {name}\n\n{text}\n", flush=True)
        if given.write:
            write(name, text)
    if given.write:
        write("machine", machine())
        draw()
    if failed:
        raise SystemExit(f"these failed, for the reasons above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
