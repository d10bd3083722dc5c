"""Operations whose "kernels" are right, wrong, slow or fatal. A trial's process imports this module."""

import os
import time

import torch
from torch import nn

from densevit.ops import backend


def squared(kernel):
    """An operation named after its kernel. Its torch path dawdles, so that a sound kernel wins."""

    def operation(x):
        if backend.uses_kernel(operation, x):
            return kernel(x)
        time.sleep(0.02)
        return x.square()

    operation.__name__ = kernel.__name__
    return operation


@squared
def right(x):
    return x * x


@squared
def wrong(x):
    return x * x * 1.01


@squared
def wrong_gradient(x):
    return x * x.detach()


@squared
def slow(x):
    time.sleep(0.2)
    return x * x


@squared
def crashing(x):
    os.abort()


@squared
def hanging(x):
    time.sleep(600)


class Toy(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.names, self.norm = names, nn.BatchNorm1d(4)

    def forward(self, x):
        return torch.stack([globals()[name](self.norm(x)) for name in self.names]).sum()

    def extra_repr(self):
        return str(self.names)


def loss(model, batch):
    return model(batch)
