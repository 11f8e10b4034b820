"""The two jobs on Ray Data, through `ray job submit`, with data and runs in S3, on a cluster that gets CPUs late."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.job_submission import JobStatus, JobSubmissionClient

import raysample as rs
from tests.data.lazy import write_images
from tests.data.test_autoscaling import demand
from tests.helpers import ROOT
from tests.sources.s3 import PASSWORD, REGION, USER, bucket  # noqa: F401
from tests.train import trial
from tests.train.processes import RAY, STORE, free_port

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(2400), pytest.mark.usefixtures("no_cluster")]


def wait_for(what, condition):
    """Each look costs the dashboard a request."""
    trial.wait_for(what, lambda: time.sleep(2) or condition(), 1200)


class Jobs:
    def __init__(self, cluster, dashboard):
        self.cluster, self.dashboard, self.client = cluster, dashboard, JobSubmissionClient(dashboard)

    def add_cpus(self, name):
        """As an autoscaler would, once the job asks for some."""

        def is_waiting():
            assert not self.client.get_job_status(name).is_terminal(), self.log(name)[-4000:]
            return demand(self.cluster)

        wait_for("a demand for CPUs", is_waiting)
        return self.cluster.add_node(num_cpus=2, object_store_memory=STORE)

    def submit(self, name, script, *arguments):
        submit = [RAY, "job", "submit", "--address", self.dashboard, "--submission-id", name, "--no-wait"]
        job = [sys.executable, script, *map(str, arguments), "--gpu", "--backend", "gloo"]
        subprocess.run([*submit, "--working-dir", "jobs", "--", *job], cwd=ROOT, check=True, capture_output=True)

    def log(self, name):
        return self.client.get_job_logs(name)

    def checksums(self, name):
        return [(int(step), int(value)) for step, value in re.findall(r"step (\d+) .* checksum (\d+)", self.log(name))]

    def reach(self, name, steps):
        def has_reached():
            assert not self.client.get_job_status(name).is_terminal(), self.log(name)[-4000:]
            return len(self.checksums(name)) >= steps

        wait_for(f"{steps} steps", has_reached)

    def kill(self, name):
        """Returns the last step that it began."""
        os.kill(int(self.client.get_job_info(name).driver_info.pid), signal.SIGKILL)
        wait_for("the GPUs", lambda: ray.available_resources().get("GPU") == 2)
        return self.checksums(name)[-1][0]

    def finish(self, name):
        wait_for("the job's end", lambda: self.client.get_job_status(name).is_terminal())
        assert self.client.get_job_status(name) == JobStatus.SUCCEEDED, self.log(name)[-4000:]

    def require_same(self, expected):
        first, second = self.checksums("first"), self.checksums("second")
        assert 0 < second[0][0] <= first[-1][0] + 1
        assert dict(first + second) == expected
        assert all(expected[step] == value for step, value in first)


@pytest.fixture
def jobs(monkeypatch, bucket):  # noqa: F811
    account = {"ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": PASSWORD, "DEFAULT_REGION": REGION}
    for name, value in (account | {"ENDPOINT_URL": f"http://{bucket.host}:{bucket.port}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("RAY_DEDUP_LOGS", "0")
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "600")  # For a machine that is busy.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 15}
    port = free_port()
    head = {"num_cpus": 0, "object_store_memory": STORE, "_system_config": checks}
    cluster = Cluster(
        True, shutdown_at_exit=False, head_node_args=head | {"include_dashboard": True, "dashboard_port": port}
    )
    cluster.add_node(num_cpus=0, num_gpus=2, object_store_memory=STORE)
    ray.init(address=cluster.address)
    yield Jobs(cluster, f"http://127.0.0.1:{port}")
    ray.shutdown()
    cluster.shutdown()


def undisturbed(plan, steps, checksum):
    loader, found = rs.Loader(plan), {}
    while len(found) < steps:
        for batch in loader:
            found[loader.step.number] = checksum(batch)
    return {step: found[step] for step in range(steps)}


def tokenizer_for(files, folder):
    """GPT-2's if this machine has it. Tests download nothing, so otherwise one of its kind is trained."""
    from huggingface_hub import hf_hub_download
    from tokenizers import ByteLevelBPETokenizer

    with suppress(OSError):
        return hf_hub_download("openai-community/gpt2", "tokenizer.json", local_files_only=True)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train(list(map(str, files)), vocab_size=400, special_tokens=["<|endoftext|>"])
    tokenizer.save(path := str(folder / "tokenizer.json"))
    return path


def test_pretraining_sees_the_same_tokens_after_it_is_killed_and_resized(jobs, tmp_path, bucket):  # noqa: F811
    arguments = ["--storage", f"s3://{bucket.name}/runs/", "--length", 16, "--batch", 5, "--checkpoint-every", 5]
    for name, weight, power in [("squares", 3, 2), ("cubes", 1, 3)]:
        (tmp_path / f"{name}.txt").write_text("".join(f"Of {n}, the {name} give {n**power}.\n" for n in range(200)))
        bucket.write(f"{name}/0.txt", (tmp_path / f"{name}.txt").read_bytes())
        arguments += ["--source", f"{name}=s3://{bucket.name}/{name}:{weight}"]
    tokenizer = tokenizer_for(tmp_path.glob("*.txt"), tmp_path)
    print("The tokenizer is", tokenizer)
    arguments += ["--tokenizer", tokenizer]
    jobs.submit("first", "pretrain.py", *arguments, "--workers", 2, "--steps", 10**6)
    jobs.add_cpus("first")
    jobs.reach("first", 17)
    steps = jobs.kill("first") + 10
    jobs.submit("second", "pretrain.py", *arguments, "--workers", 1, "--steps", steps)
    jobs.finish("second")
    assert ["Preparing" in jobs.log(name) for name in ("first", "second")] == [True, False]

    job = runpy.run_path(str(ROOT / "jobs/pretrain.py"))
    plan = job["make_plan"](job["parse"](list(map(str, arguments))), job["Tokenizer"].from_file(tokenizer))
    jobs.require_same(undisturbed(plan, steps, lambda batch: job["checksum"](batch["input_ids"])))


def test_vision_sees_the_same_pixels_after_it_loses_its_cpu_node_is_killed_and_resized(jobs, tmp_path, bucket):  # noqa: F811
    bucket.upload(write_images(tmp_path / "photos", 100), "photos")
    arguments = [f"s3://{bucket.name}/photos", "--storage", f"s3://{bucket.name}/runs", "--batch", "9"]
    jobs.submit("first", "train_vision.py", *arguments, "--workers", 1, "--epochs", 10**6)
    cpus = jobs.add_cpus("first")
    jobs.reach("first", 25)
    jobs.cluster.remove_node(cpus, allow_graceful=False)
    lost_at = len(jobs.checksums("first"))
    jobs.add_cpus("first")
    jobs.reach("first", lost_at + 25)
    epochs = jobs.kill("first") // 10 + 3
    steps = [step for step, _ in jobs.checksums("first")]
    assert steps == list(range(len(steps)))  # The worker was not restarted.
    jobs.submit("second", "train_vision.py", *arguments, "--workers", 2, "--epochs", epochs)
    jobs.finish("second")

    job = runpy.run_path(str(ROOT / "jobs/train_vision.py"))
    plan = job["make_plans"](job["parse"](arguments))[0]["train"]
    expected = undisturbed(plan, 10 * epochs, lambda batch: job["checksum"](batch["image"]))
    jobs.require_same(expected)
    assert len({sum(expected[10 * epoch + step] for step in range(10)) for epoch in range(epochs)}) == epochs
