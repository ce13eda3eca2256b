"""NVIDIA drivers that are old or lack a function, machines with unlike cards, containers and Windows."""

import os
import subprocess
import sys

import pytest

from greenprof.system import gpus, nvidia
from greenprof.torch_utils import devices
from tests.fakes.nvml import NEWER_THAN_2020
from tests.support.basics import MIB, ROOT, by_domain, linux_only, powers, program, sleep_profiled

HOST_ID = 5_000_000  # above the largest process id of Linux
FIGURES = {
    "name": "Fake GPU",
    "uuid": "GPU-0abc-0000",
    "used_bytes": 512 * MIB,
    "gpu_percent": 70,
    "other_processes": 1,
    "throttled": "power cap",
    "power_w": pytest.approx(200, rel=0.06),
}


def add_a_busy_card(nvml):
    users = {"process": os.getpid(), "second_process": os.getppid(), "percents": (20, 60)}
    nvml.add(200, percent=70, used_bytes=512 * MIB, throttles=0x4, **users)


def figures_of(run):
    return {name: getattr(run.records.gpus[0], name) for name in FIGURES}


def test_a_driver_from_2020_gives_every_figure(nvml_2020, clock):
    assert not any(hasattr(nvml_2020.library, name) for name in NEWER_THAN_2020)
    add_a_busy_card(nvml_2020)
    run = sleep_profiled(2)
    assert figures_of(run) == FIGURES
    assert run.process_energy_j == pytest.approx(run.energy_j / 4)
    assert {note.code for note in run.records.note_details} == {"gpu_shared", "gpu_throttled"}


@pytest.mark.parametrize(
    ("functions", "lost"),
    [
        ("Name", "name"),
        ("UUID", "uuid"),
        ("MemoryInfo", "used_bytes"),
        ("UtilizationRates", "gpu_percent"),
        ("ComputeRunningProcesses_v3 ComputeRunningProcesses", "other_processes"),
        ("CurrentClocksEventReasons CurrentClocksThrottleReasons", "throttled"),
        ("CurrentClocksThrottleReasons", None),  # as in CUDA 14
        ("TotalEnergyConsumption", None),
        ("FieldValues PowerUsage", None),
        ("ProcessUtilization", None),
    ],
)
def test_a_missing_function_costs_only_its_own_figure(functions, lost, nvml, clock, monkeypatch):
    class Library:
        def __getattr__(self, name):
            if name.removeprefix("nvmlDeviceGet") in functions.split():
                raise AttributeError(name)
            return getattr(nvml.library, name)

    monkeypatch.setattr("pynvml.nvmlLib", Library())
    add_a_busy_card(nvml)
    run = sleep_profiled(2)
    assert figures_of(run) == FIGURES | ({lost: None} if lost else {})
    assert [note.code for note in run.records.note_details].count("gpu_figure_unknown") == bool(lost)
    assert (run.process_energy_j is None) == ("Process" in functions)


@pytest.fixture
def unlike_cards(nvml, monkeypatch):
    """CUDA's first card is NVML's second, which draws 300 W."""
    nvml.add(100, model=1), nvml.add(300, model=2)
    uuids = iter(2 * [f"GPU-{'-'.join(digit * size for size in (8, 4, 4, 4, 12))}" for digit in "12"] * 9)
    monkeypatch.setattr("pynvml.nvmlDeviceGetUUID", lambda _: next(uuids))
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    nvidia._ask_driver.cache_clear()
    yield
    nvidia._ask_driver.cache_clear()


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize(("setting", "watts"), [(None, [300, 100]), ("0", [300]), ("1", [100])])
def test_unlike_cards_are_numbered_as_cuda_numbers_them(setting, watts, unlike_cards, clock, monkeypatch, tmp_path):
    source = ROOT / "tests/fakes/libcuda.c"
    subprocess.run([program("cc", "gcc"), "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    if setting:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert powers(sleep_profiled(2)) == pytest.approx({f"gpu{n}": each for n, each in enumerate(watts)}, rel=0.06)


@pytest.mark.parametrize(
    ("settings", "watts"),
    [
        ({}, {"nvml0": 100, "nvml1": 300}),
        ({"CUDA_VISIBLE_DEVICES": "0"}, {}),
        ({"CUDA_VISIBLE_DEVICES": "GPU-22"}, {"gpu0": 300}),
        ({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, {"gpu0": 100}),
    ],
)
def test_unlike_cards_are_not_guessed_at_if_cuda_cannot_be_asked(settings, watts, unlike_cards, clock, monkeypatch):
    monkeypatch.setattr(sys, "executable", "no-such-program")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    run = sleep_profiled(2)
    assert powers(run) == pytest.approx(watts, rel=0.06)
    assert watts or "different kinds" in by_domain(run).reason["gpu0"]


@pytest.mark.parametrize(
    ("torch_is_on", "settings", "others", "share"),
    [
        (None, {"process": HOST_ID}, None, None),  # it may be this process, through another framework
        (None, {"process": HOST_ID, "second_process": HOST_ID + 1, "percents": (20, 60)}, 1, None),
        ([0], {"process": HOST_ID}, 0, 1),
        ([0], {"process": HOST_ID, "second_process": HOST_ID + 1, "percents": (20, 60)}, 1, None),
        ([0], {}, 0, None),  # the driver lists nobody, although this process is there
        ([], {"process": HOST_ID}, 1, None),
    ],
)
def test_in_a_container_an_unknown_share_is_not_zero(torch_is_on, settings, others, share, nvml, clock, monkeypatch):
    nvml.add(100, **settings)
    if torch_is_on is not None:
        monkeypatch.setattr(devices, "cuda_uuids", lambda: ["0abc-0000"])
        monkeypatch.setattr(devices, "cuda_devices_in_use", lambda: torch_is_on)
    run = sleep_profiled(2)
    assert (run.records.gpus[0].other_processes, run.process_energy_j) == (others, share and run.energy_j)


@pytest.mark.parametrize("driver", ["nvml", "nvml_2020"])
@pytest.mark.parametrize(
    ("percents", "others", "share"), [((0, 0), 0, 1), ((98, 2), 0, 0.98), ((0, 2), 0, 1), ((40, 60), 1, 0.4)]
)
def test_on_windows_a_desktop_program_is_a_neighbour_only_if_it_is_busy(
    percents, others, share, driver, request, clock, monkeypatch
):
    monkeypatch.setattr(gpus, "_is_windows", lambda: True)
    request.getfixturevalue(driver).add(100, process=os.getpid(), desktop_processes=30, percents=percents)
    run = sleep_profiled(2)
    assert (run.records.gpus[0].other_processes, len(run.notes)) == (others, others)
    assert run.process_energy_j == pytest.approx(share * run.energy_j)


@pytest.mark.slow
def test_a_child_process_on_the_gpu_is_ours(nvml, clock):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        nvml.add(100, process=child.pid)
        run = sleep_profiled(1)
    assert (run.records.gpus[0].other_processes, run.process_energy_j) == (0, run.energy_j)
