"""Energy by layer, above idle, among neighbours, and as carbon."""

import copy
import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.energy import carbon
from tests.fakes.layers import Draw
from tests.support.basics import by_domain, by_layer, spin
from tests.test_compare import Sleep

X = torch.ones(4, 4)


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    monkeypatch.setattr(carbon, "_configured", {})


def run_of(powercap, joules, **options):
    zone = powercap.zone(f"intel-rapl:{len(os.listdir(powercap.root))}", "package-0")
    with gp.profile(**options) as run:
        zone.add(joules)
        time.sleep(0.02)
    return run


@pytest.mark.parametrize("interface", ["nvml", "powercap"])
def test_each_layers_power_is_recovered_and_like_layers_are_measured_once(interface, nvml, powercap, monkeypatch):
    card = nvml.add(10)
    low, high = Draw(nvml, card, 20, 0.01), Draw(nvml, card, 100, 0.01)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.twin, self.high = low, copy.copy(low), high

        def forward(self, x):
            nvml.work(card, 100, 0.02)  # in no layer
            return self.high(self.high(self.twin(self.low(x))))

    if interface == "nvml":
        result = gp.benchmark(Model(), X, layer_energy=True)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with powercap.following(lambda: 1000 * nvml.millijoules(card)):
            result = gp.benchmark(Model(), X, layer_energy=True)
    layers = by_layer(result)
    assert layers.energy_per_call_j[1:].to_dict() == pytest.approx({"low": 0.2, "twin": 0.2, "high": 2}, rel=0.25)
    assert layers.energy_per_call_j["low"] == layers.energy_per_call_j["twin"]
    assert layers.power_w["high"] > 3 * layers.power_w["low"] and (layers.uncertainty_j[1:] > 0).all()
    assert result.layers_energy_j + result.unexplained_energy_j == pytest.approx(result.energy_per_call_j)
    assert result.unexplained_energy_j == pytest.approx(2, rel=0.4)
    assert "tick to tick" in result.energy.method.dropna().item()
    assert "Unexplained" in result.to_markdown()


def test_replaying_leaves_a_training_model_and_its_hooks_alone(powercap):
    class Doubles(nn.Module):
        def forward(self, x):
            assert x.isfinite().all()
            return x.mul_(2)

    model, seen = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Doubles()), []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    random_state, batch = torch.get_rng_state(), torch.arange(16.0).view(4, 4)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        result = gp.benchmark(lambda: model(batch), layer_energy=True, seconds=0.2)
    assert result.layers.energy_per_call_j[1:].notna().all(), result.notes
    assert model[0].num_batches_tracked == len(seen) < result.calls + result.warmup_calls + 30
    assert model.training and torch.equal(torch.get_rng_state(), random_state)


def test_layers_beyond_the_budget_or_without_a_sensor_are_unknown(powercap):
    model = nn.Sequential(*(Sleep(0.001 * n) for n in range(1, 9)))
    unread = gp.benchmark(model, X, layer_energy=True, iterations=2)
    assert (unread.layers_energy_j, unread.layers.energy_per_call_j.isna().all()) == (None, True)
    assert "no sensor" in " ".join(unread.notes)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        result = gp.benchmark(model, X, layer_energy=1, iterations=5)
    assert 0 < result.layers.energy_per_call_j.count() < 8
    assert "budget" in " ".join(result.notes)


def test_a_run_shares_its_total_out_by_time(powercap):
    zone = powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        nn.Sequential(Sleep(0.05), Sleep(0.1))(X)
        zone.add(12)
        time.sleep(0.05)
    assert list(run.layers.attributed_energy_j) == pytest.approx(list(12 * run.layers.self_s / run.wall_s))
    with gp.profile(energy=False) as unread:
        nn.ReLU()(X)
    assert unread.layers.attributed_energy_j.isna().all()


def test_energy_above_idle(nvml):
    card = nvml.add(50)
    result = gp.benchmark(lambda: nvml.work(card, 150, 0.02), idle=True)
    assert (result.idle_w, result.above_idle_j) == pytest.approx((50, 100 * 0.02), rel=0.2)
    with gp.profile(idle=True) as run:
        nvml.work(card, 250, 1)
    assert run.above_idle_j == pytest.approx(200, abs=45)
    assert "Above idle" in repr(run)


def test_idle_without_a_sensor_is_unknown():
    with gp.profile(idle=True) as run:
        pass
    assert (run.idle_w, run.above_idle_j, "above idle is unknown" in run.notes[0]) == (None, None, True)


def test_a_busy_neighbour_lowers_the_share_and_is_warned_of(powercap):
    # Its parent exits, so that it is no descendant of this process.
    source = "import os, time\nif not os.fork():\n end = time.time() + 2\n while time.time() < end: pass"
    subprocess.run([sys.executable, "-c", source], check=True)
    zone = powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        spin(0.3)
        zone.add(5)
        time.sleep(0.7)
    assert 0 < run.cpu_share < 0.6
    assert "Other processes" in run.notes[0]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"process": os.getpid(), "throttles": 0x1}, None),  # 0x1 only says that it is idle
        ({"process": os.getppid()}, "Other processes were on gpu0"),
        ({"throttles": 0x4 | 0x40}, "throttling (heat, power cap)"),
    ],
)
def test_a_shared_or_throttled_gpu_is_warned_of(nvml, settings, warning):
    nvml.add(100, **settings)
    with gp.profile() as run:
        pass
    assert [warning in note for note in run.notes] == [True] * bool(warning)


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


def test_optimize_can_aim_at_energy(nvml):
    card = nvml.add(10)

    class Model(nn.Linear):
        def forward(self, x):
            nvml.work(card, *((200, 0.004) if x.dtype == torch.float32 else (30, 0.008)))
            return x

    result = gp.optimize(Model(4, 4), X, recipes=["bf16"], objective="energy", iterations=10)
    assert (result.best, result.table.verdict["bf16"], result.table.energy_verdict["bf16"]) == (
        "bf16",
        "slower",
        "less",
    )
    assert by_domain(result.results["bf16"]).counted["gpu0"]


def test_only_carbon_from_partial_energy_is_called_partial(nvml):
    card = nvml.add(100)
    with gp.profile() as run:
        nvml.work(card, 100, 0.5)
    notes = run.summary.note
    assert ("partial" in notes["carbon_g"], "partial" in notes["carbon_estimate_g"]) == (True, False)
