"""Runs a `Trainer`'s evaluation over a loader, so that each row counts once on any number of ranks."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from transformers import EvalPrediction, Trainer

from raysample._checks import is_instance
from raysample.hf.micro_batches import MicroBatch, MicroBatches, own_means
from raysample.order.orders import InOrder
from raysample.plan.plan import Plan


def is_plan_or_shard(data: Any) -> bool:
    return isinstance(data, Plan) or is_instance(data, "raysample.train.shard", "Shard")


class EvalPass:
    """The Trainer's dataloader for one evaluation. It knows which of the rows that the Trainer gathers are real."""

    current: MicroBatch

    def __init__(self, batches: MicroBatches, accelerator: Any) -> None:
        self.batches, self._accelerator = batches, accelerator
        self._drawn: list[Any] = []
        """The row and the source of all ranks' real samples, in the order in which they are gathered."""
        self._sums = np.zeros(2)

    def __len__(self) -> int:
        return len(self.batches.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for micro_batch in self.batches:
            self.current, step = micro_batch, micro_batch.step
            own = torch.from_numpy(np.stack([step.index, step.source], axis=1)[step.mask])
            self._drawn.append(self._joined(own.to(self._accelerator.device)).cpu().numpy())
            yield self.current.inputs

    @property
    def samples(self) -> int:
        return sum(map(len, self._drawn))

    def add_loss(self, loss: torch.Tensor) -> None:
        if targets := int(self.current.targets):
            self._sums += [loss.item() * targets, targets]

    def mean_loss(self) -> float:
        total, targets = np.sum(gather_object([self._sums]), axis=0)
        return float(total / targets) if targets else math.nan

    def gather(self, tensors: Any) -> Any:
        """The real rows of all ranks."""
        return recursively_apply(
            lambda each: self._joined((each if each.ndim else each[None])[: self.current.rows]), tensors
        )

    def _joined(self, own: torch.Tensor) -> torch.Tensor:
        if self._accelerator.num_processes == 1:
            return own
        sizes = self._accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        most = max(*sizes, 1)
        parts = self._accelerator.gather(torch.cat([own, own.new_zeros(most - len(own), *own.shape[1:])])).split(most)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def in_order(self, arrays: Any) -> Any:
        """Arrays with an entry for each sample, in the order of the sources and their rows. Packed rows have none."""
        order = np.lexsort(np.concatenate(self._drawn).T)

        def is_by_sample(value: Any) -> bool:
            return not self.batches.is_packed and isinstance(value, np.ndarray) and len(value) == len(order)

        is_in_order = np.array_equal(order, np.arange(len(order)))
        return arrays if is_in_order else recursively_apply(lambda array: array[order], arrays, test_type=is_by_sample)


class PlanEvaluation(Trainer):  # type: ignore[misc]
    """The Trainer's own loss is a mean of batches' means, some of which hold rows that it has repeated."""

    eval_dataset: Any
    compute_metrics: Any
    _eval_arguments: Mapping[str, Any]
    _eval_pass: EvalPass | None = None

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        if not any(map(is_plan_or_shard, eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset])):
            return super().evaluate(eval_dataset, *arguments, **options)
        before, self.eval_dataset = self.eval_dataset, eval_dataset  # As an argument, TRL would try to tokenize it.
        try:
            return super().evaluate(None, *arguments, **options)
        finally:
            self.eval_dataset = before

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        found = self._pass_over(self.eval_dataset[data] if isinstance(data, str) else data)
        return super().get_eval_dataloader(eval_dataset) if found is None else found

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        found = self._pass_over(test_dataset)
        return super().get_test_dataloader(test_dataset) if found is None else found

    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        loop = partial(super().evaluation_loop, dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        if not isinstance(dataloader, EvalPass):
            return loop()
        compute_metrics, self._eval_pass, self.gather_function = self.compute_metrics, dataloader, dataloader.gather
        self.compute_metrics = compute_metrics and partial(_metrics, compute_metrics, dataloader)
        try:
            with own_means(self.args):
                output = loop()
        finally:
            self.compute_metrics, self._eval_pass = compute_metrics, None
            dataloader.batches.loader.close()
        if (name := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[name] = dataloader.mean_loss()
        predictions, labels = dataloader.in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels, num_samples=dataloader.samples)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        loss, logits, labels = super().prediction_step(*arguments, **options)
        if self._eval_pass is not None and loss is not None:
            self._eval_pass.add_loss(loss)
        return loss, logits, labels

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if self._eval_pass is None:
            return super()._get_num_items_in_batch(batch_samples, device)
        return self._eval_pass.current.targets.clamp(min=1)

    def _pass_over(self, data: Any) -> EvalPass | None:
        """None for data that can only be iterated over, which the Trainer is left to split."""
        rows, given = self.args.per_device_eval_batch_size, self._eval_arguments
        if not is_plan_or_shard(data):
            is_stream = isinstance(data, torch.utils.data.IterableDataset)
            if is_stream or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
                return None
            data, given = Plan(InOrder(data), rows * self.args.world_size), {}
        return EvalPass(MicroBatches(self, data, given, micro_batch=rows, resume=False), self.accelerator)


def _metrics(compute_metrics: Any, one_pass: EvalPass, found: Any, **options: Any) -> Any:
    if "compute_result" in options:  # Under batch_eval_metrics. The Trainer asks Accelerate, which has no loader.
        return compute_metrics(found, compute_result=one_pass.current.step.ends_epoch)
    return compute_metrics(
        EvalPrediction(*one_pass.in_order((found.predictions, found.label_ids, found.inputs, found.losses)))
    )
