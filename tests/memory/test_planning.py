"""`plan_memory`, against torch's allocator on the real step, and against formulas."""

import contextlib
import copy
import functools
import queue

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import greenprof as gp
from greenprof.memory.planning.planner import largest_batch
from tests.support.allocator import allocator_peak, by_kind, train
from tests.support.language_models import gpt2, labelled, llama, prompt, t5

KIB, MIB = 1 << 10, 1 << 20
ADAMW = torch.optim.AdamW


def mlp():
    return nn.Sequential(nn.Linear(256, 1024), nn.Dropout(), nn.Tanh(), nn.Linear(1024, 16))


def cnn():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3))


@pytest.mark.slow
def test_the_peak_and_each_option_are_what_the_real_step_takes():
    def with_checkpoints():
        (model := llama()).gradient_checkpointing_enable()
        return model

    def accumulating():
        optimizer = ADAMW((model := llama()).parameters())
        for number in range(4):
            output = model(**labelled(2))
            output.loss.backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()

    plan = gp.plan_memory(llama(), labelled(), optimizer=ADAMW)
    steps = {
        "bf16 autocast": lambda: train(llama(), labelled(), autocast=torch.bfloat16),
        "bf16 weights": lambda: train(llama().bfloat16(), labelled()),
        "gradient checkpointing": lambda: train(with_checkpoints(), labelled()),
        "smaller batch with accumulation": accumulating,
        "lighter optimizer (Adafactor)": lambda: train(llama(), labelled(), torch.optim.Adafactor),
    }
    assert plan.peak_tensor_bytes == pytest.approx(allocator_peak(lambda: train(llama(), labelled())), rel=0.02)
    predicted = plan.options.set_index("option").peak_tensor_bytes.to_dict()
    assert predicted == pytest.approx({name: allocator_peak(step) for name, step in steps.items()}, rel=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        assert gp.plan_memory(llama(), labelled(), optimizer=ADAMW).peak_tensor_bytes == predicted["bf16 autocast"]


@pytest.mark.parametrize(("make", "shape", "limit"), [(mlp, (256,), 20 * MIB), (cnn, (3, 32, 32), 20 * MIB)])
def test_the_largest_batch_fits_and_one_a_tenth_larger_does_not(make, shape, limit):
    def real(rows):
        return allocator_peak(lambda: train(make(), torch.ones(rows, *shape)))

    rows = gp.plan_memory(make(), (1, *shape), optimizer=ADAMW, limit=limit).max_batch_size
    assert real(rows) <= limit < real(max(rows + 1, int(1.1 * rows)))


@given(st.integers(0, 10**6), st.integers(0, 1000), st.integers(0, 30), st.integers(1, 10**8), st.integers(1, 64))
def test_the_search_finds_the_largest_batch_of_any_rising_curve(fixed, each, pairs, limit, start):
    def needs(size):
        return [fixed + each * size + pairs * size**2, fixed // 2 + (2 * each + 1) * size]

    found = largest_batch(needs, {start: needs(start)}, limit)
    assert (not found or max(needs(found)) <= limit) and max(needs(found + 1)) > limit


def test_inference_by_formula_and_a_model_too_large_for_any_machine():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1 << 20, 1 << 20, bias=False), nn.ReLU())
    plan = gp.plan_memory(model, (8, 1 << 20), limit=f"{4 * MIB + 100 * 12} MiB")
    assert by_kind(plan) == {"weights": 4 << 40, "activations": 2 * 32 * MIB, "other": 32 * MIB}
    assert (plan.max_batch_size, plan.fits, plan.summary.source["peak_tensor_bytes"]) == (100, True, "estimated")
    by_default = gp.plan_memory(model, (8, 1 << 20), optimizer=ADAMW, device="cpu")
    assert (by_default.max_batch_size, by_default.fits, by_default.options.fits.any()) == (0, False, False)


@pytest.mark.parametrize("make", [gpt2, t5])
def test_generation_at_its_last_token(make):
    inputs = {"input_ids": prompt(16, 4), "max_new_tokens": 60}
    truth = allocator_peak(lambda: make().generate(**inputs))
    plan = gp.plan_memory(
        functools.partial(make().generate, max_new_tokens=60), {"input_ids": prompt(16, 4)}, limit="2 MB"
    )
    assert plan.peak_tensor_bytes == pytest.approx(truth, rel=0.05) and by_kind(plan)["cache"]


def test_a_plan_for_cuda_has_its_foreach_optimizer_its_dropout_and_its_attention():
    class Attention(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)

    def plan(model, shape, device):
        return gp.plan_memory(model, shape, optimizer=ADAMW, device=device, limit="1 GB")

    layers = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    # Weights, gradients, two moments, and the root of the second moment.
    assert plan(layers, (1, 256), "cuda").peak_tensor_bytes == pytest.approx(5 * 8 * 256 * KIB, rel=0.01)
    assert plan(layers, (1, 256), "cpu").peak_tensor_bytes < 4.5 * 8 * 256 * KIB
    scores = 4 * 2048 * 2048
    on_cpu, on_cuda = (plan(Attention(8, 8), (1, 1, 2048, 8), device) for device in ("cpu", "cuda"))
    assert on_cuda.peak_tensor_bytes < scores / 10 < scores < on_cpu.peak_tensor_bytes
    assert set(on_cuda.memory.device) == {"cuda:0"} and any("without using a GPU" in note for note in on_cuda.notes)


def test_it_leaves_the_model_the_optimizer_and_the_random_state_untouched(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.lstm, self.calls = nn.BatchNorm1d(5), nn.LSTM(4, 4, batch_first=True), torch.zeros(())

        def forward(self, x):
            self.calls += 1
            return self.lstm(self.norm(x + torch.rand(1)))[0]

    model, x = Recurrent().eval(), torch.ones(3, 5, 4)
    model(x).sum().backward()
    optimizer, before, random_state = ADAMW(model.parameters()), copy.deepcopy(model), torch.get_rng_state()
    weights = [(weight, weight.grad, weight.grad.clone()) for weight in model.parameters()]
    plan = gp.plan_memory(model, x, optimizer=optimizer)
    assert torch.equal(torch.get_rng_state(), random_state) and not model.training and not optimizer.state
    for now, (weight, gradient, values) in zip(model.parameters(), weights, strict=True):
        assert now is weight and now.grad is gradient and torch.equal(gradient, values)
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values())) and model.calls == 1
    assert type(model(x)) is torch.Tensor
    plan.save(tmp_path / "plan.json")
    assert gp.load(tmp_path / "plan.json").to_dict() == plan.to_dict()


def test_control_flow_on_data_is_an_error_or_is_marked():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x.float()) if x.sum() > 0 else x

    with pytest.raises(gp.GreenprofError, match=r"depend on the data.*x\.sum\(\) > 0.*memory=True"):
        gp.plan_memory(Branching(2, 2), torch.ones(1, 2))
    assert "lower bound" in gp.plan_memory(Branching(2, 2), torch.ones(1, 2, dtype=torch.long), limit=1000).notes[0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (len, {}, "takes a torch.nn.Module"),
        (nn.LazyLinear(2), {}, "lazy layers"),
        (nn.Linear(3, 2), {}, "fails on tensors of these shapes"),
        (nn.Linear(2, 2), {"limit": "8 gigs"}, "limit must be"),
        (nn.Linear(2, 2), {"limit": -1}, "limit must be"),
        (nn.Linear(2, 2), {"device": "tpu"}, "can be planned for"),
        (nn.Linear(2, 2), {"optimizer": "adam"}, "optimizer must be"),
        (nn.Linear(2, 2), {"loss": torch.sum}, "needs an optimizer"),
        (nn.Linear(2, 2).requires_grad_(False), {"optimizer": ADAMW}, "frozen"),
    ],
)
def test_bad_requests(model, options, message):
    with pytest.raises(gp.GreenprofError, match=message):
        gp.plan_memory(model, (1, 2), **options)


def test_the_command_plans_a_folder_that_has_no_weights(cli, tmp_path):
    (model := llama()).config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(tmp_path / "llama")
    status, _, errors = cli("inspect llama --train --batch-size 4 --input-shape input_ids=64 --limit 1GB -o plan.json")
    assert status == 0, errors
    truth = allocator_peak(lambda: train(llama(), labelled()))
    assert gp.load(tmp_path / "plan.json").peak_tensor_bytes == pytest.approx(truth, rel=0.02)
    assert "Did you mean 'AdamW'" in cli("inspect llama --train --optimizer AdanW")[2]


def test_a_second_network_a_cached_table_and_nested_state_keep_no_fake_tensor():
    table, seen = functools.cache(lambda: torch.zeros(1 << 19)), queue.SimpleQueue()

    class Remembering(nn.Linear):
        def forward(self, x):
            self.log["calls"].append(y := super().forward(x))
            return y + table()[0]

    model, critic, x = Remembering(4, 4), nn.Linear(4, 1), torch.ones(2, 4)
    model.log = {"calls": []}
    plan = gp.plan_memory(model, x, optimizer=ADAMW, loss=lambda output: critic(output).mean(), limit="4 MB")
    assert (critic.weight.grad, model.log, plan.notes) == (None, {"calls": []}, [])
    critic(model(x)).mean().backward()
    critic.register_forward_hook(lambda _, args, output: seen.put(output))
    for result in (gp.plan_memory(critic, x, limit=1000), gp.analyze(critic, x)):
        assert any("Clear whatever holds them" in note for note in result.notes)


@pytest.mark.parametrize("size", [None, 2, 8])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("look", [functools.partial(gp.plan_memory, limit="4 MB"), gp.analyze])
def test_a_cache_loses_only_the_entries_with_fake_tensors(size, fails, look):
    table = functools.lru_cache(size)(lambda number: torch.full((1 << 19,), float(number)))

    class Cached(nn.Linear):
        def forward(self, x):
            return super().forward(x) + table(2)[0] / (1 // (not fails))

    real = table(1)
    with pytest.raises(gp.GreenprofError) if fails else contextlib.nullcontext():
        assert look(Cached(4, 4), (2, 4)).notes == []
    assert table(1) is real
    assert [float(table(number)[0]) for number in [2, *range(20), 2]] == [2, *range(20), 2]


LATEST = None


@pytest.mark.parametrize("look", [gp.plan_memory, gp.analyze])
def test_what_hooks_have_stored_stays_real(look):
    class Recorder:
        def __call__(self, module, args, output):
            self.output = output

    def remember(module, args, output):
        global LATEST
        nonlocal latest
        LATEST = latest = by_name["old"] = output
        by_name.setdefault(len(output), []).append(output)
        history.append(output)

    model, recorder, latest, by_name, history = nn.Linear(4, 4), Recorder(), None, {}, []
    model.register_forward_hook(remember), model.register_forward_hook(recorder)
    real = model(torch.ones(1, 4))
    look(model, torch.ones(2, 4))
    assert list(by_name) == ["old", 1]
    assert [id(one) for one in (LATEST, latest, by_name["old"], *by_name[1], *history, recorder.output)] == [
        id(real)
    ] * 6


def test_a_plan_for_cuda_leaves_a_wrapper_that_was_put_over_its_own(monkeypatch):
    original = nn.functional.dropout
    monkeypatch.setattr(nn.functional, "dropout", original)  # so that the test's end restores it

    class Wrapping(nn.Linear):
        def forward(self, x):
            nn.functional.dropout = functools.partial(nn.functional.dropout)
            return super().forward(x)

    softmax = nn.functional.softmax
    gp.plan_memory(Wrapping(4, 4), (2, 4), device="cuda")
    assert isinstance(nn.functional.dropout, functools.partial) and nn.functional.softmax is softmax


def test_unreadable_free_memory_costs_only_the_limit(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: 1 / 0)
    plan = gp.plan_memory(nn.Linear(4, 4, bias=False), (2, 4))
    assert (plan.peak_tensor_bytes, plan.fits) == (4 * (16 + 8 + 8), None)
    assert "ZeroDivisionError" in " ".join(plan.notes)


def test_the_labels_of_a_loss_function_follow_the_batch():
    labels = torch.zeros(8, dtype=torch.long)

    def largest(loss):
        return gp.plan_memory(mlp(), (8, 256), optimizer=ADAMW, loss=loss, limit=20 * MIB).max_batch_size

    with_labels = largest(lambda output: nn.functional.cross_entropy(output, labels))
    assert with_labels == pytest.approx(largest(None), rel=0.02)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="docs/methods.md gives the limits of older fake kernels")
def test_kernels_with_a_large_workspace():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    def lstm():
        return Recurrent(64, 128, 2, batch_first=True)

    def encoder():
        return nn.TransformerEncoderLayer(64, 8, 128, batch_first=True).eval()

    truth = allocator_peak(lambda: train(lstm(), torch.ones(16, 50, 64)))
    planned = gp.plan_memory(lstm(), (16, 50, 64), optimizer=ADAMW, limit=truth)
    assert planned.peak_tensor_bytes == pytest.approx(truth, rel=0.15)
    call = torch.no_grad()(lambda: encoder()(torch.ones(4, 256, 64)))
    assert gp.plan_memory(encoder(), (4, 256, 64)).peak_tensor_bytes == pytest.approx(allocator_peak(call), rel=0.1)
    with gp.profile(memory=True) as run:
        call()
    assert run.summary.source["peak_tensor_bytes"] == "lower bound"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"output_scores": True, "return_dict_in_generate": True}])
def test_generation_that_needs_every_token(options):
    inputs, make = {"input_ids": prompt(4, 8), "max_new_tokens": 12} | options, lambda: llama(eos_token_id=None)
    truth = allocator_peak(lambda: make().generate(**inputs))
    assert gp.plan_memory(make().generate, inputs, limit=1).peak_tensor_bytes == pytest.approx(truth, rel=0.05)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_autocast_for_a_gpu_that_this_machine_lacks():
    def peak(device):
        with torch.autocast(device, torch.bfloat16):
            return gp.plan_memory(mlp(), (4096, 256), optimizer=ADAMW, device="cuda", limit=1).peak_tensor_bytes

    in_fp32 = gp.plan_memory(mlp(), (4096, 256), optimizer=ADAMW, device="cuda", limit=1).peak_tensor_bytes
    assert peak("cuda") == peak("cpu") < 0.7 * in_fp32


def test_a_network_that_only_the_loss_calls_keeps_its_running_statistics():
    norm = nn.BatchNorm1d(4, affine=False)
    gp.plan_memory(nn.Linear(4, 4), (2, 4), optimizer=ADAMW, loss=lambda y: y + norm(torch.ones(2, 4)), limit=1)
    assert (norm.running_mean.tolist(), norm.num_batches_tracked) == ([0] * 4, 0)


@pytest.mark.slow
def test_training_a_mixture_of_experts_in_fp32():
    def mixtral():
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(vocab_size=64, num_hidden_layers=1, num_local_experts=4, **sizes)
        return transformers.MixtralForCausalLM(config)

    truth = allocator_peak(lambda: train(mixtral(), labelled()))
    plan = gp.plan_memory(mixtral(), labelled(), optimizer=ADAMW, device="cpu", limit=1)
    assert plan.peak_tensor_bytes == pytest.approx(truth, rel=0.15)
