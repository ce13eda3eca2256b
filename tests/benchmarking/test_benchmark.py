"""`benchmark`. Times are checked against sleeps, which set a floor however busy the machine is."""

import copy
import gc
import itertools
import threading
import time

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.benchmarking import latency as timing_figures
from greenprof.benchmarking import layer_table as layer_pass
from greenprof.tracing import hooks
from greenprof.tracing.layers import LayerTracer
from tests.support.onnx_models import onnx_model, saved, weight
from tests.support.basics import MIB, by_domain, by_layer, linux_only, spin


def test_statistics_are_those_of_the_samples_and_the_first_call_is_apart():
    delays = itertools.chain([0.2], itertools.cycle([0.001, 0.002, 0.004]))
    result = gp.benchmark(lambda: time.sleep(next(delays)), warmup=3, iterations=30, items=8)
    times = result.samples.latency_s
    assert (len(times), result.calls, result.warmup_calls) == (30, 30, 3)
    assert result.first_call_s >= 0.2 > result.median_s >= 0.002
    assert [result.median_s, result.p90_s, result.p95_s, result.p99_s] == pytest.approx(
        np.percentile(times, [50, 90, 95, 99])
    )
    assert (result.mean_s, result.std_s, result.items_per_s) == pytest.approx(
        (times.mean(), times.std(), 8 / times.mean())
    )
    # Tables of the sign test give the 10th and 21st of 30.
    assert (result.median_low_s, result.median_high_s) == (sorted(times)[9], sorted(times)[20])


def test_warm_up_lasts_until_times_settle():
    delays = itertools.chain((0.04 * 0.8**n for n in range(12)), itertools.repeat(0.002))
    assert gp.benchmark(lambda: time.sleep(next(delays)), iterations=5).warmup_calls > 12


def test_very_fast_calls_are_batched():
    result = gp.benchmark(lambda: None, seconds=0.1)
    assert result.samples.calls.min() > 10
    assert result.calls == result.samples.calls.sum()


def test_noise_and_drift_are_warnings():
    assert timing_figures.warnings([1.0, 1.01] * 30) == []
    assert "noisy" in timing_figures.warnings([1.0, 2.0] * 30)[0]
    assert "drift" in timing_figures.warnings([1 + n / 300 for n in range(60)])[0]


def test_energy_comes_from_the_timed_calls_alone(powercap):
    zone, joules = powercap.zone("intel-rapl:0", "package-0"), itertools.chain([9] * 10, itertools.repeat(2))
    result = gp.benchmark(lambda: (time.sleep(0.002), zone.add(next(joules))), warmup=10, iterations=50, items=4)
    assert (result.energy_per_call_j, result.energy_per_item_j) == pytest.approx((2, 0.5))
    assert result.energy_delay_js == pytest.approx(2 * result.mean_s)


def test_a_slow_sensor_gets_a_long_window_and_an_idle_gpu_is_pointed_out(nvml, powercap):
    nvml.add(watts=200)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        result = gp.benchmark(nn.Linear(8, 8), torch.ones(1, 8))
    assert by_domain(result).power_w.to_dict() == pytest.approx({"package-0": 50, "gpu0": 200}, rel=0.1)
    assert result.gpus.power_w[0] == by_domain(result).power_w["gpu0"]
    assert any("gpu0 was not used" in note for note in result.notes)


def test_too_few_iterations_give_no_joules(nvml):
    nvml.add(watts=200)
    result = gp.benchmark(lambda: None, iterations=3)
    assert result.energy_per_call_j is None
    assert "more iterations" in result.summary.note["energy_per_call_j"]


@linux_only
def test_memory_that_the_allocator_kept_from_warm_up_still_shows():
    result = gp.benchmark(lambda: [bytearray(b"x" * 60_000) for _ in range(1000)], iterations=3)
    assert result.peak_rss_delta_bytes == pytest.approx(60e6, abs=8 * MIB)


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


@pytest.fixture
def onnx_file(tmp_path):
    body = "e = Gather(table, ids) a = Add(e, x) y = MatMul(a, w)"
    model = onnx_model(
        "int64[batch] ids, float[batch,8] x", body, outputs="float[batch,4] y", table=weight(9, 8), w=weight(8, 4)
    )
    for node in model.graph.node:
        node.name = node.op_type
    return saved(model, tmp_path / "model.onnx")


def test_onnx_inputs_are_made_from_the_signature_and_kernels_joined_to_counts(onnx_file):
    result = gp.benchmark(onnx_file, {"ids": (5,)}, iterations=3)
    assert (result.inputs, result.device, result.macs, result.params) == ("5, 5×8", "cpu", 5 * 32, 72 + 32)
    assert by_layer(result).macs.to_dict() == {"Gather": 0, "Add": 0, "MatMul": 160}
    assert "Taken as 1: batch" in gp.benchmark(onnxruntime.InferenceSession(onnx_file), iterations=1).notes[0]


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is there")
def test_a_provider_that_is_missing_or_falls_back_is_reported(onnx_file, monkeypatch):
    with pytest.raises(gp.GreenprofError, match="no TensorrtExecutionProvider"):
        gp.benchmark(onnx_file, device="tensorrt")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.warns(UserWarning, match="not in available provider"):
        result = gp.benchmark(onnx_file, device="cuda", iterations=1)
    assert result.device == "cpu"
    assert any("fell back from cuda to cpu" in note for note in result.notes)


def test_a_generator_gives_token_times(powercap):
    zone = powercap.zone("intel-rapl:0", "package-0")

    def generate():
        for delay in (0.05, 0.005, 0.005, 0.005):
            time.sleep(delay)
            zone.add(3)
            yield "token"

    result = gp.benchmark(generate, iterations=4)
    assert result.first_token_s >= 0.05 > result.inter_token_s >= 0.005
    assert result.tokens_per_s == pytest.approx(4 / result.mean_s, rel=0.1)
    assert result.energy_per_token_j == pytest.approx(3)


@pytest.mark.pretrained
def test_transformers_generate():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    inputs = {"input_ids": torch.ones(2, 4, dtype=int), "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}
    result = gp.benchmark(model.generate, inputs, warmup=1, iterations=2)
    assert result.tokens_per_s == pytest.approx(2 * 5 / result.mean_s, rel=0.1)
    assert by_layer(result).calls["lm_head"] == 5


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (3, {}, "Cannot benchmark"),
        (int, {"iterations": 0}, "iterations"),
        (int, {"seconds": -1}, "seconds"),
        (nn.ReLU(), {"device": "nowhere"}, "cannot use the device"),
        ("missing.onnx", {}, "Cannot read"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(gp.GreenprofError, match=message):
        gp.benchmark(model, **options)


def test_not_measuring_never_raises_the_score(powercap):
    zone = powercap.zone("intel-rapl:0", "package-0")
    result = gp.benchmark(lambda: (time.sleep(0.002), zone.add(1)), iterations=10)
    points = result.score_parts.set_index("part").points
    assert (points["Energy per item"], points["Model size"]) == (15, 0)  # 1 J is halfway from 1 mJ to 1 kJ
    assert result.green_score == pytest.approx(points.sum())
    for unmeasured in ({"energy_status": "partial"}, {"energy_per_item_j": None}, {"peak_rss_delta_bytes": None}):
        assert gp.Benchmark._from(result.to_dict() | unmeasured).green_score < result.green_score


def test_timing_waits_for_spinning_threads_to_rest():
    spinner, overlaps = threading.Thread(target=spin, args=[0.1]), []
    spinner.start()
    gp.benchmark(lambda: overlaps.append(spinner.is_alive()), iterations=3)
    assert not any(overlaps)


def test_no_layer_is_charged_for_a_full_garbage_collection():
    thresholds, generations = gc.get_threshold(), set()
    enough = max(len(gc.get_objects()) // 2, 300_000)  # a full collection waits until the heap has grown by a quarter

    def is_tracing():
        return any(isinstance(listener, LayerTracer) for listener in hooks._listeners)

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
    first, second = layer_pass._without_full_collections(), layer_pass._without_full_collections()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)  # as two threads may
    assert gc.get_threshold() == thresholds
