"""Energy by layer."""

import copy

import pytest
import torch
from torch import nn

import greenprof as gp
from tests.fakes.layers import Draw, Sleep
from tests.support.basics import by_layer

X = torch.ones(4, 4)


@pytest.mark.parametrize("interface", ["nvml", "powercap"])
def test_each_layers_power_is_recovered_and_like_layers_are_measured_once(
    interface, nvml, powercap, monkeypatch, clock
):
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
    assert layers.energy_per_call_j[1:].to_dict() == pytest.approx({"low": 0.2, "twin": 0.2, "high": 2}, rel=0.02)
    assert layers.energy_per_call_j["low"] == layers.energy_per_call_j["twin"]
    assert layers.power_w["high"] > 3 * layers.power_w["low"] and (layers.uncertainty_j[1:] > 0).all()
    assert result.layers_energy_j + result.unexplained_energy_j == pytest.approx(result.energy_per_call_j)
    assert result.unexplained_energy_j == pytest.approx(2, rel=0.1)
    assert "tick to tick" in result.energy.method.dropna().item()
    assert "Unexplained" in result.to_markdown()


def test_replaying_leaves_a_training_model_and_its_hooks_alone(powercap, clock):
    clock.tick_s = 0.002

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


def test_layers_beyond_the_budget_or_without_a_sensor_are_unknown(powercap, clock):
    model = nn.Sequential(*(Sleep(0.001 * n) for n in range(1, 9)))
    unread = gp.benchmark(model, X, layer_energy=True, iterations=2)
    assert (unread.layers_energy_j, unread.layers.energy_per_call_j.isna().all()) == (None, True)
    assert "no sensor" in " ".join(unread.notes)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        result = gp.benchmark(model, X, layer_energy=1, iterations=5)
    assert 0 < result.layers.energy_per_call_j.count() < 8
    assert "budget" in " ".join(result.notes)
