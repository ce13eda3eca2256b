"""Energy as carbon and cost."""

import os
import time

import pytest

import greenprof as gp
from tests.support.basics import spin


def run_of(powercap, joules, **options):
    zone = powercap.zone(f"intel-rapl:{len(os.listdir(powercap.root))}", "package-0")
    with gp.profile(**options) as run:
        zone.add(joules)
        time.sleep(0.02)
    return run


def test_carbon_and_cost_follow_the_formula(powercap):
    gp.configure(intensity=400, pue=1.5, price=0.2)
    run = run_of(powercap, 360, items=10)
    assert (run.carbon_g, run.cost) == pytest.approx((1e-4 * 1.5 * 400, 1e-4 * 1.5 * 0.2))
    assert list(run.footprint(pue=1).carbon_g[["run", "item", "million items"]]) == pytest.approx([0.04, 0.004, 4000])
    assert run.summary.source["carbon_g"] == "attributed"


def test_the_default_is_the_world_average_and_says_so(powercap):
    run = run_of(powercap, 36)
    assert (run.carbon_g, run.cost) == (pytest.approx(481e-5), None)
    assert "world average" in repr(run) and "CC BY 4.0" in run.to_markdown()


def test_a_saved_result_keeps_the_settings_that_it_was_measured_with(powercap, tmp_path):
    gp.configure(intensity=100)
    run_of(powercap, 36).save(tmp_path / "run.json")
    gp.configure(country="IN")
    assert gp.load(tmp_path / "run.json").carbon_g == pytest.approx(1e-3)


def test_configure_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("GREENPROF_INTENSITY", "7")
    monkeypatch.setenv("GREENPROF_PUE", "2")
    assert gp.configure()["intensity"] == 7
    assert [gp.configure(country=name)["country"] for name in ("de", "DEU", "Germany", "UK")] == [*["DE"] * 3, "GB"]
    assert (gp.configure(country=None)["intensity"], gp.configure()["pue"]) == (7, 2)


def test_the_table_is_near_embers_figures_for_2023():
    for country, grams in {"FR": 56, "BR": 98, "DE": 381, "AU": 549, "CN": 582, "IN": 713}.items():
        assert gp.configure(country=country)["intensity"] == pytest.approx(grams, rel=0.3)


@pytest.mark.parametrize("wrong", [{"country": "Germny"}, {"pue": 0.5}, {"intensity": "400"}, {"price": float("nan")}])
def test_a_wrong_setting_is_refused_and_changes_nothing(wrong):
    before = gp.configure(country="FR")
    with pytest.raises(gp.GreenprofError, match=next(iter(wrong))):
        gp.configure(**wrong)
    assert gp.configure() == before


def test_a_wrong_variable_costs_only_the_carbon(powercap, monkeypatch):
    monkeypatch.setenv("GREENPROF_COUNTRY", "Atlantis")
    run = run_of(powercap, 5)
    assert (run.energy_j, run.carbon_g, "GREENPROF_COUNTRY" in run.notes[0]) == (5, None, True)


def test_carbon_from_an_estimate_is_an_estimate():
    result = gp.benchmark(lambda: spin(0.002), iterations=20)
    assert (result.carbon_g, result.summary.source["carbon_estimate_g"]) == (None, "estimated")
    million = result.footprint().loc["million calls"]
    assert (million.source, million.carbon_g) == ("estimated", pytest.approx(result.energy_estimate_j / 3.6 * 481))


def test_only_carbon_from_partial_energy_is_called_partial(nvml, clock):
    card = nvml.add(100)
    with gp.profile() as run:
        nvml.work(card, 100, 2)
    notes = run.summary.note
    assert ("partial" in notes["carbon_g"], "partial" in notes["carbon_estimate_g"]) == (True, False)
