"""Chooses how many images a training pass takes on a GPU, together with the path that will run it."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from math import inf

import torch
from mmengine.dist import all_gather_object
from torch import nn

from densevit.engine.acceleration.prover import Prover
from densevit.engine.acceleration.workload import FastPath, Workload
from densevit.engine.batches.batch_plan import BatchPlan

# The rest is for fragmentation, cuDNN's workspace and validation.
USABLE = 0.7
# What compiled code is expected to need, of eager code's memory. Its trial measures that.
COMPILED_SHARE = 0.65


def plan_passes(
    base: BatchPlan,
    plans: Sequence[BatchPlan],
    work_for: Callable[[BatchPlan], Workload],
    steps: int,
    compilation: str,
) -> tuple[BatchPlan, FastPath, str]:
    """The first of `plans` that fits, its path, and a line that describes that. All processes agree.

    A pass is run only once those of `base`, the config's own, suggest that it fits.
    """
    prover_for = cache(lambda plan: Prover(work_for(plan), together=True))
    model = prover_for(base).work.model
    room, gradients = _room(model), _trained_bytes(model)

    def expected(plan: BatchPlan, short_of_memory: bool) -> float:
        cost = prover_for(base).eager(short_of_memory)
        return inf if cost.failure else (cost.memory - gradients) * plan.size / base.size + gradients

    def fits(plan: BatchPlan, short_of_memory: bool) -> bool:
        if expected(plan, short_of_memory) > room:
            return False
        cost = prover_for(plan).eager(short_of_memory)
        return not cost.failure and cost.memory <= room

    plan, short = next((each for each in product(plans, (False, True)) if fits(*each)), (plans[-1], True))
    prover, baseline = prover_for(plan), FastPath(short_of_memory=short)

    # Compiled code may take a larger pass, or the same one without recomputing.
    larger = [each for each in plans if each.size > plan.size or (short and each == plan)]
    hopeful = [each for each in larger if COMPILED_SHARE * expected(each, False) <= room]
    if compilation == "auto" and hopeful:
        cost, passes = prover_for(base).eager(), steps * hopeful[0].passes
        seconds, trying = cost.seconds * hopeful[0].size / base.size, prover_for(hopeful[0])
        if trying.may_repay(passes, seconds):
            kernels = trying.kernels(cost.operations, short_of_memory=True)
            if path := trying.compiled(
                FastPath(kernels, "off", True), FastPath(kernels), passes, seconds, room
            ):
                return hopeful[0], path, trying.describe(path)
    path = prover.choose(compilation, steps * plan.passes, baseline, room)
    return plan, path, prover.describe(path)


def _room(model: nn.Module) -> float:
    """The bytes that a pass may take, on the process that has fewest."""
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    moments = 2 * _trained_bytes(model)
    return min(all_gather_object(USABLE * (free - moments)))


def _trained_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
