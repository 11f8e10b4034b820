import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import raysample as rs

MIB = 2**20


def wide(columns):
    return {"id": columns["id"], "x": np.repeat(columns["id"][:, None], 2**11, axis=1)}


def noisy(columns):
    return {"x": np.random.default_rng().random((len(columns["id"]), 2**11))}


@pytest.mark.chaos
def test_a_dataset_larger_than_any_node_outlives_its_node_unless_it_is_random(no_cluster):
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 5}
    head = {"num_cpus": 0, "object_store_memory": 80 * MIB, "include_dashboard": False, "_system_config": checks}
    cluster = Cluster(initialize_head=True, shutdown_at_exit=False, head_node_args=head)
    try:
        node = cluster.add_node(num_cpus=1, object_store_memory=80 * MIB)
        ray.init(address=cluster.address)
        large = ray.data.range(7000, override_num_blocks=14).map_batches(wide)  # 109 MiB
        steady = rs.BlockShuffle(large, lanes=2, window=2, block_rows=100, cache_bytes=16 * MIB)
        random = rs.BlockShuffle(ray.data.range(200, override_num_blocks=1).map_batches(noisy), block_rows=100)
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=1, object_store_memory=80 * MIB)

        loader, seen = rs.Loader(rs.Plan(steady, 200)), []
        for batch in loader:
            assert batch["x"][:, -1].tolist() == loader.step.index.tolist()
            seen += batch["id"].tolist()
        assert sorted(seen) == list(range(7000))
        with pytest.raises(RuntimeError, match="recomputed them with other values"):
            next(iter(rs.Loader(rs.Plan(random, 8))))
    finally:
        ray.shutdown()
        cluster.shutdown()
