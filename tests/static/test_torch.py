"""torch modules, counted by `analyze` and by a run's layers."""

import copy
import random

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn
from torch.nn import functional

import greenprof as gp
from tests.support.basics import HOSTILE, by_layer

ones = torch.ones


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)


ATTENTION = 4 * 10 * 256 + 2 * 2 * 5 * 5 * 16
LAYERS = {
    "linear": (lambda: nn.Linear(8, 3), (ones(2, 5, 8),), 2 * 5 * 24),
    "bilinear": (lambda: nn.Bilinear(4, 5, 6), (ones(2, 4), ones(2, 5)), 2 * 120),
    "Conv1D": (lambda: transformers.pytorch_utils.Conv1D(3, 8), (ones(2, 5, 8),), 2 * 5 * 24),
    "conv": (lambda: nn.Conv2d(8, 12, 3, 2, 1, groups=4, padding_mode="reflect"), (ones(2, 8, 10, 10),), 2 * 25 * 216),
    "transposed": (lambda: nn.ConvTranspose2d(8, 6, 4, 2, groups=2), (ones(1, 8, 5, 5),), 25 * 8 * 3 * 16),
    "lstm": (lambda: nn.LSTM(10, 16, 2, bidirectional=True), (ones(7, 2, 10),), 14 * 2 * 64 * (26 + 48)),
    "projected": (lambda: nn.LSTM(10, 16, proj_size=4), (ones(7, 2, 10),), 14 * (64 * 14 + 64)),
    "gru": (lambda: nn.GRU(10, 16, batch_first=True), (ones(2, 7, 10),), 14 * 48 * 26),
    "packed": (lambda: nn.RNN(10, 16), (nn.utils.rnn.pack_sequence([ones(4, 10), ones(2, 10)]),), 6 * 16 * 26),
    "cell": (lambda: nn.LSTMCell(10, 16), (ones(2, 10),), 2 * 64 * 26),
    "self-attention": (lambda: nn.MultiheadAttention(16, 2, batch_first=True), (ones(2, 5, 16),) * 3, ATTENTION),
    "cross-attention": (
        lambda: nn.MultiheadAttention(16, 2, kdim=6, vdim=4),
        (ones(5, 2, 16), ones(7, 2, 6), ones(7, 2, 4)),
        2 * 10 * 256 + 14 * 10 * 16 + 2 * 2 * 5 * 7 * 16,
    ),
    "lazy": (lambda: nn.LazyLinear(3), (ones(2, 8),), 48),
}
FUNCTIONS = {
    "fused attention": (
        lambda: Calling(lambda _, q, k: functional.scaled_dot_product_attention(q, k, k, enable_gqa=True)),
        (ones(2, 8, 5, 16), ones(2, 2, 7, 16)),
        2 * 8 * 5 * 7 * 32,
    ),
    "encoder layer": (encoder_layer, (ones(2, 5, 16),), ATTENTION + 2 * 10 * 512),
    "vector": (lambda: Calling(lambda _, a, b: a @ b), (ones(3, 5, 7), ones(7)), 105),
    "einsum": (lambda: Calling(lambda _, a: torch.einsum("bqd,bkd->bqk", a, a)), (ones(2, 5, 8),), 2 * 25 * 8),
    "tensordot": (lambda: Calling(lambda _, a: torch.tensordot(a, a, ([0, 1], [0, 1]))), (ones(2, 5, 8),), 640),
    "scripted": (lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 3), nn.GELU())), (ones(2, 8),), 48),
    "compiled": (lambda: torch.compile(nn.Linear(8, 3), backend="eager"), (ones(2, 8),), 48),
    "assorted": (
        lambda: nn.Sequential(
            *(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LocalResponseNorm(2), nn.RMSNorm(8)),
            *(nn.SiLU(), nn.Hardswish(), nn.Mish(), nn.PReLU(), nn.ReLU6(), nn.Softplus(), nn.LogSigmoid(), nn.GLU()),
            *(nn.Dropout(), nn.Upsample(scale_factor=2, mode="bilinear"), nn.PixelShuffle(2), nn.ZeroPad2d(1)),
            *(nn.AvgPool2d(2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(3), nn.Unfold(2), nn.Flatten(), nn.LogSoftmax(1)),
        ),
        (ones(2, 4, 8, 8),),
        0,
    ),
}


@pytest.mark.parametrize("name", LAYERS | FUNCTIONS)
def test_analysis(name):
    build, inputs, macs = (LAYERS | FUNCTIONS)[name]
    model = build().eval()
    analysis = gp.analyze(model, inputs)
    assert (analysis.macs, list(analysis.unknown.reason)) == (macs, [])
    assert analysis.notes == [] or name == "packed"
    assert analysis.params == (27 if name == "lazy" else sum(p.numel() for p in model.parameters()))


@pytest.mark.parametrize("name", LAYERS)
def test_a_run_counts_each_layer_type(name):
    build, inputs, macs = LAYERS[name]
    model = build().eval()
    with gp.profile() as run, torch.no_grad():
        model(*inputs)
        model(*inputs)
    row = by_layer(run).loc[""]
    assert row.macs == 2 * macs
    assert row.flops_per_s == pytest.approx(4 * macs / row.self_s)


def test_a_run_sums_over_shapes_and_leaves_own_arithmetic_unknown():
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x @ self.weight.T

    model = nn.Sequential(nn.Linear(8, 3), nn.ReLU(), Adapted(3, 3))
    with gp.profile() as run:
        for rows in (5, 1, 9, 2):
            model(ones(rows, 8))
    macs = by_layer(run).macs
    assert (macs["0"], macs["1"], macs.isna()["2"]) == (17 * 24, 0, True)
    assert "gp.analyze" in run.to_markdown()


def test_a_model_too_large_for_memory():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(100_000, 100_000, bias=False) for _ in range(10)))
    for inputs in (ones(2, 100_000), (2, 100_000)):
        analysis = gp.analyze(model, inputs)
        assert (analysis.macs, analysis.param_bytes) == (2 * 10**11, 4 * 10**11)


def test_packed_int8_weights():
    model = Calling(lambda self, x: self.head(self.lstm(x)[0]), lstm=nn.LSTM(10, 16), head=nn.Linear(16, 4))
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear, nn.LSTM})
    analysis = gp.analyze(quantised, ones(7, 2, 10))
    weights, biases = 64 * 26 + 64, 128 + 4
    assert (analysis.macs, analysis.params, analysis.complete) == (14 * weights, weights + biases, True)
    assert analysis.param_bytes == weights + 4 * biases


def messy(self, x):
    self.cache = x + torch.rand(()) + random.random()
    self.seen.append(1)
    self.norm.weight.data.mul_(2)
    x.add_(1)
    return self.drop(self.norm(x))


def branching(self, x):
    y = messy(self, x)
    return y @ y.T if y.isfinite().all() else y


@pytest.mark.parametrize(("forward", "macs", "notes"), [(messy, 0, 0), (branching, 6 * 6 * 4, 1)])
def test_nothing_is_changed(forward, macs, notes):
    model, batch = Calling(forward, norm=nn.BatchNorm1d(4), drop=nn.Dropout(), seen=[]), torch.randn(6, 4)
    before = copy.deepcopy((model.state_dict(), batch, torch.get_rng_state()))
    python_state = random.getstate()
    analysis = gp.analyze(model, batch)
    assert (analysis.macs, len(analysis.notes)) == (macs, notes)
    torch.testing.assert_close((model.state_dict(), batch, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.training, model.seen, hasattr(model, "cache"), random.getstate()) == (True, [], False, python_state)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo])
def test_a_real_run_restores_a_buffer_that_the_model_writes_to(layout):
    model = Calling(lambda self, x: self.table.mul_(2) @ x)
    model.register_buffer("table", torch.eye(3) if layout is torch.strided else torch.eye(3).to_sparse())
    gp.analyze(model, ones(3, 2), run=True)
    assert torch.equal(model.table.to_dense(), torch.eye(3))


def attend_and_merge_heads(_, x):
    heads = x.view(2, 5, 4, 8).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).contiguous()


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (Calling(attend_and_merge_heads), ones(2, 5, 32)),
        (nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten()).to(memory_format=torch.channels_last), ones(2, 3, 8, 8)),
    ],
)
def test_fake_tensors_are_copied_where_real_ones_are(model, batch):
    traced, real = gp.analyze(model, batch), gp.analyze(model, batch, run=True)
    assert traced.notes == [] and traced.records.layers == real.records.layers


def test_a_compiled_part_is_counted_without_compiling_anything():
    graphs = []
    part = torch.compile(nn.Linear(8, 3), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    analysis = gp.analyze(nn.Sequential(part), ones(2, 8))
    assert (analysis.macs, analysis.notes, graphs) == (48, [], [])


def test_a_weight_keeps_its_attributes_and_counts_once_when_a_closure_holds_it():
    weight = (layer := nn.Linear(3, 3, bias=False)).weight
    weight.scale = 2
    analysis = gp.analyze(Calling(lambda self, x: self.layer(x) @ weight * layer.weight.scale, layer=layer), ones(2, 3))
    assert (analysis.macs, analysis.params, analysis.constant_bytes, analysis.notes) == (36, 9, 0, [])


def test_making_a_lazy_models_weights_leaves_the_input_alone():
    gp.analyze(nn.Sequential(nn.ReLU(inplace=True), nn.LazyLinear(2)), given := -torch.ones(1, 3))
    assert given.tolist() == [[-1] * 3]


def test_wrong_inputs_name_the_models_own_error():
    with pytest.raises(gp.GreenprofError, match="cannot be multiplied"):
        gp.analyze(nn.Linear(8, 3), ones(2, 7))
    with pytest.raises(gp.GreenprofError, match="example inputs"):
        gp.analyze(nn.Linear(8, 3))


def test_an_operator_without_a_rule_is_listed():
    analysis = gp.analyze(Calling(lambda _, x: torch.linalg.eigh(x)), torch.eye(4))
    assert (analysis.complete, list(analysis.unknown.op)) == (False, ["linalg_eigh"])


def test_the_peak_matches_what_torch_allocates():
    def forward(self, x):
        skip = self.up(x)
        return torch.cat([skip, self.back(self.wide(skip).relu_().view(-1, 1024))], 1).sum()

    parts = {"up": nn.Linear(1, 256), "wide": nn.Linear(256, 1024), "back": nn.Linear(1024, 512)}
    model, batch = Calling(forward, **parts), ones(512, 1)
    with torch.profiler.profile(profile_memory=True) as profiler, torch.no_grad():
        model(batch)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    assert gp.analyze(model, batch).peak_activation_bytes == pytest.approx(measured.item(), rel=0.01)


@pytest.mark.slow
def test_an_analysis_is_saved_and_shown(tmp_path):
    analysis = gp.analyze(nn.Linear(8, 3), ones(2, 8), name=HOSTILE)
    analysis.save(tmp_path / "a.json")
    assert gp.load(tmp_path / "a.json").to_dict() == analysis.to_dict()
    assert gp.runs(HOSTILE) is analysis
    assert "<b>x" not in analysis.to_html() + analysis.to_markdown()


@pytest.mark.pretrained
def test_resnet_50():
    analysis = gp.analyze(
        transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), (1, 3, 224, 224)
    )
    assert (analysis.macs, analysis.params, analysis.complete, analysis.notes) == (4_089_184_256, 25_557_032, True, [])


@pytest.mark.pretrained
def test_distilgpt2():
    model, ids = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), ones(1, 128, dtype=int)
    for inputs in (ids, {"input_ids": ids, "attention_mask": ids}):
        analysis = gp.analyze(model, inputs)
        assert (analysis.macs, analysis.params, list(analysis.unknown.reason)) == (10_527_277_056, 81_912_576, [])
        assert analysis.notes == []


@pytest.mark.pretrained
@pytest.mark.parametrize("file", ["model", "model_quantized"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_minilm(file, is_fused, tmp_path):
    import onnxruntime

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    if is_fused:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        onnxruntime.InferenceSession(path, options)
        path = options.optimized_model_filepath
    analysis = gp.analyze(path, dims={"batch_size": 1, "sequence_length": 128})
    assert (analysis.macs, analysis.params, list(analysis.unknown.reason)) == (1_434_451_968, 22_565_376, [])
    assert analysis.param_bytes / analysis.params == pytest.approx(4 if file == "model" else 1, rel=0.01)
