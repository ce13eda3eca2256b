"""Host-bound models on CUDA, Apple GPUs, and the stacks that LLMs are run with."""

import concurrent.futures
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import greenprof as gp
from greenprof.system import peaks
from greenprof.views.pages.registry import page_of
from tests.fakes import cuda
from tests.fakes.cuda import FakeGpu, Kernel
from tests.support.language_models import llama
from tests.support.simulated_work import Timed, TimedOptimizer, batch

OUTSIDE = "Most time is outside the model"


class HostBound(Kernel):
    """The host takes three times as long to launch it as the GPU takes to run it."""

    def forward(self, x):
        self.gpu.sleep(self.cost - cuda.LAUNCH_S)
        self.gpu.launch(self.cost / 3)
        return x


@pytest.mark.slow
@pytest.mark.parametrize(("token_s", "event_s", "tokens"), [(0.02, 3e-6, 150), (0.03, 2e-5, 150), (0.026, 1e-5, 20)])
def test_sampling_keeps_to_its_budget_and_out_of_the_step(work, monkeypatch, token_s, event_s, tokens):
    monkeypatch.setattr(cuda, "EVENT_S", event_s)
    gpu = FakeGpu(work, monkeypatch, count=1)
    model = nn.Sequential(*(HostBound(gpu, share * token_s / 420) for share in (0.5, 1.5) * 210))
    with gp.profile(energy=False) as run, torch.no_grad():
        for _ in range(tokens):
            model(gpu.batch())
            gpu.wait()
    assert run.wall_s <= 1.02 * tokens * token_s and run.step_s == pytest.approx(token_s, rel=0.005)
    assert run.steps.wall_s[0] <= 1.15 * token_s
    assert run.layers.self_s[2::2].sum() / run.layers.self_s.sum() == pytest.approx(0.75, abs=0.07)


def test_one_call_that_the_gpu_is_behind_in_is_timed_layer_by_layer(work, monkeypatch):
    gpu = FakeGpu(work, monkeypatch, count=1)
    model = nn.Sequential(*(Kernel(gpu, cost) for cost in (1e-3, 3e-3) * 200))
    with gp.profile(energy=False) as run, torch.no_grad():
        model(gpu.batch())
    assert run.traced_share == 1 and run.layers.self_s[2::2].sum() == pytest.approx(0.6, rel=0.02)


def test_a_model_that_waits_for_the_gpu_at_its_end_is_not_taken_for_host_bound(work, monkeypatch):
    gpu = FakeGpu(work, monkeypatch, count=1)
    model = nn.Sequential(*(Kernel(gpu, cost) for cost in (1e-4, 3e-4) * 50))
    model.register_forward_hook(lambda *_: gpu.wait())
    with gp.profile(energy=False) as run, torch.no_grad():
        for _ in range(100):
            model(gpu.batch())
    assert run.traced_share < 1
    assert run.layers.self_s[2::2].sum() == pytest.approx(100 * 50 * 3e-4, rel=0.03)


def test_a_backward_pass_too_costly_to_sample_keeps_its_total(work, monkeypatch):
    monkeypatch.setattr(cuda, "EVENT_S", 2e-4)
    gpu = FakeGpu(work, monkeypatch, count=1)
    model = nn.Sequential(*(Kernel(gpu, 1e-6) for _ in range(100)))
    with gp.profile(energy=False) as run:
        for _ in range(5):
            model(gpu.batch()).sum().backward()
    assert run.layers.backward_s[1:].isna().all() and run.layers.backward_s[0] >= 5 * 100 * 2e-6
    assert run.layers.backward_s[0] == pytest.approx(run.backward_s, abs=5 * 3 * 2e-4)  # the events at its edges


class OnMps(torch.Tensor):
    device = torch.device("mps", 0)


class FakeMps:
    """A queue of work, behind `torch.mps`."""

    def __init__(self, clock, monkeypatch, *, is_available=True):
        self.clock, self.free_at = clock, 0.0
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.mps, "synchronize", self.wait)

    def wait(self):
        self.clock.sleep(max(0.0, self.free_at - self.clock.now()))

    def model(self):
        def queue(module, args, output):
            self.clock.sleep(0.002)
            self.free_at = max(self.free_at, self.clock.now()) + 0.048
            return output.as_subclass(OnMps)

        (layer := nn.Linear(4, 4)).register_forward_hook(queue)
        return nn.Sequential(layer)

    def profiled(self, after_each_call):
        model = self.model()
        with gp.profile(energy=False) as run, torch.no_grad():
            for _ in range(50):
                model(torch.ones(8, 4))
                after_each_call()
            self.wait()
        return run


def test_an_mps_loop_that_waits_anyway_is_model_time(work, monkeypatch):
    mps = FakeMps(work, monkeypatch)
    run = mps.profiled(mps.wait)
    assert run.wall_s == pytest.approx(50 * 0.05) and run.forward_s >= 0.97 * run.wall_s
    assert OUTSIDE not in set(run.advice.finding) and page_of(run).sentences().startswith("The forward pass takes")


def test_on_mps_a_loss_module_ends_no_step_and_other_threads_never_wait(work, monkeypatch):
    mps, waiters = FakeMps(work, monkeypatch), set()
    monkeypatch.setattr(torch.mps, "synchronize", lambda: (waiters.add(threading.get_ident()), mps.wait()))
    model, loss, transform = mps.model(), nn.Identity(), nn.Tanh()
    with gp.profile(energy=False) as run, torch.no_grad(), ThreadPoolExecutor(1) as pool:
        for _ in range(30):
            loss(model(pool.submit(transform, torch.ones(8, 4)).result()))
            mps.wait()
    assert run.forward_s >= 0.9 * run.wall_s and waiters == {threading.get_ident()}


def test_an_mps_loop_that_keeps_the_gpu_fed_is_left_to_do_so_and_gets_no_split(work, monkeypatch):
    run = FakeMps(work, monkeypatch).profiled(lambda: work.sleep(0.03))
    assert run.wall_s < 1.15 * 50 * 0.048  # with a wait after every call, it would take 4 s
    assert run.forward_s is run.outside_s is None and run.advice.empty and "no split" in page_of(run).sentences()


def test_a_device_that_cannot_be_waited_for_gets_no_split_and_no_advice(work, monkeypatch):
    mps = FakeMps(work, monkeypatch, is_available=False)
    run = mps.profiled(mps.wait)
    assert run.forward_s is None and run.advice.empty


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_once_where_autograd_has_a_thread_for_the_device(work, monkeypatch, reentrant):
    blocks, original = [nn.Sequential(Timed(work, 1), nn.Tanh()) for _ in range(4)], torch.autograd._engine_run_backward

    class Model(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    def in_device_thread(*args, **kwargs):
        if threading.current_thread().name.startswith("device"):
            return original(*args, **kwargs)
        return pool.submit(original, *args, **kwargs).result()

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", in_device_thread)
    model, optimizer = Model(blocks), TimedOptimizer(work, 0)
    with concurrent.futures.ThreadPoolExecutor(1, "device") as pool, gp.profile() as run:
        for _ in range(3):
            model(batch()).sum().backward()
            optimizer.step()
    assert (run.layers.self_s + run.layers.backward_s).sum() == pytest.approx(run.wall_s) == 3 * 4 * 4


def test_a_macs_memory_is_its_physical_footprint(monkeypatch):
    class Usage(ctypes.Structure):  # `struct rusage_info_v4` in <sys/resource.h>, as far as these fields
        _fields_ = (
            ("uuid", ctypes.c_uint8 * 16),
            ("up_to_wired_size", ctypes.c_uint64 * 6),
            ("resident_size", ctypes.c_uint64),
            ("phys_footprint", ctypes.c_uint64),
            ("up_to_logical_writes", ctypes.c_uint64 * 20),
            ("lifetime_max_phys_footprint", ctypes.c_uint64),
        )

    def proc_pid_rusage(pid, flavour, buffer):
        usage = Usage.from_buffer(buffer)
        usage.resident_size, usage.phys_footprint, usage.lifetime_max_phys_footprint = 1, 5, 7
        return 0

    with monkeypatch.context() as on_a_mac:
        on_a_mac.setattr("sys.platform", "darwin")
        on_a_mac.setattr(peaks, "_rusage_reader", lambda: proc_pid_rusage)
        assert peaks._read_rss()[:2] == (5, 7)


@pytest.mark.slow
def test_generate_with_a_static_cache_is_model_time(work):
    from transformers import CompileConfig

    def slow_backend(graph, _):
        return lambda *inputs: (work.sleep(1), graph(*inputs))[1]

    model, config = llama(eos_token_id=None).eval(), CompileConfig(backend=slow_backend, mode=None)
    config._compile_all_devices = True  # as it is on CUDA and MPS
    options = {"max_new_tokens": 6, "cache_implementation": "static", "compile_config": config, "do_sample": False}
    expected = model.generate(torch.ones(1, 4).long(), **options)
    with gp.profile() as run:
        tokens = model.generate(torch.ones(1, 4).long(), **options)
    assert tokens.equal(expected) and run.forward_s == pytest.approx(run.wall_s) == 5 and run.compilations.empty
    assert run.layers.set_index("type").calls["LlamaForCausalLM (compiled)"] == 5


@pytest.mark.slow
def test_a_model_with_a_device_map_keeps_its_macs():
    accelerate, model = pytest.importorskip("accelerate"), nn.Sequential(nn.Linear(8, 4), nn.ReLU())
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    with gp.profile() as run:
        model(torch.ones(2, 8))
    assert run.flops == 2 * 2 * 8 * 4


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("Linear4bit", {}), ("Linear8bitLt", {"has_fp16_weights": False})])
def test_a_quantised_layer_keeps_its_parameters_and_macs(kind, options):
    model = nn.Sequential(getattr(pytest.importorskip("bitsandbytes").nn, kind)(256, 128, bias=False, **options)).to(
        "cpu"
    )
    with gp.profile() as run, torch.no_grad():
        model(torch.ones(2, 256))
    assert (run.layers.params[1], run.layers.macs[1]) == (256 * 128, 2 * 256 * 128)
