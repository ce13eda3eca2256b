"""Sampling: how calls are scaled up, on a clock that only the test's modules move, and what it leaves unchanged."""

import contextlib

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.tracing import backward, gate, layers
from tests.support.basics import by_layer, run_python

MS = 1e-3


class Clock:
    now = 0.0


class Timed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seconds):
        context.seconds = seconds
        Clock.now += seconds
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        Clock.now += 2 * context.seconds
        return gradient, None


class Step(nn.Module):
    """Its first call takes `warm_up_s` longer. Backward takes twice as long as forward."""

    def __init__(self, seconds, warm_up_s=0.0):
        super().__init__()
        self.seconds, self.warm_up_s = seconds, warm_up_s

    def forward(self, x):
        seconds, self.warm_up_s = self.seconds + self.warm_up_s, 0.0
        return Timed.apply(x, seconds)


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    for module in (layers, gate, backward):
        monkeypatch.setattr(module, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(layers.LayerTracer, "_call_cost_s", 0.2 * MS)
    monkeypatch.setattr(gate, "is_safe", lambda torch: True)  # other tests have compiled models


def test_a_slow_first_call_counts_once():
    model, x = nn.Sequential(Step(2 * MS, warm_up_s=1), Step(6 * MS)), torch.ones(1, requires_grad=True)
    with gp.profile() as run:
        for _ in range(500):
            model(x).backward()
    assert run.traced_share < 0.2
    assert list(run.layers.calls) == [500] * 3
    assert list(run.layers.self_s) == pytest.approx([0, 1 + 1, 3], abs=1e-6)
    assert list(run.layers.total_s) == pytest.approx([5, 2, 3])
    assert list(run.layers.backward_s) == pytest.approx([0, 4, 6])


def test_a_long_prompt_and_a_layer_that_runs_only_at_first_count_once():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.prefill, self.step, self.head = Step(0.1), Step(4 * MS), nn.Linear(4, 8)

        def forward(self, x):
            return self.head(self.step(self.step(self.prefill(x) if len(x) > 1 else x)))

    model = Decoder()
    with gp.profile() as run:
        for tokens in [1000] + [1] * 499:
            model(torch.ones(tokens, 4))
    table = by_layer(run)
    assert run.traced_share < 0.1
    assert list(table.calls) == [500, 1, 1000, 500]
    assert list(table.self_s) == pytest.approx([0, 0.1, 4, 0], abs=1e-6)
    assert table.macs["head"] == (1000 + 499) * 4 * 8


def test_a_model_that_joins_late_and_shares_a_layer_has_its_own_first_call():
    encoder, x = nn.Sequential(Step(2 * MS), Step(6 * MS)), torch.ones(1)
    model = nn.Sequential(encoder, Step(4 * MS, warm_up_s=1))
    with gp.profile() as run:
        for called in [encoder] * 200 + [model] * 300:
            called(x)
    table = by_layer(run)
    assert run.traced_share < 0.2
    assert list(table.calls) == [300, 500, 500, 500, 300]
    assert list(table.self_s) == pytest.approx([0, 0, 1, 3, 1 + 1.2], abs=1e-6)


def test_a_models_first_three_calls_are_traced():
    model = nn.Sequential(*(Step(MS) for _ in range(100)))
    with gp.profile() as run:
        for _ in range(10):
            model(torch.ones(1))
    assert run.traced_share == pytest.approx(3 / 10)


def test_sampled_calls_keep_hooks_errors_and_keywords():
    class Picky(nn.Module):
        def forward(self, x, *, module):  # a keyword with the name of one of the gate's own arguments
            if module:
                raise KeyboardInterrupt
            return x

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.hooked, self.picky = nn.Sequential(Step(MS)), Picky()

        def forward(self, x, fail):
            return self.picky(self.hooked(x), module=fail)

    def slow_hook(module, args, output):
        Clock.now += 2 * MS
        return output + 1

    model, outputs = Model(), []
    model.hooked.register_forward_hook(slow_hook)
    with gp.profile() as run:
        for number in range(1000):
            with contextlib.suppress(KeyboardInterrupt):
                outputs.append(model(torch.ones(1), fail=number > 100 and number % 2).item())
    assert run.traced_share < 0.2
    assert outputs == [2] * 550
    assert list(run.layers.calls) == [1000] * 4
    assert list(run.layers.self_s) == pytest.approx([2, 0, 1, 0], abs=1e-6)  # a hook's time is its caller's


@pytest.mark.parametrize("calls", [1, 2000], ids=["under the hooks", "under the gate"])
@pytest.mark.slow
def test_export_and_compile_make_the_graphs_that_they_make_unprofiled(calls):
    printed = run_python(f"""
        import contextlib, sys, torch, greenprof as gp
        from torch import nn
        from torch.export import export
        class Broken(nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                torch._dynamo.graph_break()
                return x + 1
        x, original = torch.ones(2, 4), nn.Module.__call__
        for block in (gp.profile, contextlib.nullcontext):
            model, graphs = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), []
            with block() as run:
                for _ in range({calls}):
                    model(x)
                assert not run or (nn.Module.__call__ is original) == ({calls} == 1)
                program = export(model, (x,), strict=True)
                model(x)
                torch._dynamo.reset()
                record = lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph
                torch.compile(nn.Sequential(Broken(4, 4), Broken(4, 4)), backend=record)(x)
            assert not run or run.layers.calls[0] == {calls} + 1
            print(len(program.graph.nodes), graphs)
        assert not any("greenprof" in type(finder).__module__ for finder in sys.meta_path)
    """)
    profiled, bare = printed.splitlines()
    assert profiled == bare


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
@pytest.mark.slow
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
