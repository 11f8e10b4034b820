"""The language-model job, from files to a run that is steered, resumed and looked into."""

import csv
import gzip
import json
import os
import pydoc_data.topics
import subprocess
import sys
from pathlib import Path

import pytest
import ray

import raysample as rs
from raysample.cli import train_lm
from tests.cli.commands import ask, refusal, run

JOB = [sys.executable, str(Path(__file__).parents[2] / "jobs" / "train_lm.py")]
COMMAND = [sys.executable, "-m", "raysample", "train"]
LAST = 20_000


@pytest.fixture
def start(cluster, tmp_path):
    started = []

    def start(*arguments):
        environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        with (tmp_path / "errors").open("w") as errors:
            started.append(
                subprocess.Popen(
                    arguments, cwd=tmp_path, env=environment, text=True, stdout=subprocess.PIPE, stderr=errors
                )
            )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_train_steer_resume_and_inspect(start, tmp_path):
    def finish(process):
        output = process.communicate(timeout=200)[0]
        errors = (tmp_path / "errors").read_text()
        assert process.returncode == 0, errors
        return output, errors

    texts = sorted(pydoc_data.topics.topics.values())
    (tmp_path / "web").mkdir()
    (tmp_path / "web" / "_SUCCESS").touch()
    for part, rows in enumerate([texts[:15], [None, *texts[15:30]]]):
        lines = "".join(json.dumps({"url": "u", "Text": text}) + "\n" for text in rows)
        (tmp_path / "web" / f"{part}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    with (tmp_path / "faq.CSV").open("w", encoding="utf-16", newline="") as stream:
        csv.writer(stream, delimiter=";").writerows(
            [["Export"], ["topic", "answer"], *(["t", text] for text in texts[30:50])]
        )
    sources = ["--source", "web=web", "--source", "faq=faq.CSV", "--weight", "web=3"]
    options = [*sources, "--column", "faq=answer", "--storage", "runs", "--name", "lm", "--tokens", "1024"]
    folder = tmp_path / "runs" / "lm"

    output, errors = finish(start(*JOB, *options, "--steps", "30", "--json"))
    first = json.loads(output)
    assert "1.jsonl.gz: left out 1 null or empty row(s)" in errors
    assert (first["steps"], first["sources"]["web"]["planned"]) == (30, pytest.approx(0.75))
    assert first["val_loss"] < 3.5  # It starts at ln 256 = 5.5.

    # This run is far too long to end by itself, so it is certain to be there to be steered.
    second = start(
        *COMMAND, *options, "--steps", str(LAST), "--checkpoint-every", str(LAST), "--workers", "1", "--json"
    )
    at = ask("steer", "lm", "--weight", "web=1", "--weight", "faq=3", "--timeout", 200)["at"]
    status = ask("status", "lm")
    assert (status["attempt"], status["world_size"], status["log"][-1]["at"]) == (2, 1, at)
    assert status["step"] >= 30
    assert "waited for data" in run("status", "lm").stdout
    assert "did you mean 'faq'" in refusal("steer", "lm", "--weight", "web=1", "--weight", "faqs=1")
    assert f"up to step {LAST - 6:,}" in run("steer", "lm", "--skip", f"{at + 60}:{LAST - 5}").stdout
    result = json.loads(finish(second)[0])
    assert result["steps"] == LAST
    assert result["val_loss"] < first["val_loss"]
    web = result["sources"]["web"]
    assert 0.25 < web["planned"] < 0.75
    assert web["actual"] == pytest.approx(web["planned"], abs=0.1)

    # What the workers counted, over both attempts, is what the run's folder says they were dealt.
    seen = ask("inspect", folder)
    assert [(attempt["first_step"], attempt["world_size"]) for attempt in seen["attempts"]] == [(0, 2), (30, 1)]
    for name, source in result["sources"].items():
        assert seen["sources"][name]["tokens"] == source["bytes"]
    rows = ask("inspect", folder, "--step", 7)["rows"]
    assert {row["rank"] for row in rows} == {0, 1}
    parts = {"web": "".join(texts[:30]), "faq": "".join(texts[30:50])}
    assert all(row["content"]["bytes"].partition("\\x")[0] in parts[row["source"]] for row in rows)

    other = rs.Plan(rs.Mix({"web": [{"n": 1}], "faq": [{"n": 1}]}), rs.Tokens(1024, "n", window=2048), seed=1)
    with pytest.raises(ValueError, match=r"(?s)'seed': 0 in the state, 1 now.*--accept"):
        train_lm.require_same_plan(other, str(folder), [])

    table = finish(start(*COMMAND, *options, "--steps", "30", "--workers", "1"))[0]
    assert f"{LAST} steps, held-out loss {result['val_loss']:.3f}" in table
    assert f"web {web['planned']:.1%} {web['actual']:.1%} {web['bytes']:,}" in " ".join(table.split())


def test_bad_files_are_refused_on_the_driver(cluster, tmp_path):
    (tmp_path / "tiny.txt").write_text("Hello, world.\n")
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{oops\n')
    with pytest.raises(ValueError, match="source 'a' is too small: of its 1 rows"):
        train_lm.split("a", train_lm.read_source("a", [str(tmp_path / "tiny.txt")], None, None))
    with pytest.raises(ValueError, match=r"^source 'a': \S*bad\.jsonl: line 2 is not JSON[^\n]*$"):
        train_lm.read_source("a", [str(tmp_path / "bad.jsonl")], None, None)
