"""Well-known samplers, ported index for index. They need torch, and run with or without Ray."""

from raysample.samplers.deepdeblur import DistributedEvalSampler
from raysample.samplers.icefall import LmDataset, LmDatasetCollate, sort_by_length
from raysample.samplers.nemo import ConcatDataset
from raysample.samplers.spark import DistInfiniteBatchSampler, worker_init_fn
from raysample.samplers.timm import MultiEpochsDataLoader
from raysample.samplers.uniperceiver import (
    DistributedSampler,
    NaiveSampler,
    NodeDistributedEpochSampler,
    NodeDistributedSampler,
    TrainingSampler,
)

__all__ = [
    "ConcatDataset",
    "DistInfiniteBatchSampler",
    "DistributedEvalSampler",
    "DistributedSampler",
    "LmDataset",
    "LmDatasetCollate",
    "MultiEpochsDataLoader",
    "NaiveSampler",
    "NodeDistributedEpochSampler",
    "NodeDistributedSampler",
    "TrainingSampler",
    "sort_by_length",
    "worker_init_fn",
]
