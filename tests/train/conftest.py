import pytest
import ray
from ray.cluster_utils import Cluster

from tests.train.processes import STORE


@pytest.fixture
def nodes(monkeypatch):
    """A head without CPUs, which notices a dead node within seconds."""
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "40")
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 5}
    head = {"num_cpus": 0, "object_store_memory": STORE, "_system_config": checks}
    cluster = Cluster(initialize_head=True, shutdown_at_exit=False, head_node_args=head)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()
