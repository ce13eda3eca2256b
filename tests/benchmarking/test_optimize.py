"""`optimize` and `transform`."""

import copy

import pytest
import torch
from torch import nn

import greenprof as gp
from tests.support.basics import by_domain, run_python
from tests.support.onnx_models import onnx_model, saved, weight


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64))


IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_optimize_tries_copies_keeps_to_its_tolerance_and_says_what_it_skipped():
    model = network()
    before = copy.deepcopy(model.state_dict())
    result = gp.optimize(model, IMAGES, seconds=5, tolerance=1e-4, iterations=8)
    table = result.table
    assert table.acceptable[result.best]
    assert (table.acceptable["channels_last"], table.acceptable["int8"]) == (True, False)
    assert "budget" in table.reason["compile"]
    assert table.reason[table.status != "ok"].notna().all()
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_recipe_is_checked_even_where_the_model_draws_at_random():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.rand(4)

    table = gp.optimize(Noisy(4, 4), X, recipes=["threads=1", "prune=0.9"], iterations=6).table
    assert list(table.acceptable) == [True, True, False]


def test_accuracy_replaces_the_output_error():
    def accuracy(candidate):
        return 1 - (candidate[0].weight == 0).float().mean()

    options = {"recipes": ["prune=0.1", "prune=0.5"], "accuracy": accuracy, "accuracy_tolerance": 0.2, "iterations": 6}
    assert list(gp.optimize(network(), IMAGES, **options).table.acceptable) == [True, True, False]


@pytest.mark.parametrize(
    "recipe",
    ["original", "bf16", "fp16", "channels_last+threads=1", "int8", "prune", "onnx", "onnx+int8", "onnx+static_int8"],
)
@pytest.mark.slow
def test_a_transformed_model_is_called_like_the_original(recipe):
    model = network().eval()
    changed = gp.transform(model, recipe, IMAGES)
    with torch.no_grad():
        output = changed(IMAGES)
        assert changed(IMAGES[:3]).shape == (3, 64)
        torch.testing.assert_close(output, model(IMAGES), rtol=0, atol=0.2)


@pytest.mark.filterwarnings("ignore")
def test_the_quantised_engine_is_put_back(monkeypatch):
    """As on Apple silicon, where torch has none until one is chosen."""
    kind, chosen = type(torch.backends.quantized), ["none"]
    monkeypatch.setattr(kind, "engine", property(lambda _: chosen[-1], lambda _, name: chosen.append(name)))
    assert gp.transform(nn.Linear(4, 2), "int8")(torch.ones(1, 4)).shape == (1, 2)
    assert chosen == ["none", "qnnpack", "none"]


@pytest.mark.slow
def test_recipes_leave_the_process_as_it_was():
    script = """
        import logging, multiprocessing, threading, torch, torchao, torch._inductor.config as config, greenprof as gp
        def state():
            others = threading.enumerate(), multiprocessing.get_start_method(allow_none=True)
            return list(logging.root.handlers), config.coordinate_descent_tuning, others
        before = state()
        for recipe in ("torchao_int8", "onnx+int8", "onnx+static_int8"):
            gp.transform(torch.nn.Sequential(torch.nn.Linear(32, 32)), recipe, torch.ones(2, 32))
        print(state() == before)
    """
    assert run_python(script) == "True"


def test_an_onnx_file_is_optimised(tmp_path):
    model = onnx_model("float[4,64] x", "y = MatMul(x, w)", outputs="float[4,64] y", w=weight(64, 64))
    path = saved(model, tmp_path / "m.onnx")
    table = gp.optimize(path, iterations=6).table
    assert table.model_bytes["int8"] < table.model_bytes["original"] / 3
    assert gp.transform(path, "int8").run(None, {"x": weight(4, 64)})[0].shape == (4, 64)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("bf61", "Did you mean"), ("prune=2", "between 0 and 1"), ("onnx+bf16", "for ONNX"), ("onnx", "inputs")],
)
def test_bad_recipes(recipe, message):
    with pytest.raises(gp.GreenprofError, match=message):
        gp.transform(network(), recipe)


def test_energy_cannot_be_the_aim_without_a_sensor():
    with pytest.raises(gp.GreenprofError, match="No energy sensor"):
        gp.optimize(network(), IMAGES, objective="energy")


X = torch.ones(4, 4)


def test_optimize_can_aim_at_energy(nvml, clock):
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
