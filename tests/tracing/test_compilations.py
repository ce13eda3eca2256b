"""What torch.compile and jax.jit did, against their own counts, and what follows from that."""

import gc
import inspect
import time

import numpy as np
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.views.pages.registry import page_of

pytestmark = [pytest.mark.slow(oldest=True), pytest.mark.filterwarnings("ignore:.*(too few steps|not settled)")]
AGAIN = "A function is compiled again and again"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def backend(work):
    """A compiler that takes 10 s on the simulated clock, and counts its own calls."""

    def compile_graph(graph, _):
        work.sleep(10)
        compile_graph.calls += 1
        return lambda *inputs: (work.sleep(0.1), graph(*inputs))[1]

    compile_graph.calls = 0
    return compile_graph


def predicted(backend, sizes, **options):
    gc.collect()  # a generator that an earlier test left inside `no_grad` would change the mode while dynamo traces
    model = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), backend=backend, **options)
    with gp.profile() as run, torch.no_grad():
        for size in sizes:
            for _ in range(5):
                model(torch.ones(size, 8))
    return run


def test_one_compilation_is_a_part_of_its_own_and_is_paid_once(backend):
    run = predicted(backend, [32] * 4)
    assert run.compilations[["compiler", "function", "kind", "file"]].values.tolist() == [
        ["torch", "Sequential", "first", __file__]
    ]
    parts_s = run.breakdown.wall_s
    assert [run.compile_s, parts_s["compile"], parts_s["forward"], run.layers.self_s.sum()] == pytest.approx(
        [10, 10, 2, 2]
    )
    assert run.step_s == pytest.approx(0.1) and run.forecast(1000).value["wall_s"] == pytest.approx(110)
    assert "paid once" in page_of(run).sentences() and AGAIN not in set(run.advice.finding)


def test_recompilations_have_their_reasons_and_following_the_advice_ends_them(backend):
    sizes = [32, 17, 9, 5, 3]
    run = predicted(backend, sizes, dynamic=False)
    assert list(run.compilations.kind) == ["first"] + ["recompile"] * (backend.calls - 1) and backend.calls == 5
    assert run.compilations.reason[1] == "the batch size changed from 32 to 17"
    assert "keeps coming" in page_of(run).sentences()
    advice = run.advice.set_index("finding").loc[AGAIN]
    torch.compiler.reset()
    assert "dynamic=True" in advice.action
    assert run.wall_s - predicted(backend, sizes, dynamic=True).wall_s == pytest.approx(advice.saving_s, rel=0.25)


def test_the_forecast_has_the_recompilations_that_torch_still_allows(backend):
    row = predicted(backend, [2, 3, 4, 5], dynamic=False).forecast(100).loc["wall_s"]
    assert row.value == pytest.approx(8 * 10 + 100 * 0.1) and row.low <= 4 * 10 + 100 * 0.1


def test_a_fallback_to_eager_is_listed(backend):
    run = predicted(backend, range(2, 13), dynamic=False)
    assert run.compilations.kind.value_counts().to_dict() == {"recompile": 7, "first": 1, "fallback": 1}
    assert "until torch gave up" in page_of(run).sentences()


def test_a_graph_break_has_the_users_line(backend):
    def scaled(x):
        x = x + 1
        return x * x.sum().item()

    with gp.profile() as run:
        torch.compiler.reset()  # it clears torch's callbacks, and must not end our watch
        torch.compile(scaled, backend=backend)(torch.ones(2))
    (row,) = run.compilations.query("kind == 'graph break'").itertuples()
    assert (row.function, row.file, row.line) == ("scaled", __file__, inspect.getsourcelines(scaled)[1] + 2)
    assert ".item()" in row.reason and "The compiled graph breaks" in set(run.advice.finding)


def test_compiling_in_a_training_loop_is_in_neither_the_step_nor_the_set_up(backend):
    model = torch.compile(nn.Linear(8, 8), backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gp.profile() as run:
        for _ in range(8):
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
    assert run.breakdown.wall_s[["setup", "compile", "forward"]].tolist() == pytest.approx([0, 10, 0.8], abs=1e-6)
    assert list(run.steps.reason[:2].fillna("")) == ["compile", ""]


def test_jax_compilations_and_following_their_advice():
    jax = pytest.importorskip("jax")

    def job(sizes):
        traces = []

        @jax.jit
        def predict(rows):
            traces.append(rows.shape)
            time.sleep(0.1)
            return jax.numpy.tanh(rows).sum()

        with gp.profile() as run:
            for size in sizes:
                predict(np.ones((size, 4), "float32"))
                gp.step()
        return run, traces

    run, traces = job([32, 32, 17, 17, 9, 9, 5, 5])
    assert list(run.compilations.kind) == ["first"] + ["recompile"] * (len(traces) - 1)
    assert (set(run.compilations.function), run.compilations.reason[1]) == (
        {"predict"},
        "the batch size changed from 32 to 17",
    )
    assert 0.4 <= run.compile_s == pytest.approx(run.compilations.wall_s.sum()) and run.compile_s <= run.wall_s
    assert "Pad the inputs" in run.advice.set_index("finding").action[AGAIN]
    assert len(job([32] * 8)[0].compilations) == 1


def test_a_comparison_says_after_how_many_calls_compiling_pays(clock):
    calls = []

    def compiled():
        clock.sleep(0.75 if calls else 51)
        calls.append(1)

    comparison = gp.compare({"eager": lambda: clock.sleep(1), "compiled": compiled}, iterations=8)
    assert comparison.table.break_even_calls["compiled"] == 1 + 50 / 0.25
    assert "after 201 calls" in page_of(comparison).sentences()
