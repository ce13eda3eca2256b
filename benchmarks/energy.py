"""Is the energy right? Against a simulated meter with a known power law, and on a real GPU where there is one."""

import contextlib
import importlib.util
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
import pynvml
import torch
import workloads
from harness import Targets

import greenprof as gp

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.fakes.layers import Draw
from tests.fakes.nvml import FakeNvml, build
from tests.fakes.powercap import Powercap

LOADS = [(20, 0.006), (100, 0.001), (45, 0.003), (80, 0.002), (60, 0.004)]  # watts and seconds
IDLE_W, NOISE, TRIALS = 10, 0.02, 15


def repeat(call, seconds):
    calls, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        call()
        calls += 1
    return calls


def by_zeus(call, seconds):
    from zeus.monitor import ZeusMonitor

    monitor = ZeusMonitor(gpu_indices=[0], cpu_indices=[])
    monitor.begin_window("work", sync_execution=False)
    calls = repeat(call, seconds)
    return monitor.end_window("work", sync_execution=False).total_energy / calls


def by_codecarbon(call, seconds):
    with peers.codecarbon_tracker() as tracker:
        calls = repeat(call, seconds)
    return tracker.final_emissions_data.gpu_energy * 3.6e6 / calls


def by_greenprof(call, seconds):
    return gp.benchmark(call, seconds=seconds, layers=False).energy_per_call_j


def error_per_call(tool, model, card):
    """Against what the card really drew from one call's end to the next's, over the last 40."""
    ends_j = []
    measured_j = tool(lambda: (model(None), ends_j.append(card.true_j)), 1.0)
    return abs(measured_j / ((ends_j[-1] - ends_j[-41]) / 40) - 1)


def on_meter(targets, label, model, card, tools):
    x, true_j = torch.ones(1), [watts * seconds for watts, seconds in LOADS]
    result = gp.benchmark(model, x, layer_energy=True)
    layers = result.layers[1:]
    for (watts, _), truth, row in zip(LOADS, true_j, layers.itertuples(), strict=True):
        print(
            f"{label}, {watts} W layer: measured {row.energy_per_call_j / truth - 1:+.1%} "
            f"(± {row.uncertainty_j / truth:.1%}), shared by time {row.attributed_energy_j / truth - 1:+.0%}"
        )
    targets.at_most(f"{label}, worst layer", (layers.energy_per_call_j / true_j - 1).abs().max(skipna=False), 0.1)
    errors = {name: [] for name in tools}
    for _ in range(TRIALS):
        for name, tool in tools.items():
            time.sleep(random.uniform(0.1, 0.2))  # at rest, and out of step with the ticks
            errors[name].append(error_per_call(tool, model, card))
    for name, found in errors.items():
        print(f"{label}, a call from 1 s, {name}: mean error {statistics.fmean(found):.1%}, worst {max(found):.1%}")
    targets.at_most(f"{label}, worst energy per call", max(errors["greenprof"]), 0.02)


def reading_share(targets, nvml, card):
    """The time that the card spends answering, over the time of the work, for a quick driver and a slow one."""
    usual_s = card.read_s
    for card.read_s in (usual_s, 0.005):
        calls = []

        def work(calls=calls):
            nvml.work(card, 100, 0.01)
            calls.append((time.perf_counter(), card.reading_s))

        def profiled():
            with gp.profile():
                repeat(work, 8)

        for name, run in {"a profile": profiled, "a benchmark": lambda: gp.benchmark(work, seconds=8)}.items():
            calls.clear()
            run()
            (began, before_s), (ended, after_s) = calls[0], calls[-1]
            label = f"Simulated NVML, {card.read_s * 1e3:g} ms a read, share of {name} spent reading"
            targets.at_most(label, (after_s - before_s) / (ended - began), 0.01)
    card.read_s = usual_s


def simulated(targets):
    with tempfile.TemporaryDirectory() as folder:
        nvml = FakeNvml(build("cc", folder))
        card, pynvml.nvmlLib = nvml.add(IDLE_W, noise=NOISE), nvml.library
        model = torch.nn.Sequential(*(Draw(nvml, card, *load) for load in LOADS))
        os.environ |= {"GREENPROF_POWERCAP_ROOT": folder, "CUDA_VISIBLE_DEVICES": "0"}
        Path(folder, "nvidia-smi").symlink_to(shutil.which("true"))  # how CodeCarbon knows that there is a GPU
        os.environ["PATH"] += os.pathsep + folder
        tools = {"zeus": by_zeus, "codecarbon": by_codecarbon}
        tools = {"greenprof": by_greenprof} | {n: tool for n, tool in tools.items() if importlib.util.find_spec(n)}
        on_meter(targets, "Simulated NVML", model, card, tools)
        reading_share(targets, nvml, card)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with Powercap(Path(folder)).following(lambda: 1000 * nvml.millijoules(card)):
            on_meter(targets, "Simulated powercap", model, card, {"greenprof": by_greenprof})


def resnet_on_gpu():
    with contextlib.suppress(ImportError, OSError):
        return workloads.resnet().model.cuda()
    import torchvision  # without the network: the same layers, with random weights

    return torchvision.models.resnet50().cuda().eval()


def real(targets):
    model, images = resnet_on_gpu(), torch.randn(128, 3, 224, 224, device="cuda")
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")

    @torch.inference_mode()
    def call():
        model(images)
        torch.cuda.synchronize()

    repeat(call, 5)  # a warm GPU draws more
    ratios = []
    for _ in range(3):  # Zeus's method: the counter at both ends of a long window
        before_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        calls = repeat(call, 8)
        theirs = (pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) - before_mj) / 1e3 / calls
        energy = gp.benchmark(call, seconds=8, layers=False).energy.set_index("domain")
        ratios.append(energy.energy_per_call_j["gpu0"] / theirs)
    targets.at_most("Real GPU, total against Zeus's method", abs(statistics.median(ratios) - 1), 0.02)
    result = gp.benchmark(model, images, seconds=3, layer_energy=70)
    targets.at_most(
        "Real GPU, ResNet-50 unexplained", abs(result.unexplained_energy_j / result.energy_per_call_j), 0.15
    )


if __name__ == "__main__":
    targets = Targets()
    if sys.argv[1:] == ["real"]:
        real(targets)
    elif sys.argv[1:] == ["simulated"] or not torch.cuda.device_count():
        simulated(targets)
    else:  # a process has one NVML library
        targets.missed += ["simulated"] * bool(subprocess.call([sys.executable, __file__, "simulated"]))
        real(targets)
    targets.exit()
