"""Functions in other threads and in coroutines that wait, and the lines of the block and of what it calls."""

import asyncio
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof._util.origins import GENERATED, package_of
from greenprof.views.pages.registry import page_of
from tests.fakes.layers import Sleep
from tests.support.basics import linux_only, spin


def total_s(run, name):
    return run.functions.total_s[run.functions.function.str.endswith(name)].sum()


def timed(times_s, work, *args):
    began = time.perf_counter()
    work(*args)
    times_s.append(time.perf_counter() - began)


def test_a_pools_threads_count_together_and_only_while_they_are_busy():
    def retrieve():
        time.sleep(0.3)

    times_s = []
    with gp.profile() as run, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: timed(times_s, retrieve), range(3)))
        time.sleep(0.3)
    assert set(run.functions.worker.dropna()) == {"thread ThreadPoolExecutor"}
    assert run.functions.dropna(subset="worker").self_s.sum() == pytest.approx(sum(times_s), rel=0.25)
    assert "In thread ThreadPoolExecutor, `retrieve` takes" in page_of(run).sentences()


@linux_only
def test_an_older_thread_counts_if_it_computes_and_not_if_it_sleeps_or_waits():
    done, matrix = threading.Event(), torch.ones(400, 400)

    def naps():
        while not done.is_set():
            time.sleep(0.6)

    def multiplies():
        while not done.is_set():
            matrix @ matrix

    threads = [threading.Thread(target=target, name=target.__name__) for target in (naps, multiplies, done.wait)]
    for thread in threads:
        thread.start()
    time.sleep(0.1)
    with gp.profile() as run:
        time.sleep(0.4)
    done.set()
    for thread in threads:
        thread.join()
    assert set(run.functions.worker.dropna()) == {"thread multiplies"}


def test_no_share_passes_100_percent_when_threads_share_a_model():
    model = nn.Sequential(Sleep(0.15), Sleep(0.15))
    with gp.profile() as run, ThreadPoolExecutor(4) as pool:
        list(pool.map(model, [torch.ones(1)] * 4))
        time.sleep(0.3)
    assert max(map(float, re.findall(r"([\d.]+)%", str(run)))) <= 100
    split = {part.name: part.value for part in page_of(run).picture.parts}
    assert split["Everything else"] == pytest.approx(run.outside_s) and sum(split.values()) == pytest.approx(run.wall_s)


async def download():
    await asyncio.sleep(0.3)


async def gathered():
    await asyncio.gather(download(), download())


async def grouped():
    async with asyncio.TaskGroup() as group:
        group.create_task(download())


@pytest.mark.parametrize("work", [download, gathered, grouped])
def test_time_in_await_belongs_to_the_coroutine_that_waits(work):
    async def cell():
        with gp.profile() as run:
            await work()
        return run

    with gp.profile() as around_the_loop:
        asyncio.run(work())
    for run in (asyncio.run(cell()), around_the_loop):
        assert total_s(run, "download") > 0.2 and total_s(run, work.__name__) > 0.2


def test_a_task_that_computes_is_under_the_block_that_awaits_it():
    async def parse():
        spin(0.3)

    async def cell():
        with gp.profile() as run:
            await asyncio.gather(parse())
        return run

    run = asyncio.run(cell())
    assert total_s(run, "parse") > 0.2 and total_s(run, ".cell") == pytest.approx(run.wall_s, rel=0.05)


def test_a_library_call_written_in_the_block_is_named_by_its_line():
    model = Sleep(0.01)
    with gp.profile() as run:
        for _ in range(5):
            model(torch.ones(1))
            time.sleep(0.08)
    assert re.search(r"of the time is in line \d+, `time.sleep\(0.08\)`", page_of(run).sentences())
    assert "<line>" not in set(run.functions.function)


def test_lines_follow_into_the_functions_that_the_block_calls(clock):
    def fit():
        for _ in range(10):
            clock.sleep(0.1)
            clock.sleep(0.3)

    with gp.profile() as run:
        fit()
    inside = run.lines.query("function == 'fit'").set_index("source").wall_s
    assert list(inside) == pytest.approx([1, 3], rel=0.15)
    assert run.lines.wall_s[run.lines.function.isna()].sum() == pytest.approx(run.wall_s)
    assert "of `fit`, `clock.sleep(0.3)`, takes about 7" in page_of(run).sentences()


def test_a_long_call_has_a_small_sampling_error(clock):
    def long():
        clock.sleep(1.5)

    with gp.profile() as run:
        clock.sleep(1)
        long()
        clock.sleep(1)
    (row,) = run.functions[run.functions.function.str.endswith("long")].itertuples()
    assert abs(row.total_s - 1.5) <= row.error_s < 0.12


def test_a_package_in_a_folder_of_its_own_and_generated_code_are_not_the_users(tmp_path, monkeypatch):
    (tmp_path / "somelib-1.0.dist-info").mkdir()
    (tmp_path / "somelib-1.0.dist-info" / "RECORD").write_text("somelib/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    files = [tmp_path / "somelib" / "core.py", tmp_path / "mine.py", "<eval_with_key>.3", "<ipython-input-3-ab>"]
    assert [package_of(str(file)) for file in files] == ["somelib", None, GENERATED, None]
