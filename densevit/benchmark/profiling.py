"""Where the time of one call goes."""

import os
from collections import Counter
from typing import Any

from torch.autograd import DeviceType, profiler

from densevit.benchmark.operations import Work


def record(work: Work, on_gpu: bool) -> list[Any]:
    """The profiler's raw events in order of their start, with every allocation on a CPU."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with profiler.profile(
        use_device="cuda" if on_gpu else None, profile_memory=not on_gpu, use_kineto=True
    ) as profile:
        work()
    return sorted(profile.kineto_results.events(), key=lambda event: (event.start_ns(), -event.end_ns()))


def top_kernels(events: list[Any], on_gpu: bool, count: int = 12) -> list[dict[str, Any]]:
    """CUDA's kernels, or on a CPU torch's operators, by their own seconds.

    torch's `key_averages` gives the same, but takes longer than a training step does.
    """
    calls: Counter[str] = Counter()
    own: Counter[str] = Counter()
    enclosing: list[Any] = []
    for event in events:
        if event.name() == "[memory]" or (
            on_gpu and (event.device_type() != DeviceType.CUDA or event.is_user_annotation())
        ):
            continue
        calls[event.name()] += 1
        own[event.name()] += event.duration_ns()
        while enclosing and enclosing[-1].end_ns() < event.end_ns():
            enclosing.pop()
        if enclosing and not on_gpu:
            own[enclosing[-1].name()] -= event.duration_ns()
        enclosing.append(event)
    total = own.total() or 1
    return [
        dict(name=name, calls=calls[name], time=ns / 1e9, share=ns / total)
        for name, ns in own.most_common(count)
    ]
