"""CPU energy, through a powercap tree in a temporary folder."""

import errno
import fnmatch
import re
import stat
import subprocess

import pytest

import greenprof as gp
from greenprof._util import kernel_files
from tests.support.basics import by_domain, linux_only, powers, sleep_profiled, spin

SETTLE_S = 0.25  # long enough for several readings


def test_a_wrap_is_corrected(powercap, clock):
    package = powercap.zone("intel-rapl:0", "package-0", 262_142_328_850)
    with gp.profile(items=4) as run:
        package.set(1_000_000)
        clock.sleep(SETTLE_S)
    assert (run.energy_j, run.energy_status) == (pytest.approx(2), "measured")
    assert run.energy_per_item_j == pytest.approx(0.5)
    assert run.energy_estimate_j is None
    assert "not this process alone" in run.energy.scope[0]


def test_any_number_of_wraps(powercap, clock):
    package = powercap.zone("intel-rapl:0", "package-0", 0, range_uj=100_000_000)
    with gp.profile() as run:
        for step in range(1, 9):
            package.set(step * 40_000_000 % 100_000_000)
            clock.sleep(SETTLE_S)
    assert run.energy_j == pytest.approx(320)


@pytest.mark.parametrize(("range_uj", "reason"), [(None, "range is unknown"), (262_143_328_850, "reset")])
def test_a_step_back_that_is_no_wrap_leaves_a_marked_gap(powercap, range_uj, reason, clock):
    package = powercap.zone("intel-rapl:0", "package-0", 500_000_000, range_uj)
    with gp.profile() as run:
        for value in (503_000_000, 1_000_000, 3_000_000):
            package.set(value)
            clock.sleep(SETTLE_S)
    assert (run.energy_j, run.energy_status) == (pytest.approx(5), "partial")
    assert reason in run.summary.note["energy_j"]
    assert "lower bound" in repr(run).replace("\n", " ")


def test_a_reset_and_nothing_else_is_unknown(powercap, clock):
    package = powercap.zone("intel-rapl:0", "package-0", 500_000_000)
    with gp.profile() as run:
        package.set(0)
        clock.sleep(SETTLE_S)
    assert (run.energy_j, run.energy_status) == (None, "unavailable")


def test_denied_reading_gives_the_fix_and_other_sensors_report(powercap, nvml, monkeypatch):
    powercap.zone("intel-rapl:0", "package-0")
    nvml.add(200)
    read_bytes = kernel_files.read_attribute

    def deny(path):
        if path.name == "energy_uj":
            raise PermissionError(errno.EACCES, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(kernel_files, "read_attribute", deny)
    with gp.profile() as run:
        spin(1.5)
    rows = by_domain(run)
    assert f"sudo chmod a+r {powercap.root}/intel-rapl:*/energy_uj" in rows.fix["package-0"]
    assert (run.energy_status, run.energy_j) == ("partial", rows.energy_j["gpu0"])
    assert run.energy_estimate_j > 0


@pytest.mark.parametrize("folder", [".", "missing"])
def test_no_sensor_gives_a_reason_and_a_marked_estimate(powercap, monkeypatch, folder):
    monkeypatch.setenv("GREENPROF_POWERCAP_ROOT", str(powercap.root / folder))
    with gp.profile() as run:
        spin(0.1)
    assert (run.energy_j, run.energy_status) == (None, "unavailable")
    assert "No sensor is exposed" in run.energy.reason[0]
    assert "chmod" not in run.to_markdown()
    assert run.energy_estimate_low_j < run.energy_estimate_j < run.energy_estimate_high_j
    assert run.summary.source["energy_estimate_j"] == "estimated"


def test_the_estimate_and_energy_can_be_switched_off():
    with gp.profile(estimate=False) as plain, gp.profile(energy=False) as off:
        spin(0.02)
    assert (plain.energy_estimate_j, plain.energy_status) == (None, "unavailable")
    assert (off.energy_estimate_j, off.energy_j, off.energy_status, len(off.energy)) == (None, None, "off", 0)


def test_overlapping_zones_are_counted_once(powercap, clock):
    joules = {
        powercap.zone("intel-rapl:0", "psys"): 10,
        powercap.zone("intel-rapl:1", "package-0"): 4,
        powercap.zone("intel-rapl:1:0", "core"): 1,
        powercap.zone("intel-rapl-mmio:0", "package-0"): 4,
    }
    with gp.profile() as run:
        for zone, amount in joules.items():
            zone.add(amount)
        clock.sleep(SETTLE_S)
    assert (run.energy_j, run.energy_status) == (pytest.approx(4), "measured")
    assert by_domain(run).counted.to_dict() == {"psys": False, "package-0": True, "package-0/core": False}
    assert by_domain(run).energy_j["psys"] == pytest.approx(10)


def test_every_socket_and_its_memory_add_up(powercap, clock):
    names = {"0": "package-0", "0:0": "dram", "1": "package-1", "1:0": "dram"}
    zones = [powercap.zone(f"intel-rapl:{entry}", name) for entry, name in names.items()]
    (powercap.root / "intel-rapl:0" / "subsystem").symlink_to(powercap.root)
    with gp.profile() as run:
        for zone, joules in zip(zones, [8, 1, 16, 2], strict=True):
            zone.add(joules)
        clock.sleep(SETTLE_S)
    assert run.energy_j == pytest.approx(27)


@pytest.mark.parametrize(
    ("second_start", "second_joules", "total"), [(1_000_000, 68, 68), (9_000_000_000, 68, 136), (1_000_000, 30, 98)]
)
def test_dies_that_mirror_one_counter_count_once(powercap, second_start, second_joules, total, clock):
    first = powercap.zone("intel-rapl:0", "package-0-die-0")
    second = powercap.zone("intel-rapl:1", "package-0-die-1", second_start)
    with gp.profile() as run:
        for _ in range(4):
            first.add(68 / 4)
            second.add(second_joules / 4)
            clock.sleep(SETTLE_S)
    assert run.energy_j == pytest.approx(total)


def test_power_appears_on_the_timeline(powercap, clock):
    package = powercap.zone("intel-rapl:0", "package-0")
    with powercap.drawing({package: 50}), gp.profile() as run:
        clock.sleep(1)
    assert run.timeline["package-0:power_w"].median() == pytest.approx(50, rel=0.2)


def test_a_counter_that_stands_still_is_stuck_not_zero(powercap, clock):
    powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        clock.sleep(2)
    assert run.energy_j is None
    assert "stuck" in run.energy.reason[0]


def test_a_counter_that_turns_to_nonsense_keeps_what_was_read(powercap, clock):
    package = powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        package.add(3)
        clock.sleep(SETTLE_S)
        package.set("garbage")
        clock.sleep(SETTLE_S)
    assert (run.energy_j, run.energy_status, run.status) == (pytest.approx(3), "partial", "ok")


def test_a_container_that_hides_the_zones_gets_its_fix_and_a_partial_total(powercap, nvml):
    for entry in ("intel-rapl:0", "intel-rapl:0:0", "intel-rapl:1"):
        (powercap.root / entry).symlink_to(f"../../devices/virtual/powercap/intel-rapl/{entry}")
    nvml.add(200)
    with gp.profile() as run:
        spin(1.5)
    rows = by_domain(run)
    assert list(rows.index) == ["cpu", "gpu0"]
    assert "container" in rows.reason["cpu"]
    assert "-v /sys/devices/virtual/powercap:" in rows.fix["cpu"]
    assert (run.energy_status, run.energy_j) == ("partial", rows.energy_j["gpu0"])
    assert run.energy_estimate_j > 0


def leave_a_dangling_link(folder):
    folder.rename(folder.with_name("moved"))
    folder.symlink_to("nowhere")


DAMAGE = {
    "dangling": leave_a_dangling_link,
    "no name": lambda folder: (folder / "name").unlink(),
    "empty name": lambda folder: (folder / "name").write_text(""),
    "no counter": lambda folder: (folder / "energy_uj").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("entry", "name"), [("intel-rapl:1", "package-1"), ("intel-rapl:0:0", "dram")])
def test_a_zone_that_cannot_be_read_makes_the_total_partial(powercap, clock, entry, name, damage):
    package = powercap.zone("intel-rapl:0", "package-0")
    DAMAGE[damage](powercap.zone(entry, name).folder)
    with powercap.drawing({package: 50}):
        run = sleep_profiled(1)
    assert (run.energy_j, run.energy_status) == (pytest.approx(50), "partial")
    lost = run.energy.iloc[1]
    assert "Error" not in lost.reason
    assert ("container" if damage == "dangling" else entry) in lost.fix


def test_a_zone_of_an_unknown_kind_is_not_taken_for_part_of_a_package(powercap, clock):
    watts = {powercap.zone("intel-rapl:0", "package-0"): 50, powercap.zone("intel-rapl:1", "accelerator-0"): 20}
    with powercap.drawing(watts):
        run = sleep_profiled(1)
    assert (run.energy_j, run.energy_status) == (pytest.approx(50), "partial")
    assert "accelerator-0" in by_domain(run).reason["intel-rapl:1"]


def test_zones_are_numbered_in_hexadecimal(powercap, clock):
    watts = {powercap.zone("intel-rapl:9", "package-9"): 50, powercap.zone("intel-rapl:a", "package-10"): 20}
    with powercap.drawing(watts):
        assert powers(sleep_profiled(1)) == pytest.approx({"package-9": 50, "package-10": 20})


@linux_only
@pytest.mark.parametrize("entry", ["intel-rapl:0", "intel-rapl-mmio:0"])
def test_the_commands_for_a_denied_reading_run_as_pasted(powercap, clock, monkeypatch, tmp_path, entry):
    counter = powercap.zone(entry, "package-0").folder / "energy_uj"
    read_bytes = kernel_files.read_attribute

    def read_as_another_user(path):
        if path == counter and not path.stat().st_mode & stat.S_IROTH:
            raise PermissionError(errno.EACCES, "Permission denied")
        return read_bytes(path)

    def paste(command):
        command = command.replace("sudo ", "").replace("/etc/udev/rules.d", str(tmp_path))
        subprocess.run(command, shell=True, check=True, capture_output=True)

    monkeypatch.setattr(kernel_files, "read_attribute", read_as_another_user)
    counter.chmod(0o400)
    fix = by_domain(sleep_profiled(0)).fix["package-0"]
    assert "CVE-2020-8694" in fix
    for command in re.findall("`(.+?)`", fix):
        paste(command)
    assert counter.stat().st_mode & stat.S_IROTH

    counter.chmod(0o400)  # a reboot, after which udev matches the zone's name and puts its path for %p
    (rules,) = tmp_path.glob("*.rules")
    pattern, command = re.fullmatch(r'KERNEL=="(.+)", RUN\+="(.+)"\n', rules.read_text()).groups()
    assert fnmatch.fnmatch(entry, pattern)
    paste(command.replace("/sys%p", str(counter.parent)))
    assert counter.stat().st_mode & stat.S_IROTH
