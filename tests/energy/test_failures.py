"""Whatever a sensor or a library raises costs only its own figures, and reading leaves no trace in the process."""

import asyncio
import logging
import os
import threading
import types
from unittest import mock

import psutil
import pynvml
import pytest

import greenprof as gp
from greenprof._util import threads
from greenprof.energy.meter import EnergyMeter
from greenprof.energy.sensors import jetson
from greenprof.energy.summary import energy_use
from greenprof.system.device_thread import DeviceThread
from tests.support.basics import by_domain, linux_only, powers, run_python, sleep_profiled

NVML_CALLS = """Init SystemGetDriverVersion DeviceGetCount DeviceGetHandleByIndex DeviceGetUUID DeviceGetName
    DeviceGetTotalEnergyConsumption DeviceGetFieldValues DeviceGetPowerUsage DeviceGetUtilizationRates
    DeviceGetMemoryInfo DeviceGetCurrentClocksEventReasons DeviceGetComputeRunningProcesses_v3
    DeviceGetProcessUtilization"""


class StrangeError(Exception):
    pass


def failing_from(moment, clock, function):
    def call(*arguments):
        if clock.time >= moment:
            raise StrangeError("out of order")
        return function(*arguments)

    return call


@pytest.fixture
def package(powercap, clock):
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        yield


@pytest.fixture
def metered(clock):
    """Gives the energy of one second, from the meter alone."""

    def measure(during=lambda: None):
        meter = EnergyMeter(clock, is_attended=False)
        meter.start()
        clock.sleep(1)
        during()
        meter.close()
        return energy_use(meter, 1, 0, estimate=True, idle_w=None)

    return measure


@pytest.mark.parametrize("after_s", [0, 0.7, 1.5], ids=["from the start", "in the middle", "at the end"])
@pytest.mark.parametrize("name", NVML_CALLS.split())
def test_any_call_of_nvml_may_fail_at_any_time(name, after_s, nvml, package, clock, monkeypatch):
    nvml.add(200, process=os.getpid(), second_process=os.getppid(), percents=(20, 60))
    before, function = threads.running.copy(), getattr(pynvml, f"nvml{name}")
    monkeypatch.setattr(pynvml, f"nvml{name}", failing_from(clock.time + after_s, clock, function))
    run = sleep_profiled(1.5)
    rows = by_domain(run)
    assert (run.status, rows.power_w["package-0"], threads.running) == ("ok", pytest.approx(50), before)
    assert "measurement_failed" not in {note.code for note in run.records.note_details}
    if after_s == 0 and name in ("Init", "DeviceGetCount", "DeviceGetHandleByIndex"):
        assert "StrangeError" in rows.reason["gpu0"]
    else:
        assert rows.power_w["gpu0"] == pytest.approx(200, rel=0.15)


def test_a_failure_of_psutil_costs_only_the_gpus_list_of_processes(nvml, clock, monkeypatch):
    nvml.add(200, process=os.getppid(), percent=70)
    monkeypatch.setattr(psutil, "pid_exists", failing_from(0, clock, None))
    run = sleep_profiled(2)
    gpu = run.records.gpus[0]
    assert (gpu.other_processes, run.process_energy_j, gpu.gpu_percent) == (None, None, 70)
    assert any("StrangeError" in note for note in run.notes)


def test_a_sensor_that_fails_to_look_for_its_hardware_hides_no_other(nvml, package, clock, monkeypatch):
    nvml.add(200)
    monkeypatch.setattr(jetson, "_is_jetson", failing_from(0, clock, None))
    run = sleep_profiled(2)
    assert powers(run) == pytest.approx({"package-0": 50, "gpu0": 200}, rel=0.06)
    assert "StrangeError" in by_domain(run).reason["jetson"]


def test_an_estimate_that_fails_becomes_a_note(nvml, metered, clock, monkeypatch):
    nvml.add(200)
    monkeypatch.setattr("greenprof.energy.estimate.this_processor", failing_from(0, clock, None))
    use, (note,) = metered()
    assert (use.energy_j, use.estimate, "StrangeError" in note.text) == (pytest.approx(200, rel=0.15), None, True)


@pytest.mark.parametrize("error", [StrangeError, SystemExit, asyncio.CancelledError, KeyboardInterrupt])
def test_nothing_that_a_users_sensor_raises_ends_its_thread(error, package, metered, clock):
    sensor = types.SimpleNamespace(name="wall", covers="extra", watts=mock.Mock(return_value=10))
    remove = gp.register_sensor(sensor)
    try:
        use, _ = metered(lambda: setattr(sensor.watts, "side_effect", error))
    finally:
        remove()
    cpu, wall = use.domains
    assert (cpu.energy_j, use.status, error.__name__ in wall.reason) == (pytest.approx(50), "partial", True)


def test_a_device_thread_outlives_its_jobs_failures_and_stays_unlisted(clock):
    before, done = set(threading.enumerate()), []
    thread = DeviceThread("wall", clock, idle_s=lambda: 1 / 0)
    for job in (lambda: [][0], lambda: logging.makeLogRecord({}), lambda: done.append(threading.get_ident())):
        thread.ask(job)
        assert thread.wait()
    assert set(threading.enumerate()) == before
    thread.close()
    assert len(done) == 1 and done != [threading.get_ident()]


@linux_only
def test_sensors_need_no_builtin_open_and_leave_no_descriptor(package, metered):
    before = os.listdir("/proc/self/fd")
    with mock.patch("builtins.open", mock.mock_open(read_data="7")) as opened:
        use, _ = metered()
    assert (use.energy_j, opened.called, os.listdir("/proc/self/fd")) == (pytest.approx(50), False, before)


@linux_only
@pytest.mark.slow
def test_a_sensor_never_reads_or_closes_a_file_that_took_its_descriptors_number(powercap, tmp_path):
    powercap.zone("intel-rapl:0", "package-0")
    (tmp_path / "mine").write_text("data")
    source = """
        import os, sys, threading, time
        from greenprof.energy.sensors.protocol import checked_reading
        from greenprof.energy.sensors.rapl import Rapl
        (package,), readings = Rapl().domains(), []
        def read():
            while True:
                readings.append(checked_reading(package.joules))
        sys.setswitchinterval(1e-5)
        threading.Thread(target=read, daemon=True).start()
        while len(readings) < 20_000:
            os.closerange(3, 100)
            mine = os.open("mine", os.O_RDONLY)
            time.sleep(0)
            assert os.read(mine, 9) == b"data"
        print("unharmed", flush=True)
        os._exit(0)
    """
    assert run_python(source, cwd=tmp_path) == "unharmed"
