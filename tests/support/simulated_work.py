"""Layers that move a clock of their own and keep their own sums, so that a profile can be held to them exactly."""

import torch
from torch import nn

from greenprof.clocks import Clock


class WorkClock(Clock):
    """It moves only when work says so. Background threads are left to wait in real time."""

    def __init__(self):
        self.time = 1.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(context, x, layer, backward_s):
        context.layer, context.backward_s = layer, backward_s
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.layer.clock.sleep(context.backward_s)
        context.layer.backward_s += context.backward_s
        return gradient, None, None


class Timed(nn.Module):
    """Takes `cost` forward and twice that backward, then calls its parts. A cost may be a function of the input."""

    def __init__(self, clock, cost, *parts):
        super().__init__()
        self.clock, self.cost, self.parts = clock, cost, nn.ModuleList(parts)
        self.calls, self.self_s, self.backward_s = 0, 0.0, 0.0

    def spend(self, x):
        seconds = self.cost(x) if callable(self.cost) else self.cost
        self.calls += 1
        self.self_s += seconds
        self.clock.sleep(seconds)
        return _Spend.apply(x, self, 2 * seconds)

    def forward(self, x):
        x = self.spend(x)
        for part in self.parts:
            x = part(x)
        return x


def batch(size=1):
    return torch.ones(size, 4, requires_grad=True)
