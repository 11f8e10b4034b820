"""`status`, `steer` and `connect`: finding the cluster, and the runs on it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import ray
from pyarrow import fs

import raysample as rs
from raysample import _ray_internals
from raysample.cli import display
from raysample.run.coordinator import Coordinator, WorkerId
from raysample.run.history import WorkerGroup
from raysample.train import handle
from raysample.train.actor import NAMESPACE, CoordinatorActor, CoordinatorHandle
from tests.cli.commands import ask, refusal, run
from tests.run.memory_store import Storage
from tests.train.test_client import FINGERPRINTS, attached, registration

JOB = "ray job submit --address http://127.0.0.1:8265 -- raysample"
COMMAND = [sys.executable, "-m", "raysample"]


class TestWithNoClusterToJoin:
    @pytest.fixture(autouse=True)
    def local(self, monkeypatch):
        """The clusters that this machine seems to be in. Other processes of the suite may have real ones."""
        monkeypatch.setattr(_ray_internals, "local_clusters", lambda: local)
        monkeypatch.setattr(_ray_internals, "last_started_cluster", lambda: "a cluster that has ended")
        monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray would start a cluster, or retry for long"))
        monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
        local = []
        return local

    @pytest.fixture
    def closed(self):
        with socket.socket() as reserved:
            reserved.bind(("127.0.0.1", 0))
            yield f"127.0.0.1:{reserved.getsockname()[1]}"

    @pytest.mark.parametrize("address", ["", "auto", "local", "http://127.0.0.1:8265", "127.0.0.1:8265", "head:6379"])
    def test_the_error_has_the_job_to_submit(self, address, monkeypatch):
        typed = ["steer", "my run", "--address", address, "--batch", 8]
        assert f"{JOB} steer 'my run' --batch 8\n" in refusal(*typed)
        assert f"{JOB} status\n" in refusal("status", f"--address={address}")
        monkeypatch.setenv("RAY_ADDRESS", address)
        assert f"{JOB} status --json\n" in refusal("status", "--json")
        with pytest.raises(ConnectionError, match=r"8265 -- python your_script\.py"):
            rs.connect("my run")

    def test_the_job_goes_to_the_dashboard_that_ray_was_told_of(self, monkeypatch):
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "https://me:secret@dashboard")
        assert "--address https://dashboard -- raysample status" in refusal("status")

    def test_a_dashboards_address_on_a_node_also_gets_the_clusters(self, local):
        local.append("127.0.0.1:6379")
        assert "set --address to 127.0.0.1:6379" in refusal("status", "--address", "http://127.0.0.1:8265")

    def test_one_of_several_clusters_is_not_picked_by_chance(self, local):
        local += ["127.0.0.1:6379", "127.0.0.1:6380"]
        assert "127.0.0.1:6379 or 127.0.0.1:6380" in refusal("status")

    def test_of_several_clusters_the_last_that_ray_start_began_is_taken(self, local, closed, monkeypatch):
        local += ["127.0.0.1:6379", closed]
        monkeypatch.setattr(_ray_internals, "last_started_cluster", lambda: closed)
        assert f"nothing answers at {closed}" in refusal("status")

    def test_a_head_that_is_down_is_not_waited_for(self, local, closed):
        local.append(closed)
        for address in ("auto", closed, f"ray://{closed}"):
            assert "nothing answers at" in refusal("status", "--address", address)

    @pytest.mark.parametrize(
        ("address", "message"),
        [
            ("head", "takes HOST:PORT"),
            ("head:port", "takes HOST:PORT"),
            ("ray://head", "takes HOST:PORT"),
            ("grpc://head:1", "takes HOST:PORT"),
            ("ray://head:6379", "by default 10001"),
            ("ray://head:8265", "--address http://head:8265 --"),
        ],
    )
    def test_an_address_of_the_wrong_form_is_refused(self, address, message):
        assert message in refusal("status", "--address", address)

    def test_options_that_mean_nothing_are_refused(self):
        assert "give that run's name" in refusal("status", "--key", "val", code=2)
        assert "--timeout must be a positive number" in refusal("status", "--timeout", 0)


def test_a_coordinator_lists_every_run_and_dataset():
    async def scene():
        coordinator, storage = Coordinator("sweep"), Storage()
        starting = {"name": "sweep", "config_name": "sweep", "state": "starting", "datasets": {}}
        assert await coordinator.runs() == [starting]
        await attached(coordinator, storage, "first", "val", resumes=False)
        for worker in await attached(coordinator, storage, "first", size=2):
            await coordinator.note(worker, 251 + worker.rank, 0.0)
        await attached(coordinator, storage, "second")
        first, second = await coordinator.runs()
        assert (first["name"], first["state"], second["name"]) == ("first", "running", "second")
        assert first["datasets"]["train"] == {"step": 251, "epoch": 1, "world_size": 2, "attempt": 1}
        restarted = Coordinator(None)
        await attached(restarted, storage, "first", size=2)
        assert (await restarted.runs())[0]["datasets"]["val"]["step"] is None

    asyncio.run(scene())


def test_a_cluster_without_runs_gets_one_line(capsys):
    display.show({"answer": "runs", "runs": []}, as_json=False)
    assert capsys.readouterr().out == "No run is live on this cluster.\n"


def test_ctrl_c_ends_a_command_without_a_traceback(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(600)")
    with subprocess.Popen(
        [*COMMAND, "inspect", f"{tmp_path}/slow.py:plan"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job's would be ignored.
    ) as process:
        assert process.stderr.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == ("Interrupted.", 130)


@pytest.mark.slow
class TestOnACluster:
    """One run trains, one is starting, and the coordinator of a third has stopped answering."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def runs(cls, class_cluster, tmp_path_factory):
        with ExitStack() as stack:
            configs = [stack.enter_context(rs.DataConfig(name)) for name in ("frozen", "alias", "early")]
            actors = [config._coordinator for config in configs]
            frozen = ray.get([actor.__ray_call__.remote(lambda _: os.getpid()) for actor in actors])[0]
            os.kill(frozen, signal.SIGSTOP)
            stack.callback(os.kill, frozen, signal.SIGCONT)
            worker = WorkerId(str(tmp_path_factory.mktemp("run")), "train", WorkerGroup("job", 1, 1), 0)
            coordinator = CoordinatorHandle(actors[1])
            coordinator.attach(worker, registration("[bold]trained", fs.LocalFileSystem()), FINGERPRINTS).get(60, "")
            coordinator.restore(worker, 1, None, ()).get(60, "")
            coordinator.lease(worker, 1, 1200, (1200, 0.0)).get(60, "")
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(handle, "_ASKING_SECONDS", 2)
            yield

    def apart(self, *arguments, **variables):
        address = ray.get_runtime_context().gcs_address
        command = [*COMMAND, *arguments, "--address", address]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)

    def test_a_silent_run_hides_no_other(self):
        states = {(each["name"], each["state"]) for each in ask("status")["runs"]}
        assert states >= {("[bold]trained", "running"), ("early", "starting"), ("frozen", "no answer")}

    def test_a_wrong_name_is_told_the_right_ones(self):
        message = refusal("status", "erly", "--timeout", 0.01)
        assert all(part in message for part in ("did you mean 'early'", "'alias'", "'frozen'"))
        assert "'frozen' does not answer" in refusal("status", "frozen", "--timeout", 0.01)

    def test_a_coordinator_of_the_first_release_is_not_asked_what_it_lacks(self):
        @ray.remote(num_cpus=0)
        class Released(CoordinatorActor):
            async def runs(self):
                os._exit(1)  # As Ray does for a method that is missing.

        actor = Released.options(name="0" * 32, namespace=NAMESPACE).remote("old")
        ray.get(actor.names.remote())
        assert ("old", "older release") in {(each["name"], each["state"]) for each in ask("status")["runs"]}

    def test_an_interrupted_change_says_that_it_may_have_been_made(self, monkeypatch):
        def interrupted(_):
            raise KeyboardInterrupt

        monkeypatch.setattr(handle, "_pauses", interrupted)
        handler = signal.getsignal(signal.SIGINT)
        try:
            assert "see `raysample status early`" in run("steer", "early", "--batch", 8, code=130).stderr
        finally:
            signal.signal(signal.SIGINT, handler)

    def test_another_process_joins_whatever_ray_address_says(self):
        result = self.apart("status", RAY_ADDRESS="local")
        assert "[bold]trained (alias) running train 1,200 4 1 1" in " ".join(result.stdout.split()), result.stderr

    def test_a_wrong_token_is_named_as_the_cause(self):
        if not os.path.exists(os.path.expanduser("~/.ray/auth_token")):
            pytest.skip("this version of Ray starts a cluster without a token")
        result = self.apart("status", RAY_AUTH_TOKEN="0" * 64)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False)
        assert "do not share an authentication token" in result.stderr
