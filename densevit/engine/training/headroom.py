"""How much larger a batch the GPU can take."""

import torch
from mmengine.dist import all_reduce

from densevit.engine.batches.workers import Batch
from densevit.engine.step import TrainStep

# The rest is for fragmentation, cuDNN's workspace and validation.
USABLE = 0.7


def batches_that_fit(step: TrainStep, batch: Batch) -> float:
    """Measures one pass, and leaves the model as it was. The least of all processes."""
    statistics = step.statistics.read()
    for _ in range(2):  # the first pass also holds cuDNN's search, and allocates the gradients
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        step.accumulate([batch])
    needed = torch.cuda.max_memory_allocated() - held
    step.optimizer.zero_grad()
    step.statistics.write(statistics)
    moments = 2 * sum(parameter.nbytes for parameter in step.model.parameters())
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - held - moments
    count = torch.tensor(USABLE * free / needed)
    all_reduce(count, "min")
    return count.item()
