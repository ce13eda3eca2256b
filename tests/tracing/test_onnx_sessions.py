"""ONNX Runtime sessions in a profile."""

import gc
import weakref

import numpy as np
import onnxruntime
import pytest
import torch

import greenprof as gp
from tests.support.basics import run_python
from tests.support.onnx_models import onnx_model, saved

FEEDS = {"x": np.ones((2, 3), np.float32)}


@pytest.fixture
def load(tmp_path, work):
    """Makes a session whose every run takes 2 s."""
    path = saved(onnx_model("float[N,3] x", "y = Relu(x)"), tmp_path / "relu.onnx")

    class Slow:
        def __init__(self, inner):
            self.run = lambda *args: (work.sleep(2), inner.run(*args))[1]

    def make():
        session = onnxruntime.InferenceSession(path)
        session._sess = Slow(session._sess)
        session._validate_graph_capture_run_api = lambda *_: None
        return session

    return make


def test_each_session_is_a_model_row(load, work):
    encoder, decoder = load(), load()
    with gp.profile() as run:
        for _ in range(3):
            encoder.run(None, FEEDS)
            decoder.run(None, FEEDS)
            load().run(None, FEEDS)
        work.sleep(5)
    rows = run.layers[["model", "calls", "total_s", "output_shape", "device"]].values.tolist()
    assert rows == [[name, 3, 6, (2, 3), "cpu"] for name in ("encoder", "decoder", "relu.onnx")]
    assert (run.forward_s, run.outside_s, list(run.steps.wall_s)) == (18, 5, [6, 6, 6])
    assert "gp.benchmark(encoder, feeds)" in repr(run).replace("\n", " ")


def test_a_session_inside_a_module_is_not_its_self_time(load):
    class Wrapper(torch.nn.Module):
        def forward(self, x):
            return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    session, model = load(), Wrapper()
    with gp.profile() as run:
        model(torch.ones(2, 3))
    assert run.layers[["model", "total_s", "self_s"]].values.tolist() == [["model", 2, 0], ["session", 2, 2]]
    assert list(run.steps.wall_s) == [2]


def test_errors_pass_and_nothing_is_kept(load):
    before, session = onnxruntime.InferenceSession.run, load()
    with gp.profile() as run:
        with pytest.raises(ValueError, match="missing"):
            session.run(None, {})
        session.run(None, FEEDS)
    reference = weakref.ref(session)
    del session
    gc.collect()
    assert (reference(), onnxruntime.InferenceSession.run, run.forward_s) == (None, before, 2)


@pytest.mark.slow
def test_it_needs_no_torch_and_may_be_imported_inside_the_block(load, tmp_path):
    script = """
        import sys, numpy, greenprof as gp
        with gp.profile() as run:
            import onnxruntime
            session = onnxruntime.InferenceSession("relu.onnx")
            session.run(None, {"x": numpy.ones((1, 3), "float32")})
        print(*run.layers.model, *run.layers.calls, "torch" in sys.modules)
    """
    assert run_python(script, cwd=tmp_path) == "session 1 False"


def test_each_call_of_a_long_loop_is_a_step_when_a_session_runs_inside_it(load):
    class Wrapper(torch.nn.Module):
        def forward(self):
            session.run(None, FEEDS)

    session, model = load(), Wrapper()
    with gp.profile() as run, torch.no_grad():
        for _ in range(200):
            model()
    assert list(run.steps.wall_s) == [2] * 200
