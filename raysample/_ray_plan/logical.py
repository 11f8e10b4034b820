"""The kinds of operator in a logical plan, and the way from a Dataset to its plan and back."""

from typing import Any

import ray.data
from ray.data._internal.logical import operators
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.logical.optimizers import LogicalOptimizer
from ray.data._internal.planner import plan_udf_map_op as planners
from ray.data.block import BlockAccessor

from raysample._ray_plan import versions

ops: Any = operators
"""Their annotations name base classes, which lack most of what is read of them here."""
accessor: Any = BlockAccessor.for_block
PLANNERS: dict[type, Any] = {
    **dict.fromkeys((ops.MapRows, ops.MapBatches, ops.FlatMap), planners.plan_udf_map_op),
    ops.Filter: planners.plan_filter_op,
    ops.Project: planners.plan_project_op,
}
"""The operators that make a block's rows of that block alone."""
IN_MEMORY = (ops.AbstractFrom, ops.InputData)
SHUFFLES = (ops.RandomShuffle, ops.RandomizeBlocks, *versions.BATCH_SHUFFLES)


def optimized(dataset: Any) -> Any:
    """Running a Dataset leaves its plan optimised, so only that form is the same before and after."""
    plan = LogicalPlan(dataset._logical_plan.dag, dataset.context)
    return LogicalOptimizer().optimize(plan).dag


def dataset_of(dataset: Any, operator: Any) -> Any:
    context = dataset.context.copy()
    return ray.data.Dataset(LogicalPlan(operator, context), context, dataset._in_stats)


def only_moves_blocks(operator: Any) -> bool:
    is_plain = isinstance(operator, ops.Repartition) and not (operator.keys or operator.sort)
    return is_plain or isinstance(operator, ops.StreamingRepartition)
