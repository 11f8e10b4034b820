"""Plans that no plan file can describe, as a user's script would have them."""

import random

import torch

import raysample as rs

print("A script may print.")


class DistributedSampler:
    """It has a port's name, and another order. Its epochs get longer."""

    def __init__(self, dataset, rank, world_size, seed):
        self.rows, self.seed, self.epoch = range(rank, len(dataset), world_size), seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.seed + self.epoch).sample(self.rows, min(5 + 3 * self.epoch, len(self.rows))))


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, row):
        print("A dataset may print too.")
        if row == 7:
            raise KeyError("no such photo")
        return torch.zeros(3, 32, 32), torch.tensor(row % 4)


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 9

    def __iter__(self):
        return iter("abcdefghi")


def own(seed=3):
    return rs.Plan(rs.Ported(DistributedSampler, Photos(), ranks=2), 4, seed=seed)


def reseeded():
    return own(4)


def streams(ranks=1):
    return rs.Plan(rs.Ported(rs.samplers.ConcatDataset, {"a": Stream(), "b": Stream()}, ranks=ranks), 4)


def sharded_streams():
    return streams(2)


def fails():
    return {}["plan"]


weighted = rs.Plan(rs.Weighted(rs.source(Photos()).map(repr), range(1, 31)), 5)

if __name__ == "__main__":
    raise AssertionError("This is where it would train.")
