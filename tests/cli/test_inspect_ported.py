"""`inspect` on ported samplers, and on plans that the user's own code builds."""

import json
import runpy
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raysample as rs
from raysample import samplers
from raysample.plan.changes import Request
from raysample.plan.plan import compiled_of, with_history
from tests.cli.commands import SAMPLE, ask, named_rows, refusal, run, shown_rows
from tests.cli.test_inspect import attempt, checkpoint
from tests.compat.test_stored_orders import SAMPLE as STORED
from tests.compat.test_stored_orders import trained
from tests.helpers import loaders, take

CODE = SAMPLE.with_name("own_code.py")
STEPS = 40
ROWS, MIXED = range(45), {"sw": range(13), "en": range(50)}
ORDERS = {
    "torch": lambda: rs.Ported(torch.utils.data.DistributedSampler, ROWS, ranks=4, drop_last=True),
    "spark": lambda: rs.Ported(samplers.DistInfiniteBatchSampler, ROWS, ranks=4),
    "repeated": lambda: rs.Ported(samplers.DistributedSampler, ROWS, ranks=4, dataset_repeat=2),
    "training": lambda: rs.Ported(samplers.TrainingSampler, ROWS, ranks=4),
    "naive": lambda: rs.Ported(samplers.NaiveSampler, ROWS, ranks=4, ranks_per_node=2),
    "node": lambda: rs.Ported(samplers.NodeDistributedSampler, ROWS, ranks=4, ranks_per_node=2),
    "node-epoch": lambda: rs.Ported(samplers.NodeDistributedEpochSampler, ROWS, ranks=4, ranks_per_node=2),
    "eval": lambda: rs.Ported(samplers.DistributedEvalSampler, range(41), ranks=4, shuffle=True),
    "temperature": lambda: rs.Ported(samplers.ConcatDataset, MIXED, ranks=2, loader_workers=2, sampling_temperature=2),
    "random": lambda: rs.Ported(
        samplers.ConcatDataset, MIXED, ranks=1, sampling_technique="random", sampling_probabilities=[1 / 7, 6 / 7]
    ),
    "empty-source": lambda: rs.Ported(samplers.ConcatDataset, MIXED | {"none": range(0)}, ranks=2),
}


def run_of(folder, plan, workers=4):
    """Returns the plan as it was trained on. Steps 20 and 21 are skipped, and a mix gets other weights at step 10."""
    service = attempt(folder, plan, 1, workers)
    weights = {name: int(name != "none") for name in plan.names}
    for serial, request in enumerate([Request.for_skip(range(20, 22)), Request.for_weights(weights, 10)]):
        for rank in range(workers if not serial or len(weights) > 1 else 0):
            service.vote(1, serial, rank, 2, request)
    checkpoint(folder, service, STEPS)
    return with_history(compiled_of(plan), service.spec_and_timeline(1)[1])


def assert_answers(folder, truth, *options):
    steps = {step: named_rows(truth, step) for step in range(STEPS) if step not in (20, 21)}
    overview = ask("inspect", folder, *options, "--report", folder / "page.html")
    drawn = Counter(name for rows in steps.values() for name, _ in rows)
    assert {name: each["drawn"] for name, each in overview["sources"].items() if each["drawn"]} == drawn
    assert (overview["steps_in_epoch"], overview["skipped"]) == (truth.steps_in_epoch(0), 2)
    for step in (5, 11, 39):
        assert shown_rows(ask("inspect", folder, *options, "--step", step)) == steps[step]
    name, row = steps[11][0]
    found = ask("inspect", folder, *options, "--row", f"{name}:{row}")["found"]
    assert found == [step for step, rows in steps.items() if (name, row) in rows]


@pytest.mark.parametrize("name", ORDERS)
def test_the_folder_of_a_ports_run_answers_every_question(tmp_path, name):
    assert_answers(tmp_path / "a", run_of(tmp_path / "a", rs.Plan(ORDERS[name](), 8, seed=3)))
    run_of(tmp_path / "b", rs.Plan(ORDERS[name](), 8, seed=3, schedule=[rs.Change(30, skip=1)]), workers=3)
    assert ask("inspect", tmp_path / "a", "--diff", tmp_path / "b")["step"] == 30


@pytest.mark.parametrize("key", ["ported-concat", "ported-sampler"])
def test_a_run_of_the_first_release_gives_what_it_trained_on(key):
    for step, batch in trained(key, range(0, 30, 4)).items():
        answer = ask("inspect", STORED, "--key", key, "--step", step)
        assert [row["row"] for row in answer["rows"]] == [row for _, row in batch]


@pytest.mark.parametrize("name", ["eval", "temperature"])
@pytest.mark.parametrize("workers", [3, 4])
def test_the_ranks_are_those_of_the_real_workers(tmp_path, name, workers):
    plan = rs.Plan(ORDERS[name](), 8, drop_last=name != "eval")
    run_of(tmp_path, plan, workers)
    steps = [take(loader, 6)[-1] for loader in loaders(plan, workers, collate_fn=list)]
    expected = [(rank, row) for rank, step in enumerate(steps) for row in step.index[step.mask]]
    assert [(row["rank"], row["row"]) for row in ask("inspect", tmp_path, "--step", 5)["rows"]] == expected


def test_the_overview_names_the_sampler(tmp_path):
    run_of(tmp_path, rs.Plan(ORDERS["temperature"](), 8))
    assert "ConcatDataset, ranks=2, loader_workers=2, sampling_temperature=2" in run("inspect", tmp_path).stdout


def test_a_lone_checkpoint_and_kept_rows_serve_a_port(tmp_path):
    table = pa.table({"text": list("abcdefghij")})
    plan = rs.Plan(rs.Ported(samplers.TrainingSampler, table, ranks=2), 4, seed=9)
    rs.Loader(plan).save(tmp_path / "saved")
    (tmp_path / "rows").mkdir()
    pq.write_table(table, tmp_path / "rows" / "any.parquet")
    rows = ask("inspect", tmp_path / "saved", "--step", 7)["rows"]
    assert [row["content"] for row in rows] == table.take(plan.batch(7).index).to_pylist()
    assert "too far" in refusal("inspect", tmp_path / "saved", "--step", 10**12)


def test_an_argument_that_is_stored_as_a_digest_is_not_guessed(tmp_path):
    run_of(tmp_path, rs.Plan(rs.Ported(samplers.TrainingSampler, ROWS, ranks=2, shuffle=np.False_), 4))
    assert "was given as shuffle: give --plan FILE.py:NAME" in refusal("inspect", tmp_path, "--step", 1)


def built(name):
    return runpy.run_path(str(CODE))[name]()


class TestASamplerOfTheUsersOwn:
    @pytest.fixture
    def truth(self, tmp_path):
        return run_of(tmp_path, built("own"), 2)

    def test_its_folder_gives_an_overview_and_says_what_the_rest_needs(self, tmp_path, truth):
        answer = ask("inspect", tmp_path)
        assert (answer["sampler"]["name"], answer["steps"], answer["saved_step"]) == ("DistributedSampler", None, STEPS)
        for question in (["--step", 1], ["--row", 1], ["--diff", SAMPLE]):
            assert "your own DistributedSampler, and no code is stored with a run: give --plan FILE.py:NAME" in refusal(
                "inspect", tmp_path, *question
            )

    def test_its_code_answers_every_question(self, tmp_path, truth):
        assert_answers(tmp_path, truth, "--plan", f"{CODE}:own")
        answer = ask("inspect", tmp_path, "--plan", f"{CODE}:own", "--diff", f"{CODE}:own", "--steps", STEPS)
        assert (answer["step"], answer["notes"]) == (20, [])

    def test_a_row_that_cannot_be_read_hides_no_other(self, tmp_path, truth):
        step = next(step for step in range(STEPS) if 7 in truth.batch(step).index)
        for row in ask("inspect", tmp_path, "--plan", f"{CODE}:own", "--step", step)["rows"]:
            good = ["<float32 tensor of shape (3, 32, 32)>", row["row"] % 4]
            assert row["content"] == ("<raised KeyError: 'no such photo'>" if row["row"] == 7 else good)

    def test_code_that_now_gives_other_rows_is_refused(self, tmp_path, truth):
        (edited := tmp_path / "edited.py").write_text(CODE.read_text().replace("seed + self", "seed - 1 + self"))
        assert "is not of this plan" in refusal("inspect", tmp_path, "--plan", f"{edited}:own", "--step", 1)

    def test_a_plan_that_cannot_be_checked_is_said_to_be_one(self, tmp_path, truth):
        assert "seed=3" in ask("inspect", tmp_path, "--plan", f"{CODE}:reseeded", "--step", 1)["notes"][0]


def test_iterable_datasets_are_not_taken_for_map_style_ones(tmp_path):
    truth = run_of(tmp_path, built("streams"), 1)
    assert "may be iterable" in refusal("inspect", tmp_path, "--step", 1)
    assert_answers(tmp_path, truth, "--plan", f"{CODE}:streams")


def test_iterable_datasets_on_several_ranks_have_only_an_overview(tmp_path):
    run_of(tmp_path, built("sharded_streams"), 2)
    options = ["--plan", f"{CODE}:sharded_streams"]
    assert "may be iterable" in refusal("inspect", tmp_path, "--step", 1)
    assert "shard themselves" in refusal("inspect", tmp_path, *options, "--step", 1)
    assert ask("inspect", tmp_path, *options)["attempts"][0]["world_size"] == 2


def test_a_plan_in_python_can_be_the_target():
    plan = runpy.run_path(str(CODE))["weighted"]
    assert shown_rows(ask("inspect", f"{CODE}:weighted", "--step", 9)) == named_rows(plan, 9)


@pytest.mark.parametrize(
    ("spelt", "message"),
    [
        (f"{CODE}", "give FILE.py:NAME"),
        (f"{CODE}:onw", "did you mean 'own'"),
        (f"{CODE}:Photos", "must be a Plan"),
        (f"{CODE}:fails", "own_code.py raised KeyError: 'plan'"),
        ("nowhere.py:plan", "there is no file nowhere.py"),
        ("s3://bucket/train.py:plan", "only a local file"),
    ],
)
def test_code_that_gives_no_plan_is_refused(spelt, message):
    assert message in refusal("inspect", spelt)


def test_a_script_finds_its_neighbours_and_gets_no_arguments(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # So that the path is put back.
    (tmp_path / "neighbour_of_a_script.py").write_text("ROWS = 12")
    (tmp_path / "train.py").write_text(
        "import argparse, raysample, neighbour_of_a_script as it\n"
        "argparse.ArgumentParser().parse_args()\nplan = raysample.Plan(range(it.ROWS), 4)"
    )
    assert ask("inspect", tmp_path / "train.py:plan")["steps_in_epoch"] == 3


def test_code_beside_a_run_is_not_run_unasked(tmp_path):
    run_of(tmp_path, built("own"), 2)
    for name in ("DistributedSampler.py", "plan.py", "own_code.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "plan.json").write_text(json.dumps({"source": "plan.py:plan", "batch": 4}))
    for arguments in ([tmp_path, "--step", 1], [tmp_path / "plan.py"], [tmp_path / "plan.json"]):
        refusal("inspect", *arguments)
    assert not (tmp_path / "ran").exists()
