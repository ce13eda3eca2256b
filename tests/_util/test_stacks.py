"""Reading another thread's stack."""

import gc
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
