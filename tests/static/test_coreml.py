"""Core ML models, built with coremltools. Each expected count is written as its formula."""

import shutil

import coremltools as ct
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol, types
from coremltools.models import datatypes, neural_network, pipeline
from coremltools.optimize import coreml as compression
from torch import nn

import greenprof as gp
from tests.support.basics import run_python
from tests.support.onnx_models import weight as W


def converted(shapes, function, *, target=ct.target.iOS18, half=False, **options):
    specs = [shape if not isinstance(shape, tuple) else mb.TensorSpec(shape) for shape in shapes]
    precision = ct.precision.FLOAT16 if half else ct.precision.FLOAT32
    program = mb.program(specs, opset_version=target)(function)
    return ct.convert(
        program, minimum_deployment_target=target, skip_model_load=True, compute_precision=precision, **options
    )


def counts(model, *inputs, **options):
    analysis = gp.analyze(model, *inputs, **options)
    assert list(analysis.unknown.reason) == []
    return analysis.macs, analysis.params


def linear(x):
    return mb.linear(x=x, weight=W(48, 64), bias=W(48))


LINEAR = (2 * 5 * 64 * 48, 64 * 48 + 48)
PROGRAMS = {
    "conv": ([(2, 8, 9, 9)], lambda x: mb.conv(x=x, weight=W(12, 2, 3, 3), groups=4), 2 * 49 * 216, 216),
    "transposed": ([(1, 8, 5, 5)], lambda x: mb.conv_transpose(x=x, weight=W(8, 3, 4, 4), groups=2), 25 * 384, 384),
    "linear": ([(2, 5, 64)], linear, *LINEAR),
    "matmul": ([(2, 7, 5), (7, 3)], lambda a, b: mb.matmul(x=a, y=b, transpose_x=True), 2 * 5 * 7 * 3, 0),
    "einsum": (
        [(2, 3, 4, 5), (2, 5, 4, 6)],
        lambda a, b: mb.einsum(values=(a, b), equation="nchw,nwhu->nchu"),
        2 * 3 * 4 * 5 * 6,
        0,
    ),
    "attention": (
        [(2, 4, 5, 16), (2, 4, 7, 16)],
        lambda q, k: mb.scaled_dot_product_attention(query=q, key=k, value=k),
        2 * 4 * 5 * 7 * 32,
        0,
    ),
    "lstm": (
        [(7, 2, 10), (2, 32)],
        lambda x, h: mb.lstm(
            x=x,
            initial_h=h,
            initial_c=h,
            weight_ih=W(64, 10),
            weight_hh=W(64, 16),
            weight_ih_back=-W(64, 10),
            weight_hh_back=-W(64, 16),
            direction="bidirectional",
        )[0],
        7 * 2 * 2 * 64 * 26,
        2 * 64 * 26,
    ),
    "the rest": (
        [(1, 4, 8, 8)],
        lambda x: mb.softmax(
            x=mb.reduce_mean(
                x=mb.max_pool(
                    x=mb.gelu(x=mb.batch_norm(x=x, mean=W(4), variance=W(4) ** 2, gamma=W(4) + 1, beta=W(4) + 2)),
                    kernel_sizes=[2, 2],
                    strides=[2, 2],
                    pad_type="valid",
                ),
                axes=[2, 3],
            )
        ),
        0,
        8,
    ),
    "branches": (
        [(2, 5, 64), (1,)],
        lambda x, c: mb.cond(
            pred=mb.greater(x=mb.squeeze(x=c), y=0.0),
            _true_fn=lambda: mb.slice_by_size(x=x, begin=[0, 0, 0], size=[2, 5, 48]),
            _false_fn=lambda: linear(x),
        ),
        *LINEAR,
    ),
    "loop": (
        [(4, 16)],
        lambda x: mb.while_loop(
            _cond=lambda i, v: mb.less(x=i, y=5),
            _body=lambda i, v: (mb.add(x=i, y=1), mb.matmul(x=v, y=W(16, 16))),
            loop_vars=(0, x),
        )[1],
        5 * 4 * 256,
        256,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    shapes, function, *expected = PROGRAMS[name]
    assert counts(converted(shapes, function)) == tuple(expected)


@pytest.mark.parametrize("target", [ct.target.iOS16, ct.target.iOS18])
@pytest.mark.parametrize(
    ("compress", "config", "bits"),
    [
        (lambda model, _: model, None, 16),
        (compression.palettize_weights, compression.OpPalettizerConfig(mode="uniform", nbits=4), 4),
        (compression.linear_quantize_weights, compression.OpLinearQuantizerConfig(mode="linear"), 8),
        (compression.prune_weights, compression.OpMagnitudePrunerConfig(target_sparsity=0.75), 1 + 16 // 4),
    ],
    ids=["fp16", "palettised", "quantised", "sparse"],
)
@pytest.mark.slow
def test_weights_count_at_their_stored_size(compress, config, bits, target):
    model = compress(converted([(2, 5, 64)], linear, half=True, target=target), compression.OptimizationConfig(config))
    assert counts(model) == LINEAR
    assert gp.analyze(model).param_bytes == pytest.approx(64 * 48 * bits // 8 + 48 * 2, abs=2)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.PReLU(8), nn.MaxPool2d(3, 2, ceil_mode=True), nn.ConvTranspose2d(8, 4, 2, 2)
        )
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 10)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        x = self.stem(x)
        x = self.norm(x.flatten(2).transpose(1, 2))
        return self.head((x @ x.transpose(1, 2)).softmax(-1) @ x).mean(1)


def mixed_counts(side):
    pooled = side // 4
    tokens = (2 * pooled) ** 2
    return (side // 2) ** 2 * 216 + pooled**2 * 128 + 2 * tokens**2 * 4 + tokens * 40, 224 + 8 + 132 + 8 + 50


@pytest.mark.parametrize("form", ["mlprogram", "neuralnetwork"])
@pytest.mark.parametrize("is_flexible", [False, True])
@pytest.mark.slow
def test_one_network_counts_the_same_in_every_format(form, is_flexible, tmp_path):
    model, image = Mixed().eval(), torch.ones(1, 3, 32, 32)
    side = ct.RangeDim(16, 64, default=32) if is_flexible else 32
    inputs = [ct.TensorType("x", ct.Shape((1, 3, side, side)))]
    coreml = ct.convert(torch.jit.trace(model, image), inputs=inputs, convert_to=form, skip_model_load=True)
    coreml.save(path := str(tmp_path / ("m.mlpackage" if form == "mlprogram" else "m.mlmodel")))
    torch.onnx.export(model, (image,), tmp_path / "m.onnx", dynamo=False)
    assert counts(path) == counts(model, image) == counts(tmp_path / "m.onnx") == mixed_counts(32)
    if is_flexible:
        assert "flexible" in gp.analyze(path).notes[0]
        assert counts(path, (1, 3, 48, 48)) == mixed_counts(48)


def test_enumerated_shapes():
    inputs = [ct.TensorType("x", ct.EnumeratedShapes([(2, 5, 64), (2, 9, 64)], default=(2, 5, 64)))]
    model = converted([(2, get_new_symbol(), 64)], linear, inputs=inputs)
    assert counts(model) == LINEAR
    assert counts(model, {"x": (2, 9, 64)})[0] == 2 * 9 * 64 * 48
    with pytest.raises(gp.GreenprofError, match="takes the shape"):
        gp.analyze(model, (3, 9, 64))


def test_state():
    def step(x, cache):
        total = mb.add(x=mb.read_state(input=cache), y=mb.cast(x=x, dtype="fp16"))
        return linear(mb.cast(x=mb.coreml_update_state(state=cache, value=total), dtype="fp32"))

    model = converted([(2, 5, 64), mb.StateTensorSpec((2, 5, 64), dtype=types.fp16)], step)
    assert counts(model) == LINEAR
    assert gp.analyze(model).input_shapes["cache"] == (2, 5, 64)


def test_functions(tmp_path):
    functions = ct.utils.MultiFunctionDescriptor()
    for name, length in [("long", 5), ("short", 1)]:
        converted([(2, length, 64)], linear).save(path := str(tmp_path / f"{name}.mlpackage"))
        functions.add_function(path, "main", name)
    functions.default_function_name = "short"
    ct.utils.save_multifunction(functions, path := str(tmp_path / "both.mlpackage"))
    assert counts(path) == (LINEAR[0] // 5, LINEAR[1])
    assert counts(path, function="long") == LINEAR
    with pytest.raises(gp.GreenprofError, match="Did you mean 'long'"):
        gp.analyze(path, function="lng")


def dense(source, result, features, units):
    builder = neural_network.NeuralNetworkBuilder(
        [(source, datatypes.Array(features))], [(result, datatypes.Array(units))]
    )
    builder.add_inner_product("dense", W(units, features), W(units), features, units, True, source, result)
    return builder.spec


def test_a_pipeline():
    stages = pipeline.Pipeline([("x", datatypes.Array(8))], [("z", datatypes.Array(2))])
    stages.add_model(dense("x", "y", 8, 4))
    stages.add_model(dense("y", "z", 4, 2))
    assert counts(stages.spec) == (32 + 8, 36 + 10)
    stages.spec.pipeline.models.add().treeEnsembleRegressor.SetInParent()
    assert list(gp.analyze(stages.spec).unknown.op) == ["treeEnsembleRegressor"]


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_quantised_network(bits):
    from coremltools.models.neural_network.quantization_utils import _quantize_spec_weights

    spec = _quantize_spec_weights(dense("x", "y", 64, 48), bits, "_linear_quantization")
    assert counts(spec) == (64 * 48, LINEAR[1])
    assert gp.analyze(spec).param_bytes == LINEAR[1] * bits // 8


def test_a_recurrent_network():
    shapes, function, *expected = PROGRAMS["lstm"]
    program = mb.program(list(map(mb.TensorSpec, shapes)))(function)
    assert counts(ct.convert(program, convert_to="neuralnetwork", skip_model_load=True)) == tuple(expected)


@pytest.mark.slow
def test_a_package_opens_without_its_weights_or_the_slow_import_and_leaves_coremltools_working(tmp_path):
    converted([(2, 5, 64)], linear).save(path := str(tmp_path / "m.mlpackage"))
    shutil.rmtree(f"{path}/Data/com.apple.CoreML/weights")
    script = f"""
        import sys, greenprof as gp
        print(gp.analyze({path!r}).macs, "torch" in sys.modules)
        import coremltools as ct
        spec = ct.utils.load_spec({path!r} + "/Data/com.apple.CoreML/model.mlmodel")
        print(isinstance(spec, ct.proto.Model_pb2.Model))
    """
    assert run_python(script).split() == [str(LINEAR[0]), "False", "True"]


def test_bad_files(tmp_path):
    content = dense("x", "y", 64, 48).SerializeToString()
    (tmp_path / "half.mlmodel").write_bytes(content[: len(content) // 2])
    (tmp_path / "bare.mlpackage").mkdir()
    (tmp_path / "odd.mlpackage").mkdir()
    (tmp_path / "odd.mlpackage/Manifest.json").write_text("{}")
    (tmp_path / "m.mlmodelc").mkdir()
    expected = {
        "half.mlmodel": "cut short",
        "bare.mlpackage": "Manifest",
        "odd.mlpackage": "damaged",
        "m.mlmodelc": "compiled",
    }
    for name, message in expected.items():
        with pytest.raises(gp.GreenprofError, match=message):
            gp.analyze(tmp_path / name)
