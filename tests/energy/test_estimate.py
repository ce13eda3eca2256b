"""The estimate for a CPU that no sensor covers."""

import re

import pytest

import greenprof as gp
from greenprof.energy import estimate
from greenprof.energy.carbon import read_table
from greenprof.energy.estimate import UNKNOWN_KIND, kind_of
from greenprof.results.units import rough
from greenprof.system.machine import Processor
from tests.support.basics import sleep_profiled, spin

TABLE = {row["kind"]: row for row in read_table("cpu_power.csv")}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """The process may use 4 of 16 threads."""
    monkeypatch.setattr(estimate, "this_processor", lambda: Processor("AMD EPYC 7B13", 25, 1))
    monkeypatch.setattr(estimate, "usable_cores", lambda: 4)
    monkeypatch.setattr(estimate, "logical_cores", lambda: 16)


def expected_j(idle_w, full_w, wall_s, cpu_s):
    return 4 * float(idle_w) * wall_s + (float(full_w) - float(idle_w)) * cpu_s


@pytest.mark.parametrize(
    ("processor", "kind"),
    [
        (("Intel(R) Xeon(R) CPU @ 2.20GHz", 6, 79), "Broadwell"),
        (("Intel(R) Xeon(R) Processor", 6, 143), "Sapphire"),
        (("Intel(R) Xeon(R) Platinum 8259CL CPU @ 2.50GHz", 6, 85), "Cascade"),
        (("Intel(R) Xeon(R) CPU E5-2620 v3 @ 2.40GHz",), "Haswell"),
        (("AMD EPYC", 25, 17), "Zen 4"),
        (("AMD EPYC 7R32", 23, 49), "Zen 2"),
        (("AMD EPYC 7763 64-Core Processor",), "Zen 3"),
        (("AMD EPYC 8024P 8-Core Processor", 25, 160), "EPYC 8004"),
        (("AMD Ryzen Threadripper 1950X 16-Core Processor", 23, 1), "^desktop"),
        (("13th Gen Intel(R) Core(TM) i9-13900K", 6, 183), "^desktop"),
        (("Intel(R) Xeon(R) W-2295 CPU @ 3.00GHz", 6, 85), "^desktop"),
        (("Intel(R) Core(TM) i7-4770 CPU @ 3.40GHz", 6, 60), "older desktop"),
        (("Intel(R) Xeon(R) CPU E3-1240 V2 @ 3.40GHz", 6, 58), "older desktop"),
        (("11th Gen Intel(R) Core(TM) i7-1165G7 @ 2.80GHz", 6, 140), "laptop"),
        (("AMD Ryzen 7 7840HS w/ Radeon 780M Graphics", 25, 116), "laptop"),
        (("Apple M2 (Virtual)",), "laptop"),
        (("aarch64",), "Arm"),
        (("QEMU Virtual CPU version 2.5+", 15, 107), UNKNOWN_KIND),
    ],
)
def test_a_cpu_is_known_by_its_name_or_else_its_numbers(processor, kind):
    found = kind_of(Processor(*processor))
    assert re.search(kind, found) and found in TABLE


def test_it_is_idle_power_over_the_wall_time_and_more_while_busy(clock):
    with gp.profile() as run:
        spin(0.05)
        clock.sleep(3)
    row = TABLE["AMD Zen 3 server"]
    for end in ("", "_low", "_high"):
        expected = expected_j(row[f"idle{end}"], row[f"full{end}"], 3, run.cpu_s)
        assert getattr(run, f"energy_estimate{end}_j") == pytest.approx(expected)
    assert all(word in run.energy_estimate_method for word in ("package", "Zen 3", "Cloud Carbon Footprint"))


def test_a_benchmarks_estimate_is_of_one_call(clock):
    gp.configure(cpu_watts=(32, 160))
    result = gp.benchmark(lambda: clock.sleep(0.5), iterations=4)
    assert result.energy_estimate_j == pytest.approx(expected_j(2, 10, 0.5, result.cpu_per_call_s))


def test_given_watts_are_shared_among_the_machines_threads(clock, monkeypatch):
    monkeypatch.setenv("GREENPROF_CPU_WATTS", "16, 80")
    run = sleep_profiled(2)
    assert run.energy_estimate_j == pytest.approx(expected_j(1, 5, 2, run.cpu_s))
    assert gp.configure(cpu_watts=160)["cpu_watts"] == 160
    run, row = sleep_profiled(2), TABLE["AMD Zen 3 server"]
    assert run.energy_estimate_j == pytest.approx(
        expected_j(10 * float(row["idle"]) / float(row["full"]), 10, 2, run.cpu_s)
    )
    assert (run.energy_j, run.summary.source["energy_estimate_j"]) == (None, "estimated")


@pytest.mark.parametrize("watts", [0, -5, "65 W", (65, 10), (1, 2, 3), True, float("nan")])
def test_wrong_watts_are_refused_and_change_nothing(watts):
    before = gp.configure()
    with pytest.raises(gp.GreenprofError, match="cpu_watts"):
        gp.configure(cpu_watts=watts, pue=2)
    assert gp.configure() == before


def test_wrong_watts_in_the_environment_cost_only_the_estimate(monkeypatch):
    monkeypatch.setenv("GREENPROF_CPU_WATTS", "many")
    run = sleep_profiled(0)
    assert (run.energy_estimate_j, "GREENPROF_CPU_WATTS" in run.notes[0]) == (None, True)


@pytest.mark.parametrize(
    ("joules", "text"),
    [(3.14, "3.1 J"), (2, "2.0 J"), (47.6, "48 J"), (476, "480 J"), (997, "1.0 kJ"), (0.0123, "12 mJ")],
)
def test_it_has_two_digits(joules, text):
    assert rough(joules, "J") == text


def test_no_view_shows_a_third_digit(clock):
    gp.configure(cpu_watts=(49.2, 49.2))
    text = sleep_profiled(10).to_markdown()  # 4 of 16 threads draw 123 J
    assert "120 J" in text and not re.search(r"\b(12[1-9]|98\.\d|209) J|16\.\d mg", text)
