"""`roofline=True`, against formulas and against torch's own counter."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import greenprof as gp
from greenprof.system import ceilings
from tests.support.basics import by_layer
from tests.support.language_models import charge, gpt2, prompt

PEAK = 1e6


@pytest.fixture(autouse=True)
def peaks_asked_for(monkeypatch):
    asked = []
    monkeypatch.setattr(ceilings, "_measured", lambda *kind: asked.append(kind[:2]) or ceilings.Ceilings(PEAK, 1e9, 0))
    return asked


def counted(work):
    with gp.profile(roofline=True) as run:
        work()
    return run


def by_torch(work):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        work()
    return counter.get_total_flops()


def test_frozen_layers_have_no_gradient_for_their_weights():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 16), nn.Linear(16, 2)), torch.ones(3, 4)

    def work():
        model(x).sum().backward()
        model[1].requires_grad_(False)
        model(x).sum().backward()

    first, second, third = (2 * 3 * size for size in (4 * 8, 8 * 16, 16 * 2))
    run = counted(work)
    assert list(by_layer(run).flops) == [0, 2 * 2 * first, (3 + 2) * second, 2 * 3 * third]
    assert (run.flops, run.summary.source["flops"]) == (run.layers.flops.sum(), "counted")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_fused_attention_counts_as_eager_attention_does(attention):
    model = gpt2(attn_implementation=attention)

    def work():
        for length in (5, 9, 5, 5):
            model(prompt(2, length), labels=prompt(2, length)).loss.backward()

    assert counted(work).flops == by_torch(work)


def test_generation_counts_each_length_of_the_cache_in_inference_mode():
    model = gpt2()

    def work():
        for _ in range(2):
            model.generate(prompt(), max_new_tokens=6)

    run = counted(torch.inference_mode()(work))
    assert run.flops == by_torch(work)
    assert list(run.steps.reason == "counted") == [True] * 6 + [False] * 6


LAYERS = {
    # The layer, its input's shape, and its MACs forward.
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 5, 5), 2 * 8 * 25 * 9),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), (2, 4, 7), 2 * 4 * 7 * 6 * 3),
    "lstm": (lambda: nn.LSTM(4, 8, 2), (5, 3, 4), 15 * 4 * 8 * (4 + 8 + 8 + 8)),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
        (3, 5, 8),
        15 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_in_training_and_in_inference(name):
    make, shape, macs = LAYERS[name]
    layer, x = make(), torch.ones(shape, requires_grad=True)
    training = counted(lambda: (output[0] if isinstance(output := layer(x), tuple) else output).sum().backward())
    assert training.flops == pytest.approx(3 * 2 * macs, rel=0.05 if name == "lstm" else 0)  # its first state is fixed
    for mode in (torch.no_grad, torch.inference_mode):
        assert counted(mode()(lambda: layer.eval()(x))).flops == 2 * macs


def test_code_outside_modules_and_a_checkpoints_second_pass_count_and_an_optimizer_does_not():
    class Orthogonalising(torch.optim.SGD):
        def step(self):
            torch.ones(9, 9) @ torch.ones(9, 9)

    layer, x = nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)
    optimizer = Orthogonalising(layer.parameters())

    def work():
        for columns in (3, 3, 7):
            (checkpoint(layer, x, use_reentrant=True) @ torch.ones(4, columns)).sum().backward()
            optimizer.step()

    assert counted(work).flops == 3 * 4 * (2 * 2 * 4 * 4) + 2 * (2 * 2 * 4 * (3 + 3 + 7))
    assert counted(lambda: torch.ones(2, 3) @ torch.ones(3, 5)).flops == 60


def test_mfu_is_the_rate_of_the_steps_that_were_not_counted_over_the_peak_of_their_type(work, peaks_asked_for):
    layer, slow = nn.Linear(50, 100), iter([30, 1, 1, 30, 1, 1])
    charge(work, layer, lambda _: next(slow))
    with gp.profile(roofline=True) as run, torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        for rows in (10, 10, 10, 20, 20, 20):
            layer(torch.ones(rows, 50))
    assert list(run.steps.steady) == [False, True, True] * 2
    assert run.mfu == pytest.approx(2 * 15 * 50 * 100 / PEAK)
    assert peaks_asked_for == [("cpu", torch.bfloat16)]
    assert by_layer(run).bound[""] == "compute" and "Roofline" in run.charts


def test_mfu_is_unknown_with_a_reason_when_every_step_was_counted():
    layer = nn.Linear(4, 4)
    run = counted(torch.no_grad()(lambda: [layer(torch.ones(rows, 4)) for rows in (1, 2, 3)]))
    assert (run.flops, run.mfu) == (2 * 6 * 16, None) and "new shape" in run.summary.note["mfu"]


def test_without_the_option_it_is_the_formulas_lower_bound():
    with gp.profile() as run:
        nn.Linear(4, 8)(torch.ones(3, 4)).sum().backward()
    assert (run.flops, run.mfu, run.summary.source["flops"]) == (2 * 3 * 4 * 8, None, "lower bound")
    assert "--roofline" in run.summary.note["flops"]


@pytest.mark.parametrize("pick", [lambda x: x[x[:, 0] > 0], lambda x: x[: int((x[:, 0] > 0).sum())]])
def test_work_that_depends_on_the_data_is_counted_every_time(pick):
    class Gated(nn.Linear):
        def forward(self, x):
            return pick(x) @ self.weight

    model = Gated(2, 2)
    run = counted(lambda: [model(torch.tensor([[1.0, 0], [sign, 0]])).sum().backward() for sign in (-1, 1, 1)])
    assert (run.flops, run.summary.source["flops"]) == (2 * 2 * 4 * (1 + 2 + 2), "counted")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_skips_padding_counts_the_same_in_any_order():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()

    def flops(*lengths):
        masks = [torch.arange(9).expand(2, 9) >= length for length in lengths]
        run = counted(torch.no_grad()(lambda: [model(torch.ones(2, 9, 8), src_key_padding_mask=one) for one in masks]))
        assert "depends on the values" in run.summary.note["mfu"]
        return run.flops

    assert flops(2, 8, 8) == flops(8, 8, 2) == 2 * 2 * sum(n * (4 * 64 + 2 * 128 + 2 * n * 8) for n in (2, 8, 8))


def test_work_that_varies_for_an_unseen_reason_is_marked():
    class Sometimes(nn.Sequential):
        def forward(self, x):
            return self[0](x[: sizes.pop()])

    model, sizes = Sometimes(nn.Linear(2, 2)), [1, 2]
    assert counted(lambda: [model(torch.ones(2, 2)) for _ in range(2)]).summary.source["flops"] == "estimated"


def test_each_backward_pass_has_the_shape_of_the_calls_that_it_reaches():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())

    def work():
        for picked in (0, 1, 1, 0, 1):
            losses = [model(torch.ones(rows, 4)).sum() for rows in (1, 10, 100)]
            losses[picked].backward()
            losses[2].backward()
            checkpoint(model, torch.ones(2, 4, requires_grad=True), use_reentrant=True).sum().backward()
            optimizer.step()

    run = counted(work)
    assert run.flops == 2 * 16 * (5 * 111 + 32 + 5 * 100 + 5 * 4 * 2)
    assert list(run.steps.reason == "counted") == [True, True, False, False, False]


def test_generation_that_was_slowed_by_counting_says_so():
    model = gpt2()
    assert any(
        "slowed the generation" in note for note in counted(lambda: model.generate(prompt(), max_new_tokens=2)).notes
    )


def test_an_operator_without_a_formula_makes_a_lower_bound():
    run = counted(lambda: (nn.Linear(2, 2)(torch.ones(2)), torch.sparse.mm(torch.eye(3).to_sparse(), torch.eye(3))))
    assert run.summary.source["flops"] == "lower bound" and any("mm" in note for note in run.notes)


def test_it_changes_no_result_and_leaves_the_users_own_mode_alone():
    def work(model):
        torch.manual_seed(1)
        with FlopCounterMode(display=False) as counter:
            for _ in range(2):
                model(prompt(), labels=prompt()).loss.backward()
        return counter.get_total_flops(), torch.rand(1), *(weight.grad for weight in model.parameters())

    model = gpt2().train()
    expected = work(copy.deepcopy(model))
    with gp.profile(roofline=True):
        found = work(model)
    assert found[0] == expected[0] and all(map(torch.equal, found[1:], expected[1:]))
    assert torch._C._len_torch_dispatch_stack() == 0


def test_an_error_leaves_no_mode_behind_and_its_shape_is_counted_again():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(3, 2))
    with gp.profile(roofline=True) as run:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(1, 2))
        model[1] = nn.Linear(2, 2)
        model(torch.ones(1, 2))
    assert (run.flops, torch._C._len_torch_dispatch_stack()) == (3 * 8, 0)


@pytest.mark.slow
def test_compiled_code_is_not_compiled_again_and_is_a_lower_bound():
    graphs = []
    model = torch.compile(nn.Linear(4, 4), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    model(torch.ones(2, 4))
    run = counted(lambda: model(torch.ones(2, 4)))
    assert (len(graphs), run.flops, run.summary.source["flops"]) == (1, 64, "lower bound")


def test_a_benchmark_of_a_training_step_has_a_roofline():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    result = gp.benchmark(lambda: model(torch.ones(3, 4)).sum().backward(), iterations=3, roofline=True)
    assert list(by_layer(result).flops[1:]) == [2 * 2 * 3 * 32, 3 * 2 * 3 * 16]
    assert by_layer(result).bound["1"] == "compute"


def test_it_needs_layers():
    with pytest.raises(gp.GreenprofError, match="layers cannot be False"):
        gp.profile(roofline=True, layers=False)
