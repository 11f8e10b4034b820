import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.helpers import ROOT


@pytest.fixture
def config():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_ray_accepts_it(config):
    prepared = prepare_config(config)
    validate_config(prepared)
    with pytest.raises(Exception, match="max_worker'"):
        validate_config(prepared | {"max_worker": 1})


def test_the_head_is_on_demand_and_the_gpus_are_spot_from_zero(config):
    types = config["available_node_types"]
    head = types.pop(config["head_node_type"])
    assert "GPU" not in head["resources"]
    assert "InstanceMarketOptions" not in head["node_config"]
    (worker,) = types.values()
    assert (worker["min_workers"], worker["resources"]["GPU"]) == (0, 1)
    assert worker["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"


def test_its_images_have_the_tested_ray(config):
    (version,) = (line[5:] for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("ray=="))
    assert all(f":{version}-" in config["docker"][image] for image in ("head_image", "worker_image"))
