"""`memory=True`, against formulas and against torch's allocator."""

import copy
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import greenprof as gp
from tests.support.allocator import allocator_peak, by_kind, train
from tests.support.language_models import LAYERS, WIDTH, gpt2, labelled, llama, prompt

KIB = 1024


def floats(size):
    return torch.ones(size // 4)


def followed(work):
    with gp.profile(memory=True) as run:
        work()
    return run


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))


def with_checkpoints(model):
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize(
    ("make", "autocast"),
    [
        (llama, None),
        (llama, torch.bfloat16),
        (lambda: with_checkpoints(llama()), None),
        pytest.param(lambda: with_lora(llama()), None, marks=pytest.mark.slow),
        (lambda: gpt2(n_embd=64).train(), None),
    ],
    ids=["plain", "autocast", "checkpoints", "lora", "tied"],
)
def test_the_peak_is_the_allocators(make, autocast):
    truth = allocator_peak(lambda: train(make(), labelled(), autocast=autocast))
    model, inputs = make(), labelled()
    run = followed(lambda: train(model, inputs, autocast=autocast))
    assert run.peak_tensor_bytes == run.memory.bytes.sum() == pytest.approx(truth, rel=0.05)
    assert by_kind(run)["weights"] == sum(one.nbytes for one in (*model.parameters(), *model.buffers()))
    assert ("copies of weights" in set(run.memory.detail)) == (autocast is not None)


def test_kinds_layers_phase_and_line_at_a_peak_in_the_optimizer():
    model, x = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 1, bias=False)), torch.ones(1, 256)
    optimizer = torch.optim.Adam(model.parameters())
    with gp.profile(memory=True) as run:
        model(x).sum().backward()
        optimizer.step()
    first = run.memory[run.memory.layer == "0"].set_index("kind").bytes.to_dict()
    assert first == {"weights": 256 * KIB, "gradients": 256 * KIB, "optimizer": 512 * KIB + 4}
    assert set(run.memory.model.dropna()) == {"model"}
    assert "in the optimizer's step." in repr(run) and "optimizer.step()" in repr(run)
    assert "Tensors over a step" in run.charts


def test_activations_belong_to_the_layer_that_made_them():
    model, x = nn.Sequential(nn.Linear(1, 256), nn.Tanh(), nn.Linear(256, 512)), torch.ones(100, 1)
    run = followed(lambda: model(x))
    activations = run.memory[run.memory.kind == "activations"]
    assert dict(zip(activations.layer, activations.bytes, strict=True)) == {"1": 100 * KIB, "2": 200 * KIB}
    assert run.memory[run.memory.detail == "inputs"].bytes.sum() == 400


def test_earlier_state_counts_at_an_earlier_peak_and_unused_tensors_do_not():
    model, unused = nn.Linear(256, 256, bias=False), floats(1000 * KIB)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    run = followed(lambda: (floats(4000 * KIB).sum().item(), model(torch.ones(256))))
    state = dict.fromkeys(["weights", "gradients", "optimizer"], 256 * KIB)
    assert by_kind(run) == state | {"other": 4000 * KIB + 4} and unused is not None


def test_views_and_resizing_count_once():
    def work():
        base = floats(8 * KIB)
        views = [base[:5].add_(1), base.view(2, -1).mul_(2)]
        base.resize_(4 * KIB)
        return views

    assert followed(work).peak_tensor_bytes == 16 * KIB


def test_many_batches_from_numpy_do_not_add_up_and_a_leak_does():
    model, kept = nn.Linear(256, 1, bias=False), []

    @torch.no_grad()
    def work(keeps):
        for _ in range(300):
            batch = torch.from_numpy(np.ones((4, 256), np.float32))
            model(batch)
            kept.extend([batch] * keeps)
            del batch

    assert followed(lambda: work(False)).peak_tensor_bytes == KIB + 4 * KIB + 16
    assert followed(lambda: work(True)).peak_tensor_bytes == KIB + 300 * 4 * KIB + 16


def test_models_that_take_turns_are_not_added_up():
    def work():
        for _ in range(3):
            nn.Linear(256, 256, bias=False)(torch.ones(256))

    with gp.profile() as plain:
        work()
    assert by_kind(followed(work))["weights"] == by_kind(plain)["weights"] == 256 * KIB


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_kv_cache(mode):
    model = gpt2()
    run = followed(mode()(lambda: model.generate(prompt(4, 2), max_new_tokens=100)))
    whole = 2 * LAYERS * 4 * 101 * WIDTH * 4
    assert 0.7 * whole < by_kind(run)["cache"] <= 1.3 * whole  # a layer's old keys live until its new ones are made


def test_sparse_tensors_and_a_model_in_another_thread():
    sparse = torch.eye(100).to_sparse()
    assert followed(lambda: sparse.clone()).peak_tensor_bytes == 2 * 100 * (2 * 8 + 4)
    model, x, modes = nn.Linear(1, 256, bias=False), torch.ones(100, 1), []
    thread = threading.Thread(target=lambda: (model(x), modes.append(torch._C._len_torch_dispatch_stack())))
    assert by_kind(followed(lambda: (thread.start(), thread.join())))["activations"] == 100 * KIB
    assert modes == [0]


def test_it_changes_nothing_and_keeps_nothing_alive(tmp_path):
    model = gpt2().train()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    train(twin, labelled())
    torch.manual_seed(1)
    with gp.profile(memory=True) as run:
        train(model, labelled())
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    del model
    gc.collect()
    assert (weight(), torch._C._len_torch_dispatch_stack()) == (None, 0)
    run.save(tmp_path / "run.json")
    again = gp.load(tmp_path / "run.json")
    assert again.to_dict() == run.to_dict() and again.to_markdown() == run.to_markdown()


@pytest.mark.slow
def test_compiled_code_is_not_compiled_again_and_makes_a_lower_bound():
    graphs = []
    model = torch.compile(nn.Linear(4, 4), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    model(torch.ones(2, 4))
    run = followed(lambda: model(torch.ones(2, 4)))
    assert (len(graphs), run.summary.source["peak_tensor_bytes"], by_kind(run)["weights"]) == (1, "lower bound", 80)


def test_a_plain_profile_has_the_models_state_and_says_how_to_get_the_peak():
    model = gpt2()
    with gp.profile() as run:
        train(model, labelled())
    weights, count = sum(one.nbytes for one in model.parameters()), len(list(model.parameters()))
    buffers = sum(one.nbytes for one in model.buffers())
    assert by_kind(run) == {"weights": weights + buffers, "gradients": weights, "optimizer": 2 * weights + 4 * count}
    assert run.peak_tensor_bytes is None and "--memory" in run.summary.note["peak_tensor_bytes"]


def test_without_tensors_and_without_layers():
    run = followed(lambda: None)
    assert run.peak_tensor_bytes is None and any("No tensor" in note for note in run.notes)
    with pytest.raises(gp.GreenprofError, match="layers cannot be False"):
        gp.profile(memory=True, layers=False)
