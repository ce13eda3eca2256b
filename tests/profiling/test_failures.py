"""Whatever a call to the system or to a library raises, the user's work goes on, and the run has a note."""

import contextlib
import gc
import linecache
import os
import re
import subprocess
import sys
import types
import weakref
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof._util import patching, threads
from greenprof.tracing.modules.interception import INTERCEPTION
from tests.fakes.cuda import FakeGpu, Kernel
from tests.support.basics import linux_only, run_python

PACKAGE = str(Path(gp.__file__).parent)
OUTSIDE = {"psutil", "pynvml", "torch", "posix", "_io", "resource", "mmap", "platform", "linecache", "subprocess"}
ONLY_FLAGS = re.compile(r"getpid|fspath|__exit__|_compiling$|set_eval_frame|dispatch_key_excluded")  # which cannot fail
THE_USERS_CALL = re.compile(r"\b(inner|original|forward|operator|parts|__wrapped__)\(|call_with_hooks")

is_profiler_on = torch.autograd._profiler_enabled


class Injected(Exception):
    """No handler can have been written with this error in mind."""


class UsersError(Exception):
    pass


def outside_call(frame, event, function):
    """The line of greenprof that is calling the system or a library, if one is."""
    if event == "call":
        frame, home, name = frame.f_back, frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if ONLY_FLAGS.search(name):
            return None
        home = {"pathlib": "posix", "tests.fakes.cuda": "torch"}.get(home, home)
    elif event == "c_call":
        home = getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__
        home = "" if ONLY_FLAGS.search(getattr(function, "__name__", "")) else home
    else:
        return None
    if frame is None or home.partition(".")[0] not in OUTSIDE or not frame.f_code.co_filename.startswith(PACKAGE):
        return None
    place = frame.f_code.co_filename, frame.f_lineno
    return None if THE_USERS_CALL.search(linecache.getline(*place)) else place


@contextlib.contextmanager
def in_every_thread(hook, monkeypatch):
    run = threads.BackgroundThread._run
    # A failure that is injected into the exit of `DisableTorchFunction` would leave it in force for later tests.
    with monkeypatch.context() as patches, torch._C._EnableTorchFunction():
        patches.setattr(threads.BackgroundThread, "_run", lambda self: (sys.setprofile(hook), run(self)))
        sys.setprofile(hook)
        try:
            yield
        finally:
            sys.setprofile(None)


@linux_only
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a generator may be failed as it closes
@pytest.mark.parametrize(
    "options",
    [{}, {"memory": True, "roofline": True}, {"ops": True}],
    ids=["default", "watching operators", "ops"],
)
def test_each_outside_call_may_fail(options, clock, nvml, powercap, monkeypatch):
    nvml.add(100, process=os.getpid() + 1)
    gpu = FakeGpu(clock, monkeypatch, count=1)
    batches = torch.utils.data.DataLoader(torch.ones(2, 2))

    def pause():  # so that a function of the user's own is always sampled
        clock.sleep(0.05)

    def work():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), Kernel(gpu, 0.02))
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        with pytest.raises(UsersError), gp.profile(**options) as run:
            for batch in batches:
                losses.append(model(batch).sum())
                losses[-1].backward()
                optimizer.step()
                gp.step()
            pause()
            raise UsersError
        return run, [loss.item() for loss in losses]

    places, faults = set(), {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):  # so that there is a child to read
        _, expected = work()
        with in_every_thread(lambda *event: places.add(outside_call(*event)), monkeypatch):
            work()
        for place in places - {None}:

            def fail(*event, place=place):
                if outside_call(*event) == place:
                    raise Injected

            try:
                with in_every_thread(fail, monkeypatch):
                    run, losses = work()
                assert (losses, run.error, run.wall_s > 0) == (expected, "UsersError", True)
                assert not patching._applied and not threads.running and repr(run)
                assert not is_profiler_on() or "_profiler.stop()" in linecache.getline(*place)
            except (Injected, AssertionError, pytest.fail.Exception) as error:
                faults[f"{place[0].removeprefix(PACKAGE)}:{place[1]}"] = repr(error)[:80]
                assert not patching._applied and not threads.running, faults
            finally:
                if is_profiler_on():  # torch itself was made to fail as it stopped
                    torch.autograd._disable_profiler()
                    torch.autograd.profiler._run_on_profiler_stop()
    assert not faults, "\n".join(sorted(faults))
    assert len(places) > 50


def test_a_part_that_fails_is_unknown_and_noted(monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE), gp.profile() as run:
        monkeypatch.setattr(psutil.Process, "children", mock.Mock(side_effect=PermissionError(13, "denied")))
    assert (run.status, run.children_cpu_s) == ("ok", None) and run.peak_rss_bytes
    assert any("Reading child processes failed" in note and "denied" in note for note in run.notes)


@pytest.mark.parametrize("method", ["call_begins", "backward_begins", "phase_begins", "_count"])
def test_a_listener_that_fails_costs_no_step(method, monkeypatch):
    monkeypatch.setattr(f"greenprof.memory.model_state.ModelState.{method}", lambda *_: 1 / 0)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gp.profile() as run:
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        model.eval()(torch.ones(2))
    assert list(run.steps.kind) == ["train"] * 3 + ["eval"] and run.optimizer_s > 0
    assert any("ZeroDivisionError" in note for note in run.notes)


def test_a_run_does_not_keep_its_tracer_alive():
    model = nn.Linear(2, 2)
    with gp.profile() as run:
        model(torch.ones(2))
        tracer = weakref.ref(INTERCEPTION._listeners[-1])
    gc.collect()
    assert tracer() is None and len(run.layers) == 1


@pytest.mark.parametrize("stub", [mock.MagicMock(), types.ModuleType("torch"), None], ids=["mock", "stub", "blocked"])
def test_a_stand_in_for_torch_counts_as_no_torch(stub, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setitem(sys.modules, "torch", stub)
        with gp.profile(memory=True, ops=True) as run:
            pass
    assert run.status == "ok" and not any("failed" in note for note in run.notes)


@pytest.mark.slow
def test_the_first_profile_works_under_a_mock_of_open():
    printed = run_python("""
        from unittest import mock
        import greenprof as gp
        with mock.patch("builtins.open", mock.mock_open(read_data="settings")), gp.profile() as run:
            print(open("any").read())
        print(run.status, run.wall_s > 0)
    """)
    assert printed.split() == ["settings", "ok", "True"]
