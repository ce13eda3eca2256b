"""However a block ends, no thread or patch is left, nothing hangs, and the run so far is kept."""

import asyncio
import contextlib
import copy
import io
import pdb
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof._util import interrupts
from tests.support.basics import linux_only, run_python

INTERRUPT_OFTEN = """
    import random, signal, time, torch, greenprof._util.threads, greenprof as gp
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    def in_block():
        with gp.profile():
            model(x).sum().backward()
    def state():
        patched = torch.nn.Module.__call__, torch.autograd._engine_run_backward
        ours = [thread for thread in list(greenprof._util.threads.running) if "greenprof" in thread.name]
        return patched, ours, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGALRM)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    attempt = {attempt}
    attempt()
    began = time.perf_counter(); attempt(); span_s = time.perf_counter() - began
    before, raised = state(), 0
    random.seed(0)
    for _ in range(400):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + 1.2 * span_s * random.random())
            attempt()
            time.sleep(1)
        except KeyboardInterrupt:
            raised += 1
        assert state() == before
    print(raised)
"""


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("attempt", ["in_block", "gp.profile(lambda: model(x))"])
def test_an_interrupt_at_any_moment_is_raised_and_leaves_nothing_behind(attempt):
    assert int(run_python(INTERRUPT_OFTEN.format(attempt=attempt))) >= 390  # Python drops one in a finalizer


@linux_only
@pytest.mark.parametrize(
    ("options", "place"),
    [({}, "site_for"), ({}, "add_output"), ({"memory": True}, "operator_ran"), ({"roofline": True}, "add_operator")],
)
def test_a_timeout_that_lands_in_our_own_code_reaches_the_user(options, place):
    def time_out(*_):
        raise TimeoutError

    def signal_there(frame, event, argument):
        if event == "call" and frame.f_code.co_name == place:
            signal.raise_signal(signal.SIGUSR1)

    before, earlier = signal.signal(signal.SIGUSR1, time_out), sys.getprofile()
    try:
        with pytest.raises(TimeoutError), gp.profile(**options) as run:
            sys.setprofile(signal_there)
            nn.Linear(2, 2)(torch.ones(2))
    finally:
        sys.setprofile(earlier)
        signal.signal(signal.SIGUSR1, before)
    assert run.error == "TimeoutError" and not any("TimeoutError)" in note for note in run.notes)


def test_an_interrupt_just_before_the_exit_still_ends_the_run():
    def interrupt_the_exit(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "_leave":
            raise KeyboardInterrupt

    call, earlier = nn.Module.__call__, sys.getprofile()
    with pytest.raises(KeyboardInterrupt), gp.profile() as run:
        nn.ReLU()(torch.ones(1))
        sys.setprofile(interrupt_the_exit)
    sys.setprofile(earlier)
    assert (run.status, len(run.layers), nn.Module.__call__) == ("interrupted", 1, call)


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals need the main thread")
def test_a_second_interrupt_ends_a_hang(monkeypatch):
    monkeypatch.setattr(interrupts, "_PATIENCE_S", 0.01)
    steps = []
    with pytest.raises(KeyboardInterrupt), interrupts.HeldInterrupts():
        for step in range(3):
            signal.raise_signal(signal.SIGINT)
            steps.append(step)
            time.sleep(0.02)
    assert steps == [0]


@pytest.mark.slow
def test_python_may_exit_inside_a_block():
    script = """
        import atexit
        atexit.register(lambda: print(gp.runs("numbers").status))
        import greenprof as gp
        @gp.profile
        def numbers():
            yield from range(3)
        half_read = numbers()
        next(half_read)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120)
    assert (done.stdout.strip(), done.stderr) == ("interrupted", "")


@linux_only
@pytest.mark.slow
def test_running_out_of_memory_in_small_pieces_keeps_the_run():
    printed = run_python("""
        import resource, psutil, greenprof as gp
        with gp.profile():
            pass
        limit = psutil.Process().memory_info().vms + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        chain = None
        try:
            with gp.profile() as run:
                while True:
                    chain = (chain, bytes(100))
        except MemoryError:
            chain = None
        print(run.status, run.error, run.rss_growth_bytes > 100 << 20)
    """)
    assert printed == "error MemoryError True"


def test_tasks_that_share_a_profiler_each_end_their_own_run(work):
    block = gp.profile()

    async def task(begins, ends, ended):
        await begins.wait()
        async with block as run:
            await ends.wait()
        ended.append(run.wall_s)

    async def overlap():
        events, ended = [asyncio.Event() for _ in range(4)], []
        tasks = asyncio.gather(task(events[0], events[2], ended), task(events[1], events[3], ended))
        for event, seconds in zip(events, [1, 10, 100, 0], strict=True):
            event.set()
            await asyncio.sleep(0.01)
            work.sleep(seconds)
        await tasks
        return ended

    assert asyncio.run(overlap()) == [11, 110]


def test_an_exit_stack_can_hold_a_profile():
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(gp.profile())
    assert run.status == "ok"


def test_a_benchmark_puts_back_a_buffer_that_changes_in_place():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(7))

        def forward(self, x):
            self.calls.add_(1)
            return x

    gp.benchmark(counter := Counter(), torch.ones(1), iterations=3, energy=False)
    assert counter.calls == 7


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals need the main thread")
def test_two_different_signals_are_both_delivered():
    seen = []
    earlier = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.HeldInterrupts():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [signal.SIGTERM]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_profiler_can_be_copied_with_the_object_that_holds_it(duplicate):
    with duplicate(gp.profile("kept", items=3)) as run:
        pass
    assert (run.name, run.items) == ("kept", 3)


def test_an_async_generators_traceback_has_none_of_our_frames():
    @gp.profile
    async def tokens():
        yield 1
        raise ValueError

    async def read():
        with pytest.raises(ValueError) as caught:
            [token async for token in tokens()]
        return {frame.filename for frame in traceback.extract_tb(caught.tb)}

    assert asyncio.run(read()) == {__file__}


def test_a_dict_from_locals_is_left_alone():
    def train(rate=0.1):
        config = locals()
        model = nn.ReLU()
        model(torch.ones(1))
        return config

    with gp.profile() as run:
        config = train()
    assert (config, list(run.layers.model)) == ({"rate": 0.1}, ["model"])


def test_an_assignment_in_the_debugger_holds():
    def train():
        model, rate = nn.ReLU(), 0.1
        commands = io.StringIO("rate = 0.5\nmodel(torch.ones(1))\ncontinue\n")
        pdb.Pdb(stdin=commands, stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
        return model and rate

    tracer = sys.gettrace()
    with gp.profile() as run:
        rate = train()
    sys.settrace(tracer)
    assert (rate, len(run.layers)) == (0.5, 1)


def test_a_loop_over_all_threads_does_not_meet_ours():
    class LoggingMeter:
        name, period_s = "wall", 0.01

        def watts(self):
            return threading.current_thread() and 10.0  # as `logging` asks for it

    before, remove = set(threading.enumerate()), gp.register_sensor(LoggingMeter())
    try:
        with gp.profile():
            time.sleep(0.1)
            counts = [len(set(threading.enumerate()) - before) for _ in range(50) if not time.sleep(0.001)]
    finally:
        remove()
    assert min(counts) == 0 and set(threading.enumerate()) <= before


@linux_only
@pytest.mark.slow
def test_a_block_may_block_signals_and_close_every_descriptor(tmp_path):
    printed = run_python(
        """
        import os, signal, time, greenprof as gp
        with gp.profile() as run:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.kill(os.getpid(), signal.SIGTERM)
            os.closerange(3, 100)
            files = [open(f"{number}.txt", "w+") for number in range(10)]
            time.sleep(0.1)
            signal.sigwait([signal.SIGTERM])
        for file in files:
            file.write("data")
            file.close()
        print(run.status, run.peak_rss_bytes > 0)
        """,
        cwd=tmp_path,
    )
    assert printed == "ok True"


def test_a_warning_that_shows_once_does_not_show_again():
    def warn():
        warnings.warn("deprecated", UserWarning, stacklevel=1)

    with warnings.catch_warnings(record=True, action="default") as shown:
        with gp.profile(ops=True):  # what this imports may change the filters
            pass
        warn()
        with gp.profile(ops=True):
            nn.ReLU()(torch.ones(1))
        warn()
    assert [str(one.message) for one in shown].count("deprecated") == 1


def test_following_tensors_keeps_none_alive():
    tensor = torch.ones(1)
    reference = weakref.ref(tensor)
    with gp.profile(memory=True):
        del tensor
        assert reference() is None


def test_data_loading_counts_once_after_somebody_wrapped_over_ours(monkeypatch):
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    monkeypatch.setattr(iterator, "__next__", iterator.__next__)  # so that the test ends with torch's own
    with gp.profile():
        ours = iterator.__next__
        iterator.__next__ = lambda self: ours(self)
    waits = []
    monkeypatch.setattr("greenprof.tracing.inputs.InputWatch.phase_begins", lambda *_: waits.append(1))
    batches = iter(torch.utils.data.DataLoader([1]))
    with gp.profile():
        next(batches)
    assert len(waits) == 1
