"""No public entry point leaves the process other than it found it."""

import contextlib
import ctypes
import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from types import FunctionType

import numpy as np
import psutil
import pytest
import torch
import transformers
from torch import nn

import greenprof as gp
from greenprof._util import threads
from tests.support.basics import RELEASED, linux_only

LIBRARIES = ("torch", "transformers", "onnxruntime", "lightning", "numpy", "builtins", "os", "sys", "threading")


def functions_of_libraries():
    """Every function of these libraries' modules and classes."""
    owners = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in LIBRARIES and module]
    owners += {value for module in owners[:] for value in list(vars(module).values()) if issubclass(type(value), type)}
    return {
        (id(owner), name): value
        for owner in owners
        for name, value in list(vars(owner).items())
        if type(value) in (FunctionType, type(len))
    }


def disposition(number):
    """Its handler in C, and its flags."""
    action = ctypes.create_string_buffer(152)  # glibc's `struct sigaction`
    ctypes.CDLL(None).sigaction(number, None, action)
    return action.raw[:8], action.raw[136:140], signal.getsignal(number)


def state():
    gc.collect()
    optimizers = sys.modules["torch.optim.optimizer"]
    return {
        "functions": functions_of_libraries(),
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "signals": [disposition(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)],
        "signal mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "warning filters": list(warnings.filters),
        "threads": (set(threading.enumerate()), set(threads.running)),
        "descriptors": psutil.Process().num_fds(),
        "import hooks": list(sys.meta_path),
        "interpreter": (round(sys.getswitchinterval(), 5), sys.getprofile(), sys.gettrace(), sys.getrecursionlimit()),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.quantized.engine),
        "torch's hooks": (len(optimizers._global_optimizer_pre_hooks), torch._C._len_torch_dispatch_stack()),
    }


MODEL, BATCH = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.ones(2, 8)
QUICK = {"iterations": 3, "warmup": 1}


def profiled(**options):
    with contextlib.suppress(ZeroDivisionError), gp.profile(**options) as run:
        for batch in torch.utils.data.DataLoader(BATCH, generator=torch.Generator()):
            MODEL(batch).sum().backward()
            torch.optim.SGD(MODEL.parameters(), lr=0).step()
            gp.step()
        _ = 1 / 0
    return run


def suite(folder):
    (folder / "suite.yaml").write_text("runs: 1\nbenchmarks:\n- {name: a, operator: relu}\n")
    gp.suite(folder / "suite.yaml", output_dir=folder / "out")


class Meter:
    name = "wall"

    def watts(self):
        return 10.0


USES = {
    "profile": lambda _: [profiled(), profiled(memory=True, roofline=True), profiled(ops=True)],
    "step": lambda _: gp.step(),
    "benchmark": lambda _: gp.benchmark(MODEL, BATCH, **QUICK),
    "compare": lambda _: gp.compare([MODEL, MODEL], BATCH, **QUICK),
    "optimize": lambda _: gp.optimize(MODEL, BATCH, recipes=["int8", "threads=1"], **QUICK),
    "transform": lambda _: gp.transform(MODEL, "int8"),
    "analyze": lambda _: gp.analyze(MODEL, BATCH),
    "plan_memory": lambda _: gp.plan_memory(MODEL, BATCH, optimizer=torch.optim.SGD, device="cuda", limit="1 MB"),
    "memory_in_use": lambda _: gp.memory_in_use(),
    "benchmark_server": lambda _: gp.benchmark_server(str, [0], concurrency=2, seconds=0.05),
    "sweep": lambda _: gp.sweep(lambda n: int, {"n": [1, 2]}, **QUICK),
    "suite": suite,
    "merge": lambda _: gp.merge([profiled(), profiled()]),
    "report": lambda folder: gp.report(profiled(), folder / "run.html"),
    "total": lambda _: gp.total(profiled()).statement(),
    "load": lambda _: repr(gp.load(RELEASED / "run-format-1.json")),
    "runs": lambda _: gp.runs(),
    "configure": lambda _: gp.configure(),
    "register_sensor": lambda _: gp.register_sensor(Meter())(),
    "TrainerCallback": lambda _: transformers.Trainer and gp.TrainerCallback(),
    "LightningCallback": lambda _: gp.LightningCallback(),
}


def test_every_entry_point_is_tried():
    public = {name: getattr(gp, name) for name in gp.__all__}
    entry_points = {name for name, value in public.items() if type(value) is FunctionType or name.endswith("Callback")}
    assert entry_points == USES.keys()


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_an_entry_point_leaves_the_process_as_it_was(name, tmp_path):
    USES[name](tmp_path)  # importing a library may change any of these
    signal.siginterrupt(signal.SIGINT, False)
    try:
        before = state()
        USES[name](tmp_path)
        after = state()
    finally:
        signal.siginterrupt(signal.SIGINT, True)
    assert [part for part in before if before[part] != after[part]] == []


@pytest.mark.slow
def test_no_function_of_a_library_is_left_wrapped_after_its_first_use(tmp_path):
    for use in USES.values():
        use(tmp_path)
    functions = (one for one in functions_of_libraries().values() if type(one) is FunctionType)
    assert [one for one in functions if one.__code__.co_filename.startswith(gp.__path__[0])] == []
