"""Checks jobs/kuberay.yaml without Kubernetes."""

import os
import shlex

import jsonschema
import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from raysample.storage import cache_folder
from tests.helpers import ROOT
from tests.recipes import PYTHON_AND_RAY, RAY_VERSION, commands, documents, job_arguments

ACCOUNT, JOB = documents("jobs/kuberay.yaml")
CLUSTER = JOB["spec"]["rayClusterSpec"]
GROUPS = {"head": CLUSTER["headGroupSpec"]} | {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}


@pytest.fixture(params=GROUPS)
def pod(request):
    return GROUPS[request.param]["template"]["spec"]


@pytest.fixture
def node_types():
    """As Ray's autoscaler reads them, and checks them against its schema."""
    resource = {"metadata": {"name": "cluster", "namespace": "default"}, "spec": CLUSTER}
    return _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]


def volume_at(pod, path):
    (name,) = (mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == path)
    (volume,) = (volume for volume in pod["volumes"] if volume["name"] == name)
    return volume["emptyDir"]


def variables(pod):
    return {variable["name"]: variable["value"] for variable in pod["containers"][0]["env"]}


def gibibytes(quantity):
    return int(quantity.removesuffix("Gi"))


def test_the_job_can_use_every_gpu_and_outlives_its_cluster(node_types):
    program, command, *words = shlex.split(JOB["spec"]["entrypoint"])
    arguments, gpu = job_arguments(words), node_types["gpu"]
    assert (program, command, arguments.gpu) == ("raysample", "train", True)
    assert (gpu["min_workers"], gpu["max_workers"] * gpu["resources"]["GPU"]) == (0, max(arguments.workers))
    assert arguments.storage.startswith("s3://")
    assert JOB["spec"]["backoffLimit"] > 0


def test_the_head_takes_no_work(node_types):
    assert node_types["headgroup"]["resources"].keys() == {"CPU", "memory"}
    assert node_types["headgroup"]["resources"]["CPU"] == 0


def test_the_image_has_the_pinned_ray():
    assert f"\nFROM {PYTHON_AND_RAY}-gpu\n" in (ROOT / "jobs/Dockerfile").read_text()
    assert CLUSTER["rayVersion"] == RAY_VERSION


def test_a_pod_has_the_documented_image_and_the_account(pod):
    assert commands("docs/kubernetes.md", "docker", "push") == [["docker", "push", pod["containers"][0]["image"]]]
    assert pod["serviceAccountName"] == ACCOUNT["metadata"]["name"]


def test_a_full_cache_does_not_get_a_pod_evicted(pod):
    (container,) = pod["containers"]
    limit = gibibytes(volume_at(pod, variables(pod)["RAYSAMPLE_CACHE_DIR"])["sizeLimit"])
    assert limit * 2**30 > cache_folder._MOST_BY_DEFAULT
    assert limit <= gibibytes(container["resources"]["requests"]["ephemeral-storage"])


def test_a_pod_has_shared_memory(pod):
    assert volume_at(pod, "/dev/shm") == {"medium": "Memory"}


def test_an_evicted_gpu_pod_drains_before_it_is_killed():
    pod = GROUPS["gpu"]["template"]["spec"]
    assert 30 < int(variables(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < pod["terminationGracePeriodSeconds"]


def closed(schema):
    """Refuses unknown fields, as `kubectl apply` does."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if "properties" in schema:
        properties = {name: closed(field) for name, field in schema["properties"].items()}
        inner |= {"properties": properties, "additionalProperties": False}
    return schema | inner


@pytest.mark.skipif("RAYSAMPLE_TEST_RAYJOB_CRD" not in os.environ, reason="needs KubeRay's ray.io_rayjobs.yaml")
def test_it_fits_the_definition_of_a_ray_job():
    (definition,) = documents(os.environ["RAYSAMPLE_TEST_RAYJOB_CRD"])
    versions = {f"{definition['spec']['group']}/{each['name']}": each for each in definition["spec"]["versions"]}
    validator = jsonschema.Draft4Validator(closed(versions[JOB["apiVersion"]]["schema"]["openAPIV3Schema"]))
    validator.validate(JOB)
    assert not validator.is_valid(JOB | {"spec": JOB["spec"] | {"backofLimit": 1}})
