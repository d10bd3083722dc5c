"""For a process of its own, which a fault here kills. See runtimes/test_sessions.py."""

import gc
import signal

import numpy as np

from densevit.runtimes import sessions
from densevit.runtimes.libraries import library

RELU = '<ir_version: 9, opset_import: ["": 18]> relu (float[2] images) => (float[2] y) { y = Relu(images) }'


def release_two_sessions_and_take_a_signal():
    graph = library("onnx").parser.parse_model(RELU).SerializeToString()
    started = [sessions.start(sessions.OPENVINO, graph) for _ in range(2)]
    while started:
        assert started.pop(0)(np.float32([-1, 2]))["y"].tolist() == [0, 2]
        gc.collect()
    received = []
    signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    signal.raise_signal(signal.SIGUSR1)
    assert received == [signal.SIGUSR1]
