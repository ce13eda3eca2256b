"""Operators under their layers."""

import torch
from torch import nn

import greenprof as gp


def test_operators_lie_under_their_layers_in_both_passes_and_inside_scripted_models():
    model = nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Tanh())))
    with gp.profile(ops=True) as run:
        model(torch.ones(2, 8)).sum().backward()
    found = set(run.ops[["layer", "op", "phase"]].itertuples(index=False, name=None))
    assert found >= {("0", "aten::addmm", "forward"), ("0", "aten::mm", "backward"), ("1", "aten::tanh", "forward")}
    assert (None, "aten::sum", "other") in found
    assert "aten::addmm" in run.to_markdown()


def test_operators_yield_to_a_profiler_that_is_running():
    with torch.profiler.profile() as outer, gp.profile(ops=True) as run:
        torch.ones(1).neg()
    assert "already running" in run.notes[0]
    assert "aten::neg" in [event.name for event in outer.events()]
