"""Outputs are matched and measured, and a verdict says what they showed."""

import math
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.analysis.output_error import between, outputs_of
from greenprof.torch_utils.example_inputs import as_arguments
from tests.support.language_models import prompt, t5


def error(expected, actual, inputs=None):
    return between(*(outputs_of(value, as_arguments(inputs)) for value in (expected, actual)))


def test_outputs_are_matched_by_name_or_else_by_position():
    one, two = np.ones(3), np.full(4, 2.0)
    assert error({"a": one, "b": two}, {"b": two, "a": one}).max_abs == 0
    partly = error({"a": one, "b": two}, {"b": 0 * two})
    assert (partly.max_abs, partly.problem[:11]) == (2, "Only 1 of t")
    assert error({"a": one, "b": two}, [one + 0.5]).max_abs == 0.5
    assert error([one], [two]).relative is None
    assert error(["cat", "dog"], ["cat", "bird"]).agreement == 0.5


def test_padding_is_left_out_and_each_measure_follows_its_formula():
    expected = np.array([[[1.0, 0], [0, 1], [9, 9]]])
    actual = np.array([[[1.0, 0], [1, 0.5], [-9, 0]]])
    found = error({"logits": expected}, {"logits": actual}, {"attention_mask": np.array([[1, 1, 0]])})
    assert (found.max_abs, found.relative, found.agreement) == (1, 1, 0.5)
    assert found.cosine == pytest.approx((1 + 0.5 / math.hypot(1, 0.5)) / 2)


def test_only_embeddings_and_logits_are_excused_by_their_direction():
    values = np.random.default_rng(0).standard_normal((8, 64))
    noisy = values + 0.1 * np.random.default_rng(1).standard_normal((8, 64))
    assert error({"pooler_output": values}, {"pooler_output": noisy}).unexcused == 0
    assert error({"prices": values}, {"prices": noisy}).unexcused > 0.02
    assert error({"pooler_output": values}, {"pooler_output": 2 * values}).unexcused == 1


@pytest.mark.parametrize(
    ("expected", "actual", "check"),
    [
        (np.array([990, 985, 999]), np.array([991, 990, 985]), "different"),
        (np.array([200, 100], "uint8"), np.array([201, 100], "uint8"), "close"),
        ({"logits": np.array([[1.0, 0.999]])}, {"logits": np.array([[0.999, 1.0]])}, "close"),
        ({"logits": np.ones(3), "n": 4}, {"scores": np.zeros(3), "n": 4}, "different"),
        ({"logits": np.ones(3), "n": 4}, {"n": 4}, "unchecked"),
    ],
)
def test_changed_answers_are_never_the_same(expected, actual, check):
    assert gp.compare({"a": lambda: expected, "b": lambda: actual}, iterations=3).table.output_check["b"] == check


@pytest.mark.parametrize(("width", "role"), [(384, "embeddings"), (77, "values"), (32000, "values")])
def test_an_unnamed_output_is_an_embedding_only_at_a_hidden_size(width, role):
    (output,) = outputs_of(np.ones((2, width)), as_arguments({"attention_mask": np.ones((2, 5))}))
    assert output.role == role


def test_a_sentinel_and_an_input_that_cannot_be_unpickled_reach_the_work():
    sentinel, seen = object(), set()
    gp.benchmark(lambda one: seen.add(one is sentinel), sentinel, iterations=2)
    gp.benchmark(lambda one: seen.add(one.size == 3), Settings(size=3), iterations=2)
    assert seen == {True}


class Settings:
    def __init__(self, **values):
        self._values = values

    def __getattr__(self, name):
        if name not in self._values:
            raise AttributeError(name)
        return self._values[name]


@pytest.mark.parametrize(("output", "words"), [(np.zeros(4), "gives different answers"), (None, "is unchecked")])
def test_the_headline_says_when_the_fastest_is_wrong_or_unchecked(clock, output, words):
    candidates = {"real": lambda: (clock.sleep(0.1), np.ones(4))[1], "quick": lambda: (clock.sleep(0.01), output)[1]}
    headline = " ".join(repr(gp.compare(candidates, iterations=8)).split("\n\n")[1].split())
    assert words in headline


@pytest.mark.slow
def test_static_int8_is_checked_on_inputs_that_calibration_did_not_see():
    torch.manual_seed(0)
    model, small = nn.Sequential(nn.Linear(64, 64)), torch.randn(32, 64)

    def table(inputs):
        return gp.optimize(model, inputs, recipes=["onnx+static_int8"], tolerance=0.1, iterations=6).table

    assert table([small, small.flip(0)]).acceptable["onnx+static_int8"]
    assert not table([small, 100 * small]).acceptable["onnx+static_int8"]


@pytest.mark.pretrained
def test_int8_minilm_is_accepted_for_its_cosine():
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The cat sat on the mat.", "Stocks fell sharply after the central bank raised rates again.", "Why me?"]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name)
    table = gp.optimize(model, inputs, recipes=["onnx+int8", "prune=0.5"], iterations=6).table
    assert table.acceptable["onnx+int8"] and "because its cosine similarity is 0.9" in table.reason["onnx+int8"]
    assert not table.acceptable["prune=0.5"]


def test_mistakes_are_named_and_arguments_are_checked_before_any_work(tmp_path):
    with pytest.raises(gp.GreenprofError, match="needs `decoder_input_ids`"):
        gp.benchmark(t5(), {"input_ids": prompt()})
    with pytest.raises(gp.GreenprofError, match="Tokenize the text"):
        gp.optimize(nn.Linear(2, 2), ["a sentence", "another"])
    never = nn.Linear(2, 2)
    never.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    for options in [{"tolerance": None}, {"accuracy_tolerance": -1}, {"accuracy": 3}, {"recipes": 3}]:
        with pytest.raises(gp.GreenprofError, match=next(iter(options))):
            gp.optimize(never, torch.ones(2), **options)
    result = gp.benchmark(int, items=np.int64(8), iterations=np.int32(3), seconds=np.float32(1))
    result.save(tmp_path / "numpy.json")
    assert gp.load(tmp_path / "numpy.json").items == 8


class Holder:
    def __init__(self):
        self.seen = set()


@pytest.mark.parametrize(
    ("value", "is_fresh", "change"),
    [
        (list("dcba"), lambda words: words[0] == "d", list.sort),
        (bytearray(2), lambda data: len(data) == 2, lambda data: data.append(1)),
        (Holder(), lambda one: not one.seen, lambda one: one.seen.add(1)),
        ([np.zeros(2)], lambda arrays: not arrays[0][0], lambda arrays: arrays[0].fill(1)),
    ],
)
def test_every_call_gets_fresh_input(value, is_fresh, change):
    found = []
    gp.benchmark(lambda one: (found.append(is_fresh(one)), change(one)), value, iterations=4)
    assert all(found) and is_fresh(value)


def test_copying_the_input_is_not_charged_to_the_work(powercap, clock):
    class SlowToCopy(Holder):
        def __setstate__(self, state):
            clock.sleep(0.09)
            until = time.thread_time() + 0.02
            while time.thread_time() < until:
                pass
            vars(self).update(state)

    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 100}):
        result = gp.benchmark(lambda one: (one.seen.add(1), clock.sleep(0.01)), SlowToCopy(), iterations=10)
    assert result.energy_per_call_j == pytest.approx(1, rel=0.05) and result.cpu_per_call_s < 0.01


def test_cupy_is_awaited(clock, monkeypatch):
    queued_s = []

    def synchronize():
        clock.sleep(sum(queued_s))
        queued_s.clear()

    cupy = types.ModuleType("cupy")
    cupy.cuda = types.SimpleNamespace(Device=lambda: types.SimpleNamespace(synchronize=synchronize))
    cupy.get_default_memory_pool = lambda: types.SimpleNamespace(total_bytes=lambda: 512)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert gp.benchmark(lambda: queued_s.append(0.5), iterations=5).median_s == pytest.approx(0.5, rel=0.01)


@pytest.mark.slow
def test_jax_is_awaited():
    from tests.support.basics import run_python

    printed = run_python("""
        import jax, greenprof as gp
        outputs, square = [], jax.jit(lambda x: x @ x @ x @ x)
        was_ready = []
        def work(x):
            was_ready.extend(one.is_ready() for one in outputs[-1:])
            outputs[:] = [square(x)]
            return outputs[0]
        gp.benchmark(work, jax.numpy.ones((600, 600)), iterations=5, layers=False)
        print(all(was_ready))
    """)
    assert printed == "True"


@pytest.mark.slow
def test_a_session_keeps_its_arrays_on_its_device():
    """Through ONNX Runtime's real binding, with the CPU as that device."""
    from greenprof.runtimes.onnx_session import node_events
    from greenprof.runtimes.ort_sessions import BoundSession

    model, x = nn.Linear(4, 2), torch.ones(3, 4)
    exported = gp.transform(model, "onnx", x)
    (bound,) = BoundSession(exported.session, ("cpu", 0))(input_0=x.numpy())
    for found in (bound.numpy(), exported.run_in_place({"input_0": x})[0]):
        np.testing.assert_allclose(found, model(x).detach(), atol=1e-6)
    node = {"cat": "Node", "name": "a_kernel_time", "dur": 5, "args": {"provider": "CUDAExecutionProvider"}}
    kernel = {"cat": "Kernel", "name": "gemm", "dur": 100, "args": {"parent_name": "a_kernel_time"}}
    assert [event["dur"] for event in node_events([node, kernel, kernel, node, kernel])["a"]] == [200, 100]
