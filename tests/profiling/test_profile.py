"""profile(): time, memory, status and what it leaves behind."""

import asyncio
import os
import subprocess
import sys
import time
import traceback

import psutil
import pytest

import greenprof as gp
from greenprof._util.threads import running
from tests.support.basics import linux_only, run_python


def test_wall_time_lies_between_clocks_inside_and_outside_the_block():
    outer = time.perf_counter()
    with gp.profile() as run:
        inner = time.perf_counter()
        time.sleep(0.2)
        inner = time.perf_counter() - inner
    assert inner <= run.wall_s <= time.perf_counter() - outer
    assert run.cpu_s < 0.1
    assert run.status == "ok"


def test_items_give_a_throughput():
    with gp.profile(items=50) as run:
        time.sleep(0.01)
    assert run.items_per_s == 50 / run.wall_s
    assert run.energy_per_item_j is None


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("no"), "error"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "ok"),
        (SystemExit(3), "error"),
    ],
)
def test_an_exception_propagates_untouched_and_the_run_is_kept(error, status):
    threads = len(running)
    with pytest.raises(type(error)) as caught, gp.profile("failing", items=4) as run:
        time.sleep(0.02)
        raise error
    assert caught.value is error
    assert [frame.filename for frame in traceback.extract_tb(error.__traceback__)] == [__file__]
    assert (run.status, gp.runs("failing")) == (status, run)
    assert run.wall_s >= 0.02
    assert (run.items_per_s is None) == (status != "ok")
    assert len(running) == threads


def test_decorators_time_the_work_of_every_kind_of_function():
    @gp.profile
    def plain(value):
        time.sleep(0.03)
        return value

    @gp.profile("awaited")
    async def coroutine():
        await asyncio.sleep(0.03)
        return 2

    @gp.profile()
    def generator():
        time.sleep(0.03)
        yield 3

    @gp.profile()
    async def stream():
        await asyncio.sleep(0.03)
        yield 4

    async def collect():
        return [item async for item in stream()]

    assert (plain(1), asyncio.run(coroutine()), list(generator()), asyncio.run(collect())) == (1, 2, [3], [4])
    assert [run.name for run in gp.runs()[-4:]] == ["plain", "awaited", "generator", "stream"]
    assert all(run.wall_s >= 0.029 for run in gp.runs()[-4:])


def test_blocks_in_tasks_and_threads_may_overlap():
    async def task(name, seconds):
        with gp.profile(name) as run:
            await asyncio.sleep(seconds)
        return run

    async def all_three():
        in_thread = asyncio.to_thread(asyncio.run, task("c", 0.1))
        return await asyncio.gather(task("a", 0.05), task("b", 0.6), in_thread)

    short, long, threaded = asyncio.run(all_three())
    assert 0.049 <= short.wall_s < long.wall_s
    assert threaded.wall_s >= 0.099


def test_reading_a_run_inside_its_block_says_why_not():
    with gp.profile() as run, pytest.raises(gp.GreenprofError, match="still being measured"):
        _ = run.wall_s


@pytest.mark.parametrize(
    "options", [{"items": 0}, {"items": "3"}, {"items": float("nan")}, {"layers": "all"}, {"energy": None}, {"name": 3}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(gp.GreenprofError, match=next(iter(options))):
        gp.profile(**options)


def test_history_is_bounded_and_suggests_names():
    for number in range(130):
        with gp.profile(f"step {number}", layers=False, energy=False):
            pass
    assert [run.name for run in gp.runs()] == [f"step {number}" for number in range(30, 130)]
    with pytest.raises(gp.GreenprofError, match="Did you mean 'step 129'"):
        gp.runs("stpe 129")


@linux_only
def test_many_blocks_leave_no_thread_descriptor_or_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = len(running), psutil.Process().num_fds()
    for _ in range(50):
        with gp.profile():
            pass
    assert (len(running), psutil.Process().num_fds(), os.listdir()) == (*before, [])


def test_the_run_records_its_machine_and_its_overhead():
    with gp.profile() as run:
        pass
    assert run.system["logical_cores"] == os.cpu_count()
    assert run.system["python"] == sys.version.split()[0]
    assert run.overhead_s > 0


def test_importing_and_measuring_need_no_heavy_library():
    printed = run_python("""
        import sys
        import greenprof as gp
        with gp.profile() as run:
            pass
        repr(run), run.to_markdown()
        print([name for name in ("torch", "pandas", "IPython", "altair", "ipywidgets", "numpy") if name in sys.modules])
    """)
    assert printed == "[]"


def test_a_process_can_exit_inside_a_block_and_killing_another_costs_nothing(tmp_path):
    endless = "import greenprof as gp\nwith gp.profile():\n    print(flush=True)\n    input()"
    other = subprocess.Popen([sys.executable, "-c", endless], stdin=-1, stdout=-1, cwd=tmp_path)
    other.stdout.readline()
    with gp.profile() as run:
        other.kill()
        other.communicate()
    assert run.status == "ok"
    assert (
        run_python("import greenprof as gp; gp.profile().__enter__(); print('left open')", cwd=tmp_path) == "left open"
    )
    assert list(tmp_path.iterdir()) == []
