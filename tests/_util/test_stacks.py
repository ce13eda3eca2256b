"""Reading another thread's stack."""

import gc
import sys
import threading

import pytest

from greenprof._util import stacks
from tests.support.basics import run_python


@pytest.mark.slow
def test_a_collection_in_the_sampling_thread_does_not_crash_the_process():
    printed = run_python("""
        import gc, threading, time, greenprof as gp
        def let_the_work_run(phase, info):
            if threading.current_thread() is not threading.main_thread():
                time.sleep(0.00005)
        def narrow(n): return narrow(n - 1) if n else 0
        def wide(n, a=1, b=2, c=3, d=4, e=5): return wide(n - 1) if n else 0
        @gp.profile
        def work():
            gc.callbacks.append(let_the_work_run)
            gc.set_threshold(1, 10**6, 10**6)
            end = time.time() + 2
            while time.time() < end:
                narrow(800), wide(700)
            gc.set_threshold(700, 10, 10)
        work()
        print(gp.runs()[-1].records.stack_samples > 0, gc.isenabled())
    """)
    assert printed == "True True"


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_collector_is_left_as_it_was(switch):
    switch()
    try:
        names = [frame.f_code.co_name for frame in stacks.stack_of(threading.get_ident())]
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()
    assert names[0] == "test_the_collector_is_left_as_it_was" and "pytest_pyfunc_call" in names


def test_a_stack_is_whole_though_its_innermost_generator_keeps_yielding():
    has_begun, must_stop = threading.Event(), threading.Event()

    def numbers():
        has_begun.set()
        while not must_stop.is_set():
            yield 1

    def loop():
        for _ in numbers():
            pass

    usual_s, thread = sys.getswitchinterval(), threading.Thread(target=loop)
    thread.start()
    try:
        has_begun.wait()
        sys.setswitchinterval(1e-6)
        callers = ([frame.f_code for frame in stacks.stack_of(thread.ident)] for _ in range(20_000))
        assert all(loop.__code__ in codes for codes in callers)
    finally:
        sys.setswitchinterval(usual_s)
        must_stop.set()
        thread.join()


def test_a_frame_has_ended_once_its_function_returns_or_raises():
    def call(error=None):
        frames.append(sys._getframe())
        gc.collect()
        assert not stacks.has_ended(frames[-1])
        if error:
            raise error

    frames = []
    call()
    with pytest.raises(KeyError):
        call(KeyError())
    assert list(map(stacks.has_ended, frames)) == [True, True]
