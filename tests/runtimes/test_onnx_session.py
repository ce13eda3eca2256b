"""An ONNX file or session as the thing that is benchmarked."""

import onnxruntime
import pytest

import greenprof as gp
from tests.support.basics import by_layer
from tests.support.onnx_models import onnx_model, saved, weight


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
    assert "taken as 1: batch" in gp.benchmark(onnxruntime.InferenceSession(onnx_file), iterations=1).notes[0]


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is there")
def test_a_provider_that_is_missing_or_falls_back_is_reported(onnx_file, monkeypatch):
    with pytest.raises(gp.GreenprofError, match="no TensorrtExecutionProvider"):
        gp.benchmark(onnx_file, device="tensorrt")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.warns(UserWarning, match="not in available provider"):
        result = gp.benchmark(onnx_file, device="cuda", iterations=1)
    assert result.device == "cpu"
    assert any("fell back from cuda to cpu" in note for note in result.notes)
