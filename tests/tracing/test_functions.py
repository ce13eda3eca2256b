"""Time by function. The work moves a simulated clock, which the sampling thread keeps step with."""

import gc
import json
import os
import random
import re
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch

import greenprof as gp
from greenprof.analysis.time_split import hotspots
from greenprof.profiling.window import Window
from greenprof.views.pages.registry import page_of
from tests.fakes.layers import Sleep
from tests.support.basics import linux_only, spin


def by_function(run):
    return run.functions.set_index(run.functions.function.str.rpartition(".")[2])


def test_shares_are_within_their_stated_error_of_the_known_costs(clock):
    lengths = random.Random(0)

    def helper():
        clock.sleep(lengths.uniform(0, 0.024))

    def middle():
        helper()

    def outer():
        middle()
        clock.sleep(lengths.uniform(0, 0.004))

    def other():
        clock.sleep(lengths.uniform(0, 0.012))

    truth = dict.fromkeys([outer, other], 0.0)
    with gp.profile() as run:
        for _ in range(75):
            for function in truth:
                began = clock.now()
                function()
                truth[function] += clock.now() - began
    table = by_function(run)
    for function, time_s in truth.items():
        row = table.loc[function.__name__]
        assert abs(row.total_s - time_s) <= min(row.error_s, 0.05 * run.wall_s)
        assert (row.file, row.line, row.package) == (__file__, function.__code__.co_firstlineno, None)
    assert table.total_s["helper"] == table.total_s["middle"] == pytest.approx(0.6 * run.wall_s, abs=0.1 * run.wall_s)
    assert table.self_s["middle"] == 0 and table.self_s.sum() == pytest.approx(run.wall_s, rel=1e-3)
    assert not any("pytest" in str(package) for package in table.package)


def test_short_python_work_is_not_charged_to_the_next_call_that_frees_the_gil():
    def in_python():
        spin(0.002)

    def waits():
        time.sleep(0.002)

    with gp.profile() as run:
        for _ in range(300):
            in_python()
            waits()
    assert by_function(run).total_s["in_python"] > 0.2 * 300 * 0.002  # at the usual switch interval it gets nothing


def test_recursion_counts_once_and_a_comprehension_is_its_functions(clock):
    def down(depth):
        return [down(depth - 1) for _ in "x"] if depth else clock.sleep(0.3)

    with gp.profile() as run:
        down(50)
    assert by_function(run).total_s["down"] == pytest.approx(0.3, rel=1e-3)
    assert not run.functions.function.str.contains("listcomp").any()


def test_time_outside_the_model_is_named_and_library_frames_fold(clock):
    def save(_):
        clock.sleep(0.3)

    model = torch.nn.Sequential(Sleep(0.02))
    with gp.profile() as run:
        for _ in range(10):
            model(torch.ones(1))
        json.dumps({1j}, default=save, indent=1)
    assert sum(one.time_s for one in hotspots(run, "other_s")) == pytest.approx(0.3, abs=0.02)
    assert "of the time is in `" in page_of(run).sentences()
    graph = {run.records.functions[path.function].function for path in run.records.call_paths}
    assert {"dumps", "Sequential.forward", "Sleep.forward"} <= graph
    assert "JSONEncoder.encode" in set(run.functions.function) - graph
    assert not any("greenprof" in os.path.dirname(file).split(os.sep)[-2:] for file in run.functions.file)


def test_the_switch_interval_is_put_back_and_busy_threads_keep_the_usual_one():
    usual, done = sys.getswitchinterval(), threading.Event()

    def busy():
        while not done.is_set():
            json.dumps([1], indent=1)

    thread = threading.Thread(target=busy)
    with gp.profile(), gp.profile():
        assert sys.getswitchinterval() < usual
        thread.start()
        give_up_at = time.monotonic() + 30
        while sys.getswitchinterval() != usual and time.monotonic() < give_up_at:
            time.sleep(0.01)
        seen = sys.getswitchinterval()
        done.set()
        thread.join()
    assert seen == sys.getswitchinterval() == usual


def test_it_keeps_no_frame_alive():
    def work():
        tensor = torch.ones(1)
        time.sleep(0.1)
        return weakref.ref(tensor)

    gc.disable()
    try:
        with gp.profile() as run:
            reference = work()
            time.sleep(0.05)
            assert reference() is None
    finally:
        gc.enable()
    assert "work" in by_function(run).index


def test_a_pause_that_the_sampler_causes_stays_with_the_function_that_it_stopped(monkeypatch):
    is_due, paused_s, sample = threading.Event(), [], Window._sample

    def pause_once(window, elapsed_s):
        sample(window, elapsed_s)
        if is_due.is_set() and not paused_s:
            before_s = time.thread_time()
            sum(range(10_000_000))  # keeps the GIL, as a full garbage collection does
            paused_s.append(time.thread_time() - before_s)
            time.sleep(0.01)  # the work moves on before the next sample

    def stopped():
        time.sleep(0.1)
        is_due.set()
        while not paused_s:
            pass

    monkeypatch.setattr(Window, "_sample", pause_once)
    with gp.profile() as run:
        stopped()
        time.sleep(0.2)
    assert by_function(run).total_s["stopped"] > 0.9 * paused_s[0] + 0.03


@linux_only
def test_only_the_sampling_thread_gets_short_time_slices():
    def slice_ns(thread_id):
        found = re.search(r"se\.slice\s*:\s*(\d+)", Path(f"/proc/self/task/{thread_id}/sched").read_text())
        return int(found[1])

    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 12) or not Path("/proc/self/sched").exists():
        pytest.skip("This kernel has no time slices for single threads, or does not show them.")
    usual_ns = slice_ns(threading.get_native_id())
    with gp.profile():
        time.sleep(0.5)
        slices_ns = {int(task): slice_ns(task) for task in os.listdir("/proc/self/task")}
    assert slices_ns[threading.get_native_id()] == usual_ns > min(slices_ns.values()) == 100_000
