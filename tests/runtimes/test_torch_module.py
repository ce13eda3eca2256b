"""A module as the thing that is benchmarked."""

import copy
import gc

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.runtimes import module_layers
from greenprof.tracing.interception import INTERCEPTION
from greenprof.tracing.layers import LayerTracer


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
