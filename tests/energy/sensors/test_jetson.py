"""A Jetson's rails, through a sysfs tree in a temporary folder."""

import pytest

from greenprof.energy.sensors import jetson
from tests.support.basics import powers, sleep_profiled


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
def test_jetson_rails_are_never_added_to_one_that_holds_them(driver, rails, counted, monkeypatch, tmp_path, clock):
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
