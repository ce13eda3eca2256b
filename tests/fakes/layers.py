"""Layers that take a known time, or draw a known power from a simulated card."""

from torch import nn

from greenprof._util import clocks


class Draw(nn.Module):
    def __init__(self, nvml, card, watts, seconds):
        super().__init__()
        self.work, self.watts, self.seconds = lambda *load: nvml.work(card, *load), watts, seconds

    def forward(self, x):
        self.work(self.watts, self.seconds)
        return x


class Sleep(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        clocks.current.sleep(self.seconds)
        return x
