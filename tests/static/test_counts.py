"""Sparse operands, operators without products, folded constants, classical models and shapes from a real run."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import greenprof as gp

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [torch.matmul, torch.sparse.mm, lambda a, x: torch.addmm(x, a, x)])
def test_a_sparse_product_costs_its_stored_values(layout, product):
    found = gp.analyze(Calling(product), (torch.eye(500).to_sparse(layout=layout), torch.ones(500, 4)))
    assert (found.macs, found.complete) == (500 * 4, True) and found.peak_activation_bytes < 50_000


def test_operators_without_products_leave_the_macs_exact_and_one_with_products_makes_them_unknown():
    functions = [torch.histc, torch.median, torch.trace, lambda x: x.cummax(0), lambda x: x.long().flatten().bincount()]
    found = gp.analyze(Calling(lambda x: [function(x @ x) for function in functions]), torch.ones(3, 3))
    assert (found.macs, found.complete) == (5 * 27, True)
    unknown = gp.analyze(Calling(torch.linalg.inv), torch.eye(3))
    assert (unknown.macs, unknown.summary.source["macs"]) == (None, "unknown") and "≥ 0 " not in repr(unknown)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_mixture_of_experts(device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=100, num_hidden_layers=2, num_local_experts=4, **sizes)
    with torch.device(device):
        model = transformers.MixtralForCausalLM(config).eval()
    found = gp.analyze(model, torch.ones(2, 12, dtype=torch.long, device=device))
    assert found.macs == 24 * (2 * (3072 + 2 * 12 * 32 + 32 * 4 + 2 * 3 * 32 * 48) + 3200)


def test_lazy_modules_with_buffers():
    model = nn.Sequential(nn.LazyLinear(7), nn.LazyBatchNorm1d())
    assert gp.analyze(model, torch.ones(3, 11)).params == gp.benchmark(model, (3, 11), iterations=1).params == 98


def test_zero_states_and_rotary_tables_are_no_parameters_and_a_learned_state_is(tmp_path):
    class Net(nn.Module):
        def __init__(self, is_learned):
            super().__init__()
            self.rnn, self.first = (
                nn.GRU(8, 16, batch_first=True),
                nn.Parameter(torch.ones(1, 4, 16)) if is_learned else None,
            )
            angles = torch.outer(torch.arange(5.0), torch.linspace(0.1, 1, 16))
            self.register_buffer("cos", angles.cos())
            self.register_buffer("sin", angles.sin())

        def forward(self, x):
            y = self.rnn(x, self.first)[0]
            return y * self.cos + y.flip(-1) * self.sin

    for model in (Net(False), Net(True)):
        torch.onnx.export(model.eval(), (torch.ones(4, 5, 8),), tmp_path / "m.onnx", dynamo=False)
        assert gp.analyze(tmp_path / "m.onnx").params == sum(weight.numel() for weight in model.parameters())


def classical(node, width):
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, size])] for name, size in [("x", width), ("y", 1)]
    ]
    imports = [helper.make_opsetid("ai.onnx.ml", 3), helper.make_opsetid("", 17)]
    return gp.analyze(helper.make_model(helper.make_graph([node], "g", *ends), opset_imports=imports))


def test_classical_onnx_models_have_their_size():
    def node(op, **attributes):
        return helper.make_node(op, ["x"], ["y"], domain="ai.onnx.ml", **attributes)

    linear = classical(node("LinearRegressor", coefficients=[0.5] * 100, intercepts=[1.0]), 100)
    assert (linear.macs, linear.params, linear.param_bytes) == (200, 101, 404)
    tree = classical(
        node(
            "TreeEnsembleRegressor",
            nodes_treeids=[0] * 3,
            nodes_values=[0.5] * 3,
            target_weights=[1.0] * 2,
            n_targets=1,
        ),
        4,
    )
    assert (tree.macs, tree.params, tree.constant_bytes) == (0, 5, 3 * 8)


def test_a_classical_core_ml_model_has_its_size(tmp_path):
    from greenprof.static.coreml.reader import _schema

    spec = _schema().Model(specificationVersion=1)
    spec.description.input.add(name="x").type.multiArrayType.shape.append(100)
    spec.description.output.add(name="y").type.doubleType.SetInParent()
    spec.glmRegressor.weights.add().value.extend([0.5] * 100)
    spec.glmRegressor.offset.append(1)
    found = gp.analyze(spec)
    assert (found.macs, found.params, found.param_bytes, found.complete) == (100, 101, 808, True)


def test_shapes_that_depend_on_data_come_from_a_run_on_request(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
    g (float[1000,8] x, bool[1000] keep) => (float[n,32] y)
    { rows = Compress<axis=0>(x, keep)  y = MatMul(rows, w) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((8, 32), "float32"), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    inputs = {"x": np.ones((1000, 8)), "keep": np.arange(1000) < 70}
    assert gp.analyze(tmp_path / "m.onnx", inputs).macs is None
    found = gp.analyze(tmp_path / "m.onnx", inputs, run=True)
    assert gp.compare({"counted": found, "unknown": gp.analyze(tmp_path / "m.onnx", inputs)}).best == "counted"
    assert (found.macs, found.complete) == (70 * 8 * 32, True)
    with pytest.raises(gp.GreenprofError, match="needs real values"):
        gp.analyze(tmp_path / "m.onnx", run=True)


def test_a_guessed_dimension_that_fails_is_named_and_can_be_given(tmp_path, cli):
    text = """<ir_version: 9, opset_import: ["": 17]>
    audio (float[batch,samples] x) => (float[batch,padded] y) <int64[4] pads = {0, 0, 0, 8}>
    { y = Pad<mode="reflect">(x, pads) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    with pytest.raises(gp.GreenprofError, match="samples"):
        gp.benchmark(tmp_path / "m.onnx", iterations=2)
    assert cli("benchmark m.onnx --dim samples=64 --iterations 2")[0] == 0
