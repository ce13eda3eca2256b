"""On a real NVIDIA GPU, against independent readings. Needs neither IPython nor Altair."""

import time

import pynvml
import pytest
import torch
from torch import nn

import greenprof as gp
from tests.support.allocator import allocator_peak, train
from tests.support.basics import MIB, by_domain, by_layer, run_python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs an NVIDIA GPU"),
]


@pytest.fixture
def work():
    """A model whose second layer does a quarter of the first one's arithmetic, and its input."""
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 1024)).cuda().requires_grad_(False)
    batch = torch.randn(8192, 4096, device="cuda")
    synchronised_s(model, batch, 10)
    return model, batch


@pytest.fixture
def handle():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def synchronised_s(model, batch, calls):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        model(batch)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def test_profiling_does_not_initialise_cuda():
    printed = run_python("""
        import torch, greenprof as gp
        with gp.profile() as run:
            torch.nn.Linear(2, 2)(torch.ones(2))
        print(torch.cuda.is_initialized(), len(run.gpus) > 0)
    """)
    assert printed == "False True"


def test_recording_operators_on_the_cpu_creates_no_cuda_context():
    printed = run_python("""
        import torch, greenprof as gp
        with gp.profile(ops=True):
            torch.nn.Linear(2, 2)(torch.ones(2))
        print(torch._C._cuda_hasPrimaryContext(0))
    """)
    assert printed == "False"


def test_queued_work_is_awaited_at_both_edges(work):
    model, batch = work
    expected_s = synchronised_s(model, batch, 30)
    for _ in range(100):
        model(batch)
    with gp.profile() as run:
        for _ in range(30):
            model(batch)
    assert run.wall_s == pytest.approx(expected_s, rel=0.25)


def test_layer_times_are_the_gpus(work):
    model, batch = work
    expected = {str(index): synchronised_s(layer, batch, 30) for index, layer in enumerate(model)}
    with gp.profile() as run:
        for _ in range(30):
            model(batch)
    assert by_layer(run).self_s[["0", "1"]].to_dict() == pytest.approx(expected, rel=0.25)
    assert set(run.layers.device) == {"cuda:0"}
    assert run.outside_s < run.wall_s / 4


def test_a_cuda_graph_can_be_captured_inside_a_block(work):
    model, batch = work
    graph = torch.cuda.CUDAGraph()
    with gp.profile() as run:
        with torch.cuda.graph(graph):
            output = model(batch)
        graph.replay()
    torch.testing.assert_close(output, model(batch))
    assert not any("failed" in note for note in run.notes)


def test_memory_agrees_with_torch_and_nvml(handle):
    torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")
    held = torch.cuda.memory_allocated()
    with gp.profile() as outer:
        torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
        with gp.profile() as inner:
            torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert outer.gpus.peak_allocated_bytes[0] == held + 512 * MIB
    assert inner.gpus.peak_allocated_bytes[0] == held + 64 * MIB
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    assert outer.gpus.total_bytes[0] == memory.total
    assert outer.gpus.used_bytes[0] == pytest.approx(memory.used, abs=64 * MIB)


def test_energy_agrees_with_the_counter_read_directly(work, handle):
    model, batch = work
    before_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    with gp.profile() as run:
        end = time.perf_counter() + 5
        while time.perf_counter() < end:
            synchronised_s(model, batch, 5)
    expected_j = (pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) - before_mj) / 1e3
    assert by_domain(run).energy_j["gpu0"] == pytest.approx(expected_j, rel=0.06)
    assert run.timeline["gpu0:gpu_percent"].max() > 50


def test_backward_times_are_the_gpus_and_the_phases_add_up(work):
    model, batch = work
    model.requires_grad_(True)(batch).sum().backward()
    with gp.profile() as run:
        for _ in range(10):
            model(batch).sum().backward()
    # Backward, the first layer makes one product of its forward size, and the second two of a quarter of that.
    assert by_layer(run).backward_s["0"] == pytest.approx(by_layer(run).self_s["0"], rel=0.35)
    assert by_layer(run).backward_s["1"] == pytest.approx(by_layer(run).self_s["0"] / 2, rel=0.35)
    assert run.forward_s + run.backward_s == pytest.approx(run.wall_s, rel=0.15)
    assert by_layer(run).allocated_growth_bytes["1"] == 8192 * 1024 * 4


def test_kernels_lie_under_their_layers(work):
    model, batch = work
    with gp.profile(ops=True) as run:
        model(batch)
    assert set(run.ops[run.ops.kind == "kernel"].layer) >= {"0", "1"}


def test_a_benchmark_waits_for_the_gpu(work):
    model, batch = work
    assert gp.benchmark(model, batch).median_s == pytest.approx(synchronised_s(model, batch, 30) / 30, rel=0.2)


def test_layers_energies_add_up_to_the_whole(work):
    result = gp.benchmark(*work, layer_energy=True, idle=True, seconds=3)
    assert result.layers_energy_j == pytest.approx(result.energy_per_call_j, rel=0.15)
    assert 0 < result.above_idle_j < result.energy_per_call_j


def test_every_suite_operator_runs_on_cuda(tmp_path):
    pytest.importorskip("bs4", reason="reading a suite file needs beautifulsoup4")
    from greenprof.suites.cases import FAMILY

    sizes = "input_shape: 2x8x8x8, output_channels: 8, matrix_m: 32, matrix_k: 32, matrix_n: 32"
    cases = "".join(f"\n- {{operator: {name}, {sizes}, precision_modes: [fp32, int8]}}" for name in FAMILY)
    (tmp_path / "suite.yaml").write_text(f"backend: torch_cuda\nbenchmarks:{cases}")
    table = gp.suite(tmp_path / "suite.yaml", output_dir=tmp_path, energy=False).table
    assert "failed" not in set(table.status)
    assert (table.max_abs_error[table.precision == "fp32"] < 0.02).all()  # convolutions may use TF32


def transformer():
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 6).cuda(), (256, 512)


def convolutional():
    blocks = (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(16))
    return nn.Sequential(*blocks).cuda(), (64, 56, 56)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("make", [transformer, convolutional])
def test_the_followed_and_the_planned_peak_are_max_memory_allocated(make, autocast):
    def step(rows):
        model, shape = make()
        train(model, torch.ones(rows, *shape, device="cuda"), autocast=autocast)

    step(2)  # cuBLAS keeps the workspace that it takes at its first call
    truth = allocator_peak(lambda: step(32), "cuda")
    with gp.profile(memory=True) as run:
        step(32)
    model, shape = make()
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        plan = gp.plan_memory(model, (32, *shape), optimizer=torch.optim.AdamW, limit=2 * truth)
    assert [run.peak_tensor_bytes, plan.peak_tensor_bytes] == pytest.approx([truth] * 2, rel=0.05)
    rows = plan.max_batch_size
    fitting, larger = (allocator_peak(lambda n=n: step(n), "cuda") for n in (rows, max(rows + 1, int(1.1 * rows))))
    assert fitting <= 2 * truth < larger


def test_running_out_of_gpu_memory_names_the_layer_and_the_request():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1 << 20)).cuda()
    with pytest.raises(torch.OutOfMemoryError), gp.profile() as run:
        model(torch.ones(1 << 20, 1, device="cuda"))
    failure = run.records.out_of_memory
    assert (failure.device, failure.place.layer, failure.asked_bytes) == ("cuda:0", "1", 4 << 40)


def test_steps_end_when_the_gpus_work_does(work):
    model, batch = work
    truth_s = synchronised_s(model, batch, 50) / 50
    with gp.profile() as run:
        for _ in range(50):
            model(batch)
    assert (run.steps["count"].sum(), run.step_s) == (50, pytest.approx(truth_s, rel=0.2))
