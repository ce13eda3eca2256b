"""Times on a GPU that queues its work. Each test with the `gpu` fixture also runs on real hardware."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import greenprof as gp
from tests.fakes.cuda import FakeGpu, Kernel, RealGpu
from tests.support.basics import by_layer

MS = 1e-3
ON_HARDWARE = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs an NVIDIA GPU")]


@pytest.fixture
def fake(clock, monkeypatch):
    return FakeGpu(clock, monkeypatch)


@pytest.fixture(params=["fake", pytest.param("real", marks=ON_HARDWARE)])
def gpu(request):
    return request.getfixturevalue("fake") if request.param == "fake" else RealGpu()


def kernels(model):
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Kernel)}


def assert_shares_agree(run, model, column, truth, points=3):
    found = by_layer(run)[column]
    expected = {path: getattr(layer, truth) for path, layer in kernels(model).items()}
    shares = {path: found[path] / found.sum() for path in expected}
    assert shares == pytest.approx({p: s / sum(expected.values()) for p, s in expected.items()}, abs=points / 100)


def test_exact_times_and_phases_are_the_gpus(gpu):
    model = nn.Sequential(Kernel(gpu, 2 * MS), nn.Sequential(Kernel(gpu, 6 * MS, backward_factor=1)))
    with gp.profile(layers="exact") as run:
        for _ in range(50):
            model(gpu.batch()).sum().backward()
    table, near = by_layer(run), lambda seconds: pytest.approx(seconds, rel=gpu.tolerance)
    assert list(table.total_s) == near([0.4, 0.1, 0.3, 0.3])
    assert list(table.backward_s[["0", "1.0"]]) == near([0.2, 0.3])
    assert [run.forward_s, run.backward_s, run.wall_s] == near([0.4, 0.5, 0.9])
    assert (run.traced_share, set(table.time_source)) == (1, {"measured"})


def test_sampled_backward_time_is_on_the_gpus_clock(gpu):
    model = nn.Sequential(Kernel(gpu, 0.5 * MS), Kernel(gpu, 1.5 * MS))
    with gp.profile() as run:
        for _ in range(300):
            model(gpu.batch()).sum().backward()
            gpu.wait()
    assert run.traced_share < 1
    assert list(run.layers.backward_s[1:]) == pytest.approx([0.3, 0.9], rel=gpu.tolerance)
    assert run.backward_s == pytest.approx(1.2, rel=gpu.tolerance)


def test_a_few_large_batches_do_not_stand_for_many_small_ones(gpu):
    model = nn.Sequential(Kernel(gpu, lambda x: len(x) * 0.2 * MS), *(Kernel(gpu, 0.5 * MS) for _ in range(5)))
    with gp.profile() as run, torch.no_grad():
        for size in [1000] * 5 + [1] * 400:
            model(gpu.batch(size))
            gpu.wait()
    assert run.traced_share < 0.5
    assert run.layers.self_s.sum() <= run.wall_s
    assert run.layers.total_s[0] == pytest.approx(1 + 0.08 + 405 * 2.5 * MS, rel=gpu.tolerance)
    assert_shares_agree(run, model, "self_s", "forward_s")


class Routed(nn.Module):
    """Nothing in its input says which expert will run, or that a call will be slow."""

    def __init__(self, gpu, seed):
        super().__init__()
        self.random, calls = random.Random(seed), itertools.count(1)
        self.stem = Kernel(gpu, lambda x: 0.5 * MS * self.random.uniform(0.5, 1.5))
        self.experts = nn.ModuleList(Kernel(gpu, cost * MS, backward_factor=cost) for cost in (0.3, 1, 3))
        self.rare = Kernel(gpu, lambda x: 50 * MS if next(calls) % 100 == 0 else 0.1 * MS)

    def forward(self, x):
        expert = self.random.choices(self.experts, [6, 3, 1])[0]
        return self.rare(expert(self.stem(x)))


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_sampled_shares_are_within_three_points_on_uneven_work(gpu, seed, waits):
    model = Routed(gpu, seed)
    with gp.profile() as run:
        for step in range(1000):
            with torch.set_grad_enabled(step < 800):  # training, then evaluation
                loss = model(gpu.batch()).sum()
            if loss.requires_grad:
                loss.backward()
            if waits:
                gpu.wait()
    assert run.traced_share < 1 if waits else run.traced_share > 0.95
    assert_shares_agree(run, model, "self_s", "forward_s")
    assert_shares_agree(run, model, "backward_s", "backward_s")


def test_each_model_of_one_backward_pass_keeps_its_exact_total(gpu):
    generator = nn.Sequential(Kernel(gpu, 1 * MS), Kernel(gpu, 1 * MS))
    draw = random.Random(0)
    critic = nn.Sequential(Kernel(gpu, lambda x: draw.uniform(0.5, 2) * MS))
    with gp.profile() as run:
        for _ in range(200):
            critic(generator(gpu.batch())).sum().backward()
            gpu.wait()
    assert run.traced_share < 1
    totals = run.layers.groupby("model").backward_s.sum().to_dict()
    assert totals == pytest.approx({"generator": 0.8, "critic": critic[0].backward_s}, rel=gpu.tolerance)


def test_a_model_split_over_two_gpus(gpu):
    if gpu.count < 2:
        pytest.skip("needs two GPUs")
    model = nn.Sequential(Kernel(gpu, 10 * MS), Kernel(gpu, 30 * MS, index=1), Kernel(gpu, 5 * MS, index=1))
    with gp.profile(layers="exact") as run:
        for _ in range(5):
            model(gpu.batch()).sum().backward()
    assert list(run.layers.self_s[1:]) == pytest.approx([0.05, 0.15, 0.025], rel=gpu.tolerance)
    assert list(run.layers.backward_s[1:]) == pytest.approx([0.1, 0.3, 0.05], rel=gpu.tolerance)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoints_second_forward_pass_counts_once(gpu, reentrant):
    model = nn.Sequential(Kernel(gpu, 20 * MS), nn.Tanh())
    with gp.profile() as run:
        checkpoint(model, gpu.batch(), use_reentrant=reentrant).sum().backward()
    row = by_layer(run).loc["0"]
    assert [row.calls, row.self_s, row.backward_s] == pytest.approx([2, 0.04, 0.04], rel=gpu.tolerance)
    assert (run.layers.self_s + run.layers.backward_s).sum() <= run.wall_s


def test_a_benchmarks_layers_fit_in_its_call(gpu):
    model, x = nn.Sequential(Kernel(gpu, 10 * MS), Kernel(gpu, 30 * MS)), gpu.batch()
    result = gp.benchmark(lambda: model(x), iterations=5)
    assert list(result.layers.self_s[1:] / result.traced_call_s) == pytest.approx([0.25, 0.75], rel=gpu.tolerance)


def test_the_line_that_calls_a_model_gets_its_gpu_time(gpu):
    model, x = nn.Sequential(Kernel(gpu, 0.2)), gpu.batch()
    with gp.profile() as run:
        for _ in range(3):
            model(x)
            gpu.wait()
    lines = run.lines.set_index(run.lines.source.str.strip()).wall_s
    assert lines["model(x)"] == pytest.approx(0.6, rel=gpu.tolerance)
    assert any("next line that waits" in note for note in run.notes)


def test_a_cells_statement_gets_the_gpu_time_that_it_launched(gpu):
    shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell()
    shell.user_ns.update(gpu=gpu, weight=gpu.weight())
    shell.run_line_magic("load_ext", "greenprof")
    shell.run_cell("%%greenprofile -o run --quiet\ngpu.launch(0.2)\ngpu.wait()\ngpu.sleep(0.1)").raise_error()
    assert list(shell.user_ns["run"].lines.wall_s) == pytest.approx([0.2, 0, 0.1], abs=0.2 * gpu.tolerance)


def test_the_sampled_mark_travels_with_the_figures(fake, tmp_path):
    model = nn.Sequential(Kernel(fake, MS), Kernel(fake, MS))
    for name in ("first", "second"):
        with gp.profile(name) as run:
            for _ in range(100):
                model(fake.batch())
                fake.wait()
    run.save(tmp_path / "run.json")
    loaded, comparison = gp.load(tmp_path / "run.json"), gp.compare([gp.runs("first"), run])
    assert set(loaded.layers.time_source) == set(comparison.layers.source) == {"sampled"}
    assert ",sampled" in loaded.to_csv(table="layers")
    report = gp.report([loaded], tmp_path / "report.html").read_text()
    assert all("(sampled)" in text for text in (repr(loaded), loaded.to_markdown(), report))
    assert all(any("are sampled" in note for note in result.notes) for result in (loaded, comparison))


def test_a_slow_call_that_no_sample_resembles_is_counted_and_warned_of(fake):
    calls = itertools.count()
    model = nn.Sequential(Kernel(fake, lambda x: 1 if next(calls) == 99 else 1e-5), Kernel(fake, 1e-5))
    with gp.profile() as run:
        for _ in range(100):
            model(fake.batch())
            fake.wait()
    assert run.layers.total_s[0] == pytest.approx(1, rel=0.01)
    assert any("unlike any that were sampled" in note for note in run.notes)


def test_events_are_few_and_reused_and_nothing_waits_inside_the_block(fake):
    model = nn.Sequential(*(Kernel(fake, 20e-6) for _ in range(20)))
    with gp.profile(), torch.no_grad():
        waits = fake.waits
        for _ in range(500):
            model(fake.batch())
            fake.sleep(MS)
        assert fake.waits == waits
    assert fake.events_recorded < 0.3 * 500 * 42
    assert fake.events_made < 200


def test_no_event_is_touched_while_a_graph_is_captured(fake):
    model = nn.Sequential(Kernel(fake, MS))
    with gp.profile() as run:
        model(fake.batch())
        fake.is_capturing = True
        model(fake.batch()).sum().backward()
        fake.is_capturing = False
    assert list(run.layers.calls) == [2, 2]
    assert not any("failed" in note for note in run.notes)


def test_a_cuda_error_never_comes_out_of_the_users_calls(fake):
    model = nn.Sequential(Kernel(fake, MS), Kernel(fake, MS))
    with gp.profile() as run:
        loss = model(fake.batch()).sum()
        fake.has_failed = True
        loss.backward()
        model(fake.batch())
    assert list(run.layers.calls) == [2, 2, 2]
    assert any("device-side assert" in note for note in run.notes)


def test_the_cpu_is_timed_on_its_own_clock_beside_a_gpu(fake):
    class OnCpu(nn.Module):
        def forward(self, x):
            fake.sleep(0.05)

    on_gpu, on_cpu = Kernel(fake, 0.2), OnCpu()
    with gp.profile() as run:
        on_gpu(fake.batch())
        fake.wait()
        on_cpu(fake.batch())
    assert list(run.layers.self_s) == pytest.approx([0.2, 0.05], rel=0.01)
    assert run.forward_s == pytest.approx(0.25, rel=0.01)
