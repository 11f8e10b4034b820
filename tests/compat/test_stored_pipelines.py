"""What Ray 2.61 and Python 3.11 made of a Dataset holds on every pair of `make matrix`, or is refused."""

import json
import shutil
import sys
import warnings

import pytest
import ray.data
from ray.data.expressions import col

import raysample as rs
from raysample.data.prepared_folder import MANIFEST
from tests.compat.stored_pipelines import PIPELINES, SAMPLE, loader_of, parquet, rest_of_epoch
from tests.data.test_prepare import STORED, tokens

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize("name", PIPELINES)
def test_a_lazy_dataset_resumes_with_the_same_values(name):
    (run,) = (run for run in map(json.loads, (SAMPLE / "runs.jsonl").read_text().splitlines()) if run["name"] == name)
    loader = loader_of(name)
    loader.load_state_dict(run["state"])
    assert rest_of_epoch(loader) == run["rest"]


def test_prepare_makes_the_same_rows(tmp_path):
    dataset = parquet(SAMPLE, concurrency=1, override_num_blocks=8).filter(expr=col("year") == "2001")
    source = rs.prepare(dataset.filter(lambda row: row["id"] != 7), tmp_path)
    assert source.column("path").tolist() == [f"{id}.wav" for id in (6, 8, 9, 10, 11)]


class Adds:
    def __init__(self, number):
        self.number = number

    def __call__(self, row):
        return {"id": row["id"] + self.number}


class AddsLater(Adds):
    async def __call__(self, row):
        return super().__call__(row)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Adds, AddsLater])
def test_prepare_runs_a_class_in_order(tmp_path, kind):
    pool = ray.data.ActorPoolStrategy(size=1)
    dataset = parquet(SAMPLE, concurrency=1).map(kind, fn_constructor_args=[100], compute=pool)
    assert rs.prepare(dataset, tmp_path).column("id").tolist() == list(range(100, 112))


@pytest.mark.parametrize("run", [lambda dataset, _: rs.from_ray(dataset), rs.prepare], ids=["from_ray", "prepare"])
def test_a_filter_on_partitions_that_cannot_be_applied_is_not_passed_over(tmp_path, run):
    with pytest.raises(Exception, match="no kernel matching"):
        run(parquet(SAMPLE, concurrency=1).filter(expr=col("year") == 2001), tmp_path)


@pytest.fixture
def prepared(tmp_path):
    """A copy of the stored folder, with these changes to its origin."""

    def copy(**changes):
        folder = shutil.copytree(STORED, tmp_path / "copy")
        manifest = json.loads((folder / MANIFEST).read_text())
        manifest["origin"] |= changes
        (folder / MANIFEST).write_text(json.dumps(manifest))
        return folder

    return copy


def test_a_prepared_folder_is_found_again(prepared):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert rs.prepare(ray.data.range(12).map(tokens), prepared()).fingerprint() == "a39a89979b3507f1"
    assert any("on Python 3.11" in str(each.message) for each in warned) == (sys.version_info[:2] != (3, 11))


def test_a_refusal_names_the_versions_that_may_be_its_cause(prepared):
    with pytest.raises(ValueError, match=r"prepared on Ray 2\.57 and Python 3\.11, and this is Ray 2\.\d+ and Python"):
        rs.prepare(ray.data.range(13).map(tokens), prepared(ray="2.57"))


def test_code_that_another_python_compiled_cannot_be_compared(prepared):
    def changed(row):
        return row

    changed.__name__ = "tokens"
    with pytest.warns(UserWarning, match=r"on Python 3\.10, so a change to the code of Map\(tokens\) cannot be"):
        rs.prepare(ray.data.range(12).map(changed), prepared(python="3.10"))
