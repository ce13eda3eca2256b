"""A module as the thing that is benchmarked."""

import copy
import gc
import itertools

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.runtimes import module_layers
from greenprof.tracing.modules.interception import INTERCEPTION
from greenprof.tracing.tracer import LayerTracer
from tests.support.basics import MIB, linux_only


def test_a_module_runs_in_eval_and_inference_mode_and_is_left_as_found():
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout().eval())
    seen, before = set(), copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    model.register_forward_hook(lambda module, _, output: seen.add((module.training, output.requires_grad)))
    result = gp.benchmark(model, (6, 8), iterations=3)
    assert seen == {(False, False)}
    assert [module.training for module in model.modules()] == [True, True, True, False]
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (result.macs, result.params, result.model_bytes) == (6 * 32, 44, 4 * (44 + 8) + 8)
    assert list(result.layers.calls) == [1] * 4


class Writes(nn.Module):
    """It has each kind of tensor that a call can change in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(10 * MIB))
        self.register_buffer("strided", torch.zeros(4, 4, dtype=torch.bfloat16).T[::2])
        self.register_buffer("grown", torch.ones(2))
        self.register_buffer("empty", torch.ones(0))
        self.register_buffer("sparse", torch.eye(3).to_sparse())
        self.unregistered, self.calls = [torch.zeros(3)], itertools.count()
        self.scale, self.table = nn.Parameter(torch.ones(1)), nn.Embedding(4, 4, max_norm=0.1)

    def forward(self, x):
        if next(self.calls):  # not in the first call
            self.cache.data[-1] += 1
        for tensor in (self.strided, self.unregistered[0], self.scale.data, self.sparse.values()):
            tensor.add_(1)
        self.grown.resize_(64).zero_()
        return self.table(x)


@pytest.mark.parametrize("has_disk", [True, False])
def test_all_that_a_model_writes_in_place_is_restored(has_disk, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path if has_disk else tmp_path / "missing"))
    model = Writes()
    before = copy.deepcopy((model.state_dict(), model.unregistered))
    gp.benchmark(model, torch.arange(4), iterations=2, layers=False)
    torch.testing.assert_close((model.state_dict(), model.unregistered), before, rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == []


@linux_only
def test_the_copies_of_buffers_take_no_memory():
    model = nn.Linear(2, 2)
    gp.benchmark(model, (1, 2), iterations=2)  # the first one imports more after it has measured
    without = gp.benchmark(model, (1, 2), iterations=2).peak_rss_bytes
    for number in range(4):
        model.register_buffer(f"packed{number}", torch.ones(25 * MIB, dtype=torch.uint8))
    assert gp.benchmark(model, (1, 2), iterations=2).peak_rss_bytes - without == pytest.approx(100 * MIB, abs=15 * MIB)


def test_layers_get_the_macs_of_their_own_arithmetic():
    result = gp.benchmark(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.ones(2, 5, 16), iterations=2)
    assert result.layers.macs.sum() == result.macs == 4 * 10 * 256 + 2 * 2 * 5 * 5 * 16 + 2 * 10 * 512


def test_packed_weights_are_in_the_size():
    model = gp.transform(nn.Linear(64, 32), "int8")
    assert gp.benchmark(model, torch.ones(1, 64), iterations=2).model_bytes == 64 * 32 + 4 * 32


@pytest.mark.slow
def test_no_layer_is_charged_for_a_full_garbage_collection():
    thresholds, generations = gc.get_threshold(), set()
    enough = max(len(gc.get_objects()) // 2, 300_000)  # a full collection waits until the heap has grown by a quarter

    def is_tracing():
        return any(isinstance(listener, LayerTracer) for listener in INTERCEPTION._listeners)

    class Litters(nn.Module):
        def forward(self, x):
            self.litter = [[] for _ in range(enough if is_tracing() else 0)]
            return x

    gc.callbacks.append(lambda _, info: is_tracing() and generations.add(info["generation"]))
    try:
        gp.benchmark(nn.Sequential(Litters()), (1, 2), iterations=3)
    finally:
        gc.callbacks.pop()
    assert generations and 2 not in generations
    assert gc.get_threshold() == thresholds


def test_layer_passes_that_overlap_give_the_collector_back():
    thresholds = gc.get_threshold()
    first, second = module_layers.without_full_collections(), module_layers.without_full_collections()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)  # as two threads may
    assert gc.get_threshold() == thresholds
