"""The time and memory of a workload's passes."""

from statistics import median

import torch

from densevit.engine.acceleration.verdicts import Verdict
from densevit.engine.acceleration.workload import Workload
from densevit.engine.hardware.timing import time_once


def measure(work: Workload, warmup: int, repeats: int) -> Verdict:
    """Warm-up holds compiling, cuDNN's search and the recording of graphs. Gradients count as memory."""
    on_gpu = work.device.type == "cuda"

    def timed(number: int) -> float:
        work.model.zero_grad()
        return time_once(lambda: work.run(number), work.device)

    held = torch.cuda.memory_allocated() if on_gpu else 0
    first = sum(map(timed, range(warmup)))
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds = median(map(timed, range(repeats)))
    # A CUDA graph's memory is reserved, and a replay allocates none of it.
    peak = max(torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()) if on_gpu else 0
    work.model.zero_grad()
    memory = (peak - held) * (_room_for_larger_images(work, repeats) if work.varying_sizes else 1)
    return Verdict(None, seconds, seconds, max(first - warmup * seconds, 0), round(memory))


def _room_for_larger_images(work: Workload, measured: int) -> float:
    """A wide image and a tall one may come to share a pass, which is then padded to a square."""
    if not work.training:
        return 1
    sizes = [torch.tensor([image.shape[-2:] for image in batch["inputs"]]).amax(0) for batch in work.batches]
    return (torch.stack(sizes).max() ** 2 / torch.stack(sizes[:measured]).prod(1).max()).item()
