"""ONNX graphs. Each expected count is written as its formula."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import greenprof as gp
from greenprof.static.onnx import reader as onnx_reader
from tests.support.onnx_models import onnx_model, saved, weight

W, U8, I8 = weight, np.uint8, np.int8
SCALES = {"s": np.float32(0.1), "zu": U8(0), "zi": I8(0)}
SQUARE, X = 4 * 16 * 16, "float[4,16] x"
MS = "y = com.microsoft."


def case(inputs, body, macs, params, **options):
    return pytest.param(inputs, body, options, macs, params, id=body[:60].strip())


CASES = [
    case("float[2,8,9,9] x", "y = Conv<group=4>(x, w, b)", 2 * 7 * 7 * 12 * 2 * 9, 216 + 12, w=W(12, 2, 3, 3), b=W(12)),
    case("float[1,3,17] x", "y = Conv<strides=[2], dilations=[3]>(x, w)", 6 * 5 * 3 * 3, 45, w=W(5, 3, 3)),
    case("float[1,8,5,5] x", "y = ConvTranspose<strides=[2,2], group=2>(x, w)", 25 * 384, 384, w=W(8, 3, 4, 4)),
    case("float[2,1,5,7] a, float[3,7,4] b", "y = MatMul(a, b)", 2 * 3 * 5 * 7 * 4, 0),
    case("float[7] a, float[3,7,4] b", "y = MatMul(a, b)", 3 * 7 * 4, 0),
    case("float[16,3] x", "y = Gemm<transA=1, transB=1>(x, w, b)", 3 * 16 * 10, 170, w=W(10, 16), b=W(10)),
    case("float[2,5,8] a, float[2,7,8] b", 'y = Einsum<equation="...qd,...kd->...qk">(a, b)', 2 * 5 * 7 * 8, 0),
    case("float[5,8] a, float[5,8] b", 'y = Einsum<equation="ij,ij->ij">(a, b)', 0, 0),
    case("float[2,3] a, float[3,4] b, float[4,5] c", 'y = Einsum<equation="ij,jk,kl">(a, b, c)', 24 + 40, 0),
    case(
        "float[7,2,10] x",
        'y = GRU<hidden_size=16, direction="bidirectional">(x, w, r, b, , h)',
        7 * 2 * 2 * 48 * 26,
        2 * 48 * 28,
        w=W(2, 48, 10),
        r=W(2, 48, 16),
        b=W(2, 96),
        h=np.zeros((2, 2, 16), np.float32),
    ),
    case(
        "float[2,8,5,16] q, float[2,2,5,16] k, float[2,2,5,4] v, float[2,2,9,16] pk, float[2,2,9,4] pv",
        "y, k2, v2 = Attention<is_causal=1>(q, k, v, , pk, pv)",
        2 * 8 * 5 * (9 + 5) * (16 + 4),
        0,
        opset=23,
    ),
    # Quantised forms
    case(
        "uint8[1,3,8,8] x",
        "y = QLinearConv(x, s, zu, w, s, zi, s, zu, b)",
        36 * 108,
        112,
        w=W(4, 3, 3, 3, dtype=I8),
        b=W(4, dtype=np.int32),
        **SCALES,
    ),
    case("uint8[4,16] x", "y = QLinearMatMul(x, s, zu, w, s, zi, s, zu)", SQUARE, 256, w=W(16, 16, dtype=I8), **SCALES),
    case(
        X,
        "v = DequantizeLinear<axis=1>(w, each) c = DequantizeLinear<axis=0>(b, each) y = Gemm(x, v, c)",
        SQUARE,
        256 + 16,
        w=W(16, 16, dtype=I8),
        b=W(16, dtype=np.int32),
        each=W(16),
    ),
    case(
        X,
        """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast<to=1>(i) m = Mul(s, each)
        y = Mul(f, m)""",
        SQUARE,
        256,
        w=W(16, 16, dtype=I8),
        each=W(16),
    ),
    case(
        "float[5,64] x",
        MS + "MatMulNBits<K=64, N=24, bits=4, block_size=32>(x, w, s)",
        5 * 64 * 24,
        64 * 24,
        w=W(24, 2, 16, dtype=U8),
        s=W(48),
    ),
    # Fused operators
    case(X, MS + "DynamicQuantizeMatMul(x, w, s, , b)", SQUARE, 272, w=W(16, 16, dtype=I8), s=W(16), b=W(16)),
    case("float[1,3,8,8] x", MS + 'FusedConv<activation="Relu">(x, w)', 36 * 108, 108, w=W(4, 3, 3, 3)),
    case("float[2,7,5] a, float[2,7,3] b", MS + "FusedMatMul<transA=1>(a, b)", 2 * 5 * 7 * 3, 0),
    case(
        "float[2,5,16] x",
        MS + "Attention<num_heads=2>(x, w, b)",
        2 * 5 * 16 * 48 + 2 * 2 * 5 * 5 * 16,
        16 * 48 + 48,
        w=W(16, 48),
        b=W(48),
    ),
    case(
        "float[2,5,16] q, float[2,7,16] k, float[2,7,16] v",
        MS + "MultiHeadAttention<num_heads=2>(q, k, v)",
        2 * 2 * 5 * 7 * 16,
        0,
    ),
    case(
        "float[1,3,64] q, float[1,3,32] k, float[1,3,32] v, float[1,2,9,16] pk, float[1,2,9,16] pv,int32[1] n, int32 t",
        "y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, pk, pv, n, t)",
        2 * 3 * (9 + 3) * 64,
        0,
    ),
    case("float[1,4,16] x", "y = SimplifiedLayerNormalization(x, g)", 0, 16, g=W(16)),
    # What is a parameter
    case(X, "a = MatMul(x, w) t = Transpose(w) y = MatMul(a, t)", 2 * SQUARE, 256, w=W(16, 16)),
    case(X, "w = ConstantOfShape(size) y = MatMul(x, w)", SQUARE, 256, size=[16, 16]),
    case(X, "s = Shape(x) z = ConstantOfShape(s) y = Add(x, z)", 0, 0),
    case(X, "w = Constant<value=float[16,1] {1,2,3,4,5,6,7,8,1,2,3,4,5,6,7,8}>() y = MatMul(x, w)", 64, 16),
    case(X, "m = MatMul(x, w) y = Add(m, b)", 64, 17, w=W(16, 1), b=W(1)),
    case("float[1,4,3] x", "y = BatchNormalization(x, g, b, m, v)", 0, 8, g=W(4), b=W(4), m=W(4), v=W(4)),
    case("float[1,2,5,5] x", "a = Add(x, mask) y = Softmax(a)", 0, 0, mask=W(1, 1, 5, 5)),
    case("int64[3] x", "p = Gather(ids, x) y = Gather(table, p)", 0, 80, ids=np.arange(10), table=W(10, 8)),
    case(
        "int64[3] x",
        "e = Gather(table, x) y = MatMul(e, copy)",
        3 * 80 * 50,
        80 * 50,
        table=W(80, 50),
        copy=W(80, 50).T,
    ),
    case("int64[3] x", "e = Gather(t, x) y = MatMul(e, w)", 3 * 80 * 50, 2 * 80 * 50, t=W(80, 50), w=W(50, 80)),
    # Control flow
    case(
        X + ", bool c",
        """y = If<then_branch = a () => (t) { t = MatMul(x, w) },
        else_branch = b () => (e) { d = MatMul(x, v) e = MatMul(d, v) }>(c)""",
        2 * SQUARE,
        512,
        w=W(16, 16),
        v=W(16, 16),
    ),
    case(
        X,
        "y = If<then_branch = a () => (t) { t = Relu(x) }, else_branch = b () => (e) { e = MatMul(x, w) }>(c)",
        0,
        256,
        w=W(16, 16),
        c=True,
    ),
    case(
        X,
        "y = Loop<body = b (i, c, v) => (c, m) { m = MatMul(v, w) }>(n, , x)",
        1_000_000 * SQUARE,
        256,
        w=W(16, 16),
        n=1_000_000,
    ),
    case(
        X,
        "y = Loop<body = b (i, c, v) => (c, g) { m = MatMul(v, w) g = Concat<axis=0>(m, x) }>(n, go, x)",
        (1 + 2 + 3) * SQUARE,
        256,
        w=W(16, 16),
        n=3,
        go=True,
    ),
    case(
        X,
        "y = Loop<body = b (i, c, v) => (d, m) { m = MatMul(v, w) d = Less(i, last) }>(, go, x)",
        7 * SQUARE,
        256,
        w=W(16, 16),
        last=6,
        go=True,
    ),
    case(
        "float[9,4,16] x",
        "s = Scan<num_scan_inputs=1, body = b (v) => (m) { m = MatMul(v, w) }>(x) y = MatMul(s, w)",
        2 * 9 * SQUARE,
        256,
        w=W(16, 16),
    ),
    case(
        "float[1,3,9] x",
        "a = local.Strided<step=[2]>(x, w) y = local.Strided<step=[1]>(a, w)",
        (4 + 2) * 27,
        27,
        w=W(3, 3, 3),
        functions="""<domain: "local", opset_import: ["" : 21]>
        Strided <step> (i, k) => (o) { o = Conv<strides: ints = @step>(i, k) }""",
    ),
]


@pytest.mark.parametrize(("inputs", "body", "options", "macs", "params"), CASES)
def test_counts(inputs, body, options, macs, params, tmp_path):
    analysis = gp.analyze(saved(onnx_model(inputs, body, **options), tmp_path / "model.onnx"))
    assert (analysis.macs, analysis.params, list(analysis.unknown.reason)) == (macs, params, [])
    assert analysis.layers.macs.sum() == analysis.by_op.macs.sum() == macs
    assert analysis.layers.params.sum() == params


def test_flops_bytes_and_intensity():
    analysis = gp.analyze(onnx_model(X, "a = Gemm(x, w, b) y = Relu(a)", w=W(16, 8), b=W(8)))
    gemm = analysis.layers.iloc[0]
    assert analysis.flops == 2 * 4 * 16 * 8 + 32 + 32
    assert gemm.moved_bytes == 4 * (64 + 128 + 8 + 32)
    assert gemm.flops_per_byte == (2 * 512 + 32) / (4 * 232)
    assert (gemm.input_shapes, gemm.output_shape) == ([(4, 16), (16, 8), (8,)], (4, 8))


def test_views_are_free_and_a_skip_keeps_its_tensor_alive():
    model = onnx_model(X, "f = Reshape(x, s) a = Relu(f) b = Relu(a) y = Add(b, f)", s=[64])
    assert list(gp.analyze(model).layers.live_bytes) == [256, 512, 768, 768]


def test_the_peak_matches_what_onnx_runtime_allocates(tmp_path):
    body = "a = MatMul(x, up) b = MatMul(a, wide) c = MatMul(b, back) d = Concat<axis=1>(a, c) y = MatMul(d, down)"
    weights = {"up": W(1, 256), "wide": W(256, 1024), "back": W(1024, 512), "down": W(768, 1)}
    model = onnx_model("float[4096,1] x", body, outputs="float[4096,1] y", **weights)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.run(None, {"x": W(4096, 1)})
    events = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text())]
    in_use = [int(event["mem_in_use_peak"]) for event in events if "mem_in_use_peak" in event]
    analysis = gp.analyze(model)
    assert analysis.peak_activation_bytes == pytest.approx(max(in_use), rel=0.02, abs=analysis.param_bytes)


FLATTENING = onnx_model(
    "float[batch,length,8] x, float[batch,length] mask",
    "s = Shape<end=1>(x) t = Concat<axis=0>(s, rest) r = Reshape(x, t) y = MatMul(r, w)",
    rest=[-1, 4],
    w=W(4, 3),
)


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"batch": 6, "length": 5}},
        {"inputs": (6, 5, 8)},
        {"inputs": {"x": np.ones((6, 5, 8))}},
        {"inputs": {"mask": [6, 5]}, "dims": {"batch": 6}},
        {"inputs": (np.ones((6, 5, 8)), np.ones((6, 5)))},
    ],
)
def test_symbolic_dimensions(options):
    analysis = gp.analyze(FLATTENING, **options)
    assert (analysis.macs, analysis.open_dims, analysis.notes) == (6 * 5 * 8 * 3, [], [])


def test_an_open_dimension_is_one_and_is_named():
    analysis = gp.analyze(FLATTENING, dims={"batch": 6})
    assert (analysis.macs, analysis.open_dims) == (6 * 8 * 3, ["length"])
    assert "taken as 1: length" in repr(analysis)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"bacth": 1}}, "Did you mean 'batch'"),
        ({"dims": {"batch": -1}}, "whole number"),
        ({"inputs": {"z": (1,)}}, "no input 'z'"),
        ({"inputs": (1, 2)}, "has 3 axes"),
        ({"inputs": (2, 2, 8), "dims": {"batch": 3}}, "'batch' as 3"),
        ({"function": "main"}, "Core ML"),
    ],
)
def test_wrong_sizes_are_refused(options, message):
    with pytest.raises(gp.GreenprofError, match=message):
        gp.analyze(FLATTENING, **options)


@pytest.mark.parametrize(
    ("inputs", "body", "ops", "reason", "macs"),
    [
        (X, "a = local.Relu(x) y = MatMul(a, w)", ["Relu", "MatMul"], "no cost rule", None),
        (X, "a = NonZero(x) y = Neg(a)", ["NonZero", "Neg"], "depends on data", 0),
        ("float[4,15] x", "y = MatMul(x, w)", ["MatMul"], "do not fit", None),
        (
            X + ", int64 n",
            "y = Loop<body = b (i, c, v) => (c, m) { m = MatMul(v, w) }>(n, , x)",
            ["Loop"],
            "one iteration",
            4 * 16 * 16,
        ),
    ],
)
def test_nothing_silently_counts_as_zero(inputs, body, ops, reason, macs):
    analysis = gp.analyze(onnx_model(inputs, body, w=W(16, 16)))
    assert (analysis.complete, list(analysis.unknown.op)) == (False, ops)
    assert reason in analysis.unknown.reason[0]
    assert (analysis.macs, analysis.has_exact_macs) == (macs, macs == 0)
    assert not macs or "lower bound" in analysis.summary.note["macs"]
    assert ">=" in repr(analysis)
    assert ops == ["Loop"] or analysis.layers.flops.isna().iloc[-1]
    assert macs is not None or analysis.layers.macs.isna().iloc[-1]


def test_external_data_is_not_needed(tmp_path):
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    path = saved(onnx_model(X, "y = MatMul(x, w)", w=W(16, 16)), tmp_path / "model.onnx", **options)
    (tmp_path / "data").unlink()
    analysis = gp.analyze(path)
    assert (analysis.macs, analysis.param_bytes, analysis.complete) == (SQUARE, 1024, True)


def test_nodes_out_of_order_are_sorted():
    assert gp.analyze(onnx_model(X, "y = MatMul(a, w) a = Relu(x)", w=W(16, 16))).macs == SQUARE


WHOLE = onnx_model("float[2,64] x", "a = MatMul(x, w) y = Relu(a)", w=W(64, 32)).SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[: len(WHOLE) // 2], "cut short"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(40), "PyTorch checkpoint"),
        (b"<!DOCTYPE html>", "HTML"),
        (b'\x40\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (b"plain words", "not an ONNX model"),
        (None, "folder"),
    ],
)
def test_a_bad_file_names_its_cause(content, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.mkdir() if content is None else path.write_bytes(content)
    with pytest.raises(gp.GreenprofError, match=message):
        gp.analyze(path)


@given(st.integers(0, 160), st.integers(0, 255), st.booleans())
def test_a_damaged_file_never_crashes(tmp_path_factory, position, byte, is_at_the_end):
    content = bytearray(WHOLE)
    content[-position if is_at_the_end else position] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    try:
        assert (gp.analyze(path).macs or 0) >= 0
    except gp.GreenprofError as error:
        assert "damaged" in str(error) or "not an ONNX" in str(error)


def nested_functions(depth, calls):
    head = '<domain: "local", opset_import: ["" : 21, "local" : 1]> '
    bodies = [" ".join(f"o{n} = local.F{level + 1}(i)" for n in range(calls)) for level in range(depth)]
    return " ".join(f"{head} F{n} (i) => (o0) {{ {body} }}" for n, body in enumerate([*bodies, "o0 = Relu(i)"]))


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (nested_functions(20, 10), "1,000,000 nodes"),
        (nested_functions(40, 1), "30 deep"),
        (nested_functions(1, 1).replace("F1(i)", "F0(i)"), "30 deep"),
    ],
    ids=["wide", "deep", "recursive"],
)
def test_limits(functions, message):
    with pytest.raises(gp.GreenprofError, match=message):
        gp.analyze(onnx_model(X, "y = local.F0(x)", functions=functions))


def test_a_deeply_nested_file_is_refused(tmp_path):
    model = onnx_model("bool c", "y = Identity(c)")
    graph = model.graph
    for _ in range(60):
        graph = graph.node.add(op_type="If").attribute.add(type=onnx.AttributeProto.GRAPH).g
    graph.node.append(helper.make_node("Relu", ["x"], ["y"]))
    with pytest.raises(gp.GreenprofError, match="30 deep"):
        gp.analyze(saved(model, tmp_path / "deep.onnx"))


DATA = Path(onnx.__file__).parent / "backend/test/data"


@pytest.mark.parametrize(
    ("name", "macs", "params"),
    [
        ("bvlc_alexnet", 654_560_384, 60_965_224),
        ("resnet50", 4_089_184_256, 25_557_032),
        ("vgg19", 19_632_062_464, 143_667_240),
    ],
)
def test_published_architectures(name, macs, params):
    analysis = gp.analyze(DATA / f"light/light_{name}.onnx")
    assert (analysis.macs, analysis.params) == (macs, params)


def test_the_models_that_come_with_onnx():
    incomplete = {op for path in DATA.glob("*/**/*.onnx") for op in gp.analyze(path).unknown.op[:1]}
    assert incomplete == {"Gradient", "SplitToSequence"}  # a training operator, and sizes that are an input


@pytest.mark.slow
def test_every_operator_test_of_onnx_is_complete_and_has_the_shapes_that_onnx_expects():
    from onnx.backend.test.loader import load_model_tests

    def array(value):
        return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    wrong = []
    for test in tests:
        given, expected = (list(map(array, values)) for values in test.data_sets[0])
        inputs = {entry.name: value for entry, value in zip(test.model.graph.input, given, strict=False)}
        analysis = gp.analyze(test.model, inputs)
        outputs = onnx_reader.read(test.model, inputs, None).outputs
        shapes = [(ours.shape, theirs.shape) for ours, theirs in zip(outputs, expected, strict=False) if ours.shape]
        if any(ours != theirs for ours, theirs in shapes) or not analysis.complete:
            wrong.append(test.name)
    assert len(tests) > 1000
    assert [name for name in wrong if "string_split" not in name] == []
