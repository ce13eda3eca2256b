"""A part that fails costs its own figures and leaves a note. The timings stay."""

import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import greenprof as gp
from tests.support.basics import run_python

X = torch.ones(2, 4)


def fail(*args, **kwargs):
    raise ZeroDivisionError("of another version")


@pytest.mark.parametrize(
    ("part", "options"),
    [
        ("energy.update_periods.probe", {}),
        ("energy.summary.measure", {"idle": True}),
        ("benchmarking.benchmark.measure_layers", {"layer_energy": True}),
        ("benchmarking.benchmark.ceilings_of", {"roofline": True}),
        ("analysis.output_error.as_array", {}),
        ("benchmarking.workload.as_array", {}),
        ("runtimes.torch_module._facts_of", {}),
        ("runtimes.module_layers.traced", {}),
    ],
)
def test_a_benchmark(monkeypatch, part, options):
    monkeypatch.setattr(f"greenprof.{part}", fail)
    result = gp.benchmark(nn.Linear(4, 4), X, iterations=3, **options)
    assert result.calls == 3 and "ZeroDivisionError" in " ".join(result.notes)


@pytest.mark.parametrize(
    "part",
    ["energy.update_periods.probe", "analysis.output_error.between", "runtimes.recipes.printed_code.for_module"],
)
def test_an_optimisation(monkeypatch, part):
    monkeypatch.setattr(f"greenprof.{part}", fail)
    result = gp.optimize(nn.Linear(4, 4), X, recipes=["prune"], iterations=3)
    assert list(result.table.status) == ["ok"] * 2 and "ZeroDivisionError" in repr(result)


@pytest.mark.parametrize("part", ["ThreadpoolController", "ThreadpoolController.limit"])
def test_torch_keeps_to_its_threads_without_threadpoolctl(monkeypatch, part):
    monkeypatch.setattr(f"threadpoolctl.{part}", fail)
    seen = set()
    table = gp.sweep(lambda: lambda: seen.add(torch.get_num_threads()), {"threads": [3]}, iterations=2).table
    assert (seen, table.status[0]) == ({3}, "ok") and "ZeroDivisionError" in table.reason[0]


@pytest.mark.parametrize("part", ["psutil.Process.memory_info", "greenprof.memory.references.of_array"])
def test_memory_in_use(monkeypatch, part):
    monkeypatch.setattr(part, fail)
    held = [torch.ones(1000), np.ones(3)]
    result = gp.memory_in_use()
    assert result.table.set_index("holder").bytes["held"] >= held[0].nbytes
    assert "ZeroDivisionError" in " ".join(result.notes)


@pytest.mark.slow
@pytest.mark.parametrize("breaks", ["pass", "import tqdm; tqdm.tqdm.set_postfix_str = tqdm.tqdm.close = None"])
def test_a_terminals_bar_neither_fails_the_work_nor_settles_the_start_method(breaks):
    script = f"""
        import io, multiprocessing, sys, greenprof as gp
        from greenprof._util import progress_bar
        {breaks}
        progress_bar.SHOW_AFTER_S = 0
        sys.stderr = type("Terminal", (io.StringIO,), dict(isatty=lambda self: True))()
        calls = gp.benchmark(int, name="mine", iterations=3).calls
        print(calls, "mine" in sys.stderr.getvalue(), multiprocessing.get_start_method(allow_none=True))
    """
    assert run_python(script) == "3 True None"


@pytest.mark.parametrize("stub", [mock.MagicMock(), types.ModuleType("torch")], ids=["mock", "stub"])
def test_a_mock_of_torch_counts_as_no_torch(stub, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setitem(sys.modules, "torch", stub)
        alone = gp.benchmark(sum, range(9), iterations=3)
        together = gp.compare({"a": int, "b": int}, iterations=3)
    assert alone.median_s > 0 and list(together.table.acceptable) == [True, True]
    assert not any("failed" in note for note in alone.notes + together.notes)
