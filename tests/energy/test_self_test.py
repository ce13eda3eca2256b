"""`greenprof system-info --check`."""

import contextlib
import importlib.util
import json
import re
import time

import pytest

import greenprof as gp
from greenprof.cli import system_info
from greenprof.energy import self_test
from greenprof.energy.self_test import CheckTrace, CrossCheck, judge
from tests.fakes.nvml import NOT_SUPPORTED
from tests.fakes.replay import Replayed
from tests.support.basics import ROOT, run_python, sleep_profiled

SAVED = ROOT / "tests/data/sensor-trace-format-1.json"  # of the fake card below: 40 W at rest, and 250 W under load


@pytest.fixture
def check(cli, nvml, clock, monkeypatch):
    """Checks a card whose load draws `load_w`. Gives the exit status, and each line's outcome and reason."""

    def run(*more, load_w=250, **habits):
        card = nvml.add(40, **habits)

        @contextlib.contextmanager
        def running(_):
            nvml.millijoules(card)
            card.watts = load_w
            yield

        monkeypatch.setattr(self_test, "_running", running)
        monkeypatch.setattr(self_test, "cuda_devices", lambda: ["cuda:0"])
        monkeypatch.setattr(self_test, "gpu_load", lambda device: object)
        monkeypatch.setattr(system_info, "cross_checks", lambda device: [])
        monkeypatch.setattr(self_test, "IDLE_S", 2.5)
        monkeypatch.setattr(self_test, "LOAD_S", 4)
        status, printed, _ = cli("system-info --check --format json", *more)
        lines = [line for line in json.loads(printed) if line["subject"] == "nvml gpu0"]
        return status, {line["check"]: (line["outcome"], line["reason"]) for line in lines}

    return run


def test_a_sound_card_passes_with_its_period_and_powers(check):
    status, lines = check(period=0.08)
    assert (status, {outcome for outcome, _ in lines.values()}, len(lines)) == (0, {"pass"}, 5)
    assert float(re.search(r"every ([\d.]+) ms", lines["period"][1])[1]) == pytest.approx(80, rel=0.02)
    assert list(map(float, re.findall(r"([\d.]+) W", lines["responds"][1]))) == pytest.approx([40, 250], rel=0.1)


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        ({"load_w": 41}, ["responds"]),
        ({"counter_scale": 187 / 327}, ["agrees"]),
        ({"is_stuck": 1}, ["period", "responds", "agrees"]),
        ({"energy_status": NOT_SUPPORTED, "power_status": NOT_SUPPORTED}, ["reads"]),
        ({"energy_status": NOT_SUPPORTED}, []),
    ],
)
def test_each_fault_fails_its_own_line(check, fault, failing):
    status, lines = check(**fault)
    assert (status, [name for name, (outcome, _) in lines.items() if outcome == "fail"]) == (bool(failing), failing)


def test_without_a_sensor_it_fails_at_once_with_the_fix(cli, clock):
    status, printed, _ = cli("system-info --check")
    assert (status, clock.time, "FAIL" in printed, "modprobe" in printed) == (1, 1000, True, True)


def test_a_saved_trace_gives_the_same_lines(check, cli):
    _, lines = check("--output", "trace.json", counter_scale=0.5)
    status, printed, _ = cli("system-info --replay trace.json --format json")
    assert (status, [line["reason"] for line in json.loads(printed)[1:]]) == (
        1,
        [reason for _, reason in lines.values()],
    )


def test_a_trace_plays_through_the_real_meter(clock, cli):
    assert cli("system-info --replay", str(SAVED))[0] == 0
    remove = gp.register_sensor(Replayed(trace := json.loads(SAVED.read_text()), "gpu0", clock))
    try:
        at_rest, loaded = sleep_profiled(trace["load_from_s"]), sleep_profiled(4)
    finally:
        remove()
    assert (at_rest.energy_j / at_rest.wall_s, loaded.energy_j / 4) == pytest.approx((40, 250), rel=0.07)


@pytest.mark.parametrize(
    "text", ["x", "[]", '{"format": "greenprof"}', SAVED.read_text().replace('"values": [', '"values": [1,')]
)
def test_a_file_that_is_no_trace_is_refused(cli, tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    status, _, errors = cli("system-info --replay other.json")
    assert (status, "not a trace" in errors) == (2, True)


@pytest.mark.slow
def test_the_real_load_raises_a_meter_that_follows_cpu_time(monkeypatch, cli):
    class Meter:
        name = "wall"

        def joules(self):
            time.sleep(0.025)
            return time.perf_counter() + 100 * time.process_time()

    monkeypatch.setattr(self_test, "IDLE_S", 3)
    monkeypatch.setattr(self_test, "LOAD_S", 3)
    remove = gp.register_sensor(Meter())
    try:
        outcomes = {line["check"]: line["outcome"] for line in json.loads(cli("system-info --check --format json")[1])}
    finally:
        remove()
    assert (outcomes["responds"], outcomes["cost"]) == ("pass", "fail")


def test_cross_checks_compare_with_independent_readings():
    first, second, memory = system_info.cross_checks("cpu", width=256)
    assert min(first.ours, first.theirs, second.ours, second.theirs) > 0
    assert memory.ours == memory.theirs == 512 << 20
    wrong = [
        CrossCheck(device="cuda:0", what="time", unit="s", ours=ours, theirs=1, method="a stopwatch", tolerance=0.25)
        for ours in (1.2, 1.3, None)
    ]
    trace = CheckTrace(
        system={},
        load_from_s=0,
        load_until_s=0,
        sensors=[],
        cross_checks=[*wrong, *system_info.cross_checks("cuda:99")],
    )
    assert [line.outcome for line in judge(trace)] == ["pass", "fail", "fail", "fail"]


@pytest.mark.slow
def test_it_needs_no_notebook_library():
    printed = run_python("""
        import sys
        sys.argv = ["greenprof", "system-info", "--check"]
        import greenprof as gp, greenprof.cli.main as cli
        print(gp.benchmark(sum, range(9), iterations=3).calls > 0, gp.total().wall_s > 0)
        try:
            cli.main()
        except SystemExit:
            print(sys.modules.keys() & {"IPython", "altair", "ipywidgets"})
    """)
    assert printed.startswith("True True") and "failed" in printed and printed.endswith("set()")


def test_make_gpu_writes_each_steps_figures_and_keeps_to_its_time(tmp_path):
    specification = importlib.util.spec_from_file_location("gpu", ROOT / "scripts/gpu.py")
    specification.loader.exec_module(script := importlib.util.module_from_spec(specification))
    steps = [("Hangs", ["-c", "import time; time.sleep(60)"], 0.1), ("Works", ["-c", "print(6 * 7)"], 60)]
    assert script.main(tmp_path, "imagined GPU", steps, time.monotonic() + 100) == "Failed: Hangs"
    page = (tmp_path / "gpu-results.md").read_text()
    assert ("Hangs: failed" in page, "Works: passed" in page, "42" in page) == (True, True, True)
