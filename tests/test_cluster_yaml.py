"""Takes cluster.yaml through Ray's own launcher code, with moto for AWS and a record in place of SSH."""

import json
import re
import shlex
from fnmatch import fnmatchcase
from types import SimpleNamespace

import boto3
import botocore.handlers
import moto
import pytest
from ray.autoscaler._private.aws import config as aws_config
from ray.autoscaler._private.aws import utils as aws_utils
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller

from tests.helpers import ROOT
from tests.recipes import PYTHON_AND_RAY, commands, documents, job_arguments, with_the_pinned_ray

pytestmark = with_the_pinned_ray

(CONFIG,) = documents("cluster.yaml")
(ROLES,) = documents("jobs/aws_roles.yaml")
NODE_TYPES = CONFIG["available_node_types"]
WORKERS = ["gpu_spot", "cpu_spot"]


def test_ray_accepts_it():
    validate_config(prepared := prepare_config(CONFIG))
    with pytest.raises(Exception, match="max_worker'"):
        validate_config(prepared | {"max_worker": 1})


def test_the_head_is_on_demand_and_takes_no_work():
    head = NODE_TYPES[CONFIG["head_node_type"]]
    assert head["resources"] == {"CPU": 0}
    assert "InstanceMarketOptions" not in head["node_config"]


def test_all_workers_can_run_at_once():
    assert sum(NODE_TYPES[name]["max_workers"] for name in WORKERS) == CONFIG["max_workers"]


def test_workers_start_the_script_that_waits_for_a_spot_notice():
    ((checkout, _),) = CONFIG["file_mounts"].items()
    (script,) = re.findall(rf"python {checkout}/(\S+)", CONFIG["worker_start_ray_commands"][-1])
    assert (ROOT / script).samefile(ROOT / "jobs/spot_notice.py")


def test_the_documented_job_fits_the_cluster():
    (submit,) = commands("docs/aws.md", "ray", "job", "submit")
    _, script, *words = submit[submit.index("--") + 1 :]
    arguments = job_arguments(words)
    assert "--address" in submit
    assert (ROOT / submit[submit.index("--working-dir") + 1] / script).samefile(ROOT / "jobs/train_lm.py")
    assert arguments.gpu
    assert max(arguments.workers) == NODE_TYPES["gpu_spot"]["max_workers"] * NODE_TYPES["gpu_spot"]["resources"]["GPU"]
    (deploy,) = commands("docs/aws.md", "aws", "cloudformation", "deploy")
    assert f"Bucket={arguments.storage.split('/')[2]}" in deploy
    assert CONFIG["provider"]["region"] in deploy


class Shell:
    """Takes the place of `subprocess`, and answers as a new machine would."""

    def __init__(self):
        self.commands = []

    def check_call(self, command, **_):
        if command[0] == "ssh":
            self.commands.append(shlex.split(command[-1])[0])

    def check_output(self, command):
        self.check_call(command)
        answers = {"command -v docker": "/usr/bin/docker", ".Config.Env": '["HOME=/home/ray"]', "printenv": "/home/ray"}
        return next((answer for question, answer in answers.items() if question in command[-1]), "").encode()


@pytest.mark.slow
class TestOnMoto:
    @pytest.fixture(scope="class")
    @classmethod
    def aws(cls):
        """An account with the roles, after Ray's preparations. `calls` are the IAM actions of later requests."""
        calls = set()

        def record(model, **_):
            calls.add(f"{model.service_model.service_name}:{model.name}")

        with pytest.MonkeyPatch.context() as patch, moto.mock_aws():
            patch.setattr(
                botocore.handlers, "BUILTIN_HANDLERS", [*botocore.handlers.BUILTIN_HANDLERS, ("before-call", record)]
            )
            patch.setattr("ray.autoscaler._private.aws.node_provider.TAG_BATCH_DELAY", 0)
            session = boto3.Session(region_name=CONFIG["provider"]["region"])
            session.client("cloudformation").create_stack(
                StackName="raysample",
                TemplateBody=json.dumps(ROLES),
                Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "my-bucket"}],
                Capabilities=["CAPABILITY_NAMED_IAM"],
            )
            config = AWSNodeProvider.fillout_available_node_types_resources(prepare_config(CONFIG))
            config = aws_config.bootstrap_aws(config)
            del config["head_node"]  # As in the copy that the head gets.
            provider = AWSNodeProvider(config["provider"], config["cluster_name"])
            yield SimpleNamespace(config=config, provider=provider, ec2=session.client("ec2"), calls=calls)
        aws_utils.resource_cache.cache_clear()
        aws_utils.client_cache.cache_clear()

    def launch(self, aws, name):
        """botocore checks each parameter of the request against EC2's own description."""
        (node,) = aws.provider.create_node(aws.config["available_node_types"][name]["node_config"], {}, 1).values()
        aws.provider.non_terminated_nodes({})  # Ray can tag only the nodes that it has listed.
        return node

    def set_up(self, aws, name):
        """The shell commands that the head's autoscaler runs on a new worker."""
        instance = SimpleNamespace(instance_type=name, cloud_instance_id=self.launch(aws, name).id)
        config = AutoscalingConfig(aws.config | {"file_mounts": {}})
        RayInstaller(aws.provider, config, shell := Shell()).install_ray(instance, "127.0.0.1")
        return shell.commands

    @pytest.mark.parametrize("name", NODE_TYPES)
    def test_a_node_starts_with_a_profile_of_the_template_and_no_default_image(self, aws, name):
        node = self.launch(aws, name)
        assert node.iam_instance_profile["Arn"].endswith("/raysample-worker" if name in WORKERS else "/raysample-head")
        assert (node.instance_lifecycle == "spot") == (name in WORKERS)
        assert aws_config.get_log_state()["ami_src"][name] == "config"

    @pytest.mark.parametrize("name", NODE_TYPES)
    def test_an_instance_type_has_what_the_file_counts_on(self, aws, name):
        kind, resources = NODE_TYPES[name]["node_config"]["InstanceType"], NODE_TYPES[name]["resources"]
        (facts,) = aws.ec2.describe_instance_types(InstanceTypes=[kind])["InstanceTypes"]
        (shared_gib,) = re.findall(r"--shm-size (\d+)g", " ".join(CONFIG["docker"]["run_options"]))
        assert facts["InstanceStorageSupported"]
        assert resources["CPU"] <= facts["VCpuInfo"]["DefaultVCpus"]
        assert resources.get("GPU", 0) == sum(gpu["Count"] for gpu in facts.get("GpuInfo", {}).get("Gpus", []))
        assert 0.5 < int(shared_gib) * 1024 / facts["MemoryInfo"]["SizeInMiB"] < 1

    @pytest.mark.parametrize(("name", "image"), [("gpu_spot", "gpu"), ("cpu_spot", "cpu")])
    def test_a_worker_gets_its_image_and_gpus(self, aws, name, image):
        (start,) = (command for command in self.set_up(aws, name) if "docker run" in command)
        assert f" {PYTHON_AND_RAY}-{image} " in start
        assert ("--gpus all" in start) == (image == "gpu")
        assert "--net=host" in start  # So the instance's credentials are one hop away.
        assert start.count("--shm-size") == 1

    def test_the_cache_is_a_folder_that_was_made_for_the_user_of_the_image(self, aws):
        script = "\n".join(self.set_up(aws, "gpu_spot"))
        assert re.search(
            r"install -d -o 1000 ([\w/]+).*docker run .*--volume \1:(\S+) --env RAYSAMPLE_CACHE_DIR=\2 ", script, re.S
        )

    def test_the_head_may_do_all_that_the_autoscaler_asks_of_aws(self, aws):
        (policy,) = ROLES["Resources"]["HeadRole"]["Properties"]["Policies"]
        allowed = [action for statement in policy["PolicyDocument"]["Statement"] for action in statement["Action"]]
        aws.calls.clear()
        self.set_up(aws, "gpu_spot")
        aws.provider.terminate_nodes(aws.provider.non_terminated_nodes({}))
        assert {"ec2:RunInstances", "ec2:CreateTags", "ec2:TerminateInstances"} <= aws.calls
        assert [call for call in aws.calls if not any(fnmatchcase(call, action) for action in allowed)] == []
