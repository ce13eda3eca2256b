"""Backward passes and phases."""

import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import greenprof as gp
from tests.fakes.layers import Sleep
from tests.support.basics import by_layer
from tests.support.torch_features import needs_saved_tensors

PHASES = ("forward_s", "backward_s", "optimizer_s", "data_s", "other_s")


class Delay(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seconds):
        context.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds)
        return gradient, None


class SlowBackward(Sleep):
    def forward(self, x):
        return Delay.apply(x, self.seconds)


class Block(nn.Module):
    """Its own slow step lies between two children."""

    def __init__(self):
        super().__init__()
        self.frozen, self.first = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.relu, self.slow = nn.ReLU(inplace=True), SlowBackward(0.2)

    def forward(self, x):
        return self.slow(Delay.apply(self.relu(self.first(self.frozen(x))), 0.1))


def autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x),
        autocast,
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
    ],
    ids=["plain", "autocast", "checkpoint", "reentrant checkpoint"],
)
def test_backward_time_goes_to_its_layer_and_gradients_are_unchanged(call):
    model = Block()
    call(model, torch.ones(2, 4)).sum().backward()
    expected, model.first.weight.grad = model.first.weight.grad, None
    with gp.profile() as run:
        Delay.apply(call(model, torch.ones(2, 4)).sum(), 0.1).backward()
    backward = by_layer(run).backward_s
    assert backward["slow"] >= 0.2 > backward[""] >= 0.1 > backward["first"] > 0
    assert run.backward_s >= backward.sum() + 0.1  # the loss belongs to no layer
    assert torch.equal(model.first.weight.grad, expected)


def test_several_passes_add_up_frozen_layers_have_none_and_no_hook_stays():
    model = Block()
    with gp.profile() as run:
        loss = model(torch.ones(2, 4)).sum()
        for _ in range(2):
            torch.autograd.grad(loss, model.first.weight, retain_graph=True)
    assert by_layer(run).backward_s["slow"] >= 0.4
    assert by_layer(run).backward_s["frozen"] == 0
    assert not loss.grad_fn.register_prehook(print).hooks_dict_ref().keys() - {
        torch.utils.hooks.RemovableHandle.next_id - 1
    }


@needs_saved_tensors
def test_saved_bytes_are_what_saved_tensor_hooks_see():
    model, batch = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4), nn.Tanh()), torch.ones(5, 8)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes * (len(t) == 5)), lambda t: t):
        model(batch)
    with gp.profile() as run:
        model(batch)
    assert list(run.layers.saved_bytes[1:]) == [size for size in sizes if size] == [160, 640, 640, 80]


def test_a_training_step_splits_into_parts_that_add_up():
    model = nn.Sequential(nn.Linear(4, 4), Sleep(0.02), SlowBackward(0.04))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(range(2), collate_fn=lambda _: (time.sleep(0.2), torch.ones(1, 4))[1])
    with gp.profile() as run:
        for batch in loader:
            optimizer.step(lambda batch=batch: (time.sleep(0.03), model(batch).sum().backward()))
            time.sleep(0.01)
    parts = [getattr(run, phase) for phase in PHASES]
    assert all(part >= least for part, least in zip(parts, [0.04, 0.08, 0, 0.4, 0.08], strict=True))
    assert sum(parts) == pytest.approx(run.wall_s)
    assert run.advice.finding[0] == "The model waits for data"
