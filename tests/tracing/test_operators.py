"""Operators under their layers."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import greenprof as gp
from tests.support.basics import ROOT, run_python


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


def test_operators_have_the_runs_phases():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    with gp.profile(ops=True) as run:
        for x in torch.utils.data.DataLoader(torch.ones(2, 2), batch_size=2):
            optimizer.step(lambda x=x: model(x).sum().backward())
    found = set(run.ops[["op", "phase"]].itertuples(index=False, name=None))
    assert found >= {("aten::stack", "data"), ("aten::add_", "optimizer"), ("aten::sum", "other")}
    assert ("aten::addmm", "forward") in found


@pytest.mark.slow
def test_the_profiler_prints_nothing_and_starts_no_cuda():
    printed = run_python("""
        import os, torch, greenprof as gp
        os.dup2(1, 2)
        torch.cuda.is_available = lambda: True
        asked, profile = [], torch.profiler.profile
        torch.profiler.profile = lambda activities: asked.extend(activities) or profile(activities=activities[:1])
        model, x = torch.nn.Sequential(torch.nn.ReLU()), torch.ones(1)
        with gp.profile(ops=True) as run:
            for _ in range(100):
                model(x)
        print([kind.name for kind in asked], len(run.ops) > 0)
    """)
    assert printed == "['CPU'] True"


def test_recording_operators_leaves_the_environment_alone(monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    with gp.profile(ops=True):
        assert "KINETO_LOG_LEVEL" not in os.environ


def test_operators_that_another_profiler_took_are_noted():
    with gp.profile(ops=True) as run, torch.profiler.profile():
        torch.ones(1).relu()
    assert any("torch.profiler was used inside the block" in note for note in run.notes)


def test_a_long_block_keeps_only_its_first_operators_and_says_so(monkeypatch):
    monkeypatch.setattr("greenprof.tracing.operators.MOST_CALLS", 10)
    model = torch.nn.ReLU()
    with gp.profile(ops=True) as run:
        for _ in range(25):
            model(torch.ones(1))
    assert (run.ops.set_index("op").calls["aten::relu"], run.layers.calls[0]) == (10, 25)
    assert any("first 10 module calls" in note for note in run.notes)


@pytest.mark.parametrize("option", ["memory", "roofline"])
def test_watching_operators_keeps_conjugate_views_and_autocast(option):
    @torch.library.custom_op(f"greenprof_tests::square_{option}", mutates_args=())
    def square(matrix: torch.Tensor) -> torch.Tensor:
        return matrix @ matrix

    matrix = torch.randn(5, 5, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))
    with gp.profile(**{option: True}):
        inverse = torch.linalg.pinv(matrix)
        with torch.autocast("cpu"):
            squared = square(matrix.real)
    torch.testing.assert_close(inverse @ matrix, torch.eye(5, dtype=torch.cfloat), atol=1e-3, rtol=0)
    assert squared.dtype == torch.bfloat16


@pytest.mark.slow
def test_watching_operators_changes_no_result_of_torchs_own_samples():
    command = [sys.executable, "-m", "tests.support.operator_samples", "2"]
    *differences, checked = subprocess.check_output(command, text=True, cwd=ROOT).splitlines()
    assert differences == [] and int(checked) > 5000


@pytest.mark.parametrize("option", ["memory", "roofline"])
def test_watching_operators_lets_a_model_be_copied_and_exported(option):
    model, batch = nn.Linear(2, 2), torch.ones(2)
    with gp.profile(**{option: True}):
        doubled = copy.deepcopy(model)
        for weight in doubled.parameters():
            weight.data.mul_(2)
        exported = torch.export.export(model, (batch,)).module()
    assert torch.equal(doubled(batch), 2 * model(batch)) and torch.equal(exported(batch), model(batch))


def test_watching_operators_keeps_the_type_of_a_sampling_grid_under_autocast():
    with torch.autocast("cpu"):
        expected = nn.functional.affine_grid(torch.ones(1, 2, 3), [1, 1, 3, 3], align_corners=False)
        with gp.profile(memory=True):
            grid = nn.functional.affine_grid(torch.ones(1, 2, 3), [1, 1, 3, 3], align_corners=False)
    torch.testing.assert_close(grid, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_watching_operators_lets_a_branch_through():
    with gp.profile(memory=True):
        result = torch.cond(torch.tensor(True), lambda x: x + 1, lambda x: x - 1, (torch.ones(1),))
    assert result.item() == 2
