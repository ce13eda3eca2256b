"""Adding up results."""

import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import greenprof as gp
from greenprof.results.records.energy import WORLD
from greenprof.results.records.spending import Spending
from greenprof.totals import ledger
from greenprof.totals.summing import folded
from greenprof.totals.total import total_of
from tests.support.basics import HOSTILE, RELEASED, sleep_profiled

WATTS = 50


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(ledger, "_all", ledger._EntryList())


@pytest.fixture
def sensor(powercap, clock):
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): WATTS}):
        yield


def spending(start, seconds, host="a", processes=(1,)):
    """It keeps one core busy, and its machine draws 10 W."""
    return Spending(
        name="work",
        kind="run",
        host=host,
        process_ids=processes,
        started_at=1.7e9 + start,
        span_s=seconds,
        wall_s=seconds,
        cpu_s=seconds,
        energy_status="measured",
        devices_j={"cpu": 10.0 * seconds},
        grid=WORLD,
    )


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12), st.sampled_from("ab"), st.integers(1, 2)), min_size=1)
)
def test_each_second_counts_once_for_each_machine_and_process(stretches):
    total = total_of([spending(start, length, host, [process]) for start, length, host, process in stretches], "all")
    seconds = {(second, host, process) for start, n, host, process in stretches for second in range(start, start + n)}
    assert total.wall_s == pytest.approx(len({key[0] for key in seconds}))
    assert total.energy_j == pytest.approx(10 * len({key[:2] for key in seconds}))
    assert total.cpu_s == pytest.approx(len(seconds))
    assert total.table.energy_j.sum() == pytest.approx(total.energy_j)


def test_folded_work_does_not_swallow_another_process_in_its_gap():
    many = folded([spending(second, 0.5) for second in [*range(30), *range(40, 70)]])
    assert total_of([many, spending(31, 8, processes=[2])], "all").energy_j == pytest.approx(10 * (30 + 8))


def test_ranks_on_several_machines_keep_their_hardware_and_count_once_beside_their_merge(nvml, sensor):
    nvml.add(100)
    run = sleep_profiled(2)
    ranks = [dataclasses.replace(run, system=run.system | {"host": host}) for host in ("a", "b", "c")]
    total = gp.total([gp.merge(ranks), ranks[0]])
    assert total.energy_j == pytest.approx(3 * run.energy_j)
    assert total.model_card()["hardware_used"].startswith("3 machines, each with 1 × Fake GPU and")


def test_processes_on_different_cores_each_have_their_idle_power(clock):
    run = sleep_profiled(10)
    pinned = [dataclasses.replace(run, system=run.system | {"cpu_affinity": str(n), "process_id": -n}) for n in (1, 2)]
    both_j = [gp.total(pinned).energy_estimate_j, gp.merge(pinned).energy_estimate_j]
    assert both_j == pytest.approx([2 * run.energy_estimate_j] * 2)


def test_time_with_no_figure_of_either_kind_is_named(clock):
    with gp.profile(energy=False) as unread:
        clock.sleep(20)
    total = gp.total([unread, sleep_profiled(1)])
    assert "20.0 s" in " ".join(total.notes) and "true figure is higher" in total.statement()
    assert "left out" in total.model_card()["source"]


def test_a_child_process_is_inside_its_parents_profile():
    total = total_of([spending(1, 2, processes=[9, 5, 1]), spending(0, 4), spending(1, 2, processes=[7])], "all")
    assert (total.cpu_s, total.energy_j, total.wall_s) == (6, 40, 4)


def test_the_process_total_has_blocks_and_whole_benchmarks_and_nested_work_once(sensor, clock):
    gp.configure(intensity=360, pue=1.5)
    with gp.profile("outer"):
        sleep_profiled(1)
        gp.benchmark(lambda: clock.sleep(0.1), iterations=5)
    outer_s = gp.runs("outer").wall_s
    clock.sleep(100)
    began = clock.time
    gp.benchmark(lambda: clock.sleep(0.1), iterations=5, warmup=20, name="timed")
    gp.compare({"a": lambda: clock.sleep(0.1), "b": lambda: clock.sleep(0.2)}, iterations=6)
    gp.sweep(lambda n: lambda: clock.sleep(0.1 * n), {"n": [1, 2]}, iterations=3)
    seconds, total = outer_s + clock.time - began, gp.total()
    assert list(total.table.kind) == ["run", "benchmark", "comparison", "sweep"]
    assert (total.wall_s, total.energy_j) == pytest.approx((seconds, WATTS * seconds))
    assert total.carbon_g == pytest.approx(WATTS * seconds / 3.6e6 * 1.5 * 360)
    assert (total.energy_status, total.energy_estimate_j, total.carbon_estimate_g) == ("measured", None, None)
    assert gp.total(gp.runs()[-6:]).energy_j == pytest.approx(total.energy_j)


def test_saved_results_give_the_same_total_however_often_they_are_named(sensor, clock, tmp_path):
    results = [sleep_profiled(2), gp.compare([lambda: clock.sleep(0.1)] * 2, iterations=6)]
    for number, result in enumerate([*results, *results[1].results.values(), gp.total()]):
        result.save(tmp_path / f"{number}.json")
    total = gp.total([*tmp_path.glob("*.json"), *results])
    assert total.metrics() == pytest.approx(gp.total().metrics())
    assert gp.load(tmp_path / "4.json").statement() == gp.total().statement()


def test_a_failed_benchmark_counts(sensor, clock):
    with pytest.raises(ZeroDivisionError):
        gp.benchmark(lambda: clock.sleep(3) or 1 / 0)
    assert gp.total().energy_j >= 3 * WATTS


def test_a_resumed_sweep_holds_both_sittings(sensor, clock, tmp_path):
    stops = [KeyboardInterrupt()]

    def build(n):
        if n == 2 and stops:
            raise stops.pop()
        return lambda: clock.sleep(0.1)

    began, options = clock.time, {"checkpoint": tmp_path / "sweep.json", "iterations": 3}
    with pytest.raises(KeyboardInterrupt):
        gp.sweep(build, {"n": [1, 2]}, **options)
    for _ in range(2):
        gp.sweep(build, {"n": [1, 2]}, **options)
    assert gp.total(tmp_path / "sweep.json").energy_j == pytest.approx(WATTS * (clock.time - began))


def test_very_many_profiles_are_all_counted_in_little_room(work, monkeypatch):
    monkeypatch.setattr(ledger, "_FOLD_EVERY", 20)
    monkeypatch.setattr(ledger, "_MOST_IN_A_CELL", 2)
    monkeypatch.setattr(ledger, "_all", ledger._EntryList())
    for _ in range(30):
        sleep_profiled(1)
        work.sleep(5)
    with gp.profile():
        for _ in range(50):
            sleep_profiled(1)
            work.sleep(1)
    assert (gp.total().wall_s, len(ledger.entries()) < 30) == (pytest.approx(130), True)


def test_a_merge_stands_for_its_ranks_and_has_a_machines_idle_power_once(clock):
    first = sleep_profiled(10)
    beside = first.system | {"process_id": 1 << 30}
    second = dataclasses.replace(first, cpu_s=first.cpu_s + 1e-9, system=beside)
    merged = gp.merge([first, second])
    idle_j = first.records.estimate_idle_w.value * 10
    assert merged.energy_estimate_j == pytest.approx(2 * first.energy_estimate_j - idle_j)
    for results in ([first, second], [first, merged, second]):
        assert gp.total(results).energy_estimate_j == pytest.approx(merged.energy_estimate_j)


def test_measured_and_estimated_parts_stay_apart(nvml, clock):
    nvml.add(360, period=0.1, late=0, batched=0)
    clock.sleep(0.05)
    runs = [sleep_profiled(5), sleep_profiled(5)]
    total = gp.total(runs, country="FR", pue=2)
    grams_per_j = 2 * gp.configure(country="FR")["intensity"] / 3.6e6
    estimate_j = sum(run.energy_estimate_j for run in runs)
    assert (total.energy_j, total.energy_estimate_j) == pytest.approx((3600, estimate_j))
    assert (total.carbon_g, total.carbon_estimate_g) == pytest.approx((3600 * grams_per_j, estimate_j * grams_per_j))
    words = ["at least 0.00100 kWh as measured with NVML", "an estimated 0.0000", "1 × Fake GPU", "France", "PUE of 2"]
    assert [word for word in words if word not in total.statement()] == []
    card = total.model_card()
    assert card["emissions"] == pytest.approx(total.carbon_g + total.carbon_estimate_g)
    assert re.search("measured.*plus.*estimated", card["source"]) and card["geographical_location"] == "FR"


def test_without_energy_nothing_is_zero(clock):
    with gp.profile(energy=False) as run:
        clock.sleep(1)
    total = gp.total(run)
    assert (total.wall_s, total.energy_j, total.carbon_g, total.energy_estimate_j) == (1, None, None, None)
    assert "unknown" in total.statement()
    for ask in (total.model_card, gp.total([]).statement):
        with pytest.raises(gp.GreenprofError, match="Profile"):
            ask()


def test_work_without_energy_makes_the_total_a_lower_bound(sensor, clock):
    with gp.profile(energy=False):
        sleep_profiled(1)
        clock.sleep(2)
    total = gp.total()
    assert (total.wall_s, total.energy_j, total.energy_status) == (pytest.approx(3), pytest.approx(50), "partial")
    assert total.summary.source["carbon_g"] == "partial" and "lower bound" in total.statement()


def test_released_benchmarks_count_their_timed_calls_and_say_so():
    benchmark = gp.load(RELEASED / "benchmark-format-1.json")
    total = gp.total([benchmark, RELEASED / "benchmark-format-1.json", RELEASED / "analysis-format-1.json"])
    assert total.wall_s == pytest.approx(benchmark.calls * benchmark.mean_s)
    assert "timed calls" in " ".join(total.notes)
    for name in ("sweep-format-1.json", "comparison-format-1.json", "suite-folder-format-1", "notebook-format-1.ipynb"):
        assert gp.total(RELEASED / name).wall_s > 0


@pytest.mark.parametrize("source", [3, [None], "missing.ipynb", "missing.json"])
def test_what_cannot_be_added_up_is_refused(source):
    with pytest.raises(gp.GreenprofError, match=r"total takes|missing"):
        gp.total(source)


def test_a_report_shows_the_total_and_names_stay_text(tmp_path):
    with gp.profile(HOSTILE) as run:
        pass
    page = gp.report([run, run], tmp_path / "report.html").read_text()
    assert re.findall(r"in \d+ profiles?", page) == ["in 1 profile"]
    assert "kWh" in page and HOSTILE not in page + gp.total(run).to_html()
