"""Layers that move a clock of their own and keep their own sums, so that a profile can be held to them exactly."""

import torch
from torch import nn

import greenprof as gp
from greenprof._util.clocks import Clock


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


class TimedOptimizer(torch.optim.Optimizer):
    """Its step takes `cost`, after the step of any optimizer that it wraps."""

    def __init__(self, clock, cost, inner=None):
        super().__init__([nn.Parameter(torch.ones(1))], {})
        self.clock, self.cost, self.inner = clock, cost, inner

    def step(self, closure=None):
        if closure:
            closure()
        if self.inner:
            self.inner.step()
        self.clock.sleep(self.cost)


def marked_run(clock, walls_s, *, before_s=0, after_s=0):
    """A run of steps that take these times."""
    with gp.profile() as run:
        clock.sleep(before_s)
        for wall_s in walls_s:
            clock.sleep(wall_s)
            gp.step()
        clock.sleep(after_s)
    return run
