"""Random models and schedules. The profile must equal what the layers recorded of themselves."""

import random
import threading
from collections import defaultdict
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import greenprof as gp
from greenprof._util import clocks
from tests.support.simulated_work import Timed, WorkClock, batch
from tests.support.torch_features import SHOWS_SAVED_TENSORS


class Node(Timed):
    """It may skip parts, call a helper that it does not hold, call itself, or be slow once in a while."""

    def __init__(self, clock, draw, parts, helper):
        usual_s = draw.randint(1, 5)
        super().__init__(clock, lambda x: len(x) * usual_s * (500 if draw.random() < 0.02 else 1), *parts)
        self.draw, self.helpers, self.recurses = draw, [helper] if helper else [], draw.random() < 0.2
        self.linear = nn.Linear(4, 4) if draw.random() < 0.5 else None
        self.macs = self.largest_bytes = 0

    def forward(self, x, depth=0):
        x = self.spend(x)
        self.largest_bytes = max(self.largest_bytes, x.nbytes)
        if self.linear:
            self.macs += len(x) * 16
            x = self.linear(x)
        for part in [*self.parts, *self.helpers]:
            x = part(x) if self.draw.random() < 0.7 else x
        return self(x, depth + 1) if self.recurses and depth < 2 and self.draw.random() < 0.6 else x


def build(clock, draw):
    """Each node has a class of its own, so its rows can be found by type. Later nodes hold and share earlier ones."""
    nodes = []
    for number in range(draw.randint(1, 9)):
        parts = draw.sample(nodes, min(len(nodes), draw.randint(0, 3)))
        helper = draw.choice(nodes) if nodes and draw.random() < 0.3 else None
        nodes.append(type(f"Node{number}", (Node,), {})(clock, draw, parts, helper))
    return nodes


def in_thread(function):
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(function()))
    thread.start()
    thread.join()
    return outcome[0]


def run_schedule(clock, draw, nodes):
    """Gives the true forward, backward and other time."""
    truth = defaultdict(float)

    def timed(phase, function):
        began = clock.now()
        outcome = in_thread(function) if draw.random() < 0.2 else function()
        truth[phase] += clock.now() - began
        return outcome

    for _ in range(draw.randint(1, 12)):
        model, x, trains = draw.choice(nodes[-3:]), batch(draw.randint(1, 8)), draw.random() < 0.6
        output = timed("forward", torch.set_grad_enabled(trains)(lambda model=model, x=x: model(x)))
        torch.set_grad_enabled(True)
        if trains:
            timed("backward", lambda output=output: output.backward(torch.ones_like(output)))
        timed("other", lambda: clock.sleep(draw.randint(0, 3)))
    return truth


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_the_profile_equals_what_the_layers_recorded(seed):
    clock, draw = WorkClock(), random.Random(seed)
    nodes = build(clock, draw)
    with mock.patch.object(clocks, "current", clock), gp.profile(energy=False) as run:
        truth = run_schedule(clock, draw, nodes)
    rows = run.records.layers
    notes = [note for note in run.notes if "no optimizer's step" not in note]  # these schedules have no optimizer
    assert [note for note in notes if SHOWS_SAVED_TENSORS or "`saved_bytes`" not in note] == []
    for node in nodes:
        own = [row for row in rows if row.type == type(node).__name__]
        assert sum(row.calls for row in own) == node.calls
        assert sum(row.self_s for row in own) == node.self_s
        assert sum(row.backward_s or 0 for row in own) == node.backward_s
        assert max((row.output_bytes for row in own), default=0) == node.largest_bytes
    assert sum(row.macs for row in rows if row.type == "Linear") == sum(node.macs for node in nodes)
    assert all(row.self_s <= row.total_s <= run.wall_s for row in rows)
    assert len({(row.model, row.layer) for row in rows}) == len(rows)
    phases = [run.forward_s, run.backward_s, run.other_s]
    assert phases == pytest.approx([truth["forward"], truth["backward"], truth["other"]])
