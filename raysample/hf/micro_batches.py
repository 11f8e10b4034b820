"""A loader's batches as a trainer's model takes them, with what each weighs in the loss."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from raysample.hf.arguments import check_packing, is_sft, loader_arguments
from raysample.hf.collators import collate_fn_for, has_packed_rows
from raysample.hf.isolation import PackedInputs, require_isolation
from raysample.loading.loader import Loader
from raysample.loading.step import Step
from raysample.plan.plan import Plan, compiled_of
from raysample.sources.token_batches import IGNORED


class MicroBatch(NamedTuple):
    inputs: dict[str, Any]
    step: Step
    rows: int
    """Of the inputs. 0 for filler."""
    targets: torch.Tensor
    """How many terms the model's loss is a mean of. 0 for filler."""


class MicroBatches:
    """One rank's batches of a shard or a plan, an epoch for each loop."""

    def __init__(self, trainer: Any, data: Any, given: Mapping[str, Any], **arguments: Any) -> None:
        arguments |= loader_arguments(trainer.args, given)
        plan = compiled_of(data if isinstance(data, Plan) else data.loader(resume=False).plan)
        if "collate_fn" not in arguments:
            arguments["collate_fn"] = collate_fn_for(trainer, plan)
        self.loader: Loader = Loader(data, **arguments) if isinstance(data, Plan) else data.loader(**arguments)
        self._trainer, self._is_checked = trainer, False
        self._packed_inputs = PackedInputs(trainer.model) if has_packed_rows(plan) else None
        self._shifts = is_sft(trainer) or trainer._loss_shifts_labels or _predicts_next_token(trainer.model)

    @property
    def is_packed(self) -> bool:
        return self._packed_inputs is not None

    def __iter__(self) -> Iterator[MicroBatch]:
        for batch in self.loader:
            step, inputs = self.loader.step, self._inputs(batch)
            rows = int(step.mask.sum())
            if rows and self.is_packed:
                rows = len(inputs["input_ids"])
            targets = torch.full((), rows, device=self.loader.device)  # `torch.tensor` would wait for the GPU.
            if isinstance(labels := inputs.get("labels"), torch.Tensor):
                if rows:
                    labels = labels[..., 1:] if self._shifts and labels.ndim > 1 else labels
                    targets = inputs.get("shift_labels", labels).ne(IGNORED).sum()
                elif is_sft(self._trainer):  # To keep filler out of its accuracy and entropy.
                    inputs["labels"] = torch.full_like(labels, IGNORED)
            yield MicroBatch(inputs, step, rows, targets)

    def _inputs(self, batch: Any) -> dict[str, Any]:
        if self._packed_inputs is None:
            return dict(batch)
        if not self._is_checked and "position_ids" in batch:  # Only now is a sharded model ready to run.
            check_packing(self._trainer.args, batch["position_ids"].shape[-1])
            require_isolation(self._trainer, self._packed_inputs)
            self._is_checked = True
        return self._packed_inputs(batch)


@contextmanager
def own_means(args: Any) -> Iterator[None]:
    """Have the trainer compute each micro-batch's own mean loss.

    Given the step's number of targets, some models divide by it and others ignore it, and nothing tells which. Given
    the micro-batch's own number, they all agree.
    """
    before, args.average_tokens_across_devices = args.average_tokens_across_devices, False
    try:
        yield
    finally:
        args.average_tokens_across_devices = before


def _predicts_next_token(model: Any) -> bool:
    """The Trainer goes by the name of the model's loss, which GPT-2 does not state."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
