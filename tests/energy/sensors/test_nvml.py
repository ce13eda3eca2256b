"""GPU energy, through the real pynvml over a fake library."""

import time

import pytest

import greenprof as gp
from greenprof._util import threads
from tests.fakes.nvml import GPU_IS_LOST, NOT_READY, NOT_SUPPORTED, UNKNOWN
from tests.support.basics import MIB, by_domain, sleep_profiled

TICK_S = 0.1


def test_gpu_and_cpu_are_read_together(nvml, powercap, clock):
    nvml.add(200, percent=70, used_bytes=512 * MIB)
    package = powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        package.add(30)
        clock.sleep(1)
    assert run.energy_j == pytest.approx(30 + 200 * run.wall_s, abs=200 * TICK_S * 1.5)
    assert (run.energy_status, by_domain(run).method["gpu0"]) == ("measured", "counter")
    assert "not this process alone" in by_domain(run).scope["gpu0"]
    gpu = run.gpus.iloc[0]
    assert (gpu.used_bytes, gpu.free_bytes, gpu.total_bytes) == (512 * MIB, (16384 - 512) * MIB, 16384 * MIB)
    last = run.timeline.iloc[-1]
    assert (last["gpu0:power_w"], last["gpu0:gpu_percent"], last["gpu0:gpu_memory_bytes"]) == (200, 70, 512 * MIB)
    assert run.system["gpus"] == "Fake GPU"


def test_without_a_counter_power_is_integrated(nvml, clock):
    nvml.add(200, energy_status=NOT_SUPPORTED)
    run = sleep_profiled(2)
    assert run.energy_j == pytest.approx(200 * run.wall_s, rel=0.05)
    assert by_domain(run).method["gpu0"] == "integrated power"


def test_a_short_block_never_reads_zero_or_one_tick(nvml, clock):
    nvml.add(200)
    runs = [sleep_profiled(0.02) for _ in range(12)]
    short = [run for run in runs if run.wall_s < TICK_S]
    assert short
    assert {run.energy_j for run in short} == {None}
    assert all("benchmark" in by_domain(run).fix["gpu0"] for run in short)


def test_a_counter_that_is_not_ready_at_the_start_falls_back(nvml, clock):
    card = nvml.add(200, energy_status=NOT_READY)
    with gp.profile() as run:
        clock.sleep(0.5)
        card.energy_status = 0
        clock.sleep(0.5)
    assert run.energy_j == pytest.approx(200 * run.wall_s, rel=0.1)
    assert by_domain(run).method["gpu0"] == "integrated power"


def test_a_gpu_lost_in_the_run_leaves_a_marked_gap(nvml, clock):
    card = nvml.add(200)
    with gp.profile() as run:
        began = clock.time
        clock.sleep(0.8)
        card.energy_status = card.power_status = GPU_IS_LOST
        alive_s = clock.time - began
        clock.sleep(0.8)
    row = by_domain(run).loc["gpu0"]
    assert (run.status, row.status) == ("ok", "partial")
    assert "lost" in row.reason.lower()
    assert row.energy_j == pytest.approx(200 * alive_s, abs=200 * 3 * TICK_S)


def test_a_stuck_counter_is_never_zero_joules(nvml, clock):
    nvml.add(150, is_stuck=1)
    run = sleep_profiled(2)
    assert "stuck" in by_domain(run).reason["gpu0"]
    assert run.energy_j == pytest.approx(150 * run.wall_s, rel=0.05)


def test_a_card_with_neither_reading_is_unknown(nvml, clock):
    nvml.add(200, energy_status=NOT_SUPPORTED, power_status=NOT_SUPPORTED)
    run = sleep_profiled(0.4)
    assert (run.energy_j, run.energy_status) == (None, "unavailable")
    assert "Not Supported" in by_domain(run).reason["gpu0"]


def test_a_driver_that_does_not_start_is_reported(nvml, clock):
    nvml.init_status.value = UNKNOWN
    assert "nvidia-smi" in by_domain(sleep_profiled(0)).fix["gpu0"]


@pytest.mark.parametrize(
    ("setting", "cards"),
    [
        ("1", [1]),
        ("2,0", [2, 0]),
        ("GPU-2abc-0000", [2]),
        ("GPU-1a", [1]),
        ("1,-1,0", [1]),
        ("0,7,1", [0]),
        ("", []),
        ("1,1", []),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices_picks_the_cards(nvml, monkeypatch, setting, cards, clock):
    for watts in (100, 200, 300):
        nvml.add(watts)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    run = sleep_profiled(0)
    assert list(run.gpus.uuid) == [f"GPU-{card}abc-0000" for card in cards]
    assert [run.timeline[f"gpu{index}:power_w"].max() for index in range(len(cards))] == [100 * (c + 1) for c in cards]


def test_once_cuda_is_initialised_its_own_order_wins(nvml, monkeypatch, clock):
    nvml.add(100)
    nvml.add(200)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("greenprof.torch_utils.devices.cuda_uuids", lambda: ["1abc-0000"])
    assert list(sleep_profiled(0).gpus.uuid) == ["GPU-1abc-0000"]


def test_a_mig_slice_has_no_energy_of_its_own(nvml, monkeypatch, clock):
    nvml.add(200)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-5555-0000")
    run = sleep_profiled(0.4)
    assert run.energy_j is None
    assert "MIG" in by_domain(run).reason["gpu0"]


@pytest.mark.slow
def test_a_gpu_that_hangs_holds_up_neither_the_block_nor_the_other_gpu(nvml):
    card, _ = nvml.add(100), nvml.add(200)
    try:
        with gp.profile() as run:
            time.sleep(0.5)
            card.hangs = 1
            time.sleep(0.5)
        later = sleep_profiled(0)
    finally:
        card.hangs = 0
        for thread in threads.running.copy():
            thread.join() if thread.name == "greenprof-nvml" else None
    assert "hung" in by_domain(run).reason["gpu0"] and "hung" in by_domain(later).reason["gpu0"]
    assert by_domain(run).power_w["gpu1"] == pytest.approx(200, rel=0.15)
