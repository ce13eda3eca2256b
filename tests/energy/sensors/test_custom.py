"""Apple, AMD, Jetson and users' own sensors through fakes of their interfaces; and sensors that fail."""

import sys
import threading
import time
import types

import pytest

import greenprof as gp
from greenprof.energy.sensors import amd, apple, jetson
from greenprof.energy.sensors import registry as energy_sensors
from tests.support.basics import by_domain
from tests.test_nvml import sleep_profiled


@pytest.fixture
def register():
    removers = []
    yield lambda **members: removers.append(gp.register_sensor(types.SimpleNamespace(**{"name": "wall"} | members)))
    for remove in removers:
        remove()


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(apple, "_is_apple_silicon", lambda: True)
    monkeypatch.setattr(energy_sensors, "SENSORS", [*energy_sensors.SENSORS[:3], apple.Apple()])


def powers(run):
    return by_domain(run).power_w[by_domain(run).counted].to_dict()


def test_apple_silicon_counts_each_part_once(mac, monkeypatch):
    def reading():
        watts = {"cpu_total_mj": 8, "performance_core_manager_mj": 5, "gpu_mj": 3, "dram_mj": 1}
        fields = {name: int(w * 1000 * time.monotonic()) for name, w in watts.items()}
        return types.SimpleNamespace(**fields, gpu_sram_mj=None, ane_mj=70)  # the Neural Engine is powered down

    monitor = types.SimpleNamespace(get_cumulative_energy=reading)
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", types.SimpleNamespace(AppleEnergyMonitor=lambda: monitor))
    run = sleep_profiled(1)
    assert powers(run) == pytest.approx({"cpu": 8, "gpu": 3, "dram": 1, "neural-engine": 0}, rel=0.1)
    assert (run.energy_status, run.energy_estimate_j) == ("measured", None)


def test_apple_silicon_without_its_package_gives_the_fix(mac):
    assert list(sleep_profiled(0).energy.fix) == ["Run `pip install zeus-apple-silicon`."]


@pytest.mark.parametrize(("key", "error"), [("energy_accumulator", 1), ("power", 1), ("energy_accumulator", 0.01)])
def test_amd_gpus_in_hips_order_with_a_wrong_counter_caught(key, error, monkeypatch, tmp_path):
    library = types.SimpleNamespace(
        AmdSmiInitFlags=types.SimpleNamespace(INIT_AMD_GPUS=2),
        amdsmi_init=lambda flags: None,
        amdsmi_get_processor_handles=lambda: [100, 300],  # a handle is its card's watts
        amdsmi_get_gpu_enumeration_info=lambda card: {"hip_id": {100: 1, 300: 0}[card]},
        amdsmi_get_energy_count=lambda card: {
            key: int(error * card * time.monotonic() * 1e6 / 15.3),
            "counter_resolution": 15.3,
        },
        amdsmi_get_power_info=lambda card: {"current_socket_power": "N/A", "average_socket_power": card},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", library)
    monkeypatch.setattr(amd, "DRIVER", str(tmp_path))
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    run = sleep_profiled(1.1)
    assert powers(run) == pytest.approx({"amd0": 300}, rel=0.1)
    assert by_domain(run).method["amd0"] == ("counter" if error == 1 else "integrated power")


@pytest.mark.parametrize(
    ("driver", "rails", "counted"),
    [
        ("ina3221", {"VDD_IN": 10, "VDD_CPU_GPU_CV": 4, "VDD_SOC": 2}, ["VDD_IN"]),
        ("ina3221x", {"POM_5V_IN": 5, "POM_5V_GPU": 2}, ["POM_5V_IN"]),
        (
            "ina3221",
            {"VDD_GPU_SOC": 9, "VDD_CPU_CV": 3, "VIN_SYS_5V0": 5, "NC": 0, "VDDQ_VDD2_1V8AO": 1},
            ["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"],
        ),
    ],
)
def test_jetson_rails_are_never_added_to_one_that_holds_them(driver, rails, counted, monkeypatch, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").touch()
    folder = tmp_path / "sys/bus/i2c/drivers" / driver / "1-0040" / ("iio:device0" if "x" in driver else "hwmon/hwmon1")
    folder.mkdir(parents=True)
    files = {"in7_label": "Sum of shunt voltages", "in7_input": 900}
    for n, (name, watts) in enumerate(rails.items(), 1):
        old = {f"rail_name_{n}": name, f"in_power{n}_input": watts * 1000}
        files |= old if "x" in driver else {f"in{n}_label": name, f"in{n}_input": 5000, f"curr{n}_input": watts * 200}
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(jetson, "ROOT", str(tmp_path))
    run = sleep_profiled(1)
    assert powers(run) == pytest.approx({name: rails[name] for name in counted}, rel=0.1)
    assert (run.energy_status, run.energy_estimate_j) == ("measured", None)


@pytest.mark.parametrize(("covers", "watts"), [("machine", 300), ("extra", 400)])
def test_a_wall_meter_is_the_total_and_an_extra_device_adds_to_it(covers, watts, register, powercap):
    register(watts=lambda: 300, covers=covers)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 100}):
        run = sleep_profiled(1)
    assert (run.energy_j, run.energy_status) == (pytest.approx(watts * run.wall_s, rel=0.1), "measured")


def test_a_slow_meter_does_not_lengthen_the_others_window(register, powercap):
    register(watts=lambda: time.sleep(0.5) or 10, covers="extra")
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 100}):
        run = sleep_profiled(0.6)
    assert by_domain(run).power_w["package-0"] == pytest.approx(100, rel=0.25)


@pytest.mark.parametrize("members", [{}, {"watts": 3}, {"watts": float, "covers": "gpu"}, {"watts": float, "name": 1}])
def test_what_is_no_sensor_is_refused(members, register):
    with pytest.raises(gp.GreenprofError, match="sensor"):
        register(**members)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda release: open("/no/such/meter"), "FileNotFoundError"),  # noqa: SIM115
        (lambda release: 1.0, "stepped back"),
        (lambda release: float("nan"), "nonsense"),
        (lambda release: "many", "ValueError"),
        (lambda release: 1e15, "jumped"),
        (lambda release: release.wait(), "hung"),
    ],
    ids=["vanishes", "resets", "nan", "text", "jumps", "hangs"],
)
def test_a_failing_sensor_spoils_its_own_figure_only(fault, reason, register, powercap):
    zone, broken, release = powercap.zone("intel-rapl:0", "package-0"), threading.Event(), threading.Event()
    register(joules=lambda: fault(release) if broken.is_set() else 100 * time.monotonic())
    try:
        with gp.profile() as run:
            time.sleep(0.4)
            broken.set()
            time.sleep(0.3)
            zone.add(7)
    finally:
        release.set()
    wall = by_domain(run).loc["wall"]
    assert (run.energy_j, run.energy_status, wall.status, wall.counted) == (7, "partial", "partial", False)
    assert reason in wall.reason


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
        for thread in threading.enumerate():
            thread.join() if thread.name == "greenprof-nvml" else None
    assert "hung" in by_domain(run).reason["gpu0"] and "hung" in by_domain(later).reason["gpu0"]
    assert by_domain(run).power_w["gpu1"] == pytest.approx(200, rel=0.15)
