"""Time and memory by line."""

import ast
import asyncio
import concurrent.futures
import functools
import sys
import threading
import time
import types
import weakref

import pytest

import greenprof as gp
from greenprof._util import clocks
from greenprof.system.cpu_time import CpuTime
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.phases import DATA, FORWARD
from greenprof.tracing.stacks.lines import LineMemory, LineTimes
from greenprof.tracing.stacks.sampler import StackSampler
from greenprof.tracing.stacks.source import Source
from tests.support.basics import MIB, fresh_pages, linux_only


def sample(lines):
    now = clocks.current.now()
    lines.add_sample(None, now, now)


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


def test_lines_and_functions_get_no_time_from_after_the_end(monkeypatch):
    stop = CpuTime.stop
    # As if the system had put the thread aside just after it read the clock, while the sampler went on.
    monkeypatch.setattr(CpuTime, "stop", lambda self: (time.sleep(0.1), stop(self)))
    with gp.profile() as run:
        time.sleep(0.05)
    assert run.lines.wall_s.sum() == pytest.approx(run.wall_s)
    assert run.functions.total_s.max() <= run.wall_s + 1e-5  # they are rounded to microseconds


def test_a_decorated_function_has_lines():
    @gp.profile
    def decorated():
        time.sleep(0.1)

    decorated()
    assert gp.runs("decorated").lines.nlargest(1, "wall_s").source.item().strip() == "time.sleep(0.1)"


@linux_only
def test_growth_in_a_loop_is_on_its_first_line_and_never_on_a_line_that_only_waits():
    kept = []
    with gp.profile() as run:
        for _ in range(20):
            kept.append(fresh_pages(4 * MIB))
            time.sleep(0.01)
        time.sleep(0.05)
    growth = run.lines.rss_growth_bytes
    assert growth[0] == pytest.approx(80 * MIB, rel=0.1)
    assert growth[1:3].isna().all() and abs(growth[3]) < MIB


def test_growth_between_readings_in_two_statements_is_unknown():
    memory = LineMemory(ast.parse("a = f()\nb = g()\nc = h()").body, 0)
    for line, rss_mib in [(1, 1), (2, 50), (2, 60), (3, 60), (3, 90)]:
        memory.read_between(line, line, rss_mib * MIB)
    assert memory.by_line() == {1: None, 2: None, 3: 30 * MIB}


def test_a_sample_taken_while_the_block_is_left_does_not_charge_an_earlier_line():
    rss_bytes = [0]

    class Block:
        def __enter__(self):
            source = Source.of_block(sys._getframe(1))
            self.lines = LineTimes(source, lambda: rss_bytes[0], clocks.current, GpuTimeline(clocks.current))
            return self.lines

        def __exit__(self, *_):
            sample(self.lines)
            self.lines.end(clocks.current.now())

    with Block() as lines:
        sample(lines)
        rss_bytes[0] = 80 * MIB
    assert [row.rss_growth_bytes for row in lines.rows()] == [None, None]


def test_a_string_without_indentation_does_not_end_the_block():
    with gp.profile() as run:
        text = """
flush left
"""
        time.sleep(0.2)
    assert text and run.lines.nlargest(1, "wall_s").source.item().strip() == "time.sleep(0.2)"


def test_a_sample_from_before_a_cells_next_statement_does_not_take_its_time(clock):
    source = Source("cell", 1, ["load()", "train()"])
    lines = LineTimes(source, lambda: 0, clock, GpuTimeline(clock))
    taken_at = clock.now()
    clock.sleep(1)
    lines.statement_begins(2)
    lines.add_sample((compile("", "cell", "exec"), 1, 0), taken_at, taken_at)
    clock.sleep(5)
    lines.end(clock.now())
    assert [row.wall_s for row in lines.rows()] == pytest.approx([1, 5], abs=0.01)


def test_a_sample_has_the_phase_of_its_moment_and_keeps_no_variable_alive():
    thread_state = types.SimpleNamespace(phases=DATA)
    sampler = StackSampler(clocks.current, functools.partial(getattr, thread_state, "phases"))

    def step():
        temporary = set()
        thread = threading.Thread(target=sampler.snapshot_after, args=[bool])
        thread.start()
        thread.join()
        return weakref.ref(temporary)

    is_freed = step()() is None
    thread_state.phases = FORWARD
    sampler.sample()
    sampler.end(clocks.current.now())
    assert is_freed and [past.sample.phase for past in sampler.history] == ["data"]


def test_sampling_does_not_spin_once_its_thread_has_ended(clock):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(StackSampler, clock).result()
    for _ in range(5):
        clock.sleep(wait_s := sampler.interval_s(1.0))
        sampler.sample()
        assert wait_s > 0.001


@linux_only
def test_a_coroutines_line_gets_the_memory_of_the_task_that_it_awaits():
    kept = []

    async def fill():
        await asyncio.sleep(0.15)
        kept.append(fresh_pages(64 * MIB))
        await asyncio.sleep(0.15)

    @gp.profile
    async def work():
        await asyncio.create_task(fill())
        await asyncio.sleep(0.1)

    asyncio.run(work())
    lines = gp.runs()[-1].lines
    growth = lines[lines.source.str.contains("create_task")].rss_growth_bytes.item()
    assert growth == pytest.approx(64 * MIB, rel=0.2)
