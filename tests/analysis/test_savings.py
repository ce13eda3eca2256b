"""Each rule's saving is set against what following its advice really saves."""

import asyncio
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import greenprof as gp
from greenprof._util import clocks
from greenprof.results.records.notes import warning
from greenprof.results.result import add_notes
from tests.fakes.layers import Sleep
from tests.support.allocator import allocator_peak
from tests.support.basics import linux_only
from tests.support.simulated_work import Timed, WorkClock, batch

WITHIN_A_QUARTER = {"rel": 0.25}


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch):
    """One thread, and no word of busy neighbours, since none of these clocks counts their time."""
    monkeypatch.setattr("greenprof.system.cpu_time.CpuTime.notes", lambda *_, **__: [])
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def work_clock(monkeypatch):
    monkeypatch.setattr(clocks, "current", clock := WorkClock())
    return clock


@pytest.fixture
def cpu_clock(monkeypatch):
    """Real work is timed by its CPU time, which a busy machine does not stretch."""
    monkeypatch.setattr(clocks, "current", clock := clocks.Clock())
    monkeypatch.setattr(clock, "now", time.process_time)


def advice_and_saving(job, finding):
    """Profiles `job(False)`, and gives the advice and the time that `job(True)`, which follows it, takes less."""
    job(False), job(True)
    with gp.profile() as run:
        job(False)
    with gp.profile() as followed:
        job(True)
    return run.advice.set_index("finding").loc[finding], run.wall_s - followed.wall_s


def borne_out(job, finding):
    """Real kernels vary with the state of the caches and the heap, so they get a few attempts."""
    for _ in range(5):
        row, saved_s = advice_and_saving(job, finding)
        if row.saving_s == pytest.approx(saved_s, **WITHIN_A_QUARTER):
            break
    assert row.saving_s == pytest.approx(saved_s, **WITHIN_A_QUARTER)
    return row


def marked(clock, times_s):
    for time_s in times_s:
        clock.sleep(time_s)
        gp.step()


def test_warm_up(work_clock):
    borne_out(lambda warm: marked(work_clock, [1 if warm else 30] + [1] * 11), "Warm-up dominates this run")


def test_steps_that_slow_down(work_clock):
    borne_out(
        lambda fixed: marked(work_clock, [5 + number * (not fixed) for number in range(30)]), "The steps slow down"
    )


def test_a_bottleneck(work_clock):
    def job(fixed):
        model = Timed(work_clock, 0, *(Timed(work_clock, cost) for cost in (1, 1 if fixed else 20, 1)))
        model(batch()).sum().backward()

    borne_out(job, "One layer is a bottleneck")


def test_a_slow_function_outside_the_model_is_named():
    model = Sleep(0.01)

    def write_log():
        time.sleep(0.08)

    @torch.no_grad()
    def job(fixed):
        for _ in range(10):
            model(batch())
            fixed or write_log()

    assert "`write_log`" in borne_out(job, "Most time is outside the model").action


@pytest.mark.slow
def test_a_wait_for_a_pool_is_put_down_to_the_pools_slow_function():
    model = Sleep(0.002)

    def download():
        time.sleep(0.15)

    def prepare(fixed):
        fixed or download()
        time.sleep(0.05)

    @torch.no_grad()
    def job(fixed):
        with ThreadPoolExecutor(2) as pool:
            for _ in pool.map(prepare, [fixed] * 12):
                model(batch())

    assert "`download`" in borne_out(job, "Most time is outside the model").action


def write_log():
    time.sleep(0.04)


def run_a_program():
    subprocess.run(["sleep", "0.04"], capture_output=True, check=True)


@linux_only
@pytest.mark.parametrize("own_work", [write_log, run_a_program])
def test_a_busy_thread_that_nothing_waits_for_is_not_blamed(own_work):
    model, has_ended = Sleep(0.002), threading.Event()

    def monitor():
        while not has_ended.is_set():
            time.sleep(0.01)

    with gp.profile() as run, torch.no_grad():
        threading.Thread(target=monitor).start()
        for _ in range(10):
            model(batch())
            own_work()
    has_ended.set()
    assert "monitor" not in run.advice.set_index("finding").action["Most time is outside the model"]


def test_a_coroutine_that_waits_for_a_thread_is_told_the_threads_function():
    def download():
        time.sleep(0.6)

    async def fetch():
        await asyncio.to_thread(download)

    with gp.profile() as run, asyncio.Runner() as runner:
        runner.run(fetch())
    assert "The block waits for `download`." in " ".join(str(run).split())


def slow_collate(rows):
    time.sleep(0.15)
    return torch.ones(len(rows), 4)


@linux_only
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loader_that_waits_gets_workers_and_its_slow_function_is_named():
    model = Sleep(0.06)

    @torch.no_grad()
    def job(fixed):
        for rows in DataLoader(range(20), collate_fn=slow_collate, num_workers=3 * fixed):
            model(rows)

    row = borne_out(job, "The model waits for data")
    assert "`slow_collate`" in row.evidence and "num_workers=3" in row.action


def test_a_loader_that_computes_gets_no_workers_without_a_free_core(cpu_clock, monkeypatch):
    model, rows = nn.Linear(256, 256), torch.ones(256, 256)

    def augment(_):
        sum(range(2_000_000))
        return rows

    with gp.profile() as run, torch.no_grad():
        for augmented in DataLoader(range(40), collate_fn=augment):
            model(augmented)
    run.system["usable_cores"] = 1
    row = run.advice.set_index("finding").loc["The model waits for data"]
    assert "`augment`" in row.action and "no free cores" in row.action
    assert row.saving_s == pytest.approx(run.data_s, **WITHIN_A_QUARTER)


def test_a_fused_optimizer(cpu_clock):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))
    optimizers = [torch.optim.AdamW(model.parameters(), fused=fused) for fused in (None, True)]

    def job(fused):
        for _ in range(15):
            model(torch.ones(1, 512)).sum().backward()
            optimizers[fused].step()

    borne_out(job, "The optimizer step is costly")


def test_train_mode(cpu_clock):
    model, images = nn.Sequential(nn.BatchNorm2d(64), nn.Dropout()), torch.randn(8, 64, 32, 32)
    borne_out(
        torch.no_grad()(lambda fixed: [model.train(not fixed)(images).shape for _ in range(30)]),
        "The model is in train mode, with no backward pass",
    )


def test_single_rows(cpu_clock):
    model, rows = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), torch.randn(4096, 32)
    borne_out(
        torch.no_grad()(lambda fixed: [model(part) for part in rows.split(32 if fixed else 1)]),
        "The model is called on one row at a time",
    )


def test_a_denoising_loop_is_not_told_to_batch_its_calls(cpu_clock):
    model, state = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), torch.randn(1, 32)
    with gp.profile() as run, torch.no_grad():
        for _ in range(4000):
            state = state - 0.001 * model(state)
    assert "The model is called on one row at a time" not in list(run.advice.finding)


def test_padding_although_attention_is_quadratic(cpu_clock):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(n_layers=1, dim=32, hidden_dim=64, n_heads=4, vocab_size=100)
    model = transformers.DistilBertModel(config).train()

    def job(trimmed):
        positions = torch.arange(224 if trimmed else 512).repeat(2, 1)
        for _ in range(6):
            model(input_ids=positions % 100, attention_mask=(positions < 224).long())[0].sum().backward()

    borne_out(job, "The input is mostly padding")


@pytest.mark.parametrize("calls", [1, 16])
def test_no_grad_whether_or_not_many_outputs_are_kept(calls):
    layers = [layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.GELU())]
    model, rows = nn.Sequential(*layers, nn.Linear(512, 2)).eval(), torch.randn(512, 512)

    def evaluate():
        return [model(rows) for _ in range(calls)]

    with gp.profile(memory=True) as run:
        evaluate()
    saved = allocator_peak(evaluate) - allocator_peak(torch.no_grad()(evaluate))
    saving = run.advice.set_index("finding").saving_bytes["Autograd is on, with no backward pass"]
    assert saving == pytest.approx(saved, **WITHIN_A_QUARTER)


def test_a_busy_machine_is_not_blamed_on_the_loop_or_called_idle(work_clock):
    with gp.profile() as run:
        marked(work_clock, [5 + number for number in range(30)])
    add_notes(run, [warning("cpu_starved", "The work waited for a free core.")])
    assert run.advice.empty and "idle" not in run.to_markdown().split("|")[0]
