"""Plans under Ray Train: the coordinator, its journal and the shards of the workers."""
