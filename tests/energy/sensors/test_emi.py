"""CPU energy on Windows, through the real ctypes calls and a fake of the libraries under them."""

import ctypes

import pytest

import greenprof as gp
from greenprof._util import threads
from greenprof.energy.sensors import emi, registry
from tests.fakes.emi import ACCESS_DENIED, DEVICE_REMOVED, GEN_FAILURE, FakeWindows, build
from tests.support.basics import by_domain, powers, program, sleep_profiled, spin

PACKAGE = {"RAPL_Package0_PKG": 40}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(program("cc", "gcc"), tmp_path_factory.mktemp("emi"))


@pytest.fixture
def windows(library, clock, monkeypatch):
    fake = FakeWindows(library, clock)
    monkeypatch.setattr(emi, "_is_windows", lambda: True)
    monkeypatch.setattr(ctypes, "WinDLL", fake.load, raising=False)
    monkeypatch.setattr(ctypes, "get_last_error", ctypes.get_errno, raising=False)
    monkeypatch.setattr(registry, "SENSORS", [emi.Emi() if one.name == "emi" else one for one in registry.SENSORS])
    yield fake
    assert fake.open_handles.value == 0


@pytest.mark.parametrize("name_padding", [0, 2, 12])
def test_the_package_and_its_memory_are_counted_and_its_parts_are_not(windows, name_padding):
    watts = {"RAPL_Package0_DRAM": 3, "RAPL_Package0_PP0": 25, "RAPL_Package0_PKG": 40, "RAPL_Package0_PP1": 5}
    windows.add(watts, name_padding=name_padding)
    run = sleep_profiled(2)
    assert (run.energy_j, run.energy_status) == (pytest.approx(2 * (40 + 3), rel=0.01), "measured")
    assert by_domain(run).power_w.to_dict() == pytest.approx(
        {"package-0": 40, "package-0/dram": 3, "package-0/core": 25, "package-0/uncore": 5}, rel=0.01
    )
    assert set(run.energy.sensor) == {"emi"}
    assert run.energy_estimate_j is None


def test_version_1_has_one_channel_to_a_meter(windows):
    windows.add(PACKAGE, version=1)
    windows.add({"RAPL_Package0_DRAM": 3}, version=1)
    assert powers(sleep_profiled(1)) == pytest.approx({"package-0": 40, "package-0/dram": 3}, rel=0.01)


def test_a_meter_for_every_core_costs_no_threads_and_is_opened_once(windows, clock):
    windows.add({**PACKAGE, "RAPL_Package0_Core0_CORE": 1})
    for core in range(1, 64):
        windows.add({f"RAPL_Package0_Core{core}_CORE": 0.5})
    windows.add({"Current Socket Power": 41})
    with gp.profile() as run:
        clock.sleep(1)
        assert sum(thread.name == "greenprof-emi" for thread in threads.running) == 1
    assert by_domain(run).power_w.to_dict() == pytest.approx({"package-0": 40}, rel=0.01)
    windows.opens.value = 0
    registry.all_domains()
    assert windows.opens.value == 0


@pytest.mark.parametrize("second_name", ["RAPL_Package0_PKG", "RAPL_Package1_PKG"])
@pytest.mark.parametrize(("second_w", "total_w"), [(40, 40), (30, 70)], ids=["mirror", "socket"])
@pytest.mark.parametrize("period_s", [0.001, 0.25])
def test_a_repeated_counter_counts_once_and_a_second_socket_adds(windows, second_name, second_w, total_w, period_s):
    windows.add(PACKAGE, period_s=period_s)
    windows.add({second_name: second_w}, period_s=period_s)
    run = sleep_profiled(2)
    assert (run.energy_j, run.energy_status) == (pytest.approx(2 * total_w, rel=0.01), "measured")
    assert run.energy.domain.is_unique


def test_a_counter_that_is_a_little_slower_than_the_readings_has_not_stalled(windows):
    windows.add(PACKAGE, period_s=0.25)
    run = sleep_profiled(10)
    assert (run.energy_j, run.energy_status) == (pytest.approx(400, rel=0.03), "measured")


def test_channels_of_one_meter_that_repeat_a_counter_count_once(windows):
    windows.add({f"RAPL_Package{die}_{kind}": watts for die in range(3) for kind, watts in [("PKG", 40), ("DRAM", 3)]})
    assert powers(sleep_profiled(1)) == pytest.approx({"package-0": 40, "package-0/dram": 3}, rel=0.01)


def test_a_part_that_the_cpu_does_not_meter_leaves_the_total_complete(windows):
    windows.add({**PACKAGE, "RAPL_Package0_DRAM": 0})
    run = sleep_profiled(2)
    assert (list(run.energy.domain), run.energy_status) == (["package-0"], "measured")


def test_a_counter_that_updates_late_is_right_within_its_uncertainty(windows, clock):
    windows.add(PACKAGE, period_s=1)
    clock.sleep(0.3)
    row = by_domain(sleep_profiled(10.5)).loc["package-0"]
    assert 0 < abs(row.energy_j - 40 * 10.5) <= row.uncertainty_j <= 2 * 40


def test_work_between_two_updates_is_unknown_not_zero(windows):
    windows.add(PACKAGE, period_s=1)
    run = sleep_profiled(0.2)
    assert (run.energy_j, run.energy_status) == (None, "unavailable")
    assert "too short" in run.energy.reason[0]


def test_a_package_that_never_counts_is_stuck_not_zero(windows):
    windows.add({"RAPL_Package0_PKG": 0})
    run = sleep_profiled(2)
    assert run.energy_j is None
    assert "stuck" in run.energy.reason[0]


def test_without_a_meter_there_is_one_reason_and_an_estimate(windows, clock):
    with gp.profile() as run:
        spin(0.1)
        clock.sleep(1)
    assert (list(run.energy.sensor), run.energy_j) == (["emi"], None)
    assert "virtual machines" in run.energy.reason[0]
    assert "Windows 11" in run.energy.fix[0]
    assert run.energy_estimate_j > 0


@pytest.mark.parametrize(
    ("fault", "reason", "fix"),
    [
        ({"open_error": ACCESS_DENIED}, "denies access", "administrator"),
        ({"request_error": DEVICE_REMOVED}, "disappeared", "Measure again"),
        ({"request_error": GEN_FAILURE}, f"code {GEN_FAILURE}", "driver"),
        ({"version": 3}, "version 3", "Upgrade greenprof"),
        ({"unit": 1}, "unknown unit", "Upgrade greenprof"),
        ({"claimed_size": 0xFFFF_FFFF}, "damaged", "driver"),
        ({"metadata_cut": 4}, "damaged", "driver"),
        ({"metadata_cut": 60}, "damaged", "driver"),
        ({"metadata_cut": 4, "version": 1}, "damaged", "driver"),
        ({"name_padding": 1}, "damaged", "driver"),
        ({"measurement_cut": 16}, "damaged", "driver"),
    ],
    ids=str,
)
def test_a_faulty_meter_gives_a_reason_and_a_fix(windows, fault, reason, fix):
    windows.add(PACKAGE, **fault)
    run = sleep_profiled(1)
    assert (list(run.energy.domain), run.energy_j, run.status) == (["cpu"], None, "ok")
    assert reason in run.energy.reason[0]
    assert fix in run.energy.fix[0]


def test_meters_of_other_things_are_not_taken_for_the_cpu(windows):
    windows.add({"DISPLAY": 4, "RAPL_Package0_PP0": 25})
    run = sleep_profiled(1)
    assert run.energy_j is None
    assert "none of them measures the CPU package" in by_domain(run).reason["cpu"]


def test_a_faulty_meter_beside_a_sound_one_makes_the_total_partial_until_it_is_mended(windows):
    windows.add(PACKAGE)
    second = windows.add({"RAPL_Package1_PKG": 30}, open_error=ACCESS_DENIED)
    run = sleep_profiled(1)
    assert (run.energy_j, run.energy_status) == (pytest.approx(40, rel=0.01), "partial")
    second.open_error = 0
    run = sleep_profiled(1)
    assert (run.energy_j, run.energy_status) == (pytest.approx(70, rel=0.01), "measured")


def test_a_meter_that_vanishes_keeps_what_was_read_and_may_return_changed(windows, clock):
    meter = windows.add({**PACKAGE, "RAPL_Package0_PP0": 25})
    with gp.profile() as run:
        clock.sleep(2)
        meter.is_gone = True
        clock.sleep(2)
    assert (run.energy_j, run.energy_status) == (pytest.approx(2 * 40, rel=0.1), "partial")
    assert "disappeared" in by_domain(run).reason["package-0"]
    meter.is_gone, meter.channel_count = False, 1
    assert by_domain(sleep_profiled(1)).power_w.to_dict() == pytest.approx({"package-0": 40}, rel=0.01)


def test_a_meter_that_arrives_while_they_are_listed_is_found(windows):
    windows.add(PACKAGE)
    windows.arrivals.value = 1
    assert powers(sleep_profiled(1)) == pytest.approx({"package-0": 40}, rel=0.01)


def test_a_failure_to_list_the_meters_gives_a_reason(windows):
    windows.list_status.value = 19
    assert "cannot list" in sleep_profiled(0).energy.reason[0]
