"""Backward passes, phases, lines, operators, sampling, traces, rooflines and merged runs."""

import json
import os
import pickle
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import greenprof as gp
from tests.support.basics import MIB, by_domain, by_layer, linux_only, run_python
from tests.test_compare import Sleep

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
    assert all(part >= least for part, least in zip(parts, [0.04, 0.08, 0.06, 0.4, 0.02], strict=True))
    assert sum(parts) == pytest.approx(run.wall_s)
    assert run.advice.finding[0] == "The model waits for data"


@linux_only
def test_lines_get_time_and_memory_without_a_trace_function():
    tracer = sys.gettrace()
    with gp.profile() as run:
        kept = b"x" * (200 * MIB)
        assert sys.gettrace() is tracer

        for _ in range(12):  # samples are far apart just after a busy line, and can miss a whole sleep
            time.sleep(0.05)
            time.sleep(0.15)
    del kept
    lines = run.lines.set_index(run.lines.source.str.strip())
    assert (len(lines), lines.wall_s.sum()) == (6, pytest.approx(run.wall_s))
    assert lines.wall_s["time.sleep(0.15)"] == pytest.approx(3 * lines.wall_s["time.sleep(0.05)"], rel=0.3)
    assert lines.rss_growth_bytes.iloc[0] == pytest.approx(200 * MIB, rel=0.05)


def test_a_decorated_function_has_lines():
    @gp.profile
    def decorated():
        time.sleep(0.1)

    decorated()
    assert gp.runs("decorated").lines.nlargest(1, "wall_s").source.item().strip() == "time.sleep(0.1)"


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


# In a fresh process, since sampling stays off once anything has been compiled.
SAMPLED = """
    import threading, time, torch, greenprof as gp
    from torch import nn
    class Sleep(nn.Module):
        def forward(self, x):
            time.sleep(0.3)
    mlp = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    late, x, original = Sleep(), torch.ones(1, 8), nn.Module.__call__
    hooked = []
    mlp[1].register_forward_hook(lambda *_: hooked.append(1))
    with gp.profile(layers={layers!r}) as run:
        for step in range(30_000):
            {step}
            if step == 20_000:
                {interlude}
    assert nn.Module.__call__ is original and not nn.modules.module._global_forward_hooks
    assert len(hooked) == 30_000
    run.save({path!r})
"""


@pytest.mark.parametrize(
    ("layers", "step", "interlude"),
    [
        (True, "mlp(x)", "late(x)"),
        ("exact", "mlp(x)", "late(x)"),
        (True, "mlp(x).sum().backward()", "late(x)"),
        (True, "mlp(x)", "t = threading.Thread(target=late, args=[x]); t.start(); t.join()"),
        (True, "mlp(x)", "gp.profile(lambda: late(x))()"),
    ],
    ids=["sampled", "exact", "training", "another thread", "an inner profile"],
)
def test_sampling_keeps_calls_exact_and_misses_no_model(layers, step, interlude, tmp_path):
    run_python(SAMPLED.format(layers=layers, step=step, interlude=interlude, path=str(tmp_path / "run.json")))
    run = gp.load(tmp_path / "run.json")
    mlp, late = run.layers[run.layers.model == "mlp"], run.layers[run.layers.type == "Sleep"]
    assert (run.traced_share < 1) == ("scaled up" in repr(run)) == (layers is True)
    assert (list(mlp.calls), mlp.macs.sum(), late.calls.item()) == ([30_000] * 4, 30_000 * 80, 1)
    assert late.self_s.item() >= 0.3
    assert run.layers.self_s.sum() + run.outside_s == pytest.approx(run.wall_s, rel=0.1)
    assert "backward" not in step or 0.3 * run.backward_s < mlp.backward_s.sum() < run.backward_s
    assert len(run.to_trace()) < 1_000_000


def test_the_trace_has_nested_layers_threads_and_counters(powercap):
    model = nn.Sequential(Sleep(0.1), nn.ReLU())
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}), gp.profile() as run:
        model(torch.ones(1))
        thread = threading.Thread(target=model[1], args=[torch.ones(1)])
        thread.start()
        thread.join()
    sent = pickle.loads(pickle.dumps(run))  # as between ranks, and before its spans have been read
    assert sent.to_trace() == run.to_trace()
    events = json.loads(run.to_trace())["traceEvents"]
    _, outer, sleep, _, threaded = (event for event in events if event["ph"] == "X")
    assert (
        outer["ts"] <= sleep["ts"] <= sleep["ts"] + 100_000 <= sleep["ts"] + sleep["dur"] <= outer["ts"] + outer["dur"]
    )
    assert threaded["tid"] != outer["tid"]
    assert {event["name"] for event in events if event["ph"] == "C"} >= {"package-0 Power (W)", "Memory (RSS) (B)"}


def test_the_roofline_says_what_bounds_each_layer():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Flatten(0), nn.AdaptiveAvgPool1d(1), nn.Tanh())
    model[2] = nn.Unflatten(0, (1, -1))
    model.insert(3, nn.Flatten(1))
    result = gp.benchmark(model, (1024, 1024), iterations=1, roofline=True)
    assert list(by_layer(result).bound[["0", "1", "5"]]) == ["compute", "memory", "python"]
    assert "Roofline" in result.to_html()


RANK = """
import sys, time, torch, torch.distributed as dist, greenprof as gp
from pathlib import Path
rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
with gp.profile("step", items=8) as run:
    model(torch.ones(8, 4)).sum().backward()
    if rank == 0:
        Path(sys.argv[3]).write_text("11000000")
    time.sleep(0.1)
    dist.barrier()
run.save(folder / f"rank{rank}.json")
dist.destroy_process_group()
"""


@linux_only
def test_two_gloo_ranks_merge_and_share_one_sensor(powercap, tmp_path):
    counter = powercap.zone("intel-rapl:0", "package-0").folder / "energy_uj"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(n), tmp_path, counter], env=environment) for n in (0, 1)]
    assert [process.wait(200) for process in ranks] == [0, 0]
    second, first = runs = [gp.load(tmp_path / f"rank{n}.json") for n in (1, 0)]
    merged = gp.merge(runs)
    assert (first.energy_j, second.energy_j, merged.energy_j, merged.energy_per_item_j) == (10, 10, 10, 10 / 16)
    assert list(merged.ranks.wall_s) == [first.wall_s, second.wall_s]
    assert (merged.cpu_s, set(merged.layers["rank"])) == (first.cpu_s + second.cpu_s, {0, 1})
    second.system["host"] = "another"
    assert gp.merge(runs).energy_j == 20


def test_ranks_that_each_call_their_card_gpu0_are_both_counted(nvml, monkeypatch):
    nvml.add(watts=100), nvml.add(watts=300)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with gp.profile() as first:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        with gp.profile() as second:
            time.sleep(0.5)
    merged = gp.merge([first, second])
    assert merged.energy_j == first.energy_j + second.energy_j
    assert by_domain(merged).index.is_unique
